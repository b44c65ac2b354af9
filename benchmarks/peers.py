"""The other ways in which a user of ONNX Runtime can speed a model up."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort


def slimmed(path: Path, target: Path, on_gpu: bool) -> None:
    """onnxslim, with its defaults."""
    import onnxslim

    onnx.save(onnxslim.slim(str(path)), target)


def transformer_tool(path: Path, target: Path, on_gpu: bool) -> None:
    """ONNX Runtime's optimizer for transformers, which finds the number of heads by itself."""
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable(logging.WARNING)
    model = optimize_model(str(path), "bert", opt_level=0, use_gpu=on_gpu)
    if not any(model.get_fused_operator_statistics().values()):
        raise LookupError("it fused nothing")
    model.save_model_to_file(str(target))


REWRITERS = {"onnxslim": slimmed, "transformer tool": transformer_tool}


def openvino_runner(
    model: Path | bytes, feeds: dict[str, Any], threads: int
) -> Callable[[], object]:
    """OpenVINO on the CPU, in float32."""
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    core = openvino.Core()
    read = core.read_model(model) if isinstance(model, Path) else core.read_model(model, b"")
    request = core.compile_model(read, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)


def graph_runner(
    session: ort.InferenceSession, feeds: dict[str, Any], like: list[Any]
) -> Callable[[], object]:
    """ONNX Runtime's own CUDA graph, set up by hand on a session with `enable_cuda_graph`."""
    binding = session.io_binding()
    binding.values = [
        ort.OrtValue.ortvalue_from_numpy(np.array(a), "cuda") for a in (*feeds.values(), *like)
    ]
    for name, value in zip(feeds, binding.values, strict=False):
        binding.bind_ortvalue_input(name, value)
    for output, value in zip(session.get_outputs(), binding.values[len(feeds) :], strict=True):
        binding.bind_ortvalue_output(output.name, value)
    return lambda: session.run_with_iobinding(binding)
