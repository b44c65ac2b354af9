"""Gets users' arrays, however they lie in memory, into a state that a kernel can run on."""

import sys
from typing import Any

import numpy as np

from onnxfuse.ops.array_plans import Plan, Recipe, are_multiples, plan_call

type Array = Any
"""A NumPy or CuPy array or, as an argument, anything that supports DLPack."""

_NUMBERS = (int, float, np.generic)
_DLPACK_CUDA = (2, 13)  # device memory and managed memory


def adopt(value: Any) -> Array:
    """`value` as a NumPy or CuPy array, on the same memory if it has any."""
    kind = type(value)
    if kind is np.ndarray or kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        return value
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if value.__dlpack_device__()[0] not in _DLPACK_CUDA:
        return np.from_dlpack(value)
    import cupy

    return cupy.from_dlpack(value)


def adopt_like(value: Any, model: Array) -> Array:
    """`adopt`, except that a plain number takes the type and device of `model`."""
    if not isinstance(value, _NUMBERS):
        return adopt(value)
    number = value.item() if isinstance(value, np.generic) else value
    if model.dtype.kind in "biu" and not np.can_cast(
        np.result_type(model.dtype, number), model.dtype
    ):
        raise TypeError(f"{number!r} cannot be combined with an array of {model.dtype}")
    array = np.asarray(number, model.dtype)
    if type(model) is np.ndarray:
        return array
    with model.device:
        return sys.modules["cupy"].full((), array.item(), model.dtype)


def adopt_pair(x: Any, y: Any) -> tuple[Array, Array]:
    """Two operands, of which either may be a plain number."""
    if isinstance(x, _NUMBERS) and not isinstance(y, _NUMBERS):
        y = adopt(y)
        return adopt_like(x, y), y
    x = adopt(x)
    return x, adopt_like(y, x)


def run(recipe: Recipe, inputs: list[Array], out: Array | None) -> Array:
    """Runs a kernel whose result has the inputs' type, and returns the result."""
    arrays = inputs if out is None else [*inputs, _writable(out)]
    layouts = [
        (None if type(a) is np.ndarray else a.data.device_id, a.dtype, a.shape, a.strides)
        for a in arrays
    ]
    plan = plan_call(recipe, len(inputs), *layouts)
    if plan.device is None:
        result = _launch(np, plan, arrays, 0)
    else:
        cupy = sys.modules["cupy"]
        previous = cupy.cuda.runtime.getDevice()
        cupy.cuda.runtime.setDevice(plan.device)  # which also gives a new thread its context
        try:
            result = _launch(cupy, plan, arrays, cupy.cuda.get_current_stream(plan.device).ptr)
        finally:
            if previous != plan.device:
                cupy.cuda.runtime.setDevice(previous)
    return result if out is None else out


def _writable(out: Any) -> Array:
    if not hasattr(out, "__dlpack__"):
        raise TypeError(f"out must be an array, not {type(out).__name__}")
    array = adopt(out)
    if type(array) is np.ndarray and not array.flags.writeable:
        raise ValueError("out is read-only")
    return array


def _launch(library: Any, plan: Plan, arrays: list[Array], stream: int) -> Array:
    has_out = len(arrays) > plan.input_count
    if not has_out:
        arrays = [*arrays, library.empty(plan.shape, plan.dtype)]
    addresses = [a.ctypes.data if library is np else a.data.ptr for a in arrays]
    if plan.accepts(addresses):
        plan.launch(addresses, plan.device or 0, stream)
        return arrays[-1]
    inputs = [
        a if _is_aligned(a) else _copy(a, library.empty(a.shape, a.dtype)) for a in arrays[:-1]
    ]
    result = run(plan.recipe, inputs, None)
    return _copy(result, arrays[-1]) if has_out else result


def _is_aligned(array: Array) -> bool:
    address = array.ctypes.data if type(array) is np.ndarray else array.data.ptr
    return are_multiples((address, *array.strides), array.itemsize)


def _copy(source: Array, destination: Array) -> Array:
    if type(source) is np.ndarray or (_is_aligned(source) and _is_aligned(destination)):
        destination[...] = source
    else:  # a GPU faults on a misaligned element, so these go byte by byte
        view = sys.modules["cupy"].ndarray
        into, out_of = (
            view((*a.shape, a.itemsize), np.uint8, a.data, (*a.strides, 1))
            for a in (destination, source)
        )
        into[...] = out_of
    return destination
