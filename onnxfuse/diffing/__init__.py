"""What differs between two ONNX models, by structure and data flow."""

from onnxfuse.diffing.comparison import diff, fusion_html
from onnxfuse.diffing.result import Diff

__all__ = ["Diff", "diff", "fusion_html"]
