"""Kernels and the host function, on graphs that are made one region without asking the planner."""

from dataclasses import astuple

import numpy as np
import pytest
from direct import body_of, compiled
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support import as_one_region, assert_close, normal, parse, truth

from onnxfuse.custom_ops.native.machine import Processor, this_processor
from onnxfuse.custom_ops.target import Target
from onnxfuse.runtime import providers


def ints(*items):
    return np.array(items, np.int64)


def region(body, inputs, outputs="y", dtype="float", opset=18, **constants):
    """A graph whose shapes are all left open."""

    def declare(names):
        return ", ".join(name if " " in name else f"{dtype}[] {name}" for name in names.split(", "))

    return parse(f"g ({declare(inputs)}) => ({declare(outputs)}) {{ {body} }}", opset, **constants)


def check(runner, model, *cases, dtype=np.float32):
    """Runs one loaded model on each case: a shape or an array for each input."""
    names = [value.name for value in model.graph.input]
    feeds = [
        {
            name: normal(*given, dtype=dtype, seed=seed) if isinstance(given, tuple) else given
            for seed, (name, given) in enumerate(zip(names, case, strict=True))
        }
        for case in cases
    ]
    runner.check(model, as_one_region(model), *feeds)


CHAIN = "t = Add(x, b) \n a = Tanh(t) \n y = Add(a, r)"
BROADCASTS = [
    ((2, 8, 12, 12), (8, 1, 1), (2, 8, 12, 12)),
    ((2, 8, 7, 7), (8, 1, 1), (2, 8, 7, 7)),
    ((3, 257), (257,), (3, 257)),
    ((700, 3), (3,), (700, 1)),
    ((40, 9, 2), (9, 1), (2,)),
    ((96, 1), (3, 1, 64), (96, 1)),
    ((70001,), (), (70001,)),
    ((), (), ()),
    ((0, 5), (5,), (1, 1, 1)),
    ((2, 3, 4, 5, 6, 7, 5), (2, 1, 4, 1, 6, 1, 5), (3, 1, 5, 1, 7, 1)),
    ((2,) * 12, (2, 1) * 6, (1, 2) * 6),
]


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("float16", "f2"), ("double", "f8")])
def test_one_kernel_serves_every_broadcast(runner, name, dtype):
    check(runner, region(CHAIN, "x, b, r", dtype=name), *BROADCASTS, dtype=dtype)


def test_outputs_may_differ_in_shape(runner):
    model = region("t = Neg(x) \n y = Add(t, a) \n z = Mul(t, b)", "x, a, b", "y, t, z")

    check(runner, model, [(5, 4)] * 3, [(5, 1), (3,), (4,)], [(5, 1), (0,), (2, 1, 1)])


def test_types_of_every_width_share_a_kernel(runner):
    body = """
        wide = Cast<to=11>(x)
        more = Greater(wide, limit)
        y = Where(more, small, other)
        z = And(more, mask)
    """
    inputs = "x, double[] limit, uint8[] small, uint8[] other, bool[] mask"
    model = region(body, inputs, "uint8[] y, bool[] z")
    cases = [
        [
            (5, n),
            normal(n, dtype="f8"),
            np.arange(n, dtype="u1"),
            np.full((5, 1), 200, "u1"),
            normal(5, n) > 0,
        ]
        for n in (64, 37, 2)
    ]

    check(runner, model, *cases)


def test_operands_that_do_not_broadcast_name_the_node_and_shapes(runner):
    session = runner.session(as_one_region(region(CHAIN, "x, b, r")))

    with pytest.raises(Exception, match=r"'region': .* not broadcast; .* \[2,3\], \[4\], \[\]"):
        session.run(None, {"x": normal(2, 3), "b": normal(4), "r": normal()})
    assert session.run(None, {"x": normal(2, 3), "b": normal(3), "r": normal()})[0].shape == (2, 3)


def test_a_scalar_of_another_size_fails_the_run(runner):
    session = runner.session(as_one_region(region(CHAIN, "x, b, r"), scalars=["b"]))

    with pytest.raises(Exception, match="fused as a scalar"):
        session.run(None, {"x": normal(0), "b": normal(0), "r": normal()})


def test_rotary_embedding(runner):
    body = """
        heads = Reshape(x, split)
        q = Transpose<perm=[0,2,1,3]>(heads)
        low = Slice(q, zero, half, last)
        high = Slice(q, half, end, last)
        minus = Neg(high)
        turned = Concat<axis=-1>(minus, low)
        a = Mul(q, cos)
        b = Mul(turned, sin)
        y = Add(a, b)
    """
    bounds = {"zero": ints(0), "end": ints(2**63 - 1), "last": ints(-1)}
    model = region(body, "x, cos, sin, int64[] split, int64[] half", **bounds)

    check(
        runner,
        model,
        [(2, 9, 192), (9, 64), (9, 64), ints(0, 0, -1, 64), ints(32)],
        [(1, 5, 18), (5, 6), (1, 1, 5, 6), ints(1, 5, 3, 6), ints(3)],
        [(1, 5, 18), (5, 6), (6,), ints(1, 5, 3, 6), ints(0)],
    )


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("float16", "f2")])
def test_transposes_on_either_side(runner, name, dtype):
    body = "t = Transpose<perm=[0,2,1]>(x) \n s = Add(t, r) \n y = Transpose<perm=[2,1,0]>(s)"
    model = region(body, "x, r", "y, s", name)
    shapes = [(2, 64, 96), (3, 37, 40), (2, 40, 37), (1, 70, 33), (4, 3, 5)]

    check(runner, model, *[[(a, b, c), (a, c, b)] for a, b, c in shapes], dtype=dtype)


def test_reshapes_that_do_not_factor(runner):
    body = "t = Transpose(x) u = Reshape(t, shape) v = Add(u, b) w = Transpose(v) y = Neg(w)"
    model = region(body, "x, int64[] shape, b")

    check(
        runner,
        model,
        [(4, 6), ints(4, 6), (6,)],
        [(5, 7, 3), ints(7, -1), (7, 1)],
        [(0, 6), ints(-1, 3), (3,)],
    )


def test_slices_keep_their_meaning(runner):
    body = "t = Neg(x) \n s = Slice(t, starts, ends, axes, steps) \n y = Add(s, b)"
    model = region(body, "x, int64[] starts, int64[] ends, int64[] axes, int64[] steps, b")
    bounds = [
        ([1], [7], [0], [2]),
        ([-1, 100], [-(2**63), 2], [1, 0], [-1, -3]),
        ([5], [2], [-1], [1]),
        ([-100, 3], [100, -1], [0, 1], [5, 3]),
        ([4], [2**63 - 1], [1], [-1]),
    ]

    check(runner, model, *[[(9, 20), *(ints(*items) for items in given), ()] for given in bounds])


def test_split_gate_and_concat(runner):
    body = """
        t = Add(x, b)
        value, gate = Split<axis=-1, num_outputs=2>(t)
        open = Sigmoid(gate)
        gated = Mul(value, open)
        y = Concat<axis=0>(past, gated)
    """
    model = region(body, "x, b, past")

    check(runner, model, [(6, 64), (64,), (6, 32)], [(3, 10), (10,), (7, 5)], [(3, 10), (), (0, 5)])


@pytest.mark.parametrize("last", ["Identity(u)", "Add(u, x)"])
def test_a_transpose_there_and_back(runner, last):
    body = f"t = Transpose(x)  a = Add(t, b)  u = Transpose(a)  y = {last}"
    shapes = [((40, 64), (40,)), ((300, 17), (17, 1)), ((33, 5, 48), (48, 5, 33)), ((50, 3), ())]

    check(runner, region(body, "x, b"), *shapes)


def test_pad_crops_and_fills(runner):
    model = region(
        "t = Exp(x) \n p = Pad(t, pads, fill) \n y = Add(p, b)",
        "x, int64[] pads, b",
        fill=np.float32(7),
    )
    amounts = [(0, 1, 1, 0, 1, 1), (1, 0, -2, 0, 3, 4), (0,) * 6, (0, -1, 8, 2, -1, 8)]

    check(runner, model, *[[(2, 5, 16), ints(*pads), ()] for pads in amounts])


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_pad_repeats_elements(runner, mode):
    body = f"""t = Add(x, b)  u = Transpose<perm = [1, 0, 2]>(t)
        p = Pad<mode = "{mode}">(u, pads)  y = Slice(p, start, end, axis, step)"""
    bounds = {"start": ints(-1), "end": ints(0), "axis": ints(2), "step": ints(-2)}
    session = runner.session(as_one_region(region(body, "x, b, int64[] pads", opset=19, **bounds)))
    random = np.random.default_rng(0)

    for shape in [(5, 3, 40), (1, 4, 2), (2, 1, 1), (3, 70, 33)] * 12:
        pads = random.choice([0, 0, 1, 2, 7, -1], (2, 3))
        x, b = normal(*shape), normal(shape[-1], seed=1)
        kept = (x + b).transpose(1, 0, 2)[
            tuple(slice(int(i < 0), -1 if j < 0 else None) for i, j in pads.T)
        ]
        if kept.size:
            expected = np.pad(kept, pads.T.clip(0), mode)[..., :0:-2]
            (y,) = session.run(None, {"x": x, "b": b, "pads": pads.ravel()})
            np.testing.assert_array_equal(y, expected)
    assert "Region" in session.regions
    with pytest.raises(InvalidArgument, match="do not fit"):
        session.run(None, {"x": normal(2, 2, 2), "b": normal(2), "pads": ints(-2, 0, 0, 1, 0, 0)})


def test_gather_expand_and_squeezes(runner):
    body = """
        picked = Gather<axis=1>(x, indices)
        flat = Flatten<axis=1>(picked)
        tall = Unsqueeze(flat, one)
        wide = Expand(tall, shape)
        first = Gather<axis=1>(wide, zero)
        y = Mul(wide, wide)
        z = Neg(first)
    """
    constants = {
        "indices": ints(0, 2, 4, -1, -2, 0).reshape(2, 3),
        "one": ints(1),
        "zero": np.int64(0),
    }
    model = region(body, "x, int64[] shape", "y, z", **constants)

    check(runner, model, [(3, 5, 4), ints(1, 3, 1)], [(1, 9), ints(2, 1, 6)])
    with pytest.raises(Exception, match="do not fit"):
        runner.session(as_one_region(model)).run(None, {"x": normal(3, 4), "shape": ints(1)})


ROWS = [(5, 384), (3, 2, 197), (70, 3), (2, 1), (2, 9000), (1, 70001), (0, 8)]


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("float16", "f2")])
def test_bias_residual_and_layer_norm(runner, name, dtype):
    body = "t = Add(x, b) \n s = Add(t, r) \n y = LayerNormalization(s, g, h)"
    model = region(body, "x, b, r, g, h", "y, s", name)
    cases = [[shape, shape[-1:], shape, shape[-1:], shape[-1:]] for shape in ROWS]
    if dtype == "f2":  # ONNX Runtime rounds the sum before it normalises, so keep that exact
        cases = [
            [np.round(normal(*s, seed=n) * 8).astype(dtype) for n, s in enumerate(c[:3])] + c[3:]
            for c in cases
        ]

    check(runner, model, *cases, dtype=dtype)


def test_scale_mask_and_softmax(runner):
    model = region(
        "t = Mul(x, scale) \n m = Add(t, mask) \n y = Softmax(m)", "x, mask", scale=np.float32(0.3)
    )
    masked = np.where(normal(2, 1, 1, 19) > 0, -np.inf, 0).astype("f4")

    check(
        runner,
        model,
        *[[shape, shape[-1:]] for shape in ROWS],
        [(2, 3, 4, 19), masked],
        [(4, 1), (4, 8)],
    )


@pytest.mark.parametrize("op", ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare"])
def test_reductions(runner, op):
    body = f"t = Mul(x, w) \n r = Reduce{op}<keepdims=0>(t, axes) \n y = Identity(t)"
    model = region(body, "x, w", "r, y", axes=ints(-2, -1))
    shapes = [((4, 5, 6), (5, 1)), ((3, 2, 64), (3, 1, 64)), ((2, 1, 1), (7, 9)), ((2, 0, 3), ())]

    check(runner, model, *shapes)


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("double", "f8")])
def test_an_extreme_sees_nan_and_the_sign_of_zero_anywhere_in_a_row(runner, name, dtype):
    body = "y = ReduceMax(x, last)  n = Neg(x)  least = ReduceMin(n, last)"
    model = as_one_region(region(body, "x", "y, least", name, last=[-1]))
    for length in (5, 70):
        for special, rest in ((np.nan, np.inf), (0.0, -0.0)):
            x = np.where(np.eye(length), special, rest).astype(dtype)
            most, least = runner.run(model, {"x": x})
            assert {str(value) for value in (*most.flat, *(-least).flat)} == {str(special)}


def test_a_sum_counts_a_broadcast_element_once(runner):
    model = region(
        "t = Add(x, w) \n r = ReduceSum(x, axes) \n y = Mul(t, r)", "x, w", axes=ints(-1)
    )

    check(runner, model, [(5, 1), (8,)], [(5, 8), (2, 1, 1)])


@pytest.mark.parametrize("norm", ["InstanceNormalization", "GroupNormalization<num_groups=2>"])
def test_channel_norms_with_an_activation(runner, norm):
    model = region(f"n = {norm}(x, g, h) \n y = Relu(n)", "x, g, h", opset=21)

    check(runner, model, [(2, 6, 8, 8), (6,), (6,)], [(1, 4, 37), (4,), (4,)])


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("float16", "f2")])
@pytest.mark.parametrize("first", ["s = Add(x, c)", "a = Add(x, c) \n s = Softsign(a)"])
def test_a_group_s_channels_have_operands_of_their_own(runner, first, name, dtype):
    """With lengths around those of the vectors, and with or without a value kept between passes."""
    body = f"{first} \n n = GroupNormalization<num_groups=2>(s, g, h) \n y = Add(n, r)"
    model = region(body, "x, c, g, h, r", "y, s", name, opset=21)
    lengths = [1, 15, 16, 17, 32, 33, 100, 4099]
    cases = [[(2, 6, n), (6, 1), (6,), (6,), (2, 6, n)] for n in lengths]
    cases += [[(1, 4, 7, 9), (4, 1, 1), (4,), (4,), other] for other in [(9,), (7, 9), (4, 7, 1)]]

    check(runner, model, *cases, dtype=dtype)


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("float16", "f2"), ("double", "f8")])
def test_an_operand_may_repeat_along_part_of_a_reduced_row(runner, name, dtype):
    body = "t = Where(kept, x, c) \n y = ReduceMax<keepdims=0>(t, axes)"
    model = region(body, "bool[] kept, x, c", "y, t", name, axes=ints(1, 2))
    kept = np.array([[True], [False], [False], [True], [False]])
    cases = [[kept, (40, 5, length), (5, 1)] for length in (7, 8, 9, 17, 33, 63, 64, 65, 200)]

    check(runner, model, *cases, dtype=dtype)


def test_a_reduction_between_transposes(runner):
    model = region("t = Transpose(x) \n s = LogSoftmax(t) \n y = Transpose(s)", "x")

    check(runner, model, [(40, 6)], [(5, 3, 2)])


@pytest.mark.parametrize("length", [768, 300000])
def test_norms_stay_accurate_when_the_mean_dwarfs_the_spread(runner, length):
    model = region("y = LayerNormalization(x, g)", "x, g")
    x = normal(2, length) + 1000
    exact = (x - x.mean(-1, np.float64, keepdims=True)) / np.sqrt(
        x.var(-1, np.float64, keepdims=True) + 1e-5
    )
    feeds = {"x": x, "g": np.ones(length, "f4")}

    (first,), (second,) = runner.profile(as_one_region(model), feeds, feeds)[0]

    np.testing.assert_allclose(first, exact, atol=3e-4)
    np.testing.assert_array_equal(first, second)


def test_a_reduction_over_leading_axes_fails_instead_of_answering_wrongly(runner):
    model = region("y = ReduceSum(x, axes)", "x", axes=ints(1))
    session = runner.session(as_one_region(model))

    np.testing.assert_allclose(
        session.run(None, {"x": normal(2, 3)}), truth(model, {"x": normal(2, 3)}), 1e-5
    )
    with pytest.raises(Exception, match="fused for other axes"):
        session.run(None, {"x": normal(2, 3, 4)})


def test_strides_past_32_bits(runner):
    body = "s = Slice(x, zero, few, one) \n y = Neg(s) \n z = ReduceSum(y, one)"
    x = np.zeros((5, 1 << 27), "f4")  # never touched, so it takes no memory
    x[:, :8] = normal(5, 8)

    for outputs, text in (("y", body.rpartition("\n")[0]), ("y, z", body)):
        check(runner, region(text, "x", outputs, zero=ints(0), few=ints(8), one=ints(1)), [x])


class Widest(Processor):
    """This processor, with the kernels' vectors as wide as for AVX-512."""

    def has(self, feature):
        return feature == "avx512f" or super().has(feature)


def test_the_widest_vectors(cpu, monkeypatch):
    target = Target(processor=Widest(*astuple(this_processor())))
    monkeypatch.setattr(providers, "target_for", lambda _: target)

    test_one_kernel_serves_every_broadcast(cpu, "float16", "f2")
    test_one_kernel_serves_every_broadcast(cpu, "double", "f8")
    test_types_of_every_width_share_a_kernel(cpu)
    test_rotary_embedding(cpu)
    test_transposes_on_either_side(cpu, "float", "f4")
    test_scale_mask_and_softmax(cpu)
    test_reductions(cpu, "Max")


def test_a_plan_serves_only_its_own_shapes_and_bounds(runner):
    """There are more cases than slots, and they agree in all but one respect."""
    model = region("t = Slice(x, start, end)  y = Add(t, z)", "x, int64[1] start, int64[1] end, z")
    shapes = [((6, 4), (4,)), ((6, 4), (1,)), ((6,), (4, 1)), ((6, 1), (1, 4)), ((6, 4, 1), (4,))]
    cases = [(x, ints(n), ints(n + 2), z) for x, z in shapes for n in range(5)]
    check(runner, model, *cases, *cases[::-1])


def test_a_run_of_too_many_launches_to_remember(runner):
    """Against NumPy, because ONNX Runtime 1.24 cannot wrap a tensor more than once."""
    body = 't = Pad<mode = "wrap">(x, pads)  y = Neg(t)'
    model, x = region(body, "x", opset=19, pads=[0, 90, 9, 90]), normal(2, 3)
    outputs, _ = runner.profile(as_one_region(model), {"x": x}, {"x": x}, twice=True)
    np.testing.assert_array_equal(outputs, [[-np.pad(x, [(0, 9), (90, 90)], "wrap")]] * 2)


def test_a_failed_run_leaves_no_plan(runner):
    model = region("t = Add(x, z)  y = Neg(t)", "x, z")
    session, x = runner.session(as_one_region(model)), normal(2, 3)
    for _ in range(2):
        with pytest.raises(InvalidArgument, match="do not broadcast"):
            session.run(None, {"x": x, "z": normal(2)})
        np.testing.assert_array_equal(session.run(None, {"x": x, "z": x})[0], -2 * x)


@pytest.mark.parametrize("dtype", ["float", "float16", "double"])
def test_short_rows_side_by_side(cpu, dtype):
    """Lengths on both sides of each limit, and numbers of rows that fill no vector or tile."""
    body = "s = Mul(x, z)  y = Softmax(s)  top = ReduceMax(s, last)"
    model = region(body, "x, z", "y, top", dtype, last=[-1])
    cases = [
        [(3, rows, length), operand]
        for length in (1, 2, 3, 4, 7, 8, 9, 15, 31, 32, 33)
        for rows in (1, 5, 16, 613)
        for operand in ((length,), (rows, 1), (3, 1, 1), (1,), (3, rows, length))
    ]
    check(cpu, model, *cases, dtype={"float": "f4", "float16": "f2", "double": "f8"}[dtype])


@pytest.mark.parametrize("dtype", ["int8", "float16", "float", "int64"])
def test_small_transposes_and_short_rows_are_copied_exactly(cpu, dtype):
    body = "t = Transpose<perm = [0, 2, 1]>(x)  y = Abs(t)  a = Abs(x)  j = Concat<axis = 2>(a, x)"
    kind = "float32" if dtype == "float" else dtype
    sides = (*range(1, 10), 17, 32, 70)
    shapes = [(2, rows, length) for rows in sides for length in sides]
    cases = [[(normal(*shape) * 30).astype(kind)] for shape in shapes]
    check(cpu, region(body, "x", "y, j", dtype), *cases)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float", "int64"])
def test_a_region_that_only_moves_elements(runner, dtype):
    """A key-value cache grows, and its heads are repeated. The padding is no copy."""
    body = """c = Concat<axis = 1>(past, x)  u = Unsqueeze(c, first)  e = Expand(u, twice)
        t = Transpose<perm = [0, 1, 3, 2]>(e)  y = Pad(t, pads)"""
    constants = {"first": [0], "twice": [2, 1, 1, 1], "pads": [0, 0, 0, 1, 0, 0, 1, 0]}
    model = region(body, "past, x", "c, e, y", dtype, **constants)
    kind = "float32" if dtype == "float" else dtype
    cases = [
        [(normal(3, rows, width) * 30).astype("i1").astype(kind) for rows in (old, new)]
        for old, new in ((0, 3), (5, 1), (300, 40))
        for width in (1, 3, 8, 70)
    ]
    check(runner, model, *cases)


def test_a_copy_overwrites_an_input_last(cpu):
    kernel = compiled(
        body_of(region("y = Identity(b)  z = Identity(a)", "a, b", "y, z")), cpu.target
    )
    a, b, z = np.zeros(40, "f4"), np.ones(40, "f4"), np.empty(40, "f4")
    kernel([(array.ctypes.data, array) for array in (a, b, a, z)])
    assert (set(a), set(z)) == ({1}, {0})


def test_a_choice_or_a_rounding_is_no_copy(cpu):
    c, x, z = normal(9, 40, seed=2) > 0, normal(9, 40), normal(9, 40, seed=1)
    join = "y = Concat<axis = 0>(t, z)"
    for body, expected in {
        "y = Where(c, x, z)": np.where(c, x, z),
        f"h = Cast<to = 10>(x)  t = Cast<to = 1>(h)  {join}": np.vstack([x.astype("f2"), z]),
        f"t = Cast<to = 1>(c)  {join}": np.vstack([c, z]),
    }.items():
        model = as_one_region(region(body, "bool[] c, x, z"))
        np.testing.assert_array_equal(cpu.run(model, {"c": c, "x": x, "z": z}), [expected])


@pytest.mark.parametrize("last", ["Neg", "Softmax"])
def test_rows_of_every_length_may_be_overwritten(cpu, last):
    """A row's last vector overlaps the one before, whose results are then in its inputs' place."""
    model = region(f"t = Add(x, b)  y = {last}(t)", "x, b")
    kernel = compiled(body_of(model), cpu.target)
    for length in (*range(1, 131), 2049, 16385):
        x, b = normal(3, length), normal(length)
        expected = truth(model, {"x": x, "b": b})
        kernel([(array.ctypes.data, array) for array in (x, b, x)])
        assert_close([x], expected)


@pytest.mark.parametrize("length", [2, 5, 15, 31, 100])
def test_a_row_gives_the_same_bits_in_any_batch(cpu, length):
    model = region("y = Softmax(x)  total = ReduceSum(x, last)", "x", "y, total", last=[-1])
    session, x = cpu.session(as_one_region(model)), normal(70, length)
    singly = zip(*(session.run(None, {"x": row[None]}) for row in x), strict=True)
    assert session.regions
    np.testing.assert_equal(list(map(np.concatenate, singly)), session.run(None, {"x": x}))
