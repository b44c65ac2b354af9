"""The sentences and groupings that the terminal and the page share."""

from collections.abc import Iterable
from typing import NamedTuple

from onnxfuse.diffing.result import Change, Diff, Node, Region


class Entry(NamedTuple):
    """A node that differs, with a line for each of its edits."""

    node: Node
    details: tuple[str, ...] = ()


class Listing(NamedTuple):
    """Added, removed or changed nodes, grouped by op with the most frequent first."""

    title: str
    groups: list[tuple[str, list[Entry]]]

    @property
    def size(self) -> int:
        return sum(len(entries) for _, entries in self.groups)


def listings(diff: Diff) -> list[Listing]:
    """Those that are not empty."""
    found = [
        _listing("Changed", ((_change_kind(c), _change_entry(c)) for c in diff.changed)),
        _listing("Added", ((node.op_type, Entry(node)) for node in diff.added)),
        _listing("Removed", ((node.op_type, Entry(node)) for node in diff.removed)),
    ]
    return [listing for listing in found if listing.groups]


def verdict(diff: Diff) -> str:
    """The result in a sentence."""
    if diff.same:
        return "No differences."
    parts = [
        f"{plural(_replaced(regions), 'node')} {verb} {plural(count_sites(regions), 'region')}"
        for verb, regions in (("fused into", diff.fused), ("unfused from", diff.unfused))
        if regions
    ]
    for verb, nodes in (
        ("changed", diff.changed),
        ("added", diff.added),
        ("removed", diff.removed),
    ):
        if nodes:
            parts.append(
                f"{len(nodes):,} {verb}" if parts else f"{plural(len(nodes), 'node')} {verb}"
            )
    if diff.interface:
        parts.append(plural(len(diff.interface), "interface change"))
    return ", ".join(parts) + (". The computation is the same." if diff.same_computation else ".")


def count_sites(regions: Iterable[Region]) -> int:
    return sum(len(region.sites) for region in regions)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _replaced(regions: Iterable[Region]) -> int:
    return sum(len(site.replaced) for region in regions for site in region.sites)


def _listing(title: str, entries: Iterable[tuple[str, Entry]]) -> Listing:
    groups: dict[str, list[Entry]] = {}
    for kind, entry in entries:
        groups.setdefault(kind, []).append(entry)
    return Listing(title, sorted(groups.items(), key=lambda group: -len(group[1])))


def _change_kind(change: Change) -> str:
    return f"{change.before.op_type} ({', '.join(dict.fromkeys(e.kind for e in change.edits))})"


def _change_entry(change: Change) -> Entry:
    return Entry(change.before, tuple(map(str, change.edits)))
