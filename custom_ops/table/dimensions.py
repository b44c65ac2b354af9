"""Shape arithmetic. The host function does it, on dimensions that it reads from the inputs."""

from collections.abc import Iterable
from functools import partial

from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.dtypes import ALL, DType
from onnxfuse.custom_ops.host.tables import MAX_RANK, RuleKind
from onnxfuse.custom_ops.table.definition import DIMENSIONS, op
from onnxfuse.custom_ops.tensors import Known, Listed, Tensor, items_of, rule

on_lists = partial(op, table=DIMENSIONS, dtypes=(DType.int64,))


@op("Shape", DIMENSIONS, dtypes=ALL)
def shape(x: Tensor, *, start: int = 0, end: int = MAX_RANK) -> Tensor:
    if isinstance(x, Listed):
        raise UnsupportedError("a shape is used as data")
    return Listed(DType.int64, rule(RuleKind.DIMENSIONS, x.shape, numbers=[start, end]))


@on_lists("Gather")
def gather(items: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return _listed(RuleKind.PICK, (items, indices), axis)


@on_lists("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return _listed(RuleKind.JOIN, parts, axis)


@on_lists("Add")
def add(a: Tensor, b: Tensor) -> Tensor:
    return _listed(RuleKind.ADD, (a, b))


@on_lists("Mul")
def mul(a: Tensor, b: Tensor) -> Tensor:
    return _listed(RuleKind.MULTIPLY, (a, b))


def _listed(kind: RuleKind, operands: Iterable[Tensor], axis: int = 0) -> Listed:
    if axis not in (0, -1) or any(isinstance(x, Known) and x.value.shape[1:] for x in operands):
        raise UnsupportedError("its shape arithmetic is not on plain lists")
    return Listed(DType.int64, rule(kind, *map(items_of, operands)))
