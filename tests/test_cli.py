"""The commands, as a terminal or a script sees them."""

import json
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from blocks import convolution, encoder, fuse, residual, save_external
from support import op_types

import onnxfuse
from onnxfuse import cli, diagnosis
from onnxfuse.runtime import providers


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds model.onnx."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    onnx.save(residual(), "model.onnx")

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["onnxfuse", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return command


def assert_refused(done, *words):
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert all(word in done.err for word in words), done.err


def test_optimize_prints_a_summary_and_a_line_that_runs_the_result(run):
    Path("model.onnx").rename("it's größe.onnx")
    done, scope = run("optimize", "it's größe.onnx"), {}
    exec(done.out.splitlines()[-1].strip(), scope)

    assert done.status == 0
    for words in ("BiasActivationAdd", "3 before, 1 after", "traffic saved", "agrees"):
        assert words in done.out
    assert scope["session"].regions == ("BiasActivationAdd",)
    assert Path("it's größe.fused.onnx").exists()


def test_optimize_gives_json(run):
    report = json.loads(run("optimize", "model.onnx", "-o", "out.onnx", "--json").out)
    assert (report["output"], report["nodes_before"], report["nodes_after"]) == ("out.onnx", 3, 1)
    assert [region["kind"] for region in report["regions"]] == ["BiasActivationAdd"]
    assert report["bytes_saved"] > 0


def test_optimizing_in_place_twice_changes_nothing(run):
    run("optimize", "model.onnx", "-o", "model.onnx")
    once = Path("model.onnx").read_bytes()
    assert "fused already" in run("optimize", "model.onnx", "-o", "model.onnx").out
    assert Path("model.onnx").read_bytes() == once


@pytest.mark.parametrize(
    ("options", "ops"),
    [
        (["--only", "BiasActivation"], ["BiasActivation", "Add"]),
        (["--skip", "ActivationAdd,cleanup"], ["Add", "Relu", "Add"]),
        (["--keep", "y_sum"], ["Add", "ActivationAdd"]),
        (["--shape", "x=3,64", "--no-check", "--ort-ops"], ["BiasActivationAdd"]),
    ],
)
def test_optimize_takes_choices(run, options, ops):
    assert run("optimize", "model.onnx", *options).status == 0
    assert op_types(onnx.load("model.fused.onnx")) == ops


@pytest.mark.parametrize(
    "options",
    [["--only", "nope"], ["--keep", "nope"], ["--shape", "nope=1"], ["--shape", "nope"]],
)
def test_optimize_refuses_unknown_names(run, options):
    assert_refused(run("optimize", "model.onnx", *options), "'nope'")


def test_patterns_lists_what_only_takes(run):
    names = [line.split()[0] for line in run("patterns").out.splitlines()]
    assert names == list(json.loads(run("patterns", "--json").out))
    assert {"BiasActivationAdd", "Gelu", "views"} <= set(names)
    assert run("optimize", "model.onnx", "--only", ",".join(names)).status == 0


@pytest.mark.parametrize("is_fused", [False, True])
def test_explain_answers_for_each_provider(run, is_fused):
    onnx.save(fuse(convolution()) if is_fused else convolution(), "model.onnx")
    whole, conv, erf = (run("explain", "model.onnx", *n).out for n in ([], ["c"], ["make_e"]))
    verdicts = json.loads(run("explain", "model.onnx", "e", "--json").out)["verdicts"]

    assert "CPU: 4 of 5 nodes" in whole
    assert "CUDA: 4 of 5 nodes" in whole
    assert conv.count("not fused: onnxfuse has no kernel") == 2
    assert erf.count("fused into") == 2
    assert "erf(" in erf
    assert len({verdict["region"] for verdict in verdicts}) == 2


def test_explain_gives_the_reason_for_a_refusal(run):
    assert "kept visible" in run("explain", "model.onnx", "y_sum", "--keep", "y_sum").out


def test_explain_knows_attention():
    verdicts = onnxfuse.explain(fuse(encoder()), "make_r").verdicts
    assert ["attention" in verdict.reason for verdict in verdicts] == [True, True]
    assert "MultiHeadAttention" in str(onnxfuse.explain(fuse(encoder(), ort_ops=True)).to_dict())


@pytest.mark.parametrize(("language", "word"), [("cuda", "__global__"), ("llvm", "define ")])
def test_explain_prints_source(run, language, word):
    assert word in run("explain", "model.onnx", "BiasActivationAdd", "--source", language).out


def test_explain_refuses_what_is_not_there(run):
    onnx.save(convolution(), "model.onnx")
    assert_refused(run("explain", "model.onnx", "nope"), "'nope'")
    assert_refused(run("explain", "model.onnx", "--source", "cuda"), "needs a node")
    assert_refused(run("explain", "model.onnx", "c", "--source", "cuda"), "no kernel")


def test_doctor_runs_a_kernel(run):
    done = run("doctor")
    assert done.status == 0
    assert "ok      CPU: a fused kernel ran" in done.out
    assert ("ok      CUDA: a fused kernel ran" in done.out) == providers.has_gpu()


@pytest.mark.parametrize(
    ("packages", "repair"),
    [
        (["onnxruntime", "onnxruntime_gpu"], "pip uninstall -y onnxruntime onnxruntime-gpu"),
        (["cupy-cuda11x"], "pip uninstall -y cupy-cuda11x"),
    ],
)
def test_doctor_prints_repairs(run, monkeypatch, packages, repair):
    found = [SimpleNamespace(metadata={"Name": name}, version="1.0") for name in packages]
    available = [providers.CUDA, providers.CPU]
    monkeypatch.setattr(diagnosis.importlib.metadata, "distributions", lambda: found)
    monkeypatch.setattr(providers.ort, "get_available_providers", lambda: available)
    done = run("doctor")
    assert done.status == 1
    assert repair in done.out


def with_weights(damage):
    def make(path):
        save_external(encoder(), Path("weights")).rename(path)
        damage(Path("weights/model.onnx_data").rename("model.onnx_data"))

    return make


BAD_FILES = {
    "no such file": lambda _: None,
    "is empty": Path.touch,
    "truncated": lambda path: path.write_bytes(residual().SerializeToString()[:200]),
    "is a directory": Path.mkdir,
    "Git LFS": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "PyTorch": lambda path: path.write_bytes(b"PK\x03\x04" + bytes(60)),
    ".ort format": lambda path: path.write_bytes(b"\x14\0\0\0ORTM" + bytes(60)),
    "is missing": with_weights(Path.unlink),
    "too short": with_weights(lambda path: path.write_bytes(b"short")),
}
COMMANDS = [
    "optimize bad.onnx",
    "explain bad.onnx",
    "bench bad.onnx",
    "bench model.onnx bad.onnx",
    "verify bad.onnx model.onnx",
    "verify model.onnx bad.onnx",
    "diff bad.onnx model.onnx",
    "diff model.onnx bad.onnx --html out",
    "unfuse bad.onnx -o out",
    "compile bad.onnx -o out",
]


@pytest.mark.parametrize("cause", BAD_FILES)
def test_every_command_names_a_bad_file_and_the_cause(run, cause):
    BAD_FILES[cause](Path("bad.onnx"))
    files = set(Path().iterdir())
    for command in COMMANDS:
        assert_refused(run(*command.split()), "bad.onnx", cause)
    assert set(Path().iterdir()) == files


@pytest.mark.parametrize("destination", ["absent/out", "folder", "model.onnx/out"])
@pytest.mark.parametrize("command", ["optimize -o", "unfuse -o", "compile -o", "diff fused --html"])
def test_an_unwritable_destination_is_named(run, command, destination):
    Path("folder").mkdir()
    onnx.save(fuse(residual()), "fused")
    name, *rest = command.split()
    assert_refused(run(name, "fused", *rest, destination), destination)


@pytest.mark.parametrize("arrays", [{"z": np.ones((2, 64), "f4")}, {"x": np.ones((2, 3), "f4")}])
@pytest.mark.parametrize("command", ["verify", "bench"])
def test_inputs_that_do_not_fit_are_named(run, command, arrays):
    np.savez("in.npz", **arrays)
    assert_refused(run(command, "model.onnx", "model.onnx", "--inputs", "in.npz"), "in.npz", "'x'")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "onnxfuse", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    assert "optimize" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "llvmlite", "cupy", "rich"}


def test_version(run):
    assert run("--version").out == f"onnxfuse {onnxfuse.__version__}\n"


def test_a_form_that_would_lose_the_kernels_is_refused(run):
    assert_refused(run("optimize", "model.onnx", "-o", "fused.onnxtxt"), "fused.onnxtxt")
    assert not Path("fused.onnxtxt").exists()
