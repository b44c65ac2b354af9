"""Libraries from `onnxfuse.compile`, loaded by ONNX Runtime alone."""

import ctypes.util
import gc
import json
import platform
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from direct import body_of
from support import as_one_region, assert_close, normal, parse, random_feeds, truth

import onnxfuse
from onnxfuse.custom_ops import bridge, functions
from onnxfuse.custom_ops.arrays import ArrayKernel
from onnxfuse.custom_ops.cuda.gpus import driver_version
from onnxfuse.custom_ops.native import processors
from onnxfuse.custom_ops.shared_library import build_variants, link_variants
from onnxfuse.custom_ops.target import Target
from onnxfuse.runtime.providers import CPU, CUDA, has_gpu
from onnxfuse.runtime.registration import functions_of

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
OWN_LEVELS = [level.name for level in processors.levels_of_this_architecture()]


def block(activation="Tanh"):
    return parse(f"""
        block (float[N,8,5,5] x, float[8,1,1] bias, float[N,8,5,5] skip) => (float[N,8,5,5] y) {{
            biased = Add(x, bias)
            active = {activation}(biased)
            y = Add(active, skip)
        }}
    """)


def many_ops():
    """Whatever may need the C library or a compiler's helper on an old processor."""
    calls = "Floor(x) Ceil(x) Round(x) Exp(x) Sin(x) Erf(x) Pow(x,x) Mod<fmod=1>(x,x)"
    calls += " Sin(d) Floor(d) Pow(d,d) Tanh(h) Cast<to=10>(d) Cast<to=7>(h) Cast<to=1>(u)"
    nodes = " ".join(f"y{n} = {call}" for n, call in enumerate(calls.split()))
    kinds = ["float"] * 8 + ["double"] * 3 + ["float16"] * 2 + ["int64", "float"]
    outputs = ", ".join(f"{kind}[N] y{n}" for n, kind in enumerate(kinds))
    inputs = "float[N] x, double[N] d, float16[N] h, uint64[N] u"
    return parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}")


def only_for(provider, model):
    """A fused model whose region pays on one provider."""
    fused = as_one_region(model)
    (function,) = fused.functions
    metadata = functions.metadata_of(function) | {functions.PROVIDERS_KEY: provider}
    onnx.helper.set_metadata_props(function, metadata)
    domain = functions.domain_for([function])
    function.domain = fused.graph.node[0].domain = fused.opset_import[-1].domain = domain
    return fused


def options_with(*libraries, provider=None):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if provider is not None:
        options.add_session_config_entry("onnxfuse.provider", provider)
    for library in libraries:
        options.register_custom_ops_library(str(library))
    return options


@pytest.fixture
def compiled(tmp_path):
    def compile_(fused, **keywords):
        path = tmp_path / f"lib{len(list(tmp_path.iterdir()))}.so"
        return onnxfuse.compile(fused, path, **keywords).path

    return compile_


@pytest.fixture
def ran(tmp_path):
    """Checks a fused model's outputs in plain ONNX Runtime, and says which ops ran where."""

    def run(model, fused, options, providers=(CPU,), size=3):
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "run")
        session = ort.InferenceSession(fused.SerializeToString(), options, list(providers))
        feeds = random_feeds(model, N=size)
        assert_close(session.run(None, feeds), truth(model, feeds))
        events = json.loads(Path(session.end_profiling()).read_bytes())
        return {e["args"]["op_name"]: e["args"]["provider"] for e in events if e["cat"] == "Node"}

    return run


def undefined_symbols(library):
    rows = subprocess.check_output(["readelf", "-W", "--dyn-syms", library], text=True)
    symbols = [row.split() for row in rows.splitlines() if " GLOBAL " in row or " WEAK " in row]
    assert [row[-1] for row in symbols if "UND" not in row] == ["RegisterCustomOps"]
    return {row[row.index("UND") + 1] for row in symbols if "UND" in row}


def test_a_library_runs_its_kernel_at_any_batch_size(compiled, ran):
    fused = as_one_region(block())
    library = compiled(fused)

    for size in (1, 3, 700):
        assert ran(block(), fused, options_with(library), size=size) == {"Region": CPU}


@pytest.mark.parametrize("level", OWN_LEVELS)
def test_every_level_of_processor_agrees(compiled, ran, level):
    if processors.LEVELS[level].rank > processors.this_level().rank:
        pytest.skip(f"this processor lacks {level}")
    fused = as_one_region(many_ops())

    assert ran(many_ops(), fused, options_with(compiled(fused, cpu=level)), size=99) == {
        "Region": CPU
    }


def test_native_gives_the_bits_of_the_just_in_time_kernel(compiled, cpu):
    fused, feeds = as_one_region(block()), random_feeds(block(), N=9)

    for library in (compiled(fused), compiled(fused, cpu="native")):
        session = ort.InferenceSession(fused.SerializeToString(), options_with(library), [CPU])
        np.testing.assert_array_equal(session.run(None, feeds), cpu.run(fused, feeds))


@on_linux
def test_a_library_shows_one_symbol_and_needs_only_the_c_library(compiled):
    library = compiled(as_one_region(many_ops()))

    needed = undefined_symbols(library)

    assert "fmodf" in needed
    assert not [name for name in needed if "@" in name or name.startswith("_")]
    assert all(hasattr(ctypes.CDLL("libm.so.6"), name) for name in needed if name[:2] != "dl")


def test_kernels_assemble_for_arm():
    model = parse("g (float16[N,C] x) => (float16[N,C] y) { t = Tanh(x) y = Softmax(t) }")
    for source in (many_ops(), model):
        level = processors.LEVELS["armv8-a"]

        (variant,) = build_variants(functions_of(as_one_region(source)), [level], None)

        assert variant.build.regions == ("Region",)
        if sys.platform == "linux":
            assert {code[18] for code in variant.build.objects.values()} == {183}  # EM_AARCH64


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-gcc"), reason="needs an Arm cross linker")
def test_a_cross_linker_makes_a_library_for_arm(compiled):
    library = compiled(as_one_region(many_ops()), cpu="armv8-a", cc="aarch64-linux-gnu-gcc")

    assert not [name for name in undefined_symbols(library) if name.startswith("_")]


@on_x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user to play an old CPU")
def test_an_old_processor_gets_its_own_kernels_or_an_error(compiled, tmp_path):
    fused = as_one_region(block("Relu"))
    onnx.save(fused, tmp_path / "model.onnx")
    script = """if True:
        import sys, numpy, onnxruntime as ort
        for library in sys.argv[2:]:
            options, ones = ort.SessionOptions(), numpy.ones((1, 8, 5, 5), "f4")
            try:
                options.register_custom_ops_library(library)
            except Exception as error:
                print(error)
                continue
            session = ort.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
            (y,) = session.run(None, {"x": ones, "bias": ones[0, :, :1, :1], "skip": ones})
            print(y.mean())
    """
    libraries = [
        compiled(fused),
        compiled(fused, cpu="x86-64-v3"),
        compiled(fused, cpu="x86-64-v4"),
    ]
    # NumPy crashes on anything older where OPENBLAS_CORETYPE names Haswell. So `.ci/run` plays a
    # processor without AVX to the C sample.
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script]

    lines = subprocess.check_output([*command, tmp_path / "model.onnx", *libraries], text=True)

    *results, refusal = lines.splitlines()
    assert results == ["3.0", "3.0"]
    assert "needs a processor with x86-64-v4" in refusal


@on_x86
def test_float16_conversions_in_software_round_as_numpy_does():
    target = Target(processor=processors.LEVELS["x86-64"].processor)

    def convert(values, source, result, dtype):
        to = getattr(onnx.TensorProto, result.upper())
        model = parse(f"g ({source}[N] x) => ({result}[N] y) {{ y = Cast<to={to}>(x) }}")
        output = np.empty(values.shape, dtype)
        ArrayKernel(body_of(model), target)([(a.ctypes.data, a) for a in (values, output)])
        with np.errstate(all="ignore"):
            expected = values.astype(dtype)
        np.testing.assert_array_equal(np.isnan(output), np.isnan(expected))
        assert output[~np.isnan(output)].tobytes() == expected[~np.isnan(expected)].tobytes()

    convert(np.arange(1 << 16, dtype="u2").view("f2"), "float16", "float", "f4")
    # Rounding sees the 13 lowest bits only as below, at or above a half, or as zero.
    low = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF], "u4")
    floats = (np.arange(1 << 19, dtype="u4")[:, None] << 13 | low).ravel().view("f4")
    convert(floats, "float", "float16", "f2")


def test_libraries_of_two_models_share_one_options_object(compiled, ran):
    models = [block("Relu"), block("Tanh")]
    fused = [as_one_region(model) for model in models]

    options = options_with(*map(compiled, fused))

    for pair in zip(models, fused, strict=True):
        assert ran(*pair, options) == {"Region": CPU}


def test_a_library_leaves_another_body_of_the_same_name_alone(compiled, ran):
    options = options_with(compiled(as_one_region(block("Relu"))))

    assert set(ran(block("Tanh"), as_one_region(block("Tanh")), options)) == {"Add", "Tanh"}


def test_registering_again_changes_nothing(compiled, ran):
    fused = as_one_region(block())
    library, copy = compiled(fused), compiled(fused, cpu="native")

    assert ran(block(), fused, options_with(library, library, copy)) == {"Region": CPU}


def test_threads_may_register_one_library_at_once(compiled):
    fused, feeds = as_one_region(block()), random_feeds(block(), N=2)
    # Python's binding holds the interpreter's lock while it registers; ctypes does not.
    register = ctypes.CDLL(str(compiled(fused))).RegisterCustomOps
    register.restype, register.argtypes = ctypes.c_void_p, [ctypes.c_void_p] * 2
    all_options, handles = [options_with() for _ in range(8)], []
    note = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 3)(
        lambda *words: handles.append(words[:2])
    )
    for options in all_options:
        bridge.call_with_options(options, ctypes.cast(note, ctypes.c_void_p).value, 0)
    start = threading.Barrier(8)

    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda words: (start.wait(), register(*words))[1], handles))

    assert statuses == [None] * 8
    for options in all_options:
        session = ort.InferenceSession(fused.SerializeToString(), options, [CPU])
        assert_close(session.run(None, feeds), truth(block(), feeds))


@on_linux
def test_a_library_outlives_the_options_that_loaded_it(compiled):
    library = compiled(as_one_region(block()))

    options_with(library)
    gc.collect()

    assert str(library) in Path("/proc/self/maps").read_text()


def test_a_failed_run_names_the_node_and_shapes(compiled):
    fused = as_one_region(block())
    session = ort.InferenceSession(fused.SerializeToString(), options_with(compiled(fused)), [CPU])

    with pytest.raises(Exception, match=r"Region node 'region'.*\[2,8,5,5\]"):
        session.run(None, random_feeds(block(), N=2) | {"skip": normal(3, 8, 5, 5)})


def test_the_same_model_gives_the_same_file(compiled):
    fused = as_one_region(block())

    assert compiled(fused).read_bytes() == compiled(fused).read_bytes()


@pytest.mark.parametrize(("provider", "launches"), [(None, 1), ("cuda", 1), ("cpu", 0)])
def test_cuda_kernels_run_through_the_driver(emulated, ran, tmp_path, provider, launches):
    fused, gpus = as_one_region(block()), emulated.target.gpus
    variants = build_variants(functions_of(fused), processors.levels_of_this_architecture(), gpus)
    (tmp_path / "lib.so").write_bytes(link_variants(variants, "cc"))
    before = gpus.launch_count()

    assert ran(block(), fused, options_with(tmp_path / "lib.so", provider=provider)) == {
        "Region": CPU
    }
    assert gpus.launch_count() - before == launches


@pytest.fixture
def nvrtc():
    pytest.importorskip("cupy_backends", reason="compiling for CUDA needs CuPy")


def test_a_cuda_library_holds_cubins_and_ptx(nvrtc, compiled):
    content = compiled(as_one_region(block()), cuda="sm_80,sm_90").read_bytes()

    assert content.count(b"\x7fELF") == 2 + (sys.platform == "linux")
    assert b".target sm_80" in content and b".target sm_90" in content


@pytest.mark.parametrize(("pays_on", "ops"), [("cpu", {"Region"}), ("cuda", {"Add", "Tanh"})])
def test_a_cuda_library_gives_the_cpu_only_what_pays_there(nvrtc, compiled, ran, pays_on, ops):
    fused = only_for(pays_on, block())
    library = compiled(fused, cuda=["sm_90"])

    assert set(ran(block(), fused, options_with(library, provider="cpu"))) == ops
    if not (ctypes.util.find_library("cuda") or has_gpu()):
        assert set(ran(block(), fused, options_with(library))) == ops


@pytest.mark.parametrize("kind", ["cubin", "ptx"])
def test_a_library_runs_on_every_gpu(gpu, compiled, ran, kind):
    import cupy

    major, minor = cupy.cuda.nvrtc.getVersion()[:2]
    if kind == "ptx" and driver_version() < major * 1000 + minor * 10:
        pytest.skip("the driver is older than NVRTC, and cannot read its PTX")
    names = [f"sm_{c}" for c in gpu.target.gpus.capabilities] if kind == "cubin" else "sm_75"
    norm = parse("g (float[N,768] x) => (float[N,768] y) { t = Tanh(x) y = Softmax(t) }")
    for model in (block(), norm):
        fused = only_for("cuda", model)
        options = options_with(compiled(fused, cuda=names))

        for device in range(cupy.cuda.runtime.getDeviceCount()):
            providers = [(CUDA, {"device_id": device}), CPU]
            assert ran(model, fused, options, providers)["Region"] == CUDA
        assert ran(model, fused, options) == {"Region": CPU}


def test_a_gpu_older_than_the_library_gets_an_error(gpu, compiled):
    if max(gpu.target.gpus.capabilities) >= 120:
        pytest.skip("needs a GPU older than sm_120")
    fused = as_one_region(block())
    options = options_with(compiled(fused, cuda="sm_120"))

    with pytest.raises(Exception, match="not compiled for this GPU"):
        ort.InferenceSession(fused.SerializeToString(), options, gpu.providers, enable_fallback=0)


@pytest.mark.parametrize(
    ("provider", "message"),
    [("cuda", "no CUDA kernels"), ("gpu", "cpu or cuda"), (CUDA, "cpu or cuda")],
)
def test_a_wrong_provider_entry_is_an_error(compiled, provider, message):
    library = compiled(as_one_region(block()), cpu="native")

    with pytest.raises(Exception, match=message):
        options_with(library, provider=provider)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cc": "no-such-compiler"}, "linking needs a C compiler.*no-such-compiler"),
        ({"cc": sys.executable}, "could not link"),
        ({"cpu": "pentium"}, "unknown CPU 'pentium'; choose from .*native"),
        ({"cuda": "h100"}, "unknown GPU 'h100'"),
        pytest.param({"cpu": "x86-64,armv8-a"}, "one architecture", marks=on_x86),
    ],
)
def test_a_refusal_says_why_and_keeps_the_old_library(tmp_path, keywords, message):
    (output := tmp_path / "lib.so").write_bytes(b"old")

    with pytest.raises(onnxfuse.OnnxFuseError, match=message):
        onnxfuse.compile(as_one_region(block()), output, **keywords)

    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_the_model_is_not_overwritten(tmp_path):
    onnx.save(as_one_region(block()), path := tmp_path / "model.onnx")

    with pytest.raises(onnxfuse.OutputError, match="is the model itself"):
        onnxfuse.compile(path, path)


def test_a_model_with_nothing_to_compile_is_told_what_to_do(compiled):
    edited = as_one_region(block())
    edited.functions[0].node[1].op_type = "Relu"

    for model, advice in [
        (block(), "run onnxfuse optimize first"),
        (only_for("cuda", block()), "add --cuda"),
        (edited, "changed after fusing"),
    ]:
        with pytest.raises(onnxfuse.ModelError, match=advice):
            compiled(model)


def test_python_ops_are_named(compiled):
    fused = as_one_region(block())
    fused.graph.node.append(onnx.helper.make_node("Mine", ["y"], ["z"], domain="com.example"))
    fused.graph.output[0].name = "z"
    fused.opset_import.append(onnx.helper.make_opsetid("com.example", 1))

    with pytest.warns(UserWarning, match="com.example::Mine.*written in Python"):
        compiled(fused)
