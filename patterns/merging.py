"""One product and a Split in the place of several that read the same input.

That saves launches, and pays where the region after them takes the Split in: after an attention's
query, key and value, and after the two halves of a gated unit.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxfuse.custom_ops.table import ELEMENTWISE
from onnxfuse.patterns.editing import Editor, detach, is_op
from onnxfuse.patterns.facts.info import Info, read

MAX_DISTANCE = 48  # Nodes searched before an operand: a norm, a rotation, a cache and its repeat.
MAX_GATE = 16  # Nodes searched after a product: a bias, and the longest spelling of an activation.
# Saving holds a merged weight in memory twice. Beside larger products, two launches count little.
MAX_MERGED_BYTES = 100 << 20


def merge_projections(editor: Editor, operands: Sequence[ir.Value]) -> None:
    """Merges the products that an attention's operands come from."""
    _merge_alike(editor, [_projection(editor, operand) for operand in operands])


def merge_gate(editor: Editor, node: ir.Node) -> str | None:
    """Merges a MatMul with a later one that gates it, or that it gates."""
    readers = itertools.islice(node.inputs[0].uses(), MAX_GATE) if node.inputs[0] else ()
    products = [n for n, position in readers if position == 0 and is_op(n, "MatMul")]
    # Only at the earlier of the two, because the sweep remembers the nodes that it has passed.
    if len(products) != 2 or min(products, key=lambda n: editor.places.get(n, -1)) is not node:
        return None
    meeting = set.intersection(*map(_elementwise_after, products))
    is_merged = any(is_op(n, "Mul") for n in meeting) and _merge_alike(editor, products)
    return "gate merged" if is_merged else None


def _merge_alike(editor: Editor, products: Sequence[ir.Node | None]) -> bool:
    groups: defaultdict[ir.Value | None, list[ir.Node]] = defaultdict(list)
    for node in dict.fromkeys(products):
        if node is None or node not in editor.places:
            continue
        if editor.producer(node.outputs[0], "MatMul") and _is_own_weight(editor, node, 2):
            groups[node.inputs[0]].append(node)
    chosen = [
        group
        for group in groups.values()
        if len(group) > 1 and sum(_tensor(node).nbytes for node in group) <= MAX_MERGED_BYTES
    ]
    for group in chosen:
        _merge(editor, group, min(group, key=editor.places.__getitem__))
    return bool(chosen)


def _elementwise_after(product: ir.Node) -> set[ir.Node]:
    found = [product]
    for node in itertools.islice(found, MAX_GATE):
        users = (user for user, _ in itertools.islice(node.outputs[0].uses(), MAX_GATE))
        found += (u for u in users if (u.domain, u.op_type) in ELEMENTWISE and u not in found)
    return set(found)


def _projection(editor: Editor, operand: ir.Value) -> ir.Node | None:
    """The nearest MatMul by a constant before `operand`."""
    pending: deque[ir.Value | None] = deque([operand])
    seen: set[ir.Node] = set()
    while pending and len(seen) < MAX_DISTANCE:
        value = pending.popleft()
        node = None if value is None else value.producer()
        if node is None or node in seen or editor.facts.is_shape_data(value):
            continue
        seen.add(node)
        if node.op_type != "MatMul":
            pending.extend(node.inputs[:2])
        elif editor.facts.is_constant(node.inputs[1]):
            return node
    return None


def _weight(node: ir.Node) -> ir.Value | None:
    """A MatMul's or an Add's stored operand."""
    candidates = node.inputs[1:] if node.op_type == "MatMul" else node.inputs
    return next((value for value in candidates if value and value.is_initializer()), None)


def _is_own_weight(editor: Editor, node: ir.Node, rank: int) -> bool:
    weight, facts = _weight(node), editor.facts
    return (
        weight is not None
        and facts.is_constant(weight)
        and weight.name not in editor.keep
        and editor.only_user(weight) is node
        and len(shape := facts.shape(weight) or ()) == rank
        and (facts.shape(node.outputs[0]) or ())[-1:] == shape[-1:]
        and not node.outputs[0].is_graph_output()
    )


def _merge(editor: Editor, products: list[ir.Node], first: ir.Node) -> None:
    users = [editor.only_user(product.outputs[0]) for product in products]
    adds = [
        user
        for user, product in zip(users, products, strict=True)
        if user and user.op_type == "Add" and _is_own_weight(editor, user, 1)
        if editor.facts.shape(user.outputs[0]) == editor.facts.shape(product.outputs[0])
    ]
    adds = adds if len(adds) == len(products) else []
    weights = [_tensor(node) for node in products]
    ends, facts = [node.outputs[0] for node in adds or products], editor.facts
    widths = [weight.shape.numpy()[-1] for weight in weights]
    *rows, _ = facts.shape(ends[0]) or ()
    merged = Info(facts.dtype(ends[0]), (*rows, sum(widths)), constant=facts.is_constant(ends[0]))
    result = editor.insert(first, "MatMul", [first.inputs[0], _join(editor, weights)])
    facts.record(result, merged)
    if adds:
        result = editor.insert(first, "Add", [result, _join(editor, list(map(_tensor, adds)))])
        facts.record(result, merged)

    parts = [ir.Value(name=end.name, type=end.type, shape=end.shape) for end in ends]
    inputs, attributes = editor.with_list(result, "split", widths)
    attributes["axis"] = len(rows)
    split = ir.node("Split", inputs, attributes, outputs=parts, name=editor.names.fresh("Split"))
    editor.graph.insert_before(first, split)
    for end, part in zip(ends, parts, strict=True):
        facts.copy(end, part)
        end.replace_all_uses_with(part)
    for node in adds + products:
        detach(node)


def _tensor(node: ir.Node) -> ir.TensorProtocol:
    weight = _weight(node)
    assert weight is not None and weight.const_value is not None
    return weight.const_value


def _join(editor: Editor, tensors: list[ir.TensorProtocol]) -> ir.Value:
    """The tensors side by side. They are read when the model is saved, and not kept."""
    *rows, _ = tensors[0].shape.numpy()
    shape = ir.Shape([*rows, sum(tensor.shape.numpy()[-1] for tensor in tensors)])
    name = editor.names.fresh(f"{tensors[0].name or 'weight'}_merged")

    def load() -> ir.TensorProtocol:
        return ir.Tensor(np.concatenate([read(tensor) for tensor in tensors], axis=-1), name=name)

    return editor.store(ir.LazyTensor(load, tensors[0].dtype, shape, name=name), name)
