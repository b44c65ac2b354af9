import numpy as np
import onnx_ir as ir
import pytest
from blocks import fuse
from support import assert_close, normal, op_types, parse, truth

import onnxfuse
from onnxfuse.patterns.cleanup import clean
from onnxfuse.patterns.facts import infer


def hann(length):
    return np.hanning(length + 1)[:-1].astype(np.float32)


def stft(operands="step, window, length", frame=20, x="float[B,S,1] x", after="", **more):
    result = "z" if after else "y"
    text = (
        f"g ({x}) => (float[] y) {{ {result} = STFT{more.pop('how', '')}(x, {operands}) {after} }}"
    )
    return parse(text, **{"step": 5, "window": hann(frame), "length": frame} | more)


@pytest.mark.parametrize("operands", ["step, window, length", "step, window", 'step, "", length'])
@pytest.mark.parametrize("frame", [16, 20, 33])
@pytest.mark.parametrize("how", ["", "<onesided = 0>"])
def test_a_product_gives_the_same_spectra(operands, frame, how):
    model = stft(operands, frame, how=how)
    fused = fuse(model)

    assert "STFT" not in op_types(fused) and "MatMul" in op_types(fused)
    for shape in [(1, frame), (3, frame + 4), (2, frame + 5), (2, 203)]:
        feeds = {"x": normal(*shape, 1)}
        assert_close(truth(fused, feeds), truth(model, feeds))
    assert not clean(ir.from_proto(fused))


@pytest.mark.parametrize("x", ["float[B,S] x", "float[2,203] x"])
def test_what_follows_is_fused(runner, x):
    after = "a = Mul(z, z)  b = Add(a, one)  y = Log(b)"
    model = stft(x=x, after=after, one=np.float32(1))
    assert "STFT" not in runner.check(model, fuse(model), B=2, S=203)


def test_the_sign_that_decides_a_phase_is_kept():
    """The first bin's imaginary part is zero in theory, and atan2 jumps from -pi to pi there."""
    model, feeds = stft(), {"x": normal(1, 20000, 1) * np.float32(0.01) - 1}
    got, wanted = (truth(m, feeds)[0][0, :, 0, 1] for m in (fuse(model), model))

    assert np.mean(np.sign(got) == np.sign(wanted)) > 0.95
    assert np.mean(wanted != 0) > 0.95


def test_tf32_cannot_round_the_product():
    model = onnxfuse.optimize(stft()).model
    (product,) = (node for node in model.graph if node.op_type == "MatMul")
    assert infer(model).dtype(product.outputs[0]) == ir.DataType.DOUBLE


def test_verify_takes_a_phase_from_the_originals_spectra():
    after = "a = Sign(z)  b = Mul(a, z)  y = Add(a, b)"
    model, feeds = stft(after=after), {"x": normal(1, 2000, 1)}
    result = onnxfuse.verify(model, fuse(model), inputs=feeds, provider="cpu")
    assert result.regions and not result.divergence


def test_verify_finds_a_wrong_matrix():
    model = stft()
    fused = fuse(stft(window=hann(20) * np.float32(1.01)))
    assert onnxfuse.verify(model, fused, shapes={"x": [1, 200, 1]}).divergence.value == "y"


@pytest.mark.parametrize(
    "model",
    [
        stft(x="float[B,S,2] x", how="<onesided = 0>"),
        stft(x="float[B,S,C] x"),
        stft("step, given", x="float[B,S,1] x, float[20] given"),
        stft("given, window", x="float[B,S,1] x, int64 given"),
        stft(length=21),
        stft(step=0),
        stft(frame=400),
    ],
)
def test_other_transforms_stay(model):
    assert op_types(fuse(model)) == ["STFT"]


def test_a_transform_in_a_branch_stays():
    branches = """then_branch = a () => (float[] t) { t = STFT(x, step, window) },
        else_branch = b () => (float[] e) { e = Neg(x) }"""
    text = f"g (float[B,S,1] x, bool c) => (float[] y) {{ y = If<{branches}>(c) }}"
    assert not onnxfuse.optimize(parse(text, step=5, window=hann(20))).report.cleanup


@pytest.mark.parametrize(("frame", "is_product"), [(100, True), (128, False), (200, False)])
def test_a_long_frame_must_be_slow_and_add_little_to_the_weights(frame, is_product):
    table = np.zeros((2 << 20, 1), np.float32)
    model = stft(frame=frame, after="i = Cast<to = 7>(z)  y = Gather(table, i)", table=table)
    report = onnxfuse.optimize(model, check=False).report
    assert ("STFT made a product" in report.cleanup) == is_product
