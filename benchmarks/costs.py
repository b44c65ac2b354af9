"""Measures the constants of the cost model, `patterns/cost.py`, on one provider.

The second table fuses one op alone, through a pattern, and times it beside ONNX Runtime's own. An
op whose ratio is clearly above 1 at both sizes has it as its `slowness`.
"""

from collections.abc import Iterator
from typing import Any

import onnxruntime as ort
from blocks import Block, chain
from harness import arguments, chosen_providers, options, print_row
from regions import race_block, repeated

import onnxfuse
from onnxfuse.custom_ops import functions
from onnxfuse.measuring.timing import bound_runner, race, speedup
from onnxfuse.patterns.cost import instructions
from onnxfuse.patterns.matcher import Op

UNARY = """Relu Sigmoid Tanh Exp Log Sqrt Erf Gelu Elu Softplus Mish Sin Cos Atan HardSwish
    Softmax LogSoftmax"""


def lone_ops(rows: int) -> Iterator[tuple[str, Block]]:
    """Each op, on a tensor of `rows` times 64 by 96."""
    x, constants = (
        (rows, 64, 96),
        {"last": [-1], "zero": [0], "half": [48], "pads": [0, 1, 1] * 2, "power": 2.0},
    )
    nodes: dict[str, tuple[str, dict[str, Any]]] = {
        op: (f"y = {op}(x)", {}) for op in UNARY.split()
    }
    nodes |= {
        "Add": ("y = Add(x, b)", {"b": (64, 1)}),
        "Pow": ("y = Pow(x, power)", {}),
        "PRelu": ("y = PRelu(x, b)", {"b": (64, 1)}),
        "Transpose": ("y = Transpose<perm=[1,0,2]>(x)", {}),
        "Transpose, last axis": ("y = Transpose<perm=[0,2,1]>(x)", {}),
        "Transpose, shuffle": ("y = Transpose<perm=[0,3,1,4,2]>(x)", {"x": (rows, 2, 2, 16, 96)}),
        "Slice": ("y = Slice(x, zero, half, last)", {}),
        "Split": ("y, s = Split<axis=2, num_outputs=2>(x)", {}),
        "Concat": ("y = Concat<axis=2>(x, r)", {"r": x}),
        "Pad": ("y = Pad(x, pads)", {}),
        "ReduceSum": ("y = ReduceSum(x, last)", {}),
        "ReduceMean": ("y = ReduceMean(x, last)", {}),
        "ReduceL2": ("y = ReduceL2(x, last)", {}),
        "LayerNormalization": ("y = LayerNormalization(x, g, h)", {"g": (96,), "h": (96,)}),
        "InstanceNormalization": ("y = InstanceNormalization(x, g, h)", {"g": (64,), "h": (64,)}),
    }
    for name, (text, others) in nodes.items():
        used = {key: value for key, value in constants.items() if key in text}
        outputs = ("y", "s") if name == "Split" else ("y",)
        yield name, Block("", name, text, {"x": x, **others}, constants=used, outputs=outputs)


def alone(op_type: str) -> Any:
    """A pattern that makes a region of one op."""
    return onnxfuse.pattern("Lone")(lambda x: Op(op_type)(x, ...))


def per_node(nodes: str, given: Any, **constants: object) -> float:
    """Microseconds for one more node on a tiny tensor."""
    block, runners = Block("", "", nodes, {"x": (2, 4)}, constants=constants), {}
    for count in (50, 250):
        plain = options(given.threads)
        plain.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        model = repeated(block.model(), count, is_chain=True).SerializeToString()
        session = ort.InferenceSession(model, plain, chosen_providers(given.provider))
        runners[str(count)] = bound_runner(session, {"x_0": block.draw("x")})
    times = race(runners, given.seconds)
    return (times["250"].median - times["50"].median) / 200 * 1e6


def main() -> None:
    """Prints two Markdown tables."""
    given = arguments(__doc__).parse_args()
    provider = "cuda" if len(chosen_providers(given.provider)) > 1 else "cpu"
    scale = 16 if provider == "cuda" else 1
    print_row("Constant", "Value", is_header=True)
    print_row("launch", f"{per_node('y = Neg(x)', given):.2f}")
    print_row("alias", f"{per_node('y = Reshape(x, same)', given, same=[0, 0]):.2f}")
    times, size = race_block(chain("", "Relu", (4 * scale, 256, 56, 56)), given)
    print_row("bytes_per_us", f"{size / times['ours'].median / 1e6:.2g}")
    nodes = "a = Tanh(x) c = Mish(a) d = Tanh(c) e = Mish(d) f = Tanh(e) y = Mish(f)"
    heavy = Block("", "", nodes, {"x": (scale, 1 << 20)})
    (function,) = onnxfuse.optimize(heavy.model()).model_proto.functions
    work = instructions(functions.read_body(function), provider) * scale << 20
    print_row(
        "instructions_per_us", f"{work / race_block(heavy, given)[0]['ours'].median / 1e6:.2g}"
    )
    print()
    print_row(
        "Op", f"{16 * scale * 6144:,} elements", f"{256 * scale * 6144:,} elements", is_header=True
    )
    for (name, small), (_, large) in zip(lone_ops(16 * scale), lone_ops(256 * scale), strict=True):
        lone = alone(name.partition(",")[0])
        races = [race_block(block, given, patterns=[lone])[0] for block in (small, large)]
        print_row(name, *(f"{speedup(times['ort'], times['ours']).ratio:.1f}" for times in races))


if __name__ == "__main__":
    main()
