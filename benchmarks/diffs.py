"""Times `onnxfuse diff` on models of 20,000 nodes, from the start of the process to its end."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import onnxfuse

NODES = 20_000


def residual_stack(seed):
    """Layers of MatMul, bias, activations and a residual, each with weights of its own."""
    choices, numbers = random.Random(seed), np.random.default_rng(seed)
    nodes, weights = [], []

    def node(op, *inputs):
        nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"]))
        return nodes[-1].output[0]

    def weight(*shape):
        array = numbers.standard_normal(shape, np.float32)
        weights.append(onnx.numpy_helper.from_array(array, f"w{len(weights)}"))
        return weights[-1].name

    x = "x"
    while len(nodes) < NODES:
        y = node("Add", node("MatMul", x, weight(16, 16)), weight(16))
        for op in choices.choices(["Abs", "Erf", "Relu", "Tanh"], k=choices.randint(1, 3)):
            y = node(op, y)
        x = node("Add", y, x)
    ends = [[helper.make_tensor_value_info(name, 1, ["N", 512, 16])] for name in ("x", x)]
    graph = helper.make_graph(nodes, "stack", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def main():
    with tempfile.TemporaryDirectory() as folder:
        same, fused, unrelated = (Path(folder, name) for name in ("same", "fused", "unrelated"))
        onnx.save(residual_stack(0), same)
        onnx.save(residual_stack(1), unrelated)
        onnxfuse.optimize(same, check=False).save(fused)
        for other in (same, fused, unrelated):
            start = time.perf_counter()
            command = [sys.executable, "-m", "onnxfuse", "diff", same, other]
            output = subprocess.run(command, capture_output=True, text=True).stdout
            print(f"{other.name:10} {time.perf_counter() - start:.1f} s  {output.splitlines()[2]}")


if __name__ == "__main__":
    main()
