import numpy as np
import onnx_ir as ir
import pytest
from support import parse

from onnxfuse.patterns.facts import infer
from onnxfuse.patterns.matcher import Op, find_matches, one_of, pattern

Relu, Tanh = Op("Relu"), Op("Tanh")


def matches(shape, body, when=None, without=(), **constants):
    """What the holes stand for in each match of `shape`."""
    text = f"g (float[4] a, float[4] b) => (float[4] y) {{ {body} }}"
    model = ir.from_proto(parse(text, **{k: np.float32(v) for k, v in constants.items()}))
    nodes = [node for node in model.graph if node.op_type not in without]
    found = find_matches(nodes, [pattern("Test", when=when)(shape)], infer(model))
    return [{hole: value.name for hole, value in match.values.items()} for match in found]


@pytest.mark.parametrize("operands", ["r, b", "b, r"])
def test_a_commutative_op_matches_in_either_order(operands):
    found = matches(lambda x, z: Relu(x) + z, f"r = Relu(a) y = Add({operands})")
    assert found == [{"x": "a", "z": "b"}]


@pytest.mark.parametrize(("operands", "count"), [("r, b", 1), ("b, r", 0)])
def test_other_ops_match_in_one_order(operands, count):
    assert len(matches(lambda x, z: Relu(x) - z, f"r = Relu(a) y = Sub({operands})")) == count


@pytest.mark.parametrize(("other", "count"), [("a", 1), ("b", 0)])
def test_a_hole_is_one_value_everywhere(other, count):
    assert len(matches(lambda x: x * Tanh(x), f"t = Tanh(a) y = Mul(t, {other})")) == count


def test_an_inner_order_is_tried_again_when_a_later_operand_fails():
    found = matches(lambda x, z: (x + z) / x, "s = Add(a, b) y = Div(s, b)")
    assert found == [{"x": "b", "z": "a"}]


@pytest.mark.parametrize(
    ("value", "count"), [(0.7071, 1), (0.707, 1), (0.71, 0), ([0.7071] * 4, 0)]
)
def test_a_number_matches_a_rounded_scalar(value, count):
    assert len(matches(lambda x: x * 0.5**0.5, "y = Mul(k, a)", k=value)) == count


def test_one_of_takes_ops_or_patterns():
    body = "t = Tanh(a) y = Relu(t)"
    assert matches(lambda x: one_of(Relu, Tanh)(x), body) == [{"x": "a"}, {"x": "t"}]
    assert matches(lambda x: one_of(Relu(Tanh(x)), Relu(x)), body) == [{"x": "a"}]


def test_further_inputs_need_an_ellipsis():
    assert not matches(lambda x: Op("Clip")(x), "y = Clip(a, k)", k=0)
    assert matches(lambda x: Op("Clip")(x, ...), "y = Clip(a, k)", k=0)


@pytest.mark.parametrize(("given", "count"), [("<alpha = 0.5>", 1), ("<alpha = 2.0>", 0), ("", 0)])
def test_attributes_must_be_as_stated(given, count):
    assert len(matches(lambda x: Op("Elu")(x, alpha=0.5), f"y = Elu{given}(a)")) == count


def test_a_condition_may_choose_the_other_order():
    found = matches(lambda x, z: x + z, "y = Add(a, b)", lambda m: m.values["x"].name == "b")
    assert found == [{"x": "b", "z": "a"}]


def test_a_match_holds_only_the_nodes_offered():
    assert not matches(lambda x: Relu(Tanh(x)), "t = Tanh(a) y = Relu(t)", without=["Tanh"])


def test_bad_patterns_are_refused_when_declared():
    with pytest.raises(ValueError, match="letters and digits"):
        pattern("two words")
    with pytest.raises(ValueError, match="must end in an op"):
        pattern("Nothing")(lambda x: x)
