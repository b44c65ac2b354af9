"""Why each node of a model is, or is not, in a region on each provider."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

from onnxfuse.custom_ops import functions, sources, table
from onnxfuse.custom_ops.body import CPU, CUDA, Body
from onnxfuse.errors import InputError
from onnxfuse.files import loading
from onnxfuse.inspecting import unfusing
from onnxfuse.inspecting.flattening import Bodies
from onnxfuse.inspecting.formulas import formula
from onnxfuse.optimizing import pipeline
from onnxfuse.optimizing.own_ops import OwnOp
from onnxfuse.optimizing.report import Refusal
from onnxfuse.patterns.biases import UNBIASED
from onnxfuse.patterns.editing import editable_roots, graphs_within
from onnxfuse.patterns.matcher import NamedPattern
from onnxfuse.summaries import Summary, Table

_NO_KERNEL = "onnxfuse has no kernel for this op, so ONNX Runtime runs it"
_LEFT_OUT = "the options or the release that fused this model left it out"
_CLEANED = "the clean-up folded it, merged it with others, or dropped it as dead, idle or repeated"
_MOST_EXAMPLES = 3
_MOST_DETAILED = 20


@dataclass(frozen=True)
class Verdict:
    """What becomes of one original node on one provider."""

    node: str
    op_type: str
    outputs: tuple[str, ...]
    provider: str
    region: str | None
    """The function whose kernel computes it."""
    reason: str | None
    """Why there is none."""
    fused_node: str | None = None
    """The node of the fused model that holds it."""


@dataclass(frozen=True, repr=False)
class Explanation(Summary):
    """Verdicts on all of a model's nodes, or on those that were asked about."""

    verdicts: list[Verdict]
    is_whole: bool
    formulas: dict[str, list[str]]
    bodies: dict[str, Body] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The explanation as plain data."""
        regions = {v.region: self.formulas[v.region] for v in self.verdicts if v.region}
        return {"verdicts": list(map(asdict, self.verdicts)), "formulas": regions}

    def source(self, language: str) -> str:
        """The "cuda" or "llvm" source of the region that holds the node asked about."""
        if language not in ("cuda", "llvm"):
            raise InputError(f"unknown language {language!r}; choose cuda or llvm")
        provider, write = (
            (CUDA, sources.cuda_source) if language == "cuda" else (CPU, sources.llvm_source)
        )
        verdicts = [verdict for verdict in self.verdicts if verdict.provider == provider]
        region = next((verdict.region for verdict in verdicts if verdict.region), None)
        if region is None:
            raise InputError(f"it has no kernel on {provider.upper()}: {verdicts[0].reason}")
        return write(self.bodies[region])

    def _parts(self) -> Iterator[str | Table]:
        yield from self._overview() if self.is_whole else self._details()

    def _details(self) -> Iterator[str]:
        for verdict in self.verdicts[: 2 * _MOST_DETAILED]:
            if verdict.provider == CPU:
                yield f"{verdict.op_type} {verdict.node or verdict.outputs[0]}"
            outcome = (
                f"fused into {verdict.region}" if verdict.region else f"not fused: {verdict.reason}"
            )
            yield f"  {verdict.provider.upper()}: {outcome}"
        if (more := len(self.verdicts) // 2 - _MOST_DETAILED) > 0:
            yield f"... and {more:,} more nodes; --json lists them all."
        for region in dict.fromkeys(verdict.region for verdict in self.verdicts if verdict.region):
            yield from ("", f"{region}:", *(f"  {line}" for line in self.formulas[region]))

    def _overview(self) -> Iterator[str]:
        for provider in (CPU, CUDA):
            verdicts = [verdict for verdict in self.verdicts if verdict.provider == provider]
            fused = sum(verdict.region is not None for verdict in verdicts)
            yield f"{provider.upper()}: {fused:,} of {len(verdicts):,} nodes run in fused kernels."
            by_reason: defaultdict[str, list[Verdict]] = defaultdict(list)
            for verdict in verdicts:
                if verdict.reason:
                    by_reason[verdict.reason].append(verdict)
            for reason, group in sorted(by_reason.items(), key=lambda item: -len(item[1])):
                counts = Counter(verdict.op_type for verdict in group).most_common()
                ops = ", ".join(
                    f"{count:,} {op_type}" for op_type, count in counts[:_MOST_EXAMPLES]
                )
                more = ", ..." if len(counts) > _MOST_EXAMPLES else ""
                yield f"  {len(group):>6,}  {reason}"
                yield f"          {ops}{more}; such as {group[0].node or group[0].outputs[0]}"
            yield ""


def explain(
    model: loading.Source,
    node: str | None = None,
    *,
    only: Collection[str] = (),
    skip: Collection[str] = (),
    keep: Collection[str] = (),
    patterns: Sequence[NamedPattern] = (),
    custom_ops: Sequence[OwnOp] = (),
) -> Explanation:
    """What `optimize` does with a model's nodes, or has done if it is fused.

    `node` is the name of an original or fused node, of a value, or of a region. The other
    arguments are `optimize`'s.
    """
    given, original = loading.load(model), unfusing.unfuse(model)
    was_fused = pipeline.is_fused(given)
    stages = ["cleanup"] if was_fused else []
    result = pipeline.optimize(
        original,
        only=only,
        skip=[*skip, *stages],
        keep=keep,
        patterns=patterns,
        custom_ops=custom_ops,
        check=bool(patterns),  # a user's op takes a match's place only if it passes
    )
    regions = _Regions(given if was_fused else result.model)
    verdicts = list(_verdicts(original, regions, result.report.refusals))
    if node is not None:
        named = {
            (v.node, v.outputs)
            for v in verdicts
            if node in (v.node, v.region, v.fused_node, *v.outputs)
        }
        verdicts = [verdict for verdict in verdicts if (verdict.node, verdict.outputs) in named]
        if not verdicts:
            raise InputError(
                f"{loading.name_of(model)}: there is no node, value or region named {node!r}"
            )
    return Explanation(verdicts, node is None, regions.formulas, regions.bodies)


def _nodes(model: ir.Model) -> Iterator[ir.Node]:
    return (
        node for root in editable_roots(model) for graph in graphs_within(root) for node in graph
    )


class _Regions:
    """Where a fused model computes each original value."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.flat = model, Bodies(model.functions)
        self.protos = {
            key: ir.serde.serialize_function(function) for key, function in model.functions.items()
        }
        self.formulas: dict[str, list[str]] = {}
        self.bodies: dict[str, Body] = {}
        self.remaining: set[str | None] = set()
        self.holders: dict[str, tuple[ir.Node, dict[str, str]]] = {}
        """By a value's name: the fused node, and the region that runs on each provider."""
        for node in _nodes(model):
            if not functions.is_fused_domain(node.domain):
                names = [value.name or "" for value in node.outputs]
                if functions.BIAS_KEY in node.metadata_props:
                    names.append(names[0].rpartition(UNBIASED)[0])
                self.remaining.update(names)
                continue
            originals = unfusing.original_names(node, self.flat.called_by(node))
            for (_, outputs), regions in zip(originals, self._running(node), strict=True):
                self.holders |= dict.fromkeys(outputs, (node, regions))

    def _running(self, call: ir.Node) -> list[dict[str, str]]:
        """For each node of a call's inlined body, the outermost region on each provider."""
        body, proto = self.flat.called_by(call), self.protos[call.op_identifier()]
        own = dict.fromkeys(functions.providers_of(proto), call.op_type)
        if own and call.op_type not in self.bodies:
            self.bodies[call.op_type] = functions.read_body(proto, self.protos.values())
            self.formulas[call.op_type] = list(formula(body, [call.inputs]).lines)
        inner: Iterator[list[dict[str, str]]] = (
            self._running(n) if functions.is_fused_domain(n.domain) else [{}] for n in body.function
        )
        return [regions | own for entries in inner for regions in entries]


def _verdicts(original: ir.Model, regions: _Regions, refusals: list[Refusal]) -> Iterator[Verdict]:
    reasons = {(refusal.output, refusal.provider): refusal.reason for refusal in refusals}
    for node in _nodes(original):
        outputs = tuple(value.name or "" for value in node.outputs) or ("",)
        holder, running = regions.holders.get(outputs[0], (None, {}))
        for provider in (CPU, CUDA):
            if provider in running:
                reason = None
            elif holder is not None and holder.op_type.startswith("Attention"):
                reason = (
                    "it is part of an attention, which ONNX Runtime's own op runs where that pays"
                )
            elif (outputs[0], provider) in reasons:
                reason = reasons[outputs[0], provider]
            else:
                is_there = holder is not None or outputs[0] in regions.remaining
                unfused = _LEFT_OUT if table.find(node.domain, node.op_type) else _NO_KERNEL
                reason = unfused if is_there else _CLEANED
            fused_node = holder.name if holder else None
            yield Verdict(
                node.name or "",
                node.op_type,
                outputs,
                provider,
                running.get(provider),
                reason,
                fused_node,
            )
