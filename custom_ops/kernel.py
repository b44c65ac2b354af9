"""The kernel IR: what a back end computes for each element, with no shapes left in it."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from onnxfuse.custom_ops import elementary
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.expr import Expr, bitcast, cast, in_order, is_nan, make, rewrite, where
from onnxfuse.custom_ops.tensors import Reduction

_INSTRUCTIONS = {"load": 0, "bitcast": 0, "div": 4, "sqrt": 6, "rem": 30, "function": 30}


class Level(enum.IntEnum):
    """How often an expression's value changes."""

    LAUNCH = 0
    ROW = 1
    ELEMENT = 2


@dataclass(frozen=True)
class Stage:
    """One pass over a row. It ends in reductions or, if it is the last, in stores."""

    reductions: tuple[Expr, ...]
    roots: tuple[Expr, ...]
    steps: tuple[Expr, ...]
    """What is computed for each element, in order."""
    recalls: tuple[Expr, ...]
    """What an earlier stage computed and kept."""

    @property
    def loads(self) -> list[Expr]:
        """The steps that read memory."""
        return [expr for expr in self.steps if expr.primitive == "load"]


@dataclass(frozen=True)
class Kernel:
    """Expressions over ports. Loads are numbered first; result `n` goes to the `n`th port after.

    Leaves are `constant`; `load` and `scalar`, whose detail is a port; and `uniform`, whose detail
    is a field of `tables.Box` and a position in it. A `reduce` has a `Reduction` as its detail.
    """

    loads: tuple[DType, ...]
    results: tuple[Expr, ...]
    per_row: tuple[bool, ...]
    has_pieces: bool = False
    """Whether a row is likely to span several channels, each with operands of its own. The CPU's
    kernel then walks it a piece at a time, which would only slow other kernels down."""

    @cached_property
    def expressions(self) -> list[Expr]:
        """Every expression, operands first."""
        return in_order(self.results)

    @cached_property
    def reductions(self) -> list[Expr]:
        """The `reduce` expressions."""
        return [expr for expr in self.expressions if expr.primitive == "reduce"]

    @cached_property
    def levels(self) -> dict[Expr, Level]:
        """Each expression's level."""
        levels: dict[Expr, Level] = {}
        for expr in self.expressions:
            inherited = max((levels[operand] for operand in expr.operands), default=Level.LAUNCH)
            levels[expr] = {"load": Level.ELEMENT, "reduce": Level.ROW}.get(
                expr.primitive, inherited
            )
        return levels

    @property
    def instructions(self) -> int:
        """Roughly, the arithmetic for one element."""
        varying = (expr for expr in self.expressions if self.levels[expr] is Level.ELEMENT)
        return sum(_INSTRUCTIONS.get(expr.primitive, 1) for expr in varying) + len(self.reductions)

    @property
    def element_types(self) -> list[DType]:
        """The types that move through memory, element by element."""
        loads = [expr.dtype for expr in self.expressions if expr.primitive == "load"]
        return loads + [result.dtype for result in self.results]

    def stores(self, *, per_row: bool) -> list[tuple[int, Expr]]:
        """The port and result of each store that is, or is not, made once for a row."""
        pairs = enumerate(zip(self.results, self.per_row, strict=True), len(self.loads))
        return [(port, result) for port, (result, is_per_row) in pairs if is_per_row == per_row]

    def copied_loads(self, result: Expr) -> list[int]:
        """The ports that a result picks its elements from, or none if it computes anything."""
        used = [expr for expr in in_order([result]) if expr.primitive != "uniform"]

        def passes_on(expr: Expr) -> bool:
            are_uniform = [operand.primitive == "uniform" for operand in expr.operands]
            match expr.primitive, are_uniform:
                case "load", _:
                    return expr.dtype is result.dtype
                case "cast", [False]:  # half precision, there and back
                    return expr.dtype in (result.dtype, result.dtype.widened)
                case "where", [True, False, False]:
                    return True
            return False

        loads = [port_of(expr) for expr in used if expr.primitive == "load"]
        return loads if all(map(passes_on, used)) else []

    def strands(self) -> list[list[int]]:
        """The numbers of the results, in groups that share no work. Result 0's comes last."""
        if self.reductions:
            return [list(range(len(self.results)))]
        strands: list[tuple[list[int], set[Expr]]] = []
        for number, result in reversed(list(enumerate(self.results))):
            numbers, work = [number], {e for e in in_order([result]) if self.levels[e]}
            for joined in [strand for strand in strands if strand[1] & work]:
                strands.remove(joined)
                numbers, work = numbers + joined[0], work | joined[1]
            strands.append((sorted(numbers), work))
        return [numbers for numbers, _ in strands]

    def for_provider(self, provider: str, *, converts_float16: bool = True) -> Kernel:
        """The same kernel, with only the functions and conversions that a back end has."""
        results = rewrite(elementary.expand(self.results, provider), _convert_bfloat16)
        return replace(
            self, results=tuple(results if converts_float16 else rewrite(results, _convert_float16))
        )

    def stages(self, *, keep: bool, reload: bool) -> list[Stage]:
        """The passes over a row.

        With `keep`, a value that a later pass needs is kept for it unless it is a step away from
        one at hand. With `reload`, loaded values count as at hand.
        """
        depths: dict[Expr, int] = {}
        for expr in self.expressions:
            deepest = max((depths[operand] for operand in expr.operands), default=0)
            depths[expr] = deepest + (expr.primitive == "reduce")
        last = max(depths.values())
        computed: set[Expr] = set()
        kept: set[Expr] = set()

        def is_at_hand(expr: Expr) -> bool:
            return expr in kept or (
                reload and all(e.primitive in ("load", "cast") for e in in_order([expr]))
            )

        def is_recalled(expr: Expr) -> bool:
            if expr in kept or not keep or expr not in computed or is_at_hand(expr):
                return expr in kept
            varying = [
                operand for operand in expr.operands if self.levels[operand] is Level.ELEMENT
            ]
            is_cheap = expr.primitive in ("add", "sub", "mul") and len(varying) == 1
            return not (is_cheap and is_at_hand(varying[0]))

        stages = []
        for depth in range(last + 1):
            reductions = tuple(expr for expr in self.reductions if depths[expr] == depth + 1)
            roots = tuple(r.operands[0] for r in reductions) if depth < last else self.results
            used = in_order(roots, stop=lambda e: self.levels[e] < Level.ELEMENT or is_recalled(e))
            varying = [expr for expr in used if self.levels[expr] is Level.ELEMENT]
            recalls = tuple(filter(is_recalled, varying))
            stages.append(
                Stage(reductions, roots, tuple(e for e in varying if e not in recalls), recalls)
            )
            kept.update(recalls)
            computed.update(varying)
        return stages

    def invariants(self, roots: Iterable[Expr], level: Level) -> list[Expr]:
        """What `roots` need that changes no more often than `level`."""
        used = in_order(roots, stop=lambda expr: level is Level.ROW and expr.primitive == "reduce")
        return [expr for expr in used if self.levels[expr] <= level]


def kept_by(stages: Sequence[Stage]) -> list[Expr]:
    """Everything that some stage recalls."""
    return list(dict.fromkeys(expr for stage in stages for expr in stage.recalls))


def combination(reduce: Expr) -> tuple[Expr, Expr, Expr]:
    """Two stand-ins, and the expression that combines them for a `reduce`."""
    a, b = (make("argument", reduce.dtype, detail=number) for number in range(2))
    return a, b, reduction_of(reduce).combine(a, b)


def port_of(load: Expr) -> int:
    """A `load` or `scalar` expression's detail."""
    assert isinstance(load.detail, int)
    return load.detail


def field_of(uniform: Expr) -> tuple[str, int]:
    """A `uniform` expression's detail. For a bool, the position is that of a bit."""
    return uniform.detail  # type: ignore[return-value]


def reduction_of(reduce: Expr) -> Reduction:
    """A `reduce` expression's detail."""
    assert isinstance(reduce.detail, Reduction)
    return reduce.detail


def _convert_bfloat16(expr: Expr) -> Expr:
    if expr.primitive != "cast":
        return expr
    (x,) = expr.operands
    if x.dtype is DType.bfloat16:
        return bitcast(cast(bitcast(x, DType.uint16), DType.uint32) << 16, DType.float32)
    if expr.dtype is DType.bfloat16:
        bits = bitcast(x, DType.uint32)
        rounded = where(is_nan(x), 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16)
        return bitcast(cast(rounded, DType.uint16), DType.bfloat16)
    return expr


def _convert_float16(expr: Expr) -> Expr:
    """Conversions for processors without them. Multiplying or adding does the denormals' work."""
    if expr.primitive != "cast":
        return expr
    (x,) = expr.operands
    if x.dtype is DType.float16:
        bits = cast(bitcast(x, DType.uint16), DType.uint32)
        shifted = (bits & 0x7FFF) << 13
        finite = bitcast(bitcast(shifted, DType.float32) * 2.0**112, DType.uint32)
        magnitude = where(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite)
        return bitcast(magnitude | (bits & 0x8000) << 16, DType.float32)
    if expr.dtype is DType.float16:
        size, bits = abs(x), bitcast(abs(x), DType.uint32)
        tiny = bitcast(size + 0.5, DType.uint32) - 0x3F000000
        normal = bits - (112 << 23) + 0xFFF + (bits >> 13 & 1) >> 13
        magnitude = where(size < 2.0**-14, tiny, where(size < 65520.0, normal, 0x7C00))
        signed = where(is_nan(x), 0x7E00, magnitude) | bitcast(x, DType.uint32) >> 16 & 0x8000
        return bitcast(cast(signed, DType.uint16), DType.float16)
    return expr
