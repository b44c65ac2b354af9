"""Multiplies by a matrix of weights on the CPU, reading the weights as the model stores them.

For few rows, ONNX Runtime's MatMul takes the time of its arithmetic plus that of fetching its
weights. Here, each block of weights is fetched during the arithmetic on the one before.

The weights' rows are cut into chunks, by their number alone. Each chunk is summed in order, and
then the chunks are, so a result depends neither on the batch nor on the threads.
"""

from onnxfuse.custom_ops.host.shapes import fail
from onnxfuse.custom_ops.host.tables import STRIP, Product, Run
from onnxfuse.custom_ops.host.tiles import MOST_TASKS, Pool
from onnxfuse.custom_ops.native.language import (
    WORD,
    Address,
    Struct,
    call,
    increment,
    inline,
    libc,
    local,
    view,
)

TILE_ROWS = 6
"""Their sums and one row of weights fill the registers."""
MOST_STREAMED = 4
"""With so few rows only memory counts, and that is fastest along the rows of the weights."""
CHUNK = 384
"""The most rows of weights in a chunk. With 128, large products take 5% longer."""
BLOCK_ROWS = 240
"""The most rows that share a packed chunk. From 128 to 512 made no difference."""
MOST_UNPACKED = 10
"""For this many tiles, reading the weights where they are is faster than packing them."""
STREAMED_SUMS = 6144
"""The most in a streamed piece: 24 KiB, which stay in L1."""
PROBE_PERIOD = 13
"""One product in so many looks for more threads. A prime does not keep step with layers."""
LEAST_WORK = 1 << 19
"""Multiplications in a task, about 5 us. Fetching a weight counts as `TILE_ROWS`."""
FLOAT = 4
STRIP_BYTES = STRIP * FLOAT
SCRATCH = (CHUNK + BLOCK_ROWS) * STRIP_BYTES
"""Bytes, for a packed chunk and a block's sums."""


class Tile(Struct):
    """What a kernel multiplies: `rows` by `depth` floats, and `depth` rows of a strip of weights.

    Pitches are the bytes from one row to the next.
    """

    rows: int
    depth: int
    x: int
    x_pitch: int
    weights: int
    """Null once they are packed."""
    weights_pitch: int
    packed: int
    """Null, or where the first tile leaves the weights for the others, without gaps."""
    earlier: int
    """Null, or the sums of the chunks before, in rows of a strip."""
    sums: int
    sums_pitch: int
    ahead: int
    """A strip of weights to fetch, one row in every `every` steps."""
    every: int


class Job(Struct):
    """One product: `rows` by `depth` elements, times `depth` by `columns`."""

    run: Run
    rows: int
    depth: int
    columns: int
    strips: int
    chunk_count: int
    task_count: int
    work: Address
    started: list[int] = inline(1)
    ended: list[int] = inline(1)

    blocks: int
    tiles: int
    """In each block."""

    pieces: int
    sums_pitch: int
    partials: int
    """The sums of each chunk of each piece."""
    chunks_done: list[int]


def multiply(run: Run, pool: Pool) -> None:
    """Computes the output of a region that is a product."""
    job, weight = local(Job, 1)[0], run.tensors[1]
    job.run, job.depth, job.columns = run, weight.dims[0], weight.dims[1]
    job.rows = run.layouts[run.program.parameters[0].shape].size // job.depth
    job.strips = rounded_up(job.columns, STRIP)
    # An even number, which two threads can share without cutting the weights' rows.
    job.chunk_count = 2 * rounded_up(job.depth, 2 * CHUNK) if job.depth > 256 else 1
    job.task_count = count_tasks(job, run.program.product)
    if job.rows > MOST_STREAMED:
        job.blocks = rounded_up(job.rows, BLOCK_ROWS)
        job.tiles, job.work = rounded_up(job.rows, job.blocks * TILE_ROWS), multiply_tiles
        share(job, pool, job.task_count)
    elif job.rows:
        stream(job, pool)


def rounded_up(count: int, divisor: int) -> int:
    """A quotient."""
    return (count + divisor - 1) // divisor


def count_tasks(job: Job, product: Product) -> int:
    """One for each thread: with two, products of 20 rows take a tenth longer.

    ONNX Runtime does not say how many threads it has. So now and then there are twice as many
    tasks as were ever seen at work together, and `run_task` notes whether that number has grown.
    """
    is_probe = product.runs % PROBE_PERIOD == 0 or job.rows > BLOCK_ROWS
    product.runs += 1
    worth = (job.rows + TILE_ROWS) * job.depth * job.strips // (LEAST_WORK // STRIP)
    return max(min(min(worth, MOST_TASKS), max(product.threads, 1) << is_probe), 1)


def share(job: Job, pool: Pool, count: int) -> None:
    """Runs `count` tasks."""
    job.started[0] = job.ended[0] = 0
    if job.task_count > 1:
        call(pool.parallel_for, pool.context, run_task, count, 0, job)
    for task in range(count if job.task_count == 1 else 0):
        run_task(job, task)


def run_task(job: Job, task: int) -> None:
    """Does a task's work, and counts the threads that are at work."""
    product, busy = job.run.program.product, increment(job.started) + 1 - job.ended[0]
    if busy > product.threads:
        product.threads, product.runs = busy, 0
    call(job.work, job, task)
    increment(job.ended)


def row_of(job: Job, chunk: int) -> int:
    """The row of weights at which a chunk starts."""
    return job.depth * chunk // job.chunk_count


def weights_at(job: Job, chunk: int, column: int) -> int:
    """The address of a weight in the first row of a chunk."""
    return job.run.tensors[1].data + (row_of(job, chunk) * job.columns + column) * FLOAT


def column_of(job: Job, strip: int) -> int:
    """Where a strip starts. The last ends with the row, and so may repeat some columns."""
    return min(strip * STRIP, job.columns - STRIP)


def aim(job: Job, tile: Tile, row: int, chunk: int, column: int) -> None:
    """Gives a tile its operands, from a row and a column on."""
    start = row_of(job, chunk)
    tile.depth, tile.weights = row_of(job, chunk + 1) - start, weights_at(job, chunk, column)
    tile.x = job.run.tensors[0].data + (row * job.depth + start) * FLOAT
    tile.x_pitch, tile.weights_pitch = job.depth * FLOAT, job.columns * FLOAT


def result_at(job: Job, row: int, column: int) -> int:
    """The address of an element of the output."""
    return job.run.tensors[2].data + (row * job.columns + column) * FLOAT


def multiply_tiles(job: Job, task: int) -> None:
    """Runs an equal share of all tiles, counted down each strip of each block in turn."""
    total, memory = job.blocks * job.strips * job.tiles, libc("malloc", SCRATCH + 64)
    if not memory:
        fail(job.run, b"there is not enough memory")
        return
    first, stop = total * task // job.task_count, total * (task + 1) // job.task_count
    while first < stop:
        cell, count = first // job.tiles, min(job.tiles - first % job.tiles, stop - first)
        top = cell // job.strips * job.tiles + first % job.tiles
        for chunk in range(job.chunk_count):
            multiply_chunk(job, top, count, cell % job.strips, chunk, (memory + 63) & -64)
        first += count
    libc("free", memory)


def multiply_chunk(job: Job, top: int, count: int, strip: int, chunk: int, scratch: int) -> None:
    """Runs `count` tiles on one chunk of a strip. Between them they fetch the next chunk."""
    tile, column, all_tiles = local(Tile, 1)[0], column_of(job, strip), job.blocks * job.tiles
    row, sums = job.rows * top // all_tiles, scratch + CHUNK * STRIP_BYTES
    is_last = chunk == job.chunk_count - 1
    aim(job, tile, row, chunk, column)
    tile.packed = scratch if count > MOST_UNPACKED else 0
    tile.every, tile.ahead = count, weights_at(job, chunk + 1, column)
    if is_last:
        tile.ahead = weights_at(job, 0, column_of(job, (strip + 1) % job.strips))
    tile.sums_pitch = tile.weights_pitch if is_last else STRIP_BYTES
    fetched = rounded_up(tile.depth, count) * tile.weights_pitch
    for number in range(top, top + count):
        tile.rows = job.rows * (number + 1) // all_tiles - row
        tile.earlier = sums if chunk else 0
        tile.sums = result_at(job, row, column) if is_last else sums
        call(job.run.program.product.tile, tile)
        row, sums = row + tile.rows, sums + tile.rows * STRIP_BYTES
        tile.x, tile.ahead = tile.x + tile.rows * tile.x_pitch, tile.ahead + fetched
        tile.weights = 0 if tile.packed else tile.weights


def stream(job: Job, pool: Pool) -> None:
    """Computes a few rows: each task takes one chunk of a piece, which is some strips wide."""
    least = max(rounded_up(job.rows * job.columns, STREAMED_SUMS), 2 if job.columns % STRIP else 1)
    job.pieces = min(max(rounded_up(job.task_count, job.chunk_count), least), job.strips)
    # With a line between rows, which would otherwise be multiples of 4 KiB apart and collide.
    job.sums_pitch = rounded_up(job.strips, job.pieces) * STRIP_BYTES + 64
    count, counters = job.pieces * job.chunk_count, job.pieces * WORD
    memory = libc("malloc", counters + 64 + count * job.rows * job.sums_pitch)
    if not memory:
        fail(job.run, b"there is not enough memory")
        return
    job.chunks_done, job.work = libc("memset", memory, 0, counters), stream_piece
    job.partials = (memory + counters + 63) & -64
    share(job, pool, count)
    libc("free", memory)


def stream_piece(job: Job, task: int) -> None:
    """Sums one chunk of a piece. Whichever task ends a piece adds up its chunks."""
    kernels, tile = job.run.program.product, local(Tile, 1)[0]
    chunk, piece = task // job.pieces, task % job.pieces
    first = job.strips * piece // job.pieces
    strips = job.strips * (piece + 1) // job.pieces - first
    column, size = min(first * STRIP, job.columns - strips * STRIP), job.rows * job.sums_pitch
    partials = job.partials + piece * job.chunk_count * size
    aim(job, tile, 0, chunk, column)
    tile.rows, tile.sums_pitch = job.rows, job.sums_pitch
    tile.sums = libc("memset", partials + chunk * size, 0, size)
    call(kernels.stream, tile, strips)
    if increment(view(list[int], view(int, job.chunks_done) + piece * WORD)) == job.chunk_count - 1:
        for row in range(job.rows):
            sums = partials + row * job.sums_pitch
            call(kernels.total, result_at(job, row, column), sums, strips, job.chunk_count, size)
