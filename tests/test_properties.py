"""Random graphs against ONNX Runtime. For a long run, add `--hypothesis-profile=thorough`.

An example is its seed, so a failure shows how to make the graph again.
"""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from properties import (
    check_as_one_region,
    check_no_false_alarm,
    check_optimized,
    plain_example,
    whole_example,
)

# Each emulated kernel takes a run of the C++ compiler.
SHARES = {"cpu": 1, "emulated": 0.2, "gpu": 0.2}


def rate(check, share):
    """Runs `check` on this share of the profile's examples, and says how often it was true."""
    results, count = [], round(settings().max_examples * share)

    @settings(max_examples=count, derandomize=True, deadline=None, phases=[Phase.generate])
    @given(st.integers(0, 2**32))
    def run(seed):
        results.append(check(seed))

    run()
    return sum(results) / len(results)


@pytest.mark.parametrize("target", ["cpu", "emulated"])
def test_an_optimized_graph_computes_the_same(request, target):
    runner = request.getfixturevalue(target)
    fused = rate(lambda seed: check_optimized(whole_example(seed), runner), SHARES[target])
    assert fused > 0.7


def test_the_check_raises_no_false_alarm():
    tried = rate(lambda seed: check_no_false_alarm(whole_example(seed, with_bfloat16=True)), 0.6)
    assert tried > 0.7


def test_every_legal_region_is_right_whatever_it_costs(runner):
    legal = rate(lambda seed: check_as_one_region(plain_example(seed), runner), SHARES[runner.name])
    assert legal > 0.5
