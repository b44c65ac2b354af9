"""The Ray Data sample, on a Ray instance of its own."""

import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, parse, truth

SAMPLE = Path(__file__).parents[1] / "samples" / "ray_batch_inference.py"
DRIVER = """if True:
    import pickle, runpy, sys
    import ray
    ray.init(address="local", num_cpus=3, include_dashboard=False, object_store_memory=200 << 20)
    sys.argv = sys.argv[1:]
    results = runpy.run_path(sys.argv[0], run_name="__main__")["results"]
    with open("rows", "wb") as file:
        pickle.dump(results.take_all(), file)
    ray.shutdown()
"""


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray[data]")
def test_two_actors_run_the_fused_model(tmp_path):
    text = """
        block (float[N,16,32,32] x, float[16,1,1] bias) => (float[N,16,32,32] y) {
            biased = Add(x, bias)
            active = Tanh(biased)
            y = Add(active, x)
        }
    """
    onnx.save(model := parse(text), tmp_path / "model.onnx")
    # Ray stays on the loopback address and reports nothing. Without this file in the home folder,
    # it would still ask the clouds' metadata servers where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    private = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    private |= dict.fromkeys(["HOME", "USERPROFILE"], str(tmp_path))
    command = [sys.executable, "-c", DRIVER, SAMPLE, "model.onnx", "--rows=32", "--actors=2"]

    subprocess.run(command, cwd=tmp_path, env=os.environ | private, check=True, timeout=300)

    rows = sorted(pickle.loads((tmp_path / "rows").read_bytes()), key=lambda row: row["id"])
    x = np.stack([np.random.default_rng(n).standard_normal((16, 32, 32), "f4") for n in range(32)])
    bias = np.random.default_rng(0).standard_normal((16, 1, 1), "f4")
    assert {row["kernels"] for row in rows} == {1}
    assert_close([np.stack([row["y"] for row in rows])], truth(model, {"x": x, "bias": bias}))
