"""The contents of small tensors: constants, and integers computed from shapes.

Only ops whose result is exactly ONNX Runtime's are here. Those that move elements work on arrays
of numbers and of symbolic dimensions alike.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfuse.patterns.facts import views
from onnxfuse.patterns.facts.dims import Dim, Symbols, low, product
from onnxfuse.patterns.facts.info import (
    INDEX_TYPES,
    MAX_CONSTANT,
    MAX_ITEMS,
    Array,
    Info,
    Site,
    Unproven,
    integers,
    normalize,
    symbolic,
)
from onnxfuse.patterns.facts.shapes import shape_slice


def evaluate(site: Site, output: Info) -> Array | None:
    """The contents of a node's only output, whose type and shape are known."""
    op = site.node.op_type
    if op not in _EVALUATED or output.dtype is None or output.size > MAX_CONSTANT:
        return None
    if op not in _MOVES and not any(info and info.contents is not None for info in site.inputs):
        return None
    with np.errstate(all="ignore"):
        result = np.asarray(_MOVES[op](site) if op in _MOVES else _compute(site, output))
    result = result.reshape(integers(output.shape or ()))
    if result.dtype != object:
        return result.astype(output.dtype.numpy(), copy=False)
    return result if result.size <= MAX_ITEMS else None


def _data(site: Site, index: int = 0) -> Array:
    info = site.input(index)
    if info.array is None:
        return _objects(site, index)
    return info.array


def _objects(site: Site, index: int) -> Array:
    return symbolic(site.items(index), integers(site.shape(index)))


def _array(site: Site, index: int) -> Array:
    array = site.input(index).array
    if array is None:
        raise Unproven
    return array


def _slice(site: Site) -> Array:
    data = _data(site)
    for axis, *bounds in views.slice_bounds(site):
        indices = views.slice_range(data.shape[axis], *integers(bounds))
        data = data.take(np.array(indices, np.int64), axis)
    return data


def _gather(site: Site) -> Array:
    data = _data(site)
    return np.asarray(data.take(_array(site, 1), site.attribute("axis", 0)), data.dtype)


def _fill(site: Site) -> Array:
    value = site.attribute("value")
    return np.full(integers(site.items(0)), 0 if value is None else value.numpy().reshape(()))


def _reduce_prod(site: Site) -> Array:
    if len(site.shape()) != 1 or site.attribute("noop_with_empty_axes"):
        raise Unproven
    normalize(site.operand(1, "axes") or (), 1)
    return symbolic([product(site.items(0))], ())


def _cast(site: Site) -> Array:
    data, to = _data(site), ir.DataType(site.attribute("to"))
    if data.dtype == object:
        if to in INDEX_TYPES:
            return data
        if to == ir.DataType.BOOL and all(low(item) > 0 for item in data.flat):
            return np.ones(data.shape, bool)
        raise Unproven
    target = to.numpy()
    if not _is_plain(data.dtype) or not _is_plain(target):
        raise Unproven
    if data.dtype.kind == "f" and target.kind in "iu":
        limits, wide = np.iinfo(target), data.astype(np.float64)
        if not np.all((wide >= limits.min) & (wide < limits.max)):
            raise Unproven  # The result depends on the processor.
    # ONNX Runtime reaches float16 by way of float32.
    return (data.astype(np.float32) if target == np.float16 else data).astype(target)


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.type.__module__ == "numpy"


_MOVES: dict[str, Callable[[Site], Array]] = {
    **dict.fromkeys(["Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"], _data),
    "Cast": _cast,
    "Concat": lambda site: np.concatenate(
        [_data(site, index) for index in range(len(site.inputs))], site.attribute("axis")
    ),
    "ConstantOfShape": _fill,
    "Expand": lambda site: np.broadcast_to(
        _data(site), np.broadcast_shapes(_data(site).shape, integers(site.items(1)))
    ),
    "Gather": _gather,
    "Range": lambda site: np.arange(*(integers(site.items(index))[0] for index in range(3))),
    "ReduceProd": _reduce_prod,
    "Shape": lambda site: symbolic(shape_slice(site), (-1,)),
    "Size": lambda site: symbolic([product(site.shape())], ()),
    "Slice": _slice,
    "Tile": lambda site: np.tile(_data(site), integers(site.items(1))),
    "Transpose": lambda site: _data(site).transpose(site.attribute("perm")),
}


def _decide(true: bool, false: bool) -> int:
    if not (true or false):
        raise Unproven
    return int(true)


def _less(a: Dim, b: Dim) -> int:
    return _decide(low(b - a) > 0, low(a - b) >= 0)


def _remainder(symbols: Symbols, a: Dim, b: Dim) -> Dim:
    if low(a) < 0 or low(b) < 0:
        raise Unproven
    return a - symbols.divide(a, b) * b


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda symbols, *operands: function(*operands)


# Each op on arrays, and on single dimensions.
_ARITHMETIC: dict[str, tuple[Callable[..., Any] | None, Callable[..., Any] | None]] = {
    "Abs": (np.abs, lambda symbols, a: symbols.maximum(a, -a)),
    "Add": (np.add, _plain(operator.add)),
    "And": (np.logical_and, None),
    "Ceil": (np.ceil, None),
    "Div": (np.divide, Symbols.divide),
    "Equal": (np.equal, _plain(lambda a, b: _decide(a == b, low(a - b) > 0 or low(b - a) > 0))),
    "Floor": (np.floor, None),
    "Greater": (np.greater, _plain(lambda a, b: _less(b, a))),
    "GreaterOrEqual": (np.greater_equal, _plain(lambda a, b: 1 - _less(a, b))),
    "Less": (np.less, _plain(_less)),
    "LessOrEqual": (np.less_equal, _plain(lambda a, b: 1 - _less(b, a))),
    "Max": (np.maximum, Symbols.maximum),
    "Min": (np.minimum, Symbols.minimum),
    "Mod": (None, _remainder),
    "Mul": (np.multiply, _plain(operator.mul)),
    "Neg": (np.negative, _plain(operator.neg)),
    "Not": (np.logical_not, None),
    "Or": (np.logical_or, None),
    "Reciprocal": (np.reciprocal, None),
    "Sqrt": (np.sqrt, None),
    "Sub": (np.subtract, _plain(operator.sub)),
    "Where": (np.where, _plain(lambda condition, a, b: a if integers([condition])[0] else b)),
}
_EVALUATED = _MOVES.keys() | _ARITHMETIC.keys()


def _compute(site: Site, output: Info) -> Any:
    op, count = site.node.op_type, len(site.inputs)
    on_arrays, on_dims = _ARITHMETIC[op]
    if op in ("Max", "Min") and count != 2:
        raise Unproven
    arrays = [array for index in range(count) if (array := site.input(index).array) is not None]
    if on_arrays and len(arrays) == count and not (op == "Div" and arrays[0].dtype.kind != "f"):
        # ONNX Runtime rounds a chain of float16 ops once, at its end.
        if not all(_is_plain(array.dtype) and array.dtype != np.float16 for array in arrays):
            raise Unproven
        return on_arrays(*arrays)
    if on_dims is None or output.size > MAX_ITEMS or site.input(count - 1).dtype not in INDEX_TYPES:
        raise Unproven
    function = np.frompyfunc(functools.partial(on_dims, site.symbols), count, 1)
    return np.asarray(function(*(_objects(site, index) for index in range(count))), object)
