"""Registers a fused model's kernels on ONNX Runtime's options."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import onnxruntime as ort

from onnxfuse.custom_ops import bridge
from onnxfuse.custom_ops.build import build
from onnxfuse.custom_ops.cuda.gpus import CudaError
from onnxfuse.errors import InputError, ProviderError
from onnxfuse.files import wire
from onnxfuse.runtime import providers as choice
from onnxfuse.runtime.providers import Providers

if TYPE_CHECKING:
    from onnxfuse.custom_ops.python_ops import PythonOp
    from onnxfuse.files.loading import Source

_MARK = b"ai.onnxfuse."
_SAVED_WITHOUT_FUNCTIONS = (
    "ONNX Runtime leaves the regions' functions out of optimized_model_filepath; to load that "
    "file, first call onnxfuse.register with the fused model"
)


def register(
    sess_options: ort.SessionOptions,
    model: Source,
    providers: Providers | None = None,
    *,
    custom_ops: Sequence[PythonOp] = (),
) -> tuple[str, ...]:
    """Makes a model that is loaded with `sess_options` run its regions on onnxfuse's kernels.

    `providers` are those that the model will be loaded with; without any, CUDA where it works,
    else the CPU. One options object may serve several models. Returns the regions registered.

    `custom_ops` are ops made with `onnxfuse.custom_op`. They stay with the options, until another
    op of the same name replaces one for later models.
    """
    register_ops(sess_options, checked_ops(custom_ops))
    return register_functions(sess_options, functions_of(model), providers or choice.resolve(None))


def checked_ops(given: Sequence[PythonOp]) -> tuple[PythonOp, ...]:
    """What a user passed as `custom_ops`, each op once."""
    if not given:
        return ()
    from onnxfuse.custom_ops.python_ops import PythonOp
    from onnxfuse.custom_ops.spelling import Formula

    by_name: dict[tuple[str, str], PythonOp] = {}
    for op in given if isinstance(given, Iterable) else [given]:
        if isinstance(op, Formula):
            raise InputError(f"{op.name} is a formula: give it to onnxfuse.optimize instead")
        if not isinstance(op, PythonOp):
            raise InputError(f"custom_ops takes ops made with onnxfuse.custom_op, not {op!r}")
        if by_name.setdefault((op.domain, op.name), op) is not op:
            raise InputError(f"two different custom ops are named {op.domain}::{op.name}")
    return tuple(by_name.values())


def register_ops(options: ort.SessionOptions, ops: Sequence[PythonOp]) -> None:
    """Gives users' own ops to the models that are loaded with `options`."""
    if ops:
        from onnxfuse.custom_ops import python_library

        python_library.install(options, ops)


def register_functions(
    options: ort.SessionOptions, functions: bytes, providers: Providers, idle: tuple[str, ...] = ()
) -> tuple[str, ...]:
    """`register`, for what `functions_of` returned. The `idle` regions need no kernel."""
    if _MARK not in functions:
        return ()
    target = choice.target_for(providers)
    if target is None:
        for domain in bridge.installed(options):
            if domain.encode() in functions:
                bridge.withdraw(options, domain)
        first = choice.names_of(providers)[0]
        choice.warn_unfused(f"{first} comes first, and should see the whole graph")
        return ()
    try:
        builds = build(functions, target, idle)
    except CudaError as error:
        problem = choice.cuda_problem() or f"{error}; {choice.install_hint()}"
        raise ProviderError(f"cannot compile CUDA kernels: {problem}") from error
    for domain_build in builds:
        for problem in domain_build.problems:
            choice.warn_unfused(problem)
        bridge.install(options, domain_build)
    regions = tuple(name for domain_build in builds for name in domain_build.regions)
    if regions and options.optimized_model_filepath:
        warnings.warn(_SAVED_WITHOUT_FUNCTIONS, stacklevel=3)
    return regions


def functions_of(model: Source) -> bytes:
    """A model's functions and operator set imports, as a serialized `ModelProto`."""
    if isinstance(model, str | os.PathLike | bytes):
        with contextlib.suppress(OSError, ValueError), wire.contents_of(model) as data:
            if wire.is_model(data):
                return wire.functions_only(data)
            if wire.is_ort_format(data):
                return b""
    import onnx
    import onnx_ir as ir

    from onnxfuse.files import loading

    loaded = loading.load(model)
    functions = [ir.serde.serialize_function(function) for function in loaded.functions.values()]
    imports = [onnx.helper.make_opsetid(*entry) for entry in loaded.opset_imports.items()]
    return bytes(onnx.ModelProto(functions=functions, opset_import=imports).SerializeToString())


def running_regions(session: ort.InferenceSession) -> tuple[str, ...]:
    """The regions of a loaded model that run on onnxfuse's kernels, whoever loaded it.

    Any others run as their original ops.
    """
    if hasattr(session, "regions"):
        return tuple(session.regions)
    options, model = session._sess_options_initial, session._model_path or session._model_bytes
    functions = functions_of(model) if options else b""
    installed = bridge.installed(options) if options else {}
    return tuple(
        name
        for domain, names in installed.items()
        if domain.encode() in functions
        for name in names
    )
