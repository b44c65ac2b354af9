"""A model's constants, and how reports spell them."""

import numpy as np
import onnx_ir as ir

_LONGEST_LITERAL = 6


def constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of a Constant node, or of an initializer that the caller cannot override."""
    if value is None:
        return None
    node = value.producer()
    if node is None:
        return None if value.is_graph_input() else value.const_value
    if node.op_type != "Constant" or node.domain or len(node.attributes) != 1:
        return None
    (attribute,) = node.attributes.values()
    if attribute.is_ref() or attribute.name == "sparse_value":
        return None
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.as_tensor()
    return ir.convenience.get_const_tensor(value)


def literal(tensor: ir.TensorProtocol | None) -> str | None:
    """One number, or a short list of integers, as text. None for any other tensor."""
    if tensor is None or not (tensor.dtype.is_integer() or tensor.size == 1):
        return None
    if tensor.size > _LONGEST_LITERAL or tensor.dtype == ir.DataType.STRING:
        return None
    items = [digits(item) for item in tensor.numpy().flat]
    is_list = tensor.size != 1 or (tensor.dtype == ir.DataType.INT64 and len(tensor.shape) == 1)
    return f"[{', '.join(items)}]" if is_list else items[0]


def type_name(dtype: int) -> str:
    """An ONNX element type as NumPy spells it."""
    names = {item.value: item.name.lower() for item in ir.DataType}
    return (names | {1: "float32", 11: "float64"}).get(dtype, str(dtype))


def digits(number: object) -> str:
    """One number as text."""
    if isinstance(number, np.bool_):
        return str(number).lower()
    if isinstance(number, int | np.integer):
        return {2**63 - 1: "end", -(2**63): "-end", 1 - 2**63: "-end"}.get(int(number), str(number))
    return f"{np.asarray(number).astype(np.complex128).real:.5g}"
