"""A diff as text. It is built from plain pieces, so nothing in a model is read as markup."""

import textwrap
from collections.abc import Iterator, Sequence

from rich.text import Text

from onnxfuse.diffing.result import Diff, Region
from onnxfuse.diffing.wording import Listing, listings, plural, verdict
from onnxfuse.errors import printable

_MARKS = {"Added": ("+", "green"), "Removed": ("-", "red"), "Changed": ("~", "yellow")}
_MOST_LISTED = 12
_MOST_REGIONS = 40
_MOST_LINES = 8
_LONGEST_PIECE = 400


def render(diff: Diff, everything: bool) -> Text:
    return Text("\n").join(_lines(diff, everything))


def _lines(diff: Diff, everything: bool) -> Iterator[Text]:
    for mark, style, model in (("---", "red", diff.a), ("+++", "green", diff.b)):
        yield _line((f"{mark} {model.name}", style), (f"  {plural(model.nodes, 'node')}", "dim"))
    yield _line((verdict(diff), "bold"))
    if diff.interface:
        yield from _heading("Interface")
        shown = diff.interface[: None if everything else _MOST_LISTED]
        yield from (_line(("  ~ ", "yellow"), (str(edit), "")) for edit in shown)
        yield from _more(len(diff.interface) - len(shown), "change")
    for title, regions in (("Fused", diff.fused), ("Unfused", diff.unfused)):
        if regions:
            yield from _heading(title)
            yield from _regions(regions, everything)
    for listing in listings(diff):
        yield from _heading(listing.title)
        yield from _listing(listing, everything)


def _regions(regions: Sequence[Region], everything: bool) -> Iterator[Text]:
    shown = regions[: None if everything else _MOST_REGIONS]
    width = max(len(str(len(region.sites))) for region in shown)
    indent = " " * (width + 5)
    for region in shown:
        site = region.sites[0]
        biases = [f"{node.op_type}'s bias" for node in site.biases_of]
        ops = biases + [node.op_type for node in site.replaced]
        origin = ", ".join(ops) if len(ops) <= 6 else plural(len(ops), "node")
        providers = f" [{', '.join(region.providers)}]" if region.providers else ""
        count = f"  {len(region.sites):>{width}} x "
        yield _line((count, ""), (region.name, "cyan"), (f"  {origin}{providers}", "dim"))
        lines = region.formula[: None if everything else _MOST_LINES]
        yield from (_line((indent + line, "")) for line in lines)
        yield from _more(len(region.formula) - len(lines), "line", indent)
        for site in region.sites if everything else ():
            names = ", ".join(node.title for node in site.replaced)
            yield Text(printable(f"{indent}{site.node.title} replaces {names}"), "dim")
    yield from _more(len(regions) - len(shown), "kind")


def _listing(listing: Listing, everything: bool) -> Iterator[Text]:
    mark, style = _MARKS[listing.title]
    if everything or listing.size <= _MOST_LISTED:
        for entry in (entry for _, entries in listing.groups for entry in entries):
            yield _line((f"  {mark} {entry.node.op_type} ", style), (entry.node.place, ""))
            yield from (_line((f"      {detail}", "")) for detail in entry.details)
        return
    # Spaces inside a count are kept from becoming line breaks.
    counts = (printable(f"{len(e):,} {kind}").replace(" ", "\0") for kind, e in listing.groups)
    for line in textwrap.wrap(", ".join(counts), 92):
        yield _line((f"  {mark} ", style), (line.replace("\0", " "), ""))


def _more(count: int, noun: str, indent: str = "  ") -> Iterator[Text]:
    if count:
        yield _line((f"{indent}... and {plural(count, f'more {noun}')} (--all)", "dim"))


def _heading(title: str) -> list[Text]:
    return [Text(), _line((title, "bold"))]


def _line(*pieces: tuple[str, str]) -> Text:
    return Text.assemble(*((_shortened(text), style) for text, style in pieces))


def _shortened(text: str) -> str:
    return printable(text[:_LONGEST_PIECE]) + "..." * (len(text) > _LONGEST_PIECE)
