"""Finding softmax(Q * K * scale + mask) * V around a Softmax, however it is spelled."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import onnx_ir as ir

from onnxfuse.patterns.attention.factors import PRODUCTS, Factor, read_product
from onnxfuse.patterns.attention.masks import is_finite, joint_axes
from onnxfuse.patterns.attention.recipe import MaskStep, Operand, Recipe
from onnxfuse.patterns.editing import Editor, attribute, is_quantized
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.facts.dims import Dim, Shape, divide_exactly

MAX_STEPS = 8  # Nodes between the first product and the Softmax, or before an operand.
_BETWEEN = ("Add", "Cast", "Div", "Mul", "Reshape", "Tanh", "Where")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


class NoMatch(Exception):
    """The nodes around a Softmax are not attention."""


@dataclass(frozen=True)
class Match:
    """`nodes` are in an order in which they can run, and only the last is read from outside."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]  # Those that the recipe counts. The nodes may read more.
    recipe: Recipe


def find_attention(editor: Editor, promised: Facts, softmax: ir.Node) -> Match | None:
    """The attention that this Softmax belongs to."""
    for folded in (True, False):
        with contextlib.suppress(NoMatch):
            return _Matcher(editor, promised, folded).match(softmax)
    return None


@dataclass
class _Matcher:
    """One attempt. `promised` takes dimensions of the same name to be equal.

    It decides only what ONNX Runtime's op checks again in each run. With `folded`, the products
    work on [batch * heads, rows, columns].
    """

    editor: Editor
    promised: Facts
    folded: bool
    heads: int = 1
    nodes: list[ir.Node] = field(default_factory=list)
    inputs: list[ir.Value] = field(default_factory=list)
    masks: list[ir.Value] = field(default_factory=list)
    mask_shapes: list[Shape] = field(default_factory=list)
    scale: float = 1.0

    def match(self, softmax: ir.Node) -> Match:
        facts = self.editor.facts
        axis = attribute(softmax, "axis", -1 if self.editor.opset >= 13 else 1)
        _require(axis in (-1, len(self._shape(softmax.inputs[0])) - 1))
        first, *path = self._path_to_product(softmax.inputs[0], MAX_STEPS) or _fail()
        after, zeroes_nan = self._weights(softmax)
        second, weights = after[-1], [softmax, *after][-2].outputs[0]
        scoring = read_product(first, self.promised) or _fail()
        mixing = read_product(second, self.promised, weights) or _fail()
        factors = scoring.left, scoring.right, mixing.right
        if self.folded:
            _require(not mixing.perm)
            after.append(self._next(second, "Reshape") or _fail())
            _require(len(result := self._shape(after[-1].outputs[0])) == 4)
            self.heads = _number_of(result[1:2])
        lengths = self._shape(first.outputs[0], facts)[-2:]
        for node in path + after:
            _require(node.op_type != "Reshape" or self._folds_heads(node, lengths))
        scores, product = self._unfolded(softmax.inputs[0]), self._unfolded(first.outputs[0])
        q, k, v = (self._unfolded(*factor) for factor in factors)
        _require(len(scores) == len(product) in (3, 4))
        layout = "bhsd" if len(scores) == 4 else "bsd"
        self.heads = _number_of(scores[1:2]) if len(scores) == 4 else 1
        dtype, depth, value_depth = facts.dtype(first.outputs[0]), _number_of(q), _number_of(v)
        _require(len(q) == len(k) == len(v) == len(scores) and k[0] == v[0])
        _require(first.op_type == "MatMul" or k[-2] == depth)  # An Einsum would broadcast.
        # A mask must not stretch the product. The op checks that for the dynamic dimensions.
        for axis in (0, -2, -1):
            _require(product[axis] == scores[axis] or not isinstance(product[axis], int))
        if dtype is None or dtype != facts.dtype(second.outputs[0]):
            raise NoMatch

        steps = self._steps(first, path)
        query = self._operand(factors[0], layout, product[0])
        key = self._operand(factors[1], layout[:-2] + "ds", product[0])
        value = self._operand(factors[2], layout, product[0], scaled=False)
        _require(not query.shared and 0 < self.scale < math.inf)
        self.nodes += [first, *path, softmax, *after]
        output = self._output(layout, mixing.perm, self.heads * value_depth)
        recipe = Recipe(
            dtype=dtype.numpy().name,
            rank=len(scores),
            heads=self.heads,
            depth=depth,
            value_depth=value_depth,
            scale=self.scale,
            query=query,
            key=key,
            value=value,
            output=output,
            square=lengths[0] == lengths[1],
            steps=tuple(steps),
            mask=joint_axes(self.mask_shapes, scores),
            finite=is_finite(self.editor, steps, self.masks),
            zeroes_nan=zeroes_nan,
        )
        return Match(self.nodes, self.inputs, recipe)

    def _shape(self, value: ir.Value | None, facts: Facts | None = None) -> Shape:
        return (facts or self.promised).shape(value) or _fail()

    def _unfolded(self, value: ir.Value | None, perm: Sequence[int] = ()) -> Shape:
        shape = self._shape(value)
        shape = tuple(shape[axis] for axis in perm) or shape
        if not self.folded or len(shape) != 3:
            return shape
        return (divide_exactly(shape[0], self.heads) or _fail(), self.heads, *shape[1:])

    def _folds_heads(self, reshape: ir.Node, lengths: Shape = ()) -> bool:
        """Whether a Reshape only joins the batch and head axes, or parts them.

        The scores keep the `lengths` of the product in every run in which the op takes the mask.
        """
        values = (reshape.inputs[0], reshape.outputs[0])
        before, after = (self.editor.facts.shape(value) or () for value in values)
        if not self.folded or min(len(before), len(after)) < 3:
            return False
        kept = all(after[axis] in (before[axis], *lengths[axis:][:1]) for axis in (-2, -1))
        return kept and self._unfolded(values[0]) == self._unfolded(values[1])

    def _input(self, value: ir.Value | None) -> int:
        self.inputs.append(value or _fail())
        return len(self.inputs) - 1

    def _private(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        """The node that makes `value`, if nothing but the match reads it."""
        node = self.editor.producer(value, *op_types)
        return node if node and self.editor.only_user(node.outputs[0]) else None

    def _next(self, node: ir.Node, *op_types: str) -> ir.Node | None:
        user = self.editor.only_user(node.outputs[0])
        if user is None or user.op_type not in op_types or is_quantized(user):
            return None
        return user if user.inputs[0] is node.outputs[0] or user.op_type in PRODUCTS else None

    def _number(self, value: ir.Value | None, like: ir.Value) -> float | None:
        """A single constant that does not raise the rank of `like`."""
        facts = self.editor.facts
        array = facts.constant(value) if facts.size(value) == 1 else None
        if array is None or array.ndim > len(self._shape(like)):
            return None
        return float(array.item())

    def _scaling(self, node: ir.Node) -> tuple[ir.Value | None, float] | None:
        """The operand and factor of a Mul or Div by a constant."""
        for index in (1, 0) if node.op_type == "Mul" else (1,):
            operand, output = node.inputs[1 - index], node.outputs[0]
            number = self._number(node.inputs[index], output)
            if number and number > 0 and self.promised.shape(operand) == self._shape(output):
                return operand, number if node.op_type == "Mul" else 1 / number
        return None

    def _path_to_product(self, value: ir.Value | None, budget: int) -> list[ir.Node] | None:
        """The nodes from a product to `value`."""
        node = self._private(value, *_BETWEEN, *PRODUCTS)
        if node is None or not budget or self.editor.facts.dtype(value) not in _FLOATS:
            return None
        if node.op_type in PRODUCTS:
            return [node]
        for operand in node.inputs:
            if path := self._path_to_product(operand, budget - 1):
                return [*path, node]
        return None

    def _steps(self, product: ir.Node, path: list[ir.Node]) -> list[MaskStep]:
        facts, scores = self.editor.facts, product.outputs[0]
        dtype, steps = facts.dtype(scores), list[MaskStep]()
        for node in path:
            others = [value for value in node.inputs if value is not scores]
            if node.op_type in ("Cast", "Reshape"):
                _require(facts.dtype(node.outputs[0]) in (dtype, ir.DataType.FLOAT))
            elif node.op_type == "Tanh":  # Gemma 2's cap: limit * tanh(scores / limit).
                _require(not steps and self._next(node, "Mul", "Div") is not None)
                steps.append(MaskStep("cap", number=self.scale))
            elif node.op_type in ("Mul", "Div"):
                operand, factor = self._scaling(node) or _fail()
                _require(operand is scores)
                self.scale *= factor
                steps += [MaskStep("scale", number=factor)] if steps else []
            else:
                index, folded = self._input(others[0]), self._mask(others[0], scores)
                if node.op_type == "Add":
                    _require(facts.dtype(others[0]) == dtype)
                    steps.append(MaskStep("add", index, folded=folded))
                else:
                    fill = self._number(others[1], scores) or _fail()
                    _require(fill < 0)
                    kept = node.inputs[1] is scores
                    steps.append(MaskStep("keep" if kept else "drop", index, fill, folded))
            scores = node.outputs[0]
        return steps

    def _mask(self, mask: ir.Value | None, scores: ir.Value) -> bool:
        """Takes in a mask, and returns whether it has the heads folded into its batch."""
        shape, rank = self.promised.shape(mask), len(self._shape(scores))
        if mask is None or shape is None or len(shape) > rank:
            raise NoMatch
        folded = self.folded and len(shape) == rank == 3 and shape[0] != 1
        self.masks.append(mask)
        self.mask_shapes.append(self._unfolded(mask) if folded else shape)
        return folded

    def _weights(self, softmax: ir.Node) -> tuple[list[ir.Node], bool]:
        """The nodes after the Softmax up to the second product, and whether they zero NaN."""
        editor, nodes, zeroes_nan = self.editor, [softmax], False
        while nodes[-1].op_type not in PRODUCTS and len(nodes) < MAX_STEPS:
            weights = nodes[-1].outputs[0]
            users = sorted(weights.consumers(), key=lambda node: node.op_type)
            if [user.op_type for user in users] == ["IsNaN", "Where"]:
                test, where = users
                _require(editor.only_user(test.outputs[0]) is where and where.inputs[2] is weights)
                _require(
                    self._number(where.inputs[1], weights) == 0 and not weights.is_graph_output()
                )
                _require(editor.producer(test.outputs[0], "IsNaN") is test)
                nodes, zeroes_nan = nodes + users, True
            else:
                nodes.append(self._next(nodes[-1], "Cast", "Reshape", *PRODUCTS) or _fail())
                _require(editor.facts.dtype(nodes[-1].outputs[0]) in _FLOATS)
        result = editor.facts.dtype(nodes[-1].outputs[0])
        types = {editor.facts.dtype(node.outputs[0]) for node in nodes}
        _require(types <= {result, ir.DataType.FLOAT, ir.DataType.BOOL})
        _require(nodes[-1].op_type in PRODUCTS)
        return nodes[1:], zeroes_nan

    def _operand(self, factor: Factor, layout: str, batch: Dim, scaled: bool = True) -> Operand:
        """Follows an operand back through transposes, scales and the split into heads."""
        value, shape = factor.value, self._unfolded(*factor)
        own = shape[1] if "h" in layout else 1
        _require(own in (1, self.heads))
        if len(self._shape(value)) < len(layout):
            _require(shape[0] == batch)  # Folded, one batch does not broadcast against several.
            layout = layout.replace("bh", "f")
        layout, taken = _before(layout, factor.perm), []
        for _ in range(MAX_STEPS):
            node = self._private(value, "Div", "Mul", "Reshape", "Transpose")
            if node is None:
                break
            if perm := list(attribute(node, "perm", ())):
                value, layout = node.inputs[0], _before(layout, perm)
            elif node.op_type == "Reshape" and layout[0] == "f" and self._folds_heads(node):
                value = node.inputs[0]
                layout = layout.replace("f", "bh") if len(self._shape(value)) == 4 else layout
            elif scaled and node.op_type in ("Div", "Mul") and (scaling := self._scaling(node)):
                value = scaling[0]
                self.scale *= scaling[1]
            else:
                break
            taken.append(node)
        split = self._private(value, "Reshape")
        if split and layout == "bshd" and self._splits_heads(split):
            value, layout = split.inputs[0], "bse"
            taken.append(split)
        self.nodes += reversed(taken)
        layout = "bse" if layout == "bsd" else layout
        return Operand(self._input(value), layout, own != self.heads, shape[0] != batch)

    def _splits_heads(self, reshape: ir.Node) -> bool:
        values = (reshape.inputs[0], reshape.outputs[0])
        facts = self.editor.facts
        before, after = (facts.shape(value) or () for value in values)
        if len(before) != 3 or len(after) != 4 or before[0] != after[0]:
            return False
        # A length read from the mask need only be promised: the op compares the two itself.
        checked = any((facts.shape(mask) or ())[-1:] == after[1:2] for mask in self.masks)
        promise = self._shape(values[0])[1] == self._shape(values[1])[1]
        return before[1] == after[1] or (checked and promise)

    def _output(self, layout: str, perm: Sequence[int], width: int) -> str:
        """Takes in the joining of the heads, and returns the result's layout."""
        if layout == "bsd":
            _require(not perm)
            return "bse"
        layout, facts = _after(layout, perm), self.editor.facts
        transpose = self._next(self.nodes[-1], "Transpose")
        if transpose is not None and (order := attribute(transpose, "perm")):
            self.nodes.append(transpose)
            layout = _after(layout, order)
        join = self._next(self.nodes[-1], "Reshape")
        if join and layout == "bshd":
            before, after = facts.shape(join.inputs[0]), facts.shape(join.outputs[0])
            if before and after and after[1:] == (before[1], width):
                self.nodes.append(join)
                return "bse"
        return layout


def _before(layout: str, perm: Sequence[int]) -> str:
    """The layout before a Transpose."""
    return "".join(layout[perm.index(axis)] for axis in range(len(perm))) or layout


def _after(layout: str, perm: Sequence[int]) -> str:
    return "".join(layout[axis] for axis in perm) or layout


def _number_of(shape: Shape) -> int:
    """The last dimension, which has to be a constant."""
    return shape[-1] if shape and isinstance(shape[-1], int) and shape[-1] > 0 else _fail()


def _require(condition: bool) -> None:
    if not condition:
        raise NoMatch


def _fail() -> NoReturn:
    raise NoMatch
