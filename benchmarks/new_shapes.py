"""Times a stream of shapes that never repeat, through the ordinary `run`."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime as ort
from blocks import Block, blocks
from harness import arguments, chosen_providers, options, print_row

import onnxfuse
from onnxfuse.measuring.timing import race, speedup

ROWS = 512


def streaming(
    session: ort.InferenceSession, block: Block, arrays: dict[str, Any]
) -> Callable[[], object]:
    """Runs on the next eight numbers of rows, each time. A race ends before any comes back."""
    sizes = itertools.cycle(np.random.default_rng(0).permutation(ROWS) + 1)

    def run() -> None:
        for rows in itertools.islice(sizes, 8):
            session.run(None, {name: array[:rows] for name, array in arrays.items()})

    return run


def main() -> None:
    """Prints a Markdown table."""
    given = arguments(__doc__).parse_args()
    providers = chosen_providers(given.provider)
    print_row("Block", "ORT, us", "onnxfuse, us", "Speed-up", is_header=True)
    for block in blocks(1):
        if block.dtype != "float32" or block.shapes["x"] not in (
            (2, 8, 384),
            (2048, 2048),
            (4001, 509, 3),
        ):
            continue
        model = block.model()
        arrays = {value.name: block.draw(value.name) for value in model.graph.input}
        arrays = {
            name: np.resize(array, (ROWS, *array.shape[1:])) for name, array in arrays.items()
        }
        sessions = {
            "ort": ort.InferenceSession(
                model.SerializeToString(), options(given.threads), providers
            ),
            "ours": onnxfuse.InferenceSession(
                onnxfuse.optimize(model), options(given.threads), providers
            ),
        }
        times = race(
            {name: streaming(session, block, arrays) for name, session in sessions.items()}, 0
        )
        label = f"{block.name}, [1 to {ROWS},{','.join(map(str, block.shapes['x'][1:]))}]"
        medians = (f"{timing.median / 8 * 1e6:,.0f}" for timing in times.values())
        print_row(label, *medians, f"{speedup(times['ort'], times['ours']).ratio:.2f}")


if __name__ == "__main__":
    main()
