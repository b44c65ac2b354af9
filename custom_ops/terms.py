"""Bodies written as nested calls, for kernels that come from no model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxfuse.custom_ops.body import Attribute, Body, Call, Literal, Operand
from onnxfuse.custom_ops.dtypes import DType

OPSET = 29

type Argument = Term | Literal | float


@dataclass(frozen=True, eq=False)
class Term:
    """An input, or the result of an op from the table."""

    op_type: str = ""
    arguments: tuple[Argument, ...] = ()
    attributes: tuple[tuple[str, Attribute], ...] = ()
    domain: str = ""

    def __add__(self, other: Argument) -> Term:
        return apply("Add", self, other)

    def __sub__(self, other: Argument) -> Term:
        return apply("Sub", self, other)

    def __mul__(self, other: Argument) -> Term:
        return apply("Mul", self, other)


def apply(op_type: str, /, *arguments: Argument, **attributes: Attribute) -> Term:
    """The result of a standard op."""
    return Term(op_type, arguments, tuple(sorted(attributes.items())))


def trace(formula: Callable[..., Term], inputs: Sequence[Operand], numbers: DType) -> Body:
    """The body that `formula` spells. Python numbers in it become constants of type `numbers`."""
    parameters = [Term() for _ in inputs]
    values: dict[Term | Literal, int] = {term: index for index, term in enumerate(parameters)}
    calls: list[Call] = []

    def emit(argument: Argument) -> int:
        term = argument if isinstance(argument, Term | Literal) else scalar(argument, numbers)
        if term not in values:
            if isinstance(term, Literal):
                calls.append(Call("Constant", (), (("value", term),)))
            else:
                operands = tuple(map(emit, term.arguments))
                calls.append(Call(term.op_type, operands, term.attributes, domain=term.domain))
            values[term] = len(values)
        return values[term]

    result = emit(formula(*parameters))
    return Body(tuple(inputs), tuple(calls), (result,), OPSET)


def scalar(value: float, dtype: DType) -> Literal:
    """A constant of rank 0."""
    return Literal(dtype, (), (value,))
