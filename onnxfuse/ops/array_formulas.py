"""What the functions of `onnxfuse.ops` compute, spelled in the op table's ops."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from onnxfuse.custom_ops.body import Body, Operand
from onnxfuse.custom_ops.dtypes import FLOATS, INTEGERS, SIGNED, DType
from onnxfuse.custom_ops.expr import Expr, equal, where
from onnxfuse.custom_ops.table import op
from onnxfuse.custom_ops.terms import Term, apply, scalar, trace

_LARGEST_EXPONENT = 60
"""Within this, products of two scales are normal float32 numbers."""


def _scaled(x: Term, scale: float) -> Term:
    return x if scale == 1 else x * scale


def _power(x: Term, exponent: float = 1.0, scale: float = 1.0, shift: float = 0.0) -> Term:
    return apply("Pow", _scaled(x, scale) + shift, exponent)


def _gelu_derivative(x: Term) -> Term:
    # Past 20 it is exactly 0 or 1, and the cube would go on to overflow.
    x = apply("Clip", x, -20, 20)
    slope, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
    gate = apply("Sigmoid", x * (x * x * (cubic * slope) + slope))
    return gate + x * (x * x * (3 * cubic * slope) + slope) * (gate - gate * gate)


ACTIVATIONS: Mapping[str, Any] = {
    "identity": lambda x: x,
    "abs": lambda x: apply("Abs", x),
    "relu": lambda x: apply("Relu", x),
    "leaky_relu": lambda x, slope=0.01: apply("LeakyRelu", x, alpha=slope),
    "clipped_relu": lambda x, floor=0.0, ceiling=6.0: apply("Clip", x, floor, ceiling),
    "thresholded_relu": lambda x, threshold=0.0, ceiling=math.inf: apply(
        "Min", apply("ThresholdedRelu", x, alpha=threshold), ceiling
    ),
    "clamp": lambda x, low=-math.inf, high=math.inf: apply("Max", apply("Min", x, high), low),
    "tanh": lambda x, alpha=1.0, beta=1.0: _scaled(apply("Tanh", _scaled(x, alpha)), beta),
    "sigmoid": lambda x: apply("Sigmoid", x),
    "silu": lambda x: apply("Swish", x),
    "swish": lambda x, alpha=1.0: apply("Swish", x, alpha=alpha),
    "mish": lambda x: apply("Mish", x),
    "gelu": lambda x, scale=1.0: _scaled(apply("Gelu", x, approximate="tanh"), scale),
    "gelu_erf": lambda x: apply("Gelu", x),
    "power": _power,
    "exp": lambda x: apply("Exp", x),
    "dgelu": _gelu_derivative,
    "drelu": lambda x: apply("CastLike", apply("Greater", x, 0), x),
}
"""The activations of OpenCV's fused kernels and of hipBLASLt's epilogues, from term to term."""


def _body(formula: Callable[..., Term], dtype: DType, count: int, numbers: DType) -> Body:
    def typed(*inputs: Term) -> Term:
        return apply("Cast", formula(*inputs), to=dtype)

    return trace(typed, [Operand(dtype)] * count, numbers)


def activated_sum(
    dtype: DType, count: int, inside: int, name: str, *parameters: tuple[str, float]
) -> Body:
    """An activation of the sum of the first `inside` operands, plus the others."""
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}; choose from {', '.join(ACTIVATIONS)}")
    known = list(inspect.signature(ACTIVATIONS[name]).parameters)[1:]
    given = {key: float(value) for key, value in parameters}
    if unknown := given.keys() - known:
        takes = ", ".join(known) or "none"
        raise TypeError(f"{name} has no parameter {min(unknown)!r}; it takes {takes}")
    if known and dtype not in FLOATS:
        raise TypeError(f"{name} needs floats, not {dtype.name}")

    def formula(*terms: Term) -> Term:
        active: Term = ACTIVATIONS[name](sum(terms[1:inside], terms[0]), **given)
        return sum(terms[inside:], active)

    return _body(formula, dtype, count, dtype.widened)


_PRIVATE = "onnxfuse.ops"


@op("CheckedDiv", domain=_PRIVATE, dtypes=INTEGERS)
def _checked_div(a: Expr, b: Expr) -> Expr:
    """For callers that have ruled out zero. It never traps, even if they raced with a writer."""
    if a.dtype not in SIGNED:
        return a / where(equal(b, 0), 1, b)
    return where(equal(b, -1), -a, a / where(equal(b, 0) | equal(b, -1), 1, b))


def arithmetic(dtype: DType, count: int, op_type: str) -> Body:
    """One op on two operands, with NumPy's meaning for bools."""
    if dtype is DType.bool:
        op_type = {"Add": "Or", "Max": "Or", "Mul": "And"}.get(op_type, op_type)
    if dtype in INTEGERS and op_type == "Div":
        return _body(lambda *terms: Term("CheckedDiv", terms, domain=_PRIVATE), dtype, count, dtype)
    return _body(partial(apply, op_type), dtype, count, dtype)


def quantized_sum(
    dtype: DType, count: int, exponents: tuple[int, ...], activation: str, rounding: str
) -> Body:
    """ESP-DL's add of a and b, perhaps with alpha. `exponents` also has the result's, third."""
    formulas = {"floor": _flooring_add, "even": _rounding_add}
    operand_counts = {"identity": 2, "relu": 2, "leaky_relu": 3, "prelu": 3}
    if dtype not in (DType.int8, DType.int16):
        raise TypeError(f"a quantized add needs int8 or int16, not {dtype.name}")
    for value, choices in ((rounding, formulas), (activation, operand_counts)):
        if value not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
    if count != operand_counts[activation]:
        raise TypeError(f"{activation} {'needs' if count == 2 else 'does not take'} alpha")
    if len(exponents) != 4 or max(map(abs, exponents)) > _LARGEST_EXPONENT or exponents[3] > 0:
        raise ValueError(
            f"exponents must be three integers from -{_LARGEST_EXPONENT} to {_LARGEST_EXPONENT}, "
            f"and alpha_exponent one from -{_LARGEST_EXPONENT} to 0"
        )
    formula = partial(formulas[rounding], dtype, exponents, activation == "relu")
    return _body(formula, dtype, count, DType.int32)


def _times_power_of_two(x: Term, exponent: int) -> Term:
    """Rounds down. A left shift stops at 15, which already saturates, before int32 overflows."""
    if exponent == 0:
        return x
    direction = "LEFT" if exponent > 0 else "RIGHT"
    return apply("BitShift", x, abs(max(min(exponent, 15), -31)), direction=direction)


def _flooring_add(
    dtype: DType,
    exponents: tuple[int, ...],
    relu: bool,
    a: Term,
    b: Term,
    alpha: Term | None = None,
) -> Term:
    """ESP-DL's integer arithmetic."""
    of_a, of_b, of_result, of_alpha = exponents
    coarser, highest = max(of_a, of_b), (1 << dtype.bits - 1) - 1
    a, b = (
        _times_power_of_two(apply("Cast", x, to=DType.int32), exponent - coarser)
        for x, exponent in ((a, of_a), (b, of_b))
    )
    y = _times_power_of_two(a + b, coarser - of_result)
    y = apply("Clip", y, 0 if relu else ~highest, highest)
    if alpha is None:
        return y
    leaked = _times_power_of_two(y * apply("Cast", alpha, to=DType.int32), of_alpha)
    return apply("Where", apply("Less", y, 0), apply("Clip", leaked, ~highest, highest), y)


def _rounding_add(
    dtype: DType,
    exponents: tuple[int, ...],
    relu: bool,
    a: Term,
    b: Term,
    alpha: Term | None = None,
) -> Term:
    """The usual ONNX export of `_flooring_add`: dequantize, add, activate, and round once."""
    of_a, of_b, of_result, of_alpha = (scalar(2.0**e, DType.float32) for e in exponents)
    y = apply("DequantizeLinear", a, of_a) + apply("DequantizeLinear", b, of_b)
    if relu:
        y = apply("Relu", y)
    if alpha is not None:
        y = apply("PRelu", y, apply("DequantizeLinear", alpha, of_alpha))
    return apply("QuantizeLinear", y, of_result, output_dtype=dtype)
