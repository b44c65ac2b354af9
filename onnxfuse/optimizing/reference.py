"""What a region's body should give: ONNX Runtime's answer, and how far rounding could move it."""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from onnxfuse.custom_ops import functions, table
from onnxfuse.custom_ops.body import Body
from onnxfuse.custom_ops.dtypes import FLOATS, HALVES, INTEGERS, DType
from onnxfuse.custom_ops.table.activations import LARGEST
from onnxfuse.custom_ops.tracing import trace_values
from onnxfuse.measuring import comparing
from onnxfuse.measuring.running import session_options
from onnxfuse.optimizing.trials import Arrays
from onnxfuse.runtime.providers import CPU

_EXACT = frozenset(
    """Abs Add Cast CastLike Ceil Clip Constant Div Floor Identity LeakyRelu Max Min Mul Neg PRelu
    Relu ReduceMax ReduceMin Round Sign Sub Where""".split()  # noqa: SIM905
)
_CASTS = ("Cast", "CastLike")
# In ONNX Runtime these have float32's accuracy in float64 too.
_THROUGH_FLOAT32 = ("Gelu", "GroupNormalization")
_SUMS = frozenset({"BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "Mean", "Sum"})
# ONNX Runtime's activations are good to about this much of 1, not of their result.
_NUDGES = {DType.float32: 2e-6, DType.float64: 1e-13, DType.float16: 2**-11, DType.bfloat16: 2**-8}
_NUDGED_PAIRS = 8
_MARGIN = 4
_SHORT_SUM = 1 << 14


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
    given, made = (
        [helper.make_tensor_value_info(*pair, None) for pair in side.items()]
        for side in (inputs, outputs)
    )
    return helper.make_model(
        helper.make_graph(nodes, "region", given, made), opset_imports=imports, ir_version=10
    )


class Reference:
    """A function's nodes, unfused. Half-precision arithmetic is widened to float32, as in a kernel.

    `may_round` says that any half-precision value might be rounded, as between two kernels.
    """

    def __init__(
        self, function: onnx.FunctionProto, types: Mapping[str, DType], *, may_round: bool = False
    ) -> None:
        self.function, self.types, self.may_round = function, types, may_round
        self._declared = [helper.tensor_dtype_to_np_dtype(types[y]) for y in function.output]
        draft = _Draft(self, is_nudged=False)
        self._exact, self._joins = _runner(draft.model()), draft.joins

    @classmethod
    def of(cls, body: Body) -> Reference:
        """The reference for a region."""
        function = functions.write_function("Region", body, ())
        names = [*function.input, *(name for node in function.node for name in node.output)]
        types = [tensor.dtype for tensor in trace_values(body)]
        return cls(function, dict(zip(names, types, strict=True)))

    def __call__(self, inputs: Arrays) -> Arrays:
        """The outputs, rounded to their declared types. Raises if the inputs do not fit."""
        results = self._exact(dict(zip(self.function.input, inputs, strict=True)))
        parts = iter(results[len(self._declared) :])
        for count, axis in self._joins:
            # ONNX Runtime lets an empty part have any shape, and leaves its place unwritten.
            np.concatenate(list(itertools.islice(parts, count)), axis)
        return self.rounded(results)

    def judge(self, inputs: Arrays, actual: Arrays, expected: Arrays) -> str | None:
        """How `actual` is wrong, unless rounding inside the function explains the difference."""
        bounds = list(map(comparing.tolerance, self._declared))

        def problem(truth: Arrays, noises: Sequence[Any]) -> str | None:
            results = (
                comparing.compare(got, wanted, rtol=bound, atol=bound + noise)
                for got, wanted, bound, noise in zip(actual, truth, bounds, noises, strict=True)
            )
            return next(
                (f"output {n} {r.problem}" for n, r in enumerate(results) if r.problem), None
            )

        if not problem(expected, [0] * len(expected)):
            return None
        found = problem(expected, noises := self._noises(inputs, expected))
        if found and any((n.domain, n.op_type) in table.REDUCTIONS for n in self.function.node):
            # Over a million terms, ONNX Runtime's running sum drifts. NumPy adds them in pairs.
            with contextlib.suppress(Exception):  # onnx's evaluator lacks some ops
                evaluate = _evaluator(_Draft(self, is_nudged=False).model())
                exact = self.rounded(evaluate(dict(zip(self.function.input, inputs, strict=True))))
                return problem(exact, noises) and found
        return found

    def _noises(self, inputs: Arrays, expected: Arrays) -> Arrays:
        draft, rng = _Draft(self, is_nudged=True), np.random.default_rng(0)
        run, given = _runner(draft.model()), dict(zip(self.function.input, inputs, strict=True))
        still = run(given | {name: np.zeros((), t.name) for name, (t, _) in draft.nudges.items()})
        shapes = [array.shape for array in still[len(expected) :]]
        sizes = [
            size * (max(math.sqrt(math.prod(shape) / _SHORT_SUM), 1) if name in draft.sums else 1)
            for (name, (_, size)), shape in zip(draft.nudges.items(), shapes, strict=True)
        ]
        noises = [np.zeros(array.shape) for array in expected]
        for trial in range(_NUDGED_PAIRS):
            # A norm cancels a nudge that all elements share, and a sum cancels any other.
            signs = [rng.choice([-1.0, 1.0], shape if trial % 2 else ()) for shape in shapes]
            signs = [sign * rng.uniform(0.6, 1) for sign in signs]
            signs = signs if trial else [np.ones(())] * len(shapes)
            # In opposite pairs, so that a value next to a step crosses it in one of them.
            for side in (1, -1):
                nudges = {
                    name: np.asarray(side * size * sign, dtype.name)
                    for (name, (dtype, _)), size, sign in zip(
                        draft.nudges.items(), sizes, signs, strict=True
                    )
                }
                moved = map(
                    comparing.distances, self.rounded(run(given | nudges)), expected, strict=False
                )
                noises = list(map(np.maximum, noises, moved, strict=True))
        # Where a nudge changes a result wholesale, any result is as good as another.
        return [
            np.where(noise > 0.1 * comparing.magnitudes(array) + 1e-3, np.inf, _MARGIN * noise)
            for noise, array in zip(noises, expected, strict=True)
        ]

    def rounded(self, outputs: Arrays) -> Arrays:
        """The outputs as their declared types hold them."""
        with np.errstate(over="ignore", invalid="ignore"):
            return [
                np.asarray(array).astype(dtype).astype(array.dtype)
                for array, dtype in zip(outputs, self._declared, strict=False)
            ]


class _Draft:
    """A reference's model. A nudged one has an input for each value that rounding might move, and
    an output that shows the value's shape."""

    def __init__(self, reference: Reference, *, is_nudged: bool) -> None:
        self.function, self.types = reference.function, reference.types
        self.is_nudged, self.may_round = is_nudged, is_nudged and reference.may_round
        self.opset = next(entry.version for entry in self.function.opset_import if not entry.domain)
        self.nodes: list[onnx.NodeProto] = []
        self.nudges: dict[str, tuple[DType, float]] = {}
        self.shown: dict[str, int] = {}
        self.joins: list[tuple[int, int]] = []
        """Without nudges, Concat's parts are shown. These are their number and axis."""
        self.sums: set[str] = set()
        """The nudges of sums, which ONNX Runtime takes in order, so that their error grows."""
        for node in self.function.node:
            self._copy(node)

    def model(self) -> onnx.ModelProto:
        inputs, outputs = (
            {name: int(self.types[name].widened) for name in names}
            for names in (self.function.input, self.function.output)
        )
        inputs |= {name: dtype for name, (dtype, _) in self.nudges.items()}
        # Version 9 brought Where, and took nothing from a region's ops but `spatial`.
        imports = [
            helper.make_opsetid(entry.domain, entry.version if entry.domain else max(self.opset, 9))
            for entry in self.function.opset_import
        ]
        return model_of(self.nodes, inputs, outputs | self.shown, imports)

    def _copy(self, original: onnx.NodeProto) -> None:
        node, name = copy.deepcopy(original), original.output[0]
        dtype = self.types[name]
        is_narrowed = dtype in HALVES and node.op_type in (*_CASTS, "Constant", "DequantizeLinear")
        if dtype in HALVES and node.op_type in _CASTS:
            node = helper.make_node("Cast", node.input[:1], [name], to=DType.float32)
        elif dtype in HALVES and node.op_type == "Clip":
            self._state_bounds(node, LARGEST[dtype])
        elif node.op_type == "BatchNormalization":
            kept = [attribute for attribute in node.attribute if attribute.name != "spatial"]
            node.ClearField("attribute")
            node.attribute.extend(kept)
        elif node.op_type == "Pad" and any(node.input[3:]):
            # ONNX's inference takes axes of an unknown rank for absent, and refuses the pads.
            flat = self._add("Constant", value=numpy_helper.from_array(np.array([-1], np.int64)))
            node.input[3] = self._add("Reshape", node.input[3], flat)
        elif node.op_type == "Concat" and not self.is_nudged:
            self.shown |= {self._add("Identity", part): dtype.widened for part in node.input}
            self.joins.append((len(node.input), helper.get_node_attr_value(node, "axis")))
        earlier = len(self.nudges)
        if self.is_nudged and node.input and self.types[node.input[0]] in FLOATS:
            self._nudge_operands(node, dtype)
        self.nodes.append(node)
        result = node.output[0] = f"{name}_raw"
        if self.is_nudged and dtype in FLOATS and not _is_exact(node):
            result = self._shifted(result, dtype.widened, _step_for(node, dtype))
        if (node.domain, node.op_type) in table.REDUCTIONS:
            self.sums.update(list(self.nudges)[earlier:])
        if self.is_nudged and node.op_type in ("InstanceNormalization", "LayerNormalization"):
            result = self._add("Add", result, self._cancellation(node, dtype.widened))
        if self.is_nudged and dtype in FLOATS and node.op_type in ("ReduceMax", "ReduceMin"):
            result = self._add("Add", result, self._nan_in_row(node, dtype.widened))
        if dtype in HALVES and self.may_round and node.op_type != "Constant":
            moved, step = self._scaled(result, DType.float32, _NUDGES[dtype])
            is_up = self._add("Greater", step, self._number(0, DType.float32))
            self._add("Where", is_up, self._narrowed(moved, dtype), moved)
        elif is_narrowed:
            self._narrowed(result, dtype)
        self.nodes[-1].output[0] = name

    def _nudge_operands(self, node: onnx.NodeProto, result: DType) -> None:
        position = int(node.op_type == "Div")
        x, dtype = node.input[position], self.types[node.input[0]].widened
        is_sum = node.op_type in _SUMS or (node.domain, node.op_type) in table.REDUCTIONS
        if node.op_type in _CASTS and result in INTEGERS:  # out of range, it is unspecified
            fits = self._add("Less", self._add("Abs", x), self._number(2**31, dtype))
            x = self._add("Where", fits, x, self._nudge(x, dtype, 77))
        elif node.op_type in ("Div", "Pow", "Reciprocal"):  # the sign of a zero is not promised
            is_zero = self._add(
                "Sub", self._number(1, dtype), self._add("Abs", self._add("Sign", x))
            )
            flips = self._add("Mul", is_zero, self._nudge(x, dtype, 2))
            x = self._add("Mul", x, self._add("Add", flips, self._number(1, dtype)))
        elif node.op_type == "Equal":  # a nudge would jump over the one value that is equal
            gap = self._add("Abs", self._add("Sub", x, node.input[1]))
            reach = self._add("Sub", self._shifted(x, dtype, _MARGIN * _NUDGES[dtype]), x)
            x = self._add("Where", self._add("Less", gap, reach), node.input[1], x)
        elif is_sum and not _is_exact(node):  # its error follows the terms, not the result
            x = self._scaled(x, dtype, _step_for(node, dtype))[0]
        node.input[position] = x

    def _cancellation(self, norm: onnx.NodeProto, dtype: DType) -> str:
        """ONNX Runtime scales a row and its mean apart, and only then subtracts."""
        x, scale = norm.input[:2]
        shape = self._add("Shape", x)
        if norm.op_type == "LayerNormalization":
            del norm.output[1:]
            norm.output.extend(f"{norm.output[0]}_{what}" for what in ("mean", "gain"))
            ratio = self._add("Cast", self._add("Mul", *norm.output[1:]), to=dtype)
        else:
            epsilon = next((a.f for a in norm.attribute if a.name == "epsilon"), 1e-5)
            rows = self._add(
                "Constant", value=numpy_helper.from_array(np.array([0, 0, -1], np.int64))
            )
            x = self._add("Reshape", x, rows)
            centred = self._add("Sub", x, mean := self._add("GlobalAveragePool", x))
            variance = self._add("GlobalAveragePool", self._add("Mul", centred, centred))
            spread = self._add("Sqrt", self._add("Add", variance, self._number(epsilon, dtype)))
            ratio = self._add("Div", mean, spread)
        largest = self._add("Mul", ratio, self._add("ReduceMax", self._add("Abs", scale)))
        error = self._add("Mul", largest, self._nudge(x, dtype, _NUDGES[dtype] / 32))
        whole = self._add("Expand", error, self._add("Shape", x))
        return self._add("Reshape", whole, shape)

    def _nan_in_row(self, extreme: onnx.NodeProto, dtype: DType) -> str:
        """NaN for a row that has one, else 0. In ONNX Runtime, a NaN wins only in some places."""
        flags = self._add("Cast", self._add("IsNaN", extreme.input[0]), to=dtype)
        found = self._add("ReduceMax", flags, *extreme.input[1:])
        self.nodes[-1].attribute.extend(extreme.attribute)
        zero = self._number(0, dtype)
        return self._add(
            "Where", self._add("Greater", found, zero), self._number(np.nan, dtype), zero
        )

    def _state_bounds(self, clip: onnx.NodeProto, largest: float) -> None:
        """An omitted bound is the largest number of the declared type, not of float32."""
        clip.input.extend([""] * (3 - len(clip.input)) * (self.opset >= 11))
        for position, key, bound in ((1, "min", -largest), (2, "max", largest)):
            if self.opset >= 11:
                clip.input[position] = clip.input[position] or self._number(bound, DType.float32)
            elif all(attribute.name != key for attribute in clip.attribute):
                clip.attribute.append(helper.make_attribute(key, bound))

    def _narrowed(self, x: str, dtype: DType) -> str:
        # ONNX Runtime drops a pair of casts that stand side by side.
        narrow = self._add("Identity", self._add("Cast", x, to=dtype))
        return self._add("Cast", narrow, to=DType.float32)

    def _scaled(self, x: str, dtype: DType, size: float) -> tuple[str, str]:
        """`x` times one plus a nudge, and the nudge."""
        step = self._nudge(x, dtype, size)
        return self._add("Mul", x, self._add("Add", step, self._number(1, dtype))), step

    def _shifted(self, x: str, dtype: DType, size: float) -> str:
        """`x` plus a nudge times `|x| + 1`, in a form that leaves Inf as it is."""
        step = self._nudge(x, dtype, size)
        outward = self._add("Mul", step, self._add("Sign", x))
        factor = self._add("Add", outward, self._number(1, dtype))
        return self._add("Add", self._add("Mul", x, factor), step)

    def _nudge(self, x: str, dtype: DType, size: float) -> str:
        self.shown[self._add("Identity", x)] = dtype
        self.nudges[name := f"nudge{len(self.nudges)}"] = dtype, size
        return name

    def _number(self, value: float, dtype: DType) -> str:
        return self._add("Constant", value=numpy_helper.from_array(np.array(value, dtype.name)))

    def _add(self, op_type: str, *operands: str, **attributes: Any) -> str:
        name = f"extra{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, operands, [name], **attributes))
        return name


def _is_exact(node: onnx.NodeProto) -> bool:
    return node.op_type in _EXACT or (node.domain, node.op_type) in table.VIEWS


def _step_for(node: onnx.NodeProto, dtype: DType) -> float:
    return _NUDGES[DType.float32 if node.op_type in _THROUGH_FLOAT32 else dtype.widened]


def _runner(model: onnx.ModelProto) -> Callable[[dict[str, NDArray[Any]]], Arrays]:
    """ONNX Runtime's CPU provider or, where that lacks a kernel, onnx's own evaluator."""
    with contextlib.suppress(ort.capi.onnxruntime_pybind11_state.NotImplemented):
        session = ort.InferenceSession(model.SerializeToString(), single_threaded(), [CPU])
        return lambda feeds: list(session.run(None, feeds))
    return _evaluator(model)


def _evaluator(model: onnx.ModelProto) -> Callable[[dict[str, NDArray[Any]]], Arrays]:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)

    def evaluate(feeds: dict[str, NDArray[Any]]) -> Arrays:
        with np.errstate(all="ignore"):
            return list(map(np.asarray, evaluator.run(None, feeds)))

    return evaluate
