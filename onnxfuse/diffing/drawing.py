"""Small graphs as SVG. Graphviz places boxes of given sizes, and never sees a model's text."""

from collections.abc import Iterator
from dataclasses import dataclass

import pygraphviz

from onnxfuse.diffing.markup import Markup, tag

_POINTS_PER_INCH = 72
_MARGIN = 4
_LONGEST_TEXT = 34
# The advance of one character in page.css's fonts, in pixels.
_TITLE_ADVANCE, _NOTE_ADVANCE = 7.6, 6.4


@dataclass(eq=False)
class Box:
    """A node. `kind` is its class in page.css, and `tip` shows on hover."""

    kind: str
    title: str
    note: str
    tip: str

    def __post_init__(self) -> None:
        self.title, self.note = _shortened(self.title), _shortened(self.note)
        self.width = 22 + max(_TITLE_ADVANCE * len(self.title), _NOTE_ADVANCE * len(self.note), 40)
        self.height = 40 if self.note else 28


def draw(edges: list[tuple[Box, Box]], description: str) -> Markup:
    """The boxes that `edges` connect, flowing downwards."""
    boxes = {box: n for n, box in enumerate(dict.fromkeys(box for e in edges for box in e))}
    graph = pygraphviz.AGraph(directed=True, ranksep=0.27, nodesep=0.18)
    graph.node_attr.update(shape="box", fixedsize=True, label="")
    graph.edge_attr.update(arrowsize=0.6)
    for box, number in boxes.items():
        width, height = box.width / _POINTS_PER_INCH, box.height / _POINTS_PER_INCH
        graph.add_node(number, width=width, height=height)
    for tail, head in edges:
        graph.add_edge(boxes[tail], boxes[head], weight=1 if tail.kind == "constant" else 4)
    graph.layout("dot")
    _, _, right, top = map(float, graph.graph_attr["bb"].split(","))
    width, height = round(right) + 2 * _MARGIN, round(top) + 2 * _MARGIN
    return tag(
        "svg",
        (_arrow(edge.attr["pos"]) for edge in graph.edges()),
        (_card(box, *_point(graph.get_node(n).attr["pos"])) for box, n in boxes.items()),
        viewBox=f"{-_MARGIN} {-round(top) - _MARGIN} {width} {height}",
        # Two drawings share a row if they fit at this size. Each then takes what room there is.
        width=round(width * 0.8),
        style=f"min-width:{width * 0.5:.0f}px;max-width:{width}px",
        role="img",
        aria_label=description,
    )


def _point(text: str) -> tuple[float, float]:
    x, y = map(float, text.split(",")[-2:])
    return x, -y  # Graphviz's y grows upwards.


def _arrow(spline: str) -> Iterator[Markup]:
    """Graphviz writes the arrow's tip, then the control points of a cubic curve."""
    (tip_x, tip_y), *points = map(_point, spline.split())
    start, *rest = (f"{x:.0f},{y:.0f}" for x, y in points)
    yield tag("path.edge", d=f"M{start}C{' '.join(rest)}")
    x, y = points[-1]
    dx, dy = (y - tip_y) * 0.45, (tip_x - x) * 0.45
    corners = f"{tip_x:.1f},{tip_y:.1f} {x + dx:.1f},{y + dy:.1f} {x - dx:.1f},{y - dy:.1f}"
    yield tag("polygon", points=corners)


def _card(box: Box, x: float, y: float) -> Markup:
    width, height = round(box.width), box.height
    return tag(
        f"g.{box.kind}",
        tag("title", box.tip),
        tag("rect", x=-width / 2, y=-height / 2, width=width, height=height, rx=7),
        tag("text.title", box.title, y=-3 if box.note else 4),
        box.note and tag("text.note", box.note, y=12),
        transform=f"translate({x:.0f} {y:.0f})",
    )


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"
