"""The primitives, as CUDA C++."""

import math
from collections.abc import Sequence

from onnxfuse.custom_ops.dtypes import FLOATS, INTEGERS, SIGNED, DType
from onnxfuse.custom_ops.expr import Expr

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "rem": "%",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
}
_WRAPPING = frozenset({"add", "sub", "mul", "shl", "neg"})
_FUNCTIONS = {
    "fma": "fma",
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "rint": "rint",
}
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_OTHERS = {DType.float32: "float", DType.float64: "double", DType.bool: "bool"}


def c_type(dtype: DType) -> str:
    """A type in registers. Half-precision values are their bits."""
    return (
        _OTHERS.get(dtype)
        or f"{'signed' if dtype in SIGNED else 'unsigned'} {_INTEGERS[dtype.bits]}"
    )


def memory_type(dtype: DType) -> str:
    """A type in memory, where a bool is a byte."""
    return c_type(DType.uint8 if dtype is DType.bool else dtype)


def render(expr: Expr, operands: Sequence[str]) -> str:
    """An expression of its operands, which converts to its type on assignment."""
    primitive, dtype = expr.primitive, expr.dtype
    suffix = "f" if dtype is DType.float32 else ""
    if dtype in INTEGERS and primitive in _WRAPPING:
        # Signed overflow is undefined in C++, and narrow types are promoted to signed.
        unsigned = c_type(DType.uint64 if dtype.bits == 64 else DType.uint32)
        operands = [f"({unsigned}){operand}" for operand in operands]
    match primitive:
        case "constant":
            return _constant(expr)
        case "neg":
            return f"-{operands[0]}"
        case "where":
            return "{} ? {} : {}".format(*operands)
        case "bitcast":
            return f"bitcast<{c_type(dtype)}>({operands[0]})"
        case "cast":
            return _cast(operands[0], expr.operands[0].dtype, dtype)
        case "function" if expr.detail == "fast_divide":
            return f"__fdividef({', '.join(operands)})"
        case "function":
            return f"{expr.detail}{suffix}({', '.join(operands)})"
        case "rare_function":
            return f"{operands[0]} ? {expr.detail}{suffix}({', '.join(operands[1:])}) : 0"
        case "rem" if dtype in FLOATS:
            return f"fmod{suffix}({', '.join(operands)})"
        case _ if primitive in _FUNCTIONS:
            return f"{_FUNCTIONS[primitive]}{suffix}({', '.join(operands)})"
    return f"{operands[0]} {_OPERATORS[primitive]} {operands[1]}"


def _constant(expr: Expr) -> str:
    value = expr.value
    if not isinstance(value, float):
        return f"({c_type(expr.dtype)}){(value or 0) % 2**64}ull"
    if math.isfinite(value):
        text = repr(value) + ("f" if expr.dtype is DType.float32 else "")
        return f"({text})" if text.startswith("-") else text
    bits = "0x7fc00000u" if math.isnan(value) else "0x7f800000u" if value > 0 else "0xff800000u"
    return f"({c_type(expr.dtype)})bitcast<float>({bits})"


def _cast(operand: str, source: DType, target: DType) -> str:
    if source is DType.float16:
        return f"from_float16({operand})"
    if target is DType.float16:
        return f"to_float16({operand})"
    if source in FLOATS and target in INTEGERS:
        return f"({c_type(target.truncated_through)}){operand}"
    return operand
