"""Compiles regions to a library of custom ops: a block of data, and the code it points to."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from onnxfuse.custom_ops import cache
from onnxfuse.custom_ops.body import Body
from onnxfuse.custom_ops.cuda.gpus import Gpus
from onnxfuse.custom_ops.cuda.source import cuda_source
from onnxfuse.custom_ops.host import arrays, inference, ort
from onnxfuse.custom_ops.host.api import Callbacks, CustomOp, Library, Shared
from onnxfuse.custom_ops.host.launches import Driver
from onnxfuse.custom_ops.host.tables import Image, Program
from onnxfuse.custom_ops.lowering import Lowered, lower
from onnxfuse.custom_ops.native.data import Block, pack
from onnxfuse.custom_ops.native.helpers import assemble_all
from onnxfuse.custom_ops.native.machine import Objects, Processor, assemble
from onnxfuse.custom_ops.native.translate import symbol_of, translate
from onnxfuse.custom_ops.program import compile_program, reusable_input
from onnxfuse.custom_ops.target import Target

CPU_PROVIDER = "CPUExecutionProvider"
CALLBACKS: dict[str, Callable[..., object]] = {
    "GetName": ort.name,
    "GetExecutionProviderType": ort.provider,
    "GetInputType": ort.input_type,
    "GetInputTypeCount": ort.input_count,
    "GetOutputType": ort.output_type,
    "GetOutputTypeCount": ort.output_count,
    "KernelDestroy": ort.destroy_node,
    "GetInputCharacteristic": ort.zero,
    "GetOutputCharacteristic": ort.zero,
    "GetInputMemoryType": ort.input_memory,
    "GetVariadicInputMinArity": ort.one,
    "GetVariadicInputHomogeneity": ort.one,
    "GetVariadicOutputMinArity": ort.one,
    "GetVariadicOutputHomogeneity": ort.one,
    "CreateKernelV2": ort.create_node,
    "KernelComputeV2": ort.compute,
    "InferOutputShapeFn": inference.infer_shapes,
    "GetStartVersion": ort.one,
    "GetEndVersion": ort.last_version,
    "ReleaseMayInplace": ort.release_offer,
}
_DECLARING = {"GetInputType": ort.declared_input_type, "GetOutputType": ort.declared_output_type}
_NO_PROVIDER = "onnxfuse.declaration"
_OFFERS = dict(enumerate((ort.offer_first, ort.offer_second, ort.offer_third)))
_EXPORTS: tuple[Callable[..., object], ...] = (
    ort.register,
    arrays.run_on_arrays,
    *dict.fromkeys(CALLBACKS.values()),
    *_DECLARING.values(),
    *_OFFERS.values(),
)


def host_objects(
    processor: Processor, exports: Sequence[Callable[..., object]] = _EXPORTS
) -> Objects:
    """The host function's code."""

    def build() -> bytes:
        return assemble(translate(exports), processor, effort=1)

    symbols = tuple(map(symbol_of, exports))
    return {symbols: cache.remember((symbols, cache.version_of(), processor), build)}


def compile_programs(
    bodies: Sequence[Body], target: Target, *, with_cpu: bool = True
) -> tuple[list[Program], Objects]:
    """Each body's program, and all the object code that running them takes."""
    lowered = [lower(body) for body in bodies]
    with ThreadPoolExecutor() as pool:  # NVRTC runs in parallel
        gpus = target.gpus
        sources = [cuda_source(region) if gpus else "" for region in lowered]
        images = {s: pool.submit(_images, s, gpus) for s in dict.fromkeys(sources) if gpus}
        objects = host_objects(target.processor)
        compiled = [
            compile_program(region, target.processor if with_cpu else None) for region in lowered
        ]
        kernels = {(name,): text for region in compiled for name, text in region.sources.items()}
        codes = assemble_all(list(kernels.values()), target.processor)
    objects |= zip(kernels, codes, strict=True)
    for source, region in zip(sources, compiled, strict=True):
        if gpus:
            region.program.images = images[source].result()
            region.program.image_count = len(region.program.images)
    return [region.program for region in compiled], objects


def _images(source: str, gpus: Gpus) -> list[Image]:
    def image(capability: int, as_ptx: bool) -> Image:
        key = ("cuda", type(gpus).__name__, gpus.driver, capability, as_ptx, source)
        code = cache.remember(key, lambda: gpus.compile(source, capability, as_ptx=as_ptx))
        return Image(capability=capability, is_portable=as_ptx, code=code)

    newest_first = sorted(gpus.capabilities, reverse=True)
    kinds = (False, True) if gpus.with_ptx else (False,)
    return [image(capability, as_ptx) for as_ptx in kinds for capability in newest_first]


def build_library(domain: str, bodies: Mapping[str, Body], target: Target) -> tuple[Block, Objects]:
    """An `api.Library` with an op for each body.

    ONNX Runtime may fall back to the CPU by itself, and fails there on an op that is registered
    for CUDA alone. So every op has a CPU kernel. A widened region also gets an op with its
    declared types, for no provider: the model then loads, and finds only the float32 kernel.
    """
    bodies = {name: body.for_cuda() if target.gpus else body for name, body in bodies.items()}
    programs, objects = compile_programs(list(bodies.values()), target)
    shared = Shared(driver=Driver(path=target.gpus.driver.encode() if target.gpus else b""))
    providers = {CPU_PROVIDER: False} | ({target.gpus.provider: True} if target.gpus else {})
    suffix = hashlib.sha256(repr(target).encode()).hexdigest()[:8]

    def op(name: str, program: Program, provider: str) -> CustomOp:
        callbacks = CALLBACKS | (_DECLARING if provider == _NO_PROVIDER else {})
        return CustomOp(
            callbacks=Callbacks(**callbacks, GetMayInplace=_offer(lower(bodies[name]))),  # type: ignore[arg-type]
            name=name.encode(),
            withdrawn_name=f"{name}.{suffix}".encode(),
            provider=provider.encode(),
            on_cuda=providers.get(provider, False),
            program=program,
            shared=shared,
        )

    ops = []
    for name, program in zip(bodies, programs, strict=True):
        ops += [op(name, program, provider) for provider in providers]
        if any(parameter.dtype != parameter.declared for parameter in program.parameters):
            ops.append(op(name, program, _NO_PROVIDER))
    return pack(
        Library(shared=shared, domain_name=domain.encode(), ops=ops, op_count=len(ops))
    ), objects


def _offer(lowered: Lowered) -> object:
    number = reusable_input(lowered)
    return None if number is None else _OFFERS.get(number)
