"""What a call of a Python op costs: python benchmarks/python_ops.py [--provider cuda]

The overhead is the time that one more node adds to a model, for a function that does nothing. It
is measured on a chain of nodes, so that the cost of starting a run drops out.
With onnxruntime-extensions installed, its Python op is timed too.
"""

import importlib.util

import harness
import numpy as np
import onnx
import onnxruntime as ort

import onnxfuse
from onnxfuse.measuring import timing
from onnxfuse.runtime import providers

DOMAIN = "ai.onnx.contrib"  # the only one that onnxruntime-extensions serves
CHAIN = 20
SHAPES = [(1, 8), (1, 64, 56, 56), (32, 64, 56, 56)]


@onnxfuse.custom_op(DOMAIN, "Idle", shape="x")
def idle(x, *, out):
    pass


@onnxfuse.custom_op(DOMAIN, "Same")
def same(x):
    return x


@onnxfuse.custom_op(DOMAIN, "Double")
def double(x):
    return x + x


@onnxfuse.custom_op(DOMAIN, "DoubleInPlace", shape="x")
def double_in_place(x, *, out):
    np.add(x, x, out=out)


def chain(op_type, length=1):
    nodes = " ".join(f"v{n + 1} = {DOMAIN}.{op_type}(v{n})" for n in range(length))
    header = f'<ir_version: 10, opset_import: ["": 18, "{DOMAIN}": 1]>'
    graph = f"chain (float[] v0) => (float[] v{length}) {{ {nodes} }}"
    return onnx.parser.parse_model(header + graph).SerializeToString()


def ours(op, shape, chosen, length=1):
    session = onnxfuse.InferenceSession(chain(op.name, length), None, chosen, custom_ops=[op])
    return timing.bound_runner(session, {"v0": np.ones(shape, np.float32)})


def extensions(shape):
    import onnxruntime_extensions as peer

    floats = [peer.PyOp.dt_float]
    peer.onnx_op(op_type="Double", inputs=floats, outputs=floats)(lambda x: x + x)
    options = ort.SessionOptions()
    options.register_custom_ops_library(peer.get_library_path())
    session = ort.InferenceSession(chain("Double"), options, [providers.CPU])
    return timing.bound_runner(session, {"v0": np.ones(shape, np.float32)})


def main():
    arguments = harness.arguments(__doc__).parse_args()
    chosen = providers.resolve(arguments.provider)

    print(f"Overhead of a call on {chosen[0]}, in microseconds")
    for op, shape in [*((idle, shape) for shape in SHAPES), (same, SHAPES[0])]:
        runners = {length: ours(op, shape, chosen, length) for length in (1, 1 + CHAIN)}
        short, long = timing.race(runners, arguments.seconds).values()
        kind = "in place" if op is idle else "returned"
        print(f"  {kind:10}{list(shape)!s:20}{(long.median - short.median) / CHAIN * 1e6:8.1f}")

    shape = SHAPES[1]
    runners = {
        "returned": ours(double, shape, chosen),
        "in place": ours(double_in_place, shape, chosen),
    }
    if len(chosen) == 1 and importlib.util.find_spec("onnxruntime_extensions"):
        runners["onnxruntime-extensions"] = extensions(shape)
    times = timing.race(runners, arguments.seconds)
    print(f"A whole run of x + x on {list(shape)}, in microseconds")
    for name, time in times.items():
        peer = times.get("onnxruntime-extensions", time)
        ratio = "" if peer is time else f"{timing.speedup(peer, time).ratio:8.0f}x"
        print(f"  {name:30}{time.median * 1e6:8.1f}{ratio}")


if __name__ == "__main__":
    main()
