import errno
import os
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from support import assert_close, normal, parse

from onnxfuse.errors import OutputError
from onnxfuse.files import saving
from onnxfuse.files.loading import load
from onnxfuse.files.saving import check_writable, for_ort, save, to_proto

X = normal(2, 32)


def model(order="vw"):
    """The same function for either order, with its weights at different offsets."""
    arrays = {name: normal(32, 32, seed=ord(name)) for name in order}
    proto = parse(
        "g (float[2,32] x) => (float[2,32] y) { t = MatMul(x, v) y = MatMul(t, w) }", **arrays
    )
    proto.graph.initializer[0].doc_string = "a field after the data"
    return proto


def assert_right(source):
    session = ort.InferenceSession(source, providers=["CPUExecutionProvider"])
    expected = X @ normal(32, 32, seed=ord("v")) @ normal(32, 32, seed=ord("w"))
    assert_close([session.run(None, {"x": X})[0] / 32], [expected / 32])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def stored(tmp_path):
    path = tmp_path / "model.onnx"
    save(load(model()), path, external=True)
    return path


def reordered(path):
    loaded = load(path)
    loaded.graph.initializers.add(loaded.graph.initializers.pop("v"))
    return loaded


def test_the_streamed_file_is_what_protobuf_would_write(tmp_path):
    loaded = load(model())

    save(loaded, tmp_path / "a.onnx")

    assert contents(tmp_path) == {"a.onnx": to_proto(loaded).SerializeToString()}
    assert to_proto(loaded).graph.initializer == model().graph.initializer


def test_external_weights_follow_the_model_to_any_folder(stored, tmp_path):
    folders = [tmp_path / "é 1", tmp_path / "é 2"]
    loaded = load(stored)
    for folder in folders:
        folder.mkdir()
        save(loaded, folder / "out.onnx")
    stored.with_name("model.onnx_data").unlink()

    assert sorted(contents(folders[0])) == ["out.onnx", "out.onnx_data"]
    assert contents(folders[0]) == contents(folders[1])
    assert_right(folders[0] / "out.onnx")


def test_a_text_extension_gets_the_text_form(tmp_path):
    save(load(model()), tmp_path / "m.json")

    assert_right(onnx.load(tmp_path / "m.json").SerializeToString())


def test_models_stay_usable_after_their_source_is_replaced(stored):
    changed, bystander = reordered(stored), load(stored)
    stored.chmod(0o640)

    for _ in range(2):
        save(changed, stored)

    assert sorted(contents(stored.parent)) == ["model.onnx", "model.onnx_data"]
    assert stored.stat().st_mode & 0o777 == 0o640
    assert_right(stored)
    for loaded in (changed, bystander):
        assert_right(to_proto(loaded).SerializeToString())


@pytest.mark.parametrize("renames", range(3))
def test_the_model_on_disk_is_right_wherever_saving_stops(stored, monkeypatch, renames):
    replace, done = os.replace, []

    def interrupted(*paths):
        assert_right(stored)
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(replace(*paths))

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(reordered(stored), stored)

    assert_right(stored)
    assert_right(onnx.load(stored).SerializeToString())


@pytest.mark.parametrize("files", range(4))
def test_a_full_disk_changes_nothing(stored, monkeypatch, files):
    before, written = contents(stored.parent), []

    def full(descriptor):
        if len(written) == files:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OutputError, match=r"model\.onnx: cannot be written: No space left"):
        save(reordered(stored), stored)

    assert contents(stored.parent) == before


def test_the_inputs_weights_are_not_overwritten_by_another_models(stored):
    source = stored.rename(stored.with_name("input.onnx"))

    save(reordered(source), stored)

    assert stored.with_name("model.onnx_data_1").exists()
    assert_right(source)
    assert_right(stored)
    with pytest.raises(OutputError, match="holds the weights of the input"):
        save(load(source), stored.with_name("model.onnx_data"))


def test_saving_over_a_link_leaves_its_target_alone(stored, tmp_path):
    before = contents(tmp_path)
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for name in before:
        (snapshot / name).symlink_to(tmp_path / name)

    save(reordered(snapshot / "model.onnx"), snapshot / "model.onnx")

    assert_right(snapshot / "model.onnx")
    assert {name: (tmp_path / name).read_bytes() for name in before} == before


def test_weights_are_streamed(tmp_path):
    size = 96 << 20
    with open(tmp_path / "weights", "wb") as file:
        file.truncate(size)
    graph = ir.from_proto(parse("g () => (uint8[N] y) { y = Identity(w) }", w=np.uint8([0])))
    graph.graph.initializers["w"].const_value = ir.ExternalTensor(
        "weights", 0, size, ir.DataType.UINT8, shape=ir.Shape([size]), name="w", base_dir=tmp_path
    )

    tracemalloc.start()
    save(load(graph), tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert (tmp_path / "out.onnx_data").stat().st_size == size
    assert peak < size / 3


def test_a_model_past_protobufs_limit_goes_external(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "PROTOBUF_LIMIT", 5000)
    loaded = load(model())

    save(loaded, tmp_path / "m.onnx")

    assert sorted(contents(tmp_path)) == ["m.onnx", "m.onnx_data"]
    with pytest.raises(OutputError, match="needs external data"):
        save(loaded, tmp_path / "n.onnx", external=False)
    with for_ort(loaded) as path:
        assert_right(path)
    assert not os.path.exists(path)


def test_ort_gets_external_weights_from_any_current_folder(stored):
    with for_ort(load(stored)) as source:
        assert_right(source)


@pytest.mark.parametrize(
    ("name", "cause"),
    [(".", "is a directory"), ("missing/m.onnx", "does not exist"), ("pipe", "not a regular file")],
)
def test_an_unwritable_destination_is_named(tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe")

    with pytest.raises(OutputError, match=cause):
        check_writable(tmp_path / name)

    assert os.listdir(tmp_path) == ["pipe"]
