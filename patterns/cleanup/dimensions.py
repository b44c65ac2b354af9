"""Shape arithmetic, written anew from what it is proven to compute.

Each dimension is read from its earliest source: an input, or else the first value whose shape the
model reads anyway. The same nodes always come out, so they are shared, and a second pass finds
them in place.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.patterns.cleanup.duplicates import identity
from onnxfuse.patterns.cleanup.no_ops import BROADCASTING
from onnxfuse.patterns.editing import Editor
from onnxfuse.patterns.facts.dims import Dim, Polynomial, Shape, terms_of


class Dimensions:
    """Builds the small integer tensors of one graph, during one walk over its nodes."""

    def __init__(self, editor: Editor, seen: dict[Hashable, ir.Node]) -> None:
        self._editor, self._facts, self._seen = editor, editor.facts, seen
        self._sources: dict[Dim, tuple[ir.Value, int]] = {}
        self._computed: dict[Dim, ir.Value] = {}  # Results of Div, Min and the like.
        self._anchors: dict[Dim, Dim] = {}  # The first of either kind, less its constant term.
        self._user: ir.Node
        for value in editor.graph.inputs:
            if not value.is_initializer():
                self._measure(value)

    def _measure(self, value: ir.Value) -> None:
        for axis, dim in enumerate(self._facts.shape(value) or ()):
            if not self._is_available(dim):
                self._sources[dim] = value, axis
                self._anchor(dim)

    def _anchor(self, dim: Dim) -> None:
        if _is_modest(dim):
            self._anchors.setdefault(_varying(dim), dim)

    def visit(self, node: ir.Node) -> str | None:
        """Rebuilds the shape data that `node` reads, unless it is itself a step that can be."""
        facts = self._facts
        if node.op_type == "Shape" and node.inputs[0] is not None:
            self._measure(node.inputs[0])
        if not any(map(facts.is_shape_data, node.inputs)):
            return None
        items = self._items(node.outputs[0])
        if items is not None and all(map(self._is_available, items)):
            return None
        rule, self._user = None, node
        for index, value in enumerate(node.inputs):
            items = self._items(value)
            if value is None or items is None or facts.is_constant(value):
                continue
            if value.name in self._editor.keep or not all(map(self._is_available, items)):
                continue
            if len(items) == 1 and self._reads_on_device(node):
                node.replace_input_with(index, self._on_device(items[0]))
                rule = "host scalar made on the device"
                continue
            built = self._vector(items) if facts.shape(value) else self._scalar(items[0])
            if built is not value:
                facts.copy(value, built)
                node.replace_input_with(index, built)
                rule = "shape arithmetic shortened"
        return rule

    def offer(self, value: ir.Value) -> None:
        """Notes a value that stays, in case it is a number that cannot be built otherwise."""
        items = self._items(value)
        if items is not None and len(items) == 1 and not self._is_available(items[0]):
            self._computed[items[0]] = value
            self._anchor(items[0])

    def _items(self, value: ir.Value | None) -> Shape | None:
        facts = self._facts
        if value is None or not facts.is_shape_data(value) or value.graph is not self._editor.graph:
            return None
        return facts.listed(value)

    def _is_available(self, dim: Dim) -> bool:
        if isinstance(dim, int):
            return abs(dim) < 2**63
        if dim in self._sources or dim in self._computed:
            return True
        return _is_modest(dim) and (
            _varying(dim) in self._anchors
            or all(Polynomial({(atom,): 1}) in self._anchors for atom in dim.atoms)
        )

    def _reads_on_device(self, node: ir.Node) -> bool:
        facts = self._facts
        return (
            node.op_type in BROADCASTING
            and self._editor.opset >= 11
            and any(
                facts.shape(value) and not (facts.is_constant(value) or facts.is_shape_data(value))
                for value in node.inputs
            )
        )

    def _on_device(self, dim: Dim) -> ir.Value:
        """[dim] as Range(dim, dim + 1): it reads the host's scalars, where a copy would block."""
        start, one = self._scalar(dim), self._editor.constant(np.array(1, np.int64))
        return self._make("Range", [start, self._make("Add", [start, one]), one])

    def _make(self, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> ir.Value:
        key = identity(self._facts, op_type, inputs, ir.convenience.convert_attributes(attributes))
        if key not in self._seen:
            node = self._editor.insert(self._user, op_type, inputs, **attributes).producer()
            assert node is not None
            self._seen[key] = node
        return self._seen[key].outputs[0]

    def _scalar(self, dim: Dim) -> ir.Value:
        if dim in self._computed and self._facts.shape(self._computed[dim]) == ():
            return self._computed[dim]
        return self._make("Squeeze", [self._vector((dim,))])

    def _vector(self, items: Shape) -> ir.Value:
        pieces, start = [], 0
        while start < len(items):
            piece, length = self._piece(items[start:])
            pieces.append(piece)
            start += length
        return pieces[0] if len(pieces) == 1 else self._make("Concat", pieces, axis=0)

    def _piece(self, items: Shape) -> tuple[ir.Value, int]:
        """A value that holds some leading items, and their number."""
        editor, first = self._editor, items[0]
        if isinstance(first, int):
            numbers = []
            for item in items:
                if not isinstance(item, int):
                    break
                numbers.append(item)
            return editor.constant(numbers), len(numbers)
        if first in self._computed:
            value = self._computed[first]
            if self._facts.shape(value) == ():
                inputs, attributes = editor.with_list(value, "axes", [0])
                value = self._make("Unsqueeze", inputs, **attributes)
            return value, 1
        if first not in self._sources:
            return self._polynomial(first), 1
        source, start = self._sources[first]
        shape = self._facts.shape(source) or ()
        length = 1
        while length < len(items) and shape[start + length :][:1] == (items[length],):
            length += 1
        if length == len(shape):
            return self._make("Shape", [source]), length
        while isinstance(items[length - 1], int) and length < len(items):
            length -= 1  # These join the constants that follow, and the piece is shared more.
        if editor.opset >= 15:
            return self._make("Shape", [source], start=start, end=start + length), length
        axes = editor.constant(range(start, start + length))
        return self._make("Gather", [self._make("Shape", [source]), axes], axis=0), length

    def _polynomial(self, dim: Dim) -> ir.Value:
        if (anchor := self._anchors.get(_varying(dim))) is not None:
            return self._fold("Add", [self._vector((anchor,)), self._vector((dim - anchor,))])
        terms = []
        for factors, scale in sorted(terms_of(dim).items(), reverse=True):
            parts: list[Dim] = [Polynomial({(atom,): 1}) for atom in factors]
            parts += [scale] if scale != 1 or not factors else []
            terms.append(self._fold("Mul", [self._vector((part,)) for part in parts]))
        return self._fold("Add", terms)

    def _fold(self, op_type: str, values: list[ir.Value]) -> ir.Value:
        total = values[0]
        for value in values[1:]:
            total = self._make(op_type, [total, value])
        return total


def _is_modest(dim: Dim) -> bool:
    """Whether its numbers fit int64, and so do their differences from another's."""
    return all(abs(scale) < 2**62 for scale in terms_of(dim).values())


def _varying(dim: Dim) -> Dim:
    return dim - terms_of(dim).get((), 0)
