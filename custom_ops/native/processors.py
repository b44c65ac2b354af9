"""The kinds of processor that a shared library can be built for, and how it tells them apart."""

from dataclasses import dataclass

from onnxfuse.custom_ops.native.assembly import Assembly
from onnxfuse.custom_ops.native.machine import Processor, this_processor

_X86, _ARM = "x86_64", "aarch64"
# What each level of the x86-64 psABI adds: LLVM's name for a feature, and its CPUID word and bit.
_BASIC, _STRUCTURED, _EXTENDED = (1, "ecx"), (7, "ebx"), (0x80000001, "ecx")
_ADDED: list[dict[tuple[int, str], dict[str, int]]] = [
    {},
    {
        _BASIC: {"sse3": 0, "ssse3": 9, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "popcnt": 23},
        _EXTENDED: {"sahf": 0},
    },
    {
        _BASIC: {"fma": 12, "movbe": 22, "xsave": 26, "avx": 28, "f16c": 29},
        _STRUCTURED: {"bmi": 3, "avx2": 5, "bmi2": 8},
        _EXTENDED: {"lzcnt": 5},
    },
    {_STRUCTURED: {"avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31}},
]
_SAVED_REGISTERS = (0, 0, 0b110, 0b11100110)
"""For each level, the bits of XCR0 with which the system promises to save its vector registers."""
_OSXSAVE = 1 << 27
_REGISTERS = ("eax", "ebx", "ecx", "edx")


@dataclass(frozen=True)
class Level:
    """An instruction set. A processor also runs its architecture's levels of a lower rank."""

    name: str
    architecture: str
    rank: int

    @property
    def first(self) -> Level:
        """The level that every processor of the architecture runs."""
        return next(level for level in LEVELS.values() if level.architecture == self.architecture)

    @property
    def features(self) -> list[str]:
        """LLVM's names for what it has beyond the architecture's first level."""
        words = (bits for added in _ADDED[: self.rank + 1] for bits in added.values())
        return [name for bits in words for name in bits]

    @property
    def processor(self) -> Processor:
        """What to compile for, on this machine's operating system."""
        system = this_processor().triple.partition("-")[2]
        return Processor(
            f"{self.architecture}-{system}",
            self.name if self.architecture == _X86 else "generic",
            ",".join(f"+{feature}" for feature in self.features),
        )


LEVELS = {
    level.name: level
    for level in (
        Level("x86-64", _X86, 0),
        Level("x86-64-v2", _X86, 1),
        Level("x86-64-v3", _X86, 2),
        Level("x86-64-v4", _X86, 3),
        Level("armv8-a", _ARM, 0),
    )
}


def levels_of_this_architecture() -> list[Level]:
    """Oldest first."""
    architecture = this_processor().triple.partition("-")[0].replace("arm64", _ARM)
    return [level for level in LEVELS.values() if level.architecture == architecture]


def this_level() -> Level:
    """The newest level that this machine runs."""
    has = this_processor().has
    return [level for level in levels_of_this_architecture() if all(map(has, level.features))][-1]


def can_build_for(level: Level) -> bool:
    """`rank_finder` holds x86 assembly, and llvmlite has an assembler only for its own machine."""
    return level.architecture != _X86 or level in levels_of_this_architecture()


def rank_finder(name: str, architecture: str) -> str:
    """An LLVM function that returns the highest rank that the processor under it runs."""
    out = Assembly()
    out.do(f"ret i64 {_x86_rank(out) if architecture == _X86 else 0}")
    return out.define(f"internal i64 @{name}() nounwind")


def _x86_rank(out: Assembly) -> str:
    def cpuid(leaf: int, register: str) -> str:
        kind, places = "{i32, i32, i32, i32}", "={ax},={bx},={cx},={dx},{ax},{cx}"
        words = out.let(f'call {kind} asm "cpuid", "{places}"(i32 {leaf}, i32 0)')
        return out.let(f"extractvalue {kind} {words}, {_REGISTERS.index(register)}")

    def read(leaf: int, register: str) -> str:
        # Asked for a leaf past its last, a processor answers with another one.
        exists = out.let(f"icmp uge i32 {cpuid(leaf & 1 << 31, 'eax')}, {leaf}")
        return out.let(f"select i1 {exists}, i32 {cpuid(leaf, register)}, i32 0")

    def has(word: str, mask: int) -> str:
        return out.let(f"icmp eq i32 {out.let(f'and i32 {word}, {mask}')}, {mask}")

    def read_saved() -> None:
        word = out.let('call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)')
        out.do(f"store i32 {word}, ptr {saved}")

    words = {place: read(*place) for place in (_BASIC, _STRUCTURED, _EXTENDED)}
    saved = out.variable("i32")
    out.do(f"store i32 0, ptr {saved}")
    out.choose(has(words[_BASIC], _OSXSAVE), read_saved)
    rank, runs = "0", "true"
    for number, added in enumerate(_ADDED):
        tests = [has(words[at], sum(1 << b for b in bits.values())) for at, bits in added.items()]
        for test in (*tests, has(out.let(f"load i32, ptr {saved}"), _SAVED_REGISTERS[number])):
            runs = out.let(f"and i1 {runs}, {test}")
        rank = out.let(f"select i1 {runs}, i64 {number}, i64 {rank}")
    return rank
