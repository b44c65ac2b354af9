"""Lays out structs made in Python as one block of memory for native code."""

from dataclasses import dataclass
from types import FunctionType
from typing import Any

from onnxfuse.custom_ops.native.language import WORD, Struct, fields, is_struct, item_kind, size_of
from onnxfuse.custom_ops.native.translate import symbol_of


@dataclass(frozen=True)
class Symbol:
    """The address of code that is linked in later."""

    name: str


@dataclass(frozen=True)
class Block:
    """Memory whose first struct is the root, and whose pointers are still to be filled in."""

    data: bytes
    pointers: dict[int, int | str]
    """For each pointer's offset, what it points to: an offset in this block, or a symbol."""


def pack(root: Struct) -> Block:
    """`root` and everything that it points to."""
    data = bytearray()
    pointers: dict[int, int | str] = {}
    placed: dict[int, int] = {}

    def reserve(size: int) -> int:
        data.extend(bytes(-len(data) % 16))
        data.extend(bytes(size))
        return len(data) - size

    def place(value: Any, kind: Any) -> int:
        if id(value) not in placed:
            if isinstance(value, bytes):
                start = placed[id(value)] = reserve(len(value) + 1)
                data[start : start + len(value)] = value
            else:
                count = len(value) if isinstance(value, list) else 1
                kind = kind if isinstance(value, list) else type(value)
                start = placed[id(value)] = reserve(count * size_of(item_kind(kind) or kind))
                fill(start, value, kind)
        return placed[id(value)]

    def fill(offset: int, value: Any, kind: Any) -> None:
        if isinstance(value, list):
            item = item_kind(kind)
            for number, entry in enumerate(value):
                (fill if is_struct(item) else word)(offset + number * size_of(item), entry, item)
        elif value is not None:
            placed[id(value)] = offset
            for name, field in fields(kind).items():
                write = word if field.count is None else fill
                write(offset + field.offset, getattr(value, name), field.kind)

    def word(offset: int, value: Any, kind: Any) -> None:
        if isinstance(value, int):
            data[offset : offset + WORD] = value.to_bytes(WORD, "little", signed=True)
        elif isinstance(value, FunctionType):
            pointers[offset] = symbol_of(value)
        elif isinstance(value, Symbol):
            pointers[offset] = value.name
        elif value is not None:
            pointers[offset] = place(value, kind)

    place(root, type(root))
    return Block(bytes(data), pointers)
