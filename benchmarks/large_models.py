"""Times `onnxfuse optimize` on very long and very heavy models, and reads its peak memory.

A time is that of the whole process, with a cold and then a warm kernel cache. The heavy model takes
11 GB of disk.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx
import stacks
from harness import print_row

LAYERS = (stacks.chain, stacks.residual, stacks.transformer)
CASES = [(layer, nodes, 16) for nodes in (20_000, 200_000) for layer in LAYERS]
CASES.append((stacks.transformer, 750, 2944))  # as wide as Q, K and V weights are still merged


def write(case: int, path: Path) -> None:
    """Saves a model. A wide one has external weights."""
    layer, nodes, width = CASES[case]
    data = path.with_name("weights") if width > 16 else None
    onnx.save(stacks.Stack(width, data=data).repeat(layer, nodes), path)


def measure(path: Path) -> tuple[float, float]:
    """The seconds and the peak bytes of one command, whose cache lies beside the model."""
    start = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, "-m", "onnxfuse", "optimize", path],
        env=os.environ | {"XDG_CACHE_HOME": str(path.parent)},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("optimize failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main() -> None:
    """Prints a Markdown table."""
    print_row("Layers", "Nodes", "Size, MB", "Cold, s", "Warm, s", "Memory, MB", is_header=True)
    for case, (layer, nodes, _) in enumerate(CASES):
        with tempfile.TemporaryDirectory() as folder:
            # A child starts with its parent's peak, so this process must stay small.
            writer = multiprocessing.Process(target=write, args=(case, path := Path(folder, "m")))
            writer.start()
            writer.join()
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            cold, memory = measure(path)
            for output in Path(folder).glob("*.fused.*"):
                output.unlink()
            warm, _ = measure(path)
        figures = f"{size / 1e6:,.0f}", f"{cold:.1f}", f"{warm:.1f}", f"{memory / 1e6:,.0f}"
        print_row(layer.__name__, f"{nodes:,}", *figures)


if __name__ == "__main__":
    main()
