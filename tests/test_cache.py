"""Trouble with the kernel cache costs only time."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import onnx
import pytest
from blocks import encoder, fuse, residual
from support import random_feeds

from onnxfuse.custom_ops import cache
from onnxfuse.custom_ops.build import build
from onnxfuse.custom_ops.native import helpers, machine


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


SOURCES = [f"define i32 @f{number}() {{\n  ret i32 {number}\n}}" for number in range(3)]


@pytest.fixture
def eager_helpers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(helpers, "LINES_PER_PROCESS", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache")
def test_other_processes_compile_the_same_code(eager_helpers, tmp_path, monkeypatch):
    processor = machine.this_processor()

    def wait_for(source, _):
        for _ in range(2400):
            if not machine.is_assembled(source, processor):
                time.sleep(0.05)
        return b"left to the helpers"

    with monkeypatch.context() as patch:
        patch.setattr(helpers, "assemble", wait_for)
        helpers.assemble_all(SOURCES, processor)
    assert all(machine.is_assembled(source, processor) for source in SOURCES)
    theirs = helpers.assemble_all(SOURCES, processor)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    assert theirs == [machine.assemble(source, processor) for source in SOURCES]


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache")
@pytest.mark.parametrize("script", ["exit 1", "exec sleep 3600"])
@pytest.mark.parametrize(("program", "count"), [("python3", 2), ("my_application", 0)])
def test_only_python_is_started_and_it_may_fail_or_stall(
    eager_helpers, tmp_path, monkeypatch, program, count, script
):
    (path := tmp_path / program).write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(path))
    monkeypatch.setattr(subprocess, "Popen", start := mock.Mock(wraps=subprocess.Popen))

    codes = helpers.assemble_all(SOURCES, machine.this_processor())

    assert all(f"f{number}".encode() in code for number, code in enumerate(codes))
    assert start.call_count == count
