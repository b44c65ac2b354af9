"""The error of each elementary function over its whole range, in units in the last place."""

import functools
import math

import numpy as np
import pytest
from direct import body_of, run_directly
from support import parse, truth

from onnxfuse.custom_ops.expr import in_order
from onnxfuse.custom_ops.lowering import lower

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def in_float64(function):
    return lambda x: np.vectorize(function)(x.astype(np.float64))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


IN_NUMPY = "Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
EXACT = {name: getattr(np, name.lower()) for name in IN_NUMPY.split()} | {
    "Erf": in_float64(math.erf),
    "Sigmoid": sigmoid,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Swish": lambda x: x * sigmoid(x),
    "Gelu": lambda x: x / 2 * in_float64(math.erfc)(x * -math.sqrt(0.5)),
    'Gelu<approximate="tanh">': lambda x: x * sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
}
# Below these the result is tiny, and the bound is ONNX Runtime's error there.
TAILS = {"Sigmoid": -87, "Swish": -87, "Mish": -87, "Gelu": -0.5, 'Gelu<approximate="tanh">': -0.5}
GROUPS = [list(EXACT)[start : start + 8] for start in range(0, len(EXACT), 8)]
SPECIAL = [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, np.inf, -np.inf, np.nan]


@functools.cache
def arguments(dtype, count=20_000):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    overflow = math.log(limits.max)
    parts = [
        np.frombuffer(random.bytes(count * limits.bits // 8), dtype),
        random.normal(0, 2, count),
        random.uniform(-1.2, 1.2, count) * overflow,
        random.uniform(-1, 1, 1000) + overflow,
        random.uniform(-(2**21), 2**21, count),
        random.integers(0, 2**20, count) * (np.pi / 2),
        1 + np.arange(-100, 100) * limits.eps,
        [limits.max, limits.min, limits.tiny, limits.smallest_subnormal, *SPECIAL],
    ]
    return np.concatenate(parts).astype(dtype)


def model_of(calls, dtype="float", inputs="x"):
    nodes = " ".join(f"y{n} = {call}({inputs})" for n, call in enumerate(calls))
    outputs = ", ".join(f"{dtype}[N] y{n}" for n in range(len(calls)))
    declared = ", ".join(f"{dtype}[N] {name}" for name in inputs.split(","))
    return parse(f"g ({declared}) => ({outputs}) {{ {nodes} }}", opset=24, ir_version=11)


def ulps(actual, exact):
    """Infinite where NaN or Inf is misplaced."""
    rounded = exact.astype(actual.dtype)
    step = np.spacing(np.minimum(abs(rounded), np.finfo(actual.dtype).max / 2))
    same = (actual == rounded) & np.isinf(rounded) | np.isnan(actual) & np.isnan(rounded)
    return np.where(same, 0, np.nan_to_num(abs(actual - exact) / step, nan=np.inf))


@pytest.mark.parametrize("names", GROUPS, ids=lambda names: f"{names[0]}-{names[-1][:4]}")
def test_float32_is_within_4_ulp(runner, names):
    x = arguments(np.float32)
    for name, actual in zip(names, run_directly(runner, model_of(names), [x]), strict=True):
        exact = EXACT[name](x.astype(np.float64))
        errors, tail = ulps(actual, exact), x < TAILS.get(name, -np.inf)
        assert errors[~tail].max() <= 4, (name, x[~tail][errors[~tail].argmax()])
        if tail.any():
            (theirs,) = truth(model_of([name]), {"x": x[tail]})
            np.testing.assert_array_equal(np.isnan(actual[tail]), np.isnan(theirs))
            assert errors[tail].max() <= ulps(theirs, exact[tail]).max(), name
            distances = [np.nanmax(abs(y - exact[tail])) for y in (actual[tail], theirs)]
            assert distances[0] <= distances[1], name


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="needs a type wider than float64")
@pytest.mark.parametrize(
    "names", ["Exp Expm1 Log Log1p Tanh Sigmoid Softplus", "Cosh Asinh Acosh Atanh Sin Mish"]
)
def test_float64_is_within_4_ulp(runner, names):
    x, names = arguments(np.float64), names.split()
    outputs = run_directly(runner, model_of(names, "double"), [x])
    for name, actual in zip(names, outputs, strict=True):
        exact = EXACT[name](x.astype(np.longdouble))
        tail = (x < -708) & (name in TAILS)
        assert ulps(actual, exact)[~tail].max() <= 4, name
        np.testing.assert_allclose(actual[tail], exact[tail], rtol=0, atol=1e-304)


def test_pow_is_within_4_ulp(runner):
    random, wide = np.random.default_rng(1), arguments(np.float32)
    odd_ones = [*SPECIAL, 1e-45, 1e30, -1e30, 2**24 - 1, 2**24]
    pairs = [
        (wide, random.permutation(wide)),
        (wide, random.normal(0, 2, wide.size)),
        (wide, random.integers(-40, 40, wide.size)),
        [grid.ravel() for grid in np.meshgrid(odd_ones, odd_ones)],
    ]
    x, y = (np.concatenate(side).astype(np.float32) for side in zip(*pairs, strict=True))
    (actual,) = run_directly(runner, model_of(["Pow"], inputs="x,e"), [x, y])
    exact = np.power(x.astype(np.float64), y.astype(np.float64))
    assert ulps(actual, exact).max() <= 4


@pytest.mark.parametrize("exponents", [(-2, -1, -0.5, 0, 0.5), (1, 1.5, 2, 3, 4)])
def test_common_powers_need_no_logarithm(runner, exponents):
    model = model_of(["Pow"] * len(exponents))
    for node, exponent in zip(model.graph.node, exponents, strict=True):
        node.input.append(f"e{exponent}")
        model.graph.initializer.add(name=node.input[1], data_type=1, float_data=[exponent])
    assert not functions_in(lower(body_of(model)).kernel)
    x = arguments(np.float32)
    for exponent, actual in zip(exponents, run_directly(runner, model, [x]), strict=True):
        exact = np.power(x.astype(np.float64), np.full(x.shape, exponent, np.float64))
        assert ulps(actual, exact).max() <= 4, exponent


def test_bounded_functions_reach_their_bounds_and_never_pass_them(runner):
    peak = (np.float32(np.pi / 2).view(np.int32) + np.arange(-5000, 5000, dtype=np.int32)).view("f")
    x = np.concatenate(
        [[0, np.pi / 2, 30, -200], peak, peak - peak[5000], np.linspace(-20, 20, 9999)]
    )
    model = model_of(["Sin", "Cos", "Tanh", "Erf", "Sigmoid"])
    sin, cos, *saturating = run_directly(runner, model, [x.astype(np.float32)])
    assert (cos[0], sin[1]) == (1, 1)
    assert [tuple(y[2:4]) for y in saturating] == [(1, -1), (1, -1), (1, 0)]
    assert abs(np.stack([sin, cos, *saturating])).max() == 1


def functions_in(kernel):
    return [expr.detail for expr in in_order(kernel.results) if expr.primitive == "function"]


def test_no_float32_function_is_scalar_on_the_cpu():
    for model in (*map(model_of, GROUPS), model_of(["Pow"], inputs="x,e")):
        assert not functions_in(lower(body_of(model)).kernel.for_provider("cpu"))


def test_spelled_out_mish_takes_one_exponential():
    model = parse("g (float[N] x) => (float[N] y) { s = Softplus(x) t = Tanh(s) y = Mul(t, x) }")
    assert functions_in(lower(body_of(model)).kernel.for_provider("cuda")) == ["exp", "fast_divide"]
