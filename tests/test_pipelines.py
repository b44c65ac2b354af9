"""The samples of export pipelines. Each skips without the package that it needs."""

import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from blocks import encoder, residual
from support import random_feeds

import onnxfuse

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """Runs a sample in an empty folder, and returns its variables."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(SAMPLES / name), run_name="__main__")

    return run


def test_both_torch_exporters(sample, cpu):
    pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    variables = sample("export_from_torch.py")
    original = onnx.load("traced.onnx")

    assert not variables["program"].model.functions
    for path in ("dynamo.fused.onnx", "traced.fused.onnx"):
        assert "Sigmoid" not in cpu.check(original, path, batch=3)


def test_as_an_onnx_ir_pass(sample, cpu):
    onnx.save(encoder(), "model.onnx")
    sample("as_onnx_ir_pass.py", "model.onnx", "fused.onnx")
    cpu.check(encoder(), "fused.onnx", B=2, S=5)


def test_the_pass_says_whether_it_changed_anything():
    model, fuse = ir.from_proto(residual()), onnxfuse.FusePass(check=False)
    first = fuse(model)

    assert (first.modified, len(first.model.graph), len(model.graph)) == (True, 1, 3)
    assert not fuse(first.model).modified
    assert not onnxfuse.FusePass(only=["views"])(model).modified


@pytest.mark.parametrize("tool", ["onnxslim", "float16", "int8"])
def test_after_other_tools(sample, cpu, tool):
    if tool == "onnxslim":
        pytest.importorskip("onnxslim")
    onnx.save(encoder(), "model.onnx")
    variables = sample("after_other_tools.py", tool, "model.onnx", "fused.onnx")

    assert cpu.run("fused.onnx", random_feeds(encoder(), B=2, S=5))
    assert not variables["result"].report.bugs
    assert onnxfuse.verify(variables["prepared"], "fused.onnx")


def test_a_hugging_face_model_by_name(sample, cpu, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    if not hub.try_to_load_from_cache("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"):
        pytest.skip("run samples/hugging_face_model.py once, to download its model")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    original = onnx.load(sample("hugging_face_model.py")["original"])
    tokens = np.array([[101, 1996, 4937, 102], [101, 3899, 102, 0]])
    feeds = {"input_ids": tokens, "attention_mask": np.sign(tokens), "token_type_ids": 0 * tokens}

    assert "Erf" not in cpu.check(original, "minilm.fused.onnx", feeds)
