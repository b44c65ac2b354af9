"""The op table: each ONNX op's meaning, written once for every back end."""

# Importing a topic declares its ops.
from onnxfuse.custom_ops.table import activations, arithmetic, conversion, logic  # noqa: F401
from onnxfuse.custom_ops.table.definition import ELEMENTWISE, Op, op

__all__ = ["ELEMENTWISE", "Op", "op"]
