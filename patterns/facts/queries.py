"""The questions that other passes ask about a value."""

import functools
from collections.abc import Iterable

import onnx_ir as ir

from onnxfuse.patterns.facts import dims
from onnxfuse.patterns.facts.info import Array, Info, joiner
from onnxfuse.patterns.facts.walk import Walk

_NOTHING = Info()


class _Known(dict[ir.Value | None, Info]):
    def __missing__(self, value: ir.Value | None) -> Info:
        return _NOTHING


class Facts:
    """What holds of each value in every run that succeeds. Of a newer value nothing is known.

    Inside a function, it is what holds at all call sites.
    """

    def __init__(
        self,
        values: dict[ir.Value, Info],
        symbols: dims.Symbols,
        arguments: dict[tuple[ir.Node, str], ir.Attr | None] | None = None,
    ) -> None:
        self._values, self._symbols = _Known(values.items()), symbols
        self._examples = functools.cache(_example)
        self.arguments = arguments or {}
        """By node and name, the attributes that refer to a function's and on which all its callers
        agree. None means that all leave it out."""

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        """The element type of a tensor."""
        return self._values[value].dtype

    def shape(self, value: ir.Value | None) -> dims.Shape | None:
        """The dimensions, if the rank is proven. Dimensions that compare equal are proven so."""
        return self._values[value].dims

    def size(self, value: ir.Value | None) -> float:
        """The number of elements, or infinity if it is not the same in every run."""
        return self._values[value].size

    def example(self, value: ir.Value | None) -> tuple[int, ...] | None:
        """A plausible shape, for estimating costs. It proves nothing."""
        return self._examples(self._values[value].dims)

    def constant(self, value: ir.Value | None) -> Array | None:
        """The contents of a constant of at most 1,024 elements. Do not write to it."""
        info = self._values[value]
        return info.array if info.constant or info.from_shapes else None

    def is_constant(self, value: ir.Value | None) -> bool:
        """Whether it is a constant of any size, or one that ONNX Runtime computes at load."""
        return self._values[value].constant

    def items(self, value: ir.Value | None) -> dims.Shape | None:
        """The flat contents of a small integer tensor computed from shapes and constants."""
        info = self._values[value]
        return info.items if info.constant or info.from_shapes else None

    def listed(self, value: ir.Value | None) -> dims.Shape | None:
        """The `items` of an int64 scalar or vector, as shape arithmetic makes them."""
        is_plain = self.dtype(value) == ir.DataType.INT64 and len(self.shape(value) or ()) < 2
        return self.items(value) if is_plain else None

    def is_shape_data(self, value: ir.Value | None) -> bool:
        """Whether it is small and computed from shapes, so ONNX Runtime keeps it on the host."""
        return self._values[value].from_shapes

    def record(self, value: ir.Value, info: Info) -> None:
        """States what is known of a value that a pass has just made."""
        self._values[value] = info

    def copy(self, source: ir.Value, value: ir.Value) -> None:
        """States that a new value equals `source`."""
        self._values[value] = self._values[source]

    def add_call(self, sources: Iterable[ir.Value], values: Iterable[ir.Value]) -> None:
        """States that in one more call of a function, its `values` equal `sources`."""
        join, known = joiner(self._symbols), self._values
        for source, value in zip(sources, values, strict=True):
            known[value] = join(known[value], known[source]) if value in known else known[source]


def _example(shape: dims.Shape | None) -> tuple[int, ...] | None:
    if shape is None:
        return None
    return tuple(dim if isinstance(dim, int) else max(dims.example(dim), 1) for dim in shape)


def infer(model: ir.Model, *, trust_names: bool = False) -> Facts:
    """Proves what it can about a sorted model, from its inputs, initializers and ops alone.

    Declared shapes of other values are ignored, and two inputs' dimensions are not taken to be
    equal because they share a name. With `trust_names` they are, and the answers prove nothing:
    they are what the model's author promised, for uses that a run checks again.
    """
    walk = Walk(model, trust_names)
    values = walk.run()
    for info in values.values():
        info.dims = info.shape  # Nothing more is learnt from here on.
    agreed = {key: seen[0] for key, seen in walk.arguments.items() if len(seen) == 1}
    return Facts(values, walk.symbols, {} if walk.skipped_call else agreed)
