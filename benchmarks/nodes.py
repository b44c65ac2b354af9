"""Counts the nodes that are left of some models, which needs no GPU.

A region counts as one node, and an attention as the nodes in it. "Products" are Conv, Gemm and
MatMul. "Other kernels" are what CUDA launches besides, with ONNX Runtime's op for attention.
"""

import importlib.util
import tempfile
from pathlib import Path

import onnx_ir as ir
import peers
from harness import arguments, model_file, print_row, with_models
from onnx_ir.passes import common

import onnxfuse
from onnxfuse.optimizing.pipeline import count_nodes
from onnxfuse.patterns.attention import ATTENTION_KEY
from onnxfuse.patterns.facts import infer
from onnxfuse.patterns.steps import ALIASES

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger", "Product")


def flattened(path: Path, *, ort_ops: bool) -> ir.Model:
    """The fused model, with attention inlined and repeated nodes merged as ONNX Runtime does."""
    model = onnxfuse.optimize(path, check=False, ort_ops=ort_ops).model
    common.InlinePass(lambda function: ATTENTION_KEY in function.metadata_props)(model)
    common.CommonSubexpressionEliminationPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    return model


def kernels(model: ir.Model) -> list[str]:
    """The op types of the nodes that touch data on the device in every run."""
    facts = infer(model)
    return [
        node.op_type
        for node in model.graph
        if node.op_type not in ALIASES
        and not (facts.is_constant(node.outputs[0]) or facts.is_shape_data(node.outputs[0]))
    ]


def main() -> None:
    """Prints a Markdown table."""
    given = with_models(arguments(__doc__)).parse_args()
    columns = "Original", "onnxslim", "onnxfuse", "Products", "Other kernels"
    print_row("Model", *columns, is_header=True)
    for model in given.models:
        with tempfile.TemporaryDirectory() as folder:
            path, slim = model_file(model, Path(folder)), Path(folder, "slim.onnx")
            if given.peers and importlib.util.find_spec("onnxslim"):
                peers.slimmed(path, slim, on_gpu=False)
            launched = kernels(flattened(path, ort_ops=True))
            products = sum(op_type in PRODUCTS for op_type in launched)
            print_row(
                model.stem,
                count_nodes(ir.load(path)),
                count_nodes(ir.load(slim)) if slim.exists() else "",
                count_nodes(flattened(path, ort_ops=False)),
                products,
                len(launched) - products,
            )


if __name__ == "__main__":
    main()
