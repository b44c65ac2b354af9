"""Tensors that are only described: each is a function of its index, with a rule for its shape."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from onnxfuse.custom_ops import expr
from onnxfuse.custom_ops.body import Literal, Role, UnsupportedError
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.expr import Expr
from onnxfuse.custom_ops.host.tables import RuleKind

type Shape = Expr
"""A list of integers that is known at run time, as an expression of `RuleKind`s."""
ABSENT: Shape = expr.make("absent", DType.int64)


def rule(kind: RuleKind, *operands: Shape | None, numbers: Iterable[int] = ()) -> Shape:
    """The result of a rule."""
    given = (ABSENT if operand is None else operand for operand in operands)
    return expr.make("rule", DType.int64, *given, detail=(kind, tuple(map(int, numbers))))


def parts_of(shape: Shape) -> tuple[RuleKind, tuple[int, ...]]:
    """A rule's kind and numbers."""
    return shape.detail  # type: ignore[return-value]


def literal(items: Iterable[int]) -> Shape:
    """A list that is known now."""
    return rule(RuleKind.LITERAL, numbers=items)


def sources_of(shape: Shape) -> tuple[Shape, ...]:
    """The shapes that `shape` is the broadcast of."""
    return shape.operands if parts_of(shape)[0] is RuleKind.BROADCAST else (shape,)


def is_reduced(shape: Shape) -> bool:
    """Whether `shape` is a reduction's."""
    return parts_of(shape)[0] is RuleKind.REDUCE


def trailing_axes(rows: Shape, rank: int | None) -> int | None:
    """How many axes a reduction takes from a tensor of some rank, if they are surely its last."""
    listed, (first,) = rows.operands[1], parts_of(rows)[1]
    if listed is ABSENT:
        return -first if first < 0 else None if rank is None else rank - first
    axes = [
        axis - rank if rank is not None and 0 <= axis < rank else axis
        for axis in parts_of(listed)[1]
    ]
    return len(axes) if sorted(axes) == list(range(-len(axes), 0)) else None


def _are_items(shape: Shape) -> bool:
    """Whether a list may hold what no shape can, until a broadcast has checked it."""
    return RuleKind.ITEMS_OF <= parts_of(shape)[0] <= RuleKind.MULTIPLY


def broadcast(shapes: Iterable[Shape]) -> Shape:
    """The broadcast of shapes, naming none that certainly adds nothing."""
    sources = dict.fromkeys(source for shape in shapes for source in sources_of(shape))
    needed = [
        source
        for source in sources
        if source is not literal(())
        and not (is_reduced(source) and all(s in sources for s in sources_of(source.operands[0])))
    ]
    if len(needed) == 1 and not _are_items(needed[0]):
        return needed[0]
    return rule(RuleKind.BROADCAST, *needed) if needed else literal(())


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a region."""

    dtype: DType
    shape: Shape


@dataclass(frozen=True, eq=False)
class Input(Tensor):
    """One of the region's inputs."""

    number: int
    role: Role


@dataclass(frozen=True, eq=False)
class Known(Tensor):
    """A constant in the region's body."""

    value: Literal


@dataclass(frozen=True, eq=False)
class Listed(Tensor):
    """Integers that the host function works out. `shape` is the list itself."""


@dataclass(frozen=True, eq=False)
class Apply(Tensor):
    """A formula of the elements that broadcast to each index."""

    formula: Callable[..., Expr]
    operands: tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Reshaped(Tensor):
    """The same elements in the same order."""

    source: Tensor


@dataclass(frozen=True, eq=False)
class Strided(Tensor):
    """Elements of `source`, at the strides of this tensor's rule."""

    source: Tensor
    inverse: Shape | None = None
    """If every element is used once, the rule that says where each goes."""


@dataclass(frozen=True, eq=False)
class Joined(Tensor):
    """Each part seen through its window; where no window is, the last part."""

    parts: tuple[Tensor, ...]
    windows: tuple[Shape, ...]
    places: tuple[Shape, ...] = ()
    """If the parts fill the tensor, the rules that say where each goes."""


@dataclass(frozen=True)
class Reduction:
    """How the elements of a row are combined, in any order."""

    start: float
    combine: Callable[[Expr, Expr], Expr]


@dataclass(frozen=True, eq=False)
class Reduced(Tensor):
    """One value for each row of `source`."""

    reduction: Reduction
    source: Tensor
    is_mean: bool = False


@dataclass(frozen=True, eq=False)
class Product(Tensor):
    """The rows of the region's first input, times its second."""


SUM = Reduction(0.0, Expr.__add__)


def items_of(given: Tensor | Sequence[int] | None) -> Shape | None:
    """An input or attribute that holds a shape, axes or bounds."""
    match given:
        case None:
            return None
        case Known() if given.dtype in (DType.int32, DType.int64):
            return literal(map(int, given.value.items))
        case Input(role=Role.HOST, dtype=DType.int32 | DType.int64):
            return rule(RuleKind.ITEMS_OF, numbers=[given.number])
        case Listed():
            return given.shape
        case Tensor():
            raise UnsupportedError("a shape is computed inside the region")
    return literal(given)


def known(value: Literal) -> Known:
    """A constant tensor."""
    if len(value.items) != math.prod(value.shape):
        raise UnsupportedError("a constant does not fill its shape")
    return Known(value.dtype, literal(value.shape), value)


def apply(formula: Callable[..., Expr], *operands: Tensor, dtype: DType | None = None) -> Apply:
    """An elementwise result, of the first operand's type unless another is given."""
    shape = broadcast(operand.shape for operand in operands)
    return Apply(dtype or operands[0].dtype, shape, formula, operands)


def reshape(
    x: Tensor, kind: RuleKind, *operands: Shape | None, numbers: Iterable[int] = ()
) -> Tensor:
    """`x` in the shape that a rule makes of its own."""
    return Reshaped(x.dtype, rule(kind, x.shape, *operands, numbers=numbers), x)


def along(vector: Tensor, shape: Shape, axis: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of `shape`."""
    return reshape(vector, RuleKind.ALIGN, shape, numbers=[axis])


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Parts, one after another along an axis."""
    if len({part.dtype for part in parts}) != 1:
        raise UnsupportedError("Concat's inputs differ in type")
    shapes = [part.shape for part in parts]
    total = rule(RuleKind.CONCAT, *shapes, numbers=[axis])
    windows, places = (
        tuple(
            rule(kind, total, *so_far, numbers=[axis])
            for so_far in itertools.accumulate([s] for s in shapes)
        )
        for kind in (RuleKind.WINDOW, RuleKind.PLACE)
    )
    return Joined(parts[0].dtype, total, tuple(parts), windows, places)
