"""Fixing the shapes of inputs, for those who ask."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir


def fix_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """Declares the named inputs to have these shapes. Other inputs stay as they are.

    Raises ValueError, and changes nothing, if the model does not accept such an input.
    """
    inputs = {v.name: v for v in model.graph.inputs if isinstance(v.type, ir.TensorType)}
    for name, dims in shapes.items():
        if name not in inputs:
            names = ", ".join(repr(n) for n, value in inputs.items() if not value.is_initializer())
            raise ValueError(f"there is no input {name!r}; the inputs are {names}")
        declared, default = inputs[name].shape, inputs[name].const_value
        if any(dim < 0 for dim in dims):
            raise ValueError(f"the shape {list(dims)} for {name!r} has a negative dimension")
        for shape in (declared, None if default is None else default.shape):
            if shape is not None and (
                len(shape) != len(dims)
                or any(isinstance(a, int) and 0 <= a != b for a, b in zip(shape, dims, strict=True))
            ):
                raise ValueError(f"input {name!r} has the shape {shape}, not {list(dims)}")
    for name, dims in shapes.items():
        inputs[name].shape = ir.Shape(dims)
