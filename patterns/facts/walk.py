"""The walk over graphs, control flow and function calls that applies the rules."""

import contextlib
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfuse.patterns.facts import contents, element_types
from onnxfuse.patterns.facts.dims import Dim, Shape, Symbols, example, low
from onnxfuse.patterns.facts.fallback import ask_onnx
from onnxfuse.patterns.facts.info import (
    MAX_ITEMS,
    NO_ANSWER,
    Info,
    Site,
    joiner,
    normalize,
    of_tensor,
    setting,
)
from onnxfuse.patterns.facts.shapes import CONTRIB_RULES, RULES, SHAPE_ONLY

RANDOM_OPS = frozenset(
    {"Bernoulli", "Dropout", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)
# These read their inputs on the host, and write on the device.
_GENERATORS = ("ConstantOfShape", "Range")
_FLOATS = {dtype for dtype in ir.DataType if dtype.is_floating_point()}
SHAPED_LIKE = "onnxfuse.shaped_like"  # In a value's `meta`: the input whose shape it has.
MAX_NESTING = 48  # Subgraphs and calls inside one another.
MAX_GUESSED_LOOPS = 3  # A loop's body is walked up to four times, so nested loops multiply.
MAX_CALLED_NODES = 1_000_000  # Nodes walked inside functions, over all call sites.


@dataclass
class Scope:
    """The main graph, or one call of a function, with the subgraphs in it."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, ir.Attr] = field(default_factory=dict)
    values: dict[ir.Value, Info] = field(default_factory=dict)


def constant_tensor(attribute: ir.Attr, name: str) -> ir.TensorProtocol | None:
    """The tensor that a Constant node holds in its attribute `name`."""
    if name == "value":
        # Not `as_tensor`, whose check of the protocol takes a third of the time of inference.
        return attribute.value if attribute.type == ir.AttributeType.TENSOR else None
    if name in ("value_int", "value_ints", "value_float", "value_floats"):
        return ir.Tensor(np.array(attribute.value, np.int64 if "int" in name else np.float32))
    return None


def is_random(node: ir.Node) -> bool:
    """Whether a node draws numbers. A Dropout can only if it is told its mode."""
    is_inference = node.op_type == "Dropout" and len(node.inputs) < 3
    return node.op_type in RANDOM_OPS and not node.domain and not is_inference


class Walk:
    """One inference of a model."""

    def __init__(self, model: ir.Model, trust_names: bool) -> None:
        self.model, self.trust_names = model, trust_names
        self.symbols = Symbols()
        self.in_functions: dict[ir.Value, Info] = {}
        self.arguments: dict[tuple[ir.Node, str], list[ir.Attr | None]] = {}
        """For each attribute that refers to its function's, the first two different values."""
        self.depth = self.loops = self.called_nodes = 0
        self.skipped_call = False
        self.results: dict[Hashable, Info] = {}
        """By `_likeness`. A deep model repeats a few."""

    def run(self) -> dict[ir.Value, Info]:
        graph = self.model.graph
        inputs = [self._declared(value) for value in graph.inputs]
        for _ in range(2):
            self.in_functions, self.results, self.called_nodes = {}, {}, 0
            scope = Scope(self.model.opset_imports)
            self.graph(graph, scope, inputs)
            if not self.symbols.learnt_late:
                break
        if not self.skipped_call:
            scope.values.update(self.in_functions)
        return scope.values

    def _declared(self, value: ir.Value) -> Info:
        """A graph input. ONNX Runtime checks its type, rank and fixed dimensions, and no more."""
        if isinstance(value.type, ir.SequenceType):
            return Info(element_type=value.dtype)
        if not isinstance(value.type, ir.TensorType):
            return Info()
        if value.shape is None:
            return Info(value.dtype)
        rank = len(value.shape)
        dims = (self._dimension(dim, axis, rank) for axis, dim in enumerate(value.shape))
        return Info(value.dtype, tuple(dims))

    def _dimension(self, dim: int | ir.SymbolicDim, axis: int, rank: int) -> Dim:
        if isinstance(dim, int) and dim >= 0:
            return dim
        name = dim.value if isinstance(dim, ir.SymbolicDim) else None
        size = 2 if (axis == 0 and rank > 1) or "batch" in str(name).lower() else 128
        named = self.symbols.apply("d", (), size, tag=name) if name else size
        return named if name and self.trust_names else self.symbols.fresh(example(named))

    def graph(self, graph: ir.Graph, scope: Scope, inputs: Sequence[Info]) -> list[Info]:
        values = scope.values
        values.update(zip(graph.inputs, inputs, strict=True))
        main = graph is self.model.graph
        for value in graph.initializers.values():
            overridable = value.is_graph_input() and not (main and self.model.ir_version < 4)
            if value.const_value is not None and not overridable:
                values[value] = of_tensor(value.const_value)
        nodes = list(graph)
        needed = _needed(nodes) if main else set()
        untyped = []
        for node in nodes:
            likeness = self._likeness(node, scope, always_runs := node in needed)
            if (earlier := self.results.get(likeness)) is not None:
                values[node.outputs[0]] = Info(earlier.dtype, earlier.dims)
                continue
            site, atoms = self._site(node, scope, always_runs), self.symbols.count
            if site is None:
                values.update((value, Info()) for value in node.outputs)
                continue
            outputs, types = self._node(site, scope)
            values.update(zip(node.outputs, outputs, strict=True))
            if types:
                untyped.append((types, site.inputs, outputs))
            elif likeness and outputs[0].dims is not None and self.symbols.count == atoms:
                self.results[likeness] = Info(outputs[0].dtype, outputs[0].dims)
        for pending in untyped[::-1] + untyped:
            element_types.unify(*pending)
        return [values.get(value) or Info() for value in graph.outputs]

    def _likeness(self, node: ir.Node, scope: Scope, always_runs: bool) -> Hashable:
        """For a node that works on a run's floats, all that its output's type and shape rest on."""
        domain, op, _ = name = node.op_identifier()
        if domain or op not in SHAPE_ONLY or name in self.model.functions or len(node.outputs) != 1:
            return None
        key: list[Hashable] = [op, scope.opsets.get(""), always_runs]
        reads_data = False
        for value in node.inputs:
            if (info := scope.values.get(value)) is None or info.dtype is None:  # type: ignore[arg-type]
                return None
            key += info.dtype, info.shape
            reads_data |= info.dtype in _FLOATS and not (info.constant or info.from_shapes)
        for attribute in node.attributes.data.values():
            if attribute.ref_attr_name is not None:
                return None
            key += attribute.name, setting(attribute)
        return tuple(key) if reads_data else None

    def _site(self, node: ir.Node, scope: Scope, always_runs: bool) -> Site | None:
        opset = scope.opsets.get(node.domain)
        if opset is None and node.domain == "":
            opset = scope.opsets.get("ai.onnx")
        if opset is None and node.op_identifier() not in self.model.functions:
            return None
        attributes = {}
        for name, attribute in node.attributes.data.items():
            if attribute.ref_attr_name is None:
                attributes[name] = attribute
                continue
            given = scope.arguments.get(attribute.ref_attr_name)
            seen = self.arguments.setdefault((node, name), [given])
            if len(seen) == 1 and (seen[0] and setting(seen[0])) != (given and setting(given)):
                seen.append(given)
            if given is not None:
                attributes[name] = given
        known = scope.values.get
        inputs = [None if value is None else known(value) or Info() for value in node.inputs]
        return Site(node, inputs, attributes, opset or 1, self.symbols, always_runs)

    def _node(self, site: Site, scope: Scope) -> tuple[list[Info], element_types.Signature | None]:
        """A node's outputs, and its signature if some type is still open."""
        node, op = site.node, site.node.op_type
        standard = node.domain == ""
        if standard and op == "Constant" and len(site.attributes) == len(node.outputs) == 1:
            ((name, attribute),) = site.attributes.items()
            if (tensor := constant_tensor(attribute, name)) is not None:
                return [of_tensor(tensor)], None
        outputs = [Info() for _ in node.outputs]
        types = element_types.signature(node.domain, op, site.opset)
        function = self.model.functions.get(node.op_identifier())
        if (function is not None and types is None) or (standard and op in ("If", "Loop", "Scan")):
            return self._nested(site, scope, function) or outputs, None
        if types is None or function is not None or not outputs:
            self.skipped_call |= function is not None or any(
                attribute.type == ir.AttributeType.GRAPH for attribute in site.attributes.values()
            )
            for info, value in zip(outputs, node.outputs, strict=True):
                info.dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
                if (like := value.meta.get(SHAPED_LIKE)) is not None and site.has(like):
                    info.dims = site.input(like).shape
            return outputs, None
        self.skipped_call |= op == "SequenceMap"
        typed = self._apply_rules(site, types, outputs)
        self._trace_origin(site, outputs)
        return outputs, None if typed else types

    def _apply_rules(self, site: Site, types: element_types.Signature, outputs: list[Info]) -> bool:
        domain, first = site.node.domain, outputs[0]
        rules = RULES if domain == "" else CONTRIB_RULES if domain == "com.microsoft" else {}
        rule = rules.get(site.node.op_type)
        first.dtype = element_types.from_attributes(site)
        typed = element_types.unify(types, site.inputs, outputs)
        try:
            if rule is None or not typed:
                with contextlib.suppress(*NO_ANSWER):
                    ask_onnx(site, outputs)
            if rule is not None:
                shapes = rule(site)
                for info, shape in zip(
                    outputs, shapes if isinstance(shapes, list) else [shapes], strict=False
                ):
                    if not any(isinstance(dim, int) and dim < 0 for dim in shape):
                        info.dims = shape
                if domain == "":
                    first.contents = contents.evaluate(site, first)
        except NO_ANSWER:
            pass
        return typed

    @staticmethod
    def _trace_origin(site: Site, outputs: list[Info]) -> None:
        """Marks outputs that come from constants alone, or from shapes and constants."""
        op = site.node.op_type
        # ONNX Runtime keeps a constant's DequantizeLinear, to fuse it with what follows.
        if op in RANDOM_OPS or op == "DequantizeLinear" or site.node.domain != "":
            return
        constant, from_shapes = True, op in ("Shape", "Size")
        for info in site.inputs:
            if info is not None and not info.constant:
                constant = False
                if not info.from_shapes and op not in ("Shape", "Size"):
                    return
            from_shapes |= info is not None and info.from_shapes
        for info in outputs:
            info.constant = constant or info.array is not None
            small = op == "Shape" or info.size <= MAX_ITEMS
            info.from_shapes = from_shapes and small and (info.constant or op not in _GENERATORS)

    def _nested(self, site: Site, scope: Scope, function: ir.Function | None) -> list[Info] | None:
        if self.depth >= MAX_NESTING or (function and self.called_nodes > MAX_CALLED_NODES):
            self.skipped_call = True
            return None
        depth, loops = self.depth, self.loops
        self.depth += 1
        try:
            if function is not None:
                outputs = self._call(site, function)
            elif site.node.op_type == "If":
                outputs = self._if(site, scope)
            else:
                outputs = self._loop(site, scope)
            return [dataclasses.replace(outputs[i]) for i in range(len(site.node.outputs))]
        except NO_ANSWER:
            self.skipped_call = True
            return None
        finally:
            self.depth, self.loops = depth, loops

    def _call(self, site: Site, function: ir.Function) -> list[Info]:
        defaults = {name: a for name, a in function.attributes.items() if a.value is not None}
        scope = Scope(
            {**self.model.opset_imports, **function.opset_imports}, {**defaults, **site.attributes}
        )
        # An omitted input is None here too, so that the nodes that read it see it as omitted.
        inputs: list[Info] = (site.inputs + [None] * len(function.inputs))[: len(function.inputs)]  # type: ignore[assignment]
        outputs = self.graph(function.graph, scope, inputs)
        self.called_nodes += len(scope.values)
        join = joiner(self.symbols)
        for value, info in scope.values.items():
            earlier = self.in_functions.get(value)
            info = info or Info()
            self.in_functions[value] = info if earlier is None else join(earlier, info)
        return outputs

    def _if(self, site: Site, scope: Scope) -> list[Info]:
        then, otherwise = (
            self.graph(site.attribute(name), scope, []) for name in ("then_branch", "else_branch")
        )
        condition = site.input(0).array
        if condition is not None:
            outputs = then if condition.item() else otherwise
        else:
            outputs = list(map(joiner(self.symbols), then, otherwise, strict=False))
        return [
            Info(a.dtype or b.dtype, info.shape, element_type=info.element_type)
            for info, a, b in zip(outputs, then, otherwise, strict=True)
        ]

    def _loop(self, site: Site, scope: Scope) -> list[Info]:
        """Loop and Scan. Assumes that the state keeps its shape, and assumes less until it does."""
        body: ir.Graph = site.attribute("body")
        given = [info or Info() for info in site.inputs]
        is_loop = site.node.op_type == "Loop"
        after: list[Info]
        if is_loop:
            # The counter and the condition are scalars or vectors of one, as the body declares.
            counter = body.inputs[0].shape
            before = [
                Info(ir.DataType.INT64, () if counter == [] else None),
                Info(ir.DataType.BOOL),
            ]
            initial, after = given[2:], []
            trips: Dim | None = _trip_count(site)
        elif site.opset < 9:
            raise ValueError("Scan had a batch axis")
        else:
            count = site.attribute("num_scan_inputs")
            before, initial, after, trips = [], given[:-count], [], None
            axes = site.attribute("scan_input_axes") or [0] * count
            for info, axis in zip(given[-count:], axes, strict=True):
                dims = None if info.shape is None else list(info.shape)
                trips = dims.pop(axis) if dims else trips
                after.append(Info(info.dtype, None if dims is None else tuple(dims)))

        self.loops += 1
        shapes = [info.shape if self.loops <= MAX_GUESSED_LOOPS else None for info in initial]
        first_atom = self.symbols.count
        for attempt in range(4):
            state = [
                Info(info.dtype, shape, element_type=info.element_type)
                for info, shape in zip(initial, shapes, strict=True)
            ]
            results = self.graph(body, scope, before + state + after)[is_loop:]
            wider = [
                self._widen(shape, result.shape, first_atom)
                for shape, result in zip(shapes, results, strict=False)
            ]
            if wider == shapes:
                break
            shapes = wider if attempt < 2 else [None] * len(shapes)

        outputs = [
            Info(info.dtype, self._outside(info.shape, first_atom), element_type=info.element_type)
            for info in state
        ]
        stacked = results[len(state) :]
        axes = site.attribute("scan_output_axes") or [0] * len(stacked)
        for info, axis in zip(stacked, axes, strict=True):
            shape = self._outside(info.shape, first_atom)
            # After no iteration at all, ONNX Runtime makes up a Loop's stacked shapes.
            if shape is None or trips is None or (is_loop and low(trips) < 1):
                outputs.append(Info(info.dtype))
            else:
                (axis,) = normalize([axis], len(shape) + 1)
                outputs.append(Info(info.dtype, (*shape[:axis], trips, *shape[axis:])))
        return outputs

    def _widen(self, assumed: Shape | None, found: Shape | None, first_atom: int) -> Shape | None:
        if assumed is None or found is None or len(assumed) != len(found):
            return None
        return tuple(
            a if a == b or _is_newer(a, first_atom) else self.symbols.fresh(example(a))
            for a, b in zip(assumed, found, strict=True)
        )

    def _outside(self, shape: Shape | None, first_atom: int) -> Shape | None:
        """A shape without the atoms of a loop's body, which change with each iteration."""
        if shape is None:
            return None
        return tuple(
            self.symbols.fresh(example(d)) if _is_newer(d, first_atom) else d for d in shape
        )


def _is_newer(dim: Dim, first_atom: int) -> bool:
    return not isinstance(dim, int) and dim.atoms[-1].index > first_atom


def _trip_count(site: Site) -> Dim | None:
    """A Loop's number of iterations, as an unknown of at least 1, if it is sure to start."""
    limit = site.input(0).items if site.has(0) else (128,)
    condition = site.input(1).items if site.has(1) else (1,)
    if not limit or low(limit[0]) < 1 or condition != (1,):
        return None
    return site.symbols.fresh(min(example(limit[0]), 128), low=1)


def _needed(nodes: list[ir.Node]) -> set[ir.Node]:
    """The nodes that an output depends on directly. Only those are sure to run."""
    needed: set[ir.Node] = set()
    wanted: set[ir.Value | None] = set()
    for node in reversed(nodes):
        for value in node.outputs:
            if value in wanted or value.is_graph_output():
                needed.add(node)
                wanted.update(node.inputs)
                break
    return needed
