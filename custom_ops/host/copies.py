"""Copies a plane of elements between any two layouts, on the CPU."""

from __future__ import annotations

from onnxfuse.custom_ops.native.language import libc, move, transpose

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
    if target_step == size == source_step and length >= LONG_COPY:
        for row in range(rows):
            libc("memcpy", target + row * target_pitch, source + row * source_pitch, length * size)
        return
    jumps = max(abs(target_step), abs(source_step)) > max(abs(target_pitch), abs(source_pitch))
    if rows > length if min(rows, length) < 8 else jumps:
        target_step, target_pitch, length, rows = target_pitch, target_step, rows, length
        source_step, source_pitch = source_pitch, source_step
    if min(length, rows) >= 4 and 2 <= size <= 4:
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
    is_along_target = abs(target_pitch) > abs(source_pitch)
    shift = 3 if min(length, rows) >= 8 else 2
    side, down, across = 1 << shift, (rows - 1 >> shift) + 1, (length - 1 >> shift) + 1
    for outer in range(down if is_along_target else across):
        for inner in range(across if is_along_target else down):
            row = min((outer if is_along_target else inner) * side, rows - side)
            column = min((inner if is_along_target else outer) * side, length - side)
            there = target + row * target_pitch + column * size
            here = source + column * source_pitch + row * size
            if side == 8 and size == 4:
                transpose(there, target_pitch, here, source_pitch, 4, 8)
            elif side == 8:
                transpose(there, target_pitch, here, source_pitch, 2, 8)
            elif size == 4:
                transpose(there, target_pitch, here, source_pitch, 4, 4)
            else:
                transpose(there, target_pitch, here, source_pitch, 2, 4)
