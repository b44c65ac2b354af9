"""How an ONNX op is declared."""

import ctypes
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.dtypes import FLOATS, DType
from onnxfuse.custom_ops.expr import Expr
from onnxfuse.custom_ops.parameters import parameters_of

MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own ops."""


@dataclass(frozen=True)
class Op:
    """An op's meaning, as a Python function whose signature is the op's.

    Positional parameters are the inputs, with None for an omitted one. Keyword parameters are the
    attributes, with their defaults; an attribute that is not among them is refused. A formula that
    cannot serve some case raises `UnsupportedError`.

    An elementwise formula maps expressions to an expression. Half-precision inputs arrive as
    float32, and a float32 result takes the type of the first float input. A formula that decides
    its own result type asks for the declared input types with a keyword named `types`. One that
    differs between versions asks for `opset`.
    """

    name: str
    formula: Callable[..., Any]
    dtypes: Collection[DType] = FLOATS
    """The types that the first input may have."""
    domain: str = ""
    structural: tuple[int, ...] = ()
    """Inputs that shape the code. A one-element constant there has an `Expr.value`."""
    per_axis: tuple[int, ...] = ()
    """Inputs that, when 1-D, lie along the first input's `axis` attribute, which defaults to 1."""
    type_only: tuple[int, ...] = ()
    """Inputs of which only the type matters. They are not read, and do not broadcast."""
    shape_inputs: tuple[int, ...] = ()
    """Inputs that hold shapes, axes or bounds. They are constants or stay in host memory."""
    keeps_type: bool = False
    """Whether the result has its input's type, though the formula asks for `types`."""

    @cached_property
    def keywords(self) -> frozenset[str]:
        """The names of the formula's keyword parameters."""
        parameters = parameters_of(self.formula).values()
        return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)

    @cached_property
    def float_defaults(self) -> dict[str, float]:
        """ONNX holds a float attribute in 32 bits, and so its default, which shows in float64."""
        parameters = parameters_of(self.formula).values()
        floats = (p for p in parameters if p.kind is p.KEYWORD_ONLY and type(p.default) is float)
        return {p.name: ctypes.c_float(p.default).value for p in floats}

    def call(self, inputs: Sequence[Any], attributes: Mapping[str, Any], **context: Any) -> Any:
        """Runs the formula, giving it whichever of `context` it asks for."""
        if unknown := attributes.keys() - (self.keywords - context.keys()):
            raise UnsupportedError(f"{self.name}'s attribute {min(unknown)!r} is not supported")
        wanted = {name: value for name, value in context.items() if name in self.keywords}
        try:
            return self.formula(*inputs, **{**self.float_defaults, **attributes}, **wanted)
        except TypeError as error:
            raise UnsupportedError(
                f"{self.name} has no kernel for these operands: {error}"
            ) from error

    def result_type(self, result: Expr, types: Sequence[DType | None]) -> DType:
        """The declared type of an elementwise result."""
        if ("types" in self.keywords and not self.keeps_type) or result.dtype is not DType.float32:
            return result.dtype
        first = next((dtype for dtype in types if dtype in FLOATS), None)
        return first if first is not None and first.widened is result.dtype else result.dtype


ELEMENTWISE: dict[tuple[str, str], Op] = {}
"""The elementwise ops, by domain and name."""
VIEWS: dict[tuple[str, str], Op] = {}
"""The ops that only move elements. Their formulas map `tensors.Tensor`s to one or more."""
REDUCTIONS: dict[tuple[str, str], Op] = {}
"""The ops that reduce trailing axes, also written over `tensors.Tensor`s."""
PRODUCTS: dict[tuple[str, str], Op] = {}
"""The ops that share a region with no other."""
DIMENSIONS: dict[tuple[str, str], Op] = {}
"""What some ops mean on lists of dimensions. No region grows over these."""


def op[Formula: Callable[..., Any]](
    name: str, table: dict[tuple[str, str], Op] = ELEMENTWISE, **details: Any
) -> Callable[[Formula], Formula]:
    """Declares the decorated formula as the meaning of an op. See `Op`."""

    def declare(formula: Formula) -> Formula:
        entry = Op(name, formula, **details)
        table[entry.domain, name] = entry
        return formula

    return declare


def find(domain: str, name: str) -> Op | None:
    """An op that a kernel computes."""
    key = domain, name
    return ELEMENTWISE.get(key) or VIEWS.get(key) or REDUCTIONS.get(key) or PRODUCTS.get(key)
