"""Runs boxes on a GPU, through the CUDA driver."""

from onnxfuse.custom_ops.host.ports import (
    box_at,
    is_per_row,
    ports_of,
    prepare_transpose,
    swap_loops,
)
from onnxfuse.custom_ops.host.shapes import fail
from onnxfuse.custom_ops.host.system import find_symbol, open_library
from onnxfuse.custom_ops.host.tables import BOX_RANK, NONE, Box, Image, Mode, Program, Run
from onnxfuse.custom_ops.native.language import (
    Address,
    Struct,
    call,
    filled_at_run_time,
    int32,
    libc,
    local,
    poke,
    size_of,
    view,
)

REACH = 1 << 28
"""With six loops of this many bytes, a kernel's offsets still fit in 32 bits."""
NARROW_PORT = 40
"""The bytes of a `Strided` in an elementwise kernel's argument."""
LONGEST_ROW = (1 << 31) - (1 << 20)
VECTORS, ELEMENTS, HELD_ROWS, HELD_ELEMENTS = 0, 1, 2, 3
"""A region's kernels. Those for single elements serve what 16-byte accesses cannot."""
THREADS, ROW_THREADS = 256, 512
PLACES = 4
"""The elements, or the vectors of a held row, that one thread has in flight."""
HELD = 8
"""The same for the elements of a held row that vectors do not fit."""
STREAMED = 2
"""The same for the vectors of a row that is too long to hold."""
TILE = 32
MOST_BLOCKS = 65535
FULL_GRID = 1 << 17
"""Threads enough to hide memory latency on the largest GPUs: 1,024 on each of 128 processors."""
SPLIT_LENGTH = 1 << 15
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
    """Where one run's kernels go. `allocate`, if any, and `release` lend `owner` scratch memory."""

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
    if not image.kernels[VECTORS]:
        error = int32(call(driver.load_library, words, image.code, 0, 0, 0, 0, 0, 0))
        for kernel in range(HELD_ELEMENTS if program.reduction_count else ELEMENTS, -1, -1):
            name = b"held" if kernel == HELD_ROWS else b"elements" if kernel else b"vectors"
            name = b"held_elements" if kernel == HELD_ELEMENTS else name
            place = view(int, image.kernels) + 8 * kernel
            error = error or int32(call(driver.get_kernel, place, words[0], name))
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
    cuda, stream = queue.driver.launch_kernel, queue.stream
    error = int32(call(cuda, function, width, height, 1, threads, 1, 1, 0, stream, argument, 0))
    if error:
        fail(run, error_name(queue.driver, error))


def launch(run: Run, boxes: int, count: int) -> None:
    """Launches one kernel for some boxes."""
    program, has_vectors, most, total = run.program, True, 0, 0
    if program.reduction_count:
        launch_rows(run, view(Box, boxes))
        return
    for number in range(count):
        box = box_at(program, boxes, number)
        plan_tiles(program, box)
        has_vectors = choose_modes(program, box) and has_vectors and not box.tiles[0]
    for number in range(count):
        box = box_at(program, boxes, number)
        if not box.tiles[0]:
            box.shares = parts(box.count, THREADS * (program.cuda_lanes if has_vectors else PLACES))
        most, total = max(most, box.shares), total + box.shares
    # Every box gets as many blocks. Beside thin boxes, a large one's blocks take several shares.
    blocks = min(most, max(parts(total, count), 16 * FULL_GRID // THREADS))
    narrow(program, boxes, count)
    start(run, VECTORS if has_vectors else ELEMENTS, boxes, count, blocks, THREADS)


def parts(total: int, size: int) -> int:
    """How many parts of `size` cover `total`."""
    return (total + size - 1) // size


def divisor(number: int) -> int:
    """Granlund and Montgomery's multiplier and shift, for dividends below 2^31."""
    shift = 0
    while 1 << shift < number:
        shift += 1
    return (((1 << shift) - number << 32) // number + 1) | shift << 32


def plan_tiles(program: Program, box: Box) -> None:
    """Cuts a transpose into squares, along whose first loop the first store runs."""
    box.tiles[0] = 0
    if prepare_transpose(program, box) and min(box.extent[0], box.extent[1]) >= TILE // 2:
        if ports_of(box)[program.load_count].stride[1] == program.ports[program.load_count].size:
            swap_loops(program, box, 0, 1)
        box.shares = box.count // (box.extent[0] * box.extent[1])
        for loop in range(2):
            box.tiles[loop] = parts(box.extent[loop], TILE)
            box.tile_divisor[loop] = divisor(box.tiles[loop])
            box.shares *= box.tiles[loop]


def choose_modes(program: Program, box: Box) -> bool:
    """Readies a box for its kernel. Returns whether vectors along its first loop will do."""
    lanes = program.cuda_lanes
    has_vectors = box.extent[0] % lanes == 0
    for loop in range(box.rank - 1):
        box.divisor[loop] = divisor(box.extent[loop])
    for number in range(program.load_count + program.store_count):
        port, size = ports_of(box)[number], program.ports[number].size
        bits = port.address
        for loop in range(box.rank):
            bits |= port.stride[loop] if loop and box.extent[loop] > 1 else 0
        if not port.address or program.ports[number].site == NONE:
            port.mode = Mode.UNUSED
        elif port.stride[0] == size and bits & min(size * lanes, 16) - 1 == 0:
            port.mode = Mode.VECTOR
        elif port.stride[0] == 0 and (number < program.load_count or is_per_row(program, number)):
            port.mode = Mode.SPLAT
        else:
            port.mode = Mode.EACH
        has_vectors = has_vectors and port.mode != Mode.EACH
    return has_vectors and is_near(program, box)


def narrow(program: Program, boxes: int, count: int) -> None:
    """Rewrites boxes with strides of 32 bits, which `REACH` allows, so that more fit a launch."""
    target = boxes
    for number in range(count):
        box = box_at(program, boxes, number)
        libc("memmove", target, box, size_of(Box))
        target += size_of(Box)
        for position in range(program.load_count + program.store_count):
            port = ports_of(box)[position]
            poke(target, 8, port.address)
            poke(target + 8, 4, port.mode)
            for loop in range(BOX_RANK):
                poke(target + 12 + 4 * loop, 4, port.stride[loop])
            target += NARROW_PORT


def is_near(program: Program, box: Box) -> bool:
    """Whether all of a box's offsets fit in 32 bits."""
    for number in range(program.load_count + program.store_count):
        reach = 0
        for loop in range(box.rank):
            reach += abs(ports_of(box)[number].stride[loop]) * (box.extent[loop] - 1)
        if reach >> 31:
            return False
    return True


def launch_rows(run: Run, box: Box) -> None:
    """Launches a reduction, with a power of two of threads for each row."""
    if box.length > LONGEST_ROW:
        fail(run, b"a row of 2^31 elements cannot be reduced on CUDA")
        return
    has_vectors = choose_modes(run.program, box)
    places = box.length // run.program.cuda_lanes if has_vectors else box.length
    kernel, in_flight = VECTORS if has_vectors else ELEMENTS, STREAMED if has_vectors else PLACES
    if has_vectors and box.row_rank == 1 and places <= PLACES * ROW_THREADS:
        kernel, in_flight = HELD_ROWS, PLACES
    elif box.row_rank == 1 and box.length <= HELD * ROW_THREADS and is_near(run.program, box):
        kernel, in_flight = HELD_ELEMENTS, HELD
    box.row_shift, box.splits, box.phase, threads = 0, 1, ALL_PHASES, 1
    while threads < min(places, ROW_THREADS):
        # Fewer threads spend less on combining, once they read whole lines and fill the GPU.
        is_enough = threads * (in_flight if kernel >= HELD_ROWS else 16) >= places
        if (
            is_enough
            and threads >= (32 if kernel == ELEMENTS else 8)
            and threads * box.count >= FULL_GRID
        ):
            break
        threads *= 2
        box.row_shift += 1
    block, has_scratch = max(threads, THREADS // 2), view(Queue, run.device).allocate
    if has_scratch and box.length >= SPLIT_LENGTH and box.count * threads < FULL_GRID // 2:
        box.splits = min(parts(4 * FULL_GRID, box.count * threads), places // (threads * in_flight))
        launch_phases(run, box, kernel, block)
    else:
        start(run, kernel, view(int, box), 1, parts(box.count, block // threads), block)


def launch_phases(run: Run, box: Box, kernel: int, block: int) -> None:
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
        start(run, kernel, view(int, box), box.splits, box.count, block)
    call(queue.release, queue.owner, box.partials)
