"""Reads a region's body through the op table, as described tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxfuse.custom_ops import table, tensors
from onnxfuse.custom_ops.body import Body, Call, Literal, Role, UnsupportedError
from onnxfuse.custom_ops.expr import Expr, constant, make
from onnxfuse.custom_ops.host.tables import RuleKind
from onnxfuse.custom_ops.table import Op
from onnxfuse.custom_ops.tensors import Input, Known, Listed, Tensor


def trace_values(body: Body) -> list[Tensor]:
    """Every value of a body, in the order in which they are numbered."""
    values: list[Tensor] = [
        Input(operand.dtype, tensors.rule(RuleKind.SHAPE_OF, numbers=[n]), n, operand.role)
        for n, operand in enumerate(body.inputs)
    ]
    for call in body.calls:
        operands = [None if number is None else values[number] for number in call.inputs]
        values += trace_call(call, operands, body.opset)
    return values


def trace_call(call: Call, operands: Sequence[Tensor | None], opset: int) -> list[Tensor]:
    """One node's outputs."""
    attributes = dict(call.attributes)
    if call.op_type == "Constant" and isinstance(value := attributes.get("value"), Literal):
        return [tensors.known(value)]
    key, variables = (call.domain, call.op_type), [x for x in operands if not isinstance(x, Known)]
    is_arithmetic = call.op_type == "Shape" or (variables and all(map(_is_list, variables)))
    op = (table.DIMENSIONS.get(key) if is_arithmetic else None) or table.find(*key)
    if op is None:
        raise UnsupportedError(f"there is no kernel for {call.op_type}")
    if not operands or operands[0] is None:
        raise UnsupportedError(f"{op.name} has no input")
    if operands[0].dtype not in op.dtypes:
        raise UnsupportedError(f"there is no kernel for {op.name} on {operands[0].dtype.name}")
    try:
        if op is table.ELEMENTWISE.get(key):
            result = _elementwise(op, operands, attributes, opset)
        else:
            result = op.call(operands, attributes, opset=opset, outputs=call.outputs)
    except (AttributeError, ValueError, OverflowError) as error:
        raise UnsupportedError(f"{op.name}'s inputs or attributes are malformed") from error
    results = result if isinstance(result, list) else [result]
    if len(results) != call.outputs:
        raise UnsupportedError(f"{op.name} is fused only with one output")
    return results


def _is_list(operand: Tensor | None) -> bool:
    return isinstance(operand, Listed) or (isinstance(operand, Input) and operand.role is Role.HOST)


def _elementwise(
    op: Op, operands: Sequence[Tensor | None], attributes: Mapping[str, Any], opset: int
) -> Tensor:
    types = [None if operand is None else operand.dtype for operand in operands]
    stand_ins = [
        operand and _stand_in(operand, position) for position, operand in enumerate(operands)
    ]
    read = {
        position: operand
        for position, operand in enumerate(operands)
        if operand is not None and position not in op.type_only
    }
    for position in read.keys() & op.per_axis:
        read[position] = tensors.along(read[position], read[0].shape, attributes.get("axis", 1))

    def formula(*elements: Expr) -> Expr:
        given = dict(enumerate(stand_ins)) | dict(zip(read, elements, strict=True))
        result: Expr = op.call(list(given.values()), attributes, types=types, opset=opset)
        return result

    trial = formula(*(stand_ins[position] for position in read))  # type: ignore[arg-type]
    return tensors.apply(formula, *read.values(), dtype=op.result_type(trial, types))


def _stand_in(operand: Tensor, position: int) -> Expr:
    if isinstance(operand, Known) and len(operand.value.items) == 1:
        return constant(operand.value.items[0], operand.dtype)
    return make("argument", operand.dtype.widened, detail=position)
