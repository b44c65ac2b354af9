"""Nodes that give back one of their inputs exactly, and operands that need no expanding."""

import numpy as np
import onnx_ir as ir

from onnxfuse.patterns.editing import Editor, attribute
from onnxfuse.patterns.facts.info import MAX_ITEMS

# The constant that leaves the other operand as it is, and the positions it may have.
# In floating point it is x + -0.0 that is always x, while -0.0 + 0.0 is 0.0.
_NEUTRAL = {
    "Add": (-0.0, (0, 1)),
    "And": (1.0, (0, 1)),
    "Div": (1.0, (1,)),
    "Mul": (1.0, (0, 1)),
    "Or": (0.0, (0, 1)),
    "Pow": (1.0, (1,)),
    "Sub": (0.0, (1,)),
}
_SAME_IF_SAME_SHAPE = ("Expand", "Flatten", "Reshape", "Squeeze", "Tile", "Unsqueeze")
MAYBE_NO_OPS = (
    *_NEUTRAL,
    *_SAME_IF_SAME_SHAPE,
    *(
        "Cast",
        "Concat",
        "Dropout",
        "Identity",
        "Not",
        "Pad",
        "Slice",
        "Split",
        "Transpose",
        "Where",
    ),
)
BROADCASTING = (
    *_NEUTRAL,
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Where"),
)

_INTEGERS = [ir.DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)]
_FLOATS = [ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE]
_PLAIN = [ir.DataType.BOOL, *_INTEGERS, *_FLOATS]


def drop_no_op(editor: Editor, node: ir.Node) -> str | None:
    source = _unchanged_input(editor, node)
    return "no-op dropped" if source is not None and editor.replace(node, [source]) else None


def _unchanged_input(editor: Editor, node: ir.Node) -> ir.Value | None:
    facts, op, first = editor.facts, node.op_type, node.inputs[0]
    shape = facts.shape(node.outputs[0])
    if op in _NEUTRAL:
        neutral, positions = _NEUTRAL[op]
        for position in positions:
            constant, other = node.inputs[position], node.inputs[1 - position]
            if _is_all(editor, constant, neutral) and not _preprocesses(node, other):
                fits = shape is not None and facts.shape(other) == shape
                if fits or facts.shape(constant) == ():
                    return other
        return None
    if op == "Where":
        for truth, chosen in ((1.0, node.inputs[1]), (0.0, node.inputs[2])):
            if shape is not None and facts.shape(chosen) == shape and _is_all(editor, first, truth):
                return chosen
        return None
    if op == "Not":
        inner = editor.producer(first, "Not")
        return inner.inputs[0] if inner else None
    if op == "Concat":
        filled = [value for value in node.inputs if facts.size(value) != 0]
        whole = len(filled) == 1 and shape is not None and facts.shape(filled[0]) == shape
        return filled[0] if whole else None
    same_shape = shape is not None and facts.shape(first) == shape
    if op == "Cast":
        unchanged = facts.dtype(first) == attribute(node, "to")
    elif op == "Dropout":
        training = node.inputs[2] if len(node.inputs) > 2 else None
        unchanged = training is None or _is_all(editor, training, 0.0)
    elif op == "Pad":
        pads = editor.integers(node, 1, "pads")
        unchanged = pads is not None and not any(pads) and editor.opset > 1
    elif op == "Slice":
        steps = editor.integers(node, 4, "steps")
        unchanged = same_shape and steps is not None and all(step > 0 for step in steps)
    elif op == "Split":
        unchanged = len(node.outputs) == 1
    elif op == "Transpose":
        perm = attribute(node, "perm")
        unchanged = perm is not None and list(perm) == sorted(perm)
    else:
        unchanged = same_shape or op == "Identity"
    return first if unchanged else None


def _is_all(editor: Editor, value: ir.Value | None, number: float) -> bool:
    """Whether every element has exactly the bits of `number`."""
    if not editor.facts.is_constant(value) or editor.facts.size(value) > MAX_ITEMS:
        return False
    array = editor.facts.constant(value)
    return array is not None and array.tobytes() == array.dtype.type(number).tobytes() * array.size


def _preprocesses(node: ir.Node, operand: ir.Value | None) -> bool:
    """Whether this is a leading Sub or Mul on an image. Some loaders look for them by name."""
    if node.op_type not in ("Sub", "Mul") or operand is None:
        return False
    sources = [operand]
    for _ in range(3):
        if any(value.is_graph_input() and len(value.shape or ()) == 4 for value in sources):
            return True
        producers = [p for value in sources if (p := value.producer()) is not None]
        leading = [p for p in producers if p.op_type in ("Cast", "Identity", "Mul", "Sub")]
        sources = [value for p in leading for value in p.inputs if value is not None]
    return False


def drop_statistics(editor: Editor, node: ir.Node) -> str | None:
    """A LayerNormalization fuses only without its mean and deviation, which are seldom read."""
    extra = node.outputs[1:]
    if not extra or any(value.uses() or value.is_graph_output() for value in extra):
        return None
    node.resize_outputs(1)
    return "unused statistics dropped"


def simplify_cast(editor: Editor, node: ir.Node) -> str | None:
    """Casts from before a cast that loses nothing, and names the type of a CastLike."""
    if node.op_type == "CastLike":
        to = editor.facts.dtype(node.inputs[1])
        if to is None or to not in _PLAIN:
            return None
        editor.rewrite(node, "Cast", node.inputs[:1], {"to": int(to)})
        return "casts merged"
    inner = editor.producer(node.inputs[0], "Cast")
    if inner is None or attribute(node, "to") not in _PLAIN:
        return None
    source, middle = editor.facts.dtype(inner.inputs[0]), attribute(inner, "to")
    if source is None or source not in _PLAIN or middle not in _PLAIN:
        return None
    alike = source == ir.DataType.BOOL or (source in _FLOATS) == (middle in _FLOATS)
    if not alike or not np.can_cast(source.numpy(), ir.DataType(middle).numpy()):
        return None
    node.replace_input_with(0, inner.inputs[0])
    return "casts merged"


def broadcast_instead(editor: Editor, node: ir.Node) -> str | None:
    """Reads from before an Expand or a fill, where another operand gives the same shape."""
    facts, rule = editor.facts, None
    for index, operand in enumerate(node.inputs):
        inner = editor.producer(operand, "Expand", "ConstantOfShape")
        if inner is None or editor.opset < 8:
            continue
        fills = inner.op_type == "ConstantOfShape"
        small, full = () if fills else facts.shape(inner.inputs[0]), facts.shape(operand)
        others = [facts.shape(value) or () for i, value in enumerate(node.inputs) if i != index]
        if small is None or full is None:
            continue
        if all(
            any(
                len(shape) >= -axis and (shape[axis] == full[axis] or full[axis] == 1)
                for shape in (small, *others)
            )
            for axis in range(-len(full), 0)
        ):
            fill = attribute(inner, "value", ir.tensor(np.float32(0)))
            source = editor.constant(fill.numpy().reshape(())) if fills else inner.inputs[0]
            node.replace_input_with(index, source)
            rule = "expansion left to broadcasting"
    return rule
