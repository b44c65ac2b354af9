"""The part of an array call that follows from types, shapes and strides, worked out once."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxfuse.custom_ops.arrays import ArrayKernel, Launch
from onnxfuse.custom_ops.body import Body, UnsupportedError
from onnxfuse.custom_ops.cuda.gpus import these_gpus
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.target import Target

type Shape = tuple[int, ...]
type Spelling = Callable[..., Body]
"""Makes a body from the operands' one type, their count and any settings."""
type ShapeRule = Callable[[list[Shape], Any], tuple[list[Shape], Shape]]
"""From the inputs' shapes and an axis: those shapes with any 1s appended, and the result's."""
type Recipe = tuple[Spelling, tuple[Hashable, ...], ShapeRule, int | None]
"""What to compute: a spelling and its settings, and a shape rule and its axis."""


class _Layout(NamedTuple):
    device: int | None
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape

    @property
    def place(self) -> str:
        return "the CPU" if self.device is None else f"GPU {self.device}"

    @property
    def reach(self) -> tuple[int, int]:
        """Where the lowest byte is and where the highest ends, counted from the first element."""
        ends = [stride * (size - 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(e, 0) for e in ends), sum(max(e, 0) for e in ends) + self.dtype.itemsize

    @property
    def may_repeat(self) -> bool:
        """Whether two positions might share an element."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return 0 not in self.shape
            reach += stride * (size - 1)
        return False


@dataclass(frozen=True)
class Plan:
    """A checked call, which lacks only its addresses."""

    recipe: Recipe
    input_count: int
    device: int | None
    dtype: np.dtype[Any]
    shape: Shape
    launch: Launch
    is_regular: bool
    """Whether all strides are whole elements, and the result's elements are distinct."""
    overlaps: tuple[tuple[int, int, int, bool], ...]
    """An input's position, the distances from `out` between which it overlaps that, and whether at
    distance 0 it is `out`, element for element."""

    def accepts(self, addresses: Sequence[int]) -> bool:
        """Whether the kernel can run on arrays at these addresses as they are."""
        for position, low, high, is_alike in self.overlaps:
            distance = addresses[position] - addresses[-1]
            if low < distance < high and (distance or not is_alike):
                return False
        return self.is_regular and are_multiples(addresses, self.dtype.itemsize)


def are_multiples(numbers: Iterable[int], power_of_two: int) -> bool:
    """Whether `power_of_two` divides them all."""
    return not functools.reduce(operator.or_, numbers, 0) % power_of_two


@functools.lru_cache(maxsize=1024)
def plan_call(recipe: Recipe, input_count: int, *described: tuple[Any, ...]) -> Plan:
    """Takes the device, type, shape and strides of each input, and of `out` if there is one."""
    spelling, settings, shape_rule, axis = recipe
    layouts = [_Layout(*fields) for fields in described]
    first, has_out = layouts[0], len(layouts) > input_count
    for position, layout in enumerate(layouts):
        if layout.device != first.device:
            raise ValueError(
                f"the arrays are on different devices: {first.place} and {layout.place}"
            )
        if layout.dtype != first.dtype:
            role = "out" if position == input_count else "an operand"
            raise TypeError(f"{role} is {layout.dtype}, but the first operand is {first.dtype}")
    shapes, shape = shape_rule([layout.shape for layout in layouts[:input_count]], axis)
    inputs = [_extended(*pair, shape) for pair in zip(layouts, shapes, strict=False)]
    dense = tuple(first.dtype.itemsize * math.prod(shape[n + 1 :]) for n in range(len(shape)))
    out = layouts[-1] if has_out else first._replace(shape=shape, strides=dense)
    if out.shape != shape:
        raise ValueError(f"out has the shape {out.shape}, but the result has {shape}")
    if out.may_repeat and any(n > 1 and not s for n, s in zip(shape, out.strides, strict=True)):
        raise ValueError("out is a broadcast view, so its elements share memory")
    kernel = _kernel(spelling, first.dtype, input_count, settings, first.device is not None)
    strides = [stride for layout in layouts for stride in layout.strides]
    return Plan(
        recipe,
        input_count,
        first.device,
        first.dtype,
        shape,
        kernel.bind([(layout.shape, layout.strides) for layout in (*inputs, out)]),
        is_regular=are_multiples(strides, first.dtype.itemsize) and not out.may_repeat,
        overlaps=tuple(
            (position, out.reach[0] - x.reach[1], out.reach[1] - x.reach[0], x == out)
            for position, x in enumerate(inputs if has_out else ())
        ),
    )


def _extended(layout: _Layout, shape: Shape, result: Shape) -> _Layout:
    pairs = zip(reversed(shape), reversed(result), strict=False)
    if len(shape) > len(result) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(f"the shape {shape} does not broadcast to {result}")
    padding = (0,) * (len(shape) - len(layout.shape))
    return layout._replace(shape=shape, strides=layout.strides + padding)


@functools.cache
def _kernel(
    spelling: Spelling, dtype: np.dtype[Any], count: int, settings: tuple[Any, ...], on_gpu: bool
) -> ArrayKernel:
    if not dtype.isnative or dtype.name not in DType.__members__:
        raise TypeError(f"arrays of {dtype} are not supported")
    try:
        body = spelling(DType[dtype.name], count, *settings)
        return ArrayKernel(body, Target(these_gpus() if on_gpu else None))
    except UnsupportedError as error:
        raise TypeError(str(error)) from None
