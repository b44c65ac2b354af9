"""Small models that are easy to get wrong, mostly found by random graphs."""

import numpy as np
import onnx
import pytest
from support import as_one_region, assert_close, normal, parse, random_feeds, truth

import onnxfuse
from onnxfuse.custom_ops.body import Operand
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.functions import read_body
from onnxfuse.files import loading
from onnxfuse.optimizing.reference import Reference
from onnxfuse.optimizing.trials import trials
from onnxfuse.patterns.facts import infer


def test_clip_keeps_a_half_precision_type(runner):
    model = parse("""g (float16[N] x) => (float16[N] y) <float16 low = {0}> {
        t = Mul(x, x)  u = Sub(t, x)  y = Clip(u, low)
    }""")
    runner.check(model, onnxfuse.optimize(model).model_proto, N=9)


def test_a_region_is_not_named_as_a_standard_op(cpu):
    """ONNX Runtime took this one for an Add, and read a second input."""
    model = parse("""g (float[N] x) => (float[N] y) <int64[1] one = {1}> {
        wide = Unsqueeze(x, one)  narrow = Squeeze(wide)  y = Add(narrow, x)
    }""")
    fused = onnxfuse.optimize(model).model_proto

    assert [function.name for function in fused.functions] == ["FusedAdd"]
    cpu.check(model, fused, N=9)


@pytest.mark.parametrize("node", ["LayerNormalization(x, w)", "HardSwish(x)"])
def test_an_implied_attribute_is_a_float32_in_float64_too(runner, node):
    model = parse(f"g (double[N,2] x, double[2] w) => (double[N,2] y) {{ y = {node} }}")
    runner.check(model, as_one_region(model), {"x": normal(9, 2) / np.float64(99), "w": np.ones(2)})


def test_empty_parts_of_an_empty_concat_need_not_match(runner):
    model = parse(
        "g (float[A,B,C] x, float[D,E,F] z) => (float[] y) { y = Concat<axis = 1>(x, z) }"
    )
    runner.check(model, as_one_region(model), {"x": normal(0, 2, 3), "z": normal(0, 3, 2)})


@pytest.mark.parametrize(
    ("dtype", "op_type", "item"),
    [("double", "Softplus", 800), ("double", "Shrink", 1e39), ("uint64", "Shrink", 2**64 - 1)],
)
def test_an_op_that_overflows_in_onnx_runtime_stays_there(cpu, dtype, op_type, item):
    model = parse(f"""g ({dtype}[N] x) => ({dtype}[N] y) {{
        t = {op_type}(x)  u = Add(t, t)  v = Add(u, t)  y = Add(v, t)
    }}""")
    feeds = {"x": np.full(3, item, dtype)}
    assert_close(cpu.run(onnxfuse.optimize(model).model_proto, feeds), truth(model, feeds))


def test_no_trial_broadcasts_small_inputs_to_a_huge_result():
    model = loading.load(
        parse("g (float[9000,1] x, float[9000] z) => (float[] y) { y = Add(x, z) }")
    )
    sources = [(value, Operand(DType.float32)) for value in model.graph.inputs]

    sets = list(trials(sources, infer(model), results=model.graph.outputs))

    assert sets
    assert all(x.size * z.size < 9000 for cases in sets for x, z in cases)


def alternating(rank):
    """An operand that is broadcast along every other axis, so that no two loops merge."""
    return f"float[N,{','.join('2' * rank)}] x, float[{','.join(('21' * rank)[:rank])}] b"


CUT_ROWS = {
    "a Concat is regrouped": """(float[N,5] x, float[N,3] z) => (float[4,N,2] y)
        <int64[3] pairs = {0, 2, 4}> {
        s = Softmax(x)  c = Concat<axis = 1>(s, z)  r = Reshape(c, pairs)
        y = Transpose<perm = [2, 0, 1]>(r) }""",
    "a sibling regroups the input": """(float[N,6,4] x) => (float[N,?,?] s, float[?,N,?] y)
        <int64[3] other = {0, 4, 6}> {
        r = Reshape(x, other)  s = Softmax(r)  y = Transpose<perm = [2, 0, 1]>(r) }""",
    "a Gather regroups": """(float[N,9] x) => (float[N,9] s, float[2,N,2] y)
        <int64[2,2] picks = {0, 1, 2, 7}> {
        t = Neg(x)  s = Softmax(t)  p = Gather<axis = 1>(t, picks)
        y = Transpose<perm = [2, 0, 1]>(p) }""",
    **{
        f"a row merges {rank} axes": f"""({alternating(rank)}) => (float[N,?] y)
        <int64[2] rows = {{0, -1}}> {{ t = Add(x, b)  u = Mul(t, t)  r = Reshape(u, rows)
        y = Softmax(r) }}"""
        for rank in (4, 7)
    },
    **{
        f"a group merges {rank} axes": f"""({alternating(rank)}, float[2] w) => (float[] y) {{
        t = Add(x, b)  u = Mul(t, t)  y = GroupNormalization<num_groups = 1>(u, w, w) }}"""
        for rank in (4, 8)
    },
}


@pytest.mark.parametrize("case", CUT_ROWS)
def test_no_region_would_have_to_cut_a_row(runner, case):
    model = parse("g " + CUT_ROWS[case], opset=21)
    fused = onnxfuse.optimize(model, check=False).model_proto
    feeds = random_feeds(model, N=3)
    assert_close(runner.session(fused).run(None, feeds), truth(model, feeds))


FALSE_ALARMS = {
    "a norm cancels a uniform nudge": """(float[N,64] x, float[64] w) => (float[N,64] y)
        <float big = {300}> { t = Tanh(x)  u = Add(t, big)  y = LayerNormalization(u, w) }""",
    "a nudge vanishes at -1": """(float[N] x) => (double[N] y)
        <float k = {-5}> { t = Add(x, k)  u = Tanh(t)  y = Cast<to = 11>(u) }""",
    "an omitted bound is float16's": """(float16[N] x) => (float16[N] y, float[N] z)
        <float16 low = {0}> { t = Mul(x, x)  y = Clip(t, low)  z = Cast<to = 1>(y) }""",
    "Where loses a zero's sign": """(float[N,M] x, float[M] z, bool[N,1] c) => (float[N,M] y)
        { t = Neg(z)  u = Where(c, t, x)  v = Where(c, x, t)  w = Mul(u, v)  y = Reciprocal(w) }""",
    "a row is one element": """(float[N,4,1] x, float[4] w) => (float[N,4,1] y)
        { t = Mul(x, x)  y = InstanceNormalization(t, w, w) }""",
    "a NaN arises in a row": """(float[N,9] x) => (float[N,1] y) <int64[1] last = {-1}>
        { t = Log(x)  u = Neg(t)  y = ReduceMax(u, last) }""",
    "smaller shapes leave a part empty": """(float[3,1,2,16] x, float[3,0,6,16] z)
        => (float[3,1,2,16] y, float[3,0,8,16] c) <int64[2] sizes = {0, 1}> {
        a, b = Split<axis = 1>(x, sizes)  y = Neg(b)  c = Concat<axis = 2>(z, a) }""",
    "float64 has float32's constants": """(double[N] x) => (double[N] y)
        { t = Gelu<approximate = "tanh">(x)  y = Mul(t, x) }""",
}


@pytest.mark.parametrize("case", FALSE_ALARMS)
def test_a_right_kernel_is_not_reported_as_a_bug(case):
    report = onnxfuse.optimize(parse("g " + FALSE_ALARMS[case], opset=20)).report

    assert not report.bugs
    assert report.regions
    assert all(region.is_checked for region in report.regions) == ("empty" not in case)


@pytest.mark.parametrize("op_type", ["LayerNormalization(t, w)", "Softmax(t)", "Div(t, w)"])
def test_the_reference_still_sees_an_error_of_a_thousandth(op_type):
    model = parse(f"g (float[9,8] x, float[8] w) => (float[9,8] y) {{ t = Tanh(x) y = {op_type} }}")
    onnx.checker.check_model(model)
    reference = Reference.of(read_body(as_one_region(model).functions[0]))
    inputs = list(random_feeds(model).values())
    expected = reference(inputs)

    assert reference.judge(inputs, [expected[0] * np.float32(1.001)], expected)


def test_the_check_keeps_a_product_of_dimensions_a_product(runner):
    """With H * W resized apart from H and W, the -1 once fitted by accident, across the rows."""
    text = """g (float[B,256,H,W] image) => (float[] y) {
        small = MaxPool<kernel_shape = [43, 43], strides = [43, 43], auto_pad = "SAME_UPPER">(image)
        x = MaxPool<kernel_shape = [2, 2], pads = [1, 1, 1, 1]>(small)
        f = Reshape(x, flat)  t = Transpose<perm = [0, 2, 1]>(f)  rows = CumSum(t, last)
        b = Shape<end = 1>(x)  hw = Shape<start = 2>(x)  target = Concat<axis = 0>(b, hw, last)
        e = Tanh(rows)  mean = ReduceMean(e, last)  centred = Sub(e, mean)
        grid = Reshape(centred, target)  y = Transpose<perm = [0, 3, 1, 2]>(grid)
    }"""
    model = parse(text, flat=[0, 256, -1], last=[-1])

    result = onnxfuse.optimize(model)

    assert not result.report.bugs and all(region.is_checked for region in result.report.regions)
    runner.check(model, result.model_proto, B=2, H=50, W=9)


def test_the_reference_takes_a_pad_whose_axes_are_an_input():
    text = """g (float[6,4] x, int64[1] axes) => (float[] y) {
        t = Reshape(x, target)  y = Pad(t, pads, "", axes)
    }"""
    model, x = parse(text, target=[2, 3, 4], pads=[1, 2]), normal(6, 4)

    reference = Reference.of(read_body(as_one_region(model).functions[0]))

    assert_close(reference([x, np.array([1])]), truth(model, {"x": x, "axes": np.array([1])}))


def test_a_region_is_checked_though_its_target_is_an_input(runner):
    text = """g (float[6,257] x, int64[R] dims) => (float[] y) {
        t = Reshape(x, dims)  s = Add(t, bias)  a = Tanh(s)  y = Add(a, t)
    }"""
    model = parse(text, bias=normal(257))

    result = onnxfuse.optimize(model)

    assert [region.is_checked for region in result.report.regions] == [True]
    runner.check(model, result.model_proto, {"x": normal(6, 257), "dims": np.array([2, 3, 257])})


@pytest.mark.parametrize(
    "body",
    [
        "n = ReduceL2(t, last)  y = Softmax(n)",
        "n = ReduceMean(t, last)  m = ReduceMax(n, last)  y = Sub(n, m)",
        "n = ReduceSum(t, last)  e = Exp(n)  m = ReduceMean(e, last)  y = Add(e, m)",
        "n = ReduceSum(t, last)  y = Add(n, c)",
        "n = ReduceSum(t, last)  m = ReduceSum(c, last)  y = Add(n, m)",
        "n = ReduceSum(t, last)  m = ReduceMax(c, last)  y = Add(n, m)",
        "n = ReduceSum(t, last)  u = Add(n, c)  y = Softmax(u)",
    ],
)
def test_a_row_of_one_element_beside_empty_rows(runner, body):
    inputs = "float[N,S] x, float[N,T] c"
    model = parse(f"g ({inputs}) => (float[] y) {{ t = Mul(x, c) {body} }}", last=[-1])
    lengths = (0, 1), (0, 0), (1, 0), (5, 1), (5, 5)
    cases = [random_feeds(model, N=3, S=s, T=t) for s, t in lengths]
    session = runner.session(onnxfuse.optimize(model))
    assert session.regions
    for feeds in cases:
        assert_close(session.run(None, feeds), truth(model, feeds))


@pytest.mark.parametrize("reduction", ["Softmax(a)", "ReduceSum(a, last)"])
def test_a_reduction_that_no_result_depends_on(runner, reduction):
    model = parse(f"""g (float[N,5,37] x) => (float[] y)
    <float zero = {{0}}, int64[1] last = {{-1}}> {{
        t = Tanh(x)  a = Mul(t, x)  r = {reduction}  p = Pow(r, zero)  y = Add(p, a)
    }}""")

    runner.check(model, onnxfuse.optimize(model, check=False).model_proto, N=3)


def test_a_norm_over_a_million_elements_is_not_blamed_for_ort_s_sum():
    """PoolFormer's GroupNorm at 512 pixels. ONNX Runtime's result is 6e-4 from the exact one."""
    model = parse(
        """g (float[1,64,128,128] x, float[1,64,128,128] skip) => (float[] sum, float[] y) {
            scaled = Mul(scale, x)  sum = Add(skip, scaled)  flat = Reshape(sum, row)
            norm = InstanceNormalization(flat, one, zero)  back = Reshape(norm, image)
            y = Add(back, bias)
        }""",
        scale=np.full((64, 1, 1), 1e-5, np.float32),
        bias=normal(64, 1, 1),
        one=np.ones(1, np.float32),
        zero=np.zeros(1, np.float32),
        row=[0, 1, -1],
        image=[1, 64, 128, 128],
    )

    report = onnxfuse.optimize(model).report

    assert not report.bugs
    assert [region.is_checked for region in report.regions] == [True]
