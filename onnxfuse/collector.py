"""Python's cycle collector, which only slows the building of a large graph."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A graph's millions of objects all stay alive, and would be searched again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def retired() -> Iterator[None]:
    """For a command's work, after which the process ends: nothing made so far is ever searched."""
    with paused():
        yield
        gc.freeze()
