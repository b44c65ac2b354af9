"""The inverse of the op table: a user's formula, written out as standard ONNX ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxfuse.custom_ops import terms
from onnxfuse.custom_ops.body import Body, Operand, UnsupportedError
from onnxfuse.custom_ops.dtypes import UNSIGNED, DType
from onnxfuse.custom_ops.expr import Expr, cast, equal, function, in_order, make, rewrite, where
from onnxfuse.custom_ops.table import Op
from onnxfuse.custom_ops.terms import Argument, Term, apply

_OPS = {name: name.title() for name in "add sub mul div neg abs sqrt floor ceil where".split()}  # noqa: SIM905
_OPS |= {"rint": "Round", "lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
_FUNCTIONS = frozenset(
    {"exp", "log", "erf", "pow", "sigmoid", "softplus"}
    | {f"{arc}{name}{h}" for arc in ("", "a") for name in ("sin", "cos", "tan") for h in ("", "h")}
)
_FIRST_WITH_LESS_OR_EQUAL = 12


@dataclass(frozen=True)
class Formula:
    """An elementwise op made by `formula`. Other formulas may call it."""

    op: Op

    @property
    def domain(self) -> str:
        """The domain of its nodes."""
        return self.op.domain

    @property
    def name(self) -> str:
        """The op type of its nodes."""
        return self.op.name

    def __call__(self, *inputs: Any, **attributes: Any) -> Any:
        return self.op.formula(*inputs, **attributes)

    def __repr__(self) -> str:
        return f"<formula {self.domain}::{self.name}>"


def spell(
    op: Op, types: Sequence[DType | None], attributes: Mapping[str, Any], opset: int
) -> tuple[Body, DType]:
    """One node's body, whose inputs are those that are not omitted, and its result's type."""
    leaves = [make("argument", t, detail=n) if t else None for n, t in enumerate(types)]
    given = [leaf for leaf in leaves if leaf is not None]
    widened = [None if leaf is None else cast(leaf, leaf.dtype.widened) for leaf in leaves]
    result = op.call(widened, attributes, types=types, opset=opset)
    if not isinstance(result, Expr):
        raise UnsupportedError(f"it returns {type(result).__name__}, not an expression")
    dtype = op.result_type(result, types)
    (result,) = rewrite([cast(result, dtype)], lambda expr: _in_older_ops(expr, opset))
    steps = in_order([result])
    if not set(given) & set(steps):
        raise UnsupportedError("its result depends on no input, and so has no shape")

    def as_terms(*parameters: Term) -> Term:
        spelled: dict[Expr, Argument] = dict(zip(given, parameters, strict=True))
        for expr in steps:
            if expr not in spelled:
                spelled[expr] = _term(expr, [spelled[operand] for operand in expr.operands])
        last = spelled[result]
        return last if isinstance(last, Term) and last.op_type else apply("Identity", last)

    body = terms.trace(as_terms, [Operand(leaf.dtype) for leaf in given], dtype)
    return body._replace(opset=opset), dtype


def _expm1(x: Expr) -> Expr:
    half = function("tanh", 0.5 * x)
    return where(abs(x) < 0.5, (half + half) / (1 - half), function("exp", x) - 1)


def _log1p(x: Expr) -> Expr:
    # The quotient makes up for the rounding of the sum.
    total = 1 + x
    logarithm = function("log", total)
    return where(equal(total, 1), x, where(x < 1, logarithm * (x / (total - 1)), logarithm))


_COMPOSED: dict[object, Callable[..., Expr]] = {"expm1": _expm1, "log1p": _log1p}


def _in_older_ops(expr: Expr, opset: int) -> Expr:
    """Replaces what has no op of its own in most versions of ONNX."""
    match expr.primitive, expr.operands:
        case "fma", (a, b, c):
            return a * b + c
        case "neg", (x,) if x.dtype in UNSIGNED:
            return 0 - x
        case "le", (a, b) if opset < _FIRST_WITH_LESS_OR_EQUAL:
            return (a < b) | equal(a, b)
        case "function", operands if expr.detail in _COMPOSED:
            return _COMPOSED[expr.detail](*operands)
        case "rare_function", (_, *others):
            return _in_older_ops(function(str(expr.detail), *others), opset)
    return expr


def _term(expr: Expr, operands: list[Argument]) -> Argument:
    if expr.value is not None:
        return terms.scalar(expr.value, expr.dtype)
    match expr.primitive:
        case primitive if primitive in _OPS:
            return apply(_OPS[primitive], *operands)
        case "xor" if expr.dtype is DType.bool and expr.operands[1].value:
            return apply("Not", operands[0])
        case "and" | "or" | "xor":
            prefix = "" if expr.dtype is DType.bool else "Bitwise"
            return apply(prefix + expr.primitive.title(), *operands)
        case "shl" | "shr":
            direction = "LEFT" if expr.primitive == "shl" else "RIGHT"
            return apply("BitShift", *operands, direction=direction)
        case "rem":
            return apply("Mod", *operands, fmod=1)
        case "cast" | "bitcast":
            op_type = "Cast" if expr.primitive == "cast" else "BitCast"
            return apply(op_type, *operands, to=int(expr.dtype))
        case "function" if expr.detail in _FUNCTIONS:
            return apply(str(expr.detail).title(), *operands)
    name = expr.detail if expr.primitive == "function" else expr.primitive
    raise UnsupportedError(f"ONNX has no standard op for {name!r}")
