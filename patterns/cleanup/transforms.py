"""A short-time Fourier transform as a product of its frames and a matrix.

ONNX Runtime runs STFT on the host alone, one frame at a time, while the GPU waits.
"""

import numpy as np
import onnx_ir as ir

from onnxfuse.custom_ops.functions import TRANSFORM_KEY
from onnxfuse.patterns.editing import Editor, attribute, is_quantized
from onnxfuse.patterns.facts.info import Array

LONGEST_FRAME, LONGEST_POWER_OF_TWO = 512, 64
"""On one CPU core and a long signal, frames of 400 ran 7 times faster. ONNX Runtime is much faster
with powers of two: 64 gained twice, and 512 lost."""
SMALL_MATRIX = 1 << 13
"""Elements. A larger matrix may add at most `GROWTH` to the model's weights."""
GROWTH = 0.01


def stft_as_product(editor: Editor, node: ir.Node) -> str | None:
    """The product is in float64, because CUDA would round float32 to TF32."""
    facts, (signal, step, window, length) = editor.facts, (*node.inputs, None, None)[:4]
    shape, stride, taper, size = facts.shape(signal), *map(facts.constant, (step, window, length))
    is_real = shape is not None and len(shape) > 1 and shape[2:] in ((), (1,))
    if not is_real or facts.dtype(signal) != ir.DataType.FLOAT or is_quantized(node):
        return None
    if editor.graph is not editor.model.graph:  # `verify` could not compare the spectra there.
        return None
    if stride is None or stride.size != 1 or stride.item() < 1:
        return None
    if (window is not None and taper is None) or (length is not None and size is None):
        return None
    frame = _frame_length(taper, size)
    onesided = attribute(node, "onesided", 1)
    bins = frame // 2 + 1 if onesided else frame
    stored = (value.const_value for value in editor.model.graph.initializers.values())
    room = max(SMALL_MATRIX, GROWTH * sum(tensor.size for tensor in stored if tensor is not None))
    longest = LONGEST_POWER_OF_TWO if frame.bit_count() == 1 else LONGEST_FRAME
    if not 1 < frame <= longest or frame * bins * 2 > room:
        return None

    def insert(op_type: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        return editor.insert(node, op_type, inputs, **attributes)

    def number(value: int) -> ir.Value:
        return editor.constant(np.array(value, np.int64))

    if shape and shape[2:]:
        signal = insert("Squeeze", signal, editor.constant([2]))
    end = insert("Add", insert("Gather", insert("Shape", signal), number(1)), number(1 - frame))
    starts = insert("Range", number(0), end, number(stride.item()))
    column = insert("Unsqueeze", starts, editor.constant([1]))
    places = insert("Add", column, editor.constant(range(frame)))
    frames = insert("Gather", insert("Cast", signal, to=ir.DataType.DOUBLE), places, axis=1)
    matrix = editor.constant(_impulse_response(frame, taper, onesided))
    product = insert("MatMul", frames, insert("Cast", matrix, to=ir.DataType.DOUBLE))
    spectra = insert("Reshape", product, editor.constant([0, 0, bins, 2]))
    editor.rewrite(node, "Cast", [spectra], {"to": ir.DataType.FLOAT})
    node.metadata_props[TRANSFORM_KEY] = "STFT"
    return "STFT made a product"


def _frame_length(window: Array | None, length: Array | None) -> int:
    """The length that the two agree on, or else 0."""
    shapes = {window.shape} if window is not None else set()
    shapes |= {tuple(length.ravel().tolist())} if length is not None else set()
    match list(shapes):
        case [(frame,)] if window is None or window.dtype == np.float32:
            return int(frame)
    return 0


def _impulse_response(frame: int, window: Array | None, onesided: int) -> Array:
    """What ONNX Runtime's STFT makes of a 1 in each place of a frame.

    Exact sines would not do. Its first bin, for one, has a tiny imaginary part where they give
    zero, and a model that takes the phase turns that part's sign into plus or minus pi.
    """
    import onnxruntime as ort

    given = {"signal": np.eye(frame, dtype=np.float32).reshape(1, -1, 1), "step": np.array(frame)}
    given |= {} if window is None else {"window": window}
    values = {
        name: ir.val(name, ir.DataType.from_numpy(array.dtype)) for name, array in given.items()
    }
    inputs = [values["signal"], values["step"], values.get("window"), values["step"]]
    spectra = ir.val("spectra", ir.DataType.FLOAT)
    stft = ir.node("STFT", inputs, {"onesided": onesided}, outputs=[spectra])
    graph = ir.Graph([*values.values()], [spectra], nodes=[stft], opset_imports={"": 17})
    model = ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString()
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    return np.reshape(session.run(None, given)[0], (frame, -1))
