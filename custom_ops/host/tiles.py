"""Runs boxes on the CPU, a tile at a time, on as many threads as the work is worth.

A kernel takes rows in which each port is either contiguous or one repeated element. A port that is
neither is staged: copied through a buffer that stays in the cache. A group norm's kernel asks that
only of each piece of a row.
"""

from onnxfuse.custom_ops.host.copies import copy_plane
from onnxfuse.custom_ops.host.ports import (
    box_at,
    copied_load,
    is_dense,
    is_per_row,
    ports_of,
    prepare_transpose,
    swap_loops,
)
from onnxfuse.custom_ops.host.shapes import fail
from onnxfuse.custom_ops.host.tables import NONE, Box, Program, Run
from onnxfuse.custom_ops.native.language import (
    Address,
    Struct,
    call,
    libc,
    local,
    view,
)

TILE = 16384
STAGED_TILE = 1024
"""Elements in a tile that has staged ports: 4 KiB of float32 each, so that all stay in L1."""
TRANSPOSED_RUN, TRANSPOSED_ROWS = 256, 64
"""A transposed tile. Of those tried on six transposes, from 16 to 1,024 each way, the fastest."""
ABREAST = 16
"""The row length, for each of up to two reductions, from which rows side by side stop paying."""
SMALL_PLANE = 64
"""Elements. Below it, starting a tile takes longer than copying it, so a longer loop is better."""
TURNED_TILE = 1 << 16
TASK_COST = 1 << 19
"""Instructions times lanes in one task, about 10 us. Waking a thread for less is a loss."""
STAGING_COST, ROW_COST = 16, 512
"""In the same units: copying one element of a port, and starting a row."""
MOST_TASKS = 256
WIDEST_VECTOR = 512
"""Bytes."""


class Pool(Struct):
    """Threads to run on. Without a function, everything runs on the caller's."""

    parallel_for: Address
    context: Address


class Stream(Struct):
    """One port of a tile. `mask` is all ones if the port is contiguous, and 0 if it repeats."""

    address: int
    row_stride: int
    piece_stride: int
    mask: int


class Tiling(Struct):
    """How a box is cut into tiles. A row of a tile spans the first `span` loops."""

    box: Box
    span: int
    plain: int
    """The loops along which a kernel steps evenly: those of a piece, a row or a flat tile."""
    pieces: int
    """In a row."""
    is_copy: bool
    """Whether the box only moves elements. It then has the same tiles, but no kernel or buffers."""
    is_flat: bool
    """Whether rows are so short that a kernel takes a whole tile as one."""
    is_abreast: bool
    """Whether reduced rows are so short that each takes one lane. All ports are then transposed."""
    spread: int
    """In that case, the base 2 logarithm of the vectors in a tile's column. Otherwise NONE."""
    cost: int
    """For each element."""
    length: int
    height: int
    run: int
    rows: int
    across: int
    down: int
    count: int


class Job(Struct):
    """Boxes that are shared out together: each task takes the same fraction of each."""

    run: Run
    tilings: list[Tiling]
    box_count: int
    task_count: int


def launch(run: Run, boxes: int, count: int) -> None:
    """Runs some boxes."""
    program, pool, job = run.program, view(Pool, run.device), local(Job, 1)[0]
    job.run, job.tilings, job.box_count = run, local(Tiling, count), count
    work, tiles = 0, 0
    for number in range(count):
        box = box_at(program, boxes, number)
        plan(program, box, job.tilings[number])
        work += box.count * max(box.length, 1) * job.tilings[number].cost
        tiles = max(tiles, job.tilings[number].count)
    job.task_count = min(min(work // TASK_COST, tiles), MOST_TASKS)
    if job.task_count > 1 and pool.parallel_for:
        call(pool.parallel_for, pool.context, run_task, job.task_count, 0, job)
    else:
        job.task_count = 1
        run_task(job, 0)


def plan(program: Program, box: Box, tiling: Tiling) -> None:
    """Chooses the tiles of a box."""
    lanes, is_elementwise = program.cpu_lanes, box.row_rank == 0
    is_transposed = is_elementwise and prepare_transpose(program, box)
    span, length = max(box.row_rank, 1), box.extent[0] if is_elementwise else box.length
    tiling.is_copy = is_elementwise and only_copies(program, box)
    is_short = box.rank > 1 and length < 2 * lanes and length % lanes != 0
    tiling.is_flat = is_elementwise and is_short and not tiling.is_copy
    while tiling.is_flat and span < box.rank - 1 and length * box.extent[span] <= STAGED_TILE // 4:
        length *= box.extent[span]
        span += 1
    # By the length alone, so that a row is summed in the same order in any batch.
    tiling.is_abreast = box.row_rank == 1 and 0 < length < ABREAST * min(program.reduction_count, 2)
    is_narrow = tiling.is_abreast or (
        tiling.is_copy and box.rank > 2 and length * box.extent[1] < SMALL_PLANE
    )
    for loop in range(2, box.rank if is_narrow else 0):
        if box.extent[1] < min(lanes, box.extent[loop]):
            swap_loops(program, box, 1, loop)
    tiling.box, tiling.span, tiling.length = box, span, length
    tiling.height = box.extent[span] if span < box.rank else 1
    tiling.plain, tiling.pieces = span + tiling.is_flat, 1
    if program.has_pieces and box.row_rank == 2 and box.extent[0] >= lanes and box.extent[1] > 1:
        tiling.plain, tiling.pieces = 1, box.extent[1]
        for number in range(program.load_count + program.store_count):
            if is_staged(program, tiling, number):
                tiling.plain, tiling.pieces = span, 1
    tiling.cost, tiling.spread = program.cpu_cost, NONE
    if not (tiling.is_flat or tiling.is_abreast):
        tiling.cost += ROW_COST // max(length, 1)
    room = min(TILE, max(TASK_COST // 2 // program.cpu_cost // lanes, 1) * lanes)
    for number in range(program.load_count + program.store_count):
        if is_staged(program, tiling, number):
            room, tiling.cost = STAGED_TILE, tiling.cost + STAGING_COST
    if is_elementwise and not tiling.is_flat:
        tiling.run = min(length, TRANSPOSED_RUN if is_transposed else room)
    else:
        tiling.run = max(length, 1)
    tiling.rows = max(room // tiling.run, 1)
    if tiling.is_abreast:
        tiling.spread = 0
        while 2 * lanes << tiling.spread <= tiling.rows:
            tiling.spread += 1
        tiling.rows = lanes << tiling.spread
    elif is_turned(program, tiling):
        tiling.rows = max(tiling.rows, min(TRANSPOSED_ROWS, TURNED_TILE // tiling.run))
    tiling.across = max((length + tiling.run - 1) // tiling.run, 1)
    tiling.down = (tiling.height + tiling.rows - 1) // tiling.rows
    tiling.count = tiling.across * tiling.down
    for loop in range(span + 1, box.rank):
        tiling.count *= box.extent[loop]


def only_copies(program: Program, box: Box) -> bool:
    """Whether each store in a box is a copy. The kernel is faster at repeating one element."""
    for store in range(program.store_count):
        if ports_of(box)[program.load_count + store].address:
            load = copied_load(program, box, store)
            if load == NONE or not ports_of(box)[load].stride[0]:
                return False
    return True


def abreast(program: Program, tiling: Tiling) -> int:
    """How many of a tile's rows a kernel takes as one."""
    return program.cpu_lanes if tiling.is_abreast else 1


def is_turned(program: Program, tiling: Tiling) -> bool:
    """Whether a staged port runs across the rows, so that a tile should take whole lines of it."""
    for number in range(program.load_count + program.store_count if tiling.height > 1 else 0):
        runs_across = ports_of(tiling.box)[number].stride[tiling.span] == program.ports[number].size
        if runs_across and is_staged(program, tiling, number):
            return True
    return False


def is_staged(program: Program, tiling: Tiling, number: int) -> bool:
    """Whether a kernel cannot reach a port where it is."""
    box, loops = tiling.box, tiling.plain
    port = ports_of(box)[number]
    if port.address and tiling.is_abreast:
        return number >= program.load_count or not is_dense(box, port, 0, 2)
    if not port.address or is_per_row(program, number):
        return False
    if is_dense(box, port, program.ports[number].size, loops):
        return False
    return number >= program.load_count or not is_dense(box, port, 0, loops)


def run_task(job: Job, task: int) -> None:
    """Runs one thread's share of each box."""
    for number in range(job.box_count):
        tiling = job.tilings[number]
        first = tiling.count * task // job.task_count
        last = tiling.count * (task + 1) // job.task_count
        if first < last:
            run_tiles(job.run, tiling, first, last)


def run_tiles(run: Run, tiling: Tiling, first: int, last: int) -> None:
    """Runs a range of tiles, with the buffers that they need."""
    program, box = run.program, tiling.box
    port_count = program.load_count + program.store_count
    streams, buffers = local(Stream, port_count), local(int, port_count)
    unused = view(int, local(int, WIDEST_VECTOR // 8))
    padding = tiling.pieces * program.cpu_lanes
    needed = program.cpu_carried * (tiling.run * abreast(program, tiling) + padding)
    for number in range(port_count):
        port, size, stream = ports_of(box)[number], program.ports[number].size, streams[number]
        stream.address, stream.row_stride, stream.mask, buffers[number] = unused, 0, 0, -1
        stream.piece_stride = port.stride[1] if port.address and tiling.pieces > 1 else 0
        if not tiling.is_copy and is_staged(program, tiling, number):
            buffers[number] = needed
            needed += (tiling.rows * tiling.run * size + 63) & -64
            stream.mask = -1
        elif port.address and not tiling.is_abreast:  # then it is one element for the whole tile
            stream.mask = -1 if is_dense(box, port, size, tiling.plain) else 0
            stream.row_stride = port.stride[tiling.span] if tiling.span < box.rank else 0
    memory = libc("malloc", needed + 64) if needed else 0
    if needed and not memory:
        fail(run, b"there is not enough memory")
        return
    scratch = (memory + 63) & -64
    for number in range(port_count):
        buffers[number] = scratch + buffers[number] if buffers[number] >= 0 else 0
    sources = local(int, port_count)
    libc("memset", sources, 0, port_count * 8)
    for tile in range(first, last):
        run_tile(program, tiling, tile, streams, buffers, sources, scratch)
    libc("free", memory)


def run_tile(
    program: Program,
    tiling: Tiling,
    tile: int,
    streams: list[Stream],
    buffers: list[int],
    sources: list[int],
    scratch: int,
) -> None:
    """Runs one tile. `sources` says where each buffer was last filled from."""
    box, span, ports = tiling.box, tiling.span, ports_of(tiling.box)
    port_count = program.load_count + program.store_count
    column, tile = tile % tiling.across * tiling.run, tile // tiling.across
    row, tile = tile % tiling.down * tiling.rows, tile // tiling.down
    length, rows = min(tiling.run, tiling.length - column), min(tiling.rows, tiling.height - row)
    addresses = local(int, port_count)
    for number in range(port_count):
        port = ports[number]
        addresses[number] = (
            port.address + column * port.stride[0] + (row * port.stride[span] if row else 0)
        )
    for loop in range(span + 1, box.rank):
        for number in range(port_count):
            addresses[number] += tile % box.extent[loop] * ports[number].stride[loop]
        tile //= box.extent[loop]
    if tiling.is_copy:
        copy_tile(program, box, addresses, length, rows)
        return
    is_whole, group = rows == tiling.rows and length == tiling.run, abreast(program, tiling)
    pitch = group if tiling.is_abreast else length
    for number in range(port_count):
        stream, address, buffer = streams[number], addresses[number], buffers[number]
        stream.address = buffer or (address if ports[number].address else stream.address)
        if buffer:
            stream.row_stride = pitch * program.ports[number].size
        if buffer and number < program.load_count and not (is_whole and sources[number] == address):
            stage(program, tiling, number, address, buffer, length, rows)
            sources[number] = address if is_whole else 0
    if tiling.is_flat:
        call(program.cpu_kernel, box, streams, length * rows, 1, 1, scratch, NONE)
    else:
        groups = (rows + group - 1) // group if tiling.is_abreast else rows
        pieces = tiling.pieces
        length_of_one = box.extent[0] if pieces > 1 else length * group
        call(
            program.cpu_kernel, box, streams, length_of_one, pieces, groups, scratch, tiling.spread
        )
    for number in range(program.load_count, port_count):
        if buffers[number]:
            width = 1 if is_per_row(program, number) else length
            stage(program, tiling, number, addresses[number], buffers[number], width, rows)


def copy_tile(program: Program, box: Box, addresses: list[int], length: int, rows: int) -> None:
    """Copies a tile of each store from its load. Store 0 goes last: it may overwrite an input."""
    ports = ports_of(box)
    for store in range(program.load_count + program.store_count - 1, program.load_count - 1, -1):
        if not ports[store].address:
            continue
        load = copied_load(program, box, store - program.load_count)
        if addresses[store] != addresses[load]:  # otherwise it is in place already
            copy_plane(
                addresses[store],
                ports[store].stride[0],
                ports[store].stride[1] if rows > 1 else 0,
                addresses[load],
                ports[load].stride[0],
                ports[load].stride[1] if rows > 1 else 0,
                length,
                rows,
                program.ports[load].size,
            )


def stage(
    program: Program, tiling: Tiling, number: int, address: int, buffer: int, length: int, rows: int
) -> None:
    """Copies a tile of a load to its buffer, or of a store from there."""
    box, span, size = tiling.box, tiling.span, program.ports[number].size
    stride, inner = ports_of(box)[number].stride, length if span == 1 else box.extent[0]
    row_stride, step, pitch = stride[span] if rows > 1 else 0, size, length * size
    if tiling.is_abreast:
        step, pitch = tiling.rows * size, size
    for piece in range(length // inner if length else 0):
        there, here, rest = address, buffer + piece * inner * size, piece
        for loop in range(1, span):
            there += rest % box.extent[loop] * stride[loop]
            rest //= box.extent[loop]
        if number >= program.load_count:
            copy_plane(there, stride[0], row_stride, here, step, pitch, inner, rows, size)
        else:
            copy_plane(here, step, pitch, there, stride[0], row_stride, inner, rows, size)
