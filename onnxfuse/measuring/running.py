"""Opens and runs models in ONNX Runtime for `verify` and `bench`, with the package's errors."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

import onnxfuse
from onnxfuse.custom_ops.functions import REPLACED_KEY, is_fused_domain
from onnxfuse.errors import InputError, ModelError, OnnxFuseError
from onnxfuse.files import loading, saving, weights
from onnxfuse.measuring import feeds
from onnxfuse.optimizing import own_ops
from onnxfuse.runtime.providers import CPU, CUDA

# Status codes, and the file, line and signature of the C++ function that failed.
_ORT_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned |Status Message: "
    r"|\S+\.(?:h|cc|cu):\d+ [^()]*\([^()]*\) (?:const )?"
)


@dataclass(frozen=True)
class Subject:
    """A private copy of a model, what messages call it, and the custom ops it needs."""

    model: ir.Model
    name: str
    custom_ops: Sequence[Any] = ()

    @classmethod
    def load(cls, source: loading.Source, custom_ops: Sequence[Any]) -> Subject:
        model = loading.load(source)
        # ONNX allows two nodes to share a name, and ONNX Runtime does not.
        for graph in (model.graph, *model.graph.subgraphs()):
            uses = Counter(node.name for node in graph)
            for node in graph:
                node.name = node.name if uses[node.name] == 1 else ""
        own_ops.apply(model, custom_ops)
        return cls(model, loading.name_of(source), own_ops.python_ops(custom_ops))

    def copy(self) -> Subject:
        return replace(self, model=loading.load(self.model))

    def without_kernels(self) -> Subject:
        """A copy whose regions are ordinary functions, so that ONNX Runtime runs their bodies."""
        plain = self.copy()
        functions = list(plain.model.functions.values())
        for graph in weights.graphs(plain.model):
            for node in filter(is_region, graph):
                node.domain = f"plain.{node.domain}"
            for domain in list(filter(is_fused_domain, graph.opset_imports)):
                graph.opset_imports[f"plain.{domain}"] = graph.opset_imports.pop(domain)
        plain.model.functions.clear()
        for function in functions:
            if is_fused_domain(function.domain):
                function.domain = f"plain.{function.domain}"
            plain.model.functions[function.identifier()] = function
        return plain

    def open(self, options: ort.SessionOptions, providers: Sequence[Any]) -> ort.InferenceSession:
        with saving.for_ort(self.model) as source:
            return self.open_from(source, options, providers)

    def open_from(
        self,
        source: str | bytes,
        options: ort.SessionOptions,
        providers: Sequence[Any],
        **extra: Any,
    ) -> ort.InferenceSession:
        extra["custom_ops"] = self.custom_ops
        with _blaming(ModelError, f"{self.name}: ONNX Runtime cannot load it"):
            session = onnxfuse.InferenceSession(source, options, list(providers), **extra)
        session.disable_fallback()  # A failure on CUDA must not become a result from the CPU.
        return session

    def run(
        self, session: ort.InferenceSession, inputs: feeds.Feeds, outputs: Sequence[str] = ()
    ) -> dict[str, Any]:
        """The named outputs, or all of them."""
        names = list(outputs) or [output.name for output in session.get_outputs()]
        with _blaming(InputError, f"{self.name}: fails on {brief(shapes_of(inputs))}"):
            return dict(zip(names, session.run(names, inputs), strict=True))

    def evaluate(
        self, inputs: feeds.Feeds, providers: Sequence[Any] = (CPU,), *, optimized: bool = False
    ) -> dict[str, Any]:
        """The outputs of one run in a new session."""
        return self.run(self.open(session_options(optimized=optimized), providers), inputs)

    def first_run(
        self,
        session: ort.InferenceSession,
        inputs: feeds.Inputs | None,
        shapes: feeds.Shapes | None,
    ) -> tuple[feeds.Feeds, dict[str, Any]]:
        """The first candidate inputs that the model accepts, and its outputs for them."""
        failures = []
        for candidate in feeds.candidates(self.model, inputs, shapes):
            try:
                return candidate, self.run(session, candidate)
            except InputError as error:
                failures.append(error)
        advice = " Give real inputs (--inputs) or other shapes (--shape)." if inputs is None else ""
        raise InputError(f"{failures[0]}{advice}") from failures[0].__cause__


def session_options(*, optimized: bool = True) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions too.
    # Idle threads that spin after one model's run take the cores from the next model.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False  # These run once; an arena would only hold memory.
    return options


def shapes_of(inputs: feeds.Feeds) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in inputs.items()}


def brief(shapes: feeds.Shapes) -> str:
    """The first few shapes. A decoder has dozens, all alike."""
    more = f" and {len(shapes) - 4} more" if len(shapes) > 4 else ""
    return feeds.describe(dict(list(shapes.items())[:4])) + more or "no inputs"


def provider_name(session: ort.InferenceSession) -> str:
    return "cuda" if CUDA in session.get_providers() else "cpu"


def is_region(node: ir.Node) -> bool:
    return is_fused_domain(node.domain)


def replaced_by(node: ir.Node) -> list[tuple[str, list[str]]]:
    """The name and the output names of each original node that a fused node stands for."""
    try:
        entries = json.loads(node.metadata_props.get(REPLACED_KEY, "[]"))
        return [(str(name), list(map(str, outputs))) for name, outputs in filter(None, entries)]
    except ValueError, TypeError, RecursionError:
        return []


@contextlib.contextmanager
def _blaming(kind: type[OnnxFuseError], context: str) -> Iterator[None]:
    try:
        yield
    except OnnxFuseError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no common base.
        cause = _ORT_NOISE.sub("", str(error))
        raise kind(f"{context}: {cause.strip()[:500]}") from error
