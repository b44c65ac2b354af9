"""Writes a kernel as CUDA C++ that `host.launches` starts. `prelude.cuh` holds the fixed part."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from importlib import resources

from onnxfuse.custom_ops import tensors
from onnxfuse.custom_ops.body import CUDA
from onnxfuse.custom_ops.cuda.primitives import c_type, memory_type, render
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.expr import Expr, constant, in_order
from onnxfuse.custom_ops.host import launches
from onnxfuse.custom_ops.host.tables import Box, Mode, RuleKind, Strided
from onnxfuse.custom_ops.kernel import Kernel, Level, Stage, combination, kept_by, reduction_of
from onnxfuse.custom_ops.lowering import Lowered
from onnxfuse.custom_ops.native.language import fields, size_of

ARGUMENT_BYTES = 4096
MOST_BOXES = 8
_BOXES_PER_WINDOW = {RuleKind.WINDOW: 1, RuleKind.PAD: 4}


def cuda_lanes(kernel: Kernel) -> int:
    """The elements that a thread takes at once: 16 bytes of the narrowest type, 32 of the widest."""
    sizes = [dtype.size for dtype in kernel.element_types]
    lanes = min(16 // min(sizes), 32 // max(sizes))
    return min(lanes, 8) if kernel.reductions else lanes


def boxes_per_launch(lowered: Lowered) -> int:
    """How many boxes one launch has room for: as many as a run is likely to make."""
    if lowered.kernel.reductions:
        return 1
    has_views = any(site.operands for d in lowered.destinations for site in (d.site, *d.sites_read))
    wanted = len({d.space for d in lowered.destinations}) if has_views else 1
    wanted += sum(
        _BOXES_PER_WINDOW[tensors.parts_of(site.detail[1])[0]] for site in lowered.windows
    )  # type: ignore[index]
    size = size_of(Box) + (len(lowered.loads) + len(lowered.destinations)) * size_of(Strided)
    return min(wanted, MOST_BOXES, ARGUMENT_BYTES // size)


def cuda_source(lowered: Lowered) -> str:
    """Everything that NVRTC compiles for a region."""
    kernel = lowered.kernel
    sizes = {
        "LANES": cuda_lanes(kernel),
        "PORTS": len(kernel.loads) + len(kernel.results),
        "BOXES": boxes_per_launch(lowered),
    }
    return "\n".join([_enumeration(sizes), _prelude(), kernel_source(kernel)])


def kernel_source(kernel: Kernel) -> str:
    """The part of the source that is particular to a region."""
    kernel = kernel.for_provider(CUDA)
    if not kernel.reductions:
        return _Writer(kernel).elementwise()
    return _Writer(kernel).held_rows() + "\n" + _Writer(kernel).streamed_rows()


def _enumeration(constants: dict[str, int]) -> str:
    return "enum { " + ", ".join(f"{name} = {value}" for name, value in constants.items()) + " };"


@functools.cache
def _prelude() -> str:
    shared = ("THREADS", "MOST_ROW_THREADS", "HELD", "TILE_VECTORS", "TILE_ROWS", "ALL_PHASES")
    lines = [
        _enumeration(
            {name: getattr(launches, name) for name in shared} | {m.name: m.value for m in Mode}
        )
    ]
    for struct in (Box, Strided):
        members = (
            name + (f"[{field.count}]" if field.count else "")
            for name, field in fields(struct).items()
        )
        lines.append(f"struct {struct.__name__} {{ long long {', '.join(members)}; }};")
    return "\n".join(
        [*lines, resources.files(__package__).joinpath("prelude.cuh").read_text("utf-8")]
    )


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.depth = 0
        self.numbers: dict[Expr, int] = {}
        self.names: dict[Expr, str] = {}
        ports = enumerate(zip(kernel.results, kernel.per_row, strict=True), len(kernel.loads))
        self.stores = [(port, result, per_row) for port, (result, per_row) in ports]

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
    def function(self, name: str, threads: str) -> Iterator[None]:
        head = f'extern "C" __global__ void __launch_bounds__({threads})'
        with self.block(f"{head} {name}(const __grid_constant__ Launch launch)"):
            self.line("const Work& work = launch.work[BOXES > 1 ? blockIdx.x : 0];")
            self.write(self.kernel.invariants(self.kernel.results, Level.LAUNCH), self.names)
            yield

    def number(self, expr: Expr) -> int:
        return self.numbers.setdefault(expr, len(self.numbers))

    def write(self, expressions: Iterable[Expr], names: dict[Expr, str], held: str = "") -> None:
        for expr in expressions:
            if expr in names:
                continue
            match expr.primitive, expr.detail:
                case "constant", _:
                    names[expr] = render(expr, [])
                    continue
                case "load", port:
                    value = f"in{port}{held}[lane]"
                case "scalar", port:
                    value = f"*(const {memory_type(expr.dtype)}*)work.port[{port}].address"
                case "uniform", (field, position):
                    is_list = fields(Box)[field].count
                    value = f"work.{field}" + (
                        f" >> {position} & 1"
                        if expr.dtype is DType.bool
                        else f"[{position}]"
                        if is_list
                        else ""
                    )
                case _:
                    value = render(expr, [names[operand] for operand in expr.operands])
            names[expr] = f"v{self.number(expr)}"
            self.line(f"const {c_type(expr.dtype)} {names[expr]} = {value};")

    def elementwise(self) -> str:
        (stage,) = self.kernel.stages(keep=False, reload=True)
        stride = "for (unsigned item = blockIdx.y * THREADS + threadIdx.x; item < work.items; item += gridDim.y * THREADS)"
        with self.function("fused", "THREADS"), self.block(stride):
            self.line("const Place place = place_of(work, item);")
            for load in _loads(stage):
                self.line(
                    f"auto in{load.detail} = load<{memory_type(load.dtype)}, false>(work, {load.detail}, place);"
                )
            self.vector(stage, "false", "", [])
        return "\n".join(self.lines) + "\n"

    def vector(self, stage: Stage, one_loop: str, held: str, later: list[Expr]) -> None:
        """Computes a stage for the elements at `place`, whose loads have been started."""
        stores = (
            []
            if stage.reductions
            else [(port, result) for port, result, per_row in self.stores if not per_row]
        )
        for load in _loads(stage):
            self.line(f"spread(work, {load.detail}, in{load.detail}{held});")
        for port, result in stores:
            self.line(f"Pack<{memory_type(result.dtype)}> out{port};")
        with self.block("EACH_LANE"):
            names = self.names | {
                expr: f"kept{self.number(expr)}[held][lane]" for expr in stage.recalls
            }
            self.write(stage.steps, names, held)
            for expr in filter(later.__contains__, stage.steps):
                self.line(f"kept{self.number(expr)}[held][lane] = {names[expr]};")
            for reduce in stage.reductions:
                part, combine = f"part{self.number(reduce)}", f"combine{self.number(reduce)}"
                self.line(
                    f"if (lane < place.count) {part} = {combine}({part}, {names[reduce.operands[0]]});"
                )
            for port, result in stores:
                self.line(f"out{port}.set(lane, {names[result]});")
        for port, result in stores:
            self.line(
                f"store<{memory_type(result.dtype)}, {one_loop}>(work, {port}, place, out{port});"
            )

    @contextlib.contextmanager
    def rows(self, name: str) -> Iterator[None]:
        with self.function(name, "MOST_ROW_THREADS"):
            for reduce in self.kernel.reductions:
                a, b, result = combination(reduce)
                kind, names = c_type(reduce.dtype), {a: "a", b: "b"}
                with self.block(
                    f"const auto combine{self.number(reduce)} = []({kind} a, {kind} b)", ";"
                ):
                    self.write(in_order([result]), names)
                    self.line(f"return {names[result]};")
            self.line("const unsigned rows = blockDim.x >> work.row_shift;")
            with self.block(
                "for (unsigned first = blockIdx.y * rows; first < work.count; first += gridDim.y * rows)"
            ):
                self.line("const Row row = row_of(work, first);")
                yield

    def start_stage(self, stage: Stage) -> None:
        self.write(self.kernel.invariants(stage.roots, Level.ROW), self.names)
        for reduce in stage.reductions:
            self.line(f"{c_type(reduce.dtype)} part{self.number(reduce)} = {_start(reduce)};")
        for port, result, per_row in [] if stage.reductions else self.stores:
            if per_row:
                is_writer = (
                    f"row.exists && row.thread == 0 && blockIdx.x == 0 && work.port[{port}].address"
                )
                place = f"({memory_type(result.dtype)}*)(work.port[{port}].address + row.offset[{port}])"
                self.line(f"if ({is_writer}) *{place} = {self.names[result]};")

    def finish_stage(self, stage: Stage) -> None:
        for reduce in stage.reductions:
            number = self.number(reduce)
            self.names[reduce] = f"v{number}"
            self.line(
                f"const {c_type(reduce.dtype)} v{number} = across(row, part{number}, combine{number});"
            )

    def vectors(self, stage: Stage, one_loop: str, first: str, later: list[Expr]) -> None:
        """Computes a stage for HELD vectors, starting all their loads before using any."""
        place = (
            f"const Place place = place_in<{one_loop}>(work, row, {first} + held * row.threads);"
        )
        for load in _loads(stage):
            self.line(f"Pack<{memory_type(load.dtype)}> in{load.detail}[HELD];")
        if _loads(stage):
            with self.block("EACH_HELD"):
                self.line(place)
                for load in _loads(stage):
                    arguments = (
                        f"<{memory_type(load.dtype)}, {one_loop}>(work, {load.detail}, place)"
                    )
                    self.line(f"in{load.detail}[held] = load{arguments};")
        with self.block("EACH_HELD"):
            self.line(place)
            self.line("if (place.count <= 0) continue;")
            self.vector(stage, one_loop, "[held]", later)

    def held_rows(self) -> str:
        """Rows that fit in registers are read once."""
        stages = self.kernel.stages(keep=True, reload=False)
        with self.rows("fused"):
            for expr in kept_by(stages):
                self.line(f"{c_type(expr.dtype)} kept{self.number(expr)}[HELD][LANES];")
            for number, stage in enumerate(stages):
                self.start_stage(stage)
                if stage.reductions or not all(self.kernel.per_row):
                    with self.block(""):
                        self.vectors(stage, "true", "row.thread", kept_by(stages[number + 1 :]))
                self.finish_stage(stage)
        return "\n".join(self.lines) + "\n"

    def streamed_rows(self) -> str:
        """Longer rows are read again for each stage, and may be shared among blocks."""
        loop = (
            "for (long long at = blockIdx.x * row.threads * HELD; at * LANES < work.length; "
            "at += gridDim.x * row.threads * HELD)"
        )
        with self.rows("streamed"):
            for phase, stage in enumerate(self.kernel.stages(keep=False, reload=True)):
                self.start_stage(stage)
                if not stage.reductions:
                    if not all(self.kernel.per_row):
                        with self.block(loop):
                            self.vectors(stage, "false", "unsigned(at) + row.thread", [])
                    continue
                numbered = [
                    (self.kernel.reductions.index(r), self.number(r), r) for r in stage.reductions
                ]
                with self.block(f"if (work.phase > {phase})"):
                    for slot, number, _ in numbered:
                        self.line(
                            f"part{number} = from_partials(work, row, {slot}, part{number}, combine{number});"
                        )
                with self.block(f"else {loop}"):
                    self.vectors(stage, "false", "unsigned(at) + row.thread", [])
                self.finish_stage(stage)
                with self.block(f"if (work.phase == {phase})"):
                    for slot, number, reduce in numbered:
                        place = f"partials<{c_type(reduce.dtype)}>(work, row, {slot})[blockIdx.x]"
                        self.line(f"if (row.thread == 0) {place} = v{number};")
                    self.line("continue;")
        return "\n".join(self.lines) + "\n"


def _loads(stage: Stage) -> list[Expr]:
    return [expr for expr in stage.steps if expr.primitive == "load"]


def _start(reduce: Expr) -> str:
    return render(constant(reduction_of(reduce).start, reduce.dtype), [])
