import io
import sys
import threading

import pytest

from onnxfuse import progress


class Terminal(io.StringIO):
    def __init__(self, is_terminal=True):
        super().__init__()
        self.isatty = lambda: is_terminal
        self.shown = threading.Event()

    def write(self, text):
        if "[bold]" in text:
            self.shown.set()
        return super().write(text)


def work():
    with progress.stage("outer"):
        return list(progress.track(range(3), "inner"))


def test_long_work_shows_on_a_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")

    with progress.enabled(), progress.stage("[bold] stays text"):
        assert work() == [0, 1, 2]
        assert terminal.shown.wait(30)


@pytest.mark.parametrize(("is_terminal", "quiet_seconds"), [(False, 0), (True, 600)])
def test_pipes_and_short_work_stay_silent(monkeypatch, is_terminal, quiet_seconds):
    monkeypatch.setattr(sys, "stderr", stream := Terminal(is_terminal))
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)

    with progress.enabled():
        assert work() == [0, 1, 2]

    assert stream.getvalue() == ""
