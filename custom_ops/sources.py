"""A region's generated code, for people to read."""

from onnxfuse.custom_ops.body import Body, UnsupportedError
from onnxfuse.custom_ops.cpu.products import product_sources
from onnxfuse.custom_ops.cpu.source import cpu_source
from onnxfuse.custom_ops.cuda.source import kernel_source
from onnxfuse.custom_ops.lowering import lower
from onnxfuse.custom_ops.native.machine import this_processor


def cuda_source(body: Body) -> str:
    """The CUDA kernels, without the helpers that all regions share."""
    if lower(body).is_product:
        raise UnsupportedError("a product has a kernel only on the CPU")
    return kernel_source(lower(body.for_cuda()).kernel)


def llvm_source(body: Body) -> str:
    """The CPU kernel, for this machine."""
    if lower(body).is_product:
        return product_sources()["tile"]
    return cpu_source(lower(body).kernel, this_processor()).text
