"""ONNX Runtime's `InferenceSession`, with a fused model's kernels registered."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

from onnxfuse.errors import ProviderError
from onnxfuse.files import wire
from onnxfuse.runtime import fallback, pickling, replaying, swapping
from onnxfuse.runtime import providers as choice
from onnxfuse.runtime.providers import CPU, CUDA, Providers
from onnxfuse.runtime.registration import (
    checked_ops,
    functions_of,
    register_functions,
    register_ops,
)

if TYPE_CHECKING:
    from onnxfuse.custom_ops.python_ops import PythonOp
    from onnxfuse.files.loading import Source

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
    """Takes the arguments of ONNX Runtime's class, and also a model or an `optimize` result.

    With no providers, it uses CUDA where that works, and else the CPU. A model that is not fused
    runs as it would in ONNX Runtime.
    """

    regions: tuple[str, ...]
    """The regions that run on onnxfuse's kernels. Any others run as their original ops."""
    custom_ops: tuple[PythonOp, ...]
    """The ops in Python that it was given, made with `onnxfuse.custom_op`."""
    cuda_graphs: replaying.CudaGraphs
    """Its `len` is the number of graphs captured, and its `obstacle` says why there are none."""
    _model_path: str | None
    _model_bytes: bytes | None

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: ort.SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        *,
        custom_ops: Sequence[PythonOp] = (),
        cuda_graphs: bool = False,
        **kwargs: Any,
    ) -> None:
        self.custom_ops = checked_ops(custom_ops)
        # Python cannot collect a cycle through native code, as from a method to its own session.
        self._ops: list[Any] = [op if sess_options else weakref.proxy(op) for op in self.custom_ops]
        self._options, self._wants_graphs = sess_options or ort.SessionOptions(), cuda_graphs
        files = contextlib.ExitStack()
        weakref.finalize(self, files.close)
        self._model = _loadable(path_or_bytes, self._options, files)
        self._functions = functions_of(self._model)
        lasting = pickling.lasting(path_or_bytes, self._model)
        keywords = kwargs | {"cuda_graphs": cuda_graphs}
        self._arguments = pickling.Arguments(lasting, providers, provider_options, keywords)
        try:
            super().__init__(self._model, self._options, providers, provider_options, **kwargs)
        except ProviderError:
            raise
        except Exception:
            from onnxfuse.files import loading

            loading.load(path_or_bytes)  # names the cause, if it lies in the file
            raise
        self._confirm(providers)

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
    ) -> None:
        """Loads the model again for other providers, with the regions that pay there."""
        choice.target_for(providers or [])  # refuses while the old providers still work
        super().set_providers(providers, provider_options)
        self._arguments = replace(
            self._arguments, providers=providers, provider_options=provider_options
        )
        self._confirm(providers)

    @fallback.falls_back
    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """As in ONNX Runtime. With `cuda_graphs`, a shape that recurs is replayed."""
        graphs = self.cuda_graphs
        if not graphs.is_capturing:
            return super().run(output_names, input_feed, run_options)
        if run_options is None:
            return graphs.run(self, output_names, input_feed)
        return graphs.run_with(self, output_names, input_feed, run_options)

    run_with_iobinding = replaying.ends_replay(ort.InferenceSession.run_with_iobinding)
    run_with_ort_values = fallback.falls_back(
        replaying.ends_replay(ort.InferenceSession.run_with_ort_values)
    )
    run_with_ortvaluevector = replaying.ends_replay(ort.InferenceSession.run_with_ortvaluevector)
    run_async = replaying.ends_replay(ort.InferenceSession.run_async)

    def __reduce__(self) -> Any:
        """Unpickling loads the model again: from its path if it had one, else from its bytes."""
        keywords = self._arguments.keywords | {"custom_ops": self.custom_ops}
        return pickling.reduce(self, replace(self._arguments, keywords=keywords), self._options)

    def _create_inference_session(self, providers: Any, provider_options: Any, *more: Any) -> None:
        """ONNX Runtime calls this to load the model: at first, to fall back, and on a change."""
        if not providers and not self._options.has_providers():
            providers = choice.resolve(None)
        chosen = providers or ["the provider that the options name"]
        target = choice.target_for(chosen)
        swap = swapping.swap_for(self._functions, target.provider) if target else swapping.Swap()
        if swap.functions and not swapping.can_swap(self._model):
            swap = swapping.Swap()
        given = dict(
            self._arguments.keywords, providers=providers, provider_options=provider_options
        )
        self._unswapped = (
            fallback.Unswapped(self._model, self._ops, **given) if swap.functions else None
        )
        register_ops(self._options, self._ops)
        self.regions = register_functions(self._options, self._functions, chosen, swap.idle)
        if swap.has_ort_op and not swapping.has_other_attention(self._model, self._functions):
            providers, provider_options = choice.with_cuda_option(
                providers, provider_options, *swapping.KERNEL_CHOICE
            )
        load = super()._create_inference_session
        with swapping.swapped(self._model, swap) as model, self._loading(model):
            obstacle = self._obstacle_to_graphs(chosen) or replaying.load_capturing(
                load, providers, provider_options, *more
            )
            if obstacle:
                load(providers, provider_options, *more)
        self.cuda_graphs = replaying.CudaGraphs(obstacle)
        self.cuda_graphs.check_memory(self)

    @contextlib.contextmanager
    def _loading(self, model: str | bytes) -> Iterator[None]:
        original = self._model_path, self._model_bytes
        self._model_path, self._model_bytes = (
            (None, model) if isinstance(model, bytes) else (model, None)
        )
        try:
            yield
        finally:
            self._model_path, self._model_bytes = original

    def _obstacle_to_graphs(self, providers: Providers) -> str | None:
        if not self._wants_graphs:
            return "it was not loaded with cuda_graphs=True"
        if choice.names_of(providers)[:1] != [CUDA]:
            return "it does not run on CUDA"
        from onnxfuse.files import loading

        return replaying.obstacle_in(loading.load(self._model))

    def _confirm(self, asked: Providers | None) -> None:
        """ONNX Runtime only logs a CUDA provider that fails to start, and goes on without it."""
        by_default = not asked and not self._options.has_providers() and not choice.cuda_problem()
        wants_cuda = by_default or choice.names_of(asked or [])[:1] == [CUDA]
        if not wants_cuda or CUDA in self.get_providers():
            return
        problem = (
            "ONNX Runtime could not start its CUDA provider, and its log says why; "
            f"check device_id, or {choice.install_hint()}"
        )
        if asked:
            raise ProviderError(problem)
        warnings.warn(f"onnxfuse runs on the CPU: {problem}", stacklevel=3)
        self.set_providers([CPU])


def _loadable(
    source: Source, options: ort.SessionOptions, files: contextlib.ExitStack
) -> str | bytes:
    """A path or bytes from which ONNX Runtime gets the right weights."""
    if isinstance(source, str | os.PathLike | bytes):
        with contextlib.suppress(OSError, ValueError), wire.contents_of(source) as data:
            if isinstance(source, bytes):
                # ONNX Runtime would take external weights from the current folder.
                if not wire.may_have_external_data(data) or _names_weights_folder(options):
                    return source
            elif wire.is_model(data) or wire.is_ort_format(data):
                return os.fspath(source)
    from onnxfuse.files import loading, saving

    return files.enter_context(saving.for_ort(loading.load(source)))


def _names_weights_folder(options: ort.SessionOptions) -> bool:
    try:
        return bool(options.get_session_config_entry(_WEIGHTS_FOLDER))
    except RuntimeError:
        return False
