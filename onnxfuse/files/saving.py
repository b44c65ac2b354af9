"""Writes models: atomically, with weights streamed, and the same bytes for the same model."""

import contextlib
import io
import itertools
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import onnx
import onnx_ir as ir

from onnxfuse import collector, progress
from onnxfuse.errors import ModelError, OutputError
from onnxfuse.files import protos, weights
from onnxfuse.files.loading import PROTOBUF_LIMIT, format_of

# A part of a file: bytes, or a tensor whose data is read only as it is written.
Piece = bytes | ir.TensorProtocol


@collector.paused()
def save(model: ir.Model, path: str | os.PathLike[str], *, external: bool | None = None) -> None:
    """Write `model` to `path`, complete in that folder. The model is unchanged and stays usable.

    Weights go to `<file name>_data` if `external` is true. By default they do if they were
    external when loaded, or if the model passes 2 GB. Where another model file that `model` came
    from uses that name, the weights go to `<file name>_data_1`.

    Whenever the process stops, `path` holds the old model or the new one, with the right weights.
    Replacing a model that has a weights file briefly takes room for two copies of the new one.

    Raises:
        OutputError: The files cannot be written. Nothing has been replaced.
    """
    check_writable(path)
    if format_of(Path(path)) == "onnxtxt" and any(
        f.metadata_props for f in model.functions.values()
    ):
        raise OutputError(f"{path}: this form drops the metadata of functions; save it as .onnx")
    target = _entry(Path(path))
    with _reporting(path), progress.stage("Writing the model"), _Drafts(target.parent) as drafts:
        proto, slots = protos.skeleton(model)
        files = {t.file for _, t in slots if isinstance(t, weights.StoredTensor)}
        taken = _still_needed(files, target)
        if target in taken:
            raise OutputError(f"{path}: holds the weights of the input model")
        if external is None:
            external = bool(files) or not _fits(proto, slots)
        elif not external and not _fits(proto, slots):
            raise OutputError(f"{path}: a model over 2 GB needs external data")
        large = _fill_small(slots)
        if external and large:
            names = (f"{target.name}_data{f'_{n}' if n else ''}" for n in itertools.count())
            data = next(file for file in map(target.with_name, names) if file not in taken)
            moves = _draft_pair(drafts, proto, large, target, data)
        else:
            moves = [(drafts.write(_model_pieces(proto, large, target)), target)]
        drafts.commit(moves)


def replace_file(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file of any kind in one step. A process that has the old one open keeps it."""
    target = _entry(Path(path))
    with _reporting(path), _Drafts(target.parent) as drafts:
        drafts.commit([(drafts.write([content]), target)])


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """`model` with all of its weights in memory."""
    proto, slots = protos.skeleton(model)
    for place, tensor in slots:
        protos.fill(place, tensor)
    return proto


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise OutputError unless a file can be written at `path`, so that long work fails early."""
    target = Path(path)
    with _reporting(path):
        if target.is_dir() or os.fspath(path).endswith(os.sep):
            raise OutputError(f"{path}: is a directory")
        if not target.parent.is_dir():
            raise OutputError(f"{path}: the folder {str(target.parent)!r} does not exist")
        if target.exists() and not target.is_file():
            raise OutputError(f"{path}: is not a regular file")
        if target.exists() and not os.access(target, os.W_OK):
            raise OutputError(f"{path}: is read-only")
        tempfile.TemporaryFile(dir=target.parent).close()


@contextlib.contextmanager
def for_ort(model: ir.Model) -> Iterator[bytes | str]:
    """What ONNX Runtime can load `model` from: bytes, or past 2 GB a file that lasts the block."""
    proto, slots = protos.skeleton(model)
    if _fits(proto, slots):
        buffer = io.BytesIO()
        _write(_streamed(proto, _fill_small(slots)), buffer)
        yield buffer.getvalue()
        return
    with tempfile.TemporaryDirectory(prefix="onnxfuse-") as folder:
        path = os.path.join(folder, "model.onnx")
        save(model, path, external=True)
        yield path


@contextlib.contextmanager
def _reporting(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"{path}: cannot be written: {error.strerror or error}") from error


def _entry(path: Path) -> Path:
    """The directory entry that replacing `path` changes: a link itself, not its target."""
    return path.parent.resolve() / path.name


def _still_needed(files: set[weights.WeightsFile], target: Path) -> set[Path]:
    """The input's files, unless the input itself is being replaced."""
    needed = set()
    for file in files:
        models = {_entry(file.model_file), file.model_file.resolve()} if file.model_file else set()
        if target not in models:
            needed |= {_entry(file.entry), file.path, *models}
    return needed


def _fits(proto: onnx.ModelProto, slots: Sequence[protos.Slot]) -> bool:
    data = sum(tensor.nbytes for _, tensor in slots)
    # Each tensor's data also takes a tag, and lengthens the length of each message around it.
    return int(proto.ByteSize()) + data + 32 * len(slots) <= PROTOBUF_LIMIT


def _fill_small(slots: Sequence[protos.Slot]) -> list[protos.Slot]:
    """Fill the places of small tensors, and return the others."""
    large = []
    for place, tensor in slots:
        if weights.is_large(tensor):
            large.append((place, tensor))
        else:
            protos.fill(place, tensor)
    return large


def _draft_pair(
    drafts: _Drafts, proto: onnx.ModelProto, large: list[protos.Slot], target: Path, data: Path
) -> list[tuple[Path, Path]]:
    """Draft a model and its weights, and return the renames that put them in place."""
    check_writable(data)
    pieces: list[Piece] = []
    offsets, end = [], 0
    for _, tensor in large:
        # ONNX Runtime maps a tensor into memory in place of copying it, if it is aligned.
        padding = -end % (1 << 16 if tensor.nbytes >= 1 << 20 else 64)
        pieces += [bytes(padding), tensor]
        offsets.append(end + padding)
        end += padding + tensor.nbytes

    def model_reading(location: Path) -> Path:
        for (place, tensor), offset in zip(large, offsets, strict=True):
            protos.refer(place, location.name, offset, tensor.nbytes)
        return drafts.write(_model_pieces(proto, [], target))

    moves = [(drafts.write(pieces), data), (model_reading(data), target)]
    if target.exists() and data.exists():
        # Two files cannot be replaced at once, so a model with its own copy of the weights stands
        # in meanwhile. A hard link would be cheaper, but onnx refuses to read one.
        drafts.bridge = drafts.write(pieces)
        moves.insert(0, (model_reading(drafts.bridge), target))
    return moves


def _model_pieces(proto: onnx.ModelProto, large: list[protos.Slot], target: Path) -> list[Piece]:
    if (form := format_of(target)) == "protobuf":
        return _streamed(proto, large)
    for place, tensor in large:
        protos.fill(place, tensor)
    return [onnx.serialization.registry.get(form).serialize_proto(proto)]


def _streamed(proto: onnx.ModelProto, large: list[protos.Slot]) -> list[Piece]:
    """`proto`'s serialized form. Filling it first would hold the weights three more times."""
    if not large:
        return [proto.SerializeToString()]
    pending = {id(place): (place, tensor) for place, tensor in large}
    initializers: list[list[Piece]] = [
        _splice(place, "raw_data", [[pending.pop(id(place))[1]]])
        if id(place) in pending
        else [place.SerializeToString()]
        for place in proto.graph.initializer
    ]
    for place, tensor in pending.values():
        protos.fill(place, tensor)
    return _splice(proto, "graph", [_splice(proto.graph, "initializer", initializers)])


def _splice(message: Any, field: str, entries: list[list[Piece]]) -> list[Piece]:
    """`message` in Protocol Buffers' wire format, with `entries` as the contents of `field`."""
    number = message.DESCRIPTOR.fields_by_name[field].number
    fields = message.ListFields()
    before = type(message)(**{f.name: value for f, value in fields if f.number < number})
    after = type(message)(**{f.name: value for f, value in fields if f.number > number})
    pieces: list[Piece] = [before.SerializeToString()]
    for entry in entries:
        length = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in entry)
        pieces += [_varint(number << 3 | 2) + _varint(length), *entry]
    return [*pieces, after.SerializeToString()]


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _write(pieces: Sequence[Piece], file: IO[bytes]) -> None:
    for piece in progress.track(pieces, "Copying weights"):
        if isinstance(piece, bytes):
            file.write(piece)
        elif isinstance(piece, weights.StoredTensor):
            piece.tofile(file)
        elif file.write(piece.tobytes()) != piece.nbytes:
            raise ModelError(f"tensor {piece.name!r} does not hold the values of its shape")


class _Drafts(contextlib.AbstractContextManager["_Drafts"]):
    """Hidden files in the destination's folder, removed unless they are renamed into place."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: list[Path] = []
        self._moves: list[tuple[Path, Path]] = []
        self.bridge: Path | None = None

    def write(self, pieces: Sequence[Piece]) -> Path:
        path = self._folder / f".onnxfuse-{secrets.token_hex(8)}"
        self._paths.append(path)
        with path.open("xb") as file:
            _write(pieces, file)
            file.flush()
            os.fsync(file.fileno())
        return path

    def commit(self, moves: list[tuple[Path, Path]]) -> None:
        for draft, destination in moves:
            if destination.exists():
                shutil.copymode(destination, draft)
                weights.hold_open(destination)
        self._moves = moves
        for draft, destination in moves:
            os.replace(draft, destination)

    def __exit__(self, *_: object) -> None:
        # Stopped between the first rename and the last, the model on disk reads from the bridge.
        halfway = len({draft.exists() for draft, _ in self._moves}) == 2
        for path in self._paths:
            if not (halfway and path == self.bridge):
                path.unlink(missing_ok=True)
