"""Scalar expressions over a few primitives: the notation in which every op is written.

Arithmetic is IEEE, one rounding per primitive, and integers wrap. float16 and bfloat16 are storage
types: only `cast` makes or reads them. A back end is a table of the primitives below.

    leaves       constant, load, uniform
    numbers      add sub mul div rem neg        div and rem truncate; integer divisors must be safe
    floats       fma abs sqrt floor ceil rint   rint rounds halves to even
    compare      lt le eq                       false for NaN
    bits, bools  and or xor shl shr             shr follows the sign; shift by less than the width
    others       where cast bitcast reduce
    functions    the C library's: exp, log, tanh, erf, sin, pow, ...; see `function`
"""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from onnxfuse.custom_ops.dtypes import FLOATS, INTEGERS, SIGNED, DType

type Number = Expr | float | int | bool


@dataclass(frozen=True, eq=False)
class Expr:
    """An immutable expression. Equal expressions are one object; build them with `make`."""

    primitive: str
    dtype: DType
    operands: tuple[Expr, ...]
    detail: Hashable
    """A constant's bits, a load's or uniform's number, a function's name, a reduction's kind."""

    def __add__(self, other: Number) -> Expr:
        return _binary("add", self, other)

    def __radd__(self, other: Number) -> Expr:
        return _binary("add", other, self)

    def __sub__(self, other: Number) -> Expr:
        return _binary("sub", self, other)

    def __rsub__(self, other: Number) -> Expr:
        return _binary("sub", other, self)

    def __mul__(self, other: Number) -> Expr:
        return _binary("mul", self, other)

    def __rmul__(self, other: Number) -> Expr:
        return _binary("mul", other, self)

    def __truediv__(self, other: Number) -> Expr:
        return _binary("div", self, other)

    def __rtruediv__(self, other: Number) -> Expr:
        return _binary("div", other, self)

    def __pow__(self, other: Number) -> Expr:
        return function("pow", self, other)

    def __and__(self, other: Number) -> Expr:
        return _binary("and", self, other)

    def __or__(self, other: Number) -> Expr:
        return _binary("or", self, other)

    def __xor__(self, other: Number) -> Expr:
        return _binary("xor", self, other)

    def __lshift__(self, other: Number) -> Expr:
        return _binary("shl", self, other)

    def __rshift__(self, other: Number) -> Expr:
        return _binary("shr", self, other)

    def __neg__(self) -> Expr:
        return make("neg", self.dtype, self)

    def __invert__(self) -> Expr:
        return self ^ -1

    def __abs__(self) -> Expr:
        if self.dtype in FLOATS:
            return make("abs", self.dtype, self)
        return where(self < 0, -self, self) if self.dtype in SIGNED else self

    def __lt__(self, other: Number) -> Expr:
        return make("lt", DType.bool, *_alike(self, other))

    def __le__(self, other: Number) -> Expr:
        return make("le", DType.bool, *_alike(self, other))

    def __gt__(self, other: Number) -> Expr:
        return make("lt", DType.bool, *_alike(other, self))

    def __ge__(self, other: Number) -> Expr:
        return make("le", DType.bool, *_alike(other, self))

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until it runs; choose with where(...)")

    def __repr__(self) -> str:
        return f"<{self.dtype.name} {self.primitive}>"

    @property
    def value(self) -> float | int | None:
        """The number that this expression is, if it is a constant."""
        if self.primitive != "constant":
            return None
        number: float | int = (
            struct.unpack("d", self.detail)[0] if isinstance(self.detail, bytes) else self.detail  # type: ignore[assignment]
        )
        return number


_made: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_making = threading.Lock()


def make(primitive: str, dtype: DType, *operands: Expr, detail: Hashable = None) -> Expr:
    """The one expression with these parts."""
    with _making:
        return _made.setdefault(
            (primitive, dtype, operands, detail), Expr(primitive, dtype, operands, detail)
        )


def constant(value: float, dtype: DType) -> Expr:
    """`value`, rounded or wrapped to the type that `dtype` computes in."""
    dtype = dtype.widened
    if dtype in FLOATS:
        rounded = ctypes.c_float(value).value if dtype is DType.float32 else float(value)
        # Kept as bits, so that NaN equals itself and the two zeros differ.
        return make("constant", dtype, detail=struct.pack("d", rounded))
    if dtype in INTEGERS:
        lowest = -(1 << dtype.bits - 1) if dtype in SIGNED else 0
        return make("constant", dtype, detail=(int(value) - lowest) % (1 << dtype.bits) + lowest)
    return make("constant", dtype, detail=int(bool(value)))


def _alike(*numbers: Number) -> list[Expr]:
    """Gives Python numbers the type of the expressions beside them."""
    dtypes = {number.dtype for number in numbers if isinstance(number, Expr)}
    if len(dtypes) != 1:
        raise TypeError(f"operands must share one type, not {sorted(d.name for d in dtypes)}")
    (dtype,) = dtypes
    return [n if isinstance(n, Expr) else constant(n, dtype) for n in numbers]


def _binary(primitive: str, left: Number, right: Number) -> Expr:
    operands = _alike(left, right)
    return make(primitive, operands[0].dtype, *operands)


def where(condition: Expr, then: Number, otherwise: Number) -> Expr:
    """`then` where `condition` holds, else `otherwise`. The other side's NaN does not leak."""
    if condition.dtype is not DType.bool:
        raise TypeError(f"a condition must be bool, not {condition.dtype.name}")
    sides = _alike(then, otherwise)
    return make("where", sides[0].dtype, condition, *sides)


def equal(left: Number, right: Number) -> Expr:
    """Elementwise equality; `==` compares the expressions themselves."""
    return make("eq", DType.bool, *_alike(left, right))


def is_nan(x: Expr) -> Expr:
    """Whether `x` is NaN."""
    return ~equal(x, x)


def maximum(left: Number, right: Number) -> Expr:
    """The larger operand, or NaN if either is."""
    a, b = _alike(left, right)
    if b.value is not None and b.value == b.value:
        return where(a < b, b, a)
    return where((a > b) | is_nan(a) if a.dtype in FLOATS else a > b, a, b)


def minimum(left: Number, right: Number) -> Expr:
    """The smaller operand, or NaN if either is."""
    a, b = _alike(left, right)
    if b.value is not None and b.value == b.value:
        return where(a > b, b, a)
    return where((a < b) | is_nan(a) if a.dtype in FLOATS else a < b, a, b)


def remainder(left: Number, right: Number) -> Expr:
    """C's remainder, which takes the sign of `left`."""
    return _binary("rem", left, right)


def fma(a: Number, b: Number, c: Number) -> Expr:
    """`a * b + c`, with one rounding where the processor can, and two elsewhere."""
    operands = _alike(a, b, c)
    return make("fma", operands[0].dtype, *operands)


def sqrt(x: Expr) -> Expr:
    """The correctly rounded square root."""
    return make("sqrt", x.dtype, x)


def floor(x: Expr) -> Expr:
    """Rounds down."""
    return make("floor", x.dtype, x)


def ceil(x: Expr) -> Expr:
    """Rounds up."""
    return make("ceil", x.dtype, x)


def rint(x: Expr) -> Expr:
    """Rounds to the nearest whole number, and halves to the even one."""
    return make("rint", x.dtype, x)


def cast(x: Expr, dtype: DType) -> Expr:
    """Converts as C does. A float outside an integer type's range gives an unspecified value."""
    if x.dtype is dtype:
        return x
    if dtype is DType.bool:
        return ~equal(cast(x, x.dtype.widened), 0)
    if x.dtype.widened is not x.dtype and dtype is not DType.float32:
        return cast(cast(x, DType.float32), dtype)
    if dtype.widened is not dtype:
        x = cast(x, DType.float32)
    if x.value is not None and dtype.widened is dtype and (dtype in FLOATS or x.dtype in INTEGERS):
        return constant(x.value, dtype)
    return make("cast", dtype, x)


def bitcast(x: Expr, dtype: DType) -> Expr:
    """The same bits, read as another type of the same width."""
    return x if x.dtype is dtype else make("bitcast", dtype, x)


def function(name: str, *arguments: Number, only_if: Expr | None = None) -> Expr:
    """A function of floats, by its name in C's math library or in `elementary`.

    A back end may replace it by a formula from `elementary`, and otherwise calls its library. On
    the CPU that call is scalar and slow, so a formula that needs it for rare arguments passes
    `only_if`: the result is then unspecified, and cheap, wherever that is false.
    """
    operands = _alike(*arguments)
    if only_if is None:
        return make("function", operands[0].dtype, *operands, detail=name)
    return make("rare_function", operands[0].dtype, only_if, *operands, detail=name)


def in_order(
    roots: Iterable[Expr], *, stop: Callable[[Expr], bool] = lambda _: False
) -> list[Expr]:
    """Each expression under `roots` once, operands first, not looking below those that `stop`."""
    done: dict[Expr, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        expr, visited = pending.pop()
        if visited or stop(expr):
            done.setdefault(expr)
        elif expr not in done:
            pending.append((expr, True))
            pending.extend((operand, False) for operand in reversed(expr.operands))
    return list(done)


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr], Expr]) -> list[Expr]:
    """`roots` with `rule` applied once to each expression, operands first."""
    roots = list(roots)
    new: dict[Expr, Expr] = {}
    for expr in in_order(roots):
        operands = (new[operand] for operand in expr.operands)
        new[expr] = rule(make(expr.primitive, expr.dtype, *operands, detail=expr.detail))
    return [new[root] for root in roots]
