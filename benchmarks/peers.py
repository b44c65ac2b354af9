"""The other ways in which a user of ONNX Runtime can speed a model up."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from blocks import Block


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


def named_sizes(session: ort.InferenceSession, feeds: dict[str, Any]) -> dict[str, int]:
    """The size that each named dimension has in some inputs."""
    return {
        name: size
        for value in session.get_inputs()
        for name, size in zip(value.shape, feeds[value.name].shape, strict=False)
        if isinstance(name, str)
    }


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


def array_runners(block: Block, count: int, is_chain: bool) -> dict[str, Callable[[], object]]:
    """A block in torch.compile and cupy.fuse, where it is written for them, `count` times."""
    import cupy
    import torch

    def rotary(x: Any, g: Any, h: Any) -> Any:
        return x * g + torch.cat((-x[..., 32:], x[..., :32]), -1) * h

    def rms_norm(x: Any, g: Any) -> Any:
        return g * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3))

    def layer_norm(x: Any, b: Any, r: Any, g: Any, h: Any) -> Any:
        return torch.nn.functional.layer_norm(x + b + r, g.shape, g, h)

    def repeat(function: Callable[..., Any], operands: list[Any]) -> Callable[[], object]:
        def run() -> None:
            x = operands[0]
            for _ in range(count):
                y = function(x, *operands[1:])
                x = y if is_chain else x
            torch.cuda.synchronize()

        return run

    in_torch: dict[str, Callable[..., Any]] = {
        "Tanh chain": lambda x, b, r: torch.tanh(x + b) + r,
        "rotary": rotary,
        "RMS norm": rms_norm,
        "bias, residual, layer norm": layer_norm,
        "scale, mask, softmax": lambda x, r: torch.softmax(x * 0.125 + r, -1),
    }
    runners = {}
    if block.name in in_torch:
        torch.compiler.reset()
        tensors = [torch.from_numpy(block.draw(name)).cuda() for name in block.shapes]
        runners["torch.compile"] = repeat(
            torch.compile(in_torch[block.name], dynamic=False), tensors
        )
    if block.name == "Tanh chain":
        arrays = [cupy.asarray(block.draw(name)) for name in block.shapes]
        runners["cupy.fuse"] = repeat(cupy.fuse(lambda x, b, r: cupy.tanh(x + b) + r), arrays)
    return runners
