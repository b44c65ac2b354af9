"""Copies a plane of elements between any two layouts, on the CPU."""

from onnxfuse.custom_ops.native.language import fill, libc, move, transpose, unweave, weave
from onnxfuse.custom_ops.native.moves import FILLED_BYTES

LONG_COPY = 6
"""Elements side by side, from which a call of memcpy is faster than a loop."""


def copy_plane(
    target: int,
    target_step: int,
    target_pitch: int,
    source: int,
    source_step: int,
    source_pitch: int,
    length: int,
    rows: int,
    size: int,
) -> None:
    """Copies rows of elements. The inner loop is the one that is not tiny and jumps least."""
    is_dense, row_size = target_step == size == source_step, length * size
    if is_dense and length > 1 and (row_size == 2 or row_size == 4 or row_size == 8):
        # Each row is moved as one element.
        copy_plane(target, target_pitch, 0, source, source_pitch, 0, rows, 1, row_size)
        return
    if is_dense and length >= LONG_COPY:
        for row in range(rows):
            libc("memcpy", target + row * target_pitch, source + row * source_pitch, row_size)
        return
    if target_step == size and not source_step and row_size >= FILLED_BYTES:
        for row in range(rows):
            fill(target + row * target_pitch, source + row * source_pitch, size, row_size)
        return
    jumps = max(abs(target_step), abs(source_step)) > max(abs(target_pitch), abs(source_pitch))
    if rows > length if min(rows, length) < 8 else jumps:
        target_step, target_pitch, length, rows = target_pitch, target_step, rows, length
        source_step, source_pitch = source_pitch, source_step
    joins = source_step == size == target_pitch and target_step == rows * size
    if joins and weave(target, source, source_pitch, length, size, rows):
        return
    parts = target_step == size == source_pitch and source_step == rows * size
    if parts and unweave(source, target, target_pitch, length, size, rows):
        return
    if min(length, rows) >= (8 if size == 1 else 4):
        if target_step == size == source_pitch:
            transpose_plane(target, target_pitch, source, source_step, length, rows, size)
            return
        if target_pitch == size == source_step:
            transpose_plane(target, target_step, source, source_pitch, rows, length, size)
            return
    whole = length & -8
    for _ in range(rows):
        there, here = target, source
        for _column in range(0, whole, 8):
            move(there, target_step, here, source_step, size, 8)
            there, here = there + 8 * target_step, here + 8 * source_step
        for _column in range(whole, length):
            move(there, target_step, here, source_step, size, 1)
            there, here = there + target_step, here + source_step
        target, source = target + target_pitch, source + source_pitch


def transpose_plane(
    target: int,
    target_pitch: int,
    source: int,
    source_pitch: int,
    length: int,
    rows: int,
    size: int,
) -> None:
    """Fills `rows` rows of `length` from columns, in squares. The last ones overlap others.

    The side whose lines lie far apart has them finished first: they may share a set of the cache.
    """
    side = 8 if min(length, rows) >= 8 and size < 8 else 4
    outer_end, inner_end = length - side, rows - side
    target_outer, target_inner, source_outer, source_inner = size, target_pitch, source_pitch, size
    if abs(target_pitch) > abs(source_pitch):
        outer_end, inner_end = inner_end, outer_end
        target_outer, target_inner = target_inner, target_outer
        source_outer, source_inner = source_inner, source_outer
    outer = -side
    while outer < outer_end:
        outer, inner = min(outer + side, outer_end), -side
        target_strip, source_strip = target + outer * target_outer, source + outer * source_outer
        while inner < inner_end:
            inner = min(inner + side, inner_end)
            there, here = target_strip + inner * target_inner, source_strip + inner * source_inner
            if side == 8 and size == 4:
                transpose(there, target_pitch, here, source_pitch, 4, 8)
            elif side == 8 and size == 2:
                transpose(there, target_pitch, here, source_pitch, 2, 8)
            elif side == 8:
                transpose(there, target_pitch, here, source_pitch, 1, 8)
            elif size == 8:
                transpose(there, target_pitch, here, source_pitch, 8, 4)
            elif size == 4:
                transpose(there, target_pitch, here, source_pitch, 4, 4)
            else:
                transpose(there, target_pitch, here, source_pitch, 2, 4)
