"""Timings of each feature, compared with a peer library or the underlying library call.

Each area is a module with a function ``run_benchmarks(output_directory)`` that yields
``Measurement`` records.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

_TIME_LIMIT_SECONDS = 0.5
_MAX_REPEATS = 20


class Measurement(NamedTuple):
    """The ``seconds`` of ``operation`` on an input of ``size``, and those of a ``peer``."""

    operation: str
    size: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None


def measure_seconds(function: Callable[[], object], *, max_repeats: int = _MAX_REPEATS) -> float:
    """Return the minimum duration of up to ``max_repeats`` calls that start within 0.5 seconds."""
    times: list[float] = []
    while len(times) < max_repeats and sum(times) < _TIME_LIMIT_SECONDS:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)
