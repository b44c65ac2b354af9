"""Times `onnxfuse diff` on models of 20,000 nodes, from the start of the process to its end."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
from stacks import Stack, residual

import onnxfuse

NODES = 20_000


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        same, fused, unrelated = (Path(folder, name) for name in ("same", "fused", "unrelated"))
        onnx.save(Stack(seed=0).repeat(residual, NODES), same)
        onnx.save(Stack(seed=1).repeat(residual, NODES), unrelated)
        onnxfuse.optimize(same, check=False).save(fused)
        for other in (same, fused, unrelated):
            start = time.perf_counter()
            command = [sys.executable, "-m", "onnxfuse", "diff", same, other]
            output = subprocess.run(command, capture_output=True, text=True).stdout
            print(f"{other.name:10} {time.perf_counter() - start:.1f} s  {output.splitlines()[2]}")


if __name__ == "__main__":
    main()
