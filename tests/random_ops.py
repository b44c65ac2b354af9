"""The steps of `random_graphs`. Each extends a graph `g` from a value `x`, or raises `Misfit`."""

import operator

import numpy as np
from random_graphs import ONE, RUNS, broadcast, each, fixed, is_allowed, map_fixed, product, require

from onnxfuse.custom_ops.dtypes import FLOATS, INTEGERS, UNSIGNED, DType

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Identity LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""".split()  # noqa: SIM905
BINARY = "Add Sub Mul Div And Or Xor BitwiseAnd BitwiseOr BitwiseXor".split()  # noqa: SIM905
COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
REDUCES = ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare")
_WITH_ALPHA = ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "Swish", "ThresholdedRelu")


def _axis(g, x):
    require(x.shape)
    return g.random.randrange(len(x.shape))


def _spelled(g, axis, rank):
    """An axis from the front or, where the operator set allows, from the back."""
    return axis - rank if g.opset >= 11 and g.chance(0.5) else axis


def _with(shape, axis, *dims):
    return [*shape[:axis], *dims, *shape[axis + 1 :]]


def _with_axes(g, op_type, x, axes, shape, since=13, **attributes):
    if g.opset < since:
        return g.op(op_type, [x], shape, axes=axes, **attributes)
    return g.op(op_type, [x, g.constant(DType.int64, axes)], shape, **attributes)


def unary(g, x):
    op_type, attributes = g.pick(*UNARY), {}
    if op_type in _WITH_ALPHA and g.chance(0.6):
        attributes = {"alpha": g.pick(0.1, 1.0, 1.5)}
    if op_type == "Gelu":
        attributes = {"approximate": g.pick("none", "tanh")}
    g.apply(op_type, x, **attributes)


def binary(g, x):
    op_type = g.pick(*BINARY, "Add", "Mul")
    if op_type == "Div" and x.dtype in INTEGERS:
        g.apply(op_type, x, g.constant(x.dtype, g.pick(1, 2, 7, 3 if x.dtype in UNSIGNED else -3)))
    else:
        g.apply(op_type, *g.random.sample([x, g.operand(x.dtype, x.shape)], 2))


def cheap(g, x):
    """Few distinct kernels, so that examples about layout come from the cache."""
    g.apply("Add", x, g.operand(x.dtype, x.shape)) if g.chance(0.7) else g.apply("Neg", x)


def variadic(g, x):
    others = [g.operand(x.dtype, x.shape, may_grow=g.opset > 7) for _ in range(g.pick(0, 1, 1, 2))]
    op_type = g.pick("Max", "Min", "Sum", "Mean")
    require((g.opset > 7 and op_type != "Mean") or all(v.shape == x.shape for v in others))
    g.apply(op_type, x, *others)


def with_parameter(g, x):
    match g.pick("Pow", "Mod", "BitShift", "PRelu", "Clip"):
        case "Pow":
            require(x.dtype in FLOATS)
            exponent = g.constant(x.dtype, g.pick(-2, -1, -0.5, 0, 0.5, 1, 1.5, 2, 2, 3, 4, 2.5))
            g.apply("Pow", x, exponent if g.chance(0.8) else g.operand(x.dtype, x.shape))
        case "Mod":
            divisor = g.constant(x.dtype, g.pick(2, 5, 3 if x.dtype in UNSIGNED else -3))
            g.apply("Mod", x, divisor, fmod=int(x.dtype in FLOATS))
        case "BitShift":
            amount = g.constant(x.dtype, g.pick(0, 1, 7))
            g.apply("BitShift", x, amount, direction=g.pick("LEFT", "RIGHT"))
        case "PRelu":
            g.apply("PRelu", x, g.operand(x.dtype, x.shape, may_grow=False))
        case "Clip" if g.opset < 12 and x.dtype is DType.float16:
            # ONNX Runtime has no such kernel, and takes an omitted bound from float32.
            require(g.opset < 11)
            g.op("Clip", [x], x.shape, min=-1.0, max=6.0)
        case "Clip" if g.opset < 11:
            g.op("Clip", [x], x.shape, **g.pick({"min": -1.0}, {"min": 0.0, "max": 6.0}))
        case "Clip":
            bounds = [g.weight(x.dtype, []) if g.chance(0.7) else None for _ in range(2)]
            g.op("Clip", [x, *bounds], x.shape)


def select(g, x):
    if g.chance(0.2):
        mask = g.apply(g.pick("IsNaN", "IsInf"), x, dtype=DType.bool)
    elif g.chance(0.7):
        mask = g.apply(g.pick(*COMPARISONS), x, g.operand(x.dtype, x.shape), dtype=DType.bool)
    else:
        mask = g.operand(DType.bool, x.shape)
    other = g.operand(x.dtype, broadcast(x.shape, mask.shape))
    g.apply("Where", mask, *g.random.sample([x, other], 2))


def cast(g, x):
    dtype = g.pick(*g.dtypes, DType.float32, DType.float32, DType.float16)
    require(is_allowed("Cast", g.opset, dtype))
    if x.dtype in FLOATS and dtype in INTEGERS:
        # Out of range, the result is unspecified.
        x = g.apply("Abs", x)
        limit = g.constant(x.dtype, 100)
        x = g.apply("Where", g.apply("Less", x, limit, dtype=DType.bool), x, limit)
    if g.chance(0.8):
        g.apply("Cast", x, dtype=dtype, to=dtype)
    else:
        g.op("CastLike", [x, g.weight(dtype, g.pick([], [fixed(3)]))], x.shape, dtype)


def quantize(g, x):
    require(x.dtype is DType.float32)
    dtype, shape, attributes = g.pick(DType.int8, DType.uint8), [], {}
    if g.opset >= 13 and x.shape and g.chance(0.4):
        shape, attributes = [x.shape[axis := _axis(g, x)]], {"axis": axis}
    scale, zero = g.weight(x.dtype, shape, positive=True), g.weight(dtype, shape)
    steps = g.op("QuantizeLinear", [x, scale, zero], x.shape, dtype, **attributes)
    g.op("DequantizeLinear", [steps, scale, zero], x.shape, x.dtype, **attributes)


def batch_norm(g, x):
    require(len(x.shape) >= 2)
    vectors = [g.weight(x.dtype, x.shape[1:2], positive=n == 3) for n in range(4)]
    g.op("BatchNormalization", [x, *vectors], x.shape)


def activation(g, x):
    """Spelled out, as exporters do."""
    require(x.dtype in FLOATS)
    if g.chance(0.5):
        g.apply("Mul", x, g.apply("Sigmoid", x))
        return
    erf = g.apply("Erf", g.apply("Div", x, g.constant(x.dtype, 2**0.5)))
    gated = g.apply("Mul", x, g.apply("Add", erf, g.constant(x.dtype, 1)))
    g.apply("Mul", gated, g.constant(x.dtype, 0.5))


def matrix_product(g, x):
    require(len(x.shape) >= 2 and x.dtype in FLOATS)
    width = fixed(g.pick(1, 3, 8))
    inputs, shape = [x, g.weight(x.dtype, [x.shape[-1], width])], [*x.shape[:-1], width]
    if len(shape) > 2 or g.chance(0.3):
        g.op("MatMul", inputs, shape)
    else:
        bias = g.weight(x.dtype, g.pick([width], [ONE, width], [], shape))
        g.op("Gemm", [*inputs, bias], shape, alpha=g.pick(1.0, 0.5), beta=g.pick(1.0, 1.0, 2.0))


def convolution(g, x):
    require(len(x.shape) in (3, 4) and min(product(x.shape[1:])) > 0)
    op_type, width = g.pick("Conv", "Conv", "ConvTranspose"), fixed(g.pick(1, 3, 16))
    channels = [width, x.shape[1]][:: 1 if op_type == "Conv" else -1]
    weights = g.weight(x.dtype, channels + [ONE] * (len(x.shape) - 2))
    g.op(op_type, [x, weights, g.weight(x.dtype, [width])], _with(x.shape, 1, width))


def _reshape_to(g, x, shape):
    target, attributes = list(shape), {}
    for axis, dim in enumerate(shape[: len(x.shape)]):
        if dim == x.shape[axis] and g.chance(0.4):
            target[axis] = fixed(0)
    if shape and g.chance(0.6):
        axis = g.random.randrange(len(shape))
        target[axis] = fixed(-1) if 0 not in product(_with(shape, axis)) else target[axis]
    if any(0 in dim and given is dim for dim, given in zip(shape, target, strict=True)):
        require(g.opset >= 14)
        target, attributes = shape, {"allowzero": 1}
    return g.op("Reshape", [x, g.integers(target)], shape, **attributes)


def reshape(g, x):
    shape = list(x.shape)
    for _ in range(g.pick(1, 1, 2)):
        axis = g.random.randint(0, len(shape))
        factors = [n for n in (2, 3, 4, 8) if all(s % n == 0 for s in product(shape[axis:][:1]))]
        match g.pick("merge", "merge", "split", "split", "split", "swap", "one"):
            case "merge":
                shape[axis : axis + 2] = [product(shape[axis : axis + 2])]
            case "split" if factors:
                factor = fixed(g.pick(*factors))
                halves = [factor, each(operator.floordiv, shape[axis], factor)]
                shape[axis : axis + 1] = g.random.sample(halves, 2)
            case "swap":
                g.random.shuffle(shape)
            case _:
                shape.insert(axis, ONE)
    _reshape_to(g, x, shape)


def alias(g, x):
    axis, rank = g.random.randint(0, len(x.shape)), len(x.shape)
    ones = [n for n, dim in enumerate(x.shape) if dim == ONE]
    match g.pick("Flatten", "Unsqueeze", "Squeeze", "Squeeze"):
        case "Flatten":
            require(rank)
            shape = [product(x.shape[:axis]), product(x.shape[axis:])]
            g.op("Flatten", [x], shape, axis=_spelled(g, axis, rank) if axis < rank else axis)
        case "Unsqueeze":
            shape = [*x.shape[:axis], ONE, *x.shape[axis:]]
            _with_axes(g, "Unsqueeze", x, [_spelled(g, axis, rank + 1)], shape)
        case _ if g.chance(0.3):
            require(all(dim == ONE or 1 not in dim for dim in x.shape))
            g.op("Squeeze", [x], [dim for dim in x.shape if dim != ONE])
        case _:
            require(ones)
            axis = g.pick(*ones)
            _with_axes(g, "Squeeze", x, [_spelled(g, axis, rank)], _with(x.shape, axis))


def expand(g, x):
    target = [g.dim() if dim == ONE else g.pick(dim, ONE) for dim in x.shape]
    target = g.pick(target, target[1:], [g.dim(), *target])
    g.op("Expand", [x, g.integers(target)], broadcast(x.shape, target))


def transpose(g, x):
    require(len(x.shape) >= 2)
    order = g.random.sample(range(len(x.shape)), len(x.shape))
    attributes = {} if order == sorted(order, reverse=True) else {"perm": order}
    g.op("Transpose", [x], [x.shape[axis] for axis in order], **attributes)


def slice_(g, x):
    shape, bounds = list(x.shape), []
    for axis in dict.fromkeys(_axis(g, x) for _ in range(g.pick(1, 1, 2))):
        step, half = g.pick(1, 1, 1, 2, 3, -1, -2) if g.opset >= 10 else 1, shape[axis][0] // 2
        first, last = (0, 2**63 - 1) if step > 0 else (-1, -(2**63))
        start, end = g.pick(first, first, 1, -2, -5, half), g.pick(last, last, last, -1, 0, 3, half)
        # Python lets a backward slice start before the first element, where ONNX clamps.
        shape[axis] = tuple(len(range(n)[max(start, -n) : end : step]) for n in shape[axis])
        bounds.append((start, end, _spelled(g, axis, len(shape)), step))
    require(max(product(shape)) or g.chance(0.2))
    starts, ends, axes, steps = zip(*bounds, strict=True)
    if g.opset < 10:
        g.op("Slice", [x], shape, starts=starts, ends=ends, axes=axes)
    else:
        # ONNX infers a wrong shape from axes that are not constant.
        given = [x, g.integers(starts), g.integers(ends), g.constant(DType.int64, axes)]
        is_default = set(steps) == {1} and g.chance(0.5)
        g.op("Slice", given if is_default else [*given, g.integers(steps)], shape)


def split(g, x):
    axis, count = _axis(g, x), g.pick(2, 2, 3)
    dim, inputs, attributes = x.shape[axis], [x], {"axis": _spelled(g, axis, len(x.shape))}
    if all(size % count == 0 for size in dim):
        sizes = [each(operator.floordiv, dim, fixed(count))] * count
        attributes |= {"num_outputs": count} if g.opset >= 18 else {}
    else:
        first = tuple(size // g.pick(2, 3) for size in dim[:1]) * len(RUNS)
        sizes = [each(min, first, dim), each(lambda a, b: max(a - b, 0), dim, first)]
        if g.opset >= 13:
            inputs.append(g.integers(sizes))
        else:
            require(dim == fixed(dim[0]))
            attributes["split"] = [size[0] for size in sizes]
    parts = g.multiple("Split", inputs, [_with(x.shape, axis, s) for s in sizes], **attributes)
    if sizes[0] == sizes[1] and g.chance(0.5):
        g.apply("Add", *parts[:2])


def concat(g, x):
    axis, parts = _axis(g, x), [x]
    for _ in range(g.pick(0, 1, 1, 1, 2)):
        fitting = [
            v
            for v in g.values
            if (v.dtype, len(v.shape)) == (x.dtype, len(x.shape))
            and _with(v.shape, axis) == _with(x.shape, axis)
        ]
        shape = _with(x.shape, axis, g.dim())
        parts.append(g.pick(*fitting) if g.chance(0.6) else g.weight(x.dtype, shape))
    g.random.shuffle(parts)
    total = tuple(sum(part.shape[axis][run] for part in parts) for run in RUNS)
    g.op("Concat", parts, _with(x.shape, axis, total), axis=_spelled(g, axis, len(x.shape)))


def pad(g, x):
    rank = len(x.shape)
    require(rank)
    axes = [_axis(g, x)] if g.opset >= 18 and g.chance(0.3) else range(rank)
    amounts, shape = [g.pick(0, 0, 0, 1, 2, -1) for _ in range(2 * len(axes))], list(x.shape)
    mode = g.pick("constant", "constant", "edge", "reflect", "wrap" if g.opset >= 19 else "edge")
    require(mode == "constant" or min(map(min, x.shape)) > 0)
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        cropped = min(before, 0) + min(after, 0)
        require(mode in ("constant", "edge") or min(shape[axis]) + cropped > max(before, after))
        require(not cropped or min(shape[axis]) + cropped > 0)
        shape[axis] = each(operator.add, shape[axis], fixed(before + after))
    if g.opset < 11:
        g.op("Pad", [x], shape, pads=amounts, mode=mode, value=g.pick(0.0, 1.5))
        return
    inputs = [x, g.integers(amounts), g.weight(x.dtype, []) if g.chance(0.6) else None]
    g.op("Pad", inputs + ([g.integers(axes)] if len(axes) < rank else []), shape, mode=mode)


def gather(g, x):
    axis = _axis(g, x)
    size = min(x.shape[axis])
    require(size)
    shape = g.pick((), (), (1,), (2,), (3,), (2, 2))
    indices = g.rng.integers(-size if g.opset >= 11 else 0, size, shape)
    inputs = [x, g.constant(g.pick(DType.int64, DType.int32), indices)]
    result = _with(x.shape, axis, *map_fixed(np.shape(indices)))
    g.op("Gather", inputs, result, axis=_spelled(g, axis, len(x.shape)))


def _first_reduced(g, x):
    require(x.shape and x.dtype in FLOATS)
    return max(len(x.shape) - g.pick(1, 1, 1, 2, 3), 0)


def _reduce(g, kind, x, axes, keepdims=1):
    shape = [
        ONE if n in axes else dim for n, dim in enumerate(x.shape) if keepdims or n not in axes
    ]
    if len(axes) == len(x.shape) and g.chance(0.3):
        return g.op("Reduce" + kind, [x], shape, keepdims=keepdims)
    spelled = [_spelled(g, axis, len(x.shape)) for axis in axes]
    since = 13 if kind == "Sum" else 18
    return _with_axes(g, "Reduce" + kind, x, spelled, shape, since, keepdims=keepdims)


def reduce(g, x):
    axes = range(_first_reduced(g, x), len(x.shape))
    result = _reduce(g, g.pick(*REDUCES), x, axes if g.chance(0.9) else [0], g.pick(0, 1, 1))
    if g.chance(0.4):
        g.apply(g.pick("Sub", "Add"), x, result)


def softmax(g, x):
    axis = _spelled(g, _first_reduced(g, x), len(x.shape))
    g.op(g.pick("Softmax", "LogSoftmax"), [x], x.shape, axis=axis)


def norm(g, x):
    axis = _first_reduced(g, x)
    require(0 not in product(x.shape[axis:]))
    op_type = g.pick("LayerNormalization", "RMSNormalization")
    count = 1 if op_type == "RMSNormalization" else g.pick(1, 2)
    weights = [g.weight(x.dtype, x.shape[axis:]) for _ in range(count)]
    g.op(op_type, [x, *weights], x.shape, axis=_spelled(g, axis, len(x.shape)))


def spelled_norm(g, x):
    axes = range(_first_reduced(g, x), len(x.shape))
    if g.chance(0.6):
        x = g.apply("Sub", x, _reduce(g, "Mean", x, axes))
    mean = _reduce(g, "Mean", g.apply("Pow", x, g.constant(x.dtype, 2)), axes)
    g.apply("Div", x, g.apply("Sqrt", g.apply("Add", mean, g.constant(x.dtype, 1e-3))))


def channel_norm(g, x):
    require(len(x.shape) >= 3 and 0 not in product(x.shape))
    channels = x.shape[1]
    groups = fixed(g.pick(*(n for n in (1, 2, 3, 4) if all(size % n == 0 for size in channels))))

    def instance(x):
        weights = [g.weight(x.dtype, x.shape[1:2]) for _ in range(2)]
        return g.op("InstanceNormalization", [x, *weights], x.shape)

    if g.chance(0.3):
        instance(x)
    elif g.opset >= 21 and g.chance(0.5):
        weights = [g.weight(x.dtype, [channels]) for _ in range(2)]
        g.op("GroupNormalization", [x, *weights], x.shape, num_groups=groups[0])
    else:
        rest = each(operator.floordiv, product(x.shape[1:]), groups)
        _reshape_to(g, instance(_reshape_to(g, x, [x.shape[0], groups, rest])), x.shape)


ELEMENTWISE = [unary] * 5 + [binary] * 6 + [variadic, with_parameter, select, cast] * 2
ELEMENTWISE += [quantize, batch_norm, activation]
VIEWS = [reshape, transpose, slice_] * 2 + [
    alias,
    alias,
    expand,
    split,
    concat,
    concat,
    pad,
    gather,
]
REDUCTIONS = [reduce] * 3 + [softmax, norm, spelled_norm, channel_norm, channel_norm]
PRODUCTS = [matrix_product, convolution] * 2
MIXES = [
    ELEMENTWISE,
    VIEWS + [cheap] * 5,
    VIEWS + [cheap] * 5,
    VIEWS + REDUCTIONS + [cheap] * 8,
    ELEMENTWISE + VIEWS + REDUCTIONS,
    [reshape, transpose, softmax, cheap] * 2
    + [concat, gather, expand, slice_, reduce, channel_norm],
]
"""Each leans on another part of the kernels."""
