"""A diff as one HTML page: a summary, then a searchable list beside the chosen entry."""

import base64
import hashlib
import html
from collections.abc import Iterator
from importlib import resources
from pathlib import PurePath

from onnxfuse import collector
from onnxfuse.diffing.markup import Content, Markup, tag
from onnxfuse.diffing.panels import Panel, change_panels, refusal_panels, region_panels, size_text
from onnxfuse.diffing.result import Diff
from onnxfuse.diffing.wording import count_sites, plural, verdict

_OPS_CHARTED = 8


@collector.paused()
def render(diff: Diff) -> str:
    style, script = (_asset(name) for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    regions = region_panels(diff)
    tabs = {"Regions": regions, "Changes": change_panels(diff), "Not fused": refusal_panels(diff)}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{PurePath(diff.a.name).name} → {PurePath(diff.b.name).name}"),
        tag("style", style),
    )
    body = tag(
        "body",
        _header(diff),
        tag("section.summary", _figures(diff, regions), _chart(diff), aria_label="Summary"),
        _browser({title: panels for title, panels in tabs.items() if panels}),
        tag("script", script),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def framed(page: str) -> str:
    """A page inside a notebook, where neither can restyle or script the other."""
    style = "width:100%;height:760px;border:0;resize:vertical"
    source = html.escape(page)
    return (
        f'<iframe title="Diff" sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'
    )


def _asset(name: str) -> Markup:
    return Markup(resources.files("onnxfuse.diffing").joinpath(name).read_text("utf-8"))


def _header(diff: Diff) -> Markup:
    title = tag("h1", diff.a.name, tag("span", " → "), diff.b.name)
    theme = tag("button", "Light / dark", id="theme", type="button")
    return tag("header", tag("div", title, tag("p", verdict(diff))), theme)


def _figures(diff: Diff, regions: list[Panel]) -> Markup:
    def figure(label: str, value: Content, note: str) -> Markup:
        return tag("div.card", tag("dt", label), tag("dd", tag("b", value), tag("small", note)))

    before, after = diff.a.nodes, diff.b.nodes
    trend = f"{abs(after - before) / (before or 1):.0%} {'fewer' if after < before else 'more'}"
    counts = [f"{before:,}", tag("span", " → "), f"{after:,}"]
    cards = [figure("Nodes", counts, trend if before != after else "as many")]
    if diff.fused:
        kinds = f"of {plural(len(diff.fused), 'kind')}"
        saved = size_text(sum(max(panel.saved, 0) for panel in regions))
        cards.append(figure("Fused regions", f"{count_sites(diff.fused):,}", kinds))
        cards.append(figure("Memory traffic saved", saved, "a run, estimated"))
    else:
        cards.append(figure("Changed", f"{len(diff.changed):,}", "attributes, weights or inputs"))
        cards.append(figure("Interface", f"{len(diff.interface):,}", "changes that callers see"))
    counts = [f"+{len(diff.added):,}", tag("span", " / "), f"\N{MINUS SIGN}{len(diff.removed):,}"]
    cards.append(figure("Added / removed", counts, "apart from fusion" if diff.fused else "nodes"))
    return tag("dl.figures", cards)


def _chart(diff: Diff) -> Markup:
    """The ops whose counts changed most. All fused nodes are one row, and the rest another."""
    sides = ((diff.a.ops, diff.sides[0]), (diff.b.ops, diff.sides[1]))
    fused = {call.call.op_type for _, side in sides for call in side.calls}
    counts = {
        op: [ops.get(op, 0) for ops, _ in sides]
        for op in diff.a.ops | diff.b.ops
        if op not in fused
    }
    rows = sorted(counts.items(), key=lambda row: (-abs(row[1][0] - row[1][1]), -row[1][0]))
    rows, rest = rows[: _OPS_CHARTED - bool(fused)], rows[_OPS_CHARTED - bool(fused) :]
    if fused:
        rows.append(("Fused", [len(side.calls) for _, side in sides]))
    largest = max((count for _, pair in rows for count in pair), default=1)

    def row(op: str, pair: list[int]) -> Markup:
        bars = (
            tag(f"i.{side}", style=f"width:{100 * count / largest:.1f}%")
            for side, count in zip(("before", "after"), pair, strict=True)
        )
        numbers = (tag("td", f"{count:,}") for count in pair)
        return tag("tr", tag("th", op, scope="row"), tag("td.bars", bars), numbers)

    others = f"{plural(len(rest), 'other op')} not shown" if rest else ""
    legend = (tag(f"th.{side}", side, scope="col") for side in ("before", "after"))
    head = tag("thead", tag("tr", tag("th", "Op counts", scope="col"), tag("td", others), legend))
    return tag("div.card.chart", tag("table", head, tag("tbody", (row(*r) for r in rows))))


def _browser(tabs: dict[str, list[Panel]]) -> Content:
    if not tabs:
        return None
    buttons = (
        tag("button", title, tag("span", f"{len(panels):,}"), role="tab", aria_controls=f"list{n}")
        for n, (title, panels) in enumerate(tabs.items())
    )
    hint = "Search ops, names, formulas  ( / )"
    search = tag("input", id="search", type="search", placeholder=hint, aria_label="Search")
    lists = (
        tag("ul", _options(n, panels), id=f"list{n}", role="listbox", aria_label=title, tabindex=0)
        for n, (title, panels) in enumerate(tabs.items())
    )
    empty = tag("p", "Nothing here matches.", id="empty", role="status", hidden="")
    return tag(
        "main.card",
        tag("nav", tag("div", buttons, role="tablist"), search, lists, empty),
        tag("article", id="detail", tabindex=0, aria_label="Details"),
    )


def _options(tab: int, panels: list[Panel]) -> Iterator[Markup]:
    largest = max(abs(panel.saved) for panel in panels) or 1
    for number, panel in enumerate(panels):
        yield tag(
            "li",
            tag("b", panel.title),
            tag("span.count", f"\N{MULTIPLICATION SIGN}{panel.count:,}"),
            tag("span.saved", size_text(panel.saved) if panel.saved else ""),
            tag("code", panel.line),
            tag("i", style=f"width:{100 * abs(panel.saved) / largest:.1f}%"),
            tag("template", tag("h2", panel.title), panel.detail),
            id=f"entry{tab}-{number}",
            role="option",
            data_words=" ".join(dict.fromkeys(panel.words)),
        )
