"""A model is untrusted data: an edited or lying one gets an error or a warning at worst."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidGraph
from support import as_one_region, assert_close, normal, parse, truth

import onnxfuse
from onnxfuse.custom_ops import functions
from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.cpu.source import cpu_source
from onnxfuse.custom_ops.cuda.source import cuda_source
from onnxfuse.custom_ops.lowering import lower
from onnxfuse.custom_ops.native.machine import this_processor

BIGGEST = 2**63 - 1
REFUSED = pytest.raises((Fail, InvalidArgument), match="onnxfuse cannot run Region")


def region(nodes, inputs="float[A,B] x", **initializers):
    return as_one_region(parse(f"g ({inputs}) => (float[] y) {{ {nodes} }}", **initializers))


def resealed(model):
    """Gives edited functions the digest that they would have had."""
    old, new = model.functions[0].domain, functions.domain_for(model.functions)
    return onnx.load_from_string(model.SerializeToString().replace(old.encode(), new.encode()))


def describe_inputs(model, text):
    metadata = functions.metadata_of(model.functions[0]) | {functions.INPUTS_KEY: text}
    helper.set_metadata_props(model.functions[0], metadata)
    return resealed(model)


def lowered(model):
    return lower(functions.read_body(model.functions[0], model.functions))


def test_an_edited_body_runs_as_edited(cpu):
    model, x = region("t = Neg(x) y = Relu(t)"), normal(3, 5)
    model.functions[0].node[0].op_type = "Abs"

    with pytest.warns(UserWarning, match="changed after fusing"):
        assert cpu.session(model).regions == ()
    assert_close(cpu.run(resealed(model), {"x": x}), [abs(x)])


@pytest.mark.parametrize("text", ["", "float32 float32", "string", "float32:x", "float32:host"])
def test_malformed_operands_leave_the_body_to_onnx_runtime(cpu, text):
    model, x = describe_inputs(region("y = Neg(x)"), text), normal(3, 5)

    with pytest.warns(UserWarning, match="has no kernel"):
        session = cpu.session(model)

    assert session.regions == ()
    assert_close(session.run(None, {"x": x}), [-x])


@pytest.mark.parametrize("text", ["float64", "int8", "float32:scalar"])
def test_wrong_operands_are_an_error(runner, text):
    model = describe_inputs(region("y = Neg(x)"), text)
    with pytest.raises((Fail, InvalidArgument, InvalidGraph), match=r"Type Error|as a scalar"):
        runner.session(model).run(None, {"x": normal(3, 5)})


LIES = {
    "y = Reshape(t, s)": [[7, 7], [-1, -1], [-5000, 3], [0, 0, 0], [2**62, 4], [1] * 40, [1] * 99],
    "y = Expand(t, s)": [[2, 5], [-3, 5], [2**62, 3, 5], [1] * 40],
    "e = Expand(t, s) y = ReduceMax(e)": [[2**45, 3, 5]],
    "y = Squeeze(t, s)": [[0], [2], [-BIGGEST]],
    "y = Unsqueeze(t, s)": [[0, 0], [64], list(range(40))],
    "y = Pad(t, s)": [[1], [0, -9, 0, 0], [BIGGEST] * 4, [2**40] * 4, [0, -BIGGEST, 0, BIGGEST]],
    "y = Slice(t, s, s, s)": [[2], [0, 0], [BIGGEST]],
    "y = Slice(t, s, s, s, s)": [[0]],
    "y, z = Split(t, s)": [[2, 2], [-1, 4], [BIGGEST, 4 - BIGGEST], [3]],
}


@pytest.mark.parametrize("nodes", LIES)
def test_lying_shape_operands_fail_the_run(runner, nodes):
    session = runner.session(region(f"t = Neg(x) {nodes}", "float[A,B] x, int64[C] s"))
    for items in LIES[nodes]:
        with REFUSED:
            session.run(None, {"x": normal(3, 5), "s": np.array(items)})


@pytest.mark.parametrize(
    ("node", "items"),
    [
        ("Reshape(t, s)", [-(2**40), 3]),
        ("Reshape(t, s)", [1] * 1000),
        ("Gather(t, s)", [3]),
        ("Gather(t, s)", [0, -4]),
        ("Gather(t, s)", [0, BIGGEST]),
        ("Gather<axis = 2>(t, s)", [0]),
        ("ReduceSum(t, s)", [64]),
        ("Transpose<perm = [0, 0]>(t)", []),
        ("Transpose<perm = [0, 1, 2]>(t)", []),
        ("Flatten<axis = 3>(t)", []),
        ("Concat<axis = -3>(t, x)", []),
        (f"LayerNormalization<axis = {-BIGGEST}>(t, x)", []),
    ],
)
def test_lying_constants_fail_the_run(cpu, node, items):
    constants = {"s": np.array(items)} if items else {}
    with REFUSED:
        cpu.session(region(f"t = Neg(x) y = {node}", **constants)).run(None, {"x": normal(3, 5)})


@pytest.mark.parametrize(
    "node", ["Add(x, z)", "Concat<axis = 0>(x, z)", "LayerNormalization(x, z)"]
)
def test_dimensions_that_share_a_name_are_not_believed(runner, node):
    session = runner.session(region(f"y = {node}", "float[A,B] x, float[A,B] z"))
    with REFUSED:
        session.run(None, {"x": normal(3, 500), "z": normal(3, 2)})


def test_a_stale_shape_on_an_operand_is_not_believed(runner):
    original = parse("""g (float[A,B] a, float[C,D] b) => (float[] y) <float[1,4] x> {
        x = MatMul(a, b)  t = Neg(x)  y = Relu(t)
    }""")
    fused, feeds = onnxfuse.optimize(original).model_proto, {"a": normal(9, 3), "b": normal(3, 70)}
    assert_close(runner.run(fused, feeds), truth(original, feeds))


def test_functions_that_multiply_their_calls_are_refused_quickly():
    def function(name, callee):
        nodes = [helper.make_node(callee, ["x"], [f"t{n}"], domain="d") for n in range(1000)]
        imports = [helper.make_opsetid("", 18)]
        made = helper.make_function("d", name, ["x"], ["x"], nodes if callee else [], imports)
        helper.set_metadata_props(made, {functions.INPUTS_KEY: "float32"})
        return made

    nested = [function(*pair) for pair in zip("ABCDE", [*"BCDE", ""], strict=True)]
    with pytest.raises(UnsupportedError, match="too large"):
        functions.read_body(nested[0], nested)


def test_a_body_that_would_overflow_the_stack_has_no_kernel():
    steps = " ".join(
        f"a{n} = Slice<starts = [{n}], ends = [{n + 999}], axes = [{-n}]>(a{n - 1})"
        for n in range(1, 120)
    )
    with pytest.raises(UnsupportedError, match="shape arithmetic"):
        lowered(region(f"a0 = Neg(x) {steps} y = Neg(a119)", opset=9))


@pytest.mark.parametrize(
    ("nodes", "inputs"),
    [
        (f"y = Sum({', '.join(['x'] * 1000)})", "float[A] x"),
        ("y = Neg(x0)", ", ".join(f"float[A] x{n}" for n in range(1000))),
        ('y = LayerNormalization<epsilon = "1; evil()">(x, x)', "double[A] x"),
        ('y = LeakyRelu<alpha = "1; evil()">(x)', "double[A] x"),
        ('y = Gelu<approximate = "evil">(x)', "float[A] x"),
    ],
    ids=["terms", "inputs", "epsilon", "alpha", "approximate"],
)
def test_outsized_or_mistyped_bodies_have_no_kernel(nodes, inputs):
    with pytest.raises(UnsupportedError):
        lowered(region(nodes, inputs))


def test_no_text_of_the_model_reaches_generated_source(runner):
    evil = '"); evil(); /* %s %n \\ \n é' + "x" * 5000
    model = region("t = Mul(x, k) u = Gelu(t) y = Softmax(u)", k=np.float32(2), opset=20)
    before, function = lowered(model), model.functions[0]
    function.name = function.doc_string = model.graph.node[0].op_type = evil.split("\n")[0]
    model.graph.node[0].name = evil
    for names in (function.input, function.output):
        names[:] = [evil + name for name in names]
    for number, node in enumerate(function.node):
        node.name = node.doc_string = f"{evil}{number}"
        for names in (node.input, node.output):
            names[:] = [evil + name for name in names]
    function.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.float32(2), evil))
    after = lowered(model := resealed(model))

    assert cuda_source(after) == cuda_source(before)
    assert cpu_source(after.kernel, this_processor()) == cpu_source(before.kernel, this_processor())
    session = runner.session(model)
    assert session.regions == (function.name,)
    np.testing.assert_allclose(session.run(None, {"x": normal(3, 5)})[0].sum(-1), 1, rtol=1e-5)
