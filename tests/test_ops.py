"""The array functions, on arrays that lie awkwardly and on wrong calls."""

import math
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from devices import device as device
from support import assert_close, normal

from onnxfuse import ops

X = normal(4, 6, 70)
INT8 = np.ones(3, np.int8)


class Foreign:
    """An array of another library, known only by DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.transpose(2, 0, 1),
    "reversed": lambda a: a[::-1, :, ::-1],
    "stepped": lambda a: a[:, ::2, 1::3],
    "offset": lambda a: a.reshape(-1)[1:],
    "empty": lambda a: a[:, :0],
    "rank 0": lambda a: a[1, 2, 3, ...],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_read_and_written_in_place(device, view):
    expected, residual = X.copy(), normal(*X.shape, seed=1)
    view(expected)[...] = np.maximum(view(X), 0) + view(residual)
    x = device.put(X)
    ops.activation_add(view(x), view(device.put(residual)), out=view(x))
    assert_close([device.get(x)], [expected])


@pytest.mark.parametrize("length", [1, 7, 33, 1000, 70001])
def test_each_element_is_updated_once(device, length):
    x = device.put(np.arange(length, dtype=np.float32))
    ops.add(x, 1, out=x)
    np.testing.assert_array_equal(device.get(x), np.arange(length) + 1)


@pytest.mark.parametrize(
    "operands",
    [
        lambda a: (a[:-1], a[:-1], a[1:]),
        lambda a: (a[1:], a[:-1], a[:-1]),
        lambda a: (a, a[::-1], a),
        lambda a: (a, a.T, a),
        lambda a: (a, a[0], a),
        lambda a: (a, a[:1, :1], a),
    ],
    ids=["ahead", "behind", "reversed", "transposed", "row", "element"],
)
def test_overlap_gives_the_result_of_reading_everything_first(device, operands):
    expected = normal(70, 70)
    actual = device.put(expected)
    x, y, out = operands(expected)
    out[...] = x + y
    x, y, out = operands(actual)
    ops.add(x, y, out=out)
    np.testing.assert_array_equal(device.get(actual), expected)


def test_elements_may_lie_at_any_byte(device):
    x = normal(100)
    memory = device.put(np.frombuffer(b"\0" + x.tobytes(), np.uint8))
    misaligned = memory[1:].view(np.float32)
    ops.multiply(misaligned, 2, out=misaligned)
    assert device.get(memory).tobytes() == b"\0" + (2 * x).tobytes()


def test_a_field_of_packed_records_is_an_array():
    records = np.zeros(50, [("tag", "u1"), ("value", "f4")])
    records["value"] = normal(50)
    ops.activation(records["value"], "abs", out=records["value"])
    np.testing.assert_array_equal(records["value"], abs(normal(50)))
    assert not records["tag"].any()


def test_dlpack_arrays_are_used_without_a_copy(device):
    x = device.put(X)
    out = Foreign(x)
    assert ops.activation(Foreign(x), out=out) is out
    np.testing.assert_array_equal(device.get(x), np.maximum(X, 0))


@pytest.mark.parametrize(
    ("shape", "axis", "lined_up"),
    [
        ((6,), 1, (6, 1)),
        ((70,), -1, (70,)),
        ((4,), 0, (4, 1, 1)),
        ((6, 70), 1, (6, 70)),
        ((), 1, ()),
    ],
)
def test_a_bias_lies_along_its_axis(device, shape, axis, lined_up):
    bias = normal(*shape)
    result = ops.bias_activation(device.put(X), device.put(bias), axis=axis)
    assert_close([device.get(result)], [np.maximum(X + bias.reshape(lined_up), 0)])


def test_either_operand_may_be_the_smaller_or_a_number(device):
    x, y = device.put(X), device.put(X[:, 0, 0])
    results = [ops.subtract(y, x, axis=0), ops.subtract(2, x), ops.subtract(x[:, :1], x[:1])]
    assert_close(list(map(device.get, results)), [X[:, :1, :1] - X, 2 - X, X[:, :1] - X[:1]])


def test_bfloat16_is_rounded_once():
    x = X.astype(ml_dtypes.bfloat16)
    ops.activation_add(x, x, "leaky_relu", slope=0.3, out=x)
    wide = X.astype(x.dtype).astype(np.float32)
    np.testing.assert_array_equal(x, (np.where(wide < 0, 0.3 * wide, wide) + wide).astype(x.dtype))


def test_gelu_erf_is_the_exact_gelu(device):
    expected = X / 2 * (1 + np.vectorize(math.erf)(X / math.sqrt(2)))
    assert_close([device.get(ops.activation(device.put(X), "gelu_erf"))], [expected.astype("f4")])


def test_integer_division_reports_zero_and_survives_overflow(device):
    x = device.put(np.int32([-(2**31), 7, -7]))
    quotient = ops.divide(x, device.put(np.int32([-1, -2, 2])))
    assert device.get(quotient).tolist() == [-(2**31), -3, -3]
    with pytest.raises(ZeroDivisionError, match="integer division by zero"):
        ops.divide(x, device.put(np.int32([1, 0, 1])), out=x)
    assert device.get(x).tolist() == [-(2**31), 7, -7]


def test_threads_may_call_at_once(device):
    def scale(factor):
        return device.get(ops.activation(x, "power", scale=factor % 3))

    x = device.put(X)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(scale, range(12))), [X * (n % 3) for n in range(12)])


def writable_broadcast():
    return np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), X.shape, (0, 0, 0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.activation(X, "rlu"), ValueError, "unknown activation 'rlu'.*relu"),
        (lambda: ops.activation(X, "tanh", slope=1), TypeError, "'slope'; it takes alpha, beta"),
        (lambda: ops.activation(INT8, "clamp"), TypeError, "needs floats"),
        (lambda: ops.activation(INT8, "sigmoid"), TypeError, "Sigmoid on int8"),
        (lambda: ops.activation(X.astype("c8")), TypeError, "complex64"),
        (lambda: ops.activation(X.astype(">f4")), TypeError, ">f4"),
        (lambda: ops.activation(X, out=X[0]), ValueError, r"out has the shape \(6, 70\)"),
        (lambda: ops.activation(X, out=X.astype("f8")), TypeError, "out is float64"),
        (lambda: ops.activation(X, out=[]), TypeError, "out must be an array"),
        (lambda: ops.activation(X, out=np.broadcast_to(X, X.shape)), ValueError, "read-only"),
        (lambda: ops.activation(X, out=writable_broadcast()), ValueError, "share memory"),
        (lambda: ops.bias_activation(X, X[0, 0]), ValueError, r"\(70, 1\) does not broadcast"),
        (lambda: ops.bias_activation(X, X[0, 0], axis=3), ValueError, "axis 3"),
        (lambda: ops.activation_add(X[0], X), ValueError, "does not broadcast"),
        (lambda: ops.add(X, X[:3]), ValueError, "cannot be broadcast"),
        (lambda: ops.add(X, X[0], axis=2), ValueError, "axis 2"),
        (lambda: ops.add(X, X.astype("f8")), TypeError, "float64.*float32"),
        (lambda: ops.add(INT8, 0.5), TypeError, "0.5 cannot be combined"),
        (lambda: ops.add(INT8, 300), OverflowError, "300"),
        (lambda: ops.subtract(X > 0, X > 0), TypeError, "Sub on bool"),
        (lambda: ops.quantized_add(X, X, (0, 0, 0)), TypeError, "int8 or int16"),
        (lambda: ops.quantized_add(INT8, INT8, (0, 0)), ValueError, "three integers"),
        (lambda: ops.quantized_add(INT8, INT8, (0, 0, 99)), ValueError, "-60 to 60"),
        (lambda: ops.quantized_add(INT8, INT8, (0, 0, 0), "prelu"), TypeError, "needs alpha"),
        (lambda: ops.quantized_add(INT8, INT8, (0, 0, 0), alpha=1), TypeError, "not take alpha"),
        (lambda: ops.quantized_add(INT8, INT8, (0, 0, 0), rounding="up"), ValueError, "floor"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_devices_do_not_mix(gpu):
    import cupy

    with pytest.raises(ValueError, match="the CPU and GPU 0"):
        ops.add(X, cupy.array(X))
    with pytest.raises(ValueError, match="GPU 0 and the CPU"):
        ops.activation(cupy.array(X), out=X.copy())


def test_kernels_go_to_the_current_stream(gpu):
    import cupy

    x, stream = cupy.array(X), cupy.cuda.Stream(non_blocking=True)
    ops.add(x, x)  # Compiling and loading cannot be captured.
    cupy.cuda.runtime.deviceSynchronize()
    with stream:
        stream.begin_capture()
        ops.add(x, x, out=x)
        graph = stream.end_capture()
        np.testing.assert_array_equal(x.get(), X)
        graph.launch(stream)
        np.testing.assert_array_equal(x.get(), X + X)
