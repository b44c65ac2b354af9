"""HTML and SVG in which every string is text unless `tag` made it."""

import html
from collections.abc import Iterable

from onnxfuse.errors import printable


class Markup(str):
    """Text that is already escaped."""


type Content = str | Iterable[Content] | None


def tag(element: str, *children: Content, **attributes: str | float | None) -> Markup:
    """An element. `div.a.b` has two classes, and the attribute `aria_label` is `aria-label`."""
    name, *classes = element.split(".")
    attributes["class"] = " ".join(classes) or None
    pairs = "".join(
        f' {key.replace("_", "-")}="{_escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    end = "" if name in ("input", "meta") else f"</{name}>"
    return Markup(f"<{name}{pairs}>{_join(children)}{end}")


def _join(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else _escape(content)
    return "".join(map(_join, content or ()))


def _escape(text: str) -> str:
    lines = (line if line.isprintable() else printable(line) for line in text.split("\n"))
    return html.escape("\n".join(lines))
