"""A region's computation as plain data, which is also its identity."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from onnxfuse.custom_ops.dtypes import DType

CPU, CUDA = "cpu", "cuda"


class UnsupportedError(Exception):
    """No kernel can be built for something. The message says why, in words for the user."""


class Role(enum.StrEnum):
    """How a kernel reads an input."""

    TENSOR = "tensor"
    SCALAR = "scalar"
    """Always one element, so it is read once."""
    HOST = "host"
    """Integers that decide shapes, such as a Reshape's target. They stay in host memory."""


class Operand(NamedTuple):
    """One input of a body."""

    dtype: DType
    role: Role = Role.TENSOR


@dataclass(frozen=True)
class Literal:
    """A small constant tensor."""

    dtype: DType
    shape: tuple[int, ...]
    items: tuple[float | int, ...]


type Attribute = int | float | str | tuple[int, ...] | tuple[float, ...] | Literal


class Call(NamedTuple):
    """One node. Values are numbered: the body's inputs first, then each call's outputs in turn.

    A constant is a call of `Constant` whose `value` attribute is a `Literal`.
    """

    op_type: str
    inputs: tuple[int | None, ...]
    attributes: tuple[tuple[str, Attribute], ...] = ()
    outputs: int = 1
    domain: str = ""


class Body(NamedTuple):
    """The nodes of a region, in the standard operator set of version `opset`."""

    inputs: tuple[Operand, ...]
    calls: tuple[Call, ...]
    outputs: tuple[int, ...]
    opset: int
    is_widened: bool = False
    """Whether its kernel for the CPU provider takes and gives float32 in the place of float16.

    On the CPU, ONNX Runtime runs a node that has no float16 kernel on its float32 one, and passes
    float32 from one such node to the next. So models work there whose values exceed float16.
    """

    def for_cuda(self) -> Body:
        """The same body, where nothing is widened."""
        return self._replace(is_widened=False)

    def stored(self, dtype: DType) -> DType:
        """The type in which its kernel finds or leaves a tensor."""
        return dtype.widened if self.is_widened and dtype is DType.float16 else dtype
