"""What it takes to load a model again in another process."""

import ctypes
import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnxfuse.custom_ops import bridge
from onnxfuse.custom_ops.host.api import API_VERSION, Api
from onnxfuse.runtime.providers import Providers

# CUDA's options that hold an address in this process.
_POINTERS = ("user_compute_stream", "gpu_external_alloc", "gpu_external_free")
_LIBRARY_MARK = "ai.onnxfuse."


@dataclass(frozen=True)
class Arguments:
    """An `InferenceSession`'s arguments but its options. Providers that were left open stay so."""

    model: str | bytes | None
    """None if the only file is a temporary one."""
    providers: Providers | None
    provider_options: Sequence[dict[Any, Any]] | None
    keywords: dict[str, Any]


def lasting(source: object, loadable: str | bytes) -> str | bytes | None:
    """The form of a model that another process can load, whatever its current folder."""
    if isinstance(source, str | os.PathLike):
        return str(Path(source).absolute())
    return loadable if isinstance(loadable, bytes) else None


def reduce(session: ort.InferenceSession, arguments: Arguments, options: ort.SessionOptions) -> Any:
    """`__reduce__`, for a session that was given `options`."""
    inline = [entry[1] for entry in arguments.providers or () if not isinstance(entry, str)]
    given = [*inline, *(arguments.provider_options or ())]
    if held := [key for key in _POINTERS if any(str(o.get(key, 0)) != "0" for o in given)]:
        raise pickle.PicklingError(f"the provider option {held[0]} is an address in this process")
    if options.has_providers():
        raise pickle.PicklingError(
            "providers added to SessionOptions cannot be read; pass providers"
        )
    if arguments.model is None:
        raise pickle.PicklingError("a model over 2 GB must be loaded from a file to be pickled")
    in_force = session.get_session_options()
    properties = {
        name: getattr(in_force, name)
        for name, member in vars(ort.SessionOptions).items()
        if isinstance(member, property) and member.fset
    }
    entries = {k: v for k, v in _entries(in_force).items() if not k.startswith(_LIBRARY_MARK)}
    return _load, (type(session), arguments, properties, entries)


def _load(
    kind: type, arguments: Arguments, properties: dict[str, Any], entries: dict[str, str]
) -> Any:
    options = ort.SessionOptions()
    for name, value in properties.items():
        setattr(options, name, value)
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return kind(
        arguments.model,
        options,
        arguments.providers,
        arguments.provider_options,
        **arguments.keywords,
    )


def _entries(options: ort.SessionOptions) -> dict[str, str]:
    """The configuration entries, which only the C interface can list."""
    entries: dict[str, str] = {}
    word = ctypes.c_void_p

    def call(table: int, position: int, *arguments: Any) -> Any:
        function = ctypes.cast(table, ctypes.POINTER(word))[position]
        return ctypes.CFUNCTYPE(word, *[word] * len(arguments))(function)(*arguments)

    def read(handle: int, api_base: int, _: int) -> Any:
        api, pairs, count = call(api_base, 0, API_VERSION), word(), ctypes.c_size_t()
        if status := call(api, Api.GetSessionOptionsConfigEntries, handle, ctypes.byref(pairs)):
            return status
        keys, values = (ctypes.POINTER(ctypes.c_char_p)() for _ in range(2))
        call(api, Api.GetKeyValuePairs, pairs, *map(ctypes.byref, (keys, values, count)))
        entries.update((keys[n].decode(), values[n].decode()) for n in range(count.value))
        call(api, Api.ReleaseKeyValuePairs, pairs)
        return None

    callback = ctypes.CFUNCTYPE(word, word, word, word)(read)
    bridge.call_with_options(options, ctypes.cast(callback, word).value or 0, 0)
    return entries
