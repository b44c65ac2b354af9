"""Constant tensors, compared by content without holding more than one of them in memory."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxfuse.files.weights import StoredTensor
from onnxfuse.inspecting.constants import type_name

_CHUNK = 1 << 20
_MOST_ITEMS_SHOWN = 8


@dataclass(frozen=True, order=True)
class Weight:
    """A constant. Two are equal when their types, shapes and bytes are."""

    dtype: int
    shape: tuple[int, ...]
    digest: bytes
    tensor: ir.TensorProtocol = field(compare=False)

    def __str__(self) -> str:
        kind = f"{type_name(self.dtype)}[{','.join(map(str, self.shape))}]"
        if self.tensor.size > _MOST_ITEMS_SHOWN:
            return f"{kind} #{self.digest[:4].hex()}"
        return f"{kind} {{{', '.join(map(str, self.tensor.numpy().flat))}}}"


def weigh(tensor: ir.TensorProtocol) -> Weight:
    """Reads a tensor once. External data is read in pieces."""
    digest = hashlib.sha256()
    for piece in _pieces(tensor):
        digest.update(piece)
    shape = tuple(tensor.shape.numpy())
    return Weight(int(tensor.dtype), shape, digest.digest(), tensor)


def largest_difference(a: Weight, b: Weight) -> float | None:
    """The largest finite distance between two elements in the same place, if there is one."""
    if a.shape != b.shape or not all(_is_real(w.tensor.dtype) for w in (a, b)):
        return None
    largest = 0.0
    for first, second in zip(_chunks(a.tensor), _chunks(b.tensor), strict=True):
        with np.errstate(all="ignore"):
            gaps = abs(first.astype(np.float64) - second.astype(np.float64))
        largest = gaps.max(initial=largest, where=np.isfinite(gaps))
    return float(largest) or None


def _pieces(tensor: ir.TensorProtocol) -> Iterable[bytes]:
    if isinstance(tensor, StoredTensor):
        return tensor.file.read(tensor.offset or 0, tensor.nbytes)
    if tensor.dtype == ir.DataType.STRING:
        return (len(text).to_bytes(8) + bytes(text) for text in tensor.numpy().flat)
    return [tensor.tobytes()]


def _chunks(tensor: ir.TensorProtocol) -> Iterator[NDArray[Any]]:
    starts = range(0, tensor.size, _CHUNK)
    if isinstance(tensor, StoredTensor):
        width = tensor.dtype.bitwidth // 8
        for start in starts:
            offset, count = (tensor.offset or 0) + start * width, min(_CHUNK, tensor.size - start)
            data = b"".join(tensor.file.read(offset, count * width))
            yield np.frombuffer(data, tensor.dtype.numpy())
    else:
        items = tensor.numpy().reshape(-1)
        yield from (items[start : start + _CHUNK] for start in starts)


def _is_real(dtype: ir.DataType) -> bool:
    return (dtype.is_floating_point() or dtype.is_integer()) and dtype.bitwidth >= 8
