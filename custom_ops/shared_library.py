"""A model's builds as a custom-op library that needs no Python."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxfuse.custom_ops.build import Build, build
from onnxfuse.custom_ops.cuda.gpus import Gpus
from onnxfuse.custom_ops.host import entry
from onnxfuse.custom_ops.native import linker
from onnxfuse.custom_ops.native.assembly import quoted
from onnxfuse.custom_ops.native.data import Block, Symbol, pack
from onnxfuse.custom_ops.native.language import WORD
from onnxfuse.custom_ops.native.machine import Objects, assemble
from onnxfuse.custom_ops.native.processors import Level, rank_finder
from onnxfuse.custom_ops.native.translate import symbol_of, translate
from onnxfuse.custom_ops.target import Target

_EXPORT = "RegisterCustomOps"
# Servers load models from several threads, and the first registration fills in the library's data.
_ENTRY = f"""
@busy = internal global i32 0
define i64 @{_EXPORT}(i64 %options, i64 %api_base) nounwind {{
  br label %wait
wait:
  %was = atomicrmw xchg ptr @busy, i32 1 acquire
  %is_busy = icmp ne i32 %was, 0
  br i1 %is_busy, label %wait, label %alone
alone:
  %catalog = ptrtoint ptr @catalog to i64
  %rank = call i64 @find_rank()
  %status = call i64 @{symbol_of(entry.register_best)}(
      i64 %options, i64 %api_base, i64 %catalog, i64 %rank)
  store atomic i32 0, ptr @busy release, align 4
  ret i64 %status
}}
"""


@dataclass(frozen=True)
class Variant:
    """A domain's build for one level of processor, with the regions of the CPU or of CUDA."""

    level: Level
    gpus: Gpus | None
    build: Build


def build_variants(functions: bytes, levels: Sequence[Level], gpus: Gpus | None) -> list[Variant]:
    """Compiles what `build` takes for levels of one architecture, newest first.

    CUDA's regions are built once, for the oldest level: their CPU kernels are only a fallback.
    """
    newest_first = sorted(set(levels), key=lambda level: -level.rank)
    return [
        Variant(level, kind, domain_build)
        for level in newest_first
        for kind in ([None, gpus] if gpus and level == newest_first[-1] else [None])
        for domain_build in build(functions, Target(kind, level.processor))
    ]


def link_variants(variants: Sequence[Variant], compiler: str) -> bytes:
    """The shared library's file."""
    oldest = variants[-1].level
    gpus = next((variant.gpus for variant in variants if variant.gpus), None)
    useful = {f"block{n}": variant for n, variant in enumerate(variants) if variant.build.regions}
    objects: Objects = {}
    for variant in useful.values():
        objects |= variant.build.objects  # all share one host function: the oldest level's
    choices = [
        entry.Choice(library=Symbol(name), rank=v.level.rank, for_cuda=bool(v.gpus))  # type: ignore[arg-type]
        for name, v in useful.items()
    ]
    catalog = entry.Catalog(
        choices=choices,
        choice_count=len(choices),
        least_rank=oldest.rank,
        too_old=f"this library needs a processor with {oldest.name}, which this one lacks; "
        "run onnxfuse compile without --cpu".encode(),
        cuda_provider=gpus and gpus.provider.encode(),  # type: ignore[arg-type]
        driver=gpus and gpus.driver.encode(),  # type: ignore[arg-type]
    )
    blocks = {"catalog": pack(catalog)} | {name: v.build.block for name, v in useful.items()}
    used = {target for block in blocks.values() for target in block.pointers.values()}
    source = [
        translate([entry.register_best]),
        rank_finder("find_rank", oldest.architecture),
        _ENTRY,
        *(
            f"declare void @{symbol}()"
            for symbols in objects
            for symbol in symbols
            if symbol in used
        ),
        *(_as_global(name, block) for name, block in blocks.items()),
    ]
    front = assemble("\n".join(source), oldest.first.processor, effort=1)
    return linker.link([front, *objects.values()], _EXPORT, compiler)


def _as_global(name: str, block: Block) -> str:
    """A block as an LLVM variable, whose pointers the system's loader fills in."""
    pieces, start = [], 0
    for offset, target in sorted(block.pointers.items()):
        inside = f"getelementptr (i8, ptr @{name}, i64 {target})"
        pointer = inside if isinstance(target, int) else f"@{target}"
        pieces += [quoted(block.data[start:offset]), f"ptr {pointer}"]
        start = offset + WORD
    pieces.append(quoted(block.data[start:]))
    kinds = ", ".join("ptr" if p.startswith("ptr") else p[: p.index("]") + 1] for p in pieces)
    return f"@{name} = internal global <{{{kinds}}}> <{{{', '.join(pieces)}}}>, align 16"
