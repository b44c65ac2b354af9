"""Answers the inputs that ONNX Runtime's attention op refuses, from the model as it was saved.

The op's kernels take no batch above 65,535 and no empty one, and it does not broadcast.
"""

import functools
import os
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime as ort

from onnxfuse.errors import ModelError
from onnxfuse.files import wire
from onnxfuse.runtime.registration import register_ops

_NAMES_A_SWAPPED_NODE = re.compile(r"Name:'[^']*Attention[^']*swapped\d")


class Unswapped:
    """A second session, loaded when it is first needed, and only from what the first one read."""

    def __init__(self, model: str | bytes, ops: Sequence[Any], **arguments: Any) -> None:
        self._model = model if isinstance(model, bytes) else os.path.realpath(model)
        self._version, self._ops, self._arguments = self._current_version(), ops, arguments
        self._lock = threading.Lock()
        self._session: ort.InferenceSession | None = None

    def _current_version(self) -> object:
        return None if isinstance(self._model, bytes) else wire.version_of(os.stat(self._model))

    def session(self, first: ort.InferenceSession) -> ort.InferenceSession:
        from onnxfuse.files import loading

        with self._lock:
            if self._session is None:
                with wire.contents_of(self._model) as data:
                    if loading.has_external_data(data):
                        raise ModelError("a model with external weights is not loaded twice")
                options = first.get_session_options()  # a copy of those that it was loaded with
                options.optimized_model_filepath, options.enable_profiling = "", False
                register_ops(options, self._ops)
                session = ort.InferenceSession(self._model, options, **self._arguments)
                if self._current_version() != self._version:
                    raise ModelError(f"{self._model!s} has changed since it was loaded")
                self._session = session
            return self._session


def falls_back(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a way to run a session, whose `_unswapped` is None if nothing was swapped."""

    @functools.wraps(method)
    def run(session: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(session, *arguments, **keywords)
        except Exception as error:  # ONNX Runtime's exceptions have no common base
            if not (session._unswapped and _NAMES_A_SWAPPED_NODE.search(str(error))):
                raise
            try:
                second = session._unswapped.session(session)
            except Exception as cause:
                error.add_note(
                    "ONNX Runtime's attention op refuses this input, and the original ops cannot "
                    f"be loaded ({cause}). Optimize the model with --skip attention."
                )
                raise error from cause
            return getattr(second, method.__name__)(*arguments, **keywords)

    return run
