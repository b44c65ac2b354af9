"""Which MatMuls are faster on our kernel than on ONNX Runtime's, on the CPU.

Ours gains by fetching weights from memory early. From the cache, ONNX Runtime's, which are packed
at load, come faster. `benchmarks/products.py` times both, for few rows and for many.
"""

import math
from collections.abc import Collection, Container

import onnx_ir as ir

from onnxfuse.custom_ops.host.tables import STRIP
from onnxfuse.patterns.editing import Editor, is_op
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.reserved import swaps_last_axes

LEAST_WEIGHTS = 1 << 17
LEAST_WEIGHTS_IN_ALL = 1 << 23
"""As floats, they fill a last-level cache of 32 MiB."""
LEAST_ROWS = 8
"""With fewer, ONNX Runtime already runs at the speed of memory."""
MOST_ROWS = 512
"""With more, fetching the weights is a few percent of the time."""
MOST_REPEATED = 0.03
"""The share of the columns that a last strip may compute again."""


def obstacles(
    products: Collection[ir.Node], editor: Editor, fused: Container[ir.Node]
) -> dict[ir.Node, str]:
    """Why some of a graph's MatMuls stay ONNX Runtime's. `fused` nodes are in the CPU's regions."""
    facts, graphs = editor.facts, (editor.graph, editor.model.graph)
    is_step = bool(products) and any(_has_state(graph, facts) for graph in graphs)
    found = {node: _in_operands(node, facts, is_step) for node in products}
    weights = {node.inputs[1] for node in products if not found[node]}
    are_few = sum(map(facts.size, weights)) < LEAST_WEIGHTS_IN_ALL
    few = "the graph's products have so few weights that those stay in the cache"
    for node in products:
        found[node] = found[node] or (few if are_few else _in_neighbours(node, editor, fused))
    return {node: reason for node, reason in found.items() if reason}


def _in_operands(node: ir.Node, facts: Facts, is_step: bool) -> str | None:
    x, weights = node.inputs
    maker, shape = None if weights is None else weights.producer(), facts.shape(weights) or ()
    # ONNX Runtime has integer kernels for weights that come from a DequantizeLinear.
    is_stored = maker is None or is_op(maker, "Constant", "Transpose", "Cast")
    sizes = [dim for dim in shape if isinstance(dim, int)]
    if not (facts.is_constant(weights) and is_stored and len(shape) == len(sizes) == 2):
        return "its second operand is not a stored matrix of weights"
    if min(sizes) < STRIP or math.prod(sizes) < LEAST_WEIGHTS:
        return "it has too few weights to gain from fetching them early"
    if -sizes[1] % STRIP > MOST_REPEATED * sizes[1]:
        return f"its columns are too far from a multiple of {STRIP}"
    outer = (facts.shape(x) or ())[:-1]
    rows = math.prod(dim for dim in outer if isinstance(dim, int))
    if rows > MOST_ROWS:
        return f"with more than {MOST_ROWS} rows, ONNX Runtime's kernel is as fast"
    has_sequence = len(outer) > 1 and not all(isinstance(dim, int) for dim in outer[1:])
    if rows < LEAST_ROWS and (is_step or not has_sequence):
        return f"it is likely to have under {LEAST_ROWS} rows, where ONNX Runtime is faster"
    return None


def _has_state(graph: ir.Graph, facts: Facts) -> bool:
    """Whether it looks like one step of a decoder, which takes and returns its caches."""
    given = (value for value in graph.inputs if not value.is_initializer())
    return len(graph.outputs) > 2 and sum(len(facts.shape(v) or ()) > 2 for v in given) > 1


def _in_neighbours(node: ir.Node, editor: Editor, fused: Container[ir.Node]) -> str | None:
    facts, before = editor.facts, editor.producer(node.inputs[0], "Div", "Mul", "Transpose")
    is_flat = len(facts.shape(node.inputs[0]) or ()) == 2
    for other in (before, editor.only_user(node.outputs[0])):
        if other is None or other in fused:
            continue
        if other is before:
            is_taken = is_op(other, "Transpose") and swaps_last_axes(other, facts)
        else:
            is_taken = is_flat and is_op(other, "Add", "BatchNormalization")
        has_scalar = any(facts.is_constant(v) and facts.size(v) == 1 for v in other.inputs)
        if is_taken or (is_op(other, "Mul", "Div") and has_scalar):
            return f"ONNX Runtime's kernel also does the {other.op_type} beside it"
    return None
