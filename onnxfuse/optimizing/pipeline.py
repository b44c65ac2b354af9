"""`optimize`: load, clean, find attention, plan regions, check their kernels, rewrite."""

import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from onnxfuse import collector, progress
from onnxfuse.custom_ops import cache
from onnxfuse.custom_ops.functions import DRAFT_DOMAIN, is_fused_domain
from onnxfuse.custom_ops.library import host_objects
from onnxfuse.custom_ops.native.machine import this_processor
from onnxfuse.errors import InputError
from onnxfuse.files import loading, saving
from onnxfuse.optimizing import own_ops
from onnxfuse.optimizing.checking import Findings, check_regions
from onnxfuse.optimizing.replacing import replace_matches
from onnxfuse.optimizing.report import Refusal, RegionReport, Report
from onnxfuse.optimizing.selection import ATTENTION, choose
from onnxfuse.patterns import attention, cleanup, planning, rewriting
from onnxfuse.patterns.cleanup.sweep import clean_with_facts
from onnxfuse.patterns.editing import editable_roots, graphs_within, is_named, rename_clashes
from onnxfuse.patterns.facts import Facts, infer
from onnxfuse.patterns.matcher import NamedPattern
from onnxfuse.patterns.planning import CLEANUP, Choices, GraphPlan


@dataclass(frozen=True, repr=False)
class Result:
    """A fused model, and what was done to it."""

    model: ir.Model
    report: Report

    @property
    def model_proto(self) -> onnx.ModelProto:
        """The model with its weights loaded, so it must be under 2 GB."""
        return saving.to_proto(self.model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model, atomically. External weights go to `<path>_data`."""
        saving.save(self.model, path)

    def __repr__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        from onnxfuse.diffing import fusion_html

        return self.report._repr_html_() + fusion_html(self.model)


def optimize(
    model: loading.Source,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    only: Collection[str] = (),
    skip: Collection[str] = (),
    keep: Collection[str] = (),
    patterns: Sequence[NamedPattern] = (),
    custom_ops: Sequence[own_ops.OwnOp] = (),
    ort_ops: bool = False,
    check: bool = True,
) -> Result:
    """Fuses a copy of a model.

    Args:
        model: A path, bytes, a `ModelProto`, an `onnx_ir.Model` or torch's `ONNXProgram`.
        shapes: Inputs to fix to these shapes. All others stay as dynamic as they are.
        only: The patterns and stages to use, as `onnxfuse patterns` lists them. By default, all.
        skip: Those to leave out. A skipped pattern's matches stay unfused.
        keep: Nodes or values that stay visible.
        patterns: Your own patterns. Each match becomes a region, or a call of your op.
        custom_ops: Your own ops in the model. Formulas are fused, and the rest fused around.
        ort_ops: Save attention as ONNX Runtime's own op, for loaders other than `InferenceSession`.
        check: Run each distinct kernel against its original ops, and leave it out if they differ.
    """
    choices = choose(only, skip, keep, patterns)
    with collector.paused():
        copy = loading.load(model)
        report = Report(count_nodes(copy))
        _apply_requests(copy, loading.name_of(model), shapes or {}, choices.keep)
        report.was_fused = is_fused(copy)
        if not report.was_fused:
            formulas = own_ops.apply(copy, custom_ops)
            _fuse(copy, replace(choices, formulas=formulas), report, check)
        if ort_ops:
            rewriting.use_ort_attention(copy)
        report.nodes_after = count_nodes(copy)
    return Result(copy, report)


def is_fused(model: ir.Model) -> bool:
    """Whether a model has functions of ours."""
    return any(is_fused_domain(function.domain) for function in model.functions.values())


def count_nodes(model: ir.Model) -> int:
    """The nodes of a model's graphs and of its own functions. A region counts as one."""
    own = (f.graph for f in model.functions.values() if not f.domain.startswith(DRAFT_DOMAIN))
    return sum(len(graph) for root in (model.graph, *own) for graph in graphs_within(root))


def _apply_requests(
    model: ir.Model, name: str, shapes: Mapping[str, Sequence[int]], keep: Collection[str]
) -> None:
    try:
        cleanup.fix_shapes(model, shapes)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from error
    graphs = (
        [graph for root in editable_roots(model) for graph in graphs_within(root)] if keep else []
    )
    for wanted in keep:
        if not any(
            wanted in graph.initializers
            or any(value.name == wanted for value in graph.inputs)
            or any(is_named(node, [wanted]) for node in graph)
            for graph in graphs
        ):
            raise InputError(f"{name}: there is no node or value named {wanted!r} to keep")


def _fuse(model: ir.Model, choices: Choices, report: Report, check: bool) -> None:
    with ThreadPoolExecutor(1) as background:
        if check:  # With a cold cache this takes half a second, and another core can do it.
            cache.version_of()  # There, each file read would wait its turn for Python's lock.
            background.submit(host_objects, this_processor())
        facts, wrapped = _simplify(model, choices, report)
        with progress.stage("Planning regions"):
            choices = replace_matches(model, facts, choices, report, check)
            own = editable_roots(model)
            roots = [*own, *(function.graph for function in wrapped)]
            plans = list(planning.plan(model, roots, facts, choices))
    outer = [region for plan in plans for region in plan.regions]
    regions = [part for region in outer for part in (region, *region.inner)]
    findings = check_regions(regions, facts) if check else Findings()
    for plan in plans:
        _drop_wrong(plan, findings, report)
        if plan.editor.root in own:
            spent = rewriting.spent_arithmetic(plan)
            left = (r for r in plan.refusals if r.node.outputs and r.node not in spent)
            report.refusals += [Refusal.of(r.node, r.provider, r.reason) for r in left]
    with progress.stage("Rewriting"):
        rewriter = rewriting.Rewriter(model, wrapped)
        rewriter.apply(plans)
        report.regions += _describe(rewriter, findings)
        report.checked_on = findings.providers
        rewriting.seal(model)


def _simplify(model: ir.Model, choices: Choices, report: Report) -> tuple[Facts, list[ir.Function]]:
    """Cleans a model and wraps its attention. Returns the facts that then hold, and the bodies."""
    for root in editable_roots(model):
        rename_clashes(root, choices.keep)
    if CLEANUP in choices.enabled:
        with progress.stage("Cleaning up"):
            counts, facts = clean_with_facts(model, choices.keep)
            report.cleanup = dict(sorted(counts.items()))
    else:
        facts = infer(model)
    if ATTENTION not in choices.enabled:
        return facts, []
    with progress.stage("Finding attention"):
        return facts, attention.fuse_attention(model, facts, keep=choices.keep)


def _drop_wrong(plan: GraphPlan, findings: Findings, report: Report) -> None:
    def is_right(region: planning.Region) -> bool:
        if (problem := findings.wrong.get(region.body)) is None:
            return True
        bug = f"The kernel for {region.name} disagrees with its ops, which stay unfused: {problem}"
        report.bugs += [bug] * (bug not in report.bugs)
        plan.refusals += [
            planning.Refusal(step.node, provider, bug)
            for step in region.steps
            for provider in sorted(region.providers)
        ]
        return False

    plan.regions = list(filter(is_right, plan.regions))
    for region in plan.regions:
        region.inner = list(filter(is_right, region.inner))


def _is_swappable(function: ir.Function) -> bool:
    return attention.swap_attention(ir.serde.serialize_function(function)) is not None


def _describe(rewriter: rewriting.Rewriter, findings: Findings) -> list[RegionReport]:
    reports = [
        RegionReport(f.name, "Attention", (), (), *counts, 0, is_swappable=_is_swappable(f))
        for f, counts in rewriter.attention_calls.items()
    ]
    for name, uses in rewriter.uses.items():
        first, outer = uses[0].region, [use.region for use in uses if not use.is_nested]
        is_checked = bool(findings.providers) and first.body not in findings.untried
        saved = sum(region.bytes_saved for region in outer)
        providers = tuple(sorted(first.providers))
        count = len(outer or uses)
        reports.append(
            RegionReport(
                name,
                first.name,
                first.idioms,
                providers,
                count,
                len(first.steps),
                saved,
                not outer,
                is_checked,
            )
        )
    return reports
