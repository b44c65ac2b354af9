import itertools
import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import typer
from support import normal, parse
from typer.testing import CliRunner

from onnxfuse.commands.bench import bench as bench_command
from onnxfuse.errors import InputError
from onnxfuse.measuring import timing
from onnxfuse.measuring.benchmarking import Benchmark, Measurement, bench
from onnxfuse.measuring.timing import Timing, bound_runner, race


def block():
    return parse(
        """g (float[N,16,32,32] x) => (float[N,16,32,32] y) {
            [add] a = Add(x, bias)
            [act] b = Tanh(a)
            [skip] y = Add(b, x)
        }""",
        bias=normal(16, 1, 1),
    )


def test_a_race_warms_up_and_takes_turns(monkeypatch):
    now, calls = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def runner(name, seconds):
        def run():
            now[0] += seconds if name in calls else 5
            calls.append(name)

        return run

    timings = race({"slow": runner("slow", 0.01), "quick": runner("quick", 0.0006)}, 0.2)

    assert timings["slow"].samples == pytest.approx([0.01] * 9)
    assert timings["quick"].samples == pytest.approx([0.0006] * 9)
    turns = [(name, len(list(group))) for name, group in itertools.groupby(calls)]
    assert turns[2:6] == [("slow", 2), ("quick", 10), ("slow", 4), ("quick", 10)]


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ([2.0, 2.1, 1.9] * 4 + [0.5], "B is faster: it runs at 2.00x"),
        ([0.8, 0.81, 0.79] * 4, "B is slower: it runs at 0.80x"),
        ([1.3, 0.9, 1.2, 0.8, 1.1, 1.4, 1.0], "The difference is noise"),
        ([1.01] * 50, "The difference is noise"),
    ],
)
def test_the_verdict_tells_a_difference_from_noise(ratios, verdict):
    a = Measurement("<a>", Timing(tuple(ratios)), 0.1)
    b = Measurement("b", Timing((1.0,) * len(ratios)), 0.1)

    result = Benchmark("cpu", None, {}, a, b, ())

    assert str(result).startswith(verdict)
    assert "&lt;a&gt;" in result._repr_html_()


def test_a_bound_runner_owns_its_inputs_and_allows_new_output_shapes():
    model = parse(
        """g (float[4096] x) => (float[4096] y, int64[1,N] found) {
            y = Neg(x)
            drawn = RandomUniformLike(x)
            kept = Round(drawn)
            found = NonZero(kept)
        }"""
    )
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    x = normal(4096)
    run = bound_runner(session, {"x": x})
    x[:] = 0

    outputs = [run().copy_outputs_to_cpu() for _ in range(5)]

    np.testing.assert_array_equal(outputs[-1][0], -normal(4096))
    assert len({found.shape for _, found in outputs}) > 1


def test_one_model_is_compared_with_its_fused_form():
    result = bench(block(), provider="cpu", threads=1, seconds=0)

    (region,) = result.regions
    assert (region.op_type, region.count) == ("BiasActivationAdd", 1)
    assert 0 < region.seconds <= result.b.profiled_seconds
    assert region.replaced_seconds == pytest.approx(result.a.profiled_seconds)
    assert "BiasActivationAdd" in str(result)


@pytest.mark.parametrize("option", [{"threads": 0}, {"seconds": np.nan}])
def test_senseless_options_are_refused(option):
    with pytest.raises(InputError, match=next(iter(option))):
        bench(block(), block(), **option)


def test_the_command_prints_json(tmp_path):
    app = typer.Typer()
    app.command()(bench_command)
    onnx.save(block(), path := str(tmp_path / "a.onnx"))

    run = CliRunner().invoke(app, [path, path, "--shape", "N=2", "--seconds", "0", "--json"])

    report = json.loads(run.stdout)
    assert report["inputs"] == {"x": [2, 16, 32, 32]}
    assert (report["rounds"], report["regions"], report["a"]["name"]) == (7, [], path)
    assert report["speedup"]["low"] <= report["speedup"]["ratio"] <= report["speedup"]["high"]
    assert report["b"]["median_seconds"] > 0
