"""Fuses the ops between an ONNX model's matrix products into kernels for ONNX Runtime."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# In a checkout, this folder would otherwise hide the installed subpackages.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.7.0"

if TYPE_CHECKING:
    from onnxfuse import ops as ops
    from onnxfuse.diffing import diff as diff
    from onnxfuse.errors import InputError as InputError
    from onnxfuse.errors import ModelError as ModelError
    from onnxfuse.errors import OnnxFuseError as OnnxFuseError
    from onnxfuse.errors import OutputError as OutputError
    from onnxfuse.errors import ProviderError as ProviderError
    from onnxfuse.extending import custom_op as custom_op
    from onnxfuse.extending import formula as formula
    from onnxfuse.extending import pattern as pattern
    from onnxfuse.inspecting.explaining import explain as explain
    from onnxfuse.inspecting.unfusing import unfuse as unfuse
    from onnxfuse.measuring.benchmarking import bench as bench
    from onnxfuse.measuring.verification import verify as verify
    from onnxfuse.optimizing.passes import FusePass as FusePass
    from onnxfuse.optimizing.pipeline import optimize as optimize
    from onnxfuse.runtime.compiling import compile as compile
    from onnxfuse.runtime.patching import enabled as enabled
    from onnxfuse.runtime.registration import register as register
    from onnxfuse.runtime.registration import running_regions as running_regions
    from onnxfuse.runtime.session import InferenceSession as InferenceSession

# Each name's module is imported on first use, which keeps `onnxfuse --help` instant.
_HOMES = {
    "FusePass": "optimizing.passes",
    "InferenceSession": "runtime.session",
    "InputError": "errors",
    "ModelError": "errors",
    "OnnxFuseError": "errors",
    "OutputError": "errors",
    "ProviderError": "errors",
    "bench": "measuring.benchmarking",
    "compile": "runtime.compiling",
    "custom_op": "extending",
    "diff": "diffing",
    "enabled": "runtime.patching",
    "formula": "extending",
    "explain": "inspecting.explaining",
    "optimize": "optimizing.pipeline",
    "pattern": "extending",
    "register": "runtime.registration",
    "running_regions": "runtime.registration",
    "unfuse": "inspecting.unfusing",
    "verify": "measuring.verification",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("onnxfuse.ops")
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxfuse' has no attribute {name!r}")
    return getattr(importlib.import_module(f"onnxfuse.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
