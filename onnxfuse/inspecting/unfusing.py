"""Turns fused nodes back into the nodes that they replaced.

The functions' bodies decide what is computed. A node's metadata only suggests names, and marks
a Conv whose bias may go back, so stale or malformed metadata cannot change a result.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from onnxfuse import collector
from onnxfuse.custom_ops.functions import BIAS_KEY, REPLACED_KEY, is_fused_domain
from onnxfuse.errors import ModelError
from onnxfuse.files import loading
from onnxfuse.inspecting.constants import constant
from onnxfuse.inspecting.flattening import Bodies, FlatBody
from onnxfuse.patterns.biases import UNBIASED
from onnxfuse.patterns.editing import named_subgraphs


@dataclass(eq=False)
class Inlined:
    """A fused node, now outside any graph, and what stands in its place."""

    call: ir.Node
    body: FlatBody
    inputs: list[ir.Value | None]
    nodes: list[ir.Node] = field(default_factory=list)
    """Without constants, and without the additions of biases that went back."""
    biased: list[ir.Node] = field(default_factory=list)
    """The nodes that got their biases back."""


@collector.paused()
def unfuse(source: loading.Source) -> ir.Model:
    """A copy of a model without onnxfuse's functions. The model's own functions stay.

    Raises:
        ModelError: The model cannot be read, or a fused function is missing or damaged.
    """
    model = loading.load(source)
    unfuse_in_place(model, loading.name_of(source))
    return model


@collector.paused()
def unfuse_in_place(model: ir.Model, name: str) -> list[Inlined]:
    """Unfuses a loaded model, which errors call `name`. Returns a record of each fused node."""
    bodies = Bodies(dict(model.functions))
    for key in [key for key in model.functions if is_fused_domain(key[0])]:
        del model.functions[key]
    try:
        roots = [model.graph, *(function.graph for function in model.functions.values())]
        return [record for root in roots for record in _unfuse_root(root, bodies)]
    except ModelError as error:
        raise ModelError(f"{name}: {error}") from None


def _unfuse_root(root: ir.Graph, bodies: Bodies) -> list[Inlined]:
    for domain in list(filter(is_fused_domain, root.opset_imports)):
        del root.opset_imports[domain]
    scopes = list(_Scope(root).walk())
    records = [record for scope in scopes for record in _inline_all(scope, bodies)]
    for body in {record.body.function: record.body for record in records}.values():
        _import_opsets(body, root.opset_imports)

    owners = {node: record for record in records for node in record.nodes}
    restored: dict[ir.Value, ir.Value] = {}
    for scope in scopes:
        for node in scope.biased:
            name = node.metadata_props.pop(BIAS_KEY)
            if (add := _restore_bias(node, name, scope, restored)) in owners:
                owners[add].nodes.remove(add)
                owners[add].biased.append(node)
    return records


class _Scope:
    """A graph, and the names that a new node or value in it may not have."""

    def __init__(self, graph: ir.Graph, outer: tuple[_Scope, ...] = ()) -> None:
        self.graph, self.outer = graph, outer
        self.calls: list[ir.Node] = []
        self.biased: list[ir.Node] = []
        self.inner: list[_Scope] = []
        self.node_names: set[str | None] = set()
        self.values = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
        self.values_inside: set[str | None] = set()
        self.new_values: set[ir.Value] = set()
        self.suffixes: Counter[str] = Counter()
        for node in graph:
            self.values.update((value.name, value) for value in node.outputs)
            if is_fused_domain(node.domain):
                self.calls.append(node)
                continue
            self.node_names.add(node.name)
            if BIAS_KEY in node.metadata_props:
                self.biased.append(node)
            self.inner += [_Scope(inner, (self, *outer)) for _, inner in named_subgraphs(node)]
        for scope in outer:
            scope.values_inside.update(self.values)

    def walk(self) -> Iterator[_Scope]:
        yield self
        for scope in self.inner:
            yield from scope.walk()

    def find(self, name: str) -> ir.Value | None:
        return next((s.values[name] for s in (self, *self.outer) if name in s.values), None)

    def name_value(self, value: ir.Value, wanted: str) -> None:
        names = self._variants(wanted)
        value.name = next(n for n in names if n not in self.values_inside and not self.find(n))
        self.values[value.name] = value
        self.new_values.add(value)
        for scope in self.outer:
            scope.values_inside.add(value.name)

    def node_name(self, wanted: str) -> str:
        name = wanted and next(n for n in self._variants(wanted) if n not in self.node_names)
        self.node_names.add(name)
        return name

    def _variants(self, name: str) -> Iterator[str]:
        yield name
        while True:
            self.suffixes[name] += 1
            yield f"{name}_{self.suffixes[name]}"


def _inline_all(scope: _Scope, bodies: Bodies) -> list[Inlined]:
    successors: dict[ir.Value, ir.Value] = {}
    records = [_inline(call, bodies.called_by(call), scope, successors) for call in scope.calls]
    for position, value in enumerate(scope.graph.outputs):
        if value in successors:
            scope.graph.outputs[position] = successors[value]
    scope.graph.remove(scope.calls)
    return records


def _inline(
    call: ir.Node, body: FlatBody, scope: _Scope, successors: dict[ir.Value, ir.Value]
) -> Inlined:
    values = list(call.inputs)
    record = Inlined(call, body, list(values))
    results = [(n, old) for n, old in zip(body.outputs, call.outputs, strict=False) if old.name]
    visible = dict(reversed(results))
    nodes = []

    def succeed(old: ir.Value) -> ir.Value:
        new = ir.Value(name=old.name, type=old.type, shape=old.shape, doc_string=old.doc_string)
        new.metadata_props.update(old.metadata_props)
        for user, index in old.uses():
            user.replace_input_with(index, new)
        successors[old] = scope.values[old.name] = new
        return new

    for step, (name, output_names) in zip(body.steps, original_names(call, body), strict=True):
        source = step.node
        inputs = [None if number is None else values[number] for number in step.inputs]
        for number, wanted, model in zip(step.outputs, output_names, source.outputs, strict=True):
            values.append(
                new := succeed(visible[number]) if number in visible else ir.Value(name="")
            )
            if number not in visible and model.name:
                scope.name_value(new, wanted)
        outputs = [value for value in values[step.outputs.start :] if value is not None]
        node = ir.Node(
            source.domain,
            source.op_type,
            inputs,
            source.attributes.values(),
            overload=source.overload,
            outputs=outputs,
            name=scope.node_name(name),
        )
        nodes.append(node)
    record.nodes += [node for node in nodes if node.op_type != "Constant"]
    for number, old in results:
        if old not in successors:  # The body returns an input, or one value twice.
            nodes.append(ir.node("Identity", [values[number]], outputs=[succeed(old)], name=""))
    scope.graph.insert_before(call, nodes)
    call.resize_inputs(0)
    return record


def original_names(call: ir.Node, body: FlatBody) -> Iterator[tuple[str, list[str]]]:
    """For each step, its node's name and its outputs', made up where the record is unusable."""
    try:
        entries = json.loads(call.metadata_props.get(REPLACED_KEY, ""))
    except ValueError, RecursionError:
        entries = None
    if not isinstance(entries, list) or len(entries) != len(body.steps):
        entries = itertools.repeat(None)
    for step, entry in zip(body.steps, entries, strict=False):
        stem = f"{call.name or call.op_type}/{step.node.op_type}"
        spare = [f"{stem}_output_{index}" for index in range(len(step.outputs))]
        match entry:
            case [name, list(names)] if len(names) == len(spare) and _are_text(name, *names):
                yield name, [given or other for given, other in zip(names, spare, strict=True)]
            case _:
                yield stem, spare


def _are_text(*items: object) -> bool:
    """JSON can spell half a surrogate pair, which no file can hold."""
    return all(isinstance(x, str) and x.encode(errors="ignore").decode() == x for x in items)


def _import_opsets(body: FlatBody, imports: dict[str, int]) -> None:
    """Raises `ModelError` if an op would mean something else outside the function."""
    for node in (step.node for step in body.steps):
        inside = ({} if node.graph is None else node.graph.opset_imports).get(node.domain)
        if inside is None or inside == (outside := imports.setdefault(node.domain, inside)):
            continue
        if len({_revision(node, version) for version in (inside, outside)}) > 1:
            raise ModelError(
                f"the fused function {body.function.name!r} uses opset {inside} and its caller "
                f"{outside}; convert the opset of the original model, then fuse it"
            )


def _revision(node: ir.Node, version: int) -> int | None:
    try:
        return onnx.defs.get_schema(node.op_type, version, node.domain).since_version
    except onnx.defs.SchemaError, TypeError:
        return None


def _restore_bias(
    node: ir.Node, name: str, scope: _Scope, restored: dict[ir.Value, ir.Value]
) -> ir.Node | None:
    """Folds the Add after a node into it, if that adds exactly a bias. Returns the Add."""
    if node.domain or len(node.outputs) != 1 or len(node.inputs) < 2 or any(node.inputs[2:]):
        return None
    (product,) = node.outputs
    if len(product.uses()) != 1 or product.is_graph_output():
        return None
    ((add, position),) = product.uses()
    if (
        add.op_identifier() != ("", "Add", "")
        or add.graph is not node.graph
        or len(add.inputs) != 2
    ):
        return None
    moved, (total, *_) = add.inputs[1 - position], add.outputs
    tensor = constant(moved)
    if moved is None or tensor is None or not _is_bias_of(node, tuple(tensor.shape.numpy())):
        return None
    if node.op_type == "Gemm" and moved.is_initializer():
        bias = moved
    else:
        key = moved if node.graph is moved.graph else product
        bias = restored[key] = restored.get(key) or _flat_bias(node, tensor, name, scope)

    node.resize_inputs(3)
    node.replace_input_with(2, bias)
    total.replace_all_uses_with(product, replace_graph_outputs=True)
    if total in scope.new_values:
        if (product.name or "").endswith(UNBIASED):
            scope.name_value(product, (product.name or "").removesuffix(UNBIASED) or "product")
    else:
        product.name, product.type, product.shape = total.name, total.type, total.shape
    scope.graph.remove(add, safe=True)
    if moved.is_initializer() and moved.graph and not (moved.uses() or moved.is_graph_output()):
        del moved.graph.initializers[moved.name or ""]
    return add


def _is_bias_of(node: ir.Node, shape: tuple[int, ...]) -> bool:
    weight = node.inputs[1]
    sizes = list(weight.shape or ()) if weight is not None else []
    if node.op_type == "Gemm":
        rows = _gemm_size(node.inputs[0], bool(node.attributes.get_int("transA")))
        columns = _gemm_size(weight, not node.attributes.get_int("transB"))
        pairs = zip(reversed(shape), (columns, rows), strict=False)
        fits = len(shape) <= 2 and all(size in (1, wanted) for size, wanted in pairs)
        return fits and node.attributes.get_float("beta", 1.0) == 1
    if node.op_type not in ("Conv", "ConvTranspose") or len(sizes) < 3:
        return False
    channels = (
        sizes[0] if node.op_type == "Conv" else sizes[1] * node.attributes.get_int("group", 1)
    )
    per_channel = (channels, *[1] * (len(sizes) - 2))
    return shape in (per_channel, (1, *per_channel))


def _gemm_size(matrix: ir.Value | None, axis: int) -> object:
    return matrix.shape[axis] if matrix and matrix.shape and len(matrix.shape) == 2 else None


def _flat_bias(node: ir.Node, tensor: ir.TensorProtocol, name: str, scope: _Scope) -> ir.Value:
    """The original initializer if other nodes kept it in the model, or else a new one."""
    array = tensor.numpy() if node.op_type == "Gemm" else tensor.numpy().reshape(-1)
    flat = ir.Tensor(array, tensor.dtype)
    value = scope.find(name)
    old = constant(value) if value and value.is_initializer() else None
    if (
        value
        and old
        and (old.dtype, old.shape, old.tobytes()) == (flat.dtype, flat.shape, flat.tobytes())
    ):
        return value
    value = ir.Value(type=ir.TensorType(flat.dtype), shape=flat.shape, const_value=flat)
    scope.name_value(value, name or "bias")
    scope.graph.register_initializer(value)
    return value
