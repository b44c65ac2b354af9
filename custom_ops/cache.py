"""Keeps compiled code in the user's cache folder. Any trouble with the folder only costs time."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """Where compiled kernels are kept. It is safe to delete at any time."""
    return platformdirs.user_cache_path("onnxfuse")


@functools.cache
def version_of(package: Path = Path(__file__).parent) -> str:
    """A digest of the code in a folder, for entries whose key is not their own source."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        if path.suffix in (".py", ".cuh"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def path_of(key: object) -> Path:
    """Where an entry is kept."""
    return folder() / hashlib.sha256(repr(key).encode()).hexdigest()


def remember(key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` returns, kept under a key whose `repr` names everything that it depends on."""
    name = (path := path_of(key)).name

    def checksum(data: bytes) -> bytes:
        return hashlib.sha256(name.encode() + data).digest()

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == checksum(data := entry[_CHECKSUM_BYTES:]):
            return data
    data = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            Path(staging, name).write_bytes(checksum(data) + data)
            os.replace(Path(staging, name), path)
    return data
