"""Regions that work out their own shape operands, from dimensions that the host function reads."""

import json

import onnx
import onnx_ir as ir
import pytest
from blocks import fuse
from support import assert_close, normal, op_types, parse, random_feeds, truth

import onnxfuse
from onnxfuse.custom_ops import functions
from onnxfuse.custom_ops.body import Body, Call, Literal, Operand, UnsupportedError
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.lowering import lower

ARITHMETIC = {"Shape", "Gather", "Unsqueeze", "Concat", "Add", "Mul"}
CONSTANTS = {"i0": 0, "i1": 1, "first": [0], "two": [2], "less": [-1], "rest": [-1]}
DIMS = """shape = Shape(like)  n0 = Gather(shape, i0)  s0 = Gather(shape, i1)
    n = Unsqueeze(n0, first)  s = Unsqueeze(s0, first)"""
WORK = "a = Tanh(x)  b = Mul(a, x)  c = Reshape<allowzero = 1>(b, target)  y = Sigmoid(c)"
TARGETS = {
    "dimensions": ("target = Concat<axis = 0>(s, n, two)", (3, 5)),
    "a product": ("ns = Mul(n, s)  target = Concat<axis = 0>(two, ns)", (3, 5)),
    "a sum": ("m = Add(s, less)  target = Concat<axis = 0>(m, n, two)", (3, 6)),
}


def reshaped(target, opset=18, like="int64", more=""):
    text = f"g (float[M] x, {like}[N,S] like) => (float[] y{more}) {{ {DIMS} {target} {WORK} }}"
    return parse(text, opset, **CONSTANTS)


def feeds(model, like, size=30):
    return random_feeds(model, M=size, N=like[0], S=like[1])


@pytest.mark.parametrize("opset", [14, 18])
@pytest.mark.parametrize("name", TARGETS)
def test_no_node_is_left_to_compute_a_target(runner, name, opset):
    target, (n, s) = TARGETS[name]
    model = reshaped(target, opset)
    fused = fuse(model)

    sizes = [(n, s), 30], [(1, s), 10], [(0, s), 0], [(n, s), 30]
    ran = runner.check(model, fused, *(feeds(model, *size) for size in sizes))
    assert len(fused.graph.node) == 1 and not ARITHMETIC & set(ran)


def test_a_change_in_the_measured_input_alone_is_seen(runner):
    model = reshaped(TARGETS["dimensions"][0])
    runner.check(model, fuse(model), *(feeds(model, like) for like in [(3, 5), (5, 3), (15, 1)]))


def test_a_target_that_does_not_fit_fails_the_run(runner):
    model = reshaped(TARGETS["dimensions"][0])
    with pytest.raises(Exception, match="cannot be reshaped"):
        runner.session(fuse(model)).run(None, feeds(model, (4, 5)))


def test_bounds_and_amounts_are_worked_out_too(runner):
    text = f"""g (float[A,B] x, int64[N,S] like) => (float[] y) {{ {DIMS}
        pads = Concat<axis = 0>(first, n, s, first)  a = Slice(x, first, s)  b = Tanh(a)
        c = Pad(b, pads)  y = Sigmoid(c)
    }}"""
    model = parse(text, **CONSTANTS)
    result = onnxfuse.optimize(model)

    assert {region.is_checked for region in result.report.regions} == {True}
    assert len(result.model.graph) == 1
    assert not ARITHMETIC & {refusal.op_type for refusal in result.report.refusals}
    runner.check(model, result.model_proto, A=40, B=33, N=2, S=19)


@pytest.mark.parametrize(
    ("changes", "options", "last"),
    [
        ({"more": ", int64[] target"}, {}, "Concat"),
        ({"like": "float16"}, {}, "Shape"),
        ({}, {"keep": ["target"]}, "Concat"),
    ],
)
def test_arithmetic_stays_where_it_is_needed(cpu, changes, options, last):
    model = reshaped(TARGETS["dimensions"][0], **changes)
    fused = onnxfuse.optimize(model, **options).model_proto

    assert op_types(fused)[-2] == last
    cpu.check(model, fused, feeds(model, (3, 5)))


def test_no_tensor_is_kept_in_memory_for_its_shape(cpu):
    text = f"""g (float[M] x, float[K] z) => (float[] y) {{ like = NonZero(z)  {DIMS}
        a = Slice(x, first, s)  b = Tanh(a)  y = Mul(a, b) }}"""
    model = parse(text, **CONSTANTS)
    fused = fuse(model)

    assert op_types(fused)[:-1] == ["NonZero", "Shape"]
    cpu.check(model, fused, {"x": normal(30), "z": normal(15)})


def test_regions_that_share_a_target_unfuse_and_name_each_node_once(runner):
    second = "t = Tanh(w)  u = Mul(t, w)  v = Reshape<allowzero = 1>(u, target)  z = Sigmoid(v)"
    text = f"""g (float[M] x, int64[N,S] like) => (float[] y, float[] z) {{
        {DIMS} {TARGETS["dimensions"][0]} {WORK}  w = CumSum(x, i0) {second} }}"""
    model = parse(text, **CONSTANTS)
    fused, given = fuse(model), feeds(model, (3, 5))

    assert not ARITHMETIC & set(runner.check(model, fused, given))
    records = [p.value for node in fused.graph.node for p in node.metadata_props]
    outputs = [entry[1][0] for record in records for entry in json.loads(record) if entry]
    assert len(outputs) == len(set(outputs)) == 11
    assert_close(truth(fused, given), truth(model, given))
    assert_close(truth(ir.to_proto(onnxfuse.unfuse(fused)), given), truth(model, given))


def expanded(*calls):
    """A body that expands its first input to the last of `calls`, and a model of it."""
    calls = (*calls, Call("Expand", (0, 1 + len(calls))))
    body = Body((Operand(DType.float32),) * 2, calls, (1 + len(calls),), 18)
    function = functions.write_function("Region", body, ["cpu", "cuda"])
    function.domain = functions.domain_for([function])
    model = parse("g (float[1] x, float[A,B,C] like) => (float[] y) { y = Region(x, like) }")
    model.graph.node[0].domain = function.domain
    model.opset_import.append(onnx.helper.make_opsetid(function.domain, 1))
    model.functions.append(function)
    return body, model


def constant(*items, shape=None):
    return Call("Constant", (), (("value", Literal(DType.int64, shape or (len(items),), items)),))


SHAPE = Call("Shape", (1,))


@pytest.mark.parametrize(
    "calls",
    [
        [Call("Shape", (1,), (("end", 99), ("start", -2)))],
        [Call("Shape", (1,), (("end", -1), ("start", -9)))],
        [Call("Shape", (1,), (("end", 1), ("start", 2)))],
        [SHAPE, constant(-1, 0, 0), Call("Gather", (2, 3))],
        [SHAPE, constant(2), Call("Mul", (3, 2))],
        [SHAPE, Call("Add", (2, 2))],
    ],
)
def test_the_host_function_agrees_with_the_ops(runner, calls):
    _, model = expanded(*calls)
    runner.check(model, model, A=2, B=3, C=4)


@pytest.mark.parametrize(
    "calls",
    [
        [SHAPE, constant(3), Call("Gather", (2, 3))],
        [SHAPE, constant(1, 1), Call("Add", (2, 3))],
        [SHAPE, Call("Concat", (2,) * 22, (("axis", 0),))],
    ],
)
def test_arithmetic_that_does_not_fit_fails(cpu, calls):
    _, model = expanded(*calls)
    model.graph.input[1].type.tensor_type.ClearField("shape")
    with pytest.raises(Exception, match="shape arithmetic does not fit"):
        cpu.session(model).run(None, {"x": normal(1), "like": normal(2, 3, 4)})


@pytest.mark.parametrize(
    "calls",
    [
        [SHAPE, Call("Shape", (2,))],
        [SHAPE, Call("Neg", (2,))],
        [SHAPE, constant(0, 1, shape=(1, 2)), Call("Gather", (2, 3))],
    ],
)
def test_other_uses_of_a_shape_have_no_kernel(calls):
    with pytest.raises(UnsupportedError):
        lower(expanded(*calls)[0])
