"""The built-in patterns. They name regions, and mark the coefficients that belong in a kernel."""

import math

from onnxfuse.patterns.matcher import (
    Hole,
    Match,
    NamedPattern,
    Op,
    Operand,
    Pattern,
    one_of,
    pattern,
)

Add, Clip, Concat, Erf, Neg, Pow, Sin, Sqrt = map(
    Op, ["Add", "Clip", "Concat", "Erf", "Neg", "Pow", "Sin", "Sqrt"]
)
Relu, Sigmoid, Softplus, Tanh = map(Op, ("Relu", "Sigmoid", "Softplus", "Tanh"))
Cast, HardSigmoid, Reciprocal, ReduceMean = map(
    Op, ("Cast", "HardSigmoid", "Reciprocal", "ReduceMean")
)
Activation = one_of(
    Relu,
    Sigmoid,
    Tanh,
    Softplus,
    Clip,
    HardSigmoid,
    Op("LeakyRelu", "PRelu", "ThresholdedRelu", "Elu", "Selu", "Celu", "Softsign"),
    Op("Mish", "Swish", "HardSwish", "Gelu", "FastGelu", "QuickGelu"),
)


def product(a: Operand, b: Pattern, c: Pattern) -> Pattern:
    """Three factors, multiplied in any order."""
    return one_of(a * b * c, a * c * b, b * c * a)


def half_of(a: Pattern, b: Pattern) -> Pattern:
    """a * b / 2."""
    return one_of(product(0.5, a, b), a * b / 2, a / 2 * b, b / 2 * a)


def square(x: Pattern) -> Pattern:
    """x * x."""
    return one_of(Pow(x, 2), x * x)


def over_root(x: Pattern, radicand: Pattern) -> Pattern:
    """x / sqrt(radicand)."""
    return one_of(x / Sqrt(radicand), x * one_of(Reciprocal(Sqrt(radicand)), 1 / Sqrt(radicand)))


def has_bias(match: Match) -> bool:
    """Whether the `bias` operand is a constant, or is smaller than `x`."""
    bias, x = (match.facts.example(match.values[name]) for name in ("bias", "x"))
    is_smaller = bias is not None and x is not None and math.prod(bias) < math.prod(x)
    return is_smaller or match.facts.is_constant(match.values["bias"])


@pattern("BiasActivationAdd")
def bias_activation_add(x: Hole, bias: Hole, residual: Hole) -> Pattern:
    """activation(x + bias) + residual, the tail of a Darknet block."""
    return Activation(x + bias, ...) + residual


@pattern("BiasAddActivation")
def bias_add_activation(x: Hole, bias: Hole, residual: Hole) -> Pattern:
    """activation(x + bias + residual), the tail of a ResNet block."""
    return Activation(x + bias + residual, ...)


@pattern("BiasActivation", when=has_bias)
def bias_activation(x: Hole, bias: Hole) -> Pattern:
    """activation(x + bias)."""
    return Activation(x + bias, ...)


@pattern("AddActivation")
def add_activation(x: Hole, residual: Hole) -> Pattern:
    """activation(x + residual)."""
    return Activation(x + residual, ...)


@pattern("ActivationAdd")
def activation_add(x: Hole, residual: Hole) -> Pattern:
    """activation(x) + residual."""
    return Activation(x, ...) + residual


@pattern("Gelu")
def gelu(x: Hole) -> Pattern:
    """x * (1 + erf(x / sqrt(2))) / 2."""
    return half_of(x, 1 + Erf(one_of(x / math.sqrt(2), x * math.sqrt(0.5))))


@pattern("GeluTanh")
def gelu_tanh(x: Hole) -> Pattern:
    """x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2."""
    slope, cubic = math.sqrt(2 / math.pi), 0.044715
    cube = one_of(cubic * one_of(Pow(x, 3), square(x) * x), cubic * x * x * x)
    factored = product(slope, x, 1 + product(cubic, x, x))
    return half_of(x, 1 + Tanh(one_of(slope * (x + cube), factored)))


@pattern("SiLU")
def silu(x: Hole) -> Pattern:
    """x * sigmoid(x)."""
    return x * Sigmoid(x)


@pattern("Swish", when=lambda match: match.facts.is_constant(match.values["beta"]))
def swish(x: Hole, beta: Hole) -> Pattern:
    """x * sigmoid(beta * x)."""
    return x * Sigmoid(beta * x)


@pattern("Mish")
def mish(x: Hole) -> Pattern:
    """x * tanh(softplus(x))."""
    return x * Tanh(Softplus(x))


@pattern("HardSwish")
def hard_swish(x: Hole) -> Pattern:
    """x * clip(x + 3, 0, 6) / 6."""
    gate = one_of(Clip(x + 3, 0, 6), Clip(x + 3, min=0.0, max=6.0))
    return one_of(x * HardSigmoid(x), x * gate / 6, x * (gate / 6), product(1 / 6, x, gate))


@pattern("Snake")
def snake(x: Hole, alpha: Hole, beta: Hole) -> Pattern:
    """x + sin(alpha * x)^2 / beta."""
    wave = square(Sin(alpha * x))
    return x + one_of(beta * wave, wave / beta)


@pattern(
    "GatedUnit", when=lambda match: not any(map(match.facts.is_constant, match.values.values()))
)
def gated_unit(x: Hole, value: Hole) -> Pattern:
    """activation(x) * value: GLU, SwiGLU, GeGLU and WaveNet's gate."""
    return one_of(silu(x), gelu(x), gelu_tanh(x), Op("Sigmoid", "Gelu", "Swish")(x)) * value


@pattern("LSTMCell")
def lstm_cell(i: Hole, f: Hole, g: Hole, o: Hole, c: Hole) -> Pattern:
    """sigmoid(o) * tanh(sigmoid(f) * c + sigmoid(i) * tanh(g))."""
    return Sigmoid(o) * Tanh(Sigmoid(f) * c + Sigmoid(i) * Tanh(g))


@pattern("Rotary")
def rotary(x: Hole, cos: Hole, sin: Hole, first: Hole, second: Hole) -> Pattern:
    """x * cos + concat(-second half, first half) * sin."""
    return x * cos + Concat(Neg(second), first) * sin


@pattern("LayerNorm")
def layer_norm(x: Hole, epsilon: Hole) -> Pattern:
    """(x - mean(x)) / sqrt(mean((x - mean(x))^2) + epsilon)."""
    centred = x - ReduceMean(x, ...)
    variance = ReduceMean(square(one_of(centred, Cast(centred))), ...)
    return over_root(centred, variance + epsilon)


@pattern("RMSNorm")
def rms_norm(x: Hole, epsilon: Hole) -> Pattern:
    """x / sqrt(mean(x^2) + epsilon)."""
    return over_root(x, ReduceMean(square(one_of(x, Cast(x))), ...) + epsilon)


FAMILIES = (
    bias_activation_add,
    bias_add_activation,
    bias_activation,
    add_activation,
    activation_add,
)
"""They name a region only when they are all of it."""
IDIOMS = (
    lstm_cell,
    layer_norm,
    rms_norm,
    rotary,
    gelu,
    gelu_tanh,
    silu,
    swish,
    mish,
    hard_swish,
    snake,
    gated_unit,
)
"""They name a region wherever in it they are."""
INDIVISIBLE = (layer_norm, rms_norm, gelu, gelu_tanh, mish, hard_swish)
"""A region starts from all of such a match, since growing node by node could cut it in two."""
BUILT_IN: tuple[NamedPattern, ...] = FAMILIES + IDIOMS
