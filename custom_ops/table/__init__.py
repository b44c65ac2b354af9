"""The op table: each ONNX op's meaning, written once for every back end."""

from onnxfuse.custom_ops.table.definition import ELEMENTWISE, Op, op

__all__ = ["ELEMENTWISE", "Op", "op"]
