"""Writes a kernel as CUDA C++ that `host.launches` starts. `prelude.cuh` holds the fixed part."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import NamedTuple

from onnxfuse.custom_ops import tensors
from onnxfuse.custom_ops.body import CUDA
from onnxfuse.custom_ops.cuda.primitives import c_type, memory_type, render
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.expr import Expr, constant, in_order
from onnxfuse.custom_ops.host import launches
from onnxfuse.custom_ops.host.tables import Box, Mode, Outside, RuleKind
from onnxfuse.custom_ops.kernel import (
    Kernel,
    Level,
    Stage,
    combination,
    field_of,
    kept_by,
    port_of,
    reduction_of,
)
from onnxfuse.custom_ops.lowering import Lowered
from onnxfuse.custom_ops.native.language import fields, size_of

ARGUMENT_BYTES = 4096
MOST_BOXES = 9


def cuda_lanes(kernel: Kernel) -> int:
    """The elements in a thread's vector: 16 bytes of the narrowest type, 32 of the widest."""
    sizes = [dtype.size for dtype in kernel.element_types]
    lanes = min(16 // min(sizes), 32 // max(sizes))
    return min(lanes, 8) if kernel.reductions else lanes


def boxes_per_launch(lowered: Lowered) -> int:
    """How many boxes one launch has room for: as many as a run is likely to make."""
    if lowered.kernel.reductions:
        return 1
    has_views = any(site.operands for d in lowered.destinations for site in (d.site, *d.sites_read))
    wanted = len({d.space for d in lowered.destinations}) if has_views else 1
    wanted += len(lowered.windows)
    for kind, numbers in map(tensors.parts_of, lowered.rules):
        # A Pad usually has four sides, and four corners too where it repeats elements.
        wanted += 0 if kind is not RuleKind.PAD else 3 if numbers == (Outside.NOTHING,) else 8
    size = size_of(Box) + (len(lowered.loads) + len(lowered.destinations)) * launches.NARROW_PORT
    return min(wanted, MOST_BOXES, ARGUMENT_BYTES // size)


def cuda_source(lowered: Lowered) -> str:
    """Everything that NVRTC compiles for a region."""
    kernel = lowered.kernel
    sizes = {
        "LANES": cuda_lanes(kernel),
        "PORTS": len(kernel.loads) + len(kernel.results),
        "BOXES": boxes_per_launch(lowered),
    }
    number = f"typedef {'long long' if kernel.reductions else 'int'} PortNumber;"
    return "\n".join([_enumeration(sizes), number, _prelude(), kernel_source(kernel)])


class _Variant(NamedTuple):
    """One of a region's kernels: its name, and the arguments of the prelude's templates."""

    name: str
    lanes: str
    places: str
    offset: str = "unsigned"


def kernel_source(kernel: Kernel) -> str:
    """The part of the source that is particular to a region."""
    kernel = kernel.for_provider(CUDA)
    if kernel.reductions:
        lines = _Writer(kernel, _Variant("held", "LANES", "PLACES")).held_rows()
        lines += _Writer(kernel, _Variant("held_elements", "1", "HELD")).held_rows()
        lines += _Writer(kernel, _Variant("vectors", "LANES", "STREAMED")).streamed_rows()
        lines += _Writer(kernel, _Variant("elements", "1", "PLACES", "long long")).streamed_rows()
    else:
        lines = _Writer(kernel, _Variant("vectors", "LANES", "1")).elementwise()
        lines += _Writer(kernel, _Variant("elements", "1", "PLACES")).elementwise()
    return "\n".join(lines)


def _enumeration(constants: dict[str, int]) -> str:
    return "enum { " + ", ".join(f"{name} = {value}" for name, value in constants.items()) + " };"


@functools.cache
def _prelude() -> str:
    shared = "THREADS ROW_THREADS PLACES HELD STREAMED TILE BOX_RANK NARROW_PORT"
    constants = {name: getattr(launches, name) for name in shared.split()}
    lines = [_enumeration(constants), _enumeration({mode.name: mode.value for mode in Mode})]
    members = (name + (f"[{f.count}]" if f.count else "") for name, f in fields(Box).items())
    lines.append(f"struct Box {{ long long {', '.join(members)}; }};")
    fixed = resources.files(__package__).joinpath("prelude.cuh").read_text("utf-8")
    return "\n".join([*lines, fixed])


class _Writer:
    """Writes one kernel function."""

    def __init__(self, kernel: Kernel, variant: _Variant) -> None:
        self.kernel, self.variant = kernel, variant
        self.lines: list[str] = []
        self.depth = 0
        self.numbers: dict[Expr, int] = {}
        self.names: dict[Expr, str] = {}

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextlib.contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.line("}" + tail)

    @contextlib.contextmanager
    def function(self, threads: str) -> Iterator[None]:
        self.line(f'extern "C" __global__ void __launch_bounds__({threads})')
        with self.block(f"{self.variant.name}(const __grid_constant__ Launch launch)", "\n"):
            self.line(f"enum {{ L = {self.variant.lanes}, N = {self.variant.places} }};")
            self.line("const Work& work = launch.work[BOXES > 1 ? blockIdx.x : 0];")
            self.write(self.kernel.invariants(self.kernel.results, Level.LAUNCH), self.names)
            yield

    def name(self, prefix: str, expr: Expr) -> str:
        return f"{prefix}{self.numbers.setdefault(expr, len(self.numbers))}"

    def define(self, expr: Expr, value: str, names: dict[Expr, str]) -> None:
        names[expr] = self.name("v", expr)
        self.line(f"const {c_type(expr.dtype)} {names[expr]} = {value};")

    def write(self, expressions: Iterable[Expr], names: dict[Expr, str]) -> None:
        for expr in expressions:
            if expr in names:
                continue
            match expr.primitive:
                case "constant":
                    names[expr] = render(expr, [])
                    continue
                case "load":
                    value = f"in{port_of(expr)}[n][lane]"
                case "scalar":
                    value = f"*(const {memory_type(expr.dtype)}*)work.port[{port_of(expr)}].address"
                case "uniform":
                    field, position = field_of(expr)
                    index = f"[{position}]" if fields(Box)[field].count else ""
                    bit = f" >> {position} & 1" if expr.dtype is DType.bool else ""
                    value = f"work.{field}{index}{bit}"
                case _:
                    value = render(expr, [names[operand] for operand in expr.operands])
            self.define(expr, value, names)

    def elementwise(self) -> list[str]:
        (stage,) = self.kernel.stages(keep=False, reload=True)
        loop = (
            "for (unsigned share = blockIdx.y; share < unsigned(work.shares); share += gridDim.y)"
        )
        with self.function("THREADS"), self.block(loop):
            self.compute(stage, "places_of<L, N>(work, share)", [])
        return self.lines

    def compute(self, stage: Stage, places: str, later: list[Expr]) -> None:
        """Computes a stage at a thread's places, starting all their loads before using any."""
        stores = [] if stage.reductions else self.kernel.stores(per_row=False)
        self.line(f"const auto places = {places};")
        for load in stage.loads:
            port, kind = port_of(load), memory_type(load.dtype)
            self.line(f"Loaded<{kind}, L, N> in{port}[N];")
            self.line(f"EACH(n, N) in{port}[n] = load<{kind}, L>(work, {port}, places, n);")
        with self.block("EACH(n, N) if (places.exists[n])"):
            for load in stage.loads:
                self.line(f"spread(work, {port_of(load)}, in{port_of(load)}[n]);")
            for port, result in stores:
                self.line(f"Pack<{memory_type(result.dtype)}, L> out{port};")
            with self.block("EACH(lane, L)"):
                names = self.names | {e: f"{self.name('kept', e)}[n][lane]" for e in stage.recalls}
                self.write(stage.steps, names)
                for expr in filter(later.__contains__, stage.steps):
                    self.line(f"{self.name('kept', expr)}[n][lane] = {names[expr]};")
                for reduce in stage.reductions:
                    part, combine = self.name("part", reduce), self.name("combine", reduce)
                    self.line(f"{part} = {combine}({part}, {names[reduce.operands[0]]});")
                for port, result in stores:
                    self.line(f"out{port}.set(lane, {names[result]});")
            for port, _ in stores:
                self.line(f"store(work, {port}, places, n, out{port});")

    @contextlib.contextmanager
    def rows(self) -> Iterator[None]:
        with self.function("ROW_THREADS"):
            for reduce in self.kernel.reductions:
                a, b, result = combination(reduce)
                kind, names = c_type(reduce.dtype), {a: "a", b: "b"}
                head = f"const auto {self.name('combine', reduce)} = []({kind} a, {kind} b)"
                with self.block(head, ";"):
                    self.write(in_order([result]), names)
                    self.line(f"return {names[result]};")
            self.line("const unsigned rows = blockDim.x >> work.row_shift;")
            start, step = "blockIdx.y * rows", "gridDim.y * rows"
            with self.block(f"for (unsigned first = {start}; first < work.count; first += {step})"):
                self.line(f"const auto row = row_of<{self.variant.offset}>(work, first);")
                yield

    def start_stage(self, stage: Stage) -> bool:
        """Does a stage's work for the row as a whole. Returns whether elements have any."""
        self.write(self.kernel.invariants(stage.roots, Level.ROW), self.names)
        for reduce in stage.reductions:
            start = render(constant(reduction_of(reduce).start, reduce.dtype), [])
            self.line(f"{c_type(reduce.dtype)} {self.name('part', reduce)} = {start};")
        for port, result in [] if stage.reductions else self.kernel.stores(per_row=True):
            kind = memory_type(result.dtype)
            self.line(f"store_for_row<{kind}>(work, {port}, row, {self.names[result]});")
        return bool(stage.reductions or self.kernel.stores(per_row=False))

    def finish_stage(self, stage: Stage) -> None:
        for reduce in stage.reductions:
            part, combine = self.name("part", reduce), self.name("combine", reduce)
            self.define(reduce, f"across(row, {part}, {combine})", self.names)

    def held_rows(self) -> list[str]:
        """Rows that fit in registers are read once."""
        stages = self.kernel.stages(keep=True, reload=False)
        with self.rows():
            for expr in kept_by(stages):
                self.line(f"{c_type(expr.dtype)} {self.name('kept', expr)}[N][L];")
            for number, stage in enumerate(stages):
                if self.start_stage(stage):
                    with self.block(""):
                        later = kept_by(stages[number + 1 :])
                        self.compute(stage, "places_in<L, N>(work, row, 1, 0)", later)
                self.finish_stage(stage)
        return self.lines

    def streamed_rows(self) -> list[str]:
        """Longer rows are read again for each stage, and may be shared among blocks."""
        first, step = (f"{blocks}.x * row.threads * N" for blocks in ("blockIdx", "gridDim"))
        loop = f"for (unsigned at = {first}; at < unsigned(work.length) / L; at += {step})"
        with self.rows():
            for phase, stage in enumerate(self.kernel.stages(keep=False, reload=True)):
                if not self.start_stage(stage):
                    continue
                slots = {
                    reduce: self.kernel.reductions.index(reduce) for reduce in stage.reductions
                }
                with self.block(f"if (work.phase > {phase})"):
                    for reduce, slot in slots.items():
                        part, combine = self.name("part", reduce), self.name("combine", reduce)
                        self.line(f"{part} = from_partials(work, row, {slot}, {part}, {combine});")
                with self.block(f"else {loop}"):
                    self.compute(stage, "places_in<L, N>(work, row, work.row_rank, at)", [])
                self.finish_stage(stage)
                with self.block(f"if (work.phase == {phase})"):
                    for reduce, slot in slots.items():
                        self.line(f"leave_partial(work, row, {slot}, {self.names[reduce]});")
                    self.line("continue;")
        return self.lines
