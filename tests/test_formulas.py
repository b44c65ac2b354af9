import numpy as np
import pytest
from fused_text import fused
from support import normal

from onnxfuse.files.loading import load
from onnxfuse.inspecting.flattening import Bodies
from onnxfuse.inspecting.formulas import formula


def formula_of(body, *arguments, outputs="r", **constants):
    """`P` and `Q` are inputs with names that say nothing. Each of `arguments` is one call's."""
    parameters = ", ".join("abcd"[: arguments[0].count(",") + 1])
    calls = " ".join(f"o{n} = ours.F({given})" for n, given in enumerate(arguments))
    graph = f"g (float[4] P, float[4] Q, float[4] gate) => (float[4] o0) {{ {calls} }}"
    model = load(fused(graph, f"F ({parameters}) => ({outputs}) {{ {body} }}", **constants))
    body = Bodies(model.functions).called_by(model.graph[0])
    return str(formula(body, [node.inputs for node in model.graph]))


@pytest.mark.parametrize(
    "body",
    ["t = Add(a, b) u = Relu(t) r = Add(u, c)", "t = Add(a, b) u = Relu(t) r = Add(c, u)"],
)
def test_operands_are_named_for_their_roles(body):
    assert formula_of(body, "P, B, Q", B=normal(4)) == "y = relu(x + bias) + skip"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("t = Sub(a, b) r = Sub(t, a)", "y = x - gate - x"),
        ("t = Sub(a, b) r = Sub(a, t)", "y = x - (x - gate)"),
        ("t = Mul(a, b) r = Div(a, t)", "y = x / (x * gate)"),
        ("t = Div(a, b) r = Mul(a, t)", "y = x / gate * x"),
        ("t = Add(a, b) r = Mul(t, a)", "y = (x + gate) * x"),
        ("t = Neg(a) r = Pow(t, b)", "y = (-x)**gate"),
        ("t = Pow(a, b) r = Neg(t)", "y = -x**gate"),
        ("t = Less(a, b) u = Not(t) r = And(u, b)", "y = not x < gate and gate"),
        ("t = Sigmoid(a) r = Mul(a, t)", "y = x * sigmoid(x)"),
        ("t = Exp(a) u = Add(t, b) r = Div(t, u)", "t = exp(x); y = t / (t + gate)"),
        ("t = Less(a, b) r = Cast<to = 10>(t)", "y = float16(x < gate)"),
        ('r = Clip(a, "", b)', "y = clip(x, _, gate)"),
        ("r = LeakyRelu<alpha = 0.1>(a)", "y = leaky_relu(x, alpha=0.1)"),
        (
            "t, u = Split<num_outputs = 2>(a) r = Mul(t, u)",
            "t, t2 = split(x, num_outputs=2); y = t * t2",
        ),
        ("k = Constant<value_ints = [-1]>() r = ReduceMean(a, k)", "y = mean(x, [-1])"),
        ("k = Constant<value_float = -2.0>() r = Pow(k, a)", "y = (-2)**x"),
    ],
)
def test_notation(body, expected):
    assert formula_of(body, "P, gate") == expected


def test_each_output_has_a_line():
    text = formula_of("s = Add(a, b) r = Tanh(s)", "P, Q", outputs="s, r")
    assert text == "y = x + skip; y2 = tanh(y)"


def test_a_scalar_is_a_number_only_where_all_calls_agree():
    scales = {"H": np.float32(0.5), "I": np.float32(0.5), "J": np.float32(3)}
    assert formula_of("r = Mul(a, b)", "P, H", "Q, I", **scales) == "y = x * 0.5"
    assert formula_of("r = Mul(a, b)", "P, H", "Q, J", **scales) == "y = x * scale"


def test_text_from_the_model_is_reduced_to_letters():
    assert formula_of('r = Gelu<approximate = "<\x1b>">(a)', "P") == "y = gelu(x, approximate=___)"
