"""Times whole models, fused, beside ONNX Runtime's default optimisations and the peers.

A model is a file, or a folder with `model.onnx` and any number of `inputs*.npz`. Without inputs,
they are generated. By default the samples are timed. Every figure is a speed-up over ONNX Runtime
in the same interleaved run; "error" is the largest difference from its output, over that output's
largest value.
"""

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
        self.rewritten: dict[str, Path] = {}
        for name, rewrite in peers.REWRITERS.items() if given.peers else ():
            with contextlib.suppress(Exception):  # not installed, or not for this model
                rewrite(self.path, target := folder / f"{name}.onnx", self.on_gpu)
                self.sessions[name] = self.load(target, {})
                self.rewritten[name] = target

    def load(self, path: Path, sizes: dict[str, int], **cuda_options: str) -> Any:
        """A session of ONNX Runtime's own, in which the dimensions in `sizes` are fixed."""
        chosen = options(self.given.threads)
        for name, size in sizes.items():
            chosen.add_free_dimension_override_by_name(name, size)
        providers = chosen_providers(self.given.provider, **cuda_options)
        return ort.InferenceSession(path, chosen, providers, enable_fallback=0)

    def cuda_rivals(self, inputs: dict[str, Any], outputs: list[Any]) -> Runners:
        """What ONNX Runtime's settings offer, and each peer under a CUDA graph made by hand."""
        ways: dict[str, tuple[Path, dict[str, int], dict[str, str]]] = {
            "ORT": (self.path, {}, {}),
            "fixed shapes": (self.path, peers.named_sizes(self.sessions["ORT"], inputs), {}),
            "NHWC": (self.path, {}, {"prefer_nhwc": "1"}),
        } | {name: (path, {}, {}) for name, path in self.rewritten.items()}
        runners: Runners = {}
        for name, (path, sizes, settings) in ways.items():
            with contextlib.suppress(Exception):  # ONNX Runtime refuses to capture some models
                if name not in self.sessions:
                    runners[name] = bound_runner(self.load(path, sizes, **settings), inputs)
                session = self.load(path, sizes, **settings, enable_cuda_graph="1")
                runners[name + GRAPH] = peers.graph_runner(session, inputs, outputs)
        return runners

    def runners(self, inputs: dict[str, Any], outputs: list[Any]) -> Runners:
        """Everything that can run these inputs."""
        runners = {name: bound_runner(session, inputs) for name, session in self.sessions.items()}
        if self.given.peers and self.on_gpu:
            runners |= self.cuda_rivals(inputs, outputs)
        elif self.given.peers:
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
