"""Models of any size, made by repeating a layer. Each layer has weights of its own."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper


class Stack:
    """A graph from `x` on, of shape [N, 512, width]. With `data`, weights go to that file."""

    def __init__(self, width: int = 16, seed: int = 0, data: Path | None = None) -> None:
        self.width, self.data = width, data
        self.choices, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node, and returns its output."""
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array: Any) -> str:
        """Adds an initializer, and returns its name."""
        tensor = onnx.numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}")
        if self.data and (size := len(tensor.raw_data)) > 1024:
            with self.data.open("ab") as file:
                onnx.external_data_helper.set_external_data(
                    tensor, self.data.name, file.tell(), size
                )
                file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
            tensor = onnx.TensorProto.FromString(tensor.SerializeToString())  # frees the data
        self.weights.append(tensor)
        return tensor.name

    def weight(self, rank: int) -> str:
        """Adds a random vector or square matrix."""
        return self.constant(self.numbers.random([self.width] * rank, np.float32))

    def linear(self, x: str) -> str:
        """A product and its bias."""
        return self.node("Add", self.node("MatMul", x, self.weight(2)), self.weight(1))

    def activations(self, x: str) -> str:
        """One to three, at random."""
        for op in self.choices.choices(
            ["Abs", "Erf", "Relu", "Tanh"], k=self.choices.randint(1, 3)
        ):
            x = self.node(op, x)
        return x

    def repeat(self, layer: Callable[[Stack, str], str], nodes: int) -> onnx.ModelProto:
        """The model of as many layers as make up `nodes` nodes."""
        x = "x"
        while len(self.nodes) < nodes:
            x = layer(self, x)
        ends = [[helper.make_tensor_value_info(v, 1, ["N", 512, self.width])] for v in ("x", x)]
        graph = helper.make_graph(self.nodes, "stack", *ends, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def chain(stack: Stack, x: str) -> str:
    """Add, an activation, Add: the whole model is elementwise."""
    activation = ["Relu", "Sigmoid", "Tanh"][len(stack.nodes) % 9 // 3]
    return stack.node("Add", stack.node(activation, stack.node("Add", x, stack.weight(1))), x)


def residual(stack: Stack, x: str) -> str:
    """A product, its bias, activations and a residual."""
    return stack.node("Add", stack.activations(stack.linear(x)), x)


def transformer(stack: Stack, x: str) -> str:
    """Attention with two heads and a feed-forward block, each with its residual and norm."""
    node, heads = stack.node, stack.constant([0, 0, 2, stack.width // 2])
    q, k, v = (
        node("Transpose", node("Reshape", stack.linear(x), heads), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    scores = node("Softmax", node("Mul", node("MatMul", q, k), stack.constant(np.float32(0.25))))
    mixed = node("Transpose", node("MatMul", scores, v), perm=[0, 2, 1, 3])
    attended = stack.linear(node("Reshape", mixed, stack.constant([0, 0, stack.width])))
    x = node("LayerNormalization", node("Add", attended, x), stack.weight(1), stack.weight(1))
    fed = stack.linear(node("Relu", stack.linear(x)))
    return node("LayerNormalization", node("Add", fed, x), stack.weight(1), stack.weight(1))
