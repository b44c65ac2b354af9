"""Multiplies by a matrix of weights on the CPU, reading the weights as the model stores them.

For few rows, ONNX Runtime's MatMul takes the time of its arithmetic plus that of fetching its
weights. Here, each block of weights is fetched during the arithmetic on the one before.

The weights' rows are cut into chunks, by their number alone. Each chunk is summed in order, and
then the chunks are, so a result depends neither on the batch nor on the threads.
"""

from __future__ import annotations

from onnxfuse.custom_ops.host.shapes import fail
from onnxfuse.custom_ops.host.tables import STRIP, Run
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
"""Their sums and one row of weights fill the registers. Up to this many rows are streamed."""
CHUNK = 384
"""The most rows of weights in a chunk. With 128, large products take 5% longer."""
BLOCK_TILES = 40
"""The tiles that share a packed chunk. From 20 to 80 made no difference."""
STREAMED_STRIPS = 32
"""The most in a streamed piece, so that its sums stay near the core."""
LEAST_WORK = 1 << 19
"""Multiplications in a task, about 5 us. Fetching a weight counts as `TILE_ROWS`."""
FLOAT = 4


class Tile(Struct):
    """What a kernel multiplies: `rows` by `depth` floats, and `depth` by `width` weights.

    Pitches are the bytes from one row to the next.
    """

    rows: int
    depth: int
    width: int
    x: int
    x_pitch: int
    weights: int
    """Null once they are packed."""
    weights_pitch: int
    packed: int
    """Where a tile leaves its weights for those below it, as floats without gaps."""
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
    size: int
    strips: int
    chunk_count: int
    chunk_depth: int
    task_count: int
    work: Address
    started: list[int] = inline(1)
    ended: list[int] = inline(1)

    blocks: int
    tiles: int
    """In each block."""

    pieces: int
    piece_bytes: int
    partials: int
    """The sums of each chunk of each piece."""
    chunks_done: list[int]


def multiply(run: Run, pool: Pool) -> None:
    """Computes the output of a region that is a product."""
    job, weight = local(Job, 1)[0], run.tensors[1]
    job.run, job.depth, job.columns = run, weight.dims[0], weight.dims[1]
    job.rows = run.layouts[run.program.parameters[0].shape].size // job.depth
    job.size, job.strips = run.program.parameters[0].size, rounded_up(job.columns, STRIP)
    # An even number, which two threads can share without cutting the weights' rows.
    job.chunk_count = 2 * rounded_up(job.depth, 2 * CHUNK) if job.depth > 256 else 1
    job.chunk_depth = rounded_up(job.depth, job.chunk_count)
    worth = (job.rows + TILE_ROWS) * (job.depth * job.columns // STRIP) // (LEAST_WORK // STRIP)
    job.task_count = max(min(min(worth, MOST_TASKS), 2 * max(run.program.threads, 1)), 1)
    if job.rows > TILE_ROWS:
        tiles = rounded_up(job.rows, TILE_ROWS)
        job.blocks = rounded_up(tiles, BLOCK_TILES)
        job.tiles, job.work = rounded_up(tiles, job.blocks), multiply_tiles
        share(job, pool, job.task_count)
    elif job.rows:
        stream(job, pool)


def rounded_up(count: int, divisor: int) -> int:
    """A quotient."""
    return (count + divisor - 1) // divisor


def share(job: Job, pool: Pool, count: int) -> None:
    """Runs `count` tasks."""
    job.started[0] = job.ended[0] = 0
    if job.task_count > 1:
        call(pool.parallel_for, pool.context, run_task, count, 0, job)
    for task in range(count if job.task_count == 1 else 0):
        run_task(job, task)


def run_task(job: Job, task: int) -> None:
    """ONNX Runtime does not say how many threads it has, so this notes how many were seen at once.

    Later products make twice as many tasks. Fewer would idle threads, and more would cost each
    task the weights that the one before it fetched.
    """
    program, busy = job.run.program, increment(job.started) + 1 - job.ended[0]
    if busy > program.threads:
        program.threads = busy
    # A packed chunk, a block's sums, and a tile's widened rows.
    floats = (TILE_ROWS + STRIP) * job.chunk_depth + BLOCK_TILES * TILE_ROWS * STRIP
    memory = libc("malloc", floats * FLOAT + 64)
    if memory:
        call(job.work, job, task, (memory + 63) & -64)
    else:
        fail(job.run, b"there is not enough memory")
    libc("free", memory)
    increment(job.ended)


def row_of(job: Job, chunk: int) -> int:
    """The row of weights at which a chunk starts."""
    return job.depth * chunk // job.chunk_count


def weights_at(job: Job, chunk: int, column: int) -> int:
    """The address of a weight in the first row of a chunk."""
    return job.run.tensors[1].data + (row_of(job, chunk) * job.columns + column) * job.size


def column_of(job: Job, strip: int) -> int:
    """Where a strip starts. The last ends with the row, and so may repeat some columns."""
    return min(strip * STRIP, job.columns - STRIP)


def point_at_rows(job: Job, tile: Tile, row: int, chunk: int, buffer: int) -> None:
    """Gives a tile its part of the first operand. Halves are widened into `buffer`."""
    start = row_of(job, chunk)
    tile.depth = row_of(job, chunk + 1) - start
    tile.x = job.run.tensors[0].data + (row * job.depth + start) * job.size
    tile.x_pitch, tile.weights_pitch = job.depth * job.size, job.columns * job.size
    if job.size != FLOAT:
        pitch = job.chunk_depth * FLOAT
        for line in range(tile.rows):
            source = tile.x + line * tile.x_pitch
            call(job.run.program.product.widen, buffer + line * pitch, source, tile.depth, 1, 0)
        tile.x, tile.x_pitch = buffer, pitch


def multiply_tiles(job: Job, task: int, scratch: int) -> None:
    """Runs an equal share of all tiles, counted down each strip of each block in turn."""
    total = job.blocks * job.strips * job.tiles
    first, stop = total * task // job.task_count, total * (task + 1) // job.task_count
    while first < stop:
        top, cell = first % job.tiles, first // job.tiles
        count = min(job.tiles - top, stop - first)
        top += cell // job.strips * job.tiles
        for chunk in range(job.chunk_count):
            multiply_chunk(job, top, count, cell % job.strips, chunk, scratch)
        first += count


def multiply_chunk(job: Job, top: int, count: int, strip: int, chunk: int, scratch: int) -> None:
    """Runs `count` tiles on one chunk of a strip. Between them they fetch the next chunk."""
    program, tile, all_tiles = job.run.program, local(Tile, 1)[0], job.blocks * job.tiles
    column, is_last, pitch = column_of(job, strip), chunk == job.chunk_count - 1, STRIP * FLOAT
    sums = scratch + job.chunk_depth * pitch
    widened = sums + BLOCK_TILES * TILE_ROWS * pitch
    tile.width, tile.every = program.cpu_lanes, count * STRIP // program.cpu_lanes
    tile.ahead = weights_at(job, chunk + 1, column)
    if is_last:
        tile.ahead = weights_at(job, 0, column_of(job, (strip + 1) % job.strips))
    row = job.rows * top // all_tiles
    for number in range(count):
        tile.rows = job.rows * (top + number + 1) // all_tiles - row
        point_at_rows(job, tile, row, chunk, widened)
        y = job.run.tensors[2].data + (row * job.columns + column) * job.size
        for part in range(STRIP // tile.width):
            offset = part * tile.width
            tile.weights = 0 if number else weights_at(job, chunk, column + offset)
            tile.packed = scratch + offset * job.chunk_depth * FLOAT
            tile.sums, tile.sums_pitch = sums + offset * FLOAT, pitch
            tile.earlier = tile.sums if chunk else 0
            if is_last and job.size == FLOAT:
                tile.sums, tile.sums_pitch = y + offset * FLOAT, tile.weights_pitch
            call(program.cpu_kernel, tile)
            tile.ahead += rounded_up(job.chunk_depth, tile.every) * tile.weights_pitch
        for line in range(tile.rows if is_last and job.size != FLOAT else 0):
            target = y + line * tile.weights_pitch
            call(program.product.total, target, sums + line * pitch, STRIP, 1, 0)
        row, sums = row + tile.rows, sums + tile.rows * pitch


def stream(job: Job, pool: Pool) -> None:
    """With so few rows only memory counts, and that is fastest along the rows of the weights."""
    least = max(rounded_up(job.strips, STREAMED_STRIPS), 2 if job.columns % STRIP else 1)
    job.pieces = min(max(rounded_up(job.task_count, job.chunk_count), least), job.strips)
    job.piece_bytes = job.rows * rounded_up(job.strips, job.pieces) * STRIP * FLOAT
    count, counters = job.pieces * job.chunk_count, job.pieces * WORD
    memory = libc("malloc", counters + 64 + count * job.piece_bytes)
    if not memory:
        fail(job.run, b"there is not enough memory")
        return
    job.chunks_done, job.work = libc("memset", memory, 0, counters), stream_piece
    job.partials = (memory + counters + 63) & -64
    share(job, pool, count)
    libc("free", memory)


def stream_piece(job: Job, task: int, scratch: int) -> None:
    """Sums one chunk of some strips. Whichever task ends a piece adds up its chunks."""
    kernels, tile = job.run.program.product, local(Tile, 1)[0]
    chunk, piece = task // job.pieces, task % job.pieces
    first = job.strips * piece // job.pieces
    tile.rows, tile.width = job.rows, (job.strips * (piece + 1) // job.pieces - first) * STRIP
    column = min(first * STRIP, job.columns - tile.width)
    partials = job.partials + piece * job.chunk_count * job.piece_bytes
    point_at_rows(job, tile, 0, chunk, scratch)
    tile.weights, tile.sums_pitch = weights_at(job, chunk, column), tile.width * FLOAT
    tile.sums = libc("memset", partials + chunk * job.piece_bytes, 0, job.piece_bytes)
    call(kernels.stream, tile)
    if increment(view(list[int], view(int, job.chunks_done) + piece * WORD)) == job.chunk_count - 1:
        for row in range(job.rows):
            y = job.run.tensors[2].data + (row * job.columns + column) * job.size
            sums = partials + row * tile.sums_pitch
            call(kernels.total, y, sums, tile.width, job.chunk_count, job.piece_bytes)
