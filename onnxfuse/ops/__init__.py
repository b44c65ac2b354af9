"""Fused kernels on arrays, without a model.

Operands are NumPy arrays, CuPy arrays or anything with DLPack, all of one type and on one device.
Each call is one kernel, compiled on first use. On a GPU it runs on CuPy's current stream. `out`
receives the result and is returned; it may be, or overlap, any operand.

Every function raises `TypeError` for a wrong type, and `ValueError` for wrong shapes or devices.
"""

import operator
from typing import Literal

import numpy as np

from onnxfuse.ops import array_formulas as formulas
from onnxfuse.ops.array_calls import Array, adopt, adopt_like, adopt_pair, run
from onnxfuse.ops.array_plans import Shape

__all__ = [
    "ACTIVATIONS",
    "activation",
    "activation_add",
    "add",
    "add_activation",
    "bias_activation",
    "bias_activation_add",
    "bias_add_activation",
    "divide",
    "maximum",
    "multiply",
    "quantized_add",
    "subtract",
]

ACTIVATIONS = tuple(formulas.ACTIVATIONS)
"""The names that `activation` accepts."""


def activation(
    x: Array, activation: str = "relu", *, out: Array | None = None, **parameters: float
) -> Array:
    """`f(x)`, where `f` is one of `ACTIVATIONS` with its `parameters`, such as `slope=0.1`."""
    return _activate([adopt(x)], None, 1, activation, parameters, out)


def bias_activation(
    x: Array,
    bias: Array,
    activation: str = "relu",
    *,
    axis: int = 1,
    out: Array | None = None,
    **parameters: float,
) -> Array:
    """`f(x + bias)`. A 1-D bias lies along `axis`; any other is broadcast to `x` as in NumPy."""
    return _activate(_with_bias(x, bias), axis, 2, activation, parameters, out)


def bias_activation_add(
    x: Array,
    bias: Array,
    residual: Array,
    activation: str = "relu",
    *,
    axis: int = 1,
    out: Array | None = None,
    **parameters: float,
) -> Array:
    """`f(x + bias) + residual`. See `bias_activation`."""
    return _activate([*_with_bias(x, bias), adopt(residual)], axis, 2, activation, parameters, out)


def bias_add_activation(
    x: Array,
    bias: Array,
    residual: Array,
    activation: str = "relu",
    *,
    axis: int = 1,
    out: Array | None = None,
    **parameters: float,
) -> Array:
    """`f(x + bias + residual)`. See `bias_activation`."""
    return _activate([*_with_bias(x, bias), adopt(residual)], axis, 3, activation, parameters, out)


def activation_add(
    x: Array,
    residual: Array,
    activation: str = "relu",
    *,
    out: Array | None = None,
    **parameters: float,
) -> Array:
    """`f(x) + residual`."""
    return _activate([adopt(x), adopt(residual)], None, 1, activation, parameters, out)


def add_activation(
    x: Array,
    residual: Array,
    activation: str = "relu",
    *,
    out: Array | None = None,
    **parameters: float,
) -> Array:
    """`f(x + residual)`."""
    return _activate([adopt(x), adopt(residual)], None, 2, activation, parameters, out)


def _with_bias(x: Array, bias: Array) -> list[Array]:
    x = adopt(x)
    return [x, adopt_like(bias, x)]


def _activate(
    inputs: list[Array],
    axis: int | None,
    inside: int,
    name: str,
    parameters: dict[str, float],
    out: Array | None,
) -> Array:
    settings = (inside, name, *parameters.items())
    return run((formulas.activated_sum, settings, _like_first, axis), inputs, out)


def _like_first(shapes: list[Shape], bias_axis: int | None) -> tuple[list[Shape], Shape]:
    first = shapes[0]
    if bias_axis is not None and len(shapes[1]) == 1 and len(first) > 1:
        if not -len(first) <= bias_axis < len(first):
            raise ValueError(f"axis {bias_axis} is out of range for the shape {first}")
        ones = len(first) - 1 - bias_axis % len(first)
        shapes = [first, shapes[1] + (1,) * ones, *shapes[2:]]
    return shapes, first


def quantized_add(
    a: Array,
    b: Array,
    exponents: tuple[int, int, int],
    activation: Literal["identity", "relu", "leaky_relu", "prelu"] = "identity",
    *,
    alpha: Array | int | None = None,
    alpha_exponent: int = 0,
    rounding: Literal["floor", "even"] = "floor",
    out: Array | None = None,
) -> Array:
    """The saturating sum of int8 or int16 arrays that stand for `q * 2**exponent`.

    Args:
        a: The first operand.
        b: The second, which is broadcast to `a`.
        exponents: Those of `a`, `b` and the result.
        activation: "leaky_relu" and "prelu" scale negative results by `alpha * 2**alpha_exponent`.
        alpha: An integer, or an array of `a`'s type with one for each position of the last axis.
        alpha_exponent: Zero or less.
        rounding: "floor" is ESP-DL's C arithmetic, which shifts right at each step. "even" is that
            of the usual ONNX export, which adds exactly and rounds once, halves to even.
        out: Where to put the result.
    """
    inputs = [adopt(a), adopt(b)]
    if alpha is not None:
        inputs.append(adopt_like(alpha, inputs[0]))
    settings = (tuple(map(operator.index, (*exponents, alpha_exponent))), activation, rounding)
    return run((formulas.quantized_sum, settings, _like_first, None), inputs, out)


def add(x: Array, y: Array, *, axis: int = -1, out: Array | None = None) -> Array:
    """`x + y`, where either may be a plain number.

    `axis` is the axis of the higher-rank operand at which the other's first axis lines up, as in
    FastDeploy. With -1 their last axes line up, as in NumPy.
    """
    return _combine("Add", x, y, axis, out)


def subtract(x: Array, y: Array, *, axis: int = -1, out: Array | None = None) -> Array:
    """`x - y`. See `add`."""
    return _combine("Sub", x, y, axis, out)


def multiply(x: Array, y: Array, *, axis: int = -1, out: Array | None = None) -> Array:
    """`x * y`. See `add`."""
    return _combine("Mul", x, y, axis, out)


def divide(x: Array, y: Array, *, axis: int = -1, out: Array | None = None) -> Array:
    """`x / y`, which for integers truncates toward zero. See `add`.

    Raises:
        ZeroDivisionError: If an integer `y` holds a zero. On a GPU that check waits for the stream.
    """
    x, y = adopt_pair(x, y)
    if y.dtype.kind in "iu" and not y.all():
        raise ZeroDivisionError("integer division by zero")
    return _combine("Div", x, y, axis, out)


def maximum(x: Array, y: Array, *, axis: int = -1, out: Array | None = None) -> Array:
    """The larger of `x` and `y`, or NaN where either is. See `add`."""
    return _combine("Max", x, y, axis, out)


def _combine(op_type: str, x: Array, y: Array, axis: int, out: Array | None) -> Array:
    return run((formulas.arithmetic, (op_type,), _lined_up, axis), [*adopt_pair(x, y)], out)


def _lined_up(shapes: list[Shape], axis: int) -> tuple[list[Shape], Shape]:
    x, y = shapes
    if axis != -1:
        ones = abs(len(x) - len(y)) - axis
        if axis < 0 or ones < 0:
            raise ValueError(f"the shapes {x} and {y} cannot line up at axis {axis}")
        x, y = (x, y + (1,) * ones) if len(x) > len(y) else (x + (1,) * ones, y)
    return [x, y], np.broadcast_shapes(x, y)
