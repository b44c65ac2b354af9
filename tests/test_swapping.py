"""A session that gives attention to ONNX Runtime's op as it loads."""

import numpy as np
import onnxruntime as ort
import pytest
from blocks import fuse
from support import assert_close, normal, parse, random_feeds, truth

from onnxfuse.custom_ops.body import CUDA
from onnxfuse.runtime import swapping
from onnxfuse.runtime.registration import functions_of


def attention(dtype=np.float32):
    text = """g (float[B,S,16] x, float[B,S,16] memory) => (float[] y) {
        a = Tanh(x)  q3 = Add(a, x)  k3 = Tanh(memory)
        q4 = Reshape(q3, split)  q = Transpose<perm = [0, 2, 1, 3]>(q4)
        k4 = Reshape(k3, split)  k = Transpose<perm = [0, 2, 3, 1]>(k4)
        v4 = Reshape(memory, split)  v = Transpose<perm = [0, 2, 1, 3]>(v4)
        m = MatMul(q, k)  p = Softmax<axis = 3>(m)
        o = MatMul(p, v)  t = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(t, join)
    }"""
    text = text.replace("float[", "float16[") if dtype == np.float16 else text
    return parse(text, split=[0, 0, 2, 8], join=[0, 0, 16])


@pytest.fixture(params=["cpu", "gpu"])
def swapper(request, monkeypatch):
    """A runner that swaps. The op has a kernel for the CPU too, which refuses the same shapes."""
    swap_for = swapping.swap_for
    monkeypatch.setattr(swapping, "swap_for", lambda functions, _: swap_for(functions, CUDA))
    return request.getfixturevalue(request.param)


def test_the_op_runs_in_the_place_of_the_body(swapper):
    model = attention()

    ran = swapper.check(model, fuse(model), B=2, S=5)

    assert "MultiHeadAttention" in ran and "MatMul" not in ran


@pytest.mark.parametrize("name", ["x", "memory"])
def test_inputs_that_the_op_refuses_run_on_the_body(swapper, name):
    model = attention()
    usual = random_feeds(model, B=3, S=5)
    usual[name][1:] = usual[name][:1]
    odd, expected = usual | {name: usual[name][:1]}, truth(model, usual)
    options = ort.SessionOptions()
    options.enable_mem_reuse = False  # which takes dimensions of one name to be equal
    session = swapper.session(fuse(model), options, cuda_graphs=True)

    for feeds in (usual, odd) * 4:
        assert_close(session.run(None, feeds), expected)
    values = {key: ort.OrtValue.ortvalue_from_numpy(array) for key, array in odd.items()}
    (result,) = session.run_with_ort_values(None, values)
    assert_close([result.numpy()], expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("batch", "length"), [(65536, 3), (65536, 16), (0, 16), (2, 0)])
def test_batches_that_no_grid_of_the_op_holds(gpu, dtype, batch, length):
    model = attention(dtype)
    feeds = random_feeds(model, B=batch, S=length)

    assert_close(gpu.session(fuse(model)).run(None, feeds), truth(model, feeds))


def test_only_the_op_s_own_failure_loads_the_model_again(swapper):
    model = attention()
    session, feeds = swapper.session(fuse(model)), random_feeds(model, B=3, S=5)

    with pytest.raises(Exception, match="Unexpected input data type"):
        session.run(None, feeds | {"x": feeds["x"].astype(float)})
    assert not session._unswapped.cache_info().currsize
    with pytest.raises(Exception, match="broadcast"):
        session.run(None, feeds | {"x": normal(2, 5, 16)})


@pytest.mark.parametrize("ort_ops", [False, True])
def test_a_file_that_holds_the_op_is_not_rewritten(ort_ops):
    swap = swapping.swap_for(functions_of(fuse(attention(), ort_ops=ort_ops)), CUDA)

    assert swap.has_ort_op and bool(swap.functions) != ort_ops


@pytest.mark.parametrize("ort_ops", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_short_sequence_gets_the_fused_kernel(gpu, monkeypatch, capfd, dtype, ort_ops):
    monkeypatch.setenv("ORT_ENABLE_ATTENTION_KERNEL_DEBUG_INFO", "1")
    model = attention(dtype)

    gpu.check(model, fuse(model, ort_ops=ort_ops), B=2, S=16)

    kernel = "FLASH" if dtype == np.float16 else "EFFICIENT"
    assert f"SdpaKernel={kernel}_ATTENTION" in capfd.readouterr().out
