"""Answers "is it faster on my machine?" for two models, or for a model and its fused form."""

import dataclasses
import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnxruntime as ort

import onnxfuse
from onnxfuse import progress
from onnxfuse.errors import InputError
from onnxfuse.files import saving
from onnxfuse.files.loading import Source
from onnxfuse.measuring import feeds, profiling, running
from onnxfuse.measuring.profiling import NodeTime, RegionTime
from onnxfuse.measuring.running import Subject
from onnxfuse.measuring.timing import Speedup, Timing, bound_runner, race, speedup
from onnxfuse.runtime import providers
from onnxfuse.summaries import Summary, Table

_PROFILED_RUNS = 5
_SHOWN_REGIONS = 12


@dataclass(frozen=True)
class Measurement:
    """One model's times, in seconds.

    Attributes:
        name: The model's path, or a description.
        timing: The time of a run.
        load_seconds: The time to create its InferenceSession, with any kernels not yet cached.
        profiled_seconds: The sum of its nodes' times under the profiler; 0 without regions.
    """

    name: str
    timing: Timing
    load_seconds: float
    profiled_seconds: float = 0.0


@dataclass(frozen=True, repr=False)
class Benchmark(Summary):
    """The result of `bench`.

    Attributes:
        provider: "cpu" or "cuda".
        threads: The number of threads asked for, or None for ONNX Runtime's default.
        inputs: The shape of each input.
        a: The first model's times.
        b: The second model's times.
        regions: The time of each function that ran as a kernel in the second model.
        replayed: The second model's times with `cuda_graphs=True`, where that has an effect.
        replay_obstacle: On CUDA, why it has none.
    """

    provider: str
    threads: int | None
    inputs: Mapping[str, tuple[int, ...]]
    a: Measurement
    b: Measurement
    regions: tuple[RegionTime, ...]
    replayed: Measurement | None = None
    replay_obstacle: str | None = None

    @property
    def speedup(self) -> Speedup:
        """How many times faster the second model is."""
        return speedup(self.a.timing, self.b.timing)

    def to_dict(self) -> dict[str, Any]:
        """The attributes, for JSON, with each timing as its median and spread."""
        fields = dataclasses.asdict(self)
        for key, model in (("a", self.a), ("b", self.b), ("replayed", self.replayed)):
            if model is None:
                continue
            timing = model.timing
            del fields[key]["timing"]
            fields[key] |= {"median_seconds": timing.median, "spread_seconds": timing.spread}
        verdict = {**dataclasses.asdict(self.speedup), "is_noise": self.speedup.is_noise}
        return {**fields, "rounds": len(self.a.timing.samples), "speedup": verdict}

    def _parts(self) -> Iterator[str | Table]:
        yield self._verdict()
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else ""
        rounds = len(self.a.timing.samples)
        yield f"{self.provider}{threads}, {rounds} rounds. Inputs: {running.brief(self.inputs)}"
        rows = [
            [
                f"{label}  {model.name}",
                _duration(model.timing.median),
                f"{model.timing.spread / model.timing.median:.1%}",
                _duration(model.load_seconds),
            ]
            for label, model in (("A", self.a), ("B", self.b), ("B", self.replayed))
            if model
        ]
        yield [["model", "median", "spread", "load"], *rows]
        if self.replayed:
            ratio = speedup(self.a.timing, self.replayed.timing).ratio
            yield f"With cuda_graphs=True, B runs at {ratio:.2f}x A's speed."
        elif self.replay_obstacle:
            yield f"B cannot be replayed from a CUDA graph: {self.replay_obstacle}."
        if self.regions:
            yield self._breakdown()
            launches = " On CUDA it times launches, not kernels." * (self.provider == "cuda")
            yield f"These times are from the profiler, which slows each node.{launches}"
        else:
            yield "No region of B runs as a fused kernel here."

    def _verdict(self) -> str:
        found = self.speedup
        interval = f"95% interval {found.low:.2f}x to {found.high:.2f}x"
        if found.is_noise:
            return f"The difference is noise: B runs at {found.ratio:.2f}x A's speed ({interval})."
        word = "faster" if found.ratio > 1 else "slower"
        return f"B is {word}: it runs at {found.ratio:.2f}x A's speed ({interval})."

    def _breakdown(self) -> Table:
        shown, rest = list(self.regions[:_SHOWN_REGIONS]), self.regions[_SHOWN_REGIONS:]
        if rest:
            count, seconds = sum(r.count for r in rest), sum(r.seconds for r in rest)
            shown.append(RegionTime(f"{len(rest)} more", count, seconds, None))
        rows = [
            [r.op_type, str(r.count), _duration(r.replaced_seconds), _duration(r.seconds)]
            for r in shown
        ]
        totals = [_duration(model.profiled_seconds) for model in (self.a, self.b)]
        return [["region", "nodes", "in A", "in B"], *rows, ["whole model", "", *totals]]


def bench(
    a: Source,
    b: Source | None = None,
    *,
    inputs: feeds.Inputs | None = None,
    shapes: feeds.Shapes | None = None,
    provider: str | None = None,
    threads: int | None = None,
    seconds: float = 3.0,
    custom_ops: Sequence[Any] = (),
    patterns: Sequence[Any] = (),
) -> Benchmark:
    """Time model `b` against model `a`, both at ONNX Runtime's default optimisation level.

    The models are warmed up and run in turns, with inputs and outputs kept on the device.

    Args:
        a: The baseline.
        b: The model to compare with it. By default, `onnxfuse.optimize(a)`.
        inputs: As for `onnxfuse.verify`.
        shapes: As for `onnxfuse.verify`.
        provider: "cpu" or "cuda". By default, CUDA where it works.
        threads: The size of ONNX Runtime's thread pool. By default, one thread for each core.
        seconds: How long to time for. Slow models take longer, since there are at least 7 rounds.
        custom_ops: Functions made with `onnxfuse.custom_op` that the models call.
        patterns: Your own patterns, for the default `b`. An op that one calls goes in `custom_ops`.

    Raises:
        ModelError: A model cannot be loaded.
        InputError: The inputs do not fit, or a model fails on them.
        ProviderError: The provider cannot work here.
    """
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}")
    if not 0 <= seconds < math.inf:
        raise InputError(f"seconds must be a finite number from 0 up, not {seconds}")
    chosen = providers.resolve(provider)
    first = Subject.load(a, custom_ops)
    next(feeds.candidates(first.model, inputs, shapes))  # Fail before the slow steps.
    if b is None:
        fused = onnxfuse.optimize(first.model, patterns=patterns, custom_ops=first.custom_ops)
        second = Subject(fused.model, "fused", first.custom_ops)
    else:
        second = Subject.load(b, custom_ops)

    def options() -> ort.SessionOptions:
        fresh = running.session_options()
        fresh.intra_op_num_threads = threads or 0
        return fresh

    with progress.stage("Loading both models"):
        session_a, load_a = _timed_open(first, options(), chosen)
        session_b, load_b = _timed_open(second, options(), chosen)
        fed, _ = first.first_run(session_a, inputs, shapes)
        second.run(session_b, fed)
        runners = {"a": bound_runner(session_a, fed), "b": bound_runner(session_b, fed)}
        where, kernels = running.provider_name(session_b), set(session_b.regions)
        obstacle = None
        if where == "cuda":
            session_b, load_replayed = _timed_open(second, options(), chosen, cuda_graphs=True)
            if not (obstacle := session_b.cuda_graphs.obstacle):
                runners["replayed"] = bound_runner(session_b, fed)
    with progress.stage("Timing"):
        timings = race(runners, seconds)
    del session_a, session_b, runners

    with progress.stage("Profiling"):
        before, after = (
            _profile(subject, options(), chosen, fed) if kernels else []
            for subject in (first, second)
        )
    return Benchmark(
        where,
        threads,
        running.shapes_of(fed),
        Measurement(first.name, timings["a"], load_a, sum(node.seconds for node in before)),
        Measurement(second.name, timings["b"], load_b, sum(node.seconds for node in after)),
        tuple(profiling.by_region(before, after, second.model, kernels)),
        Measurement("with CUDA graphs", timings["replayed"], load_replayed)
        if "replayed" in timings
        else None,
        obstacle,
    )


def _timed_open(
    subject: Subject, options: ort.SessionOptions, chosen: Sequence[str], **extra: Any
) -> tuple[Any, float]:
    with saving.for_ort(subject.model) as source:
        start = time.perf_counter()
        session = subject.open_from(source, options, chosen, **extra)
        return session, time.perf_counter() - start


def _profile(
    subject: Subject, options: ort.SessionOptions, chosen: Sequence[str], fed: feeds.Feeds
) -> list[NodeTime]:
    with tempfile.TemporaryDirectory(prefix="onnxfuse-") as folder:
        options.enable_profiling = True
        options.profile_file_prefix = os.path.join(folder, "profile")
        session = subject.open(options, chosen)
        run = bound_runner(session, fed)
        for _ in range(_PROFILED_RUNS):
            run()
        return profiling.read(session.end_profiling())


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    value = seconds * scale
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"
