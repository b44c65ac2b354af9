"""On the CPU, ONNX Runtime passes float32 between float16 nodes. So must a region among them."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import assert_close, normal, parse, truth

import onnxfuse
from onnxfuse.custom_ops.cpu import products as kernels
from onnxfuse.patterns import products

LEVELS = ort.GraphOptimizationLevel
UP = np.eye(256, 512, dtype=np.float16) * np.float16(4096)
DOWN = np.eye(512, 256, dtype=np.float16) / np.float16(4096)
FEEDS = {"x": normal(3, 9, 256, dtype=np.float16) * np.float16(100)}
NORM = "p = Mul(h, h)  m = ReduceMean(p, last)  r = Sqrt(m)  n = Div(h, r)  a = Mul(n, big)"


def between_products(body):
    """`h` and `a` are far beyond float16, and `y` is not."""
    constants = "int64[1] last = {-1}"
    return parse(
        f"""g (float16[N,S,256] x) => (float16[N,S,256] y) <{constants}> {{
            h = MatMul(x, up)  {body}  y = MatMul(a, down)
        }}""",
        up=UP,
        down=DOWN,
        bias=normal(512, dtype=np.float16),
        big=np.float16(6e4),
    )


def assert_as_finite_as_the_original(cpu, model, fused):
    assert all(np.isfinite(output).all() for output in truth(model, FEEDS))
    return cpu.check(model, fused, FEEDS)


@pytest.mark.parametrize(
    "body",
    [
        "b = Add(h, bias)  r = Relu(b)  a = Add(r, h)",
        NORM,
        "w = Cast<to = 1>(h)  s = Softsign(w)  n = Cast<to = 10>(s)  a = Mul(n, h)",
    ],
)
def test_values_beyond_float16_pass_through_a_region(cpu, body):
    model = between_products(body)

    result = onnxfuse.optimize(model)

    assert all(region.is_checked for region in result.report.regions) and not result.report.bugs
    ran = assert_as_finite_as_the_original(cpu, model, result.model_proto)
    assert "Cast" not in ran[ran.index("MatMul") : -1]


def test_and_in_a_subgraph(cpu):
    model = parse(
        """g (float16[N,S,256] x) => (float16[N,S,256] y) <bool yes = {1}> {
            y = If(yes) <else_branch = no () => (float16[] v) { v = Neg(x) },
                then_branch = so () => (float16[] u) {
                    h = MatMul(x, up)  t = Tanh(h)  a = Mul(t, h)  u = MatMul(a, down)
                }>
        }""",
        up=UP,
        down=DOWN,
    )

    fused = onnxfuse.optimize(model, skip=["cleanup"]).model_proto

    assert "TanhMul" in assert_as_finite_as_the_original(cpu, model, fused)


def test_and_through_a_product(cpu, monkeypatch):
    monkeypatch.setattr(kernels, "beats_ort", lambda _: True)
    monkeypatch.setattr(products, "LEAST_WEIGHTS_IN_ALL", 0)
    model = between_products("a = Relu(h)")

    ran = assert_as_finite_as_the_original(cpu, model, onnxfuse.optimize(model).model_proto)

    assert ran.count("Product") == 2


@pytest.mark.parametrize("level", [LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_BASIC])
def test_at_any_level_of_optimisation(cpu, level):
    model, options = between_products(NORM), ort.SessionOptions()
    options.graph_optimization_level = level

    session = cpu.session(onnxfuse.optimize(model), options)

    assert session.regions
    assert_close(session.run(None, FEEDS), truth(model, FEEDS))


def test_in_a_compiled_library(tmp_path):
    model, options = between_products(NORM), ort.SessionOptions()
    fused = onnxfuse.optimize(model).model_proto
    library = onnxfuse.compile(fused, tmp_path / "lib.so")
    options.register_custom_ops_library(str(library.path))
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")

    session = ort.InferenceSession(fused.SerializeToString(), options, ["CPUExecutionProvider"])

    loaded = onnx.load(tmp_path / "loaded.onnx").graph.node
    assert library.cpu_regions[0] in [node.op_type for node in loaded]
    assert_close(session.run(None, FEEDS), truth(model, FEEDS))


def test_verify_agrees():
    model = between_products(NORM)

    assert onnxfuse.verify(model, onnxfuse.optimize(model).model, inputs=FEEDS).ok


def test_every_provider_agrees_on_ordinary_values(runner):
    model = between_products("b = Add(h, bias)  t = Tanh(b)  a = Mul(t, h)")

    runner.check(model, onnxfuse.optimize(model).model_proto, {"x": FEEDS["x"] / np.float16(4096)})


def test_between_the_model_s_own_inputs_and_outputs_nothing_is_cast(cpu):
    model = parse("g (float16[N,99] x) => (float16[N,99] y) { t = Tanh(x)  y = Mul(t, x) }")

    assert cpu.check(model, onnxfuse.optimize(model).model_proto, N=5) == ["TanhMul"]


def test_an_input_with_a_default_is_not_widened():
    model = between_products("m = Mod<fmod = 1>(h, bias)  t = Tanh(m)  a = Mul(t, m)")
    model.graph.input.append(onnx.helper.make_tensor_value_info("bias", 10, [512]))

    assert "has a default" in onnxfuse.explain(model, "m").verdicts[0].reason


def test_convolutions_keep_their_blocked_layout():
    model = parse(
        """g (float16[N,32,56,56] x) => (float16[] y) {
            a = Conv(x, w)  b = Conv(a, w)  s = Add(a, b)  r = Relu(s)  y = Conv(r, w)
        }""",
        w=normal(32, 32, 1, 1, dtype=np.float16),
    )

    on_cpu, on_cuda = onnxfuse.explain(model, "r").verdicts

    assert not on_cpu.region and "Conv" in on_cpu.reason and on_cuda.region


def test_a_region_that_could_not_be_widened_stays_unfused():
    model = parse(
        """g (float[N,S,512] x) => (float16[N,S,256] y) {
            t = Tanh(x)  u = Mul(t, x)  h = Cast<to = 10>(u)  a = Mul(h, h)  y = MatMul(a, down)
        }""",
        down=DOWN,
    )

    assert "would round to float16" in onnxfuse.explain(model, "a").verdicts[0].reason
