"""A compiled library beside the just-in-time path, on the CPU: the time to run, and to load.

python benchmarks/library.py [MODEL ...]
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import blocks
import harness
import onnxruntime as ort

import onnxfuse
from onnxfuse.custom_ops.native import processors
from onnxfuse.files import loading
from onnxfuse.measuring import feeds, timing
from onnxfuse.runtime.providers import CPU


def load(model: Path, library: Path | None, threads: int) -> ort.InferenceSession:
    """Plain ONNX Runtime, perhaps with a library."""
    options = harness.options(threads)
    if library:
        options.register_custom_ops_library(str(library))
    return ort.InferenceSession(model, options, [CPU])


def registration_time(library: Path) -> float:
    """Seconds to open and register a library that this process has not seen."""
    samples = []
    for number in range(9):
        copy, options = shutil.copy(library, f"{library}.{number}"), ort.SessionOptions()
        start = time.perf_counter()
        options.register_custom_ops_library(copy)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def measure(name: str, model: loading.Source, folder: Path, threads: int, seconds: float) -> None:
    """Prints one row."""
    onnxfuse.optimize(model).save(fused := folder / "fused.onnx")
    default = onnxfuse.compile(fused, folder / "default.so").path
    oldest = onnxfuse.compile(fused, folder / "oldest.so", cpu=processors.this_level().first.name)
    sessions = {
        "plain": load(fused, None, threads),
        "jit": onnxfuse.InferenceSession(fused, harness.options(threads), [CPU]),
        "default": load(fused, default, threads),
        "oldest": load(fused, oldest.path, threads),
    }
    inputs = next(feeds.candidates(loading.load(model), None, None))
    times = timing.race({k: timing.bound_runner(s, inputs) for k, s in sessions.items()}, seconds)
    ratio = timing.speedup(times["jit"], times["default"])
    harness.print_row(
        name,
        *(f"{times[key].median * 1e3:.4g}" for key in sessions),
        f"{ratio.ratio:.3f} ({ratio.low:.3f} to {ratio.high:.3f})",
        f"{registration_time(default) * 1e3:.2f}",
        f"{default.stat().st_size / 1e3:.0f}",
    )


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="default: three residual blocks")
    arguments = parser.parse_args()
    if arguments.provider == "cuda":
        parser.error("this benchmark runs on the CPU")
    chains = [blocks.chain("", "Tanh", (1, *s)) for s in ((8, 4, 4), (64, 56, 56), (2048, 56, 56))]
    models = {path.stem: path for path in arguments.models} or {c.label: c.model() for c in chains}
    headings = ("ONNX Runtime, ms", "Just in time, ms", "Library, ms", "Oldest CPU level, ms")
    others = ("Library's speed, just in time = 1", "Registering, ms", "Size, kB")
    harness.print_row("Model", *headings, *others, is_header=True)
    for name, model in models.items():
        with tempfile.TemporaryDirectory() as folder:
            source = harness.model_file(model, Path(folder)) if isinstance(model, Path) else model
            measure(name, source, Path(folder), arguments.threads, arguments.seconds)


if __name__ == "__main__":
    main()
