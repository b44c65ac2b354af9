"""Gathers whose indices only count, which are slices.

Exporters write `mask[arange(batch)[:, None], arange(length)]` so. A slice is a view, which the
region that reads it takes in, and then nothing needs the indices.
"""

import numpy as np
import onnx_ir as ir

from onnxfuse.patterns.cleanup.views import RESHAPES
from onnxfuse.patterns.editing import Editor, attribute, is_quantized
from onnxfuse.patterns.facts.dims import Dim, Shape, product
from onnxfuse.patterns.facts.views import ENDLESS

MAX_DEPTH = 8  # Nodes followed back from the indices.
_RULE = "gather made a slice"


def gather_as_slice(editor: Editor, node: ir.Node) -> str | None:
    """A Gather of rows 0, 1, 2 and so on, whatever the shape of the indices."""
    indices = node.inputs[1]
    shape = editor.facts.shape(indices)
    if not shape or not _may_change(editor, node) or attribute(node, "axis", 0):
        return None
    try:
        counting = tuple(0 if dim == 1 else product(shape[i + 1 :]) for i, dim in enumerate(shape))
        if _strides(editor, indices, MAX_DEPTH) != counting:
            return None
    except OverflowError:  # a polynomial past its limits
        return None
    size = editor.insert(
        node, "Reshape", [editor.insert(node, "Size", [indices]), editor.constant([1])]
    )
    _take_corner(editor, node, size, 1, editor.insert(node, "Shape", [indices]))
    return _RULE


def gather_nd_as_slice(editor: Editor, node: ir.Node) -> str | None:
    """A GatherND in which each coordinate counts along an axis of its own, or stays zero."""
    facts, join = editor.facts, editor.producer(node.inputs[1], "Concat")
    if join is None or not _may_change(editor, node) or attribute(node, "batch_dims", 0):
        return None
    shape, *others = {facts.shape(part) for part in join.inputs}
    if others or not shape or shape[-1] != 1 or attribute(join, "axis") not in (-1, len(shape) - 1):
        return None
    try:
        coordinates = [_strides(editor, part, MAX_DEPTH) for part in join.inputs]
    except OverflowError:
        return None
    last, axes = len(shape) - 1, []
    for strides in coordinates:
        if strides is None or [stride for stride in strides if stride != 0] not in ([], [1]):
            return None
        axes.append(strides.index(1) if 1 in strides else last)
    if [axis for axis in axes if axis != last] != [i for i, dim in enumerate(shape) if dim != 1]:
        return None
    dims = editor.insert(node, "Shape", [join.inputs[0]])
    ends, outer = (
        editor.insert(node, "Gather", [dims, editor.constant(chosen)])
        for chosen in (axes, range(last))
    )
    _take_corner(editor, node, ends, len(axes), outer)
    return _RULE


def _may_change(editor: Editor, node: ir.Node) -> bool:
    """A table stays: its slice would have a length that is not proven to be that of the indices."""
    facts, (data, indices) = editor.facts, node.inputs
    return editor.opset >= 14 and not (
        facts.is_constant(data)
        or facts.is_constant(indices)
        or facts.is_shape_data(data)
        or is_quantized(node)
    )


def _take_corner(editor: Editor, node: ir.Node, ends: ir.Value, rank: int, outer: ir.Value) -> None:
    """Makes a gather slice its first `rank` axes up to `ends`, and give them the shape `outer`.

    An index past the data's end makes the Reshape fail. The next round shortens the arithmetic.
    """
    data = node.inputs[0]
    corner = editor.insert(node, "Slice", [data, editor.constant([0] * rank), ends])
    bounds = editor.constant([rank]), editor.constant([ENDLESS])
    inner = editor.insert(node, "Slice", [editor.insert(node, "Shape", [data]), *bounds])
    target = editor.insert(node, "Concat", [outer, inner], axis=0)
    editor.rewrite(node, "Reshape", [corner, target], {"allowzero": 1})


def _strides(editor: Editor, value: ir.Value | None, depth: int) -> Shape | None:
    """For integers that start at zero and rise evenly, how much they rise along each axis."""
    facts, shape = editor.facts, editor.facts.shape(value)
    if shape is None or not depth:
        return None
    if (array := facts.constant(value)) is not None:
        steps = [
            int(np.moveaxis(array, axis, -1).flat[1]) if length > 1 and array.size else 0
            for axis, length in enumerate(array.shape)
        ]
        is_even = (np.tensordot(steps, np.indices(array.shape), 1) == array).all()
        return tuple(steps) if is_even else None
    node = editor.producer(value, "Add", "Expand", "Mul", "Range", *RESHAPES)
    if node is None:
        return None

    def spread(operand: ir.Value | None) -> Shape | None:
        """An operand's strides after broadcasting, which must not stretch an axis that rises."""
        strides, own = _strides(editor, operand, depth - 1), facts.shape(operand) or ()
        if strides is None:
            return None
        axes = zip(strides, own, shape[len(shape) - len(own) :], strict=True)
        is_whole = all(stride == 0 or before == after for stride, before, after in axes)
        return (0,) * (len(shape) - len(own)) + strides if is_whole else None

    match node.op_type, node.inputs:
        case "Range", (start, _, step):
            counts = facts.items(start) == (0,) and facts.items(step) == (1,)
            return (int(shape != (1,)),) if counts else None
        case "Expand", (operand, _):
            return spread(operand)
        case "Add", (left, right):
            a, b = spread(left), spread(right)
            return (
                None if a is None or b is None else tuple(x + y for x, y in zip(a, b, strict=True))
            )
        case "Mul", (left, right):
            for operand, other in ((left, right), (right, left)):
                if (factor := _number(editor, other)) is not None and (strides := spread(operand)):
                    return tuple(stride * factor for stride in strides)
        case op, (operand, *_) if op in RESHAPES:
            strides, own = _strides(editor, operand, depth - 1), facts.shape(operand) or ()
            if strides is not None and [d for d in own if d != 1] == [d for d in shape if d != 1]:
                kept = (stride for stride, dim in zip(strides, own, strict=True) if dim != 1)
                return tuple(0 if dim == 1 else next(kept) for dim in shape)
    return None


def _number(editor: Editor, value: ir.Value | None) -> Dim | None:
    """The only element of a tensor, which may be a Range that puts a dimension on the device."""
    if editor.facts.size(value) != 1:
        return None
    node = editor.producer(value, "Range")
    items = editor.facts.items(node.inputs[0] if node else value)
    return items[0] if items else None
