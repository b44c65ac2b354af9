"""Times each distinct region of some models alone, beside ONNX Runtime on the region's own nodes.

Shapes are the plausible ones that planning used. Times include the start of a run, a few us on
the CPU, so the ratios of tiny regions lie near 1.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort
from harness import (
    arguments,
    chosen_providers,
    geometric_mean,
    model_file,
    options,
    print_row,
    with_models,
)
from onnx import helper

import onnxfuse
from onnxfuse.custom_ops import functions
from onnxfuse.custom_ops.body import Body
from onnxfuse.custom_ops.lowering import lower
from onnxfuse.files import weights
from onnxfuse.measuring.timing import bound_runner, race, speedup
from onnxfuse.optimizing.trials import trials
from onnxfuse.patterns.facts import infer

Arrays = dict[str, Any]


def regions(path: Path, provider: str) -> Iterator[tuple[str, Body, Arrays, Arrays]]:
    """Each region's name and body, with its variable and its constant operands."""
    model = onnxfuse.optimize(path, check=False).model
    facts, seen = infer(model), set()
    protos = {key: ir.serde.serialize_function(f) for key, f in model.functions.items()}
    for node in (node for graph in weights.graphs(model) for node in graph):
        function, shapes = protos.get(node.op_identifier()), [*map(facts.example, node.inputs)]
        if not function or provider not in functions.providers_of(function):
            continue
        if (kind := (node.op_type, *shapes)) in seen:
            continue
        seen.add(kind)
        body = functions.read_body(function, protos.values())
        if lower(body).is_product:  # alone, its weights would be in the cache: see products.py
            continue
        for arrays, _ in trials(list(zip(node.inputs, body.inputs, strict=True)), facts):
            if [array.shape for array in arrays] == shapes:
                sides: list[Arrays] = [{}, {}]
                for n, array in enumerate(arrays):
                    stored = helper.tensor_dtype_to_np_dtype(body.inputs[n].dtype)
                    sides[facts.is_constant(node.inputs[n])][f"x{n}"] = array.astype(stored)
                yield node.op_type, body, sides[0], sides[1]
                break


def alone(body: Body, provider: str, feeds: Arrays, constants: Arrays) -> bytes:
    """A model of one call."""
    function = functions.write_function("Region", body, [provider])
    function.domain = functions.domain_for([function])
    outputs = zip(function.output, lower(body).outputs, strict=True)
    graph = helper.make_graph(
        [helper.make_node("Region", function.input, function.output, domain=function.domain)],
        "alone",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_tensor_value_info(name, tensor.dtype, None) for name, tensor in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    imports = [*function.opset_import, helper.make_opsetid(function.domain, 1)]
    model = helper.make_model(graph, functions=[function], ir_version=10, opset_imports=imports)
    return model.SerializeToString()


def main() -> None:
    """Prints a Markdown table."""
    given = with_models(arguments(__doc__)).parse_args()
    providers = chosen_providers(given.provider)
    provider = "cuda" if len(providers) > 1 else "cpu"
    ort.set_default_logger_severity(4)
    print_row("Model", "Regions", "Geometric mean", "Least", "Which", "ORT, us", is_header=True)
    for model in given.models:
        found = []
        with tempfile.TemporaryDirectory() as folder:
            for name, body, feeds, constants in regions(model_file(model, Path(folder)), provider):
                source = alone(body, provider, feeds, constants)
                settings = {side: options(given.threads) for side in ("ORT", "onnxfuse")}
                onnxfuse.register(settings["onnxfuse"], source, providers)
                runners = {
                    side: bound_runner(ort.InferenceSession(source, chosen, providers), feeds)
                    for side, chosen in settings.items()
                }
                try:
                    runners["ORT"]()
                except RuntimeError:  # plausible shapes need not fit each other
                    continue
                theirs, ours = race(runners, given.seconds / 4).values()
                found.append((speedup(theirs, ours).ratio, name, theirs.median))
        if found:
            (least, name, seconds), mean = min(found), geometric_mean([f[0] for f in found])
            figures = f"{mean:.2f}", f"{least:.2f}", name, f"{seconds * 1e6:,.0f}"
            print_row(model.stem, len(found), *figures)


if __name__ == "__main__":
    main()
