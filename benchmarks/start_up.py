"""Times the command line, and loading a model in a new process with a cold and a warm kernel cache.

A load counts from after `import onnxruntime`, so onnxfuse's own imports are part of it. Each figure
is the best of three.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import arguments, chosen_providers, model_file, print_row, with_models

LOAD = """
import sys, time, onnxruntime
providers = {providers}
if len(providers) > 1:
    onnxruntime.preload_dlls()
start = time.perf_counter()
import {module}
session = {module}.InferenceSession(sys.argv[1], providers=providers)
print(time.perf_counter() - start)
"""


def timed(*command: object, cache: str | None = None) -> float:
    """The seconds that a new Python takes, or prints. By default its cache is cold."""

    def once() -> float:
        with tempfile.TemporaryDirectory() as empty:
            start, environment = (
                time.perf_counter(),
                os.environ | {"XDG_CACHE_HOME": cache or empty},
            )
            words = [sys.executable, *map(str, command)]
            done = subprocess.run(
                words, env=environment, check=True, capture_output=True, text=True
            )
            return (
                float(done.stdout.split()[-1])
                if command[0] == "-c"
                else time.perf_counter() - start
            )

    return min(once() for _ in range(3))


def main() -> None:
    """Prints a Markdown table."""
    given = with_models(arguments(__doc__)).parse_args()
    providers = chosen_providers(given.provider)
    plain, ours = (
        LOAD.format(module=name, providers=providers) for name in ("onnxruntime", "onnxfuse")
    )
    print(f"`onnxfuse --help` takes {timed('-m', 'onnxfuse', '--help'):.2f} s.\n")
    print_row("Model", "optimize, s", "ORT loads, s", "Fused, cold", "Fused, warm", is_header=True)
    for model in given.models:
        with tempfile.TemporaryDirectory() as folder:
            path, fused = model_file(model, Path(folder)), Path(folder, "fused.onnx")
            seconds = [
                timed("-m", "onnxfuse", "optimize", path, "-o", fused),
                timed("-c", plain, path),
                timed("-c", ours, fused),
                timed("-c", ours, fused, cache=folder),
            ]
        print_row(model.stem, *(f"{value:.2f}" for value in seconds))


if __name__ == "__main__":
    main()
