"""Output shapes of the ops that only move elements."""

from onnxfuse.patterns.facts.dims import (
    Dim,
    Polynomial,
    Shape,
    divide_exactly,
    example,
    low,
    product,
    zero_implies_zero,
)
from onnxfuse.patterns.facts.info import Site, Unproven, integers, normalize

ENDLESS = 2**62  # A slice bound beyond every dimension.


def reshape(site: Site) -> Shape:
    target, source = site.items(1), site.input(0).shape
    copies = not site.attribute("allowzero", 0)
    if source is None:
        sure = [dim != -1 and low(dim) >= copies for dim in target]
        return tuple(
            d if ok else site.symbols.fresh(64) for d, ok in zip(target, sure, strict=True)
        )
    size = product(source)
    wanted = tuple(source[i] if dim == 0 and copies else dim for i, dim in enumerate(target))
    # A computed entry cannot be -1 if another is, or if the entries multiply to the size.
    signed = -1 not in wanted and product(wanted) != size
    dims = list(wanted)
    if copies and site.always_runs:
        # There is nothing to copy past the input's rank, and -1 cannot be solved beside a zero.
        for axis, dim in enumerate(wanted):
            if axis >= len(source) or (-1 in wanted and zero_implies_zero(dim, source[axis])):
                site.symbols.exclude_zero(dim)
    for axis, dim in enumerate(wanted):
        may_copy = copies and dim not in site.symbols.nonzero
        if isinstance(dim, Polynomial) and (
            (signed and low(dim) < 0) or (may_copy and not _zero_is_zero(axis, wanted, source))
        ):
            site.symbols.doubted_zero = True
            guess = example(dim) if example(dim) > 0 else 1
            dims[axis] = site.symbols.apply("reshape", wanted, guess, tag=(axis, source, copies))
    if -1 in wanted:
        rest = product(dim for dim in dims if dim != -1)
        quotient = divide_exactly(size, rest)
        if quotient is None:
            guess = example(size) // max(example(rest), 1)
            quotient = site.symbols.apply("rest", (size, rest), guess)
        dims[wanted.index(-1)] = quotient
    return tuple(dims)


def _zero_is_zero(axis: int, target: Shape, source: Shape) -> bool:
    """Whether a computed entry of a Reshape's target stands for itself, though 0 means "copy"."""
    dim = target[axis]
    if axis >= len(source) or zero_implies_zero(dim, source[axis]):
        return True
    # Otherwise a copy must fail, by giving elements to an empty tensor.
    others = target[:axis] + target[axis + 1 :]
    return zero_implies_zero(dim, product(source)) and all(low(other) > 0 for other in others)


def flatten(site: Site) -> Shape:
    if site.input(0).shape is None:
        return site.symbols.fresh(64), site.symbols.fresh(64)
    shape, axis = site.shape(), site.attribute("axis", 1)
    return product(shape[:axis]), product(shape[axis:])


def squeeze(site: Site) -> Shape:
    shape, axes = site.shape(), site.operand(1, "axes")
    if not axes:
        if any(isinstance(dim, Polynomial) and low(dim) < 2 for dim in shape):
            raise Unproven
        return tuple(dim for dim in shape if dim != 1)
    dropped = normalize(axes, len(shape))
    for axis in dropped:
        site.require_equal(shape[axis], 1)
    return tuple(dim for axis, dim in enumerate(shape) if axis not in dropped)


def unsqueeze(site: Site) -> Shape:
    dims, axes = list(site.shape()), site.operand(1, "axes") or ()
    for axis in sorted(normalize(axes, len(dims) + len(axes))):
        dims.insert(axis, 1)
    return tuple(dims)


def transpose(site: Site) -> Shape:
    perm = site.attribute("perm")
    if perm is None:
        return site.shape()[::-1]
    shape = site.input(0).shape
    return tuple(site.symbols.fresh(64) if shape is None else shape[axis] for axis in perm)


def concat(site: Site) -> Shape:
    shapes = [site.shape(index) for index in range(len(site.inputs))]
    joined = site.axis(0, len(shapes[0]))
    dims: list[Dim] = []
    for axis, column in enumerate(zip(*shapes, strict=True)):
        distinct = tuple(dict.fromkeys(column))
        fixed = [dim for dim in distinct if isinstance(dim, int)]
        if axis == joined:
            dims.append(sum(column))
        elif len(distinct) == 1 or len(fixed) == 1:
            dims.append((fixed or distinct)[0])
        else:
            # ONNX Runtime ignores the shape of an empty input, so these need not be equal.
            tag = (axis, tuple(shapes))
            dims.append(site.symbols.apply("concat", (), example(column[-1]), tag=tag))
    return tuple(dims)


def split(site: Site) -> list[Shape]:
    shape, count = site.shape(), len(site.node.outputs)
    axis = site.axis(0, len(shape))
    sizes = site.operand(1, "split")
    if sizes:
        site.require_equal(shape[axis], sum(sizes))
    else:
        chunk = site.symbols.steps(shape[axis], count)
        sizes = (chunk,) * (count - 1) + (shape[axis] - chunk * (count - 1),)
    return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]


def slice_bounds(site: Site) -> list[tuple[int, Dim, Dim, Dim]]:
    """A Slice's (axis, start, end, step) for each axis it names."""
    starts, ends = site.operand(1, "starts") or (), site.operand(2, "ends") or ()
    axes = normalize(site.operand(3, "axes") or range(len(starts)), len(site.shape()))
    steps = site.operand(4, "steps") or (1,) * len(starts)
    return list(zip(axes, starts, ends, steps, strict=True))


def slice_range(length: int, start: int, end: int, step: int) -> range:
    """The indices that a Slice takes. Backwards, ONNX clamps differently from Python."""
    if step < 0 and end in (2**31 - 1, 2**63 - 1):
        raise Unproven  # ONNX Runtime reads these as "to the front", and the standard does not.
    return range(length)[max(start, -length) if step < 0 else start : end : step]


def slice_(site: Site) -> Shape:
    dims = list(site.shape())
    try:
        bounds = slice_bounds(site)
    except Unproven:
        return tuple(site.symbols.fresh(example(dim)) for dim in dims)
    for axis, start, end, step in bounds:
        arguments = (dims[axis], start, end, step)
        try:
            dims[axis] = _slice_length(site, *arguments)
        except Unproven:
            length, *hints = map(example, arguments)
            guess = len(range(max(length, 0))[hints[0] : hints[1] : hints[2] or 1])
            dims[axis] = site.symbols.apply("slice", arguments, guess)
    return tuple(dims)


def _slice_length(site: Site, length: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    symbols = site.symbols
    (step,) = integers([step])
    if all(isinstance(dim, int) for dim in (length, start, end)):
        return len(slice_range(*integers([length, start, end, step])))
    if step < 0:
        if start == -1 and low(-end) >= ENDLESS:
            return symbols.steps(length, -step)
        raise Unproven

    def position(bound: Dim) -> Dim:
        if bound == length or low(bound) >= ENDLESS:
            return length
        if bound == 0 or low(-bound) >= ENDLESS:
            return 0
        if low(bound) >= 0:
            return symbols.minimum(bound, length)
        if low(-bound) > 0:
            return symbols.maximum(length + bound, 0)
        raise Unproven

    first, last = position(start), position(end)
    if last == length and step == 1 and isinstance(start, int) and -ENDLESS < start < 0:
        return symbols.minimum(-start, length)
    return last if first == 0 and step == 1 else symbols.steps(last - first, step)


def gather(site: Site) -> Shape:
    shape = site.shape()
    axis = site.axis(0, len(shape))
    return shape[:axis] + site.shape(1) + shape[axis + 1 :]


def gather_nd(site: Site) -> Shape:
    *outer, depth = site.shape(1)
    return (*outer, *site.shape()[site.attribute("batch_dims", 0) + integers([depth])[0] :])


def pad(site: Site) -> Shape:
    dims = list(site.shape())
    try:
        pads = site.operand(1, "pads") or ()
        axes = normalize(site.operand(3, "axes") or range(len(dims)), len(dims))
    except Unproven:
        return tuple(site.symbols.fresh(example(dim)) for dim in dims)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] += before + after
    return tuple(dims)


def tile(site: Site) -> Shape:
    return tuple(dim * count for dim, count in zip(site.shape(), site.items(1), strict=True))
