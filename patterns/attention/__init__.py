"""Attention: found by its structure, saved as a function, and swapped for ONNX Runtime's op."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from onnxfuse.patterns.attention.recipe import ATTENTION_KEY
from onnxfuse.patterns.attention.swap import swap_attention

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnxfuse.patterns.facts import Facts

__all__ = ["ATTENTION_KEY", "fuse_attention", "swap_attention"]


def fuse_attention(
    model: ir.Model, facts: Facts, *, keep: Collection[str] = (), merge: bool = True
) -> list[ir.Function]:
    """Wraps each attention of a clean model in a call, and returns the functions it added.

    The nodes named in `keep`, and those that make the values named there, stay outside. With
    `merge`, the products that make an attention's query, key and value of one input become one.
    The `facts` are kept true.
    """
    from onnxfuse.patterns.attention.wrap import wrap_all  # Loading a model needs no onnx_ir.

    return wrap_all(model, facts, frozenset(keep), merge)
