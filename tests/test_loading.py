import os
import pickle
import types
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper
from support import assert_close, normal, op_types, parse, random_feeds, truth

from onnxfuse.errors import ModelError
from onnxfuse.files import structure
from onnxfuse.files.loading import load
from onnxfuse.files.saving import to_proto


def linear():
    return parse(
        "g (float[2,32] x) => (float[2,32] y) { t = MatMul(x, w) y = Add(t, b) }",
        w=normal(32, 32),
        b=normal(32),
    )


def save_external(model, folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    options = {"location": location, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **options)
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def refusal(source):
    with pytest.raises(ModelError) as caught:
        load(source)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    "name", ["a b é 模型.onnx", "m.json", "m.textproto", "m.onnxtxt", "M.ONNXTXT"]
)
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_every_form_of_file_loads(tmp_path, name):
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    onnx.save(model, tmp_path / name.lower())
    (tmp_path / name.lower()).rename(tmp_path / name)

    assert to_proto(load(tmp_path / name)).graph.output == model.graph.output


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: types.SimpleNamespace(model=m)])
def test_the_callers_objects_never_change(wrap):
    proto = linear()
    graph = ir.from_proto(proto)
    graph.graph.initializers["b"].const_value = ir.tensor(normal(32), name="not the value's name")

    for source in (proto, wrap(graph)):
        private = load(source)
        for value in list(private.graph.initializers.values()):
            value.name += "_renamed"
        private.graph[0].op_type = "Mul"
        assert to_proto(private).graph.initializer[0].raw_data == normal(32, 32).tobytes()

    assert proto == linear()
    assert graph.graph[0].op_type == "MatMul"
    names = [value.const_value.name for value in graph.graph.initializers.values()]
    assert names == ["w", "not the value's name"]


def test_all_metadata_survives():
    model = parse(
        """g (float[N,2] x) => (float[N,2] y) <float[N,2] t> { t = Add(x, b) y = own.F(t) }
        <domain: "own", opset_import: ["": 18]> F (a) => (c) { c = Relu(a) }""",
        domains=["own"],
        b=normal(2),
    )
    graph, function = model.graph, model.functions[0]
    model.producer_name, model.domain, model.model_version = "maker", "example", 7
    graph.input[0].type.denotation = "IMAGE"
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.quantization_annotation.add(tensor_name="t").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="b"
    )
    function.value_info.append(helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, ["N", 2]))
    graph.node[0].ClearField("domain")
    function.node[0].ClearField("domain")
    values = [*graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in (model, graph, function, *graph.node, *values):
        part.doc_string = "notes"
        part.metadata_props.add(key="labels", value="café")
    model.metadata_props.add(key="author", value="sorts before labels")

    assert to_proto(load(model)) == model
    assert to_proto(load(load(model))) == model


def test_sparse_initializers_stay_sparse():
    model = parse("g (float[4] x) => (float[4] y) { y = Add(x, s) }")
    values, indices = numpy_helper.from_array(np.float32([5, 7]), "s"), np.int64([1, 3])
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [4])
    model.graph.sparse_initializer.append(sparse)

    loaded = load(load(model))

    assert loaded.graph.initializers["s"].const_value.numpy().tolist() == [0, 5, 0, 7]
    assert list(to_proto(loaded).graph.sparse_initializer) == [sparse]
    assert not to_proto(loaded).graph.initializer


def test_map_outputs_keep_their_type():
    model = parse(
        """g (float[1,2] x) => (seq(map(int64, float)) y) {
            y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x)
        }""",
        domains=["ai.onnx.ml"],
    )

    assert to_proto(load(load(model))).graph.output == model.graph.output


def test_string_tensors_survive():
    model = parse("g () => (string[2] y) { y = Identity(s) }", s=np.array(["a", "é"], object))

    assert to_proto(load(load(model))).graph.initializer == model.graph.initializer


def test_nodes_are_sorted_past_what_subgraphs_capture():
    model = parse("""g (float[2] x, bool c) => (float[2] y, float[2] z) {
        y = If(c) <then_branch = a () => (float[2] p) { p = Neg(t) },
                   else_branch = b () => (float[2] q) { q = Neg(r) r = Exp(x) }>
        t = Relu(x)
        z = Abs(x)
    }""")

    result = to_proto(load(model))

    assert op_types(result) == ["Relu", "If", "Abs"]
    onnx.checker.check_model(result)


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.mkdir(), "is a directory"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_bytes(linear().SerializeToString()[:900]), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (zipped, "PyTorch checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps({}, 2)), "PyTorch checkpoint"),
        (lambda path: path.write_bytes(b"\x14\0\0\0ORTM\0\0"), ".ort format"),
        (lambda path: path.write_bytes(b'\x08\0\0\0\0\0\0\0{"a":{}}'), "safetensors"),
        (lambda path: path.write_text("hello, world"), "not an ONNX model"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, make, cause):
    path = tmp_path / "model.onnx"
    make(path)

    message = refusal(path)

    assert message.startswith(f"{path}: ")
    assert cause in message.removeprefix(str(path))


def test_no_prefix_of_a_model_loads():
    data = parse(
        "g (float[2] x) => (float[2] y) { y = Add(x, b) }", b=normal(2)
    ).SerializeToString()

    for length in range(len(data)):
        assert refusal(data[:length]).startswith("the model: ")


def test_bad_text_is_one_line(tmp_path):
    (tmp_path / "m.json").write_text('{"model_type":\n"bert"}')

    assert "json form" in refusal(tmp_path / "m.json")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle"),
        ("y = Relu(y)", "cycle"),
        ("y = Add(x, ghost)", "'ghost', which nothing produces"),
        ("y = Relu(x) y = Neg(x)", "'y' is produced twice"),
        ("x = Relu(x) y = Neg(x)", "'x' is produced twice"),
        ("a = Relu(x)", "output 'y'"),
        ("y = If(x) <then_branch = t () => (float[2] p) { p = Neg(y) }>", "cycle"),
    ],
)
def test_a_broken_graph_is_refused(body, cause):
    assert cause in refusal(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda model: model.ClearField("opset_import"), "no opset"),
        (lambda model: model.training_info.add(), "training_info"),
        (lambda model: model.graph.initializer[0].dims.append(2), "does not hold"),
        (lambda model: model.graph.initializer[0].dims.append(-1), "negative dimension"),
        (lambda model: setattr(model.graph.initializer[0], "data_type", 99), "unknown type"),
    ],
)
def test_a_malformed_model_is_refused(damage, cause):
    model = linear()
    damage(model)

    assert cause in refusal(model)


def calling(bodies):
    functions = "".join(
        f'<domain: "own", opset_import: ["": 18, "own": 1]> F{index} (a) => (b) {{ {body} }}'
        for index, body in enumerate(bodies)
    )
    return parse("g (float[2] x) => (float[2] y) { y = own.F0(x) }" + functions, domains=["own"])


def test_functions_must_not_recurse_or_explode():
    deep = [f"b = own.F{i + 1}(a)" for i in range(structure.MAX_CALL_DEPTH)]
    doubling = [f"t = own.F{i + 1}(a) b = own.F{i + 1}(t)" for i in range(40)]

    assert "recursive" in refusal(calling(["b = own.F1(a)", "b = own.F0(a)"]))
    assert "nests function calls" in refusal(calling([*deep, "b = Neg(a)"]))
    assert "expands to" in refusal(calling([*doubling, "b = Neg(a)"]))
    assert len(load(calling([*deep[:-1], "b = Neg(a)"])).functions) == structure.MAX_CALL_DEPTH


def nested(depth):
    model = parse("g (bool c) => (bool y0) {}")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{level}"])
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.output.add(name=f"y{level + 1}")
    graph.node.add(op_type="Not", input=["c"], output=[f"y{depth}"])
    return model


def test_nesting_has_a_limit():
    limit = structure.MAX_SUBGRAPH_DEPTH

    assert len(list(load(nested(limit).SerializeToString()).graph.subgraphs())) == limit
    assert "nests subgraphs" in refusal(nested(limit + 1))
    assert "nests subgraphs" in refusal(nested(200).SerializeToString())


def test_external_data_is_found_in_attributes_subgraphs_and_functions(tmp_path):
    model = parse(
        """g (float[300] x, bool c) => (float[300] y) {
            k = Constant<value = float[1] {0}>()
            t = If(c) <then_branch = a () => (float[300] p) { p = Add(k, inner) },
                       else_branch = b () => (float[300] q) { q = Sub(k, x) }>
            y = own.F(t)
        }
        <domain: "own", opset_import: ["": 18]>
        F (a) => (b) { k = Constant<value = float[1] {0}>() b = Mul(a, k) }""",
        domains=["own"],
    )
    for seed, body in enumerate([model.graph, model.functions[0]]):
        body.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(normal(300, seed=seed)))
    branch = model.graph.node[1].attribute[0].g
    branch.initializer.append(numpy_helper.from_array(normal(300, seed=2), "inner"))
    feeds = random_feeds(model) | {"c": np.array(True)}
    expected = truth(model, feeds)

    loaded = load(save_external(model, tmp_path))

    assert (tmp_path / "weights.bin").stat().st_size == 3 * 1200
    assert_close(truth(to_proto(loaded), feeds), expected)


def test_the_hugging_face_cache_layout_loads(tmp_path):
    save_external(linear(), tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in {"model.onnx": "0a", "weights.bin": "1b"}.items():
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")

    loaded = load(snapshot / "model.onnx")

    assert to_proto(loaded).graph.initializer == linear().graph.initializer


@pytest.mark.parametrize("location", ["../other.bin", "link.bin", "{folder}/other.bin"])
def test_weights_must_be_inside_the_models_folder(tmp_path, location):
    path = save_external(linear(), tmp_path / "model")
    (path.parent / "weights.bin").rename(tmp_path / "other.bin")
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    relocate(path, location.format(folder=tmp_path))

    assert refusal(path).endswith(("outside the model's folder", "not a relative path"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (os.remove, "'weights.bin' is missing"),
        (lambda file: os.truncate(file, 4100), "'weights.bin' is too short"),
        (lambda file: (os.remove(file), os.mkfifo(file)), "not a regular file"),
    ],
)
def test_damaged_weights_are_refused(tmp_path, damage, cause):
    path = save_external(linear(), tmp_path)
    damage(tmp_path / "weights.bin")

    assert cause in refusal(path)


def test_weights_are_never_taken_from_the_current_folder(tmp_path, monkeypatch):
    path = save_external(linear(), tmp_path)
    monkeypatch.chdir(tmp_path)
    proto = onnx.load(path, load_external_data=False)

    for source in (path.read_bytes(), proto, ir.from_proto(proto)):
        assert "are not loaded" in refusal(source)
    assert to_proto(load(ir.load(path))).graph.initializer == linear().graph.initializer


def test_weights_that_change_after_loading_are_noticed(tmp_path):
    loaded = load(save_external(linear(), tmp_path))
    os.truncate(tmp_path / "weights.bin", 10)

    with pytest.raises(ModelError, match="changed since"):
        to_proto(loaded)


def test_other_objects_are_refused():
    assert "not int" in refusal(3)


def test_control_characters_do_not_reach_the_terminal():
    assert str(ModelError("a\x1b[2J\n  b")) == "a\\x1b[2J b"
