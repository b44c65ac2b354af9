"""Runs boxes on a GPU, through the CUDA driver."""

from __future__ import annotations

from onnxfuse.custom_ops.host.boxes import box_at, is_dense, ports_of, prepare_transpose, swap_loops
from onnxfuse.custom_ops.host.shapes import fail
from onnxfuse.custom_ops.host.system import find_symbol, open_library
from onnxfuse.custom_ops.host.tables import NONE, Box, Image, Mode, Program, Run
from onnxfuse.custom_ops.native.language import (
    Address,
    Struct,
    call,
    filled_at_run_time,
    int32,
    local,
    view,
)

BOX_LIMIT = 1 << 30
"""Kernels count in 32 bits."""
THREADS = 256
HELD, HELD_THREADS = 4, 512
"""The vectors of a row that one thread keeps in registers, and the most threads that do so."""
STREAMED, STREAMED_THREADS = 2, 512
"""The same for the vectors that a thread has in flight while it reads a longer row."""
TILE_VECTORS, TILE_ROWS = 8, 32
MOST_BLOCKS = 65535
FULL_GRID = 1 << 17
"""Threads enough to hide memory latency on the largest GPUs: 1,024 on each of 128 processors."""
SPLIT_VECTORS = 1 << 13
"""Shorter rows finish in one block sooner than the launches for splitting them could start."""
ALL_PHASES = -1
MAJOR_CAPABILITY, MINOR_CAPABILITY = 75, 76


class Driver(Struct):
    """The CUDA driver, opened when the first kernel is needed."""

    path: bytes
    get_device: Address = filled_at_run_time()
    get_attribute: Address = filled_at_run_time()
    load_library: Address = filled_at_run_time()
    get_kernel: Address = filled_at_run_time()
    get_error_name: Address = filled_at_run_time()
    launch_kernel: Address = filled_at_run_time()


class Queue(Struct):
    """Where one run's kernels go. `allocate`, if any, and `release` handle scratch memory for `owner`."""

    driver: Driver
    image: Image
    stream: Address
    allocate: Address
    release: Address
    owner: Address


def open_driver(driver: Driver) -> bool:
    """Finds the driver's functions. It must be that of CUDA 12 or later."""
    library = 0 if driver.launch_kernel else open_library(driver.path)
    if library:
        driver.get_device = find_symbol(library, b"cuDeviceGet")
        driver.get_attribute = find_symbol(library, b"cuDeviceGetAttribute")
        driver.load_library = find_symbol(library, b"cuLibraryLoadData")
        driver.get_kernel = find_symbol(library, b"cuLibraryGetKernel")
        driver.get_error_name = find_symbol(library, b"cuGetErrorName")
        driver.launch_kernel = find_symbol(library, b"cuLaunchKernel") if driver.get_kernel else 0
    return driver.launch_kernel != 0  # type: ignore[no-any-return]


def load_image(driver: Driver, program: Program, ordinal: int, queue: Queue) -> bytes:
    """Sets `queue` to the kernels for one GPU, or returns what is wrong.

    The driver copies a library to a GPU at its first launch there, so no other GPU is touched.
    """
    if not open_driver(driver):
        return b"the CUDA driver, version 12 or later, was not found"
    words = local(int, 4)
    error = int32(call(driver.get_device, words, ordinal))
    error = error or int32(
        call(driver.get_attribute, view(int, words) + 8, MAJOR_CAPABILITY, words[0])
    )
    error = error or int32(
        call(driver.get_attribute, view(int, words) + 16, MINOR_CAPABILITY, words[0])
    )
    if error:
        return error_name(driver, error)
    image = best_image(program, int32(words[1]) * 10 + int32(words[2]))
    if not image:
        return b"its kernels were not compiled for this GPU"
    queue.driver, queue.image = driver, image
    if not image.kernels[0]:
        error = int32(call(driver.load_library, words, image.code, 0, 0, 0, 0, 0, 0))
        if program.reduction_count:
            error = error or int32(
                call(driver.get_kernel, view(int, image.kernels) + 8, words[0], b"streamed")
            )
        error = error or int32(call(driver.get_kernel, image.kernels, words[0], b"fused"))
    return error_name(driver, error) if error else view(bytes, 0)


def best_image(program: Program, capability: int) -> Image:
    """The first image that a GPU can run, or null."""
    for number in range(program.image_count):
        image = program.images[number]
        if image.capability <= capability and (
            image.is_portable or image.capability // 10 == capability // 10
        ):
            return image
    return view(Image, 0)


def error_name(driver: Driver, error: int) -> bytes:
    """The driver's name for an error."""
    name = local(bytes, 1)
    return b"CUDA failed" if int32(call(driver.get_error_name, error, name)) else name[0]


def start(run: Run, kernel: int, boxes: int, width: int, blocks: int, threads: int) -> None:
    """Launches a grid of `width` by `blocks` blocks."""
    queue, argument = view(Queue, run.device), local(int, 1)
    argument[0] = boxes
    function, height = queue.image.kernels[kernel], min(blocks, MOST_BLOCKS)
    error = int32(
        call(
            queue.driver.launch_kernel,
            function,
            width,
            height,
            1,
            threads,
            1,
            1,
            0,
            queue.stream,
            argument,
            0,
        )
    )
    if error:
        fail(run, error_name(queue.driver, error))


def launch(run: Run, boxes: int, count: int) -> None:
    """Launches one kernel for some boxes."""
    program, items = run.program, 0
    if program.reduction_count:
        launch_rows(run, view(Box, boxes))
        return
    for number in range(count):
        items = max(items, plan_elements(program, box_at(program, boxes, number)))
    start(run, 0, boxes, count, parts(items, THREADS), THREADS)


def parts(total: int, size: int) -> int:
    """How many parts of `size` cover `total`."""
    return (total + size - 1) // size


def divisor(number: int) -> int:
    """Granlund and Montgomery's multiplier and shift, for dividends below 2^31."""
    shift = 0
    while 1 << shift < number:
        shift += 1
    return (((1 << shift) - number << 32) // number + 1) | shift << 32


def plan_elements(program: Program, box: Box) -> int:
    """Prepares an elementwise box, and returns the number of threads that it has work for."""
    lanes = program.cuda_lanes
    box.tiles[0], box.items = 0, parts(box.count, lanes)
    if prepare_transpose(program, box) and min(box.extent[0], box.extent[1]) >= TILE_ROWS // 2:
        if box.extent[0] % lanes and box.extent[1] % lanes == 0:
            swap_loops(program, box, 0, 1)
        box.tiles[0], box.tiles[1] = (
            parts(box.extent[0], TILE_VECTORS * lanes),
            parts(box.extent[1], TILE_ROWS),
        )
        box.tile_divisor[0], box.tile_divisor[1] = divisor(box.tiles[0]), divisor(box.tiles[1])
        box.items = (
            box.tiles[0] * box.tiles[1] * (box.count // (box.extent[0] * box.extent[1])) * THREADS
        )
    choose_modes(program, box, box.rank, not box.tiles[0])
    return box.items


def choose_modes(program: Program, box: Box, loops: int, may_wrap: bool) -> None:
    """Decides how each port is reached by vectors that run through the first `loops` loops."""
    lanes = program.cuda_lanes
    stays_in_loop = box.extent[0] % lanes == 0
    for loop in range(box.rank - 1):
        box.divisor[loop] = divisor(box.extent[loop])
    for number in range(program.load_count + program.store_count):
        port, size = ports_of(box)[number], program.ports[number].size
        span = 1 if stays_in_loop or not may_wrap else loops
        if is_dense(box, port, size, loops) and may_wrap:
            span = loops
        bits = port.address
        for loop in range(span, box.rank):
            bits |= port.stride[loop] if box.extent[loop] > 1 else 0
        if not port.address or program.ports[number].site == NONE:
            port.mode = Mode.UNUSED
        elif is_dense(box, port, size, span) and bits & min(size * lanes, 16) - 1 == 0:
            port.mode = Mode.VECTOR
        elif is_dense(box, port, 0, span):
            port.mode = Mode.SPLAT
        else:
            port.mode = (
                Mode.STEPPING if is_dense(box, port, port.stride[0], span) else Mode.WRAPPING
            )


def launch_rows(run: Run, box: Box) -> None:
    """Launches a reduction, with a power of two of threads for each row."""
    if box.length > 2 * BOX_LIMIT - (1 << 20):
        fail(run, b"a row of 2^31 elements cannot be reduced on CUDA")
        return
    vectors, threads = parts(box.length, run.program.cuda_lanes), 1
    is_streamed = box.row_rank > 1 or vectors > HELD * HELD_THREADS
    box.row_shift, box.splits, box.phase = 0, 1, ALL_PHASES
    while threads < min(vectors, STREAMED_THREADS if is_streamed else HELD_THREADS):
        # Fewer threads spend less on combining, once they read whole lines and fill the GPU.
        if threads * HELD >= vectors and threads >= 8 and threads * box.count >= FULL_GRID:
            break
        threads *= 2
        box.row_shift += 1
    choose_modes(run.program, box, box.row_rank, True)
    block, has_scratch = max(threads, THREADS // 2), view(Queue, run.device).allocate
    if has_scratch and vectors >= SPLIT_VECTORS and box.count * threads < FULL_GRID // 2:
        box.splits = min(parts(4 * FULL_GRID, box.count * threads), vectors // (threads * STREAMED))
        launch_phases(run, box, block)
    else:
        start(run, is_streamed, view(int, box), 1, parts(box.count, block // threads), block)


def launch_phases(run: Run, box: Box, block: int) -> None:
    """Shares each of a few long rows among blocks. They meet between launches, in a fixed order."""
    program, queue = run.program, view(Queue, run.device)
    box.partials = call(
        queue.allocate, queue.owner, program.reduction_count * box.count * box.splits * 8
    )
    if not box.partials:
        fail(run, b"there is not enough GPU memory")
        return
    for phase in range(program.stage_count):
        box.phase = phase
        start(run, 1, view(int, box), box.splits, box.count, block)
    call(queue.release, queue.owner, box.partials)
