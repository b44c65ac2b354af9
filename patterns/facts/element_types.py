"""Element types, read from the type constraints of ONNX's schemas."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxfuse.patterns.facts.info import Info, Site

_FIXED = {f"tensor({dtype.name.lower()})": dtype for dtype in ir.DataType}


@dataclass(frozen=True)
class Signature:
    """Each parameter's type or type variable. The last stands for any further parameters."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def _contrib(inputs: str, outputs: str, *names: str) -> dict[str, Signature]:
    return dict.fromkeys(names, Signature((*inputs.split(), ""), (*outputs.split(), "")))


# ONNX Runtime's own ops, a few of which live in the standard domain.
_CONTRIB = {
    **_contrib("T", "T", "Gelu", "FastGelu", "BiasGelu", "QuickGelu", "BiasSoftmax", "BiasAdd"),
    **_contrib("T", "T", "FusedConv", "FusedGemm", "FusedMatMul", "GemmFastGelu", "NhwcConv"),
    **_contrib("T", "T", "MatMulNBits", "MatMulBnb4", "DynamicQuantizeMatMul", "RotaryEmbedding"),
    **_contrib("T", "T", "GroupNorm", "BiasSplitGelu", "MoE", "QMoE", "QLinearConv"),
    **_contrib("T", "T", "QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu"),
    **_contrib("T", "T", "QLinearSoftmax", "QLinearAveragePool", "QLinearGlobalAveragePool"),
    **_contrib("T", "T T T", "Attention", "MultiHeadAttention", "DynamicQuantizeLSTM"),
    **_contrib("T", "T", "GroupQueryAttention"),
    **_contrib("T", "T U U T", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    **_contrib("X T", "T", "LayerNormalization", "SimplifiedLayerNormalization"),
    **_contrib("X T", "T", "DequantizeLinear"),
    **_contrib("X Y T", "T", "QuantizeLinear", "MatMulIntegerToFloat", "QAttention"),
    **_contrib("X Y T", "T", "GatherBlockQuantized"),
    **_contrib("X Y T", "T tensor(int32) T", "EmbedLayerNormalization"),
}


@functools.cache
def schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    if not onnx.defs.has(op_type, opset, domain):
        return None
    return onnx.defs.get_schema(op_type, opset, domain)


@functools.cache
def signature(domain: str, op_type: str, opset: int) -> Signature | None:
    """None for an op of which nothing is known."""
    found = schema(domain, op_type, opset)
    if found is None:
        return _CONTRIB.get(op_type) if domain in ("", "com.microsoft") else None
    only = {
        constraint.type_param_str: constraint.allowed_type_strs[0]
        for constraint in found.type_constraints
        if len(constraint.allowed_type_strs) == 1
    }

    def names(parameters: Sequence[onnx.defs.OpSchema.FormalParameter]) -> tuple[str, ...]:
        types = (only.get(p.type_str, p.type_str) if p.is_homogeneous else "" for p in parameters)
        return tuple(types) or ("",)

    return Signature(names(found.inputs), names(found.outputs))


def unify(types: Signature, inputs: Sequence[Info | None], outputs: Sequence[Info]) -> bool:
    """Fills in the types that must equal a known one. Returns whether all are known now."""
    bound: dict[str, ir.DataType] = {}
    missing = []
    for names, infos in ((types.inputs, inputs), (types.outputs, outputs)):
        for index, info in enumerate(infos):
            if info is not None:
                name = names[index] if index < len(names) else names[-1]
                if info.dtype is None:
                    missing.append((name, info))
                elif name:
                    bound.setdefault(name, info.dtype)
    complete = True
    for name, info in missing:
        info.dtype = bound.get(name) or _FIXED.get(name)
        complete &= info.dtype is not None
    return complete


def from_attributes(site: Site) -> ir.DataType | None:
    """The first output's type, for the common ops that name it in an attribute."""
    if site.node.op_type == "Cast" and isinstance(to := site.attribute("to"), int):
        return ir.DataType(to)
    if site.node.op_type == "ConstantOfShape":
        value = site.attribute("value")
        return ir.DataType.FLOAT if value is None else ir.DataType(value.dtype)
    return None
