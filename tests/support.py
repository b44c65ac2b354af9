"""Small graphs as ONNX text, and ONNX Runtime's unoptimised answer to them."""

import copy
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import onnxfuse
from onnxfuse.custom_ops import functions, table
from onnxfuse.custom_ops.target import Target


def parse(text, opset=18, ir_version=10, domains=(), **initializers):
    """A model from a graph in ONNX's text form. Keyword arrays become initializers."""
    imports = "".join(f', "{domain}": 1' for domain in domains)
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}{imports}]>'
    model = onnx.parser.parse_model(header + text)
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def random_feeds(model, **sizes):
    """Seeded values for each input that has no default. `sizes` gives the named dimensions."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    feeds = {}
    for seed, value in enumerate(model.graph.input):
        if value.name in defaults:
            continue
        tensor = value.type.tensor_type
        shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        data = normal(*shape, seed=seed)
        scaled = {"b": data > 0, "i": data * 20, "u": abs(data) * 20}.get(dtype.kind, data)
        feeds[value.name] = np.asarray(scaled).astype(dtype)
    return feeds


def truth(model, feeds):
    """The outputs of ONNX Runtime's CPU provider with optimisations off."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)


def assert_close(actual, expected):
    """Equal shapes, types, integers and places of NaN and Inf; floats within a few roundings."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        tolerance = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}.get(wanted.dtype.name)
        if tolerance:
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)


def assert_repeatable(session, feeds, outputs):
    """A second run follows the plans of the first, at other addresses."""
    again = session.run(None, {name: copy.copy(feed) for name, feed in feeds.items()})
    np.testing.assert_equal(again, outputs)


def op_types(model):
    return [node.op_type for node in model.graph.node]


def as_one_region(model, scalars=()):
    """The whole graph as one fused node for both providers, whatever the planner would think.

    Initializers become constants in the body, or inputs if they are data of several elements.
    """
    graph, host = model.graph, set()
    for node in graph.node:
        positions = table.find(node.domain, node.op_type).shape_inputs
        host.update(name for position, name in enumerate(node.input) if position in positions)
    inside = [t for t in graph.initializer if t.name in host or np.prod(t.dims) == 1]
    outside = [t for t in graph.initializer if t not in inside]
    types = {value.name: value.type.tensor_type.elem_type for value in graph.input}
    types |= {tensor.name: tensor.data_type for tensor in outside}
    nodes = [onnx.helper.make_node("Constant", [], [t.name], value=t) for t in inside]
    outputs = [value.name for value in graph.output]
    function = onnx.helper.make_function(
        "", "Region", list(types), outputs, [*nodes, *graph.node], model.opset_import
    )
    roles = dict.fromkeys(scalars, ":scalar") | dict.fromkeys(host, ":host")
    operands = [
        onnx.helper.tensor_dtype_to_np_dtype(dtype).name + roles.get(name, "")
        for name, dtype in types.items()
    ]
    onnx.helper.set_metadata_props(
        function, {functions.INPUTS_KEY: " ".join(operands), functions.PROVIDERS_KEY: "cpu cuda"}
    )
    function.domain = functions.domain_for([function])
    call = onnx.helper.make_node("Region", list(types), outputs, "region", domain=function.domain)
    return onnx.helper.make_model(
        onnx.helper.make_graph([call], graph.name, graph.input, graph.output, outside),
        ir_version=model.ir_version,
        opset_imports=[*model.opset_import, onnx.helper.make_opsetid(function.domain, 1)],
        functions=[function],
    )


@dataclass(frozen=True)
class Runner:
    """Runs fused models on one target: "cpu", "emulated" or "gpu"."""

    name: str
    target: Target
    providers: list

    def session(self, model, options=None, **keywords):
        options = options or ort.SessionOptions()
        options.log_severity_level = 4
        return onnxfuse.InferenceSession(model, options, self.providers, **keywords)

    def profile(self, model, *feeds, twice=False):
        """The outputs for each of `feeds`, and the op types that really ran."""
        with tempfile.TemporaryDirectory() as folder:
            options = ort.SessionOptions()
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/run"
            session = self.session(model, options)
            try:
                outputs = [session.run(None, feed) for feed in feeds]
            finally:
                events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
        for feed, first in zip(feeds, outputs, strict=True) if twice else ():
            assert_repeatable(session, feed, first)
        nodes = [event["args"] for event in events if event["cat"] == "Node"]
        ran = [node for node in nodes if node.get("op_name") in session.regions]
        assert ran, "no kernel of ours ran"
        assert {node["provider"] for node in ran} == {self.providers[0]}
        return outputs, [node["op_name"] for node in nodes]

    def run(self, model, feeds):
        """A fused model's outputs. Fails unless one of our kernels ran."""
        return self.profile(model, feeds)[0][0]

    def check(self, original, fused, *feeds, **sizes):
        """Asserts that our kernels ran and gave the original's outputs. Returns what ran."""
        feeds = feeds or [random_feeds(original, **sizes)]
        outputs, ran = self.profile(fused, *feeds, twice=True)
        for feed, actual in zip(feeds, outputs, strict=True):
            assert_close(actual, truth(original, feed))
        return ran
