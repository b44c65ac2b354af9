"""Trouble with the kernel cache costs only time."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest
from blocks import encoder, fuse, residual
from support import random_feeds

from onnxfuse.custom_ops import cache
from onnxfuse.custom_ops.build import build


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def test_an_entry_is_built_once(folder):
    assert cache.remember("key", lambda: b"first") == b"first"
    assert cache.remember("key", lambda: b"second") == b"first"
    assert cache.remember("other", lambda: b"second") == b"second"
    assert os.name != "posix" or folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    cache.remember("key", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.remember("key", lambda: b"second") == b"second"
    assert cache.remember("key", lambda: b"third") == b"second"


def test_an_entry_under_anothers_name_is_not_used(folder):
    for key in "ab":
        cache.remember(key, key.encode)
    first, second = folder.iterdir()
    second.write_bytes(first.read_bytes())
    assert [cache.remember(key, key.encode) for key in "ab"] == [b"a", b"b"]


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    cache.remember("old", lambda: b"kept")
    monkeypatch.setattr(os, "mkdir", refuse)  # Modes do not stop root.
    assert cache.remember("old", lambda: b"rebuilt") == b"kept"
    assert cache.remember("new", lambda: b"built") == b"built"
    assert len(list(folder.iterdir())) == 1


def test_writers_may_share_the_cache(folder):
    data = bytes(1 << 20)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda n: cache.remember(n // 8, lambda: data), range(64))) == {data}
    assert len(list(folder.iterdir())) == 8


def test_a_model_runs_with_a_file_in_the_caches_place(cpu, folder):
    folder.write_text("not a folder")
    build.cache_clear()
    cpu.check(residual(), fuse(residual()), random_feeds(residual(), N=3))


def test_a_warm_load_imports_neither_onnx_nor_cupy(tmp_path):
    onnx.save(fuse(encoder()), tmp_path / "model.onnx")
    code = """if True:
        import sys, onnxfuse
        print(bool(onnxfuse.InferenceSession("model.onnx").regions))
        print(*{"onnx", "onnx_ir", "cupy", "cupy_backends"} & set(sys.modules))
    """
    for _ in ("cold", "warm"):
        output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.split() == ["True"]
