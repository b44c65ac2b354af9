"""Reads a model from a file or an object into a private, checked and sorted onnx-ir model."""

import copy
import functools
import os
import re
import warnings
from pathlib import Path
from typing import Protocol

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from onnxfuse import progress
from onnxfuse.errors import ModelError
from onnxfuse.files import protos, structure, weights, wire


class HasModel(Protocol):
    """Such as torch's ONNXProgram, or the result of `onnxfuse.optimize`."""

    @property
    def model(self) -> ir.Model: ...


type Source = str | os.PathLike[str] | bytes | onnx.ModelProto | ir.Model | HasModel

PROTOBUF_LIMIT = 2**31 - 1

# What people mistake for a model: where its mark is, its pattern, and what to tell them.
_LOOKALIKES = [
    (0, b"version https://git-lfs", "is a Git LFS pointer, not a model; run `git lfs pull`"),
    (0, b"PK\x03\x04", "is a zip archive such as a PyTorch checkpoint; export it to ONNX first"),
    (0, b"\x80[\x02-\x05]", "is a pickle such as a PyTorch checkpoint; export it to ONNX first"),
    (4, b"ORTM", "is in ONNX Runtime's .ort format; use the .onnx file it was made from"),
    (4, b"TFL3", "is a TensorFlow Lite model; convert it to ONNX first"),
    (4, rb'\0{4}\{"', "is a safetensors file, which holds weights but no graph"),
    (0, b"GGUF", "is a GGUF file, not an ONNX model"),
    (0, rb"(?i)\s*<!doctype", "is a web page, not a model; download the raw file"),
]


def load(source: Source) -> ir.Model:
    """A private copy of `source`'s graph, with its nodes in running order.

    Weights are shared with `source`, or stay on disk, until they are read. A file is read as
    ONNX's text or JSON form if its extension says so. External data must resolve inside the
    model's folder, or the folder of the model file's own link target.

    Raises:
        ModelError: The model is unreadable or malformed, its weights are missing, or it passes
            a limit in `onnxfuse.structure`.
    """
    try:
        with progress.stage("Reading the model"):
            return _load(source)
    except ModelError as error:
        raise ModelError(f"{name_of(source)}: {error}") from error.__cause__


def name_of(source: object) -> str:
    """What messages call `source`."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"


def format_of(path: Path) -> str:
    """onnx's name for the form that `path`'s extension stands for."""
    return (
        onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
        or "protobuf"
    )


def has_external_data(data: wire.Buffer) -> bool:
    """Whether a serialized model keeps weights in other files. It is parsed only if it may."""
    kinds: set[type] = set()

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        kinds.add(type(tensor))
        return tensor

    if wire.may_have_external_data(data):
        weights.replace_tensors(protos.to_ir(_parse(bytes(data), "protobuf")), note)
    return ir.ExternalTensor in kinds


def _load(source: Source) -> ir.Model:
    path = None
    if isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        model = protos.to_ir(_parse(_read(path), format_of(path)))
    elif isinstance(source, bytes | bytearray | memoryview):
        model = protos.to_ir(_parse(bytes(source), "protobuf"))
    elif isinstance(source, onnx.ModelProto):
        model = protos.to_ir(source)
    elif isinstance(inner := getattr(source, "model", source), ir.Model):
        model = _copy(inner)
    else:
        raise ModelError(
            f"must be a path, bytes, a ModelProto or an onnx_ir.Model, not {type(source).__name__}"
        )

    find = functools.cache(weights.WeightsFile)

    def own(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if type(tensor) is ir.serde.TensorProtoTensor:
            tensor = weights.InlineTensor(tensor.raw)
        if not isinstance(tensor, ir.ExternalTensor) or isinstance(tensor, weights.StoredTensor):
            return tensor if path else _share(tensor)
        if not (folder := path.parent if path else tensor.base_dir):
            raise ModelError(
                f"its weights in {os.fspath(tensor.location)!r} are not loaded; "
                "pass the model's path instead"
            )
        if tensor.dtype == ir.DataType.STRING:
            raise ModelError(f"tensor {tensor.name!r} holds strings, which cannot be external")
        return weights.StoredTensor(tensor, find(Path(folder), os.fspath(tensor.location), path))

    weights.replace_tensors(model, own)
    for graph in weights.graphs(model):
        for value in graph.initializers.values():
            _settle(value)
    return model


def _read(path: Path) -> bytes:
    try:
        if path.is_dir():
            found = min((file.name for file in path.glob("*.onnx")), default=None)
            raise ModelError(
                "is a directory" + (f"; did you mean {found!r} in it?" if found else "")
            )
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > PROTOBUF_LIMIT:
                raise ModelError(
                    _lookalike(file.read(64))
                    or "is over 2 GB, which no ONNX file can be; larger models use external data"
                )
            return file.read(size or PROTOBUF_LIMIT)
    except FileNotFoundError as error:
        raise ModelError("no such file") from error
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot be read: {getattr(error, 'strerror', error)}") from error


def _lookalike(data: bytes) -> str | None:
    return next((cause for at, mark, cause in _LOOKALIKES if re.match(mark, data[at:64])), None)


def _parse(data: bytes, form: str) -> onnx.ModelProto:
    if not data:
        raise ModelError("is empty")
    if cause := _lookalike(data):
        raise ModelError(cause)
    try:
        if form == "protobuf":
            return onnx.load_model_from_string(data)
        with warnings.catch_warnings(action="ignore"):  # onnx calls its text form experimental.
            return onnx.load_model_from_string(data, form)
    except DecodeError as error:
        if "depth" in str(error).lower():
            limit = structure.MAX_SUBGRAPH_DEPTH
            raise ModelError(f"nests subgraphs more than {limit} deep") from error
        raise ModelError("is truncated, damaged or not an ONNX model") from error
    except Exception as error:  # Each text parser has exceptions of its own.
        said = error.args[0] if error.args else error  # onnx's own parser gives bytes
        text = said.decode(errors="replace") if isinstance(said, bytes) else str(error)
        raise ModelError(f"is not a model in ONNX's {form} form: {text[:200]}") from error


def _copy(model: ir.Model) -> ir.Model:
    """A copy by way of ModelProto, so that objects pass the same checks as files."""
    proto, slots = protos.skeleton(model)
    for index, (place, _) in enumerate(slots):
        protos.refer(place, "source", index, 0)
    private = protos.to_ir(proto)

    def original(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return slots[tensor.offset or 0][1] if isinstance(tensor, ir.ExternalTensor) else tensor

    weights.replace_tensors(private, original)
    return private


def _share(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A tensor with the same data and a name of its own: renaming a value renames its tensor."""
    if not isinstance(tensor, ir.serde.TensorProtoTensor):
        return copy.copy(tensor)
    if not weights.is_large(tensor):
        return weights.InlineTensor(copy.deepcopy(tensor.raw))
    return ir.LazyTensor(
        lambda: tensor,
        tensor.dtype,
        tensor.shape,
        name=tensor.name,
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )


def _settle(initializer: ir.Value) -> None:
    """A constant's type is its tensor's, whatever a stale value_info says."""
    tensor = initializer.const_value
    if tensor is None or initializer.is_graph_input() or initializer.is_graph_output():
        return
    declared = initializer.shape
    if initializer.dtype != tensor.dtype or declared is None or declared.dims != tensor.shape.dims:
        initializer.type, initializer.shape = (
            ir.TensorType(tensor.dtype),
            ir.Shape(tensor.shape.numpy()),
        )
