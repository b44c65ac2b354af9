"""The operating system's loader of shared libraries."""

import sys

from onnxfuse.custom_ops.native.language import Address, int32, libc, local

_IS_WINDOWS = sys.platform == "win32"
_RTLD_NOW = 2
_PIN_BY_ADDRESS = 5
"""`GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS`."""


def open_library(path: bytes) -> Address:
    """A library's handle, or null."""
    return libc("LoadLibraryA", path) if _IS_WINDOWS else libc("dlopen", path, _RTLD_NOW)


def find_symbol(library: Address, name: bytes) -> Address:
    """A function of a library, or null."""
    return libc("GetProcAddress", library, name) if _IS_WINDOWS else libc("dlsym", library, name)


def keep_loaded(address: Address) -> None:
    """Keeps the library that holds `address` in memory until the process ends."""
    found = local(bytes, 4)  # `Dl_info`, which starts with the library's path
    if _IS_WINDOWS:
        libc("GetModuleHandleExA", _PIN_BY_ADDRESS, address, found)
    elif int32(libc("dladdr", address, found)):
        open_library(found[0])
