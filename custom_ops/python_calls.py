"""Calls a Python op on views of ONNX Runtime's tensors."""

import array
import ctypes
import functools
import gc
import math
import traceback
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxfuse.custom_ops.host import callouts
from onnxfuse.custom_ops.host.tables import NONE
from onnxfuse.custom_ops.native import machine
from onnxfuse.custom_ops.native.translate import symbol_of
from onnxfuse.custom_ops.parameters import parameters_of
from onnxfuse.custom_ops.python_ops import NUMPY_TYPES, PythonOp, signature_of

_Word = ctypes.c_int64
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, _Word, _Word, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ, _WRITE = 0x100, 0x200
_Allocate = ctypes.PYFUNCTYPE(_Word, _Word, _Word, ctypes.c_char_p, _Word)

type Loans = list[weakref.ref[Any]]
"""For each view of one call, something that lives as long as any array over its memory."""


class MisuseError(Exception):
    """An op broke the rules of a call. The message is enough without a traceback."""


def describe(error: BaseException) -> str:
    """An error's text, with the part of its traceback that is the user's."""
    if isinstance(error, MisuseError):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return "\n" + "".join(traceback.format_exception(type(error), error, frames))


def encoded(message: str) -> bytes:
    """A message as a C string."""
    return message.replace("\0", r"\0").encode(errors="backslashreplace")


class Host:
    """Lends NumPy views."""

    numpy: Any = np
    arrays: tuple[type, ...] = (np.ndarray, np.generic)

    def run(self, kernel: Kernel, words: list[int], loans: Loans) -> None:
        """Makes one call, with whatever must be current during it."""
        kernel.run(words, loans)

    def lend(
        self, address: int, shape: Sequence[int], dtype: Any, loans: Loans, writable: bool = False
    ) -> Any:
        """An array over memory that is ONNX Runtime's."""
        size, flags = math.prod(shape) * dtype.itemsize, _WRITE if writable else _READ
        view = np.ndarray(shape, dtype, _memory_view(address, size, flags))
        loans.append(weakref.ref(view))
        return view


class _Loan:
    """The owner that CuPy holds on to for as long as any array is over the memory."""


@dataclass(frozen=True)
class _Stream:
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Device(Host):
    """Lends CuPy views, with ONNX Runtime's GPU and stream current."""

    def __init__(self, ordinal: int) -> None:
        import cupy

        self.numpy, self.arrays, self._ordinal = cupy, (cupy.ndarray,), ordinal
        cuda = cupy.cuda
        self._stream = functools.cache(
            lambda handle: (
                cuda.Stream.from_external(_Stream(handle)) if handle else cuda.Stream.null
            )
        )

    def run(self, kernel: Kernel, words: list[int], loans: Loans) -> None:
        runtime = self.numpy.cuda.runtime
        previous = runtime.getDevice()
        runtime.setDevice(self._ordinal)  # which also gives a new thread its context
        try:
            # CuPy's pool is by stream, so it does not reuse temporaries before their kernels ran.
            with self._stream(words[1]) as stream:
                if stream.is_capturing():
                    raise MisuseError("a CUDA graph would replay without calling Python")
                kernel.run(words, loans)
        finally:
            if previous != self._ordinal:
                runtime.setDevice(previous)

    def lend(
        self, address: int, shape: Sequence[int], dtype: Any, loans: Loans, writable: bool = False
    ) -> Any:
        cuda, loan = self.numpy.cuda, _Loan()
        loans.append(weakref.ref(loan))
        memory = cuda.UnownedMemory(address, math.prod(shape) * dtype.itemsize, loan, self._ordinal)
        return self.numpy.ndarray(tuple(shape), dtype, cuda.MemoryPointer(memory, 0))


class Kernel:
    """One node of a Python op, as `callouts.compute` calls it."""

    def __init__(
        self, op: PythonOp, provider: str, label: str, attributes: Mapping[str, Any], memory: Host
    ) -> None:
        self._op, self._provider, self._label, self._memory = op, provider, label, memory
        self._attributes, self._types = attributes, op.types
        function = op.functions[provider]
        signature = signature_of(function)
        for name, is_required in signature.attributes.items():
            if is_required and name not in attributes:
                raise MisuseError(f"it lacks the attribute {name!r}")
        self._takes_out = signature.takes_out
        parameters = parameters_of(function)
        known = {
            name: attributes.get(name, parameters[name].default) for name in signature.attributes
        }
        self._shape_attributes = [
            {name: known[name] for name in signature_of(shape).attributes}
            if callable(shape)
            else {}
            for shape in op.shapes
        ]
        self._allocate = _Allocate(machine.address_of(symbol_of(callouts.allocate)))

    def __call__(self, message: bytes) -> bytes:
        loans: Loans = []
        problems = []
        try:
            self._memory.run(self, memoryview(message).cast("q").tolist(), loans)
        except (Exception, SystemExit) as error:
            problems.append(describe(error))
        for loan in loans:
            if loan() is not None and _take_back(loans):
                problems.append(
                    "it kept a view of a tensor, whose memory is reused after the call; "
                    "keep a copy instead"
                )
                break
        return encoded(f"{self._label} failed: {'; also, '.join(problems)}") if problems else b""

    def run(self, words: list[int], loans: Loans) -> None:
        """Makes one call. Every view is local to this frame, and so ends with it."""
        inputs, function = self._inputs(words, loans), self._op.functions[self._provider]
        types = [inputs[kind].dtype if type(kind) is int else kind for kind in self._types]
        shapes = [
            inputs[shape].shape if isinstance(shape, int) else _sizes(shape(*inputs, **attributes))
            for shape, attributes in zip(self._op.shapes, self._shape_attributes, strict=True)
        ]
        if self._takes_out:
            outputs = [
                self._output(words[0], number, shape, types[number], loans)
                for number, shape in enumerate(shapes)
            ]
            out = outputs[0] if len(outputs) == 1 else tuple(outputs)
            result = function(*inputs, **self._attributes, out=out)
            if result is not None and list(map(id, _several(result))) != list(map(id, outputs)):
                raise MisuseError("it takes `out`, so it must write there and return nothing else")
            return
        results = _several(function(*inputs, **self._attributes))
        if len(results) != len(types):
            raise MisuseError(f"it declares {len(types)} output(s), and returned {len(results)}")
        for number, result in enumerate(results):
            self._check(number, result, types[number], shapes[number] if shapes else None)
            self._output(words[0], number, result.shape, result.dtype, loans)[...] = result

    def _inputs(self, words: list[int], loans: Loans) -> list[Any]:
        inputs: list[Any] = []
        at, lend = callouts.HEADER_WORDS, self._memory.lend
        while at < len(words):
            kind, address, rank = words[at : at + 3]
            shape, at = words[at + 3 : at + 3 + rank], at + 3 + rank
            if kind and kind not in NUMPY_TYPES:
                raise MisuseError(f"input {len(inputs)} is of ONNX type {kind}, which has no view")
            inputs.append(lend(address, shape, NUMPY_TYPES[kind], loans) if kind else None)
        return inputs

    def _output(
        self, invocation: int, number: int, shape: Sequence[int], dtype: Any, loans: Loans
    ) -> Any:
        address = self._allocate(invocation, number, array.array("q", shape).tobytes(), len(shape))
        if address == NONE:
            return self._memory.numpy.empty(shape, dtype)
        return self._memory.lend(address, shape, dtype, loans, writable=True)

    def _check(self, number: int, result: Any, dtype: Any, shape: tuple[int, ...] | None) -> None:
        if not isinstance(result, self._memory.arrays):
            wanted, got = f"a {self._memory.numpy.__name__} array", _type_name(result)
        elif result.dtype != dtype:  # type: ignore[attr-defined]
            wanted, got = f"{dtype}, as `dtype` declares", str(result.dtype)  # type: ignore[attr-defined]
        elif shape is not None and result.shape != shape:  # type: ignore[attr-defined]
            wanted, got = f"of shape {shape}, as `shape` declares", str(result.shape)  # type: ignore[attr-defined]
        else:
            return
        raise MisuseError(f"output {number} must be {wanted}, not {got}")


def _type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")


def _several(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(array.array("q", shape))
    if sizes and min(sizes) < 0:
        raise MisuseError(f"its shape function returned {sizes}")
    return sizes


def _take_back(loans: Loans) -> bool:
    """Whether a view is really kept, and not just by garbage. Gives it a copy where that can be."""
    for generation in range(3):
        gc.collect(generation)
        if all(loan() is None for loan in loans):
            return False
    for loan in loans:
        if isinstance(view := loan(), np.ndarray):
            view.__setstate__(view.__reduce__()[2])  # type: ignore[arg-type]
    return True
