"""The ops that reduce trailing axes. The host function checks that the axes are trailing."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.expr import Expr, bitcast, fma, function, sqrt, where
from onnxfuse.custom_ops.host.tables import RuleKind
from onnxfuse.custom_ops.table.definition import REDUCTIONS, op
from onnxfuse.custom_ops.tensors import (
    SUM,
    Known,
    Reduced,
    Reduction,
    Shape,
    Tensor,
    along,
    apply,
    items_of,
    literal,
    reshape,
    rule,
)

reduction = partial(op, table=REDUCTIONS)


def _least(a: Expr, b: Expr) -> Expr:
    """A minimum from two of one instruction each, of which one keeps a NaN.

    Of 0 and -0 it gives -0, so a maximum is the negated minimum of the negated elements.
    """
    bits = DType[f"uint{a.dtype.bits}"]
    either = bitcast(where(a < b, a, b), bits) | bitcast(where(b < a, b, a), bits)
    return bitcast(either, a.dtype)


MIN = Reduction(math.inf, _least)
# For softmax, where a NaN reaches the result through the sum anyway.
MAX_OF_NUMBERS = Reduction(-math.inf, lambda a, b: where(a < b, b, a))


def _from_axis(x: Tensor, axis: int) -> Shape:
    return rule(RuleKind.REDUCE, x.shape, None, numbers=[axis])


def _sum(x: Tensor, rows: Shape) -> Tensor:
    return Reduced(x.dtype, rows, SUM, x)


def _mean(x: Tensor, rows: Shape) -> Tensor:
    return Reduced(x.dtype, rows, SUM, x, is_mean=True)


def _min(x: Tensor, rows: Shape) -> Tensor:
    return Reduced(x.dtype, rows, MIN, x)


def _negated(x: Tensor) -> Tensor:
    return apply(operator.neg, x)


def _squares(x: Tensor) -> Tensor:
    return apply(lambda element: element * element, x)


def _declare_reduce(name: str, reduce: Callable[[Tensor, Shape], Tensor]) -> None:
    @reduction(name, shape_inputs=(1,))
    def formula(
        x: Tensor,
        given: Tensor | None = None,
        *,
        axes: Sequence[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        if given is not None and not isinstance(given, Known):
            raise UnsupportedError(f"{name}'s axes are not constant")
        listed = items_of(given) if given and given.value.items else items_of(axes or None)
        if listed is None and noop_with_empty_axes:
            raise UnsupportedError(f"{name} has no axes")
        result = reduce(x, rule(RuleKind.REDUCE, x.shape, listed, numbers=[0]))
        if keepdims:
            return result
        return reshape(result, RuleKind.SQUEEZE, listed)


_declare_reduce("ReduceSum", _sum)
_declare_reduce("ReduceMean", _mean)
_declare_reduce("ReduceMax", lambda x, rows: _negated(_min(_negated(x), rows)))
_declare_reduce("ReduceMin", _min)
_declare_reduce("ReduceSumSquare", lambda x, rows: _sum(_squares(x), rows))
_declare_reduce("ReduceL1", lambda x, rows: _sum(apply(abs, x), rows))
_declare_reduce("ReduceL2", lambda x, rows: apply(sqrt, _sum(_squares(x), rows)))


def _shifted(x: Tensor, axis: int | None, opset: int) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its row's largest element, the exponential of that, and its sum."""
    if opset >= 13:
        rows = rule(RuleKind.REDUCE, x.shape, literal([-1 if axis is None else axis]), numbers=[0])
    else:
        rows = _from_axis(x, 1 if axis is None else axis)
    shifted = apply(operator.sub, x, Reduced(x.dtype, rows, MAX_OF_NUMBERS, x))
    powers = apply(partial(function, "falling_exp"), shifted)
    return shifted, powers, _sum(powers, rows)


@reduction("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    _, powers, total = _shifted(x, axis, opset)
    return apply(lambda power, total: power * (1 / total), powers, total)


@reduction("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    shifted, _, total = _shifted(x, axis, opset)
    return apply(lambda element, total: element - function("log", total), shifted, total)


def _normalized(x: Tensor, rows: Shape, epsilon: float) -> Tensor:
    """`x` over its root mean square."""
    return apply(
        lambda element, mean: element * (1 / sqrt(mean + epsilon)), x, _mean(_squares(x), rows)
    )


def _standardized(x: Tensor, rows: Shape, epsilon: float) -> Tensor:
    # Two passes: the mean of squares less the squared mean cancels when the mean is large.
    return _normalized(apply(operator.sub, x, _mean(x, rows)), rows, epsilon)


def _scaled(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return apply(fma, x, scale, bias) if bias else apply(Expr.__mul__, x, scale)


def _check_stash(x: Tensor, stash_type: int, outputs: int) -> None:
    if outputs > 1:
        raise UnsupportedError("its mean or deviation is an output too")
    if stash_type not in (DType.float32, x.dtype):
        raise UnsupportedError("its stash_type is neither float32 nor its input's type")


@reduction("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Tensor:
    _check_stash(x, stash_type, outputs)
    return _scaled(_standardized(x, _from_axis(x, axis), epsilon), scale, bias)


@reduction("RMSNormalization")
def rms_normalization(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Tensor:
    _check_stash(x, stash_type, outputs)
    return apply(
        Expr.__mul__, _normalized(x, _from_axis(x, axis), epsilon), scale, dtype=scale.dtype
    )


@reduction("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    standard = _standardized(x, _from_axis(x, 2), epsilon)
    return _scaled(standard, along(scale, x.shape, 1), along(bias, x.shape, 1))


@reduction("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Tensor:
    _check_stash(x, stash_type, 1)
    groups = reshape(x, RuleKind.RESHAPE, literal([0, num_groups, -1]), numbers=[0])
    standard = _standardized(groups, _from_axis(groups, 2), epsilon)
    if opset < 21:
        standard = _scaled(standard, along(scale, groups.shape, 1), along(bias, groups.shape, 1))
    result = reshape(standard, RuleKind.RESHAPE, x.shape, numbers=[1])
    return (
        result if opset < 21 else _scaled(result, along(scale, x.shape, 1), along(bias, x.shape, 1))
    )
