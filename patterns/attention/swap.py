"""An Attention function's body, written with ONNX Runtime's MultiHeadAttention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnxfuse.custom_ops.functions import metadata_of
from onnxfuse.patterns.attention.recipe import ATTENTION_KEY, Operand, Recipe

# The fused CUDA kernels multiply the masked scores by log2(e), which overflows at the lowest
# float32, and a run of minus infinity can give NaN. So a mask is raised to the first of these
# numbers, or to the second where its row holds a higher value. In float32 they still swallow the
# scores, as the lowest number does.
_FLOORS = {"float32": (-(2.0**40), -(2.0**41)), "float16": (-(2.0**15), -65504.0)}
_SWALLOWS = -1e30  # Adding a float32 below this to a score is the same as replacing the score.


def swap_attention(function: onnx.FunctionProto) -> onnx.FunctionProto | None:
    """The function with the body for CUDA. On the CPU our regions in the standard one are as fast.

    None if it is no Attention function, or if the swap would not pay or is not sure to be right.
    The result imports the domain com.microsoft, and runs on either provider.
    """
    opsets = [entry.version for entry in function.opset_import if entry.domain == ""]
    try:
        recipe = Recipe.from_json(metadata_of(function)[ATTENTION_KEY])
        if not is_swappable(recipe):
            return None
        body = _Body(recipe, function.input, opsets[0])
        body.attend()
        body.nodes[-1].output[0] = function.output[0]
    except LookupError, TypeError, ValueError:
        return None  # No recipe, or one that was edited. The standard body is always right.
    imports = [
        onnx.helper.make_opsetid("", opsets[0]),
        onnx.helper.make_opsetid("com.microsoft", 1),
    ]
    swapped = onnx.helper.make_function(
        function.domain, function.name, function.input, function.output, body.nodes, imports
    )
    swapped.metadata_props.extend(function.metadata_props)
    return swapped


def is_swappable(recipe: Recipe) -> bool:
    """Whether ONNX Runtime's op can take the body's place on CUDA."""
    return recipe.group == 1 and _is_expressible(recipe) and _suits_cuda(recipe)


def _is_expressible(recipe: Recipe) -> bool:
    """The op only adds its mask, so a fill has to act the same when it is added."""
    fills = [step.number for step in recipe.steps if step.kind in ("keep", "drop")]
    # Alone, a fill far below any score can be lowered until it swallows them.
    highest = (
        -math.inf if recipe.dtype == "float16" else -1e9 if len(recipe.steps) == 1 else _SWALLOWS
    )
    is_capped = any(step.kind == "cap" for step in recipe.steps)
    return recipe.dtype in _FLOORS and not is_capped and all(fill <= highest for fill in fills)


def _suits_cuda(recipe: Recipe) -> bool:
    # The fused kernel loads a mask's rows in whole vectors, but is chosen by the number of rows
    # and not by their length. With more keys than queries it could read them misaligned.
    return (
        (recipe.square or not recipe.steps)
        and recipe.depth == recipe.value_depth <= 256
        and recipe.depth % 8 == 0
    )


class _Body:
    """The nodes. What depends on the mask alone is the same in each layer, and runs only once."""

    def __init__(self, recipe: Recipe, inputs: Sequence[str], opset: int) -> None:
        self.recipe, self.inputs, self.opset = recipe, inputs, opset
        self.nodes: list[onnx.NodeProto] = []

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"swapped{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def number(self, value: float, dtype: str = "") -> str:
        array = np.array(value, dtype or self.recipe.dtype)
        return self.op("Constant", value=onnx.numpy_helper.from_array(array))

    def integers(self, *values: int) -> str:
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.array(values, np.int64)))

    def along(self, op_type: str, value: str, axis: int, *, input_since: int) -> str:
        if self.opset < input_since:
            return self.op(op_type, value, axes=[axis])
        return self.op(op_type, value, self.integers(axis))

    def length(self, value: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", value), self.integers(axis))

    def unfold(self, value: str, axis: int) -> str:
        """Parts one of three axes into the batch and the heads. With a -1, empty tensors fail."""
        value = self.along("Unsqueeze", value, axis + 1, input_since=13)
        divisor, factor = (
            self.integers(*(self.recipe.heads if i == place else 1 for i in range(4)))
            for place in (axis, axis + 1)
        )
        target = self.op("Mul", self.op("Div", self.op("Shape", value), divisor), factor)
        return self.op("Reshape", value, target)

    def arrange(self, value: str, layout: str, wanted: str, heads: int, depth: int) -> str:
        if "f" in layout:
            value, layout = self.unfold(value, layout.index("f")), layout.replace("f", "bh")
        if layout == wanted:
            return value
        if layout == "bse":
            value, layout = self.op("Reshape", value, self.integers(0, 0, heads, depth)), "bshd"
        order = wanted if wanted != "bse" else "bshd" if "h" in layout else "bsd"
        if layout != order:
            value = self.op("Transpose", value, perm=[layout.index(axis) for axis in order])
        if wanted == "bse" and order != "bsd":
            value = self.op("Reshape", value, self.integers(0, 0, heads * depth))
        return value

    def operand(self, operand: Operand, wanted: str, depth: int) -> str:
        heads = 1 if operand.shared else self.recipe.heads
        value = self.arrange(self.inputs[operand.input], operand.layout, wanted, heads, depth)
        if operand.shared:
            return self.op("Expand", value, self.integers(self.recipe.heads, 1, 1))
        return value

    def broadcast(self, value: str, layout: str, other: str) -> str:
        ones = self.integers(*[1] * (len(layout) - 1))
        return self.op("Expand", value, self.op("Concat", self.length(other, 0), ones, axis=0))

    def attend(self) -> None:
        recipe = self.recipe
        # The op takes keys and values both as "bse", or both as a cache holds them.
        cached = recipe.rank == 4 and any(
            x.shared or x.layout not in ("bse", "bshd") for x in (recipe.key, recipe.value)
        )
        layout = "bhsd" if cached else "bse"
        query = self.operand(recipe.query, "bse", recipe.depth)
        key = self.operand(recipe.key, layout, recipe.depth)
        value = self.operand(recipe.value, layout, recipe.value_depth)
        if recipe.query.broadcast:
            query = self.broadcast(query, "bse", key)
        if recipe.key.broadcast:
            key, value = self.broadcast(key, layout, query), self.broadcast(value, layout, query)
        if not recipe.square:
            # With no keys the fused kernel would divide by zero. A -1 fails on an empty tensor.
            value = self.op("Reshape", value, self.integers(*[0] * (len(layout) - 1), -1))
        inputs, top = [query, key, value], ""
        if recipe.steps:
            mask = self.expand(self.mask(), query, key, layout.index("s"))
            top = "" if recipe.finite else self.along("ReduceMax", mask, 3, input_since=18)
            inputs += ["", "", self.floor(mask, top)]
        result = self.op(
            "MultiHeadAttention",
            *inputs,
            domain="com.microsoft",
            num_heads=recipe.heads,
            scale=recipe.scale,
        )
        layout = "bse"
        if not recipe.finite:
            result, layout = self.answer_empty_rows(result, top)
        self.arrange(result, layout, recipe.output, recipe.heads, recipe.value_depth)

    def mask(self) -> str:
        """All masks as one to add."""
        recipe, mask = self.recipe, ""
        widened = recipe.dtype == "float16" and len(recipe.steps) > 1 and recipe.mask != ""
        dtype = "float32" if widened else recipe.dtype
        for step in recipe.steps:
            given = self.inputs[step.input]
            if step.folded:
                given = self.unfold(given, 0)
            if step.kind == "scale":
                mask = self.op("Mul", mask, self.number(step.number, dtype))
            elif step.kind == "add":
                given = self.op("Cast", given, to=onnx.TensorProto.FLOAT) if widened else given
                mask = self.op("Add", mask, given) if mask else given
            else:
                fill = self.number(min(step.number, _SWALLOWS), dtype)
                choices = [mask or self.number(0, dtype), fill]
                mask = self.op("Where", given, *(choices if step.kind == "keep" else choices[::-1]))
        return self.narrow(mask) if widened else mask

    def narrow(self, mask: str) -> str:
        """Rounds to float16 after a shift of each row, which a softmax does not see.

        Otherwise, in a fully masked row, the lowest number would swallow a bias.
        """
        top = self.along("ReduceMax", mask, len(self.recipe.mask) - 1, input_since=18)
        shifted = self.op("Sub", mask, self.op("Max", top, self.number(_SWALLOWS, "float32")))
        return self.op("Cast", shifted, to=onnx.TensorProto.FLOAT16)

    def expand(self, mask: str, query: str, key: str, key_axis: int) -> str:
        """The mask in the shape [batch or 1, heads or 1, queries, keys]."""
        recipe, axes = self.recipe, self.recipe.mask
        if len(axes) == recipe.rank == 3:
            mask, axes = self.along("Unsqueeze", mask, 1, input_since=13), f"{axes[0]}1{axes[1:]}"
        if len(axes) == 4 and axes.endswith("st"):
            return mask
        if axes.endswith("st"):
            lengths = [self.integers(1, 1)]
        elif axes.endswith("t") and recipe.square:
            lengths = [self.length(mask, len(axes) - 1)] * 2
        else:
            lengths = [self.length(query, 1), self.length(key, key_axis)]
        return self.op("Expand", mask, self.op("Concat", self.integers(1, 1), *lengths, axis=0))

    def floor(self, mask: str, top: str) -> str:
        """`top` holds the highest value of each row, unless the mask is finite."""
        if self.recipe.finite and self.recipe.dtype == "float16":
            return mask
        floor, below = _FLOORS[self.recipe.dtype]
        raised = self.op("Max", mask, self.number(floor))
        if self.recipe.finite:
            return raised
        is_lower = self.op("Less", mask, self.op("Min", top, self.number(floor)))
        return self.op("Where", is_lower, self.number(below), raised)

    def answer_empty_rows(self, result: str, top: str) -> tuple[str, str]:
        """Gives a row whose mask is all minus infinity the original's NaN, or zeros."""
        recipe = self.recipe
        empty = self.op("Less", top, self.number(float(np.finfo(recipe.dtype).min)))
        if recipe.rank == 4 and recipe.mask[-3:-2] not in ("", "1"):
            layout, empty = "bshd", self.op("Transpose", empty, perm=[0, 2, 1, 3])
        else:
            layout, empty = "bse", self.along("Squeeze", empty, 1, input_since=13)
        result = self.arrange(result, "bse", layout, recipe.heads, recipe.value_depth)
        answer = self.number(0 if recipe.zeroes_nan else math.nan)
        return self.op("Where", empty, answer, result), layout
