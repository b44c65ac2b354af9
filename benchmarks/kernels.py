"""Times single fused kernels beside ONNX Runtime's default optimisations and a plain copy.

Each block is fused alone and then repeated in one graph, as it would be in a model, so that the
cost of starting a run is spread out. Times are for one block. Bytes count each input and output once.
"""

from __future__ import annotations

import numpy as np
import onnx
import onnxruntime as ort
from blocks import Block, blocks
from harness import arguments, chosen_providers, copier, options, print_row

import onnxfuse
from onnxfuse.timing import bound_runner, race, speedup


def repeated(model: onnx.ModelProto, count: int, is_chain: bool) -> onnx.ModelProto:
    """`count` copies of a graph. Each reads the last one's `y` as its `x`, or has its own input."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph, x = result.graph, model.graph.input[0]
    del graph.node[:], graph.output[:], graph.value_info[:], graph.input[0]
    made = {name for node in model.graph.node for name in node.output}
    for copy in range(count):
        names = {name: f"{name}_{copy}" for name in made | {"x"}}
        if is_chain and copy:
            names["x"] = f"y_{copy - 1}"
        else:
            graph.input.add(name=names["x"], type=x.type)
        for node in model.graph.node:
            graph.node.append(node)
            graph.node[-1].name = ""
            graph.node[-1].input[:] = [names.get(name, name) for name in node.input]
            graph.node[-1].output[:] = [names[name] for name in node.output]
        if copy == count - 1 or not is_chain:
            for output in model.graph.output:
                graph.output.add(name=names[output.name], type=output.type)
    return result


def measure(block: Block, provider: str | None, threads: int, seconds: float) -> list[str]:
    """One row of the table."""
    providers, original = chosen_providers(provider), block.model()
    on_gpu, fused = len(providers) > 1, onnxfuse.optimize(original).model_proto
    arrays = {value.name: block.draw(value.name) for value in original.graph.input}
    outputs = onnxfuse.InferenceSession(fused, options(threads), providers).run(None, arrays)
    size = sum(array.nbytes for array in (*arrays.values(), *outputs))
    is_chain = outputs[0].shape == block.shapes["x"]
    count = 16 if size < 2**24 or (on_gpu and is_chain) else 4
    runners = {"copy": copier(size, on_gpu, threads, count)}
    for name, model, load in (
        ("ort", original, ort.InferenceSession),
        ("ours", fused, onnxfuse.InferenceSession),
    ):
        session = load(
            repeated(model, count, is_chain).SerializeToString(), options(threads), providers
        )
        feeds = {value.name: arrays[value.name.partition("_")[0]] for value in session.get_inputs()}
        runners[name] = bound_runner(session, feeds)
    times = race(runners, seconds)
    return [
        block.label,
        *(f"{times[name].median / count * 1e6:,.1f}" for name in ("ort", "ours")),
        f"{speedup(times['ort'], times['ours']).ratio:.2f}",
        f"{size * count / times['ours'].median / 1e9:,.0f}",
        f"{speedup(times['copy'], times['ours']).ratio:.0%}" if size >= 2**24 else "",
    ]


def main() -> None:
    """Prints a Markdown table."""
    parser = arguments(__doc__)
    parser.add_argument(
        "only", nargs="*", help="parts of labels, or a group and a colon; default: all"
    )
    given = parser.parse_args()
    scale = 8 if len(chosen_providers(given.provider)) > 1 else 1
    print_row("Block", "ORT, us", "onnxfuse, us", "Speed-up", "GB/s", "Of a copy", is_header=True)
    for block in blocks(scale):
        label = f"{block.group}: {block.label}"
        if not given.only or any(word in label for word in given.only):
            with np.errstate(all="ignore"):
                print_row(*measure(block, given.provider, given.threads, given.seconds))


if __name__ == "__main__":
    main()
