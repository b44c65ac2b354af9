"""Random valid graphs of everything that onnxfuse fuses, each with three sets of inputs.

A dimension is a triple: its size in each of the three runs. So the builder knows every shape, while
the model may declare a number, a name, or nothing.
"""

import functools
import math
import random
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from onnxfuse.custom_ops import table
from onnxfuse.custom_ops.dtypes import FLOATS, HALVES, INTEGERS, DType
from onnxfuse.optimizing.reference import model_of, single_threaded
from onnxfuse.runtime.providers import CPU

RUNS = range(3)
ONE = (1, 1, 1)
LARGEST = 40_000
MILD = (0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -2.5, 1e-20, 30.0, -30.0)
EXTREME = (math.nan, math.inf, -math.inf, 1e-45, -1e-39, 6e-8, 100.0, -100.0, 6e4, 3e38, -3e38)
_TYPE_NAMES = {DType.float32: "float", DType.float64: "double"}
_served = {}


class Misfit(Exception):
    """The op that was drawn does not suit the value that was drawn."""


def require(condition):
    if not condition:
        raise Misfit


def fixed(size):
    return (size,) * len(RUNS)


def each(function, *dims):
    return tuple(map(function, *dims, strict=False))


def product(dims):
    return tuple(math.prod(dim[run] for dim in dims) for run in RUNS)


def broadcast(*shapes):
    try:
        runs = [np.broadcast_shapes(*(at(shape, run) for shape in shapes)) for run in RUNS]
    except ValueError:
        raise Misfit from None
    return list(zip(*runs, strict=True))


def at(shape, run):
    return tuple(dim[run] for dim in shape)


@functools.cache
def is_allowed(op_type, opset, dtype, position=0):
    """Whether the standard has the op, for an input of this type."""
    if not onnx.defs.has(op_type, opset):
        return False
    formal = onnx.defs.get_schema(op_type, opset).inputs[position]
    return f"tensor({_TYPE_NAMES.get(dtype, dtype.name)})" in formal.types


def _is_served(node, types, opset):
    """Whether ONNX Runtime's CPU provider has a kernel for a node, with halves widened."""
    inputs = {name: types[name].widened for name in node.input if name}
    key = node.op_type, opset, *inputs.values()
    if key not in _served:
        outputs = {name: types[name].widened for name in node.output}
        model = model_of([node], inputs, outputs, [helper.make_opsetid("", opset)])
        options = single_threaded()
        options.log_severity_level = 4
        try:
            _served[key] = bool(ort.InferenceSession(model.SerializeToString(), options, [CPU]))
        except ort.capi.onnxruntime_pybind11_state.NotImplemented:
            _served[key] = False
    return _served[key]


@dataclass(frozen=True)
class Value:
    name: str
    dtype: DType
    shape: list


@dataclass(frozen=True)
class Example:
    model: onnx.ModelProto
    feeds: list
    types: dict
    """Of every value, by name."""


class Builder:
    """A graph in the making. `random_ops` has the steps that extend it."""

    def __init__(self, seed, dtypes, *, is_plain=False):
        """A plain graph computes no shapes, and so can be the body of one region."""
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.dtypes, self.is_plain = dtypes, is_plain
        self.opset = self.pick(self.random.randint(7, 26), self.random.randint(13, 26))
        self.nodes, self.inputs, self.initializers = [], [], []
        self.values, self.types, self.contents = [], {}, {}
        self.is_static, self.may_be_empty = self.chance(0.2), self.chance(0.25)

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def dim(self):
        if self.is_static or self.chance(0.5):
            return fixed(self.pick(1, 2, 2, 3, 4, 4, 5, 6, 8, 12, 16, 17, 32, 48))
        last = 0 if self.may_be_empty and self.chance(0.4) else self.pick(1, 1, 2, 9)
        return self.pick(2, 3, 4, 6, 8), self.pick(1, 5, 7, 16, 36, 67), last

    def shape(self):
        if self.chance(0.06):  # more axes than a box has loops
            return [self.pick(fixed(2), fixed(3), (2, 3, 1)) for _ in range(self.pick(6, 7, 8))]
        while True:
            shape = [self.dim() for _ in range(self.pick(0, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 5))]
            if shape and self.chance(0.08):
                shape[-1] = fixed(self.pick(130, 768, 1031, 2500, 9000))
            if max(product(shape)) <= LARGEST // 2:
                return shape

    def new(self, dtype, shape):
        require(max(product(shape)) <= LARGEST and len(shape) <= 9)
        name = f"v{len(self.types)}"
        self.types[name] = dtype
        return Value(name, dtype, list(shape))

    def input(self, dtype, shape, contents=None):
        value = self.new(dtype, shape)
        self.inputs.append(value)
        self.contents[value.name] = contents
        return value

    def constant(self, dtype, array):
        array = np.asarray(array).astype(helper.tensor_dtype_to_np_dtype(dtype))
        value = self.new(dtype, map_fixed(array.shape))
        tensor = numpy_helper.from_array(array, value.name)
        if self.is_plain or self.opset < 9 or dtype is DType.bfloat16 or self.chance(0.7):
            self.initializers.append(tensor)
        else:
            self.nodes.append(helper.make_node("Constant", [], [value.name], value=tensor))
        return value

    def weight(self, dtype, shape, *, positive=False):
        """A constant where the shape allows, mostly."""
        if any(dim != fixed(dim[0]) for dim in shape) or self.chance(0.25):
            contents = [abs(self.draw(dtype, at(shape, run))) + 1 for run in RUNS]
            return self.input(dtype, shape, contents if positive else None)
        array = self.draw(dtype, at(shape, 0), (0.0, 1.0, -1.0, 0.5, 2.0))
        return self.constant(dtype, abs(array) + 1 if positive else array)

    def integers(self, items):
        """A shape operand, from numbers and dimensions: constant, computed or fed."""
        dims = [item if isinstance(item, tuple) else fixed(item) for item in items]
        if all(dim == fixed(dim[0]) for dim in dims) and self.chance(0.9):
            return self.constant(DType.int64, at(dims, 0))
        if not self.is_plain and self.opset >= 9 and dims and self.chance(0.7):
            parts = [self._computed(dim) for dim in dims]
            return self.op("Concat", parts, [fixed(len(dims))], is_data=False, axis=0)
        return self.input(DType.int64, [fixed(len(dims))], [at(dims, run) for run in RUNS])

    def _computed(self, dim):
        holder = next((value for value in self.values if dim in value.shape), None)
        if dim == fixed(dim[0]):
            return self.constant(DType.int64, dim[:1])
        if holder is None:
            return self.input(DType.int64, [ONE], [[size] for size in dim])
        rank = [fixed(len(holder.shape))]
        shape = self.op("Shape", [holder], rank, DType.int64, is_data=False)
        axis = self.constant(DType.int64, [holder.shape.index(dim)])
        return self.op("Gather", [shape, axis], [ONE], is_data=False)

    def operand(self, dtype, shape, *, may_grow=True):
        """Something that broadcasts with `shape`."""
        others = [v for v in self.values if v.dtype is dtype and _fits(v.shape, shape, may_grow)]
        if others and self.chance(0.45):
            return self.random.choice(others)
        if self.chance(0.2):
            return self.weight(dtype, [ONE] * self.random.randint(0, len(shape) + may_grow))

        def vary(dim):
            if dim == ONE and may_grow and self.chance(0.3):
                return self.dim()
            sometimes = tuple(1 if self.chance(0.5) else size for size in dim)
            return self.pick(dim, dim, dim, dim, ONE, ONE, dim if self.is_static else sometimes)

        own = [vary(dim) for dim in shape[self.pick(0, self.random.randint(0, len(shape))) :]]
        if may_grow and len(own) == len(shape) and self.chance(0.1):
            own.insert(0, self.dim())
        value = self.pick(self.input, self.weight)(dtype, own)
        self.values += [value] * (value in self.inputs and self.chance(0.3))
        return value

    def op(self, op_type, inputs, shape, dtype=None, *, is_data=True, **attributes):
        return self.multiple(op_type, inputs, [shape], dtype, is_data=is_data, **attributes)[0]

    def multiple(self, op_type, inputs, shapes, dtype=None, *, is_data=True, **attributes):
        data = inputs[op_type == "Where"]
        require(is_allowed(op_type, self.opset, data.dtype, int(op_type == "Where")))
        outputs = [self.new(dtype or data.dtype, shape) for shape in shapes]
        names = [[value.name if value else "" for value in side] for side in (inputs, outputs)]
        self.nodes.append(helper.make_node(op_type, *names, **attributes))
        require("Cast" in op_type or _is_served(self.nodes[-1], self.types, self.opset))
        self.values += outputs * is_data
        return outputs

    def apply(self, op_type, *inputs, dtype=None, **attributes):
        shape = broadcast(*(value.shape for value in inputs))
        return self.op(op_type, inputs, shape, dtype, **attributes)

    def attempt(self, step):
        """Takes a step from a recent value, or leaves everything as it was."""
        lists = self.nodes, self.inputs, self.initializers, self.values
        lengths = list(map(len, lists))
        x = self.pick(self.values[-1], self.values[-1], self.random.choice(self.values))
        try:
            step(self, x)
        except Misfit:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            return False
        return True

    def draw(self, dtype, shape, special=()):
        if dtype is DType.bool:
            return np.asarray(self.rng.random(shape) < 0.5)
        if dtype in FLOATS:
            values = self.rng.standard_normal(shape) * 2
        else:
            limits = np.iinfo(dtype.name)
            values = self.rng.integers(max(limits.min, -20), 20, shape).astype(dtype.name)
            special = (limits.min, limits.max, 0, 1) if math.inf in special else ()
        if special:
            picked = self.rng.choice(np.array(special, np.asarray(values).dtype), shape)
            values = np.where(self.rng.random(shape) < 0.3, picked, values)
        return np.asarray(values)

    def declare(self, value, *, is_input):
        def name(dim):
            if not is_input and self.chance(0.6):
                return None
            if dim == fixed(dim[0]) and (not is_input or self.chance(0.85)):
                return dim[0]
            return "n" + "_".join(map(str, dim)) if is_input and self.chance(0.85) else None

        has_rank = not is_input or self.chance(0.95)
        dims = [name(dim) for dim in value.shape] if has_rank else None
        return helper.make_tensor_value_info(value.name, value.dtype, dims)

    def finish(self):
        read = {name for node in self.nodes for name in node.input}
        made = {name for node in self.nodes for name in node.output}
        results = [value for value in self.values if value.name in made]
        outputs = [
            value
            for value in results
            if value is results[-1] or self.chance(0.15 if value.name in read else 0.9)
        ]
        inputs = [value for value in self.inputs if value.name in read]
        graph = helper.make_graph(
            self.nodes,
            "random",
            [self.declare(value, is_input=True) for value in inputs],
            [self.declare(value, is_input=False) for value in outputs],
            self.initializers,
        )
        imports = [helper.make_opsetid("", self.opset)]
        oldest = max(helper.find_min_ir_version_for(imports), 8 if self.is_plain else 4)
        model = helper.make_model(graph, opset_imports=imports, ir_version=oldest)
        # What a sum over NaN and Inf gives depends on its order, also in ONNX Runtime.
        is_orderly = all(
            ("", node.op_type) not in table.REDUCTIONS
            and node.op_type not in ("MatMul", "Gemm", "Conv", "ConvTranspose")
            for node in self.nodes
        )
        specials = (), MILD + EXTREME * is_orderly, MILD
        feeds = [{v.name: self._feed(v, run, specials[run]) for v in inputs} for run in RUNS]
        return Example(model, feeds, self.types)

    def _feed(self, value, run, special):
        given = self.contents[value.name]
        array = given[run] if given else self.draw(value.dtype, at(value.shape, run), special)
        with np.errstate(over="ignore"):
            return np.asarray(array).astype(helper.tensor_dtype_to_np_dtype(value.dtype))


def map_fixed(sizes):
    return [fixed(size) for size in sizes]


def _fits(own, shape, may_grow):
    try:
        return broadcast(own, shape) == shape or may_grow
    except Misfit:
        return False


def random_example(seed, steps, *, is_plain=False, with_bfloat16=False):
    """A graph of a few of `steps`."""
    dtypes = [dtype for dtype in DType if with_bfloat16 or dtype is not DType.bfloat16]
    builder = Builder(seed, dtypes, is_plain=is_plain)
    common = [DType.float32] * 6 + [DType.float64, *sorted(HALVES.intersection(dtypes))]
    rare = [DType.bool, *sorted(INTEGERS)]
    wanted, taken = builder.random.randint(2, builder.pick(7, 7, 7, 20)), 0
    for tries in range(1000):
        if tries % 200 == 0 and not taken:
            dtype = builder.random.choice(builder.pick(common, common, common, common, rare))
            builder.values[:] = [builder.input(dtype, builder.shape())]
        taken += builder.attempt(builder.random.choice(steps))
        if taken == wanted:
            break
    return builder.finish()
