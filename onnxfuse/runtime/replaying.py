"""Replays a model's launches from CUDA graphs, one for each input shape that recurs."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

from onnxfuse.runtime.providers import with_cuda_option

if TYPE_CHECKING:
    import onnx_ir as ir

MOST_GRAPHS = 16
"""Each keeps its own copy of the inputs and outputs on the GPU."""
_MOST_SHAPES_SEEN = 256
_GRAPH_ID, _NO_GRAPH = "gpu_graph_id", "-1"
_FIRST_ID = 1 << 20
"""Above the numbers that a user would give graphs of their own."""
_SHRINK = "memory.enable_memory_arena_shrinkage"
_OLDEST_RUNTIME = (1, 32)
"""In older ones, Concat, Split, MatMul, Gemm and GatherND can free memory that a graph reads."""
_RANDOM = "draws new random numbers in each run"
_OBSTACLES = {
    "frees memory of its own when a shape grows": "DecoderAttention LongformerAttention",
    _RANDOM: "BiasDropout BitmaskDropout Sampling",  # beside the standard's ops
    "chooses what to run from its input": "If Loop Scan SequenceMap BeamSearch GreedySearch",
    "has a result whose shape depends on the data": "NonZero Unique Compress NonMaxSuppression",
}


def obstacle_in(model: ir.Model) -> str | None:
    """Why replaying a model's launches could give a wrong answer, if it could."""
    from onnxfuse.files import weights
    from onnxfuse.patterns.facts.walk import is_random

    reasons = {op: reason for reason, ops in _OBSTACLES.items() for op in ops.split()}
    for node in weights.nodes(model):
        if reason := _RANDOM if is_random(node) else reasons.get(node.op_type):
            return f"its {node.op_type} node {reason}"
        is_built_in = node.domain in ("", "ai.onnx", "com.microsoft")
        if not is_built_in and node.op_identifier() not in model.functions:
            return f"its {node.op_type} node is a custom op, whose host code a replay would skip"
    return None


def without_graph(options: ort.RunOptions | None) -> ort.RunOptions:
    """Options for an ordinary run, which ONNX Runtime would otherwise capture."""
    options = options or ort.RunOptions()
    if not _entry(options, _GRAPH_ID):
        options.add_run_config_entry(_GRAPH_ID, _NO_GRAPH)
    return options


def _entry(options: ort.RunOptions, key: str) -> str:
    try:
        return str(options.get_run_config_entry(key))
    except RuntimeError:
        return ""


def load_capturing(
    load: Callable[..., None], providers: Any, options: Any, *more: Any
) -> str | None:
    """Loads a model so that it can be captured, or says why ONNX Runtime will not."""
    if tuple(map(int, ort.__version__.split(".")[:2])) < _OLDEST_RUNTIME:
        return "it needs ONNX Runtime {}.{} or later".format(*_OLDEST_RUNTIME)
    try:
        load(*with_cuda_option(providers, options, "enable_cuda_graph", "1"), *more)
    except Exception as error:  # ONNX Runtime's exceptions have no common base
        if "graph capture" not in str(error):
            raise
        return "it moves data between the GPU and the host while it runs"
    return None


def ends_replay(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a way to run that may leave results in memory which a replay takes to be its own."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def run(session: Any, *arguments: Any, **keywords: Any) -> Any:
        graphs: CudaGraphs = session.cuda_graphs
        if not graphs.is_capturing:
            return method(session, *arguments, **keywords)
        bound = signature.bind(session, *arguments, **keywords)
        bound.arguments["run_options"] = without_graph(bound.arguments.get("run_options"))
        with graphs.lock:
            graphs.obstacle = f"{method.__name__} was used, whose results a replay could overwrite"
            return method(*bound.args, **bound.kwargs)

    return run


@dataclass(frozen=True)
class _Graph:
    """One capture, and the buffers that it reads and writes."""

    inputs: dict[str, ort.OrtValue]
    outputs: list[ort.OrtValue]
    launch: Callable[[], None]


class CudaGraphs:
    """A session's graphs. Runs take turns, because they all share its scratch memory."""

    def __init__(self, obstacle: str | None) -> None:
        self.obstacle = obstacle
        """Why runs are not replayed, or None if they are."""
        self.is_capturing = obstacle is None
        """Whether ONNX Runtime was loaded in the mode in which it can capture."""
        self.lock = threading.RLock()
        self.replays = 0
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: dict[Hashable, None] = {}
        self._inputs: set[str] = set()
        self._ordinary = without_graph(None)

    def __len__(self) -> int:
        return len(self._graphs)

    def check_memory(self, session: ort.InferenceSession) -> None:
        """Rules out replay if an input or output is on the host, where a graph would freeze it."""
        if self.obstacle:
            return
        self._inputs = {value.name for value in session.get_inputs()}
        values = (*session.get_inputs(), *session.get_outputs())
        places = (*session.get_input_memory_infos(), *session.get_output_memory_infos())
        for value, place in zip(values, places, strict=False):
            if place.name != "Cuda":
                self.obstacle = f"its {value.name!r} is read or made on the host"

    def run(
        self, session: ort.InferenceSession, names: Sequence[str] | None, feeds: Mapping[str, Any]
    ) -> list[Any]:
        """`InferenceSession.run`. Results are copies, so no later run changes them."""
        with self.lock:
            key = self._key(names, feeds)
            if (graph := self._graphs.get(key)) is not None:
                for name, buffer in graph.inputs.items():
                    buffer.update_inplace(
                        np.ascontiguousarray(feeds[name]).reshape(feeds[name].shape)
                    )
                graph.launch()
                self.replays += 1
                return [output.numpy() for output in graph.outputs]
            results: list[Any] = ort.InferenceSession.run(session, names, feeds, self._ordinary)
            if (
                key in self._seen
                and len(self._graphs) < MOST_GRAPHS
                and all(map(_is_plain, results))
            ):
                try:
                    self._graphs[key] = self._capture(session, names, feeds, results)
                except Exception as error:  # ONNX Runtime's exceptions have no common base
                    self.obstacle = f"ONNX Runtime could not capture it: {error}"
            elif key is not None:
                self._seen[key] = None
                if len(self._seen) > _MOST_SHAPES_SEEN:
                    del self._seen[next(iter(self._seen))]
            return results

    def run_with(
        self, session: ort.InferenceSession, names: Any, feeds: Any, options: ort.RunOptions
    ) -> Any:
        """`InferenceSession.run` with the user's options, which is never a replay."""
        with self.lock:
            if _entry(options, _SHRINK):
                self.obstacle = "a run shrank the arena, whose memory a replay uses"
            return ort.InferenceSession.run(session, names, feeds, without_graph(options))

    def launcher(
        self, session: ort.InferenceSession, feeds: Mapping[str, Any]
    ) -> Callable[[], None] | None:
        """For timing: what replays `feeds`' graph without copying anything to or from the GPU."""
        for _ in range(2):
            self.run(session, None, feeds)
        graph = self._graphs.get(self._key(None, feeds))
        return graph.launch if graph else None

    def _key(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> Hashable:
        if self.obstacle or not all(map(_is_plain, feeds.values())):
            return None
        if not feeds.keys() <= self._inputs:  # An overridden initializer may be read on the host.
            return None
        shapes = frozenset((name, array.shape, array.dtype) for name, array in feeds.items())
        # ONNX Runtime keeps graphs by thread.
        return threading.get_ident(), tuple(names or ()), shapes

    def _capture(
        self,
        session: ort.InferenceSession,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        results: list[Any],
    ) -> _Graph:
        device = int(session.get_provider_options()["CUDAExecutionProvider"]["device_id"])

        def on_device(array: Any) -> ort.OrtValue:
            return ort.OrtValue.ortvalue_from_numpy(np.array(array, order="C"), "cuda", device)

        binding, options = ort.InferenceSession.io_binding(session), ort.RunOptions()
        options.add_run_config_entry(_GRAPH_ID, str(_FIRST_ID + len(self._graphs)))
        inputs = {name: on_device(array) for name, array in feeds.items()}
        for name, buffer in inputs.items():
            binding.bind_ortvalue_input(name, buffer)
        wanted = names or [output.name for output in session.get_outputs()]
        outputs = {
            # Nothing writes an output that is also an input.
            name: inputs[name] if name in inputs else on_device(result)
            for name, result in zip(wanted, results, strict=True)
        }
        for name, buffer in outputs.items():
            binding.bind_ortvalue_output(name, buffer)
        native = session._sess  # not the session, which would then keep itself alive

        def launch() -> None:
            # A copy from pageable memory returns before it has reached the GPU.
            binding.synchronize_inputs()
            native.run_with_iobinding(binding._iobinding, options)

        launch()
        return _Graph(inputs, [outputs[name] for name in wanted], launch)


def _is_plain(value: object) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.dtype.kind in "fiub"
        and value.dtype.isnative
        and value.size > 0
    )
