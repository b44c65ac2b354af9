"""Fuses the output of both of torch's exporters. Needs torch and onnxscript.

python samples/export_from_torch.py
"""

import numpy as np
import torch

import onnxfuse


class Block(torch.nn.Module):
    """A gated feed-forward layer with a residual and a norm."""

    def __init__(self, width=64):
        super().__init__()
        self.up = torch.nn.Linear(width, 4 * width)
        self.down = torch.nn.Linear(2 * width, width)
        self.norm = torch.nn.LayerNorm(width)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.norm(x + self.down(torch.nn.functional.silu(gate) * value))


torch.manual_seed(0)
block, example = Block().eval(), (torch.randn(2, 128, 64),)

# The default exporter returns an ONNXProgram, which `optimize` takes as it is.
program = torch.onnx.export(block, example, dynamo=True, dynamic_shapes=[{0: "batch"}])
onnxfuse.optimize(program).save("dynamo.fused.onnx")

# The TorchScript exporter writes a file.
axes = {"x": {0: "batch"}}
torch.onnx.export(block, example, "traced.onnx", dynamo=False, input_names=["x"], dynamic_axes=axes)
onnxfuse.optimize("traced.onnx").save("traced.fused.onnx")

x = torch.randn(5, 128, 64)
for path in ("dynamo.fused.onnx", "traced.fused.onnx"):
    session = onnxfuse.InferenceSession(path, providers=["CPUExecutionProvider"])
    (y,) = session.run(None, {"x": x.numpy()})
    np.testing.assert_allclose(y, block(x).detach().numpy(), atol=1e-4)
    print(f"{path} agrees with torch, and runs these regions: {', '.join(session.regions)}")
