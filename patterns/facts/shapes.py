"""Output shapes, one rule for each family of ops."""

import math
from collections.abc import Callable

import numpy as np

from onnxfuse.patterns.facts import views
from onnxfuse.patterns.facts.dims import (
    Dim,
    Shape,
    Symbols,
    example,
    is_never_one,
    low,
    resolve,
    terms_of,
)
from onnxfuse.patterns.facts.einsum import einsum
from onnxfuse.patterns.facts.info import Site, Unproven, integers, normalize

# A rule gives the first output's shape, or a list for the leading outputs.
Rule = Callable[[Site], Shape | list[Shape]]


def broadcast(symbols: Symbols, a: Shape, b: Shape) -> Shape:
    if a == b or not b:
        return a
    rank = max(len(a), len(b))
    return tuple(
        map(symbols.broadcast, (1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True)
    )


def _same(site: Site) -> Shape:
    return site.shape()


def _elementwise(site: Site) -> Shape:
    shape = site.shape()
    for index in range(1, len(site.inputs)):
        other = site.shape(index)
        for a, b in zip(shape[::-1], other[::-1], strict=False) if site.always_runs else ():
            for fixed, dim in ((a, b), (b, a)):
                if isinstance(fixed, int) and fixed > 1 and not isinstance(dim, int):
                    site.symbols.exclude_zero(dim)  # Only 1 and n broadcast against n.
            if a != b and is_never_one(a) and is_never_one(b):
                site.require_equal(a, b)
                shape, other = tuple(map(resolve, shape)), site.shape(index)
        shape = broadcast(site.symbols, shape, other)
    return shape


def _reduce(site: Site) -> Shape:
    shape, keep = site.shape(), site.attribute("keepdims", 1)
    if site.node.op_type in ("ArgMax", "ArgMin"):
        axes = [site.axis(0, len(shape))]
    elif keep and site.has(1) and site.input(1).array is None:
        return tuple(site.symbols.fresh(example(dim)) for dim in shape)
    else:
        axes = normalize(site.operand(1, "axes") or (), len(shape))
    if not axes and not site.attribute("noop_with_empty_axes", 0):
        axes = list(range(len(shape)))
    return tuple(1 if i in axes else dim for i, dim in enumerate(shape) if keep or i not in axes)


def _matmul(site: Site) -> Shape:
    a, b = site.shape(), site.shape(3 if site.node.op_type == "QLinearMatMul" else 1)
    if site.attribute("transBatchA") or site.attribute("transBatchB"):
        raise Unproven
    if site.attribute("transA"):
        a = a[:-2] + a[-2:][::-1]
    if site.attribute("transB"):
        b = b[:-2] + b[-2:][::-1]
    site.require_equal(a[-1], b[-2:][0])
    return broadcast(site.symbols, a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def _gemm(site: Site) -> Shape:
    a, b = (site.input(index).shape for index in (0, 1))
    if a is not None and b is not None and len(a) == len(b) == 2:
        return _matmul(site)
    columns = b[0 if site.attribute("transB") else 1] if b else site.symbols.fresh(64)
    return site.symbols.fresh(64), columns


def _windows(site: Site, lengths: Shape, kernel: Shape) -> Shape:
    """The spatial dimensions after a convolution, a transposed one or a pooling."""
    count, symbols = len(lengths), site.symbols
    strides = site.attribute("strides") or [1] * count
    dilations = site.attribute("dilations") or [1] * count
    mode = site.attribute("auto_pad", "NOTSET")
    pads = (mode == "NOTSET" and site.attribute("pads")) or [0] * 2 * count
    extra = site.attribute("output_padding") or [0] * count
    transposed, same = site.node.op_type == "ConvTranspose", mode.startswith("SAME")
    pooling, dims = site.node.op_type.endswith("Pool"), []
    for axis, length in enumerate(lengths):
        stride, padding = strides[axis], pads[axis] + pads[axis + count]
        reach = (kernel[axis] - 1) * dilations[axis] + 1
        if transposed:
            dim = length * stride if same else (length - 1) * stride + extra[axis] + reach - padding
        elif same:
            dim = symbols.steps(length, stride)
        else:
            slack = length + padding - reach
            if site.always_runs and not pooling:
                # A sound is many windows long, and an image only a few wide.
                symbols.require_at_least(slack, 0, room=32 if count == 1 else 2)
            # Both forms are right, since a negative slack fails. Where the bound above cannot be
            # recorded, this choice still gives the spelling of torch's exporter.
            offset = terms_of(slack).get((), 0)
            if isinstance(slack, int) or (offset and offset % stride == 0):
                dim = symbols.divide(slack + stride, stride)
            else:
                dim = symbols.divide(slack, stride) + 1
        # In these corners ONNX Runtime and the standard, or two versions of either, differ.
        if (
            (same and (transposed or dilations[axis] != 1))
            or "output_shape" in site.attributes
            or (pooling and site.attribute("ceil_mode"))
            or (pooling and not same and stride > 1 and low(length + padding - reach) < 0)
        ):
            tag = (site.node.op_type, axis, repr(sorted(site.attributes.items())))
            dim = symbols.apply("window", (length, reach), example(dim), tag=tag)
        dims.append(dim)
    return tuple(dims)


def _conv(site: Site) -> Shape:
    weight = site.shape(3 if site.node.op_type == "QLinearConv" else 1)
    shape = site.input(0).shape or tuple(site.symbols.fresh(32) for _ in weight)
    channels = weight[0]
    if site.node.op_type == "ConvTranspose":
        channels = weight[1] * site.attribute("group", 1)
    return (shape[0], channels, *_windows(site, shape[2:], weight[2:]))


def _pool(site: Site) -> list[Shape]:
    shape = site.shape()
    return [shape[:2] + _windows(site, shape[2:], tuple(site.attribute("kernel_shape")))] * 2


def _resize(site: Site) -> Shape:
    shape, symbols = site.shape(), site.symbols
    axes = normalize(site.attribute("axes") or range(len(shape)), len(shape))
    dims = [symbols.fresh(example(dim)) if i in axes else dim for i, dim in enumerate(shape)]
    if site.has(3) and site.input(3).size != 0:
        if site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch":
            for axis, size in zip(axes, site.items(3), strict=True):
                dims[axis] = size
        return tuple(dims)
    scales = site.attribute("scales") or site.input(min(len(site.inputs) - 1, 2)).array
    if scales is None or site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        return tuple(dims)
    for axis, scale in zip(axes, scales, strict=True):
        # The product is taken in float32, so it is no polynomial even for a whole scale.
        length = shape[axis]
        scaled = int(np.float32(scale) * np.float32(example(length)))
        if scale == 1 or isinstance(length, int):
            dims[axis] = length if scale == 1 else scaled
        else:
            dims[axis] = symbols.apply("resize", (length,), scaled, tag=float(scale))
    return tuple(dims)


def _range(site: Site) -> Shape:
    try:
        (start,), (limit,), (step,) = site.items(0), site.items(1), integers(site.items(2))
    except Unproven:
        return (site.symbols.fresh(128),)
    return (site.symbols.steps(limit - start if step > 0 else start - limit, abs(step)),)


def shape_slice(site: Site) -> Shape:
    """The dimensions that a Shape node gives."""
    return site.shape()[site.attribute("start", 0) : site.attribute("end")]


def _shape(site: Site) -> Shape:
    return (site.symbols.fresh(4) if site.input(0).shape is None else len(shape_slice(site)),)


def _stft(site: Site) -> Shape:
    batch, length = site.shape()[:2]
    (step,), (frame,) = site.items(1), site.items(3) if site.has(3) else site.shape(2)
    bins = site.symbols.divide(frame, 2) + 1 if site.attribute("onesided", 1) else frame
    frames = (example(length) - example(frame)) // example(step) + 1
    return batch, site.symbols.fresh(frames), bins, 2


def _non_zero(site: Site) -> Shape:
    shape = site.input(0).shape
    rank: Dim = len(shape) if shape else site.symbols.fresh(1)
    return rank, site.symbols.fresh(math.prod(map(example, shape or ())))


def _attention(site: Site) -> Shape:
    """ONNX Runtime's attention ops, whose output is [batch, sequence, hidden]."""
    shape = site.shape()
    return (*shape[:2], site.symbols.fresh(example(shape[2])))


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    **_each(
        """Abs Acos Acosh Asin Asinh Atan Atanh BatchNormalization Bernoulli BitwiseNot Cast
        CastLike Ceil Celu Clip Cos Cosh CumSum DequantizeLinear Elu Erf Exp Floor Gelu
        GroupNormalization HardSigmoid HardSwish Hardmax Identity InstanceNormalization IsInf IsNaN
        LRN LayerNormalization LeakyRelu Log LogSoftmax LpNormalization MeanVarianceNormalization
        Mish Neg Not QuantizeLinear RMSNormalization RandomNormalLike RandomUniformLike Reciprocal
        Relu RotaryEmbedding Round ScatterElements ScatterND Selu Shrink Sigmoid Sign
        SimplifiedLayerNormalization Sin Sinh Softmax Softplus Softsign Sqrt Swish Tan Tanh
        ThresholdedRelu Trilu""",
        _same,
    ),
    **_each(
        """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
        LessOrEqual Max Mean Min Mod Mul Or PRelu Pow Sub Sum Where Xor""",
        _elementwise,
    ),
    **_each(
        """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
        ReduceMin ReduceProd ReduceSum ReduceSumSquare""",
        _reduce,
    ),
    **_each("MatMul MatMulInteger QLinearMatMul", _matmul),
    **_each("Conv ConvInteger ConvTranspose QLinearConv", _conv),
    **_each("AveragePool LpPool MaxPool", _pool),
    **_each("Resize Upsample", _resize),
    **_each(
        "GlobalAveragePool GlobalLpPool GlobalMaxPool",
        lambda site: site.shape()[:2] + (1,) * (len(site.shape()) - 2),
    ),
    "Concat": views.concat,
    "ConstantOfShape": lambda site: site.items(0),
    "Dropout": lambda site: [site.shape()] * 2,
    "DynamicQuantizeLinear": lambda site: [site.shape(), (), ()],
    "Einsum": einsum,
    "Expand": lambda site: broadcast(site.symbols, site.shape(), site.items(1)),
    "Flatten": views.flatten,
    "Gather": views.gather,
    "GatherElements": lambda site: site.shape(1),
    "GatherND": views.gather_nd,
    "Gemm": _gemm,
    "NonZero": _non_zero,
    "Pad": views.pad,
    "Range": _range,
    "Reshape": views.reshape,
    "STFT": _stft,
    "Shape": _shape,
    "Size": lambda site: (),
    "Slice": views.slice_,
    "Split": views.split,
    "Squeeze": views.squeeze,
    "Tile": views.tile,
    "Transpose": views.transpose,
    "Unsqueeze": views.unsqueeze,
}

SHAPE_ONLY = frozenset(
    op for op, rule in RULES.items() if rule in (_same, _elementwise, _matmul, views.transpose)
)
"""The ops whose rules read no input's contents."""

CONTRIB_RULES: dict[str, Rule] = {
    **_each(
        """BiasAdd BiasGelu BiasSoftmax DequantizeLinear FastGelu Gelu GroupNorm QLinearLeakyRelu
        QLinearSigmoid QLinearSoftmax QuantizeLinear QuickGelu RotaryEmbedding""",
        _same,
    ),
    **_each("DynamicQuantizeMatMul FusedMatMul GemmFastGelu MatMulIntegerToFloat", _matmul),
    **_each("Attention GroupQueryAttention MultiHeadAttention QAttention", _attention),
    **_each("MatMulBnb4 MatMulNBits", lambda site: (*site.shape()[:-1], site.attribute("N") + 0)),
    **_each(
        "QLinearAdd QLinearMul", lambda site: broadcast(site.symbols, site.shape(), site.shape(3))
    ),
    **_each(
        "SkipLayerNormalization SkipSimplifiedLayerNormalization",
        lambda site: [site.shape(), *[(*site.shape()[:-1], 1)] * 2, site.shape()],
    ),
    "BiasSplitGelu": lambda site: (*site.shape()[:-1], site.symbols.divide(site.shape()[-1], 2)),
    "EmbedLayerNormalization": lambda site: (*site.shape(), site.shape(2)[1]),
    "FusedConv": _conv,
    "FusedGemm": _gemm,
}
