"""MatMul by constant weights, on the CPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from heap import assert_steady
from support import as_one_region, assert_close, normal, op_types, parse, random_feeds, truth

import onnxfuse
from onnxfuse.custom_ops.build import build
from onnxfuse.custom_ops.cpu import products as kernels
from onnxfuse.custom_ops.native import processors
from onnxfuse.custom_ops.target import Target
from onnxfuse.patterns import products
from onnxfuse.runtime.registration import functions_of

BEATS_ORT = kernels.beats_ort
TYPES = {"float32": "float", "float16": "float16"}


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(kernels, "beats_ort", lambda _: True)


@pytest.fixture
def in_any_model(monkeypatch):
    monkeypatch.setattr(products, "LEAST_WEIGHTS_IN_ALL", 0)


def weights(*shape, dtype="float32", seed=0):
    return (normal(*shape, seed=seed) / np.sqrt(shape[0])).astype(dtype)


def product(dtype="float32"):
    kind = TYPES[dtype]
    return parse(f"g ({kind}[] x, {kind}[] w) => ({kind}[] y) {{ y = MatMul(x, w) }}")


def threads(count):
    options = ort.SessionOptions()
    options.intra_op_num_threads = count
    return options


def layer(body="y = MatMul(x, w)", x="float[N,S,256]", more="", outputs="", **constants):
    constants = {"w": weights(256, 512)} | constants
    kind = x.partition("[")[0]
    return parse(f"g ({x} x {more}) => ({kind}[] y {outputs}) {{ {body} }}", **constants)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("depth", "columns"), [(64, 64), (65, 127), (257, 129), (1543, 333)])
def test_any_number_of_rows_agrees(cpu, dtype, depth, columns):
    w = weights(depth, columns, dtype=dtype)
    outer = [(), (0,), (2, 0), (3, 2, 5), *((rows,) for rows in (*range(1, 15), 61, 67, 241, 499))]
    feeds = [{"x": normal(*rows, depth, dtype=dtype), "w": w} for rows in outer]

    cpu.check(product(dtype), as_one_region(product(dtype)), *feeds)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(cpu):
    x, w = normal(300, 1000), weights(1000, 6700)
    fused = as_one_region(product())
    (whole,) = cpu.run(fused, {"x": x, "w": w})
    assert_close([whole], truth(product(), {"x": x, "w": w}))

    for count in (1, 3, 16):
        session = cpu.session(fused, threads(count))
        for rows in (300, 1, 2, 3, 6, 7, 19, 70) * 2:
            (part,) = session.run(None, {"x": x[:rows], "w": w})
            np.testing.assert_array_equal(part, whole[:rows])


def test_runs_from_several_threads_do_not_disturb_each_other(cpu):
    x, w = normal(40, 600), weights(600, 700)
    session = cpu.session(as_one_region(product()), threads(4))
    (whole,) = session.run(None, {"x": x, "w": w})

    def agrees(rows):
        return np.array_equal(session.run(None, {"x": x[:rows], "w": w})[0], whole[:rows])

    with ThreadPoolExecutor(4) as pool:
        assert session.regions and all(pool.map(agrees, [*range(1, 41)] * 10))


@pytest.mark.parametrize("rows", [2, 5, 20, 100])
def test_nan_and_inf_reach_only_their_rows_and_columns(cpu, rows):
    x, w = normal(rows, 300), weights(300, 100)
    x[0, 299], x[1, 0], w[150, 36], w[7, 99] = np.nan, np.inf, -np.inf, np.nan

    cpu.check(product(), as_one_region(product()), {"x": x, "w": w})


@pytest.mark.parametrize(
    ("x", "w", "problem"),
    [
        ((3, 65), (64, 64), "inner dimensions differ"),
        ((), (64, 64), "inner dimensions differ"),
        ((3, 64), (64, 63), "weights of another shape"),
        ((3, 0), (0, 64), "weights of another shape"),
        ((3, 64), (2, 64, 64), "weights of another shape"),
    ],
)
def test_operands_that_do_not_fit_fail_the_run(cpu, x, w, problem):
    session = cpu.session(as_one_region(product()))
    with pytest.raises(Exception, match=problem):
        session.run(None, {"x": normal(*x), "w": normal(*w)})


@pytest.mark.skipif(sys.platform != "linux", reason="protects memory with Linux's calls")
def test_nothing_outside_the_tensors_is_touched():
    script = Path(__file__).with_name("guarded_products.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Region\n"), done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads glibc's counters")
def test_runs_leak_nothing():
    assert_steady("""
        import heap, onnxfuse, test_products as t
        t.kernels.beats_ort = lambda _: True
        fused = t.as_one_region(t.product())
        session = onnxfuse.InferenceSession(fused, None, ["CPUExecutionProvider"])
        x, w = t.normal(9, 300), t.weights(300, 100)
        assert session.regions
        heap.report(lambda n: session.run(None, {"x": x[: n % 10], "w": w}))
    """)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_model_with_many_weights_gets_checked_products(cpu, dtype):
    model = layer(
        "h = MatMul(x, w)  b = Add(h, bias)  a = Relu(b)  y = MatMul(a, down)",
        x=f"{TYPES[dtype]}[N,S,1024]",
        w=weights(1024, 4096, dtype=dtype),
        bias=normal(4096, dtype=dtype),
        down=weights(4096, 1024, dtype=dtype),
    )

    result = onnxfuse.optimize(model)

    assert all(region.is_checked for region in result.report.regions) and not result.report.bugs
    ran = cpu.check(model, result.model_proto, N=2, S=9)
    assert [op for op in ran if op != "Cast"] == ["Product", "BiasActivation", "Product"]
    assert onnxfuse.unfuse(result.model).graph[0].op_type == "MatMul"
    assert onnxfuse.verify(model, result.model).ok


def test_a_wrong_kernel_is_found_by_the_check(in_any_model, monkeypatch):
    def doubled(writer, total, *factors, right=kernels._Writer.accumulate):
        right(writer, total, *factors)
        right(writer, total, *factors)

    monkeypatch.setattr(kernels._Writer, "accumulate", doubled)
    model = layer()
    model.opset_import[0].version = 15  # so that no other test has compiled this body

    result = onnxfuse.optimize(model)

    assert op_types(result.model_proto) == ["MatMul"] and len(result.report.bugs) == 1


@pytest.mark.parametrize(
    "model",
    [
        layer(),
        layer(x="float[1,19,256]"),
        layer(x="float16[N,S,256]", w=weights(256, 512, dtype="float16")),
        layer("t = Transpose(w)  y = MatMul(x, t)", w=weights(256, 512).T),
        layer("t = Tanh(x)  h = Mul(t, half)  y = MatMul(h, w)", half=np.float32(0.5)),
    ],
)
def test_these_products_are_taken(cpu, in_any_model, model):
    fused = onnxfuse.optimize(model).model_proto

    assert "Product" in cpu.check(model, fused, N=3, S=5)


CACHES = {"more": ", float[N,2,P,8] k, float[N,2,P,8] v", "outputs": ", float[] a, float[] b"}


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (layer("y = MatMul(x, v)", more=", float[256,512] v"), "not a stored matrix"),
        (layer(more=", float[256,512] w"), "not a stored matrix"),
        (layer(w=weights(2, 256, 512)), "not a stored matrix"),
        (
            layer(
                "d = DequantizeLinear(w, s)  y = MatMul(x, d)",
                w=np.ones((256, 512), np.int8),
                s=np.float32(0.1),
            ),
            "not a stored matrix",
        ),
        (layer(w=weights(256, 256)), "too few weights"),
        (layer(w=weights(256, 520)), "multiple of 64"),
        (layer(x="float[N,513,256]"), "more than 512 rows"),
        (layer(x="float[N,256]"), "under 8 rows"),
        (layer(x="float[N,1,256]"), "under 8 rows"),
        (layer("y = MatMul(x, w)  a = Neg(k)  b = Neg(v)", **CACHES), "under 8 rows"),
        (layer("h = MatMul(x, w)  y = Div(h, two)", two=np.float32(2)), "also does the Div"),
        (layer("h = MatMul(x, w)  y = Add(h, b)", "float[9,256]", b=normal(512)), "does the Add"),
        (
            layer("t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(t, w)", "float[N,256,S]"),
            "also does the Transpose",
        ),
        (layer(x="double[N,S,256]", w=weights(256, 512, dtype="float64")), "on float64"),
    ],
)
def test_these_products_stay_and_say_why(in_any_model, model, reason):
    result = onnxfuse.optimize(model)

    assert "Product" not in op_types(result.model_proto)
    refusals = (r for r in result.report.refusals if (r.op_type, r.provider) == ("MatMul", "cpu"))
    assert reason in next(refusals).reason


def test_weights_that_fit_the_cache_stay():
    assert "stay in the cache" in onnxfuse.explain(layer(), "y").verdicts[0].reason


@pytest.mark.parametrize("choice", [{"skip": ["products"]}, {"keep": ["y"]}, {"only": ["views"]}])
def test_products_can_be_declined(in_any_model, choice):
    assert op_types(onnxfuse.optimize(layer(), **choice).model_proto) == ["MatMul"]


def test_explain_does_not_deny_the_kernel_of_a_product_that_was_declined(in_any_model):
    model = layer("h = MatMul(x, w)  t = Tanh(h)  y = Mul(t, h)")
    fused = onnxfuse.optimize(model, skip=["products"]).model

    assert "left it out" in onnxfuse.explain(fused, "h").verdicts[0].reason


def test_explain_shows_the_formula_and_the_source(in_any_model):
    explanation = onnxfuse.explain(layer(), "y")

    assert explanation.formulas["Product"] == ["y = x @ w"]
    assert "llvm.fmuladd" in explanation.source("llvm")


@pytest.mark.parametrize("target", ["emulated", "gpu"])
def test_on_cuda_the_matmul_is_ort_s(in_any_model, request, target):
    model = layer("h = MatMul(x, w)  t = Tanh(h)  y = Mul(t, h)")
    fused = onnxfuse.optimize(model).model_proto

    assert op_types(fused) == ["Product", "TanhMul"]
    assert request.getfixturevalue(target).check(model, fused, N=2, S=9) == ["MatMul", "TanhMul"]


def test_only_processors_with_avx512_register_it(in_any_model, monkeypatch):
    monkeypatch.setattr(kernels, "beats_ort", BEATS_ORT)
    functions = functions_of(onnxfuse.optimize(layer()).model_proto)

    def regions(level):
        (built,) = build(functions, Target(None, processors.LEVELS[level].processor))
        assert not built.problems
        return built.regions

    assert regions("x86-64-v4") == ("Product",)
    assert regions("x86-64-v3") == regions("armv8-a") == ()


def test_a_library_holds_it(in_any_model, tmp_path):
    model = layer()
    model.opset_import[0].version = 16  # so that the cache holds no build without it
    fused, feeds = onnxfuse.optimize(model).model_proto, random_feeds(model, N=2, S=9)
    options = ort.SessionOptions()
    library = onnxfuse.compile(fused, tmp_path / "lib.so", cpu="native")
    options.register_custom_ops_library(str(library.path))
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")

    session = ort.InferenceSession(fused.SerializeToString(), options, ["CPUExecutionProvider"])

    assert op_types(onnx.load(tmp_path / "loaded.onnx")) == ["Product"]
    assert_close(session.run(None, feeds), truth(model, feeds))


def test_an_edited_function_with_more_than_a_product_runs_unfused(cpu):
    model = parse(
        "g (float[N,64] x, float[64,64] w) => (float[] y) { h = MatMul(x, w) y = Neg(h) }"
    )
    feeds = random_feeds(model, N=3)

    with pytest.warns(UserWarning, match="only by itself"):
        session = cpu.session(as_one_region(model))

    assert not session.regions
    assert_close(session.run(None, feeds), truth(model, feeds))
