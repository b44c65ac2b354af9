"""The op table: each ONNX op's meaning, written once for every back end."""

# Importing a topic declares its ops.
from onnxfuse.custom_ops.table import (  # noqa: F401
    activations,
    arithmetic,
    conversion,
    dimensions,
    logic,
    products,
    reductions,
    views,
)
from onnxfuse.custom_ops.table.definition import (
    DIMENSIONS,
    ELEMENTWISE,
    PRODUCTS,
    REDUCTIONS,
    VIEWS,
    Op,
    find,
    op,
)

__all__ = ["DIMENSIONS", "ELEMENTWISE", "PRODUCTS", "REDUCTIONS", "VIEWS", "Op", "find", "op"]
