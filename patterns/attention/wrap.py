"""Moving each match into a function, and leaving a call in its place."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection

import onnx_ir as ir

from onnxfuse.custom_ops.functions import DRAFT_DOMAIN, PROVIDERS_KEY, REPLACED_KEY
from onnxfuse.patterns.attention.match import Match, find_attention
from onnxfuse.patterns.attention.recipe import ATTENTION_KEY
from onnxfuse.patterns.cleanup.sweep import drop_unused_initializers
from onnxfuse.patterns.editing import (
    Editor,
    Names,
    detach,
    editable_roots,
    graphs_within,
    is_op,
)
from onnxfuse.patterns.facts import Facts, infer
from onnxfuse.patterns.products import merge_projections

MAX_BODY_CONSTANT = 4  # Elements: a scale, a fill value or a Reshape's target.


def wrap_all(
    model: ir.Model, keep: Collection[str], merge: bool, facts: Facts | None
) -> list[ir.Function]:
    candidates = [
        (root, graph, softmaxes)
        for root in editable_roots(model)
        for graph in graphs_within(root)
        if (softmaxes := [node for node in graph if is_op(node, "Softmax")])
    ]
    if not candidates:
        return []
    facts = facts or infer(model)
    named = [
        dim
        for value in model.graph.inputs
        for dim in value.shape or ()
        if isinstance(dim, ir.SymbolicDim)
    ]
    promised = facts if len(set(named)) == len(named) else infer(model, trust_names=True)
    names = {root: Names(root) for root in dict.fromkeys(root for root, _, _ in candidates)}
    functions: dict[bytes, ir.Function] = {}
    for root, graph, softmaxes in candidates:
        editor = Editor(model, root, graph, facts, names[root], keep)
        calls = []
        for softmax in softmaxes:
            # Below opset 9 a body can hold no integer constant.
            usable = editor.opset >= 9 and editor.producer(softmax.outputs[0], "Softmax")
            if usable and (match := find_attention(editor, promised, softmax)):
                result = match.nodes[-1].outputs[0]
                call = _wrap(editor, match, functions)
                facts.copy(result, call.outputs[0])
                promised.copy(result, call.outputs[0])
                calls.append((call, match.recipe))
        for call, recipe in calls if merge else ():
            operands = [call.inputs[x.input] for x in (recipe.query, recipe.key, recipe.value)]
            merge_projections(editor, [value for value in operands if value])
        if calls:
            drop_unused_initializers(model, graph, keep)
    return list(functions.values())


def _wrap(editor: Editor, match: Match, functions: dict[bytes, ir.Function]) -> ir.Node:
    function, arguments, replaced = _outline(editor, match)
    identity = ir.serde.serialize_function(function).SerializeToString(deterministic=True)
    if identity not in functions:
        numbered = (f"Attention_{number}" for number in itertools.count(len(functions) + 1))
        function.name = next(
            name
            for name in itertools.chain(["Attention"], numbered)
            if (DRAFT_DOMAIN, name, "") not in editor.model.functions and name != "Attention_1"
        )
        functions[identity] = editor.model.functions[function.identifier()] = function
    editor.model.opset_imports[DRAFT_DOMAIN] = editor.root.opset_imports[DRAFT_DOMAIN] = 1

    last = match.nodes[-1]
    old = last.outputs[0]
    new = ir.Value(name=old.name, type=old.type, shape=old.shape, doc_string=old.doc_string)
    new.metadata_props.update(old.metadata_props)
    name = functions[identity].name
    call = ir.node(
        name, arguments, domain=DRAFT_DOMAIN, outputs=[new], name=editor.names.fresh(name)
    )
    call.metadata_props[REPLACED_KEY] = json.dumps(replaced, separators=(",", ":"))
    editor.graph.insert_before(last, call)
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    for node in reversed(match.nodes):
        detach(node)
    return call


def _outline(
    editor: Editor, match: Match
) -> tuple[ir.Function, list[ir.Value], list[tuple[str, list[str]] | None]]:
    """The function, the call's arguments, and the original of each node of the body."""
    facts, arguments = editor.facts, list(match.inputs)
    parameters = [ir.Value(name=f"x{index}") for index in range(len(arguments))]
    inside = dict(zip(arguments, parameters, strict=True))
    nodes: list[ir.Node] = []
    replaced: list[tuple[str, list[str]] | None] = []

    def add(op_type: str, inputs: list[ir.Value], attributes: list[ir.Attr]) -> ir.Value:
        output = ir.Value(name=f"t{len(nodes)}")
        nodes.append(
            ir.Node("", op_type, inputs, attributes, outputs=[output], name=f"n{len(nodes)}")
        )
        return output

    for node in match.nodes:
        operands = [value for value in node.inputs if value is not None]
        for value in operands:
            if value in inside:
                continue
            array = facts.constant(value) if facts.size(value) <= MAX_BODY_CONSTANT else None
            if array is None:
                arguments.append(value)
                parameters.append(inside.setdefault(value, ir.Value(name=f"x{len(parameters)}")))
            else:
                inside[value] = add("Constant", [], [ir.AttrTensor("value", ir.Tensor(array))])
                replaced.append(None)
        inputs = [inside[value] for value in operands]
        inside[node.outputs[0]] = add(node.op_type, inputs, list(node.attributes.values()))
        replaced.append((node.name or "", [node.outputs[0].name or ""]))

    body = ir.Graph(parameters, nodes[-1].outputs, nodes=nodes, opset_imports={"": editor.opset})
    function = ir.Function(DRAFT_DOMAIN, "Attention", graph=body, attributes=[])
    function.metadata_props[PROVIDERS_KEY] = ""
    function.metadata_props[ATTENTION_KEY] = match.recipe.to_json()
    return function, arguments, replaced
