"""Which execution provider to run on, and what stands in the way of CUDA."""

import contextlib
import functools
import importlib.util
import io
import re
import warnings
from collections.abc import Sequence
from typing import Any

import onnxruntime as ort

from onnxfuse.custom_ops.cuda.gpus import CudaError, driver_version, these_gpus
from onnxfuse.custom_ops.target import Target
from onnxfuse.diagnosis import runtime_conflict
from onnxfuse.errors import InputError, ProviderError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
type Providers = Sequence[str | tuple[str, dict[Any, Any]]]
_TAKES_NO_NODES = ("AzureExecutionProvider",)
_OLDEST_DRIVER = 12


def runtime_cuda_version() -> int:
    """The major version of CUDA that ONNX Runtime was built for."""
    return int((getattr(ort, "cuda_version", "") or "13").split(".")[0])


def install_hint(major: int | None = None) -> str:
    """The command that installs the CUDA libraries and CuPy."""
    extra = "cuda12" if (major or runtime_cuda_version()) == 12 else "gpu"
    return f'install onnxfuse with its {extra} extra: pip install ".[{extra}]" in a checkout'


def has_gpu() -> bool:
    """Whether NVIDIA's driver shows a GPU."""
    try:
        return bool(these_gpus().capabilities)
    except CudaError:
        return False


@functools.cache
def runtime_cuda_problem() -> str | None:
    """Why ONNX Runtime cannot use CUDA here, with the repair. Loads the CUDA libraries."""
    try:
        these_gpus()
    except CudaError as error:
        return f"{error}; CUDA needs an NVIDIA GPU and its driver"
    if CUDA not in ort.get_available_providers():
        repair = (
            "run: pip uninstall -y onnxruntime && pip install --force-reinstall onnxruntime-gpu"
        )
        return runtime_conflict() or f"this build of ONNX Runtime has no CUDA provider; {repair}"
    supported, needed = driver_version() // 1000, runtime_cuda_version()
    if supported < needed:
        other = f", or {install_hint(supported)}" if supported >= _OLDEST_DRIVER else ""
        problem = f"ONNX Runtime needs CUDA {needed}, but the driver supports {supported}"
        return f"{problem}; update the driver{other}"
    with contextlib.redirect_stdout(io.StringIO()) as complaints:
        ort.preload_dlls()
    if missing := re.findall(r"Failed to load (\S+):", complaints.getvalue()):
        return f"CUDA {needed} libraries are missing ({', '.join(missing)}); {install_hint()}"
    return None


def cuda_problem() -> str | None:
    """Why fused kernels cannot run on CUDA here, with the repair."""
    has_cupy = importlib.util.find_spec("cupy") is not None
    return runtime_cuda_problem() or (
        None if has_cupy else f"CuPy is not installed; {install_hint()}"
    )


def resolve(name: str | None) -> list[str]:
    """ONNX Runtime's providers for "cpu", "cuda", or None: CUDA where it works, else the CPU."""
    if name not in ("cpu", "cuda", None):
        raise InputError(f"unknown provider {name!r}; choose cpu or cuda")
    if name == "cpu":
        return [CPU]
    problem = cuda_problem()
    if problem is None:
        return [CUDA, CPU]
    if name == "cuda":
        raise ProviderError(f"cannot use CUDA: {problem}")
    if has_gpu():
        warnings.warn(f"onnxfuse runs on the CPU: {problem}", stacklevel=3)
    return [CPU]


def warn_unfused(reason: str) -> None:
    """Tells the user that regions will run as their original ops."""
    warnings.warn(f"onnxfuse leaves regions unfused: {reason}", stacklevel=4)


def names_of(providers: Providers) -> list[str]:
    """The providers that may take nodes, without their options."""
    names = (provider if isinstance(provider, str) else provider[0] for provider in providers)
    return [name for name in names if name not in _TAKES_NO_NODES]


def with_cuda_option(providers: Any, options: Any, key: str, value: str) -> tuple[Any, Any]:
    """A session's `providers` and `provider_options`, with a default for one option of CUDA's."""
    first, *others = providers
    name, given = (first, options[0] if options else {}) if isinstance(first, str) else first
    if name != CUDA:
        return providers, options
    merged = {key: value, **given}
    return (providers, [merged, *options[1:]]) if options else ([(name, merged), *others], None)


def target_for(providers: Providers) -> Target | None:
    """What to compile for, or None if the first provider is one that we have no kernels for."""
    first = next(iter(names_of(providers)), CPU)
    if first != CUDA:
        return Target() if first == CPU else None
    if problem := runtime_cuda_problem():
        raise ProviderError(f"cannot use CUDA: {problem}")
    return Target(these_gpus())
