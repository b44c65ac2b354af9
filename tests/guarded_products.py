"""A program that runs products on tensors that start or end beside a page that faults."""

import ctypes
import itertools
import mmap

import numpy as np
from support import as_one_region, assert_close, normal, truth
from test_products import kernels, product, weights

import onnxfuse


def guarded(array, is_at_end):
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + pages):
        page = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (pages - array.nbytes) * is_at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


kernels.beats_ort = lambda _: True
session = onnxfuse.InferenceSession(as_one_region(product()), None, ["CPUExecutionProvider"])
cases = itertools.product((1, 3, 7, 67, 250), (64, 301, 769), (64, 65, 1100), (False, True))
for rows, depth, columns, is_at_end in cases:
    feeds = {"x": normal(rows, depth), "w": weights(depth, columns)}
    arrays = feeds | {"y": np.zeros((rows, columns), np.float32)}
    arrays = {name: guarded(array, is_at_end) for name, array in arrays.items()}
    binding = session.io_binding()
    for name, array in arrays.items():
        bind = binding.bind_output if name == "y" else binding.bind_input
        bind(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)
    assert_close([arrays["y"]], truth(product(), feeds))
print(*session.regions)
