"""Activations. Each keeps or drops NaN and Inf where ONNX Runtime's CPU kernel does."""

import math
import sys
from collections.abc import Sequence

from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.dtypes import FLOATS, NUMBERS, SIGNED, DType
from onnxfuse.custom_ops.expr import Expr, Number, cast, fma, function, maximum, where
from onnxfuse.custom_ops.table.definition import MICROSOFT, op

LARGEST = {
    DType.float16: 65504.0,
    DType.bfloat16: (2 - 2**-7) * 2.0**127,
    DType.float32: (2 - 2**-23) * 2.0**127,
    DType.float64: sys.float_info.max,
}


def clamp(x: Expr, low: Number | None, high: Number | None) -> Expr:
    """Keeps a NaN in `x`, ignores a bound that is NaN or None, and lets `high` win."""
    if low is not None:
        x = where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


@op("Clip", dtypes=NUMBERS, keeps_type=True)
def clip(
    x: Expr,
    low: Number | None = None,
    high: Number | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
    types: Sequence[DType],
    opset: int,
) -> Expr:
    if opset < 11:
        low, high = min, max
    # An omitted bound is the largest finite number, so it still clamps Inf.
    largest = LARGEST.get(types[0])
    if largest is not None:
        low, high = -largest if low is None else low, largest if high is None else high
    return clamp(x, low, high)


@op("Relu", dtypes=FLOATS | SIGNED)
def relu(x: Expr) -> Expr:
    return maximum(x, 0)


@op("PRelu", dtypes=NUMBERS)
def prelu(x: Expr, slope: Expr) -> Expr:
    return where(x >= 0, x, x * slope)


@op("LeakyRelu")
def leaky_relu(x: Expr, *, alpha: float = 0.01) -> Expr:
    # Not max(x, alpha * x): that picks the wrong side when alpha > 1.
    return where(x >= 0, x, alpha * x)


@op("ThresholdedRelu")
def thresholded_relu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return where(x > alpha, x, 0)


@op("Shrink", dtypes={dtype for dtype in NUMBERS if dtype.bits <= 16} | {DType.float32})
def shrink(x: Expr, *, bias: float = 0.0, lambd: float = 0.5) -> Expr:
    """Wider types are left to ONNX Runtime, which rounds them through float32."""
    real = x if x.dtype in FLOATS else cast(x, DType.float32)
    shrunk = where(real < -lambd, real + bias, where(real > lambd, real - bias, 0))
    return cast(shrunk, x.dtype)


@op("Elu")
def elu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return where(x >= 0, x, alpha * function("expm1", x))


@op("Selu")
def selu(x: Expr, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Expr:
    return gamma * elu(x, alpha=alpha)


@op("Celu")
def celu(x: Expr, *, alpha: float = 1.0) -> Expr:
    return where(x >= 0, x, alpha * function("expm1", x / alpha))


@op("Sigmoid")
def sigmoid(x: Expr) -> Expr:
    return function("sigmoid", x)


@op("HardSigmoid")
def hard_sigmoid(x: Expr, *, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clamp(alpha * x + beta, 0, 1)


@op("HardSwish")
def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=0.1666666716337204)  # the standard's 1/6 is a float32


@op("Softplus")
def softplus(x: Expr) -> Expr:
    return function("softplus", x)


@op("Softsign")
def softsign(x: Expr) -> Expr:
    return x / (1 + abs(x))


@op("Mish")
def mish(x: Expr) -> Expr:
    return x * function("tanh", softplus(x))


@op("Swish")
def swish(x: Expr, *, alpha: float = 1.0) -> Expr:
    return x * sigmoid(x if alpha == 1 else alpha * x)


@op("Gelu")
def gelu(x: Expr, *, approximate: str = "none") -> Expr:
    if approximate == "none":
        return 0.5 * x * (1 + function("erf", x * math.sqrt(0.5)))
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
        slope = 2 * math.sqrt(2 / math.pi)
        return x * sigmoid(x * fma(x * x, 0.044715 * slope, slope))
    raise UnsupportedError(f"{approximate!r} is not an approximation of Gelu")


@op("SwiGLU")
def swiglu(gate: Expr, value: Expr, *, alpha: float = 1.0) -> Expr:
    return swish(gate, alpha=alpha) * value


@op("GeGLU")
def geglu(gate: Expr, value: Expr, *, approximate: str = "none") -> Expr:
    return gelu(gate, approximate=approximate) * value


op("Gelu", domain=MICROSOFT)(lambda x: gelu(x))
op("BiasGelu", domain=MICROSOFT)(lambda x, bias: gelu(x + bias))


@op("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Expr, bias: Expr | None = None) -> Expr:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@op("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Expr, *, alpha: float = 1.702) -> Expr:
    return swish(x, alpha=alpha)
