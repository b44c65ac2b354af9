"""Small graphs that should each become one kernel, at the sizes that the benchmarks time."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx

Shape = tuple[int, ...]
TYPES = {"float32": "float", "float16": "float16", "float64": "double"}


@dataclass(frozen=True)
class Block:
    """A graph from `x` to `y`. Operands named `b`, `g` or `h` are weights, the others inputs."""

    group: str
    name: str
    nodes: str
    shapes: dict[str, Shape]
    dtype: str = "float32"
    constants: dict[str, object] = field(default_factory=dict)
    outputs: tuple[str, ...] = ("y",)

    @property
    def label(self) -> str:
        """How a table names it."""
        return f"{self.name}, {self.dtype} [{','.join(map(str, self.shapes['x']))}]"

    def draw(self, name: str) -> np.ndarray:
        """Seeded values for an operand."""
        values = np.random.default_rng(list(name.encode())).standard_normal(100003)
        values = (values * 20 if "int" in self.dtype else values).astype(self.dtype)
        return np.resize(values, self.shapes[name])

    def model(self) -> onnx.ModelProto:
        """The graph, with a dynamic first axis."""
        kind, weights = TYPES.get(self.dtype, self.dtype), self.shapes.keys() & set("bgh")
        full = self.shapes["x"]
        inputs = ", ".join(
            f"{kind}{['n' if shape[0] == full[0] else shape[0], *shape[1:]]} {name}".replace(
                "'", ""
            )
            for name, shape in self.shapes.items()
            if name not in weights
        )
        outputs = ", ".join(f"{kind}[] {name}" for name in self.outputs)
        header = '<ir_version: 10, opset_import: ["": 21]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {self.nodes} }}")
        arrays = {name: self.draw(name) for name in sorted(weights)}
        for name, value in self.constants.items():
            arrays[name] = (
                np.array(value, self.dtype) if isinstance(value, float) else np.array(value)
            )
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(v, n) for n, v in arrays.items()
        )
        return model


def chain(
    group: str, activation: str, shape: Shape, dtype: str = "float32", bias: Shape = ()
) -> Block:
    """Add, activation, Add."""
    nodes = f"t = Add(x, b) a = {activation}(t) y = Add(a, r)"
    shapes = {"x": shape, "b": bias or (shape[1], *[1] * (len(shape) - 2)), "r": shape}
    return Block(
        group, f"{activation} chain" + (f" bias {list(bias)}" if bias else ""), nodes, shapes, dtype
    )


def blocks(scale: int) -> Iterator[Block]:
    """Every block. `scale` enlarges those that are meant to exceed the caches."""
    for shape, dtype in (
        ((1, 64, 56, 56), "float32"),
        ((8, 256, 56, 56), "float32"),
        ((64, 256, 56, 56), "float16"),
    ):
        for activation in ("Relu", "Sigmoid", "Tanh"):
            yield chain("chain", activation, shape, dtype)
    for activation in ("LeakyRelu", "Elu", "Softplus", "Mish", "Gelu", "HardSwish", "Erf", "Sin"):
        yield chain("activations", activation, (8, 256, 56, 56))
    yield from _quantized()
    yield from _awkward(scale)
    for dtype in ("float32", "float16"):
        yield from _views(scale, dtype)
        yield from _reductions(scale, dtype)


def _quantized() -> Iterator[Block]:
    shapes = dict.fromkeys("xr", (8, 256, 56, 56))
    for activation in ("Identity", "Relu", "LeakyRelu"):
        nodes = f"""p = DequantizeLinear(x, fine, zero) q = DequantizeLinear(r, coarse, zero)
            s = Add(p, q) a = {activation}(s) y = QuantizeLinear(a, coarse, zero)"""
        scales = {"fine": np.float32(0.25), "coarse": np.float32(0.5), "zero": np.int8(0)}
        yield Block(
            "quantized", f"quantised add, {activation}", nodes, dict(shapes), "int8", dict(scales)
        )


def _awkward(scale: int) -> Iterator[Block]:
    yield chain("awkward", "Relu", (1, 3, 5, 7))
    yield chain("awkward", "Relu", (61 * scale, 2048, 7, 7))
    yield chain("awkward", "Relu", (7 * scale, 251, 53, 59))
    yield chain("awkward", "Relu", (8 * scale, 56, 56, 256), bias=(256,))
    for inner in (1, 2, 3, 7):
        yield chain("awkward", "Relu", (1000003 * scale, inner), bias=(inner,))
    yield chain("awkward", "Relu", (4001 * scale, 509, 3))
    yield chain("awkward", "Tanh", (4 * scale, 256, 56, 56), "float64")
    for dtype in ("int8", "int32"):
        yield chain("awkward", "Abs", (8 * scale, 256, 56, 56), dtype)
    outer = {"x": (2503 * scale, 1), "r": (1, 2477), "b": (2477,)}
    yield Block("awkward", "two-sided broadcast", "t = Add(x, r) a = Relu(t) y = Mul(a, b)", outer)
    for name, nodes, inner in (
        ("add, softmax", "t = Add(x, r) y = Softmax(t)", 2),
        ("add, softmax", "t = Add(x, r) y = Softmax(t)", 7),
        ("dot product", "t = Mul(x, r) y = ReduceSum(t, last)", 5),
        ("Relu, concat", "t = Relu(x) y = Concat<axis=1>(t, r)", 29),
        ("add, transpose", "t = Add(x, r) y = Transpose(t)", 3),
    ):
        shapes = dict.fromkeys("xr", (4000037 * scale // inner, inner))
        yield Block(
            "awkward", name, nodes, shapes, constants={"last": [-1]} if "last" in nodes else {}
        )
    # These fit the cache, where a pass that fusing saves is worth least.
    for name, nodes, shape in (
        ("Relu, transpose", "t = Relu(x) y = Transpose<perm=[0,2,1]>(t)", (1, 64, 937)),
        ("Relu, max", "t = Relu(x) y = ReduceMax(t, last)", (3529, 17)),
        ("dot product", "t = Mul(x, r) y = ReduceSum(t, last)", (5001, 12)),
    ):
        shapes = dict.fromkeys("xr" if ", r)" in nodes else "x", shape)
        yield Block(
            "cached", name, nodes, shapes, constants={"last": [-1]} if "last" in nodes else {}
        )


def _views(scale: int, dtype: str) -> Iterator[Block]:
    rotary = """low = Slice(x, zero, half, last) high = Slice(x, half, end, last) minus = Neg(high)
        turned = Concat<axis=-1>(minus, low) p = Mul(x, g) q = Mul(turned, h) y = Add(p, q)"""
    bounds = {"zero": [0], "half": [32], "end": [64], "last": [-1]}
    shapes = {"x": (8 * scale, 24, 512, 64), "g": (512, 64), "h": (512, 64)}
    yield Block("views", "rotary", rotary, shapes, dtype, dict(bounds))
    cell = """t = Add(x, b) i, f, c, o = Split<axis=1, num_outputs=4>(t)
        si = Sigmoid(i) sf = Sigmoid(f) tc = Tanh(c) so = Sigmoid(o)
        new = Mul(si, tc) old = Mul(sf, r) s = Add(new, old) ts = Tanh(s) y = Mul(so, ts)"""
    shapes = {"x": (2048 * scale, 2048), "b": (2048,), "r": (2048 * scale, 512)}
    yield Block("views", "LSTM cell", cell, shapes, dtype, outputs=("y", "s"))
    for name, order in (
        ("bias and head split", "0,2,1,3"),
        ("bias and transposed heads", "0,2,3,1"),
    ):
        nodes = f"t = Add(x, b) u = Reshape(t, heads) y = Transpose<perm=[{order}]>(u)"
        shapes = {"x": (16 * scale, 512, 768), "b": (768,)}
        yield Block("views", name, nodes, shapes, dtype, {"heads": [0, 0, 12, 64]})


def _reductions(scale: int, dtype: str) -> Iterator[Block]:
    norm = "t = Add(x, b) s = Add(t, r) y = LayerNormalization(s, g, h)"
    rms = """p = Pow(x, two) m = ReduceMean(p, last) e = Add(m, epsilon) root = Sqrt(e)
        inverse = Reciprocal(root) n = Mul(x, inverse) y = Mul(g, n)"""
    for rows, width in ((16, 384), (8192 * scale, 768), (1536 * scale, 4096)):
        full, row = (rows // 8, 8, width), (width,)
        shapes = {"x": full, "b": row, "r": full, "g": row, "h": row}
        yield Block("reductions", "bias, residual, layer norm", norm, shapes, dtype)
        constants = {"two": 2.0, "epsilon": 1e-3, "last": [-1]}
        yield Block("reductions", "RMS norm", rms, {"x": full, "g": row}, dtype, constants)
    softmax = "t = Mul(x, scale) m = Add(t, r) y = Softmax(m)"
    for batch, length in ((2, 512), (13, 197)):
        shapes = {"x": (batch * scale, 12, length, length), "r": (batch * scale, 1, 1, length)}
        yield Block("reductions", "scale, mask, softmax", softmax, shapes, dtype, {"scale": 0.125})
    shapes = {"x": (1, 4, 1500000 * scale), "g": (4,), "h": (4,)}
    yield Block(
        "reductions",
        "instance norm, Relu",
        "n = InstanceNormalization(x, g, h) y = Relu(n)",
        shapes,
        dtype,
    )
    nodes = """size = Shape(x) f = Reshape(x, groups) n = InstanceNormalization(f, u, v)
        k = Reshape(n, size) m = Mul(k, g) a = Add(m, h) s = Sigmoid(a) y = Mul(a, s)"""
    for shape in ((2, 1280, 16, 16), (scale, 128, 224, 224)):
        each = (shape[1], 1, 1)
        shapes = {"x": shape, "u": (32,), "v": (32,), "g": each, "h": each}
        yield Block("reductions", "group norm, SiLU", nodes, shapes, dtype, {"groups": [0, 32, -1]})
