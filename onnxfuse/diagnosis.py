"""Tries the installation. Nothing heavy is imported up here, since any of it may be broken."""

import importlib.metadata
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

_BLOCK = """
    <ir_version: 10, opset_import: ["": 18]>
    block (float[64,100] x, float[100] bias) => (float[64,100] y) {
        biased = Add(x, bias)
        active = Relu(biased)
        y = Add(active, x)
    }
"""


class Finding(NamedTuple):
    """One line of the diagnosis."""

    state: Literal["ok", "absent", "broken"]
    subject: str
    detail: str


def installed(pattern: str) -> dict[str, str]:
    """The versions of the distributions whose names match."""
    found = ((d.metadata["Name"] or "", d.version) for d in importlib.metadata.distributions())
    named = ((name.lower().replace("_", "-"), version) for name, version in found)
    return {name: version for name, version in sorted(named) if re.fullmatch(pattern, name)}


def runtime_conflict() -> str | None:
    """The repair for two builds of ONNX Runtime in one environment, if there are two."""
    builds = installed(r"onnxruntime(-(gpu|directml|openvino|qnn|rocm|migraphx|training))?")
    if len(builds) < 2:
        return None
    keep = "onnxruntime-gpu" if "onnxruntime-gpu" in builds else max(builds, key=len)
    return (
        f"{' and '.join(builds)} are both installed, and overwrite each other's files; "
        f"run: pip uninstall -y {' '.join(builds)} && pip install {keep}=={builds[keep]}"
    )


def diagnose() -> Iterator[Finding]:
    """What works and what does not."""
    if conflict := runtime_conflict():
        yield Finding("broken", "ONNX Runtime", conflict)
    try:
        import onnxruntime

        version = onnxruntime.__version__
    except (ImportError, AttributeError) as error:
        repair = "pip install --force-reinstall --no-deps onnxruntime-gpu"
        yield Finding("broken", "ONNX Runtime", f"it cannot be imported ({error}); run: {repair}")
        return
    from onnxfuse.custom_ops import cache
    from onnxfuse.runtime import providers

    packages = installed("onnxfuse|onnx|onnx-ir|llvmlite|cupy.*")
    listed = ", ".join(f"{name} {number}" for name, number in packages.items())
    yield Finding("ok", "Versions", f"ONNX Runtime {version}, {listed}")
    yield Finding("ok", "Kernel cache", str(cache.folder()))
    yield _try_kernel("cpu")
    needed = providers.runtime_cuda_version()
    others = [name for name in installed(r"cupy-cuda\d+x") if name != f"cupy-cuda{needed}x"]
    if others and providers.CUDA in onnxruntime.get_available_providers():
        install = f"pip install --force-reinstall cupy-cuda{needed}x"
        repair = f"pip uninstall -y {' '.join(others)} && {install}"
        yield Finding(
            "broken",
            "CuPy",
            f"ONNX Runtime is built for CUDA {needed}, unlike {others[0]}; run: {repair}",
        )
    if problem := providers.cuda_problem():
        yield Finding("broken" if providers.has_gpu() else "absent", "CUDA", problem)
    else:
        yield _try_kernel("cuda")


def _try_kernel(provider: str) -> Finding:
    try:
        import numpy as np
        import onnx

        import onnxfuse
        from onnxfuse.runtime import providers

        fused = onnxfuse.optimize(onnx.parser.parse_model(_BLOCK), check=False)
        session = onnxfuse.InferenceSession(fused, providers=providers.resolve(provider))
        session.disable_fallback()
        x, bias = np.linspace(-3, 3, 6400, dtype="f4").reshape(64, 100), np.ones(100, "f4")
        (y,) = session.run(None, {"x": x, "bias": bias})
    except Exception as error:  # whatever it is, it is the diagnosis
        return Finding("broken", provider.upper(), f"{type(error).__name__}: {error}")
    if session.regions and np.array_equal(y, np.maximum(x + bias, 0) + x):
        return Finding("ok", provider.upper(), "a fused kernel ran, and its result is right")
    return Finding("broken", provider.upper(), "a fused kernel did not give the right result")
