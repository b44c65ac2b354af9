"""Compiles a fused model's regions to a custom-op library for any binding of ONNX Runtime."""

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxfuse import progress
from onnxfuse.custom_ops.cuda.gpus import CudaError, Gpus
from onnxfuse.custom_ops.native import processors
from onnxfuse.custom_ops.native.linker import LinkError
from onnxfuse.custom_ops.native.processors import LEVELS, Level
from onnxfuse.custom_ops.shared_library import Variant, build_variants, link_variants
from onnxfuse.errors import InputError, ModelError, OutputError, ProviderError, printable
from onnxfuse.files import loading, saving, weights
from onnxfuse.runtime import providers
from onnxfuse.runtime.registration import functions_of

_BUILT_IN_DOMAIN = re.compile(r"|ai\.onnx(\..*)?|com\.microsoft(\..*)?|com\.ms\.internal\..*")


@dataclass(frozen=True)
class CompiledLibrary:
    """What `compile` wrote."""

    path: Path
    cpus: tuple[str, ...]
    """The instruction sets that it has kernels for, oldest first."""
    gpus: tuple[str, ...]
    cpu_regions: tuple[str, ...]
    """Those of the newest set. Older ones lack the products."""
    cuda_regions: tuple[str, ...]

    def __str__(self) -> str:
        def line(provider: str, regions: Sequence[str], kinds: Sequence[str]) -> str:
            count = f"{len(regions)} kernel{'' if len(regions) == 1 else 's'}"
            return f"\n  {provider}: {count} for {', '.join(kinds)}" if kinds else ""

        has_products = len(self.cpus) > 1 and "Product" in self.cpu_regions
        return (
            f"Wrote {printable(str(self.path))}"
            + line("CPU", self.cpu_regions, self.cpus)
            + f" (products only for {self.cpus[-1]})" * has_products
            + line("CUDA", self.cuda_regions, self.gpus)
            + "\nPass it to RegisterCustomOpsLibrary before loading the fused model."
        )


def compile(
    model: loading.Source,
    output: str | os.PathLike[str],
    *,
    cpu: str | Iterable[str] = (),
    cuda: str | Iterable[str] = (),
    cc: str = "cc",
) -> CompiledLibrary:
    """Writes a library that gives `model`, a fused one, its kernels without Python.

    Args:
        cpu: Instruction sets, such as "x86-64-v3", or "native" for this machine's newest. The
            library uses the newest that the processor under it runs. By default it has all those
            of this machine's architecture, and so runs on any processor of that architecture.
        cuda: GPUs, such as "sm_80,sm_90". Later ones run the PTX that comes with these.
        cc: The C compiler that links.

    Raises:
        InputError: `cpu` or `cuda` names something unknown.
        ModelError: The model is unreadable, or has no region to compile.
        ProviderError: The CUDA kernels cannot be compiled.
        OutputError: The library cannot be linked or written.
    """
    levels, gpus = _levels(_names(cpu)), _gpus(_names(cuda))
    saving.check_writable(output)
    loaded, name = loading.load(model), loading.name_of(model)
    if isinstance(model, str | os.PathLike) and Path(output).resolve() == Path(model).resolve():
        raise OutputError(f"{output}: is the model itself")
    try:
        with progress.stage("Compiling kernels"):
            variants = build_variants(functions_of(loaded), levels, gpus)
    except CudaError as error:
        hint = "" if "architecture" in str(error) else f"; {providers.install_hint()}"
        raise ProviderError(f"cannot compile CUDA kernels: {error}{hint}") from error
    problems = dict.fromkeys(problem for v in variants for problem in v.build.problems)
    foreign = _foreign_ops(loaded)
    if not any(variant.build.regions for variant in variants):
        why = "; ".join([*problems, *foreign]) or _why_empty(variants, gpus)
        raise ModelError(f"{name}: has nothing to compile: {why}")
    for problem in problems:
        providers.warn_unfused(problem)
    for problem in foreign:
        warnings.warn(printable(f"{name}: {problem}"), stacklevel=2)
    try:
        saving.replace_file(output, link_variants(variants, cc))
    except LinkError as error:
        raise OutputError(f"{output}: {error}") from error
    return CompiledLibrary(
        Path(output),
        cpus=tuple(level.name for level in levels),
        gpus=tuple(f"sm_{capability}" for capability in gpus.capabilities) if gpus else (),
        cpu_regions=_regions(v for v in variants if not v.gpus and v.level == levels[-1]),
        cuda_regions=_regions(v for v in variants if v.gpus and v.level == levels[0]),
    )


def _names(given: str | Iterable[str]) -> list[str]:
    return (given if isinstance(given, str) else ",".join(given)).replace(",", " ").split()


def _levels(names: Sequence[str]) -> list[Level]:
    known = {name: level for name, level in LEVELS.items() if processors.can_build_for(level)}
    if own := processors.levels_of_this_architecture():
        known["native"] = processors.this_level()
    choices = ", ".join(known)
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"unknown CPU {unknown[0]!r}; choose from {choices}")
    levels = sorted({known[name] for name in names} or own, key=lambda level: level.rank)
    if len({level.architecture for level in levels}) != 1:
        raise InputError(f"a library serves one architecture; choose its CPUs from {choices}")
    return levels


def _gpus(names: Sequence[str]) -> Gpus | None:
    if unknown := [name for name in names if not re.fullmatch("sm_[0-9]{2,3}", name)]:
        raise InputError(
            f"unknown GPU {unknown[0]!r}; name compute capabilities, as in sm_80,sm_90"
        )
    capabilities = sorted({int(name.removeprefix("sm_")) for name in names})
    return Gpus(tuple(capabilities), with_ptx=True) if capabilities else None


def _foreign_ops(model: ir.Model) -> list[str]:
    """A warning about the ops that neither ONNX Runtime nor the model defines, if there are any."""
    names = {
        f"{node.domain}::{node.op_type}"
        for node in weights.nodes(model)
        if not _BUILT_IN_DOMAIN.fullmatch(node.domain)
        and node.op_identifier() not in model.functions
    }
    message = (
        f"it needs custom ops that the library cannot hold ({', '.join(sorted(names))}); those "
        "written in Python run only in onnxfuse.InferenceSession; others need their own library"
    )
    return [message] if names else []


def _why_empty(variants: Sequence[Variant], gpus: Gpus | None) -> str:
    if not variants:
        return "it has no fused regions; run onnxfuse optimize first"
    hint = "" if gpus else "; for a GPU, add --cuda"
    return f"no region pays on these processors (a product needs x86-64-v4){hint}"


def _regions(variants: Iterable[Variant]) -> tuple[str, ...]:
    return tuple(name for variant in variants for name in variant.build.regions)
