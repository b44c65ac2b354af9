"""A region among its neighbours, before and after fusion, and the memory traffic it saves."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxfuse.custom_ops.functions import PROVIDERS_KEY
from onnxfuse.diffing.drawing import Box, draw
from onnxfuse.diffing.markup import Markup
from onnxfuse.inspecting.constants import constant, literal, type_name
from onnxfuse.inspecting.formulas import formula
from onnxfuse.patterns.facts import Dim, infer
from onnxfuse.patterns.steps import ALIASES, PICKS

if TYPE_CHECKING:
    from onnxfuse.diffing.comparison import Side
    from onnxfuse.inspecting.unfusing import Inlined

_MOST_READERS = 3
_LONGEST_DIMENSION = 15


class Pictures:
    """Draws and measures the regions of one model."""

    def __init__(self, side: Side) -> None:
        self._facts = infer(side.model, trust_names=True)
        self._owners = {node: call for call in side.calls for node in call.nodes}
        self._dimensions = {
            repr(dim): str(name)
            for value in side.model.graph.inputs
            for dim, name in zip(self._facts.shape(value) or (), value.shape or (), strict=False)
            if isinstance(name, ir.SymbolicDim) and name.value
        }

    def traffic(self, call: Inlined) -> tuple[int, int]:
        """The bytes read and written by the separate nodes, and by the fused one."""
        apart = [value for node in call.nodes for value in _moved_by(node)]
        apart += [node.outputs[0] for node in call.biased] * 2
        before = sum(map(self._bytes, apart))
        if call.body.function.metadata_props.get(PROVIDERS_KEY) == "":
            return before, before  # Not our kernel, so what it moves is not known.
        return before, min(before, sum(map(self._bytes, _inputs(call) + _outputs(call))))

    def before_and_after(self, calls: list[Inlined]) -> tuple[Markup, Markup]:
        """The first call as separate nodes, and as one."""
        call = calls[0]
        text = formula(call.body, [other.inputs for other in calls])
        names = dict(zip(call.inputs, text.inputs, strict=True))
        boxes = {node: self._box("inner", node) for node in call.nodes}
        around = self._surroundings(call, names, boxes.__getitem__, is_fused=False)
        inside = [
            (boxes[maker], box)
            for node, box in boxes.items()
            for maker in node.predecessors()
            if maker in boxes
        ]
        outputs = _outputs(call)
        note = self._signature(outputs[0]) if len(outputs) == 1 else f"{len(outputs)} outputs"
        fused = Box("fused", call.call.op_type, note, call.call.name or "")
        after = list(self._surroundings(call, names, lambda _: fused, is_fused=True))
        ops = ", ".join(node.op_type for node in call.nodes)
        return draw([*around, *inside], ops), draw(after, call.call.op_type)

    def _surroundings(
        self,
        call: Inlined,
        names: dict[ir.Value | None, str],
        box_of: Callable[[ir.Node], Box],
        is_fused: bool,
    ) -> Iterator[tuple[Box, Box]]:
        sources = {
            value: self._source(value, names.get(value), is_fused) for value in _inputs(call)
        }
        for node in call.nodes:
            yield from ((sources[v], box_of(node)) for v in node.inputs if v in sources)
        for node in call.biased:
            bias, product = node.inputs[2], node.outputs[0]
            if bias is not None and product in sources:
                reader = next(user for user in product.consumers() if user in call.nodes)
                box = Box("constant", "bias", self._signature(bias), bias.name or "")
                yield box, box_of(reader) if is_fused else sources[product]

        readers: dict[ir.Node, Box] = {}
        for value, maker in ((v, node) for node in call.nodes for v in node.outputs):
            outside = (user for user, _ in value.uses() if self._owners.get(user) is not call)
            for user in itertools.islice(outside, _MOST_READERS):
                node = self._shown(user, is_fused)
                box = readers.setdefault(node, Box("outer", node.op_type, "", node.name or ""))
                yield box_of(maker), box
            if value.is_graph_output():
                yield box_of(maker), Box("end", value.name or "", "output", value.name or "")

    def _shown(self, neighbour: ir.Node, is_fused: bool) -> ir.Node:
        owner = self._owners.get(neighbour)
        return owner.call if owner and is_fused else neighbour

    def _source(self, value: ir.Value, name: str | None, is_fused: bool) -> Box:
        maker, tip = value.producer(), value.name or ""
        if constant(value) is not None:
            return Box("constant", name or tip, self._signature(value), tip)
        if maker is None:
            return Box("end", tip, self._signature(value), tip)
        title = self._shown(maker, is_fused).op_type + (f" → {name}" if name else "")
        return Box("outer", title, self._signature(value), maker.name or tip)

    def _box(self, kind: str, node: ir.Node) -> Box:
        numbers = [text for value in node.inputs if value and (text := literal(constant(value)))]
        note = self._signature(node.outputs[0]) if node.outputs else ""
        return Box(kind, " ".join([node.op_type, *numbers]), note, f"{node.name}\n{note}")

    def _signature(self, value: ir.Value) -> str:
        dtype, shape = self._facts.dtype(value), self._facts.shape(value)
        kind = "?" if dtype is None else re.sub(r"(?<=[fiu])[a-z]+(?=\d)", "", type_name(dtype))
        return kind + ("" if shape is None else f"[{','.join(map(self._dimension, shape))}]")

    def _dimension(self, dim: Dim) -> str:
        """In terms of the inputs' named dimensions, if that is short."""
        text = re.sub(r"[a-z]+\d+", lambda m: self._dimensions.get(m[0], "?"), repr(dim))
        text = re.sub(r"_(size|length)\b|(?<=seq)uence| ", "", text)
        return text if "?" not in text and len(text) <= _LONGEST_DIMENSION else "?"

    def _bytes(self, value: ir.Value | None) -> int:
        dtype, shape = self._facts.dtype(value), self._facts.example(value)
        if dtype is None or shape is None or dtype == ir.DataType.STRING:
            return 0
        return math.prod(shape) * dtype.bitwidth // 8


def _moved_by(node: ir.Node) -> list[ir.Value | None]:
    if node.op_type in PICKS:
        return [*node.outputs] * 2
    return [] if node.op_type in ALIASES else [*dict.fromkeys(node.inputs), *node.outputs]


def _inputs(call: Inlined) -> list[ir.Value]:
    """What the region reads from outside, but for constants that are shown as numbers."""
    inside = set(call.nodes)
    values = dict.fromkeys(value for node in call.nodes for value in node.inputs)
    return [v for v in values if v and v.producer() not in inside and not literal(constant(v))]


def _outputs(call: Inlined) -> list[ir.Value]:
    inside = set(call.nodes)
    return [
        value
        for node in call.nodes
        for value in node.outputs
        if value.is_graph_output() or any(user not in inside for user, _ in value.uses())
    ]
