"""The patterns and stages that `--only` and `--skip` choose among."""

from collections.abc import Collection, Sequence

from onnxfuse.errors import InputError
from onnxfuse.patterns.catalog import BUILT_IN
from onnxfuse.patterns.matcher import NamedPattern
from onnxfuse.patterns.planning import BIASES, CLEANUP, Choices
from onnxfuse.patterns.steps import Kind

ATTENTION = "attention"
STAGES = {
    CLEANUP: "Folds constants and shape arithmetic; drops dead, idle and repeated nodes.",
    ATTENTION: "Wraps attention in a function, and merges its Q, K and V products.",
    BIASES: "Moves the bias of a Conv, ConvTranspose or Gemm into the region after it.",
    Kind.ELEMENTWISE: "Grows regions over any elementwise ops.",
    Kind.VIEW: "Grows regions over Reshape, Transpose, Slice, Split, Concat and the like.",
    Kind.REDUCTION: "Grows regions over reductions, softmax and norms of the last axes.",
    Kind.PRODUCT: "Gives a MatMul by constant weights a kernel on the CPU.",
}


def descriptions(patterns: Sequence[NamedPattern] = ()) -> dict[str, str]:
    """Everything that can be chosen, by name."""
    named = {
        pattern.name: pattern.description.partition("\n")[0] for pattern in (*patterns, *BUILT_IN)
    }
    return named | {str(name): text for name, text in STAGES.items()}


def choose(
    only: Collection[str],
    skip: Collection[str],
    keep: Collection[str],
    patterns: Sequence[NamedPattern],
) -> Choices:
    """Checks the names, in which case does not matter. A lone string is one name."""
    known = {name.lower(): name for name in descriptions(patterns)}

    def listed(given: Collection[str]) -> list[str]:
        return [given] if isinstance(given, str) else list(given)

    def names(given: Collection[str]) -> frozenset[str]:
        if unknown := [name for name in listed(given) if name.lower() not in known]:
            offered = ", ".join(known.values())
            raise InputError(f"there is no pattern or stage {unknown[0]!r}; choose from {offered}")
        return frozenset(known[name.lower()] for name in listed(given))

    return Choices(
        names(only or known) - names(skip), names(skip), frozenset(listed(keep)), tuple(patterns)
    )
