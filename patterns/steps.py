"""What a kernel makes of one node, and of several together."""

import enum
import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse.custom_ops import table
from onnxfuse.custom_ops.body import Attribute, Body, Call, Literal, Operand, Role, UnsupportedError
from onnxfuse.custom_ops.dtypes import FLOATS, DType
from onnxfuse.custom_ops.functions import literal_of
from onnxfuse.custom_ops.host.tables import MAX_RANK
from onnxfuse.custom_ops.lowering import lower
from onnxfuse.custom_ops.tensors import trailing_axes
from onnxfuse.patterns.facts import Facts

type Reading = Operand | Literal
"""How a node takes one input: from outside the region, or as a constant in its body."""
type Source = tuple[ir.Value, Operand]
"""An input of a region."""

MOST_REDUCED_AXES = 4
ALIASES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
PICKS = ("Slice", "Gather")
"""The ops that read no more than they write."""
DTYPES = {ir.DataType(dtype): dtype for dtype in DType}
_PLAIN_ATTRIBUTES = {
    ir.AttributeType[name] for name in ("INT", "FLOAT", "STRING", "INTS", "FLOATS")
}


class Kind(enum.StrEnum):
    """The sorts of op, named as `--only` and `--skip` name them."""

    ELEMENTWISE = "elementwise"
    VIEW = "views"
    REDUCTION = "reductions"
    PRODUCT = "products"


_KINDS = {
    Kind.ELEMENTWISE: table.ELEMENTWISE,
    Kind.VIEW: table.VIEWS,
    Kind.REDUCTION: table.REDUCTIONS,
    Kind.PRODUCT: table.PRODUCTS,
}


class Part(NamedTuple):
    """One call in a body, before its values are numbered."""

    call: Call
    inputs: Sequence[ir.Value | None]
    readings: Sequence[Reading | None]
    outputs: Sequence[ir.Value]

    def sources(self) -> list[Source]:
        """What it reads, constants in the body aside."""
        pairs = zip(self.inputs, self.readings, strict=True)
        return [(v, how) for v, how in pairs if v is not None and isinstance(how, Operand)]


@dataclass(eq=False, slots=True)
class Step:
    """A node that a kernel can compute."""

    node: ir.Node
    kind: Kind
    readings: tuple[Reading | None, ...]
    outputs: tuple[ir.Value, ...]
    opset: int
    row_rank: int
    """How many trailing axes it reduces."""
    alone: Body
    """The body of a region that holds nothing else."""
    _sources: list[Source] | None = field(default=None, init=False)

    @property
    def is_alias(self) -> bool:
        """Whether ONNX Runtime runs it without touching the data."""
        return self.node.op_type in ALIASES

    def as_part(self) -> Part:
        """The node as a call in a body."""
        return Part(self.alone.calls[-1], self.node.inputs, self.readings, self.outputs)

    def sources(self) -> list[Source]:
        """Those of its part, remembered."""
        if self._sources is None:
            self._sources = self.as_part().sources()
        return self._sources

    def with_coefficient(self, position: int, facts: Facts) -> None:
        """Moves a one-element constant into the body, where it can shape the code."""
        array = facts.constant(self.node.inputs[position])
        if array is not None and _can_hold(literal := literal_of(array), self.opset):
            self.readings = (*self.readings[:position], literal, *self.readings[position + 1 :])
            self._sources = None


def read_step(node: ir.Node, opset: int, facts: Facts) -> Step:
    """Raises `UnsupportedError` if no kernel can compute the node."""
    key = ("" if node.domain == "ai.onnx" else node.domain), node.op_type
    op = table.find(*key)
    if op is None or node.overload:
        raise UnsupportedError(f"there is no kernel for {node.op_type}")
    outputs = tuple(node.outputs)
    while outputs and not outputs[-1].name and not outputs[-1].uses():
        outputs = outputs[:-1]
    if not any(value.uses() or value.is_graph_output() for value in outputs):
        raise UnsupportedError("nothing uses its result")
    if facts.is_constant(outputs[0]):
        raise UnsupportedError("it is constant, so ONNX Runtime computes it once, at load")
    if facts.is_shape_data(outputs[0]):
        raise UnsupportedError("it computes a shape, which ONNX Runtime does on the host")
    if node.op_type == "Softplus" and facts.dtype(outputs[0]) == ir.DataType.DOUBLE:
        raise UnsupportedError("in float64, ONNX Runtime overflows from 710 on, and ours does not")
    if len(facts.shape(outputs[0]) or ()) > MAX_RANK:
        raise UnsupportedError(f"its result has more than {MAX_RANK} dimensions")
    readings = tuple(
        None if value is None else _reading(value, position, op, opset, facts)
        for position, value in enumerate(node.inputs)
    )
    attributes = tuple(sorted(map(_attribute, node.attributes.values()))) if node.attributes else ()
    alone = _alone(key, readings, attributes, len(outputs), opset)
    if isinstance(alone, str):
        raise UnsupportedError(alone)
    if facts.dtype(outputs[0]) not in (None, ir.DataType(lower(alone).outputs[0].dtype)):
        raise UnsupportedError("its result has another type than its kernel would give")
    kind = next(kind for kind, ops in _KINDS.items() if key in ops)
    row_rank = _row_rank(node, alone, facts) if kind is Kind.REDUCTION else 0
    return Step(node, kind, readings, outputs, opset, row_rank, alone)


def _can_hold(literal: Literal, opset: int) -> bool:
    return opset >= 9 or literal.dtype in FLOATS


def _reading(value: ir.Value, position: int, op: table.Op, opset: int, facts: Facts) -> Reading:
    given = facts.dtype(value)
    if given not in DTYPES:
        what = "is unknown" if given is None else f"is {given.name.lower()}, which has no kernel"
        raise UnsupportedError(f"the type of its input {value.name!r} {what}")
    if len(facts.shape(value) or ()) > MAX_RANK:
        raise UnsupportedError(f"its input {value.name!r} has more than {MAX_RANK} dimensions")
    is_shape = position in op.shape_inputs
    array = facts.constant(value) if is_shape or facts.size(value) == 1 else None
    is_scalar = array is not None and array.size == 1
    is_structural = is_shape or (is_scalar and position in op.structural)
    if array is not None and is_structural and _can_hold(literal := literal_of(array), opset):
        return literal
    return _operand(
        DTYPES[given], Role.HOST if is_shape else Role.SCALAR if is_scalar else Role.TENSOR
    )


_operand = functools.cache(Operand)


def _attribute(attribute: ir.Attr) -> tuple[str, Attribute]:
    if attribute.is_ref():
        raise UnsupportedError(
            f"its function's callers do not agree on its attribute {attribute.name!r}"
        )
    if attribute.type not in _PLAIN_ATTRIBUTES:
        raise UnsupportedError(
            f"its attribute {attribute.name!r} is of a kind that no kernel takes"
        )
    is_list = isinstance(attribute.value, list | tuple)
    return attribute.name, tuple(attribute.value) if is_list else attribute.value


@functools.lru_cache(maxsize=4096)
def _alone(
    key: tuple[str, str],
    readings: tuple[Reading | None, ...],
    attributes: tuple[tuple[str, Attribute], ...],
    outputs: int,
    opset: int,
) -> Body | str:
    """A body of one op, or why it has no kernel."""
    operands = [reading for reading in readings if isinstance(reading, Operand)]
    literals = [reading for reading in readings if isinstance(reading, Literal)]
    outside, inside = iter(range(len(operands))), iter(range(len(operands), len(readings)))
    inputs = tuple(
        reading and next(inside if isinstance(reading, Literal) else outside)
        for reading in readings
    )
    calls = (*map(_constant, literals), Call(key[1], inputs, attributes, outputs, key[0]))  # type: ignore[arg-type]
    first = len(operands) + len(literals)
    body = Body(tuple(operands), calls, tuple(range(first, first + outputs)), opset)
    try:
        lower(body)
    except UnsupportedError as error:
        return str(error)
    return body


def _constant(literal: Literal) -> Call:
    return Call("Constant", (), (("value", literal),))


def _row_rank(node: ir.Node, alone: Body, facts: Facts) -> int:
    shape = facts.shape(node.inputs[0])
    rank = None if shape is None else len(shape)
    # GroupNormalization reduces its input as [batch, groups, rest], over the channels' axis too.
    is_grouped = node.op_type == "GroupNormalization"
    count = trailing_axes(lower(alone).rows[0], rank)
    if count is None or not 0 < count + is_grouped <= MOST_REDUCED_AXES:
        limit = f"at most {MOST_REDUCED_AXES}"
        raise UnsupportedError(f"its axes are not known to be the last ones, and {limit}")
    return 1 if is_grouped else count


def body_of(steps: Sequence[Step], inputs: Sequence[Source], outputs: Iterable[ir.Value]) -> Body:
    """The body that computes `steps`, which are in order."""
    return assemble_body([step.as_part() for step in steps], inputs, outputs, steps[0].opset)


def assemble_body(
    parts: Iterable[Part], inputs: Sequence[Source], outputs: Iterable[ir.Value], opset: int
) -> Body:
    """The body that makes some calls in order. Each constant stands before its first use."""
    numbers: dict[object, int] = {source: number for number, source in enumerate(inputs)}
    calls, made = [], len(inputs)
    for call, values, readings, results in parts:
        arguments: list[int | None] = []
        for value, reading in zip(values, readings, strict=True):
            key = (
                reading
                if isinstance(reading, Literal)
                else value
                if value in numbers
                else (value, reading)
            )
            if isinstance(key, Literal) and key not in numbers:
                calls.append(_constant(key))
                numbers[key], made = made, made + 1
            arguments.append(None if reading is None else numbers[key])
        calls.append(
            Call(call.op_type, tuple(arguments), call.attributes, call.outputs, call.domain)
        )
        numbers.update(zip(results, range(made, made := made + len(results)), strict=True))
    operands = tuple(operand for _, operand in inputs)
    return Body(operands, tuple(calls), tuple(numbers[value] for value in outputs), opset)


def boundary(steps: Collection[Step]) -> tuple[list[Source], list[ir.Value]]:
    """What `steps` read from outside, and which of their results are needed there."""
    nodes = {step.node for step in steps}
    inputs = dict.fromkeys(
        source for step in steps for source in step.sources() if source[0].producer() not in nodes
    )
    outputs = [
        value
        for step in steps
        for value in step.outputs
        if value.is_graph_output() or any(user not in nodes for user, _ in value.uses())
    ]
    return list(inputs), outputs
