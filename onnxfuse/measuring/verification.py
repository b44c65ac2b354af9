"""Checks that two models compute the same thing, as far as rounding lets anyone tell."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse import progress
from onnxfuse.errors import InputError
from onnxfuse.files import weights
from onnxfuse.files.loading import Source
from onnxfuse.measuring import comparing, divergence, feeds, rounding, running
from onnxfuse.measuring.divergence import Divergence
from onnxfuse.measuring.running import Subject
from onnxfuse.patterns.facts.walk import is_random
from onnxfuse.runtime import providers
from onnxfuse.summaries import Summary

# Once the allowance is this much of a typical value, comparing an output says little.
_UNSTABLE = 0.1
# Noise larger than a typical value comes in rare peaks, whose height a few runs cannot bound.
_CHAOS_MARGIN = 25


@dataclass(frozen=True)
class OutputCheck:
    """How one output compares.

    Attributes:
        name: The output's name.
        error: The largest difference between the models' finite values. It is infinite if the
            output is missing, or has another type or shape.
        noise: The largest difference that rounding was seen to make in the first model. It is
            measured only as far as needed to explain `error`, and is infinite if rounding changes
            the output's shape or the places of its NaNs.
        problem: How the output differs, or None if it agrees.
    """

    name: str
    error: float
    noise: float
    problem: str | None


@dataclass(frozen=True, repr=False)
class Verification(Summary):
    """The result of `verify`. It is true when the models agree.

    Attributes:
        provider: "cpu" or "cuda", where the second model ran.
        inputs: The shape of each input.
        outputs: How each output compares.
        regions: How many fused nodes of the main graph were checked by themselves.
        divergence: The first node that gave a wrong result from the right inputs.
        problem: Why the outputs could not be compared at all.
        notes: What limits the verdict.
    """

    provider: str
    inputs: Mapping[str, tuple[int, ...]]
    outputs: tuple[OutputCheck, ...] = ()
    regions: int = 0
    divergence: Divergence | None = None
    problem: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not (self.problem or self.divergence or any(out.problem for out in self.outputs))

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        """`ok` and the attributes, for JSON. An infinite error or noise becomes None."""
        fields = {"ok": self.ok, **dataclasses.asdict(self)}
        for output in fields["outputs"]:
            output |= {key: None for key in ("error", "noise") if math.isinf(output[key])}
        return fields

    def _parts(self) -> Iterator[str | list[list[str]]]:
        yield f"The models {'agree' if self.ok else 'differ'} on {self.provider}."
        yield f"Inputs: {running.brief(self.inputs)}"
        if self.problem:
            yield self.problem
        if self.outputs:
            rows = [
                [out.name, f"{out.error:.2g}", f"{out.noise:.2g}" if out.noise else "-"]
                for out in self.outputs
            ]
            yield [["output", "difference", "rounding alone"], *rows]
        yield from (f"Output {out.name!r} {out.problem}." for out in self.outputs if out.problem)
        if self.divergence:
            yield f"First to diverge: {self.divergence}."
        elif self.regions:
            yield f"Regions checked on real intermediate values: {self.regions}. All agree."
        yield from self.notes


def verify(
    a: Source,
    b: Source,
    *,
    inputs: feeds.Inputs | None = None,
    shapes: feeds.Shapes | None = None,
    provider: str | None = None,
    custom_ops: Sequence[Any] = (),
) -> Verification:
    """Check that model `b` computes what model `a` does.

    The truth is `a` on ONNX Runtime's CPU provider with optimisations off. `b` runs as it would
    in production. An output may differ by 5e-5 of its size (1e-2 in a float16 model), plus four
    times what rounding alone does to `a`: the difference that ONNX Runtime's own optimisations
    make, or moving the inputs and weights by a few roundings.

    In a model that amplifies rounding, that says little. So each fused node, and each other node
    that differs, is also run by itself on `a`'s intermediate values, which are held in memory.
    A region inside an If, a Loop or a function is checked with the node that holds it.
    Random ops get the same seeds in both models.

    Args:
        a: The original model.
        b: The model to check.
        inputs: Arrays by input name, or an .npz file of them. By default they are generated.
        shapes: For generated inputs, an input's shape or a named dimension's size, as in
            `{"input_ids": [1, 128]}` or `{"batch": [8]}`.
        provider: "cpu" or "cuda". By default, CUDA where it works.
        custom_ops: Functions made with `onnxfuse.custom_op` that the models call.

    Raises:
        ModelError: A model cannot be loaded.
        InputError: The inputs do not fit `a`, or it fails on them.
        ProviderError: The provider cannot work here.
    """
    chosen = providers.resolve(provider)
    first, second = Subject.load(a, custom_ops), Subject.load(b, custom_ops)
    _seed_random_ops(first.model, second.model)
    original = first.without_kernels()

    with progress.stage("Running both models"):
        session = original.open(running.session_options(optimized=False), [providers.CPU])
        fed, expected = original.first_run(session, inputs, shapes)
        session = second.open(running.session_options(), chosen)
        result = Verification(running.provider_name(session), running.shapes_of(fed))
        if problem := _interface_problem(first.model, second.model):
            return dataclasses.replace(result, problem=problem)
        try:
            actual = second.run(session, fed)
        except InputError as error:
            return dataclasses.replace(result, problem=str(error))
        del session

    with progress.stage("Comparing the outputs"):
        truth = _arrays(expected)
        reruns = _reruns(original, fed, chosen)
        outputs = _compare(_arrays(actual), truth, rounding.precision(first.model), reruns)
    with progress.stage("Checking each region"):
        exact = not any(out.problem or out.noise for out in outputs)
        found, regions = _check_nodes(first, second, fed, chosen, outputs_agree=exact)
    notes = tuple(note for out in outputs for note in _notes(out, truth.get(out.name)))
    return dataclasses.replace(
        result, outputs=outputs, regions=regions, divergence=found, notes=notes
    )


def _seed_random_ops(*models: ir.Model) -> None:
    """Give corresponding random nodes one seed, by their outputs' names or else by order."""
    groups = [
        [node for node in weights.nodes(model) if is_random(node) and "seed" not in node.attributes]
        for model in models
    ]
    by_name = len({frozenset(node.outputs[0].name for node in nodes) for nodes in groups}) == 1
    for nodes in groups:
        if by_name:
            nodes.sort(key=lambda node: str(node.outputs[0].name))
        for index, node in enumerate(nodes):
            # Far apart: ONNX Runtime's generator starts alike from neighbouring seeds.
            seed = (index + 1) * 1_000_003 % 2**24
            attribute = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
            node.attributes["seed"] = attribute("seed", seed)


def _interface_problem(first: ir.Model, second: ir.Model) -> str | None:
    def names(model: ir.Model) -> dict[str, list[str]]:
        outputs = [str(value.name) for value in model.graph.outputs]
        return {"inputs": list(feeds.required(model)), "outputs": outputs}

    for (kind, before), after in zip(names(first).items(), names(second).values(), strict=True):
        if sorted(before) != sorted(after):
            return f"The first model's {kind} are {before}, and the second's are {after}."
    return None


def _arrays(outputs: Mapping[str, Any]) -> feeds.Feeds:
    """Each output as arrays: a sequence or a map gives its length or keys, and then its items."""
    arrays = {}
    for name, value in outputs.items():
        if isinstance(value, dict):
            arrays[f"{name} keys"] = np.array(list(value))
            arrays[name] = np.array(list(value.values()))
            if arrays[name].dtype.kind == "f":
                arrays[name] = arrays[name].astype(np.float32)  # Python widened them.
        elif isinstance(value, list):
            arrays[f"{name} length"] = np.array(len(value))
            arrays |= _arrays({f"{name}[{index}]": item for index, item in enumerate(value)})
        else:
            arrays[name] = np.asarray(value)
    return arrays


def _reruns(original: Subject, fed: feeds.Feeds, chosen: Sequence[str]) -> Iterator[feeds.Feeds]:
    """The original model's outputs under other roundings."""
    yield _arrays(original.evaluate(fed, chosen, optimized=True))
    yield from map(_arrays, rounding.nudged_runs(original, fed, chosen, optimized=True))


def _compare(
    actual: feeds.Feeds, truth: feeds.Feeds, precision: float, reruns: Iterator[feeds.Feeds]
) -> tuple[OutputCheck, ...]:
    """Check each output, drawing on `reruns` only until the differences are explained."""

    def check(name: str, noise: float) -> OutputCheck:
        if name not in actual:
            return OutputCheck(name, math.inf, noise, "is missing")
        chaotic = noise and noise > rounding.typical(truth[name])
        allowed = noise * _CHAOS_MARGIN if chaotic else noise
        found = rounding.judge(actual[name], truth[name], precision, allowed)
        excused = math.isinf(noise) and actual[name].dtype == truth[name].dtype
        return OutputCheck(name, found.error, noise, None if excused else found.problem)

    def distance(rerun: feeds.Feeds, name: str) -> float:
        if name not in rerun or rerun[name].shape != truth[name].shape:
            return math.inf
        return float(comparing.distances(rerun[name], truth[name]).max(initial=0))

    checks = [check(name, 0.0) for name in truth]
    while any(old.problem for old in checks) and (rerun := next(reruns, None)) is not None:
        checks = [
            check(old.name, max(old.noise, distance(rerun, old.name))) if old.problem else old
            for old in checks
        ]
    return tuple(checks)


def _check_nodes(
    first: Subject, second: Subject, fed: feeds.Feeds, chosen: Sequence[str], *, outputs_agree: bool
) -> tuple[Divergence | None, int]:
    """The first divergence, and the number of regions checked."""
    regions = set(filter(running.is_region, second.model.graph))
    if outputs_agree and not any(map(running.is_region, weights.nodes(second.model))):
        return None, 0
    found, checked = divergence.find(first, second, fed, chosen)
    # Where the outputs agree, an ordinary node may just have been rewritten by another tool.
    conclusive = found and (found.region or not outputs_agree)
    if not conclusive and (found or not regions <= checked):
        # These regions have no counterpart in the first model, so their own bodies are the truth.
        found, checked = divergence.find(second, second, fed, chosen)
    return found, len(regions & checked)


def _notes(output: OutputCheck, truth: Any) -> Iterator[str]:
    if truth.dtype.kind == "f" and truth.size and np.isnan(truth).all():
        yield f"Output {output.name!r} is all NaN in the first model; try other inputs."
    elif output.noise and not output.problem and _is_unstable(output.noise, truth):
        yield (
            f"Rounding alone changes {output.name!r} a great deal, "
            "so the verdict rests on checking each changed node by itself."
        )


def _is_unstable(noise: float, truth: Any) -> bool:
    return rounding.MARGIN * noise > _UNSTABLE * rounding.typical(truth)
