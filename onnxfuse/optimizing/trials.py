"""Seeded inputs on which to try a region's kernel."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxfuse.custom_ops.body import Role
from onnxfuse.custom_ops.dtypes import FLOATS, DType
from onnxfuse.patterns.editing import attribute
from onnxfuse.patterns.facts import Dim, Facts, dims
from onnxfuse.patterns.steps import Source

type Arrays = list[NDArray[Any]]
type _Resizing = Callable[[Dim, int], int]
"""The size for a dimension, given how far its axis is from the last."""
LARGEST_TRIAL = 1 << 22
"""Elements in all. Only a view with large fixed sizes has no smaller shapes that fit it."""
_SMALL_DIMS = (37, 5, 3, 2, 2, 2)
"""From the last axis back. 37 is some whole vectors and a tail."""
_ROOMY = 24
"""Enough for most constant indices and bounds, and it has many divisors."""
_MILD = (0.0, -0.0, 1.0, -1.0, 0.5, 1e-20, 30.0, -30.0)
_EXTREME = (math.nan, math.inf, -math.inf, 1e-45, -1e-39, 6e-8, 100.0, -100.0, 6e4, 3e38, -3e38)


def trials(
    inputs: Sequence[Source],
    facts: Facts,
    *,
    results: Sequence[ir.Value] = (),
    extremes: bool = True,
    as_proven: bool = False,
    most: float = LARGEST_TRIAL,
) -> Iterator[list[Arrays]]:
    """For each of a few sets of shapes, smallest first: ordinary inputs, and special ones.

    A region may reject some of the sets. Half-precision values come as float32. A set is left
    out if its inputs exceed `most` elements, or one of the `results` far exceeds that. With
    `as_proven`, only unknowns change size, so that dimensions stay related as the facts say.
    """
    known = [dim for value, _ in inputs for dim in facts.shape(value) or ()]
    sizes = sorted(set(map(dims.example, known)) - {1})
    small = {size: _SMALL_DIMS[1 + n % 2] for n, size in enumerate(sizes)}
    varying = {dims.example(dim) for dim in known if not isinstance(dim, int)} - {1}
    has_shapes = any(operand.role is Role.HOST for _, operand in inputs)
    loose: list[_Resizing] = [
        lambda dim, back: (
            _SMALL_DIMS[back] if dims.example(dim) != 1 and back < len(_SMALL_DIMS) else 1
        ),
        lambda dim, _: small[size] if (size := dims.example(dim)) in varying else size,
        lambda dim, _: small.get(size := dims.example(dim), size),
    ]
    proven: list[_Resizing] = [
        lambda dim, _: dims.example(dim, lambda size: small.get(size, min(size, 4))),
        lambda dim, _: dims.example(dim),
        lambda dim, _: dims.example(dim, lambda _: _ROOMY),
        lambda dim, _: dims.example(dim, lambda _: 1),
    ]
    # A decoder's mask has to cover its cache and its new tokens together.
    cut = {dim for v, _ in inputs if _is_sliced(v) for dim in (facts.shape(v) or ())[-1:]}
    if cut := {dim for dim in cut if not isinstance(dim, int)}:
        proven += [functools.partial(_doubled, cut, resize) for resize in proven]
    for resize in proven if as_proven else loose[has_shapes:] + proven:
        shapes = [_shape(value, facts, resize) for value, _ in inputs]
        made = (math.prod(_shape(value, facts, resize)) for value in results)
        if sum(map(math.prod, shapes)) <= most and max(made, default=0) <= 4 * most:
            rng = np.random.default_rng(0)
            yield [
                [
                    _draw(source, shape, facts, resize, rng, special)
                    for source, shape in zip(inputs, shapes, strict=True)
                ]
                for special in ((), _MILD + _EXTREME * extremes)
            ]


def product_trials(dtype: DType) -> Iterator[list[Arrays]]:
    """Operands for a few rows and for many, with uneven tiles, chunks and strips."""
    rng, depth = np.random.default_rng(0), 301

    def draw(*shape: int) -> NDArray[Any]:
        return (rng.standard_normal(shape) / 4).astype(dtype.name).astype(dtype.widened.name)

    yield [[draw(rows, depth), draw(depth, 150)] for rows in (3, 17)]


def _is_sliced(value: ir.Value) -> bool:
    forms = [value]
    for form in forms:
        users = [user for user, position in form.uses() if position == 0]
        if any(user.op_type == "Slice" for user in users):
            return True
        forms += [user.outputs[0] for user in users if user.op_type in ("Cast", "Reshape")]
    return False


def _doubled(chosen: Collection[Dim], resize: _Resizing, dim: Dim, back: int) -> int:
    return resize(dim, back) * (2 if dim in chosen else 1)


def _shape(value: ir.Value, facts: Facts, resize: _Resizing) -> tuple[int, ...]:
    shape = facts.shape(value)
    shape = _SMALL_DIMS[1::-1] if shape is None else shape
    sizes = (resize(dim, len(shape) - 1 - axis) for axis, dim in enumerate(shape))
    return tuple(max(size, int(dim != 0)) for size, dim in zip(sizes, shape, strict=True))


def _draw(
    source: Source,
    shape: tuple[int, ...],
    facts: Facts,
    resize: _Resizing,
    rng: np.random.Generator,
    special: Sequence[float],
) -> NDArray[Any]:
    value, operand = source
    dtype = operand.dtype
    if operand.role is Role.HOST:
        return np.array([resize(item, 0) for item in _items(value, facts)], dtype.name)
    if operand.role is Role.SCALAR and (known := facts.constant(value)) is not None:
        return known.astype(dtype.widened.name)
    if dtype is DType.bool:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in FLOATS:
        values = rng.standard_normal(shape) * 2
        # A weight that is never negative may be a variance or a scale, which must not be.
        known = facts.constant(value)
        values = abs(values) + 0.01 if known is not None and (known > 0).all() else values
        edges: Sequence[float] = special
    else:
        limits = np.iinfo(dtype.name)
        values = rng.integers(max(limits.min, -100), 100, shape).astype(dtype.name)
        edges = [limits.min, limits.max, 0, 1] if special else []
    if edges and not facts.is_constant(value):
        picked = rng.choice(np.array(edges, np.asarray(values).dtype), shape)
        values = np.where(rng.random(shape) < 0.3, picked, values)
    with np.errstate(over="ignore"):
        stored = np.asarray(values).astype(onnx.helper.tensor_dtype_to_np_dtype(dtype))
    return stored.astype(dtype.widened.name)


def _items(value: ir.Value, facts: Facts) -> Sequence[Dim]:
    """Plausible contents of a shape operand."""
    if (items := facts.items(value)) is not None:
        return items
    user, position = next(iter(value.uses()))
    shape = facts.shape(user.inputs[0]) or _SMALL_DIMS[1::-1]
    usual = {"Pad": 2 * len(shape), "Reshape": len(shape)}.get(user.op_type, len(user.outputs))
    count = int(size) if (size := facts.size(value)) < math.inf else usual
    if user.op_type == "Expand":
        return [1] * count
    if user.op_type == "Reshape":  # keeps the last dimensions, on which a bias may depend
        padded = (*[1] * count, *shape)
        return [-1, *padded[len(padded) - count + 1 :]][:count]
    if user.op_type == "Split" and facts.shape(user.inputs[0]):
        return [1] * (count - 1) + [shape[attribute(user, "axis", 0)] - count + 1]
    # A Slice from 0 to the end with step 1, or a Pad by nothing.
    return [{2: 2**31 - 1, 4: 1}.get(position, 0)] * count
