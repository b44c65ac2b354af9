"""Whether two results agree: same shape, type and places of NaN and Inf, and close numbers."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

# A few roundings of each type. Every other type is compared exactly.
_TOLERANCES = {"bfloat16": 1.6e-2, "float16": 2e-3, "float32": 1e-5, "float64": 1e-12}


@dataclass(frozen=True)
class Comparison:
    """The outcome of `compare`.

    Attributes:
        problem: How the results disagree, in words, or None if they agree.
        error: The largest difference between two finite elements. Infinite if the types or the
            shapes differ.
    """

    problem: str | None
    error: float = 0.0


def tolerance(dtype: DTypeLike) -> float:
    """The relative error that rounding explains in `dtype`; 0 for exact types."""
    return _TOLERANCES.get(np.dtype(dtype).name, 0.0)


def compare(
    actual: NDArray[Any],
    expected: NDArray[Any],
    *,
    rtol: float | None = None,
    atol: ArrayLike | None = None,
) -> Comparison:
    """Require `|actual - expected| <= atol + rtol * |expected|` of every element.

    Both bounds default to the type's `tolerance`, and `atol` may differ by element. NaN and Inf
    must be in the same places, except where `atol` is infinite. The sign of a zero is ignored.
    """
    if actual.dtype != expected.dtype:
        return Comparison(f"has the type {actual.dtype}, not {expected.dtype}", math.inf)
    if actual.shape != expected.shape:
        problem = f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        return Comparison(problem, math.inf)
    if np.array_equal(actual, expected):
        return Comparison(None)
    default = tolerance(expected.dtype)
    allowed = np.asarray(default if atol is None else atol, np.float64)
    if relative := default if rtol is None else rtol:
        allowed = allowed + relative * magnitudes(expected)
    gaps = distances(actual, expected)
    error = float(gaps.max(where=np.isfinite(gaps), initial=0))
    wrong = gaps > allowed
    if not wrong.any():
        return Comparison(None, error)
    worst = np.unravel_index(np.where(wrong, gaps, 0).argmax(), gaps.shape)
    return Comparison(
        f"differs in {wrong.sum():,} of {wrong.size:,} elements: at {list(map(int, worst))} "
        f"it is {actual[worst]!s}, not {expected[worst]!s}",
        error,
    )


def magnitudes(array: NDArray[Any]) -> NDArray[np.float64]:
    """Absolute values, with 0 for NaN and Inf."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.where(np.isfinite(array), np.abs(array.astype(np.float64)), 0))


def distances(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.float64]:
    """How far apart each pair of elements is: 0 for two NaNs, and Inf for a NaN and a number."""
    if first.dtype.kind in "OSUb":
        return np.asarray(np.where(first == second, 0, np.inf), np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        if first.dtype.kind in "iu":
            # Subtract first: float64 cannot tell neighbours above 2**53 apart.
            larger, smaller = np.maximum(first, second), np.minimum(first, second)
            return np.asarray(larger.astype(np.uint64) - smaller.astype(np.uint64), np.float64)
        gaps = np.abs(first.astype(np.float64) - second.astype(np.float64))
        same = (first == second) | (np.isnan(first) & np.isnan(second))
        return np.asarray(np.where(same, 0, np.where(np.isnan(gaps), np.inf, gaps)))
