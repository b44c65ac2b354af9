"""Users' own ops, formulas and patterns, and the notations in which they are written."""

from collections.abc import Callable, Collection
from typing import Any

from numpy.typing import DTypeLike

from onnxfuse.custom_ops import table
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.expr import (
    Expr,
    cast,
    ceil,
    constant,
    equal,
    floor,
    fma,
    function,
    is_nan,
    maximum,
    minimum,
    remainder,
    rint,
    sqrt,
    where,
)
from onnxfuse.custom_ops.python_ops import PythonOp, Shape, check_names, signature_of
from onnxfuse.custom_ops.spelling import Formula
from onnxfuse.custom_ops.table.activations import clamp, elu, gelu, relu, sigmoid, softplus
from onnxfuse.patterns import matcher
from onnxfuse.patterns.matcher import Hole, Match, NamedPattern, Op, Pattern, one_of
from onnxfuse.patterns.replacements import Replacement

__all__ = [
    "DType",
    "Expr",
    "Hole",
    "Match",
    "Op",
    "Pattern",
    "cast",
    "ceil",
    "clamp",
    "constant",
    "custom_op",
    "elu",
    "equal",
    "floor",
    "fma",
    "formula",
    "function",
    "gelu",
    "is_nan",
    "maximum",
    "minimum",
    "one_of",
    "pattern",
    "relu",
    "remainder",
    "rint",
    "sigmoid",
    "softplus",
    "sqrt",
    "where",
]


def custom_op(
    domain: str,
    name: str,
    *,
    dtype: DTypeLike | list[DTypeLike] | None = None,
    shape: Shape | list[Shape] | None = None,
    providers: Collection[str] = ("cpu", "cuda"),
) -> Callable[[Callable[..., Any]], PythonOp]:
    """Makes the decorated function an op, to pass in `custom_ops=[...]`.

    Positional parameters get the node's inputs: read-only NumPy views on the CPU, CuPy views on
    CUDA, and None for an omitted one. The views last for the call only. Parameters after `*` get
    the node's attributes. The function returns an array, or a tuple of them, which is copied once.

    Args:
        domain: The node's domain, such as "com.example".
        name: The node's op type.
        dtype: The output's type, or the name of the input whose type it has, or a list of these
            for several outputs. By default there is one output, of the first input's type.
        shape: The name of the input whose shape the output has, or a function from the inputs to
            the shape, or a list of these. A function with a keyword parameter `out` then gets the
            output, or a tuple of them, to fill in place.
        providers: Where this function runs. `op.on("cuda")` decorates another for one provider.
    """
    return lambda given: PythonOp(given, domain, name, dtype, shape, providers)


def formula(domain: str, name: str) -> Callable[[Callable[..., Expr]], Formula]:
    """Makes the decorated formula an elementwise op, to pass to `optimize` in `custom_ops=[...]`.

    Positional parameters get the inputs, as expressions, and those after `*` the attributes.
    `optimize` writes the op's nodes out as standard ops and fuses them with their neighbours, so
    the saved model needs the formula no more. Half-precision inputs arrive as float32, and the
    result is rounded once.
    """
    check_names(domain, name)

    def define(given: Callable[..., Expr]) -> Formula:
        signature_of(given)  # which refuses a signature that no node can fill
        return Formula(table.Op(name, given, domain=domain))

    return define


def pattern(
    name: str, *, when: Callable[[Match], bool] | None = None, call: PythonOp | None = None
) -> Callable[[Callable[..., Pattern]], NamedPattern]:
    """Makes the decorated function a pattern, to pass to `optimize` in `patterns=[...]`.

    The function's parameters are holes, which match any value. Each match becomes a region.

    Args:
        name: The name of its regions, in letters and digits.
        when: A condition on a match: its `values` by hole, its `nodes`, and the proven `facts`.
        call: An op made with `custom_op`. Each match then becomes a call of it, if the two agree
            on seeded inputs. A hole that is named like an attribute of the op gives that attribute,
            and the other holes are its inputs, in order.
    """
    declare = matcher.pattern(name, when=when)
    if call is None:
        return declare
    if not isinstance(call, PythonOp):
        raise TypeError(f"call takes an op made with onnxfuse.custom_op, not {call!r}")
    return lambda given: Replacement(**vars(declare(given)), op=call)
