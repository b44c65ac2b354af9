"""Weights that stay on disk until they are read, and where a model keeps its tensors."""

import functools
import os
import stat
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxfuse.errors import ModelError
from onnxfuse.files import wire
from onnxfuse.patterns.editing import graphs_within

_CHUNK_BYTES = 8 << 20
_LARGE_BYTES = 1024

_live_files: weakref.WeakSet[WeightsFile] = weakref.WeakSet()


class WeightsFile:
    """A file of external data, as it was when its model was loaded."""

    def __init__(self, folder: Path, location: str, model_file: Path | None) -> None:
        """Find `location`, which must resolve inside `folder` or beside `model_file`'s target."""
        if not location or "\0" in location or os.path.isabs(location):
            raise ModelError(f"its weights file {location!r} is not a relative path")
        self.model_file = model_file
        folders = [folder.resolve()] + ([model_file.resolve().parent] if model_file else [])
        entries = [base / location for base in folders]
        self.entry = next(filter(os.path.lexists, entries), entries[0])
        self.path = Path(os.path.realpath(self.entry))
        if not any(self.path.is_relative_to(base) for base in folders):
            raise ModelError(f"its weights file {location!r} is outside the model's folder")
        try:
            status = self.path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise ModelError(f"its weights file {location!r} is not a regular file")
            self.path.open("rb").close()
        except OSError as error:
            cause = "is missing" if isinstance(error, FileNotFoundError) else "cannot be read"
            raise ModelError(f"its weights file {location!r} {cause}") from error
        self.size = status.st_size
        self._version = wire.version_of(status)
        self._held: int | None = None
        _live_files.add(self)

    def read(self, offset: int, length: int) -> Iterator[bytes]:
        """The bytes from `offset` on, a few megabytes at a time."""
        try:
            with open(self.path if self._held is None else os.dup(self._held), "rb", 0) as file:
                for start in range(offset, offset + length, _CHUNK_BYTES):
                    chunk = os.pread(
                        file.fileno(), min(_CHUNK_BYTES, offset + length - start), start
                    )
                    if wire.version_of(os.fstat(file.fileno())) != self._version:
                        raise ModelError(f"{self.path}: changed since its model was loaded")
                    yield chunk
        except OSError as error:
            raise ModelError(f"{self.path}: {error.strerror}") from error

    def hold(self) -> None:
        """Keep the contents readable after the file is replaced.

        Not done at load: a model may have a file for each tensor, more than a process can open.
        """
        if self._held is None:
            self._held = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._held)


def hold_open(path: Path) -> None:
    """Let every loaded model that reads from `path` outlive that file."""
    for file in list(_live_files):
        if file.path == path:
            file.hold()


class StoredTensor(ir.ExternalTensor):
    """An external tensor whose place was checked. It caches nothing, so weights can stream."""

    def __init__(self, tensor: ir.ExternalTensor, file: WeightsFile) -> None:
        super().__init__(
            file.path.name,
            tensor.offset or 0,
            tensor.nbytes,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
            base_dir=file.path.parent,
        )
        self.file = file
        if (tensor.length or self.nbytes) != self.nbytes:
            raise ModelError(
                f"tensor {self.name!r} needs {self.nbytes:,} bytes but declares {tensor.length:,}"
            )
        end = (self.offset or 0) + self.nbytes
        if end > file.size:
            raise ModelError(
                f"its weights file {os.fspath(tensor.location)!r} is too short: it has "
                f"{file.size:,} bytes, and tensor {self.name!r} ends at {end:,}"
            )

    def tofile(self, file: IO[bytes]) -> None:
        file.writelines(self.file.read(self.offset or 0, self.nbytes))

    def tobytes(self) -> bytes:
        return b"".join(self.file.read(self.offset or 0, self.nbytes))

    def numpy(self) -> NDArray[Any]:
        proto = onnx.TensorProto(data_type=self.dtype, dims=self.shape.numpy())
        proto.raw_data = self.tobytes()
        return ir.serde.TensorProtoTensor(proto).numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)


class InlineTensor(ir.serde.TensorProtoTensor):
    """A tensor in a ModelProto. Unlike its base, it works out its type and shape only once."""

    @functools.cached_property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return super().dtype

    @functools.cached_property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return super().shape

    @functools.cached_property
    def nbytes(self) -> int:
        return super().nbytes


def is_large(tensor: ir.TensorProtocol) -> bool:
    """Whether to share and stream `tensor`. A small one may be a shape that inference reads."""
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _LARGE_BYTES


def graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, each function's body, and every subgraph of those."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        yield from graphs_within(root)


def nodes(model: ir.Model) -> Iterator[ir.Node]:
    """The nodes of all those graphs."""
    return (node for graph in graphs(model) for node in graph)


def replace_tensors(
    model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    """Put `replace(tensor)` in the place of each initializer and tensor attribute, in order."""
    tables = [function.attributes for function in model.functions.values()]
    for graph in graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)
        tables.extend(node.attributes for node in graph if node.attributes.data)
    for table in tables:
        for name, old in list(table.items()):
            if old.value is None:
                continue
            if old.type == ir.AttributeType.TENSOR:
                table[name] = ir.AttrTensor(name, replace(old.value), old.doc_string)
            elif old.type == ir.AttributeType.TENSORS:
                table[name] = ir.AttrTensors(name, list(map(replace, old.value)), old.doc_string)
