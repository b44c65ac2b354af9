"""What differs between two paired nodes, and between two models' interfaces.

An operand that now comes from an added node, or came from a removed one, is not an edit: that
node is the difference, and it is reported once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Literal

import onnx_ir as ir

from onnxfuse.diffing.flow import ANY_SLOT, CALL, PORT, Item, Link, Slot
from onnxfuse.diffing.result import Edit
from onnxfuse.diffing.weights import Weight, largest_difference, weigh
from onnxfuse.inspecting.constants import type_name

if TYPE_CHECKING:
    from onnxfuse.diffing.comparison import Side

_Operand = tuple[Link | Weight, str]
Fold = Callable[[Link], Weight | None]
"""The contents of a computed operand, if they are the same in every run."""


def node_edits(a: Item, partners: dict[Item, Item], fold: Fold) -> tuple[Edit, ...]:
    """How an item's partner differs from it."""
    b = partners[a]
    if a.label == b.label and _has_same_sources(a, b, partners):
        return ()
    if a.op != b.op:
        edits = [Edit("operator", "operator", _operator(a), _operator(b))]
        return (*edits, *_operand_edits(a, b, partners, fold, in_order=False))
    return (*_attribute_edits(a, b), *_operand_edits(a, b, partners, fold))


def _has_same_sources(a: Item, b: Item, partners: dict[Item, Item]) -> bool:
    return [(partners.get(item), slot, output) for item, slot, output in a.sources] == b.sources


def _operator(item: Item) -> str:
    node = item.node
    name = ".".join(filter(None, node.op_identifier())) if node else item.name
    kind = "function " if item.op[0] == CALL else ""
    return kind + name + (f" in {item.scope}" if item.scope else "")


def _attribute_edits(a: Item, b: Item) -> Iterator[Edit]:
    for name in {**a.settings, **b.settings}:
        before, after = a.settings.get(name), b.settings.get(name)
        # A later opset may add an attribute whose default keeps the old meaning.
        gained = before is None and after == b.defaults.get(name)
        lost = after is None and before == a.defaults.get(name)
        if before == after or gained or lost:
            continue
        if isinstance(before, Weight) and isinstance(after, Weight):
            yield _weight_edit(name, before, after)
        else:
            kind: Literal["type", "attribute"] = "type" if name in ("to", "dtype") else "attribute"
            yield Edit(kind, name, _text(before), _text(after))


def _text(value: Hashable) -> str | None:
    return None if value is None else str(value)


def _weight_edit(what: str, a: Weight, b: Weight) -> Edit:
    kind: Literal["type", "weight"] = "weight" if a.dtype == b.dtype else "type"
    return Edit(kind, what, str(a), str(b), largest_difference(a, b))


def _operand_edits(
    a: Item, b: Item, partners: dict[Item, Item], fold: Fold, in_order: bool = True
) -> Iterator[Edit]:
    slots: dict[Slot, tuple[list[_Operand], list[_Operand]]] = {}
    theirs: dict[tuple[Slot, Hashable], list[_Operand]] = {}
    for slot, source, name in b.operands:
        slot = slot if in_order else ANY_SLOT
        key = source if isinstance(source, Weight) else (source.item, source.output)
        theirs.setdefault((slot, key), []).append((source, name))
    for slot, source, name in a.operands:
        slot = slot if in_order else ANY_SLOT
        twin = source if isinstance(source, Weight) else (partners.get(source.item), source.output)
        if theirs.get((slot, twin)):
            theirs[slot, twin].pop()
        else:
            slots.setdefault(slot, ([], []))[0].append((source, name))
    for (slot, _), operands in theirs.items():
        slots.setdefault(slot, ([], []))[1].extend(operands)

    for slot, sides in slots.items():
        what = "input" if slot == ANY_SLOT else f"input {slot}"
        what = f"{slot[0]} {slot[1]}" if isinstance(slot, tuple) else what
        ordered = (sorted(side, key=lambda o: isinstance(o[0], Link)) for side in sides)
        for old, new in itertools.zip_longest(*ordered):
            if old and new and isinstance(old[0], Weight) and isinstance(new[0], Weight):
                yield _weight_edit(old[1] or what, old[0], new[0])
            elif any(_is_reported(operand, partners) for operand in (old, new)):
                continue
            elif not (old and new and _is_folded(old[0], new[0], fold)):
                yield Edit("input", what, _operand_text(old), _operand_text(new))


def _is_reported(operand: _Operand | None, partners: dict[Item, Item]) -> bool:
    if operand is None or isinstance(operand[0], Weight):
        return False
    return operand[0].item not in partners and operand[0].item.op[0] != PORT


def _is_folded(a: Link | Weight, b: Link | Weight, fold: Fold) -> bool:
    """Whether one operand is the constant that the other always computes."""
    links = [source for source in (a, b) if isinstance(source, Link)]
    return len(links) == 1 and fold(links[0]) in (a, b)


def _operand_text(operand: _Operand | None) -> str | None:
    return operand and (str(operand[0]) if isinstance(operand[0], Weight) else operand[1])


def interface_edits(a: Side, b: Side, partners: dict[Item, Item]) -> Iterator[Edit]:
    """Changes to what a caller sees: inputs, outputs, opsets and the model's metadata."""
    graphs = (a.model.graph, b.model.graph)
    values = {
        item: value
        for side, graph in zip((a, b), graphs, strict=True)
        for item, value in zip(
            side.flow.inputs + side.flow.outputs, [*graph.inputs, *graph.outputs], strict=True
        )
    }
    yield from _end_edits("input", a.flow.inputs, b.flow.inputs, values, partners)
    yield from _end_edits("output", a.flow.outputs, b.flow.outputs, values, partners)

    used = [{node.domain for node in side.flow.by_node} for side in (a, b)]
    for domain in sorted(used[0] & used[1]):
        before, after = (_text(graph.opset_imports.get(domain)) for graph in graphs)
        if before != after:
            yield Edit("opset", f"opset {domain}".strip(), before, after)
    for key in a.model.metadata_props | b.model.metadata_props:
        before, after = (side.model.metadata_props.get(key) for side in (a, b))
        if before != after:
            yield Edit("metadata", f"metadata {key}", before, after)


def _end_edits(
    kind: Literal["input", "output"],
    a: list[Item],
    b: list[Item],
    values: dict[Item, ir.Value],
    partners: dict[Item, Item],
) -> Iterator[Edit]:
    for item in a:
        what, partner = f"{kind} {item.name}", partners.get(item)
        if partner is None:
            yield Edit(kind, what, _signature(values[item]), None)
            continue
        if item.name != partner.name:
            yield Edit(kind, f"name of {what}", item.name, partner.name)
        before, after = _signature(values[item]), _signature(values[partner])
        if before != after:
            yield Edit(kind, what, before, after)
        if kind == "input":
            tensors = (values[end].const_value for end in (item, partner))
            old, new = (None if tensor is None else weigh(tensor) for tensor in tensors)
            if old != new:
                yield Edit(kind, f"default of {what}", _text(old), _text(new))
        for edit in _operand_edits(item, partner, partners, lambda _: None):
            yield Edit(kind, f"source of {what}", edit.before, edit.after)
    for item in b:
        if item not in partners:
            yield Edit(kind, f"{kind} {item.name}", None, _signature(values[item]))
    kept = [item for item in b if item in partners]
    if kept != [partners[item] for item in a if item in partners]:
        before, after = (", ".join(item.name for item in side) for side in (a, b))
        yield Edit(kind, f"order of {kind}s", before, after)


def _signature(value: ir.Value) -> str:
    kind = type_name(value.type.dtype) if isinstance(value.type, ir.TensorType) else str(value.type)
    return kind + ("" if value.shape is None else str(value.shape).replace("None", "?"))
