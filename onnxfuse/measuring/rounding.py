"""How much of a difference rounding explains, measured by nudging the numbers a model reads."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from onnxfuse.errors import InputError
from onnxfuse.files import weights
from onnxfuse.measuring import comparing
from onnxfuse.measuring.feeds import Feeds
from onnxfuse.measuring.running import Subject
from onnxfuse.patterns.editing import Editor, Names, editable_roots, graphs_within, is_op
from onnxfuse.patterns.facts import infer

# A difference passes up to this many times the one that rounding was seen to make.
MARGIN = 4
# `comparing.tolerance` suits one kernel on ordinary values; real values are less kind.
_SLACK = 5
# Constants smaller than this are exponents, scales and bounds, on which shapes may depend.
_WEIGHT_ELEMENTS = 16
# ONNX Runtime's float32 activations are this exact, as a share of 1, their input or their output.
# The error stays where they saturate, and a gate multiplies it. Measured against float64.
_ACTIVATION_ERROR = 1.5e-7
_EXACT_TO = {
    **dict.fromkeys(["Celu", "Elu", "Selu", "Sigmoid"], "one"),
    **dict.fromkeys(["Gelu", "Swish"], "input"),
    **dict.fromkeys(["Erf", "Tanh"], "output"),
}
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def precision(model: ir.Model) -> float:
    """The tolerance of the half-precision type that `model` computes in, or 0 if it has none."""
    types: set[int | None] = set()
    for graph in weights.graphs(model):
        types.update(value.dtype for value in (*graph.inputs, *graph.initializers.values()))
        casts = (node.attributes.get("to") for node in graph if node.op_type == "Cast")
        types.update(to.value for to in casts if to and to.type == ir.AttributeType.INT)
    return max((comparing.tolerance(half.numpy()) for half in _HALVES if half in types), default=0)


def judge(
    actual: NDArray[Any],
    expected: NDArray[Any],
    precision: float,
    noise: ArrayLike = 0.0,
    least_scale: float = 0.0,
) -> comparing.Comparison:
    """Compare relative to each element and to the typical one, allowing for measured `noise`."""
    allowed = MARGIN * np.asarray(noise, np.float64)
    if not (own := comparing.tolerance(expected.dtype)) or np.array_equal(actual, expected):
        return comparing.compare(actual, expected, atol=allowed)
    rtol = _SLACK * max(own, precision)
    atol = allowed + rtol * max(typical(expected), least_scale)
    return comparing.compare(actual, expected, rtol=rtol, atol=atol)


def typical(array: NDArray[Any]) -> float:
    """The median size of the nonzero elements. A mean would follow a mask's -3e38."""
    if array.dtype.kind in "OSU":
        return 0.0
    sizes = comparing.magnitudes(array)
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0


def nudged_runs(
    subject: Subject, feeds: Feeds, providers: Sequence[Any], *, optimized: bool
) -> Iterator[dict[str, Any]]:
    """The outputs of a few runs, each with the float inputs and weights moved a little."""
    # Trials come in opposite pairs, so that a value next to a step crosses it in one of them.
    for trial in range(4):
        nudged = subject.copy()
        _nudge_weights(nudged.model, trial)
        inputs = {name: _nudge(array, trial, i) for i, (name, array) in enumerate(feeds.items())}
        # A nudged scale may give a shape that the model rejects.
        with contextlib.suppress(InputError):
            yield nudged.evaluate(inputs, providers, optimized=optimized)


def runs_with_other_activations(subject: Subject, feeds: Feeds) -> Iterator[dict[str, Any]]:
    """The outputs on the CPU with each activation too high, then too low, by its own error."""
    for error in (_ACTIVATION_ERROR, -_ACTIVATION_ERROR):
        moved = subject.copy()
        facts = infer(moved.model)
        for root in editable_roots(moved.model):
            names = Names(root)
            for graph in list(graphs_within(root)):
                editor = Editor(moved.model, root, graph, facts, names, ())
                for node in list(graph):
                    if (
                        is_op(node, *_EXACT_TO)
                        and facts.dtype(node.outputs[0]) == ir.DataType.FLOAT
                    ):
                        _add_error(editor, node, error)
        with contextlib.suppress(InputError):
            yield moved.evaluate(feeds)


def _add_error(editor: Editor, node: ir.Node, error: float) -> None:
    result = editor.insert(node, node.op_type, node.inputs, **node.attributes)
    shift = editor.constant(np.array(error, np.float32))
    if scale := {"input": node.inputs[0], "output": result}.get(_EXACT_TO[node.op_type]):
        shift = editor.insert(node, "Mul", [scale, shift])
    editor.rewrite(node, "Add", [result, shift])


def _nudge_weights(model: ir.Model, trial: int) -> None:
    def read(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.Tensor(_nudge(tensor.numpy(), trial, tensor.size))

    def nudged(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not tensor.dtype.is_floating_point() or tensor.size < _WEIGHT_ELEMENTS:
            return tensor
        shape = ir.Shape(tensor.shape.numpy())
        return ir.LazyTensor(functools.partial(read, tensor), tensor.dtype, shape)

    weights.replace_tensors(model, nudged)


def _nudge(array: NDArray[Any], trial: int, seed: int) -> NDArray[Any]:
    """Move each float up or down by a few roundings. Whole numbers are exact, and stay."""
    if array.dtype.kind != "f":
        return array
    step = np.finfo(array.dtype).eps * (1 if array.itemsize == 2 else 8) * (-1) ** trial
    up = np.random.default_rng([trial // 2, seed]).integers(2, size=array.shape, dtype=bool)
    with np.errstate(all="ignore"):
        moved = array * np.where(up, 1 + step, 1 - step)
        return np.asarray(np.where(array == np.rint(array), array, moved), array.dtype)
