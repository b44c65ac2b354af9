"""Runs a body's kernel on NumPy or CuPy arrays, without a model."""

import array
import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from onnxfuse.custom_ops.body import Body
from onnxfuse.custom_ops.host import arrays
from onnxfuse.custom_ops.host.launches import Driver
from onnxfuse.custom_ops.library import compile_programs
from onnxfuse.custom_ops.native import machine
from onnxfuse.custom_ops.native.data import pack
from onnxfuse.custom_ops.native.translate import symbol_of
from onnxfuse.custom_ops.target import Target

type Launch = Callable[[Sequence[int], int, int], None]
"""Takes each operand's address, a GPU's ordinal and a stream."""
_Run = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.c_void_p)


class ArrayKernel:
    """A compiled body. Its memory is never freed, so keep one for each body and target."""

    def __init__(self, body: Body, target: Target) -> None:
        (program,), objects = compile_programs([body], target, with_cpu=target.gpus is None)
        driver = target.gpus and Driver(path=target.gpus.driver.encode())
        machine.load_code(objects)
        self._program = machine.load_block(pack(arrays.Callable(program=program, driver=driver)))  # type: ignore[arg-type]
        self._run = _Run(machine.address_of(symbol_of(arrays.run_on_arrays)))

    def __call__(
        self, operands: Sequence[tuple[int, Any]], device: int = 0, stream: int = 0
    ) -> None:
        """Runs on the inputs and then the outputs, each an address and its array.

        Their types must be the body's, their strides whole elements, and on a GPU their addresses
        aligned to an element. An output may share memory with an input only element for element.
        """
        launch = self.bind([(operand.shape, operand.strides) for _, operand in operands])
        launch([address for address, _ in operands], device, stream)

    def bind(self, layouts: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Launch:
        """The same call for fixed shapes and strides, which costs less each time."""
        template, slots = array.array("q", (0, 0)), []
        for shape, strides in layouts:
            slots.append(len(template))
            template.extend((0, len(shape), *shape, *strides))

        def launch(addresses: Sequence[int], device: int, stream: int) -> None:
            words = template[:]
            words[0], words[1] = device, stream
            for position, slot in enumerate(slots):
                words[slot] = addresses[position]
            if problem := self._run(self._program, words.buffer_info()[0]):
                raise ValueError(problem.decode())

        return launch
