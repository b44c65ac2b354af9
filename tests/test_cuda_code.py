"""The CUDA kernels without a GPU: their bounds, and what NVRTC makes of them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from direct import body_of
from support import parse

from onnxfuse.custom_ops.cuda.gpus import Gpus
from onnxfuse.custom_ops.cuda.source import cuda_source
from onnxfuse.custom_ops.lowering import lower

KERNELS = {
    "elementwise": "t = Add(x, w)  y = Tanh(t)",
    "view": "t = Transpose(x)  u = Neg(t)  y = Concat<axis = 0>(u, t)",
    "reduction": "t = Mul(x, w)  y = ReduceMax(t)",
}


@pytest.fixture
def sanitized(emulated):
    """Runs the program in sanitized.py."""
    names = ("libasan.so", "libstdc++.so")  # the sanitizer must find C++'s runtime at its start
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in names
    ]
    if not all(map(os.path.isabs, libraries)):
        pytest.skip("the C++ compiler has no AddressSanitizer to preload")
    environment = os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, Path(__file__).with_name("sanitized.py")]
    return lambda *arguments: subprocess.run(
        [*command, *arguments], env=environment, capture_output=True, text=True
    )


def test_kernels_stay_inside_their_tensors(sanitized):
    result = sanitized()

    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= 24, "each of six kernels is launched for four shapes"


def test_the_sanitizer_catches_a_planted_overflow(sanitized):
    result = sanitized("planted")

    assert result.returncode != 0
    assert re.search(r"AddressSanitizer: (heap-buffer-overflow|unknown-crash)", result.stderr)
    assert re.search("enter_(vectors|elements)", result.stderr)


@pytest.mark.parametrize("capability", [75, 90])
@pytest.mark.parametrize("kind", KERNELS)
def test_nvrtc_makes_loads_of_16_bytes(kind, capability):
    pytest.importorskip("cupy_backends", reason="compiling for CUDA needs CuPy")
    model = parse(f"g (float[A,B] x, float[B] w) => (float[] y) {{ {KERNELS[kind]} }}")

    ptx = Gpus((capability,)).compile(cuda_source(lower(body_of(model))), capability, as_ptx=True)

    assert f".target sm_{capability}".encode() in ptx
    for access in (rb"ld", rb"st")[: 1 if kind == "reduction" else 2]:
        assert re.search(rb"\b%b(\.global)?(\.nc)?\.(v4\.[bfu]32|v2\.[bfu]64)" % access, ptx)
