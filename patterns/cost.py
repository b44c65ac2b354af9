"""What nodes cost in ONNX Runtime, and what they would cost as one kernel, in microseconds.

A time is a launch, plus bytes over bandwidth, plus instructions over throughput, on the plausible
shapes that `Facts.example` gives. Only ratios matter, and no figure is read from the machine that
optimizes, so a model fuses alike everywhere. `benchmarks/costs.py` measures those four rates and
the slowness of activations: they are from an AMD EPYC and an NVIDIA H200. The rest are estimates.
"""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.custom_ops.body import CPU, CUDA, Body, Role
from onnxfuse.custom_ops.lowering import lower
from onnxfuse.patterns.editing import attribute, is_op
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.steps import DTYPES, PICKS, Kind, Source, Step


@dataclass(frozen=True)
class Machine:
    """One provider's constants."""

    launch: float
    """One node on tiny tensors."""
    alias: float
    """One Reshape."""
    bytes_per_us: float
    instructions_per_us: float
    """For one element each."""
    slowness: Mapping[str, float]
    """How much longer than our kernel ONNX Runtime takes for one op on large tensors, where the two
    clearly differ. A lone op is fused only for that reason."""
    turned_rows: float
    """The extra traffic, as a multiple of a tensor, when a reduction reaches it transposed."""
    widens_float16: bool = False
    """Whether ONNX Runtime computes float16 ops in float32, with casts where the type must show."""


SHUFFLE = "Transpose, shuffle"
"""One after a Reshape, of five or more axes, that moves the last: a pixel shuffle. ONNX Runtime
may cancel other transposes or fold them into a Conv, and runs most of them as fast as we do."""


def _each(op_types: str, factor: float) -> dict[str, float]:
    return dict.fromkeys(op_types.split(), factor)


MACHINES = {
    CPU: Machine(
        launch=0.4,
        alias=0.3,
        bytes_per_us=40e3,
        instructions_per_us=56e3,
        slowness=_each("Mish Softplus", 10)
        | _each("Sin Cos PRelu", 6)
        | _each("Elu Atan", 3)
        | _each("Log Gelu HardSwish ReduceL2 InstanceNormalization GroupNormalization", 1.7)
        | _each("Softmax LogSoftmax", 0.8)
        | {SHUFFLE: 3},
        turned_rows=1,
        widens_float16=True,
    ),
    CUDA: Machine(
        launch=4.7,
        alias=0.44,
        bytes_per_us=4.1e6,
        instructions_per_us=68e6,
        slowness=_each("Mish Swish Celu InstanceNormalization GroupNormalization", 2),
        turned_rows=4,
    ),
}
HOST_TRIP = 30.0
"""Copying to the host and back, around an op that ONNX Runtime cannot run on CUDA."""
CPU_ONLY = _each("Acos Acosh Asin Asinh Atan Atanh Cosh Mean Sinh Tan", 10)
"""Those ops, and how much slower than a kernel on CUDA that makes them."""
_ITEM_SIZES: dict[object, int] = {given: dtype.size for given, dtype in DTYPES.items()}
UNKNOWN_SIZE = 1 << 16
"""The elements assumed of a tensor whose rank is unknown."""
LEAST_GAIN = 0.1
"""A region must save this share of its nodes' time, and most of a launch."""


@functools.lru_cache(maxsize=4096)
def instructions(body: Body, provider: str) -> int:
    """Roughly, the arithmetic that a body takes for each element of a launch."""
    return lower(body).kernel.for_provider(provider).instructions


class Costs:
    """Estimates for one provider."""

    def __init__(self, provider: str, facts: Facts, main: ir.Graph) -> None:
        self.edges = {*main.inputs, *main.outputs}
        self.provider, self.machine, self.facts = provider, MACHINES[provider], facts
        self.elements = functools.cache(self._elements)
        self.size = functools.cache(self._size)

    def _elements(self, value: ir.Value) -> int:
        """A plausible number of elements."""
        shape = self.facts.example(value)
        return UNKNOWN_SIZE if shape is None else math.prod(shape)

    def _size(self, value: ir.Value) -> int:
        """A value's bytes."""
        return self.elements(value) * _ITEM_SIZES.get(self.facts.dtype(value), 4)

    def _is_widened(self, value: ir.Value) -> bool:
        return self.machine.widens_float16 and self.facts.dtype(value) == ir.DataType.FLOAT16

    def traffic(self, inputs: Iterable[Source], outputs: Iterable[ir.Value]) -> int:
        """The bytes of reading each input and writing each output once."""
        tensor = Role.TENSOR
        read = [value for value, operand in inputs if operand.role is tensor]
        return sum(map(self.size, [*read, *outputs]))

    def unfused_traffic(self, step: Step) -> int:
        """The bytes that one node moves."""
        if step.is_alias:
            return 0
        if step.node.op_type in PICKS:
            return 2 * self.size(step.outputs[0])
        return self.traffic(dict.fromkeys(step.sources()), step.outputs)

    def unfused(self, step: Step, work: int, span: int) -> float:
        """One node in ONNX Runtime, that takes `work` instructions for each of `span` elements."""
        machine, op_type = self.machine, step.node.op_type
        if step.is_alias:
            return machine.alias
        moved = self.unfused_traffic(step) * (2 if self._is_widened(step.outputs[0]) else 1)
        time = moved / machine.bytes_per_us + work * span / machine.instructions_per_us
        if self.provider == CUDA and op_type in CPU_ONLY:
            return HOST_TRIP + CPU_ONLY[op_type] * time
        return machine.launch + time * machine.slowness.get(self._kind(step), 1)

    def _kind(self, step: Step) -> str:
        """A step's key in `Machine.slowness`."""
        if step.node.op_type != "Transpose":
            return step.node.op_type
        source, order = step.sources()[0][0], attribute(step.node, "perm", ())
        follows_reshape = (before := source.producer()) is not None and is_op(before, "Reshape")
        is_wide = _ITEM_SIZES[self.facts.dtype(source)] >= 4
        turns = len(order) >= 5 and order[-1] != len(order) - 1
        return SHUFFLE if follows_reshape and is_wide and turns else "Transpose"

    def unread(self, steps: Sequence[Step], inputs: Iterable[Source]) -> int:
        """The bytes of a region's inputs that its slices pass over."""
        wanted = dict.fromkeys((value for value, _ in inputs), 0)
        for step in steps:
            for value, _ in step.sources():
                if value in wanted:
                    wanted[value] += self.size(
                        step.outputs[0] if step.node.op_type in PICKS else value
                    )
        return sum(max(self.size(value) - size, 0) for value, size in wanted.items())

    def turned(self, steps: Sequence[Step]) -> int:
        """The extra bytes that transposes of the last axis cost a region with a reduction."""
        orders = (
            (step, attribute(step.node, "perm", (0, 0)))
            for step in steps
            if step.node.op_type == "Transpose"
        )
        moved = sum(
            self.size(step.outputs[0])
            for step, order in orders
            if order and order[-1] != len(order) - 1
        )
        return int(self.machine.turned_rows * moved)

    def fused(
        self,
        inputs: Collection[Source],
        outputs: list[ir.Value],
        extra: int,
        work: int,
        launches: int,
    ) -> float:
        """One kernel, that takes `work` instructions in all, and moves `extra` bytes more."""
        machine, moved = self.machine, self.traffic(inputs, outputs) + extra
        return (
            launches * machine.launch
            + moved / machine.bytes_per_us
            + work / machine.instructions_per_us
        )

    def widens(
        self, steps: Sequence[Step], inputs: Iterable[Source], outputs: Iterable[ir.Value]
    ) -> bool:
        """Whether a region must be widened, lest it round a value that ONNX Runtime does not."""
        nodes = {step.node for step in steps}
        return any(step.kind is not Kind.VIEW for step in steps) and any(
            value not in self.edges
            or (value.producer() in nodes and not nodes.issuperset(value.consumers()))
            for value in self._halves(inputs, outputs)
        )

    def _halves(self, inputs: Iterable[Source], outputs: Iterable[ir.Value]) -> list[ir.Value]:
        variables = [value for value, _ in inputs if not self.facts.is_constant(value)]
        return list(filter(self._is_widened, [*variables, *outputs]))

    def pays(
        self,
        steps: Sequence[Step],
        unfused: float,
        fused: float,
        inputs: Collection[Source],
        outputs: Collection[ir.Value],
    ) -> bool:
        """Whether a saving is clear enough to act on."""
        # A reshape saves nothing: our host function has to work out its shape too.
        unfused -= self.machine.alias * sum(step.is_alias for step in steps)
        widens = self.widens(steps, inputs, outputs)
        for value in self._halves(inputs, outputs):
            one_pass = self.size(value) / self.machine.bytes_per_us
            cast, is_edge = self.machine.launch + 3 * one_pass, value in self.edges
            if widens:  # Twice the bytes. At the model's edge, a view would have needed no cast.
                fused += one_pass + cast * is_edge
            else:  # At the model's edge we save ONNX Runtime a cast, and inside it we cause one.
                fused += -cast if is_edge else cast
        return unfused - fused >= max(LEAST_GAIN * unfused, 0.6 * self.machine.launch)
