"""The primitives, as LLVM instructions on vectors."""

import struct
from collections.abc import Iterable

from onnxfuse.custom_ops.dtypes import FLOATS, SIGNED, DType
from onnxfuse.custom_ops.expr import Expr
from onnxfuse.custom_ops.native.assembly import Assembly

# For floats, signed integers, and unsigned integers or bools.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "and": ("and",) * 3,
    "or": ("or",) * 3,
    "xor": ("xor",) * 3,
    "shl": ("shl",) * 3,
    "shr": ("lshr", "ashr", "lshr"),
}
_INTRINSICS = {
    "fma": "fmuladd",
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "rint": "rint",
}
_SCALARS = {DType.float32: "float", DType.float64: "double", DType.bool: "i1"}


def scalar_type(dtype: DType) -> str:
    """A type in registers. Half-precision values are their bits."""
    return _SCALARS.get(dtype, f"i{dtype.bits}")


def memory_type(dtype: DType) -> str:
    """A type in memory, where a bool is a byte."""
    return "i8" if dtype is DType.bool else scalar_type(dtype)


class Vectors:
    """Writes expressions on vectors of `lanes` elements."""

    def __init__(self, out: Assembly, lanes: int) -> None:
        self.out, self.lanes = out, lanes
        self.declarations: dict[str, str] = {}

    def of(self, scalar: str) -> str:
        """The vector type of a scalar type."""
        return f"<{self.lanes} x {scalar}>"

    def type(self, dtype: DType) -> str:
        """The vector type in registers."""
        return self.of(scalar_type(dtype))

    def shuffle(self, kind: str, vector: str, order: Iterable[int]) -> str:
        """A vector's lanes in another order."""
        indices = ", ".join(f"i32 {lane}" for lane in order)
        return self.out.let(
            f"shufflevector {kind} {vector}, {kind} poison, {self.of('i32')} <{indices}>"
        )

    def splat(self, scalar: str, value: str) -> str:
        """A vector of one value."""
        first = self.out.let(f"insertelement {self.of(scalar)} poison, {scalar} {value}, i32 0")
        return self.shuffle(self.of(scalar), first, [0] * self.lanes)

    def write(self, expressions: Iterable[Expr], names: dict[Expr, str]) -> None:
        """Computes those of `expressions` that have no name yet, and names them."""
        for expr in expressions:
            if expr not in names:
                names[expr] = self.primitive(expr, [names[operand] for operand in expr.operands])

    def primitive(self, expr: Expr, operands: list[str]) -> str:
        """Computes one expression from its operands."""
        let, kind = self.out.let, self.type(expr.dtype)
        typed = [
            f"{self.type(e.dtype)} {name}" for e, name in zip(expr.operands, operands, strict=True)
        ]
        match expr.primitive:
            case "constant":
                bits = (
                    f"0x{struct.pack('>d', expr.value).hex()}"
                    if expr.dtype in FLOATS
                    else expr.value
                )
                return f"splat ({scalar_type(expr.dtype)} {bits})"
            case "neg":
                return let(
                    f"fneg {typed[0]}"
                    if expr.dtype in FLOATS
                    else f"sub {kind} zeroinitializer, {operands[0]}"
                )
            case "where":
                return let(f"select {', '.join(typed)}")
            case "bitcast":
                return let(f"bitcast {typed[0]} to {kind}")
            case "cast":
                return self.cast(operands[0], expr.operands[0].dtype, expr.dtype)
            case "function":
                return self.library_call(expr, operands, None)
            case "rare_function":
                return self.library_call(expr, operands[1:], operands[0])
            case name if name in _INTRINSICS:
                suffix = f"v{self.lanes}f{expr.dtype.bits}"
                return let(f"call {kind} @llvm.{_INTRINSICS[name]}.{suffix}({', '.join(typed)})")
        given = expr.operands[0].dtype
        instruction = _INSTRUCTIONS[expr.primitive][
            0 if given in FLOATS else 1 if given in SIGNED else 2
        ]
        return let(f"{instruction} {typed[0]}, {operands[1]}")

    def cast(self, value: str, source: DType, target: DType) -> str:
        """Converts a vector."""

        def convert(instruction: str, value: str, before: str, after: str) -> str:
            return self.out.let(f"{instruction} {self.of(before)} {value} to {self.of(after)}")

        before, after = scalar_type(source), scalar_type(target)
        if source is DType.float16:
            return convert("fpext", convert("bitcast", value, "i16", "half"), "half", after)
        if target is DType.float16:
            return convert("bitcast", convert("fptrunc", value, before, "half"), "half", "i16")
        if source in FLOATS and target in FLOATS:
            return convert(
                "fpext" if target.bits > source.bits else "fptrunc", value, before, after
            )
        if source in FLOATS:
            wide = target.truncated_through
            whole = convert(
                "fptosi" if wide in SIGNED else "fptoui", value, before, scalar_type(wide)
            )
            return self.cast(self.out.let(f"freeze {self.type(wide)} {whole}"), wide, target)
        if target in FLOATS:
            return convert("sitofp" if source in SIGNED else "uitofp", value, before, after)
        if before == after:
            return value
        widening = "sext" if source in SIGNED else "zext"
        return convert("trunc" if target.bits < source.bits else widening, value, before, after)

    def library_call(self, expr: Expr, operands: list[str], only_if: str | None) -> str:
        """Calls the C library for each lane."""
        out, scalar, kind = self.out, scalar_type(expr.dtype), self.type(expr.dtype)
        name = f"{expr.detail}{'f' if expr.dtype is DType.float32 else ''}"
        self.declarations[name] = f"declare {scalar} @{name}({', '.join(scalar for _ in operands)})"
        result, lanes = out.variable(kind), [out.variable(kind) for _ in operands]

        def each_lane() -> None:
            for memory, operand in zip(lanes, operands, strict=True):
                out.do(f"store {kind} {operand}, ptr {memory}")
            with out.count("0", str(self.lanes), 1) as lane:
                places = [
                    out.let(f"getelementptr {scalar}, ptr {memory}, i64 {lane}") for memory in lanes
                ]
                arguments = ", ".join(
                    f"{scalar} {out.let(f'load {scalar}, ptr {place}')}" for place in places
                )
                answer = out.let(f"call {scalar} @{name}({arguments})")
                out.do(f"store {scalar} {answer}, ptr {places[0]}")
            out.do(f"store {kind} {out.let(f'load {kind}, ptr {lanes[0]}')}, ptr {result}")

        if only_if is None:
            each_lane()
        else:
            out.do(f"store {kind} {operands[0]}, ptr {result}")
            needed = out.let(
                f"call i1 @llvm.vector.reduce.or.v{self.lanes}i1({self.of('i1')} {only_if})"
            )
            out.choose(needed, each_lane, is_likely=False)
        return out.let(f"load {kind}, ptr {result}")
