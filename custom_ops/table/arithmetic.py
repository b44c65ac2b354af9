"""Arithmetic, rounding and the elementary functions."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.dtypes import FLOATS, INTEGERS, NUMBERS, SIGNED, UNSIGNED, DType
from onnxfuse.custom_ops.expr import (
    Expr,
    cast,
    ceil,
    constant,
    equal,
    floor,
    function,
    maximum,
    minimum,
    remainder,
    rint,
    sqrt,
    where,
)
from onnxfuse.custom_ops.table.definition import op

op("Add", dtypes=NUMBERS)(lambda a, b: a + b)
op("Sub", dtypes=NUMBERS)(lambda a, b: a - b)
op("Mul", dtypes=NUMBERS)(lambda a, b: a * b)
op("Neg", dtypes=FLOATS | SIGNED)(lambda x: -x)
op("Abs", dtypes=NUMBERS)(abs)
op("Reciprocal")(lambda x: 1 / x)
op("Sqrt")(sqrt)
op("Floor")(floor)
op("Ceil")(ceil)
op("Round")(rint)

op("Sum")(lambda *terms: reduce(operator.add, terms))
op("Mean")(lambda *terms: reduce(operator.add, terms) / len(terms))
op("Max", dtypes=NUMBERS)(lambda *terms: reduce(maximum, terms))
op("Min", dtypes=NUMBERS)(lambda *terms: reduce(minimum, terms))

for _name in (
    *("Exp", "Expm1", "Log", "Log1p", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
):
    op(_name)(partial(lambda name, x: function(name, x), _name.lower()))


@op("Sign", dtypes=NUMBERS)
def sign(x: Expr) -> Expr:
    return where(x > 0, 1, x if x.dtype in UNSIGNED else where(x < 0, -1, x))


def _safe_divisor(divisor: Expr) -> int:
    if divisor.value is None:
        raise UnsupportedError(
            "an integer divisor that is not a single constant could be zero, "
            "which ONNX Runtime reports as an error"
        )
    if divisor.value == 0:
        raise UnsupportedError("the integer divisor is zero")
    return int(divisor.value)


@op("Div", dtypes=NUMBERS, structural=(1,))
def div(a: Expr, b: Expr) -> Expr:
    """An integer divisor must be one constant, other than zero."""
    # The processor traps on the lowest integer divided by -1.
    return -a if a.dtype in INTEGERS and _safe_divisor(b) == -1 else a / b


@op("Mod", dtypes=NUMBERS, structural=(1,))
def mod(a: Expr, b: Expr, *, fmod: int = 0) -> Expr:
    """An integer divisor must be one constant, other than zero."""
    if a.dtype in INTEGERS and _safe_divisor(b) == -1:
        return a & 0
    rest = remainder(a, b)
    if fmod or a.dtype in UNSIGNED:
        return rest
    return where(where(b < 0, rest > 0, rest < 0), rest + b, rest)


def _half_power(x: Expr) -> Expr:
    # Unlike sqrt, pow takes -inf to inf and -0 to 0.
    return where(equal(x, -math.inf), math.inf, abs(sqrt(x)))


_CHEAP_POWERS: dict[float | None, Callable[[Expr], Expr]] = {
    -2: lambda x: (1 / x) / x,
    -1: lambda x: 1 / x,
    -0.5: lambda x: 1 / _half_power(x),
    0: lambda x: constant(1, x.dtype),
    0.5: _half_power,
    1: lambda x: x,
    1.5: lambda x: abs(x) * _half_power(x),
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}


@op("Pow", structural=(1,))
def power(base: Expr, exponent: Expr) -> Expr:
    """An integer base is left to ONNX Runtime, which rounds it through floats."""
    if cheap := _CHEAP_POWERS.get(exponent.value):
        return cheap(base)
    # float32 would lose the parity of a large integer, and the low bits of a float64.
    common = base.dtype if exponent.dtype is base.dtype else DType.float64
    return cast(function("pow", cast(base, common), cast(exponent, common)), base.dtype)


@op("BatchNormalization", per_axis=(1, 2, 3, 4))
def batch_normalization(
    x: Expr,
    scale: Expr,
    bias: Expr,
    mean: Expr,
    variance: Expr,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Expr:
    """Inference only."""
    if training_mode or not spatial:
        raise UnsupportedError("only inference with one mean for each channel is elementwise")
    scale, bias, mean, variance = (cast(v, x.dtype) for v in (scale, bias, mean, variance))
    # In ONNX Runtime's order, which also leaves only two operations that depend on x.
    factor = 1 / sqrt(variance + epsilon) * scale
    return x * factor + (bias - mean * factor)
