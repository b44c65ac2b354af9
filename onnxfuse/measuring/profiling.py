"""Where a model's time goes, region by region, from ONNX Runtime's profiler."""

import bisect
import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxfuse.files import weights
from onnxfuse.measuring import running

# The profiler reports the nodes inside these too.
_CONTAINERS = {"If", "Loop", "Scan", "SequenceMap"}


@dataclass(frozen=True)
class NodeTime:
    """One node's median seconds in a run."""

    name: str
    op_type: str
    seconds: float


@dataclass(frozen=True)
class RegionTime:
    """The time of all the nodes that call one fused function.

    Attributes:
        op_type: The function's name.
        count: How many nodes call it.
        seconds: Their time in one run.
        replaced_seconds: The time in the other model of the nodes they replaced. None if some of
            those have no name, or ONNX Runtime removed them or merged them into other nodes.
    """

    op_type: str
    count: int
    seconds: float
    replaced_seconds: float | None


def read(path: str) -> list[NodeTime]:
    """The nodes in a profile of several runs."""
    events = json.loads(Path(path).read_text(encoding="utf-8", errors="replace"), strict=False)
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
    times: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0] * len(starts))
    for event in events:
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            node = event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]
            times[node][bisect.bisect(starts, event["ts"]) - 1] += event["dur"] / 1e6
    return [
        NodeTime(name, op_type, statistics.median(runs))
        for (name, op_type), runs in times.items()
        if op_type not in _CONTAINERS
    ]


def by_region(
    before: Sequence[NodeTime], after: Sequence[NodeTime], fused: ir.Model, kernels: Collection[str]
) -> list[RegionTime]:
    """The time of each function in `kernels` in the `fused` model, the slowest first."""
    replaced: dict[str, list[str]] = defaultdict(list)
    for node in filter(running.is_region, weights.nodes(fused)):
        replaced[node.op_type] += [name for name, _ in running.replaced_by(node)]
    old = {node.name: node.seconds for node in before}
    ran = [node for node in after if node.op_type in kernels]
    counts = Counter(node.op_type for node in ran)
    totals: dict[str, float] = defaultdict(float)
    for timed in ran:
        totals[timed.op_type] += timed.seconds

    def original(names: list[str]) -> float | None:
        traced = names and len(set(names)) == len(names) and all(name in old for name in names)
        return sum(old[name] for name in names) if traced else None

    regions = [
        RegionTime(op, counts[op], total, original(replaced[op])) for op, total in totals.items()
    ]
    return sorted(regions, key=lambda region: (-region.seconds, region.op_type))
