"""Reads a few fields of a serialized model without parsing its weights, or importing onnx."""

import contextlib
import mmap
import os
from collections.abc import Iterator

type Buffer = bytes | mmap.mmap
GRAPH, OPSET_IMPORT, FUNCTIONS = 7, 8, 25
_VARINT, _LENGTH = 0, 2
_EXTERNAL_DATA_KEY = b"\n\x08location"


@contextlib.contextmanager
def contents_of(model: str | os.PathLike[str] | bytes) -> Iterator[Buffer]:
    """A serialized model, mapped instead of read if it is a file."""
    if isinstance(model, bytes):
        yield model
        return
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data


def version_of(status: os.stat_result) -> tuple[int, ...]:
    """What differs once a file has been written to, or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def _varint(data: Buffer, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value, at


def top_fields(data: Buffer) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each field. It stops early in anything that is not a model."""
    start = 0
    while start + 1 < len(data):
        try:
            key, end = _varint(data, start)
            value, end = _varint(data, end)
        except IndexError:
            return
        if key & 7 not in (_VARINT, _LENGTH) or key < 8:
            return
        end += value if key & 7 == _LENGTH else 0
        if end > len(data):
            return
        yield key >> 3, start, end
        start = end


def functions_only(data: Buffer) -> bytes:
    """A `ModelProto` with only the functions and operator set imports of another."""
    fields = top_fields(data)
    return b"".join(
        data[start:end] for number, start, end in fields if number in (OPSET_IMPORT, FUNCTIONS)
    )


def is_model(data: Buffer) -> bool:
    """Whether `data` is whole fields to its end, with a graph among them."""
    fields = list(top_fields(data))
    return any(number == GRAPH for number, _, _ in fields) and fields[-1][2] == len(data)


def with_functions(data: Buffer, functions: bytes) -> bytes:
    """A model with other functions and operator set imports."""
    with memoryview(data) as view:
        kept = (field for field in top_fields(data) if field[0] not in (OPSET_IMPORT, FUNCTIONS))
        return b"".join([*(view[start:end] for _, start, end in kept), functions])


def is_ort_format(data: Buffer) -> bool:
    """Whether `data` is in ONNX Runtime's own format, which has no functions."""
    return data[4:8] == b"ORTM"


def may_have_external_data(data: Buffer) -> bool:
    """False only if all of a model's weights are inside it."""
    return data.find(_EXTERNAL_DATA_KEY) >= 0
