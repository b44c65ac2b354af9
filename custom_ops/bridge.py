"""Hands compiled ops to ONNX Runtime, which takes them only from a library's path."""

import ctypes
import functools
import importlib.util
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from onnxfuse.custom_ops.build import Build
from onnxfuse.custom_ops.host.api import Library, Shared
from onnxfuse.custom_ops.native import machine
from onnxfuse.custom_ops.native.data import Block
from onnxfuse.custom_ops.native.language import fields

_REGISTER = "onnxfuse_ort_register"
_lock = threading.RLock()


@functools.cache
def _stub() -> tuple[str, ctypes.CDLL]:
    spec = importlib.util.find_spec("onnxfuse.custom_ops._entry")
    if spec is None or spec.origin is None:
        raise ImportError("onnxfuse's stub library is not built; install the package with pip")
    return spec.origin, ctypes.CDLL(spec.origin)


def call_with_options(options: Any, function: int, argument: int) -> None:
    """Has ONNX Runtime call `function(OrtSessionOptions*, OrtApiBase*, argument)`."""
    path, stub = _stub()
    with _lock:
        entry = ctypes.c_void_p.in_dll(stub, "onnxfuse_register")
        entry.value, ctypes.c_void_p.in_dll(stub, "onnxfuse_argument").value = function, argument
        try:
            options.register_custom_ops_library(path)
        finally:
            entry.value = None


@dataclass
class _Domain:
    """An `OrtCustomOpDomain`, with a library for each target that it has been asked to serve.

    An options object can be given a domain only once, and cannot lose an op. So a change of
    providers adds another library to the same domain, and withdraws the others.
    """

    handle: int = 0
    libraries: dict[bytes, int] = field(default_factory=dict)
    regions: tuple[str, ...] = ()


_in_use: weakref.WeakKeyDictionary[Any, dict[str, _Domain]] = weakref.WeakKeyDictionary()
# Models outlive their options and keep pointers into a domain, so it is reused and never freed.
_spare: defaultdict[str, list[_Domain]] = defaultdict(list)


def word(address: int, struct: type, name: str) -> ctypes.c_uint64:
    """A field of the struct at `address`."""
    return ctypes.c_uint64.from_address(address + fields(struct)[name].offset)


def withdraw(options: Any, domain: str) -> None:
    """Makes models that are loaded with `options` from now on run this domain's bodies instead."""
    with _lock:
        found = _in_use.get(options, {}).get(domain, _Domain())
        found.regions = ()
        for library in found.libraries.values():
            word(library, Shared, "is_withdrawn").value = True


def install(options: Any, build: Build) -> None:
    """Makes `build` what a domain means to models that are loaded with `options` from now on."""
    with _lock:
        if build.regions:
            attach(options, build.domain, build.block, build.objects)
            _in_use[options][build.domain].regions = build.regions
        else:
            withdraw(options, build.domain)


def attach(options: Any, name: str, block: Block, objects: machine.Objects) -> int:
    """Makes an `api.Library` the only one of its domain in `options`, and returns its address."""
    machine.load_code(objects)
    with _lock:
        domains = _in_use.setdefault(options, {})
        is_new = name not in domains
        if is_new:
            spare = _spare[name]
            domains[name] = spare.pop() if spare else _Domain()
            weakref.finalize(options, spare.append, domains[name])
        domain = domains[name]
        if block.data not in domain.libraries:
            domain.libraries[block.data] = machine.load_block(block)
        library = domain.libraries[block.data]
        withdraw(options, name)
        word(library, Shared, "is_withdrawn").value = False
        # The options keep a library handle for every call, so none is made without need.
        if is_new or not word(library, Library, "is_added").value:
            word(library, Library, "domain").value = domain.handle
            word(library, Library, "is_attached").value = not is_new
            call_with_options(options, machine.address_of(_REGISTER), library)
            domain.handle = word(library, Library, "domain").value
        return library


def installed(options: Any) -> dict[str, tuple[str, ...]]:
    """The regions that `options` has kernels for, by domain."""
    with _lock:
        domains = _in_use.get(options, {})
        return {name: domain.regions for name, domain in domains.items() if domain.regions}
