"""ONNX Runtime's `InferenceSession`, with a fused model's kernels registered."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from onnxfuse import pickling, wire
from onnxfuse import providers as choice
from onnxfuse.errors import ProviderError
from onnxfuse.providers import CPU, CUDA, Providers
from onnxfuse.registration import (
    checked_ops,
    contents_of,
    functions_of,
    register_functions,
    register_ops,
)

if TYPE_CHECKING:
    from onnxfuse.custom_ops.python_ops import PythonOp
    from onnxfuse.loading import Source

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_EXTERNAL_DATA_KEY = b"\n\x08location"


class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
    """Takes the arguments of ONNX Runtime's class, and also a model or an `optimize` result.

    With no providers, it uses CUDA where that works, and else the CPU. A model that is not fused
    runs as it would in ONNX Runtime.
    """

    regions: tuple[str, ...]
    """The regions that run on onnxfuse's kernels. Any others run as their original ops."""
    custom_ops: tuple[PythonOp, ...]
    """The ops in Python that it was given, made with `onnxfuse.custom_op`."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: ort.SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        custom_ops: Sequence[PythonOp] = (),
        **kwargs: Any,
    ) -> None:
        self.custom_ops = checked_ops(custom_ops)
        # Python cannot collect a cycle through native code, as from a method to its own session.
        self._ops: list[Any] = [op if sess_options else weakref.proxy(op) for op in self.custom_ops]
        self._options = sess_options or ort.SessionOptions()
        files = contextlib.ExitStack()
        weakref.finalize(self, files.close)
        model = _loadable(path_or_bytes, self._options, files)
        self._functions = functions_of(model)
        self._arguments = pickling.Arguments(
            pickling.lasting(path_or_bytes, model), providers, provider_options, kwargs
        )
        chosen = self._prepare(providers)
        try:
            super().__init__(model, self._options, chosen, provider_options, **kwargs)
        except Exception:
            from onnxfuse import loading

            loading.load(path_or_bytes)  # names the cause, if it lies in the file
            raise
        self._confirm(chosen, was_asked=bool(providers))

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
    ) -> None:
        """Loads the model again for other providers, with the regions that pay there."""
        chosen = self._prepare(providers)
        super().set_providers(chosen, provider_options)
        self._arguments = replace(
            self._arguments, providers=providers, provider_options=provider_options
        )
        self._confirm(chosen, was_asked=bool(providers))

    def __reduce__(self) -> Any:
        """Unpickling loads the model again: from its path if it had one, else from its bytes."""
        keywords = self._arguments.keywords | {"custom_ops": self.custom_ops}
        return pickling.reduce(self, replace(self._arguments, keywords=keywords), self._options)

    def _prepare(self, providers: Providers | None) -> Providers | None:
        register_ops(self._options, self._ops)
        if not providers and self._options.has_providers():
            self.regions = register_functions(
                self._options, self._functions, ["the options' provider"]
            )
            return None
        chosen = providers or choice.resolve(None)
        choice.target_for(chosen)
        self.regions = register_functions(self._options, self._functions, chosen)
        return chosen

    def _confirm(self, chosen: Providers | None, *, was_asked: bool) -> None:
        """ONNX Runtime only logs a CUDA provider that fails to start, and goes on without it."""
        if choice.names_of(chosen or [])[:1] != [CUDA] or CUDA in self.get_providers():
            return
        problem = f"ONNX Runtime could not start its CUDA provider, and its log says why; check device_id, or {choice.install_hint()}"
        if was_asked:
            raise ProviderError(problem)
        warnings.warn(f"onnxfuse runs on the CPU: {problem}", stacklevel=3)
        self.set_providers([CPU])


def _loadable(
    source: Source, options: ort.SessionOptions, files: contextlib.ExitStack
) -> str | bytes:
    """A path or bytes from which ONNX Runtime gets the right weights."""
    if isinstance(source, str | os.PathLike | bytes):
        with contextlib.suppress(OSError, ValueError), contents_of(source) as data:
            if not isinstance(source, bytes) and (wire.is_model(data) or data[4:8] == b"ORTM"):
                return os.fspath(source)
            # Given bytes, ONNX Runtime would take external weights from the current folder.
            if isinstance(source, bytes) and (
                _EXTERNAL_DATA_KEY not in source or _names_weights_folder(options)
            ):
                return source
    from onnxfuse import loading, saving

    return files.enter_context(saving.for_ort(loading.load(source)))


def _names_weights_folder(options: ort.SessionOptions) -> bool:
    try:
        return bool(options.get_session_config_entry(_WEIGHTS_FOLDER))
    except RuntimeError:
        return False
