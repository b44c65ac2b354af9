"""CUDA graphs behind the ordinary `run`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from support import assert_close, normal, parse, truth

import onnxfuse
from onnxfuse.files import loading
from onnxfuse.runtime import replaying

BLOCK = """
    g (float[N,64] x) => (float[M,64] y) {
        t = Add(x, b)
        a = Tanh(t)
        s = Add(a, x)
        %s
    }
"""


@pytest.fixture
def gpu(gpu):
    pytest.importorskip("onnxruntime", minversion="1.32")
    return gpu


def block(tail="y = Softmax(s)", **constants):
    return parse(BLOCK % tail, b=normal(64), **constants)


def replayed(gpu, model):
    return gpu.session(onnxfuse.optimize(model), cuda_graphs=True)


def assert_runs(session, model, rows):
    feeds = [{"x": normal(count, 64, seed=seed)} for seed, count in enumerate(rows)]
    results = [session.run(None, feed) for feed in feeds]
    for feed, result in zip(feeds, results, strict=True):
        assert_close(result, truth(model, feed))


def test_a_shape_that_recurs_is_replayed_and_earlier_results_stay(gpu):
    session = replayed(gpu, model := block())

    assert_runs(session, model, [3, 5, 3, 3, 5, 7, 5, 3, 0, 0, 0])

    assert (len(session.cuda_graphs), session.cuda_graphs.replays) == (2, 3)


def test_the_number_of_graphs_is_bounded(gpu):
    session = replayed(gpu, model := block())

    assert_runs(session, model, [*range(1, 30)] * 3)

    assert len(session.cuda_graphs) == replaying.MOST_GRAPHS


@pytest.mark.parametrize(
    "tail",
    [
        "m = Softmax<axis=0>(s) \n y = Concat<axis=0>(m, x, w, m, s, x, w, m, x)",
        "m = Softmax<axis=0>(s) \n p, q, r = Split<axis=1>(m, sizes) \n "
        "u = Softmax<axis=0>(p) \n v = Softmax<axis=0>(r) \n y = Concat<axis=1>(v, q, u)",
        "m = Reshape(s, deep) \n p = MatMul(m, stack) \n y = Reshape(p, flat)",
        "m = Softmax<axis=0>(s) \n y = Gemm(m, square, b)",
        "m = Reshape(s, deep) \n p = Conv<pads=[1,1,1,1]>(m, filters) \n y = Reshape(p, flat)",
    ],
)
def test_ops_that_stage_arguments_on_the_host_survive_other_shapes(gpu, tail):
    shapes = {"deep": [-1, 1, 8, 8], "flat": [-1, 64], "sizes": [10, 20, 34]}
    weights = {"w": normal(2, 64), "square": normal(64, 64) / 8, "filters": normal(4, 1, 3, 3) / 4}
    # With as many matrices as `x` has rows, ONNX Runtime's CUDA MatMul fails to broadcast them.
    model = block(tail, stack=np.eye(8, dtype="f4") * normal(5, 1, 1), **weights, **shapes)
    session = gpu.session(onnxfuse.optimize(model, skip=["views"]), cuda_graphs=True)

    assert_runs(session, model, [3, 3, 3, 900, 900, 900, 3, 11, 900, 3])


def test_threads_take_turns(gpu):
    session = replayed(gpu, model := block())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: assert_runs(session, model, [3, 4] * 8), range(8)))

    assert session.cuda_graphs.replays


def test_a_shape_that_is_an_input_is_not_frozen(gpu):
    text = (
        "g (float[6] x, int64[2] shape) => (float[A,B] y) { t = Neg(x) \n y = Reshape(t, shape) }"
    )
    session = replayed(gpu, parse(text))

    for shape in [(2, 3)] * 4 + [(3, 2)]:
        assert session.run(None, {"x": normal(6), "shape": np.array(shape)})[0].shape == shape
    assert "host" in session.cuda_graphs.obstacle


def test_an_overridden_initializer_is_not_frozen(gpu):
    text = "g (float[6] x, int64[2] to) => (float[A,B] y) { t = Neg(x) \n y = Reshape(t, to) }"
    session = replayed(gpu, parse(text, to=[1, 6]))

    for shape in [(2, 3)] * 4 + [(3, 2)]:
        assert session.run(None, {"x": normal(6), "to": np.array(shape)})[0].shape == shape


def test_an_input_may_be_an_output(gpu):
    model = parse("g (float[N,64] x) => (float[N,64] y, float[N,64] x) { y = Identity(x) }")
    session = gpu.session(model, cuda_graphs=True)

    assert_runs(session, model, [3] * 4)

    assert session.cuda_graphs.replays == 2


def test_a_capture_that_fails_leaves_ordinary_runs(gpu):
    model = parse("g (int64[4] x, int64[4] z) => (int64[4] y) { y = Mod(x, z) }")
    session, feeds = gpu.session(model, cuda_graphs=True), {"x": np.arange(4), "z": np.full(4, 3)}

    results = [session.run(None, feeds) for _ in range(4)]

    assert "could not capture" in session.cuda_graphs.obstacle
    assert_close(results[-1], truth(model, feeds))


def test_shrinking_the_arena_ends_the_replay(gpu):
    session, options = replayed(gpu, model := block()), ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    assert_runs(session, model, [3] * 3)

    session.run(None, {"x": normal(3, 64)}, options)

    assert_runs(session, model, [3] * 3)
    assert session.cuda_graphs.replays == 1


def test_an_old_runtime_is_not_asked_to_capture(monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.26.0")

    assert "1.32" in replaying.load_capturing(pytest.fail, ["CUDAExecutionProvider"], None)


def test_other_ways_to_run_end_the_replay(gpu):
    session = replayed(gpu, model := block())
    assert_runs(session, model, [3] * 4)
    assert_close(
        session.run(None, {"x": normal(4, 64)}, ort.RunOptions()),
        truth(model, {"x": normal(4, 64)}),
    )
    binding = session.io_binding()
    binding.bind_cpu_input("x", x := normal(3, 64, seed=9))
    binding.bind_output("y", "cuda")

    session.run_with_iobinding(binding)
    assert_runs(session, model, [3] * 4)

    assert_close(binding.copy_outputs_to_cpu(), truth(model, {"x": x}))
    assert "run_with_iobinding" in session.cuda_graphs.obstacle


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        ("y = RandomNormalLike(s)", "random"),
        ("on = Constant<value = bool {1}>() \n y = Dropout(s, , on)", "random"),
        ("i = NonZero(s) \n y = Cast<to=1>(i)", "depends on the data"),
        ("y = example.Warp(s)", "custom op"),
    ],
)
def test_what_a_replay_would_get_wrong_is_named(tail, reason):
    model = parse(BLOCK % tail, domains=["example"], b=normal(64))

    assert reason in replaying.obstacle_in(loading.load(model))


def test_on_the_cpu_it_runs_normally_and_says_why(cpu):
    session = cpu.session(onnxfuse.optimize(model := block()), cuda_graphs=True)

    assert_runs(session, model, [3, 3, 3])

    assert session.cuda_graphs.obstacle == "it does not run on CUDA"
