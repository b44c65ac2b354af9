"""The walk that applies the rules, drops what is dead, and repeats until nothing changes."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable

import onnx_ir as ir

from onnxfuse.patterns.cleanup import gathers, no_ops, transforms, views
from onnxfuse.patterns.cleanup.dimensions import Dimensions
from onnxfuse.patterns.cleanup.duplicates import identity
from onnxfuse.patterns.editing import (
    Editor,
    Names,
    attribute,
    detach,
    editable_roots,
    graphs_within,
    is_named,
    is_quantized,
    subgraphs,
)
from onnxfuse.patterns.facts import Facts, infer
from onnxfuse.patterns.facts.element_types import schema
from onnxfuse.patterns.facts.info import MAX_ITEMS
from onnxfuse.patterns.facts.walk import RANDOM_OPS
from onnxfuse.patterns.merging import merge_gate

# Each round starts from fresh facts. Exported transformers and vocoders settle in two to four.
MAX_ROUNDS = 12

# A rule changes the graph and returns its own name, or returns None. It removes no earlier node.
Rule = Callable[[Editor, ir.Node], str | None]
_RULES: defaultdict[str, list[Rule]] = defaultdict(list)
for _rule, _op_types in (
    (no_ops.simplify_cast, ("Cast", "CastLike")),
    (no_ops.broadcast_instead, no_ops.BROADCASTING),
    (views.unflatten_gemm, ("Reshape",)),
    (views.transpose_in_place, views.RESHAPES),
    (views.merge_reshapes, views.RESHAPES),
    (views.merge_transposes, ("Transpose",)),
    (views.pad_in_conv, ("Conv",)),
    (gathers.gather_as_slice, ("Gather",)),
    (gathers.gather_nd_as_slice, ("GatherND",)),
    (transforms.stft_as_product, ("STFT",)),
    (no_ops.drop_statistics, ("LayerNormalization",)),
    (merge_gate, ("MatMul",)),
    (views.vector_as_column, ("MatMul",)),
    (no_ops.drop_no_op, no_ops.MAYBE_NO_OPS),
    (views.fix_target, ("Expand", "Reshape")),
):
    for _op_type in _op_types:
        _RULES[_op_type].append(_rule)


def clean(model: ir.Model, *, keep: Collection[str] = ()) -> Counter[str]:
    """Simplifies a sorted model in place, and returns how often each rule applied.

    The nodes named in `keep`, and those that make the values named there, stay.
    """
    return clean_with_facts(model, keep)[0]


def clean_with_facts(model: ir.Model, keep: Collection[str]) -> tuple[Counter[str], Facts]:
    """`clean`, which also hands on what it has inferred about the result."""
    keep = frozenset(keep)
    counts: Counter[str] = Counter()
    roots = editable_roots(model)
    counts["dead node dropped"] += sum(_drop_dead(model, root, keep) for root in roots)
    for _ in range(MAX_ROUNDS):
        facts, changes = infer(model), Counter[str]()
        for root in roots:
            names = Names(root)
            # Inner graphs first, so that a branch is clean by the time it is inlined.
            for graph in reversed(list(graphs_within(root))):
                counts["unproven shape dropped"] += _drop_stale_shapes(graph, facts)
                _sweep(Editor(model, root, graph, facts, names, keep), changes)
        # Even a sweep that changes nothing leaves the constants that it only compared with.
        dead = sum(_drop_dead(model, root, keep) for root in roots)
        if not changes:
            return +counts, facts
        counts.update(changes)
        counts["dead node dropped"] += dead
    return +counts, infer(model)


def _sweep(editor: Editor, counts: Counter[str]) -> None:
    seen: dict[Hashable, ir.Node] = {}
    dimensions = Dimensions(editor, seen)
    for node in list(editor.graph):
        op = node.op_type
        is_well_formed = len(node.inputs) in _input_counts(op, editor.opset)
        if node.graph is None or not is_well_formed or not editor.is_free(node):
            continue
        applied = [_inline_if(editor, node) if op == "If" else _fold(editor, node)]
        for rule in _RULES.get(op, ()):
            if node.graph is not None and node.op_type == op:
                applied.append(rule(editor, node))
        if node.graph is not None:
            applied += [dimensions.visit(node), _merge_duplicate(editor, node, seen)]
        if node.graph is not None:
            dimensions.offer(node.outputs[0])
        for name in applied:
            if name:
                counts[name] += 1


@functools.cache
def _input_counts(op_type: str, opset: int) -> range:
    found = schema("", op_type, opset)
    return range(0) if found is None else range(found.min_input, found.max_input + 1)


def _fold(editor: Editor, node: ir.Node) -> str | None:
    facts, output = editor.facts, node.outputs[0]
    if not facts.is_constant(output) or len(node.outputs) > 1 or output.is_graph_output():
        return None
    size = facts.size(output)
    if node.op_type == "Constant":
        if editor.root is not editor.model.graph:
            return None
        if size > MAX_ITEMS and "value" in node.attributes:
            name = editor.names.widen(output.name)
            editor.replace(node, [editor.store(attribute(node, "value"), name)])
            return "constant folded"
    elif size > MAX_ITEMS:
        # A result of this size replaces its operands or is not stored, so no weight is repeated.
        owned = [value for value in node.inputs if value and editor.only_user(value) is node]
        if size > sum(facts.size(value) for value in owned if facts.is_constant(value)):
            return None
    array = facts.constant(output)
    if array is None or not editor.replace(node, [editor.constant(array, output.name)]):
        return None
    return "constant folded"


def _merge_duplicate(editor: Editor, node: ir.Node, seen: dict[Hashable, ir.Node]) -> str | None:
    if node.op_type in RANDOM_OPS or is_quantized(node):
        return None
    key = identity(editor.facts, node.op_type, node.inputs, node.attributes.data.values())
    if len(node.outputs) > 1:
        key = (key, tuple(bool(output.name) for output in node.outputs))
    earlier = seen.setdefault(key, node)
    return (
        "duplicate merged"
        if earlier is not node and editor.replace(node, earlier.outputs)
        else None
    )


def _inline_if(editor: Editor, node: ir.Node) -> str | None:
    condition = editor.facts.constant(node.inputs[0])
    if condition is None or condition.size != 1:
        return None
    branch: ir.Graph | None = attribute(node, "then_branch" if condition.item() else "else_branch")
    if branch is None or len(branch.outputs) != len(node.outputs):
        return None
    results, nodes, names = list(branch.outputs), list(branch), editor.names
    branch.outputs.clear()
    for value in list(branch.initializers.values()):
        assert value.const_value is not None
        stored = editor.store(value.const_value, names.widen(value.name))
        value.replace_all_uses_with(stored)
        results = [stored if result is value else result for result in results]
    branch.remove(nodes)
    for moved in nodes:
        if moved.name and names.nodes[moved.name] > 1:
            moved.name = names.fresh(moved.name)
        for value in moved.outputs:
            value.name = value.name and names.widen(value.name)
    editor.graph.insert_before(node, nodes)
    for output, result in zip(node.outputs, results, strict=True):
        new = editor.insert(node, "Identity", [result])
        new.name, new.doc_string = output.name or new.name, output.doc_string
        new.type, new.shape = output.type, output.shape
        new.metadata_props.update(output.metadata_props)
        editor.facts.copy(output, new)
        output.replace_all_uses_with(new, replace_graph_outputs=True)
    detach(node)
    return "If inlined"


def _drop_dead(model: ir.Model, graph: ir.Graph, keep: Collection[str]) -> int:
    """Removes what no output needs. An op that is not known may have effects, and stays."""
    dropped = 0
    for node in reversed(graph):
        for held in subgraphs(node):
            dropped += _drop_dead(model, held, keep)
        for value in node.outputs:
            if value.uses() or value.is_graph_output():
                break
        else:
            inner = [n for g in subgraphs(node) for nested in graphs_within(g) for n in nested]
            if all(n.domain == "" and not is_named(n, keep) for n in (node, *inner)):
                detach(node)
                dropped += 1
    drop_unused_initializers(model, graph, keep)
    return dropped


def drop_unused_initializers(model: ir.Model, graph: ir.Graph, keep: Collection[str]) -> None:
    listed = model.ir_version < 4 and graph is model.graph
    unused = dict.fromkeys(
        value
        for name, value in graph.initializers.items()
        if not (value.uses() or value.is_graph_output() or name in keep)
        and (listed or not value.is_graph_input())
    )
    if listed and unused:
        graph.inputs[:] = [value for value in graph.inputs if value not in unused]
    for value in unused:
        del graph.initializers[value.name or ""]


def _drop_stale_shapes(graph: ir.Graph, facts: Facts) -> int:
    """Forgets declared sizes that are not proven: ONNX Runtime would fold a Shape to them."""
    dropped = 0
    for node in graph:
        for value in node.outputs:
            declared = value.shape
            if (
                declared is None
                or value.is_graph_output()
                or (proven := facts.shape(value)) is None
            ):
                continue
            if len(declared) != len(proven):
                value.shape, dropped = None, dropped + 1
                continue
            pairs = zip(declared, proven, strict=True)
            stale = [isinstance(a, int) and a != b for a, b in pairs]
            if any(stale):
                dims = [None if wrong else a for a, wrong in zip(declared, stale, strict=True)]
                value.shape, dropped = ir.Shape(dims), dropped + 1
    return dropped
