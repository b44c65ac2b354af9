"""What a region's body should give: ONNX Runtime's answer, and how far rounding could move it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from onnxfuse import comparing
from onnxfuse.custom_ops import functions, table
from onnxfuse.custom_ops.body import Body
from onnxfuse.custom_ops.dtypes import FLOATS, HALVES, INTEGERS, DType
from onnxfuse.custom_ops.tracing import trace_values
from onnxfuse.providers import CPU
from onnxfuse.running import session_options
from onnxfuse.trials import Arrays

_EXACT = frozenset(
    """Abs Add Cast CastLike Ceil Clip Constant Div Floor Identity LeakyRelu Max Min Mul Neg PRelu Relu
    Round Sign Sub Where""".split()  # noqa: SIM905
)
# ONNX Runtime's activations are good to about this much of 1, not of their result.
_NUDGES = {DType.float32: 2e-6, DType.float64: 1e-13}
_NUDGED_RUNS = 8
_MARGIN = 4


def single_threaded() -> ort.SessionOptions:
    """Options for a model that runs once or twice, as it is written."""
    options = session_options(optimized=False)
    options.intra_op_num_threads = 1
    return options


def model_of(
    nodes: Sequence[onnx.NodeProto],
    inputs: dict[str, int],
    outputs: dict[str, int],
    imports: Sequence[Any],
) -> onnx.ModelProto:
    """A model whose inputs and outputs have these types and any shapes."""
    described = (
        [helper.make_tensor_value_info(*pair, None) for pair in side.items()]
        for side in (inputs, outputs)
    )
    return helper.make_model(
        helper.make_graph(nodes, "region", *described), opset_imports=imports, ir_version=10
    )


class Reference:
    """A body's nodes, unfused. Half-precision arithmetic is widened to float32, as in a kernel."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.types = [tensor.dtype for tensor in trace_values(body)]
        self._exact = _runner(self._model(is_nudged=False))

    def __call__(self, inputs: Arrays) -> Arrays:
        """The outputs, rounded to their declared types. Raises if the inputs do not fit."""
        return self._rounded(self._exact({f"x{n}": array for n, array in enumerate(inputs)}))

    def judge(self, inputs: Arrays, actual: Arrays, expected: Arrays) -> str | None:
        """How `actual` is wrong, unless rounding inside the body explains the difference."""
        declared = [self.types[number] for number in self.body.outputs]
        bounds = [comparing.tolerance(helper.tensor_dtype_to_np_dtype(dtype)) for dtype in declared]

        def problem(noises: Sequence[Any]) -> str | None:
            results = (
                comparing.compare(got, wanted, rtol=bound, atol=bound + noise)
                for got, wanted, bound, noise in zip(actual, expected, bounds, noises, strict=True)
            )
            return next(
                (f"output {n} {r.problem}" for n, r in enumerate(results) if r.problem), None
            )

        return problem([0] * len(expected)) and problem(self._noises(inputs, expected))

    def _noises(self, inputs: Arrays, expected: Arrays) -> Arrays:
        model = self._model(is_nudged=True)
        run, rng = _runner(model), np.random.default_rng(0)
        feeds = {f"x{n}": array for n, array in enumerate(inputs)}
        nudges = {
            v.name: DType(v.type.tensor_type.elem_type)
            for v in model.graph.input
            if v.name not in feeds
        }
        noises = [np.zeros(array.shape) for array in expected]
        for trial in range(_NUDGED_RUNS):
            for name, dtype in nudges.items():
                sign = (-1) ** trial if trial < 2 else rng.choice([-1, 1])
                feeds[name] = np.array(sign * _NUDGES[dtype], dtype.name)
            moved = map(comparing.distances, self._rounded(run(feeds)), expected)
            noises = list(map(np.maximum, noises, moved))
        # Where a nudge changes a result wholesale, any result is as good as another.
        return [
            np.where(noise > 0.1 * comparing.magnitudes(array) + 1e-3, np.inf, _MARGIN * noise)
            for noise, array in zip(noises, expected, strict=True)
        ]

    def _rounded(self, outputs: Arrays) -> Arrays:
        declared = (
            helper.tensor_dtype_to_np_dtype(self.types[number]) for number in self.body.outputs
        )
        with np.errstate(over="ignore", invalid="ignore"):
            return [
                np.asarray(a).astype(dtype).astype(a.dtype)
                for a, dtype in zip(outputs, declared, strict=True)
            ]

    def _model(self, *, is_nudged: bool) -> onnx.ModelProto:
        function = functions.write_function("Region", self.body, ())
        names = [*function.input, *(name for node in function.node for name in node.output)]
        types = dict(zip(names, self.types, strict=True))
        inputs: dict[str, int] = {name: types[name].widened for name in function.input}
        nodes: list[onnx.NodeProto] = []

        def add(op_type: str, *operands: str, **attributes: Any) -> str:
            nodes.append(helper.make_node(op_type, operands, [f"extra{len(nodes)}"], **attributes))
            return str(nodes[-1].output[0])

        def number(value: float, dtype: DType) -> str:
            return add("Constant", value=numpy_helper.from_array(np.array(value, dtype.name)))

        def nudge(dtype: DType) -> str:
            inputs[name := f"nudge{len(inputs)}"] = dtype
            return name

        for node in function.node:
            name, dtype, given = (
                node.output[0],
                types[node.output[0]],
                types.get(node.input[0]) if node.input else None,
            )
            if (
                is_nudged
                and node.op_type in ("Cast", "CastLike")
                and dtype in INTEGERS
                and given in FLOATS
            ):
                # Out of range, the result is unspecified.
                x, wide = node.input[0], given.widened
                fits = add("Less", add("Abs", x), number(2**31, wide))
                node.input[0] = add(
                    "Where", fits, x, add("Div", nudge(wide), number(_NUDGES[wide] / 77, wide))
                )
            nodes.append(node)
            is_inexact = (
                node.op_type not in _EXACT and (node.domain, node.op_type) not in table.VIEWS
            )
            is_rounded = dtype in HALVES and node.op_type in (
                "Cast",
                "CastLike",
                "Constant",
                "DequantizeLinear",
            )
            if not is_rounded and not (is_nudged and is_inexact and dtype in FLOATS):
                continue
            result = node.output[0] = f"{name}_raw"
            if is_rounded:  # ONNX Runtime drops a pair of casts that stand side by side
                add("Cast", add("Identity", add("Cast", result, to=dtype)), to=DType.float32)
            else:
                step = nudge(dtype.widened)
                add("Add", add("Mul", result, add("Add", step, number(1, dtype.widened))), step)
            nodes[-1].output[0] = name
        return model_of(
            nodes,
            inputs,
            {name: types[name].widened for name in function.output},
            function.opset_import,
        )


def _runner(model: onnx.ModelProto) -> Callable[[dict[str, NDArray[Any]]], Arrays]:
    """ONNX Runtime's CPU provider or, where that lacks a kernel, onnx's own evaluator."""
    with contextlib.suppress(ort.capi.onnxruntime_pybind11_state.NotImplemented):
        session = ort.InferenceSession(model.SerializeToString(), single_threaded(), [CPU])
        return lambda feeds: list(session.run(None, feeds))
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)

    def evaluate(feeds: dict[str, NDArray[Any]]) -> Arrays:
        with np.errstate(all="ignore"):
            return list(map(np.asarray, evaluator.run(None, feeds)))

    return evaluate
