"""Small graphs as ONNX text, and ONNX Runtime's unoptimised answer to them."""

import numpy as np
import onnx
import onnxruntime as ort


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


def op_types(model):
    return [node.op_type for node in model.graph.node]
