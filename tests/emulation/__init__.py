"""Runs the CUDA path on the host: the real source and host function, behind a stand-in driver."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from onnxfuse.custom_ops import cache
from onnxfuse.custom_ops.cuda.gpus import Gpus

HERE = Path(__file__).parent
# A misaligned vector access traps, as it would on a GPU.
FLAGS = (
    "-std=c++17",
    "-ffp-contract=off",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
)


def build(source, *flags):
    """The path of a shared library built from C++ source."""
    digest = hashlib.sha256(repr((source, flags, (HERE / "cuda.h").read_text())).encode())
    path = cache.folder() / f"emulated-{digest.hexdigest()[:32]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            output = Path(staging, path.name)
            command = ["c++", "-xc++", "-", "-shared", "-fPIC", "-w", f"-I{HERE}", *FLAGS, *flags]
            subprocess.run([*command, "-o", output], input=source.encode(), check=True)
            os.replace(output, path)
    return str(path)


@dataclass(frozen=True)
class EmulatedGpus(Gpus):
    flags: tuple = ()

    def compile(self, source, capability, *, as_ptx=False):
        entries = "".join(
            f"ENTRY({name})\n"
            for name in ("vectors", "elements", "held", "held_elements")
            if f"{name}(const" in source
        )
        return build(f'#include "cuda.h"\n{source}\n{entries}', *self.flags).encode()

    def launch_count(self):
        return ctypes.CDLL(self.driver).launch_count()


@functools.cache
def emulated_gpus(*flags):
    driver = build((HERE / "driver.cpp").read_text(), "-O1", *flags)
    return EmulatedGpus((90,), driver=driver, provider="CPUExecutionProvider", flags=flags)
