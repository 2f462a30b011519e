import re

import pytest

from evolution.core.budget import Budget
from evolution.monitoring import progress
from evolution.monitoring.formatting import format_duration
from evolution.monitoring.progress import Progress


@pytest.mark.parametrize(("seconds", "text"), [(0, "0:00"), (75.2, "1:15"), (3675, "1:01:15")])
def test_format_duration(seconds, text):
    assert format_duration(seconds) == text


def test_output_is_plain_and_throttled_without_a_terminal(capsys, monkeypatch):
    with Progress(Budget("10m", 20)) as display:
        display.update_status(1, "too soon")
        monkeypatch.setattr(progress, "_PLAIN_INTERVAL", 0)
        display.update_status(2, "best [bold]0.9")
    assert capsys.readouterr().err.endswith(" left | trials: 2/20 | best [bold]0.9\n")


def test_bar_shrinks_on_a_narrow_terminal_and_keeps_its_color(capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "40"}.items():
        monkeypatch.setenv(name, value)
    for name in "NO_COLOR", "COLORTERM":
        monkeypatch.delenv(name, raising=False)
    with Progress(Budget(None, 2)) as display:
        display.update_status(2, "finishing")
    assert re.search(r"\[91m━{9}\S* [\d:]+ \| trials: 2/2 \| finishing", capsys.readouterr().err)


def test_verbose_false_prints_nothing(capsys):
    with Progress(Budget(), verbose=False) as display:
        display.log_message("hello")
    assert capsys.readouterr() == ("", "")
