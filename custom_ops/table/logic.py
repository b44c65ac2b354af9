"""Comparisons, selection, and operations on bools and bits."""

import math

from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.dtypes import ALL, BOOLS, INTEGERS, NUMBERS, SIGNED, DType
from onnxfuse.custom_ops.expr import Expr, constant, equal, is_nan, where
from onnxfuse.custom_ops.table.definition import op

op("Equal", dtypes=ALL)(equal)
op("Less", dtypes=NUMBERS)(lambda a, b: a < b)
op("LessOrEqual", dtypes=NUMBERS)(lambda a, b: a <= b)
op("Greater", dtypes=NUMBERS)(lambda a, b: a > b)
op("GreaterOrEqual", dtypes=NUMBERS)(lambda a, b: a >= b)
op("IsNaN")(is_nan)
op("Where", dtypes=BOOLS)(where)

for _prefix, _dtypes in (("", BOOLS), ("Bitwise", INTEGERS)):
    op(_prefix + "And", dtypes=_dtypes)(lambda a, b: a & b)
    op(_prefix + "Or", dtypes=_dtypes)(lambda a, b: a | b)
    op(_prefix + "Xor", dtypes=_dtypes)(lambda a, b: a ^ b)
    op(_prefix + "Not", dtypes=_dtypes)(lambda x: ~x)


@op("IsInf")
def is_inf(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    if detect_negative and detect_positive:
        return equal(abs(x), math.inf)
    if detect_negative or detect_positive:
        return equal(x, math.inf if detect_positive else -math.inf)
    return constant(False, DType.bool)


@op("BitShift", dtypes=INTEGERS)
def bit_shift(x: Expr, amount: Expr, *, direction: str) -> Expr:
    if direction not in ("LEFT", "RIGHT"):
        raise UnsupportedError(f"{direction!r} is not a direction to shift in")
    last = x.dtype.bits - 1
    in_range = equal(amount & ~last, 0)
    if direction == "RIGHT" and x.dtype in SIGNED:
        return x >> where(in_range, amount, last)
    amount &= last
    return where(in_range, x << amount if direction == "LEFT" else x >> amount, 0)
