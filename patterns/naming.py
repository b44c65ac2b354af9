"""Readable names for regions, such as BiasActivationAdd or AddRMSNorm."""

from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from onnxfuse.patterns.catalog import FAMILIES
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.matcher import Match, NamedPattern, find_matches
from onnxfuse.patterns.steps import Kind, Step

_MOST_WORDS = 4
_SHORTER = {
    "LayerNormalization": "LayerNorm",
    "RMSNormalization": "RMSNorm",
    "InstanceNormalization": "InstanceNorm",
    "GroupNormalization": "GroupNorm",
    "BatchNormalization": "BatchNorm",
    "QuantizeLinear": "Quantize",
    "DequantizeLinear": "Dequantize",
}
_PLUMBING = ("Cast", "Transpose", "Slice", "Split", "Gather", "Expand")
_WITH_CONSTANT = {"Add": "Bias", "Mul": "Scale", "Div": "Scale"}


def name_region(
    steps: Sequence[Step], matches: Iterable[Match], families: Iterable[NamedPattern], facts: Facts
) -> tuple[str, tuple[str, ...]]:
    """A region's name, and those of the idioms in it. `matches` are the ones that end in it."""
    name, idioms = _describe(steps, matches, facts)
    working = [step.node for step in steps if not step.is_alias]
    whole = (m for m in find_matches(working, families, facts) if len(m.nodes) == len(working))
    name = next((match.pattern.name for match in whole), name)
    # Some of ONNX Runtime's optimisations know an op by its name alone, and crash on its operands.
    return "Fused" * (name not in idioms and onnx.defs.has(name)) + name, idioms


def _describe(
    steps: Sequence[Step], matches: Iterable[Match], facts: Facts
) -> tuple[str, tuple[str, ...]]:
    nodes = {step.node for step in steps}
    inside = sorted((m for m in matches if nodes.issuperset(m.nodes)), key=lambda m: -len(m.nodes))
    idioms = [match for match in inside if match.pattern not in FAMILIES]
    # A SiLU is also a gate, whose value happens to be its own input.
    idioms = [m for m in idioms if m.pattern.name != "GatedUnit" or len(set(m.values.values())) > 1]
    found = tuple(dict.fromkeys(match.pattern.name for match in idioms))
    words: dict[ir.Node, str] = {}
    for match in idioms:
        if not any(node in words for node in match.nodes):
            words |= dict.fromkeys(match.nodes, "") | {match.nodes[0]: match.pattern.name}
    main = [
        words.get(s.node) or _word(s, facts)
        for s in steps
        if words.get(s.node, s.kind is Kind.REDUCTION)
    ]
    for skipped in (_PLUMBING,) if main else ((), _PLUMBING):
        chosen = [
            s for s in steps if words.get(s.node, not s.is_alias and s.node.op_type not in skipped)
        ]
        spelled = _joined(
            _without_affine([words.get(step.node) or _word(step, facts) for step in chosen])
        )
        if 0 < len(spelled) <= _MOST_WORDS:
            return "".join(spelled), found
    kinds = [step.kind for step in steps if not step.is_alias]
    is_elementwise = kinds.count(Kind.ELEMENTWISE) >= kinds.count(Kind.VIEW)
    return "".join(list(dict.fromkeys(main))[:2]) or (
        "Elementwise" if is_elementwise else "Rearrange"
    ), found


def _word(step: Step, facts: Facts) -> str:
    op_type = step.node.op_type
    has_constant = any(map(facts.is_constant, step.node.inputs))
    return (_WITH_CONSTANT if has_constant else {}).get(op_type) or _SHORTER.get(op_type, op_type)


def _without_affine(words: Sequence[str]) -> list[str]:
    """A norm's own scale and bias go without saying."""
    kept: list[str] = []
    for word in words:
        if not (kept and kept[-1].endswith("Norm") and word in ("Scale", "Bias")):
            kept.append(word)
    return kept


def _joined(words: Sequence[str]) -> list[str]:
    return [word for word, before in zip(words, ["", *words], strict=False) if word != before]
