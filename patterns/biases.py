"""Moves a bias out of its Conv, ConvTranspose or Gemm, so that the region after it can add it."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.custom_ops.functions import BIAS_KEY
from onnxfuse.patterns.editing import Editor, attribute, detach, hand_over, is_op

UNBIASED = "_unbiased"
"""Follows the name of a product's result, once that lacks its bias."""


@dataclass(frozen=True)
class MovedBias:
    """A product without its bias, and the Add that now follows it."""

    product: ir.Node
    add: ir.Node
    bias: ir.Value

    def put_back(self) -> None:
        """Restores the graph."""
        result, unbiased = self.add.outputs[0], self.product.outputs[0]
        detach(self.add)
        hand_over(result, unbiased)
        self.product.resize_inputs(3)
        self.product.replace_input_with(2, self.bias)
        del self.product.metadata_props[BIAS_KEY]


def move_biases(editor: Editor) -> list[MovedBias]:
    """Gives each bias an Add of its own. Where no region takes that, the caller puts it back."""
    return [_move(editor, node) for node in list(editor.graph) if _is_movable(editor, node)]


def _is_movable(editor: Editor, node: ir.Node) -> bool:
    if not is_op(node, "Conv", "ConvTranspose", "Gemm") or len(node.inputs) != 3:
        return False
    facts, (x, weights, bias) = editor.facts, node.inputs
    if x is None or bias is None or not editor.is_free(node) or bias.const_value is None:
        return False
    # With constant weights ONNX Runtime's CPU provider folds the Add back in.
    if not all(
        value and value.is_initializer() and facts.is_constant(value) for value in (weights, bias)
    ):
        return False
    if any(
        is_op(user, "BatchNormalization", "QuantizeLinear") for user in node.outputs[0].consumers()
    ):
        return False
    if node.op_type == "Gemm":
        return editor.opset >= 11 and attribute(node, "beta", 1.0) == 1
    return len(bias.const_value.shape) == 1 and len(facts.shape(weights) or ()) >= 3


def _move(editor: Editor, node: ir.Node) -> MovedBias:
    facts, unbiased, bias = editor.facts, node.outputs[0], node.inputs[2]
    assert bias is not None and bias.const_value is not None
    addend = bias
    if node.op_type != "Gemm":
        spatial = len(facts.shape(node.inputs[1]) or ()) - 2
        name = editor.names.fresh(f"{bias.name}_per_channel")
        array = bias.const_value.numpy().reshape(-1, *[1] * spatial)
        addend = editor.store(ir.Tensor(array.copy(), name=name), name)
    result = ir.Value()
    add = ir.node("Add", [None, addend], outputs=[result], name=editor.names.fresh("bias"))
    editor.graph.insert_after(node, add)
    fresh = editor.names.fresh(f"{unbiased.name}{UNBIASED}")
    hand_over(unbiased, result)
    unbiased.name, unbiased.type, unbiased.shape = fresh, None, None
    add.replace_input_with(0, unbiased)
    facts.copy(unbiased, result)
    node.resize_inputs(2)
    node.metadata_props[BIAS_KEY] = bias.name or ""
    return MovedBias(node, add, bias)
