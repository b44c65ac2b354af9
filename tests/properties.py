"""What must hold of every example from `random_graphs`."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper
from random_graphs import random_example
from random_ops import MIXES, PRODUCTS
from support import as_one_region, assert_repeatable

import onnxfuse
from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.dtypes import FLOATS, DType
from onnxfuse.custom_ops.functions import read_body
from onnxfuse.custom_ops.lowering import lower
from onnxfuse.files import loading, saving
from onnxfuse.optimizing.reference import Reference, single_threaded
from onnxfuse.patterns.facts import infer
from onnxfuse.patterns.legality import check_views
from onnxfuse.patterns.steps import read_step
from onnxfuse.runtime.providers import CPU


def whole_example(seed, **keywords):
    return random_example(seed, MIXES[seed % len(MIXES)] + PRODUCTS, **keywords)


def dressed(example):
    """An example's model, now and then in another form that computes the same."""
    model = onnx.ModelProto.FromString(example.model.SerializeToString())
    graph, form = model.graph, len(example.types) % 8
    inputs, outputs = ([value.name for value in side] for side in (graph.input, graph.output))
    nodes, weights = list(graph.node), [tensor.name for tensor in graph.initializer]
    if form == 0:  # a branch, which captures inputs and weights
        inner = [helper.make_node("Identity", [name], [f"{name}_in"]) for name in outputs]
        results = [
            helper.make_tensor_value_info(f"{y}_in", example.types[y], None) for y in outputs
        ]
        branch = helper.make_graph(nodes + inner, "branch", [], results)
        graph.initializer.append(helper.make_tensor("is_taken", DType.bool, [], [True]))
        names = [f"{name}_out" for name in outputs]
        nodes = [
            helper.make_node("If", ["is_taken"], names, then_branch=branch, else_branch=branch)
        ]
        for value, name in zip(graph.output, names, strict=True):
            value.name = name
    elif form == 1:  # the user's own function
        given = inputs + weights
        function = helper.make_function("user", "F", given, outputs, nodes, model.opset_import)
        model.functions.append(function)
        model.opset_import.append(helper.make_opsetid("user", 1))
        nodes = [helper.make_node("F", given, outputs, domain="user")]
        model.ir_version = max(model.ir_version, 8)
    elif form == 2:  # weights that a caller might override
        for tensor in graph.initializer:
            if tensor.data_type in FLOATS:
                graph.input.append(
                    helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
    if form < 2:
        graph.ClearField("node")
        graph.node.extend(nodes)
    return model


def plain_example(seed):
    return random_example(seed, MIXES[seed % len(MIXES)], is_plain=True, with_bfloat16=True)


def widened(arrays):
    return [a.astype(DType[a.dtype.name].widened.name) for a in arrays]


class Judge:
    """Holds models to what an example's own nodes give in ONNX Runtime, unoptimised."""

    def __init__(self, example, *, may_round):
        self.example, graph = example, example.model.graph
        constants = [helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
        sides = ([value.name for value in side] for side in (graph.input, graph.output))
        nodes, imports = [*constants, *graph.node], example.model.opset_import
        function = helper.make_function("", "", *sides, nodes, imports)
        self.reference = Reference(function, example.types, may_round=may_round)
        self.expected = [self.reference(widened(feed.values())) for feed in example.feeds]

    def problem(self, session):
        for run, (feed, expected) in enumerate(zip(self.example.feeds, self.expected, strict=True)):
            feed = {name: _through_numpy(array) for name, array in feed.items()}
            actual = widened(outputs := session.run(None, feed))
            assert_repeatable(session, feed, outputs)
            if problem := self.reference.judge(widened(feed.values()), actual, expected):
                return f"in run {run}, {problem}"
        return None


def _through_numpy(array):
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _with_float32_edges(model):
    """ONNX Runtime's Python API neither takes nor gives bfloat16."""
    graph = model.graph
    call = graph.node.pop()
    before, after = [], []
    for values, names in ((graph.input, call.input), (graph.output, call.output)):
        for value in values:
            if value.type.tensor_type.elem_type == DType.bfloat16:
                value.type.tensor_type.elem_type = DType.float32
                half = names[list(names).index(value.name)] = f"{value.name}_half"
                if names is call.input:
                    before.append(helper.make_node("Cast", [value.name], [half], to=DType.bfloat16))
                else:
                    after.append(helper.make_node("Cast", [half], [value.name], to=DType.float32))
    graph.node.extend([*before, call, *after])
    return model


def _load(model, runner, optimized=False):
    options = single_threaded()
    options.log_severity_level = 4
    if optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    if runner:
        return runner.session(model.SerializeToString(), options)
    return ort.InferenceSession(model.SerializeToString(), options, [CPU])


def _agrees(judge, *how):
    try:
        return not judge.problem(_load(*how))
    except Exception:  # ONNX Runtime's exceptions have no common base
        return False


def check_optimized(example, runner):
    """The fused model is valid, and computes the same however it is run. Says whether it fused."""
    model, judge = dressed(example), Judge(example, may_round=True)
    result = onnxfuse.optimize(model, check=False)
    fused = result.model_proto
    assert (fused.graph.input, fused.graph.output) == (model.graph.input, model.graph.output)
    if all(value.type.tensor_type.HasField("shape") for value in model.graph.input):
        onnx.checker.check_model(fused, full_check=True)

    unfused = saving.to_proto(onnxfuse.unfuse(fused))
    assert len(unfused.functions) == len(model.functions)
    for how, candidate, kernels, optimized in (
        ("with our kernels", fused, runner, True),
        ("in plain ONNX Runtime", fused, None, False),
        ("unfused", unfused, None, False),
    ):
        if _agrees(judge, candidate, kernels, optimized):
            continue
        # ONNX Runtime has faults of its own: in its optimiser, and in ops that it spells out for
        # float16. What the original suffers from as well says nothing about us.
        optimized = optimized and _agrees(judge, model, None, True)
        if DType.float16 not in example.types.values() or _agrees(judge, model, None, False):
            problem = judge.problem(_load(candidate, kernels, optimized))
            assert not problem, f"{how}, {problem}"
    return bool(result.report.regions)


def check_no_false_alarm(example):
    """Returns whether all kernels were tried."""
    report = onnxfuse.optimize(example.model).report
    assert not report.bugs, report.bugs
    return all(region.is_checked for region in report.regions)


def check_as_one_region(example, runner):
    """Whatever is legal as one kernel is right as one. Returns whether the example is."""
    model = loading.load(example.model)
    scalars = [t.name for t in example.model.graph.initializer if np.prod(t.dims) == 1]
    fused, facts = as_one_region(example.model, scalars), infer(model)
    try:
        check_views([read_step(n, model.opset_imports[""], facts) for n in model.graph], facts)
        lower(read_body(fused.functions[0]))
    except UnsupportedError:
        return False
    session = _load(_with_float32_edges(fused), runner)
    assert session.regions == ("Region",)
    assert not (problem := Judge(example, may_round=False).problem(session)), problem
    return True
