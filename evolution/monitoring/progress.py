"""Progress output on standard error: one live line on a terminal, and plain lines elsewhere."""

import logging
import math
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from evolution.core.budget import Budget
from evolution.monitoring.formatting import format_duration

_LOGGER = logging.getLogger("evolution")
_LIVE_INTERVAL = 0.25
_PLAIN_INTERVAL = 15.0
_BAR_WIDTH = 16


class Progress:
    """Displays the progress through ``budget`` if ``verbose``. It is a context manager."""

    def __init__(self, budget: Budget, *, verbose: bool = True) -> None:
        self._budget = budget
        self._console = Console(stderr=True, quiet=not verbose, highlight=False, markup=False)
        self._live = None
        if verbose and (self._console.is_terminal or self._console.is_jupyter):
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
            )
        self._last_update_time = -math.inf if self._live else time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def log_message(self, text: str) -> None:
        """Log ``text`` at level INFO, and print it unless the program's logging handles it."""
        if _LOGGER.isEnabledFor(logging.INFO) and _LOGGER.hasHandlers():
            _LOGGER.info("%s", text)
        else:
            self._console.print(Text(text), soft_wrap=True)

    def update_status(self, completed_count: int, status: str) -> None:
        """Display the number of completed trials or generations and ``status``, throttled."""
        now = time.monotonic()
        if now - self._last_update_time < (_LIVE_INTERVAL if self._live else _PLAIN_INTERVAL):
            return
        self._last_update_time = now
        budget = self._budget
        time_text = (
            f"{format_duration(budget.seconds_left)} left"
            if budget.seconds
            else format_duration(budget.elapsed)
        )
        count_text = f"{completed_count}/{budget.count}" if budget.count else completed_count
        line = f"{time_text} | {budget.unit}: {count_text} | {status}"
        if self._live is None:
            self.log_message(line)
            return
        fraction = max(
            budget.elapsed / (budget.seconds or 1e99), completed_count / (budget.count or 1e99)
        )
        row, cells = Table.grid(padding=(0, 1)), []
        # The bar shrinks to fit the text. With 16 colors, rich's style for a full bar is gray.
        if (width := min(_BAR_WIDTH, self._console.width - len(line) - 1)) > 0:
            cells = [ProgressBar(1, fraction, width, finished_style="bar.complete")]
        row.add_row(*cells, Text(line, no_wrap=True))
        self._live.update(row, refresh=True)
