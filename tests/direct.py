"""Runs a graph as one kernel without ONNX Runtime, which cannot load the newest operator sets."""

import functools

import numpy as np
from support import as_one_region

from onnxfuse.custom_ops.arrays import ArrayKernel
from onnxfuse.custom_ops.functions import read_body
from onnxfuse.custom_ops.lowering import lower

compiled = functools.cache(ArrayKernel)


def body_of(model):
    return read_body(as_one_region(model).functions[0])


def run_directly(runner, model, inputs, shape=None):
    """The graph's outputs, which all have one shape: by default the first input's."""
    body = body_of(model)
    shape = inputs[0].shape if shape is None else shape
    outputs = [np.empty(shape, output.dtype.name) for output in lower(body).outputs]
    kernel = compiled(body, runner.target)
    if runner.name != "gpu":
        kernel([(array.ctypes.data, array) for array in (*inputs, *outputs)])
        return outputs
    import cupy

    # As unsigned integers, since CuPy may not know bfloat16.
    arrays = [cupy.asarray(array.view(f"u{array.itemsize}")) for array in (*inputs, *outputs)]
    kernel([(array.data.ptr, array) for array in arrays])
    return [a.get().view(o.dtype) for a, o in zip(arrays[len(inputs) :], outputs, strict=True)]
