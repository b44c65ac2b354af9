"""Tells ONNX Runtime, while it loads a model, what follows about a region's output shapes.

Its later fusions and its reuse of memory depend on them. A dimension that is not a number is
negative here: UNKNOWN, or below that the number of a name.
"""

from onnxfuse.custom_ops.host import shapes
from onnxfuse.custom_ops.host.api import Api, CustomOp
from onnxfuse.custom_ops.host.items import compute_items
from onnxfuse.custom_ops.host.shapes import append, axis_in, axis_set, operand
from onnxfuse.custom_ops.host.tables import MAX_RANK, NONE, Layout, Rule, RuleKind, Run, Tensor
from onnxfuse.custom_ops.host.text import Text, add_number, add_text
from onnxfuse.custom_ops.native.language import (
    Address,
    call,
    increment,
    int32,
    libc,
    local,
    peek,
    view,
)

UNKNOWN = -1
UNKNOWN_ITEM = -(1 << 62) + 1
"""An item of a host tensor, where -1 has a meaning."""


def infer_shapes(op: CustomOp, context: Address) -> Address:
    """`InferOutputShapeFn`."""
    program, api, run = op.program, op.shared.api, local(Run, 1)[0]
    run.program, run.row_rank = program, NONE
    run.tensors, run.layouts = local(Tensor, program.input_count), local(Layout, program.rule_count)
    dims, names = (
        local(int, program.input_count * MAX_RANK),
        local(bytes, program.input_count * MAX_RANK),
    )
    word = local(int, 1)
    status = call(api[Api.ShapeInferContext_GetInputCount], context, word)
    if status or word[0] != program.input_count:
        return status
    for number in range(program.input_count):
        run.tensors[number].dims = view(list[int], view(int, dims) + number * MAX_RANK * 8)
        status = status or read_input(op, context, number, run.tensors, names)
    if status:
        return status
    for number in range(program.rule_count):
        if not guess(run, program.rules[number], run.layouts[number]):
            run.layouts[number].rank = NONE
    is_cast = has_widened_inputs(op, context)
    for output in range(program.output_count):
        parameter = program.parameters[program.input_count + output]
        shape = run.layouts[parameter.shape]
        dtype = parameter.dtype if is_cast else parameter.declared
        if 0 < shape.rank <= MAX_RANK:
            status = status or write_output(op, context, output, dtype, shape, names)
    return status


def has_widened_inputs(op: CustomOp, context: Address) -> bool:
    """ONNX Runtime asks both before and after it puts casts around a widened region."""
    api, word = op.shared.api, local(int, 1)
    for number in range(op.program.input_count):
        parameter = op.program.parameters[number]
        if parameter.dtype != parameter.declared:
            status = call(api[Api.ShapeInferContext_GetInputTypeShape], context, number, word)
            status = status or call(api[Api.GetTensorElementType], word[0], word)
            call(api[Api.ReleaseStatus], status)
            return not status and int32(word[0]) == parameter.dtype
    return False


def read_input(
    op: CustomOp, context: Address, number: int, tensors: list[Tensor], names: list[bytes]
) -> Address:
    """Reads one input's shape. Equal names get equal numbers."""
    api, tensor, words, first = op.shared.api, tensors[number], local(int, 2), number * MAX_RANK
    for axis in range(MAX_RANK):
        names[first + axis] = b""
    status = call(api[Api.ShapeInferContext_GetInputTypeShape], context, number, words)
    status = status or call(api[Api.GetDimensionsCount], words[0], view(int, words) + 8)
    parameter, rank = op.program.parameters[number], words[1]
    # ONNX Runtime shows an unknown rank as 0. Only a constant's 0 can be believed.
    tensor.rank = NONE if status or rank > MAX_RANK or not (rank or parameter.is_scalar) else rank
    if tensor.rank <= 0:
        return status
    status = call(api[Api.GetDimensions], words[0], tensor.dims, rank)
    status = status or call(
        api[Api.GetSymbolicDimensions], words[0], view(int, names) + first * 8, rank
    )
    for axis in range(0 if status else rank):
        name, earliest = names[first + axis], 0
        if tensor.dims[axis] < 0 and peek(view(int, name), 1):
            while int32(libc("strcmp", names[earliest], name)):
                earliest += 1
            tensor.dims[axis] = UNKNOWN - 1 - earliest
        elif tensor.dims[axis] < 0:
            tensor.dims[axis] = UNKNOWN
    return status


def write_output(
    op: CustomOp, context: Address, output: int, dtype: int, shape: Layout, names: list[bytes]
) -> Address:
    """Sets one output's shape. An unknown dimension needs a name that nothing else has."""
    api, info = op.shared.api, local(int, 1)
    dims, chosen, fresh = local(int, MAX_RANK), local(bytes, MAX_RANK), local(Text, shape.rank)
    for axis in range(shape.rank):
        dim = shape.dims[axis]
        dims[axis], chosen[axis] = (
            max(dim, UNKNOWN),
            names[UNKNOWN - 1 - dim] if dim < UNKNOWN else b"",
        )
        if dim == UNKNOWN:
            fresh[axis].length, chosen[axis] = 0, view(bytes, fresh[axis])
            add_text(fresh[axis], b"onnxfuse_")
            add_number(fresh[axis], increment(op.shared.unknown_dims))
    status = call(api[Api.CreateTensorTypeAndShapeInfo], info)
    if status:
        return status
    status = call(api[Api.SetTensorElementType], info[0], dtype)
    status = status or call(api[Api.SetDimensions], info[0], dims, shape.rank)
    status = status or call(api[Api.SetSymbolicDimensions], info[0], chosen, shape.rank)
    status = status or call(api[Api.ShapeInferContext_SetOutputTypeShape], context, output, info[0])
    call(api[Api.ReleaseTensorTypeAndShapeInfo], info[0])
    return status


def guess(run: Run, rule: Rule, out: Layout) -> bool:
    """Follows a rule as far as is certain. A `size` of NONE marks a result with unknown parts."""
    kind, is_exact = rule.kind, True
    for position in range(rule.operand_count):
        given = operand(run, rule, position)
        if given and given.rank == NONE:
            return False
        is_exact = is_exact and not (given and given.size == NONE)
    out.dims, out.rank, out.size = out.own_dims, 0, NONE
    if RuleKind.SHAPE_OF <= kind <= RuleKind.ITEMS_OF:
        return guess_input(run.tensors[rule.numbers[0]], kind == RuleKind.ITEMS_OF, out)
    if is_exact:
        return shapes.apply(run, rule, out)
    x, second = operand(run, rule, 0), operand(run, rule, 1)
    if RuleKind.DIMENSIONS <= kind <= RuleKind.MULTIPLY:
        is_counted = compute_items(run, rule, out)
        for position in range(out.rank):
            out.dims[position] = UNKNOWN_ITEM
        out.size = NONE
        return is_counted
    if kind == RuleKind.BROADCAST:
        return guess_broadcast(run, rule, out)
    if kind == RuleKind.RESHAPE:
        return guess_reshape(x, second, rule.numbers[0], out)
    if kind == RuleKind.PRODUCT:
        return second.rank == 2 and shapes.multiplied(x, second, out)
    if kind == RuleKind.ALIGN:
        axis = axis_in(rule.numbers[0], second.rank)
        for later in range(axis, second.rank if x.size != 1 else axis):
            append(out, second.dims[axis] if later == axis else 1)
        return x.size == 1 or (axis != NONE and x.size != NONE)
    has_known_axes = not second or second.size != NONE
    if kind == RuleKind.REDUCE:
        return has_known_axes and shapes.reduce(run, x, second, rule.numbers[0], out)
    if kind == RuleKind.TRANSPOSE:
        return shapes.transpose(x, second, False, out)
    if kind == RuleKind.UNSQUEEZE:
        return has_known_axes and shapes.unsqueeze(x, second, out)
    if kind == RuleKind.SQUEEZE:
        return has_known_axes and second and second.rank > 0 and shapes.squeeze(x, second, out)  # type: ignore[return-value]
    changed = changed_axes(run, rule)
    for axis in range(x.rank):
        append(out, UNKNOWN if changed >> axis & 1 else x.dims[axis])
    return RuleKind.SLICE <= kind <= RuleKind.CONCAT


def changed_axes(run: Run, rule: Rule) -> int:
    """A bit for each axis whose size a Slice, Split, Pad or Concat may change."""
    x, axes = operand(run, rule, 0), operand(run, rule, 3)
    if rule.kind == RuleKind.SLICE and axes and axes.size != NONE:
        return axis_set(axes, x.rank)
    axis = axis_in(rule.numbers[0], x.rank) if rule.kind == RuleKind.SPLIT else NONE
    return NONE if axis == NONE else 1 << axis


def guess_input(tensor: Tensor, wants_items: bool, out: Layout) -> bool:
    """An input's shape, or as many unknown items as it holds."""
    if wants_items:
        count = tensor.dims[0] if tensor.rank == 1 else NONE
        for _ in range(count if count <= MAX_RANK else 0):
            append(out, UNKNOWN_ITEM)
        return 0 <= count <= MAX_RANK
    out.rank, out.dims = tensor.rank, tensor.dims
    size = shapes.product(out, 0, out.rank)
    out.size = NONE if size == shapes.TOO_LARGE else size
    return tensor.rank != NONE


def guess_broadcast(run: Run, rule: Rule, out: Layout) -> bool:
    """A number other than 1 decides an axis. Two names do not, since either may be 1."""
    for position in range(rule.operand_count):
        out.rank = max(out.rank, operand(run, rule, position).rank)
    for axis in range(min(out.rank, MAX_RANK)):
        result = 1
        for position in range(rule.operand_count):
            x = operand(run, rule, position)
            own = axis - out.rank + x.rank
            dim = 1 if own < 0 else UNKNOWN if x.dims[own] == UNKNOWN_ITEM else x.dims[own]
            if result == 1 or (dim >= 0 and dim != 1):
                result = dim
            elif result < 0 and dim != 1 and dim != result:
                result = UNKNOWN
        out.dims[axis] = result
    return out.rank <= MAX_RANK


def guess_reshape(x: Layout, target: Layout, allow_zero: int, out: Layout) -> bool:
    """The dimensions that a Reshape's target states or copies."""
    for axis in range(min(target.rank, MAX_RANK)):
        dim = target.dims[axis]
        if dim < UNKNOWN and target.size != NONE:  # a wrong constant, and not the number of a name
            return False
        if dim == 0 and not allow_zero:
            dim = x.dims[axis] if axis < x.rank else UNKNOWN
        append(out, UNKNOWN if dim == UNKNOWN_ITEM else dim)
    return target.rank <= MAX_RANK
