"""Gives onnxfuse's kernels to code that creates ONNX Runtime's sessions itself."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import onnxruntime as ort

from onnxfuse.errors import ModelError, ProviderError
from onnxfuse.runtime import providers as choice
from onnxfuse.runtime.registration import register
from onnxfuse.runtime.session import InferenceSession

_lock = threading.Lock()
_open_blocks = 0
_original_init = ort.InferenceSession.__init__


@functools.wraps(_original_init)
def _init(
    self: ort.InferenceSession,
    path_or_bytes: Any,
    sess_options: ort.SessionOptions | None = None,
    providers: choice.Providers | None = None,
    *arguments: Any,
    **keywords: Any,
) -> None:
    if not isinstance(self, InferenceSession):
        sess_options = sess_options or ort.SessionOptions()
        # Such loaders list every provider that they can use, and let ONNX Runtime skip the rest.
        usable = [name for name in choice.names_of(providers or []) if _can_start(name)]
        try:
            self.regions = register(sess_options, path_or_bytes, usable or [choice.CPU])
        except ProviderError as error:
            choice.warn_unfused(str(error))
        except ModelError:
            pass  # The loader expects ONNX Runtime's own exception for a bad file.
    _original_init(self, path_or_bytes, sess_options, providers, *arguments, **keywords)


def _can_start(provider: str) -> bool:
    needs_cuda = provider in (choice.CUDA, "TensorrtExecutionProvider")
    return provider in ort.get_available_providers() and not (
        needs_cuda and choice.runtime_cuda_problem()
    )


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Inside this block, every `onnxruntime.InferenceSession` registers its model's kernels.

    That holds for subclasses, for names imported earlier, and for all threads. Sessions keep their
    kernels after the block; ONNX Runtime's class is then as it was.
    """
    global _open_blocks, _original_init
    with _lock:
        if not _open_blocks:
            _original_init, ort.InferenceSession.__init__ = ort.InferenceSession.__init__, _init
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                ort.InferenceSession.__init__ = _original_init
