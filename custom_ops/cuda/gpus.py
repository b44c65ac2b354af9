"""The GPUs that kernels are compiled for, and the compiler."""

import ctypes
import functools
import sys
from dataclasses import dataclass

from onnxfuse.custom_ops.host.launches import MAJOR_CAPABILITY, MINOR_CAPABILITY

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# No contraction across nodes. Denormals are kept, which CuPy's own cache would not allow.
_OPTIONS = ("--std=c++17", "--fmad=false")


class CudaError(RuntimeError):
    """The driver or the compiler failed."""


@dataclass(frozen=True)
class Gpus:
    """The kinds of GPU to build for: compute capabilities, such as 90 for 9.0."""

    capabilities: tuple[int, ...]
    with_ptx: bool = False
    """Whether to add code that the driver can compile for later GPUs."""
    driver: str = DRIVER
    provider: str = "CUDAExecutionProvider"

    def compile(self, source: str, capability: int, *, as_ptx: bool = False) -> bytes:
        """A cubin or PTX. No GPU is needed."""
        try:
            from cupy_backends.cuda.libs import nvrtc

            program = nvrtc.createProgram(source, "onnxfuse.cu", (), ())
        except (ImportError, RuntimeError) as error:
            raise CudaError(f"CuPy or NVRTC cannot be loaded: {error}") from error
        architecture = f"--gpu-architecture={'compute' if as_ptx else 'sm'}_{capability}"
        try:
            nvrtc.compileProgram(program, (*_OPTIONS, architecture))
            return bytes((nvrtc.getPTX if as_ptx else nvrtc.getCUBIN)(program))
        except nvrtc.NVRTCError as error:
            raise CudaError(nvrtc.getProgramLog(program) or str(error)) from error
        finally:
            nvrtc.destroyProgram(program)


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(DRIVER)
    except OSError as error:
        raise CudaError(f"NVIDIA's driver ({DRIVER}) was not found") from error


def _ask(function: str, *arguments: int) -> int:
    answer = ctypes.c_int()
    first = () if function == "cuInit" else (ctypes.byref(answer),)
    if code := getattr(_driver(), function)(*first, *arguments):
        name = ctypes.c_char_p(b"an unknown error")
        _driver().cuGetErrorName(code, ctypes.byref(name))
        raise CudaError(f"NVIDIA's driver answers {function} with {(name.value or b'').decode()}")
    return answer.value


def driver_version() -> int:
    """The newest CUDA that the driver supports, such as 13000 for 13.0."""
    return _ask("cuDriverGetVersion")


@functools.cache
def these_gpus() -> Gpus:
    """The GPUs that this process can see. Asking creates no context on any of them."""
    _ask("cuInit", 0)
    devices = [_ask("cuDeviceGet", ordinal) for ordinal in range(_ask("cuDeviceGetCount"))]
    capabilities = {
        _ask("cuDeviceGetAttribute", MAJOR_CAPABILITY, device) * 10
        + _ask("cuDeviceGetAttribute", MINOR_CAPABILITY, device)
        for device in devices
    }
    return Gpus(tuple(sorted(capabilities)))
