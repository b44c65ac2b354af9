"""A node's attributes in a form that is equal whenever their meaning is."""

import functools
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse.diffing.weights import weigh
from onnxfuse.inspecting.constants import type_name

_Type = ir.AttributeType
_WINDOW_OPS = frozenset(
    {"AveragePool", "Conv", "ConvInteger", "ConvTranspose", "LpPool", "MaxPool", "QLinearConv"}
)
# Their schemas give these defaults in words only, as one item for each axis.
_WINDOW_DEFAULTS = {"dilations": 1, "output_padding": 0, "pads": 0, "strides": 1}
_TYPE_ATTRIBUTES = frozenset({"dtype", "output_dtype", "to"})


def defaults_of(op: ir.Node | ir.Function, opsets: Mapping[str, int]) -> Mapping[str, Hashable]:
    """The value of each attribute that a node, or a function's call, may leave out."""
    if isinstance(op, ir.Function):
        return _read(a for a in op.attributes.values() if a.value is not None)
    return _schema_defaults(op.domain, op.op_type, opsets.get(op.domain, 1))


def settings_of(node: ir.Node, defaults: Mapping[str, Hashable]) -> dict[str, Hashable]:
    """The node's attributes, defaults included and subgraphs left out, and its used outputs."""
    settings = dict(defaults)
    if node.attributes:
        settings |= _read(a for a in node.attributes.values() if not _is_implied(node, a))
    if len(node.outputs) > 1:
        present = [index for index, value in enumerate(node.outputs) if value.name]
        if present != [0]:
            settings["outputs"] = str(present)
    return settings


@functools.lru_cache(maxsize=1024)
def _schema_defaults(domain: str, op_type: str, version: int) -> Mapping[str, Hashable]:
    try:
        schema = onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError, TypeError:
        return {}
    protos = (attribute.default_value for attribute in schema.attributes.values())
    return _read(ir.serde.deserialize_attribute(proto) for proto in protos if proto.type)


def _is_implied(node: ir.Node, attribute: ir.Attr) -> bool:
    if node.domain or attribute.type != _Type.INTS or attribute.is_ref():
        return False
    name, items = attribute.name, list(attribute.as_ints())
    if node.op_type == "Transpose":
        return items == list(reversed(range(len(items))))
    if node.op_type not in _WINDOW_OPS:
        return False
    if name == "kernel_shape":  # A convolution's must equal its weight's.
        return "Conv" in node.op_type
    return name in _WINDOW_DEFAULTS and all(item == _WINDOW_DEFAULTS[name] for item in items)


def _read(attributes: Iterable[ir.Attr]) -> dict[str, Hashable]:
    return {
        attribute.name: _value(attribute)
        for attribute in attributes
        if attribute.is_ref() or attribute.type not in (_Type.GRAPH, _Type.GRAPHS)
    }


def _value(attribute: ir.Attr) -> Hashable:
    """A `Weight` or text. As text, NaN equals itself and -0 differs from 0."""
    value = attribute.value
    if attribute.is_ref():
        return f"@{attribute.ref_attr_name}"
    match attribute.type:
        case _Type.INT:
            return type_name(value) if attribute.name in _TYPE_ATTRIBUTES else str(int(value))
        case _Type.FLOAT:
            return str(np.float32(value))
        case _Type.FLOATS:
            return f"[{', '.join(map(str, np.asarray(value, np.float32)))}]"
        case _Type.INTS | _Type.STRINGS:
            return str(list(value))
        case _Type.TENSOR:
            return weigh(value)
        case _Type.TENSORS:
            return f"[{', '.join(f'{w} {w.digest.hex()}' for w in map(weigh, value))}]"
    return repr(value)
