import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shape_graphs import random_model, runs
from support import assert_close, normal, op_types, parse, random_feeds, truth

from onnxfuse.patterns.cleanup import clean, fix_shapes


def cleaned(proto, **options):
    """The cleaned model, which a second cleaning leaves alone."""
    model = ir.from_proto(onnx.ModelProto.FromString(proto.SerializeToString()))
    clean(model, **options)
    result = ir.to_proto(model)
    again = ir.from_proto(onnx.ModelProto.FromString(result.SerializeToString()))
    assert not clean(again, **options)
    assert ir.to_proto(again) == result
    assert [value.name for value in result.graph.output] == [v.name for v in proto.graph.output]
    return result


def check(model, expected, *sizes, **options):
    result = cleaned(model, **options)
    assert op_types(result) == expected.split()
    for size in sizes or [{"N": 3, "S": 5}]:
        feeds = random_feeds(model, **size)
        assert_close(truth(result, feeds), truth(model, feeds))
    return result


def graph(body, opset=18, **initializers):
    return parse(f"g (float[N,S,6] x) => (float[] y) {{ {body} }}", opset, **initializers)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=True))
def test_a_random_graph_gives_the_same_results(random):
    model = random_model(random)
    result = cleaned(model)
    for feeds, expected in runs(model):
        for got, wanted in zip(truth(result, feeds), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


SIZES = [{"N": 3, "S": 5}, {"N": 0, "S": 5}, {"N": 3, "S": 0}]
DIMS = """shape = Shape(x)  n0 = Gather(shape, i0)  s0 = Gather(shape, i1)
    n = Unsqueeze(n0, first)  s = Unsqueeze(s0, first)"""
INDICES = {"i0": 0, "i1": 1, "first": [0]}


def test_a_dimension_is_not_built_from_one_that_is_too_far_away():
    body = f"""{DIMS}  start = Sub(n, most)  rows = Slice(x, start, n)
        more = Add(n, five)  zeros = ConstantOfShape(more)  total = ReduceSum(zeros)
        y = Add(rows, total)"""
    model = graph(body, **INDICES, most=[2**63 - 1], five=[5])
    feeds = random_feeds(model, N=3, S=5)

    assert_close(truth(cleaned(model), feeds), truth(model, feeds))


def test_a_computed_target_becomes_a_constant():
    body = f"{DIMS} target = Concat<axis = 0>(n, s, rest)  y = Reshape(x, target)"
    result = check(graph(body, **INDICES, rest=[2, 3]), "Reshape", *SIZES)

    (target,) = result.graph.initializer
    assert onnx.numpy_helper.to_array(target).tolist() == [0, 0, 2, 3]


def test_minus_one_is_not_put_beside_a_dimension_that_may_be_zero():
    body = f"""{DIMS} rest = Mul(s, six)  target = Concat<axis = 0>(n, rest)
        y = Reshape<allowzero = 1>(x, target)"""
    check(graph(body, **INDICES, six=[6]), "Shape Shape Mul Concat Reshape", *SIZES)


@pytest.mark.parametrize(("opset", "reads"), [(13, "Shape Gather"), (18, "Shape")])
def test_dimensions_are_read_once_from_the_input(opset, reads):
    layers = " ".join(
        f"""h{i} = Tanh(f{i})  shape{i} = Shape(h{i})  s{i} = Gather(shape{i}, one)
        ones{i} = ConstantOfShape<value = float[1] {{1}}>(s{i})  f{i + 1} = MatMul(h{i}, w)"""
        for i in range(3)
    )
    body = f"f0 = Neg(x) {layers} y = Concat<axis = 0>(ones0, ones1, ones2)"
    check(graph(body, opset, one=[1], w=normal(6, 6)), f"{reads} ConstantOfShape Concat")


def test_a_dimension_reaches_the_device_without_a_copy():
    body = f"{DIMS} ids = Cast<to = 7>(x)  scaled = Mul(ids, s)  y = Cast<to = 1>(scaled)"
    result = cleaned(graph(body, **INDICES))

    makers = {node.output[0]: node for node in result.graph.node}
    assert makers[makers["scaled"].input[1]].op_type == "Range"
    check(graph(body, **INDICES), " ".join(op_types(result)), *SIZES)


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Identity(x)", ""),
        ("a = Dropout(x)", ""),
        ("a = Mul(one, x)", ""),
        ("a = Sub(x, zero)", ""),
        ("a = Add(x, zero)", "Add"),
        ("a = Mul(x, nearly_one)", "Mul"),
        ("a = Mul(x, wide_one)", "Mul"),
        ("a = Slice(x, first, far)", ""),
        ("a = Slice(x, last, before, first, last)", "Slice"),
        ("b = Cast<to = 11>(x)  a = Cast<to = 1>(b)", ""),
        ("b = Cast<to = 10>(x)  a = Cast<to = 1>(b)", "Cast Cast"),
        ("b = Cast<to = 7>(x)  a = Cast<to = 1>(b)", "Cast Cast"),
        ("b = Unsqueeze(x, first)  a = Squeeze(b, first)", ""),
        ("b = Unsqueeze(x, first)  a = Unsqueeze(b, last)", "Unsqueeze"),
        ("b = Transpose<perm = [1, 2, 0]>(x)  a = Transpose<perm = [2, 0, 1]>(b)", ""),
        ("b = Transpose<perm = [1, 2, 0]>(x)  a = Transpose(b)", "Transpose"),
        ("s = Shape(x)  b = Expand(nearly_one, s)  a = Div(x, b)", "Div"),
        ("b = Exp(x)  c = Exp(x)  a = Add(b, c)", "Exp Add"),
        ("b = Elu<alpha = 1.0>(x)  c = Elu<alpha = 2.0>(x)  a = Add(b, c)", "Elu Elu Add"),
        ("dead = Exp(x)  b = Sqrt(nearly_one)  a = Add(x, b)", "Add"),
    ],
)
def test_only_exact_rewrites_are_made(body, left):
    floats = {"one": 1, "zero": 0, "nearly_one": 1 + 1e-6, "wide_one": [[[[1]]]]}
    constants = {name: np.float32(value) for name, value in floats.items()}
    lists = {"first": [0], "last": [-1], "far": [2**63 - 1], "before": [-(2**63)]}
    check(graph(f"{body}  y = Tanh(a)", **constants, **lists), f"{left} Tanh")


def test_a_flattened_transpose_is_one_transpose():
    model = parse(
        """g (float[N,3,S,4] x) => (float[] y) {
            outer = Shape<end = 2>(x)  s = Shape<start = 2, end = 3>(x)
            flat = Concat<axis = 0>(any, s, four)  a = Reshape(x, flat)
            b = Transpose<perm = [0, 2, 1]>(a)
            full = Concat<axis = 0>(outer, four, s)  y = Reshape(b, full)
        }""",
        any=[-1],
        four=[4],
    )
    check(model, "Transpose", *SIZES[:2])


def test_a_flattened_transpose_may_be_parted_in_another_way():
    model = parse(
        """g (float[2,3,5,4] x) => (float[] y) {
            a = Reshape(x, flat)  b = Transpose<perm = [0, 2, 1]>(a)  y = Reshape(b, full)
        }""",
        flat=[6, 5, 4],
        full=[1, 3, 2, 4, 5],
    )
    check(model, "Reshape Transpose", {})


def test_a_flattened_transpose_stays_before_a_target_of_unknown_length():
    model = parse(
        """g (float[1,1] x, int64[N] target) => (float[] y) {
            a = Reshape(x, one)  b = Transpose<perm = [0]>(a)  y = Reshape(b, target)
        }""",
        one=[1],
    )
    feeds = {"x": normal(1, 1), "target": np.array([1, 1, 1])}

    assert truth(cleaned(model), feeds)[0].shape == (1, 1, 1)


@pytest.mark.parametrize("opset", [10, 18])
@pytest.mark.parametrize("between", ["Identity(t)", "Mul(c, t)", "Div(t, c)"])
def test_a_transposed_matrix_times_a_vector_is_right_in_an_optimizing_session(cpu, between, opset):
    model = parse(
        f"""g (float[N,5,4] x, float[5] v) => (float[] y) {{
            t = Transpose<perm = [0, 2, 1]>(x)  s = {between}  y = MatMul(s, v)
        }}""",
        opset,
        c=np.float32(3),
    )
    feeds = random_feeds(model, N=2)

    assert_close(cpu.session(cleaned(model)).run(None, feeds), truth(model, feeds))


def test_a_gemm_between_reshapes_is_a_matmul():
    body = f"""{DIMS} rows = Reshape(x, flat)  out = Gemm(rows, w, b)
        target = Concat<axis = 0>(n, s, width)  y = Reshape<allowzero = 1>(out, target)"""
    model = graph(body, **INDICES, flat=[-1, 6], width=[4], w=normal(6, 4), b=normal(4))
    check(model, "MatMul Add", *SIZES)


@pytest.mark.parametrize(
    ("second", "join", "left"),
    [
        ("u = MatMul(x, up)", "Mul", "MatMul Split Sigmoid Mul Mul"),
        ("late = Identity(up)  u = MatMul(x, late)", "Mul", "MatMul Split Sigmoid Mul Mul"),
        ("u = MatMul(x, up)", "Sub", "MatMul Sigmoid Mul MatMul Sub"),
        ("u = MatMul(x, up)", "Concat<axis = 0>", "MatMul Sigmoid Mul MatMul Concat"),
    ],
)
def test_the_products_of_a_gated_unit_merge(second, join, left):
    body = f"g = MatMul(x, gate)  s = Sigmoid(g)  a = Mul(g, s)  {second}  y = {join}(a, u)"
    check(graph(body, gate=normal(6, 16), up=normal(6, 16, seed=1)), left)


@pytest.mark.parametrize(("operand", "outputs"), [("n", 1), ("mean", 3)])
def test_a_norms_statistics_stay_only_if_they_are_read(operand, outputs):
    body = f"n, mean, deviation = LayerNormalization(x, scale)  y = Add(n, {operand})"
    result = check(graph(body, scale=normal(6)), "LayerNormalization Add")

    assert len(result.graph.node[0].output) == outputs


@pytest.mark.parametrize(("fill", "left"), [(0, "Conv"), (1, "Pad Conv")])
def test_a_conv_takes_over_padding_with_zeros(fill, left):
    body = "p = Pad(x, pads, fill)  y = Conv<pads = [1, 0]>(p, w)"
    model = graph(body, pads=[0, 0, 1, 0, 0, 2], fill=np.float32(fill), w=normal(2, 5, 3))
    check(model, left)


def test_what_may_differ_between_twins_is_not_merged():
    model = parse(
        """g (float[4] x, float[4] p, float[4] q) => (float[4] y) {
            a = RandomNormalLike(x)  b = RandomNormalLike(x)  c = other.Op(x)  d = other.Op(x)
            e = Mul(x, p)  f = Mul(x, q)  y = Sum(a, b, c, d, e, f)
        }""",
        domains=["other"],
        p=np.ones(4, np.float32),
        q=np.ones(4, np.float32),
    )
    assert op_types(cleaned(model)) == op_types(model)


def test_no_weight_is_repeated_or_blown_up():
    body = """t = Transpose(w)  a = MatMul(x, w)  b = MatMul(a, t)
        c = Expand(one, big)  y = MatMul(b, c)"""
    model = graph(body, w=normal(6, 100), one=np.float32(1), big=[6, 100])
    check(model, "Transpose MatMul MatMul Expand MatMul")


def test_quantization_groups_stay_whole():
    body = """q = QuantizeLinear(x, scale)  a = DequantizeLinear(q, scale)
        b = DequantizeLinear(q, scale)  c = DequantizeLinear(w, scale)  y = Sum(a, b, c)"""
    model = graph(body, scale=np.float32(0.1), w=np.arange(6, dtype=np.uint8))
    assert op_types(cleaned(model)) == op_types(model)


def test_an_images_preprocessing_stays():
    model = parse(
        "g (float[N,3,4,4] x) => (float[] y) { a = Sub(x, zero)  b = Mul(a, one)  y = Relu(b) }",
        zero=np.float32(0),
        one=np.float32(1),
    )
    check(model, "Sub Mul Relu")


def test_kept_values_stay():
    model = graph("a = Identity(x)  dead = Exp(x)  y = Tanh(a)")
    check(model, "Identity Exp Tanh", keep=["a", "dead"])


def test_a_decided_branch_is_inlined_without_a_clash_of_names():
    body = """shape = Shape(x)  width = Gather(shape, two)  wide = Greater(width, two)
        h = If(wide) <
            then_branch = a () => (float[] p) <float[1] k = {3}> { t = Mul(x, k)  p = Exp(t) },
            else_branch = b () => (float[] q) { q = Neg(x) }>
        y = If(wide) <
            then_branch = c () => (float[] p) <float[1] k = {5}> { t = Add(h, k)  p = Tanh(t) },
            else_branch = d () => (float[] q) { q = Neg(h) }>"""
    check(graph(body, two=2), "Mul Exp Add Tanh Identity")


def test_subgraphs_and_functions_are_cleaned_and_captures_kept():
    model = parse(
        """g (float[N,6] x, bool c) => (float[] y) {
            same = Identity(x)  captured = Exp(same)
            y = If(c) <
                then_branch = a () => (float[] p) { t = Identity(captured)  p = local.F(t) },
                else_branch = b () => (float[] q) { q = Identity(same) }>
        }
        <domain: "local", opset_import: ["": 18]>
        F (u) => (r) { s = Shape(u)  v = Neg(u)  w = Reshape(v, s)  r = Tanh(w) }""",
        domains=["local"],
    )
    result = check(model, "Exp If")

    assert [node.op_type for node in result.functions[0].node] == ["Neg", "Tanh"]
    for condition in (True, False):
        feeds = {"x": normal(2, 6), "c": np.array(condition)}
        assert_close(truth(result, feeds), truth(model, feeds))


def test_a_function_may_take_a_graph_as_an_attribute():
    branch = "b () => (float[] t) { t = Constant<value_floats = [2.0]>() }"
    text = f"""g (float[N,S,6] x, bool c) => (float[] y) {{ y = user.Pick<way = {branch}>(x, c) }}
        <domain: "user", opset_import: ["": 18]> Pick <way> (x, c) => (y) {{
            k = If<then_branch: graph = @way, else_branch: graph = @way>(c)  y = Mul(x, k) }}"""
    check(parse(text, domains=["user"]), "Pick")


def test_a_stale_shape_is_neither_used_nor_kept():
    model = parse("""g (float[N,6] x) => (float[N] y) <float[1,6] h> {
        h = Relu(x)  n = Shape<end = 1>(h)  y = ConstantOfShape(n)
    }""")
    check(model, "Shape ConstantOfShape")

    model = parse("g (float[N,6] x) => (float[N,6] y) <float[1,6] h> { h = Relu(x)  y = Neg(h) }")
    (declared,) = cleaned(model).graph.value_info
    assert [dim.dim_value for dim in declared.type.tensor_type.shape.dim] == [0, 6]


def test_ir_3_lists_new_constants_as_inputs():
    model = parse(
        """g (float[N,6] x, float[1] w) => (float[N,6] y) { b = Neg(w)  y = Add(x, b) }""",
        opset=7,
        ir_version=3,
        w=normal(1),
    )
    result = check(model, "Add")

    onnx.checker.check_model(result, full_check=True)
    assert [value.name for value in result.graph.input] == ["x", "b"]


def test_a_fixed_input_makes_its_shape_a_constant():
    proto = graph("s = Shape(x)  y = Cast<to = 1>(s)")
    model = ir.from_proto(proto)

    fix_shapes(model, {"x": (3, 5, 6)})

    check(ir.to_proto(model), "Cast")


@pytest.mark.parametrize("shapes", [{"z": [1]}, {"x": [1, 2]}, {"x": [1, 2, 7]}, {"x": [-1, 2, 6]}])
def test_a_shape_that_does_not_fit_is_refused(shapes):
    with pytest.raises(ValueError, match=repr(*shapes)):
        fix_shapes(ir.from_proto(graph("y = Neg(x)")), shapes)
