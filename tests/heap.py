"""Finds leaks, in a process of their own."""

import ctypes
import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

ROUNDS, CALLS = 6, 200


class _Totals(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_int * 10),)


def _bytes_in_use():
    """Allocated and not freed. The resident size would add file pages and the allocator's slack."""
    sys._clear_type_cache()  # it holds on to thousands of attribute names
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = _Totals
    totals = mallinfo().fields
    return totals[4] + totals[7]  # hblkhd and uordblks


def report(load):
    """Prints, after each round of calls, the objects left in cycles and the bytes in use."""
    gc.disable()
    for _ in range(ROUNDS):
        for number in range(CALLS):
            load(number)
        print(gc.collect(), _bytes_in_use())


def assert_steady(script):
    """Runs a script that calls `report`, which must find no growth and exit cleanly."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script)],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONMALLOC": "malloc"},  # so that Python's objects count too
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    garbage, in_use = np.loadtxt(done.stdout.splitlines()).T
    assert max(garbage[1:]) < CALLS, done.stdout  # which would pile up between collections
    # A leak takes at least 32 bytes a call in every round. Python's own tables grow in one step.
    assert np.median(np.diff(in_use)) < 32 * CALLS, done.stdout
