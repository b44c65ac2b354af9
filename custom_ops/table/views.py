"""The ops that only move elements. In a kernel they are index arithmetic."""

from collections.abc import Sequence
from functools import partial

from onnxfuse.custom_ops.body import Literal, UnsupportedError
from onnxfuse.custom_ops.dtypes import ALL
from onnxfuse.custom_ops.host.tables import Outside, RuleKind
from onnxfuse.custom_ops.table.definition import VIEWS, op
from onnxfuse.custom_ops.tensors import (
    Apply,
    Joined,
    Known,
    Strided,
    Tensor,
    broadcast,
    concatenate,
    items_of,
    known,
    literal,
    reshape,
    rule,
)

view = partial(op, table=VIEWS, dtypes=ALL)
Numbers = Sequence[int] | None
MOST_PARTS = 8
"""A kernel evaluates every part of a Concat for each element, and keeps one."""
_PAD_MODES = {
    "constant": Outside.NOTHING,
    "edge": Outside.EDGE,
    "reflect": Outside.REFLECT,
    "wrap": Outside.WRAP,
}


@view("Reshape", shape_inputs=(1,))
def reshape_(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return reshape(x, RuleKind.RESHAPE, items_of(shape), numbers=[allowzero])


@view("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshape(x, RuleKind.FLATTEN, numbers=[axis])


@view("Squeeze", shape_inputs=(1,))
def squeeze(x: Tensor, given: Tensor | None = None, *, axes: Numbers = None) -> Tensor:
    return reshape(x, RuleKind.SQUEEZE, items_of(given or axes))


@view("Unsqueeze", shape_inputs=(1,))
def unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: Sequence[int] = ()) -> Tensor:
    return reshape(x, RuleKind.UNSQUEEZE, items_of(given or axes))


@view("Expand", shape_inputs=(1,))
def expand(x: Tensor, shape: Tensor) -> Tensor:
    target = rule(RuleKind.BROADCAST, items_of(shape))
    return Apply(x.dtype, broadcast([x.shape, target]), lambda element: element, (x,))


@view("Transpose")
def transpose(x: Tensor, *, perm: Numbers = None) -> Tensor:
    forth, back = (
        rule(kind, x.shape, items_of(perm)) for kind in (RuleKind.TRANSPOSE, RuleKind.UNTRANSPOSE)
    )
    return Strided(x.dtype, forth, x, back)


@view("Slice", shape_inputs=(1, 2, 3, 4))
def slice_(
    x: Tensor,
    *bounds: Tensor | None,
    starts: Numbers = None,
    ends: Numbers = None,
    axes: Numbers = None,
) -> Tensor:
    lists = [items_of(given) for given in bounds or (starts, ends, axes)]
    if len(lists) < 2 or lists[0] is None or lists[1] is None:
        raise UnsupportedError("Slice has no bounds")
    return Strided(x.dtype, rule(RuleKind.SLICE, x.shape, *lists), x)


@view("Split", shape_inputs=(1,))
def split_(
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    axis: int = 0,
    split: Numbers = None,
    num_outputs: int | None = None,
    outputs: int,
) -> list[Tensor]:
    if num_outputs not in (None, outputs):
        raise UnsupportedError("Split has fewer outputs than parts")
    given = items_of(sizes or split)
    return [
        Strided(x.dtype, rule(RuleKind.SPLIT, x.shape, given, numbers=[axis, part, outputs]), x)
        for part in range(outputs)
    ]


@view("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    if len(parts) > MOST_PARTS:
        raise UnsupportedError(f"Concat has more than {MOST_PARTS} inputs")
    return concatenate(parts, axis)


@view("Pad", shape_inputs=(1, 3))
def pad(
    x: Tensor,
    amounts: Tensor | None = None,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> Tensor:
    if mode not in _PAD_MODES:
        raise UnsupportedError(f"Pad has no mode {mode!r}")
    lists = items_of(amounts or pads), items_of(axes)
    window = rule(RuleKind.PAD, x.shape, *lists, numbers=[_PAD_MODES[mode]])
    if mode != "constant":
        return Strided(x.dtype, window, x)
    return Joined(x.dtype, window, (x, fill or known(Literal(x.dtype, (), (value,)))), (window,))


@view("Gather", shape_inputs=(1,))
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if not isinstance(indices, Known) or not indices.value.items:
        raise UnsupportedError("Gather is fused only with constant indices")
    runs = _runs([int(index) for index in indices.value.items])
    if len(runs) > MOST_PARTS:
        raise UnsupportedError(f"Gather's indices form more than {MOST_PARTS} evenly spaced runs")
    parts = []
    for first, last, step in runs:
        end = last + (1 if step > 0 else -1)
        end = end if (end < 0) == (last < 0) else step << 40
        bounds = (literal([number]) for number in (first, end, axis, step))
        parts.append(
            Strided(x.dtype, rule(RuleKind.SLICE, x.shape, *bounds, numbers=[first, last]), x)
        )
    picked = parts[0] if len(parts) == 1 else concatenate(parts, axis)
    return reshape(picked, RuleKind.SPLICE, indices.shape, numbers=[axis])


def _runs(indices: Sequence[int]) -> list[tuple[int, int, int]]:
    """The first, last and step of each evenly spaced run of indices that share a sign."""
    runs: list[tuple[int, int, int]] = []
    for index in indices:
        first, last, step = runs[-1] if runs else (index, index, 1)
        if index != last and (index < 0) == (last < 0) and (first == last or index - last == step):
            runs[-1] = first, index, index - last
        else:
            runs.append((index, index, 1))
    return runs
