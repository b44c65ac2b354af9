import ml_dtypes
import numpy as np
import pytest

from onnxfuse.measuring.comparing import compare

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "agree"),
    [
        ([NAN, INF, -0.0, 1 + 1e-6], [NAN, INF, 0.0, 1], np.float32, True),
        ([1 + 1e-4], [1], np.float32, False),
        ([1.001], [1], np.float16, True),
        ([1.008, NAN], [1, NAN], ml_dtypes.bfloat16, True),
        ([1 + 1e-9], [1], np.float64, False),
        ([NAN], [1], np.float32, False),
        ([1], [NAN], np.float32, False),
        ([INF], [-INF], np.float32, False),
        ([3e38], [INF], np.float32, False),
        (2**60 + 1, 2**60, np.int64, False),
        ([-128], [127], np.int8, False),
        ([True], [False], bool, False),
        (["a"], ["b"], object, False),
        ([], [], np.float32, True),
    ],
)
def test_agreement(actual, expected, dtype, agree):
    found = compare(np.array(actual, dtype), np.array(expected, dtype))

    assert (found.problem is None) == agree


def test_the_problem_points_at_the_worst_element():
    found = compare(np.float32([[1, 2.5], [7, 4]]), np.float32([[1, 2], [3, 4]]))

    assert found.problem == "differs in 2 of 4 elements: at [1, 0] it is 7.0, not 3.0"
    assert found.error == 4


def test_shapes_and_types_must_match():
    assert "shape [1], not [2]" in compare(np.zeros(1), np.zeros(2)).problem
    assert "float32, not float64" in compare(np.zeros(1, np.float32), np.zeros(1)).problem


def test_the_allowance_may_differ_by_element():
    actual, expected = np.float32([1, 1]), np.float32([0, 1])

    assert compare(actual, expected, atol=[1, 0]).problem is None
    assert compare(actual, expected, atol=[0, 1]).problem
