"""Times `onnxfuse.ops` against NumPy and, on CUDA, against `cupy.fuse`."""

from collections.abc import Callable
from typing import Any

import harness
import numpy as np

from onnxfuse import ops
from onnxfuse.measuring.timing import race

SHAPE = (8, 256, 56, 56)
ACTIVATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "relu": lambda xp, x: xp.maximum(x, 0),
    "tanh": lambda xp, x: xp.tanh(x),
    "sigmoid": lambda xp, x: 1 / (1 + xp.exp(-x)),
    "silu": lambda xp, x: x / (1 + xp.exp(-x)),
    "gelu": lambda xp, x: 0.5 * x * (1 + xp.tanh(0.7978846 * (x + 0.044715 * x * x * x))),
    "mish": lambda xp, x: x * xp.tanh(xp.log1p(xp.exp(x))),
}


def compare(xp: Any, name: str, dtype: str, shape: tuple[int, ...], seconds: float) -> str:
    """A table row for `f(x + bias) + residual`. Both sides allocate their result."""
    random, on_gpu = np.random.default_rng(0), xp is not np
    x, bias, residual = (
        xp.asarray(random.standard_normal(size).astype(dtype)) for size in (shape, shape[1], shape)
    )
    operands = (x, bias.reshape(-1, 1, 1), residual)

    def formula(x: Any, bias: Any, residual: Any) -> Any:
        return ACTIVATIONS[name](xp, x + bias) + residual

    reference = xp.fuse(formula) if on_gpu else formula
    calls = {
        "theirs": lambda: reference(*operands),
        "ours": lambda: ops.bias_activation_add(x, bias, residual, name),
    }
    tolerance = 2e-2 if dtype == "float16" else 1e-5
    xp.testing.assert_allclose(calls["ours"](), calls["theirs"](), rtol=tolerance, atol=tolerance)
    # GPU calls return at once, so a sample is a queue of them and one wait.
    repeats = 20 if on_gpu else 1

    def finished(call: Callable[[], Any]) -> Callable[[], None]:
        def run() -> None:
            for _ in range(repeats):
                call()
            if on_gpu:
                xp.cuda.get_current_stream().synchronize()

        return run

    timings = race({side: finished(call) for side, call in calls.items()}, seconds)
    theirs, ours = (timings[side].median / repeats * 1e6 for side in calls)
    return (
        f"| {name} | {dtype} | {list(shape)} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f}x |"
    )


def main() -> None:
    options = harness.arguments(__doc__).parse_args()
    on_gpu = len(harness.chosen_providers(options.provider)) > 1
    xp: Any = np
    if on_gpu:
        import cupy as xp
    rival = "cupy.fuse" if on_gpu else "NumPy"
    print(f"| Activation | Type | Shape | {rival}, us | onnxfuse, us | Speedup |")
    print("| --- | --- | --- | ---: | ---: | ---: |")
    for dtype in ("float32", "float16") if on_gpu else ("float32",):
        for name in ACTIVATIONS:
            print(compare(xp, name, dtype, SHAPE, options.seconds), flush=True)
    print(compare(xp, "relu", "float32", (1, 4, 2, 2), options.seconds))  # the cost of a call


if __name__ == "__main__":
    main()
