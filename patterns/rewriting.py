"""Replaces each planned region by a node, and adds one function for each distinct body."""

import json
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from onnxfuse.custom_ops import functions
from onnxfuse.custom_ops.body import Body, Call
from onnxfuse.custom_ops.functions import DRAFT_DOMAIN, FORMAT_VERSION, REPLACED_KEY
from onnxfuse.patterns.attention import swap_attention
from onnxfuse.patterns.editing import detach, graphs_within, hand_over, is_op
from onnxfuse.patterns.planning import GraphPlan, Region
from onnxfuse.patterns.steps import Part, assemble_body

FUNCTIONS_IR_VERSION = 8
Replaced = list[tuple[str, list[str]] | None]


@dataclass(frozen=True)
class Identity:
    """What makes two regions one function."""

    name: str
    body: Body
    providers: frozenset[str]
    is_in_attention: bool
    """Such a function is idle wherever ONNX Runtime's own op takes the attention's place."""


class Use(NamedTuple):
    """One region that a function serves."""

    region: Region
    is_nested: bool


class Rewriter:
    """Applies plans to one model. `attention` are the functions that wrap its attention."""

    def __init__(self, model: ir.Model, attention: Sequence[ir.Function]) -> None:
        self.model, self.attention = model, attention
        self.uses: dict[str, list[Use]] = {}
        self.attention_calls: dict[ir.Function, tuple[int, int]] = {}
        """How often each is called, and for how many nodes it stands."""
        self._names: dict[Identity, str] = {}
        self._counts = Counter("Attention" for _ in attention)

    def apply(self, plans: Sequence[GraphPlan]) -> None:
        """Rewrites the graphs, and drops the constants that have moved into bodies."""
        earlier = {function: [node.name for node in function] for function in self.attention}
        read = {
            value: None
            for plan in plans
            for region in plan.regions
            for node in (*region.arithmetic, *(step.node for step in region.steps))
            for value in node.inputs
        }
        for plan in plans:
            read |= {
                value: None for moved in plan.biases for value in (moved.bias, moved.add.inputs[1])
            }
            self._rewrite(plan)
        keep = plans[0].editor.keep
        drop_constants(
            self.model,
            [v for v in read if v and not (v.uses() or v.is_graph_output() or v.name in keep)],
            keep,
        )
        for plan in plans:
            for call in plan.editor.graph:
                if (function := self.model.functions.get(call.op_identifier())) in earlier:
                    self._follow_body(call, function, earlier[function])

    def _follow_body(self, call: ir.Node, function: ir.Function, earlier: list[str | None]) -> None:
        """Brings an attention's record of its nodes into the order of its fused body."""
        originals = dict(zip(earlier, json.loads(call.metadata_props[REPLACED_KEY]), strict=True))
        entries = [
            entry and originals[entry[0]]
            for node in function
            for entry in json.loads(
                node.metadata_props.get(REPLACED_KEY) or json.dumps([[node.name]])
            )
        ]
        call.metadata_props[REPLACED_KEY] = json.dumps(entries, separators=(",", ":"))
        count, _ = self.attention_calls.get(function, (0, 0))
        self.attention_calls[function] = count + 1, sum(map(bool, entries))

    def _rewrite(self, plan: GraphPlan) -> None:
        editor, graph = plan.editor, plan.editor.graph
        fused = {step.node for region in plan.regions for step in region.steps}
        nodes = list(graph)
        made_up = {moved.add for moved in plan.biases}
        is_nested = any(function.graph is editor.root for function in self.attention)
        calls, spent = [], spent_arithmetic(plan)
        unclaimed = set(spent)
        for region in sorted(plan.regions, key=lambda region: region.position):
            # Of all the copies of a node, one stands for it, and only if the node itself goes.
            made_up |= region.arithmetic.keys() - unclaimed
            unclaimed -= region.arithmetic.keys()
            name, replaced = self._function(region, made_up, is_nested)
            outputs = [ir.Value() for _ in region.outputs]
            call = ir.Node(
                DRAFT_DOMAIN, name, [value for value, _ in region.inputs], outputs=outputs
            )
            call.name = editor.names.fresh(f"fused_{region.name}")
            call.metadata_props[REPLACED_KEY] = json.dumps(replaced, separators=(",", ":"))
            graph.insert_before(nodes[min(math.ceil(region.position), len(nodes) - 1)], call)
            self.uses[name].append(Use(region, is_nested))
            calls.append((region, outputs))
        for region, outputs in calls:
            for step in region.steps:
                detach(step.node)
            for old, new in zip(region.outputs, outputs, strict=True):
                hand_over(old, new)
                editor.facts.copy(old, new)
                if not new.is_graph_output():  # a stale shape here would mislead ONNX Runtime
                    new.type = new.shape = None
        for node in spent:
            detach(node)
        for moved in plan.biases:
            if moved.add not in fused:
                moved.put_back()
        if plan.regions:
            editor.root.opset_imports[DRAFT_DOMAIN] = FORMAT_VERSION

    def _function(
        self, region: Region, made_up: Collection[ir.Node], is_in_attention: bool
    ) -> tuple[str, Replaced]:
        """A region's function, and what each node of its inlined body was."""
        inner = {step.node: part for part in region.inner for step in part.steps}
        places = {step.node: place for place, step in enumerate(region.steps)}
        loose = [(places[step.node], 1, step) for step in region.steps if step.node not in inner]
        nested = [(part.position, 0, part) for part in region.inner]
        parts = [part for *_, part in sorted(loose + nested, key=lambda entry: entry[:2])]
        steps = list(region.arithmetic.values())
        origins = [_origin(node, node.outputs, made_up) for node in region.arithmetic]
        for part in parts:
            if isinstance(part, Region):
                name, replaced = self._function(part, made_up, is_in_attention)
                self.uses[name].append(Use(part, is_nested=True))
                steps.append(_as_part(part, name))
            else:
                replaced = _origin(part.node, part.outputs, made_up)
                steps.append(part.as_part())
            origins.append(replaced)
        body = (
            assemble_body(steps, region.inputs, region.outputs, region.body.opset)
            if region.inner
            else region.body
        )
        remaining = iter(origins)
        replaced = [
            entry
            for call in body.calls
            for entry in ([None] if call.op_type == "Constant" else next(remaining))
        ]
        return self._declare(
            Identity(region.name, body, frozenset(region.providers), is_in_attention)
        ), replaced

    def _declare(self, identity: Identity) -> str:
        if identity not in self._names:
            self._counts[identity.name] += 1
            count = self._counts[identity.name]
            name = self._names[identity] = identity.name + (f"_{count}" if count > 1 else "")
            proto = functions.write_function(
                name, identity.body, identity.providers, self.model.opset_imports
            )
            function = ir.serde.deserialize_function(proto)
            self.model.functions[function.identifier()] = function
            self.uses[name] = []
        return self._names[identity]


def _origin(node: ir.Node, outputs: Sequence[ir.Value], made_up: Collection[ir.Node]) -> Replaced:
    return [None if node in made_up else (node.name or "", [v.name or "" for v in outputs])]


def spent_arithmetic(plan: GraphPlan) -> dict[ir.Node, None]:
    """The shape arithmetic that all its users have a copy of, last first."""
    copied = {node for region in plan.regions for node in region.arithmetic}
    fused = {step.node for region in plan.regions for step in region.steps}
    needed = {value for region in plan.regions for value, _ in region.inputs}
    spent: dict[ir.Node, None] = {}
    for node in filter(copied.__contains__, reversed(plan.editor.graph)):
        (value,) = node.outputs
        is_read = any(user not in fused and user not in spent for user in value.consumers())
        if not (is_read or value in needed or value.is_graph_output()):
            spent[node] = None
    return spent


def _as_part(region: Region, name: str) -> Part:
    """A call of a region's function, inside the region around it."""
    call = Call(name, (), (), len(region.outputs), DRAFT_DOMAIN)
    values, readings = zip(*region.inputs, strict=True)
    return Part(call, values, readings, region.outputs)


def drop_constants(model: ir.Model, values: Sequence[ir.Value], keep: Collection[str]) -> None:
    for value in values:
        node, graph = value.producer(), value.graph
        if node is not None and node.graph is not None and is_op(node, "Constant"):
            if node.name not in keep:
                detach(node)
        elif graph is not None and value.is_initializer():
            if value.is_graph_input() and model.ir_version < 4:
                graph.inputs.remove(value)
            if not value.is_graph_input():
                del graph.initializers[value.name or ""]


def use_ort_attention(model: ir.Model) -> None:
    """Makes ONNX Runtime's own op the body of each attention that it suits."""
    ours = {k: f for k, f in model.functions.items() if functions.is_fused_domain(f.domain)}
    for key, function in ours.items():
        if swapped := swap_attention(ir.serde.serialize_function(function)):
            model.functions[key] = ir.serde.deserialize_function(swapped)
            model.opset_imports.setdefault("com.microsoft", 1)
    called: set[ir.OperatorIdentifier] = set()
    pending = [model.graph, *(f.graph for key, f in model.functions.items() if key not in ours)]
    while pending:
        for node in (node for graph in graphs_within(pending.pop()) for node in graph):
            if (key := node.op_identifier()) in ours and key not in called:
                called.add(key)
                pending.append(model.functions[key].graph)
    for key in ours.keys() - called:
        del model.functions[key]
    seal(model)


def seal(model: ir.Model) -> None:
    """Gives our functions their domain, and the model the IR version that functions need."""
    # A model that was composed of fused models has a domain for each.
    for domain in dict.fromkeys(function.domain for function in model.functions.values()):
        if domain.startswith(DRAFT_DOMAIN):
            _seal_domain(model, domain)


def _seal_domain(model: ir.Model, old: str) -> None:
    ours = [function for function in model.functions.values() if function.domain == old]
    domain = functions.domain_for(map(ir.serde.serialize_function, ours))
    model.opset_imports[old] = FORMAT_VERSION
    everything = list(model.functions.values())
    for root in (model.graph, *(function.graph for function in everything)):
        if root.opset_imports.pop(old, None):
            root.opset_imports[domain] = FORMAT_VERSION
        for node in (node for graph in graphs_within(root) for node in graph):
            if node.domain == old:
                node.domain = domain
    model.functions.clear()
    for function in ours:
        function.domain = domain
    model.functions.update((function.identifier(), function) for function in everything)
    if model.ir_version < 4:
        # From version 4 on, an initializer that is also an input is only a default.
        for graph in graphs_within(model.graph):
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    model.ir_version = max(model.ir_version, FUNCTIONS_IR_VERSION)
