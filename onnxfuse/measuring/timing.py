"""Times several functions against each other, so that a busy machine slows all of them alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

from onnxfuse.measuring.feeds import Feeds
from onnxfuse.runtime.providers import CUDA

# Six rounds are the fewest in which a sign test reaches 95% confidence.
_LEAST_ROUNDS = 7
_SAMPLE_SECONDS = 0.002
_COLD_SECONDS = 0.02
# Two sessions of one model differ by about this much, from where their memory happens to lie.
_LEAST_DIFFERENCE = 0.02


@dataclass(frozen=True)
class Timing:
    """Seconds per call, one sample for each round of a race."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half of the interquartile range, in seconds."""
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / 2


@dataclass(frozen=True)
class Speedup:
    """How many times faster one runner is than another, with a 95% confidence interval."""

    ratio: float
    low: float
    high: float

    @property
    def is_noise(self) -> bool:
        """Whether the interval includes no difference, or the difference is under 2%."""
        return self.low <= 1 <= self.high or abs(self.ratio - 1) < _LEAST_DIFFERENCE


def race(runners: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, Timing]:
    """Warm up each runner, then time them in turns for about `seconds`, and at least 7 rounds.

    The order reverses every round. A quick runner is called many times in a turn, so that a sample
    lasts about 2 ms, and once more before that, so that it does not pay for the last one's caches.
    """
    calls = {name: _warm_up(run, seconds / 10 / len(runners)) for name, run in runners.items()}
    samples: dict[str, list[float]] = {name: [] for name in runners}
    order, rounds = list(runners), 0
    end = time.perf_counter() + seconds
    while rounds < _LEAST_ROUNDS or time.perf_counter() < end:
        for name in order:
            if not samples[name] or samples[name][-1] < _COLD_SECONDS:
                runners[name]()
            samples[name].append(_time(runners[name], calls[name]))
        order.reverse()
        rounds += 1
    return {name: Timing(tuple(times)) for name, times in samples.items()}


def speedup(baseline: Timing, candidate: Timing) -> Speedup:
    """The median ratio of the rounds of one race, and the sign test's interval around it."""
    ratios = sorted(a / b for a, b in zip(baseline.samples, candidate.samples, strict=True))
    count = len(ratios)
    outside = max(0, math.floor((count - 1 - 1.96 * math.sqrt(count)) / 2))
    return Speedup(statistics.median(ratios), ratios[outside], ratios[-1 - outside])


def bound_runner(session: ort.InferenceSession, feeds: Feeds) -> Callable[[], Any]:
    """A function that runs `session` to the end, with inputs and outputs on its device.

    It returns the IOBinding that holds the outputs, unless it replays a CUDA graph.
    """
    if any(array.dtype.kind in "OSU" for array in feeds.values()):
        return lambda: session.run(None, feeds)  # Strings cannot be bound.
    graphs = getattr(session, "cuda_graphs", None)
    if graphs is not None and graphs.is_capturing and (replay := graphs.launcher(session, feeds)):
        return replay  # type: ignore[no-any-return]
    cuda = session.get_provider_options().get(CUDA)
    device = ("cpu", 0) if cuda is None else ("cuda", int(cuda.get("device_id", 0)))
    binding = session.io_binding()
    values = {
        name: ort.OrtValue.ortvalue_from_numpy(array.copy(), *device)
        for name, array in feeds.items()
    }
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.synchronize_inputs()
    binding.inputs = values  # On the CPU they own the arrays that the binding points into.
    outputs = [output.name for output in session.get_outputs()]

    def run() -> ort.IOBinding:
        # A binding would reuse the last outputs, and fail if their shapes depend on the data.
        for name in outputs:
            binding.bind_output(name, *device)
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return binding

    return run


def _time(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def _warm_up(run: Callable[[], object], seconds: float) -> int:
    """Run until the caches and arenas have settled. Return the number of calls for one sample."""
    run()
    end = time.perf_counter() + seconds
    fastest = _time(run, 1)
    while time.perf_counter() < end:
        fastest = min(fastest, _time(run, 1))
    return math.ceil(_SAMPLE_SECONDS / max(fastest, 1e-7))
