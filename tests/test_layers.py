"""What is left to launch of the layers that common models repeat."""

from collections import Counter

import numpy as np
import pytest
from blocks import fuse
from support import normal, op_types, parse

from onnxfuse.patterns.steps import ALIASES


@pytest.fixture(params=["emulated", "gpu"])
def cuda(request):
    return request.getfixturevalue(request.param)


def test_a_resnet_block_has_one_region_after_each_conv(cuda):
    text = """g (float[N,8,14,14] x) => (float[N,16,14,14] y) {
        a = Conv(x, w1, b1)  ra = Relu(a)
        b = Conv<pads = [1, 1, 1, 1]>(ra, w2, b2)  rb = Relu(b)
        c = Conv(rb, w3, b3)  skip = Conv(x, w4, b4)
        sum = Add(c, skip)  y = Relu(sum)
    }"""
    shapes = {"1": (4, 8, 1, 1), "2": (4, 4, 3, 3), "3": (16, 4, 1, 1), "4": (16, 8, 1, 1)}
    weights = {f"w{n}": normal(*shape) / 4 for n, shape in shapes.items()}
    model = parse(text, **weights, **{f"b{n}": normal(shape[0]) for n, shape in shapes.items()})
    fused = fuse(model)

    cuda.check(model, fused, N=2)

    assert op_types(fused) == [*["Conv", "BiasActivation"] * 2, "Conv", "Conv", "BiasAddRelu"]


def rms_norm(x, y):
    return f"""{y}0 = Pow({x}, two)  {y}1 = ReduceMean({y}0, last)  {y}2 = Add({y}1, epsilon)
        {y}3 = Sqrt({y}2)  {y}4 = Div({x}, {y}3)  {y} = Mul({y}4, gain)  """


def heads(x):
    return f"""{x}0 = MatMul(n, w{x})  {x}1 = Reshape({x}0, split_{x})
        {x} = Transpose<perm = [0, 2, 1, 3]>({x}1)  """


def rotary(x):
    return f"""{x}2 = Slice({x}, start, middle, last)  {x}3 = Slice({x}, middle, end, last)
        {x}4 = Neg({x}3)  {x}5 = Concat<axis = -1>({x}4, {x}2)
        {x}6 = Mul({x}, cos)  {x}7 = Mul({x}5, sin)  turned_{x} = Add({x}6, {x}7)  """


def repeated(x, y):
    return f"{y}0 = Unsqueeze({x}, third)  {y}1 = Expand({y}0, twice)  {y} = Reshape({y}1, all)  "


def llama_layer():
    """Grouped heads, a rotary embedding and SwiGLU, as PyTorch exports them."""
    inputs = "float[B,12,64] x, float[12,16] cos, float[12,16] sin, float[1,1,12,12] mask"
    text = f"""g ({inputs}) => (float[B,12,64] y) {{
        {rms_norm("x", "n")} {heads("q")} {heads("k")} {heads("v")} {rotary("q")} {rotary("k")}
        {repeated("turned_k", "keys")} {repeated("v", "values")}
        kt = Transpose<perm = [0, 1, 3, 2]>(keys)  raw = MatMul(turned_q, kt)
        scaled = Mul(raw, scale)  masked = Add(scaled, mask)  p = Softmax(masked)
        mixed = MatMul(p, values)  t = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Reshape(t, join)  o = MatMul(joined, wo)  h = Add(x, o)  {rms_norm("h", "m")}
        gate = MatMul(m, wg)  s = Sigmoid(gate)  silu = Mul(gate, s)  up = MatMul(m, wu)
        gated = Mul(silu, up)  down = MatMul(gated, wd)  y = Add(h, down)
    }}"""
    widths = {"wq": 64, "wk": 32, "wv": 32, "wo": 64, "wg": 64, "wu": 64, "wd": 64}
    arrays = {name: normal(64, n, seed=i) / 8 for i, (name, n) in enumerate(widths.items())}
    arrays |= {f"split_{x}": [0, 12, count, 16] for x, count in zip("qkv", (4, 2, 2), strict=True)}
    arrays |= {"start": [0], "middle": [8], "end": [16], "last": [-1], "third": [2]}
    arrays |= {"twice": [2, 1, 1], "all": [0, 4, 12, 16], "join": [0, 12, 64], "gain": normal(64)}
    numbers = {"two": 2, "epsilon": 1e-5, "scale": 0.25}
    return parse(text, **arrays, **{name: np.float32(n) for name, n in numbers.items()})


def test_a_llama_layer_has_four_products_and_few_other_kernels(cuda):
    model = llama_layer()

    ran = cuda.check(model, fuse(model, ort_ops=True), B=2)

    for_the_mask = Counter(
        ["ReduceMax", "Less", "Less", "Max", "Min", "Where"]
    )  # shared by all layers
    kernels = Counter(op_type for op_type in ran if op_type not in ALIASES) - for_the_mask
    assert (kernels.pop("MatMul"), kernels["MultiHeadAttention"]) == (4, 1)
    assert kernels.total() <= 9, kernels
