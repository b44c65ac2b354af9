"""Moving each match into a function, and leaving a call in its place."""

import itertools
import json
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfuse.custom_ops.functions import DRAFT_DOMAIN, PROVIDERS_KEY, REPLACED_KEY
from onnxfuse.patterns.attention.groups import Grouper
from onnxfuse.patterns.attention.match import Match, find_attention
from onnxfuse.patterns.attention.recipe import ATTENTION_KEY, Recipe
from onnxfuse.patterns.attention.swap import is_swappable
from onnxfuse.patterns.cleanup.sweep import drop_unused_initializers
from onnxfuse.patterns.editing import (
    Editor,
    Names,
    detach,
    editable_roots,
    graphs_within,
    hand_over,
    is_op,
)
from onnxfuse.patterns.facts import Facts, infer
from onnxfuse.patterns.facts.info import Info, setting
from onnxfuse.patterns.merging import merge_projections

MAX_BODY_CONSTANT = 4  # Elements: a scale, a fill value or a Reshape's target.


@dataclass(frozen=True)
class _Line:
    """A node of a body."""

    op_type: str
    inputs: tuple[str, ...]
    settings: Hashable
    attributes: list[ir.Attr] = field(compare=False)


@dataclass(frozen=True)
class _Outline:
    """What makes two matches one function."""

    inputs: int
    lines: tuple[_Line, ...]
    opset: int
    recipe: Recipe


def wrap_all(
    model: ir.Model, facts: Facts, keep: Collection[str], merge: bool
) -> list[ir.Function]:
    candidates = [
        (root, graph, softmaxes)
        for root in editable_roots(model)
        for graph in graphs_within(root)
        if (softmaxes := [node for node in graph if is_op(node, "Softmax")])
    ]
    if not candidates:
        return []
    named = [
        dim
        for value in model.graph.inputs
        for dim in value.shape or ()
        if isinstance(dim, ir.SymbolicDim)
    ]
    promised = facts if len(set(named)) == len(named) else infer(model, trust_names=True)
    names = {root: Names(root) for root in dict.fromkeys(root for root, _, _ in candidates)}
    functions: dict[_Outline, ir.Function] = {}
    for root, graph, softmaxes in candidates:
        editor = Editor(model, root, graph, facts, names[root], keep)
        calls, grouper = [], Grouper(editor, promised)
        for softmax in softmaxes:
            # Below opset 9 a body can hold no integer constant.
            usable = editor.opset >= 9 and editor.producer(softmax.outputs[0], "Softmax")
            if usable and (match := find_attention(editor, promised, softmax)):
                result, match = match.nodes[-1].outputs[0], grouper.without_repeats(match)
                call = _wrap(editor, _with_query_by_sequence(editor, match), functions)
                facts.copy(result, call.outputs[0])
                promised.copy(result, call.outputs[0])
                calls.append((call, match.recipe))
        for call, recipe in calls if merge else ():
            operands = [call.inputs[x.input] for x in (recipe.query, recipe.key, recipe.value)]
            merge_projections(editor, [value for value in operands if value])
        if calls:
            drop_unused_initializers(model, graph, keep)
    return list(functions.values())


def _with_query_by_sequence(editor: Editor, match: Match) -> Match:
    """Has a rotated query arrive in the order that ONNX Runtime's op wants, and the body undo that.

    The region that rotates it can store it so for nothing, where a Transpose would take a launch.
    """
    recipe, facts = match.recipe, editor.facts
    query = match.inputs[recipe.query.input]
    user, shape = editor.only_user(query), facts.shape(query)
    is_rotated = recipe.query.layout == "bhsd" and editor.producer(query, "Add", "Cast", "Concat")
    if not (is_rotated and is_swappable(recipe) and user and shape):
        return match
    order = [0, 2, 1, 3]
    outside = editor.insert(user, "Transpose", [query], perm=order)
    inside = editor.insert(user, "Transpose", [outside], perm=order)
    facts.record(outside, Info(facts.dtype(query), tuple(shape[axis] for axis in order)))
    facts.copy(query, inside)
    user.replace_input_with(user.inputs.index(query), inside)
    back = inside.producer()
    assert back is not None
    return Match(
        [back, *match.nodes],
        [outside if value is query else value for value in match.inputs],
        replace(recipe, query=replace(recipe.query, layout="bshd")),
    )


def _wrap(editor: Editor, match: Match, functions: dict[_Outline, ir.Function]) -> ir.Node:
    outline, arguments, results, replaced = _outline(editor, match)
    if (function := functions.get(outline)) is None:
        numbered = (f"Attention_{number}" for number in itertools.count(len(functions) + 1))
        name = next(
            name
            for name in itertools.chain(["Attention"], numbered)
            if (DRAFT_DOMAIN, name, "") not in editor.model.functions and name != "Attention_1"
        )
        function = functions[outline] = _function(name, outline)
        editor.model.functions[function.identifier()] = function
    editor.model.opset_imports[DRAFT_DOMAIN] = editor.root.opset_imports[DRAFT_DOMAIN] = 1
    inside = [*function.inputs, *(node.outputs[0] for node in function)]
    editor.facts.add_call(arguments + results, inside)

    last, new, name = match.nodes[-1], ir.Value(), editor.names.fresh(function.name)
    call = ir.Node(DRAFT_DOMAIN, function.name, arguments, outputs=[new], name=name)
    call.metadata_props[REPLACED_KEY] = json.dumps(replaced, separators=(",", ":"))
    editor.graph.insert_before(last, call)
    hand_over(last.outputs[0], new)
    for node in reversed(match.nodes):
        detach(node)
    return call


def _outline(
    editor: Editor, match: Match
) -> tuple[_Outline, list[ir.Value], list[ir.Value], list[tuple[str, list[str]] | None]]:
    """The outline, the call's arguments, and the original result and names of each of its lines."""
    facts, arguments = editor.facts, list(match.inputs)
    names = {value: f"x{index}" for index, value in enumerate(arguments)}
    lines: list[_Line] = []
    results: list[ir.Value] = []
    replaced: list[tuple[str, list[str]] | None] = []

    def add(op_type: str, inputs: list[ir.Value], given: list[ir.Attr], result: ir.Value) -> None:
        settings = tuple((attribute.name, setting(attribute)) for attribute in given)
        names[result] = f"t{len(lines)}"
        lines.append(_Line(op_type, tuple(names[value] for value in inputs), settings, given))
        results.append(result)

    for node in match.nodes:
        operands = [value for value in node.inputs if value is not None]
        for value in operands:
            if value in names:
                continue
            array = facts.constant(value) if facts.size(value) <= MAX_BODY_CONSTANT else None
            if array is None:
                names[value] = f"x{len(arguments)}"
                arguments.append(value)
            else:
                add("Constant", [], [ir.AttrTensor("value", ir.Tensor(array))], value)
                replaced.append(None)
        add(node.op_type, operands, list(node.attributes.data.values()), node.outputs[0])
        replaced.append((node.name or "", [node.outputs[0].name or ""]))
    outline = _Outline(len(arguments), tuple(lines), editor.opset, match.recipe)
    return outline, arguments, results, replaced


def _function(name: str, outline: _Outline) -> ir.Function:
    parameters = [ir.Value(name=f"x{index}") for index in range(outline.inputs)]
    values, nodes = {value.name: value for value in parameters}, []
    for index, line in enumerate(outline.lines):
        inputs = [values[name] for name in line.inputs]
        output = values[f"t{index}"] = ir.Value(name=f"t{index}")
        nodes.append(
            ir.Node("", line.op_type, inputs, line.attributes, outputs=[output], name=f"n{index}")
        )
    body = ir.Graph(parameters, nodes[-1].outputs, nodes=nodes, opset_imports={"": outline.opset})
    function = ir.Function(DRAFT_DOMAIN, name, graph=body, attributes=[])
    function.metadata_props[PROVIDERS_KEY] = ""
    function.metadata_props[ATTENTION_KEY] = outline.recipe.to_json()
    return function
