"""Which nodes become a region, under what name, and why others do not."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from blocks import chain, convolution, encoder, fuse, named, residual
from support import assert_close, normal, op_types, parse, random_feeds, truth

import onnxfuse
from onnxfuse.custom_ops.host.tables import MAX_RANK
from onnxfuse.optimizing import checking
from onnxfuse.patterns import catalog, growth

BIAS = normal(64)
FAMILIES = {
    "BiasActivationAdd": "s = Add({}) a = {act}(s) y = Add({})",
    "BiasAddActivation": "s = Add({}) a = Add({}) y = {act}(a)",
    "BiasActivation": "s = Add({}) y = {act}(s)",
    "AddActivation": "s = Add({}) y = {act}(s)",
    "ActivationAdd": "a = {act}(x) y = Add({})",
}
OPERANDS = {
    "BiasActivationAdd": ["x bias", "a z"],
    "BiasAddActivation": ["x bias", "s z"],
    "BiasActivation": ["x bias"],
    "AddActivation": ["x z"],
    "ActivationAdd": ["a z"],
}
NUMBERS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "zero": 0, "root": 2**0.5}
NUMBERS |= {"slope": 0.7978846, "cubic": 0.044715, "epsilon": 1e-5, "beta": 1.702}
ROTARY = """first, second = Split<axis = -1, num_outputs = 2>(x) n = Neg(second)
    turned = Concat<axis = -1>(n, first) a = Mul(x, bias) b = Mul(turned, z) y = Add(a, b)"""
CELL = """si = Sigmoid(i) sf = Sigmoid(f) tg = Tanh(g) so = Sigmoid(o) kept = Mul(sf, z)
    new = Mul(si, tg) c = Add(kept, new) tc = Tanh(c) y = Mul(so, tc)"""
IDIOMS = {
    "Gelu": "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
    "GeluTanh": """p = Pow(x, three) c = Mul(p, cubic) s = Add(x, c) i = Mul(s, slope) t = Tanh(i)
        a = Add(t, one) h = Mul(x, half) y = Mul(h, a)""",
    "SiLU": "s = Sigmoid(x) y = Mul(s, x)",
    "Swish": "b = Mul(x, beta) s = Sigmoid(b) y = Mul(x, s)",
    "Mish": "s = Softplus(x) t = Tanh(s) y = Mul(x, t)",
    "HardSwish": "a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)",
    "Snake": "a = Mul(bias, x) s = Sin(a) p = Pow(s, two) m = Mul(p, beta) y = Add(x, m)",
    "GatedUnit": "s = Sigmoid(x) y = Mul(z, s)",
    "LSTMCell": f"i = Neg(x) f = Abs(x) g = Sin(x) o = Cos(x) {CELL}",
    "Rotary": ROTARY,
    "LayerNorm": """m = ReduceMean(x, last) c = Sub(x, m) p = Pow(c, two) v = ReduceMean(p, last)
        e = Add(v, epsilon) r = Sqrt(e) y = Div(c, r)""",
    "RMSNorm": """p = Mul(x, x) v = ReduceMean(p, last) e = Add(v, epsilon) r = Sqrt(e)
        i = Reciprocal(r) y = Mul(x, i)""",
}


def block(body, signature="(float[N,96,64] x, float[N,96,64] z) => (float[N,96,64] y)", **more):
    numbers = {name: np.float32(value) for name, value in NUMBERS.items()}
    return named(parse(f"g {signature} {{ {body} }}", bias=BIAS, last=[-1], **numbers, **more))


def reasons(model, op_type, provider="cuda", **options):
    refusals = onnxfuse.optimize(model, check=False, **options).report.refusals
    return " ".join(r.reason for r in refusals if (r.op_type, r.provider) == (op_type, provider))


@pytest.mark.parametrize("activation", ["Relu", "Sigmoid", "Tanh"])
@pytest.mark.parametrize("family", FAMILIES)
def test_families_match_in_every_operand_order(cpu, family, activation):
    orders = (itertools.permutations(pair.split()) for pair in OPERANDS[family])
    for order in itertools.product(*orders):
        model = block(FAMILIES[family].format(*map(", ".join, order), act=activation))
        assert cpu.check(model, fuse(model), N=2) == [family]


def test_bodies_of_one_name_are_numbered_and_scalars_are_parameters(runner):
    parts = [("x", "a", "Relu", "half"), ("ha", "b", "Tanh", "half"), ("hb", "y", "Relu", "six")]
    first, second, third = (chain(*part, skip="z") for part in parts)
    model = block(f"{first} ha = Hardmax(a) {second} hb = Hardmax(b) {third}")
    fused = fuse(model)

    assert op_types(fused)[::2] == ["BiasActivationAdd", "BiasActivationAdd_2", "BiasActivationAdd"]
    assert len(fused.functions) == 2
    runner.check(model, fused, N=2)


def test_every_idiom_has_a_test():
    assert set(IDIOMS) == {pattern.name for pattern in catalog.IDIOMS}


@pytest.mark.parametrize("idiom", IDIOMS)
def test_idioms_are_recognised(runner, idiom):
    model = block(IDIOMS[idiom])
    result = onnxfuse.optimize(model, check=False)
    (region,) = (region for region in result.report.regions if not region.is_nested)

    assert region.idioms[0] == idiom
    assert idiom in str(result.report)
    if runner.target.provider in region.providers:
        runner.check(model, result, N=2)


def test_a_lone_op_that_cuda_lacks_is_taken_from_the_host(emulated):
    model = block("y = Sinh(x)")

    assert emulated.check(model, fuse(model), N=2) == ["FusedSinh"]
    assert "alone it gains nothing" in reasons(block("y = Tanh(x)"), "Tanh")


def test_a_pixel_shuffle_is_a_region_on_the_cpu(cpu):
    body = (
        "u = Reshape(x, parts)  t = Transpose<perm = [0, 1, 4, 2, 5, 3]>(u)  y = Reshape(t, whole)"
    )
    signature = "(float[N,12,40,50] x) => (float[N,3,80,100] y)"
    model = block(body, signature, parts=[0, 3, 2, 2, 40, 50], whole=[0, 3, 80, 100])

    assert cpu.check(model, fuse(model), N=2) == ["FusedTranspose"]


def test_a_long_chain_is_cut_at_the_limit(cpu):
    body = "".join(chain(f"v{n}", f"v{n + 1}", "Tanh", skip="z") for n in range(60))
    model = block(f"v0 = Neg(x) {body} y = Neg(v60)")
    fused = fuse(model)

    assert len(fused.graph.node) == 3
    assert max(len(function.node) for function in fused.functions) == growth.MOST_STEPS
    cpu.check(model, fused, N=1)


def test_operands_and_outputs_are_limited(cpu):
    inputs = ", ".join(f"float[96,64] x{n}" for n in range(41))
    outputs = ", ".join(f"float[96,64] s{n}" for n in range(30, 41))
    body = "".join(f" s{n + 1} = Add(s{n}, x{n + 1})" for n in range(40))
    model = parse(f"g ({inputs}) => ({outputs}) {{ s0 = Neg(x0) {body} }}")
    fused = fuse(model)

    assert all(len(f.input) + len(f.output) <= growth.MOST_OPERANDS for f in fused.functions)
    assert all(len(f.output) <= growth.MOST_OUTPUTS for f in fused.functions)
    cpu.check(model, fused)


def test_repeated_regions_choose_for_the_cpu_alike(cpu):
    tail = "c{0} = Conv(v{0}, w, b) e{0} = Erf(c{0}) s{0} = Sin(e{0}) v{1} = Mul(s{0}, e{0}) "
    body = "".join(tail.format(n, n + 1) for n in range(4))
    text = f"g (float[2,8,32,32] v0) => (float[2,8,32,32] v4) {{ {body} }}"
    model = parse(text, w=normal(8, 8, 1, 1) / 3, b=normal(8))
    result = onnxfuse.optimize(model, check=False)
    (inner,) = (region.name for region in result.report.regions if region.is_nested)

    assert cpu.check(model, result).count(inner) == 4
    assert op_types(ir.to_proto(onnxfuse.unfuse(result))) == op_types(model)


@pytest.mark.parametrize(
    ("body", "op_type", "reason"),
    [
        ("y = Relu(x)", "Relu", "alone it gains nothing"),
        ("s = Softmax<axis = 1>(x) y = Add(s, z)", "Softmax", "last"),
        ("t = Cast<to = 8>(x) f = Cast<to = 1>(t) y = Add(f, z)", "Cast", "string"),
        ("a = Neg(x) h = Hardmax(a) y = Add(a, h)", "Neg", "stands between them"),
        (
            "t = Transpose<perm = [0, 2, 1]>(x) p = MatMul(t, z) y = MatMul(x, p)",
            "Transpose",
            "folds",
        ),
    ],
)
def test_a_refusal_has_a_reason(body, op_type, reason):
    assert reason in reasons(block(body), op_type)


def test_a_rank_past_the_limit_stays_unfused():
    shape = ",".join("1" * (MAX_RANK + 1))
    model = block("a = Neg(x) y = Add(a, x)", f"(float[{shape}] x) => (float[{shape}] y)")
    assert "dimensions" in reasons(model, "Add")


@pytest.mark.parametrize(
    ("product", "shape", "weight"),
    [
        ("Conv", "2,8,16,16", (8, 8, 1, 1)),
        ("ConvTranspose", "2,8,64", (8, 8, 1)),
        ("Gemm", "96,8", (8, 8)),
    ],
)
def test_a_bias_moves_into_the_region_after_it(runner, product, shape, weight):
    body = f"p = {product}(x, w, b) e = Erf(p) s = Sin(e) y = Add(s, x)"
    signature = f"(float[{shape}] x) => (float[{shape}] y)"
    model = block(body, signature, w=normal(*weight) / 3, b=normal(8))
    fused = fuse(model)

    assert [len(node.input) for node in fused.graph.node] == [2, 3]
    assert len(fuse(model, skip=["biases"]).graph.node[0].input) == 3
    runner.check(model, fused)


def test_the_cpu_keeps_its_own_conv_fusion(tmp_path):
    body = "c = Conv(x, w, b) r = Relu(c) d = Conv(r, w, b) s = Add(d, r) y = Relu(s)"
    signature = "(float[1,32,16,16] x) => (float[1,32,16,16] y)"
    model = block(body, signature, w=normal(32, 32, 1, 1) / 6, b=normal(32))

    def optimised(source):
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        assert not onnxfuse.InferenceSession(source, options, ["CPUExecutionProvider"]).regions
        return op_types(onnx.load(options.optimized_model_filepath))

    assert op_types(fuse(model)) == ["Conv", "BiasActivation", "Conv", "BiasAddActivation"]
    assert optimised(fuse(model)) == optimised(model)
    assert "Conv" in reasons(model, "Relu", "cpu")


def test_each_provider_runs_the_outermost_region_that_pays(runner):
    model = convolution()
    result = onnxfuse.optimize(model, check=False)
    outer, inner = sorted(result.report.regions, key=lambda region: region.is_nested)
    ran = runner.check(model, result, N=2)

    assert (outer.providers, inner.providers) == (("cuda",), ("cpu",))
    assert {outer.name, inner.name} & set(ran) == {(inner if runner.name == "cpu" else outer).name}
    assert "Add" not in ran


ONE_KERNEL = {
    "rotary": block(ROTARY, "(float[N,4,S,64] x, float[S,64] z) => (float[N,4,S,64] y)"),
    "gated unit": block(
        "a, b = Split<axis = -1, num_outputs = 2>(x) s = Sigmoid(a) m = Mul(a, s) y = Mul(m, b)",
        "(float[N,S,128] x) => (float[N,S,64] y)",
    ),
    "LSTM cell": block(
        f"gates = Add(x, bias) i, f, g, o = Split<axis = 1, num_outputs = 4>(gates) {CELL}",
        "(float[N,64] x, float[N,16] z) => (float[N,16] y, float[N,16] c)",
    ),
    "head split": block(
        "a = Add(x, bias) r = Reshape(a, heads) y = Transpose<perm = [0, 2, 1, 3]>(r)",
        "(float[N,S,64] x) => (float[N,4,S,16] y)",
        heads=[0, 0, 4, 16],
    ),
    "bias, residual and norm": block(
        "a = Add(x, bias) sum = Add(a, z) y = LayerNormalization(sum, bias, bias)",
        "(float[N,S,64] x, float[N,S,64] z) => (float[N,S,64] y, float[N,S,64] sum)",
    ),
    "scale, mask and softmax": block(
        "s = Mul(x, half) m = Add(s, z) y = Softmax(m)",
        "(float[N,4,S,S] x, float[N,1,1,S] z) => (float[N,4,S,S] y)",
    ),
    "group norm": block(
        """g = Reshape(x, groups) n = InstanceNormalization(g, ones, zeros) shape = Shape(x)
        r = Reshape(n, shape) s = Mul(r, gain) a = Add(s, gain) t = Sigmoid(a) y = Mul(a, t)""",
        "(float[3,16,8,8] x) => (float[3,16,8,8] y)",
        groups=[0, 4, -1],
        ones=np.ones(4, np.float32),
        zeros=np.zeros(4, np.float32),
        gain=normal(16, 1, 1),
    ),
    "siblings": block(
        "a = Tanh(x) y = Neg(a) b = Erf(x) w = Abs(b)",
        "(float[N,S,64] x) => (float[N,S,64] y, float[N,S,64] w)",
    ),
    "quantised add": block(
        """a = DequantizeLinear(x, half, point) b = DequantizeLinear(z, two, point)
        s = Add(a, b) r = Relu(s) y = QuantizeLinear(r, two, point)""",
        "(int8[N,S,64] x, int8[N,S,64] z) => (int8[N,S,64] y)",
        point=np.int8(3),
    ),
    "rotary queries and keys, with the keys' heads repeated": block(
        """q, k = Split<axis = 1>(x, heads)"""
        + "".join(
            f""" {v}0 = Slice({v}, start, middle, last)  {v}1 = Slice({v}, middle, end, last)
            {v}2 = Neg({v}1)  {v}3 = Concat<axis = -1>({v}2, {v}0)
            {v}4 = Mul({v}, c)  {v}5 = Mul({v}3, s)  {out} = Add({v}4, {v}5)"""
            for v, out in (("q", "y"), ("k", "turned"))
        )
        + " z = Expand(turned, twice)",
        "(float[N,5,S,64] x, float[S,64] c, float[S,64] s) => (float[] y, float[] z)",
        heads=[4, 1],
        start=[0],
        middle=[32],
        end=[64],
        twice=[2, 1, 1],
    ),
    "an op that ONNX Runtime lacks on CUDA": block(
        "y = Atan(x)", "(float[N,S] x) => (float[N,S] y)"
    ),
}


@pytest.mark.parametrize("kind", ONE_KERNEL)
def test_one_kernel(runner, kind):
    model = ONE_KERNEL[kind]
    result = onnxfuse.optimize(model, check=False)
    (node,) = result.model.graph
    launches = getattr(runner.target.gpus, "launch_count", None)
    before = launches() if launches else 0
    if runner.name == "cpu" and not runner.session(result).regions:
        feeds = random_feeds(model, N=3, S=10)
        assert_close(runner.session(result).run(None, feeds), truth(model, feeds))
        return

    ran = runner.check(model, result, N=3, S=10)

    assert runner.name == "cpu" or ran == [node.op_type]
    assert not launches or launches() - before == 2  # in the two runs


@pytest.mark.parametrize("is_read_later", [False, True])
def test_an_input_buffer_is_reused_only_after_its_last_reader(runner, is_read_later):
    other = "p" if is_read_later else "x"
    body = f"p = MatMul(x, w) {chain('p', 'a', skip='z')} q = MatMul(a, w) y = Sub(q, {other})"
    model = block(body, w=normal(64, 64) / 64)
    feeds = random_feeds(model, N=2)
    runner.check(model, fuse(model), feeds, feeds)
    assert_close(list(feeds.values()), list(random_feeds(model, N=2).values()))


@pytest.mark.parametrize(("other", "is_reused"), [("x", True), ("p", False)])
def test_a_region_writes_over_an_input_that_is_no_longer_needed(cpu, other, is_reused):
    addresses = []

    @onnxfuse.custom_op("my", "Look", shape="x")
    def look(x, *, out):
        addresses.extend([x.ctypes.data, out.ctypes.data])
        out[...] = x

    body = f"p = my.Look(x) {chain('p', 'a')} q = my.Look(a) y = Sub(q, {other})"
    # ONNX Runtime reuses a buffer only where it knows both shapes.
    text = f"g (float[3,64] x) => (float[3,64] y) <float[3,64] p, float[3,64] a> {{ {body} }}"
    fused = fuse(parse(text, domains=["my"], bias=BIAS), custom_ops=[look])
    session, x = cpu.session(fused, custom_ops=[look]), normal(3, 64)

    (y,) = session.run(None, {"x": x})

    _, before, after, _ = addresses
    assert onnxfuse.running_regions(session) == ("BiasActivationAdd",)
    assert (before == after) == is_reused
    assert_close([y], [np.maximum(x + BIAS, 0)])


def test_a_region_is_checked_by_default():
    report = onnxfuse.optimize(residual()).report
    assert "cpu" in report.checked_on
    assert [region.is_checked for region in report.regions] == [True]
    assert not report.bugs


def test_a_wrong_kernel_stays_unfused_and_is_reported(monkeypatch):
    build = checking.build_library

    def miscompile(domain, bodies, target):
        def spoil(body):
            calls = [c._replace(op_type="Cos") if c.op_type == "Sin" else c for c in body.calls]
            return body._replace(calls=tuple(calls))

        return build(domain, {name: spoil(body) for name, body in bodies.items()}, target)

    monkeypatch.setattr(checking, "build_library", miscompile)
    model = convolution()
    result = onnxfuse.optimize(model)

    assert list(result.model_proto.graph.node) == list(model.graph.node)
    assert [t.name for t in result.model_proto.graph.initializer] == ["weight", "bias"]
    assert not result.model.functions
    assert "bug in onnxfuse" in str(result.report)


def test_only_fuses_just_that_pattern(cpu):
    model = block(f"{chain('x', 'a')} e = Erf(a) y = Sin(e)")
    fused = fuse(model, only=["biasactivationadd"])
    assert cpu.check(model, fused, N=1) == ["BiasActivationAdd", "Erf", "Sin"]


def test_a_skipped_patterns_matches_stay():
    model = block(IDIOMS["Mish"])
    assert op_types(fuse(model, skip="Mish")) == op_types(model)
    assert "skipped" in reasons(model, "Tanh", skip=["Mish"])


@pytest.mark.parametrize("name", ["a_sum", "make_a_sum"])
def test_a_kept_node_stays(cpu, name):
    model = block(f"{chain('x', 'a')} y = Sin(a)")
    fused = fuse(model, keep=[name])
    assert fused.graph.node[0] == model.graph.node[0]
    cpu.check(model, fused, N=1)


def test_shapes_fix_an_input(cpu):
    fused = fuse(residual(), shapes={"x": [5, 64]})
    assert [dim.dim_value for dim in fused.graph.input[0].type.tensor_type.shape.dim] == [5, 64]
    cpu.check(residual(), fused, N=5)


@pytest.mark.parametrize(
    "options",
    [{"only": ["nope"]}, {"skip": ["nope"]}, {"keep": ["nope"]}, {"shapes": {"nope": [1]}}],
)
def test_unknown_names_are_refused(options):
    with pytest.raises(onnxfuse.InputError, match="'nope'"):
        fuse(residual(), **options)


def test_ort_ops_save_attention_for_other_loaders(cpu):
    model = encoder()
    fused, feeds = fuse(model, ort_ops=True), random_feeds(model, B=2, S=5)

    assert "MultiHeadAttention" in [n.op_type for f in fused.functions for n in f.node]
    assert fuse(fused, ort_ops=True) == fused
    assert_close(truth(fused, feeds), truth(model, feeds))
    cpu.check(model, fused, feeds)


def test_channels_that_are_joined_for_a_conv_are_fused_only_for_cuda():
    model = parse(
        """g (float[N,16,80,80] a, float[N,16,80,80] b, float[N,16,80,80] c) => (float[] y) {
            s = Add(b, c)  joined = Concat<axis = 1>(a, b, s)  y = Conv(joined, w)
        }""",
        w=normal(8, 48, 1, 1),
    )

    on_cpu, on_cuda = onnxfuse.explain(model, "joined").verdicts

    assert "copies these channels" in on_cpu.reason and on_cuda.region
