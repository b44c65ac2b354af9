import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shape_graphs import REFUSALS, Builder, expose, random_model, runs
from support import normal, parse, random_feeds, truth

from onnxfuse.patterns.facts import dims, infer


def analyse(proto, **options):
    model = ir.from_proto(proto)
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    nodes = [node for graph in graphs for node in graph.all_nodes()]
    values = {v.name: v for node in nodes for v in (*node.inputs, *node.outputs) if v}
    return infer(model, **options), values


def assert_holds(exposed, results):
    """Each symbol has one value in a run, and whatever else is claimed is so."""
    facts, values = analyse(exposed)
    symbols = {0: 0}
    for output, array in zip(exposed.graph.output, results, strict=True):
        value = values[output.name]
        assert facts.dtype(value).numpy() == array.dtype
        for claim, actual in ((facts.shape(value), array.shape), (facts.items(value), array.flat)):
            if claim is not None:
                for dim, number in zip(claim, map(int, actual), strict=True):
                    offset = dims.terms_of(dim).get((), 0)
                    claimed = symbols.setdefault(dim - offset, number - offset) + offset
                    assert claimed == number >= dims.low(dim), (output.name, claim)
        if facts.constant(value) is not None:
            np.testing.assert_array_equal(facts.constant(value), array, strict=True)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=True))
def test_facts_hold_in_every_run_of_a_random_graph(random):
    exposed = expose(random_model(random))
    for _, results in runs(exposed):
        assert_holds(exposed, results)


@pytest.mark.parametrize(
    "node",
    [
        "Conv<strides = [2, 3], pads = [1, 0, 2, 1], dilations = [2, 1]>(x, w)",
        'Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(x, w)',
        "ConvTranspose<strides = [2, 3], pads = [1, 0, 1, 1], output_padding = [1, 2]>(x, w)",
        "MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>(x)",
        "AveragePool<kernel_shape = [3, 3], strides = [2, 1]>(x)",
        "GlobalAveragePool(x)",
        'Resize(x, "", scales)',
        "ReduceMean<keepdims = 0>(x, axes)",
        "ArgMax<axis = -1>(x)",
        "DepthToSpace<blocksize = 2>(x)",
        "Tile(x, repeats)",
        "NonZero(x)",
        'Einsum<equation = "nchw,dckl->nd">(x, w)',
        'Einsum<equation = "n...hw,d...kl->w...ld">(x, w)',
        'Einsum<equation = "zchw,dckl">(x, w)',
    ],
)
@pytest.mark.parametrize("size", ["H,W", "9,14"])
def test_shapes_of_single_ops_are_those_of_a_run(node, size):
    model = parse(
        f"g (float[N,4,{size}] x) => (float[] y) {{ y = {node} }}",
        w=normal(4, 4, 3, 3),
        scales=np.float32([1, 1, 1.5, 2]),
        axes=[1, -1],
        repeats=[1, 2, 1, 3],
    )
    exposed = expose(model)
    facts, values = analyse(model)

    assert facts.shape(values["y"]) is not None
    assert_holds(exposed, truth(exposed, random_feeds(model, N=2, H=9, W=14)))


def test_dimensions_that_cannot_be_one_broadcast_only_when_equal():
    model = parse("""g (float[M] a, float[N] b) => (float[] y) {
        aa = Concat<axis = 0>(a, a)  bb = Concat<axis = 0>(b, b)  y = Add(aa, bb)
    }""")
    facts, v = analyse(model)

    assert facts.shape(v["a"]) == facts.shape(v["b"])
    assert facts.shape(v["y"]) == facts.shape(v["aa"])
    for m, n in [(0, 1), (1, 0), (1, 2)]:
        with pytest.raises(Exception, match="broadcast"):
            truth(model, random_feeds(model, M=m, N=n))


@pytest.mark.parametrize("length", [0, 1, 5])
def test_the_last_element_broadcasts_to_its_source(length):
    model = parse(
        "g (float[N] x) => (float[] y) { last = Slice(x, start, end)  y = Div(x, last) }",
        start=[-1],
        end=[2**63 - 1],
    )
    exposed = expose(model)
    facts, v = analyse(model)

    assert facts.shape(v["y"]) == facts.shape(v["x"])
    assert_holds(exposed, truth(exposed, random_feeds(model, N=length)))


@pytest.mark.parametrize("length", [1, 4, 5, 11])
def test_strided_convolutions_give_the_length_that_torch_computes(length):
    model = parse(
        """g (float[1,1,N] x) => (float[] y) {
        half = Conv<strides = [2], pads = [1, 1]>(x, w)
        quarter = Conv<strides = [2], pads = [1, 1]>(half, w)
        n = Shape<start = 2>(x)  less = Sub(n, one)  steps = Div(less, four)  size = Add(steps, one)
        y = Reshape(quarter, size)
    }""",
        w=normal(1, 1, 3),
        one=[1],
        four=[4],
    )
    exposed = expose(model)
    facts, v = analyse(model)

    assert facts.shape(v["quarter"])[2:] == facts.items(v["size"]) == facts.shape(v["y"])
    assert_holds(exposed, truth(exposed, random_feeds(model, N=length)))


def test_convolutions_without_padding_give_the_length_that_torch_computes():
    """Its divisions round down only from the length on that the convolutions accept."""
    model = parse(
        """g (float[1,1,N] x) => (float[] y) {
        n = Shape<start = 2>(x)  a = Div(n, ten)  b = Sub(a, three)  c = Div(b, two)
        size = Add(c, one)
        first = Conv<strides = [5]>(x, wide)  second = Conv<strides = [2]>(first, w)
        y = Conv<strides = [2]>(second, pair)
    }""",
        wide=normal(1, 1, 10),
        w=normal(1, 1, 3),
        pair=normal(1, 1, 2),
        one=[1],
        two=[2],
        three=[3],
        ten=[10],
    )
    facts, v = analyse(model)

    assert facts.shape(v["y"])[2:] == facts.items(v["size"])
    assert dims.low(facts.shape(v["x"])[2]) == 30
    with pytest.raises(Exception, match="Invalid input shape"):
        truth(model, random_feeds(model, N=29))
    for length in (30, 49, 50):
        assert_holds(expose(model), truth(expose(model), random_feeds(model, N=length)))


def test_a_plausible_input_is_longer_than_its_convolution_needs():
    text = "g (float[1,1,N] x) => (float[] y) { y = Conv<strides = [320]>(x, w) }"
    facts, v = analyse(parse(text, w=normal(1, 1, 400)))

    samples, frames = (facts.example(v[name])[2] for name in "xy")
    assert frames == (samples - 400) // 320 + 1 > 8


def test_a_plausible_image_is_not_much_wider_than_its_convolution_needs():
    text = "g (float[1,1,H,W] x) => (float[] y) { y = Conv(x, w) }"
    facts, v = analyse(parse(text, w=normal(1, 1, 200, 3)))

    assert facts.example(v["x"]) == (1, 1, 400, 128)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=True))
def test_facts_hold_of_random_windows_and_divisions(random):
    builder, between = Builder(random), random.randint
    for _ in range(6):
        number = builder.dim("x", 2)
        for _ in range(between(1, 3)):
            shifted = builder.op("Add", number, builder.ints(between(-6, 3)))
            number = builder.op("Div", shifted, builder.ints(random.choice([2, 2, 3, -2])))
    signal, weights = "x", {f"w{size}": normal(1, 1, size) for size in range(1, 6)}
    for _ in range(between(1, 3)):
        size = between(1, 5)
        window = f"strides = [{between(1, 3)}], pads = [{between(0, size // 2)}, 0]"
        if random.random() < 0.8:
            signal = builder.op(f"Conv<{window}>", signal, f"w{size}")
        else:
            signal = builder.op(f"MaxPool<{window}, kernel_shape = [{size}]>", signal)
    text = f"g (float[1,1,N] x) => (float[] {signal}) {{ {' '.join(builder.lines)} }}"
    exposed = expose(parse(text, builder.opset, **weights))

    for length in (*range(1, 20), 77):
        try:
            results = truth(exposed, random_feeds(exposed, N=length))
        except REFUSALS:
            assert length < 77
        else:
            assert_holds(exposed, results)


def test_a_shared_name_is_a_hint_and_no_proof():
    model = parse("""g (float[N,8] a, float[N,8] b, float[-1,8] c) => (float[5,8] y)
        <float[3,8] s> {
        s = Add(a, b)  t = Add(s, a)  y = Add(t, c)
    }""")
    facts, v = analyse(model)

    assert len({facts.shape(v[name]) for name in "absy"}) == 4
    assert not any(isinstance(facts.shape(v[name])[0], int) for name in "csy")
    assert facts.shape(v["t"]) == facts.shape(v["s"])
    assert facts.example(v["a"]) == facts.example(v["b"]) == facts.example(v["y"])
    promised, v = analyse(model, trust_names=True)
    assert promised.shape(v["a"]) == promised.shape(v["b"]) == promised.shape(v["s"])


def test_a_product_proves_equality_only_if_it_always_runs():
    def inner(body):
        header = "g (float[N,K] x, bool c) => (float[] y)"
        facts, values = analyse(parse(f"{header} {{ {body} }}", w=normal(6, 2)))
        return facts.shape(values["x"])[1]

    assert inner("y = MatMul(x, w)") == 6
    assert inner("unused = MatMul(x, w)  y = Relu(x)") != 6
    assert (
        inner("""y = If(c) <
        then_branch = a () => (float[] p) { p = MatMul(x, w) },
        else_branch = b () => (float[] q) { q = Relu(x) }>""")
        != 6
    )


@pytest.mark.parametrize(("ir_version", "constant"), [(3, True), (4, False)])
def test_an_initializer_listed_as_an_input_is_constant_only_in_ir_3(ir_version, constant):
    text = "g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"
    facts, values = analyse(parse(text, 8, ir_version, w=normal(2)))

    assert facts.is_constant(values["w"]) == constant
    assert (facts.constant(values["w"]) is not None) == constant


def test_origins_of_values():
    model = parse(
        """g (float[N,4] x) => (float[] y) {
            big = Exp(w)  noise = RandomNormalLike(w)
            shape = Shape(x)  n = Gather(shape, zero)  real = Cast<to = 1>(n)
            steps = Range(zero, n, one)  y = Add(x, real)
        }""",
        w=normal(40, 40),
        zero=0,
        one=1,
    )
    facts, v = analyse(model)

    assert {name for name in v if facts.is_constant(v[name])} == {"w", "big", "zero", "one"}
    assert {name for name in v if facts.is_shape_data(v[name])} == {"shape", "n", "real"}
    assert facts.constant(v["w"]) is None
    assert facts.items(v["shape"]) == facts.shape(v["x"])
    assert facts.shape(v["steps"]) == facts.items(v["n"])


def test_a_loops_state_keeps_only_the_dimensions_that_its_body_keeps():
    model = parse("""g (float[N,4] x, int64 n) => (float[] same, float[] grown, float[] all) {
        same, grown, all = Loop(n, "", x, x) <body = b (int64 i, bool c, float[] s, float[] g)
            => (bool d, float[] s2, float[] g2, float[] row) {
            d = Identity(c)  s2 = Tanh(s)  g2 = Concat<axis = 0>(g, s)  row = Neg(s)
        }>
    }""")
    facts, v = analyse(model)

    assert facts.shape(v["same"]) == facts.shape(v["s2"]) == facts.shape(v["x"])
    assert len({facts.shape(v[name])[0] for name in ("x", "g", "g2", "grown")}) == 4
    assert facts.shape(v["grown"])[1] == 4
    assert (facts.dtype(v["all"]), facts.shape(v["all"])) == (ir.DataType.FLOAT, None)


def test_scan_peels_and_stacks_an_axis():
    model = parse("""g (float[4] h, float[T,4] x) => (float[] last, float[] all) {
        last, all = Scan(h, x) <num_scan_inputs = 1, scan_output_axes = [1],
            body = b (float[] s, float[] row) => (float[] s2, float[] out) {
            s2 = Add(s, row)  out = Neg(s2)
        }>
    }""")
    facts, v = analyse(model)

    assert facts.shape(v["row"]) == facts.shape(v["last"]) == (4,)
    assert facts.shape(v["all"]) == facts.shape(v["x"])[::-1]


def test_inside_a_function_holds_what_all_calls_agree_on():
    model = parse(
        """g (float[N,4] a, float[3,4] b) => (float16[] y, double[] z) {
            y = local.F<to = 10>(a)  z = local.F<to = 11>(b)
        }
        <domain: "local", opset_import: ["": 18]>
        F <to> (p) => (r) { q = Relu(p)  r = Cast<to: int = @to>(q) }""",
        domains=["local"],
    )
    facts, v = analyse(model)

    assert facts.shape(v["q"]) == facts.shape(v["p"]) != facts.shape(v["a"])
    assert facts.shape(v["q"])[1] == 4
    assert (facts.dtype(v["q"]), facts.dtype(v["r"])) == (ir.DataType.FLOAT, None)
    assert (facts.dtype(v["z"]), facts.shape(v["z"])) == (ir.DataType.DOUBLE, (3, 4))


def test_types_flow_back_to_an_unknown_op():
    text = "g (float[4] x) => (float[4] y) { u = other.Op(x)  r = Relu(u)  y = Add(r, x) }"
    facts, v = analyse(parse(text, domains=["other"]))

    assert facts.dtype(v["u"]) == facts.dtype(v["r"]) == ir.DataType.FLOAT
    assert facts.shape(v["y"]) is None


def test_endless_recursion_and_growing_polynomials_end():
    squares = " ".join(f"t{i} = Add(s{i}, one)  s{i + 1} = Mul(t{i}, t{i})" for i in range(60))
    model = parse(
        f"""g (float[N] x) => (float[] y, int64[] s60) {{
            y = local.F(x)  s0 = Shape(x)  {squares}
        }}
        <domain: "local", opset_import: ["local": 1]> F (p) => (r) {{ r = local.F(p) }}""",
        domains=["local"],
        one=1,
    )
    facts, v = analyse(model)

    assert facts.shape(v["y"]) is None
    assert facts.shape(v["s60"]) == (1,)
