"""The rules that make a shape operand, such as a Reshape's target, out of dimensions."""

from onnxfuse.custom_ops.host.tables import MAX_RANK, Layout, Rule, RuleKind, Run


def compute_items(run: Run, rule: Rule, out: Layout) -> bool:
    """Follows a rule from DIMENSIONS to MULTIPLY. Returns whether its operands fit."""
    a, b = run.layouts[rule.operands[0]], run.layouts[rule.operands[rule.operand_count - 1]]
    out.dims, out.rank, out.size = out.own_dims, 0, 0
    if rule.kind == RuleKind.DIMENSIONS:
        return extend(out, a, clamped(rule.numbers[0], a.rank), clamped(rule.numbers[1], a.rank))
    if rule.kind == RuleKind.JOIN:
        for position in range(rule.operand_count):
            part = run.layouts[rule.operands[position]]
            if not extend(out, part, 0, part.rank):
                return False
        return True
    if rule.kind == RuleKind.PICK:
        for position in range(b.rank):
            index = b.dims[position] + (a.rank if b.dims[position] < 0 else 0)
            if not (0 <= index < a.rank and extend(out, a, index, index + 1)):
                return False
        return True
    if a.rank == 1:
        a, b = b, a
    if (b.rank != 1 and b.rank != a.rank) or not extend(out, a, 0, a.rank):
        return False
    for position in range(a.rank):
        x, y = a.dims[position], b.dims[min(position, b.rank - 1)]
        out.dims[position] = x + y if rule.kind == RuleKind.ADD else x * y
    return True


def clamped(bound: int, count: int) -> int:
    """A bound of Shape's, counted from the front."""
    return max(min(bound + count if bound < 0 else bound, count), 0)


def extend(out: Layout, source: Layout, start: int, stop: int) -> bool:
    """Appends some of a list's items, if there is room."""
    if out.rank + stop - start > 2 * MAX_RANK:
        return False
    for position in range(start, stop):
        out.dims[out.rank] = source.dims[position]
        out.rank += 1
    return True
