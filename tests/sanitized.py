"""A program that runs regions on emulated CUDA. It is started with AddressSanitizer loaded.

With the argument "planted", the kernels run past the ends of their tensors.
"""

import sys
from dataclasses import astuple, dataclass

import onnxruntime as ort
from emulation import EmulatedGpus, emulated_gpus
from support import as_one_region, assert_close, normal, parse, truth

import onnxfuse
from onnxfuse.custom_ops.target import Target
from onnxfuse.runtime import providers

SHAPES = [(1, 1, 3), (2, 3, 8), (3, 37, 19), (1, 2, 2051)]
CONSTANTS = """int64[1] last = {-1}, int64[1] first = {-9999}, int64[1] back = {-2},
    int64[6] pads = {0, 1, -1, 0, 0, 2}, int64[3] picks = {-1, 0, 2}, int64[2] rows = {0, -1},
    int64[6] wide = {1, 0, 5, 0, 4, 3}"""
BODIES = [
    "t = Transpose<perm = [0, 2, 1]>(x)  y = Neg(t)",
    "t = Slice(x, last, first, last, back)  u = Concat<axis = -1>(t, x, t)  y = Neg(u)",
    "t = Pad(x, pads)  u = Gather<axis = -1>(t, picks)  y = Neg(u)",
    't = Pad<mode = "edge">(x, wide)  y = Neg(t)',
    "t = Add(x, w)  y = LayerNormalization(t, w)",
    "t = Mul(x, w)  u = Reshape(t, rows)  y = ReduceMax<keepdims = 0>(u, last)",
]


@dataclass(frozen=True)
class Overreading(EmulatedGpus):
    def compile(self, source, capability, *, as_ptx=False):
        planted = source.replace("< unsigned(work.count)", "<= unsigned(work.count)")
        assert planted != source
        return super().compile(planted, capability)


def main(is_planted):
    gpus = emulated_gpus("-fsanitize=address")
    target = Target(Overreading(*astuple(gpus)) if is_planted else gpus)
    providers.target_for = lambda _: target
    for body in BODIES:
        text = f"g (float[A,B,C] x, float[C] w) => (float[] y) <{CONSTANTS}> {{ {body} }}"
        model, options = parse(text), ort.SessionOptions()
        # Otherwise a tensor is part of a larger block, and its neighbours are fair game.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.log_severity_level = 4
        session = onnxfuse.InferenceSession(as_one_region(model), options, [providers.CPU])
        for shape in SHAPES * 2:
            feeds = {"x": normal(*shape), "w": normal(shape[-1])}
            assert_close(session.run(None, feeds), truth(model, feeds))
    print(gpus.launch_count())


if __name__ == "__main__":
    main(sys.argv[1:] == ["planted"])
