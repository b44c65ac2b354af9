"""Moves shape arithmetic into the regions that use it, so that no node has to compute it.

The host function then reads the dimensions itself. It may read them from a region's own inputs,
or from the graph's. Any other tensor would have to be kept in memory for its shape alone.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxfuse.custom_ops import table
from onnxfuse.custom_ops.body import Call, Operand, Role, UnsupportedError
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.functions import literal_of
from onnxfuse.custom_ops.lowering import lower
from onnxfuse.patterns.editing import Editor
from onnxfuse.patterns.steps import DTYPES, Part, Reading, assemble_body

if TYPE_CHECKING:
    from onnxfuse.patterns.planning import Region

_ITEMS = Operand(DType.int64, Role.HOST)
_MOST_NODES = 32
_INTEGER_CONSTANTS = 9
"""The first opset in which a body can hold them."""


def take_in_dimensions(region: Region, editor: Editor, places: Mapping[ir.Node, int]) -> None:
    """Gives a region its own copy of the nodes that make its shape operands, where it can."""
    own = dict(region.inputs)
    pending = [value for value, operand in region.inputs if operand == _ITEMS]
    parts: dict[ir.Node, Part] = {}
    while pending and len(parts) < _MOST_NODES and editor.opset >= _INTEGER_CONSTANTS:
        node = pending.pop().producer()
        if node is not None and node not in parts and (part := _part(node, own, editor)):
            parts[node] = part
            pending += [value for value, reading in part.sources() if reading == _ITEMS]
    if not parts:
        return
    parts = {node: parts[node] for node in sorted(parts, key=places.__getitem__)}
    read = [*region.inputs, *(source for part in parts.values() for source in part.sources())]
    inputs = [source for source in dict.fromkeys(read) if source[0].producer() not in parts]
    calls = [*parts.values(), *(step.as_part() for step in region.steps)]
    body = assemble_body(calls, inputs, region.outputs, editor.opset)
    body = body._replace(is_widened=region.body.is_widened)
    with contextlib.suppress(UnsupportedError):  # past a limit, or a dimension is also data
        lower(body)
        region.inputs, region.body, region.arithmetic = inputs, body, parts


def _part(node: ir.Node, own: Mapping[ir.Value, Operand], editor: Editor) -> Part | None:
    if (
        node.graph is not editor.graph
        or (node.domain, node.op_type) not in table.DIMENSIONS
        or not editor.is_free(node)
        or editor.facts.listed(node.outputs[0]) is None
        or not all(isinstance(a.value, int) for a in node.attributes.values())
    ):
        return None
    readings: Sequence[Reading | None] = [
        _measured(value, own, editor) if node.op_type == "Shape" else _listed(value, editor)
        for value in node.inputs
    ]
    if None in readings:
        return None
    attributes = tuple(sorted((a.name, a.value) for a in node.attributes.values()))
    return Part(Call(node.op_type, (), attributes), node.inputs, readings, node.outputs)


def _listed(value: ir.Value | None, editor: Editor) -> Reading | None:
    if editor.facts.listed(value) is None:
        return None
    array = editor.facts.constant(value)
    return _ITEMS if array is None else literal_of(array)


def _measured(
    value: ir.Value | None, own: Mapping[ir.Value, Operand], editor: Editor
) -> Operand | None:
    if value is not None and value in own:
        return own[value]
    given = editor.facts.dtype(value)
    # On the CPU, a widened region's float16 input is cast as a whole.
    if value is None or given not in DTYPES or given == ir.DataType.FLOAT16:
        return None
    return Operand(DTYPES[given]) if value.is_graph_input() and not value.is_initializer() else None
