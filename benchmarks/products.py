"""Times the CPU's product kernel beside ONNX Runtime's MatMul, also where `optimize` avoids it.

Each row is a chain of products, alternately by a matrix and by one of the transposed shape. Its
weights either come from memory or fit the last-level cache.
"""

import numpy as np
import onnx
import onnxruntime as ort
from harness import arguments, options, print_row
from onnx import helper, numpy_helper

import onnxfuse
from onnxfuse.measuring.timing import bound_runner, race, speedup
from onnxfuse.patterns import products
from onnxfuse.runtime.providers import CPU

ROWS = (1, 4, 8, 20, 50, 128, 512, 2048)
CHAINS = (((384, 384), 32), ((768, 3072), 32), ((1021, 2557), 32), ((384, 384), 2))
"""The first matrix, and the millions of weights in all."""


def chain(shape: tuple[int, int], total: int) -> onnx.ModelProto:
    """Products that keep their operand's variance."""
    rng, kind = np.random.default_rng(0), onnx.TensorProto.FLOAT
    shapes = [shape, shape[::-1]] * round(total / 2 / np.prod(shape))
    arrays = (rng.standard_normal(s, np.float32) / np.sqrt(s[0]) for s in shapes)
    weights = [numpy_helper.from_array(w.astype(np.float32), f"w{n}") for n, w in enumerate(arrays)]
    steps = range(len(shapes))
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in steps]
    ends = (
        [helper.make_tensor_value_info(f"x{n}", kind, ["M", shape[0]])] for n in (0, len(nodes))
    )
    graph = helper.make_graph(nodes, "chain", next(ends), next(ends), weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def main() -> None:
    """Prints a Markdown table of speed-ups."""
    given = arguments(__doc__).parse_args()
    products.LEAST_ROWS = products.LEAST_WEIGHTS_IN_ALL = 0
    print_row("Weights", "In all", "1 row", *ROWS[1:], is_header=True)
    for shape, millions in CHAINS:
        model = chain(shape, millions * 10**6)
        theirs = ort.InferenceSession(model.SerializeToString(), options(given.threads), [CPU])
        ours = onnxfuse.InferenceSession(onnxfuse.optimize(model), options(given.threads), [CPU])
        if not ours.regions:
            print("This processor leaves products to ONNX Runtime.")
            return
        ratios = []
        for rows in ROWS:
            feeds = {"x0": np.random.default_rng(0).standard_normal((rows, shape[0]), np.float32)}
            runners = {"ort": bound_runner(theirs, feeds), "ours": bound_runner(ours, feeds)}
            ratios.append(f"{speedup(*race(runners, given.seconds).values()).ratio:.2f}")
        print_row(f"[{shape[0]},{shape[1]}]", f"{millions} million", *ratios)


if __name__ == "__main__":
    main()
