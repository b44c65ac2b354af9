import _thread
import gc
import pickle
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import heap
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph
from support import as_one_region, normal, parse

import onnxfuse
from onnxfuse import custom_op
from onnxfuse.custom_ops.python_ops import NUMPY_TYPES

X = normal(3, 4)
CPU = ["CPUExecutionProvider"]


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return request.getfixturevalue(request.param)


def graph(text, **keywords):
    return parse(text, domains=["my"], **keywords)


def unary(attributes=""):
    return graph(f"g (float[N,M] x) => (float[?,?] y) {{ [first] y = my.Op{attributes}(x) }}")


def op_of(function, **declared):
    return custom_op("my", "Op", **declared)(function)


def load(device, function, model=None, **declared):
    return device.session(model or unary(), custom_ops=[op_of(function, **declared)])


def run(session, **feeds):
    return session.run(None, feeds or {"x": X})


def test_one_function_serves_between_standard_ops(device):
    modules = []

    @custom_op("my", "ScaledTanh")
    def scaled_tanh(x, *, scale=1.0):
        modules.append(type(x).__module__)
        return scale * np.tanh(x)

    model = graph("""g (float[N,N] x) => (float[N,N] y) {
        product = MatMul(x, x)
        a = my.ScaledTanh<scale=2.5>(product)
        b = my.ScaledTanh(a)
        y = Add(a, b)
    }""")
    session = device.session(model, custom_ops=[scaled_tanh])

    for size in (0, 3, 700):
        x = np.round(normal(size, size)) / 16  # products that any precision gets right
        a = 2.5 * np.tanh(x @ x)
        np.testing.assert_allclose(run(session, x=x)[0], a + np.tanh(a), atol=1e-5)
    assert set(modules) == {"cupy" if device.name == "gpu" else "numpy"}
    assert session.custom_ops == (scaled_tanh,)
    assert scaled_tanh(0.0) == 0


def test_inputs_are_read_only_views_and_out_is_the_output_itself(cpu):
    seen = []

    def double(x, *, out):
        seen.extend([x.ctypes.data, out.ctypes.data, x.flags.writeable])
        with pytest.raises(ValueError, match="WRITEABLE"):
            x.flags.writeable = True
        return np.add(x, x, out=out)

    session, y = load(cpu, double, shape="x"), np.empty_like(X)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)

    assert seen == [X.ctypes.data, y.ctypes.data, False]
    np.testing.assert_array_equal(y, X + X)
    binding.bind_output("y", "cpu", 0, y.dtype, (4, 3), y.ctypes.data)
    with pytest.raises(Exception, match=r"(?i)shape"):
        session.run_with_iobinding(binding)


@pytest.mark.parametrize("number", NUMPY_TYPES, ids=[t.name for t in NUMPY_TYPES.values()])
def test_every_numeric_type(device, number):
    dtype, seen = NUMPY_TYPES[number], []
    if device.name == "gpu" and dtype.name.startswith("float8"):
        pytest.skip("CuPy has no 8-bit floats")
    model = graph(
        f"""g (float[4] x) => (float[4] y) {{
            typed = Cast<to={number}>(x)
            flipped = my.Op(typed, x)
            y = Cast<to=1>(flipped)
        }}""",
        opset=21,
    )
    session = load(device, lambda x, other: seen.append(x.dtype) or x[::-1], model)

    assert run(session, x=np.float32([0, 1, 1, 1]))[0].tolist() == [1, 1, 1, 0]
    assert seen == [dtype]


def test_attributes_of_every_kind(cpu):
    seen = {}

    def record(x, *, f, i, s, empty, fs, ints, t, absent="default"):
        seen.update(f=f, i=i, s=s, empty=empty, fs=fs, ints=ints, absent=absent)
        seen["t"] = (t.tolist(), t.dtype, t.flags.writeable)
        return x

    model = unary('<f=0.5, i=0, s="é", empty="", fs=[1.5], ints=[1,-2], t=int32[1,2]{3,4}>')
    run(load(cpu, record, model))

    assert seen == {
        "f": 0.5,
        "i": 0,
        "s": "é",
        "empty": "",
        "fs": (1.5,),
        "ints": (1, -2),
        "t": ([[3, 4]], np.int32, False),
        "absent": "default",
    }


@pytest.mark.parametrize(
    ("attributes", "message"),
    [("", "'first' cannot be loaded: it lacks the attribute 'k'"), ('<k=["a"]>', "'k' is not a")],
)
def test_a_missing_or_unreadable_attribute_fails_the_load(cpu, attributes, message):
    with pytest.raises(Exception, match=message):
        load(cpu, lambda x, *, k: x, unary(attributes))


def test_outputs_follow_their_declared_inputs_and_may_be_omitted(device):
    model = graph("""g (float[N,M] x, int32[2] k) => (int32[2] b, int64 c, float[N,M] y) {
        a, b0, c0 = my.Op(x, k)
        "", b, c = my.Op(a, b0)
        y = my.Op(a, k)
    }""")
    function = lambda x, k: (x + 1, k * 2, (x > 0).sum())  # noqa: E731
    session = load(device, function, model, dtype=["x", "k", np.int64])

    b, c, y = run(session, x=X, k=np.int32([1, 2]))

    assert (b.tolist(), c.shape, c) == ([4, 8], (), (X + 1 > 0).sum())
    np.testing.assert_array_equal(y, X + 1 + 1)


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [("x", X), ("x, x", X * X), ('x, "", x', X + X), ('x, x, ""', X * X)],
)
def test_optional_inputs(device, inputs, expected):
    def affine(x, scale=None, bias=None):
        return x * (1 if scale is None else scale) + (0 if bias is None else bias)

    model = graph(f"g (float[N,M] x) => (float[N,M] y) {{ y = my.Op({inputs}) }}")

    np.testing.assert_array_equal(run(load(device, affine, model))[0], expected)


@pytest.mark.parametrize("function", [lambda *xs: sum(xs), lambda x, *more: x + sum(more)])
def test_any_number_of_inputs(cpu, function):
    model = graph("g (float[N,M] x) => (float[N,M] y) { a = my.Op(x) y = my.Op(a, x, x, x) }")

    np.testing.assert_allclose(run(load(cpu, function, model))[0], 4 * X, rtol=1e-6)


def test_no_inputs(cpu):
    model = graph("g () => (int8[3] y) { y = my.Op() }")
    session = load(cpu, lambda: np.arange(3, dtype=np.int8), model, dtype="int8")

    assert session.run(None, {})[0].tolist() == [0, 1, 2]


def test_several_outputs_in_place_with_shapes_from_attributes(device):
    def cut(x, *, out, at=1):
        out[0][...], out[1][...] = x[:at], -x

    model = graph("g (float[N,M] x) => (float[?,M] a, float[N,M] b) { a, b = my.Op<at=2>(x) }")
    a, b = run(load(device, cut, model, shape=[lambda x, *, at: (at, x.shape[1]), "x"]))

    np.testing.assert_array_equal(a, X[:2])
    np.testing.assert_array_equal(b, -X)


def test_an_exception_fails_only_that_run(device):
    def picky(x):
        if len(x) == 1:
            raise ZeroDivisionError("one row \0 \udc80")
        return -x

    session = load(device, picky)

    with pytest.raises(
        Fail, match=r"(?s)Op node 'first' failed.*in picky.*ZeroDivisionError: one row"
    ):
        run(session, x=X[:1])
    np.testing.assert_array_equal(run(session)[0], -X)


def test_an_interrupt_still_arrives(cpu, request):
    # A job in the background starts with interrupts ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def slow(x):
        _thread.interrupt_main()
        time.sleep(0.01)

    session = load(cpu, slow)
    with pytest.raises(KeyboardInterrupt):
        try:
            run(session)
        except Fail:
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("function", "declared", "message"),
    [
        (lambda x: None, {}, r"output 0 must be a \w+py array, not NoneType"),
        (lambda x: x.astype(float), {}, "must be float32, as `dtype` declares, not float64"),
        (lambda x: (x, x), {}, r"declares 1 output\(s\), and returned 2"),
        (lambda x: x, {"dtype": ["x", "x"]}, r"declares 2 output\(s\), and returned 1"),
        (lambda x: x.T, {"shape": "x"}, r"of shape \(3, 4\), as `shape` declares, not \(4, 3\)"),
        (lambda x, *, out: x + 1, {"shape": "x"}, "must write there"),
        (lambda x, *, out: None, {"shape": lambda x: (-1, 2)}, r"returned \(-1, 2\)"),
        (lambda x: sys.exit(), {}, "SystemExit"),
    ],
)
def test_a_wrong_result_is_a_clear_error(device, function, declared, message):
    with pytest.raises(Fail, match=message):
        run(load(device, function, **declared))


@pytest.mark.parametrize(
    "keep", [lambda x, out: x, lambda x, out: x[1:].T, lambda x, out: out, lambda x, out: x.data]
)
def test_a_kept_view_fails_the_run(device, keep):
    kept = []
    session = load(device, lambda x, *, out: kept.append(keep(x, out)), shape="x")

    with pytest.raises(Fail, match="'first' failed: it kept a view"):
        run(session)


def test_a_kept_input_is_given_its_own_memory(cpu):
    kept, x = [], X.copy()
    with pytest.raises(Fail, match="kept a view"):
        run(load(cpu, lambda x: kept.append(x) or x), x=x)
    x[...] = 0

    np.testing.assert_array_equal(kept[0], X)


def test_a_view_in_garbage_is_not_kept(device):
    def untidy(x):
        cycle = [x]
        cycle.append(cycle)
        return x

    np.testing.assert_array_equal(run(load(device, untidy))[0], X)


def test_threads_are_inside_one_op_at_once(device):
    together = threading.Barrier(4, timeout=30)

    def meet(x):
        if device.name == "cpu":  # ONNX Runtime may make CUDA runs take turns
            together.wait()
        return x * 2

    session = load(device, meet)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: run(session, x=X + n)[0], range(40)))

    np.testing.assert_array_equal(results, [(X + n) * 2 for n in range(40)])


def test_runs_on_a_thread_of_onnx_runtime(cpu):
    options, done, results = ort.SessionOptions(), threading.Event(), []
    options.intra_op_num_threads = 2
    session = cpu.session(unary(), options, custom_ops=[op_of(lambda x: -x)])

    session.run_async(None, {"x": X}, lambda y, *_: (results.extend(y), done.set()), None)

    assert done.wait(30)
    np.testing.assert_array_equal(results[0], -X)


def test_models_that_share_options_keep_their_own_functions(cpu):
    options = ort.SessionOptions()
    other = custom_op("my", "Other")(lambda x, y=None: x * 0)
    given = [
        [op_of(lambda x: x + 1)],
        [op_of(lambda x: x + 2), other],
        [op_of(lambda x, y=None: x + 3)],
    ]
    sessions = [cpu.session(unary(), options, custom_ops=ops) for ops in given]
    sessions[0].set_providers(CPU)

    for amount, session in enumerate(sessions, start=1):
        np.testing.assert_array_equal(run(session)[0], X + amount)
    with pytest.raises((Fail, InvalidGraph), match="not a registered"):
        cpu.session(unary())


def test_register_serves_a_plain_session_beside_regions():
    model = as_one_region(parse("g (float[N,M] x) => (float[N,M] y) { a = Neg(x) y = Relu(a) }"))
    model.graph.node[0].output[0] = "fused"
    model.graph.node.append(onnx.helper.make_node("Op", ["fused"], ["y"], domain="my"))
    model.opset_import.add(domain="my", version=1)
    options = ort.SessionOptions()

    onnxfuse.register(options, model, CPU, custom_ops=[op_of(lambda x: x + 1)])
    session = ort.InferenceSession(model.SerializeToString(), options, CPU)
    del options
    gc.collect()
    session.set_providers(CPU)

    np.testing.assert_array_equal(run(session)[0], np.maximum(-X, 0) + 1)
    assert onnxfuse.running_regions(session) == ("Region",)


@custom_op("my", "Op")
def negate(x):
    return -x


def flip(x):
    return -x


@pytest.mark.parametrize("op", [negate, op_of(flip)])
def test_ops_are_pickled_with_their_session(cpu, op):
    session = pickle.loads(pickle.dumps(cpu.session(unary(), custom_ops=[op])))

    np.testing.assert_array_equal(run(session)[0], -X)


def test_an_op_that_refers_to_its_session_is_collected():
    class Owner:
        def __init__(self):
            self.session = onnxfuse.InferenceSession(unary(), None, CPU, custom_ops=[op_of(self.f)])

        def f(self, x):
            return x

    owner = Owner()
    np.testing.assert_array_equal(run(owner.session)[0], X)
    owner = weakref.ref(owner)
    gc.collect()

    assert owner() is None


@pytest.mark.skipif(sys.platform != "linux", reason="asks glibc")
def test_many_loads_do_not_grow_and_the_interpreter_exits_cleanly():
    heap.assert_steady(f"""
        import heap, numpy as np, onnxruntime as ort, onnxfuse
        model, shared = {unary().SerializeToString()}, ort.SessionOptions()
        def load(number):
            options, weights = shared if number % 2 else ort.SessionOptions(), np.ones(4096)
            options.intra_op_num_threads = 1
            op = onnxfuse.custom_op("my", "Op", dtype="float32")(lambda x: x * len(weights))
            session = onnxfuse.InferenceSession(model, options, {CPU}, custom_ops=[op])
            session.run(None, {{"x": np.ones((1, 1), "f")}})
            return session
        heap.report(load)
        alive, cycle = load(0), [load(0)]
        cycle.append(cycle)
    """)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: custom_op("", "Op")(lambda x: x), "domain of your own"),
        (lambda: custom_op("ai.onnxfuse.0", "Op")(lambda x: x), "domain of your own"),
        (lambda: op_of(lambda x, scale=1.0: x), r"put 'scale' after a \*"),
        (lambda: op_of(lambda x, **rest: x), "name each attribute"),
        (lambda: op_of(lambda x, *, out: x), "must declare its output's shape"),
        (lambda: op_of(lambda x, y=None: x, shape="y"), "required inputs"),
        (lambda: op_of(lambda x: x, dtype=["x"], shape=["x", "x"]), "one entry for each output"),
        (lambda: op_of(lambda x: x, dtype=complex), "not a numeric ONNX type"),
        (lambda: op_of(lambda x: x).on("cuda")(lambda x, y: x), "same inputs and attributes"),
        (lambda: op_of(lambda x: x, providers=["gpu"]), "choose cpu or cuda"),
    ],
)
def test_a_wrong_declaration_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_custom_ops_must_be_distinct_ops(cpu):
    with pytest.raises(onnxfuse.InputError, match="takes ops made with"):
        cpu.session(unary(), custom_ops=[np.tanh])
    with pytest.raises(onnxfuse.InputError, match="two different custom ops are named my::Op"):
        cpu.session(unary(), custom_ops=[op_of(lambda x: x), op_of(lambda x: x)])


def test_a_cuda_op_says_why_it_cannot_load_on_the_cpu(cpu):
    with pytest.raises(Exception, match="no function for the CPU"):
        load(cpu, lambda x: x, providers=["cuda"])


def test_each_provider_runs_its_own_function(gpu):
    import cupy

    op = op_of(lambda x: x + 1, shape="x")
    kernel = cupy.ElementwiseKernel("T x", "T y", "y = x + 2", "add_two")
    op.on("cuda")(lambda x, *, out: kernel(x, out))
    session = gpu.session(unary(), custom_ops=[op])

    np.testing.assert_array_equal(run(session)[0], X + 2)
    session.set_providers(CPU)
    np.testing.assert_array_equal(run(session)[0], X + 1)


def test_a_cpu_op_runs_inside_a_cuda_model(gpu):
    model = graph("g (float[N,M] x) => (float[N,M] y) { a = Neg(x) b = my.Op(a) y = Neg(b) }")
    session = load(gpu, lambda x: np.asarray(x) * 2, model, providers=["cpu"])

    np.testing.assert_array_equal(run(session)[0], X * 2)


def test_cupy_works_on_the_stream_and_memory_of_onnx_runtime(gpu):
    import cupy

    stream, x, seen = cupy.cuda.Stream(non_blocking=True), cupy.asarray(X), []
    op = op_of(lambda x: seen.extend([cupy.cuda.get_current_stream().ptr, x.data.ptr]) or -x)
    providers = [(gpu.providers[0], {"user_compute_stream": str(stream.ptr)})]
    session = onnxfuse.InferenceSession(unary(), None, providers, custom_ops=[op])
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data.ptr)
    binding.bind_output("y", "cuda")
    cupy.cuda.Device().synchronize()
    session.run_with_iobinding(binding)

    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], -X)
    assert seen == [stream.ptr, x.data.ptr]
    assert cupy.cuda.get_current_stream().ptr == 0
