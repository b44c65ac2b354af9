"""The result of a comparison. Its fields are also the JSON schema in docs/diff.md."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from rich.text import Text

    from onnxfuse.diffing.comparison import Side

SCHEMA_VERSION = 1


@dataclass(frozen=True)
class Node:
    """A node, or a whole function. `scope` is empty in the main graph."""

    name: str
    op_type: str
    domain: str
    scope: str
    outputs: tuple[str, ...]

    @property
    def title(self) -> str:
        """What to call it, though it may have no name."""
        return self.name or "".join(self.outputs[:1])

    @property
    def place(self) -> str:
        """Its title, and where it is."""
        return self.title + (f" in {self.scope}" if self.scope else "")


@dataclass(frozen=True)
class Edit:
    """One thing that differs. `before` or `after` is None where it is absent."""

    kind: Literal["operator", "attribute", "weight", "type", "input", "output", "opset", "metadata"]
    what: str
    before: str | None
    after: str | None
    largest_difference: float | None = None

    def __str__(self) -> str:
        sides = ["none" if side is None else side for side in (self.before, self.after)]
        gap = f" (by up to {self.largest_difference:.3g})" if self.largest_difference else ""
        return f"{self.what}: {' -> '.join(sides)}{gap}"


@dataclass(frozen=True)
class Change:
    """A node that is in both models, and differs."""

    before: Node
    after: Node
    edits: tuple[Edit, ...]


@dataclass(frozen=True)
class Site:
    """A fused node, and the nodes of the other model that it stands for."""

    node: Node
    replaced: tuple[Node, ...]
    biases_of: tuple[Node, ...]


@dataclass(frozen=True)
class Region:
    """A fused function and its calls."""

    name: str
    formula: tuple[str, ...]
    providers: tuple[str, ...]
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class ModelSummary:
    """A model's name and how many nodes of each op it has."""

    name: str
    nodes: int
    ops: dict[str, int]


@dataclass(frozen=True, repr=False)
class Diff:
    """How model `b` differs from model `a`. It shows itself in a terminal and a notebook."""

    a: ModelSummary
    b: ModelSummary
    interface: tuple[Edit, ...]
    added: tuple[Node, ...]
    removed: tuple[Node, ...]
    changed: tuple[Change, ...]
    fused: tuple[Region, ...]
    """Regions that only `b` has."""
    unfused: tuple[Region, ...]
    """Regions that only `a` has."""
    sides: tuple[Side, Side] = field(compare=False)
    """The graphs, which the page draws from."""

    @property
    def same_computation(self) -> bool:
        """Whether the models differ in nothing but fusion."""
        return not (self.interface or self.added or self.removed or self.changed)

    @property
    def same(self) -> bool:
        """Whether no difference was found."""
        return self.same_computation and not (self.fused or self.unfused)

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON's types."""
        verdicts = {"same": self.same, "same_computation": self.same_computation}
        parts = {name: _plain(part) for name, part in vars(self).items() if name != "sides"}
        return {"schema_version": SCHEMA_VERSION} | verdicts | parts

    def to_text(self, everything: bool = False) -> Text:
        """A report for a terminal. Long lists are summed up by op, unless `everything` is set."""
        from onnxfuse.diffing.terminal import render

        return render(self, everything)

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        from onnxfuse.diffing.page import render

        return render(self)

    def __repr__(self) -> str:
        return self.to_text().plain

    def _repr_html_(self) -> str:
        from onnxfuse.diffing.page import framed

        return framed(self.to_html())


def _plain(part: Any) -> Any:
    if isinstance(part, tuple):
        return list(map(_plain, part))
    if dataclasses.is_dataclass(part):
        return {name: _plain(value) for name, value in vars(part).items()}
    return part
