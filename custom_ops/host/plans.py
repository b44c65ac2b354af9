"""Remembers the shapes and boxes of recent runs, for the next layer or run with the same shapes.

A run takes a plan out of its slot and puts it back when done, so no two threads ever share one.
"""

from onnxfuse.custom_ops.host.boxes import execute
from onnxfuse.custom_ops.host.ports import box_at, box_size, ports_of
from onnxfuse.custom_ops.host.shapes import apply, fail, work_out
from onnxfuse.custom_ops.host.tables import MAX_RANK, NONE, RuleKind, Run, Tensor
from onnxfuse.custom_ops.native.language import (
    WORD,
    Address,
    Struct,
    call,
    exchange,
    int32,
    libc,
    local,
    size_of,
    view,
)

SLOT_BITS = 4
MOST_LAUNCHES = 4
"""A run with more is not remembered."""
_SCATTER = 0x3779B97F4A7C15F1


class Plan(Struct):
    """What follows from the input shapes and the shape operands. Its lists follow it in memory."""

    slot: list[int]
    key: list[int]
    key_length: int
    outputs: list[Tensor]
    boxes: int
    """A used port's address is one more than its offset in its tensor."""
    box_count: int
    """NONE unless all boxes are here."""
    launch: Address


def take(slots: list[int], run: Run) -> Plan:
    """A plan, whose shapes the run's outputs then have. Null if the run has a problem."""
    program, length, mixed = run.program, 0, 0
    key = local(int, program.rule_count * (2 * MAX_RANK + 1))
    for number in range(program.rule_count):
        rule, given = program.rules[number], run.layouts[number]
        if rule.kind == RuleKind.SHAPE_OF or rule.kind == RuleKind.ITEMS_OF:
            if not apply(run, rule, given):
                return view(Plan, 0)
            for axis in range(-1, given.rank):
                key[length] = given.dims[axis] if axis >= 0 else given.rank
                mixed = (mixed + key[length]) * _SCATTER
                length += 1
    slot = view(list[int], view(int, slots) + (mixed >> 32 & (1 << SLOT_BITS) - 1) * WORD)
    plan = view(Plan, exchange(slot, 0))
    if not plan or plan.key_length != length or int32(libc("memcmp", plan.key, key, length * WORD)):
        libc("free", plan)
        plan = begin(run, slot, key, length) if work_out(run) else view(Plan, 0)
    for number in range(program.output_count if plan else 0):
        tensor = run.tensors[program.input_count + number]
        tensor.rank, tensor.dims = plan.outputs[number].rank, plan.outputs[number].dims
    return plan


def begin(run: Run, slot: list[int], key: list[int], length: int) -> Plan:
    """A plan without boxes, for a run whose shapes are worked out."""
    program, count = run.program, run.program.output_count
    shapes = size_of(Plan) + length * WORD + count * (size_of(Tensor) + MAX_RANK * WORD)
    room = MOST_LAUNCHES * program.boxes_per_launch * box_size(program)
    plan = view(Plan, libc("malloc", shapes + room))
    if not plan:
        fail(run, b"there is not enough memory")
        return plan
    plan.slot, plan.key_length, plan.box_count = slot, length, NONE
    plan.key = libc("memcpy", view(int, plan) + size_of(Plan), key, length * WORD)
    plan.outputs = view(list[Tensor], view(int, plan.key) + length * WORD)
    plan.boxes = view(int, plan.outputs) + count * size_of(Tensor)
    for number in range(count):
        shape = run.layouts[program.parameters[program.input_count + number].shape]
        plan.outputs[number].rank = shape.rank
        plan.outputs[number].dims = libc("memcpy", plan.boxes, shape.dims, shape.rank * WORD)
        plan.boxes += shape.rank * WORD
    return plan


def follow(run: Run, plan: Plan) -> None:
    """Computes every output, and gives a new plan its boxes on the way."""
    program = run.program
    if plan.box_count == NONE:
        plan.box_count, plan.launch = 0, run.launch
        run.plan, run.launch = plan, record
        execute(run)
        return
    boxes = view(int, local(int, program.boxes_per_launch * box_size(program) // WORD))
    first = 0
    while first < plan.box_count and not run.problem:
        count = min(program.boxes_per_launch, plan.box_count - first)
        copy_boxes(run, boxes, view(int, box_at(program, plan.boxes, first)), count, 1)
        call(run.launch, run, boxes, count)
        first += count


def record(run: Run, boxes: int, count: int) -> None:
    """Adds boxes to the run's plan, and launches them, which may change them."""
    program, plan = run.program, view(Plan, run.plan)
    if NONE < plan.box_count < MOST_LAUNCHES * program.boxes_per_launch:
        copy_boxes(run, view(int, box_at(program, plan.boxes, plan.box_count)), boxes, count, -1)
        plan.box_count += count
    else:
        plan.box_count = NONE
    call(plan.launch, run, boxes, count)


def copy_boxes(run: Run, target: int, source: int, count: int, sign: int) -> None:
    """Copies boxes into a plan, with a sign of -1, or out of it."""
    program = run.program
    libc("memcpy", target, source, count * box_size(program))
    for number in range(count):
        ports = ports_of(box_at(program, target, number))
        for port in range(program.load_count + program.store_count):
            if ports[port].address:
                ports[port].address += sign * (run.tensors[program.ports[port].tensor].data - 1)


def put_back(run: Run, plan: Plan) -> None:
    """Leaves a whole plan for later runs, in the place of any other."""
    is_whole = plan.box_count != NONE and not run.problem
    libc("free", exchange(plan.slot, view(int, plan)) if is_whole else view(int, plan))
