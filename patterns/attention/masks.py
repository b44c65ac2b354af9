"""What is known of an attention's masks: their axes, and whether they hold minus infinity."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfuse.patterns.attention.recipe import MaskStep
from onnxfuse.patterns.editing import Editor
from onnxfuse.patterns.facts.dims import Shape

MAX_DEPTH = 8  # Nodes followed back from a mask.
_MOVES = ("Expand", "Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def joint_axes(masks: Sequence[Shape], scores: Shape) -> str:
    """The axes of all masks broadcast together, as `Recipe.mask` spells them."""
    names, axes = "bhst" if len(scores) == 4 else "bst", ""
    for axis in range(-max(map(len, masks), default=0), 0):
        dims = {shape[axis] for shape in masks if len(shape) >= -axis} - {1}
        axes += names[axis] if scores[axis] in dims else "?" if dims else "1"
    return axes


def is_finite(editor: Editor, steps: Sequence[MaskStep], masks: Sequence[ir.Value]) -> bool:
    if len(steps) != 1:
        return not steps  # Two of the lowest finite numbers add up to minus infinity.
    if steps[0].kind == "add":
        return _is_finite(editor, masks[0], MAX_DEPTH)
    return math.isfinite(steps[0].number)


def _is_finite(editor: Editor, value: ir.Value | None, depth: int) -> bool:
    """Whether a mask is made of finite constants and of flags."""
    if (array := editor.facts.constant(value)) is not None:
        return bool(np.isfinite(array).all())
    node = editor.producer(value, "Mul", "Where", *_MOVES) if depth else None
    if node is None:
        return _is_flag(editor, value)
    if node.op_type == "Mul":
        pairs = (node.inputs, node.inputs[::-1])
        return any(_is_flag(editor, a) and _is_finite(editor, b, depth - 1) for a, b in pairs)
    operands = node.inputs[1:] if node.op_type == "Where" else node.inputs[:1]
    return all(_is_finite(editor, operand, depth - 1) for operand in operands)


def _is_flag(editor: Editor, value: ir.Value | None) -> bool:
    """Whether this is a cast boolean or integer, taken to be 0 or 1, or is 1 minus that."""
    for _ in range(MAX_DEPTH):
        node = editor.producer(value, "Cast", "Sub", *_MOVES)
        if node is None:
            break
        value = node.inputs[0]
        if node.op_type == "Sub":
            one, value = editor.facts.constant(value), node.inputs[1]
            if one is None or (one != 1).any():
                break
        if (dtype := editor.facts.dtype(value)) is not None and not dtype.is_floating_point():
            return True
    return False
