"""onnxfuse as the last of some onnx-ir passes.

python samples/as_onnx_ir_pass.py samples/wavenet_stack.onnxtxt passed.fused.onnx
"""

import sys

import onnx_ir as ir
from onnx_ir.passes import common

import onnxfuse

source, destination = sys.argv[1:]
fuse = onnxfuse.FusePass()
passes = ir.passes.Sequential(common.InlinePass(), common.RemoveUnusedNodesPass(), fuse)

ir.save(passes(ir.load(source)).model, destination)
print(fuse.report)
