"""Gathers whose indices only count."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shape_graphs import REFUSALS
from support import normal, op_types, parse, truth
from test_cleanup import cleaned

import onnxfuse

RANGES = """shape = Shape(x)  b = Gather(shape, i0)  own = Shape(mask)  s = Gather(own, i1)
    rows = Range(i0, b, i1)  columns = Range(i0, s, i1)
    down = Unsqueeze(rows, after)  across = Unsqueeze(columns, before)"""
GRID = """both = Max(down, across)  full = Shape(both)
    e0 = Expand(down, full)  p0 = Unsqueeze(e0, last)
    e1 = Expand(across, full)  p1 = Unsqueeze(e1, last)"""
SPELLINGS = {
    "coordinates": f"{GRID}  index = Concat<axis = -1>(p0, p1)  taken = GatherND(mask, index)",
    "flat": """starts = Mul(down, s)  index = Add(across, starts)  flat = Flatten<axis = 2>(mask)
        tall = Gather(flat, index)  taken = Squeeze(tall, last)""",
}
CONSTANTS = {"i0": 0, "i1": 1, "i2": 2, "after": [1, 2], "before": [0, 1], "last": [-1]}


def masked(body, x="B,1,S", mask="B,S", opset=18):
    text = f"""g (float[{x}] x, float[{mask}] mask) => (float[] y) {{
        {RANGES}  {body}  t = Tanh(taken)  y = Mul(t, x)
    }}"""
    return parse(text, opset, **CONSTANTS)


def feeds(batch, length, mask_batch=None):
    mask = normal(batch if mask_batch is None else mask_batch, length, seed=1)
    return {"x": normal(batch, 1, length), "mask": mask}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_mask_that_is_indexed_by_ranges_joins_its_region(runner, spelling):
    model = masked(SPELLINGS[spelling])

    fused = onnxfuse.optimize(model).model_proto

    sizes = [(3, 37), (1, 1), (2, 5, 4), (0, 5, 2)]
    assert len(runner.check(model, fused, *itertools.starmap(feeds, sizes))) == len(sizes)
    assert len(fused.graph.node) == 1


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_batch_of_one_that_is_fixed(spelling):
    model = masked(SPELLINGS[spelling], x="1,1,S", mask="1,S")

    result = cleaned(model)

    assert not {"Gather", "GatherND", "Range"} & set(op_types(result))
    np.testing.assert_array_equal(truth(result, feeds(1, 7)), truth(model, feeds(1, 7)))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_an_index_past_the_end_still_fails(cpu, spelling):
    model = masked(SPELLINGS[spelling])
    session = cpu.session(onnxfuse.optimize(model))

    with pytest.raises(REFUSALS):
        truth(model, feeds(3, 5, mask_batch=1))
    with pytest.raises(REFUSALS):
        session.run(None, feeds(3, 5, mask_batch=1))


@pytest.mark.parametrize(
    ("spelling", "old", "new"),
    [
        ("coordinates", "(p0, p1)", "(p1, p0)"),
        ("coordinates", "(p0, p1)", "(p0, p0)"),
        ("coordinates", "e1 = Expand(across,", "far = Mul(across, i2)  e1 = Expand(far,"),
        ("coordinates", "e1 = Expand(across,", "far = Add(across, i1)  e1 = Expand(far,"),
        ("flat", "Mul(down, s)", "Mul(down, b)"),
        ("flat", "Add(across, starts)", "Add(starts, starts)"),
        ("flat", "Gather(flat,", "Gather<axis = 1>(flat,"),
    ],
)
def test_other_indices_stay(spelling, old, new):
    model = masked(SPELLINGS[spelling].replace(old, new))

    assert "Slice" not in op_types(cleaned(model))


def test_indices_whose_size_is_too_complex_stay():
    dims = ",".join("ABCDEFGHIJ")
    model = parse(f"g (float[N] x, int64[{dims}] index) => (float[] y) {{ y = Gather(x, index) }}")

    assert op_types(cleaned(model)) == ["Gather"]


def test_a_table_of_positions_stays_a_gather():
    text = """g (float[B,S,4] x) => (float[] y) {
        shape = Shape(x)  s = Gather(shape, i1)  places = Range(i0, s, i1)
        rows = Gather(table, places)  y = Add(x, rows)
    }"""
    assert "Gather" in op_types(cleaned(parse(text, table=normal(9, 4), **CONSTANTS)))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=True))
def test_random_indices_take_the_same_elements(random):
    def usually(choice, *others):
        return choice if random.random() < 0.8 else random.choice(others)

    b, s = (usually(name, "b", "s", "m", "i1", "i2") for name in "bs")
    lines = [
        "shape = Shape(x)  b = Gather(shape, i0)  s = Gather(shape, i1)",
        "own = Shape(data)  m = Gather(own, i1)",
        f"rows = Range({usually('i0', 'i1')}, {b}, i1)",
        f"columns = Range(i0, {s}, {usually('i1', 'i2')})",
        f"down = Unsqueeze(rows, {usually('after', 'before')})",
        f"across = Unsqueeze(columns, {usually('before', 'after')})",
    ]
    if random.random() < 0.5:
        parts = usually("p0, p1", "p1, p0", "p0", "p1", "p0, p0")
        lines += [GRID, f"index = Concat<axis = -1>({parts})  y = GatherND(data, index)"]
    else:
        lines += [f"starts = Mul(down, {usually(s, 'b', 'm', 'i1')})  index = Add(across, starts)"]
        lines += [f"flat = Flatten<axis = 2>(data)  y = Gather({usually('flat', 'data')}, index)"]
    text = f"g (float[B,S] x, float[N,M,2] data) => (float[] y) {{ {' '.join(lines)} }}"
    model = parse(text, random.choice([13, 14, 18]), **CONSTANTS)

    result = cleaned(model)

    for x, data in itertools.product([(2, 3), (1, 1), (0, 3), (2, 0), (1, 4)], [(2, 3), (7, 4)]):
        given = {"x": normal(*x), "data": normal(*data, 2)}
        try:
            (expected,) = truth(model, given)
        except REFUSALS:
            continue
        np.testing.assert_array_equal(truth(result, given)[0], expected, strict=True)


def test_a_mask_over_a_cache_and_new_tokens_is_checked():
    model = parse(
        """g (float[B,S] x, float[B,P] past, int64[B,T] mask) => (float[] y) {
        batch = Shape<end = 1>(x)  new = Shape<start = 1>(x)  old = Shape<start = 1>(past)
        total = Add(new, old)  size = Concat<axis = 0>(batch, total)
        wide = Cast<to = 1>(mask)  cut = Slice(wide, origin, size)  all = Reshape(cut, size)
        turned = Tanh(all)  both = Concat<axis = 1>(past, x)  y = Mul(turned, both)
    }""",
        origin=[0, 0],
    )

    regions = onnxfuse.optimize(model).report.regions

    assert {region.is_checked for region in regions} == {True}
