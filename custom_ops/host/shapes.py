"""Works out a run's shapes by the region's rules. Nothing about them is trusted until checked."""

from onnxfuse.custom_ops.host.items import compute_items
from onnxfuse.custom_ops.host.tables import (
    MAX_RANK,
    NONE,
    STRIP,
    Layout,
    Outside,
    Rule,
    RuleKind,
    Run,
)
from onnxfuse.custom_ops.native.language import local, peek, view

LARGEST_SIZE = 1 << 56
TOO_LARGE = 1 << 60
MOST_ELEMENTS = 1 << 40
"""No memory holds more. A kernel stores few of its tensors, and would go on for days instead."""


def work_out(run: Run) -> bool:
    """Fills in `run.layouts`, or `run.problem`."""
    program = run.program
    run.row_rank = NONE
    for number in range(program.rule_count):
        if not apply(run, program.rules[number], run.layouts[number]):
            return False
    for number in range(program.input_count):
        parameter = program.parameters[number]
        if parameter.is_scalar and run.layouts[parameter.shape].size != 1:
            return fail(run, b"an operand that was fused as a scalar has another size")
    run.row_rank = max(run.row_rank, 0)
    return True


def fail(run: Run, problem: bytes) -> bool:
    """Records why the run cannot go on."""
    run.problem = problem
    return False


def operand(run: Run, rule: Rule, position: int) -> Layout:
    """A rule's operand, or null."""
    if position >= rule.operand_count or rule.operands[position] == NONE:
        return view(Layout, 0)
    return run.layouts[rule.operands[position]]


def apply(run: Run, rule: Rule, out: Layout) -> bool:
    """Follows one rule."""
    out.dims, out.offset, out.outside, out.rank = out.own_dims, 0, Outside.NO_WINDOW, 0
    kind = rule.kind
    if kind == RuleKind.ITEMS_OF:
        return read_items(run, rule.numbers[0], out)
    if RuleKind.DIMENSIONS <= kind <= RuleKind.MULTIPLY:
        return compute_items(run, rule, out) or fail(run, b"its shape arithmetic does not fit")
    if kind == RuleKind.LITERAL:
        out.rank, out.dims = rule.number_count, rule.numbers
        out.size = product(out, 0, out.rank)
        return True
    if kind == RuleKind.SHAPE_OF:
        out.rank, out.dims = run.tensors[rule.numbers[0]].rank, run.tensors[rule.numbers[0]].dims
    elif not derive(run, rule, out):
        return False
    if out.rank > MAX_RANK:
        return fail(run, b"a tensor has more than 32 dimensions")
    out.size = product(out, 0, out.rank)
    return out.size <= MOST_ELEMENTS or fail(run, b"a dimension is negative or too large")


def derive(run: Run, rule: Rule, out: Layout) -> bool:
    """Follows a rule that has operands."""
    kind, x, second = rule.kind, operand(run, rule, 0), operand(run, rule, 1)
    if kind == RuleKind.BROADCAST:
        for position in range(rule.operand_count):
            if not broadcast(operand(run, rule, position), out):
                return fail(run, b"its operands do not broadcast")
        return True
    if x.rank > MAX_RANK:
        return fail(run, b"a tensor has more than 32 dimensions")
    if kind == RuleKind.RESHAPE:
        return reshape(x, second, rule.numbers[0], out) or fail(run, b"it cannot be reshaped")
    if kind == RuleKind.REDUCE:
        return reduce(run, x, second, rule.numbers[0], out)
    if kind == RuleKind.PRODUCT:
        if second.rank != 2 or min(second.dims[0], second.dims[1]) < STRIP:
            return fail(run, b"it was fused for weights of another shape")
        fits = multiplied(x, second, out) and x.dims[x.rank - 1] == second.dims[0]
        return fits or fail(run, b"its operands' inner dimensions differ")
    if kind == RuleKind.SQUEEZE:
        valid = squeeze(x, second, out)
    elif kind == RuleKind.UNSQUEEZE:
        valid = unsqueeze(x, second, out)
    elif kind == RuleKind.ALIGN:
        valid = align(x, second, rule.numbers[0], out)
    elif kind == RuleKind.FLATTEN:
        valid = flatten(x, rule.numbers[0], out)
    elif RuleKind.TRANSPOSE <= kind <= RuleKind.UNTRANSPOSE:
        valid = transpose(x, second, kind == RuleKind.UNTRANSPOSE, out)
    elif kind == RuleKind.SLICE:
        axes = operand(run, rule, 3)
        valid = slice_(x, second, operand(run, rule, 2), axes, operand(run, rule, 4), out)
        for position in range(rule.number_count if valid else 0):
            dim = x.dims[axis_in(axes.dims[0], x.rank)]
            valid = valid and axis_in(rule.numbers[position], dim) != NONE
    elif kind == RuleKind.PAD:
        valid = pad(x, second, operand(run, rule, 2), rule.numbers[0], out)
    else:
        axis = axis_in(rule.numbers[0], x.rank)
        valid = axis != NONE and along_axis(run, rule, axis, out)
    return valid or fail(run, b"its axes, sizes or bounds do not fit its operands")


def along_axis(run: Run, rule: Rule, axis: int, out: Layout) -> bool:
    """Follows a rule whose first number is an axis of its first operand."""
    x, second = operand(run, rule, 0), operand(run, rule, 1)
    if rule.kind == RuleKind.SPLICE:
        return splice(x, second, axis, out)
    if rule.kind == RuleKind.SPLIT:
        return split(x, second, axis, rule.numbers[1], rule.numbers[2], out)
    if rule.kind == RuleKind.CONCAT:
        return concat(run, rule, axis, out)
    locate_part(run, rule, axis, out)
    return True


def product(shape: Layout, start: int, stop: int) -> int:
    """The product of some dimensions, or TOO_LARGE if one is negative or they could overflow."""
    total, is_empty = 1, False
    for axis in range(start, stop):
        dim = shape.dims[axis]
        if dim < 0 or ((total | dim) >> 28 and dim > LARGEST_SIZE // total):
            return TOO_LARGE
        total *= max(dim, 1)
        is_empty = is_empty or dim == 0
    return 0 if is_empty else total


def axis_in(axis: int, rank: int) -> int:
    """An axis counted from the front, or NONE if there is no such axis."""
    axis = axis + rank if axis < 0 else axis
    return axis if 0 <= axis < rank else NONE


def axis_set(axes: Layout, rank: int) -> int:
    """A bit for each axis, or NONE if one does not exist."""
    bits = 0
    for position in range(axes.rank):
        axis = axis_in(axes.dims[position], rank)
        if axis == NONE:
            return NONE
        bits |= 1 << axis
    return bits


def append(out: Layout, dim: int) -> None:
    """Adds a last dimension."""
    out.dims[out.rank] = dim
    out.rank += 1


def row_major(shape: Layout, strides: list[int]) -> None:
    """The strides of a tensor that is stored in order."""
    stride = 1
    for axis in range(shape.rank - 1, -1, -1):
        strides[axis] = stride
        stride *= shape.dims[axis]


def whole(x: Layout, out: Layout) -> None:
    """A view of all of `x`."""
    out.rank = x.rank
    row_major(x, out.strides)
    for axis in range(x.rank):
        out.dims[axis] = out.high[axis] = x.dims[axis]
        out.low[axis] = 0


def read_items(run: Run, number: int, out: Layout) -> bool:
    """Reads a tensor of integers from host memory."""
    tensor, size = run.tensors[number], run.program.parameters[number].size
    count = tensor.dims[0] if tensor.rank else 1
    if tensor.rank > 1 or count > 2 * MAX_RANK:
        return fail(run, b"a shape operand is not a short list")
    for position in range(count):
        address = tensor.data + position * size
        append(out, peek(address, 8) if size == 8 else peek(address, 4))
    return True


def broadcast(x: Layout, out: Layout) -> bool:
    """Widens `out` to hold `x` too."""
    missing = x.rank - out.rank
    if x.rank > MAX_RANK:
        return False
    if missing > 0:
        for axis in range(x.rank - 1, -1, -1):
            out.dims[axis] = out.dims[axis - missing] if axis >= missing else 1
        out.rank = x.rank
    for axis in range(x.rank):
        dim, target = x.dims[axis], out.rank - x.rank + axis
        if out.dims[target] == 1:
            out.dims[target] = dim
        elif dim != 1 and dim != out.dims[target]:
            return False
    return True


def reshape(x: Layout, target: Layout, allow_zero: int, out: Layout) -> bool:
    """Reshape, in which 0 copies a dimension and -1 takes what is left."""
    unknown = NONE
    if target.rank > MAX_RANK:
        return False
    for axis in range(target.rank):
        dim = target.dims[axis]
        if dim == 0 and not allow_zero:
            if axis >= x.rank:
                return False
            dim = x.dims[axis]
        elif dim == -1 and unknown == NONE:
            unknown, dim = axis, 1
        append(out, dim)
    known = product(out, 0, out.rank)
    if unknown != NONE and known:
        out.dims[unknown] = x.size // known
    elif unknown != NONE:
        # As in ONNX Runtime, an empty tensor's other dimensions still decide.
        out.dims[unknown] = nonzero_product(x) // nonzero_product(out)
    return product(out, 0, out.rank) == x.size


def nonzero_product(shape: Layout) -> int:
    """The product of the dimensions that are not zero."""
    total = 1
    for axis in range(shape.rank):
        total *= max(shape.dims[axis], 1)
    return total


def flatten(x: Layout, axis: int, out: Layout) -> bool:
    """Flatten."""
    axis = axis + x.rank if axis < 0 else axis
    if not 0 <= axis <= x.rank:
        return False
    append(out, product(x, 0, axis))
    append(out, product(x, axis, x.rank))
    return True


def squeeze(x: Layout, axes: Layout, out: Layout) -> bool:
    """Squeeze."""
    chosen = axis_set(axes, x.rank) if axes else 0
    for axis in range(x.rank):
        is_dropped = chosen >> axis & 1 if chosen else x.dims[axis] == 1
        if not is_dropped:
            append(out, x.dims[axis])
        elif x.dims[axis] != 1:
            return False
    return chosen != NONE


def unsqueeze(x: Layout, axes: Layout, out: Layout) -> bool:
    """Unsqueeze."""
    rank, taken = x.rank + axes.rank, 0
    chosen = axis_set(axes, rank) if rank <= MAX_RANK else NONE
    if chosen == NONE:
        return False
    for axis in range(rank):
        if chosen >> axis & 1:
            append(out, 1)
        elif taken == x.rank:
            return False
        else:
            append(out, x.dims[taken])
            taken += 1
    return True


def align(vector: Layout, x: Layout, axis: int, out: Layout) -> bool:
    """The shape in which a vector broadcasts along one axis of `x`."""
    if vector.size == 1:
        return True
    axis = axis_in(axis, x.rank)
    if axis == NONE or vector.rank != 1 or x.dims[axis] != vector.size:
        return False
    for later in range(axis, x.rank):
        append(out, vector.size if later == axis else 1)
    return True


def splice(x: Layout, dims: Layout, axis: int, out: Layout) -> bool:
    """`x` with one axis reshaped to `dims`."""
    if dims.rank > MAX_RANK or dims.size != x.dims[axis]:
        return False
    for position in range(x.rank + dims.rank - 1):
        if axis <= position < axis + dims.rank:
            append(out, dims.dims[position - axis])
        else:
            append(out, x.dims[position if position < axis else position - dims.rank + 1])
    return True


def reduce(run: Run, x: Layout, axes: Layout, first: int, out: Layout) -> bool:
    """The shape of a reduction that keeps its dimensions. All of a region's take the same axes."""
    row_rank = axes.rank if axes else x.rank - first if first >= 0 else -first
    kept = x.rank - row_rank
    is_trailing = (
        kept >= 0
        and row_rank >= 0
        and (not axes or axis_set(axes, x.rank) == (1 << x.rank) - (1 << kept))
    )
    if not is_trailing or (run.row_rank != NONE and run.row_rank != row_rank):
        return fail(run, b"its reductions were fused for other axes")
    run.row_rank = row_rank
    for axis in range(x.rank):
        append(out, x.dims[axis] if axis < kept else 1)
    return True


def multiplied(x: Layout, weights: Layout, out: Layout) -> bool:
    """MatMul, by a matrix."""
    for axis in range(x.rank):
        append(out, x.dims[axis] if axis < x.rank - 1 else weights.dims[1])
    return x.rank > 0


def transpose(x: Layout, permutation: Layout, is_inverse: bool, out: Layout) -> bool:
    """Transpose; or, inverted, where each element of `x` lands in its transpose."""
    rank = x.rank
    if permutation and (permutation.rank != rank or axis_set(permutation, rank) != (1 << rank) - 1):
        return False
    strides, stride = local(int, MAX_RANK), 1
    row_major(x, strides)
    out.rank = rank
    for axis in range(rank - 1, -1, -1):
        source = axis_in(permutation.dims[axis], rank) if permutation else rank - 1 - axis
        target = source if is_inverse else axis
        out.dims[target] = x.dims[source]
        out.strides[target] = stride if is_inverse else strides[source]
        stride *= x.dims[source]
    return True


def slice_(
    x: Layout, starts: Layout, ends: Layout, axes: Layout, steps: Layout, out: Layout
) -> bool:
    """Slice."""
    count, seen = starts.rank, 0
    if ends.rank != count or (axes and axes.rank != count) or (steps and steps.rank != count):
        return False
    whole(x, out)
    for position in range(count):
        axis = axis_in(axes.dims[position] if axes else position, x.rank)
        step = max(min(steps.dims[position], TOO_LARGE), -TOO_LARGE) if steps else 1
        if axis == NONE or step == 0 or seen >> axis & 1:
            return False
        seen |= 1 << axis
        dim, start, end = x.dims[axis], starts.dims[position], ends.dims[position]
        start = start + dim if start < 0 else start
        if step > 0:
            start = max(min(start, dim), 0)
            span = max(min(end + dim if end < 0 else end, dim), 0) - start
        else:
            start = min(max(start, 0), dim - 1)
            # ONNX Runtime reads the largest int32 and int64 as "to the end", in either direction.
            is_open = end == 0x7FFFFFFF or end == 0x7FFFFFFFFFFFFFFF
            span = start - (-1 if is_open else max(min(end + dim if end < 0 else end, dim), -1))
        out.dims[axis] = (span - 1) // abs(step) + 1 if span > 0 else 0
        out.offset += start * out.strides[axis]
        out.strides[axis] *= step if out.dims[axis] > 1 else 0
    return True


def split(x: Layout, sizes: Layout, axis: int, part: int, parts: int, out: Layout) -> bool:
    """One output of Split. Without sizes, the last part is the shorter."""
    dim, start = x.dims[axis], 0
    if sizes and sizes.rank != parts:
        return False
    whole(x, out)
    for number in range(parts):
        size = sizes.dims[number] if sizes else min((dim + parts - 1) // parts, dim - start)
        if not 0 <= size <= dim:
            return False
        if number == part:
            out.dims[axis], out.offset = size, start * out.strides[axis]
        start += size
    return start == dim


def pad(x: Layout, pads: Layout, axes: Layout, outside: int, out: Layout) -> bool:
    """Pad. Negative amounts crop first, and a mode that repeats elements needs some to be left."""
    count = axes.rank if axes else x.rank
    if pads.rank != 2 * count:
        return False
    whole(x, out)
    out.outside = outside
    for position in range(count):
        axis = axis_in(axes.dims[position] if axes else position, x.rank)
        before, after = pads.dims[position], pads.dims[count + position]
        if axis == NONE or not (
            -LARGEST_SIZE < min(before, after) <= max(before, after) < LARGEST_SIZE
        ):
            return False
        out.dims[axis] = before + x.dims[axis] + after
        out.low[axis], out.high[axis] = before, before + x.dims[axis]
    is_hollow = False
    for axis in range(x.rank):
        out.offset -= out.low[axis] * out.strides[axis]
        is_hollow = is_hollow or min(out.high[axis], out.dims[axis]) <= max(out.low[axis], 0)
    return not is_hollow or outside == Outside.NOTHING or product(out, 0, out.rank) == 0


def concat(run: Run, rule: Rule, axis: int, out: Layout) -> bool:
    """Concat. As in ONNX Runtime, empty parts need not match the others."""
    model = operand(run, rule, 0)
    for position in range(rule.operand_count):
        part = operand(run, rule, position)
        if part.rank != model.rank:
            return False
        model = part if part.size and not model.size else model
    whole(model, out)
    out.dims[axis], fits = 0, True
    for position in range(rule.operand_count):
        part = operand(run, rule, position)
        for other in range(part.rank):
            if (
                other != axis
                and part.dims[other] != model.dims[other]
                and (part.size or part.dims[axis])
            ):
                fits = False
        out.dims[axis] += part.dims[axis]
    return fits or product(out, 0, out.rank) == 0


def locate_part(run: Run, rule: Rule, axis: int, out: Layout) -> None:
    """Where a part lies in a Concat: as a window on the whole, or as a place in it."""
    total, part, start = operand(run, rule, 0), operand(run, rule, rule.operand_count - 1), 0
    for position in range(1, rule.operand_count - 1):
        start += operand(run, rule, position).dims[axis]
    whole(total, out)
    if rule.kind == RuleKind.PLACE:
        out.dims[axis], out.offset = part.dims[axis], start * out.strides[axis]
    else:
        row_major(part, out.strides)
        out.outside, out.offset = Outside.NOTHING, -start * out.strides[axis]
        out.low[axis], out.high[axis] = start, start + part.dims[axis]
