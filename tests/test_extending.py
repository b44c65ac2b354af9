"""Users' ops, formulas and patterns in `optimize`, the commands and the samples."""

import json
import math
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, normal, op_types, parse, random_feeds, truth
from typer.testing import CliRunner

import onnxfuse
from onnxfuse import plugins
from onnxfuse.cli import app
from onnxfuse.extending import Op, function
from onnxfuse.runtime import providers

SAMPLES = Path(__file__).parents[1] / "samples"
X = normal(5, 64)
Tanh, MatMul = Op("Tanh"), Op("MatMul")


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return request.getfixturevalue(request.param)


@onnxfuse.formula("my", "Wave")
def wave(x, *, alpha=1.0):
    return x + function("sin", alpha * x) ** 2 / alpha


@onnxfuse.custom_op("my", "Flip", shape="x")
def flip(x):
    return x[::-1]


@onnxfuse.custom_op("my", "ScaledTanh")
def scaled_tanh(x, *, scale):
    return np.tanh(x) * x.dtype.type(scale)


def tanh_calling(op):
    return onnxfuse.pattern("Own", call=op)(lambda x, scale: Tanh(x) * scale)


def scaled(dtype=np.float32, rest="y = Neg(b)", **constants):
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    text = f"g ({kind}[N,64] x) => ({kind}[N,64] y) {{ a = Tanh(x) b = Mul(k, a) {rest} }}"
    return parse(text, **{"k": dtype(2.5)} | constants)


def kinds(result):
    return [region.kind for region in result.report.regions if not region.is_nested]


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_formula_fuses_with_its_neighbours_and_runs_without_it(runner, kind, dtype):
    text = f"""g ({kind}[N,64] x) => ({kind}[N,64] y) {{
        a = Relu(x)
        b = my.Wave<alpha=2.0>(a)
        y = Tanh(b)
    }}"""
    result = onnxfuse.optimize(parse(text, domains=["my"]), custom_ops=[wave])
    fused, feeds = result.model_proto, {"x": X.astype(dtype)}
    a = np.maximum(feeds["x"], 0).astype(np.float32)
    expected = [np.tanh(a + np.sin(2 * a) ** 2 / 2).astype(dtype)]

    assert op_types(fused) == ["ReluWaveTanh"]
    assert "my" not in {entry.domain for entry in fused.opset_import}
    onnx.checker.check_model(fused, full_check=True)
    assert_close(runner.run(fused, feeds), expected)
    assert_close(truth(fused, feeds), expected)


def test_regions_form_on_both_sides_of_a_python_op(device):
    model = parse(
        """g (float[N,64] x) => (float[N,64] y) {
            a = Neg(x)
            b = Relu(a)
            c = my.Flip(b)
            d = Mul(c, c)
            total = ReduceSum(d, axes)
            y = Div(d, total)
        }""",
        domains=["my"],
        axes=np.int64([1]),
    )
    result = onnxfuse.optimize(model, custom_ops=[flip])
    squares = np.maximum(-X, 0)[::-1] ** 2

    assert [name == "Flip" for name in op_types(result.model_proto)] == [False, True, False]
    session = device.session(result, custom_ops=[flip])
    assert session.regions
    assert_close(session.run(None, {"x": X}), [squares / squares.sum(1, keepdims=True)])
    assert onnxfuse.verify(model, result.model, custom_ops=[flip], provider="cpu")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_match_becomes_a_call_with_attributes(device, dtype):
    model = scaled(dtype, "c = Neg(b) y = Relu(c)", k=dtype(-2.5))
    result = onnxfuse.optimize(model, patterns=[tanh_calling(scaled_tanh)])
    fused, feeds = result.model_proto, {"x": X.astype(dtype)}

    assert op_types(fused) == ["ScaledTanh", "NegRelu"]
    assert (fused.graph.node[0].attribute[0].f, len(fused.graph.initializer)) == (-2.5, 0)
    assert kinds(result) == ["Own", "NegRelu"]
    onnx.checker.check_model(fused)
    actual = device.session(fused, custom_ops=[scaled_tanh]).run(None, feeds)
    assert_close(actual, truth(model, feeds))


def test_a_match_may_hold_any_ops_and_lie_in_a_branch(cpu):
    dense = onnxfuse.custom_op("my", "Dense")(lambda x, w: np.tanh(x @ w))
    own = onnxfuse.pattern("Dense", call=dense)(lambda x, w: Tanh(MatMul(x, w)))
    model = parse(
        """g (float[N,64] x, bool c) => (float[N,64] y) {
            a = MatMul(x, w)
            b = Tanh(a)
            y = If(c) <
                then_branch = t () => (float[N,64] p) { m = MatMul(b, w) p = Tanh(m) },
                else_branch = e () => (float[N,64] q) { q = Neg(b) }>
        }""",
        w=normal(64, 64) / 8,
    )
    result, feeds = onnxfuse.optimize(model, patterns=[own]), {"x": X, "c": np.array(True)}

    assert [region.count for region in result.report.regions] == [2]
    assert_close(cpu.session(result, custom_ops=[dense]).run(None, feeds), truth(model, feeds))


def drops_nan(x, *, scale):
    return np.nan_to_num(np.tanh(x)) * np.float32(scale)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, *, scale: np.tanh(x), "on CPU, its result differs"),
        (drops_nan, "it is 0.0, not nan"),
        (lambda x, *, scale: x.ravel(), "has the shape"),
        (lambda x, *, scale: 1 / 0, "it fails: ZeroDivisionError"),
    ],
)
def test_an_op_that_disagrees_replaces_nothing(cpu, function, message):
    model, own = scaled(), tanh_calling(onnxfuse.custom_op("my", "Wrong")(function))

    with pytest.warns(
        UserWarning, match=f"Own matches at 'b', but it does not become Wrong.*{message}"
    ):
        result = onnxfuse.optimize(model, patterns=[own])

    assert any("Wrong" in refusal.reason for refusal in result.report.refusals)
    cpu.check(model, result.model_proto, N=3)
    with pytest.warns(UserWarning, match="does not become Wrong"):
        assert "takes its place" not in str(onnxfuse.explain(model, patterns=[own]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (scaled(rest="y = Add(a, b)"), "'a' inside the match is needed outside"),
        (scaled(k=normal(1, 1, 1)), "has the shape"),
        (
            parse("g (float[N] x, float k) => (float[N] y) { a = Tanh(x) y = Mul(a, k) }"),
            "small constant",
        ),
    ],
)
def test_a_match_that_a_call_cannot_stand_for_stays(model, message):
    with pytest.warns(UserWarning, match=message):
        result = onnxfuse.optimize(model, patterns=[tanh_calling(scaled_tanh)])

    assert "ScaledTanh" not in op_types(result.model_proto)


def test_an_input_without_a_hole_holds_a_match_back():
    clamp = onnxfuse.custom_op("my", "Clamp")(lambda x: np.maximum(x, 0))
    own = onnxfuse.pattern("Own", call=clamp)(lambda x: Op("Clip")(x, ...))
    model = parse("g (float[N] x, float low) => (float[N] y) { y = Clip(x, low) }")

    with pytest.warns(UserWarning, match="reads 'low', for which there is no hole"):
        assert op_types(onnxfuse.optimize(model, patterns=[own]).model_proto) == ["Clip"]


@pytest.mark.parametrize("request_", [{"keep": ["a"]}, {"skip": ["Own"]}])
def test_keep_and_skip_hold_a_match_back(request_):
    result = onnxfuse.optimize(scaled(), patterns=[tanh_calling(scaled_tanh)], **request_)

    assert "ScaledTanh" not in op_types(result.model_proto)


def test_an_op_is_only_tried_on_shapes_that_the_model_allows():
    shapes = set()
    spy = onnxfuse.custom_op("my", "Spy", providers=["cpu"])(
        lambda x, *, scale: shapes.add(x.shape) or scaled_tanh(x, scale=scale)
    )
    with warnings.catch_warnings(action="error"):
        onnxfuse.optimize(scaled(), patterns=[tanh_calling(spy)])

    assert {shape[1] for shape in shapes} == {64}
    assert len(shapes) > 1


def test_a_cuda_op_is_not_trusted_without_a_gpu(monkeypatch):
    monkeypatch.setattr(providers, "cuda_problem", lambda: "no GPU")
    own = tanh_calling(onnxfuse.custom_op("my", "Op", providers=["cuda"])(drops_nan))

    with pytest.warns(UserWarning, match="cannot be checked here"):
        assert "Op" not in op_types(onnxfuse.optimize(scaled(), patterns=[own]).model_proto)
    assert "Op" in op_types(onnxfuse.optimize(scaled(), patterns=[own], check=False).model_proto)


@pytest.mark.parametrize(
    ("shape", "message"),
    [(lambda x: Tanh(x), "no hole for"), (lambda x, y, scale: x * y * scale, "are not")],
)
def test_holes_must_fit_the_op(shape, message):
    with pytest.raises(TypeError, match=message):
        onnxfuse.pattern("Own", call=scaled_tanh)(shape)


def sample(name):
    """A sample's model, and what `optimize` makes of it with the sample as a plugin."""
    path = SAMPLES / f"{name}.py"
    model, own = onnx.parser.parse_model(runpy.run_path(path)["MODEL"]), plugins.load([path])
    result = onnxfuse.optimize(model, patterns=own.patterns, custom_ops=own.custom_ops)
    # Sixteenths, so that a GPU's matrix product is exact too.
    feeds = {name: np.round(x) / 16 for name, x in random_feeds(model, N=7).items()}
    return model, result.model_proto, own, feeds


def test_the_activation_sample(runner):
    _, fused, _, feeds = sample("new_activation")
    x = feeds["x"] @ feeds["weight"]
    gate = np.vectorize(math.erf)(np.logaddexp(0, 1.5 * x)).astype(np.float32)

    assert op_types(fused) == ["MatMul", "SerfAdd"]
    assert_close(runner.run(fused, feeds), [x * gate + feeds["bias"]])


def test_the_kernel_sample(device):
    model, fused, own, feeds = sample("own_kernel")
    session = device.session(fused, custom_ops=own.custom_ops)

    assert op_types(fused) == ["MatMul", "AddTanhAdd"]
    for rows in (7, 0):
        feeds["x"] = feeds["x"][:rows]
        assert_close(session.run(None, feeds), truth(model, feeds))


def test_the_pattern_sample(runner):
    model, fused, _, feeds = sample("own_pattern")

    assert "Highway" in runner.check(model, fused, feeds)


@pytest.mark.parametrize("name", ["new_activation", "own_kernel", "own_pattern"])
def test_a_sample_runs_as_a_script(name, capsys):
    runpy.run_path(SAMPLES / f"{name}.py", run_name="__main__")

    assert "The models agree" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "outcome"),
    [("new_activation", "SerfAdd"), ("own_kernel", "a call of AddTanhAdd takes its place")],
)
def test_the_commands_load_a_plugin(name, outcome, tmp_path):
    model, fused = str(tmp_path / "m.onnx"), str(tmp_path / "m.fused.onnx")
    onnx.save(sample(name)[0], model)

    def command(*arguments):
        plugin = ["--plugin", str(SAMPLES / f"{name}.py")]
        done = CliRunner().invoke(app, [*arguments, *plugin, "--json"], catch_exceptions=False)
        return json.loads(done.stdout)

    assert ("custom_ops" in command("optimize", model)["run"]) == (name == "own_kernel")
    assert command("verify", model, fused)["ok"]
    assert command("bench", model, "--seconds", "0")
    _, *rest = command("explain", model)["verdicts"][::2]
    assert {verdict["region"] or verdict["reason"] for verdict in rest} == {outcome}


def test_a_fused_formula_gets_kernels_in_a_process_that_never_saw_it(tmp_path):
    onnx.save(sample("new_activation")[1], tmp_path / "m.onnx")
    script = "import onnxfuse; print(*onnxfuse.InferenceSession('m.onnx').regions)"

    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )

    assert done.stdout.split() == ["SerfAdd"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "FileNotFoundError"),
        ("x = 1\ny = x / 0", "line 2: the plugin failed: ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("from onnxfuse.patterns.catalog import gelu", "holds no custom op"),
    ],
)
def test_a_broken_plugin_is_one_line(tmp_path, text, message):
    if text:
        (tmp_path / "mine.py").write_text(text)

    with pytest.raises(onnxfuse.InputError, match=f"mine.py.*{message}"):
        plugins.load([tmp_path / "mine.py"])


def test_annotations_may_name_what_only_a_type_checker_imports(cpu):
    @onnxfuse.pattern("Doubled")
    def doubled(x: absent.Hole) -> absent.Pattern:  # noqa: F821
        return Op("Add")(x, x)

    @onnxfuse.formula("my", "Halved")
    def halved(x: absent.Expr, *, by: absent.Number = 2.0):  # noqa: F821
        return x / by

    @onnxfuse.custom_op("my", "Negated")
    def negated(x: absent.Array, *, sign: absent.Number = -1.0):  # noqa: F821
        return x * sign

    text = """g (float[N] x) => (float[N] y) {
        a = Add(x, x)  b = my.Halved(a)  c = Relu(b)  y = my.Negated(c)
    }"""
    model, x = parse(text, domains=["my"]), normal(9)
    fused = onnxfuse.optimize(model, patterns=[doubled], custom_ops=[halved, negated])
    session = cpu.session(fused, custom_ops=[negated])

    assert session.regions
    assert_close(session.run(None, {"x": x}), [-np.maximum(x, 0)])
