"""Compares two models: unfuse both, pair their nodes, and describe what is left over."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxfuse import collector, progress
from onnxfuse.custom_ops.functions import PROVIDERS_KEY, is_fused_domain
from onnxfuse.diffing.edits import interface_edits, node_edits
from onnxfuse.diffing.flow import FUNCTION, Flow, Item, Link, read_flow
from onnxfuse.diffing.matching import match
from onnxfuse.diffing.result import Change, Diff, ModelSummary, Node, Region, Site
from onnxfuse.diffing.weights import Weight, weigh
from onnxfuse.files import loading, weights
from onnxfuse.inspecting.formulas import formula
from onnxfuse.inspecting.unfusing import Inlined, unfuse, unfuse_in_place

if TYPE_CHECKING:
    from onnxfuse.patterns.facts import Facts


@dataclass(frozen=True)
class Side:
    """One of the two models, unfused."""

    source: loading.Source
    summary: ModelSummary
    model: ir.Model
    calls: list[Inlined]
    flow: Flow
    regions: list[tuple[Region, list[Inlined]]] = field(default_factory=list)
    """Those that the other model lacks."""

    @cached_property
    def facts(self) -> Facts:
        from onnxfuse.patterns.facts import infer

        return infer(self.model)


@collector.paused()
def diff(a: loading.Source, b: loading.Source) -> Diff:
    """How `b` differs from `a`. Each is a path, bytes, a ModelProto or an onnx_ir.Model.

    Nodes are paired by structure and data flow, so their names and order make no difference.

    Raises:
        ModelError: A model cannot be read.
    """
    labels: dict[Hashable, int] = {}
    left, right = _read(a, labels), _read(b, labels)

    def fold(link: Link) -> Weight | None:
        if (node := link.item.node) is None:
            return None
        side = left if node in left.flow.by_node else right
        array = side.facts.constant(node.outputs[link.output])
        return None if array is None else weigh(ir.tensor(array))

    with progress.stage("Comparing"):
        partners = match(left.flow, right.flow)
        changed = [
            Change(_describe(item), _describe(partners[item]), edits)
            for item in _reported(left)
            if item in partners and (edits := node_edits(item, partners, fold))
        ]
        left.regions.extend(_regions(left, right, partners))
        right.regions.extend(_regions(right, left, partners))
    return Diff(
        a=left.summary,
        b=right.summary,
        interface=tuple(interface_edits(left, right, partners)),
        added=tuple(_describe(item) for item in _reported(right) if item not in partners),
        removed=tuple(_describe(item) for item in _reported(left) if item not in partners),
        changed=tuple(changed),
        fused=tuple(region for region, _ in right.regions),
        unfused=tuple(region for region, _ in left.regions),
        sides=(left, right),
    )


def fusion_html(fused: loading.Source) -> str:
    """What a notebook shows for a fused model: its regions, against the nodes they replaced."""
    return diff(unfuse(fused), fused)._repr_html_()


def _read(source: loading.Source, labels: dict[Hashable, int]) -> Side:
    model = loading.load(source)
    summary = _summary(model, loading.name_of(source))
    calls = unfuse_in_place(model, summary.name)
    if model.ir_version < 4:  # It had to list its constants among its inputs.
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)
    with progress.stage("Reading the weights"):
        return Side(source, summary, model, calls, read_flow(model, labels))


def _reported(side: Side) -> Iterator[Item]:
    return (item for item in side.flow.items if item.node is not None or item.op == (FUNCTION,))


def _describe(item: Item) -> Node:
    if item.node is None:
        return Node(item.name, "function", "", "", ())
    return _node(item.node, item.scope)


def _node(node: ir.Node, scope: str) -> Node:
    outputs = tuple(value.name for value in node.outputs if value.name)
    return Node(node.name or "", node.op_type, node.domain, scope, outputs)


def _summary(model: ir.Model, name: str) -> ModelSummary:
    ours = {f.graph for f in model.functions.values() if is_fused_domain(f.domain)}
    graphs = (graph for graph in weights.graphs(model) if graph not in ours)
    ops = Counter(node.op_type for graph in graphs for node in graph)
    return ModelSummary(name, ops.total(), dict(ops.most_common()))


def _regions(
    side: Side, other: Side, partners: dict[Item, Item]
) -> Iterator[tuple[Region, list[Inlined]]]:
    """The regions of `side`, but for those that hold the same nodes in `other`."""

    def items(owner: Side, nodes: list[ir.Node]) -> list[Item]:
        return [owner.flow.by_node[node] for node in nodes]

    def counterparts(nodes: list[ir.Node]) -> tuple[Node, ...]:
        return tuple(_describe(partners[i]) for i in items(side, nodes) if i in partners)

    shared = {(frozenset(items(other, c.nodes + c.biased)), _providers(c)) for c in other.calls}
    groups: dict[ir.Function, list[Inlined]] = {}
    for call in side.calls:
        # A node with no partner is reported as added or removed, and leaves its region the same.
        paired = (partners[i] for i in items(side, call.nodes + call.biased) if i in partners)
        if (frozenset(paired), _providers(call)) not in shared:
            groups.setdefault(call.body.function, []).append(call)
    for function, calls in sorted(groups.items(), key=lambda entry: -len(entry[1])):
        sites = []
        for call in calls:
            scope = "".join(item.scope for item in items(side, (call.nodes + call.biased)[:1]))
            node = _node(call.call, scope)
            sites.append(Site(node, counterparts(call.nodes), counterparts(call.biased)))
        lines = formula(calls[0].body, [call.inputs for call in calls]).lines
        yield Region(function.name, lines, _providers(calls[0]), tuple(sites)), calls


def _providers(call: Inlined) -> tuple[str, ...]:
    return tuple(call.body.function.metadata_props.get(PROVIDERS_KEY, "").split())
