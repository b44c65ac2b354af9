"""A MatMul or an Einsum, read as a product of matrices between transposes."""

from typing import NamedTuple

import onnx_ir as ir

from onnxfuse.patterns.editing import attribute
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.facts.einsum import spell_out
from onnxfuse.patterns.facts.info import NO_ANSWER

PRODUCTS = ("Einsum", "MatMul")


class Factor(NamedTuple):
    """A value, and the `perm` of the Transpose that it goes through. Empty for none."""

    value: ir.Value | None
    perm: tuple[int, ...] = ()


class Product(NamedTuple):
    """left @ right, and the `perm` that then gives the node's result."""

    left: Factor
    right: Factor
    perm: tuple[int, ...] = ()


def read_product(node: ir.Node, facts: Facts, left: ir.Value | None = None) -> Product | None:
    """The reading in which `left` needs no transpose or, without one, the result needs none."""
    if node.op_type == "MatMul":
        product = Product(Factor(node.inputs[0]), Factor(node.inputs[1]))
        return product if left in (None, node.inputs[0]) else None
    try:
        ranks = [len(facts.shape(value) or ()) for value in node.inputs]
        spelled, result = spell_out(attribute(node, "equation", ""), ranks)
        if left is None:
            *batch, row, column = list(result)
            (inner,) = set(spelled[0]) - set(result)
            first = int(row in spelled[1])
        else:
            first = node.inputs.index(left)
            *batch, row, inner = list(spelled[first])
            (column,) = set(result) - set(spelled[first])
        wanted = ([*batch, row, inner], [*batch, inner, column])
        factors = [
            Factor(node.inputs[position], _perm(spelled[position], "".join(labels)))
            for position, labels in zip((first, 1 - first), wanted, strict=True)
        ]
        perm = _perm("".join([*batch, row, column]), result)
    except NO_ANSWER:
        return None
    return Product(factors[0], factors[1], perm) if len(spelled) == 2 else None


def _perm(given: str, wanted: str) -> tuple[int, ...]:
    if sorted(given) != sorted(set(wanted)) or len(given) != len(wanted):
        raise ValueError("the labels differ, or repeat")
    return () if given == wanted else tuple(map(given.index, wanted))
