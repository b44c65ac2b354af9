"""Writes a kernel as an LLVM function that `host.tiles` calls for each tile."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxfuse.custom_ops.body import CPU
from onnxfuse.custom_ops.cpu.primitives import Vectors, memory_type
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.expr import Expr, constant, in_order
from onnxfuse.custom_ops.host.tables import Box
from onnxfuse.custom_ops.host.tiles import Stream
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
from onnxfuse.custom_ops.native.assembly import Assembly
from onnxfuse.custom_ops.native.language import WORD, fields, size_of
from onnxfuse.custom_ops.native.machine import Processor

SUM_BLOCK = 64
"""Vectors that are added up before their total joins the row's, which keeps long sums accurate."""
PREFETCH = 2048
"""Bytes ahead. It takes a fifth off short rows with gaps, such as rotary embedding's halves."""
PARAMETERS = (
    "ptr %box, ptr %streams, i64 %length, i64 %pieces, i64 %rows, ptr %scratch, i64 %spread"
)
"""`length` is that of a piece. A row is one piece, unless `Kernel.has_pieces`."""
ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


@dataclass(frozen=True)
class CpuSource:
    """LLVM assembly that defines `@kernel`, and what the host function must know about it."""

    text: str
    lanes: int
    cost: int
    carried: int


def cpu_source(kernel: Kernel, processor: Processor) -> CpuSource:
    """The kernel for one processor."""
    is_x86 = processor.triple.startswith("x86")
    kernel = kernel.for_provider(CPU, converts_float16=processor.has("f16c") or not is_x86)
    register = 64 if processor.has("avx512f") else 32 if processor.has("avx") else 16
    widest = max(
        max(
            expr.dtype.size
            for expr in kernel.expressions
            if kernel.levels[expr] is Level.ELEMENT or expr in kernel.results
        ),
        2,
    )
    # Two registers for each value: a second, independent chain of instructions hides latency.
    writer = _Writer(kernel, 2 * register // min(widest, 4))
    function = writer.out.define(f"void @kernel({PARAMETERS}) {ATTRIBUTES}")
    stages = kernel.stages(keep=True, reload=True)
    accesses = sum(len(stage.loads + list(stage.recalls)) for stage in stages)
    cost = kernel.instructions + 4 * (accesses + len(kernel.results))
    text = "\n".join([*writer.vectors.declarations.values(), function])
    return CpuSource(text, writer.vectors.lanes, cost, writer.record_size)


@dataclass(frozen=True)
class _Column:
    """The current vector of a row."""

    index: str
    place: str
    """Its index in a port that is contiguous."""
    is_whole: str


@dataclass(frozen=True)
class _Tail:
    """The last vector of each row, if whole ones do not fill it.

    It ends where the row ends. Masked accesses are slow, and one that reaches into the next row
    makes that row wait, so only a row that is shorter than a vector has them.
    """

    exists: str
    overlaps: str
    """Whether it starts with the last elements of the vector before it."""
    start: str
    mask: str
    """The lanes that no other vector has, with their type."""


class _Writer:
    def __init__(self, kernel: Kernel, lanes: int) -> None:
        self.kernel, self.out = kernel, Assembly()
        self.vectors = Vectors(self.out, lanes)
        kept = sorted(
            kept_by(kernel.stages(keep=True, reload=True)), key=lambda expr: -expr.dtype.size
        )
        *offsets, self.record_size = itertools.accumulate(
            (expr.dtype.size for expr in kept), initial=0
        )
        self.record = dict(zip(kept, offsets, strict=True))
        self.names: dict[Expr, str] = {}
        self.rows: dict[int, tuple[str, str]] = {}
        self.scratch = "%scratch"

        self.is_abreast = self.out.let("icmp sge i64 %spread, 0")
        """Whether each lane holds a row of its own. See `Tiling.spread`."""
        shift = f"select i1 {self.is_abreast}, i64 %spread, i64 0"
        self.shift = self.out.let(shift) if kernel.reductions else "0"
        self.tail = self.find_tail()

        for expr in kernel.invariants(kernel.results, Level.LAUNCH):
            if expr.primitive in ("scalar", "uniform"):
                self.names[expr] = self.read_once(expr)
            self.vectors.write([expr], self.names)
        strands = kernel.strands()
        if len(strands) == 1:
            self.all_rows(strands[0])
        else:
            for strand in strands:
                self.if_wanted(strand)
        self.out.do("ret void")

    def if_wanted(self, strand: list[int]) -> None:
        """Outputs of other shapes are in other boxes, where their work would be wasted."""
        masks = [self.field(len(self.kernel.loads) + number, "mask") for number in strand]
        wanted = functools.reduce(lambda a, b: self.out.let(f"or i64 {a}, {b}"), masks)
        self.out.choose(self.out.let(f"icmp ne i64 {wanted}, 0"), lambda: self.all_rows(strand))

    def all_rows(self, strand: list[int]) -> None:
        kernel = self.kernel
        part = replace(kernel, results=tuple(kernel.results[number] for number in strand))
        ports = [len(kernel.loads) + number for number in strand]
        self.stages = part.stages(keep=True, reload=True)
        self.stores = [store for store in kernel.stores(per_row=False) if store[0] in ports]
        loads = [expr for expr in part.expressions if expr.primitive == "load"]
        streams = {
            port: [self.field(port, name) for name in ("address", "row_stride", "mask")]
            for port in [*map(port_of, loads), *ports]
        }
        with self.out.count("0", "%rows", 1) as row:
            for port, (address, stride, mask) in streams.items():
                offset = self.out.let(f"mul i64 {row}, {stride}")
                start = self.out.let(f"getelementptr i8, ptr {address}, i64 {offset}")
                self.rows[port] = start, mask
            if not kernel.has_pieces:
                self.prepare(loads)
            for stage in self.stages:
                self.stage(stage)

    def prepare(self, loads: Sequence[Expr]) -> None:
        for load in loads:
            self.spread_if_repeated(load)
        self.load_tails(loads)

    @contextlib.contextmanager
    def pieces(self, stage: Stage) -> Iterator[None]:
        """Points the ports and the scratch memory at each piece of the row in turn."""
        if not self.kernel.has_pieces:
            yield
            return
        let, starts, lanes = self.out.let, self.rows, self.vectors.lanes
        padded = let(f"and i64 {let(f'add i64 %length, {lanes - 1}')}, {-lanes}")
        with self.out.count("0", "%pieces", 1) as piece:
            self.rows = {}
            for port, (start, mask) in starts.items():
                offset = let(f"mul i64 {piece}, {self.field(port, 'piece_stride')}")
                self.rows[port] = let(f"getelementptr i8, ptr {start}, i64 {offset}"), mask
            first = let(f"mul i64 {piece}, {padded}")
            self.scratch = let(
                f"getelementptr [{self.record_size} x i8], ptr %scratch, i64 {first}"
            )
            self.prepare(stage.loads)
            yield
        self.rows = starts

    def field(self, port: int, name: str) -> str:
        offset = port * size_of(Stream) + fields(Stream)[name].offset
        place = self.out.let(f"getelementptr i8, ptr %streams, i64 {offset}")
        return self.out.let(f"load {'ptr' if name == 'address' else 'i64'}, ptr {place}")

    def read_once(self, expr: Expr) -> str:
        let = self.out.let
        if expr.primitive == "scalar":
            return self.from_memory(
                self.read_splat(self.field(port_of(expr), "address"), expr.dtype), expr.dtype
            )
        name, position = field_of(expr)
        is_bit = expr.dtype is DType.bool
        offset = fields(Box)[name].offset + (0 if is_bit else position * WORD)
        word = let(f"load i64, ptr {let(f'getelementptr i8, ptr %box, i64 {offset}')}")
        if is_bit:
            return self.vectors.splat(
                "i1", let(f"trunc i64 {let(f'lshr i64 {word}, {position}')} to i1")
            )
        return self.vectors.splat("i64", word)

    def read_splat(self, address: str, dtype: DType) -> str:
        scalar = memory_type(dtype)
        return self.vectors.splat(scalar, self.out.let(f"load {scalar}, ptr {address}, align 1"))

    def from_memory(self, vector: str, dtype: DType) -> str:
        is_bool = dtype is DType.bool
        return (
            self.out.let(f"icmp ne {self.vectors.of('i8')} {vector}, zeroinitializer")
            if is_bool
            else vector
        )

    def to_memory(self, vector: str, dtype: DType) -> str:
        return self.vectors.cast(vector, dtype, DType.uint8) if dtype is DType.bool else vector

    def spread_if_repeated(self, load: Expr) -> None:
        """Points a port that repeats one element at a vector of it, so the loop need not ask."""
        out, kind = self.out, self.vectors.of(memory_type(load.dtype))
        address, mask = self.rows[port_of(load)]
        vector, repeats = out.variable(kind), out.let(f"icmp eq i64 {mask}, 0")
        out.choose(
            repeats,
            lambda: out.do(f"store {kind} {self.read_splat(address, load.dtype)}, ptr {vector}"),
        )
        self.rows[port_of(load)] = (
            out.let(f"select i1 {repeats}, ptr {vector}, ptr {address}"),
            mask,
        )

    def stage(self, stage: Stage) -> None:
        kernel = self.kernel
        self.vectors.write(kernel.invariants(stage.roots, Level.ROW), self.names)
        if not stage.reductions:
            if self.stores:
                with self.pieces(stage), self.columns("0", "%length") as column:
                    self.store_elements(column, self.compute(stage, column))
            self.store_rows()
            return
        totals = {reduce: self.accumulator(reduce) for reduce in stage.reductions}
        size = SUM_BLOCK * self.vectors.lanes
        with self.pieces(stage), self.out.count("0", "%length", size) as start:
            parts = {reduce: self.accumulator(reduce) for reduce in stage.reductions}
            end = self.out.let(f"add i64 {start}, {size}")
            stop = self.out.let(f"call i64 @llvm.smin.i64(i64 %length, i64 {end})")
            with self.columns(start, stop) as column:
                self.accumulate_elements(column, parts, self.compute(stage, column))
            for reduce, total in totals.items():
                self.accumulate(reduce, total, self.read(reduce, parts[reduce]))
        for reduce, total in totals.items():
            kind, lanes = self.vectors.type(reduce.dtype), self.vectors.lanes
            vector = apart = self.read(reduce, total)
            for bit in reversed(range(lanes.bit_length() - 1)):
                order = (lane ^ 1 << bit for lane in range(lanes))
                vector = self.combine(reduce, vector, self.vectors.shuffle(kind, vector, order))
            together = self.vectors.shuffle(kind, vector, [0] * lanes)
            self.names[reduce] = self.out.let(
                f"select i1 {self.is_abreast}, {kind} {apart}, {kind} {together}"
            )

    @contextlib.contextmanager
    def columns(self, start: str, stop: str) -> Iterator[_Column]:
        let = self.out.let
        with self.out.count(start, stop, self.vectors.lanes) as index:
            remaining = let(f"sub nsw i64 {stop}, {index}")
            is_whole = let(f"icmp sge i64 {remaining}, {self.vectors.lanes}")
            yield _Column(index, let(f"shl i64 {index}, {self.shift}"), is_whole)

    def address(self, port: int, dtype: DType, place: str) -> str:
        row, mask = self.rows[port]
        index = self.out.let(f"and i64 {place}, {mask}")
        return self.out.let(f"getelementptr {memory_type(dtype)}, ptr {row}, i64 {index}")

    def compute(self, stage: Stage, column: _Column) -> dict[Expr, str]:
        """A stage's values for one vector."""
        out, names = self.out, self.names | self.load(stage.loads, column)
        for expr in stage.recalls:
            read = out.let(
                f"load {self.stored(expr)}, ptr {self.in_scratch(expr, column)}, align 1"
            )
            names[expr] = self.from_memory(read, expr.dtype)
        self.vectors.write(stage.steps, names)
        later = kept_by(self.stages[self.stages.index(stage) + 1 :])
        for expr in filter(later.__contains__, stage.steps):
            vector, place = self.to_memory(names[expr], expr.dtype), self.in_scratch(expr, column)
            out.do(f"store {self.stored(expr)} {vector}, ptr {place}, align 1")
        return names

    def prefetch(self, place: str, dtype: DType) -> None:
        for line in range(0, dtype.size * self.vectors.lanes, 64):
            ahead = self.out.let(f"getelementptr i8, ptr {place}, i64 {PREFETCH + line}")
            self.out.do(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)")

    def stored(self, expr: Expr) -> str:
        return self.vectors.of(memory_type(expr.dtype))

    def load(self, loads: Sequence[Expr], column: _Column) -> dict[Expr, str]:
        """Reads some ports."""
        out = self.out
        places = {load: self.address(port_of(load), load.dtype, column.place) for load in loads}
        loaded = {load: out.variable(self.stored(load)) for load in loads}
        for load, place in places.items():
            self.prefetch(place, load.dtype)
        out.choose(
            column.is_whole,
            lambda: self.copy(places, loaded),
            lambda: self.copy(self.tail_loads, loaded),
            is_likely=True,
        )
        return {
            load: self.from_memory(out.let(f"load {self.stored(load)}, ptr {memory}"), load.dtype)
            for load, memory in loaded.items()
        }

    def copy(self, sources: dict[Expr, str], targets: dict[Expr, str], mask: str = "") -> None:
        for load, target in targets.items():
            kind, source = self.stored(load), sources[load]
            operands = f"ptr {source}, i32 1, {mask}, {kind} zeroinitializer"
            masked = f"call {kind} {self.masked('load', load.dtype)}({operands})"
            read = self.out.let(masked if mask else f"load {kind}, ptr {source}, align 1")
            self.out.do(f"store {kind} {read}, ptr {target}")

    def load_tails(self, loads: Sequence[Expr]) -> None:
        """Reads the row's tail before a store can overwrite any of it."""
        out, tail = self.out, self.tail
        self.tail_loads = {load: out.variable(self.stored(load)) for load in loads}

        def load_all() -> None:
            places = {load: self.address(port_of(load), load.dtype, tail.start) for load in loads}
            out.choose(
                tail.overlaps,
                lambda: self.copy(places, self.tail_loads),
                lambda: self.copy(places, self.tail_loads, tail.mask),
            )

        out.choose(tail.exists, load_all)

    def find_tail(self) -> _Tail:
        let, vectors = self.out.let, self.vectors
        count = let(f"and i64 %length, {vectors.lanes - 1}")
        overlaps = let(f"icmp sge i64 %length, {vectors.lanes}")
        start = let(f"select i1 {overlaps}, i64 {let(f'sub i64 %length, {vectors.lanes}')}, i64 0")
        first = let(f"select i1 {overlaps}, i64 {let(f'sub i64 {vectors.lanes}, {count}')}, i64 0")
        low, size = (vectors.splat("i32", let(f"trunc i64 {n} to i32")) for n in (first, count))
        lanes = ", ".join(f"i32 {lane}" for lane in range(vectors.lanes))
        counted = let(f"sub {vectors.of('i32')} <{lanes}>, {low}")
        mask = let(f"icmp ult {vectors.of('i32')} {counted}, {size}")
        return _Tail(let(f"icmp ne i64 {count}, 0"), overlaps, start, f"{vectors.of('i1')} {mask}")

    def masked(self, access: str, dtype: DType) -> str:
        scalar = {"float": "f32", "double": "f64"}.get(memory_type(dtype), memory_type(dtype))
        return f"@llvm.masked.{access}.v{self.vectors.lanes}{scalar}.p0"

    def in_scratch(self, expr: Expr, column: _Column) -> str:
        let, offset = self.out.let, self.record[expr] * self.vectors.lanes
        records = f"[{self.record_size} x i8], ptr {self.scratch}"
        record = let(f"getelementptr {records}, i64 {column.index}")
        return let(f"getelementptr i8, ptr {record}, i64 {offset}")

    def store_rows(self) -> None:
        for port, result in self.kernel.stores(per_row=True):
            vector = f"{self.stored(result)} {self.to_memory(self.names[result], result.dtype)}"
            first = f"{memory_type(result.dtype)} {self.out.let(f'extractelement {vector}, i32 0')}"
            whole, one = (
                functools.partial(self.out.do, f"store {value}, ptr {self.rows[port][0]}, align 1")
                for value in (vector, first)
            )
            self.out.choose(self.is_abreast, whole, one)

    def store_elements(self, column: _Column, names: dict[Expr, str]) -> None:
        out, tail = self.out, self.tail
        vectors = [self.to_memory(names[result], result.dtype) for _, result in self.stores]

        def store_all(place: str, mask: str = "") -> None:
            for (port, result), vector in zip(self.stores, vectors, strict=True):
                address = self.address(port, result.dtype, place)
                operands = f"{self.stored(result)} {vector}, ptr {address}"
                masked = (
                    f"call void {self.masked('store', result.dtype)}({operands}, i32 1, {mask})"
                )
                out.do(masked if mask else f"store {operands}, align 1")

        def store_tail() -> None:
            out.choose(
                tail.overlaps, lambda: store_all(tail.start), lambda: store_all("0", tail.mask)
            )

        for port, result in self.stores:
            self.prefetch(self.address(port, result.dtype, column.place), result.dtype)
        out.choose(column.is_whole, lambda: store_all(column.place), store_tail, is_likely=True)

    def start(self, reduce: Expr) -> str:
        return self.vectors.primitive(constant(reduction_of(reduce).start, reduce.dtype), [])

    def accumulator(self, reduce: Expr) -> str:
        memory = self.out.variable(kind := self.vectors.type(reduce.dtype))
        self.out.do(f"store {kind} {self.start(reduce)}, ptr {memory}")
        return memory

    def read(self, reduce: Expr, accumulator: str) -> str:
        return self.out.let(f"load {self.vectors.type(reduce.dtype)}, ptr {accumulator}")

    def combine(self, reduce: Expr, left: str, right: str) -> str:
        a, b, result = combination(reduce)
        names = {a: left, b: right}
        self.vectors.write(in_order([result]), names)
        return names[result]

    def accumulate(self, reduce: Expr, accumulator: str, vector: str) -> None:
        total = self.combine(reduce, self.read(reduce, accumulator), vector)
        self.out.do(f"store {self.vectors.type(reduce.dtype)} {total}, ptr {accumulator}")

    def accumulate_elements(
        self, column: _Column, parts: dict[Expr, str], names: dict[Expr, str]
    ) -> None:
        def add_all(mask: str = "") -> None:
            for reduce, part in parts.items():
                vector, kind = names[reduce.operands[0]], self.vectors.type(reduce.dtype)
                if mask:
                    start = self.start(reduce)
                    vector = self.out.let(f"select {mask}, {kind} {vector}, {kind} {start}")
                self.accumulate(reduce, part, vector)

        self.out.choose(column.is_whole, add_all, lambda: add_all(self.tail.mask), is_likely=True)
