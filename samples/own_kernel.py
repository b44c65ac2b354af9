"""A hand-written CuPy kernel in the place of Add, Tanh and Add, with NumPy for the CPU.

python samples/own_kernel.py
onnxfuse optimize model.onnx --plugin samples/own_kernel.py
"""

import functools

import numpy as np
import onnx

import onnxfuse
from onnxfuse.extending import Match, Op

SOURCE = """
extern "C" __global__ void add_tanh_add(const float* x, const float* bias, const float* skip,
                                        float* y, long long size, long long channels) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < size) y[i] = tanhf(x[i] + bias[i % channels]) + skip[i];
}"""
THREADS = 256


@functools.cache
def kernel():
    import cupy

    return cupy.RawKernel(SOURCE, "add_tanh_add")


@onnxfuse.custom_op("com.example", "AddTanhAdd", shape="x")
def add_tanh_add(x, bias, skip, *, out):
    np.add(x, bias, out=out)
    np.tanh(out, out=out)
    out += skip


@add_tanh_add.on("cuda")
def add_tanh_add_on_cuda(x, bias, skip, *, out):
    if blocks := -(-x.size // THREADS):
        kernel()((blocks,), (THREADS,), (x, bias, skip, out, np.int64(x.size), np.int64(bias.size)))


def fits_the_kernel(match: Match) -> bool:
    """The kernel takes float32, a bias along the last axis, and a skip of the input's shape."""
    facts = match.facts
    x, bias, skip = (facts.shape(match.values[name]) for name in ("x", "bias", "skip"))
    is_float32 = facts.dtype(match.values["x"]) == onnx.TensorProto.FLOAT
    return is_float32 and bool(x) and bias == x[-1:] and skip == x


@onnxfuse.pattern("AddTanhAdd", when=fits_the_kernel, call=add_tanh_add)
def tanh_block(x, bias, skip):
    return Op("Tanh")(x + bias) + skip


MODEL = """
    <ir_version: 10, opset_import: ["": 18]>
    layer (float[N,256] x, float[256,256] weight, float[256] bias) => (float[N,256] y) {
        product = MatMul(x, weight)
        biased = Add(bias, product)
        active = Tanh(biased)
        y = Add(active, x)
    }
"""

if __name__ == "__main__":
    model = onnx.parser.parse_model(MODEL)
    result = onnxfuse.optimize(model, patterns=[tanh_block])
    print(result.report)
    print(onnxfuse.verify(model, result.model, custom_ops=[add_tanh_add]))
