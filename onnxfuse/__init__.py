"""Fuses the ops between an ONNX model's matrix products into kernels for ONNX Runtime."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# In a checkout, this folder would otherwise hide the installed subpackages.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.1.0"

if TYPE_CHECKING:
    from onnxfuse.pipeline import optimize as optimize
    from onnxfuse.session import InferenceSession as InferenceSession
    from onnxfuse.session import register as register

# Each name's module is imported on first use, which keeps `onnxfuse --help` instant.
_HOMES = {
    "InferenceSession": "session",
    "optimize": "pipeline",
    "register": "session",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onnxfuse' has no attribute {name!r}")
    return getattr(importlib.import_module(f"onnxfuse.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
