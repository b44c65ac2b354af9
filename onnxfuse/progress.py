"""Progress on stderr: only inside `enabled()`, only on a terminal, and only for long work."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from operator import length_hint
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


QUIET_SECONDS = 1.0

_enabled: ContextVar[bool] = ContextVar("enabled", default=False)
_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Let the work in this block show its progress, if stderr is a terminal."""
    token = _enabled.set(sys.stderr.isatty())
    try:
        yield
    finally:
        _enabled.reset(token)


@contextlib.contextmanager
def stage(description: str) -> Iterator[None]:
    """Show `description` while the block runs. Stages nest, and leave nothing on the screen."""
    with _showing() as display:
        if display is None:
            yield
            return
        task = display.add_task(description, total=None)
        try:
            yield
        finally:
            display.remove_task(task)


def track[T](items: Iterable[T], description: str) -> Iterator[T]:
    """Yield `items` while a bar shows how many are done."""
    with _showing() as display:
        if display is None:
            yield from items
            return
        task = display.add_task(description, total=length_hint(items) or None)
        try:
            yield from display.track(items, task_id=task)
        finally:
            display.remove_task(task)


@contextlib.contextmanager
def _showing() -> Iterator[Progress | None]:
    """The one display. The outermost stage owns it, so it is gone before results are printed."""
    if not _enabled.get() or _display.get() is not None:
        yield _display.get()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    timer = threading.Timer(QUIET_SECONDS, display.start)
    timer.daemon = True
    timer.start()
    _display.set(display)
    try:
        yield display
    finally:
        _display.set(None)
        timer.cancel()
        timer.join()
        display.live.stop()
