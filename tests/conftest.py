import os
import shutil

# Recent builds of ONNX Runtime report to Microsoft, unless told so before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# cuBLAS and cuDNN would round float32 products to TF32, far outside the tests' tolerances.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

import pytest
from emulation import emulated_gpus
from hypothesis import settings
from support import Runner

from onnxfuse.custom_ops.cuda.gpus import these_gpus
from onnxfuse.custom_ops.target import Target
from onnxfuse.runtime import providers

settings.register_profile("thorough", max_examples=7500)


def pytest_configure(config):
    caches = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", os.path.join(caches, "huggingface"))
    # Kernels are kept between test runs, but not among the user's own.
    os.environ["XDG_CACHE_HOME"] = str(config.cache.mkdir("kernels"))


@pytest.fixture
def cpu():
    return Runner("cpu", Target(), [providers.CPU])


@pytest.fixture
def emulated(monkeypatch):
    """The CUDA regions, source and host function, run on the CPU provider's memory."""
    if not shutil.which("c++"):
        pytest.skip("emulating CUDA needs a C++ compiler")
    target = Target(emulated_gpus())
    monkeypatch.setattr(providers, "target_for", lambda _: target)
    return Runner("emulated", target, [providers.CPU])


@pytest.fixture
def gpu():
    if problem := providers.cuda_problem():
        pytest.skip(problem)
    return Runner("gpu", Target(these_gpus()), [providers.CUDA, providers.CPU])


@pytest.fixture(params=["cpu", "emulated", "gpu"])
def runner(request):
    """Runs a test on each of the three targets."""
    return request.getfixturevalue(request.param)
