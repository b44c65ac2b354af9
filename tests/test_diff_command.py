import json
import os
import subprocess
import sys

import onnx
import pytest
from fused_text import fused
from support import parse

SIGNATURE = "g (float[4] x) => (float[4] y)"


@pytest.fixture
def run(tmp_path):
    plain = parse(f"{SIGNATURE} {{ t = Exp(x) y = Relu(t) }}")
    other = parse(f"{SIGNATURE} {{ t = Exp(x) y = Tanh(t) }}")
    plain.graph.node[1].name = "[red]:smile:\x1b[2J\n"
    region = fused(f"{SIGNATURE} {{ y = ours.F(x) }}", "F (a) => (r) { t = Exp(a) r = Relu(t) }")
    for name, model in {"plain": plain, "other": other, "fused": region}.items():
        onnx.save(model, tmp_path / name)

    def command(*arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if "COLOR" not in name}
        return subprocess.run(
            [sys.executable, "-m", "onnxfuse", *arguments],
            cwd=tmp_path,
            env=inherited | {"TERM": "xterm"} | variables,
            capture_output=True,
            text=True,
        )

    return command


def test_differences_exit_with_1_and_names_stay_text(run):
    done = run("diff", "plain", "other")
    assert done.returncode == 1
    assert "  ~ Relu [red]:smile:\\x1b[2J\\n\n      operator: Relu -> Tanh\n" in done.stdout
    assert "\x1b" not in done.stdout


def test_no_color(run):
    assert "\x1b[31m" in run("diff", "plain", "other", FORCE_COLOR="1").stdout
    assert "\x1b[31m" not in run("diff", "plain", "other", FORCE_COLOR="1", NO_COLOR="1").stdout


def test_json_and_html(run, tmp_path):
    done = run("diff", "plain", "fused", "--json", "--html", "page.html")
    assert json.loads(done.stdout)["fused"][0]["formula"] == ["y = relu(exp(x))"]
    assert (tmp_path / "page.html").read_text("utf-8").count("<svg") == 2


def test_unfuse_gives_a_model_that_diff_finds_the_same(run):
    assert run("unfuse", "fused", "-o", "back").returncode == 0
    assert run("diff", "plain", "back").returncode == 0


@pytest.mark.parametrize("arguments", [["absent"], ["other", "--html", "other"]])
def test_trouble_exits_with_2(run, arguments):
    done = run("diff", "plain", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert arguments[0] in done.stderr
