"""What an Attention function computes, recorded so that nobody has to read its body."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Literal

ATTENTION_KEY = "onnxfuse.attention"


@dataclass(frozen=True)
class Operand:
    """The query, key or value.

    `layout` names its axes: b(atch), h(ead), s(equence), d(epth). "bse" has the heads side by
    side in its last axis, and an f is the batch and the heads folded into one. `shared` marks one
    head that serves all, and `broadcast` a batch that may be 1 where the product's is not.
    """

    input: int
    layout: str
    shared: bool = False
    broadcast: bool = False


@dataclass(frozen=True)
class MaskStep:
    """One thing done to the scores.

    "add" adds an input. "keep" and "drop" put `number` where a boolean input is false, or true.
    "scale" multiplies by `number`, and so also the masks before it. "cap" takes the tanh of the
    scores, once they are scaled by `number`. A `folded` input's first axis is the batch and the
    heads in one.
    """

    kind: Literal["add", "keep", "drop", "scale", "cap"]
    input: int = 0
    number: float = 0.0
    folded: bool = False


@dataclass(frozen=True)
class Recipe:
    """softmax(query * key * scale + mask) * value."""

    dtype: str
    rank: int  # Of the scores. With 3 there is one head, and no axis for it.
    heads: int
    depth: int
    value_depth: int
    scale: float
    query: Operand
    key: Operand
    value: Operand
    output: str  # A layout.
    square: bool  # Queries and keys are proven to be as many.
    steps: tuple[MaskStep, ...]
    mask: str  # All masks' joint axes, of b, h, s (queries) and t (keys); 1 if absent, ? if unsure.
    finite: bool  # The mask holds no minus infinity.
    zeroes_nan: bool  # A row with nothing to attend to gives zeros instead of NaN.
    group: int = 1  # Above 1, this many heads share a key and a value that arrive unrepeated.

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> Recipe:
        fields = json.loads(text)
        for name in ("query", "key", "value"):
            fields[name] = Operand(**fields[name])
        fields["steps"] = tuple(MaskStep(**step) for step in fields["steps"])
        return Recipe(**fields)
