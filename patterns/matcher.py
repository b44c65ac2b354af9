"""Patterns: small graphs written as Python expressions, and the search for them.

A pattern gives only a shape. Whether a match is legal, and whether it pays, is decided elsewhere,
in the same way for all. The matcher tries both operand orders of commutative ops.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any, overload

import onnx_ir as ir

from onnxfuse.custom_ops.parameters import parameters_of
from onnxfuse.patterns.facts import Facts

COMMUTATIVE = frozenset(
    "Add Mul And Or Xor Equal Max Min Sum Mean BitwiseAnd BitwiseOr BitwiseXor".split()  # noqa: SIM905
)
# Exporters round coefficients, in float16 to three digits. A region keeps the model's own.
_COEFFICIENT_TOLERANCE = 2e-3


class Pattern:
    """The shape of the graph that computes one value. `+`, `-`, `*` and `/` build the ops."""

    def __add__(self, other: Operand) -> Pattern:
        return Op("Add")(self, other)

    def __radd__(self, other: Operand) -> Pattern:
        return Op("Add")(other, self)

    def __sub__(self, other: Operand) -> Pattern:
        return Op("Sub")(self, other)

    def __rsub__(self, other: Operand) -> Pattern:
        return Op("Sub")(other, self)

    def __mul__(self, other: Operand) -> Pattern:
        return Op("Mul")(self, other)

    def __rmul__(self, other: Operand) -> Pattern:
        return Op("Mul")(other, self)

    def __truediv__(self, other: Operand) -> Pattern:
        return Op("Div")(self, other)

    def __rtruediv__(self, other: Operand) -> Pattern:
        return Op("Div")(other, self)


type Operand = Pattern | float
"""A number stands for a one-element constant of about that value."""


@dataclass(frozen=True, eq=False)
class Hole(Pattern):
    """Any value, and the same one wherever this hole is used."""

    name: str


@dataclass(frozen=True, eq=False)
class _Call(Pattern):
    op_types: frozenset[str]
    operands: tuple[Operand, ...]
    takes_more: bool
    attributes: Mapping[str, Any]

    @functools.cached_property
    def demands(self) -> list[tuple[int, frozenset[str]]]:
        """The operands that must be made by certain ops. Most candidates already fail here."""
        calls = (entry for entry in enumerate(self.operands) if isinstance(entry[1], _Call))
        return [(at, _root_types(operand)) for at, operand in calls]


@dataclass(frozen=True, eq=False)
class _Choice(Pattern):
    options: tuple[Pattern, ...]


class Op:
    """An ONNX op, or any of several. Calling it gives a pattern.

    A last operand `...` allows further inputs. Keywords are attributes that the node must have.
    """

    def __init__(self, *op_types: str) -> None:
        self.op_types = frozenset(op_types)

    def __call__(self, *operands: Operand | EllipsisType, **attributes: Any) -> Pattern:
        given = tuple(operand for operand in operands if not isinstance(operand, EllipsisType))
        return _Call(self.op_types, given, len(given) < len(operands), attributes)


@overload
def one_of(*options: Op) -> Op: ...
@overload
def one_of(*options: Pattern) -> Pattern: ...
def one_of(*options: Any) -> Op | Pattern:
    """Any of some ops, or the first of some patterns that matches."""
    if all(isinstance(option, Op) for option in options):
        return Op(*(op_type for option in options for op_type in option.op_types))
    return _Choice(options)


@dataclass(frozen=True)
class Match:
    """One place where a pattern was found."""

    pattern: NamedPattern
    nodes: tuple[ir.Node, ...]
    """The root, which makes the pattern's value, comes first."""
    values: Mapping[str, ir.Value]
    """What each hole stands for."""
    coefficients: tuple[tuple[ir.Node, int], ...]
    """The inputs that matched numbers."""
    facts: Facts = field(repr=False)


@dataclass(frozen=True, eq=False)
class NamedPattern:
    """What `@pattern` makes of a function."""

    name: str
    description: str
    holes: tuple[str, ...]
    root: Pattern
    condition: Callable[[Match], bool] | None
    function: Callable[..., Pattern]

    def __call__(self, *operands: Pattern) -> Pattern:
        """Its shape, without its condition, as part of another pattern."""
        return self.function(*operands)


def pattern(
    name: str, *, when: Callable[[Match], bool] | None = None
) -> Callable[[Callable[..., Pattern]], NamedPattern]:
    """Declares a pattern. The function's parameters are its holes, and its docstring describes it.

    `when` may reject a match, by its `values`, `nodes` and the proven `facts` about them.
    """
    if not (name.isascii() and name.isalnum()):
        raise ValueError(f"a pattern's name is made of letters and digits, unlike {name!r}")

    def declare(function: Callable[..., Pattern]) -> NamedPattern:
        holes = tuple(parameters_of(function))
        root = function(*map(Hole, holes))
        if not _root_types(root):
            raise ValueError(f"the pattern {name} must end in an op")
        return NamedPattern(name, inspect.getdoc(function) or "", holes, root, when, function)

    return declare


def _root_types(root: Operand) -> frozenset[str]:
    if isinstance(root, _Choice):
        return frozenset().union(*map(_root_types, root.options))
    return root.op_types if isinstance(root, _Call) else frozenset()


def _may_end_in(root: Pattern, op_type: str, makers: tuple[str | None, ...]) -> bool:
    """Whether a pattern can match an op whose inputs are made by the ops `makers`."""
    if isinstance(root, _Choice):
        return any(_may_end_in(option, op_type, makers) for option in root.options)
    return (
        isinstance(root, _Call)
        and op_type in root.op_types
        and not any(op_types.isdisjoint(makers) for _, op_types in root.demands)
    )


def find_matches(
    nodes: Iterable[ir.Node], patterns: Iterable[NamedPattern], facts: Facts
) -> list[Match]:
    """Each pattern's first match at each of `nodes`, within those nodes. Matches may overlap."""
    search, matches, listed = _Search(dict.fromkeys(nodes), facts), [], list(patterns)

    @functools.cache
    def candidates(op_type: str, *makers: str | None) -> list[NamedPattern]:
        return [named for named in listed if _may_end_in(named.root, op_type, makers)]

    for node in search.nodes:
        for named in candidates(node.op_type, *map(search.makers.get, node.inputs)):
            for found in search.value(named.root, node.outputs[0], None):
                match = _collect(named, found, facts)
                if named.condition is None or named.condition(match):
                    matches.append(match)
                    break
    return matches


type _Found = tuple[object, Any, _Found] | None
"""A linked list of what parts of a pattern stand for, which is cheap to extend and to abandon."""


def _collect(named: NamedPattern, found: _Found, facts: Facts) -> Match:
    nodes, values, coefficients = [], {}, []
    while found:
        part, meaning, found = found
        if isinstance(part, Hole):
            values[part.name] = meaning
        elif isinstance(part, _Call):
            nodes.append(meaning.producer())
        else:
            coefficients.append(meaning)
    return Match(named, tuple(dict.fromkeys(reversed(nodes))), values, tuple(coefficients), facts)


@dataclass
class _Search:
    nodes: dict[ir.Node, None]
    facts: Facts

    def __post_init__(self) -> None:
        self.makers: dict[ir.Value | None, str] = {
            value: node.op_type for node in self.nodes for value in node.outputs
        }

    def value(self, wanted: Pattern, value: ir.Value, found: _Found) -> Iterator[_Found]:
        if isinstance(wanted, _Choice):
            for option in wanted.options:
                yield from self.value(option, value, found)
            return
        if isinstance(wanted, _Call) and self.makers.get(value) not in wanted.op_types:
            return
        earlier = found
        while earlier and earlier[0] is not wanted:
            earlier = earlier[2]
        if earlier:
            if earlier[1] is value:
                yield found
        elif not isinstance(wanted, _Call):
            yield wanted, value, found
        elif (node := value.producer()) is not None and _fits(wanted, node):
            count = len(wanted.operands)
            commutes = count == 2 and node.op_type in COMMUTATIVE
            for order in ((0, 1), (1, 0)) if commutes else (range(count),):
                for at, op_types in wanted.demands:
                    if self.makers.get(node.inputs[order[at]]) not in op_types:
                        break
                else:
                    yield from self.operands(wanted, node, order, (wanted, value, found))

    def operands(
        self, call: _Call, node: ir.Node, order: range | tuple[int, ...], found: _Found, at: int = 0
    ) -> Iterator[_Found]:
        if at == len(order):
            yield found
            return
        wanted, value = call.operands[at], node.inputs[order[at]]
        if value is None:
            return
        if isinstance(wanted, Pattern):
            for more in self.value(wanted, value, found):
                yield from self.operands(call, node, order, more, at + 1)
        elif self.is_number(value, wanted):
            yield from self.operands(call, node, order, (wanted, (node, order[at]), found), at + 1)

    def is_number(self, value: ir.Value, number: float) -> bool:
        array = self.facts.constant(value)
        if array is None or array.size != 1 or array.dtype.kind in "OSUc":
            return False
        return math.isclose(float(array.item()), number, rel_tol=_COEFFICIENT_TOLERANCE)


def _fits(call: _Call, node: ir.Node) -> bool:
    count = len(call.operands)
    if len(node.inputs) < count or not (
        call.takes_more or all(v is None for v in node.inputs[count:])
    ):
        return False
    return all(
        name in node.attributes
        and node.attributes[name].value == (tuple(value) if isinstance(value, list) else value)
        for name, value in call.attributes.items()
    )
