"""Fuses last: after onnxslim, or after ONNX Runtime's float16 conversion or quantisation.

python samples/after_other_tools.py onnxslim|float16|int8 MODEL.onnx OUT.fused.onnx
"""

import sys
import tempfile
from pathlib import Path

import onnx

import onnxfuse


def slim(model):
    import onnxslim

    return onnxslim.slim(model)


def to_float16(model):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(model, keep_io_types=True)


def to_int8(model):
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(model, Path(folder, "int8.onnx"))
        return onnx.load(Path(folder, "int8.onnx"))


tool, source, destination = sys.argv[1:]
prepared = {"onnxslim": slim, "float16": to_float16, "int8": to_int8}[tool](onnx.load(source))

result = onnxfuse.optimize(prepared)
result.save(destination)
print(result.report)
print(onnxfuse.verify(prepared, destination))
