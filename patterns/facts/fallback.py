"""ONNX's own inference of one node, for the ops that have no rule here."""

import contextlib
from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir

from onnxfuse.patterns.facts.dims import Dim, example
from onnxfuse.patterns.facts.element_types import schema
from onnxfuse.patterns.facts.info import Info, Site

# Ops for which ONNX's answer is ONNX Runtime's in every run. Of the others only types are taken.
_TRUSTED = frozenset(
    """AffineGrid Attention CenterCropPad Col2Im Compress DepthToSpace Det EyeLike GRU GridSample
    LSTM Multinomial NonMaxSuppression OneHot RNN RandomNormal RandomUniform ReverseSequence
    RoiAlign SequenceLength SpaceToDepth TopK Unique""".split()  # noqa: SIM905
)
_RANK_TRUSTED = _TRUSTED | {"DFT"}


def ask_onnx(site: Site, outputs: Sequence[Info]) -> None:
    """Fills in the types and shapes that `outputs` lack."""
    dims: dict[Dim, str] = {}
    proven = _infer(
        site, lambda d: d if isinstance(d, int) else dims.setdefault(d, f"d{len(dims)}")
    )
    ranked = site.node.op_type in _RANK_TRUSTED
    hinted = _infer(site, lambda dim: max(example(dim), 0)) if dims and ranked else proven
    named = {name: dim for dim, name in dims.items()}
    for index, output in enumerate(outputs):
        found = proven.get(f"y{index}", onnx.TypeProto())
        inner = found.sequence_type.elem_type.tensor_type.elem_type
        output.element_type = ir.DataType(inner) if inner else None
        if output.dtype is None and found.tensor_type.elem_type:
            output.dtype = ir.DataType(found.tensor_type.elem_type)
        if output.dims is not None or not ranked or not found.tensor_type.HasField("shape"):
            continue
        hints = hinted.get(f"y{index}", found).tensor_type.shape.dim
        shape: list[Dim] = []
        for axis, dim in enumerate(found.tensor_type.shape.dim):
            known = dim.dim_value if dim.HasField("dim_value") else named.get(dim.dim_param)
            if known is None or site.node.op_type not in _TRUSTED:
                known = site.symbols.fresh((axis < len(hints) and hints[axis].dim_value) or 64)
            shape.append(known)
        output.dims = tuple(shape)


def _infer(site: Site, spell: Callable[[Dim], int | str]) -> dict[str, onnx.TypeProto]:
    node = site.node
    found = schema(node.domain, node.op_type, site.opset)
    types, data = {}, {}
    for index, info in enumerate(site.inputs):
        if info is None:
            continue
        dtype = info.dtype or info.element_type
        if dtype is None:
            return {}
        shape = None if info.shape is None else list(map(spell, info.shape))
        tensor = onnx.helper.make_tensor_type_proto(dtype, shape)
        types[f"x{index}"] = tensor if info.dtype else onnx.helper.make_sequence_type_proto(tensor)
        if info.size <= 8 and info.array is not None:
            data[f"x{index}"] = onnx.numpy_helper.from_array(info.array)
    proto = onnx.helper.make_node(
        node.op_type,
        [f"x{index}" if info else "" for index, info in enumerate(site.inputs)],
        [f"y{index}" for index in range(len(node.outputs))],
        domain=node.domain,
    )
    for name, attribute in site.attributes.items():
        proto.attribute.append(ir.serde.serialize_attribute(attribute))
        proto.attribute[-1].name = name
    if found is not None:
        with contextlib.suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            return onnx.shape_inference.infer_node_outputs(found, proto, types, data)
    return {}
