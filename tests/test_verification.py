import json

import numpy as np
import onnx
import pytest
import typer
from support import normal, parse
from typer.testing import CliRunner

import onnxfuse
from onnxfuse.commands.verify import verify as verify_command
from onnxfuse.custom_ops import functions
from onnxfuse.errors import InputError, ModelError
from onnxfuse.files import structure
from onnxfuse.measuring import running
from onnxfuse.measuring.verification import verify

SHAPE = "float[N,16,32,32]"


def blocks(tail="y = Identity(second)", output=SHAPE, **initializers):
    """Two regions with a MatMul between them."""
    return parse(
        f"""g ({SHAPE} x) => ({output} y) {{
            [add1] a = Add(x, bias1)
            [act1] b = Tanh(a)
            [skip1] first = Add(b, x)
            [mix] mixed = MatMul(first, w)
            [add2] c = Mul(mixed, bias2)
            [act2] d = Sigmoid(c)
            [skip2] second = Add(d, x)
            {tail}
        }}""",
        **{"bias1": normal(16, 1, 1), "bias2": normal(16, 1, 1, seed=1), "w": normal(32, 32) / 6}
        | initializers,
    )


def fuse(model):
    """Each activation with its two neighbours as a region, whatever the planner would choose."""
    calls = []
    for graph in structure.bodies(model.graph):
        for at in reversed([i for i, node in enumerate(graph.node) if node.name.startswith("act")]):
            nodes = graph.node[at - 1 : at + 2]
            inputs = list(dict.fromkeys([*nodes[0].input, nodes[2].input[1]]))
            outputs, name = list(nodes[2].output), f"Block{len(calls)}"
            function = onnx.helper.make_function(
                "", name, inputs, outputs, nodes, model.opset_import
            )
            operands = " ".join(["float32"] * len(inputs))
            function.metadata_props.add(key=functions.INPUTS_KEY, value=operands)
            function.metadata_props.add(key=functions.PROVIDERS_KEY, value="cpu cuda")
            model.functions.append(function)
            call = onnx.helper.make_node(name, inputs, outputs, nodes[2].name)
            replaced = json.dumps([[node.name, list(node.output)] for node in nodes])
            call.metadata_props.add(key=functions.REPLACED_KEY, value=replaced)
            graph.node[at - 1].CopyFrom(call)
            calls.append(graph.node[at - 1])
            del graph.node[at : at + 2]
    domain = functions.domain_for(model.functions)
    for part in (*calls, *model.functions):
        part.domain = domain
    model.opset_import.add(domain=domain, version=functions.FORMAT_VERSION)
    assert len(onnxfuse.InferenceSession(model).regions) == len(calls) > 0
    return model


def scaled(model, name, factor):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    array = onnx.numpy_helper.to_array(tensor) * np.float32(factor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, name))
    return model


def gated(activation, opset=24):
    """An outlier of the kind that language models have, behind a gate that is shut."""
    body = f"{activation}  product = Mul(gate, up)  y = Add(product, x)"
    model = parse(f"g (float[N] z, float[N] up, float[N] x) => (float[N] y) {{ {body} }}", opset)
    feeds = {"z": normal(4000), "up": normal(4000, seed=1), "x": normal(4000, seed=2) / 8}
    feeds["z"][:40], feeds["up"][:40] = np.linspace(-19, -3, 40), 3000
    return model, feeds


@pytest.mark.parametrize(
    "activation",
    [
        "s = Sigmoid(z)  gate = Mul(z, s)",
        "gate = Swish(z)",
        'gate = Gelu<approximate = "tanh">(z)',
        "t = Tanh(z)  s = Mul(z, t)  gate = Add(s, z)",
    ],
)
def test_the_error_of_the_original_s_own_activation_is_no_difference(activation):
    model, feeds = gated(activation)
    result = verify(model, onnxfuse.optimize(model).model, inputs=feeds, provider="cpu")

    assert result.regions == 1 and result.divergence is None and result.ok


def test_a_small_fault_behind_a_gate_is_still_found():
    model, feeds = gated("gate = Sigmoid(z)")
    wrong, _ = gated("a = Constant<value_float = 1.001>()  b = Mul(z, a)  gate = Sigmoid(b)")

    result = verify(model, onnxfuse.optimize(wrong).model, inputs=feeds, provider="cpu")

    assert not result.ok and result.divergence.region


def test_an_activation_s_error_excuses_only_the_elements_that_it_moves():
    def model(factor):
        text = """g (float[N] z, float[N] x) => (float[N] y) {
            e = Elu(z)  positive = Add(e, one)  ratio = Div(x, positive)  y = Mul(ratio, factor)
        }"""
        return parse(text, one=np.float32(1), factor=np.float32(factor))

    feeds = {"z": normal(4096), "x": normal(4096, seed=1)}
    feeds["z"][:3] = -15.5, -15, -14

    result = verify(model(1.5), onnxfuse.optimize(model(1.51)).model, inputs=feeds, provider="cpu")

    assert result.divergence.region


def chaotic():
    """One rounding in `second` moves the sine's argument by many periods."""
    return blocks(
        "m = MatMul(second, huge) y = Sin(m)", huge=normal(32, 32, seed=3) * np.float32(1e8)
    )


def test_a_fused_model_agrees():
    result = verify(blocks(), fuse(blocks()), shapes={"N": [2]})

    assert result
    assert result.regions == 2
    assert result.inputs == {"x": (2, 16, 32, 32)}
    assert not result.notes


def test_the_first_wrong_region_is_named():
    result = verify(blocks(), scaled(fuse(blocks()), "bias2", 1.01))

    assert not result
    assert result.outputs[0].problem
    assert result.divergence.region
    assert (result.divergence.node, result.divergence.value) == ("skip2", "second")
    assert "First to diverge" in str(result)


def test_a_wrong_node_outside_the_regions_is_named():
    result = verify(blocks(), scaled(fuse(blocks()), "w", 1.01))

    assert (result.divergence.node, result.divergence.region) == ("mix", False)


def test_amplified_rounding_is_not_a_failure():
    result = verify(chaotic(), fuse(chaotic()))

    assert result
    assert result.outputs[0].error > 1
    assert "Rounding alone" in result.notes[0]


@pytest.mark.parametrize("prepare", [fuse, lambda model: model])
def test_a_small_fault_is_caught_under_amplified_rounding(prepare):
    result = verify(chaotic(), scaled(prepare(chaotic()), "bias1", 1.001))

    assert not result
    assert not result.outputs[0].problem
    assert result.divergence.value in ("a", "first")


def test_steps_after_a_rounded_value_are_not_a_failure():
    model = blocks("big = Mul(second, k) y = Floor(big)", k=np.float32(1e5))

    result = verify(model, fuse(model), provider="cpu")

    assert result
    assert result.outputs[0].error == 1


def test_dynamic_quantisation_is_not_a_failure():
    model = blocks(
        """q, scale, zero = DynamicQuantizeLinear(second)
        product = MatMulInteger(q, qw, zero)
        wide = Cast<to = 1>(product)
        y = Mul(wide, scale)""",
        qw=(normal(32, 32) * 30).astype(np.int8),
    )

    result = verify(model, fuse(model), shapes={"N": [64]})

    assert result
    assert result.outputs[0].noise > 0


def test_a_kernel_is_checked_against_its_body_when_no_names_are_shared(monkeypatch):
    fused = fuse(blocks("y = ArgMax<axis = 1>(second)", "int64[N,1,32,32]"))
    renamed = onnx.compose.add_prefix_graph(
        fused.graph, "other/", rename_inputs=False, rename_outputs=False
    )
    fused.graph.CopyFrom(renamed)
    original = blocks("y = ArgMax<axis = 1>(second)", "int64[N,1,32,32]")
    assert verify(original, fused).regions == 2
    without_kernels = running.Subject.without_kernels

    def with_another_body(subject):
        plain = without_kernels(subject)
        for node in (node for function in plain.model.functions.values() for node in function):
            node.op_type = node.op_type.replace("Tanh", "Erf")
        return plain

    monkeypatch.setattr(running.Subject, "without_kernels", with_another_body)

    assert verify(original, fused).divergence.value == "other/first"


def test_a_region_in_a_subgraph_is_checked_with_its_node():
    def model():
        return parse(
            f"""g ({SHAPE} x, bool c) => ({SHAPE} y) {{
                y = If(c) <
                    then_branch = t () => ({SHAPE} p) {{
                        a = Add(x, b) [act] r = Tanh(a) p = Add(r, x)
                    }},
                    else_branch = e () => ({SHAPE} q) {{ q = Neg(x) }}>
            }}""",
            b=normal(16, 1, 1),
        )

    assert verify(model(), fuse(model()))
    assert verify(model(), scaled(fuse(model()), "b", 2)).divergence.op_type == "If"


def test_random_ops_draw_alike_but_not_from_each_other():
    def model(second):
        return parse(
            f"""g (float[64] x) => (float[64] y) {{
                p = RandomNormalLike(x) q = {second} y = Sub(p, q)
            }}"""
        )

    drawn_twice = model("RandomNormalLike(x)")

    assert verify(drawn_twice, drawn_twice, provider="cpu").outputs[0].error == 0
    assert not verify(drawn_twice, model("Identity(p)"))


def unary(body, output="float[8] y"):
    return parse(f"g (float[8] x) => ({output}) {{ {body} }}")


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (unary("y = Sqrt(x)"), "nan"),
        (unary("z = Abs(x)", "float[8] z"), "outputs are ['y']"),
        (unary("y = Concat<axis = 0>(x, x)", "float[16] y"), "shape [16]"),
        (unary("y = Cast<to = 11>(x)", "double[8] y"), "type float64"),
        (unary("s = Cast<to = 7>(x) y = Reshape(x, s)", "y"), "fails on x=8"),
    ],
)
def test_other_differences_are_explained(other, cause):
    result = verify(unary("y = Abs(x)"), other)

    assert not result
    assert cause in str(result)


def test_outputs_of_different_shapes_are_not_called_equal():
    result = verify(unary("y = Abs(x)"), unary("y = Concat<axis = 0>(x, x)", "float[16] y"))

    assert result.outputs[0].error == np.inf
    assert result.to_dict()["outputs"][0]["error"] is None


def test_sequence_outputs_are_compared():
    def model(op):
        return unary(f"t = {op}(x) y = SequenceConstruct(x, t)", "seq(float[8]) y")

    assert verify(model("Abs"), model("Abs"))
    assert "'y[1]' differs" in str(verify(model("Abs"), model("Neg")))


def test_other_sizes_are_tried_until_the_model_runs():
    model = parse("g (float[B,T] x) => (float[B,T] y) { y = Add(x, b) }", b=normal(3000))

    assert verify(model, model).inputs == {"x": (1, 3000)}
    with pytest.raises(InputError, match=r"fails on x=1,5: .*--inputs"):
        verify(model, model, shapes={"x": [1, 5]})


def test_nodes_may_share_a_name():
    model = unary("[same] t = Abs(x) [same] y = Neg(t)")

    assert verify(model, model)


def test_a_model_that_ort_rejects_is_a_model_error():
    with pytest.raises(ModelError, match="cannot load it"):
        verify(unary("y = Abs(x)"), unary("y = Unheard(x)"))


def test_names_stay_text_in_a_notebook():
    model = unary("y = Abs(x)")
    model.graph.output[0].name = model.graph.node[0].output[0] = "<script>\x1b"

    result = verify(model, model)

    assert "&lt;script&gt;" in result._repr_html_()
    assert "\x1b" not in str(result)


def test_the_command_exits_with_one_on_a_difference(tmp_path):
    app = typer.Typer()
    app.command()(verify_command)
    a, b = str(tmp_path / "a.onnx"), str(tmp_path / "b.onnx")
    onnx.save(blocks(), a)
    onnx.save(scaled(blocks(), "w", 2), b)

    same = CliRunner().invoke(app, [a, a, "--provider", "cpu"])
    other = CliRunner().invoke(app, [a, b, "--json", "--shape", "x=2,16,32,32"])
    malformed = CliRunner().invoke(app, [a, b, "--shape", "x=two"])

    assert (same.exit_code, other.exit_code) == (0, 1)
    assert same.stdout.startswith("The models agree on cpu.")
    report = json.loads(other.stdout)
    assert (report["ok"], report["divergence"]["node"]) == (False, "mix")
    assert report["inputs"] == {"x": [2, 16, 32, 32]}
    assert isinstance(malformed.exception, InputError)
