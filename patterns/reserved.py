"""The nodes that stay, because ONNX Runtime fuses them better or somebody looks for them."""

from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir

from onnxfuse.custom_ops.body import CPU, CUDA
from onnxfuse.patterns.editing import attribute, is_op
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.matcher import Match
from onnxfuse.patterns.steps import Kind, Step

type Steps = Mapping[ir.Node, Step]
type Reasons = Iterator[tuple[ir.Node, str]]

_CONV_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "LeakyRelu", "Clip", "HardSigmoid")
_QLINEAR_OPS = ("Add", "Mul", "Sigmoid", "LeakyRelu")
_BLOCKED_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu")
_BLOCKED_IDIOMS = ("Gelu", "Swish")
_BLOCKED_OPS = (
    "MaxPool",
    "AveragePool",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "Resize",
    "Upsample",
)


def reserved(
    graph: ir.Graph, steps: Steps, facts: Facts, matches: Iterable[Match]
) -> dict[str, dict[ir.Node, str]]:
    """For each provider, those of `steps` that stay out of its regions, each with its reason."""
    both = [
        *_preprocessing(graph, facts),
        *_quantized_groups(steps),
        *_around_products(steps, facts),
    ]
    on_cpu = [
        *both,
        *_joined_channels(steps),
        *_convolution_tails(graph, facts, matches),
        *_integer_ops(steps, facts),
    ]
    return {
        provider: {node: reason for node, reason in reasons if node in steps}
        for provider, reasons in ((CPU, on_cpu), (CUDA, both))
    }


def _producer(node: ir.Node, position: int = 0) -> ir.Node | None:
    value = node.inputs[position] if position < len(node.inputs) else None
    return None if value is None else value.producer()


def _only_user(node: ir.Node | None) -> ir.Node | None:
    if node is None or node.outputs[0].is_graph_output():
        return None
    uses = node.outputs[0].uses()
    return next(iter(uses))[0] if len(uses) == 1 else None


def _is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and is_op(node, *op_types)


def _has_constant(node: ir.Node, facts: Facts) -> bool:
    return any(map(facts.is_constant, node.inputs))


def _preprocessing(graph: ir.Graph, facts: Facts) -> Reasons:
    reason = "loaders such as insightface choose their preprocessing by this node's name"
    for image in graph.inputs:
        if len(facts.shape(image) or ()) == 4 and len(users := image.consumers()) == 1:
            (first,) = users
            second = _only_user(first) if is_op(first, "Sub", "Mul") else None
            is_pair = second is not None and {first.op_type, second.op_type} == {"Sub", "Mul"}
            if second and is_pair and _has_constant(first, facts) and _has_constant(second, facts):
                yield from ((first, reason), (second, reason))


def _quantized_groups(steps: Steps) -> Reasons:
    """Quantization beside an op that is not elementwise, and all that is quantized with it."""

    def is_elementwise(node: ir.Node | None) -> bool:
        step = None if node is None else steps.get(node)
        return step is not None and step.kind is Kind.ELEMENTWISE and not step.is_alias

    def is_tail(node: ir.Node | None) -> bool:
        """Whether it is an op of ONNX Runtime's, or the bias and activation that fuse into one."""
        for op_types in (("Relu", "Clip"), ("Add",)):
            if node is not None and is_op(node, *op_types) and node in steps:
                before = [value.producer() for value in node.inputs if value is not None]
                node = next(
                    (
                        n
                        for n in before
                        if n is not None and n.op_type not in ("Constant", "DequantizeLinear")
                    ),
                    node,
                )
        return node is not None and not is_elementwise(node)

    pending = [
        node
        for node in steps
        if (
            is_op(node, "DequantizeLinear")
            and not all(map(is_elementwise, node.outputs[0].consumers()))
        )
        or (is_op(node, "QuantizeLinear") and is_tail(_producer(node)))
    ]
    seen = set(pending)
    while pending:
        yield (node := pending.pop()), "ONNX Runtime fuses this quantized group into integer ops"
        before = [value.producer() for value in node.inputs if value is not None]
        after = [user for value in node.outputs for user in value.consumers()]
        if is_op(node, "QuantizeLinear"):
            linked = [*(n for n in after if is_op(n, "DequantizeLinear")), before[0]]
        elif is_op(node, "DequantizeLinear"):
            quantized = (
                n for n in after if _is_op(_only_user(n), "QuantizeLinear", "Relu", "Clip")
            )
            linked = [*quantized, before[0] if _is_op(before[0], "QuantizeLinear") else None]
        else:
            linked = [n for n in before if _is_op(n, "DequantizeLinear", "Add")]
            linked += [n for n in after if is_op(n, "QuantizeLinear", "Relu", "Clip")]
        for other in linked:
            if other is not None and other in steps and other not in seen:
                seen.add(other)
                pending.append(other)


def _integer_ops(steps: Steps, facts: Facts) -> Reasons:
    """One op between 8-bit quantizers. QLinearAdd, which may round otherwise, is twice as fast."""
    for node in (node for node in steps if node.op_type in _QLINEAR_OPS):
        after = _only_user(node)
        last = _only_user(after) if _is_op(after, "Relu", "Clip") else after
        first = [value.producer() for value in node.inputs if value]
        if last is None or not is_op(last, "QuantizeLinear"):
            continue
        if not all(_is_op(producer, "DequantizeLinear") for producer in first):
            continue
        ends = [n for n in (*first, last) if n is not None]
        types = {facts.dtype(n.outputs[0] if n is last else n.inputs[0]) for n in ends}
        is_per_tensor = all(facts.size(n.inputs[1]) == 1 for n in ends)
        is_8_bit = types in ({ir.DataType.INT8}, {ir.DataType.UINT8})
        if is_per_tensor and is_8_bit and (after is last or _saturates_at_zero(last, facts)):
            reason = f"on the CPU, ONNX Runtime runs it as QLinear{node.op_type}"
            yield from ((member, reason) for member in (node, after, *ends) if member)


def _saturates_at_zero(quantize: ir.Node, facts: Facts) -> bool:
    """Whether a QuantizeLinear does a Relu's work, so that ONNX Runtime drops one before it."""
    given = quantize.inputs[2] if len(quantize.inputs) > 2 else None
    zero_point = facts.constant(given)
    if zero_point is None:
        return given is None
    return bool(zero_point.item() == (-128 if zero_point.dtype.kind == "i" else 0))


def _around_products(steps: Steps, facts: Facts) -> Reasons:
    for node in (n for n in steps if n.op_type in ("BatchNormalization", "Cast", "Transpose")):
        before = _producer(node)
        if is_op(node, "BatchNormalization") and _is_op(before, "Conv") and _only_user(before):
            yield node, "ONNX Runtime folds it into the Conv's weights"
        elif is_op(node, "Cast") and _is_op(before, "MatMulInteger"):
            scale = _only_user(node)
            bias = _only_user(scale) if _is_op(scale, "Mul") else None
            tail = (
                [node, scale, *(_producer(scale, n) for n in range(2))]
                if scale and is_op(scale, "Mul")
                else []
            )
            tail += [bias] if bias and is_op(bias, "Add") and _has_constant(bias, facts) else []
            yield from ((n, "ONNX Runtime fuses it into the integer MatMul") for n in tail if n)
        elif is_op(node, "Transpose") and swaps_last_axes(node, facts):
            scale = _only_user(node)
            chain = [node, scale] if scale and _is_scale(scale, facts) else [node]
            users = chain[-1].outputs[0].consumers()
            if users and all(is_op(user, "MatMul", "Gemm") for user in users):
                yield from ((n, "ONNX Runtime folds it into the MatMul") for n in chain)


def _is_scale(node: ir.Node, facts: Facts) -> bool:
    """Whether it is a Mul or Div by a constant number, for a MatMul alone."""
    numbers = node.inputs if is_op(node, "Mul") else node.inputs[1:] if is_op(node, "Div") else ()
    is_plain = any(facts.is_constant(value) and facts.shape(value) == () for value in numbers)
    return is_plain and _is_op(_only_user(node), "MatMul")


def swaps_last_axes(node: ir.Node, facts: Facts) -> bool:
    """Whether a Transpose does only that."""
    rank = len(facts.shape(node.inputs[0]) or ())
    order = list(attribute(node, "perm", range(rank)[::-1]))
    return order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]


def _joined_channels(steps: Steps) -> Reasons:
    """A region would compute one part, and copy the others. A detector lost 1% that way."""
    for node in (n for n in steps if n.op_type == "Concat" and len(n.inputs) > 2):
        if _is_op(_only_user(node), "Conv") and attribute(node, "axis") == 1:
            yield node, "on the CPU, ONNX Runtime copies these channels for the Conv faster"


def _convolution_tails(graph: ir.Graph, facts: Facts, matches: Iterable[Match]) -> Reasons:
    """ONNX Runtime's CPU Conv takes in what follows it. In two dimensions it also keeps tensors in
    a blocked layout through some ops, where ours would force a reordering before and after."""
    blocked: set[ir.Value | None] = set()
    open_ends: set[ir.Value | None] = set()  # a Conv that could still take an activation
    in_idiom = {node for m in matches if m.pattern.name in _BLOCKED_IDIOMS for node in m.nodes}
    for node in graph:
        if node.domain or not node.outputs or not (blocked or open_ends or node.op_type == "Conv"):
            continue
        result = node.outputs[0]
        variables = [v for v in node.inputs if v is not None and not facts.is_constant(v)]
        if node.op_type == "Conv":
            if facts.dtype(result) == ir.DataType.FLOAT or facts.is_constant(node.inputs[1]):
                open_ends.add(result)
            if (
                facts.dtype(result) in (ir.DataType.FLOAT, ir.DataType.FLOAT16)  # once widened
                and len(facts.shape(node.inputs[1]) or ()) == 4
            ):
                blocked.add(result)
            continue
        if not variables:
            continue
        is_in_layout = all(value in blocked for value in variables)
        is_only_user = len(variables[0].uses()) == 1 and not variables[0].is_graph_output()
        follows_conv = len(variables) == 1 and variables[0] in open_ends and is_only_user
        if follows_conv and _is_per_channel(node, facts):
            open_ends.add(result)
            yield node, "on the CPU, ONNX Runtime folds it into the Conv"
        elif follows_conv and node.op_type in _CONV_ACTIVATIONS:
            yield node, "on the CPU, ONNX Runtime applies it inside the Conv"
        elif is_in_layout and (node in in_idiom or _keeps_layout(node, variables)):
            if node.op_type in ("Add", "Sum") and any(value in open_ends for value in variables):
                open_ends.add(result)
            yield (
                node,
                "on the CPU, ONNX Runtime runs it in the blocked layout of the Convs around it",
            )
        else:
            continue
        if is_in_layout:
            blocked.add(result)


def _is_per_channel(node: ir.Node, facts: Facts) -> bool:
    if node.op_type not in ("Add", "Mul"):
        return node.op_type == "BatchNormalization"
    rank = len(facts.shape(node.outputs[0]) or ())
    shape = next((facts.shape(value) for value in node.inputs if facts.is_constant(value)), None)
    return (
        shape is not None
        and len(shape) in (rank - 1, rank)
        and all(dim == 1 for dim in shape[len(shape) - rank + 2 :])
    )


def _keeps_layout(node: ir.Node, variables: list[ir.Value]) -> bool:
    if node.op_type in ("Add", "Sum", "Mul"):
        return len(variables) == len(node.inputs)
    if node.op_type == "Concat":
        return attribute(node, "axis") == 1  # type: ignore[no-any-return]
    return node.op_type in (*_BLOCKED_ACTIVATIONS, *_BLOCKED_OPS, "BatchNormalization")
