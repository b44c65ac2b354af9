"""Finds the first node at which one model departs from another.

Each node that differs between the two is given the reference model's real values as its inputs.
No error carries over from one node to the next, so the check stays sharp in a model that
amplifies rounding.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.custom_ops.functions import TRANSFORM_KEY
from onnxfuse.measuring import comparing, rounding, running
from onnxfuse.measuring.feeds import Feeds
from onnxfuse.measuring.running import Subject, is_region
from onnxfuse.runtime.providers import CPU, CUDA

# The types that ONNX Runtime hands over as arrays.
_ARRAYS = {f"tensor({sign}int{bits})" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_ARRAYS |= {f"tensor({name})" for name in ("bool", "double", "float", "float16")}
# Sigmoid, Tanh and Erf are exact to a fraction of 1, however small their result is.
_LEAST_SCALE = 0.02


@dataclass(frozen=True)
class Divergence:
    """A node that turns the right inputs into a wrong output.

    Attributes:
        node: The node's name, which may be empty.
        op_type: Its op type; for a region, the name of its function.
        region: Whether it is a fused node.
        value: The name of the output.
        problem: How that output differs.
    """

    node: str
    op_type: str
    region: bool
    value: str
    problem: str

    def __str__(self) -> str:
        name = f" {self.node!r}" if self.node else ""
        kind = "region" if self.region else "node"
        return f"{self.op_type} {kind}{name}: {self.value!r} {self.problem}"


def find(
    reference: Subject, candidate: Subject, feeds: Feeds, providers: Sequence[str]
) -> tuple[Divergence | None, set[ir.Node]]:
    """The first divergence of `candidate` on `providers`, and the nodes that were checked."""
    shared = _shared_names(reference.model, candidate.model)
    targets = {
        str(value.name): node
        for node in _changed_nodes(reference.model, candidate.model, shared)
        for value in node.outputs
        if value.name in shared
    }
    if not targets:
        return None, set()
    wanted = {*targets, *(str(v.name) for v in _slice(candidate.model, targets, shared)[1])}
    real = _real_values(reference, feeds, wanted & shared)
    targets = {name: node for name, node in targets.items() if name in real}
    if not targets:
        return None, set()

    given = real
    if providers[0] == CPU:  # There such a value may travel as float32, so it is computed again.
        given = {n: x for n, x in real.items() if not (x.dtype == np.float16 and np.isinf(x).any())}
    probe, inputs = _probe(candidate, targets, given, feeds)
    results = probe.evaluate(inputs, _without_tf32(providers))
    precision = rounding.precision(reference.model)

    def problem(name: str, noise: Any = 0.0) -> str | None:
        return rounding.judge(results[name], real[name], precision, noise, _LEAST_SCALE).problem

    if suspects := [name for name in targets if problem(name)]:
        results = {name: results[name] for name in suspects}
        noise = _sensitivity(*_probe(candidate, suspects, given, feeds))
        for name in suspects:
            if found := problem(name, noise[name]):
                node = targets[name]
                first = Divergence(node.name or "", node.op_type, is_region(node), name, found)
                return first, set(targets.values())
    return None, set(targets.values())


def _producers(model: ir.Model) -> dict[str, ir.Node]:
    return {value.name: node for node in model.graph for value in node.outputs if value.name}


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """`node`'s inputs, and the values that its subgraphs capture."""
    for inner in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
        yield from (v for v in inner.inputs if v is not None and v.graph is node.graph)


def _shared_names(reference: ir.Model, candidate: ir.Model) -> set[str]:
    """The computed values that mean the same in both models.

    A name alone does not show that. A Conv keeps its output's name when its bias is moved out, or
    when another tool folds the next node into it; that next node is then gone without a trace.
    """
    before, after = _producers(reference), _producers(candidate)
    traced = {"", *after}
    for node in filter(is_region, candidate.graph):
        traced.update(name for _, outputs in running.replaced_by(node) for name in outputs)

    def kept(value: ir.Value, old: ir.Node, new: ir.Node) -> bool:
        if value.is_graph_output() or is_region(new) or TRANSFORM_KEY in new.metadata_props:
            return True
        if "Constant" in (old.op_type, new.op_type):
            return False
        if (old.op_type, len(old.inputs)) != (new.op_type, len(new.inputs)):
            return False
        readers = (reader for reader in value.consumers() if reader.graph is old.graph)
        return all(output.name in traced for reader in readers for output in reader.outputs)

    return {
        str(value.name)
        for node in reference.graph
        for value in node.outputs
        if value.name in after and kept(value, before[value.name], after[value.name])
    }


def _changed_nodes(reference: ir.Model, candidate: ir.Model, shared: set[str]) -> Iterator[ir.Node]:
    """The nodes that are not the reference's own op on the same inputs."""
    before = _producers(reference)

    def same_input(old: ir.Value | None, new: ir.Value | None) -> bool:
        if old is None or new is None:
            return old is new
        first, second = map(ir.convenience.get_const_tensor, (old, new))
        if first is not None and second is not None:
            return _same_tensor(first, second)
        is_input = old.is_graph_input() and new.is_graph_input()
        return old.name == new.name and (is_input or new.name in shared)

    for node in candidate.graph:
        old = next((before[value.name] for value in node.outputs if value.name in before), None)
        if (
            old is None
            or node.op_identifier() in candidate.functions
            or _signature(old) != _signature(node)
            or not all(map(same_input, old.inputs, node.inputs, strict=False))
        ):
            yield node


def _signature(node: ir.Node) -> object:
    """Equal for equal ops. Tensors and subgraphs compare by identity, so they count as changed."""
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    return node.op_identifier(), attributes, len(node.inputs), [v.name for v in node.outputs]


def _same_tensor(first: ir.TensorProtocol, second: ir.TensorProtocol) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.dtype == ir.DataType.STRING:
        return np.array_equal(first.numpy(), second.numpy())
    return first.tobytes() == second.tobytes()


def _slice(
    model: ir.Model, targets: Collection[str], known: Collection[str]
) -> tuple[dict[ir.Node, None], dict[ir.Value, None]]:
    """The nodes that compute `targets` from the `known` names, and the values they start from."""
    producers = _producers(model)
    pending = list(dict.fromkeys(producers[name] for name in targets))
    nodes, sources = dict.fromkeys(pending), dict[ir.Value, None]()
    for node in pending:
        for value in _reads(node):
            producer = value.producer()
            if producer is None or value.name in known:
                sources[value] = None
            elif producer not in nodes:
                nodes[producer] = None
                pending.append(producer)
    return nodes, sources


def _real_values(reference: Subject, feeds: Feeds, names: set[str]) -> Feeds:
    exposed = reference.without_kernels()
    graph = exposed.model.graph
    hidden = (value for node in graph for value in node.outputs if not value.is_graph_output())
    for value in [value for value in hidden if value.name in names]:
        value.shape = None
        graph.outputs.append(value)
    session = exposed.open(running.session_options(optimized=False), [CPU])
    arrays = [
        out.name for out in session.get_outputs() if out.name in names and out.type in _ARRAYS
    ]
    return exposed.run(session, feeds, arrays) if arrays else {}


def _probe(
    candidate: Subject, targets: Collection[str], real: Feeds, feeds: Feeds
) -> tuple[Subject, Feeds]:
    """A model of just the nodes that compute `targets` from the `real` values, and its inputs."""
    probe = candidate.copy()
    graph = probe.model.graph
    nodes, sources = _slice(probe.model, targets, real)
    outputs = [value for node in graph for value in node.outputs if value.name in targets]
    for value in outputs:
        value.shape = None
    graph.outputs[:] = outputs
    graph.inputs[:] = [value for value in graph.inputs if value in sources]
    inputs = {str(value.name): feeds[value.name] for value in graph.inputs if value.name in feeds}
    for value in sources:
        if value.name in real:
            array = inputs[f"{value.name} (real)"] = real[value.name]
            dtype = ir.DataType.from_numpy(array.dtype)
            graph.inputs.append(ir.val(f"{value.name} (real)", dtype, [None] * array.ndim))
            for node, index in tuple(value.uses()):
                node.replace_input_with(index, graph.inputs[-1])
    graph.remove([node for node in graph if node not in nodes])
    for name in [name for name, value in graph.initializers.items() if value not in sources]:
        del graph.initializers[name]
    return probe, inputs


def _sensitivity(probe: Subject, inputs: Feeds) -> Mapping[str, Any]:
    """How far each element of each output moves under a few roundings, before it and in it."""
    plain = probe.without_kernels()
    base = plain.evaluate(inputs)

    def largest_gaps(runs: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
        gaps = {name: np.zeros(array.shape) for name, array in base.items()}
        for results in runs:
            for name, moved in results.items():
                if moved.shape == base[name].shape:
                    gaps[name] = np.maximum(gaps[name], comparing.distances(moved, base[name]))
        return gaps

    nudged = largest_gaps(rounding.nudged_runs(plain, inputs, [CPU], optimized=False))
    activations = largest_gaps(rounding.runs_with_other_activations(plain, inputs))
    # In so few random trials some elements stay put by chance, so each gets their average too.
    return {
        name: gaps + np.sum(gaps, where=np.isfinite(gaps)) / max(gaps.size, 1) + activations[name]
        for name, gaps in nudged.items()
    }


def _without_tf32(providers: Sequence[str]) -> list[Any]:
    """TF32 keeps ten bits of a convolution's operands, which would hide a kernel's error."""
    return [(name, {"use_tf32": "0"}) if name == CUDA else name for name in providers]
