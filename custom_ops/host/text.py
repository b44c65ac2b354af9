"""Builds error messages."""

from onnxfuse.custom_ops.native.language import Struct, inline, peek, poke, view

TEXT_WORDS = 256


class Text(Struct):
    """A zero-terminated string, which is cut short when it is full."""

    characters: list[int] = inline(TEXT_WORDS)
    length: int


def add_character(text: Text, character: int) -> None:
    """Appends one byte."""
    if text.length < TEXT_WORDS * 8 - 1:
        poke(view(int, text) + text.length, 2, character & 255)
        text.length += 1


def add_text(text: Text, more: bytes) -> None:
    """Appends a string."""
    address = view(int, more)
    while peek(address, 1):
        add_character(text, peek(address, 1))
        address += 1


def add_number(text: Text, number: int) -> None:
    """Appends a number that is not negative."""
    if number >= 10:
        add_number(text, number // 10)
    add_character(text, 48 + number % 10)


def add_shape(text: Text, rank: int, dims: list[int]) -> None:
    """Appends a shape such as [2,3]."""
    add_text(text, b"[")
    for axis in range(rank):
        add_text(text, b"," if axis else b"")
        add_number(text, dims[axis])
    add_text(text, b"]")
