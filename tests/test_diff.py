import json
import random

import numpy as np
import onnx
import pytest
from fused_text import fused
from onnx import helper
from support import normal, parse

import onnxfuse


def graph(body, inputs="float[4] x", outputs="float[4] y", **more):
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", **more)


def findings(a, b):
    result = onnxfuse.diff(a, b)
    return (
        [f"+{node.op_type}" for node in result.added]
        + [f"-{node.op_type}" for node in result.removed]
        + [f"{c.before.op_type} {edit}" for c in result.changed for edit in c.edits]
        + [str(edit) for edit in result.interface]
    )


def random_model(seed, size, ops=("Relu", "Neg", "Add", "Mul", "Sub"), reach=6):
    """Few kinds of op and no weights, so that many nodes look alike."""
    rng, values, nodes = random.Random(seed), ["x"], []
    for n in range(size):
        op = rng.choice(ops)
        inputs = rng.choices(values[-reach:], k=1 if op in ("Relu", "Neg") else 2)
        nodes.append(helper.make_node(op, inputs, [f"v{n}"]))
        values.append(f"v{n}")
    used = {name for node in nodes for name in node.input}
    model = graph("y = Relu(x)")
    model.graph.ClearField("node")
    last = helper.make_node("Sum", [name for name in values if name not in used], ["y"])
    model.graph.node.extend([*nodes, last])
    return model


def disguised(model, seed=0):
    """The same graph with its names permuted, and its nodes and commutative operands shuffled."""
    rng, copy = random.Random(seed), onnx.ModelProto.FromString(model.SerializeToString())
    nodes = list(copy.graph.node)
    names = [name for node in nodes for name in node.output if name != "y"]
    renamed = dict(zip(names, rng.sample(names, len(names)), strict=True))
    for node in nodes:
        inputs = [renamed.get(name, name) for name in node.input]
        commutes = node.op_type in ("Add", "Mul", "Sum")
        node.input[:] = rng.sample(inputs, len(inputs)) if commutes else inputs
        node.output[:] = [renamed.get(name, name) for name in node.output]
    rng.shuffle(nodes)
    copy.graph.ClearField("node")
    copy.graph.node.extend(nodes)
    return copy


@pytest.mark.parametrize("ops", [("Relu", "Add"), ("Relu", "Neg", "Add", "Mul", "Sub")])
def test_names_and_order_make_no_difference(ops):
    for seed in range(60):
        model = random_model(seed, 40, ops, reach=2 + seed)
        assert onnxfuse.diff(model, disguised(model, seed)).same, seed


def test_identical_branches_are_paired_consistently():
    branches = " ".join(f"a{n} = Relu(x) b{n} = Neg(a{n}) c{n} = Mul(a{n}, b{n})" for n in range(9))
    model = graph(f"{branches} y = Sum({', '.join(f'c{n}' for n in range(9))})")
    assert all(onnxfuse.diff(model, disguised(model, seed)).same for seed in range(10))


@pytest.mark.parametrize("count", [1, 3])
def test_changed_nodes_do_not_cascade(count):
    for seed in range(30):
        a, b = random_model(seed, 150), random_model(seed, 150)
        unary = [node for node in b.graph.node if node.op_type in ("Relu", "Neg")]
        for node in unary[seed % 9 :: 16][:count]:
            node.op_type = "Tanh"
        result = onnxfuse.diff(a, disguised(b, seed))
        assert [c.after.op_type for c in result.changed] == ["Tanh"] * count, seed
        assert not result.added + result.removed, seed


def chain(ops):
    steps = [f"v{n + 1} = {op}(v{n})" for n, op in enumerate(ops)]
    return graph(f"v0 = Abs(x) {' '.join(steps)} y = Abs(v{len(ops)})")


def test_insertions_and_removals_in_a_repeating_chain():
    ops = ["Relu", "Neg", "Exp"] * 30
    edited = [*ops[:10], "Sin", *ops[10:40], *ops[41:70], "Cos", *ops[70:]]
    assert sorted(findings(chain(ops), disguised(chain(edited)))) == ["+Cos", "+Sin", "-Neg"]


def layers(*seeds):
    steps = [f"m{n} = MatMul(v{n}, w{n}) v{n + 1} = Relu(m{n})" for n in range(len(seeds))]
    weights = {f"w{n}": normal(4, 4, seed=seed) for n, seed in enumerate(seeds)}
    return graph(f"v0 = Abs(x) {' '.join(steps)} y = Abs(v{len(seeds)})", **weights)


def test_weights_tell_which_layer_is_new():
    result = onnxfuse.diff(layers(0, 1, 2, 3, 4), layers(10, 1, 9, 2, 3, 14))
    assert sorted(node.op_type for node in result.added) == ["MatMul", "Relu"]
    assert [change.edits[0].what for change in result.changed] == ["w0", "w4"]


def test_swapped_weights_are_two_changed_weights():
    result = onnxfuse.diff(layers(0, 1, 2, 3), layers(0, 2, 1, 3))
    assert [edit.kind for change in result.changed for edit in change.edits] == ["weight"] * 2


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("y = LeakyRelu(x)", "y = LeakyRelu<alpha = 0.01>(x)"),
        ("y = Add(x, w)", "c = Constant<value = float[2] {1, 2}>() y = Add(c, x)"),
        ("y = Add(x, w)", "c = Constant<value_floats = [1.0, 2.0]>() y = Add(c, x)"),
        ("y = Conv(x, w)", "y = Conv<strides = [1], pads = [0, 0], group = 1>(x, w)"),
        ("y = Transpose(x)", "y = Transpose<perm = [1, 0]>(x)"),
        ("y = Clip(x)", 'y = Clip(x, "", "")'),
    ],
)
def test_spellings_of_one_thing(a, b):
    w = np.float32([1, 2])
    assert onnxfuse.diff(graph(a, w=w), graph(b, w=w)).same


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("y = Elu(x)", "y = Elu<alpha = 2.0>(x)", "Elu alpha: 1.0 -> 2.0"),
        ("y = Cast<to = 1>(x)", "y = Cast<to = 10>(x)", "Cast to: float32 -> float16"),
        ("y = Relu(x)", "y = Tanh(x)", "Relu operator: Relu -> Tanh"),
        ("t = Exp(x) y = Add(t, x)", "t = Exp(x) y = Add(t, t)", "Add input: x -> t"),
        ("y = Relu(x)", "t = Exp(x) y = Relu(t)", "+Exp"),
        ("t = Relu(x) y = Exp(t)", "y = Relu(x)", "-Exp"),
        ("t, u = Split(x) y = Exp(t)", "t, u = Split(x) y = Exp(u)", "Exp input 0: t -> u"),
    ],
)
def test_one_difference_is_one_finding(a, b, expected):
    assert findings(graph(a), graph(b)) == [expected]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("t = Exp(x) y = Sub(t, x)", "t = Exp(x) y = Sub(x, t)"),
        ("y = Sub(w, x)", "y = Sub(x, w)"),
        ("y = Clip(x, w)", 'y = Clip(x, "", w)'),
    ],
)
def test_the_order_of_other_operands_matters(a, b):
    assert not onnxfuse.diff(graph(a, w=normal()), graph(b, w=normal())).same


def test_one_element_of_an_external_weight(tmp_path):
    weight = np.zeros((1100, 1000), np.float32)
    for name in "ab":
        model = graph("y = MatMul(x, w)", w=weight)
        onnx.save(model, tmp_path / name, save_as_external_data=True, location=f"{name}.data")
        weight[-1, -1] += 0.25
    (change,) = onnxfuse.diff(tmp_path / "a", tmp_path / "b").changed
    assert [(e.kind, e.what, e.largest_difference) for e in change.edits] == [("weight", "w", 0.25)]
    assert onnxfuse.diff(tmp_path / "a", onnx.load(tmp_path / "a")).same


def test_interface_changes():
    a = graph("y = Sub(x, z)", "float[4] x, float[4] z, bool old")
    b = graph("y = Sub(x, z)", "float[N] z, float[4] x", opset=19)
    helper.set_model_props(b, {"stride": "32"})
    assert findings(a, b) == [
        "input z: float32[4] -> float32[N]",
        "input old: bool[] -> none",
        "order of inputs: x, z, old -> z, x",
        "opset: 18 -> 19",
        "metadata stride: none -> 32",
    ]


def test_a_renamed_input_changes_no_node():
    assert findings(graph("y = Relu(x)"), graph("y = Relu(z)", "float[4] z")) == [
        "name of input x: x -> z"
    ]


def test_an_inputs_default_is_compared():
    a, b = (graph("y = Relu(x)", x=normal(4, seed=seed)) for seed in (0, 1))
    assert [edit.what for edit in onnxfuse.diff(a, b).interface] == ["default of input x"]


def branching(first, second):
    return graph(
        f"""[choice] y = If(flag) <
            then_branch = t () => (float[4] p) {{ p = {first}(x) }},
            else_branch = e () => (float[4] q) {{ q = {second}(x) }}>""",
        "bool flag, float[4] x",
    )


def test_a_change_inside_a_subgraph():
    result = onnxfuse.diff(branching("Relu", "Elu"), branching("Relu", "Elu<alpha = 2.0>"))
    assert [(c.before.op_type, c.before.scope) for c in result.changed] == [
        ("Elu", "choice.else_branch")
    ]
    assert not onnxfuse.diff(branching("Relu", "Elu"), branching("Elu", "Relu")).same


def calling(name, op):
    text = f"g (float[4] x) => (float[4] y) {{ t = user.{name}(x) y = user.{name}(t) }}"
    return fused(text, own=[f"{name} (a) => (r) {{ t = Exp(a) r = {op}(t) }}"])


def test_functions_are_compared_by_their_bodies():
    assert onnxfuse.diff(calling("F", "Relu"), calling("G", "Relu")).same
    (change,) = onnxfuse.diff(calling("F", "Relu"), calling("F", "Tanh")).changed
    assert (change.after.op_type, change.after.scope) == ("Tanh", "function F")


SIGNATURE = "float[4] x, float[4] bias, float[4] skip"
PLAIN = graph("[a] t = Add(bias, x) [b] u = Relu(t) [c] y = Add(skip, u)", SIGNATURE)


def fused_block(activation):
    return fused(
        f"g ({SIGNATURE}) => (float[4] y) {{ [n] y = ours.Tail(x, bias, skip) }}",
        f"Tail (a, b, c) => (r) {{ t = Add(a, b) u = {activation}(t) r = Add(u, c) }}",
        replaced={"n": [["stale", ["names"]]] * 3},
    )


def test_a_fused_node_is_traced_to_the_nodes_it_replaced():
    result = onnxfuse.diff(PLAIN, fused_block("Relu"))
    assert (result.same, result.same_computation) == (False, True)
    (region,) = result.fused
    assert [node.name for node in region.sites[0].replaced] == ["a", "b", "c"]
    assert (result.a.ops, result.b.ops) == ({"Add": 2, "Relu": 1}, {"Tail": 1})
    assert "1 x Tail" in str(result)
    assert "y = relu(x + bias) + skip" in str(result)
    assert onnxfuse.diff(fused_block("Relu"), PLAIN).unfused == result.fused
    assert onnxfuse.diff(fused_block("Relu"), fused_block("Relu")).same


def test_an_edited_body_is_a_change():
    assert findings(PLAIN, fused_block("Tanh")) == ["Relu operator: Relu -> Tanh"]


def test_many_changes_are_summed_up_by_op():
    result = onnxfuse.diff(chain(["Identity", "Neg", "Identity"] * 100), chain([]))
    assert str(result).splitlines()[-2:] == ["Removed", "  - 200 Identity, 100 Neg"]
    assert len(result.to_text(everything=True).split()) > 300


def test_json():
    report = json.loads(json.dumps(onnxfuse.diff(PLAIN, fused_block("Tanh")).to_dict()))
    assert list(report) == [
        *["schema_version", "same", "same_computation", "a", "b"],
        *["interface", "added", "removed", "changed", "fused", "unfused"],
    ]
    relu = {"name": "b", "op_type": "Relu", "domain": "", "scope": "", "outputs": ["u"]}
    assert report["changed"][0]["before"] == report["fused"][0]["sites"][0]["replaced"][1] == relu


def looping(first, second, order=(0, 1)):
    loops = [
        f"""{name} = Loop(n, "", x) <
            body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w) {{
            d = Identity(c)
            w = {op}(v, x)
        }}>"""
        for name, op in (("p", first), ("q", second))
    ]
    return graph(f"{' '.join(loops[n] for n in order)} y = Sub(p, q)", "int64 n, float[4] x")


def test_loops_with_the_same_inputs_are_kept_apart():
    assert onnxfuse.diff(looping("Add", "Add"), looping("Add", "Add", (1, 0))).same
    assert findings(looping("Add", "Add"), looping("Add", "Mul", (1, 0))) == [
        "Add operator: Add in Loop.body -> Mul in Loop.body"
    ]


def test_a_constant_may_stand_for_the_node_that_computes_it():
    def reshape(target, literal):
        constants = {"p": np.int64([2]), "k": np.int64(literal)}
        return graph(f"t = Concat<axis = 0>(p, p) y = Reshape(x, {target})", **constants)

    assert onnxfuse.diff(reshape("t", [2, 2]), reshape("k", [2, 2])).same
    assert onnxfuse.diff(reshape("k", [2, 2]), reshape("t", [2, 2])).same
    assert findings(reshape("t", [4, 1]), reshape("k", [4, 1])) == [
        "Reshape input 1: t -> int64[2] {4, 1}"
    ]
