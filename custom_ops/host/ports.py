"""Reads a finished box: where its ports are, and how they move along its loops."""

from onnxfuse.custom_ops.host.tables import NONE, Box, Program, Strided
from onnxfuse.custom_ops.native.language import size_of, view

SHORT_LOOP = 16


def box_size(program: Program) -> int:
    """The bytes in a box with its ports."""
    return size_of(Box) + (program.load_count + program.store_count) * size_of(Strided)


def box_at(program: Program, boxes: int, number: int) -> Box:
    """One of several boxes laid side by side."""
    return view(Box, boxes + number * box_size(program))


def ports_of(box: Box) -> list[Strided]:
    """The ports that follow a box."""
    return view(list[Strided], view(int, box) + size_of(Box))


def swap_loops(program: Program, box: Box, a: int, b: int) -> None:
    """Exchanges two loops."""
    box.extent[a], box.extent[b] = box.extent[b], box.extent[a]
    for number in range(program.load_count + program.store_count):
        stride = ports_of(box)[number].stride
        stride[a], stride[b] = stride[b], stride[a]


def prepare_transpose(program: Program, box: Box) -> bool:
    """Whether some port runs along an outer loop instead of the inner; that loop becomes loop 1.

    If more ports run along it than along the inner loop, the two change places.
    """
    for number in range(program.load_count + program.store_count):
        stride, size = ports_of(box)[number].stride, program.ports[number].size
        for loop in range(1, box.rank if abs(stride[0]) > size else 1):
            if stride[loop] == size:
                swap_loops(program, box, 1, loop)
                if box.extent[1] >= SHORT_LOOP and jumps(program, box, 1) < jumps(program, box, 0):
                    swap_loops(program, box, 0, 1)
                return jumps(program, box, 0) > 0
    return False


def jumps(program: Program, box: Box, loop: int) -> int:
    """How many ports skip elements in a loop."""
    count = 0
    for number in range(program.load_count + program.store_count):
        count += abs(ports_of(box)[number].stride[loop]) > program.ports[number].size
    return count


def copied_load(program: Program, box: Box, store: int) -> int:
    """The one load whose elements a store passes on unchanged in this box, or NONE."""
    found, copies = NONE, program.stores[store].copies
    for number in range(program.load_count if copies else 0):
        if copies >> number & 1 and ports_of(box)[number].address:
            if found != NONE:
                return NONE
            found = number
    return found


def is_per_row(program: Program, number: int) -> bool:
    """Whether a port is a store of one element for each row."""
    return number >= program.load_count and program.stores[number - program.load_count].per_row


def is_dense(box: Box, port: Strided, size: int, loops: int) -> bool:
    """Whether a port steps by `size` bytes from each element of the first loops to the next."""
    for loop in range(loops):
        if box.extent[loop] > 1 and port.stride[loop] != size:
            return False
        size *= box.extent[loop]
    return True
