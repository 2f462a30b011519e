"""The limits of a run, the reasons for stopping it, and the direction of optimization."""

import re
import time
from datetime import timedelta
from enum import StrEnum

from evolution.core.errors import ParameterError, format_parameter
from evolution.core.validation import check_choice, check_float, check_int

Duration = str | float | timedelta

_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER_PATTERN = r"\d+(?:\.\d*)?|\.\d+"
_COMPONENT_PATTERN = (
    rf"({_NUMBER_PATTERN})\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
)


class StopReason(StrEnum):
    """Why a run ended. Members compare equal to their lowercase names.

    Attributes:
        TIME: ``time_budget`` was exhausted.
        TRIALS: The limit ``trials`` was reached.
        GENERATIONS: The limit ``generations`` was reached.
        TARGET: The best score reached ``target``.
        EXHAUSTED: The search space has no untried network that meets the constraints.
        FAILURES: Too many trials failed.
        INTERRUPTED: The run received Ctrl-C or another stop signal.
        CALLBACK: A callback returned ``True``.
        CONVERGED: The score stopped improving.
    """

    TIME = "time"
    TRIALS = "trials"
    GENERATIONS = "generations"
    TARGET = "target"
    EXHAUSTED = "exhausted"
    FAILURES = "failures"
    INTERRUPTED = "interrupted"
    CALLBACK = "callback"
    CONVERGED = "converged"


def parse_duration(duration: Duration) -> float:
    """Convert seconds, a ``timedelta``, or text such as ``"1h30m"`` to positive seconds."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    elif isinstance(duration, str):
        text = duration.strip().lower()
        if re.fullmatch(_NUMBER_PATTERN, text):
            text += "s"
        if not re.fullmatch(f"(?:{_COMPONENT_PATTERN})+", text):
            raise ParameterError(
                "time_budget",
                f"{format_parameter('time_budget')} must be seconds or text such as "
                f'"90s", "10m" or "1h30m", got {duration!r}.',
            )
        duration = sum(
            float(count) * _SECONDS_PER_UNIT[unit[0]]
            for count, unit in re.findall(_COMPONENT_PATTERN, text)
        )
    if check_float("time_budget", duration) <= 0:
        raise ParameterError(
            "time_budget",
            f"{format_parameter('time_budget')} must be greater than 0 seconds, got {duration!r}.",
        )
    return float(duration)


class Budget:
    """Limits on time and on trials or generations, as totals across resumes.

    Its timer starts at construction, so create it before any other work.

    Args:
        time_budget: The time limit, in a form that ``parse_duration`` accepts.
        count: The maximum number of trials or generations.
        unit: Which of the two ``count`` limits. It is the stop reason when ``count`` is reached.
    """

    def __init__(
        self,
        time_budget: Duration | None = None,
        count: int | None = None,
        unit: StopReason = StopReason.TRIALS,
    ) -> None:
        self.seconds = None if time_budget is None else parse_duration(time_budget)
        self.count = None if count is None else check_int(unit.value, count, low=1)
        self.unit = unit
        self._start_time = time.monotonic()

    def add_elapsed(self, seconds: float) -> None:
        """Add the ``seconds`` that the run used before it was resumed."""
        self._start_time -= seconds

    @property
    def elapsed(self) -> float:
        """The seconds used so far, across resumes."""
        return time.monotonic() - self._start_time

    @property
    def seconds_left(self) -> float:
        """The remaining seconds, or infinity if there is no time limit."""
        return float("inf") if self.seconds is None else max(0.0, self.seconds - self.elapsed)

    def get_stop_reason(self, completed_count: int) -> StopReason | None:
        """Return the limit reached after ``completed_count`` trials or generations, or ``None``."""
        if self.count is not None and completed_count >= self.count:
            return self.unit
        return StopReason.TIME if self.seconds_left == 0 else None


class Direction(StrEnum):
    """Whether a higher or a lower score is better. Members compare equal to their values.

    Attributes:
        MAXIMIZE: ``"maximize"``.
        MINIMIZE: ``"minimize"``.
    """

    MAXIMIZE = "maximize"
    MINIMIZE = "minimize"

    @classmethod
    def from_string(cls, direction: str) -> Direction:
        """Convert the ``direction`` argument, or raise ``ParameterError`` if it is invalid."""
        check_choice("direction", direction, [member.value for member in cls])
        return cls(direction)

    @property
    def sign(self) -> int:
        """1 or -1, such that a higher ``sign * score`` is better."""
        return 1 if self is Direction.MAXIMIZE else -1
