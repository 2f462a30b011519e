"""The built-in callbacks of the generation loop: progress output and TensorBoard."""

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from evolution.core.budget import Budget, StopReason
from evolution.monitoring.callbacks import Callback
from evolution.monitoring.formatting import format_duration
from evolution.monitoring.progress import Progress

if TYPE_CHECKING:
    from evolution.monitoring.tensorboard_writer import TensorBoardWriter

_STATUS_INTERVAL_SECONDS = 0.1
_TENSORBOARD_POINT_COUNT = 1000


class ProgressCallback(Callback):
    """Updates the progress line with ``format_status()``, and logs resumes and the stop reason."""

    def __init__(self, progress: Progress, budget: Budget, format_status: Callable[[], str]):
        self._progress, self._budget, self._format_status = progress, budget, format_status
        self._generation_count = 0
        self._next_update_time = 0.0

    def on_run_begin(self, completed_count: int, best_score: float | None) -> None:
        self._generation_count = completed_count
        if completed_count:
            self._progress.log_message(
                f"Resuming from generation {completed_count}: {self._format_status()}"
            )

    def on_generation_end(self, generation: int, metrics: Mapping[str, float]) -> None:
        self._generation_count = generation
        if (now := time.monotonic()) >= self._next_update_time:
            self._progress.update_status(generation, self._format_status())
            self._next_update_time = now + _STATUS_INTERVAL_SECONDS

    def on_run_end(self, stop_reason: StopReason) -> None:
        self._progress.log_message(
            f"Stopped ({stop_reason}) after {self._generation_count} generations and "
            f"{format_duration(self._budget.elapsed)}: {self._format_status()}"
        )


class TensorBoardCallback(Callback):
    """Writes each generation's metrics to ``board`` as scalars."""

    def __init__(self, board: "TensorBoardWriter") -> None:
        self._board = board

    def on_generation_end(self, generation: int, metrics: Mapping[str, float]) -> None:
        # TensorBoard downsamples each curve, so the write interval grows with the run's length.
        if generation % (1 + generation // _TENSORBOARD_POINT_COUNT) == 0:
            self._board.write_scalars(metrics, generation)
