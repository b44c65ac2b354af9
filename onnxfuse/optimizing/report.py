"""What `optimize` did."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import onnx_ir as ir

from onnxfuse.summaries import Summary, Table

_MOST_ROWS = 12


@dataclass(frozen=True)
class RegionReport:
    """One function of the fused model."""

    name: str
    """The function's name: its kind, with a number where the kind has several bodies."""
    kind: str
    idioms: tuple[str, ...]
    """What was recognised in it, such as Gelu or RMSNorm."""
    providers: tuple[str, ...]
    count: int
    nodes: int
    """The original nodes in each."""
    bytes_saved: int
    """Memory traffic in all of them together, for plausible input shapes."""
    is_nested: bool = False
    """Whether it only occurs inside other regions, and runs where those do not."""
    is_checked: bool = False
    is_swappable: bool = False
    """Whether it is an attention that ONNX Runtime's own op runs on CUDA."""


@dataclass(frozen=True)
class Refusal:
    """Why a node that has a kernel, or that a user's pattern matched, is in no region."""

    node: str
    op_type: str
    output: str
    provider: str
    reason: str

    @classmethod
    def of(cls, node: ir.Node, provider: str, reason: str) -> Refusal:
        """Names the node, which need not outlive the report."""
        return cls(node.name or "", node.op_type, node.outputs[0].name or "", provider, reason)


@dataclass(repr=False)
class Report(Summary):
    """Prints as a short summary. `to_dict` has everything."""

    nodes_before: int
    nodes_after: int = 0
    regions: list[RegionReport] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    cleanup: dict[str, int] = field(default_factory=dict)
    """How often each rule of the clean-up applied."""
    checked_on: list[str] = field(default_factory=list)
    bugs: list[str] = field(default_factory=list)
    """Kernels that disagreed with their bodies. Those regions were left unfused."""
    was_fused: bool = False
    """Whether the model held regions already, and so was left as it is."""

    @property
    def bytes_saved(self) -> int:
        """The memory traffic that one run saves, for plausible input shapes."""
        return sum(region.bytes_saved for region in self.regions)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data."""
        return asdict(self) | {"bytes_saved": self.bytes_saved}

    def _parts(self) -> Iterator[str | Table]:
        if self.was_fused:
            yield "The model is fused already, and stays so. To fuse it anew, unfuse it first."
            return
        if self.regions:
            yield self._table()
        else:
            yield "Nothing was worth fusing. `onnxfuse explain` says why."
        if nested := sum(region.count for region in self.regions if region.is_nested):
            yield f"Smaller regions inside these, for where the outer one does not run: {nested:,}."
        yield f"Nodes: {self.nodes_before:,} before, {self.nodes_after:,} after."
        if self.bytes_saved:
            saved = _size(self.bytes_saved)
            yield f"Memory traffic saved: about {saved} a run, at typical input sizes."
        if self.checked_on:
            unchecked = [r.name for r in self.regions if r.providers and not r.is_checked]
            but = (
                f", except {', '.join(unchecked)}, for which no inputs were found"
                if unchecked
                else ""
            )
            places = " and ".join(provider.upper() for provider in self.checked_on)
            yield f"Each kernel agrees with its original ops on {places}{but}."
        for bug in self.bugs:
            yield f"This is a bug in onnxfuse; please report it. {bug}"

    def _table(self) -> Table:
        counts, nodes, saved = Counter[str](), Counter[str](), Counter[str]()
        places: dict[str, set[str]] = {}
        for region in self.regions:
            if not region.is_nested:
                counts[region.kind] += region.count
                nodes[region.kind] += region.count * region.nodes
                saved[region.kind] += region.bytes_saved
                places.setdefault(region.kind, set()).update(region.providers)
        swappable = {region.kind for region in self.regions if region.is_swappable}
        kinds = sorted(counts, key=lambda kind: (-saved[kind], -nodes[kind], kind))
        groups = {kind: [kind] for kind in kinds[:_MOST_ROWS]}
        if rest := kinds[_MOST_ROWS:]:
            groups[f"{len(rest)} more kinds"] = rest
        return [["Region", "Count", "Nodes", "Saves", "Runs on"]] + [
            [
                label,
                *(f"{sum(column[kind] for kind in group):,}" for column in (counts, nodes)),
                _size(sum(saved[kind] for kind in group)),
                " ".join(sorted(set().union(*(places[kind] for kind in group))))
                or ("ORT's op on cuda" if swappable.intersection(group) else "its body"),
            ]
            for label, group in groups.items()
        ]


def _size(count: int) -> str:
    power = min(max(len(str(count)) - 1, 0) // 3, 4)
    return (
        f"{count / 1000**power:.{0 if power == 0 else 1}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
    )
