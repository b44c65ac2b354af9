import numpy as np
import onnx
import pytest
from fused_text import DOMAIN, fused
from support import assert_close, normal, op_types, parse, random_feeds, truth

import onnxfuse
from onnxfuse.files.saving import to_proto

TAIL = "Tail (a, b, c) => (r) { t = Add(a, b) u = Relu(t) r = Add(u, c) }"
BLOCK = """g (float[2,3] x, float[3] bias, float[2,3] skip) => (float[2,3] z) {
    [tail] y = ours.Tail(x, bias, skip)
    [last] z = Neg(y)
}"""


def unfused(model, **feeds):
    """The unfused model, which is valid, holds nothing of ours and computes the same."""
    plain = to_proto(onnxfuse.unfuse(model))
    onnx.checker.check_model(plain, full_check=True)
    assert b"onnxfuse" not in plain.SerializeToString()
    feeds = random_feeds(model) | feeds
    assert_close(truth(plain, feeds), truth(model, feeds))
    return plain


def names(graph):
    return [[node.name, list(node.output)] for node in graph.node]


def test_names_come_back():
    record = [["add", ["biased"]], ["", ["active"]], ["join", ["y"]]]
    plain = unfused(fused(BLOCK, TAIL, replaced={"tail": record}))
    assert names(plain.graph) == [*record, ["last", ["z"]]]


@pytest.mark.parametrize(
    "record",
    [
        "",
        "{not json",
        "[" * 100_000,
        "9" * 5000,
        {"a": 1},
        [["add", ["biased"]]],
        [1, [2, 3], ["a", [None]]],
        [["a", []], ["b", ["p", "q"]], "ab"],
        [["last", ["x"]], ["last", ["z"]], ["last", ["renamed"]]],
        [["a", ["y"]], ["a", ["y"]], ["a", [""]]],
        [["\ud800", ["t"]], ["b", ["\udfff"]], None],
    ],
    ids=lambda record: ascii(record)[:30],
)
def test_a_bad_record_costs_only_names(record):
    plain = unfused(fused(BLOCK, TAIL, replaced={"tail": record}))
    assert op_types(plain) == ["Add", "Relu", "Add", "Neg"]
    assert names(plain.graph)[-1] == ["last", ["z"]]


def test_nested_functions_follow_the_order_of_the_record():
    outer = "Outer (a, b) => (r, s) { s = Exp(a) t = ours.Tail(s, b, a) r = Tanh(t) }"
    graph = "g (float[3] x, float[3] b) => (float[3] y, float[3] e) { [n] y, e = ours.Outer(x, b) }"
    record = [[f"n{name}", [name]] for name in "epqsy"]
    assert names(unfused(fused(graph, TAIL, outer, replaced={"n": record})).graph) == record


def test_subgraphs_and_the_users_functions_are_unfused():
    graph = """g (bool flag, float[3] x) => (float[3] y) {
        w = user.Mine(x)
        y = If(flag) <
            then_branch = t () => (float[3] p) { [one] p = ours.Tail(x, w, x) },
            else_branch = e () => (float[3] q) { [two] q = ours.Tail(w, x, w) }>
    }"""
    record = [["a", ["inner"]], ["b", ["w"]], None]
    mine = "Mine (a) => (r) { r = ours.Tail(a, a, a) }"
    model = fused(graph, TAIL, own=[mine], replaced={"one": record, "two": record})

    plain = unfused(model)

    assert [function.name for function in plain.functions] == ["Mine"]
    for branch in plain.graph.node[1].attribute:
        assert branch.g.node[0].output == ["inner"]
        assert branch.g.node[1].output != ["w"]


def convolution(op, weight, bias, attributes="", extra=""):
    shape = "2,4" if op == "Gemm" else "1,4,4,4"
    model = fused(
        f"""g (float[{shape}] x) => (float[{shape}] y) {{
            [conv] product = {op}{attributes}(x, w)
            [n] {"r" if extra else "y"} = ours.BiasRelu(product, moved)
            {extra}
        }}""",
        "BiasRelu (a, b) => (r) { t = Add(a, b) r = Relu(t) }",
        replaced={"n": [None, ["relu", ["y"]]]},
        w=normal(*weight),
        moved=normal(*bias),
    )
    model.graph.node[0].metadata_props.add(key="onnxfuse.bias", value="conv.bias")
    return model


@pytest.mark.parametrize(
    ("op", "weight", "attributes"),
    [("Conv", (4, 4, 1, 1), ""), ("ConvTranspose", (4, 2, 1, 1), "<group = 2>")],
)
def test_a_bias_goes_back_into_its_convolution(op, weight, attributes):
    plain = unfused(convolution(op, weight, (4, 1, 1), attributes))
    assert names(plain.graph) == [["conv", ["product"]], ["relu", ["y"]]]
    assert {t.name: tuple(t.dims) for t in plain.graph.initializer} == {
        "w": weight,
        "conv.bias": (4,),
    }


def test_a_bias_goes_back_into_its_gemm():
    assert op_types(unfused(convolution("Gemm", (4, 4), (4,)))) == ["Gemm", "Relu"]


@pytest.mark.parametrize(
    "model",
    [
        convolution("Conv", (4, 4, 1, 1), (4,)),
        convolution("Conv", (4, 4, 1, 1), (4, 1)),
        convolution("Conv", (4, 4, 1, 1), (1, 1, 1)),
        convolution("Conv", (4, 4, 1, 1), (4, 1, 1), extra="y = Mul(r, product)"),
        convolution("Gemm", (4, 4), (4,), "<beta = 2.0>"),
    ],
)
def test_a_stale_mark_leaves_the_addition(model):
    assert op_types(unfused(model))[1] == "Add"


def test_a_body_may_return_its_input():
    model = fused(
        "g (float[3] x) => (float[3] y, float[3] z) { y, z = ours.F(x) }",
        "F (a) => (a, r) { r = Relu(a) }",
    )
    plain = to_proto(onnxfuse.unfuse(model))
    x = normal(3)
    assert_close(truth(plain, {"x": x}), [x, np.maximum(x, 0)])


@pytest.mark.parametrize(
    ("functions", "cause"),
    [([], "is missing"), (["Tail (a) => (r) { r = Relu(a) }"], "wrong number")],
)
def test_a_damaged_function_is_an_error(functions, cause):
    with pytest.raises(onnxfuse.ModelError, match=cause):
        onnxfuse.unfuse(fused(BLOCK, *functions))


def test_a_body_is_not_moved_into_an_opset_where_it_means_something_else():
    model = fused(BLOCK, "Tail (a, b, c) => (r) { r = Softmax(a) }")
    model.functions[0].opset_import[0].version = 11
    with pytest.raises(onnxfuse.ModelError, match="opset 11"):
        onnxfuse.unfuse(model)


def test_the_source_is_left_alone():
    model = fused(BLOCK, TAIL)
    before = model.SerializeToString()
    assert DOMAIN not in onnxfuse.unfuse(model).opset_imports
    assert model.SerializeToString() == before


def real_models():
    conv = """g (float[N,16,32,32] x) => (float[N,16,32,32] y) {
        [conv1] a = Conv(x, w, b)
        [relu1] r = Relu(a)
        [conv2] c = Conv(r, w, b)
        [join] s = Add(x, c)
        [relu2] y = Relu(s)
    }"""
    norm = """g (float[N,64,256] x) => (float[N,64,256] y) {
        [square] p = Pow(x, two)
        [mean] m = ReduceMean(p, axes)
        [root] r = Sqrt(m)
        [divide] y = Div(x, r)
    }"""
    return [
        parse(conv, w=normal(16, 16, 1, 1), b=normal(16)),
        parse(norm, two=np.float32(2), axes=np.int64([-1])),
    ]


@pytest.mark.parametrize("model", real_models())
def test_unfusing_undoes_the_optimizer(model):
    result = onnxfuse.optimize(model, skip=["cleanup", "attention"], check=False)
    assert result.report.regions

    plain = onnxfuse.unfuse(result)

    assert onnxfuse.diff(model, plain).same
    assert onnxfuse.diff(model, result).same_computation
    restored = [node for node in to_proto(plain).graph.node if node.op_type != "Constant"]
    assert [[node.name, list(node.output)] for node in restored] == names(model.graph)
