"""The element types that kernels handle."""

import enum


class DType(enum.IntEnum):
    """An element type, numbered as ONNX and ONNX Runtime number it and named as NumPy names it."""

    float32 = 1
    uint8 = 2
    int8 = 3
    uint16 = 4
    int16 = 5
    int32 = 6
    int64 = 7
    bool = 9
    float16 = 10
    float64 = 11
    uint32 = 12
    uint64 = 13
    bfloat16 = 16

    @property
    def bits(self) -> int:
        """The width in memory."""
        return int(self.name.lstrip("abfilnotu") or 8)

    @property
    def size(self) -> int:
        """The width in bytes."""
        return self.bits // 8

    @property
    def widened(self) -> DType:
        """The type that arithmetic on this type is done in."""
        return DType.float32 if self in HALVES else self

    @property
    def truncated_through(self) -> DType:
        """The type through which a float becomes this integer, so that -1.0 wraps as in C."""
        if self is DType.uint64:
            return self
        return DType.int64 if self in (DType.uint32, DType.int64) else DType.int32


HALVES = frozenset({DType.float16, DType.bfloat16})
FLOATS = HALVES | {DType.float32, DType.float64}
SIGNED = frozenset({DType.int8, DType.int16, DType.int32, DType.int64})
UNSIGNED = frozenset({DType.uint8, DType.uint16, DType.uint32, DType.uint64})
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
BOOLS = frozenset({DType.bool})
ALL = NUMBERS | BOOLS
