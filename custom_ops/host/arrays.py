"""Runs a region on arrays that are not ONNX Runtime's."""

from onnxfuse.custom_ops.host import launches, tiles
from onnxfuse.custom_ops.host.boxes import execute
from onnxfuse.custom_ops.host.shapes import LARGEST_SIZE, work_out
from onnxfuse.custom_ops.host.tables import Layout, Program, Run, Tensor
from onnxfuse.custom_ops.native.language import Struct, local, view


class Callable(Struct):
    """A program, and the driver that launches it if it is for a GPU."""

    program: Program
    driver: launches.Driver


def run_on_arrays(target: Callable, words: list[int]) -> bytes:
    """Returns what went wrong, or null.

    `words` holds a GPU's ordinal and a stream. Then, for each input and output, it holds the
    address, the rank, the dimensions, and the strides in bytes. The GPU must be current.
    """
    program, run, at = target.program, local(Run, 1)[0], 2
    count = program.input_count + program.output_count
    run.program, run.problem = program, view(bytes, 0)
    run.tensors, run.layouts = local(Tensor, count), local(Layout, program.rule_count)
    for number in range(count):
        tensor = run.tensors[number]
        tensor.data, tensor.rank = words[at], words[at + 1]
        tensor.dims = view(list[int], view(int, words) + (at + 2) * 8)
        tensor.strides = view(list[int], view(int, tensor.dims) + tensor.rank * 8)
        for axis in range(tensor.rank):
            tensor.strides[axis] //= program.parameters[number].size
        at += 2 + 2 * tensor.rank
    if not work_out(run):
        return run.problem
    for number in range(program.input_count, count):
        if not has_shape(run.tensors[number], run.layouts[program.parameters[number].shape]):
            return b"an output does not have the result's shape"
    if target.driver:
        queue = local(launches.Queue, 1)[0]
        queue.stream, queue.allocate = words[1], 0
        run.device, run.launch, run.reach = queue, launches.launch, launches.REACH
        run.problem = launches.load_image(target.driver, program, words[0], queue)
    else:
        pool = local(tiles.Pool, 1)[0]
        pool.parallel_for = 0
        run.device, run.launch, run.reach = pool, tiles.launch, LARGEST_SIZE
    execute(run)
    return run.problem


def has_shape(tensor: Tensor, shape: Layout) -> bool:
    """Whether a tensor has exactly this shape."""
    for axis in range(min(tensor.rank, shape.rank)):
        if tensor.dims[axis] != shape.dims[axis]:
            return False
    return tensor.rank == shape.rank
