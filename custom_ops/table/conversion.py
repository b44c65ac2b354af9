"""Changes of type: casts, and linear quantisation."""

from collections.abc import Collection, Sequence

from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.dtypes import ALL, FLOATS, HALVES, NUMBERS, SIGNED, DType
from onnxfuse.custom_ops.expr import Expr, bitcast, cast, constant, rint, where
from onnxfuse.custom_ops.table.definition import op

QUANTIZED = frozenset({DType.int8, DType.uint8, DType.int16, DType.uint16})


def _dtype(number: int, among: Collection[DType] = ALL) -> DType:
    if number not in among:
        raise UnsupportedError(f"there is no kernel for a result of ONNX element type {number}")
    return DType(number)


def _convert(x: Expr, dtype: DType) -> Expr:
    if x.dtype in FLOATS and dtype is DType.uint64:  # so that negative numbers wrap here too
        return where(x < 0, cast(cast(x, DType.int64), dtype), cast(x, dtype))
    return cast(x, dtype)


op("Identity", dtypes=ALL)(lambda x: x)


# `saturate` and `round_mode` only affect 8-bit floats.
@op("Cast", dtypes=ALL)
def cast_to(
    x: Expr, *, to: int, saturate: int = 1, round_mode: str = "up", types: Sequence[DType]
) -> Expr:
    """NaN, or a float beyond the signed 32- or 64-bit range, gives an unspecified integer."""
    return _convert(x, _dtype(to))


@op("CastLike", dtypes=ALL, type_only=(1,))
def cast_like(
    x: Expr, like: object, *, saturate: int = 1, round_mode: str = "up", types: Sequence[DType]
) -> Expr:
    return _convert(x, types[1])


@op("BitCast", dtypes=NUMBERS - HALVES)
def bit_cast(x: Expr, *, to: int, types: Sequence[DType]) -> Expr:
    return bitcast(x, _dtype(to, [d for d in NUMBERS - HALVES if d.bits == x.dtype.bits]))


def _refuse_blocks(block_size: int) -> None:
    if block_size:
        raise UnsupportedError("blocked quantisation is not elementwise")


@op("QuantizeLinear", dtypes=FLOATS - {DType.float64}, per_axis=(1, 2))
def quantize_linear(
    x: Expr,
    scale: Expr,
    zero_point: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    types: Sequence[DType],
) -> Expr:
    """To 8- and 16-bit integers, per tensor or per axis. Divides in float32."""
    _refuse_blocks(block_size)
    if precision not in (0, DType.float32):
        raise UnsupportedError("quantisation in a precision other than float32 has no kernel")
    if zero_point is None:
        zero_point = constant(0, _dtype(output_dtype or DType.uint8, QUANTIZED))
    dtype = _dtype(zero_point.dtype, QUANTIZED)
    lowest = -(1 << dtype.bits - 1) if dtype in SIGNED else 0
    highest = lowest + (1 << dtype.bits) - 1
    steps = rint(x / scale) + cast(zero_point, x.dtype)
    steps = where(steps > lowest, steps, lowest)  # NaN goes to the lowest value, as in ORT
    return cast(where(steps < highest, steps, highest), dtype)


@op("DequantizeLinear", dtypes=QUANTIZED | {DType.int32}, per_axis=(1, 2))
def dequantize_linear(
    x: Expr,
    scale: Expr,
    zero_point: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    types: Sequence[DType],
) -> Expr:
    """Per tensor or per axis."""
    _refuse_blocks(block_size)
    steps = cast(x, DType.int32)
    if zero_point is not None:
        steps -= cast(zero_point, DType.int32)
    return cast(cast(steps, scale.dtype) * scale, _dtype(output_dtype or types[1], FLOATS))
