"""Finding an earlier node that computes the same thing."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import onnx_ir as ir

from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.facts.info import MAX_ITEMS

_COMPARABLE = frozenset(
    ir.AttributeType[kind + plural] for kind in ("INT", "FLOAT", "STRING") for plural in ("", "S")
)


def identity(
    facts: Facts, op_type: str, inputs: Sequence[ir.Value | None], attributes: Iterable[ir.Attr]
) -> Hashable:
    """Equal for two deterministic standard nodes only if their results are."""
    operands = [_operand(facts, value) if facts.is_constant(value) else value for value in inputs]
    return op_type, frozenset([(a.name, setting(a)) for a in attributes]), *operands


def _operand(facts: Facts, value: ir.Value | None) -> Hashable:
    array = facts.constant(value) if facts.size(value) <= MAX_ITEMS else None
    return value if array is None else (array.dtype, array.shape, array.tobytes())


def setting(attribute: ir.Attr) -> Hashable:
    """Equal for two attributes only if their values are."""
    value = attribute.value
    if attribute.type in _COMPARABLE:
        return repr(tuple(value) if isinstance(value, list) else value)  # Tells -0.0 from 0.0.
    if (
        attribute.type == ir.AttributeType.TENSOR
        and value.size <= MAX_ITEMS
        and value.dtype.name != "STRING"
    ):
        return value.dtype, tuple(value.shape), value.tobytes()
    return id(attribute)
