"""From a model's functions to compiled libraries, by way of the cache."""

import functools
import marshal
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING

from onnxfuse.custom_ops import cache
from onnxfuse.custom_ops.body import Body, UnsupportedError
from onnxfuse.custom_ops.native.data import Block
from onnxfuse.custom_ops.native.machine import Objects
from onnxfuse.custom_ops.target import Target

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class Build:
    """What one domain of a model compiles to."""

    domain: str
    regions: tuple[str, ...]
    """The functions that have a kernel here."""
    problems: tuple[str, ...]
    """Why others that should have one do not."""
    objects: Objects
    block: Block


@functools.lru_cache(maxsize=32)
def build(functions: bytes, target: Target, idle: tuple[str, ...] = ()) -> tuple[Build, ...]:
    """Compiles a model's regions, except the `idle` ones.

    `functions` is a `ModelProto` that needs only its functions and operator set imports. When the
    cache has the result, onnx and the code generators are not even imported.
    """

    def compile_all() -> bytes:
        import onnx

        from onnxfuse.custom_ops.functions import is_fused_domain

        model = onnx.load_from_string(functions)
        domains = dict.fromkeys(f.domain for f in model.functions if is_fused_domain(f.domain))
        return marshal.dumps(
            [astuple(_build_domain(model, domain, target, idle)) for domain in domains]
        )

    key = ("library", cache.version_of(), marshal.version, target, idle, functions)
    entries = marshal.loads(cache.remember(key, compile_all))
    return tuple(Build(*fields, Block(*block)) for *fields, block in entries)  # type: ignore[call-arg]


def _bodies_for(
    model: onnx.ModelProto, domain: str, target: Target
) -> tuple[dict[str, Body], list[str]]:
    """The bodies of a domain's regions that pay on a target, and why any cannot be used."""
    from onnxfuse.custom_ops import functions
    from onnxfuse.custom_ops.cpu.products import beats_ort
    from onnxfuse.custom_ops.lowering import lower

    ours = [function for function in model.functions if function.domain == domain]
    version = max(
        (entry.version for entry in model.opset_import if entry.domain == domain), default=1
    )
    if version > functions.FORMAT_VERSION:
        return {}, [
            f"the model was saved in format {version} by a newer onnxfuse; upgrade onnxfuse"
        ]
    if functions.domain_for(ours) != domain or any(function.overload for function in ours):
        return {}, [
            "the model's functions were changed after fusing; unfuse it and optimize it again"
        ]
    bodies, problems = {}, []
    for function in ours:
        if target.provider in functions.providers_of(function):
            try:
                body = functions.read_body(function, ours)
                if not lower(body).is_product or (not target.gpus and beats_ort(target.processor)):
                    bodies[function.name] = body
            except UnsupportedError as error:
                problems.append(f"{function.name!r} has no kernel: {error}")
    return bodies, problems


def _build_domain(
    model: onnx.ModelProto, domain: str, target: Target, idle: tuple[str, ...]
) -> Build:
    from onnxfuse.custom_ops.library import build_library

    bodies, problems = _bodies_for(model, domain, target)
    bodies = {name: body for name, body in bodies.items() if name not in idle}
    block, objects = build_library(domain, bodies, target) if bodies else (Block(b"", {}), {})
    return Build(domain, tuple(bodies), tuple(problems), objects, block)
