"""What the benchmarks share: sessions that are set up alike, copy bandwidth, and tables."""

import argparse
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxfuse.files import loading, saving
from onnxfuse.measuring.running import session_options
from onnxfuse.runtime import providers


def arguments(description: str | None) -> argparse.ArgumentParser:
    """A parser with the options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--provider", choices=["cpu", "cuda"], help="default: CUDA where it works")
    parser.add_argument("--threads", type=int, default=0, help="default: all cores")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each row")
    parser.add_argument("--peers", action="store_true", help="also time those that are installed")
    return parser


def with_models(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds the models to measure."""
    samples = sorted(Path(__file__).parents[1].glob("samples/*.onnxtxt"))
    about = "files, or folders with model.onnx; default: the samples"
    parser.add_argument("models", nargs="*", type=Path, default=samples, help=about)
    return parser


def model_file(model: Path, folder: Path) -> Path:
    """A model in the binary form that every tool reads. Another form is converted into `folder`."""
    path = model / "model.onnx" if model.is_dir() else model
    if path.suffix != ".onnx":
        saving.save(loading.load(path), path := folder / "original.onnx")
    return path


def chosen_providers(provider: str | None, **cuda_options: str) -> list[Any]:
    """ONNX Runtime's providers, with cuDNN told not to time its own algorithms."""
    cuda = (providers.CUDA, {"cudnn_conv_algo_search": "HEURISTIC", **cuda_options})
    return [cuda if name == providers.CUDA else name for name in providers.resolve(provider)]


def options(threads: int) -> ort.SessionOptions:
    """Default optimisations, and threads that rest between runs."""
    chosen = session_options()
    chosen.intra_op_num_threads = threads
    return chosen


def copier(
    size: int, on_gpu: bool, threads: int, repeats: int, is_chain: bool
) -> Callable[[], object]:
    """Moves `size` bytes, half read and half written, `repeats` times: a kernel's speed limit.

    As in the graphs that it is compared with, only a chain comes back to the same memory.
    """

    def pairs(xp: Any, parts: int) -> list[list[Any]]:
        def pair() -> list[Any]:
            return [xp.ones(size // 2 // parts, np.uint8) for _ in range(2)]

        return [pair()] * repeats if is_chain else [pair() for _ in range(repeats)]

    if on_gpu:
        import cupy

        arrays = pairs(cupy, 1)

        def copy() -> None:
            for target, source in arrays:
                target.data.copy_from_device_async(source.data, source.nbytes)
            cupy.cuda.Device().synchronize()

        return copy
    count = threads or os.cpu_count() or 1
    shares, pool = [pairs(np, count) for _ in range(count)], ThreadPoolExecutor(count)
    return lambda: list(pool.map(lambda share: [np.copyto(*pair) for pair in share], shares))


def print_row(*cells: object, is_header: bool = False) -> None:
    """One line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if is_header:
        print_row(*["---"] * len(cells))


def geometric_mean(ratios: Sequence[float]) -> float:
    """The mean of speed-ups."""
    return float(np.exp(np.mean(np.log(ratios))))
