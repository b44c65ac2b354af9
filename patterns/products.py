"""Which MatMuls are faster on our kernel than on ONNX Runtime's, on the CPU."""

from __future__ import annotations

import math
from collections.abc import Container

import onnx_ir as ir

from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.host.tables import STRIP
from onnxfuse.patterns.editing import is_op
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.reserved import only_user, producer, swaps_last_axes

LEAST_WEIGHTS = 1 << 17
MOST_ROWS = 512
"""Beyond them, fetching the weights is a few percent of the time, and both kernels are as fast."""
MOST_REPEATED = 0.03
"""The share of the columns that a last strip may compute again."""


def check_operands(node: ir.Node, facts: Facts) -> None:
    """Raises `UnsupportedError` unless a MatMul's operands suit the kernel."""
    x, weights = node.inputs
    maker, shape = producer(node, 1), facts.shape(weights) or ()
    # ONNX Runtime has integer kernels for weights that come from a DequantizeLinear.
    is_stored = maker is None or is_op(maker, "Constant", "Transpose", "Cast")
    sizes = [dim for dim in shape if isinstance(dim, int)]
    if not (facts.is_constant(weights) and is_stored and len(shape) == len(sizes) == 2):
        raise UnsupportedError("its second operand is not a stored matrix of weights")
    if min(sizes) < STRIP or math.prod(sizes) < LEAST_WEIGHTS:
        raise UnsupportedError("its weights are so few that they stay in the cache")
    if -sizes[1] % STRIP > MOST_REPEATED * sizes[1]:
        raise UnsupportedError(f"its columns are too far from a multiple of {STRIP}")
    rows = math.prod(dim for dim in (facts.shape(x) or ())[:-1] if isinstance(dim, int))
    if rows > MOST_ROWS:
        raise UnsupportedError(f"with more than {MOST_ROWS} rows, ONNX Runtime's kernel is as fast")


def check_neighbours(node: ir.Node, facts: Facts, fused: Container[ir.Node]) -> None:
    """Raises `UnsupportedError` if ONNX Runtime's kernel takes in a node that is not `fused`."""
    before = producer(node)
    is_flat = len(facts.shape(node.inputs[0]) or ()) == 2
    for other in (before, only_user(node)):
        if other is None or other in fused:
            continue
        if other is before:
            is_taken = is_op(other, "Transpose") and swaps_last_axes(other, facts)
        else:
            is_taken = is_flat and is_op(other, "Add", "BatchNormalization")
        has_scalar = any(facts.is_constant(v) and facts.size(v) == 1 for v in other.inputs)
        if is_taken or (is_op(other, "Mul", "Div") and has_scalar):
            raise UnsupportedError(f"ONNX Runtime's kernel also does the {other.op_type} beside it")
