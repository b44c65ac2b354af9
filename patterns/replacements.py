"""Patterns whose matches become a call of the user's own op."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfuse.custom_ops.python_ops import PythonOp
from onnxfuse.patterns.editing import Editor, detach, hand_over, is_named, subgraphs
from onnxfuse.patterns.matcher import Match, NamedPattern, find_matches
from onnxfuse.patterns.rewriting import drop_constants


@dataclass(frozen=True, eq=False)
class Replacement(NamedPattern):
    """A hole named like an attribute of `op` gives it. The others are its inputs, in order."""

    op: PythonOp

    def __post_init__(self) -> None:
        signature, count = self.op.signature, len(self.input_holes)
        needed = [name for name, is_required in signature.attributes.items() if is_required]
        if missing := [name for name in needed if name not in self.holes]:
            raise TypeError(
                f"{self.name} has no hole for {self.op.name}'s attribute {missing[0]!r}"
            )
        is_too_many = count > len(signature.inputs) and not signature.is_variadic
        if is_too_many or count < signature.required_inputs:
            raise TypeError(
                f"{self.name}'s holes {self.input_holes} are not {self.op.name}'s inputs"
            )

    @property
    def input_holes(self) -> list[str]:
        """The holes that become inputs."""
        return [name for name in self.holes if name not in self.op.signature.attributes]


@dataclass(frozen=True)
class Candidate:
    """A match, and the node that would take its place."""

    pattern: Replacement
    nodes: Sequence[ir.Node]
    """In the graph's order, so the root comes last."""
    inputs: Sequence[ir.Value | None]
    attributes: dict[str, Any]
    obstacle: str | None
    """Why the call cannot stand for the match, whatever it computes."""


def candidates(editor: Editor, patterns: Sequence[Replacement]) -> Iterator[Candidate]:
    """The matches in one graph, from its end. One that overlaps a replaced one is left out."""
    places = {
        node: place
        for place, node in enumerate(editor.graph)
        if node.outputs
        and node.op_identifier() not in editor.model.functions
        and not (subgraphs(node) or is_named(node, editor.keep))
        and not any(attribute.is_ref() for attribute in node.attributes.values())
    }
    matches = find_matches(places, patterns, editor.facts)
    for match in sorted(matches, key=lambda match: -places[match.nodes[0]]):
        if all(node.graph is not None for node in match.nodes):
            yield _candidate(match, sorted(match.nodes, key=places.__getitem__))


def _candidate(match: Match, nodes: Sequence[ir.Node]) -> Candidate:
    pattern, root = match.pattern, match.nodes[0].outputs[0]
    assert isinstance(pattern, Replacement)
    inputs = [match.values.get(name) for name in pattern.input_holes]
    attributes, obstacle = {}, None
    for name in pattern.op.signature.attributes:
        if name not in match.values:
            continue
        if (array := match.facts.constant(match.values[name])) is None or not array.size:
            obstacle = f"{name!r} is not a small constant, so it cannot be an attribute"
        else:
            numbers = array.astype(int if array.dtype.kind in "biu" else float).ravel().tolist()
            attributes[name] = numbers[0] if array.size == 1 else numbers
    for value in (value for node in nodes for value in node.outputs if value is not root):
        is_used = any(user not in nodes for user, _ in value.uses())
        if is_used or value.is_graph_output() or value in inputs:
            obstacle = f"the value {value.name!r} inside the match is needed outside it"
    # The numbers in a pattern are the op's to know, but what varies must reach it.
    for value in (value for node in nodes for value in node.inputs if value is not None):
        if not (value in inputs or value.producer() in nodes or match.facts.is_constant(value)):
            obstacle = obstacle or f"the match reads {value.name!r}, for which there is no hole"
    return Candidate(pattern, nodes, inputs, attributes, obstacle)


def replace(editor: Editor, candidate: Candidate) -> None:
    """Puts the call in the place of the match. Its value keeps its name and its facts."""
    *inner, root = candidate.nodes
    op, old = candidate.pattern.op, root.outputs[0]
    read = dict.fromkeys(value for node in candidate.nodes for value in node.inputs)
    call = ir.node(op.name, candidate.inputs, candidate.attributes, domain=op.domain)
    call.name = editor.names.fresh(candidate.pattern.name)
    editor.graph.insert_before(root, call)
    hand_over(old, new := call.outputs[0])
    editor.facts.copy(old, new)
    if (dtype := editor.facts.dtype(old)) is not None:
        new.dtype = dtype
    for node in (root, *inner):
        detach(node)
    for imports in (editor.root.opset_imports, editor.model.opset_imports):
        imports.setdefault(op.domain, 1)
    unused = [
        v for v in read if v and not (v.uses() or v.is_graph_output() or v.name in editor.keep)
    ]
    drop_constants(editor.model, unused, editor.keep)
