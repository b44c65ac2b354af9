"""Runs a fused model and its library where only onnxruntime and numpy are installed."""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort

fused, library = sys.argv[1:]
assert not any(map(importlib.util.find_spec, ["onnxfuse", "onnx", "llvmlite", "cupy"]))
options = ort.SessionOptions()
options.enable_profiling = True
options.register_custom_ops_library(library)
session = ort.InferenceSession(fused, options, ["CPUExecutionProvider"])
generator = np.random.default_rng(0)
feeds = {
    value.name: generator.standard_normal(
        [n if isinstance(n, int) else 2 for n in value.shape], "f4"
    )
    for value in session.get_inputs()
}

expected = ort.InferenceSession(fused, providers=["CPUExecutionProvider"]).run(None, feeds)
for pair in zip(session.run(None, feeds), expected, strict=True):
    np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5)
events = json.loads(Path(session.end_profiling()).read_bytes())
ran = {event["args"]["op_name"] for event in events if event["cat"] == "Node"}
assert "BiasActivationAdd" in ran, ran
print(f"ONNX Runtime {ort.__version__} alone ran {', '.join(sorted(ran))}")
