"""Rewrites that leave a model's results as they are, with fewer nodes."""

from onnxfuse.patterns.cleanup.inputs import fix_shapes
from onnxfuse.patterns.cleanup.sweep import clean

__all__ = ["clean", "fix_shapes"]
