import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import assert_close, normal, op_types, parse, truth

import onnxfuse
from onnxfuse.custom_ops import table
from onnxfuse.extending import DType, cast, constant, function, where
from onnxfuse.optimizing import own_ops

X = normal(5, 37)
SPECIAL = np.float32([0, 1e-20, -1e-6, 0.4, -0.6, 1, -1, 30, -200, 200, np.inf, -np.inf, np.nan])


@onnxfuse.formula("my", "Snake")
def snake(x, *, alpha=1.0):
    return x + function("sin", alpha * x) ** 2 / alpha


def snake_of(x, alpha=1.0):
    return x + np.sin(alpha * x) ** 2 / alpha


def graph(text, **keywords):
    return parse(text, domains=["my"], **keywords)


def written_out(model, *ops):
    loaded = ir.from_proto(model)
    own_ops.apply(loaded, ops)
    proto = ir.to_proto(loaded)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def one_node(formula, dtype="float", result=None, inputs="x", **keywords):
    text = f"g ({dtype}[N] x) => ({result or dtype}[N] y) {{ [first] y = my.Op({inputs}) }}"
    return written_out(graph(text, **keywords), onnxfuse.formula("my", "Op")(formula))


@pytest.mark.parametrize(
    "name",
    [
        *("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "HardSwish", "Mish", "Softsign", "Gelu"),
        *("Sign", "Round", "Floor", "Ceil", "Sqrt", "Neg", "Identity", "Shrink", "Erf", "Asinh"),
    ],
)
def test_the_formulas_of_the_op_table_spell_their_ops(name):
    original = parse(f"g (float[N] x) => (float[N] y) {{ y = {name}(x) }}", opset=20)
    spelled = one_node(lambda x: table.find("", name).formula(x), opset=20)
    feeds = {"x": np.concatenate([X.ravel(), SPECIAL])}

    assert_close(truth(spelled, feeds), truth(original, feeds))


@pytest.mark.parametrize("name", ["expm1", "log1p"])
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_composed_functions_stay_accurate_near_zero(name, kind, dtype):
    x = np.concatenate([X.ravel(), SPECIAL]).astype(dtype)
    (y,) = truth(one_node(lambda x: function(name, x), kind), {"x": x})

    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, getattr(np, name)(x), rtol=8 * np.finfo(dtype).eps)


def test_half_precision_is_rounded_once(runner):
    spelled = one_node(lambda x: (x + 2048) - 2048, "float16")
    x = np.float16([0.25, 0.5])

    np.testing.assert_array_equal(truth(spelled, {"x": x})[0], x)
    np.testing.assert_array_equal(runner.session(spelled).run(None, {"x": x})[0], x)


def test_integers_bools_and_omitted_inputs():
    def odd_and_small(x, unused=None, bound=None):
        return ~(cast(x & 1, DType.float32) <= 0) & (x < bound + 3) | (-x > 8)

    x = np.arange(-10, 10, dtype=np.int32)
    (y,) = truth(one_node(odd_and_small, "int32", "bool", 'x, "", x'), {"x": x})

    np.testing.assert_array_equal(y, (x % 2 == 1) | (x < -8))


def test_an_old_opset_gets_its_own_ops():
    spelled = one_node(lambda x: where(x >= 0, x, 0.5 * x), opset=11)

    assert "LessOrEqual" not in op_types(spelled)
    assert_close(truth(spelled, {"x": X[0]}), [np.where(X[0] >= 0, X[0], 0.5 * X[0])])


def test_types_pass_through_chains_branches_and_functions():
    model = graph("""
        g (float[N,M] x, bool c) => (float[N,M] y) {
            a = my.Snake(x)
            b = Neg(a)
            y = If(c) <
                then_branch = t () => (float[N,M] p) { p = my.Twice<k=2.0>(b) },
                else_branch = e () => (float[N,M] q) { q = my.Snake(b) }>
        }
        <domain: "my", opset_import: ["my": 1]>
        Twice <k> (u) => (w) { v = my.Snake<alpha: float = @k>(u) w = my.Snake(v) }
    """)
    spelled, b = written_out(model, snake), -snake_of(X)

    assert_close(truth(spelled, {"x": X, "c": np.array(True)}), [snake_of(snake_of(b, 2))])
    assert_close(truth(spelled, {"x": X, "c": np.array(False)}), [snake_of(b)])


@pytest.mark.parametrize(
    ("formula", "keywords", "message"),
    [
        (lambda x: function("cbrt", x), {}, "no standard op for 'cbrt'"),
        (lambda x: constant(1, x.dtype), {}, "depends on no input"),
        (lambda x: 1.0, {}, "returns float, not an expression"),
        (lambda x: x if x > 0 else 0, {}, "choose with where"),
        (lambda x, y: x + y, {}, "missing 1 required"),
        (lambda x: x & 1, {"dtype": "int32", "opset": 13}, "could not run it as ops of opset 13"),
        (lambda x: x, {"dtype": "string"}, "the type of 'x'"),
    ],
)
def test_a_formula_that_does_not_fit_is_refused(formula, keywords, message):
    with pytest.raises(onnxfuse.InputError, match=f"Op does not fit the node 'first'.*{message}"):
        one_node(formula, **keywords)


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("y = my.Snake<alhpa=2.0>(x) }", "attribute 'alhpa'"),
        (
            """y = my.Snake(x) } <domain: "my", opset_import: ["": 18]>
            Snake (u) => (w) { w = Neg(u) }""",
            "defines that op itself",
        ),
        (
            """a = my.F<k=1.0>(x) y = my.F<k=2.0>(a) } <domain: "my", opset_import: ["my": 1]>
            F <k> (u) => (w) { w = my.Snake<alpha: float = @k>(u) }""",
            "different types or attributes",
        ),
    ],
)
def test_a_node_that_a_formula_cannot_stand_for_is_refused(rest, message):
    with pytest.raises(onnxfuse.InputError, match=message):
        written_out(graph("g (float[N] x) => (float[N] y) {" + rest), snake)


def test_a_session_points_formulas_to_optimize(cpu):
    with pytest.raises(onnxfuse.InputError, match="Snake is a formula"):
        cpu.session(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), custom_ops=[snake])
