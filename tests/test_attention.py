import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from blocks import fuse
from support import assert_close, normal, op_types, parse, random_feeds, truth

from onnxfuse.patterns.attention import fuse_attention, swap_attention
from onnxfuse.patterns.cleanup import clean
from onnxfuse.patterns.facts import infer

HEADS = """
    q4 = Reshape(q3, split)  q = Transpose<perm = [0, 2, 1, 3]>(q4)
    k4 = Reshape(k3, split)  k = Transpose<perm = [0, 2, 3, 1]>(k4)
    v4 = Reshape(v3, split)  v = Transpose<perm = [0, 2, 1, 3]>(v4)"""
JOIN = "o = MatMul(p, v)  t = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(t, join)"
SCORES = "r = MatMul(q, k)  s = Mul(r, scale)"
SOFTMAX = "p = Softmax<axis = 3>(m)"
GUARDED = "e = Softmax<axis = 3>(m)  nan = IsNaN(e)  p = Where(nan, zero, e)"


def model_of(inputs, body, dtype=np.float32, opset=18, **weights):
    name = "float16" if dtype == np.float16 else "float"
    numbers = {"scale": 0.35, "zero": 0, "one": 1, "lowest": np.finfo(dtype).min, "never": -np.inf}
    numbers = {key: np.asarray(value, dtype) for key, value in (numbers | weights).items()}
    text = f"g ({inputs}) => (float[] y) {{ {body} }}".replace("float[", f"{name}[")
    return parse(text, opset, split=[0, 0, 2, 8], join=[0, 0, 16], **numbers)


def self_attention(mask, middle, **options):
    projections = "q3 = Neg(x)  k3 = Tanh(x)  v3 = Abs(x)"
    return model_of(f"float[B,S,16] x{mask}", f"{projections} {HEADS} {middle} {JOIN}", **options)


def fused(proto, **options):
    model = ir.from_proto(onnx.ModelProto.FromString(proto.SerializeToString()))
    clean(model, **options)
    fuse_attention(model, infer(model), **options)
    assert not clean(model, **options)
    assert not fuse_attention(model, infer(model), **options)
    return ir.to_proto(model)


def check(model, feeds, is_swapped=True):
    """The body and its swap, which runs on the CPU too, answer as the original."""
    result, expected = fused(model), truth(model, feeds)
    assert "Softmax" not in op_types(result)
    assert_close(truth(result, feeds), expected)
    (function,) = result.functions
    swapped = swap_attention(function)
    assert (swapped is not None) == is_swapped
    if swapped:
        assert "MultiHeadAttention" in [node.op_type for node in swapped.node]
        result.functions[0].CopyFrom(swapped)
        assert_close(truth(result, feeds), expected)
    return result


def feeds_with_an_empty_row(model, **sizes):
    feeds = random_feeds(model, **{"B": 3, "S": 5} | sizes)
    feeds["mask"][0] = False
    return feeds


@pytest.mark.parametrize(
    "scores",
    [
        "r = MatMul(q, k)  m = Div(r, scale)",
        "a = Mul(scale, q)  m = MatMul(a, k)",
        "a = Mul(q, scale)  b = Mul(k, scale)  m = MatMul(a, b)",
        "m = MatMul(q, k)",
    ],
)
@pytest.mark.parametrize("opset", [11, 18])
def test_the_scale_may_be_anywhere(scores, opset):
    model = self_attention("", f"{scores} {SOFTMAX}", opset=opset)
    result = check(model, random_feeds(model, B=3, S=5))
    assert op_types(result) == ["Neg", "Tanh", "Abs", "Attention"]


@pytest.mark.parametrize("shape", ["B,1,1,S", "B,1,S,S", "B,2,S,S", "S,S", "B,1,S,1", "B,1,1,T"])
@pytest.mark.parametrize(
    "masking",
    [
        f"bias = Where(mask, zero, lowest)  m = Add(s, bias) {SOFTMAX}",
        f"bias = Where(mask, zero, never)  m = Add(bias, s) {SOFTMAX}",
        f"bias = Where(mask, zero, never)  m = Add(s, bias) {GUARDED}",
        f"m = Where(mask, s, lowest) {SOFTMAX}",
        f"hide = Not(mask)  m = Where(hide, never, s) {GUARDED}",
        f"f = Where(mask, s, lowest)  g = Add(f, lowest)  m = Mul(g, scale) {SOFTMAX}",
    ],
)
def test_masks_and_fully_masked_rows(shape, masking):
    model = self_attention(f", bool[{shape}] mask", f"{SCORES} {masking}")
    check(model, feeds_with_an_empty_row(model, T=5))


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_types_and_opsets(dtype, opset):
    middle = f"{SCORES} bias = Where(mask, zero, never)  m = Add(s, bias) {GUARDED}"
    model = self_attention(", bool[B,1,1,S] mask", middle, dtype=dtype, opset=opset)
    check(model, feeds_with_an_empty_row(model))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("fill", ["lowest", "never", "low"])
def test_each_of_the_cuda_kernels_takes_the_mask(gpu, dtype, fill):
    """ONNX Runtime chooses among them by the type and the length."""
    middle = f"{SCORES} bias = Where(mask, zero, {fill})  m = Add(s, bias) {GUARDED}"
    low = -1e10 if dtype == np.float32 else -1e4
    model = self_attention(", bool[B,1,1,S] mask", middle, dtype=dtype, low=low)
    session = gpu.session(fused(model))
    for length in (16, 256, 1, 9, 19, 257):
        feeds = random_feeds(model, B=3, S=length)
        feeds["mask"][0], feeds["mask"][..., -1] = False, True  # padded on the left
        assert_close(session.run(None, feeds), truth(model, feeds))


@pytest.mark.parametrize("sizes", [{"B": 0, "S": 5}, {"B": 2, "S": 0}, {"B": 1, "S": 1}])
@pytest.mark.parametrize("middle", ["m = MatMul(q, k)", f"{SCORES} m = Add(s, mask)"])
def test_empty_and_tiny_inputs(sizes, middle):
    model = self_attention(", float[B,1,1,S] mask", f"{middle} {SOFTMAX}")
    check(model, random_feeds(model, **sizes))


@pytest.mark.parametrize("low", [-1e9, -1e13, -1e30, np.finfo(np.float32).min])
def test_a_padded_row_prefers_the_keys_that_one_mask_alone_hides(low):
    middle = f"{SCORES} a = Add(s, causal)  m = Add(a, mask) {SOFTMAX}"
    model = self_attention(", float[S,S] causal, float[B,1,1,S] mask", middle)
    causal, mask = np.triu(np.full((4, 4), low), 1), np.array([[[[low, low, 0, 0]]]])

    check(model, {"x": normal(1, 4, 16), "causal": np.float32(causal), "mask": np.float32(mask)})


def test_one_mask_may_serve_the_whole_batch():
    model = self_attention(", float[B,1,1,S] mask", f"{SCORES} m = Add(s, mask) {SOFTMAX}")
    check(model, {"x": normal(3, 5, 16), "mask": normal(1, 1, 1, 5)})


def test_a_fill_that_adding_cannot_imitate_is_not_swapped():
    middle = f"{SCORES} m = Where(mask, s, mild) {SOFTMAX}"
    model = self_attention(", bool[B,1,1,S] mask", middle, mild=-2)
    check(model, feeds_with_an_empty_row(model), is_swapped=False)


def test_capped_scores_are_not_swapped():
    model = self_attention("", f"{SCORES} c = Tanh(s)  m = Div(c, scale) {SOFTMAX}")
    check(model, random_feeds(model, B=3, S=5), is_swapped=False)


@pytest.mark.parametrize("shared", [1, 2])
def test_a_cache_and_a_shared_head(shared):
    model = model_of(
        f"float[B,2,S,8] q, float[B,{shared},S,8] new, float[B,{shared},P,8] past, float[S,T] mask",
        f"""v = Concat<axis = 2>(past, new)  k = Transpose<perm = [0, 1, 3, 2]>(v)
        {SCORES} m = Add(s, mask) {SOFTMAX} {JOIN}""",
    )
    check(model, random_feeds(model, B=2, S=3, P=4, T=7), is_swapped=False)


def test_a_rotated_query_needs_no_launch_to_turn_it(runner):
    rotation = "a = Mul(turned, cos)  b = Mul(turned, sin)  q = Add(a, b)"
    heads = HEADS.replace("q = Transpose", "turned = Transpose")
    model = model_of(
        "float[B,S,16] q3, float[S,8] cos, float[S,8] sin",
        f"k3 = Tanh(q3)  v3 = Abs(q3) {heads} {rotation} m = MatMul(q, k) {SOFTMAX} {JOIN}",
    )
    feeds = random_feeds(model, B=3, S=5)

    assert "Transpose" not in [node.op_type for node in check(model, feeds).functions[0].node]
    result = fuse(model)
    assert "Transpose" not in op_types(result)
    runner.check(model, result, feeds)


def test_one_head_without_an_axis():
    model = model_of(
        "float[B,S,8] q, bool[B,1,S] mask",
        f"""k = Transpose<perm = [0, 2, 1]>(q)  {SCORES}  m = Where(mask, s, never)
        p = Softmax(m)  y = MatMul(p, q)""",
    )
    check(model, feeds_with_an_empty_row(model))


def test_heads_folded_into_the_batch():
    model = model_of(
        "float[3,2,5,8] x, float[3,1,5,5] mask",
        f"""flat = Constant<value_ints = [6, 5, -1]>()
        full = Constant<value_ints = [3, 2, 5, -1]>()
        a = Neg(x)  b = Tanh(x)  q = Reshape(a, flat)  k3 = Reshape(b, flat)  c = Abs(x)
        v = Reshape(c, flat)  k = Transpose<perm = [0, 2, 1]>(k3)  {SCORES}
        s4 = Reshape(s, full)  m4 = Add(s4, mask)  m = Reshape(m4, flat)  p = Softmax(m)
        o = MatMul(p, v)  o4 = Reshape(o, full)
        t = Transpose<perm = [0, 2, 1, 3]>(o4)  y = Reshape(t, join)""",
    )
    assert op_types(check(model, random_feeds(model))) == ["Neg", "Tanh", "Abs", "Attention"]


FOLD = """
    minus = Constant<value_ints = [-1]>()  two = Constant<value_ints = [2]>()
    eight = Constant<value_ints = [8]>()
    b = Shape<end = 1>(x)  n = Shape<start = 2, end = 3>(x)  bh = Mul(b, two)
    flat = Concat<axis = 0>(bh, n, eight)  full = Concat<axis = 0>(b, two, n, eight)
    flat_scores = Concat<axis = 0>(bh, n, n)  full_scores = Concat<axis = 0>(b, two, n, n)
    q4 = Neg(x)  k4 = Tanh(x)  v4 = Abs(x)
    q = Reshape<allowzero = 1>(q4, flat)  k3 = Reshape<allowzero = 1>(k4, flat)
    v = Reshape<allowzero = 1>(v4, flat)  k = Transpose<perm = [0, 2, 1]>(k3)"""
UNFOLD = """
    e = Softmax(m)  p = Reshape<allowzero = 1>(e, flat_scores)  o = MatMul(p, v)
    o4 = Reshape<allowzero = 1>(o, full)
    t = Transpose<perm = [0, 2, 1, 3]>(o4)  y = Reshape(t, join)"""


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("sizes", [{"B": 3, "S": 5}, {"B": 1, "S": 1}])
def test_a_bias_on_folded_heads_as_in_bloom(dtype, sizes):
    model = model_of(
        "float[B,2,S,8] x, float[B,2,S] slopes, float[B,1,1,S] mask",
        f"""{FOLD} row = Constant<value_ints = [1]>()  rows = Concat<axis = 0>(bh, row, minus)
        alibi = Reshape(slopes, rows)  {SCORES}  biased = Add(s, alibi)
        s4 = Reshape<allowzero = 1>(biased, full_scores)  m = Add(s4, mask) {UNFOLD}""",
        dtype,
    )
    feeds = random_feeds(model, **sizes)
    feeds["mask"] = np.where(feeds["mask"] > 0, 0, -1e4).astype(dtype)

    assert "Transpose" not in op_types(check(model, feeds))


def test_a_fully_masked_row_keeps_its_bias_in_float16():
    middle = f"{SCORES} biased = Add(s, bias)  m = Add(biased, mask) {SOFTMAX}"
    model = self_attention(", float[2,S,S] bias, float[B,1,1,S] mask", middle, dtype=np.float16)
    feeds = random_feeds(model, B=2, S=5)
    # Sums with the lowest float16 are exact in float32 for these.
    feeds["x"][0], feeds["bias"] = np.arange(5)[:, None] * -16, np.round(feeds["bias"] * 4)
    feeds["x"][0, 0], feeds["mask"][0] = 0, -65504

    check(model, feeds)


@pytest.mark.parametrize("sizes", [{"B": 3, "S": 5}, {"B": 0, "S": 5}, {"B": 2, "S": 0}])
def test_folded_operands_that_also_make_the_bias_as_in_deberta(sizes):
    model = model_of(
        "float[B,2,S,8] x, bool[B,1,S,S] mask",
        f"""{FOLD} {SCORES} near = Transpose<perm = [0, 2, 1]>(q)  far = MatMul(k3, near)
        bias = Sin(far)  biased = Add(s, bias)  s4 = Reshape<allowzero = 1>(biased, full_scores)
        m = Where(mask, lowest, s4) {UNFOLD}""",
    )
    feeds = random_feeds(model, **sizes)
    feeds["mask"][:1] = True
    check(model, feeds)


@pytest.mark.parametrize("length", [5, 8])
def test_sequence_first_with_a_traced_length_as_in_torch_multihead_attention(length):
    model = model_of(
        "float[S,B,16] x",
        f"""n = Shape<end = 1>(x)  b = Shape<start = 1, end = 2>(x)
        two = Constant<value_ints = [2]>()  eight = Constant<value_ints = [8]>()
        traced = Constant<value_ints = [{length}]>()  rows = Constant<value_ints = [-1, 16]>()
        bh = Mul(b, two)  any = Concat<axis = 0>(n, bh, eight)
        fixed = Concat<axis = 0>(traced, bh, eight)
        q0 = Neg(x)  q1 = Reshape(q0, any)  q = Transpose<perm = [1, 0, 2]>(q1)
        k0 = Tanh(x)  k1 = Reshape(k0, fixed)  k = Transpose<perm = [1, 2, 0]>(k1)
        v0 = Abs(x)  v1 = Reshape(v0, fixed)  v = Transpose<perm = [1, 0, 2]>(v1)
        {SCORES}  p = Softmax(s)  o = MatMul(p, v)
        t = Transpose<perm = [1, 0, 2]>(o)  y = Reshape(t, rows)""",
    )
    check(model, random_feeds(model, S=length, B=3))


@pytest.mark.parametrize(
    ("names", "sizes"),
    [("B,C", (3, 3)), ("B,C", (1, 3)), ("B,C", (3, 1)), ("1,C", (1, 3)), ("B,1", (3, 1))],
)
def test_batches_of_different_names_may_broadcast(names, sizes):
    queries, keys = names.split(",")
    model = model_of(
        f"float[{queries},S,16] q3, float[{keys},T,16] k3",
        f"v3 = Abs(k3) {HEADS} m = MatMul(q, k) {SOFTMAX} {JOIN}",
    )
    check(model, random_feeds(model, B=sizes[0], C=sizes[1], S=3, T=4))


def test_each_cache_may_name_its_length_differently():
    model = model_of(
        "float[B,2,S,8] q, float[B,2,P,8] keys, float[B,2,Q,8] v, float[B,1,S,T] mask",
        f"k = Transpose<perm = [0, 1, 3, 2]>(keys) {SCORES} m = Add(s, mask) {SOFTMAX} {JOIN}",
    )
    check(model, random_feeds(model, B=2, S=3, P=7, Q=7, T=7), is_swapped=False)


def test_a_mask_that_stretches_the_scores_is_no_match():
    model = model_of(
        "float[B,2,1,8] q, float[B,2,8,T] k, float[B,2,T,8] v, float[S,T] mask",
        f"{SCORES} m = Add(s, mask) {SOFTMAX} {JOIN}",
    )
    assert not fused(model).functions


@pytest.mark.parametrize("batch", [1, 3])
def test_a_result_is_still_folded_when_the_length_equals_the_heads(batch):
    model = model_of(
        f"float[{batch},4,4,8] q, float[{batch},4,8,4] k, float[{batch},4,4,8] v",
        f"""m = MatMul(q, k) {SOFTMAX}  o = MatMul(p, v)
        folded = Constant<value_ints = [-1, 4, 8]>()  y = Reshape(o, folded)""",
    )
    check(model, random_feeds(model))


def test_a_recipe_of_format_1_is_still_swapped():
    functions = onnx.load(Path(__file__).parent / "data" / "format_1.onnx").functions

    assert [f.name for f in functions if swap_attention(f)] == ["Attention"]


@pytest.mark.parametrize(
    "middle",
    [
        "m = MatMul(q, k)  p = Softmax<axis = 2>(m)",
        "m = MatMul(q, k)  e = Softmax(m)  p = Mul(e, e)",
        "r = MatMul(q, k)  m = Tanh(r)  p = Softmax(m)",
        "r = MatMul(q, k)  m = Div(scale, r)  p = Softmax(m)",
        "r = MatMul(q, k)  m = Add(r, r)  p = Softmax(m)",
    ],
)
def test_lookalikes_are_left(middle):
    assert not fused(self_attention("", middle)).functions


def test_kept_weights_of_the_softmax_stay_visible():
    assert not fused(self_attention("", f"m = MatMul(q, k) {SOFTMAX}"), keep=["p"]).functions


def projected(weights, bias):
    products = " ".join(
        f"{n}0 = MatMul(x, {w})  {n}3 = Add(b{n}, {n}0)" if bias else f"{n}3 = MatMul(x, {w})"
        for n, w in zip("qkv", weights, strict=True)
    )
    arrays = {name: normal(12, 16, seed=i) / 4 for i, name in enumerate(["wq", "wk", "wv"])}
    arrays |= {name: normal(16, seed=i) for i, name in enumerate(["bq", "bk", "bv"])}
    body = f"{products} {HEADS} m = MatMul(q, k) {SOFTMAX} {JOIN}"
    return model_of("float[B,S,12] x", body, **arrays)


@pytest.mark.parametrize(
    ("weights", "bias", "left"),
    [
        (["wq", "wk", "wv"], True, "MatMul Add Split"),
        (["wq", "wk", "wv"], False, "MatMul Split"),
        (["wq", "wq", "wq"], True, "MatMul Add Add Add"),
    ],
)
def test_projections_merge_with_their_biases(weights, bias, left):
    model = projected(weights, bias)
    result = check(model, random_feeds(model, B=2, S=5))

    assert op_types(result) == [*left.split(), "Attention"]


@pytest.mark.parametrize("side", ["input", "output"])
def test_an_overridable_or_shared_weight_is_not_merged(side):
    model = projected(["wq", "wk", "wv"], bias=False)
    getattr(model.graph, side).append(onnx.helper.make_tensor_value_info("wk", 1, [12, 16]))
    result = check(model, random_feeds(model, B=2, S=5))

    assert op_types(result).count("MatMul") == 2


def test_the_call_names_what_it_replaced():
    result = fused(self_attention("", f"{SCORES} p = Softmax(s)"))

    (entry,) = result.graph.node[-1].metadata_props
    replaced = json.loads(entry.value)
    assert [entry is None for entry in replaced] == [
        node.op_type == "Constant" for node in result.functions[0].node
    ]
    assert [entry[1] for entry in replaced if entry][-4:] == [["p"], ["o"], ["t"], ["y"]]


@pytest.mark.parametrize("recipe", ["", "[]", "{}", '{"query": 1}'])
def test_a_damaged_recipe_is_not_swapped(recipe):
    (function,) = fused(self_attention("", f"m = MatMul(q, k) {SOFTMAX}")).functions
    function.metadata_props[-1].value = function.metadata_props[0].value = recipe

    assert swap_attention(function) is None


def test_weights_on_disk_are_not_read_until_the_model_is_saved(tmp_path):
    wide = {name: normal(80, 16, seed=i) / 9 for i, name in enumerate(["wq", "wk", "wv"])}
    products = " ".join(f"{n}3 = MatMul(x, w{n})" for n in "qkv")
    body = f"{products} {HEADS} m = MatMul(q, k) {SOFTMAX} {JOIN}"
    proto = model_of("float[B,S,80] x", body, **wide)
    ir.save(ir.from_proto(proto), tmp_path / "model.onnx", external_data="weights")
    model = ir.load(tmp_path / "model.onnx")

    (tmp_path / "weights").rename(tmp_path / "hidden")
    clean(model)
    fuse_attention(model, infer(model))
    (tmp_path / "hidden").rename(tmp_path / "weights")

    result, feeds = ir.to_proto(model), random_feeds(proto, B=2, S=3)
    assert op_types(result) == ["MatMul", "Split", "Attention"]
    assert_close(truth(result, feeds), truth(proto, feeds))


def test_attention_in_a_branch_and_layers_that_share_a_function():
    def layer(x, y):
        return f"""k{y} = Transpose<perm = [0, 2, 1]>({x})  s{y} = MatMul({x}, k{y})
            p{y} = Softmax(s{y})  {y} = MatMul(p{y}, {x})"""

    model = model_of(
        "float[B,S,8] x, bool c",
        f"""{layer("x", "h")} y = If(c) <
            then_branch = a () => (float[] z) {{ {layer("h", "z")} }},
            else_branch = b () => (float[] n) {{ n = Neg(h) }}>""",
    )
    result = check(model, {"x": normal(2, 3, 8), "c": np.array(True)})

    branches = {attribute.name: attribute.g for attribute in result.graph.node[1].attribute}
    assert [node.op_type for node in branches["then_branch"].node] == ["Attention"]


SPLIT = "q = Reshape(q3, split)  k = Reshape(k3, split)  v = Reshape(v3, split)"


@pytest.mark.parametrize(
    ("scores", "mixed"),
    [
        ('"bqhd,bkhd->bhqk">(q, k)', '"bhqk,bkhd->bqhd">(p, v)'),
        ('"aecd,abcd->acbe">(k, q)', '"aecd,acbe->abcd">(v, p)'),
        ('"...qhd, ...khd -> ...hqk">(q, k)', '"...hqk,...khd->...qhd">(p, v)'),
    ],
)
def test_products_may_be_einsums(scores, mixed):
    body = f"""q3 = Neg(x)  k3 = Tanh(x)  v3 = Abs(x)  {SPLIT}  r = Einsum<equation = {scores}
        s = Mul(r, scale)  m = Add(s, mask) {SOFTMAX}
        o = Einsum<equation = {mixed}  y = Reshape(o, join)"""
    model = model_of("float[B,S,16] x, float[B,1,1,S] mask", body)
    result = check(model, random_feeds(model, B=3, S=5))
    assert op_types(result) == ["Neg", "Tanh", "Abs", "Attention"]


def test_einsums_with_the_heads_folded_into_the_batch():
    fold = "{0}4 = Reshape(x, split)  {0}t = Transpose<perm = [0, 2, 1, 3]>({0}4)"
    body = " ".join(f"{fold.format(name)}  {name} = Reshape({name}t, fold)" for name in "qkv")
    body += """ r = Einsum<equation = "bid,bjd->bij">(q, k)  m = Mul(r, scale)  p = Softmax(m)
        o = Einsum<equation = "bij,bjd->bid">(p, v)  u = Reshape(o, unfold)
        t = Transpose<perm = [0, 2, 1, 3]>(u)  y = Reshape(t, join)"""
    model = model_of("float[3,5,16] x", body)
    for name, target in {"fold": [6, 5, 8], "unfold": [3, 2, 5, 8]}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(target), name))
    check(model, random_feeds(model))


def test_any_einsums_around_a_softmax_are_read_rightly_or_left_alone():
    """All sizes are equal, so a wrong reading would run, and give other numbers."""
    choices, swaps = np.random.default_rng(0), 0
    for trial in range(120):
        lead = "bh" if trial % 3 else "b"
        terms = [lead + pair for pair in ("qd", "kd", "qk", "qk", "ke", "qe")]
        for position in choices.choice(6, 2):
            terms[position] = "".join(choices.permutation(list(terms[position])))
        if trial % 7 == 0:
            terms[1] = terms[1].replace("d", choices.choice(list("qkz")))
        inputs = ", ".join(f"float[{','.join('8' * len(terms[0]))}] {name}" for name in "qkv")
        body = """m = Einsum<equation = "{},{}->{}">(q, k)  p = Softmax<axis = -1>(m)
            y = Einsum<equation = "{},{}->{}">(p, v)""".format(*terms)
        model = model_of(inputs, body)
        feeds, result = random_feeds(model), fused(model)
        if result.functions and (swapped := swap_attention(result.functions[0])):
            result.functions[0].CopyFrom(swapped)
            swaps += 1
        assert_close(truth(result, feeds), truth(model, feeds))
    assert swaps > 30


def test_what_is_known_inside_a_function_holds_for_all_its_calls():
    layers = " ".join(
        f"r{n} = MatMul({n}, k{n})  p{n} = Softmax(r{n})  o{n} = MatMul(p{n}, v{n})" for n in "ab"
    )
    inputs = ", ".join(
        f"float[1,{rows},8] {n}, float[1,8,3] k{n}, float[1,3,8] v{n}" for n, rows in ("a4", "b6")
    )
    model = ir.from_proto(model_of(inputs, f"{layers} y = Concat<axis = 1>(oa, ob)"))
    (function,) = fuse_attention(model, facts := infer(model))

    batch, rows, keys = facts.shape(function[0].outputs[0])
    assert (batch, keys) == (1, 3)
    assert not isinstance(rows, int)
    assert [facts.shape(call.outputs[0]) for call in model.graph[:2]] == [(1, 4, 8), (1, 6, 8)]
