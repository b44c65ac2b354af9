"""Einsum's equation, and the shape of its result."""

import string
from collections.abc import Sequence

from onnxfuse.patterns.facts.dims import Dim, Shape
from onnxfuse.patterns.facts.info import Site, Unproven


def spell_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A label for each axis of the operands and of the result. An ellipsis becomes digits."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow and left.islower():
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    elif not arrow:
        raise Unproven
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    digits = string.digits[: max(hidden)]
    terms = [term.replace("...", digits) for term in terms]
    result = result.replace("...", digits)
    if list(map(len, terms)) != list(ranks) or len(set(result)) < len(result):
        raise Unproven
    return terms, result


def einsum(site: Site) -> Shape:
    shapes = [site.shape(index) for index in range(len(site.inputs))]
    terms, result = spell_out(site.attribute("equation", ""), list(map(len, shapes)))
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, dim in zip(term, shape, strict=True):
            sizes[label] = site.symbols.broadcast(sizes.get(label, 1), dim)
    return tuple(sizes[label] for label in result)
