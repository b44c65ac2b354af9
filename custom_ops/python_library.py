"""Registers Python ops, and gives each node that ONNX Runtime loads its function and attributes."""

import ctypes
import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxfuse.custom_ops import bridge, library
from onnxfuse.custom_ops.body import CPU, CUDA
from onnxfuse.custom_ops.cuda.gpus import Gpus
from onnxfuse.custom_ops.host import callouts, ort
from onnxfuse.custom_ops.host.api import Callbacks, CustomOp, Library, Shared
from onnxfuse.custom_ops.host.callouts import OPTIONAL, REQUIRED, VARIADIC, Overload
from onnxfuse.custom_ops.host.launches import Driver
from onnxfuse.custom_ops.host.tables import Parameter, Program
from onnxfuse.custom_ops.native import machine
from onnxfuse.custom_ops.native.data import Block, pack
from onnxfuse.custom_ops.native.language import fields
from onnxfuse.custom_ops.node_info import NodeInfo
from onnxfuse.custom_ops.python_calls import Device, Host, Kernel, MisuseError, describe, encoded
from onnxfuse.custom_ops.python_ops import NUMPY_TYPES, PythonOp

_CALLBACKS: dict[str, Callable[..., object]] = {
    "CreateKernelV2": callouts.create_node,
    "KernelComputeV2": callouts.compute,
    "KernelDestroy": callouts.destroy_node,
    "GetInputCharacteristic": callouts.input_characteristic,
    "GetVariadicInputHomogeneity": callouts.is_homogeneous,
}
_EXPORTS = (*_CALLBACKS.values(), callouts.allocate)
_PROVIDERS = {CPU: library.CPU_PROVIDER, CUDA: Gpus.provider}
_NUMBERS = {dtype: number for number, dtype in NUMPY_TYPES.items()}
_ANY_TYPE = 0


@dataclass(frozen=True)
class _Schema:
    """All that ONNX Runtime knows of an op. Ops that are alike share their native memory."""

    name: str
    characteristics: tuple[int, ...]
    output_types: tuple[int, ...]
    """An ONNX type, or `~position` for that of an input."""
    providers: tuple[str, ...]


@dataclass(eq=False)
class _Bound:
    """The ops that one domain of one options object has now, by name."""

    ops: dict[str, PythonOp] = field(default_factory=dict)


_lock = threading.RLock()
_by_options: weakref.WeakKeyDictionary[Any, dict[str, _Bound]] = weakref.WeakKeyDictionary()
_by_library: weakref.WeakValueDictionary[int, _Bound] = weakref.WeakValueDictionary()


def install(options: Any, ops: Iterable[PythonOp]) -> None:
    """Gives `ops` to the models that are loaded with `options` from now on.

    An op replaces an earlier one of its name. Models that are loaded already keep theirs.
    """
    with _lock:
        domains, changed = _by_options.setdefault(options, {}), {}
        for op in ops:
            changed[op.domain] = domains.setdefault(op.domain, _Bound())
            changed[op.domain].ops[op.name] = op
        for domain, bound in changed.items():
            schemas = tuple(_schema(op) for _, op in sorted(bound.ops.items()))
            _by_library[bridge.attach(options, domain, _block(domain, schemas), _code())] = bound


def _schema(op: PythonOp) -> _Schema:
    signature = op.signature
    optional = len(signature.inputs) - signature.required_inputs - signature.is_variadic
    kinds = [REQUIRED] * signature.required_inputs + [OPTIONAL] * optional
    return _Schema(
        op.name,
        (*kinds, *[VARIADIC] * signature.is_variadic),
        tuple(_NUMBERS[kind] if isinstance(kind, np.dtype) else ~kind for kind in op.types),
        # Without a CPU kernel, ONNX Runtime would say that the op does not exist.
        tuple(sorted({CPU, *op.functions})),
    )


@functools.cache
def _code() -> machine.Objects:
    processor = machine.this_processor()
    return library.host_objects(processor) | library.host_objects(processor, _EXPORTS)


@functools.lru_cache(maxsize=32)
def _block(domain: str, schemas: tuple[_Schema, ...]) -> Block:
    shared = Shared(driver=Driver(path=b""))
    suffix = hashlib.sha256(repr(schemas).encode()).hexdigest()[:8]
    callbacks = library.CALLBACKS | _CALLBACKS
    callbacks |= {"GetOutputCharacteristic": ort.one, "GetVariadicInputMinArity": ort.zero}
    ops = [
        Overload(
            op=CustomOp(
                callbacks=Callbacks(**callbacks | {"InferOutputShapeFn": 0}),  # type: ignore[arg-type]
                name=schema.name.encode(),
                withdrawn_name=f"{schema.name}.{suffix}".encode(),
                provider=_PROVIDERS[provider].encode(),
                on_cuda=provider == CUDA,
                program=program,
                shared=shared,
            ),
            characteristics=list(schema.characteristics),
            is_homogeneous=~(len(schema.characteristics) - 1) in schema.output_types,
            opener=id(_open_node),
            interrupt=id(KeyboardInterrupt),
        )
        for schema in schemas
        for program in _typings(schema)
        for provider in schema.providers
    ]
    return pack(Library(shared=shared, domain_name=domain.encode(), ops=ops, op_count=len(ops)))


def _typings(schema: _Schema) -> Iterator[Program]:
    """The op for each choice of the input types that outputs follow.

    Left open, an output's type would be guessed from the last input.
    """
    followed = sorted({~kind for kind in schema.output_types if kind < 0})
    for choice in itertools.product(NUMPY_TYPES, repeat=len(followed)):
        chosen = dict(zip(followed, choice, strict=True))
        inputs = [chosen.get(n, _ANY_TYPE) for n in range(len(schema.characteristics))]
        outputs = [chosen.get(~kind, kind) for kind in schema.output_types]
        parameters = [_blank(Parameter, dtype=dtype) for dtype in inputs + outputs]
        yield _blank(
            Program, parameters=parameters, input_count=len(inputs), output_count=len(outputs)
        )


def _blank(struct: type, **given: object) -> Any:
    return struct(**{name: None if f.count else 0 for name, f in fields(struct).items()} | given)


def _open_node(message: bytes) -> bytes:
    """What `callouts.create_node` calls."""
    overload, api, info, node = memoryview(message).cast("q").tolist()
    name, library_address, on_cuda = (
        bridge.word(overload, CustomOp, key).value for key in ("name", "shared", "on_cuda")
    )
    label, about = ctypes.string_at(name).decode(), NodeInfo(api, info)
    try:
        op, provider = _by_library[library_address].ops[label], CUDA if on_cuda else CPU
        label = f"{op.name} node {about.name()!r}"
        if provider not in op.functions:
            raise MisuseError("its op has no function for the CPU")
        found = {key: about.attribute(key) for key in op.signature.attributes}
        attributes = {key: value for key, value in found.items() if value is not None}
        kernel = Kernel(op, provider, label, attributes, Device(about.gpu()) if on_cuda else Host())
    except Exception as error:
        return encoded(f"{label} cannot be loaded: {describe(error)}")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kernel))
    bridge.word(node, callouts.Node, "kernel").value = id(kernel)
    return b""


machine.keep_forever(_open_node)
