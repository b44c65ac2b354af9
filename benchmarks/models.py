"""Times whole models, fused, beside ONNX Runtime's default optimisations and the peers.

A model is a file, or a folder with `model.onnx` and any number of `inputs*.npz`. Without inputs,
they are generated. By default the samples are timed. Every figure is a speed-up over ONNX Runtime
in the same interleaved run; "error" is the largest difference from its output, over that output's
largest value.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import peers
from harness import (
    arguments,
    chosen_providers,
    geometric_mean,
    model_file,
    options,
    print_row,
    with_models,
)

import onnxfuse
from onnxfuse.files import loading
from onnxfuse.measuring import feeds
from onnxfuse.measuring.timing import bound_runner, race, speedup

Runners = dict[str, Callable[[], object]]
GRAPH = ", CUDA graph"


class Contest:
    """One model, loaded in every way that works."""

    def __init__(self, model: Path, folder: Path, given: Any) -> None:
        self.given, self.providers = given, chosen_providers(given.provider)
        self.on_gpu = len(self.providers) > 1
        self.path = model_file(model, folder)
        onnxfuse.optimize(self.path).save(fused := folder / "fused.onnx")
        self.sessions: dict[str, Any] = {
            name: kind.InferenceSession(file, options(given.threads), self.providers)
            for name, kind, file in (("ORT", ort, self.path), ("onnxfuse", onnxfuse, fused))
        }
        if self.on_gpu:
            replayed = onnxfuse.InferenceSession(
                fused, options(given.threads), self.providers, cuda_graphs=True
            )
            self.sessions["onnxfuse" + GRAPH] = (
                self.sessions["onnxfuse"] if replayed.cuda_graphs.obstacle else replayed
            )
        self.rivals = {"ORT": self.path}
        for name, rewrite in peers.REWRITERS.items() if given.peers else ():
            with contextlib.suppress(Exception):  # not installed, or not for this model
                rewrite(self.path, target := folder / f"{name}.onnx", self.on_gpu)
                self.sessions[name] = ort.InferenceSession(
                    target, options(given.threads), self.providers
                )
                self.rivals[name] = target

    def runners(self, inputs: dict[str, Any], outputs: list[Any]) -> Runners:
        """Everything that can run these inputs."""
        runners = {name: bound_runner(session, inputs) for name, session in self.sessions.items()}
        for name, path in self.rivals.items() if self.given.peers and self.on_gpu else ():
            with contextlib.suppress(Exception):  # ONNX Runtime refuses to capture some models
                capturing = chosen_providers("cuda", enable_cuda_graph="1")
                session = ort.InferenceSession(
                    path, options(self.given.threads), capturing, enable_fallback=0
                )
                runners[name + GRAPH] = peers.graph_runner(session, inputs, outputs)
        if self.given.peers and not self.on_gpu:
            with contextlib.suppress(Exception):
                runners["OpenVINO"] = peers.openvino_runner(self.path, inputs, self.given.threads)
        for name, run in list(runners.items()):
            try:
                run()
            except Exception:
                if name.startswith("onnxfuse"):
                    raise
                del runners[name]
        return runners


def error(actual: list[Any], expected: list[Any]) -> str:
    """The largest relative difference of any output."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return "shapes differ"
    pairs = [(a.astype(float), b.astype(float)) for a, b in zip(actual, expected, strict=True)]
    return f"{max(np.abs(a - b).max() / np.abs(b).max() for a, b in pairs):.0e}"


def main() -> None:
    """Prints a Markdown table."""
    given = with_models(arguments(__doc__)).parse_args()
    ours = ["onnxfuse"] + ["onnxfuse" + GRAPH] * (len(chosen_providers(given.provider)) > 1)
    print_row("Model", "Inputs", "ORT, ms", *ours, "Error", "Peers", is_header=True)
    ratios: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    for model in given.models:
        with tempfile.TemporaryDirectory() as folder:
            contest = Contest(model, Path(folder), given)
            for source in sorted(model.glob("inputs*.npz")) or [None]:
                inputs = next(feeds.candidates(loading.load(contest.path), source, None))
                expected = contest.sessions["ORT"].run(None, inputs)
                # With CUDA graphs, the third run is the first replay.
                actual = [[contest.sessions[n].run(None, inputs) for _ in range(3)] for n in ours]
                errors = " / ".join(error(runs[-1], expected) for runs in actual)
                times = race(contest.runners(inputs, expected), given.seconds)
                found = {
                    name: speedup(times["ORT"], timing).ratio for name, timing in times.items()
                }
                for name in ours:
                    ratios[source.stem if source else "generated", name].append(found[name])
                rivals = (
                    f"{name} {ratio:.2f}"
                    for name, ratio in found.items()
                    if name not in ("ORT", *ours)
                )
                shape = str(list(next(iter(inputs.values())).shape)).replace(" ", "")
                figures = [
                    f"{times['ORT'].median * 1e3:.2f}",
                    *(f"{found[name]:.2f}" for name in ours),
                ]
                print_row(model.stem, shape, *figures, errors, "; ".join(rivals))
            del contest
    for inputs in dict.fromkeys(inputs for inputs, _ in ratios):
        print_row(
            "geometric mean",
            inputs,
            "",
            *(f"{geometric_mean(ratios[inputs, n]):.2f}" for n in ours),
            "",
            "",
        )


if __name__ == "__main__":
    main()
