"""Runs each distinct region's kernel against its body, before the region enters a model."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx
import onnxruntime as ort
from onnx import helper

from onnxfuse import progress
from onnxfuse.custom_ops import bridge
from onnxfuse.custom_ops.body import CPU, CUDA, Body
from onnxfuse.custom_ops.build import Build
from onnxfuse.custom_ops.dtypes import HALVES
from onnxfuse.custom_ops.functions import DRAFT_DOMAIN
from onnxfuse.custom_ops.library import build_library
from onnxfuse.custom_ops.lowering import lower
from onnxfuse.optimizing.reference import Reference, model_of, single_threaded
from onnxfuse.optimizing.trials import Arrays, product_trials, trials
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.planning import Region
from onnxfuse.runtime import providers


@dataclass
class Findings:
    """What the check found."""

    providers: list[str] = field(default_factory=list)
    """Where kernels were run."""
    wrong: dict[Body, str] = field(default_factory=dict)
    untried: set[Body] = field(default_factory=set)
    """The bodies for which no inputs were found."""


def check_regions(regions: Iterable[Region], facts: Facts) -> Findings:
    """Tries each distinct body on the CPU and, if it is for CUDA and that works here, there too."""
    examples: dict[Body, Region] = {}
    for_cuda: dict[Body, None] = {}
    for region in regions:
        examples.setdefault(region.body, region)
        for_cuda |= dict.fromkeys([region.body] * (CUDA in region.providers))
    findings = Findings([CPU] if examples else [])
    with progress.stage("Compiling kernels"):
        kernels = {CPU: _Kernels(examples, [providers.CPU])}
        if for_cuda and providers.cuda_problem() is None:
            kernels[CUDA] = _Kernels(for_cuda, [providers.CUDA, providers.CPU])
            findings.providers.append(CUDA)
    for body, region in progress.track(examples.items(), "Checking kernels"):
        if (found := _cases(region, facts)) is None:
            findings.untried.add(body)
            continue
        for provider, compiled in kernels.items():
            if body in compiled.names and (problem := compiled.disagreement(body, *found)):
                findings.wrong[body] = f"on {provider.upper()}, {problem}"
    return findings


def _cases(region: Region, facts: Facts) -> tuple[Reference, list[tuple[Arrays, Arrays]]] | None:
    """A reference, with inputs that it accepts and its outputs for them."""
    try:
        reference = Reference.of(region.body)
    except Exception:  # ONNX Runtime's exceptions have no common base
        return None
    results = [value for step in region.steps for value in step.outputs]
    reduces = bool(lower(region.body).rows)
    # What a row with NaN or Inf reduces to depends on the order, also in ONNX Runtime. And only
    # proven shapes keep a Reshape from cutting across rows.
    as_proven = reduces and any(step.node.op_type == "Reshape" for step in region.steps)
    for inputs in (
        product_trials(region.body.inputs[0].dtype)
        if lower(region.body).is_product
        else trials(
            region.inputs, facts, results=results, extremes=not reduces, as_proven=as_proven
        )
    ):
        try:
            cases = [(arrays, reference(arrays)) for arrays in inputs]
        except Exception:
            continue
        if all(output.size for output in cases[0][1]):
            return reference, cases
    return None


class _Kernels:
    """Some bodies, compiled for one provider."""

    def __init__(self, bodies: Mapping[Body, object], chosen: list[str]) -> None:
        self.names = {body: f"Region{number}" for number, body in enumerate(bodies)}
        self.providers, self.options = chosen, single_threaded()
        self.domain = (
            f"{DRAFT_DOMAIN}.check.{hashlib.sha256(repr(list(bodies)).encode()).hexdigest()[:16]}"
        )
        if bodies and (target := providers.target_for(chosen)):
            named = {name: body for body, name in self.names.items()}
            block, objects = build_library(self.domain, named, target)
            bridge.install(
                self.options, Build(self.domain, tuple(self.names.values()), (), objects, block)
            )

    def disagreement(
        self, body: Body, reference: Reference, cases: list[tuple[Arrays, Arrays]]
    ) -> str | None:
        """How a body's kernel differs from its reference, if it does."""
        try:
            session = ort.InferenceSession(
                self._model(body).SerializeToString(), self.options, self.providers
            )
            results = [
                session.run(None, {f"x{n}": x for n, x in enumerate(inputs)}) for inputs, _ in cases
            ]
            problems = (
                reference.judge(x, reference.rounded(actual), y)
                for (x, y), actual in zip(cases, results, strict=True)
            )
            return next(filter(None, problems), None)
        except Exception as error:
            return f"it fails: {error}"

    def _model(self, body: Body) -> onnx.ModelProto:
        """One call, with casts so that half-precision values come and go as float32."""
        inputs = {f"x{n}": operand.dtype for n, operand in enumerate(body.inputs)}
        outputs = {f"y{n}": tensor.dtype for n, tensor in enumerate(lower(body).outputs)}
        inner = {
            name: f"{name}_half" for name, dtype in (inputs | outputs).items() if dtype in HALVES
        }
        sides = ([inner.get(name, name) for name in side] for side in (inputs, outputs))
        nodes = [
            helper.make_node("Cast", [x], [inner[x]], to=inputs[x]) for x in inputs if x in inner
        ]
        nodes.append(
            helper.make_node(self.names[body], next(sides), next(sides), domain=self.domain)
        )
        nodes += [
            helper.make_node("Cast", [inner[y]], [y], to=outputs[y].widened)
            for y in outputs
            if y in inner
        ]
        imports = [helper.make_opsetid("", 18), helper.make_opsetid(self.domain, 1)]
        widened = (
            {name: int(dtype.widened) for name, dtype in side.items()} for side in (inputs, outputs)
        )
        return model_of(nodes, next(widened), next(widened), imports)
