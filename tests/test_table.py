"""The elementwise ops against ONNX Runtime, where the standard's own cases do not go."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from direct import body_of, run_directly
from support import as_one_region, assert_close, normal, parse, truth

from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.lowering import lower

DOCS = Path(__file__).parents[1] / "docs"
ODD_FLOATS = [
    np.nan,
    np.inf,
    -np.inf,
    0,
    -0.0,
    1e-40,
    1e-7,
    0.5,
    -0.5,
    1,
    -1,
    1.5,
    2.5,
    -7,
    60,
    -60,
]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def graph(calls, feeds, opset=24, **constants):
    """One output for each call. ONNX Runtime works out their types."""
    names = {"float32": "float", "float64": "double"}
    inputs = ", ".join(f"{names.get(a.dtype.name, a.dtype)}[] {name}" for name, a in feeds.items())
    nodes = " ".join(f"y{n} = {call}" for n, call in enumerate(calls))
    outputs = ", ".join(f"y{n}" for n in range(len(calls)))
    text = f"g ({inputs}) => ({outputs}) {{ {nodes} }}"
    return parse(text, opset, 11, ["com.microsoft"], **constants)


def both(runner, calls, feeds, **details):
    model = graph(calls, feeds, **details)
    return run_directly(runner, model, list(feeds.values())), truth(model, feeds)


def every_pair(values, dtype):
    a, b = np.meshgrid(*[np.array(values, dtype)] * 2)
    return {"a": a.ravel(), "b": b.ravel()}


def extremes(dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 7, limits.bits, limits.max]
    return [value for value in values if value >= limits.min]


@pytest.mark.parametrize(
    "calls",
    [
        "Relu(a) LeakyRelu<alpha=3.0>(a) PRelu(a,b) Elu(a) Selu(a) Celu<alpha=2.0>(a) Shrink(a)",
        "ThresholdedRelu(a) HardSigmoid(a) HardSwish(a) Softsign(a) Swish<alpha=0.5>(a) Sign(a)",
        "Max(a,b) Min(a,b) Mean(a,b,a) Div(a,b) Mod<fmod=1>(a,b) Round(a) Reciprocal(a) Sqrt(a)",
        "Clip(a) Clip(a,one) Clip(a,,one) Clip(a,two,one) Clip(a,nan,one) Cast<to=9>(a)",
        "Equal(a,b) LessOrEqual(a,b) Greater(a,b) IsNaN(a) IsInf(a) IsInf<detect_negative=0>(a)",
        "com.microsoft.Gelu(a) com.microsoft.BiasGelu(a,b) com.microsoft.FastGelu(a) "
        "com.microsoft.FastGelu(a,b) com.microsoft.QuickGelu(a)",
    ],
    ids=lambda calls: calls.split("(")[0],
)
def test_nan_and_inf_land_where_onnx_runtime_puts_them(runner, calls):
    constants = {"one": np.float32(1), "two": np.float32(2), "nan": np.float32("nan")}
    calls = calls.replace(",,", ',"",').split()
    assert_close(*both(runner, calls, every_pair(ODD_FLOATS, np.float32), **constants))


def test_clip_takes_attributes_before_opset_11(runner):
    calls = ["Clip(a)", "Clip<min=-1.0>(a)", "Clip<min=0.0, max=2.0>(a)"]
    assert_close(*both(runner, calls, {"a": np.float32(ODD_FLOATS)}, opset=9))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_clip_without_bounds_stops_at_the_largest_number_of_its_type(runner, dtype):
    feeds = {"a": np.array([np.inf, -np.inf, np.nan, 1], dtype)}
    np.testing.assert_array_equal(*both(runner, ["Clip(a)"], feeds))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integers_wrap_and_divide_as_in_onnx_runtime(runner, dtype):
    calls = ["Sub(a,b)", "Mul(a,b)", "Abs(a)", "Sign(a)", "Div(a,d)", "Mod(a,d)", "Mod(a,three)"]
    constants = {"three": np.array(3, dtype), "d": np.array(5 if "u" in dtype else -3, dtype)}
    assert_close(*both(runner, calls, every_pair(extremes(dtype), dtype), **constants))


def test_the_lowest_integer_divided_by_minus_one_does_not_trap(runner):
    feeds = {"a": np.array(extremes("int32"), np.int32)}
    model = graph(["Div(a,d)", "Mod(a,d)", "Mod<fmod=1>(a,d)"], feeds, d=np.int32(-1))
    a = feeds["a"]
    assert_close(run_directly(runner, model, [a]), [-a, 0 * a, 0 * a])


@pytest.mark.parametrize("source", ["float32", "float64", "int64", "uint8"])
def test_casts_to_integers_truncate_and_wrap(runner, source):
    a = np.array([0, 0.9, -0.9, -1, -1.5, 2.5, 127, 128, 200, 300, -300, 70000, -70000])
    feeds = {"a": (a if "float" in source else a.astype(np.int64)).astype(source)}
    calls = [f"Cast<to={onnx.helper.np_dtype_to_tensor_dtype(np.dtype(t))}>(a)" for t in INTEGERS]
    actual = run_directly(runner, graph(calls, feeds), [feeds["a"]])
    assert_close(actual, [feeds["a"].astype(np.int64).astype(dtype) for dtype in INTEGERS])


def test_cast_like_does_not_broadcast_with_its_second_input(runner):
    model = parse("g (float[3] x, int32[2,5] like) => (int32[3] y) { y = CastLike(x, like) }")
    runner.check(model, as_one_region(model))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize("scale", [0.1, [0.25, 0.013, 3.7]], ids=["per-tensor", "per-axis"])
def test_quantisation_is_bit_exact(runner, dtype, scale):
    scale = np.array(scale, np.float32)
    ties = (np.arange(-300, 300, dtype=np.float32) + 0.5)[:, None] * np.resize(scale, 3)
    odd = np.repeat(np.float32(ODD_FLOATS)[:, None], 3, 1)
    x = np.concatenate([ties, np.nextafter(ties, 0), normal(500, 3) * 3000, odd]).T.copy()
    limits = np.iinfo(dtype)
    q = np.random.default_rng(0).integers(limits.min, limits.max, x.shape, dtype, endpoint=True)
    zero = np.resize(np.array([3, limits.min, limits.max], dtype), scale.shape)
    calls = ["QuantizeLinear<axis=-2>(x,s,z)", "DequantizeLinear<axis=0>(q,s,z)"]
    calls += ["QuantizeLinear<axis=0>(x,s)", "DequantizeLinear<axis=0>(q,s)"]
    actual, expected = both(runner, calls, {"x": x, "q": q, "s": scale, "z": zero})
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(
    ("call", "dtype", "reason"),
    [
        ("Div(a,b)", "int32", "could be zero"),
        ("Mod(a,b)", "uint8", "could be zero"),
        ("Div(a,zero)", "int32", "is zero"),
        ("Pow(a,b)", "int32", "Pow on int32"),
        ("Cast<to=8>(a)", "float32", "element type 8"),
        ("BitCast<to=7>(a)", "float32", "element type 7"),
        ('Gelu<approximate="fast">(a)', "float32", "'fast'"),
        ("QuantizeLinear<block_size=2>(a,b)", "float32", "blocked"),
        ("QuantizeLinear<output_dtype=22>(a,b)", "float32", "element type 22"),
        ("BatchNormalization<training_mode=1>(a,b,b,b,b)", "float32", "inference"),
        ("Add<broadcast=1>(a,b)", "float32", "'broadcast'"),
    ],
)
def test_a_refusal_gives_its_reason(call, dtype, reason):
    model = graph([call], every_pair([1], dtype), zero=np.int32(0))
    with pytest.raises(UnsupportedError, match=reason):
        lower(body_of(model))


def test_the_page_of_operators_is_current():
    generator = runpy.run_path(str(DOCS / "generate_operators.py"))
    assert (DOCS / "operators.md").read_text() == generator["page"]()


def test_the_page_of_operators_accounts_for_the_whole_standard():
    generator = runpy.run_path(str(DOCS / "generate_operators.py"))
    if onnx.defs.onnx_opset_version() > generator["NEWEST_OPSET"]:
        pytest.skip("this onnx is newer than the page")
    words = (DOCS / "operators.md").read_text().replace(",", " ").split()
    assert {s.name for s in onnx.defs.get_all_schemas() if not s.domain} <= set(words)
