"""Conversion between ModelProto and onnx-ir that copies no weights and loses nothing.

By itself onnx-ir drops sparse initializers and the types of a function's inputs, refuses map
types, sorts the model's metadata, repeats a tensor's, and adds a value_info for each initializer.
"""

import functools
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxfuse.errors import ModelError
from onnxfuse.files import structure, weights

# A tensor's empty place in a ModelProto, and the tensor that belongs there.
Slot = tuple[onnx.TensorProto, ir.TensorProtocol]

_KEPT = "onnxfuse.kept"
_swapping = threading.RLock()


def to_ir(proto: onnx.ModelProto) -> ir.Model:
    """A checked, sorted model whose tensors still live in `proto`, which is not changed."""
    ordered = structure.check(proto)
    proto, kept = _set_aside(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise ModelError(f"cannot be read: {_root_cause(error)}") from error
    model.graph.meta[_KEPT] = kept
    for sparse in kept.sparse_initializer:
        dense = model.graph.initializers[sparse.values.name]
        assert dense.dtype is not None
        read = functools.partial(_densify, sparse)
        dense.const_value = ir.LazyTensor(read, dense.dtype, ir.Shape(sparse.dims))
    for function, source in zip(model.functions.values(), proto.functions, strict=True):
        declared = {info.name: info for info in source.value_info}
        for value in function.inputs:
            if value.name in declared:
                ir.serde.deserialize_value_info_proto(declared[value.name], value)
    for graph in [model.graph, *(function.graph for function in model.functions.values())]:
        if "ai.onnx" in graph.opset_imports:
            graph.opset_imports.setdefault("", graph.opset_imports.pop("ai.onnx"))
        if not ordered:
            try:
                graph.sort()
            except ValueError:
                raise ModelError("its graph has a cycle") from None
    return model


def skeleton(model: ir.Model) -> tuple[onnx.ModelProto, list[Slot]]:
    """`model` without its tensors' data, and the places to `fill`."""
    found: list[ir.TensorProtocol] = []
    originals: dict[int, ir.TensorProtocol] = {}

    def stand_in(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if id(tensor) in originals:  # Two nodes hold one subgraph.
            return tensor
        header = onnx.TensorProto(name=tensor.name or None, raw_data=b"%d" % len(found))
        found.append(tensor)
        placeholder = ir.serde.TensorProtoTensor(header)
        originals[id(placeholder)] = tensor
        return placeholder

    # onnx-ir's serializer copies every tensor and renames it, so it is shown stand-ins.
    with _swapping:
        try:
            weights.replace_tensors(model, stand_in)
            proto = ir.serde.serialize_model(model)
        except ir.serde.SerdeError as error:
            raise ModelError(f"the model cannot be serialized: {_root_cause(error)}") from error
        finally:
            weights.replace_tensors(model, lambda tensor: originals.get(id(tensor), tensor))

    _set_metadata(proto, model.metadata_props.items())
    _set_metadata(proto.graph, model.graph.metadata_props.items())
    for body in structure.bodies(proto.graph, *proto.functions):
        if isinstance(body, onnx.GraphProto):
            _drop_initializer_types(body)
    _put_back(proto.graph, model.graph.meta.get(_KEPT, onnx.GraphProto()))
    slots = [(place, found[int(place.raw_data)]) for place in structure.tensors(proto)]
    for place, tensor in slots:
        place.ClearField("raw_data")
        place.data_type = tensor.dtype
        place.dims.extend(tensor.shape.dims)
        if tensor.doc_string:
            place.doc_string = tensor.doc_string
        _set_metadata(place, tensor.metadata_props.items())
    return proto, slots


def fill(place: onnx.TensorProto, tensor: ir.TensorProtocol) -> None:
    """Copy `tensor`'s data into its place in a skeleton."""
    if tensor.dtype == ir.DataType.STRING:
        place.string_data.extend(ir.serde.serialize_tensor(tensor).string_data)
    elif weights.is_large(tensor) or not isinstance(tensor, ir.serde.TensorProtoTensor):
        place.raw_data = tensor.tobytes()
    elif tensor.raw.HasField("raw_data"):
        place.raw_data = tensor.raw.raw_data
    else:
        field = onnx.helper.tensor_dtype_to_field(tensor.dtype)
        getattr(place, field).extend(getattr(tensor.raw, field))


def refer(place: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Point a place in a skeleton at external data."""
    place.data_location = onnx.TensorProto.EXTERNAL
    del place.external_data[:]
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        place.external_data.add(key=key, value=str(value))


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).partition(" Please contribute")[0][:300]


def _set_metadata(message: Any, entries: Iterable[tuple[str, str]]) -> None:
    del message.metadata_props[:]
    for key, value in entries:
        message.metadata_props.add(key=key, value=value)


def _keep_only(field: Any, entries: Iterable[Any]) -> None:
    remaining = list(entries)
    if len(remaining) < len(field):
        del field[:]
        field.extend(remaining)


def _drop_initializer_types(graph: onnx.GraphProto) -> None:
    names = {tensor.name for tensor in graph.initializer}

    def says_more(info: onnx.ValueInfoProto) -> bool:
        denoted = any(part.denotation for part in (info.type, *info.type.tensor_type.shape.dim))
        return bool(denoted or info.doc_string or info.metadata_props)

    _keep_only(
        graph.value_info, (v for v in graph.value_info if v.name not in names or says_more(v))
    )


def _declarations(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [*graph.input, *graph.output, *graph.value_info]


def _holds_map(type_: onnx.TypeProto) -> bool:
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, kind).elem_type
    return bool(kind == "map_type")


def _set_aside(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, onnx.GraphProto]:
    """`proto` without the parts that onnx-ir has no form for, and those parts."""
    kept = onnx.GraphProto(
        value_info=[info for info in _declarations(proto.graph) if _holds_map(info.type)],
        sparse_initializer=proto.graph.sparse_initializer,
    )
    if not kept.value_info and not kept.sparse_initializer:
        return proto, kept
    rest = onnx.ModelProto()
    rest.CopyFrom(proto)
    for info in _declarations(rest.graph):
        if _holds_map(info.type):
            info.ClearField("type")
    for sparse in kept.sparse_initializer:
        if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
            raise ModelError("has an external sparse initializer, which onnxfuse cannot keep")
        values = sparse.values
        rest.graph.initializer.add(name=values.name, data_type=values.data_type, dims=sparse.dims)
    return rest, kept


def _put_back(graph: onnx.GraphProto, kept: onnx.GraphProto) -> None:
    if types := {info.name: info.type for info in kept.value_info}:
        for info in _declarations(graph):
            if info.name in types:
                info.type.CopyFrom(types[info.name])
    if sparse := {tensor.values.name: tensor for tensor in kept.sparse_initializer}:
        graph.sparse_initializer.extend(
            sparse[t.name] for t in graph.initializer if t.name in sparse
        )
        _keep_only(graph.initializer, (t for t in graph.initializer if t.name not in sparse))


def _densify(sparse: onnx.SparseTensorProto) -> ir.TensorProtocol:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(sparse.dims, values.dtype)
    if indices.ndim == 1:
        dense.flat[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return ir.Tensor(dense)
