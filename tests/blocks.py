"""Small models that several test modules fuse."""

import numpy as np
import onnx
from support import normal, parse

import onnxfuse


def chain(x, y, activation="Relu", bias="bias", skip="x"):
    """The text of `y = activation(x + bias) + skip`."""
    return f"""
        {y}_sum = Add({x}, {bias})  {y}_active = {activation}({y}_sum)
        {y} = Add({y}_active, {skip})
    """


def residual(activation="Relu"):
    text = f"g (float[N,64] x) => (float[N,64] y) {{ {chain('x', 'y', activation)} }}"
    return named(parse(text, bias=normal(64)))


def named(model):
    """Names each node after its result."""
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
        if not node.domain:
            node.ClearField("domain")  # as exporters leave it, so that nodes compare equal
    return model


def convolution():
    """On the CPU its bias stays with the Conv, so the CUDA region holds a smaller one."""
    text = """g (float[N,8,32,32] x) => (float[N,8,32,32] y) {
        c = Conv<pads = [1, 1, 1, 1]>(x, weight, bias)
        e = Erf(c)  s = Sin(e)  m = Mul(s, e)  y = Sub(m, x)
    }"""
    return named(parse(text, weight=normal(8, 8, 3, 3) / 8, bias=normal(8)))


def encoder():
    """A convolution and its tail, then self-attention."""
    heads = "".join(
        f"""{x}3 = MatMul(tokens, w{x})  {x}4 = Reshape({x}3, split)
            {x} = Transpose<perm = {order}>({x}4)  """
        for x, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    text = f"""g (float[B,4,S,16] x) => (float[B,T,16] y) {{
        c = Conv(x, weight, channel_bias)
        e = Erf(c)  s = Sin(e)  m = Mul(s, e)  d = Sub(m, x)  tokens = Reshape(d, rows)
        {heads}
        r = MatMul(q, k)  scores = Mul(r, scale)  p = Softmax<axis = 3>(scores)
        o = MatMul(p, v)  t = Transpose<perm = [0, 2, 1, 3]>(o)  joined = Reshape(t, join)
        projected = MatMul(joined, wo)
        {chain("projected", "y", "Tanh", skip="tokens")}
    }}"""
    weights = {f"w{x}": normal(16, 16, seed=seed) / 4 for seed, x in enumerate("qkvo")}
    weights |= {"weight": normal(4, 4, 1, 1), "channel_bias": normal(4), "bias": normal(16)}
    shapes = {"rows": [0, -1, 16], "split": [0, 0, 2, 8], "join": [0, 0, 16]}
    return named(parse(text, scale=np.float32(0.35), **weights, **shapes))


def fuse(model, **options):
    """The fused `ModelProto`. Tests compare outputs themselves, so kernels go unchecked."""
    return onnxfuse.optimize(model, **{"check": False} | options).model_proto


def hub_layout(folder, root):
    """Moves a folder's files into the Hugging Face cache's layout, and returns their new folder."""
    blobs, snapshot = root / "blobs", root / "snapshots" / "main" / "onnx"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(folder.iterdir())):
        file.rename(blobs / f"blob{number}")
        (snapshot / file.name).symlink_to(f"../../../blobs/blob{number}")
    return snapshot


def save_external(model, folder):
    """Saves a copy with its weights beside it, and returns the model's path."""
    folder.mkdir(exist_ok=True)
    copy, path = onnx.ModelProto.FromString(model.SerializeToString()), folder / "model.onnx"
    onnx.save(copy, path, save_as_external_data=True, location="model.onnx_data")
    return path
