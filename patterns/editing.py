"""Edits of one graph that keep names unique, outputs in place and the facts true."""

import functools
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.custom_ops.functions import DRAFT_DOMAIN
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.facts.info import Array, of_tensor

_HOLDERS = {ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS}


def named_subgraphs(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    """The graphs in a node's attributes, each with the name of its place."""
    for name, found in node.attributes.data.items():
        if found.type == ir.AttributeType.GRAPH and found.value is not None:
            yield name, found.value
        elif found.type == ir.AttributeType.GRAPHS and found.value is not None:
            yield from ((f"{name}[{i}]", graph) for i, graph in enumerate(found.value))


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    for found in node.attributes.data.values():
        if found.type in _HOLDERS:
            return [graph for _, graph in named_subgraphs(node)]
    return []


def graphs_within(graph: ir.Graph) -> Iterator[ir.Graph]:
    """A graph and its subgraphs at any depth, outer ones first."""
    pending = [graph]
    while pending:
        yield (graph := pending.pop())
        pending += [inner for node in graph if node.attributes.data for inner in subgraphs(node)]


def editable_roots(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the bodies of the user's functions. Ours are fixed by their digest."""
    return [model.graph] + [
        function.graph
        for function in model.functions.values()
        if not function.domain.startswith(DRAFT_DOMAIN) and function.opset_imports.get("", 0) >= 9
    ]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def is_op(node: ir.Node, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain == ""


def is_named(node: ir.Node, names: Collection[str]) -> bool:
    return bool(names) and (node.name in names or any(v.name in names for v in node.outputs))


def detach(node: ir.Node) -> None:
    """Removes a node, and its own and its subgraphs' uses of other values."""
    inner = [n for graph in subgraphs(node) for nested in graphs_within(graph) for n in nested]
    for user in (node, *inner):
        for index in range(len(user.inputs)):
            user.replace_input_with(index, None)
    assert node.graph is not None
    node.graph.remove(node)


def hand_over(old: ir.Value, new: ir.Value) -> None:
    """Lets one value take another's name, description and users."""
    new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=old.is_graph_output())


class Names:
    """The names of the nodes and values in a graph and its subgraphs."""

    def __init__(self, root: ir.Graph) -> None:
        self.values: Counter[str | None] = Counter()
        self.nodes: Counter[str | None] = Counter()
        self._numbers: Counter[str] = Counter()
        for graph in graphs_within(root):
            self.values.update({value.name for value in graph.inputs} | set(graph.initializers))
            nodes = list(graph)
            self.values.update([value.name for node in nodes for value in node.outputs])
            self.nodes.update([node.name for node in nodes])

    def fresh(self, stem: str) -> str:
        name = stem
        while self.values[name] or self.nodes[name]:
            self._numbers[stem] += 1
            name = f"{stem}_{self._numbers[stem] + 1}"
        self.values[name] = self.nodes[name] = 1
        return name

    def widen(self, name: str | None) -> str:
        """The name for a value that becomes visible to more of the model."""
        return name if name and self.values[name] == 1 else self.fresh(name or "value")


def rename_clashes(root: ir.Graph, keep: Collection[str]) -> None:
    """Renames a subgraph's values whose names another node of an enclosing graph makes too.

    That is valid only while the other node comes later, and fusing may move it up.
    """
    clashes: dict[ir.Value, None] = {}
    for graph in graphs_within(root):
        held = [(n, inner) for n in graph if n.attributes.data for inner in subgraphs(n)]
        makers = {v.name: node for node in graph for v in node.outputs if v.name} if held else {}
        for holder, inner in held:
            made = (v for nested in graphs_within(inner) for node in nested for v in node.outputs)
            clashes.update(
                (v, None) for v in made if makers.get(v.name or "", holder) is not holder
            )
    if clashes:
        names = Names(root)
        for value in clashes:
            if value.name not in keep:
                value.name = names.fresh(value.name or "")


@dataclass
class Editor:
    """Edits `graph`, which is `root` or lies within it."""

    model: ir.Model
    root: ir.Graph
    graph: ir.Graph
    facts: Facts
    names: Names
    keep: Collection[str]

    def __post_init__(self) -> None:
        self.opset: int = self.root.opset_imports.get("", self.root.opset_imports.get("ai.onnx", 0))
        self._constants: dict[Hashable, ir.Value] = {}

    @functools.cached_property
    def places(self) -> dict[ir.Node, int]:
        """The order of the nodes that the graph had when this was first asked."""
        return {node: place for place, node in enumerate(self.graph)}

    def is_free(self, node: ir.Node) -> bool:
        """Whether a node is a standard one that may be changed, or bypassed."""
        for found in node.attributes.data.values():
            if found.ref_attr_name is not None:
                return False
        return node.domain == "" and bool(node.outputs) and not is_named(node, self.keep)

    def producer(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        """The node of this graph that makes `value`, if it is one of these and is free."""
        node = None if value is None else value.producer()
        if node is None or node.op_type not in op_types or node.graph is not self.graph:
            return None
        return node if self.is_free(node) and not is_quantized(node) else None

    def only_user(self, value: ir.Value) -> ir.Node | None:
        """The free node of this graph that alone reads `value`."""
        uses = value.uses()
        if len(uses) != 1 or value.is_graph_output():
            return None
        ((node, _),) = uses
        return node if node.graph is self.graph and self.is_free(node) else None

    def integers(self, node: ir.Node, index: int, name: str) -> list[int] | None:
        """A constant list, be it an attribute or an input. Empty if omitted, None if unknown."""
        if name in node.attributes or index >= len(node.inputs) or node.inputs[index] is None:
            return list(attribute(node, name, ()))
        array = self.facts.constant(node.inputs[index])
        return None if array is None else array.ravel().tolist()

    def constant(self, array: Array | Sequence[int], name: str | None = None) -> ir.Value:
        """A constant, shared with equal ones. A list is of int64. It inherits `name`, if given."""
        array = array if isinstance(array, np.ndarray) else np.array(array, np.int64)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = self.names.widen(name) if name else self.names.fresh("constant")
            self._constants[key] = self.store(ir.Tensor(array.copy(), name=name), name)
        return self._constants[key]

    def store(self, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        """A new initializer or, in a function, which has none, a Constant node."""
        value = ir.Value(name=name)
        if self.root is not self.model.graph:
            node = ir.node("Constant", [], {"value": tensor}, outputs=[value])
            node.name = self.names.fresh("Constant")
            self.graph.insert_before(self.graph[0], node)
        else:
            value.const_value = tensor
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
            listed = self.model.ir_version < 4  # Then every initializer is also an input.
            if listed:
                self.root.inputs.append(value)
            (self.root if listed else self.graph).register_initializer(value)
        self.facts.record(value, of_tensor(tensor))
        return value

    def insert(
        self, before: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> ir.Value:
        name = self.names.fresh(op_type)
        output = ir.Value(name=self.names.fresh(f"{name}_output"))
        node = ir.node(op_type, inputs, attributes, outputs=[output], name=name)
        self.graph.insert_before(before, node)
        return output

    def with_list(
        self, value: ir.Value | None, name: str, numbers: Sequence[int]
    ) -> tuple[list[ir.Value | None], dict[str, Any]]:
        """The inputs and attributes of a Squeeze, an Unsqueeze or a Split in this opset."""
        if self.opset < 13:
            return [value], {name: list(numbers)}
        return [value, self.constant(numbers)], {}

    @staticmethod
    def rewrite(
        node: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        """Makes a node compute the same outputs in another way."""
        node.op_type = op_type
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        node.attributes.clear()
        for new in ir.convenience.convert_attributes(attributes or {}):
            node.attributes[new.name] = new

    def replace(self, node: ir.Node, values: Sequence[ir.Value | None]) -> bool:
        """Puts values in the place of a node's leading outputs and removes it, where possible."""
        if any(output.is_graph_output() for output in node.outputs):
            return False
        if any(output.uses() for output in node.outputs[len(values) :]):
            return False
        pairs = list(zip(node.outputs, values, strict=False))
        for old, new in pairs:
            # A subgraph's own value of the same name would hide the new one.
            if new is None or (
                self.names.values[new.name] > 1
                and any(user.graph is not self.graph for user, _ in old.uses())
            ):
                return False
        for old, new in pairs:
            for user, index in old.uses():
                user.replace_input_with(index, new)
        detach(node)
        return True


def is_quantized(node: ir.Node) -> bool:
    """Whether a node is a quantization op or reads from one. ONNX Runtime fuses such groups."""
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return True
    for value in node.inputs:
        producer = None if value is None else value.producer()
        if producer is not None and producer.op_type == "DequantizeLinear":
            return True
    return False
