import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from blocks import fuse
from support import assert_close, normal, op_types, parse, random_feeds, truth

import onnxfuse
from onnxfuse.patterns.attention import swap_attention

CACHED = """float[B,6,S,8] q, float[B,2,S,8] new, float[B,2,P,8] old_keys,
    float[B,2,P,8] old_values, float[S,T] mask"""
APPEND = "keys = Concat<axis = 2>(old_keys, new)  values = Concat<axis = 2>(old_values, new)"
ATTEND = """turned = Transpose<perm = [0, 1, 3, 2]>(k)  scaled = Mul(turned, scale)
    s = MatMul(q, scaled)  m = Add(s, mask)  p = Softmax<axis = 3>(m)  y = MatMul(p, v)"""
STEP = {"B": 2, "S": 3, "P": 4, "T": 7}


def repeat(x, y, copy="Expand", axis=1):
    """The text of three copies of each head."""
    return f"""{y}_size = Shape({x})  {y}_target = Mul({y}_size, times{axis})
        {y}_parted = Unsqueeze({x}, after{axis})  {y}_copied = {copy}({y}_parted, copies{axis})
        {y} = Reshape({y}_copied, {y}_target)  """


REPEAT = repeat("keys", "k") + repeat("values", "v")
STRETCH = "".join(
    f"""{y}_parted = Unsqueeze({x}, after1)  {y}_copied = Expand({y}_parted, wide)
    {y} = Reshape<allowzero = 1>({y}_copied, joined)  """
    for x, y in (("keys", "k"), ("values", "v"))
)


def model_of(inputs, body, dtype=np.float32, opset=18, outputs="float[] y", **more):
    text = f"g ({inputs}) => ({outputs}) {{ {body} }}"
    text = text.replace("float[", "float16[") if dtype == np.float16 else text
    lists = {"times1": [1, 3, 1, 1], "after1": [2], "copies1": [1, 1, 3, 1, 1]}
    lists |= {"times2": [1, 1, 3, 1], "after2": [3], "copies2": [1, 1, 1, 3, 1]}
    return parse(text, opset, scale=np.asarray(0.35, dtype), **lists | more)


def copies_in(fused):
    return [n.op_type for n in onnxfuse.unfuse(fused).graph if n.op_type in ("Expand", "Tile")]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("copy", ["Expand", "Tile"])
def test_a_cache_is_not_copied_for_each_head(runner, copy, dtype):
    repeats = repeat("keys", "k", copy) + repeat("values", "v", copy)
    model = model_of(CACHED, f"{APPEND} {repeats} {ATTEND}", dtype)
    sizes = [STEP, {"B": 1, "S": 1, "P": 40, "T": 41}, {"B": 1, "S": 5, "P": 0, "T": 5}]

    result = fuse(model)

    assert "Attention" in op_types(result)
    assert not copies_in(result)
    assert not any(map(swap_attention, result.functions))
    runner.check(model, result, *(random_feeds(model, **given) for given in sizes))


@pytest.mark.parametrize("sizes", [{"B": 0}, {"S": 0, "T": 4}])
def test_empty_steps(cpu, sizes):
    model = model_of(CACHED, f"{APPEND} {REPEAT} {ATTEND}")
    feeds = random_feeds(model, **STEP | sizes)

    assert_close(cpu.session(fuse(model)).run(None, feeds), truth(model, feeds))


def test_a_mask_may_stretch_one_query(runner):
    model = model_of(CACHED.replace("[S,T]", "[R,T]"), f"{APPEND} {REPEAT} {ATTEND}")

    runner.check(model, fuse(model), **STEP | {"S": 1, "R": 3, "T": 5})


def test_capped_scores_as_in_gemma_2(runner):
    capped = "d = Div(s, limit)  t = Tanh(d)  c = Mul(t, limit)  m = Add(c, mask)"
    body = f"{APPEND} {REPEAT} {ATTEND.replace('m = Add(s, mask)', capped)}"
    model = model_of(CACHED, body, limit=np.float32(2))

    result = fuse(model)

    assert not copies_in(result)
    runner.check(model, result, **STEP)


def test_heads_may_be_repeated_before_they_are_turned(runner):
    repeats = repeat("x", "k4", axis=2) + repeat("z", "v4", axis=2)
    turns = "k = Transpose<perm = [0, 2, 1, 3]>(k4)  v = Transpose<perm = [0, 2, 1, 3]>(v4)"
    model = model_of(
        "float[B,6,S,8] q, float[B,T,2,8] x, float[B,T,2,8] z, float[B,6,S,T] mask",
        f"{repeats} {turns} {ATTEND}",
    )

    result = fuse(model)

    assert not copies_in(result)
    runner.check(model, result, **STEP)


def test_a_repeat_is_not_kept_for_the_width_of_the_mask(runner):
    """Optimum's exports cut the mask to the length of the repeated keys."""
    cut = "width = Shape<start = 2, end = 3>(k)  mask = Slice(wide, zero, width, one)"
    model = model_of(
        CACHED.replace("mask", "wide"),
        f"{APPEND} {REPEAT} {cut} {ATTEND} size = Shape(v)",
        outputs="float[] y, int64[4] size",
        zero=[0],
        one=[1],
    )

    result = fuse(model)

    assert not copies_in(result)
    runner.check(model, result, **STEP | {"T": 12})


def test_a_repeat_that_is_an_output_stays_one(runner):
    model = model_of(CACHED, f"{APPEND} {REPEAT} {ATTEND}", outputs="float[] y, float[] k")

    result = fuse(model)

    assert copies_in(result) == ["Expand"]
    runner.check(model, result, **STEP)


def test_a_kept_repeat_stays():
    model = model_of(CACHED, f"{APPEND} {REPEAT} {ATTEND}")

    assert len(copies_in(fuse(model, keep=["k_copied"]))) == 2


@pytest.mark.parametrize(("rows", "is_swapped"), [("1", False), ("S", True)])
def test_ort_s_op_keeps_its_copies_for_more_than_one_query(cpu, rows, is_swapped):
    model = model_of(
        f"float[B,6,{rows},8] q, float[B,2,T,8] keys, float[B,2,T,8] values",
        REPEAT + ATTEND.replace("Add(s, mask)", "Identity(s)"),
    )
    optimized, feeds = onnxfuse.optimize(model), random_feeds(model, **STEP)
    result = optimized.model_proto

    assert bool(copies_in(result)) == any(map(swap_attention, result.functions)) == is_swapped
    assert ("ORT's op" in str(optimized.report)) == is_swapped
    assert_close(cpu.session(result).run(None, feeds), truth(model, feeds))


def test_heads_that_take_turns_are_no_groups(runner):
    """Copies of the whole, so that the query's heads 0, 2 and 4 share a key."""
    model = model_of(CACHED, f"{APPEND} {REPEAT} {ATTEND}", after1=[1], copies1=[1, 3, 1, 1, 1])

    result = fuse(model)

    assert len(copies_in(result)) == 2
    runner.check(model, result, **STEP)


@pytest.mark.parametrize(("source", "copies"), [("q", 0), ("other", 2)])
def test_a_repeat_may_stretch_the_batch_against_its_name(runner, source, copies):
    model = model_of(
        """float[B,6,3,8] q, float[B,2,7,8] keys, float[B,2,7,8] values, float[3,7] mask,
        float[B] other""",
        f"""batch = Shape<end = 1>({source})  wide = Concat<axis = 0>(batch, parts)
        joined = Concat<axis = 0>(batch, whole) {STRETCH} {ATTEND}""",
        parts=[2, 3, 7, 8],
        whole=[6, 7, 8],
    )
    feeds = random_feeds(model, B=1)
    feeds[source] = normal(4, *feeds[source].shape[1:])

    result = fuse(model)

    assert len(copies_in(result)) == copies
    runner.check(model, result, feeds)


@pytest.mark.parametrize("opset", [13, 18])
def test_layers_share_their_targets_and_verify_sees_them(opset):
    second = re.sub(r"\b(turned|scaled|[smpkv])\b", r"\g<1>2", ATTEND).replace("(q,", "(h,")
    swapped = repeat("values", "k2") + repeat("keys", "v2")
    body = f"{APPEND} {REPEAT} {ATTEND.replace('y =', 'h =')} {swapped} {second}"
    model = model_of(CACHED.replace("[S,T]", "[T]"), body, opset=opset)
    model.graph.output[0].type.tensor_type.shape.dim.extend([onnx.TensorShapeProto.Dimension()] * 4)
    result, feeds = fuse(model), random_feeds(model, **STEP)

    onnx.checker.check_model(result, full_check=True)
    assert op_types(result).count("Attention") == 2
    assert op_types(result).count("Shape") == 1
    assert not copies_in(result)
    assert onnxfuse.verify(model, result, inputs=feeds, provider="cpu")
    assert onnxfuse.verify(
        model, ir.to_proto(onnxfuse.unfuse(result)), inputs=feeds, provider="cpu"
    )


def test_ort_s_product_turns_and_scales_a_cache_in_place(runner):
    model = model_of(
        "float[B,2,S,8] q, float[B,2,T,8] k, float[B,2,T,8] v, float[S,T] mask", ATTEND
    )

    ran = runner.check(model, fuse(model), **STEP)

    assert sorted(ran) == ["AddSoftmax", "FusedMatMul", "MatMul"]


@pytest.mark.parametrize("scaling", ["Mul(scale, given)", "Div(given, scale)"])
def test_ort_s_product_takes_in_the_scale_of_grouped_queries(runner, scaling):
    model = model_of(CACHED.replace(" q,", " given,"), f"q = {scaling} {APPEND} {REPEAT} {ATTEND}")

    ran = runner.check(model, fuse(model), **STEP)

    assert "Div" not in ran and ran.count("Mul") == 1  # The one that makes a target.


def test_one_cache_may_give_the_length_of_all_as_in_torch_s_exports(runner):
    model = model_of(
        CACHED,
        f"""batch = Shape<end = 1>(q)  rows = Shape<start = 2, end = 3>(q)
        past = Shape<start = 2, end = 3>(old_values)  length = Add(past, rows)
        wide = Concat<axis = 0>(batch, parts, length, depth)
        joined = Concat<axis = 0>(batch, whole, length, depth) {APPEND} {STRETCH} {ATTEND}""",
        parts=[2, 3],
        whole=[6],
        depth=[8],
    )

    result = fuse(model)

    assert not copies_in(result)
    runner.check(model, result, **STEP)


def test_a_repeat_may_stretch_one_key_to_none(cpu):
    model = model_of(
        """float[1,6,3,8] q, float[1,2,T,8] keys, float[1,2,T,8] values, float[3,1] mask,
        float[T] other""",
        f"""length = Shape(other)  wide = Concat<axis = 0>(parts, length, depth)
        joined = Concat<axis = 0>(whole, length, depth) {STRETCH} {ATTEND}""",
        parts=[1, 2, 3],
        whole=[1, 6],
        depth=[8],
    )
    feeds = random_feeds(model, T=1) | {"other": normal(0)}

    assert_close(cpu.session(fuse(model)).run(None, feeds), truth(model, feeds))


def test_a_repeat_may_have_a_reader_without_outputs():
    model = model_of(CACHED, f"{APPEND} {REPEAT} {ATTEND}")
    model.graph.node.append(onnx.helper.make_node("Log", ["k"], [], domain="own"))
    model.opset_import.append(onnx.helper.make_opsetid("own", 1))

    assert copies_in(fuse(model)) == ["Expand"]


def test_layers_in_a_function_that_measure_their_repeats(runner):
    def layer(n):
        measured = REPEAT.replace("Mul(v_size, times1)", "Shape(k)").replace(
            "v_size = Shape(values)", ""
        )
        text = f"{measured} {ATTEND}".replace("Reshape(", "Reshape<allowzero = 1>(")
        return re.sub(r"\b(turned|scaled|[smpkvyq]|[kv]_\w+)\b", rf"\g<1>{n}", text)

    model = parse(
        f"""g (float[B,6,S,8] q, float[B,2,T,8] keys, float[T] mask) => (float[] y) {{
            values = Neg(keys)  y = own.Layers(q, keys, values, mask)
        }}
        <domain: "own", opset_import: ["": 18]>
        Layers (q1, keys, values, mask) => (y2) {{
            after1 = Constant<value_ints = [2]>()  times1 = Constant<value_ints = [1, 3, 1, 1]>()
            copies1 = Constant<value_ints = [1, 1, 3, 1, 1]>()
            scale = Constant<value_float = 0.3>()
            {layer(1)}  q2 = Neg(y1)  {layer(2)}
        }}""",
        domains=["own"],
    )

    runner.check(model, fuse(model, skip=["cleanup"]), **STEP)
