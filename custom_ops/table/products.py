"""The matrix product. It is a region by itself, with kernels of its own."""

from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.host.tables import RuleKind
from onnxfuse.custom_ops.table.definition import PRODUCTS, op
from onnxfuse.custom_ops.tensors import Product, Tensor, rule


@op("MatMul", PRODUCTS, dtypes=(DType.float16, DType.float32))
def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """By a constant matrix, on the CPU."""
    return Product(x.dtype, rule(RuleKind.PRODUCT, x.shape, weight.shape))
