"""Grouped heads, without the repeat of their keys and values.

A decoder's step copies its whole cache once for each query head. The heads of a group can instead
be more rows of one product: [batch, heads, rows, depth] is [batch, key heads, group * rows, depth].
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir

from onnxfuse.patterns.attention.factors import PRODUCTS
from onnxfuse.patterns.attention.match import Match
from onnxfuse.patterns.attention.recipe import Operand
from onnxfuse.patterns.attention.swap import is_swappable
from onnxfuse.patterns.editing import Editor, attribute, detach
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.facts.dims import Dim, Shape, broadcast_members, low
from onnxfuse.patterns.facts.info import Info


class _Repeat(NamedTuple):
    """A key or a value as it was before `nodes`, last first, made `group` copies of each head."""

    source: ir.Value
    group: int
    nodes: list[ir.Node]


@dataclass
class Grouper:
    """Rewrites the matches of one graph, which must come in the graph's order."""

    editor: Editor
    promised: Facts
    _targets: dict[tuple[Dim, int, int], list[ir.Value]] = field(default_factory=dict)

    def without_repeats(self, match: Match) -> Match:
        """The same attention, reading each key and value once, where that is possible and pays."""
        recipe, facts = match.recipe, self.editor.facts
        products = [node for node in match.nodes if node.op_type in PRODUCTS]
        lefts = [facts.shape(node.inputs[0]) or () for node in products]
        if any(node.op_type != "MatMul" for node in products) or {*map(len, lefts)} != {4}:
            return match
        rows, query = lefts[0][2], match.inputs[recipe.query.input]
        axis = recipe.query.layout.index("s")
        # A mask that stretches the rows against its promise fails the run, at the second fold.
        is_unstretched = len({(self.promised.shape(n.inputs[0]) or ())[2:3] for n in products}) == 1
        is_readable = is_unstretched and (facts.shape(query) or ())[axis:][:1] == (rows,)
        # ONNX Runtime's op needs the copies, and is worth them for more than one query.
        if not is_readable or (is_swappable(recipe) and rows != 1):
            return match
        key = self._repeat(match, recipe.key, lefts[0][0], rows)
        value = self._repeat(match, recipe.value, lefts[1][0], rows)
        if key is None or value is None or key.group != value.group or key.group < 2:
            return match

        nodes, inputs, kind = list(match.nodes), list(match.inputs), (rows, recipe.heads, key.group)
        if kind not in self._targets:
            self._targets[kind] = self._make_targets(products[0], query, axis, *kind[1:])
        sides = zip(products, (recipe.key, recipe.value), (key, value), strict=True)
        for product, operand, repeat in sides:
            self._bypass(product, inputs[operand.input], repeat.source, nodes)
            self._fold(product, nodes, *self._targets[kind])
            inputs[operand.input] = repeat.source
            if repeat.nodes:
                self._measure_source(repeat, operand.layout.index("h"))
        self._drop_unread(key.nodes + value.nodes)
        return Match(nodes, inputs, replace(recipe, group=key.group))

    def _repeat(self, match: Match, operand: Operand, batch: Dim, rows: Dim) -> _Repeat | None:
        """`batch` and `rows` are those of the product's other factor."""
        editor, repeated = self.editor, match.inputs[operand.input]
        if len(operand.layout) != 4 or len(given := editor.facts.shape(repeated) or ()) != 4:
            return None
        if operand.shared:
            return _Repeat(repeated, match.recipe.heads, [])
        join = editor.producer(repeated, "Reshape")
        copy = join and editor.producer(join.inputs[0], "Expand", "Tile")
        part = copy and editor.producer(copy.inputs[0], "Reshape", "Unsqueeze")
        if not (join and copy and part and (source := part.inputs[0])):
            return None
        before, parted, copied = (
            self.promised.shape(value) or () for value in (source, copy.inputs[0], join.inputs[0])
        )
        cut, own = operand.layout.index("h") + 1, editor.facts.shape(source) or ()
        if len(own) != 4 or len(copied) != 5 or not isinstance(group := copied[cut], int):
            return None
        head, tail = before[:cut], before[cut:]
        is_repeat = (
            parted == (*head, 1, *tail)
            and copied == (*head, group, *tail)
            and _gives(self.promised, join, (*head[:-1], head[-1] * group, *tail))
        )
        # Were the promise false, more copies of one key would change nothing or fail the run. No
        # copies for some query would go unnoticed, and so would a batch that only they stretch.
        b, s = map(operand.layout.index, "bs")
        lengths = (editor.facts.shape(join.inputs[0]) or ())[s + (s >= cut) :][:1]
        is_kept = broadcast_members(given[b]) <= broadcast_members(own[b], batch) and any(
            n == own[s] or low(n) > 0 or low(n - rows) >= 0 for n in (given[s], *lengths)
        )
        return _Repeat(source, group, [join, copy, part]) if is_repeat and is_kept else None

    def _shape_data(
        self, user: ir.Node, op_type: str, inputs: list[ir.Value], items: Shape, **attributes: Any
    ) -> ir.Value:
        result = self.editor.insert(user, op_type, inputs, **attributes)
        known = Info(ir.DataType.INT64, (len(items),), np.array(items, object), from_shapes=True)
        self.editor.facts.record(result, known)
        return result

    def _make_targets(
        self, user: ir.Node, query: ir.Value, axis: int, heads: int, group: int
    ) -> list[ir.Value]:
        """What folds, and what unfolds. With a -1 for the rows, empty tensors would fail."""
        constant, shape = self.editor.constant, self.editor.facts.shape(query) or ()
        rows = shape[axis]
        if isinstance(rows, int):
            return [constant([0, heads // group, group * rows, 0]), constant([0, heads, rows, 0])]
        measured = self._shape_data(user, "Shape", [query], shape)
        short = self._shape_data(user, "Gather", [measured, constant([axis])], (rows,))
        long = self._shape_data(user, "Mul", [short, constant([group])], (group * rows,))
        return [
            self._shape_data(
                user, "Concat", [constant([0, n]), length, constant([0])], (0, n, dim, 0), axis=0
            )
            for n, length, dim in ((heads // group, long, group * rows), (heads, short, rows))
        ]

    def _bypass(
        self, product: ir.Node, repeated: ir.Value, source: ir.Value, inside: list[ir.Node]
    ) -> None:
        """Has the transposes and scales before a product's right factor start from `source`."""
        if source is repeated:
            return
        facts, path, reader, position = self.editor.facts, [], product, 1
        while (value := reader.inputs[position]) is not repeated:
            path.append(reader := next(node for node in inside if node.outputs[0] is value))
            position = self._data_position(reader)
        reader.replace_input_with(position, source)
        shape = facts.shape(source) or ()
        for node in reversed(path):
            shape = tuple(shape[axis] for axis in attribute(node, "perm", range(4)))
            self._reshaped(node.outputs[0], shape)

    def _data_position(self, node: ir.Node) -> int:
        """Which input of a Transpose, or of a Mul or Div by a number, is the tensor."""
        return int(self.editor.facts.size(node.inputs[0]) == 1)

    def _reshaped(self, value: ir.Value, shape: Shape) -> None:
        """Under its old name, `verify` would compare it with what it was."""
        value.name = self.editor.names.fresh(f"{value.name}_grouped")
        self.editor.facts.record(value, Info(self.editor.facts.dtype(value), shape))

    def _fold(
        self, product: ir.Node, inside: list[ir.Node], fold: ir.Value, unfold: ir.Value
    ) -> None:
        """Folds a product's left factor and unfolds its result, with new nodes `inside`."""
        editor, facts, left = self.editor, self.editor.facts, product.inputs[0]
        _, heads, rows, _ = facts.items(fold) or ()

        def folded(value: ir.Value | None) -> Shape:
            batch, *_, columns = facts.shape(value) or ()
            return batch, heads, rows, columns

        def insert(user: ir.Node, op_type: str, *inputs: ir.Value | None, like: Any) -> ir.Value:
            result = editor.insert(user, op_type, inputs)
            facts.record(result, Info(facts.dtype(like), folded(like)))
            inside.insert(inside.index(user), cast(ir.Node, result.producer()))
            return result

        # A scale stays beside the product, which takes it in.
        reader, position = product, 0
        if (scale := editor.producer(left, "Mul", "Div")) and scale in inside:
            reader, position = scale, self._data_position(scale)
        given = reader.inputs[position]
        reader.replace_input_with(position, insert(reader, "Reshape", given, fold, like=left))
        if reader is not product:
            self._reshaped(reader.outputs[0], folded(left))
        result = insert(product, "MatMul", *product.inputs, like=product.outputs[0])
        editor.rewrite(product, "Reshape", [result, unfold])

    def _measure_source(self, repeat: _Repeat, axis: int) -> None:
        """Spares a repeat whose shape alone is read, as for the width of a mask."""
        editor, facts, join = self.editor, self.editor.facts, repeat.nodes[0]
        shape = facts.shape(repeat.source) or ()
        factors = [repeat.group if place == axis else 1 for place in range(4)]
        wanted = tuple(dim * factor for dim, factor in zip(shape, factors, strict=True))
        if not _gives(facts, join, wanted):
            return
        for user in join.outputs[0].consumers():
            if user.op_type == "Shape" and editor.producer(user.outputs[0], "Shape"):
                part = slice(attribute(user, "start"), attribute(user, "end"))
                bounds = {name: given.value for name, given in user.attributes.items()}
                read = self._shape_data(user, "Shape", [repeat.source], shape[part], **bounds)
                editor.rewrite(user, "Mul", [read, editor.constant(factors[part])])

    def _drop_unread(self, repeats: list[ir.Node]) -> None:
        """Removes the repeats, and the shape arithmetic that only they read."""
        editor, pending = self.editor, list(repeats)
        for node in pending:
            result, *rest = node.outputs
            if node.graph is not editor.graph or rest or result.uses() or result.is_graph_output():
                continue
            if editor.is_free(node) and (editor.facts.is_shape_data(result) or node in repeats):
                pending += [before for v in node.inputs if v and (before := v.producer())]
                detach(node)


def _gives(facts: Facts, reshape: ir.Node, shape: Shape) -> bool:
    """Whether a Reshape gives this shape, unless a zero in its target is taken to mean "copy"."""
    return shape in (facts.shape(reshape.outputs[0]), facts.items(reshape.inputs[1]))
