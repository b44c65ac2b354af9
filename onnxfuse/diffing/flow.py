"""A model as one data-flow graph, without what cannot change its meaning.

- Names and node order are kept for reports only.
- A constant is not a node. It is part of each node that reads it, and known by its content.
- Subgraphs and functions are in the same graph. A port stands for the inputs of each, its
  outputs are operands of the node that holds it, and a function is an operand of its calls.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse.diffing.attributes import defaults_of, settings_of
from onnxfuse.diffing.weights import Weight, weigh
from onnxfuse.inspecting.constants import constant
from onnxfuse.patterns.editing import named_subgraphs
from onnxfuse.patterns.matcher import COMMUTATIVE

INPUT, OUTPUT, PORT, FUNCTION, CALL = "<input>", "<output>", "<port>", "<function>", "<call>"
ANY_SLOT = -1

type Slot = int | tuple[str, int]
"""An input's position, or an attribute's name and a position among its subgraph's outputs."""


class Link(NamedTuple):
    """One end of an edge: the item there, the slot that reads and the output that is read."""

    item: Item
    slot: Slot
    output: int


@dataclass(eq=False, slots=True)
class Item:
    """A node, a function, one of the model's inputs or outputs, or a port."""

    op: tuple[str, ...]
    """The operator, then the attributes through which its graph is reached."""
    name: str
    scope: str = ""
    node: ir.Node | None = None
    settings: Mapping[str, Hashable] = field(default_factory=dict)
    defaults: Mapping[str, Hashable] = field(default_factory=dict)
    operands: list[tuple[Slot, Link | Weight, str]] = field(default_factory=list)
    """Each operand's slot, source and name."""
    sources: list[Link] = field(default_factory=list)
    users: list[Link] = field(default_factory=list)
    label: int = 0
    """Equal for two items that compute the same function of their sources."""


@dataclass(frozen=True)
class Flow:
    """A model's items, each after its sources."""

    items: list[Item]
    inputs: list[Item]
    outputs: list[Item]
    by_node: dict[ir.Node, Item]


def read_flow(model: ir.Model, labels: dict[Hashable, int]) -> Flow:
    """The data flow of a model. Flows that share `labels` can be compared."""
    reader = _Reader(model)
    inputs = [reader.add(Item((INPUT,), v.name or ""), [v]) for v in model.graph.inputs]
    outputs = [reader.add(Item((OUTPUT,), v.name or ""), []) for v in model.graph.outputs]
    reader.reads += [(o, 0, v) for o, v in zip(outputs, model.graph.outputs, strict=True)]
    reader.read_graph(model.graph, (), "", model.opset_imports)
    for function in model.functions.values():
        item = reader.functions[function.identifier()]
        opsets = model.opset_imports | function.opset_imports
        reader.read_inner(item, "", function.graph, (FUNCTION,), f"function {item.name}", opsets)
    reader.connect()
    for item in reader.items:
        weights = [(slot, w) for slot, w, _ in item.operands if isinstance(w, Weight)]
        if len(weights) > 1:
            weights.sort(key=lambda entry: (str(entry[0]), entry[1]))
        key = (item.op, frozenset(item.settings.items()), tuple(weights))
        item.label = labels.setdefault(key, len(labels))
    by_node = {item.node: item for item in reader.items if item.node is not None}
    return Flow(_sources_first(reader.items), inputs, outputs, by_node)


class _Reader:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.items: list[Item] = []
        self.reads: list[tuple[Item, Slot, ir.Value]] = []
        self.makers: dict[ir.Value, tuple[Item, int]] = {}
        self.functions = {
            key: self.add(Item((FUNCTION,), function.name), [])
            for key, function in model.functions.items()
        }

    def add(self, item: Item, outputs: Iterable[ir.Value]) -> Item:
        self.items.append(item)
        for index, value in enumerate(outputs):
            self.makers[value] = (item, index)
        return item

    def read_graph(
        self, graph: ir.Graph, path: tuple[str, ...], scope: str, opsets: Mapping[str, int]
    ) -> None:
        for node in graph:
            if (
                node.op_type == "Constant"
                and node.outputs
                and constant(node.outputs[0]) is not None
            ):
                continue
            key = node.op_identifier()
            function = self.model.functions.get(key)
            defaults = defaults_of(node if function is None else function, opsets)
            op = (*key, *path) if function is None else (CALL, *path)
            item = Item(op, node.name or "", scope, node, settings_of(node, defaults), defaults)
            self.add(item, node.outputs)
            if function is not None:
                _link(self.functions[key], 0, item, ("function", 0), function.name)
            commutes = node.op_type in COMMUTATIVE and not node.domain
            inputs = [(i, value) for i, value in enumerate(node.inputs) if value is not None]
            self.reads += [(item, ANY_SLOT if commutes else i, value) for i, value in inputs]
            for name, inner in named_subgraphs(node):
                place = f"{scope}{' > ' if scope else ''}{node.name or node.op_type}.{name}"
                port = self.read_inner(item, name, inner, (*path, name), place, opsets)
                self.reads += [(port, i, value) for i, value in inputs if constant(value) is None]

    def read_inner(
        self,
        owner: Item,
        name: str,
        graph: ir.Graph,
        path: tuple[str, ...],
        scope: str,
        opsets: Mapping[str, int],
    ) -> Item:
        port = self.add(Item((PORT, *path), owner.name, scope), graph.inputs)
        owner.settings = {**owner.settings, f"{name} inputs".strip(): str(len(graph.inputs))}
        _link(port, 0, owner, (f"{name} graph".strip(), 0), scope)
        self.reads += [
            (owner, (f"{name} output".strip(), i), v) for i, v in enumerate(graph.outputs)
        ]
        self.read_graph(graph, path, scope, opsets)
        return port

    def connect(self) -> None:
        weights: dict[ir.Value, Weight] = {}
        for item, slot, value in self.reads:
            name = value.name or ""
            if value not in self.makers and (tensor := constant(value)) is not None:
                if value not in weights:
                    weights[value] = weigh(tensor)
                item.operands.append((slot, weights[value], name))
                continue
            _link(*self.makers[value], item, slot, name)


def _link(source: Item, output: int, user: Item, slot: Slot, name: str) -> None:
    link = Link(source, slot, output)
    user.operands.append((slot, link, name))
    user.sources.append(link)
    source.users.append(Link(user, slot, output))


def _sources_first(items: list[Item]) -> list[Item]:
    """A topological order that keeps a sorted graph's own."""
    order: list[Item] = []
    seen: set[Item] = set()
    for root in sorted(items, key=lambda item: item.node is None):
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(root.sources))]
        while stack:
            source = next((link.item for link in stack[-1][1] if link.item not in seen), None)
            if source is None:
                order.append(stack.pop()[0])
            else:
                seen.add(source)
                stack.append((source, iter(source.sources)))
    return order
