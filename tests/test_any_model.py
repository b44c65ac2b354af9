"""Each kind of awkward model is fused, and answers as before."""

import itertools
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from blocks import chain, encoder, fuse, hub_layout, named, residual, save_external
from onnxruntime import quantization
from support import assert_close, normal, op_types, parse, random_feeds, truth

import onnxfuse
from onnxfuse.patterns import merging

X_TO_Y = "g (float[96,64] x) => (float[96,64] y)"
BIAS = normal(64)


def check(runner, model, *feeds, **sizes):
    """Everything that holds for any model. Returns the fused one."""
    before = model.SerializeToString()
    fused = fuse(model)
    feeds = feeds or [random_feeds(model, **sizes)]

    assert model.SerializeToString() == before
    assert fuse(fused).SerializeToString() == fused.SerializeToString()
    assert list(fused.graph.output) == list(model.graph.output)
    assert model.ir_version < 4 or list(fused.graph.input) == list(model.graph.input)
    assert model.opset_import[0] in fused.opset_import
    onnx.checker.check_model(fused)
    runner.check(model, fused, *feeds)
    for feed in feeds:
        assert_close(truth(fused, feed), truth(model, feed))
    return fused


STRUCTURES = {
    "inner values are outputs": f"""
        g (float[96,64] x) => (float[96,64] y, float[96,64] y_active, float[96,64] y_sum) {{
            {chain("x", "y")} }}""",
    "an unfused node reads an inner value": f"""
        g (float[96,64] x) => (float[96,64] y, float[96,64] z) {{
            {chain("x", "y")} z = Hardmax(y_sum) }}""",
    "one node would be a cycle": f"""{X_TO_Y} {{
        {chain("x", "a", "Tanh")} h = Hardmax(a) {chain("a", "y", bias="h", skip="a")} }}""",
    "one tensor in every slot": f"{X_TO_Y} {{ a = Add(x, x) t = Tanh(a) y = Sum(t, x, t) }}",
    "operands that do not commute": f"""{X_TO_Y} {{
        s = Sigmoid(x) e = Exp(bias) d = Div(e, s) p = Pow(s, e) y = Sub(p, d) }}""",
    "the bias enlarges the result": f"""
        g (float[96,1] x, float[3,1,1] z) => (float[3,96,64] y) {{
            {chain("x", "y", skip="z")} }}""",
    "rank 0": f"g (float x, float z) => (float y) {{ {chain('x', 'y', bias='z')} }}",
    "rank 7": f"""g (float[2,3,4,5,2,3,5] x, float[2,1,4,1,2,1,5] z) => (float[2,3,4,5,2,3,5] y) {{
        {chain("x", "y", bias="z")} }}""",
    "empty": f"g (float[0,64] x) => (float[0,64] y) {{ {chain('x', 'y')} }}",
    "Constant nodes": f"""{X_TO_Y} {{
        k = Constant<value_float = 0.3>() n = Constant<value_int = 3>()
        {chain("x", "a", skip="k")} y = Pow(a, n) }}""",
    "a shared initializer": f"""g (float[96,64] x) => (float[96,64] y, float[96] z) {{
        {chain("x", "y")} z = MatMul(x, bias) }}""",
    "names that fusing would choose": f"""{X_TO_Y} {{
        fused_BiasActivationAdd = Hardmax(x) {chain("fused_BiasActivationAdd", "y")} }}""",
}


@pytest.mark.parametrize("kind", STRUCTURES)
def test_structures_and_shapes(runner, kind):
    check(runner, parse(STRUCTURES[kind], bias=BIAS))


def test_a_named_dimension_may_be_one_on_either_side(runner):
    text = f"g (float[N,64] x, float[M,64] z) => (float[K,64] y) {{ {chain('x', 'y', bias='z')} }}"
    model = parse(text)
    check(runner, model, *(random_feeds(model, N=n, M=m) for n, m in ((1, 9), (9, 1), (0, 1))))


def test_unknown_rank(runner):
    text = f"""g (float[96,64] x, int64[R] dims) => (float[96,64] y) {{
        r = Reshape(x, dims) {chain("r", "a", skip="r")} y = Reshape(a, back) }}"""
    feeds = [{"x": normal(96, 64), "dims": np.array(dims)} for dims in ([96, 64], [2, 4, 12, 64])]
    check(runner, parse(text, bias=BIAS, back=[96, 64]), *feeds)


def test_minus_one_and_stale_value_info_are_not_believed(runner):
    model = residual()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    for name in ("y_sum", "y_active", "gone"):
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, [1, 64]))
    check(runner, model, {"x": normal(5, 64)}, {"x": normal(96, 64)})


def test_a_default_may_be_overridden(runner):
    text = f"""g (float[96,64] x, float[64] bias, float gain) => (float[96,64] y) {{
        {chain("x", "a")} y = Mul(a, gain) }}"""
    model, x = parse(text, bias=BIAS, gain=np.float32(1)), {"x": normal(96, 64)}
    check(runner, model, x, x | {"bias": -BIAS, "gain": np.array(-2.5, np.float32)})


def test_constants_near_zero_and_one_are_kept(runner):
    text = f"{X_TO_Y} {{ a = Abs(x) b = Add(a, tiny) c = Div(x, b) y = Mul(c, almost) }}"
    model = parse(text, tiny=np.float32(1e-10), almost=np.float32(1.0000002))
    feeds = {"x": normal(96, 64) * np.float32(1e-10)}
    np.testing.assert_array_equal(runner.run(fuse(model), feeds), truth(model, feeds))


def test_branches_are_fused_and_keep_what_they_capture(runner):
    text = f"""g (float[96,64] x, bool flag) => (float[96,64] a, float[96,64] y) {{
        {chain("x", "a")}
        y = If(flag) <
            then_branch = t () => (float[96,64] b) {{ {chain("a_sum", "b", "Tanh")} }},
            else_branch = e () => (float[96,64] c) {{ {chain("a_active", "c", "Sigmoid")} }}>
    }}"""
    feeds = [{"x": normal(96, 64), "flag": np.array(flag)} for flag in (True, False)]
    fused = check(runner, parse(text, bias=BIAS), *feeds)
    assert [len(branch.g.node) for branch in fused.graph.node[-1].attribute] == [1, 1]


def test_a_loop_is_fused_and_may_not_run(runner):
    text = f"""g (float[96,64] x, int64 trips) => (float[96,64] y) {{
        {chain("x", "a")}
        y = Loop(trips, yes, a) <body = b (int64 i, bool go, float[96,64] s)
            => (bool on, float[96,64] n) {{
                on = Identity(go) {chain("s", "n", "Tanh", skip="a_sum")} }}>
    }}"""
    feeds = [{"x": normal(96, 64), "trips": np.array(trips)} for trips in (3, 0)]
    fused = check(runner, parse(text, bias=BIAS, yes=True), *feeds)
    assert "Tanh" not in [node.op_type for node in fused.graph.node[-1].attribute[0].g.node]


def test_a_scan_is_fused(runner):
    text = f"""g (float[96,64] x, float[N,96,64] steps) => (float[96,64] y) {{
        y = Scan(x, steps) <num_scan_inputs = 1, body = b (float[96,64] s, float[96,64] item)
            => (float[96,64] n) {{ {chain("s", "n", "Tanh", bias="item")} }}>
    }}"""
    check(runner, parse(text), N=3)


def with_function(first, second, signature="<slope>", dtype="float"):
    text = f"""g (float[96,64] x, {dtype}[96,64] z) => (float[96,64] y, {dtype}[96,64] w) {{
        y = mine.Outer{first}(x)  w = mine.Outer{second}(z)
    }}
    <domain: "mine", opset_import: ["": 18, "mine": 1]>
    Outer {signature} (a) => (b) {{ b = mine.Inner<leak: float = @slope>(a) }}
    <domain: "mine", opset_import: ["": 18]>
    Inner <leak> (a) => (b) {{ s = Add(a, a) r = LeakyRelu<alpha: float = @leak>(s) b = Add(r, a) }}
    """
    return parse(text, domains=["mine"])


@pytest.mark.parametrize(
    "calls",
    [("<slope = 0.3>", "<slope = 0.3>"), ("", ""), ("", "<slope = 0.3>", "<slope: float = 0.3>")],
)
def test_a_function_is_fused_where_its_callers_agree(runner, calls):
    fused = check(runner, with_function(*calls))
    assert [len(f.node) for f in fused.functions if f.name == "Inner"] == [1]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (with_function("<slope = 0.3>", "<slope = 0.5>"), "do not agree on its attribute 'alpha'"),
        (with_function("<slope = 0.3>", ""), "do not agree on its attribute 'alpha'"),
        (with_function("", "", dtype="float16"), "is unknown"),
    ],
    ids=["values", "left out", "types"],
)
def test_a_function_stays_general_where_its_callers_differ(cpu, model, reason):
    result, feeds = onnxfuse.optimize(model), random_feeds(model)
    assert any(r.op_type == "LeakyRelu" and reason in r.reason for r in result.report.refusals)
    assert_close(cpu.session(result).run(None, feeds), truth(model, feeds))


def test_an_unfused_node_keeps_its_reference():
    model = with_function("<slope = 0.3>", "<slope = 0.3>")
    (inner,) = (f for f in fuse(model, keep=["r"]).functions if f.name == "Inner")
    assert inner.node[1].attribute[0].ref_attr_name == "leak"


@pytest.mark.parametrize(
    ("opset", "ir_version", "activation"),
    [
        (7, 4, "Clip<max = 0.25>"),
        (11, 6, "Clip"),
        (13, 7, "Elu<alpha = 0.4>"),
        (18, 8, "Mish"),
        (23, 11, 'Gelu<approximate = "tanh">'),
    ],
)
def test_opsets(runner, opset, ir_version, activation):
    text = f"{X_TO_Y} {{ {chain('x', 'y', activation)} }}"
    assert len(check(runner, parse(text, opset, ir_version, bias=BIAS)).graph.node) == 1


def test_ir_3_initializers_do_not_become_overridable(runner):
    text = f"g (float[96,64] x, float[64] bias) => (float[96,64] y) {{ {chain('x', 'y')} }}"
    fused = check(runner, parse(text, 8, 3, bias=BIAS))
    assert [value.name for value in fused.graph.input] == ["x"]


def two_chains(middle="Hardmax", **options):
    text = f"{X_TO_Y} {{ {chain('x', 'a')} h = {middle}(a) {chain('h', 'y', 'Tanh')} }}"
    return parse(text, bias=BIAS, **options)


def test_unsorted_nodes(runner):
    model = two_chains()
    model.graph.node.reverse()
    check(runner, model)


@pytest.mark.parametrize("name", ["", "layer", '*/ "%s" {0} \\\n#define größe'])
def test_nodes_may_all_have_one_name(runner, name):
    model, original = two_chains(), two_chains()
    for node in model.graph.node:
        node.name = name
    fused = fuse(model)
    assert fused.graph.node[1].name == name
    runner.check(original, fused)


def test_a_node_of_an_unknown_domain_is_kept():
    model = named(two_chains('vendor.Warp<mode = "edge">', domains=["vendor"]))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", 1, None))
    fused = fuse(model)
    assert len(fused.graph.node) == 3
    assert fused.graph.node[1] == model.graph.node[3]


def test_metadata_is_kept():
    model = named(two_chains())
    model.producer_name, model.model_version, model.domain = "exporter", 7, "example"
    for part in (model, model.graph, *model.graph.input, *model.graph.output, model.graph.node[3]):
        part.doc_string = "Notes"
        part.metadata_props.add(key="labels", value="café")
    fused = fuse(model)

    assert fused.graph.node[1] == model.graph.node[3]
    for each in (model, fused):
        del each.functions[:], each.opset_import[:], each.graph.node[:], each.graph.value_info[:]
    assert fused == model


def test_leading_preprocessing_stays_visible(runner):
    text = """g (float[N,3,32,32] x) => (float[N,3,32,32] y) {
        centred = Sub(x, mean) scaled = Mul(centred, gain) t = Tanh(scaled) y = Add(t, scaled) }"""
    model = named(parse(text, mean=np.float32(127.5), gain=np.float32(1 / 128)))
    assert check(runner, model, N=2).graph.node[:2] == model.graph.node[:2]


def test_random_nodes_are_neither_merged_nor_frozen(runner):
    text = f"""{X_TO_Y} {{
        a = RandomUniformLike(x) b = RandomUniformLike(x) d = Sub(a, b) y = Abs(d) }}"""
    feeds = {"x": normal(96, 64)}
    ((first,), (second,)), _ = runner.profile(fuse(parse(text)), feeds, feeds)
    assert first.mean() == pytest.approx(1 / 3, abs=0.02)
    assert not np.array_equal(first, second)


def test_special_values_keep_their_places(runner):
    specials = np.array([np.nan, np.inf, -np.inf, 0, 1e-45, -1e-39, 3e38, 1], np.float32)
    text = (
        "g (float[8,1] x, float[8] z) => (float[8,8] y) { m = Max(x, z) r = Relu(m) y = Mul(r, z) }"
    )
    check(runner, parse(text), {"x": specials[:, None], "z": specials})


def test_integers_keep_their_low_bits_and_casts_round(runner):
    text = """g (int64[96,64] x, float[96,64] z) => (int64[96,64] y, float[96,64] w) {
        a = Add(x, large) d = Div(a, divisor) y = Neg(d)
        i = Cast<to = 6>(z) f = Cast<to = 1>(i) w = Sub(f, z) }"""
    check(runner, parse(text, large=2**53 + 1, divisor=-3))


def dense():
    text = f"""g (float[N,64] x) => (float[N,64] y) {{
        p = MatMul(x, weight) {chain("p", "a", "Relu")} q = MatMul(a, weight)
        e = Erf(q) s = Sin(e) y = Mul(s, e) }}"""
    return named(parse(text, weight=normal(64, 64) / 8, bias=BIAS))


def test_a_model_that_onnx_runtime_has_optimised(runner, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    ort.InferenceSession(dense().SerializeToString(), options, ["CPUExecutionProvider"])
    model = onnx.load(tmp_path / "optimised.onnx")

    assert "FusedGemm" in op_types(model)
    runner.check(model, fuse(model), N=32)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_model_keeps_its_integer_products(cpu, tmp_path, form):
    path, feeds = tmp_path / "quantised.onnx", {"x": normal(32, 64)}
    if form == "dynamic":
        quantization.quantize_dynamic(dense(), path)
    else:
        batches = iter([feeds])
        reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
        quantization.quantize_static(
            dense(), path, reader, quantization.QuantFormat[form], ["MatMul"]
        )
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    expected = ort.InferenceSession(path, options, cpu.providers).run(None, feeds)
    before = op_types(onnx.load(options.optimized_model_filepath))

    (outputs,), ran = cpu.profile(fuse(path), feeds)

    assert sorted(op for op in ran if "MatMul" in op) == sorted(o for o in before if "MatMul" in o)
    assert_close(outputs, expected)


@pytest.mark.parametrize("is_linked", [False, True])
def test_external_weights_with_attention(runner, tmp_path, is_linked):
    model, source, output = encoder(), tmp_path / "source", tmp_path / "größe 2"
    save_external(model, source)
    source = hub_layout(source, tmp_path / "hub") if is_linked else source
    output.mkdir()
    onnxfuse.optimize(source / "model.onnx", check=False).save(output / "fused.onnx")
    output = hub_layout(output, tmp_path / "second hub") if is_linked else output
    feeds = random_feeds(model, B=2, S=5)

    assert_close(runner.session(source / "model.onnx").run(None, feeds), truth(model, feeds))
    ran = runner.check(model, output / "fused.onnx", feeds)

    assert is_linked or runner.name == "cpu" or "MultiHeadAttention" in ran
    assert sorted(file.name for file in output.iterdir()) == ["fused.onnx", "fused.onnx_data"]


def test_a_model_composed_of_fused_models(runner):
    def composed(first, second):
        first = onnx.compose.add_prefix(first, "first_", rename_functions=False)
        return onnx.compose.merge_models(first, second, [("first_y", "x")])

    parts = residual(), parse("g (float[N,64] x) => (float[N,64] y) { e = Erf(x) y = Sin(e) }")
    fused = composed(*map(fuse, parts))
    assert len({function.domain for function in fused.functions}) == 2
    runner.check(composed(*parts), fuse(fused, ort_ops=True), N=32)


@pytest.mark.parametrize(
    "around",
    [
        "e = Exp(x)  s = Sin(e)  w = Trilu(s)  {}  u = Tanh(e)  y = Trilu(u)",
        "g = MatMul(x, gate)  {}  u = MatMul(x, up)  w = Trilu(u)  m = Mul(g, u)  y = Add(m, x)",
    ],
)
def test_a_value_moves_above_a_branch_that_has_one_of_its_name(runner, around):
    branch = """z = If(c) <then_branch = t () => (float[96,64] u) { u = Neg(x) },
        else_branch = f () => (float[96,64] z) { z = Abs(x) }>"""
    outputs = ", ".join(f"float[96,64] {name}" for name in "wyz")
    text = f"g (float[96,64] x, bool c) => ({outputs}) {{ {around.format(branch)} }}"
    model = parse(text, gate=normal(64, 64) / 8, up=normal(64, 64, seed=1) / 8)
    onnx.checker.check_model(model)

    (holder,) = (node for node in check(runner, model).graph.node if node.op_type == "If")

    assert [branch.g.output[0].name for branch in holder.attribute] == ["u_2", "z"]


@pytest.mark.parametrize(
    "rest",
    [
        "late = Identity(x)  twin = MatMul(late, copy)  z = Trilu(twin)",
        "rows = Shape<end = 1>(y)  size = Concat<axis = 0>(width, rows)  z = Tile(one, size)",
    ],
)
def test_no_later_node_reads_a_product_that_was_merged(cpu, rest):
    model = parse(
        f"""g (float[N,S] sparse) => (float[P,4] y, float[Q,R] z) {{
        places = NonZero(sparse)  columns = Cast<to = 1>(places)  x = Transpose(columns)
        g = MatMul(x, gate)  dims = Shape(g)  width = Gather(dims, last)  s = Sigmoid(g)
        same = Identity(x)  u = MatMul(same, up)  y = Mul(s, u)  {rest}
    }}""",
        gate=normal(2, 4),
        copy=normal(2, 4),
        up=normal(2, 4, seed=1),
        one=normal(1, 1),
        last=[1],
    )
    check(cpu, model, N=3, S=2)


def test_large_projections_are_not_merged_in_memory(monkeypatch):
    assert op_types(fuse(encoder())).count("MatMul") == 2
    monkeypatch.setattr(merging, "MAX_MERGED_BYTES", 3 * 16 * 16 * 4 - 1)
    assert op_types(fuse(encoder())).count("MatMul") == 4


def test_the_callers_ir_model_is_unchanged():
    model = ir.from_proto(encoder())
    before = ir.to_proto(model)
    assert fuse(model).functions
    assert ir.to_proto(model) == before


def test_other_processes_write_the_same_bytes(tmp_path):
    onnx.save(encoder(), tmp_path / "model.onnx")
    command = [sys.executable, "-m", "onnxfuse", "optimize", "model.onnx", "--no-check", "-o"]
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([*command, seed], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_planning_takes_a_fixed_number_of_calls_for_each_node():
    def calls(blocks):
        body = "".join(chain(f"v{n}", f"v{n + 1}", skip="v0") for n in range(blocks))
        text = f"g (float[N,64] v0) => (float[N,64] v{blocks}) {{ {body} }}"
        model, count = parse(text, bias=BIAS), itertools.count()
        sys.setprofile(lambda *_: next(count))
        try:
            fuse(model)
        finally:
            sys.setprofile(None)
        return next(count)

    assert calls(400) < 4.5 * calls(100)
