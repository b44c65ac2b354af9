"""Gives a model's attention functions ONNX Runtime's own op as their body, while it loads."""

import contextlib
import marshal
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from onnxfuse import patterns
from onnxfuse.custom_ops import cache
from onnxfuse.custom_ops.body import CUDA
from onnxfuse.files import wire

_MARK = b"onnxfuse.attention"
_ATTENTION_OP = b"Attention\x2a"
"""In a node, the end of its op type and the tag of its first attribute. Our calls have none."""
KERNEL_CHOICE = "sdpa_kernel", str(1 | 2 | 16)
"""CUDA's option for flash, memory-efficient or plain attention. Without it, ONNX Runtime gives
float16 to cuDNN, which builds a plan for each new shape, and leaves float32 unfused below 256
tokens."""


class Swap(NamedTuple):
    """What changes in a model."""

    functions: bytes = b""
    """The model's new functions and operator set imports, or nothing if they stay."""
    idle: tuple[str, ...] = ()
    """The regions inside the bodies that are replaced."""
    has_ort_op: bool = False
    """Whether any attention is then ONNX Runtime's op, as it may be in the file already."""


def swap_for(functions: bytes, provider: str) -> Swap:
    """The swap for what `wire.functions_only` returned."""
    if provider != CUDA or _MARK not in functions:
        return Swap()
    code = cache.version_of(Path(patterns.__file__).parent / "attention"), Swap._fields
    entry = cache.remember((code, functions), lambda: marshal.dumps(tuple(_swap(functions))))
    return Swap(*marshal.loads(entry))


def _swap(functions: bytes) -> Swap:
    import onnx

    from onnxfuse.custom_ops.functions import domain_for, is_fused_domain
    from onnxfuse.patterns.attention import swap_attention

    model = onnx.load_from_string(functions)
    ours = [function for function in model.functions if is_fused_domain(function.domain)]
    if {function.domain for function in ours} != {domain_for(ours)}:
        return Swap()  # Somebody has edited a body, and means it.
    idle, busy, has_ort_op, is_changed = set[str](), set[str](), False, False
    for function in ours:
        called = {node.op_type for node in function.node if node.domain == function.domain}
        swapped = swap_attention(function)
        (busy if swapped is None else idle).update(called)
        if swapped is not None:
            has_ort_op, is_changed = True, is_changed or swapped.node != function.node
            function.CopyFrom(swapped)
    if all(entry.domain != "com.microsoft" for entry in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)
    if not is_changed:
        return Swap(has_ort_op=has_ort_op)
    return Swap(model.SerializeToString(), tuple(sorted(idle - busy)), has_ort_op)


def has_other_attention(model: str | bytes, functions: bytes) -> bool:
    """Whether a model came with attention ops of ONNX Runtime's, which `KERNEL_CHOICE` would reach.

    Their masks are not made safe for the fused kernels, and a beam search needs its own.
    """
    if b"com.microsoft" not in functions:
        return False
    with wire.contents_of(model) as data:
        return any(
            data.find(_ATTENTION_OP, start, end) >= 0
            and not (number == wire.FUNCTIONS and _MARK in data[start:end])
            for number, start, end in wire.top_fields(data)
        )


def can_swap(model: str | bytes) -> bool:
    """Whether a changed copy of a model could still reach its weights."""
    if isinstance(model, bytes):
        return True
    # The weights of a link, as in the Hugging Face cache, may lie only beside its target.
    if os.access(Path(model).parent, os.W_OK) and not os.path.islink(model):
        return True
    with wire.contents_of(model) as data:
        return not wire.may_have_external_data(data)


@contextlib.contextmanager
def swapped(model: str | bytes, swap: Swap) -> Iterator[str | bytes]:
    """A model with a swap made, for as long as it takes to load.

    It is bytes, unless its weights are in other files: ONNX Runtime looks beside the model.
    """
    if not swap.functions:
        yield model
        return
    with wire.contents_of(model) as data:
        changed = wire.with_functions(data, swap.functions)
    if isinstance(model, bytes) or not wire.may_have_external_data(changed):
        yield changed
        return
    descriptor, path = tempfile.mkstemp(".onnx", ".onnxfuse-", Path(model).parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(changed)
        yield path
    finally:
        os.unlink(path)
