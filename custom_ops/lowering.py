"""Lowers a region's body to a kernel, and to the index arithmetic that feeds it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnxfuse.custom_ops import tensors
from onnxfuse.custom_ops.body import Body, Operand, Role, UnsupportedError
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.expr import Expr, cast, constant, equal, in_order, make, rewrite, where
from onnxfuse.custom_ops.host.tables import MAX_STORES, MAX_SUMS, MAX_WINDOWS, RuleKind
from onnxfuse.custom_ops.kernel import Kernel, field_of, port_of
from onnxfuse.custom_ops.tensors import (
    Apply,
    Input,
    Joined,
    Known,
    Product,
    Reduced,
    Reshaped,
    Shape,
    Strided,
    Tensor,
    sources_of,
)
from onnxfuse.custom_ops.tracing import trace_values

MAX_CALLS = 256
MAX_OPERANDS = 64
"""Of a region, and of each node in it."""
MAX_RULES = 384
"""A run keeps each rule's result on the stack, in 1.3 KiB."""
MAX_PORTS = 48
"""A CUDA launch takes 4 KiB of arguments, and a port needs 64 bytes."""
MAX_EVALUATIONS = 1024
"""A value that is read through several views is evaluated once for each."""

type Site = Expr
"""A position in some tensor. Its operand, if any, is its parent; its detail is (frame, shape)."""
SPACE: Shape = make("space", DType.int64)


class Frame(NamedTuple):
    """Where an expression is evaluated: at a site's position in a tensor of some shape."""

    site: Site | None
    shape: Shape


ROOT = Frame(None, SPACE)


@dataclass(frozen=True)
class Destination:
    """Where one of a kernel's results goes."""

    output: int
    site: Site
    space: Shape
    is_whole: bool
    """Whether it is all of an output, in order, with one element for each of the space's."""
    sites_read: tuple[Site, ...]


@dataclass(frozen=True)
class Lowered:
    """A kernel, and what its ports and uniforms stand for."""

    body: Body
    kernel: Kernel
    inputs: tuple[Input, ...]
    outputs: tuple[Tensor, ...]
    loads: tuple[tuple[int, Site | None], ...]
    destinations: tuple[Destination, ...]
    windows: tuple[Site, ...]
    sums: tuple[Shape, ...]
    rows: tuple[Shape, ...]
    """The reductions' shapes."""
    rules: tuple[Shape, ...]
    """Every shape that a run works out, operands first."""

    @property
    def is_product(self) -> bool:
        """Whether it is a matrix product. Its kernel is then empty, and it is widened."""
        return isinstance(self.outputs[0], Product)


@functools.lru_cache(maxsize=1024)
def lower(body: Body) -> Lowered:
    """Raises `UnsupportedError` unless one kernel can compute the body."""
    if len(body.calls) > MAX_CALLS:
        raise UnsupportedError(f"a region holds at most {MAX_CALLS} nodes")
    counts = [len(body.inputs), *(max(len(call.inputs), call.outputs) for call in body.calls)]
    if max(counts) > MAX_OPERANDS:
        raise UnsupportedError(f"a region or node has at most {MAX_OPERANDS} inputs or outputs")
    values = trace_values(body)
    inputs = [value for value in values[: len(body.inputs)] if isinstance(value, Input)]
    outputs = [values[number] for number in body.outputs]
    if any(isinstance(value, Product) for value in values):
        return _product(body, inputs, values[-1])
    state = _Lowering(body, inputs)
    try:
        stores = [
            state.store(number, source, moves)
            for number, output in enumerate(outputs)
            for source, moves in _parts(output, ())
        ]
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"its operands' types do not fit: {error}") from error
    except RecursionError as error:
        raise UnsupportedError("the region is too deep") from error
    rules = _rules([*inputs, *outputs], [destination for *_, destination in stores], state)
    if state.rows and (state.windows or RuleKind.PAD in (tensors.parts_of(r)[0] for r in rules)):
        raise UnsupportedError("Concat and Pad do not share a kernel with a reduction")
    for what, count, limit in (
        ("steps of shape arithmetic", len(rules), MAX_RULES),
        ("outputs", len(stores), MAX_STORES),
        ("operands", len(stores) + len(state.loads), MAX_PORTS),
        ("Concat inputs", len(state.windows), MAX_WINDOWS),
        ("differently shaped sums", len(state.sums), MAX_SUMS),
    ):
        if count > limit:
            raise UnsupportedError(f"a kernel has at most {limit} {what}")
    if not stores or not inputs:
        raise UnsupportedError("the region has no inputs or no outputs")
    results, per_row, destinations = zip(*stores, strict=True)
    loaded = tuple(body.stored(inputs[number].dtype) for number, _ in state.loads)
    # Exporters spell a group norm as an instance norm between two reshapes.
    has_pieces = any(
        c.op_type in ("GroupNormalization", "InstanceNormalization") for c in body.calls
    )
    kernel = Kernel(loaded, tuple(rewrite(results, _drop_round_trip)), per_row, has_pieces)
    if state.rows and not kernel.reductions:  # as after a power of 0; the host would make rows
        raise UnsupportedError("none of its results depends on its reductions")
    return Lowered(
        body,
        kernel,
        tuple(inputs),
        tuple(outputs),
        tuple(state.loads),
        destinations,
        tuple(state.windows),
        tuple(state.sums),
        tuple(state.rows),
        rules,
    )


def _product(body: Body, inputs: list[Input], result: Tensor) -> Lowered:
    if (
        body.inputs != (Operand(result.dtype),) * 2
        or [call.inputs for call in body.calls] != [(0, 1)]
        or body.outputs != (2,)
    ):
        raise UnsupportedError("a product has a kernel only by itself, for two tensors of one type")
    body, rules = body._replace(is_widened=True), tuple(in_order([result.shape]))
    return Lowered(body, Kernel((), (), ()), tuple(inputs), (result,), (), (), (), (), (), rules)


def _rules(
    parameters: list[Tensor], destinations: list[Destination], state: _Lowering
) -> tuple[Shape, ...]:
    sites = in_order(site for d in destinations for site in (*d.sites_read, d.site))
    needed = [tensor.shape for tensor in parameters] + [d.space for d in destinations]
    needed += [*state.rows, *state.sums]
    needed += [shape for site in sites for shape in step_of(site) if shape is not None]
    return tuple(shape for shape in in_order(needed) if shape not in (tensors.ABSENT, SPACE))


def _parts(tensor: Tensor, moves: tuple[Shape, ...]) -> Iterator[tuple[Tensor, tuple[Shape, ...]]]:
    """Peels off the last views, which are cheaper as part of the store: all outputs then share one
    evaluation, and a reduction keeps its own rows."""
    match tensor:
        case Reshaped():
            yield from _parts(tensor.source, moves)
        case Strided(inverse=Expr() as inverse):
            yield from _parts(tensor.source, (inverse, *moves))
        case Joined(places=(_, *_)):
            for part, place in zip(tensor.parts, tensor.places, strict=True):
                yield from _parts(part, (place, *moves))
        case _:
            yield tensor, moves


def _drop_round_trip(expr: Expr) -> Expr:
    if expr.primitive == "cast" and expr.dtype.widened is not expr.dtype:
        (wide,) = expr.operands
        if wide.primitive == "cast" and wide.operands[0].dtype is expr.dtype:
            return wide.operands[0]
    return expr


def step_of(site: Site) -> tuple[Shape | None, Shape]:
    """A site's frame, if it is a broadcast, and its shape."""
    return site.detail  # type: ignore[return-value]


def _site(parent: Site | None, frame: Shape | None, shape: Shape) -> Site:
    return make("site", DType.int64, *([] if parent is None else [parent]), detail=(frame, shape))


def _locate(frame: Frame, shape: Shape) -> Site:
    """The position in a tensor of `shape` that broadcasts to the frame's."""
    if frame.site is not None and set(sources_of(frame.shape)) == set(sources_of(shape)):
        return frame.site
    return _site(frame.site, frame.shape, shape)


def _number[Key](item: Key, numbers: dict[Key, int]) -> int:
    return numbers.setdefault(item, len(numbers))


class _Lowering:
    def __init__(self, body: Body, inputs: list[Input]) -> None:
        self.stored = body.stored
        self.scalar_shapes = {x.shape for x in inputs if x.role is Role.SCALAR}
        self.loads: dict[tuple[int, Site | None], int] = {}
        self.windows: dict[Site, int] = {}
        self.sums: dict[Shape, int] = {}
        self.rows: dict[Shape, None] = {}
        self.values: dict[tuple[Tensor, Frame], Expr] = {}
        self.upstream: dict[Tensor, tuple[Reduced | Reshaped, ...]] = {}

    def store(
        self, output: int, tensor: Tensor, moves: tuple[Shape, ...]
    ) -> tuple[Expr, bool, Destination]:
        landmarks = self.reductions_under(tensor)
        regrouped = [found for found in landmarks if isinstance(found, Reshaped)]
        anchors = [found.source.shape for found in landmarks] + (
            [] if regrouped else [tensor.shape]
        )
        space = tensors.broadcast(anchors)
        if not any(self.spread(space) <= self.spread(anchor) for anchor in anchors):
            raise UnsupportedError("its reductions and outputs have unrelated shapes")
        if regrouped:
            if len(regrouped) > 1 or self.spread(space) != self.spread(regrouped[0].source.shape):
                raise UnsupportedError("a reduction's result is reshaped before it is used")
            # The rule fails the run unless the result has as many elements as the space.
            frame = Frame(None, tensors.rule(RuleKind.RESHAPE, space, tensor.shape, numbers=[1]))
        else:
            frame = ROOT
        value = self.value(tensor, frame)
        site = _locate(frame, tensor.shape)
        for move in moves:
            site = _site(site, None, move)
        per_row = bool(landmarks) and all(map(tensors.is_reduced, self.spread(tensor.shape)))
        is_whole = not moves and (
            bool(regrouped) or self.spread(space) == self.spread(tensor.shape)
        )
        loads, windows = list(self.loads), list(self.windows)
        sites_read = [
            loads[port_of(leaf)][1] if leaf.primitive == "load" else windows[field_of(leaf)[1]]
            for leaf in in_order([value])
            if leaf.primitive == "load" or (leaf.primitive, leaf.dtype) == ("uniform", DType.bool)
        ]
        return (
            cast(value, self.stored(tensor.dtype)),
            per_row,
            Destination(
                output,
                site,
                space,
                is_whole,
                tuple(site for site in sites_read if site is not None),
            ),
        )

    def spread(self, shape: Shape) -> set[Shape]:
        """The sources of a shape that may have more than one element."""
        return {
            source
            for source in sources_of(shape)
            if source not in self.scalar_shapes
            and (
                tensors.parts_of(source)[0] is not RuleKind.LITERAL
                or set(tensors.parts_of(source)[1]) - {1}
            )
        }

    def reductions_under(self, tensor: Tensor) -> tuple[Reduced | Reshaped, ...]:
        """The reductions that a tensor depends on, and the reshapes that come after any."""
        if tensor not in self.upstream:
            match tensor:
                case Apply(operands=operands) | Joined(parts=operands):
                    pass
                case Reshaped(source=source) | Strided(source=source) | Reduced(source=source):
                    operands = (source,)
                case _:
                    operands = ()
            found = dict.fromkeys(
                item for operand in operands for item in self.reductions_under(operand)
            )
            if isinstance(tensor, Reduced) or (found and isinstance(tensor, Reshaped)):
                found[tensor] = None
            self.upstream[tensor] = tuple(found)
        return self.upstream[tensor]

    def value(self, tensor: Tensor, frame: Frame) -> Expr:
        """The element of `tensor` that broadcasts to the frame's position, widened."""
        if (tensor, frame) not in self.values:
            if len(self.values) > MAX_EVALUATIONS:
                raise UnsupportedError("the region's views repeat too much work")
            self.values[tensor, frame] = cast(self.evaluate(tensor, frame), tensor.dtype.widened)
        return self.values[tensor, frame]

    def evaluate(self, tensor: Tensor, frame: Frame) -> Expr:
        match tensor:
            case Known() if len(tensor.value.items) == 1:
                return constant(tensor.value.items[0], tensor.dtype)
            case Input(role=Role.SCALAR):
                return make(
                    "scalar",
                    self.stored(tensor.dtype),
                    detail=_number((tensor.number, None), self.loads),
                )
            case Input(role=Role.TENSOR):
                port = _number((tensor.number, _locate(frame, tensor.shape)), self.loads)
                return make("load", self.stored(tensor.dtype), detail=port)
            case Apply():
                return tensor.formula(*[self.value(operand, frame) for operand in tensor.operands])
            case Reshaped() if self.reductions_under(tensor):
                if frame.site is not None or frame == ROOT:
                    raise UnsupportedError("a reduction's result is reshaped before it is used")
                return self.value(tensor.source, ROOT)
            case Reshaped():
                return self.value(
                    tensor.source, Frame(_locate(frame, tensor.shape), tensor.source.shape)
                )
            case Strided():
                site = _site(_locate(frame, tensor.shape), None, tensor.shape)
                return self.value(tensor.source, Frame(site, tensor.source.shape))
            case Joined():
                return self.join(tensor, _locate(frame, tensor.shape))
            case Reduced():
                return self.reduce(tensor, frame)
        raise UnsupportedError("a shape is used as data")

    def join(self, tensor: Joined, position: Site) -> Expr:
        sites = [_site(position, None, window) for window in tensor.windows]
        values = [
            self.value(part, Frame(site, part.shape))
            for part, site in zip(tensor.parts, sites, strict=False)
        ]
        for fill in tensor.parts[len(sites) :]:
            if self.spread(fill.shape):
                raise UnsupportedError("Pad's value is not a constant")
            values.append(self.value(fill, ROOT))
        result = values.pop()
        for site, value in zip(sites, values, strict=False):
            inside = make("uniform", DType.bool, detail=("windows", _number(site, self.windows)))
            result = where(inside, value, result)
        return result

    def reduce(self, tensor: Reduced, frame: Frame) -> Expr:
        if frame != ROOT:
            raise UnsupportedError("a reduction's result is sliced or transposed before it is used")
        self.rows[tensor.shape] = None
        element, source = self.value(tensor.source, ROOT), tensor.source
        if self.reductions_under(source) and all(
            map(tensors.is_reduced, self.spread(source.shape))
        ):
            return element  # Its rows have one element, even where those before were empty.
        result = make("reduce", element.dtype, element, detail=tensor.reduction)
        if tensor.reduction is not tensors.SUM:
            return result
        length = make("uniform", DType.int64, detail=("length", 0))
        if tensor.is_mean:
            # ONNX Runtime gives 0 for the mean of nothing.
            return result / cast(where(equal(length, 0), 1, length), result.dtype)
        # A tensor that is broadcast along the row has had each element added several times.
        own = make(
            "uniform", DType.int64, detail=("summed", _number(tensor.source.shape, self.sums))
        )
        return result * where(
            equal(own, length), 1, cast(own, result.dtype) / cast(length, result.dtype)
        )
