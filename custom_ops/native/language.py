"""What native code may use.

Native code is ordinary annotated Python that is never run, only compiled. Every value is one
64-bit word:

    int, bool     a signed integer; `//` and `%` truncate, as in C
    a Struct      a pointer to its fields, false when null
    list[T]       a pointer to words, or to structs laid side by side; it has no length
    bytes         a pointer to bytes; a literal ends with a zero

Statements are assignment, `if`, `while`, `for` over `range`, `break`, `continue` and `return`.
Besides the functions below there are `min`, `max` and `abs`, other native functions, and the
module's integer constants. A function's name, uncalled, is its address.
"""

import dataclasses
import functools
import typing
from typing import Any, dataclass_transform

WORD = 8

Address = Any
"""A pointer to code, or to memory whose layout is somebody else's."""


def inline(count: int = 1) -> Any:
    """Declares a field that holds `count` items in place, instead of pointing at them."""
    return dataclasses.field(default=None, metadata={"count": count})


def filled_at_run_time() -> Any:
    """Declares a field that starts as zero."""
    return dataclasses.field(default=0)


@dataclass_transform(kw_only_default=True, eq_default=False)
class Struct:
    """A record of words. Instances made in Python are laid out for native code by `data.pack`."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, kw_only=True, eq=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Field:
    """Where a struct keeps one field. `count` is None unless the field is inline."""

    offset: int
    size: int
    kind: Any
    count: int | None


@functools.cache
def fields(struct: type) -> dict[str, Field]:
    """A struct's layout, in bytes."""
    hints, layout, offset = typing.get_type_hints(struct), {}, 0
    for field in dataclasses.fields(struct):
        kind, count = hints[field.name], field.metadata.get("count")
        size = WORD if count is None else count * size_of(item_kind(kind) or kind)
        layout[field.name] = Field(offset, size, kind, count)
        offset += size
    return layout


def item_kind(kind: Any) -> Any:
    """The T of `list[T]`, or None."""
    return typing.get_args(kind)[0] if typing.get_origin(kind) is list else None


def is_struct(kind: Any) -> bool:
    """Whether `kind` is a subclass of Struct."""
    return isinstance(kind, type) and issubclass(kind, Struct)


def size_of(kind: Any) -> int:
    """The bytes that one item of this kind takes in a list."""
    return sum(field.size for field in fields(kind).values()) if is_struct(kind) else WORD


def local[T](kind: type[T], count: int) -> list[T]:
    """Uninitialised items that last until the function returns. Not for use inside a loop."""
    raise NotImplementedError


def view[T](kind: type[T], pointer: object) -> T:
    """The same word, as another kind."""
    raise NotImplementedError


def call(function: Address, *arguments: object) -> Any:
    """Calls C code by its address. Pass a result of C's type `int` through `int32`."""
    raise NotImplementedError


def libc(name: str, *arguments: object) -> Any:
    """Calls a function of the C library."""
    raise NotImplementedError


def int32(word: int) -> int:
    """The low half of a word, with its sign."""
    raise NotImplementedError


def peek(address: int, size: int) -> int:
    """The signed integer of `size` bytes at `address`. `size` is a constant."""
    raise NotImplementedError


def poke(address: int, size: int, value: int) -> None:
    """Writes an integer of `size` bytes. `size` is a constant."""
    raise NotImplementedError


def move(
    target: int, target_step: int, source: int, source_step: int, size: int, count: int
) -> None:
    """Copies `count` elements of 1, 2, 4 or 8 bytes, without a loop. `count` is a constant."""
    raise NotImplementedError


def fill(target: int, source: int, size: int, total: int) -> None:
    """Repeats one element of 1, 2, 4 or 8 bytes over `total` bytes: at least `FILLED_BYTES`."""
    raise NotImplementedError


def transpose(to: int, to_pitch: int, source: int, source_pitch: int, size: int, side: int) -> None:
    """Copies a square of elements of `size` bytes, transposed. `size` and `side` are constants."""
    raise NotImplementedError


def weave(woven: int, rows: int, pitch: int, length: int, size: int, ways: int) -> bool:
    """Writes the first element of each of `ways` rows, then the second of each, and so on.

    Returns whether it did: it takes only a few rows, each at least a vector long.
    """
    raise NotImplementedError


def unweave(woven: int, rows: int, pitch: int, length: int, size: int, ways: int) -> bool:
    """The opposite of `weave`: writes the rows."""
    raise NotImplementedError


def exchange(word: list[int], value: int) -> int:
    """Replaces a word atomically, and returns what it held. Earlier writes go along with it."""
    raise NotImplementedError


def increment(counter: list[int]) -> int:
    """Like `exchange`, but adds one."""
    raise NotImplementedError
