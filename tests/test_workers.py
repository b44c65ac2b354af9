"""Sessions that travel to other processes."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from operator import attrgetter, methodcaller

import onnx
import onnxruntime as ort
import pytest
from support import as_one_region, assert_close, normal, parse, random_feeds, truth

import onnxfuse
from onnxfuse.runtime.providers import CPU

MODEL = parse("""
    block (float[N,8] x, float[8] bias, float[N,8] skip) => (float[N,8] y) {
        biased = Add(x, bias)
        active = Tanh(biased)
        y = Add(active, skip)
    }
""")
FUSED, FEEDS = as_one_region(MODEL), random_feeds(MODEL, N=3)


def through_pickle(session):
    return pickle.loads(pickle.dumps(session))


@pytest.mark.parametrize("source", [FUSED, FUSED.SerializeToString()], ids=["proto", "bytes"])
def test_a_model_in_memory_travels_with_its_kernels(runner, source):
    session = through_pickle(runner.session(source))

    assert (session.regions, session.get_providers()) == (("Region",), runner.providers)
    assert_close(session.run(None, FEEDS), truth(MODEL, FEEDS))


def test_a_file_travels_as_its_whole_path(cpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(FUSED, "model.onnx")
    session = cpu.session("model.onnx")
    monkeypatch.chdir(tmp_path.parent)

    assert b"Tanh" not in pickle.dumps(session)
    assert_close(through_pickle(session).run(None, FEEDS), truth(MODEL, FEEDS))


def double(x):
    return x + x


@onnxfuse.custom_op("com.example", "Twice")
def twice(x):
    return 2 * x


@pytest.mark.parametrize("op", [twice, onnxfuse.custom_op("com.example", "Twice")(double)])
def test_python_ops_travel(op):
    text = "g (float[N] x) => (float[N] y) { y = com.example.Twice(x) }"
    session = onnxfuse.InferenceSession(parse(text, domains=["com.example"]), custom_ops=[op])

    assert_close(through_pickle(session).run(None, {"x": normal(5)}), [2 * normal(5)])


def test_options_travel_as_they_were_at_loading():
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 1, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxfuse.InferenceSession(FUSED, options, [CPU], enable_fallback=0)
    options.intra_op_num_threads = 2

    arrived = copy.deepcopy(through_pickle(session))

    found = arrived.get_session_options()
    assert (found.intra_op_num_threads, found.enable_mem_pattern) == (1, False)
    assert found.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert found.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert not arrived._enable_fallback


def test_providers_that_were_left_open_are_chosen_on_arrival(monkeypatch):
    session = onnxfuse.InferenceSession(FUSED)
    left_open = pickle.dumps(session)
    session.set_providers([CPU])
    pinned = pickle.dumps(session)
    choices = []
    monkeypatch.setattr(
        "onnxfuse.runtime.providers.resolve", lambda name: choices.append(name) or [CPU]
    )

    pickle.loads(pinned)
    assert choices == []
    pickle.loads(left_open)
    assert choices == [None]


def test_provider_options_travel(gpu):
    providers = [(gpu.providers[0], {"cudnn_conv_algo_search": "HEURISTIC"})]

    session = through_pickle(onnxfuse.InferenceSession(FUSED, providers=providers))

    assert session.get_provider_options()[gpu.providers[0]]["cudnn_conv_algo_search"] == "HEURISTIC"


def test_a_stream_stays_in_its_process():
    session = onnxfuse.InferenceSession(FUSED, providers=[(CPU, {"user_compute_stream": "4096"})])

    with pytest.raises(pickle.PicklingError, match="user_compute_stream"):
        pickle.dumps(session)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_session_runs_in_a_worker(cpu, method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {method}")
    session = cpu.session(FUSED)

    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        regions = pool.submit(attrgetter("regions"), session)
        outputs = pool.submit(methodcaller("run", None, FEEDS), session)

    assert regions.result() == ("Region",)
    assert_close(outputs.result(), truth(MODEL, FEEDS))


def test_eight_workers_fill_one_cold_cache(cpu, tmp_path):
    worker = """if True:
        import pathlib, pickle, sys
        import onnxfuse.runtime.session, onnxfuse.custom_ops.library
        onnxfuse.custom_ops.cache.folder = lambda: pathlib.Path(sys.argv[1])
        print(flush=True)
        session, feeds = pickle.load(sys.stdin.buffer)
        pickle.dump((session.regions, session.run(None, feeds)), sys.stdout.buffer)
    """
    command, job = [sys.executable, "-c", worker, tmp_path], (cpu.session(FUSED), FEEDS)
    workers = [
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(8)
    ]
    for process in workers:
        process.stdout.readline()

    for process in workers:
        with process.stdin:
            pickle.dump(job, process.stdin)

    for process in workers:
        with process:
            regions, outputs = pickle.load(process.stdout)
        assert (process.returncode, regions) == (0, ("Region",))
        assert_close(outputs, truth(MODEL, FEEDS))
    entries = {path: path.stat().st_ino for path in tmp_path.iterdir()}
    assert entries and all(path.is_file() for path in entries)
    subprocess.run(command, input=pickle.dumps(job), capture_output=True, check=True)
    assert {path: path.stat().st_ino for path in tmp_path.iterdir()} == entries
