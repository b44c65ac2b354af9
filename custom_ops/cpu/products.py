"""Writes the LLVM functions that `host.products` calls."""

from __future__ import annotations

import functools

from onnxfuse.custom_ops.cpu.primitives import Vectors
from onnxfuse.custom_ops.cpu.source import ATTRIBUTES, for_processor
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.expr import cast, make
from onnxfuse.custom_ops.host.products import FLOAT, TILE_ROWS, Tile
from onnxfuse.custom_ops.host.tables import STRIP
from onnxfuse.custom_ops.kernel import Kernel
from onnxfuse.custom_ops.native.assembly import Assembly
from onnxfuse.custom_ops.native.language import fields
from onnxfuse.custom_ops.native.machine import Processor

STREAMED_AHEAD = 3
"""How many rows ahead streamed weights are fetched."""
LINE = 64


def beats_ort(processor: Processor) -> bool:
    """The kernels are right anywhere, but a tile's sums take 24 registers of 64 bytes.

    A narrower tile for AVX2 was no faster than ONNX Runtime's.
    """
    return processor.has("avx512f")


def product_sources(dtype: DType, processor: Processor) -> dict[str, str]:
    """Assembly that defines `@kernel`, for each kernel in `tables.Product`."""
    return {
        "tile": _Writer(processor).tile(dtype),
        "stream": _Writer(processor).stream(dtype),
        "widen": _Writer(processor).total(dtype, DType.float32),
        "total": _Writer(processor).total(DType.float32, dtype),
    }


class _Writer:
    """One function, on vectors of one strip. Addresses are integers, as in the host function."""

    def __init__(self, processor: Processor) -> None:
        self.processor, self.out = processor, Assembly()
        self.vectors = Vectors(self.out, STRIP)
        self.kind = self.vectors.type(DType.float32)

    def tile(self, dtype: DType) -> str:
        """Multiplies a `Tile` of one strip, whose sums stay in registers."""
        out, tile = self.out, self.read_tile()
        is_stored = out.let(f"icmp ne i64 {tile['weights']}, 0")
        for rows in range(1, TILE_ROWS + 1):
            forms = [functools.partial(self.tile_of, tile, rows, dtype, p) for p in (True, False)]
            either = functools.partial(out.choose, is_stored, *forms)
            out.choose(out.let(f"icmp eq i64 {tile['rows']}, {rows}"), either)
        return self.finish("ptr %tile")

    def tile_of(self, tile: dict[str, str], rows: int, dtype: DType, is_stored: bool) -> None:
        out, kind = self.out, self.kind
        xs = [self.at(tile["x"], row, tile["x_pitch"]) for row in range(rows)]
        sums = [self.holding(kind, "zeroinitializer") for _ in xs]
        ahead = self.holding("i64", tile["ahead"])
        packs = out.let(f"icmp ne i64 {tile['packed']}, 0")
        with out.count("0", tile["depth"], tile["every"]) as first:
            fetched = out.let(f"load i64, ptr {ahead}")
            # Weights need not be aligned, so a strip may touch one line more than it fills.
            for offset in (*range(0, STRIP * dtype.size, LINE), STRIP * dtype.size - 1):
                self.prefetch(self.at(fetched, 1, offset), is_near=False)
            out.do(f"store i64 {self.at(fetched, 1, tile['weights_pitch'])}, ptr {ahead}")
            stop = self.least(self.at(first, 1, tile["every"]), tile["depth"])
            with out.count(first, stop, 1) as step:
                packed = self.at(tile["packed"], step, STRIP * FLOAT)
                stored = self.at(tile["weights"], step, tile["weights_pitch"])
                weights = self.load(stored, dtype) if is_stored else self.load(packed)
                if is_stored:
                    out.choose(packs, functools.partial(self.store, packed, weights))
                for x, total in zip(xs, sums, strict=True):
                    before = out.let(f"load {kind}, ptr {total}")
                    after = self.accumulate(before, self.factor(self.at(x, step, FLOAT)), weights)
                    out.do(f"store {kind} {after}, ptr {total}")

        def write(adds: bool) -> None:
            for row, total in enumerate(sums):
                value = out.let(f"load {kind}, ptr {total}")
                if adds:
                    earlier = self.load(self.at(tile["earlier"], row, STRIP * FLOAT))
                    value = out.let(f"fadd {kind} {earlier}, {value}")
                self.store(self.at(tile["sums"], row, tile["sums_pitch"]), value)

        has_earlier = out.let(f"icmp ne i64 {tile['earlier']}, 0")
        out.choose(has_earlier, lambda: write(True), lambda: write(False))

    def stream(self, dtype: DType) -> str:
        """Adds a `Tile` of any width to its sums in memory."""
        out, tile = self.out, self.read_tile()
        with out.count("0", tile["depth"], 1) as step:
            line = self.at(tile["weights"], step, tile["weights_pitch"])
            below = self.at(line, STREAMED_AHEAD, tile["weights_pitch"])
            with out.count("0", tile["rows"], 1) as row:
                factor = self.factor(self.at(self.at(tile["x"], row, tile["x_pitch"]), step, FLOAT))
                start = self.at(tile["sums"], row, tile["sums_pitch"])
                with out.count("0", tile["width"], STRIP) as column:
                    for offset in range(0, STRIP * dtype.size, LINE):
                        place = self.at(self.at(below, column, dtype.size), 1, offset)
                        self.prefetch(place, is_near=True)
                    weights = self.load(self.at(line, column, dtype.size), dtype)
                    sums = self.at(start, column, FLOAT)
                    self.store(sums, self.accumulate(self.load(sums), factor, weights))
        return self.finish("ptr %tile")

    def total(self, source: DType, target: DType) -> str:
        """Converts the sum of `parts` rows, which are at least one vector long."""
        out, kind = self.out, self.kind
        last = out.let(f"sub i64 %length, {STRIP}")
        with out.count("0", "%length", STRIP) as index:
            column = self.least(index, last)
            first = self.at("%source", column, source.size)
            total = self.holding(kind, self.load(first, source))
            with out.count("1", "%parts", 1) as part:
                so_far = out.let(f"load {kind}, ptr {total}")
                more = self.load(self.at(first, part, "%pitch"), source)
                out.do(f"store {kind} {out.let(f'fadd {kind} {so_far}, {more}')}, ptr {total}")
            result = out.let(f"load {kind}, ptr {total}")
            self.store(self.at("%target", column, target.size), result, target)
        return self.finish("i64 %target, i64 %source, i64 %length, i64 %parts, i64 %pitch")

    def factor(self, address: str) -> str:
        value = self.out.let(f"load float, ptr {self.pointer(address)}, align 1")
        return self.vectors.splat("float", value)

    def accumulate(self, total: str, factor: str, weights: str) -> str:
        operands = ", ".join(f"{self.kind} {value}" for value in (factor, weights, total))
        return self.out.let(f"call {self.kind} @llvm.fmuladd.v{STRIP}f32({operands})")

    def read_tile(self) -> dict[str, str]:
        let = self.out.let
        return {
            name: let(f"load i64, ptr {let(f'getelementptr i8, ptr %tile, i64 {field.offset}')}")
            for name, field in fields(Tile).items()
        }

    def at(self, base: str, count: str | int, pitch: str | int) -> str:
        return self.out.let(f"add i64 {base}, {self.out.let(f'mul i64 {count}, {pitch}')}")

    def least(self, a: str, b: str) -> str:
        return self.out.let(f"call i64 @llvm.smin.i64(i64 {a}, i64 {b})")

    def pointer(self, address: str) -> str:
        return self.out.let(f"inttoptr i64 {address} to ptr")

    def holding(self, kind: str, value: str) -> str:
        variable = self.out.variable(kind)
        self.out.do(f"store {kind} {value}, ptr {variable}")
        return variable

    def prefetch(self, address: str, *, is_near: bool) -> None:
        place, locality = self.pointer(address), 3 if is_near else 2
        self.out.do(f"call void @llvm.prefetch.p0(ptr {place}, i32 0, i32 {locality}, i32 1)")

    def load(self, address: str, dtype: DType = DType.float32) -> str:
        raw = self.out.let(f"load {self.vectors.type(dtype)}, ptr {self.pointer(address)}, align 1")
        return self.convert(raw, dtype, DType.float32)

    def store(self, address: str, value: str, dtype: DType = DType.float32) -> None:
        raw = f"{self.vectors.type(dtype)} {self.convert(value, DType.float32, dtype)}"
        self.out.do(f"store {raw}, ptr {self.pointer(address)}, align 1")

    def convert(self, value: str, source: DType, target: DType) -> str:
        names = {(given := make("load", source, detail=0)): value}
        kernel = for_processor(Kernel((source,), (cast(given, target),), (False,)), self.processor)
        self.vectors.write(kernel.expressions, names)
        return names[kernel.results[0]]

    def finish(self, parameters: str) -> str:
        self.out.do("ret void")
        return self.out.define(f"void @kernel({parameters}) {ATTRIBUTES}")
