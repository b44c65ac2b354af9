"""Finds leaks, in a process of their own."""

import ctypes
import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path


class _Totals(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_int * 10),)


def _bytes_in_use():
    """Allocated and not freed. The resident size would add file pages and the allocator's slack."""
    gc.collect()  # which also empties Python's free lists
    sys._clear_type_cache()  # it holds on to thousands of attribute names
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = _Totals
    totals = mallinfo().fields
    return totals[4] + totals[7]  # hblkhd and uordblks


def report(load):
    """Prints what 1,000 calls keep once the caches are full."""
    gc.disable()
    for number in range(200):
        load(number)
    before = _bytes_in_use()
    for number in range(1000):
        load(number)
    assert gc.collect() < 1000, "each call leaves cycles, which pile up between collections"
    print(_bytes_in_use() - before)


def assert_steady(script):
    """Runs a script that calls `report`, which must find no growth and exit cleanly."""
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script)],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONMALLOC": "malloc"},  # so that Python's objects count too
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) < 32 * 1000  # glibc's smallest block, once in each call
