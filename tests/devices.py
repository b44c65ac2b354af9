"""The `device` fixture, which runs a test of array functions with NumPy and with CuPy."""

from types import SimpleNamespace

import numpy as np
import pytest


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    """`put` copies an array there, `get` reads one back, and `library` is NumPy or CuPy."""
    if request.param == "cpu":
        return SimpleNamespace(library=np, put=np.array, get=lambda array: array)
    request.getfixturevalue("gpu")
    import cupy

    return SimpleNamespace(library=cupy, put=cupy.array, get=cupy.ndarray.get)
