"""Writes operators.md from the op table: `python docs/generate_operators.py`."""

from collections.abc import Iterable
from pathlib import Path

from onnxfuse.custom_ops import dtypes, table
from onnxfuse.custom_ops.table.definition import MICROSOFT

NEWEST_OPSET = 29
_CONTEXT = {"opset", "outputs", "types"}
_TYPE_GROUPS = {
    "all": dtypes.ALL,
    "numbers": dtypes.NUMBERS,
    "floats": dtypes.FLOATS,
    "integers": dtypes.INTEGERS,
    "signed integers": dtypes.SIGNED,
}

_NOT_COVERED = {
    "A matrix product, convolution or transform: a job for a dedicated library": """
        Attention CausalConvWithState Conv ConvInteger ConvTranspose DFT DeformConv Det Einsum GRU
        Gemm GroupedMatMul LSTM LinearAttention MatMul MatMulInteger QLinearConv QLinearMatMul RNN
        STFT""",
    "Each result reads a window or interpolates": """
        AffineGrid AveragePool Col2Im GridSample LRN LpPool MaxPool MaxRoiPool Resize RoiAlign
        Upsample""",
    "Positions or the result's shape depend on the data": """
        Compress GatherElements GatherND MaxUnpool NegativeLogLikelihoodLoss NonMaxSuppression
        NonZero OneHot ReverseSequence RotaryEmbedding Scatter ScatterElements ScatterND
        SoftmaxCrossEntropyLoss TensorScatter Unique""",
    "A scan, a sort or a search for a position": """
        ArgMax ArgMin CumProd CumSum Hardmax LogCumSumExp TopK""",
    "A reduction that has no formula in the table": """
        DynamicQuantizeLinear GlobalAveragePool GlobalLpPool GlobalMaxPool LpNormalization
        MeanVarianceNormalization ReduceLogSum ReduceLogSumExp ReduceProd""",
    "A rearrangement that has no formula in the table": """
        CenterCropPad DepthToSpace SpaceToDepth Tile Trilu""",
    "Elements are packed into parts of a byte": "DequantizePacked Pack Unpack",
    "It makes a tensor from shapes or attributes alone": """
        BlackmanWindow Constant ConstantOfShape EyeLike HammingWindow HannWindow MelWeightMatrix
        Range Shape Size""",
    "It is random, or is in training": """
        Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform
        RandomUniformLike""",
    "Control flow; the nodes inside it are fused": "If Loop Scan SequenceMap",
    "It works on sequences, optionals, strings or files": """
        ConcatFromSequence ImageDecoder Optional OptionalGetElement OptionalHasElement
        RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer""",
}

_PAGE = """\
# Operators

<!-- Written by docs/generate_operators.py from the op table. -->

These are the ops that a fused kernel can hold, in opsets 7 to {newest}. Any other
node stays with ONNX Runtime, as does one with a type or attribute that is not listed.

The types are those of the first input. Floats are float16, bfloat16, float32 and float64. Integers
are signed or unsigned, of 8 to 64 bits. Numbers are both, and "all" adds bool. Strings, complex
numbers, 8-bit floats and types narrower than a byte have no kernels.

## Elementwise

{elementwise}

## Views

These move no data of their own: in a kernel they are index arithmetic. Some forms stay with ONNX
Runtime, such as a Gather with computed indices; `onnxfuse explain` gives the reason for a node.

{views}

## Reductions

{reductions}

## Products

A product is [a region by itself](fusion.md#products-on-the-cpu).

{products}

## Accuracy

NaN and Inf appear where ONNX Runtime's CPU provider puts them. Arithmetic, comparisons, rounding
and quantisation are exact, with one rounding for each node. float16 and bfloat16 are computed in
float32, and rounded at a Cast or an output.

In float32, Pow and the exponential, logarithmic, trigonometric, hyperbolic and error functions are
within 4 ulp over their whole range, denormals included. So are Sigmoid, Softplus, Swish, Mish and
Gelu, except in these tails, where the error is no larger than ONNX Runtime's:

| Op | Tail |
| --- | --- |
| Sigmoid, Swish, Mish | x < -87, where the exponential is denormal |
| Gelu | x < -0.5 |

On the CPU these all run on vectors. The C library is called, one element at a time, for Mod of
floats, for angles beyond 2^20, and in float64 for Pow, Erf, Sinh and the trigonometric functions.
On a processor without fused multiply-add, an angle beyond 12,000 is only good to its own last bit.

## Not covered

| Why | Ops |
| --- | --- |
{others}
"""


def _types(op: table.Op) -> str:
    rest, names = set(op.dtypes), []
    for name, group in _TYPE_GROUPS.items():
        if group <= rest:
            rest -= group
            names.append(name)
    return ", ".join(names + [dtype.name for dtype in sorted(rest, key=lambda d: (d.bits, d.name))])


def _rows(ops: Iterable[table.Op]) -> str:
    """Ops that are alike in every column share a row."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for op in sorted(ops, key=lambda op: (op.domain, op.name)):
        if op.domain in ("", MICROSOFT):
            # A formula borrowed from elsewhere has a docstring that is not about the op.
            is_ours = op.formula.__module__.startswith(table.__name__)
            note = " ".join((op.formula.__doc__ or "").split()) if is_ours else ""
            columns = (_types(op), ", ".join(sorted(op.keywords - _CONTEXT)), note)
            rows.setdefault(columns, []).append(f"{op.domain}.{op.name}".lstrip("."))
    lines = [" | ".join((", ".join(names), *columns)) for columns, names in rows.items()]
    header = ["Ops | Types | Attributes | Limits", "--- | --- | --- | ---"]
    return "\n".join(f"| {line} |" for line in header + lines)


def page() -> str:
    """The text of operators.md."""
    others = (
        f"| {why} | {', '.join(name for name in names.split() if not table.find('', name))} |"
        for why, names in _NOT_COVERED.items()
    )
    return _PAGE.format(
        newest=NEWEST_OPSET,
        elementwise=_rows(table.ELEMENTWISE.values()),
        views=_rows(table.VIEWS.values()),
        reductions=_rows(table.REDUCTIONS.values()),
        products=_rows(table.PRODUCTS.values()),
        others="\n".join(others),
    )


if __name__ == "__main__":
    Path(__file__).with_name("operators.md").write_text(page())
