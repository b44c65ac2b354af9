"""The record kept for each value, and a node as an inference rule sees it."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxfuse.patterns.facts.dims import Dim, Polynomial, Shape, Symbols, example, resolve

type Array = NDArray[Any]

MAX_CONSTANT = 1024  # Elements of a constant whose contents are followed.
MAX_ITEMS = 64  # Elements of a tensor whose contents are followed symbolically.
INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
_COMPARABLE = frozenset(
    ir.AttributeType[kind + plural] for kind in ("INT", "FLOAT", "STRING") for plural in ("", "S")
)


class Unproven(Exception):
    """A rule needs something that is not known."""


# Rules index and unpack freely, so these are what an invalid node raises. Such a node may sit in
# a branch that never runs, and then it is no error: nothing is known of its outputs.
NO_ANSWER = (Unproven, LookupError, ValueError, TypeError, ArithmeticError)


@dataclass(eq=False, slots=True)
class Info:
    """What is known of one value."""

    dtype: ir.DataType | None = None
    dims: Shape | None = None
    contents: Array | ir.TensorProtocol | None = None  # An array of objects holds dimensions.
    constant: bool = False
    from_shapes: bool = False
    element_type: ir.DataType | None = None  # Of a sequence or an optional.

    @property
    def shape(self) -> Shape | None:
        dims = self.dims
        for dim in dims or ():
            if type(dim) is Polynomial:
                for atom in dim.atoms:
                    if atom.equals is not None:
                        self.dims = tuple(map(resolve, dims or ()))
                        return self.dims
        return dims

    @property
    def size(self) -> float:
        """The number of elements, or infinity if it is not a constant."""
        shape = self.shape
        if shape is None or Polynomial in map(type, shape):
            return math.inf
        return math.prod(shape)  # type: ignore[arg-type]

    @property
    def data(self) -> Array | None:
        """The contents, concrete or symbolic. A stored tensor is read on first use."""
        contents = self.contents
        if contents is not None and not isinstance(contents, np.ndarray):
            self.contents = read(contents)
            return self.contents
        return contents

    @property
    def array(self) -> Array | None:
        """The contents, if they are the same in every run."""
        data = self.data
        if data is None or data.dtype != object:
            return data
        items = self.items or ()
        if self.dtype is None or not all(isinstance(item, int) for item in items):
            return None
        self.contents = np.array(items).astype(self.dtype.numpy()).reshape(data.shape)
        return self.contents

    @property
    def items(self) -> Shape | None:
        """The contents of an integer or boolean tensor, flattened."""
        if self.dtype is None or not (self.dtype.is_integer() or self.dtype == ir.DataType.BOOL):
            return None
        data = self.data
        if data is None:
            return None
        flat = data.ravel().tolist()
        return tuple(resolve(item) if isinstance(item, Polynomial) else int(item) for item in flat)


def read(tensor: ir.TensorProtocol) -> Array:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    array = np.array(tensor.numpy())
    tensor.release()  # Its mapping holds memory and a file descriptor.
    return array


def of_tensor(tensor: ir.TensorProtocol) -> Info:
    dims: tuple[int, ...] = tensor.shape.dims  # type: ignore[assignment]
    readable = math.prod(dims) <= MAX_CONSTANT and tensor.dtype != ir.DataType.STRING
    return Info(tensor.dtype, dims, tensor if readable else None, constant=True)


def setting(attribute: ir.Attr) -> Hashable:
    """Equal for two attributes only if their values are."""
    value = attribute.value
    if attribute.type in _COMPARABLE:
        return repr(tuple(value) if isinstance(value, list) else value)  # Tells -0.0 from 0.0.
    if (
        attribute.type == ir.AttributeType.TENSOR
        and value.size <= MAX_ITEMS
        and value.dtype.name != "STRING"
    ):
        return value.dtype, tuple(value.shape), value.tobytes()
    return id(attribute)


def joiner(symbols: Symbols) -> Callable[[Info, Info], Info]:
    """For one choice, as of a branch or a caller: what holds of a value that is either of two."""
    choice = object()

    def join(a: Info, b: Info) -> Info:
        first, second = a.shape, b.shape
        joined = Info(
            a.dtype if a.dtype == b.dtype else None,
            constant=a.constant and b.constant,
            from_shapes=a.from_shapes and b.from_shapes,
            element_type=a.element_type if a.element_type == b.element_type else None,
        )
        if first == second:
            joined.dims = first
            if joined.dtype and a.contents is not None and _key(a) == _key(b) is not None:
                joined.contents = a.contents
        elif first is not None and second is not None and len(first) == len(second):
            joined.dims = tuple(
                x if x == y else symbols.apply("either", (x, y), example(x), tag=choice)
                for x, y in zip(first, second, strict=True)
            )
        return joined

    return join


def _key(info: Info) -> bytes | Shape | None:
    return info.items if info.array is None else info.array.tobytes()


def symbolic(items: Sequence[Dim], shape: tuple[int, ...]) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array.reshape(shape)


@dataclass(slots=True)
class Site:
    """A node with what is known of its inputs. Accessors raise `Unproven` rather than guess."""

    node: ir.Node
    inputs: list[Info | None]
    attributes: Mapping[str, ir.Attr]
    opset: int
    symbols: Symbols
    always_runs: bool

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def input(self, index: int) -> Info:
        info = self.inputs[index]
        if info is None:
            raise Unproven
        return info

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.attributes.get(name)
        return default if attribute is None else attribute.value

    def shape(self, index: int = 0) -> Shape:
        shape = self.input(index).shape
        if shape is None:
            raise Unproven
        return shape

    def items(self, index: int) -> Shape:
        """An integer input's contents. Those that depend on data get atoms of their own."""
        info = self.input(index)
        if info.contents is None and info.dtype in INDEX_TYPES and info.size <= MAX_ITEMS:
            unknowns = [self.symbols.fresh(128, -math.inf) for _ in range(int(info.size))]
            info.contents = symbolic(unknowns, integers(self.shape(index)))
        items = info.items
        if items is None:
            raise Unproven
        return items

    def operand(self, index: int, name: str) -> Shape | None:
        """A list that is an attribute in old opsets and an input in new ones. None if omitted."""
        if name in self.attributes:
            return tuple(self.attribute(name))
        return self.items(index) if self.has(index) else None

    def axis(self, default: int, rank: int) -> int:
        return normalize([self.attribute("axis", default)], rank)[0]

    def require_equal(self, a: Dim, b: Dim) -> None:
        """Notes that the node fails unless two dimensions are equal."""
        if self.always_runs and a != b:
            self.symbols.equate(a, b)


def integers(dims: Sequence[Dim]) -> tuple[int, ...]:
    known = tuple(dim for dim in dims if isinstance(dim, int))
    if len(known) != len(dims):
        raise Unproven
    return known


def normalize(axes: Sequence[Dim], rank: int) -> list[int]:
    """Axes counted from the front."""
    return [range(rank)[axis] for axis in integers(axes)]
