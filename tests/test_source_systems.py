"""What OpenCV, hipBLASLt, ESP-DL and FastDeploy compute: in graphs, and on arrays.

Each is one kernel, checked against a statement of that system's own arithmetic in NumPy.
"""

import numpy as np
import pytest
from devices import device as device
from support import as_one_region, assert_close, normal, op_types, parse

import onnxfuse
from onnxfuse import ops

ROOT = np.sqrt(2 / np.pi)
CONSTANTS = {"zero": 0, "half": 0.5, "one": 1, "a": 0.75, "b": 1.5, "six": 6, "three": 3}
CONSTANTS |= {"root": ROOT, "c1": 0.044715, "c3": 0.134145}


def gelu_tanh(x):
    return np.tanh(ROOT * (x + 0.044715 * x**3))


def dgelu(x):
    t = gelu_tanh(x)
    return (1 + t + ROOT * x * (1 + 0.134145 * x**2) * (1 - t**2)) / 2


def mish(x):
    return x * np.tanh(np.log(1 + np.exp(x)))


DGELU = """
    x2 = Mul(x, x)  p = Mul(x2, c1)  q = Add(p, one)  rx = Mul(x, root)  u = Mul(rx, q)  t = Tanh(u)
    t2 = Mul(t, t)  sech2 = Sub(one, t2)  v = Mul(x2, c3)  w = Add(v, one)  du = Mul(rx, w)
    slope = Mul(du, sech2)  gate = Add(t, one)  twice = Add(gate, slope)  y = Mul(twice, half)
"""
# The ONNX spelling, the array function's name and parameters, and the formula.
ACTIVATIONS = {
    "opencv-relu": ("y = Relu(x)", "relu", {}, lambda x: np.where(x >= 0, x, 0 * x)),
    "leakyrelu": (
        "y = LeakyRelu<alpha=0.75>(x)",
        "leaky_relu",
        {"slope": 0.75},
        lambda x: np.where(x >= 0, x, 0.75 * x),
    ),
    "opencv-clipped_relu": (
        "y = Clip(x, zero, six)",
        "clipped_relu",
        {},
        lambda x: np.minimum(np.maximum(x, 0), 6),
    ),
    "opencv-tanh": ("y = Tanh(x)", "tanh", {}, np.tanh),
    "sigmoid": ("y = Sigmoid(x)", "sigmoid", {}, lambda x: 1 / (1 + np.exp(-x))),
    "silu": ("s = Sigmoid(x)  y = Mul(x, s)", "silu", {}, lambda x: x / (1 + np.exp(-x))),
    "opencv-swish": ("y = Swish(x)", "swish", {}, lambda x: x / (1 + np.exp(-x))),
    "opencv-mish": ("y = Mish(x)", "mish", {}, mish),
    "opencv-mish-spelled": ("s = Softplus(x)  t = Tanh(s)  y = Mul(x, t)", "mish", {}, mish),
    "opencv-power": (
        "s = Mul(x, a)  t = Add(s, b)  y = Pow(t, three)",
        "power",
        {"exponent": 3, "scale": 0.75, "shift": 1.5},
        lambda x: (1.5 + 0.75 * x) ** 3,
    ),
    "hip-none": ("y = Identity(x)", "identity", {}, lambda x: x),
    "hip-abs": ("y = Abs(x)", "abs", {}, abs),
    "hip-clippedrelu": (
        "t = ThresholdedRelu<alpha=0.75>(x)  y = Min(t, b)",
        "thresholded_relu",
        {"threshold": 0.75, "ceiling": 1.5},
        lambda x: np.minimum(np.where(x > 0.75, x, 0), 1.5),
    ),
    "hip-gelu": (
        'y = Gelu<approximate="tanh">(x)',
        "gelu",
        {},
        lambda x: x / 2 * (1 + gelu_tanh(x)),
    ),
    "hip-tanh": (
        "s = Mul(x, a)  t = Tanh(s)  y = Mul(t, b)",
        "tanh",
        {"alpha": 0.75, "beta": 1.5},
        lambda x: 1.5 * np.tanh(0.75 * x),
    ),
    "hip-dgelu": (DGELU, "dgelu", {}, dgelu),
    "hip-drelu": ("p = Greater(x, zero)  y = Cast<to=1>(p)", "drelu", {}, lambda x: 1.0 * (x > 0)),
    "hip-geluscaling": (
        'g = Gelu<approximate="tanh">(x)  y = Mul(g, a)',
        "gelu",
        {"scale": 0.75},
        lambda x: 0.75 * x / 2 * (1 + gelu_tanh(x)),
    ),
    "hip-swish": (
        "s = Mul(x, a)  t = Sigmoid(s)  y = Mul(x, t)",
        "swish",
        {"alpha": 0.75},
        lambda x: x / (1 + np.exp(-0.75 * x)),
    ),
    "hip-clamp": (
        "m = Min(x, a)  y = Max(half, m)",
        "clamp",
        {"low": 0.5, "high": 0.75},
        lambda x: np.maximum(0.5, np.minimum(x, 0.75)),
    ),
    "hip-exp": ("y = Exp(x)", "exp", {}, np.exp),
}
# The ONNX spelling, the operands that follow x, and the formula.
FAMILIES = {
    "bias_activation_add": (
        "s = Add(x, b)  t = Mish(s)  y = Add(t, r)",
        "br",
        lambda x, b, r: mish(x + b) + r,
    ),
    "bias_add_activation": (
        "s = Add(x, b)  t = Add(s, r)  y = Mish(t)",
        "br",
        lambda x, b, r: mish(x + b + r),
    ),
    "bias_activation": ("s = Add(x, b)  y = Mish(s)", "b", lambda x, b, r: mish(x + b)),
    "activation_add": ("t = Mish(x)  y = Add(t, r)", "r", lambda x, b, r: mish(x) + r),
    "add_activation": ("s = Add(x, r)  y = Mish(s)", "r", lambda x, b, r: mish(x + r)),
}
TEXT_NAMES = {"float32": "float", "float64": "double"}


def declared(name, array):
    dims = ",".join("?" * array.ndim)
    return f"{TEXT_NAMES.get(array.dtype.name, array.dtype.name)}[{dims}] {name}"


def in_a_graph(runner, text, feeds, **constants):
    """The result of a graph, which has its first input's type, run as exactly one kernel.

    The optimizer must also make it one node, though it may leave a lone op to ONNX Runtime.
    """
    inputs = ", ".join(declared(name, array) for name, array in feeds.items())
    result = declared("y", next(iter(feeds.values())))
    words = set(text.replace(",", " ").replace(")", " ").replace("(", " ").split())
    used = {name: value for name, value in constants.items() if name in words}
    model = parse(f"g ({inputs}) => ({result}) {{ {text} }}", 24, 11, **used)
    planned = op_types(onnxfuse.optimize(model).model_proto)
    assert len(planned) - planned.count("Unsqueeze") == 1  # which moves no data
    (outputs,), ran = runner.profile(as_one_region(model), feeds)
    assert [name for name in ran if not name.startswith("Memcpy")] == ["Region"]
    return outputs


def exactly(formula, *arrays):
    return [formula(*(array.astype(np.float64) for array in arrays)).astype(arrays[0].dtype)]


@pytest.mark.parametrize("row", ACTIVATIONS)
def test_activation_in_a_graph(runner, row):
    text, _, _, formula = ACTIVATIONS[row]
    x, constants = 3 * normal(1000), {name: np.float32(v) for name, v in CONSTANTS.items()}
    assert_close(in_a_graph(runner, text, {"x": x}, **constants), exactly(formula, x))


@pytest.mark.parametrize("row", ACTIVATIONS)
def test_activation_on_arrays(device, row):
    _, name, parameters, formula = ACTIVATIONS[row]
    x = 3 * normal(1000)
    result = ops.activation(device.put(x), name, **parameters)
    assert_close([device.get(result)], exactly(formula, x))


def block(dtype):
    shapes = {"x": (2, 8, 5, 6), "b": (8, 1, 1), "r": (2, 8, 5, 6)}
    return {n: normal(*shape, dtype=dtype, seed=ord(n)) for n, shape in shapes.items()}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_opencv_family_in_a_graph(runner, family, dtype):
    (text, operands, formula), arrays = FAMILIES[family], block(dtype)
    feeds = {name: arrays[name] for name in "x" + operands}
    assert_close(in_a_graph(runner, text, feeds), exactly(formula, *arrays.values()))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_opencv_family_overwrites_its_array(device, family, dtype):
    (_, operands, formula), arrays = FAMILIES[family], block(dtype)
    given = arrays | {"b": arrays["b"].ravel()}
    x, *others = (device.put(given[name]) for name in "x" + operands)
    assert getattr(ops, family)(x, *others, "mish", out=x) is x
    assert_close([device.get(x)], exactly(formula, *arrays.values()))


def pairs(dtype):
    """Every pair of 256 values that include the type's ends."""
    limits = np.iinfo(dtype)
    values = np.linspace(limits.min, limits.max, 256).round().astype(dtype)
    return [grid.copy() for grid in np.meshgrid(values, values)]


def saturated(values, dtype):
    return np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def esp_add(a, b, exponents, activation="identity", alpha=0, alpha_exponent=0):
    """ESP-DL's C code."""
    dtype, (ea, eb, eo) = a.dtype, exponents
    if ea < eb:
        a, b, ea, eb = b, a, eb, ea
    total = a.astype(np.int64) + (b.astype(np.int64) >> ea - eb)
    y = saturated(total >> eo - ea if eo >= ea else total * 2 ** (ea - eo), dtype)
    if activation == "identity":
        return y
    leaked = saturated(y.astype(np.int64) * alpha >> -alpha_exponent, dtype)
    return np.where(y < 0, leaked, y)


def exported_add(a, b, exponents, activation="identity", alpha=0, alpha_exponent=0):
    """The exact sum, activated and rounded once."""
    total = a * 2.0 ** exponents[0] + b * 2.0 ** exponents[1]
    if activation != "identity":
        total = np.where(total < 0, total * alpha * 2.0**alpha_exponent, total)
    return saturated(np.rint(total / 2.0 ** exponents[2]), a.dtype)


USUAL_EXPORT = """
    da = DequantizeLinear(a, sa)  db = DequantizeLinear(b, sb)  sum = Add(da, db)  f = Relu(sum)
    y = QuantizeLinear(f, so, z)
"""
C_PATH = """
    da = DequantizeLinear(a, one)  db = DequantizeLinear(b, align)  low = Floor(db)
    sum = Add(da, low)  scaled = Mul(sum, rescale)  whole = Floor(scaled)
    y = QuantizeLinear(whole, one, z)
"""
THEN_PRELU = """
    real = DequantizeLinear(q, so)  f = PRelu(real, slopes)  y = QuantizeLinear(f, so, z)
"""


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("spelling", ["usual", "exact", "prelu"])
def test_esp_dl_add_in_a_graph(runner, spelling, dtype):
    (a, b), exponents, slopes = pairs(dtype), (-4, -6, -3), np.arange(256) / 128
    scales = {"sa": 2**-4, "sb": 2**-6, "so": 2**-3, "one": 1, "align": 2**-2, "rescale": 2**-1}
    constants = {name: np.float32(v) for name, v in (scales | {"slopes": slopes}).items()}
    y = esp_add(a, b, exponents)
    text, expected = {
        "usual": (USUAL_EXPORT, exported_add(a, b, exponents, "relu")),
        "exact": (C_PATH, y),
        "prelu": (
            C_PATH.replace("y =", "q =") + THEN_PRELU,
            saturated(np.rint(np.where(y < 0, y * slopes, y)), dtype),
        ),
    }[spelling]
    actual = in_a_graph(runner, text, {"a": a, "b": b}, z=np.zeros((), dtype), **constants)
    assert_close(actual, [expected])


@pytest.mark.parametrize(("rounding", "formula"), [("floor", esp_add), ("even", exported_add)])
@pytest.mark.parametrize(
    ("dtype", "exponents", "activation"),
    [
        ("int8", (-4, -4, -4), "identity"),
        ("int8", (-4, -4, -3), "relu"),
        ("int8", (-4, -6, -4), "leaky_relu"),
        ("int8", (-6, -4, -6), "prelu"),
        ("int8", (0, -1, 40), "identity"),
        ("int16", (-4, -6, -3), "relu"),
        ("int16", (-9, -9, -8), "leaky_relu"),
        ("int16", (0, 0, -20), "identity"),
    ],
)
def test_esp_dl_add_on_arrays(device, rounding, formula, dtype, exponents, activation):
    a, b = pairs(dtype)
    alpha = {"leaky_relu": 13, "prelu": a[0]}.get(activation)
    leak = {} if alpha is None else {"alpha": alpha, "alpha_exponent": -6}
    expected = formula(a, b, exponents, activation, **leak)
    if activation == "prelu":
        leak["alpha"] = device.put(alpha)
    a, b = device.put(a), device.put(b)
    ops.quantized_add(a, b, exponents, activation, rounding=rounding, out=a, **leak)
    assert_close([device.get(a)], [expected])


def truncating_divide(x, y):
    return x / y if x.dtype.kind == "f" else np.trunc(x / y).astype(x.dtype)


FASTDEPLOY = {
    "add": ("Add", np.add),
    "subtract": ("Sub", np.subtract),
    "multiply": ("Mul", np.multiply),
    "divide": ("Div", truncating_divide),
    "maximum": ("Max", lambda x, y: np.where(x > y, x, y)),
}


def fastdeploy_operands(dtype):
    x = (20 * normal(2, 3, 4, 5)).astype(np.int64 if "int" in dtype else dtype)
    return x.astype(dtype), np.array([3, -7, 11]).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("function", FASTDEPLOY)
def test_fastdeploy_function_in_a_graph(runner, function, dtype):
    (op_type, formula), (x, w) = FASTDEPLOY[function], fastdeploy_operands(dtype)
    if (function, dtype) == ("divide", "int64"):  # only a constant divisor is fused
        actual, w = in_a_graph(runner, "y = Div(x, w)", {"x": x}, w=w[1]), w[1:2]
    else:
        text = f"lined_up = Unsqueeze(w, axes)  y = {op_type}(x, lined_up)"
        actual = in_a_graph(runner, text, {"x": x, "w": w}, axes=np.array([1, 2]))
    assert_close(actual, [formula(x, w[:, None, None])])


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("function", FASTDEPLOY)
def test_fastdeploy_function_on_arrays(device, function, dtype):
    x, y = fastdeploy_operands(dtype)
    result = getattr(ops, function)(device.put(x), device.put(y), axis=1)
    assert_close([device.get(result)], [FASTDEPLOY[function][1](x, y[:, None, None])])


def test_fastdeploy_multiplies_bools_in_a_graph(runner):
    x, w = normal(40) > 0, normal(40, seed=1) > 0
    assert_close(in_a_graph(runner, "y = And(x, w)", {"x": x, "w": w}), [x * w])


@pytest.mark.parametrize("function", ["add", "multiply", "maximum"])
def test_fastdeploy_function_on_bool_arrays(device, function):
    x, y = normal(40) > 0, normal(40, seed=1) > 0
    result = getattr(ops, function)(device.put(x), device.put(y))
    assert_close([device.get(result)], [FASTDEPLOY[function][1](x, y)])
