"""Tracks the progress of a training that ends after a number of steps or at a deadline."""

import math
import time

_MIN_STEPS = 10
_COOLDOWN_FRACTION = 0.1  # Of the interval between two validations.
_SYNCHRONIZATION_SECONDS = 0.1
_SUSPEND_SECONDS = 30.0  # A longer step, if also 100 times the mean, means that the system slept.


class TrainingProgress:
    """The completed ``fraction`` of a training, by steps or by time, whichever is larger.

    The first step may compile. If it ends less than ``min_seconds`` before ``deadline``, the
    deadline is extended.
    """

    def __init__(self, max_steps: int, deadline: float, min_seconds: float = 0.0) -> None:
        self.steps = 0
        self.fraction = self._previous_fraction = 0.0
        self.step_seconds = 0.0
        self._max_steps, self._deadline, self._min_seconds = max_steps, deadline, min_seconds
        self._fraction_per_step = 1 / max_steps
        self._last_step_time = time.monotonic()

    @property
    def next_midpoint(self) -> float:
        """The completed fraction halfway through the next step."""
        return min(1.0, self.fraction + self._fraction_per_step / 2)

    @property
    def should_synchronize(self) -> bool:
        """Whether to wait for the device, so that ``step_seconds`` is not the time to enqueue."""
        if not self.step_seconds:
            return True
        return self.steps % math.ceil(_SYNCHRONIZATION_SECONDS / self.step_seconds) == 0

    def has_completed_interval(self, interval_count: int) -> bool:
        """Return whether the last step completed one of ``interval_count`` equal intervals."""
        return int(self.fraction * interval_count) > int(self._previous_fraction * interval_count)

    def compute_cooldown_factor(self, interval_count: int) -> float:
        """Return a learning rate factor that falls to 0 at the end of each interval but the last.

        A network scores far worse at a high learning rate than after a short cooldown.
        """
        position = self.next_midpoint * interval_count
        if position >= interval_count - 1:
            return 1.0
        return min(1.0, (1 - position % 1) / _COOLDOWN_FRACTION)

    def record_step(self) -> None:
        """Count one step, and spread the remaining fraction over the steps that still fit."""
        now = time.monotonic()
        duration, self._last_step_time = now - self._last_step_time, now
        self.steps += 1
        if self.steps == 1:
            self._deadline = max(self._deadline, now + self._min_seconds)
        elif self.step_seconds and duration > max(_SUSPEND_SECONDS, 100 * self.step_seconds):
            self._deadline += duration
        else:
            self.step_seconds += (duration - self.step_seconds) / (self.steps - 1)
        affordable = (self._deadline - now) / self.step_seconds if self.step_seconds else math.inf
        remaining = min(self._max_steps - self.steps, max(affordable, _MIN_STEPS - self.steps))
        self._previous_fraction = self.fraction
        if remaining < 1:
            self.fraction = 1.0
        else:
            self.fraction += (1 - self.fraction) / (remaining + 1)
        self._fraction_per_step = (1 - self.fraction) / max(1, remaining)

    def restart_step_timer(self) -> None:
        """Exclude the time since the last step from ``step_seconds``."""
        self._last_step_time = time.monotonic()
