"""Runs the examples of the README and the docs, each page from top to bottom."""

import inspect
import re
import shlex
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx_ir.passes.common import InlinePass
from support import normal, parse

import onnxfuse
from onnxfuse import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# These need other projects and their models. torch's example is a sample, and is tested as one.
FOREIGN = re.compile("optimum|sentence_transformers|ultralytics|insightface|minilm/|torch")
MODEL = """
    block (float[N,8] x, float[N,8] skip) => (float[N,8] logits) {
        biased = Add(x, bias)
        active = Tanh(biased)
        total = Add(active, skip)
        logits = Softmax<axis=0>(total)
    }
"""


def examples(page):
    found = EXAMPLE.findall(page.read_text("utf-8"))
    return [(language, text) for language, text in found if not FOREIGN.search(text)]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    shutil.copytree(ROOT / "samples", "samples")
    shutil.copy("samples/new_activation.py", "my_file.py")
    onnx.save(parse(MODEL, bias=normal(8)), "model.onnx")
    onnxfuse.optimize("model.onnx").save("model.fused.onnx")
    names = {"np": np, "ir": ir, "onnxfuse": onnxfuse, "InlinePass": InlinePass}
    names |= {"options": ort.SessionOptions(), "model": ir.load(tmp_path / "model.onnx")}
    names |= {"a": "model.onnx", "b": "model.fused.onnx"}
    names["feeds"] = {"x": normal(2, 8), "skip": normal(2, 8)}

    for language, text in examples(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        for line in re.findall("^onnxfuse .*", text, re.MULTILINE) * (language == "console"):
            monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
            with pytest.raises(SystemExit) as stop:
                cli.main()
            assert stop.value.code == line.startswith("onnxfuse diff"), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", onnxfuse.__all__)
def test_a_public_name_can_be_inspected(name):
    """Tools evaluate its annotations, which may name what only a type checker imports."""
    value = getattr(onnxfuse, name)
    if inspect.isclass(value) and issubclass(value, Exception):
        value = value.__init__

    assert isinstance(inspect.signature(value), inspect.Signature)
