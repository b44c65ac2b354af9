"""Compiles in several processes, because llvmlite lets only one thread into LLVM at a time.

Run as a module, this is such a process. It only fills the cache, so if it fails, time is all that
is lost.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnxfuse.custom_ops.native.machine import Processor, assemble, is_assembled

LINES_PER_PROCESS = 4000
"""A quarter of a second in LLVM, which is twice what a process takes to start."""
MOST_PROCESSES = 4
"""Few, since a container may have far less memory than its host has cores."""


def assemble_all(sources: Sequence[str], processor: Processor) -> list[bytes]:
    """An object file for each source."""
    missing = [source for source in dict.fromkeys(sources) if not is_assembled(source, processor)]
    missing.sort(key=len)
    lines = sum(source.count("\n") for source in missing)
    count = min(lines // LINES_PER_PROCESS, _cores(), MOST_PROCESSES) - 1
    with contextlib.ExitStack() as helpers:
        # They start from the longest and we from the shortest, until we meet in the cache.
        for number in range(count):
            with contextlib.suppress(OSError):
                helpers.enter_context(_helper(missing[::-1][number::count], processor))
        done = {source: assemble(source, processor) for source in missing}
    return [done.get(source) or assemble(source, processor) for source in sources]


def _cores() -> int:
    # In a frozen or embedded program, the executable is that program and must not start again.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.startswith("python"):
        return 1
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@contextlib.contextmanager
def _helper(sources: Sequence[str], processor: Processor) -> Iterator[None]:
    """A process that lasts no longer than the block."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with tempfile.TemporaryFile() as orders:
        pickle.dump((sources, processor), orders)
        orders.seek(0)
        command, silent = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
        child = subprocess.Popen(
            command, stdin=orders, stdout=silent, stderr=silent, env=environment
        )
    try:
        yield
    finally:
        child.kill()
        child.wait()


def _serve() -> None:
    sources, processor = pickle.load(sys.stdin.buffer)
    for source in sources:
        assemble(source, processor)


if __name__ == "__main__":
    _serve()
