"""A session that gives attention to ONNX Runtime's op as it loads."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from blocks import fuse
from support import assert_close, normal, parse, random_feeds, truth

import onnxfuse
from onnxfuse.custom_ops.body import CUDA
from onnxfuse.runtime import swapping
from onnxfuse.runtime.registration import functions_of


def attention(dtype=np.float32, seed=0):
    text = """g (float[B,S,16] x, float[B,T,16] memory) => (float[] y) {
        a = Tanh(x)  q3 = Add(a, x)  k3 = MatMul(memory, w)
        q4 = Reshape(q3, split)  q = Transpose<perm = [0, 2, 1, 3]>(q4)
        k4 = Reshape(k3, split)  k = Transpose<perm = [0, 2, 3, 1]>(k4)
        v4 = Reshape(memory, split)  v = Transpose<perm = [0, 2, 1, 3]>(v4)
        m = MatMul(q, k)  p = Softmax<axis = 3>(m)
        o = MatMul(p, v)  t = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(t, join)
    }"""
    text = text.replace("float[", "float16[") if dtype == np.float16 else text
    w = (normal(16, 16, seed=seed) / 4).astype(dtype)
    return parse(text, w=w, split=[0, 0, 2, 8], join=[0, 0, 16])


@pytest.fixture(params=["cpu", "gpu"])
def swapper(request, monkeypatch):
    """A runner that swaps. The op has a kernel for the CPU too, which refuses the same shapes."""
    swap_for = swapping.swap_for
    monkeypatch.setattr(swapping, "swap_for", lambda functions, _: swap_for(functions, CUDA))
    return request.getfixturevalue(request.param)


def test_the_op_runs_in_the_place_of_the_body(swapper):
    model = attention()

    ran = swapper.check(model, fuse(model), B=2, S=5, T=4)

    assert "MultiHeadAttention" in ran and ran.count("MatMul") == 1


def refused(model):
    """One memory for all queries."""
    return random_feeds(model, B=3, S=5, T=4) | {"memory": normal(1, 4, 16)}


def without_reuse():
    """ONNX Runtime's reuse of memory takes dimensions of one name to be equal."""
    options = ort.SessionOptions()
    options.enable_mem_reuse = False
    return options


def answer(model, feeds):
    return truth(model, feeds | {"memory": feeds["memory"].repeat(3, 0)})


def test_inputs_that_the_op_refuses_run_on_the_body(swapper):
    model = attention()
    usual, odd = random_feeds(model, B=3, S=5, T=4), refused(model)
    session = swapper.session(fuse(model), without_reuse(), cuda_graphs=True)

    for _ in range(4):
        assert_close(session.run(None, usual), truth(model, usual))
        assert_close(session.run(None, odd), answer(model, odd))
    values = {key: ort.OrtValue.ortvalue_from_numpy(array) for key, array in odd.items()}
    (result,) = session.run_with_ort_values(None, values)
    assert_close([result.numpy()], answer(model, odd))


def test_queries_without_any_key_give_zeros(swapper):
    model = attention()
    session = swapper.session(fuse(model))

    (result,) = session.run(None, random_feeds(model, B=3, S=16, T=0))

    assert session._unswapped._session  # The op's kernel for CUDA would give NaN.
    assert result.shape == (3, 16, 16) and not result.any()


def test_the_body_is_loaded_as_the_session_was(swapper, tmp_path, monkeypatch):
    def scaling(factor):
        return onnxfuse.custom_op("com.example", "Scale")(lambda x: x * factor)

    model, options = attention(), without_reuse()
    feeds, scaled = refused(model), fuse(model)
    scaled.opset_import.add(domain="com.example", version=1)
    scaled.graph.node.add(domain="com.example", op_type="Scale", input=["y"], output=["z"])
    scaled.graph.output[0].name = "z"
    onnx.save(scaled, tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    session = swapper.session("model.onnx", options, custom_ops=[scaling(2)])

    swapper.session("model.onnx", options, custom_ops=[scaling(3)])
    other = ort.OrtValue.ortvalue_from_numpy(np.eye(16, dtype=np.float32))
    options.add_initializer("w", other)
    monkeypatch.chdir(tmp_path.parent)

    assert_close(session.run(None, feeds), [answer(model, feeds)[0] * 2])


@pytest.mark.parametrize("cause", ["has changed", "No such file", "external weights"])
def test_the_body_never_runs_on_other_weights(swapper, tmp_path, cause):
    model, path = attention(), tmp_path / "model.onnx"
    onnx.save(fuse(model), path, save_as_external_data=cause == "external weights")
    session = swapper.session(path, without_reuse())
    if cause == "has changed":
        onnx.save(fuse(attention(seed=1)), tmp_path / "new.onnx")
        (tmp_path / "new.onnx").replace(path)
    elif cause == "No such file":
        path.unlink()

    with pytest.raises(Exception, match=f"(?s)MultiHeadAttention.*{cause}.*--skip attention"):
        session.run(None, refused(model))


@pytest.mark.parametrize("is_file", [False, True])
def test_the_word_location_is_not_taken_for_external_weights(swapper, tmp_path, is_file):
    model, path = attention(), tmp_path / "model.onnx"
    fused, feeds = fuse(model), refused(model)
    fused.metadata_props.add(key="location", value="warehouse")
    onnx.save(fused, path)

    session = swapper.session(path if is_file else path.read_bytes(), without_reuse())

    assert_close(session.run(None, feeds), answer(model, feeds))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("batch", "length"), [(65536, 3), (65536, 16), (0, 16), (2, 0)])
def test_batches_that_no_grid_of_the_op_holds(gpu, dtype, batch, length):
    model = attention(dtype)
    feeds = random_feeds(model, B=batch, S=length, T=length)

    assert_close(gpu.session(fuse(model)).run(None, feeds), truth(model, feeds))


def test_only_the_op_s_own_failure_loads_the_model_again(swapper):
    model = attention()
    session, feeds = swapper.session(fuse(model)), random_feeds(model, B=3, S=5, T=4)

    with pytest.raises(Exception, match="Unexpected input data type"):
        session.run(None, feeds | {"x": feeds["x"].astype(float)})
    assert not session._unswapped._session
    with pytest.raises(Exception, match="broadcast"):
        session.run(None, feeds | {"x": normal(2, 5, 16)})


@pytest.mark.parametrize("ort_ops", [False, True])
def test_a_file_that_holds_the_op_is_not_rewritten(ort_ops):
    swap = swapping.swap_for(functions_of(fuse(attention(), ort_ops=ort_ops)), CUDA)

    assert swap.has_ort_op and bool(swap.functions) != ort_ops


@pytest.mark.parametrize("ort_ops", [False, True])
@pytest.mark.parametrize(
    "own_op",
    ["MultiHeadAttention<num_heads = 2>(y, y, y)", "RotaryEmbedding<num_heads = 2>(y, y, y, y)"],
)
def test_the_kernels_of_a_model_s_own_attention_ops_are_not_chosen(own_op, ort_ops):
    model = attention()
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.node.append(onnx.parser.parse_node(f"z = com.microsoft.{own_op}"))
    model.graph.output[0].name = "z"
    saved = fuse(model, ort_ops=ort_ops).SerializeToString()

    assert swapping.has_other_attention(saved, functions_of(saved)) == ("Attention" in own_op)


@pytest.mark.parametrize("ort_ops", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_short_sequence_gets_the_fused_kernel(gpu, monkeypatch, capfd, dtype, ort_ops):
    monkeypatch.setenv("ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO", "1")
    model = attention(dtype)

    gpu.check(model, fuse(model, ort_ops=ort_ops), B=2, S=16, T=16)

    kernel = "FLASH" if dtype == np.float16 else "EFFICIENT"
    assert f"SdpaKernel={kernel}_ATTENTION" in capfd.readouterr().out
