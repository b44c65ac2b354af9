"""Loading and running fused models."""

import gc
import json
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import heap
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from blocks import convolution, encoder, fuse, residual, save_external
from onnxruntime import InferenceSession as ImportedEarlier
from support import assert_close, normal, op_types, parse, random_feeds, truth

import onnxfuse
from onnxfuse.custom_ops.cuda.gpus import CudaError, Gpus
from onnxfuse.custom_ops.target import Target
from onnxfuse.runtime import providers
from onnxfuse.runtime.providers import CPU, CUDA

MODEL, X = residual(), {"x": normal(96, 64)}
REGIONS = ("BiasActivationAdd",)
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def fused():
    return fuse(MODEL).SerializeToString()


@pytest.fixture
def options(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    return options


def ran(session, model=MODEL, feeds=X):
    """Checks one run of a session that profiles, and returns the ops that ran."""
    assert_close(session.run(None, feeds), truth(model, feeds))
    events = json.loads(Path(session.end_profiling()).read_bytes())
    return tuple(event["args"]["op_name"] for event in events if event["cat"] == "Node")


def python(code, *arguments):
    command = [sys.executable, "-X", "faulthandler", "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("form", ["path", "str", "bytes", "proto", "ir", "result"])
def test_every_form_of_model_loads(fused, options, tmp_path, form):
    (path := tmp_path / "modèle 1.onnx").write_bytes(fused)
    forms = {"path": path, "str": str(path), "bytes": fused, "proto": onnx.load(path)}
    forms |= {"ir": ir.load(path), "result": onnxfuse.optimize(MODEL, check=False)}
    session = onnxfuse.InferenceSession(forms[form], options, [CPU])
    assert isinstance(session, ort.InferenceSession)
    assert ran(session) == session.regions == onnxfuse.running_regions(session) == REGIONS


def test_a_plain_model_runs_as_it_is(options):
    assert ran(onnxfuse.InferenceSession(MODEL, options, [CPU])) == ("Add", "Relu", "Add")


def test_a_bad_file_is_named(tmp_path):
    (tmp_path / "cut.onnx").write_bytes(MODEL.SerializeToString()[:100])
    for name in ("cut.onnx", "absent.onnx"):
        with pytest.raises(onnxfuse.ModelError, match=name):
            onnxfuse.InferenceSession(tmp_path / name, providers=[CPU])


def test_bytes_never_take_weights_from_the_current_folder(tmp_path, monkeypatch):
    path = save_external(fuse(encoder()), tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(onnxfuse.ModelError, match="not loaded"):
        onnxfuse.InferenceSession(path.read_bytes(), providers=[CPU])


def test_a_new_shape_calls_no_python(runner, fused):
    session, calls = runner.session(fused), []
    feeds = [{"x": normal(rows, 64)} for rows in (1, 7, 0, 3000)]
    native = session._sess.run
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        outputs = list(map(native, [["y"]] * 4, feeds, [None] * 4, strict=True))
    finally:
        sys.setprofile(None)

    assert (session.regions, calls) == (REGIONS, [])
    for feed, actual in zip(feeds, outputs, strict=True):
        assert_close(actual, truth(MODEL, feed))


def test_sixteen_threads_share_a_model(runner, fused):
    session = runner.session(fused)
    feeds = [{"x": normal(1 + 37 * n, 64)} for n in range(16)] * 4
    with ThreadPoolExecutor(16) as pool:
        outputs = list(pool.map(lambda feed: session.run(None, feed), feeds))
    for feed, actual in zip(feeds, outputs, strict=True):
        assert_close(actual, truth(MODEL, feed))


def test_threads_load_many_models_at_once(runner):
    models = [residual(name) for name in ("Relu", "Tanh", "Sigmoid", "Softplus")] * 4
    with ThreadPoolExecutor(8) as pool:
        sessions = list(pool.map(runner.session, map(fuse, models)))
    for model, session in zip(models, sessions, strict=True):
        assert session.regions == REGIONS
        assert_close(session.run(None, X), truth(model, X))


def test_one_options_object_serves_models_whose_regions_share_a_name(runner):
    models, options = [residual("Relu"), residual("Tanh"), residual("Relu")], ort.SessionOptions()
    sources = [fuse(model).SerializeToString() for model in models]
    assert {onnxfuse.register(options, s, runner.providers) for s in sources} == {REGIONS}
    sessions = [ort.InferenceSession(source, options, runner.providers) for source in sources]
    assert set(map(onnxfuse.running_regions, sessions)) == {REGIONS}
    del options
    gc.collect()
    for model, session in zip(models, sessions, strict=True):
        assert_close(session.run(None, X), truth(model, X))


def test_register_makes_the_kernel_run(runner, fused, options):
    assert not onnxfuse.running_regions(ort.InferenceSession(fused, providers=[CPU]))
    onnxfuse.register(options, fused, runner.providers)
    assert ran(ort.InferenceSession(fused, options, runner.providers)) == REGIONS


@pytest.mark.parametrize("kind", ["emulated", "gpu"])
def test_set_providers_changes_the_regions_both_ways(request, monkeypatch, options, kind):
    cuda, model = request.getfixturevalue(kind), convolution()
    result, feeds = onnxfuse.optimize(model, check=False), random_feeds(model, N=2)
    outer, inner = (r.name for r in sorted(result.report.regions, key=lambda r: r.is_nested))
    session = onnxfuse.InferenceSession(result, options, cuda.providers)
    for name, chosen, target in [
        (inner, [CPU], Target()),
        (outer, cuda.providers, cuda.target),
    ] * 2:
        if kind == "emulated":
            monkeypatch.setattr(providers, "target_for", lambda _, target=target: target)
        session.set_providers(chosen)
        assert session.regions == (name,)
        assert {outer, inner} & set(ran(session, model, feeds)) == {name}


def test_io_binding_writes_into_the_callers_array(runner, fused):
    session, y = runner.session(fused), np.zeros((96, 64), np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X["x"])
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    assert_close([y], truth(MODEL, X))


@linux
def test_a_thousand_loads_do_not_grow_memory_and_the_exit_is_clean(fused, tmp_path):
    (path := tmp_path / "model").write_bytes(fused)
    heap.assert_steady(f"""
        import heap, numpy, onnxfuse, onnxruntime
        shared = onnxruntime.SessionOptions()
        def load(number):
            options = shared if number % 2 else onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            session = onnxfuse.InferenceSession({str(path)!r}, options, [{CPU!r}])
            session.run(None, {{"x": numpy.ones((8, 64), "f4")}})
            assert session.regions == {REGIONS}
            return session
        heap.report(load)
        session = load(0)
        session.cycle = session
    """)


@linux
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_a_tensor_past_two_billion_elements(request, kind):
    memory = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    if int(memory["MemAvailable:"]) < 10 << 20:
        pytest.skip("needs 10 GB of memory")
    model = parse("g (int8[N,1] x, int8[M] z) => (int8[N,M] y) { s = Add(x, z) y = Abs(s) }")
    x, z = (np.arange(2**15 + 3) % 53).astype("i1"), (np.arange(2**16 + 1) % -59).astype("i1")
    session = request.getfixturevalue(kind).session(fuse(model))

    (y,) = session.run(None, {"x": x[:, None], "z": z})

    rows = [0, 1, 2**14, *range(2**15 - 2, 2**15 + 3)]
    assert session.regions
    assert y.size > 2**31
    np.testing.assert_array_equal(y[rows], abs(x[rows, None] + z))


def test_an_edited_body_runs_as_edited(fused, options):
    model = onnx.load_from_string(fused)
    model.functions[0].node[1].op_type = "Tanh"
    with pytest.warns(UserWarning, match="changed after fusing"):
        session = onnxfuse.InferenceSession(model, options, [CPU])
    assert ran(session, residual("Tanh")) == ("Add", "Tanh", "Add")


def test_a_newer_format_runs_unfused(fused, options):
    model = onnx.load_from_string(fused)
    model.opset_import[-1].version += 1
    with pytest.warns(UserWarning, match="upgrade onnxfuse"):
        session = onnxfuse.InferenceSession(model, options, [CPU])
    assert ran(session) == ("Add", "Relu", "Add")


def test_the_file_that_onnx_runtime_saves_needs_the_fused_model(fused, options, tmp_path):
    saving = ort.SessionOptions()
    saving.optimized_model_filepath = str(tmp_path / "saved.onnx")
    with pytest.warns(UserWarning, match="first call onnxfuse.register"):
        onnxfuse.InferenceSession(fused, saving, [CPU])
    onnxfuse.register(options, fused, [CPU])
    assert ran(ort.InferenceSession(tmp_path / "saved.onnx", options, [CPU])) == REGIONS


def test_tensorrt_first_sees_the_whole_graph(fused, options):
    onnxfuse.register(options, fused, [CPU])
    with pytest.warns(UserWarning, match="TensorrtExecutionProvider comes first"):
        assert not onnxfuse.register(options, fused, ["TensorrtExecutionProvider", CUDA, CPU])
    assert ran(ort.InferenceSession(fused, options, [CPU])) == ("Add", "Relu", "Add")


@pytest.fixture
def machine(monkeypatch):
    """Describes the machine's CUDA driver and libraries to onnxfuse."""

    def describe(driver=13000, runtime="13.0", available=(CUDA, CPU), missing=None):
        def gpus():
            if driver is None:
                raise CudaError("NVIDIA's driver was not found")
            return Gpus((90,))

        def preload():
            if missing:
                print(f"Failed to load {missing}: not found")

        monkeypatch.setattr(providers, "these_gpus", gpus)
        monkeypatch.setattr(providers, "driver_version", lambda: driver)
        monkeypatch.setattr(providers, "runtime_cuda_problem", problem)
        monkeypatch.setattr(ort, "cuda_version", runtime, raising=False)
        monkeypatch.setattr(ort, "get_available_providers", lambda: available)
        monkeypatch.setattr(ort, "preload_dlls", preload)

    problem = providers.runtime_cuda_problem.__wrapped__
    return describe


@pytest.mark.parametrize(
    ("fault", "repair"),
    [
        ({"driver": None}, "needs an NVIDIA GPU and its driver"),
        ({"available": [CPU]}, "onnxruntime-gpu"),
        ({"driver": 12040}, r"driver supports 12.*\[cuda12\]"),
        ({"missing": "libcudnn.so.9"}, r"libcudnn.so.9.*\[gpu\]"),
    ],
)
def test_cuda_that_cannot_work_says_how_to_repair_it(machine, fused, fault, repair):
    machine(**fault)
    with pytest.raises(onnxfuse.ProviderError, match=repair):
        onnxfuse.InferenceSession(fused, providers=[CUDA, CPU])

    with warnings.catch_warnings(record=True, action="always") as caught:
        session = onnxfuse.InferenceSession(fused)
    with pytest.raises(onnxfuse.ProviderError, match=repair):
        session.set_providers([CUDA])

    assert len(caught) == (fault != {"driver": None})  # A machine without a GPU is not at fault.
    assert (session.get_providers(), session.regions) == ([CPU], REGIONS)
    assert_close(session.run(None, X), truth(MODEL, X))


def test_enabled_reaches_subclasses_and_earlier_imports_only_inside_the_block(fused, options):
    class Wrapper(ImportedEarlier):
        def __init__(self, path, **keywords):
            super().__init__(path, **keywords)

    before = dict(vars(ort.InferenceSession))
    with onnxfuse.enabled():
        with onnxfuse.enabled():
            wrapped = Wrapper(fused, sess_options=options, providers=[CPU])
        bare = ImportedEarlier(fused, providers=[CPU])
        ours = onnxfuse.InferenceSession(fused, providers=[CPU])

    assert dict(vars(ort.InferenceSession)) == before
    assert ran(wrapped) == REGIONS
    assert set(map(onnxfuse.running_regions, (wrapped, bare, ours))) == {REGIONS}
    assert not onnxfuse.running_regions(Wrapper(fused, providers=[CPU]))


def test_enabled_leaves_errors_to_onnx_runtime(tmp_path):
    before = ort.InferenceSession.__init__
    with pytest.raises(Exception, match="NO_SUCHFILE"), onnxfuse.enabled():
        ort.InferenceSession(tmp_path / "absent.onnx", providers=[CPU])
    assert ort.InferenceSession.__init__ is before


def test_a_model_saved_in_format_1_still_runs_fused(runner):
    """Users keep their files. This one is never regenerated; a new format gets a new file."""
    path, original = Path(__file__).parent / "data" / "format_1.onnx", encoder()
    with warnings.catch_warnings(action="error"):
        ops = runner.check(original, path, B=2, S=5)
    restored = ir.to_proto(onnxfuse.unfuse(path))
    feeds = random_feeds(original, B=2, S=5)

    assert runner.name == "cpu" or "MultiHeadAttention" in ops
    assert not {"Erf", "Sin", "Tanh", "Softmax"} & set(ops)
    assert not restored.functions
    assert {"Erf", "Sin", "Tanh", "Softmax"} <= set(op_types(restored))
    assert_close(truth(restored, feeds), truth(original, feeds))


def test_cuda_is_the_default_where_it_works(gpu, fused):
    assert onnxfuse.InferenceSession(fused).get_providers()[0] == CUDA


def test_provider_options_reach_onnx_runtime(gpu, fused, options):
    wanted = {"arena_extend_strategy": "kSameAsRequested"}
    session = onnxfuse.InferenceSession(fused, options, [CUDA, CPU], [wanted, {}])
    assert wanted.items() <= session.get_provider_options()[CUDA].items()
    assert REGIONS[0] in ran(session)


def test_every_device_id_works_and_a_missing_one_is_refused(gpu, fused):
    import cupy

    count = cupy.cuda.runtime.getDeviceCount()
    for device in range(count):
        session = onnxfuse.InferenceSession(fused, providers=[(CUDA, {"device_id": device})])
        assert session.get_provider_options()[CUDA]["device_id"] == str(device)
        assert_close(session.run(None, X), truth(MODEL, X))
    with pytest.raises(onnxfuse.ProviderError, match="device_id"):
        onnxfuse.InferenceSession(fused, providers=[(CUDA, {"device_id": count})])


@pytest.mark.parametrize("has_stream", [False, True])
def test_io_binding_on_the_device_and_a_users_stream(gpu, fused, has_stream):
    import cupy

    stream = cupy.cuda.Stream(non_blocking=True)
    settings = {"user_compute_stream": str(stream.ptr)} if has_stream else {}
    session = onnxfuse.InferenceSession(fused, providers=[(CUDA, settings)])
    with stream:
        x, y = cupy.asarray(X["x"]), cupy.zeros((96, 64), np.float32)
    stream.synchronize()
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data.ptr)
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data.ptr)

    session.run_with_iobinding(binding)

    stream.synchronize()
    assert session.regions == REGIONS
    assert_close([y.get()], truth(MODEL, X))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            ([providers.CUDA, providers.CPU], None),
            ([(providers.CUDA, {"a": "1"}), providers.CPU], None),
        ),
        (([(providers.CUDA, {"a": "2"})], None), ([(providers.CUDA, {"a": "2"})], None)),
        (([providers.CUDA], [{"b": "2"}]), ([providers.CUDA], [{"a": "1", "b": "2"}])),
        (([providers.CPU], None), ([providers.CPU], None)),
    ],
)
def test_a_default_for_cuda_yields_to_the_users_option(given, expected):
    assert providers.with_cuda_option(*given, "a", "1") == expected
