"""Cuts a run into boxes: nested loops in which every operand moves by plain strides.

A launch starts as one flat loop. Following a view or a broadcast may show that the loop runs over
the end of an axis. The loop is then split into two nested ones where that is exact, and otherwise
cut short, leaving the rest for another box. So any chain of views works at any shape, and the
usual ones become a single box with as few loops as possible.
"""

from onnxfuse.custom_ops.host.ports import box_at, box_size, ports_of
from onnxfuse.custom_ops.host.shapes import fail, product
from onnxfuse.custom_ops.host.tables import (
    BOX_RANK,
    MAX_RANK,
    NONE,
    SPACE,
    Box,
    Layout,
    Outside,
    Run,
    Site,
    Tensor,
)
from onnxfuse.custom_ops.native.language import Struct, call, inline, libc, local, size_of, view

BOTH_HALVES = 1 << 32 | 1
FITS, CHANGED, FAILED = 0, 1, 2


class Position(Struct):
    """A flat position in some tensor, as a function of the loop counters."""

    is_used: bool
    offset: int
    stride: list[int] = inline(BOX_RANK)


class Loops(Struct):
    """Loops, innermost first, and the part of the launch that they cover."""

    rank: int
    row_rank: int
    extent: list[int] = inline(BOX_RANK)
    position: Position = inline()
    later: int
    """The loops that were cut off and are still to do."""


class Axes(Struct):
    """A view, innermost axis first, with neighbours merged where they run on."""

    rank: int
    offset: int
    outside: int
    size: list[int] = inline(MAX_RANK)
    stride: list[int] = inline(MAX_RANK)
    low: list[int] = inline(MAX_RANK)
    high: list[int] = inline(MAX_RANK)


class Stretch(Struct):
    """The indices along an axis that go on evenly from one, which shows the element at `index`."""

    low: int
    high: int
    index: int
    slope: int


class Walk(Struct):
    """The making of boxes."""

    run: Run
    space: Layout
    users: int
    positions: list[Position]
    """One for each site, then one for each port."""
    known: int
    """How many positions are worked out."""
    boxes: int
    box_count: int
    loops: Loops = inline()
    axes: Axes = inline()


def execute(run: Run) -> None:
    """Computes every output. Store 0 goes last, because it may overwrite an input."""
    program, walk = run.program, local(Walk, 1)[0]
    walk.run, walk.box_count = run, 0
    walk.positions = local(Position, program.site_count + program.load_count + program.store_count)
    walk.boxes = view(int, local(int, program.boxes_per_launch * box_size(program) // 8))
    for first in range(program.store_count - 1, -1, -1):
        space, stores = run.layouts[program.stores[first].space], 0
        for other in range(program.store_count):
            stores |= same_shape(space, run.layouts[program.stores[other].space]) << other
        if stores & -stores == 1 << first:
            cover(walk, space, stores)
    flush(walk)


def flush(walk: Walk) -> None:
    """Launches the boxes that have gathered."""
    if walk.box_count and not walk.run.problem:
        call(walk.run.launch, walk.run, walk.boxes, walk.box_count)
    walk.box_count = 0


def same_shape(a: Layout, b: Layout) -> bool:
    """Whether two shapes are equal, but for leading ones."""
    if a.size != b.size:
        return False
    for back in range(1, max(a.rank, b.rank) + 1):
        if dim_from_end(a, back) != dim_from_end(b, back):
            return False
    return True


def dim_from_end(shape: Layout, back: int) -> int:
    """A dimension as broadcasting sees it."""
    return shape.dims[shape.rank - back] if back <= shape.rank else 1


def row_length(run: Run, shape: Layout) -> int:
    """The elements that one reduction takes."""
    return product(shape, max(shape.rank - run.row_rank, 0), shape.rank)


def cover(walk: Walk, space: Layout, stores: int) -> None:
    """Makes the boxes that compute `stores` over all of `space`."""
    program, loops, length = walk.run.program, walk.loops, row_length(walk.run, space)
    walk.space, walk.users = space, stores * BOTH_HALVES
    if length == 0:
        walk.space = local(Layout, 1)[0]
        only_rows(walk, space)
    if walk.space.size == 0 or not walk.users:
        return
    loops.row_rank, loops.later, loops.position.offset = program.reduction_count > 0, 0, 0
    loops.position.is_used, loops.rank = True, loops.row_rank + 1
    loops.extent[0], loops.position.stride[0] = max(length, 1), 1
    loops.extent[loops.row_rank] = walk.space.size // max(length, 1)
    loops.position.stride[loops.row_rank] = max(length, 1)
    while True:
        if not walk.run.problem and resolve(walk):
            describe(walk, box_at(program, walk.boxes, walk.box_count), length)
            walk.box_count += 1
        if walk.box_count == program.boxes_per_launch:
            flush(walk)
        later = loops.later
        if not later:
            return
        libc("memcpy", loops, later, size_of(Loops))
        libc("free", later)


def only_rows(walk: Walk, space: Layout) -> None:
    """Empty rows still have a sum. Visits each row once, and reads nothing."""
    program, rows = walk.run.program, walk.space
    rows.rank, rows.dims = space.rank, rows.own_dims
    for axis in range(space.rank):
        rows.dims[axis] = space.dims[axis] if axis < space.rank - walk.run.row_rank else 1
    rows.size = product(rows, 0, rows.rank)
    per_row = 0
    for number in range(program.store_count):
        per_row |= program.stores[number].per_row << number
    walk.users &= per_row << 32


def resolve(walk: Walk) -> bool:
    """Finds the position of every site and port, changing the loops until all have one."""
    run, program = walk.run, walk.run.program
    for number in range(program.site_count):
        site, position = program.sites[number], walk.positions[number]
        parent = walk.loops.position if site.parent == NONE else walk.positions[site.parent]
        walk.known = number
        position.is_used = parent.is_used and site.users & walk.users != 0
        if position.is_used:
            read_site(walk, site)
            if not follow(walk, parent, position):
                return False
    for number in range(program.load_count + program.store_count):
        port, position = program.ports[number], walk.positions[program.site_count + number]
        walk.known = program.site_count + number
        position.is_used = (
            port.site != NONE and port.users & walk.users != 0 and walk.positions[port.site].is_used
        )
        if position.is_used:
            read_tensor(walk.axes, run.tensors[port.tensor])
            if not follow(walk, walk.positions[port.site], position):
                return False
    walk.known += 1
    return keep_within_reach(walk)


def add_axis(axes: Axes, size: int, stride: int, low: int, high: int) -> None:
    """Adds an outer axis."""
    last, is_whole = axes.rank - 1, low <= 0 and high >= size
    if size == 1 and is_whole:
        return
    runs_on = last >= 0 and stride == axes.stride[last] * axes.size[last]
    runs_on = runs_on and (is_whole or axes.outside == Outside.NOTHING)
    if runs_on and axes.low[last] == 0 and axes.high[last] == axes.size[last]:
        inner = axes.size[last]
    else:
        last, inner = last + 1, 1
        axes.rank, axes.stride[last] = last + 1, stride
    axes.size[last] = size * inner
    axes.low[last], axes.high[last] = (
        min(max(low, 0), size) * inner,
        max(min(high, size), 0) * inner,
    )


def read_site(walk: Walk, site: Site) -> None:
    """Sets `walk.axes` to a site's step. No axes and no offset leave a position as it is."""
    axes, shape = walk.axes, walk.run.layouts[site.shape]
    axes.rank, axes.offset, axes.outside = 0, 0, shape.outside
    if site.frame == NONE:
        axes.offset = shape.offset
        for axis in range(shape.rank - 1, -1, -1):
            dim = shape.dims[axis]
            low = shape.low[axis] if shape.outside else 0
            add_axis(
                axes, dim, shape.strides[axis], low, shape.high[axis] if shape.outside else dim
            )
        return
    frame, stride = walk.space if site.frame == SPACE else walk.run.layouts[site.frame], 1
    if frame.size != shape.size:
        for back in range(1, frame.rank + 1):
            dim, own = dim_from_end(frame, back), dim_from_end(shape, back)
            add_axis(axes, dim, stride if own != 1 else 0, 0, dim)
            stride *= own


def read_tensor(axes: Axes, tensor: Tensor) -> None:
    """Sets `axes` to the step from a tensor's flat positions to its memory."""
    axes.rank, axes.offset = 0, 0
    if tensor.strides:
        for axis in range(tensor.rank - 1, -1, -1):
            add_axis(axes, tensor.dims[axis], tensor.strides[axis], 0, tensor.dims[axis])


def follow(walk: Walk, source: Position, target: Position) -> bool:
    """Takes `source` through `walk.axes`."""
    if walk.axes.rank == 0:
        target.offset = source.offset + walk.axes.offset
        for loop in range(walk.loops.rank):
            target.stride[loop] = source.stride[loop]
        return True
    outcome = CHANGED
    while outcome == CHANGED:
        outcome = try_to_follow(walk, source, target)
    return outcome == FITS


def try_to_follow(walk: Walk, source: Position, target: Position) -> int:
    """Assigns each loop to an axis, and changes the loops if some axis cannot hold its own."""
    axes, loops = walk.axes, walk.loops
    rest, pitch, stretch = source.offset, 1, local(Stretch, 1)[0]
    target.offset = axes.offset
    for loop in range(loops.rank):
        target.stride[loop] = 0
    for axis in range(axes.rank):
        size = axes.size[axis]
        start = rest % size if rest else 0
        rest = rest // size if rest else 0
        is_shown = find_stretch(axes, axis, start, stretch)
        low, high = stretch.low, stretch.high
        first, last, widest, widest_step = start, start, NONE, 0
        for loop in range(loops.rank):
            stride = source.stride[loop]
            if loops.extent[loop] > 1 and pitch <= abs(stride) < pitch * size:
                if stride % pitch:
                    return cut(walk, loop, 1)
                step = stride // pitch
                target.stride[loop] = step * stretch.slope * axes.stride[axis]
                first += min(step * (loops.extent[loop] - 1), 0)
                last += max(step * (loops.extent[loop] - 1), 0)
                if abs(step) > abs(widest_step):
                    widest, widest_step = loop, step
        if first < 0 or last >= size:
            period = size // abs(widest_step)
            if size % widest_step == 0 and period < loops.extent[widest]:
                return nest(walk, widest, period)
        if first < low or last >= high:
            excess = last - high + 1 if widest_step > 0 else low - first
            steps = (excess + abs(widest_step) - 1) // abs(widest_step)
            return cut(walk, widest, max(loops.extent[widest] - steps, 1) if excess > 0 else 1)
        if not is_shown:
            target.is_used = False
            return FITS
        target.offset += stretch.index * axes.stride[axis]
        pitch *= size
    return FITS


def find_stretch(axes: Axes, axis: int, at: int, out: Stretch) -> bool:
    """The stretch around an index. Returns whether any elements are shown there."""
    low, high, size = axes.low[axis], axes.high[axis], axes.size[axis]
    out.low, out.high, out.index, out.slope = low, high, at, 1
    if low <= at < high:
        return True
    period = high - low - (axes.outside == Outside.REFLECT)
    if axes.outside < Outside.REFLECT or high - low == 1:
        out.low, out.high = 0 if at < low else high, low if at < low else size
        out.index, out.slope = low if at < low else high - 1, 0
        return axes.outside != Outside.NOTHING
    turns = (at - low - (period - 1 if at < low else 0)) // period
    first = low + turns * period
    out.low, out.high, out.index = max(first, 0), min(first + period, size), low + at - first
    if axes.outside == Outside.REFLECT and turns & 1:
        out.index, out.slope = high - 1 - (at - first), -1
    return True


def cut(walk: Walk, loop: int, keep: int) -> int:
    """Ends a loop after `keep` steps, and leaves the rest for later."""
    loops = walk.loops
    later = view(Loops, libc("malloc", size_of(Loops)) if loop >= loops.row_rank else 0)
    if not later:
        fail(walk.run, b"its rows cannot be reduced in this layout")
        return FAILED
    libc("memcpy", later, loops, size_of(Loops))
    later.extent[loop] -= keep
    later.position.offset += keep * loops.position.stride[loop]
    loops.extent[loop], loops.later = keep, view(int, later)
    return CHANGED


def nest(walk: Walk, loop: int, inner: int) -> int:
    """Turns a loop into two, of which the inner takes `inner` steps."""
    loops = walk.loops
    extent = loops.extent[loop]
    if extent % inner:
        return cut(walk, loop, extent - extent % inner)
    if loops.rank == BOX_RANK:
        if loops.extent[BOX_RANK - 1] > 1 or loops.row_rank == BOX_RANK:
            return cut(walk, BOX_RANK - 1, 1)
        loops.rank -= 1
    for number in range(-1, walk.known):
        position = walk.positions[number] if number >= 0 else loops.position
        open_gap(position.stride, loop, loops.rank)
        position.stride[loop + 1] *= inner
    open_gap(loops.extent, loop, loops.rank)
    loops.extent[loop], loops.extent[loop + 1] = inner, extent // inner
    loops.rank += 1
    loops.row_rank += loop < loops.row_rank
    return CHANGED


def open_gap(items: list[int], position: int, count: int) -> None:
    """Repeats one item, moving the later ones up."""
    for later in range(count, position, -1):
        items[later] = items[later - 1]


def keep_within_reach(walk: Walk) -> bool:
    """Cuts a box down to what the device can count."""
    program, loops = walk.run.program, walk.loops
    for number in range(program.load_count + program.store_count):
        position = walk.positions[program.site_count + number]
        for loop in range(loops.row_rank, loops.rank if position.is_used else 0):
            stride = abs(position.stride[loop]) * program.ports[number].size
            is_too_far = stride * (loops.extent[loop] - 1) >= walk.run.reach
            if is_too_far and cut(walk, loop, max(walk.run.reach // stride, 1)) == FAILED:
                return False
    return True


def describe(walk: Walk, box: Box, length: int) -> None:
    """Writes the resolved loops as a box, without those that are idle or run on from the last."""
    run, program, loops, ports = walk.run, walk.run.program, walk.loops, ports_of(box)
    port_count = program.load_count + program.store_count
    for number in range(port_count):
        port, position = program.ports[number], walk.positions[program.site_count + number]
        data = run.tensors[port.tensor].data
        ports[number].address = (
            data + position.offset * port.size
            if position.is_used
            else data
            if port.site == NONE
            else 0
        )
    box.rank, box.row_rank, box.count, box.length, box.windows = 0, 0, 1, length, 0
    for loop in range(loops.rank):
        extent, is_first = loops.extent[loop], loop == 0 or loop == loops.row_rank
        runs_on, is_idle = not is_first, not is_first and box.extent[box.rank - 1] == 1
        for number in range(port_count):
            position, strides = walk.positions[program.site_count + number], ports[number].stride
            strides[box.rank] = (
                position.stride[loop] * program.ports[number].size if position.is_used else 0
            )
            if is_idle:
                strides[box.rank - 1] = strides[box.rank]
            runs_on = (
                runs_on and strides[box.rank] == strides[box.rank - 1] * box.extent[box.rank - 1]
            )
        if runs_on or (extent == 1 and not is_first):
            box.extent[box.rank - 1] *= extent
        else:
            box.extent[box.rank] = extent
            box.rank += 1
        if loop < loops.row_rank:
            box.row_rank = box.rank
        else:
            box.count *= extent
    for number in range(program.site_count):
        if program.sites[number].window != NONE:
            box.windows |= (walk.positions[number].is_used != 0) << program.sites[number].window
    for number in range(program.sum_count):
        box.summed[number] = row_length(run, run.layouts[program.sums[number]])
