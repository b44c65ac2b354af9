"""Whether some steps may share a kernel. Whether they should is `cost`'s question."""

import itertools
import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnxfuse.custom_ops.body import Role, UnsupportedError
from onnxfuse.custom_ops.host.tables import BOX_RANK
from onnxfuse.patterns.facts import Dim, Facts
from onnxfuse.patterns.facts.dims import low
from onnxfuse.patterns.steps import Kind, Step

_RESHAPES = ("Reshape", "Flatten")
_CUTS = ("Slice", "Split", "Gather", "Concat")


def check_views(steps: Sequence[Step], facts: Facts) -> None:
    """Raises `UnsupportedError` if these steps could fail in a run, or take many launches.

    Lowering checks what the body shows. This checks what only the shapes around it can.
    """
    nodes = {step.node for step in steps}
    for step in steps:
        if any(
            operand.role is Role.HOST and value.producer() in nodes
            for value, operand in step.sources()
        ):
            raise UnsupportedError("a shape would be computed inside the region")
    inner = _inner_reshapes(steps)
    row_ranks = {step.row_rank for step in steps if step.kind is Kind.REDUCTION}
    if len(row_ranks) > 1:
        raise UnsupportedError("the reductions take different axes")
    if row_ranks:
        _check_rows(steps, list(dict.fromkeys(inner + _stored_reshapes(steps))), facts)
        _check_empty_rows(steps, facts)
    elif inner and (any(step.node.op_type == "Pad" for step in steps) or not _factor(inner, facts)):
        raise UnsupportedError("a Reshape cuts across the axes of the ops around it")


def _inner_reshapes(steps: Sequence[Step]) -> list[Step]:
    """The reshapes that regroup axes between two other ops. At a region's edge they are free."""
    after_work: set[ir.Node | None] = set()
    for step in steps:
        source = step.node.inputs[0]
        if not step.is_alias or (source is not None and source.producer() in after_work):
            after_work.add(step.node)
    before_work: set[ir.Node] = set()
    for step in reversed(steps):
        if not step.is_alias or any(user in before_work for user, _ in step.outputs[0].uses()):
            before_work.add(step.node)
    reshapes = (step for step in steps if step.node.op_type in _RESHAPES)
    return [step for step in reshapes if step.node in after_work and step.node in before_work]


def _stored_reshapes(steps: Sequence[Step]) -> list[Step]:
    """The reshapes whose result leaves by a Transpose or Concat. Such a store runs over the shape
    before the reshape, also when that is an input's."""
    nodes = {step.node for step in steps}
    leaving: set[ir.Node] = set()
    moved: set[ir.Node] = set()
    for step in reversed(steps):
        result, is_move = step.outputs[0], step.node.op_type in ("Transpose", "Concat")
        users = [user for user, _ in result.uses()]
        leaves = result.is_graph_output() or any(u in leaving or u not in nodes for u in users)
        if leaves and (is_move or step.is_alias):
            leaving.add(step.node)
            if is_move or not moved.isdisjoint(users):
                moved.add(step.node)
    return [step for step in steps if step.node in moved and step.node.op_type in _RESHAPES]


def _factor(reshapes: Sequence[Step], facts: Facts) -> bool:
    """Whether plausible shapes of one size all come from splitting and merging the same axes."""
    pitches: dict[int, set[int]] = {}
    for step in reshapes:
        for value in (step.node.inputs[0], step.outputs[0]):
            if (shape := facts.example(value)) is None:
                return False
            found = pitches.setdefault(math.prod(shape), set())
            found.update(itertools.accumulate(reversed(shape), lambda a, b: a * b))
    pairs = (pair for found in pitches.values() for pair in itertools.pairwise(sorted(found - {0})))
    return all(outer % inner == 0 for inner, outer in pairs)


def _check_rows(steps: Sequence[Step], inner: Sequence[Step], facts: Facts) -> None:
    """A row must never be cut, so here the shapes have to be proven and not just plausible."""
    reduced: set[ir.Node | None] = set()
    regrouped: dict[ir.Node | None, ir.Value] = {}
    for step in steps:
        producers = [value.producer() for value, _ in step.sources()]
        if step.kind is Kind.REDUCTION or any(producer in reduced for producer in producers):
            reduced.add(step.node)
        origin = next(
            (regrouped[producer] for producer in producers if producer in regrouped), None
        )
        is_last = step.is_alias or step.node.op_type == "Transpose"
        if origin is not None and not is_last and not _same_shape(step.outputs[0], origin, facts):
            raise UnsupportedError("a reduction's result might be broadcast after it is reshaped")
        if step.node in reduced and (step.is_alias or step.node.op_type == "GroupNormalization"):
            origin = step.outputs[0] if step.node.op_type != "Identity" else origin
        if origin is not None:
            regrouped[step.node] = origin
    for step in steps:
        indices = facts.shape(step.node.inputs[1]) if step.node.op_type == "Gather" else ()
        if indices is None or len(indices) > 1:
            raise UnsupportedError("a Gather might cut across the rows that are reduced")
        if step in inner or step.node.op_type == "GroupNormalization":
            # A row may need a loop for each axis that was merged into it.
            sides = facts.shape(step.node.inputs[0]), facts.shape(step.outputs[0])
            if any(shape is None or len(shape) >= BOX_RANK for shape in sides):
                raise UnsupportedError(f"a regrouped tensor might have {BOX_RANK} or more axes")
    if not inner:
        return
    shapes = [(facts.shape(step.node.inputs[0]), facts.shape(step.outputs[0])) for step in inner]
    is_grouping = all(_groups_channels(*pair) or _groups_channels(*pair[::-1]) for pair in shapes)
    is_grouping = is_grouping and len({frozenset(pair) for pair in shapes}) == 1
    is_plain = len(inner) == 1 and _splits_or_merges(*shapes[0])
    others = {step.node.op_type for step in steps} & {
        *_CUTS,
        "GroupNormalization",
        *(() if is_plain else ("Transpose",)),
    }
    if others or not (is_grouping or is_plain):
        raise UnsupportedError("a Reshape might cut across the rows that are reduced")


def _check_empty_rows(steps: Sequence[Step], facts: Facts) -> None:
    """Beside an empty row a kernel reads nothing, so all else that it would read must be empty."""
    causes: dict[ir.Value, frozenset[ir.Value]] = {}  # the tensors that can make each empty
    rows: dict[ir.Value, set[frozenset[ir.Value]]] = {}  # the same, for the reductions under it
    for step in steps:
        operands = [value for value, operand in step.sources() if operand.role is Role.TENSOR]
        reached = [causes.get(value, frozenset([value])) for value in operands]
        own = frozenset[ir.Value]().union(*reached)
        under = {row for value in operands for row in rows.get(value, ())}
        if step.kind is Kind.REDUCTION and reached and reached[0]:
            shape = facts.shape(operands[0])
            is_grouped = step.node.op_type == "GroupNormalization"
            if shape is None or any(
                low(d) < 1 for d in shape[1 if is_grouped else -step.row_rank :]
            ):
                under.add(reached[0])
            own = frozenset() if step.node.op_type.startswith("Reduce") else own
        for value in step.outputs:
            causes[value] = own | {value} if step.node.op_type in (*_CUTS, "Expand") else own
            rows[value] = under
            for others, row in itertools.product(
                [causes[value]] if causes[value] else under, under
            ):
                if not all(_empties(cause, others, facts) for cause in row - others):
                    raise UnsupportedError("a row of one element might meet an empty one")


def _empties(cause: ir.Value, others: Iterable[ir.Value], facts: Facts) -> bool:
    """Whether one of `others` is proven empty whenever `cause` is."""
    shape = facts.shape(cause)
    theirs = [dim for value in others for dim in facts.shape(value) or ()]
    return shape is not None and all(low(dim) > 0 or dim in theirs for dim in shape)


def _same_shape(a: ir.Value, b: ir.Value, facts: Facts) -> bool:
    return facts.shape(a) is not None and facts.shape(a) == facts.shape(b)


Proven = tuple[Dim, ...] | None


def _splits_or_merges(before: Proven, after: Proven) -> bool:
    if before is None or after is None:
        return False
    short, long = sorted(([dim for dim in shape if dim != 1] for shape in (before, after)), key=len)
    extra = len(long) - len(short)
    return any(
        short[:axis] == long[:axis] and short[axis + 1 :] == long[axis + extra + 1 :]
        for axis in range(len(short))
    )


def _groups_channels(image: Proven, groups: Proven) -> bool:
    """[batch, channels, ...] to [batch, groups, rest]."""
    match image, groups:
        case (batch, int(channels), *_), (same_batch, int(count), _):
            return batch == same_batch and count > 0 and channels % count == 0
    return False
