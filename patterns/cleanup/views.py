"""Shorter ways to write chains of reshapes and transposes."""

import onnx_ir as ir

from onnxfuse.patterns.editing import Editor, attribute, is_quantized
from onnxfuse.patterns.facts.dims import Dim, Shape, low, product

RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")


def constant_target(source: Shape | None, shape: Shape | None) -> list[int] | None:
    """A Reshape target that turns `source` into `shape` in every run, empty tensors included."""
    if shape is None:
        return None
    target = []
    for axis, dim in enumerate(shape):
        if isinstance(dim, int) and dim > 0:
            target.append(dim)
        else:
            target.append(0 if source and source[axis : axis + 1] == (dim,) else -1)
    if -1 not in target:
        return target
    solvable = all(low(dim) > 0 for dim, entry in zip(shape, target, strict=True) if entry == 0)
    return target if solvable and target.count(-1) == 1 else None


def _reshape_to(editor: Editor, node: ir.Node, source: ir.Value | None) -> bool:
    """Makes `node` a Reshape of `source` with a constant target, if there is one."""
    target = constant_target(editor.facts.shape(source), editor.facts.shape(node.outputs[0]))
    if target is not None:
        editor.rewrite(node, "Reshape", [source, editor.constant(target)])
    return target is not None


def fix_target(editor: Editor, node: ir.Node) -> str | None:
    """Gives a Reshape or an Expand a constant in the place of a computed target."""
    facts = editor.facts
    if len(node.inputs) != 2 or facts.is_constant(node.inputs[1]):
        return None
    source, items = facts.shape(node.inputs[0]), facts.items(node.inputs[1])
    if node.op_type == "Reshape":
        # Where the target depends on data, a mismatch is an error that the user should still see.
        done = items is not None and _reshape_to(editor, node, node.inputs[0])
        return "target made constant" if done else None
    if source is None or items is None:
        return None
    padded: Shape = (1,) * (len(items) - len(source)) + source
    target: list[int] = []
    for item, dim in zip(items, padded[len(padded) - len(items) :], strict=True):
        if item != dim and not isinstance(item, int):
            return None
        target.append(item if isinstance(item, int) else 1)
    node.replace_input_with(1, editor.constant(target))
    return "target made constant"


def _inserted_ones(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 that make `long` out of `short`."""
    axes: list[int] = []
    for axis, dim in enumerate(long):
        position = axis - len(axes)
        if short[position : position + 1] != (dim,):
            if dim != 1:
                return None
            axes.append(axis)
    return axes if len(long) - len(axes) == len(short) else None


def merge_reshapes(editor: Editor, node: ir.Node) -> str | None:
    inner = editor.producer(node.inputs[0], *RESHAPES)
    if inner is None:
        return None
    facts, source = editor.facts, inner.inputs[0]
    before, after = facts.shape(source), facts.shape(node.outputs[0])
    if before is not None and after is not None:
        if before == after and editor.replace(node, [source]):
            return "views merged"
        for op, axes in (
            ("Unsqueeze", _inserted_ones(before, after)),
            ("Squeeze", _inserted_ones(after, before)),
        ):
            if axes:
                editor.rewrite(node, op, *editor.with_list(source, "axes", axes))
                return "views merged"
    if _reshape_to(editor, node, source):
        return "views merged"
    if node.op_type == "Reshape" and _copies_alike(editor, node, before):
        node.replace_input_with(0, source)
        return "views merged"
    return None


def _copies_alike(editor: Editor, node: ir.Node, other: Shape | None) -> bool:
    """Whether a Reshape's zeros would mean the same for an input of the shape `other`."""
    if attribute(node, "allowzero"):
        return True
    items, shape = editor.facts.items(node.inputs[-1]), editor.facts.shape(node.inputs[0])
    return items is not None and all(
        item == -1
        or low(item) > 0
        or (shape is not None and other is not None and shape[axis:][:1] == other[axis:][:1])
        for axis, item in enumerate(items)
    )


def _permutation(editor: Editor, node: ir.Node) -> list[int] | None:
    perm, shape = attribute(node, "perm"), editor.facts.shape(node.inputs[0])
    if perm is not None:
        return list(perm) if sorted(perm) == list(range(len(perm))) else None
    return None if shape is None else list(reversed(range(len(shape))))


def merge_transposes(editor: Editor, node: ir.Node) -> str | None:
    inner = editor.producer(node.inputs[0], "Transpose")
    if inner is None:
        return None
    first, second = _permutation(editor, inner), _permutation(editor, node)
    if not first or not second or len(first) != len(second):
        return None
    editor.rewrite(node, "Transpose", inner.inputs, {"perm": [first[axis] for axis in second]})
    return "views merged"


def transpose_in_place(editor: Editor, join: ir.Node) -> str | None:
    """Joining axes, transposing and parting the same axes again is one Transpose.

    If the leading axis is parted in another way than it was joined, a Reshape does that first.
    """
    transpose = editor.only_user(join.outputs[0])
    if transpose is None or transpose.op_type != "Transpose" or is_quantized(join):
        return None
    node = editor.only_user(transpose.outputs[0])
    if node is None or node.op_type not in RESHAPES or node.inputs[0] is not transpose.outputs[0]:
        return None
    facts, perm = editor.facts, _permutation(editor, transpose)
    before, joined = facts.shape(join.inputs[0]), facts.shape(join.outputs[0])
    source, after = join.inputs[0], facts.shape(node.outputs[0])
    if not before or not joined or not after or not perm or len(perm) != len(joined):
        return None
    if (axes := _parted_permutation(before, joined, perm, after)) is None:
        parted = (*after[: len(after) - len(joined) + 1], *joined[1:])
        axes = _parted_permutation(parted, joined, perm, after) if perm[0] == 0 else None
        if axes is None or (target := constant_target(before, parted)) is None:
            return None
        source = editor.insert(node, "Reshape", [source, editor.constant(target)])
    editor.rewrite(node, "Transpose", [source], {"perm": axes})
    return "views merged"


def _parted_permutation(
    before: Shape, joined: Shape, perm: list[int], after: Shape
) -> list[int] | None:
    """What turns `before` into `after`, if `joined` only joins its axes and goes through `perm`."""
    groups, end = [], 0
    for dim in joined:
        start = end
        size: Dim = 1
        while end < len(before) and (size != dim or before[end] == 1):
            size, end = size * before[end], end + 1
        if size != dim:
            return None
        groups.append(range(start, end))
    axes = [axis for group in perm for axis in groups[group]]
    return axes if end == len(before) and tuple(before[axis] for axis in axes) == after else None


def unflatten_gemm(editor: Editor, node: ir.Node) -> str | None:
    """Flattening rows for a Gemm and restoring them afterwards is a MatMul and an Add."""
    gemm = editor.producer(node.inputs[0], "Gemm")
    flatten = editor.producer(gemm.inputs[0], *RESHAPES) if gemm else None
    if gemm is None or flatten is None or editor.only_user(gemm.outputs[0]) is not node:
        return None
    facts, (rows, weight, bias) = editor.facts, (*gemm.inputs, None)[:3]
    before, after = facts.shape(flatten.inputs[0]), facts.shape(node.outputs[0])
    defaults = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    if (
        not before
        or not after
        or not (matrix := facts.shape(weight))
        or facts.shape(rows) != (product(after[:-1]), matrix[0])
        or matrix[1:] != after[-1:]
        or facts.shape(bias) != after[-1:]
        or any(attribute(gemm, name, value) != value for name, value in defaults.items())
    ):
        return None
    source, wanted = flatten.inputs[0], (*after[:-1], matrix[0])
    if before != wanted:
        if (target := constant_target(before, wanted)) is None:
            return None
        source = editor.insert(node, "Reshape", [source, editor.constant(target)])
    editor.rewrite(node, "Add", [editor.insert(node, "MatMul", [source, weight]), bias])
    return "Gemm unflattened"


def vector_as_column(editor: Editor, node: ir.Node) -> str | None:
    """ONNX Runtime folds a Transpose into a MatMul, and then gets its product by a vector wrong.

    The other rules can bring the two together, in a model that it ran rightly.
    """
    matrix, vector = node.inputs
    if len(editor.facts.shape(vector) or ()) != 1 or not _follows_transpose(editor, matrix):
        return None
    inputs, attributes = editor.with_list(vector, "axes", [1])
    column = editor.insert(node, "Unsqueeze", inputs, **attributes)
    last = len(editor.facts.shape(matrix) or ()) - 1
    product = editor.insert(node, "MatMul", [matrix, column])
    editor.rewrite(node, "Squeeze", *editor.with_list(product, "axes", [last]))
    return "vector made a column"


def _follows_transpose(editor: Editor, value: ir.Value | None) -> bool:
    """Whether only scales and casts, which ONNX Runtime folds in too, lie between."""
    while node := editor.producer(value, "Cast", "Div", "Mul"):
        variables = [given for given in node.inputs if editor.facts.size(given) != 1]
        if len(variables) != 1:
            return False
        (value,) = variables
    return bool(editor.producer(value, "Transpose")) and len(editor.facts.shape(value) or ()) > 1


def pad_in_conv(editor: Editor, node: ir.Node) -> str | None:
    """A Conv pads with zeros by itself."""
    pad = editor.producer(node.inputs[0], "Pad")
    if pad is None or attribute(pad, "mode", "constant") != "constant" or attribute(pad, "value"):
        return None
    pads, (_, _, fill, axes) = editor.integers(pad, 1, "pads"), (*pad.inputs, None, None, None)[:4]
    zero = editor.facts.constant(fill)
    if not pads or axes is not None or (fill is not None and (zero is None or zero.any())):
        return None
    rank = len(pads) // 2
    if min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]):
        return None
    spatial = pads[2:rank] + pads[rank + 2 :]
    own = attribute(node, "pads") or [0] * len(spatial)
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET" or len(own) != len(spatial):
        return None
    node.attributes["pads"] = ir.AttrInt64s(
        "pads", [a + b for a, b in zip(own, spatial, strict=True)]
    )
    node.replace_input_with(0, pad.inputs[0])
    return "padding moved into Conv"
