"""Times single fused kernels beside ONNX Runtime's default optimisations and a plain copy.

Each block is fused alone and then repeated in one graph, as it would be in a model, so that the
cost of starting a run is spread out. Times are for one block. The copy moves as many bytes as
the block's inputs and outputs hold.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import peers
from blocks import Block, blocks
from harness import arguments, chosen_providers, copier, options, print_row

import onnxfuse
from onnxfuse.measuring.timing import Timing, bound_runner, race, speedup

LARGE = 1 << 24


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


def race_block(block: Block, given: Any, **choices: Any) -> tuple[dict[str, Timing], int]:
    """The times of one block in ONNX Runtime, fused, as a copy and in the peers; and its bytes."""
    providers, original = chosen_providers(given.provider), block.model()
    on_gpu, threads = len(providers) > 1, given.threads
    fused = onnxfuse.optimize(original, check=False, **choices).model_proto
    arrays = {value.name: block.draw(value.name) for value in original.graph.input}
    outputs = onnxfuse.InferenceSession(fused, options(threads), providers).run(None, arrays)
    size = sum(array.nbytes for array in (*arrays.values(), *outputs))
    is_chain = outputs[0].shape == block.shapes["x"] and len(block.nodes.split("=")) > 2
    count = 16 if size < LARGE or (on_gpu and is_chain) else 4
    if block.group == "quantized":  # copies would share a DequantizeLinear, which ORT cannot fuse
        count = 1
    runners = {"copy": copier(size, on_gpu, threads, count, is_chain)}
    for name, model, kind in (("ort", original, ort), ("ours", fused, onnxfuse)):
        many = repeated(model, count, is_chain).SerializeToString()
        session = kind.InferenceSession(many, options(threads), providers)
        feeds = {value.name: arrays[value.name.partition("_")[0]] for value in session.get_inputs()}
        runners[name] = bound_runner(session, feeds)
    has_peers = given.peers and importlib.util.find_spec("torch" if on_gpu else "openvino")
    if has_peers and on_gpu:
        runners |= peers.array_runners(block, count, is_chain)
    elif has_peers and block.dtype == "float32":
        # OpenVINO would merge the blocks of a chain, as onnxfuse does, so it gets one at a time.
        def load() -> Callable[[], object]:
            feeds = arrays | {"x": arrays["x"].copy()}
            return peers.openvino_runner(original.SerializeToString(), feeds, threads)

        turns = [load()] * count if is_chain else [load() for _ in range(count)]
        runners["OpenVINO"] = lambda: [run() for run in turns]
    times = race(runners, given.seconds)
    return {
        name: Timing(tuple(t / count for t in timing.samples)) for name, timing in times.items()
    }, size


def measure(block: Block, given: Any) -> list[str]:
    """One row of the table."""
    times, size = race_block(block, given)
    rivals = [name for name in times if name not in ("copy", "ort", "ours")]
    return [
        block.label,
        *(f"{times[name].median * 1e6:,.1f}" for name in ("ort", "ours")),
        f"{speedup(times['ort'], times['ours']).ratio:.2f}",
        f"{speedup(times['copy'], times['ours']).ratio:.0%}" if size >= LARGE else "",
        "; ".join(f"{name} {speedup(times[name], times['ours']).ratio:.2f}" for name in rivals),
    ]


def main() -> None:
    """Prints a Markdown table."""
    parser = arguments(__doc__)
    parser.add_argument(
        "only", nargs="*", help="parts of labels, or a group and a colon; default: all"
    )
    given = parser.parse_args()
    scale = 8 if len(chosen_providers(given.provider)) > 1 else 1
    print_row(
        "Block", "ORT, us", "onnxfuse, us", "Speed-up", "Of a copy", "Over peers", is_header=True
    )
    for block in blocks(scale):
        label = f"{block.group}: {block.label}"
        if not given.only or any(word in label for word in given.only):
            with np.errstate(all="ignore"):
                print_row(*measure(block, given))


if __name__ == "__main__":
    main()
