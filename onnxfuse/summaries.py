"""Results made of sentences and tables, which show themselves in a terminal and a notebook."""

import abc
import html
from collections.abc import Iterator

from onnxfuse.errors import printable

# A header, then rows. The first column names a row and the others hold figures.
Table = list[list[str]]


class Summary(abc.ABC):
    @abc.abstractmethod
    def _parts(self) -> Iterator[str | Table]: ...

    def __str__(self) -> str:
        parts = (printable(p) if isinstance(p, str) else _text_table(p) for p in self._parts())
        return "\n".join(parts).replace("\n\n\n", "\n\n").strip()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return "".join(
            _element("p", part) if isinstance(part, str) else _html_table(part)
            for part in self._parts()
        )


def _text_table(table: Table) -> str:
    rows = [list(map(printable, row)) for row in table]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = (
        "  ".join([name.ljust(first), *map(str.rjust, cells, others, strict=True)])
        for name, *cells in rows
    )
    return "".join(f"\n  {line}" for line in lines) + "\n"


def _html_table(table: Table) -> str:
    rows = (
        "".join(_element("td" if index else "th", cell) for cell in row)
        for index, row in enumerate(table)
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(printable(text))}</{tag}>"
