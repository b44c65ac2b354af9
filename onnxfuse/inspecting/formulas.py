"""A region as a few lines of arithmetic, such as `y = relu(x + bias) + skip`.

The text is for reading, not for running. It is printable ASCII, whatever the model holds.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.inspecting.constants import constant, digits, literal, type_name
from onnxfuse.inspecting.flattening import FlatBody, Step

Arguments = Sequence[ir.Value | None]

_OR, _XOR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SIGN, _POWER, _ATOM = range(10)
_INFIX = {
    "Or": ("or", _OR),
    "Xor": ("xor", _XOR),
    "And": ("and", _AND),
    "Equal": ("==", _COMPARISON),
    "Less": ("<", _COMPARISON),
    "LessOrEqual": ("<=", _COMPARISON),
    "Greater": (">", _COMPARISON),
    "GreaterOrEqual": (">=", _COMPARISON),
    "Add": ("+", _SUM),
    "Sum": ("+", _SUM),
    "Sub": ("-", _SUM),
    "Mul": ("*", _PRODUCT),
    "Div": ("/", _PRODUCT),
    "MatMul": ("@", _PRODUCT),
    "Pow": ("**", _POWER),
}
_PREFIX = {"Neg": ("-", _SIGN), "Not": ("not ", _NOT)}
_COMMUTATIVE = frozenset({"+", "*", "and", "or", "xor"})

# What an op calls its operands, by position. The first use of an input gives it its name.
_ROLES = {
    "Clip": ("", "low", "high"),
    "Expand": ("", "shape"),
    "Gather": ("", "indices"),
    "Pad": ("", "pads", "fill", "axes"),
    "PRelu": ("", "slope"),
    "Reshape": ("", "shape"),
    "Slice": ("", "starts", "ends", "axes", "steps"),
    "Split": ("", "sizes"),
    "Squeeze": ("", "axes"),
    "Unsqueeze": ("", "axes"),
    "Where": ("mask",),
}
_CONSTANT_ROLES = {"Add": "bias", "Sub": "offset", "Mul": "scale", "Div": "scale"}
_QUIET_ATTRIBUTES = frozenset({"allowzero", "keepdims", "noop_with_empty_axes", "stash_type"})
_WORD = re.compile(r"[a-z][a-z_]{0,14}[0-9]?")
_LONGEST_OPERAND = 64


@dataclass(frozen=True)
class Formula:
    """The lines of a formula, and what it calls each input and output. Prints as the lines."""

    lines: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __str__(self) -> str:
        return "; ".join(self.lines)


@dataclass(frozen=True)
class _Term:
    text: str
    binding: int = _ATOM
    is_input: bool = False

    def at_least(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def formula(body: FlatBody, calls: Sequence[Arguments]) -> Formula:
    """What `body` computes at one or more fused nodes, each given by its inputs.

    An input is shown as a number, or under its own name, only where all the calls agree on it.
    """
    names = _Names()
    inputs = _name_inputs(body, calls, names)
    terms = [_number(text) if literal else _Term(text, is_input=True) for text, literal in inputs]
    results = {number: names.fresh("y") for number in dict.fromkeys(body.outputs)}
    uses = Counter(number for step in body.steps for number in step.inputs)
    lines = [f"{name} = {terms[n].text}" for n, name in results.items() if n < len(terms)]
    for step in body.steps:
        term = _apply(step.node, [None if n is None else terms[n] for n in step.inputs])
        shared = step.node.op_type != "Constant" and any(uses[n] > 1 for n in step.outputs)
        stays_inline = not shared and len(term.text) <= _LONGEST_OPERAND
        if stays_inline and len(step.outputs) == 1 and step.outputs[0] not in results:
            terms.append(term)
        else:
            targets = [results.get(n) or names.fresh("t") for n in step.outputs]
            lines.append(f"{', '.join(targets)} = {term.text}")
            terms += map(_Term, targets)
    outputs = tuple(results[number] for number in body.outputs)
    return Formula(tuple(lines), tuple(text for text, _ in inputs), outputs)


class _Names:
    """Hands out x, x2, x3 and so on."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._taken: set[str] = set()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}{self._counts[stem] + 1}"
        self._taken.add(name)
        return name


def _name_inputs(
    body: FlatBody, calls: Sequence[Arguments], names: _Names
) -> list[tuple[str, bool]]:
    """Each input's text, and whether that is a literal."""
    sites = [[call[n] for call in calls] for n in range(len(body.function.inputs))]
    tensors = [list(map(constant, values)) for values in sites]
    fixed = {n for n, found in enumerate(tensors) if all(t is not None for t in found)}
    literals = {n: text for n in fixed if (text := _agreed(map(literal, tensors[n])))}
    texts = dict(literals)
    for n, values in enumerate(sites):
        if n not in texts and (name := _agreed(map(_own_name, values))):
            texts[n] = names.fresh(name)
    for step in body.steps:
        for position, number in enumerate(step.inputs):
            if number is not None and number < len(sites) and number not in texts:
                role = _role(step, position, number in fixed, "x" in texts.values())
                texts[number] = names.fresh(role)
    return [(texts.get(n) or names.fresh("unused"), n in literals) for n in range(len(sites))]


def _agreed(texts: Iterable[str | None]) -> str | None:
    distinct = set(texts)
    return distinct.pop() if len(distinct) == 1 else None


def _own_name(value: ir.Value | None) -> str | None:
    """`bias` for `layer.3.bias`. Computed values have an exporter's names, which say nothing."""
    if value is None or value.producer() is not None:
        return None
    word = (value.name or "").rpartition(".")[2]
    return word if _WORD.fullmatch(word) and not word.startswith("val_") else None


def _role(step: Step, position: int, is_constant: bool, has_x: bool) -> str:
    op_type = step.node.op_type
    roles = _ROLES.get(op_type, ())
    if op_type.endswith("Normalization"):
        roles = ("", "scale", "bias", "mean", "variance")
    elif op_type.startswith("Reduce"):
        roles = ("", "axes")
    if position < len(roles) and roles[position]:
        return roles[position]
    if is_constant:
        return _CONSTANT_ROLES.get(op_type, "c")
    return "skip" if op_type == "Add" and has_x else "x"


def _apply(node: ir.Node, operands: list[_Term | None]) -> _Term:
    given = [term for term in operands if term is not None]
    op_type, attributes = node.op_type, node.attributes
    if op_type == "Constant" and node.outputs:
        return _number(literal(constant(node.outputs[0])) or "constant")
    if op_type in _INFIX and len(given) > 1:
        term = given[0]
        for other in given[1:]:
            term = _infix(*_INFIX[op_type], term, other)
        return term
    if len(given) == 1:
        if op_type in _PREFIX:
            symbol, binding = _PREFIX[op_type]
            return _Term(symbol + given[0].at_least(binding + 1), binding)
        if op_type == "Reciprocal":
            return _infix(*_INFIX["Div"], _Term("1"), given[0])
        if op_type == "Cast" and "to" in attributes and isinstance(attributes["to"].value, int):
            return _Term(f"{type_name(attributes['to'].value)}({given[0].text})")
    while operands and operands[-1] is None:
        operands.pop()
    arguments = ["_" if term is None else term.text for term in operands]
    arguments += [
        f"{_identifier(name)}={_attribute(attribute.value)}"
        for name, attribute in attributes.items()
        if name not in _QUIET_ATTRIBUTES
    ]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])(?!NaN|N$)|(?<=[A-Z]{2})(?=[A-Z][a-z])", "_", op_type)
    name = words.lower().replace("normalization", "norm").removeprefix("reduce_")
    return _Term(f"{_identifier(name)}({', '.join(arguments)})")


def _infix(symbol: str, binding: int, left: _Term, right: _Term) -> _Term:
    # Operands may swap, but nothing regroups: (a + b) + c and a + (b + c) round differently.
    saves_parentheses = right.binding == binding != left.binding
    reads_in_order = (
        symbol == "+" and left.is_input and (right.text.endswith(")") or "bias" in left.text)
    )
    if symbol in _COMMUTATIVE and (saves_parentheses or reads_in_order):
        left, right = right, left
    if binding == _POWER:
        return _Term(f"{left.at_least(_ATOM)}**{right.at_least(_SIGN)}", binding)
    first = left.at_least(binding + (binding == _COMPARISON))
    return _Term(f"{first} {symbol} {right.at_least(binding + 1)}", binding)


def _number(text: str) -> _Term:
    return _Term(text, _SIGN if text.startswith("-") else _ATOM)


def _attribute(value: object) -> str:
    if isinstance(value, int | float):
        return digits(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_attribute, value))}]"
    return _identifier(value) if isinstance(value, str) else "..."


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", text[:40])
