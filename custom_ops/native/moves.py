"""Writes the functions of `language` that copy elements from one layout to another."""

import functools
from collections.abc import Iterable, Iterator, Sequence

from onnxfuse.custom_ops.native.assembly import Assembly

WOVEN_BYTES = 32
FILLED_BYTES = 64
MOST_WAYS = {1: 4, 2: 7, 4: 7}
"""By an element's size. More rows of bytes are rare, and slow to compile."""


def move(out: Assembly, count: int, size: str, *places: str, widths: tuple[int, ...]) -> None:
    """`language.move`, for a `size` that is one of `widths`."""

    def move_all() -> None:
        sides = _walk(out, count, *places[:2]), _walk(out, count, *places[2:])
        for target, source in zip(*sides, strict=True):
            item = out.let(f"load i{widths[0] * 8}, ptr {source}, align 1")
            out.do(f"store i{widths[0] * 8} {item}, ptr {target}, align 1")

    if widths:
        rest = functools.partial(move, out, count, size, *places, widths=widths[1:])
        out.choose(out.let(f"icmp eq i64 {size}, {widths[0]}"), move_all, rest)


def fill(out: Assembly, target: str, source: str, size: str, total: str) -> None:
    """`language.fill`."""
    start, element = (out.let(f"inttoptr i64 {word} to ptr") for word in (target, source))
    last = out.let(f"sub i64 {total}, {FILLED_BYTES}")

    def fill_with(width: int) -> None:
        item, lanes = f"i{width * 8}", FILLED_BYTES // width
        one = out.let(f"load <1 x {item}>, ptr {element}, align 1")
        vector = _shuffle(out, f"<1 x {item}>", one, "poison", [0] * lanes)
        with out.count("0", total, FILLED_BYTES) as index:
            offset = out.let(f"call i64 @llvm.smin.i64(i64 {index}, i64 {last})")
            place = out.let(f"getelementptr i8, ptr {start}, i64 {offset}")
            out.do(f"store <{lanes} x {item}> {vector}, ptr {place}, align 1")

    for width in (1, 2, 4, 8):
        out.choose(out.let(f"icmp eq i64 {size}, {width}"), functools.partial(fill_with, width))


def transpose(out: Assembly, size: int, side: int, *places: str) -> None:
    """`language.transpose`."""
    kind, lanes = f"<{side} x i{size * 8}>", range(side)
    targets, sources = (list(_walk(out, side, *places[at : at + 2])) for at in (0, 2))
    # No hardware prefetcher follows this many rows.
    for row in sources + targets if side > 4 else ():
        ahead = out.let(f"getelementptr i8, ptr {row}, i64 128")
        out.do(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 2, i32 1)")
    rows = [out.let(f"load {kind}, ptr {row}, align 1") for row in sources]

    def mixed(a: int, b: int, order: Iterable[int]) -> str:
        return _shuffle(out, kind, rows[a], rows[b], list(order))

    # Interleaving within 16 bytes is one instruction everywhere. Rounds of it turn each block.
    half = (block := min(side, 16 // size)) // 2
    zipped = [n & -block | n % block // 2 | n % 2 * side for n in lanes]
    for _ in range(half.bit_length()):
        pairs = [(first := n & -block | n % block // 2, first + half) for n in lanes]
        rows = [mixed(*pairs[n], (lane + n % 2 * half for lane in zipped)) for n in lanes]
    if block < side:
        lows = [n % block + n // block * side for n in lanes]
        rows = [mixed(n % block, n | block, (lane + (n & block) for lane in lows)) for n in lanes]
    for vector, row in zip(rows, targets, strict=True):
        out.do(f"store {kind} {vector}, ptr {row}, align 1")


def weave(out: Assembly, is_joining: bool, *arguments: str) -> str:
    """`language.weave` or `language.unweave`. Returns its result, as a word."""
    woven, rows, pitch, length, size, ways = arguments
    done, words = "0", (woven, rows, pitch, length)
    for width, most in MOST_WAYS.items():
        is_long = out.let(f"icmp sge i64 {length}, {WOVEN_BYTES // width}")
        fits = out.let(f"and i1 {is_long}, {out.let(f'icmp eq i64 {size}, {width}')}")
        for count in range(2, most + 1):
            is_it = out.let(f"and i1 {fits}, {out.let(f'icmp eq i64 {ways}, {count}')}")
            out.choose(is_it, functools.partial(_weave, out, is_joining, width, count, *words))
            done = out.let(f"select i1 {is_it}, i64 1, i64 {done}")
    return done


def _weave(out: Assembly, is_joining: bool, size: int, ways: int, *words: str) -> None:
    woven, rows, pitch, length = words
    lanes, item = WOVEN_BYTES // size, f"i{size * 8}"
    kind, wide = f"<{lanes} x {item}>", f"<{lanes * ways} x {item}>"
    starts, last = list(_walk(out, ways, rows, pitch)), out.let(f"sub i64 {length}, {lanes}")
    base = out.let(f"inttoptr i64 {woven} to ptr")
    with out.count("0", length, lanes) as index:
        column = out.let(f"call i64 @llvm.smin.i64(i64 {index}, i64 {last})")
        together = out.let(f"getelementptr [{ways} x {item}], ptr {base}, i64 {column}")
        apart = [out.let(f"getelementptr {item}, ptr {start}, i64 {column}") for start in starts]
        if is_joining:
            parts, width = [out.let(f"load {kind}, ptr {row}, align 1") for row in apart], lanes
            while len(parts) > 1:
                pairs = zip(parts[::2], [*parts[1::2], "poison"], strict=False)
                parts = [_shuffle(out, f"<{width} x {item}>", *p, range(2 * width)) for p in pairs]
                width *= 2
            order = [way * lanes + lane for lane in range(lanes) for way in range(ways)]
            vector = _shuffle(out, f"<{width} x {item}>", parts[0], "poison", order)
            out.do(f"store {wide} {vector}, ptr {together}, align 1")
        else:
            vector = out.let(f"load {wide}, ptr {together}, align 1")
            for way, row in enumerate(apart):
                part = _shuffle(out, wide, vector, "poison", range(way, lanes * ways, ways))
                out.do(f"store {kind} {part}, ptr {row}, align 1")


def _shuffle(out: Assembly, kind: str, a: str, b: str, order: Sequence[int]) -> str:
    mask = ", ".join(f"i32 {lane}" for lane in order)
    return out.let(f"shufflevector {kind} {a}, {kind} {b}, <{len(order)} x i32> <{mask}>")


def _walk(out: Assembly, count: int, start: str, step: str) -> Iterator[str]:
    """Pointers, each from the last. Multiples of the step would not all fit in registers."""
    yield (place := out.let(f"inttoptr i64 {start} to ptr"))
    for _ in range(count - 1):
        yield (place := out.let(f"getelementptr i8, ptr {place}, i64 {step}"))
