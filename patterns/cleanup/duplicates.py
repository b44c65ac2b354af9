"""Finding an earlier node that computes the same thing."""

from collections.abc import Hashable, Iterable, Sequence

import onnx_ir as ir

from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.facts.info import MAX_ITEMS, setting


def identity(
    facts: Facts, op_type: str, inputs: Sequence[ir.Value | None], attributes: Iterable[ir.Attr]
) -> Hashable:
    """Equal for two deterministic standard nodes only if their results are."""
    operands = [_operand(facts, value) if facts.is_constant(value) else value for value in inputs]
    return op_type, frozenset([(a.name, setting(a)) for a in attributes]), *operands


def _operand(facts: Facts, value: ir.Value | None) -> Hashable:
    array = facts.constant(value) if facts.size(value) <= MAX_ITEMS else None
    return value if array is None else (array.dtype, array.shape, array.tobytes())
