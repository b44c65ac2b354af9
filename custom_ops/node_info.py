"""Asks ONNX Runtime about a node that it is loading."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse.custom_ops.host.api import Api
from onnxfuse.custom_ops.python_calls import Host, MisuseError
from onnxfuse.custom_ops.python_ops import NUMPY_TYPES

_Word = ctypes.c_uint64
_ABSENT = "No attribute with name"


@dataclass(frozen=True)
class NodeInfo:
    """An `OrtKernelInfo`, and the `OrtApi` that reads it."""

    api: int
    info: int

    def name(self) -> str:
        """The node's name."""
        return self._text(Api.KernelInfo_GetNodeName)

    def gpu(self) -> int:
        """The ordinal of the GPU that the node's provider allocates on."""
        with self._owned(Api.ReleaseAllocator, Api.KernelInfoGetAllocator, self.info, 0) as source:
            memory = self._get(_Word, Api.AllocatorGetInfo, source)
            return int(self._get(ctypes.c_int, Api.MemoryInfoGetId, memory))

    def attribute(self, name: str) -> Any:
        """An attribute's value, or None if the node lacks it."""
        key = name.encode()
        # The interface does not say which kind an attribute is, so each is asked for in turn.
        for read in (
            lambda: self._get(ctypes.c_float, Api.KernelInfoGetAttribute_float, self.info, key),
            lambda: self._get(ctypes.c_int64, Api.KernelInfoGetAttribute_int64, self.info, key),
            lambda: self._text(Api.KernelInfoGetAttribute_string, key),
            lambda: self._tensor(key),
            lambda: self._numbers(key),
        ):
            try:
                return read()
            except MisuseError as error:
                if _ABSENT in str(error):
                    return None
        raise MisuseError(
            f"its attribute {name!r} is not a string, a tensor, or one or more numbers"
        )

    def _numbers(self, key: bytes) -> tuple[Any, ...]:
        floats = self._items(ctypes.c_float, Api.KernelInfoGetAttributeArray_float, key)
        numbers = floats or self._items(ctypes.c_int64, Api.KernelInfoGetAttributeArray_int64, key)
        if not numbers:  # which is also how a list of strings or a graph reads
            raise MisuseError("no numbers")
        return numbers

    def _items(self, kind: Any, slot: Api, *key: bytes) -> tuple[Any, ...]:
        count = _Word(self._get(_Word, slot, self.info, *key, 0))
        items = np.empty(count.value, kind)
        self._check(slot, self.info, *key, items.ctypes.data, ctypes.byref(count))
        return tuple(items.tolist())

    def _text(self, slot: Api, *key: bytes) -> str:
        return bytes(self._items(ctypes.c_ubyte, slot, *key)[:-1]).decode(errors="surrogateescape")

    def _tensor(self, key: bytes) -> Any:
        allocator = self._get(_Word, Api.GetAllocatorWithDefaultOptions)
        read = Api.KernelInfoGetAttribute_tensor
        with self._owned(Api.ReleaseValue, read, self.info, key, allocator) as value:
            kind, dims, rank = ctypes.c_int(), ctypes.POINTER(ctypes.c_int64)(), _Word()
            describe = Api.GetTensorElementTypeAndShapeDataReference
            self._check(describe, value, *map(ctypes.byref, (kind, dims, rank)))
            if kind.value not in NUMPY_TYPES:
                raise MisuseError("a tensor that is not numeric")
            address = self._get(_Word, Api.GetTensorMutableData, value)
            view = Host().lend(address, dims[: rank.value], NUMPY_TYPES[kind.value], [])
            copy = np.array(view)
        copy.flags.writeable = False  # every call gets this one array
        return copy

    @contextlib.contextmanager
    def _owned(self, release: Api, slot: Api, *arguments: Any) -> Iterator[int]:
        handle = self._get(_Word, slot, *arguments)
        try:
            yield handle
        finally:
            self._call(release, handle)

    def _get(self, kind: Any, slot: Api, *arguments: Any) -> Any:
        result = kind()
        self._check(slot, *arguments, ctypes.byref(result))
        return result.value

    def _check(self, slot: Api, *arguments: Any) -> None:
        if status := self._call(slot, *arguments):
            message = ctypes.string_at(self._call(Api.GetErrorMessage, status))
            self._call(Api.ReleaseStatus, status)
            raise MisuseError(message.decode(errors="replace"))

    def _call(self, slot: Api, *arguments: Any) -> int:
        function = _Word.from_address(self.api + slot * ctypes.sizeof(_Word)).value
        return int(_signature(len(arguments))(function)(*arguments))


@functools.cache
def _signature(count: int) -> Any:
    # Each is a class, which only a full garbage collection would free.
    return ctypes.PYFUNCTYPE(_Word, *[ctypes.c_void_p] * count)
