"""Writes the LLVM functions that `host.products` calls."""

import functools

from onnxfuse.custom_ops.cpu.primitives import Vectors
from onnxfuse.custom_ops.cpu.source import ATTRIBUTES
from onnxfuse.custom_ops.host.products import FLOAT, STRIP_BYTES, TILE_ROWS, Tile
from onnxfuse.custom_ops.host.tables import STRIP
from onnxfuse.custom_ops.native.assembly import Assembly
from onnxfuse.custom_ops.native.language import fields
from onnxfuse.custom_ops.native.machine import Processor

STREAMED_AHEAD = 3
"""How many rows ahead streamed weights are fetched."""
_LINES = range(0, STRIP_BYTES, 64)
_KIND = f"<{STRIP} x float>"


def beats_ort(processor: Processor) -> bool:
    """The kernels are right anywhere, but a tile's sums take 24 registers of 64 bytes.

    On AVX2, tiles of 6 by 16 over shallow blocks of weights gain 10% to 20% at 20 rows and nothing
    at 50, and lose up to 15% at 8 and 5% at 512.
    """
    return processor.has("avx512f")


def product_sources() -> dict[str, str]:
    """Assembly that defines `@kernel`, for each kernel in `tables.Product`."""
    return {"tile": _Writer().tile(), "stream": _Writer().stream(), "total": _Writer().total()}


class _Writer:
    """One function, on vectors of one strip. Addresses are integers, as in the host function."""

    def __init__(self) -> None:
        self.out = Assembly()

    def tile(self) -> str:
        """Multiplies a `Tile`, whose sums stay in registers."""
        out, tile = self.out, self.read_tile()
        is_stored = out.let(f"icmp ne i64 {tile['weights']}, 0")
        for rows in range(1, TILE_ROWS + 1):
            forms = [functools.partial(self.tile_of, tile, rows, form) for form in (True, False)]
            either = functools.partial(out.choose, is_stored, *forms)
            out.choose(out.let(f"icmp eq i64 {tile['rows']}, {rows}"), either)
        return self.finish("ptr %tile")

    def tile_of(self, tile: dict[str, str], rows: int, is_stored: bool) -> None:
        out = self.out
        xs = [self.at(tile["x"], row, tile["x_pitch"]) for row in range(rows)]
        sums = [self.holding(_KIND, "zeroinitializer") for _ in xs]
        ahead = self.holding("i64", tile["ahead"])
        packs = out.let(f"icmp ne i64 {tile['packed']}, 0")
        with out.count("0", tile["depth"], tile["every"]) as first:
            fetched = out.let(f"load i64, ptr {ahead}")
            # Weights need not be aligned, so a strip may touch one line more than it fills.
            for offset in (*_LINES, STRIP_BYTES - 1):
                self.prefetch(self.at(fetched, 1, offset), is_near=False)
            out.do(f"store i64 {self.at(fetched, 1, tile['weights_pitch'])}, ptr {ahead}")
            end = self.at(first, 1, tile["every"])
            stop = out.let(f"call i64 @llvm.smin.i64(i64 {end}, i64 {tile['depth']})")
            with out.count(first, stop, 1) as step:
                packed = self.at(tile["packed"], step, STRIP_BYTES)
                stored = self.at(tile["weights"], step, tile["weights_pitch"])
                weights = self.load(stored if is_stored else packed)
                if is_stored:
                    out.choose(packs, functools.partial(self.store, packed, weights))
                for x, total in zip(xs, sums, strict=True):
                    self.accumulate(total, self.factor(self.at(x, step, FLOAT)), weights)

        def write(adds: bool) -> None:
            for row, total in enumerate(sums):
                value = out.let(f"load {_KIND}, ptr {total}")
                if adds:
                    earlier = self.load(self.at(tile["earlier"], row, STRIP_BYTES))
                    value = out.let(f"fadd {_KIND} {earlier}, {value}")
                self.store(self.at(tile["sums"], row, tile["sums_pitch"]), value)

        has_earlier = out.let(f"icmp ne i64 {tile['earlier']}, 0")
        out.choose(has_earlier, lambda: write(True), lambda: write(False))

    def stream(self) -> str:
        """Adds a `Tile` that is several strips wide to its sums in memory."""
        out, tile = self.out, self.read_tile()
        with out.count("0", tile["depth"], 1) as step:
            line = self.at(tile["weights"], step, tile["weights_pitch"])
            with out.count("0", tile["rows"], 1) as row:
                factor = self.factor(self.at(self.at(tile["x"], row, tile["x_pitch"]), step, FLOAT))
                start = self.at(tile["sums"], row, tile["sums_pitch"])
                with out.count("0", "%strips", 1) as strip:
                    weights, sums = (self.at(base, strip, STRIP_BYTES) for base in (line, start))
                    below = self.at(weights, STREAMED_AHEAD, tile["weights_pitch"])
                    for offset in _LINES:
                        self.prefetch(self.at(below, 1, offset), is_near=True)
                    self.accumulate(self.pointer(sums), factor, self.load(weights))
        return self.finish("ptr %tile, i64 %strips")

    def total(self) -> str:
        """Adds up some rows, in order."""
        out = self.out
        with out.count("0", "%strips", 1) as strip:
            first, target = (self.at(base, strip, STRIP_BYTES) for base in ("%source", "%target"))
            total = self.holding(_KIND, self.load(first))
            with out.count("1", "%rows", 1) as row:
                so_far = out.let(f"load {_KIND}, ptr {total}")
                more = self.load(self.at(first, row, "%pitch"))
                out.do(f"store {_KIND} {out.let(f'fadd {_KIND} {so_far}, {more}')}, ptr {total}")
            self.store(target, out.let(f"load {_KIND}, ptr {total}"))
        return self.finish("i64 %target, i64 %source, i64 %strips, i64 %rows, i64 %pitch")

    def factor(self, address: str) -> str:
        value = self.out.let(f"load float, ptr {self.pointer(address)}, align 1")
        return Vectors(self.out, STRIP).splat("float", value)

    def accumulate(self, total: str, factor: str, weights: str) -> None:
        before = self.out.let(f"load {_KIND}, ptr {total}, align 1")
        operands = ", ".join(f"{_KIND} {value}" for value in (factor, weights, before))
        after = self.out.let(f"call {_KIND} @llvm.fmuladd.v{STRIP}f32({operands})")
        self.out.do(f"store {_KIND} {after}, ptr {total}, align 1")

    def read_tile(self) -> dict[str, str]:
        let = self.out.let
        return {
            name: let(f"load i64, ptr {let(f'getelementptr i8, ptr %tile, i64 {field.offset}')}")
            for name, field in fields(Tile).items()
        }

    def at(self, base: str, count: str | int, pitch: str | int) -> str:
        return self.out.let(f"add i64 {base}, {self.out.let(f'mul i64 {count}, {pitch}')}")

    def pointer(self, address: str) -> str:
        return self.out.let(f"inttoptr i64 {address} to ptr")

    def holding(self, kind: str, value: str) -> str:
        variable = self.out.variable(kind)
        self.out.do(f"store {kind} {value}, ptr {variable}")
        return variable

    def prefetch(self, address: str, *, is_near: bool) -> None:
        place, locality = self.pointer(address), 3 if is_near else 2
        self.out.do(f"call void @llvm.prefetch.p0(ptr {place}, i32 0, i32 {locality}, i32 1)")

    def load(self, address: str) -> str:
        return self.out.let(f"load {_KIND}, ptr {self.pointer(address)}, align 1")

    def store(self, address: str, value: str) -> None:
        self.out.do(f"store {_KIND} {value}, ptr {self.pointer(address)}, align 1")

    def finish(self, parameters: str) -> str:
        self.out.do("ret void")
        return self.out.define(f"void @kernel({parameters}) {ATTRIBUTES}")
