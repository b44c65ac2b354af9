"""Random graphs of views and shape arithmetic, like those that exporters write."""

import itertools
import math

import numpy as np
import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors
from support import parse, truth

REFUSALS = (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException)
INPUTS = {"x": ("A", "B", 4), "y": ("C", "D", 4), "z": ("E", 1)}


class Builder:
    """Tracks only ranks, so some graphs fail on some inputs, as real ones do."""

    def __init__(self, random):
        self.random, self.opset = random, random.choice([11, 13, 15, 18, 21])
        self.lines, self.ranks = [], {name: len(shape) for name, shape in INPUTS.items()}

    def op(self, op_type, *inputs, rank=None):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {op_type}({', '.join(inputs)})")
        if rank is not None:
            self.ranks[name] = rank
        return name

    def ints(self, *values):
        return self.op(f"Constant<value = int64[{len(values)}] {{{str(list(values))[1:-1]}}}>")

    def int(self, value):
        return self.op(f"Constant<value = int64 {{{value}}}>")

    def along(self, op_type, value, axis, rank=None):
        if self.opset < 13:
            return self.op(f"{op_type}<axes = [{axis}]>", value, rank=rank)
        return self.op(op_type, value, self.ints(axis), rank=rank)

    def tensor(self):
        return self.random.choice(list(self.ranks)[-4:] + list(self.ranks))

    def dim(self, value, axis):
        scalar = self.op("Gather", self.op("Shape", value), self.int(axis))
        return self.along("Unsqueeze", scalar, 0)

    def number(self, depth=2):
        """A vector of one integer."""
        pick, value = self.random.choice, self.tensor()
        kind = pick(["constant", "dim", "dim", "computed"][: 4 if depth else 3])
        if kind == "constant":
            return self.ints(pick([-2, -1, 0, 1, 2, 3]))
        if kind == "dim":
            return self.dim(value, self.random.randrange(self.ranks[value]))
        a, op_type = (
            self.number(depth - 1),
            pick(["Add", "Sub", "Mul", "Div", "Mod", "Where", "Max"]),
        )
        if op_type in ("Div", "Mod"):
            return self.op(op_type, a, self.ints(pick([2, 3])))
        b = self.number(depth - 1)
        if op_type == "Where":
            return self.op("Where", self.op(pick(["Equal", "Less"]), a, b), self.ints(1), a)
        if op_type == "Max":
            op_type = pick(["Max", "Min"]) if self.opset > 11 else "Add"
        return self.op(op_type, a, b)

    def vector(self, items):
        return self.op("Concat<axis = 0>", *items)

    def reshape(self, x, rank):
        random, dims = self.random, [self.dim(x, axis) for axis in range(rank)]
        if random.random() < 0.3:
            random.shuffle(dims)
        if rank > 1 and random.random() < 0.5:
            at = random.randrange(rank - 1)
            dims[at : at + 2] = [self.op("Mul", *dims[at : at + 2])]
        if random.random() < 0.4:
            dims.insert(random.randrange(len(dims) + 1), self.ints(1))
        literal = self.opset > 13 and random.random() < 0.3
        # ONNX forbids -1 beside a literal zero.
        for special, chance in ((-1, 0 if literal else 0.4), (0, 0.1)):
            if random.random() < chance:
                dims[random.randrange(len(dims))] = self.ints(special)
        self.op("Reshape" + "<allowzero = 1>" * literal, x, self.vector(dims), rank=len(dims))

    def step(self):
        pick, x, other = self.random.choice, self.tensor(), self.tensor()
        rank = self.ranks[x]
        axis = self.random.randrange(rank)
        match self.random.randrange(18):
            case 0 | 1 | 2:
                self.reshape(x, rank)
            case 3 | 4:
                self.op(f"Transpose<perm = {self.random.sample(range(rank), rank)}>", x, rank=rank)
            case 5:
                wide = self.along("Unsqueeze", x, axis, rank + 1)
                if pick([True, False]):
                    self.along("Squeeze", wide, axis, rank)
            case 6 | 7:
                start = pick([self.number(), self.ints(0), self.ints(-1)])
                end = pick([self.number(), self.ints(2**63 - 1), self.ints(-(2**63))])
                step = self.ints(pick([1, 1, 2, -1]))
                self.op("Slice", x, start, end, self.ints(axis), step, rank=rank)
            case 8:
                wider = max(rank, self.ranks[other])
                operand = pick([other, self.op("Expand", other, self.op("Shape", x))])
                self.op(pick(["Add", "Mul", "Max"]), x, operand, rank=wider)
            case 9:
                second = self.op("Slice", x, self.ints(0), self.number(), self.ints(axis))
                self.op(f"Concat<axis = {axis}>", x, second, rank=rank)
            case 10:
                pads = [self.ints(0)] * (2 * rank)
                pads[self.random.randrange(2 * rank)] = self.op("Abs", self.number(1))
                self.op("Pad", x, self.vector(pads), rank=rank)
            case 11:
                limit = self.along("Squeeze", self.number(), 0)
                steps = self.op("Range", self.int(pick([0, 1])), limit, self.int(pick([1, 2, -1])))
                self.op("Cast<to = 1>", self.op("Mul", steps, self.number(1)), rank=1)
            case 12:
                self.op(f"Flatten<axis = {axis}>", x, rank=2)
            case 13:
                neutral = pick(["0.0", "-0.0", "1.0"])
                constant = self.op(f"Constant<value = float[1,1] {{{neutral}}}>")
                self.op(pick(["Add", "Sub", "Mul"]), x, constant, rank=max(rank, 2))
            case 14:
                self.op("Cast<to = 1>", self.op(f"Cast<to = {pick([1, 6, 11])}>", x), rank=rank)
            case 15:
                ones = self.op("ConstantOfShape<value = float[1] {1}>", self.op("Shape", other))
                self.op("Mul", x, ones, rank=max(rank, self.ranks[other]))
            case 16:
                target = [self.op("Abs", self.number(1))] + [self.dim(x, a) for a in range(rank)]
                self.op("Expand", x, self.vector(target), rank=rank + 1)
            case 17 if rank > 1:
                perm = [*range(rank - 2), rank - 1, rank - 2]
                mirror = self.op(
                    f"Transpose<perm = {perm}>", other if self.ranks[other] == rank else x
                )
                self.op("MatMul", x, mirror, rank=rank)


def random_model(random):
    builder = Builder(random)
    for _ in range(random.randint(2, 7)):
        builder.step()
    results = [builder.op("Neg", name) for name in list(builder.ranks)[-2:]]
    results.append(builder.op("Cast<to = 1>", builder.number()))
    inputs = ", ".join(f"float[{','.join(map(str, dims))}] {name}" for name, dims in INPUTS.items())
    outputs = ", ".join(f"float[] {name}" for name in results)
    return parse(f"g ({inputs}) => ({outputs}) {{ {' '.join(builder.lines)} }}", builder.opset)


def runs(model):
    """The feeds on which the model runs, with its outputs. Some are empty, some broadcast."""
    for (a, b), narrow in itertools.product([(2, 3), (1, 1), (0, 3), (2, 0)], [False, True]):
        shapes = {
            "x": (a, b, 4),
            "y": (1, b, 4) if narrow else (a, b, 4),
            "z": (1 if narrow else b, 1),
        }
        feeds = {
            name: np.arange(math.prod(shape), dtype=np.float32).reshape(shape) / 2 - 3
            for name, shape in shapes.items()
        }
        try:
            yield feeds, truth(model, feeds)
        except REFUSALS:
            continue


def expose(model):
    """A copy in which each value of the main graph is an output."""
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    names = [name for node in model.graph.node for name in node.output if name]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return exposed
