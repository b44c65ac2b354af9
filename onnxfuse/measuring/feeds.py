"""Inputs to run a model on: the user's, checked, or plausible ones read off its graph."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from onnxfuse.errors import InputError

type Feeds = dict[str, NDArray[Any]]
type Inputs = str | os.PathLike[str] | Mapping[str, ArrayLike]
type Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class _Guess:
    """Sizes for the dynamic axes of sequences, images, and key-value caches."""

    length: int
    side: int
    past: int


# A graph seldom declares what sizes it needs. The later guesses suit decoders that start from an
# empty cache, speech models that want thousands of frames, and decoders that take one token.
_GUESSES = [_Guess(32, 224, 8), _Guess(32, 256, 0), _Guess(3000, 384, 0), _Guess(1, 512, 8)]

_CARRIERS = {"Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze"}
_CARRIERS |= {"Transpose", "Unsqueeze", "Where"}
_SHAPE_KEEPERS = {
    "Add",
    "Cast",
    "DequantizeLinear",
    "Div",
    "Identity",
    "Mul",
    "QuantizeLinear",
    "Sub",
}


def candidates(model: ir.Model, inputs: Inputs | None, shapes: Shapes | None) -> Iterator[Feeds]:
    """`inputs` after checking them, or else generated inputs, the likeliest to run first.

    `shapes` maps an input's name to its shape, or a dimension's name to one size. Other dynamic
    axes are 1 for a batch, what the first weights need for channels, 224 for an image's sides, 8
    for a key-value cache and 32 for the rest. Indices stay inside the table they look up, masks
    are ones, lengths and positions match the sequence, and floats of up to four elements (speeds,
    scales) are near 1. Other floats are standard normal. Values are the same every time.

    Raises:
        InputError: `inputs` or `shapes` do not fit the model.
    """
    if inputs is not None:
        if shapes:
            raise InputError("give inputs or shapes, not both: the inputs have their own shapes")
        yield _checked(model, inputs)
        return
    seen = []
    for guess in _GUESSES:
        chosen = _choose_shapes(model, shapes or {}, guess)
        if chosen not in seen:
            seen.append(chosen)
            yield _generate(chosen)


def required(model: ir.Model) -> dict[str, ir.Value]:
    """The inputs that have no default."""
    return {str(value.name): value for value in model.graph.inputs if not value.is_initializer()}


def describe(shapes: Shapes) -> str:
    """Shapes in the form that `--shape` takes."""
    return " ".join(f"{name}={','.join(map(str, shape))}" for name, shape in shapes.items())


def _checked(model: ir.Model, inputs: Inputs) -> Feeds:
    origin = "the inputs" if isinstance(inputs, Mapping) else os.fspath(inputs)
    given = inputs if isinstance(inputs, Mapping) else _read(origin)
    feeds = {name: np.asarray(array) for name, array in given.items()}
    declared = {value.name: value for value in model.graph.inputs}
    needed = required(model)
    if feeds.keys() - declared.keys() or needed.keys() - feeds.keys():
        raise InputError(f"{origin}: has {list(feeds)}, but the model takes {list(needed)}")
    for name, array in feeds.items():
        value = declared[name]
        _check_shape(value, array.shape, origin)
        if value.dtype == ir.DataType.STRING and array.dtype.kind in "OSU":
            feeds[name] = array.astype(str).astype(object)
        elif value.dtype and array.dtype != value.dtype.numpy():
            raise InputError(
                f"{origin}: {name!r} is {array.dtype}, but the model takes {value.dtype.numpy()}"
            )
    return feeds


def _read(path: str) -> Feeds:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: is not an .npz file of named arrays: {error}") from error


def _fixed(dim: object) -> int | None:
    return dim if isinstance(dim, int) and dim >= 0 else None


def _symbol(dim: object) -> str:
    """A dimension's name. Some exporters call every dynamic dimension "?" or "None"."""
    name = dim.value if isinstance(dim, ir.SymbolicDim) else None
    return "" if name in (None, "?", "None", "-1") else str(name)


def _check_shape(value: ir.Value, shape: Sequence[int], origin: str) -> None:
    declared = list(shape if value.shape is None else value.shape)
    fits = all(_fixed(dim) in (None, size) for dim, size in zip(declared, shape, strict=False))
    if len(declared) != len(shape) or not fits or min(shape, default=0) < 0:
        raise InputError(
            f"{origin}: {value.name!r} has the shape {list(shape)}, "
            f"but the model takes [{', '.join(map(str, declared))}]"
        )


def _named(value: ir.Value, pattern: str) -> bool:
    return bool(re.search(pattern, str(value.name), re.IGNORECASE))


def _is_cache(value: ir.Value) -> bool:
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    return is_float and _named(value, "past|cache") and not _named(value, "encoder|cross")


def _choose_shapes(model: ir.Model, given: Shapes, guess: _Guess) -> dict[ir.Value, list[int]]:
    inputs = required(model)
    symbols = {_symbol(dim) for value in inputs.values() for dim in value.shape or ()} - {""}
    sizes: dict[str, int] = {}
    for name, shape in given.items():
        if name in inputs:
            _check_shape(inputs[name], shape, "the shapes")
            sizes |= zip(map(_symbol, inputs[name].shape or ()), shape, strict=False)
        elif name in symbols and len(shape) == 1 and shape[0] >= 0:
            sizes[name] = shape[0]
        else:
            raise InputError(
                f"the shapes: {describe({name: shape})} fits none of the inputs {list(inputs)} "
                f"or dimensions {sorted(symbols)}"
            )
    sizes.pop("", None)
    pinned = set(sizes)

    chosen = {}
    for name, value in inputs.items():
        dims = list([None, None] if value.shape is None else value.shape)
        shape = []
        for axis, dim in enumerate(dims):
            size = _fixed(dim)
            if size is None:
                size = _default_size(value, dim, axis, len(dims), guess)
            shape.append(sizes.setdefault(_symbol(dim), size) if _symbol(dim) else size)
        chosen[value] = list(given.get(name, shape))

    # A decoder's mask covers the cache and the new tokens, whatever its axis is called.
    if any(map(_is_cache, chosen)):
        length, past = _sequence(chosen)
        for value, sized in chosen.items():
            last = value.shape[-1] if value.shape else 0
            free = _fixed(last) is None and value.name not in given
            if free and _named(value, "^(?!.*encoder).*mask"):
                own_axis = _symbol(last) in pinned and sized[-1] != length
                sized[-1] = sized[-1] if own_axis else past + length
    return chosen


def _default_size(value: ir.Value, dim: object, axis: int, rank: int, guess: _Guess) -> int:
    symbol = _symbol(dim).lower()
    if "batch" in symbol:
        return 1
    if size := _size_from_weights(value, axis, rank):
        return size
    if _is_cache(value) and axis > 0:
        return guess.past
    if axis == 0 and not re.search("seq|time|frame|sample|len", symbol):
        return 1 if rank > 1 or _named(value, "len") else guess.length
    if rank == 4 and not _named(value, "past|cache|mask"):
        return 3 if "channel" in symbol or (axis == 1 and not symbol) else guess.side
    return guess.length


def _readers(value: ir.Value, through: set[str]) -> Iterator[tuple[ir.Node, int]]:
    """The uses of `value`, and of what the ops in `through` make of it."""
    pending, seen = [value], {value}
    for current in pending:
        for node, index in current.uses():
            yield node, index
            if node.op_type in through and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])


def _weight_shape(node: ir.Node, index: int) -> Sequence[int]:
    weight = node.inputs[index] if index < len(node.inputs) else None
    while weight and (source := weight.producer()) and source.op_type in _SHAPE_KEEPERS:
        weight = source.inputs[0]
    tensor = ir.convenience.get_const_tensor(weight) if weight else None
    return () if tensor is None else tensor.shape.numpy()


def _size_from_weights(value: ir.Value, axis: int, rank: int) -> int | None:
    for node, index in _readers(value, _SHAPE_KEEPERS):
        if len(weight := _weight_shape(node, 1)) < 2 or index != 0:
            continue
        if node.op_type == "Conv" and axis == 1 and len(weight) == rank:
            return weight[1] * int(node.attributes.get_int("group", 1))
        if node.op_type in ("MatMul", "Gemm") and axis == rank - 1:
            return weight[-1 if node.attributes.get_int("transB", 0) else -2]
    return None


def _table_size(value: ir.Value) -> int | None:
    """The number of rows in the smallest table that `value` indexes."""
    sizes = [
        table[node.attributes.get_int("axis", 0)]
        for node, index in _readers(value, _CARRIERS)
        if node.op_type in ("Gather", "GatherBlockQuantized") and index == 1
        if (table := _weight_shape(node, 0))
    ]
    return min(sizes, default=None)


def _sequence(shapes: Mapping[ir.Value, list[int]]) -> tuple[int, int]:
    """The length of the main input's sequence, and of the key-value cache before it."""
    lengths, pasts = [], []
    for value, shape in shapes.items():
        axes = [axis for axis, dim in enumerate(value.shape or ()) if _fixed(dim) is None]
        if _is_cache(value):
            pasts += [shape[axis] for axis in axes[-1:] if axis > 0]
        elif len(shape) > 1 and not _named(value, "mask|encoder"):
            lengths.append(shape[axes[-1] if axes and axes[-1] > 0 else 1])
    return next(iter(lengths), 1), next(iter(pasts), 0)


def _generate(shapes: Mapping[ir.Value, list[int]]) -> Feeds:
    length, past = _sequence(shapes)
    feeds = {}
    for seed, (value, shape) in enumerate(shapes.items()):
        if not isinstance(value.type, ir.TensorType) or not value.dtype:
            raise InputError(f"input {value.name!r} is not a tensor, so it cannot be generated")
        try:
            data = _values(value, shape, length, past, np.random.default_rng(seed))
            feeds[str(value.name)] = np.broadcast_to(data, shape).astype(
                value.type.dtype.numpy(), "C"
            )
        except (MemoryError, ValueError) as error:
            raise InputError(f"input {value.name!r} of shape {shape} is too large") from error
    return feeds


def _values(
    value: ir.Value, shape: list[int], length: int, past: int, random: np.random.Generator
) -> ArrayLike:
    assert value.dtype is not None
    few = np.prod(shape) <= 4
    if value.dtype == ir.DataType.STRING:
        return "text"
    if _named(value, "mask"):
        return 1
    if value.dtype == ir.DataType.BOOL:
        return past > 0 if _named(value, "cache") else few | (random.random(shape) < 0.5)
    if not value.dtype.is_integer():
        return random.uniform(0.9, 1.1, shape) if few else random.standard_normal(shape)
    if _named(value, "position") and shape:
        return past + np.arange(shape[-1])
    if rows := _table_size(value):
        return random.integers(0, rows, shape)
    if _named(value, "len(gth)?s?($|_)") and len(shape) < 2:
        return past if _named(value, "past") else length
    if _named(value, "^sr$|sampl.*rate"):
        return 16000
    if _named(value, "type|segment|speaker|sid"):
        return 0
    if value.dtype.bitwidth == 8:
        return random.integers(256, size=shape) + int(value.dtype.min)
    return 1 if few else random.integers(1, 10, shape)
