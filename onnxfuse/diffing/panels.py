"""The entries of the page's lists: regions, other changes and refusals."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.custom_ops.body import CUDA, UnsupportedError
from onnxfuse.custom_ops.functions import read_body
from onnxfuse.custom_ops.sources import cuda_source
from onnxfuse.diffing.markup import Content, Markup, tag
from onnxfuse.diffing.pictures import Pictures
from onnxfuse.diffing.result import Diff, Region
from onnxfuse.diffing.wording import listings, plural
from onnxfuse.errors import OnnxFuseError
from onnxfuse.inspecting.explaining import explain
from onnxfuse.inspecting.unfusing import Inlined

# These bound the time to write the page and to open it. --json has everything.
_MOST_DRAWN = 200
_MOST_NODES_DRAWN = 200
_MOST_ROWS = 200

_CUDA_TOKEN = re.compile(
    r"(?P<comment>//.*|#pragma.*)"
    r"|(?P<keyword>\b(?:__\w+__|auto|bool|const|else|extern|float|for|if|int|return|unsigned|void)\b)"
    r"|(?P<number>\b\d[\w.]*)|\w+|[^\w/#]+|."
)
_FORMULA_TOKEN = re.compile(r"(?P<keyword>\w+(?=\())|(?P<number>\b\d[\w.]*)|\w+|\W+")


@dataclass(frozen=True)
class Panel:
    """An entry of a list, and what choosing it shows."""

    title: str
    count: int
    line: str
    detail: Content
    words: list[str]
    """What a search finds it by, beside its title and line."""
    saved: int = 0


def size_text(count: float) -> str:
    unit = next((n for n in range(4) if abs(count) < 999.5 * 1000**n), 4)
    return f"{count / 1000**unit:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def region_panels(diff: Diff) -> list[Panel]:
    """Those that save most traffic first. A region that only the first model has costs traffic."""
    found = []
    for sign, side in zip((-1, 1), diff.sides, strict=True):
        if side.regions:
            pictures = Pictures(side)
            for region, calls in side.regions:
                before, after = map(sum, zip(*map(pictures.traffic, calls), strict=True))
                found.append((sign, before, after, region, calls, pictures))
    found.sort(key=lambda entry: entry[0] * (entry[2] - entry[1]))

    panels = []
    for rank, (sign, before, after, region, calls, pictures) in enumerate(found):
        facts = [plural(len(calls), "site"), f"{plural(len(calls[0].nodes), 'node')} each"]
        if before > after:
            facts.append(" → ".join(map(size_text, (before, after)[::sign])) + " moved")
        chips = [tag("span", fact) for fact in facts]
        chips += [tag("span.provider", provider.upper()) for provider in region.providers]
        detail: list[Content] = [
            tag("p.chips", chips),
            tag("pre.formula", _highlight("\n".join(region.formula), _FORMULA_TOKEN)),
        ]
        if rank < _MOST_DRAWN:
            detail += [_drawings(pictures, calls, sign), _source(region, calls[0])]
        else:
            detail.append(tag("p.aside", f"Only the first {_MOST_DRAWN} regions are drawn."))
        detail.append(_sites(region))
        nodes = [node for site in region.sites for node in (site.node, *site.replaced)]
        words = [*region.formula, *(word for n in nodes for word in (n.title, n.op_type))]
        title = region.name + (" (unfused)" if sign < 0 else "")
        line = "; ".join(region.formula)[:120]
        panels.append(Panel(title, len(calls), line, detail, words, sign * (before - after)))
    return panels


def _drawings(pictures: Pictures, calls: list[Inlined], sign: int) -> Content:
    if not 0 < len(calls[0].nodes) <= _MOST_NODES_DRAWN:
        return None
    figures = zip(("Before", "After"), pictures.before_and_after(calls)[::sign], strict=True)
    return tag("div.drawings", (tag("figure", tag("figcaption", c), svg) for c, svg in figures))


def _source(region: Region, call: Inlined) -> Content:
    if CUDA not in region.providers:
        return None
    function, *inner = map(ir.serde.serialize_function, call.body.functions)
    try:
        source = cuda_source(read_body(function, inner))
    except UnsupportedError as error:
        return tag("p.aside", f"No CUDA kernel can be built: {error}")
    code = tag("pre", _highlight(source, _CUDA_TOKEN), tabindex=0)
    return tag("details", tag("summary", "CUDA source"), code)


def _sites(region: Region) -> Markup:
    rows = [
        (
            site.node.place,
            "\n".join(
                [f"the bias of {node.title}" for node in site.biases_of]
                + [node.title for node in site.replaced]
            ),
        )
        for site in region.sites
    ]
    return tag(
        "details", tag("summary", "Replaced nodes"), _table(("Fused node", "Replaces"), rows)
    )


def change_panels(diff: Diff) -> list[Panel]:
    panels = []
    if diff.interface:
        rows = [(e.what, e.before or "none", e.after or "none") for e in diff.interface]
        panels.append(_table_panel("Interface", ("What", "Before", "After"), rows))
    for listing in listings(diff):
        header = ("Node", "Differences" if listing.title == "Changed" else "Outputs")
        for kind, entries in listing.groups:
            pairs = [(e.node.place, "\n".join(e.details or e.node.outputs)) for e in entries]
            panels.append(_table_panel(f"{listing.title} {kind}", header, pairs))
    return panels


def refusal_panels(diff: Diff) -> list[Panel]:
    """Why nodes of a fused model were left as they are, by reason."""
    if not diff.fused:
        return []
    try:
        verdicts = explain(diff.sides[1].source).verdicts
    except (
        OnnxFuseError,
        UnsupportedError,
    ) as error:  # An edited function still has differences to show.
        return [Panel("No reasons found", 0, str(error), tag("p", str(error)), [])]
    reasons: dict[str, dict[tuple[str, str, tuple[str, ...]], list[str]]] = {}
    for verdict in verdicts:
        if verdict.reason and verdict.op_type != "Constant":
            node = (verdict.node or verdict.outputs[0], verdict.op_type, verdict.outputs)
            providers = reasons.setdefault(verdict.reason, {}).setdefault(node, [])
            providers.append(verdict.provider.upper())
    panels = []
    for reason, nodes in sorted(reasons.items(), key=lambda entry: -len(entry[1])):
        rows = [(name, op, ", ".join(providers)) for (name, op, _), providers in nodes.items()]
        ops = [op for op, _ in Counter(op for _, op, _ in rows).most_common()]
        title = ", ".join(ops[:3]) + ", …" * (len(ops) > 3)
        why = tag("p", f"{reason[0].upper()}{reason[1:]}.")
        detail = [why, _table(("Node", "Op", "Not fused on"), rows)]
        panels.append(Panel(title, len(rows), reason, detail, [c for row in rows for c in row]))
    return panels


def _table_panel(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> Panel:
    line = ", ".join(row[0] for row in rows[:4])[:120]
    return Panel(title, len(rows), line, _table(header, rows), [c for row in rows for c in row])


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Content:
    head = tag("thead", tag("tr", (tag("th", title, scope="col") for title in header)))
    body = tag("tbody", (tag("tr", (tag("td", c) for c in row)) for row in rows[:_MOST_ROWS]))
    more = len(rows) - _MOST_ROWS
    return [tag("table", head, body), tag("p.aside", f"And {more:,} more.") if more > 0 else None]


def _highlight(text: str, tokens: re.Pattern[str]) -> Iterator[str]:
    for token in tokens.finditer(text):
        yield tag(f"span.{token.lastgroup}", token[0]) if token.lastgroup else token[0]
