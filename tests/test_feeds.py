import numpy as np
import pytest
from support import normal, parse, truth

from onnxfuse.errors import InputError
from onnxfuse.files.loading import load
from onnxfuse.measuring import feeds


def first(model, inputs=None, **shapes):
    return next(feeds.candidates(load(model), inputs, shapes))


def taking(inputs):
    return parse(f"g ({inputs}) => (float y) {{ y = Constant<value = float {{0}}>() }}")


def shapes(arrays):
    return {name: array.shape for name, array in arrays.items()}


def test_indices_stay_inside_their_table():
    model = parse(
        """g (int64[B,T] a, int32[B,T] b) => (float[B,T,4] y) {
            wide = Cast<to = 7>(b)
            quantized = DequantizeLinear(kinds, scale)
            p = Gather(words, a)
            q = Gather(quantized, wide)
            y = Add(p, q)
        }""",
        words=normal(50, 4),
        kinds=np.ones((2, 4), np.int8),
        scale=np.float32(1),
    )

    fed = first(model)

    assert 10 < fed["a"].max() < 50
    assert set(fed["b"].flat) == {0, 1}
    assert truth(model, fed)[0].shape == (1, 32, 4)


@pytest.mark.parametrize("axis", ["T", "total"])
def test_a_decoders_mask_and_positions_follow_its_cache(axis):
    model = taking(
        f"""int64[B,T] input_ids, int64[B,{axis}] attention_mask, int64[B,T] position_ids,
        float[B,2,P,4] past_key, bool[1] use_cache_branch"""
    )

    fed = first(model, input_ids=[2, 3])

    assert fed["past_key"].shape == (2, 2, 8, 4)
    assert fed["attention_mask"].tolist() == [[1] * 11] * 2
    assert fed["position_ids"].tolist() == [[8, 9, 10]] * 2
    assert fed["use_cache_branch"].tolist() == [True]


def test_lengths_match_the_sequence_and_scales_are_near_one():
    model = taking("int64[B,T] phonemes, int64[B] input_lengths, float[3] scales, int64 sr")

    fed = first(model, T=[5])

    assert fed["input_lengths"].tolist() == [5]
    assert np.all(abs(fed["scales"] - 1) <= 0.1)
    assert fed["sr"] == 16000


def test_channels_and_features_come_from_the_weights():
    model = parse(
        "g (float[N,C,H,W] x, float[N,F] v) => (y, z) { y = Conv(x, k) z = MatMul(v, w) }",
        k=normal(2, 5, 1, 1),
        w=normal(7, 2),
    )

    assert shapes(first(model)) == {"x": (1, 5, 224, 224), "v": (1, 7)}


def test_inputs_with_defaults_are_left_alone_and_values_repeat():
    model = parse("g (float[N,8] x, float[8] b) => (y) { y = Add(x, b) }", b=normal(8))

    assert list(first(model)) == ["x"]
    assert np.array_equal(first(model)["x"], first(model)["x"])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"z": [1]}, "fits none of the inputs"),
        ({"x": [1]}, r"shape \[1\], but the model takes \[N, 8\]"),
        ({"x": [1, 9]}, "but the model takes"),
        ({"x": [2**62, 8]}, "too large"),
    ],
)
def test_wrong_shapes_are_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        first(taking("float[N,8] x"), **given)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_text("text"), "not an .npz file"),
        (lambda path: np.savez(path, x=np.array([{}])), "not an .npz file"),
        (
            lambda path: np.savez(path, normal(1, 8)),
            r"has \['arr_0'\], but the model takes \['x'\]",
        ),
        (lambda path: np.savez(path, x=normal(1, 9)), r"'x' has the shape \[1, 9\]"),
        (lambda path: np.savez(path, x=np.zeros((1, 8))), "float64, but the model takes float32"),
    ],
)
def test_a_bad_npz_is_named_with_the_cause(tmp_path, write, cause):
    write(tmp_path / "in.npz")

    with pytest.raises(InputError, match=rf"in\.npz: .*{cause}"):
        first(taking("float[N,8] x"), tmp_path / "in.npz")
