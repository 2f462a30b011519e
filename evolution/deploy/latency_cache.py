"""Latency measurements on this machine, cached and extrapolated to minimize conversions."""

import hashlib
import math
import os
import platform
import re
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np

from evolution.deploy.formats import RUNTIMES, DeviceFormat, measure_latency
from evolution.plan.plan import Plan

_SAFETY_FACTOR = 1.1  # Measurements that pass a limit are biased low by selection.
_MAX_ATTEMPTS = 3
_FLOPS_PER_VALUE = 10  # The overhead of an activation value, as equivalent FLOPs.
_FLOPS_PER_STEP = 1000  # The overhead of a layer, as equivalent FLOPs.
_CACHE_LINE = re.compile(r"^(\w+) (\d+\.\d+)$", re.MULTILINE)


class LatencyCache:
    """The latencies of plans in ``device_format``, for comparison with ``limit`` milliseconds.

    A plan passes only if its converted file was timed; most plans that fail are only estimated.
    Passing measurements persist in the user's cache directory, because a resumed run checks all
    its trials again, which would otherwise be slow and could fail on timing noise.
    """

    def __init__(self, device_format: DeviceFormat, limit: float) -> None:
        self._device_format, self._limit = device_format, limit
        self._failed: dict[str, float] = {}
        self._latency_by_cost: dict[float, float] = {}

    def get_latency(self, plan: Plan) -> float:
        """Return the milliseconds for one sample. A value above the limit may be an estimate."""
        key, cost = plan.fingerprint, _compute_cost(plan)
        if self._passed.get(key, math.inf) > self._limit and key not in self._failed:
            if (estimate := self._estimate_latency(cost)) > self._limit:
                return estimate
            self._record_latency(key, self._measure_plan(plan))
        self._latency_by_cost[cost] = self._failed.get(key) or self._passed[key]
        return self._latency_by_cost[cost]

    def _estimate_latency(self, cost: float) -> float:
        """Scale the latency of the measured plan nearest to ``cost``; 0 if none was measured."""
        latencies = self._latency_by_cost
        nearest = min(latencies, key=lambda other: abs(math.log(other / cost)), default=None)
        return 0 if nearest is None else round(latencies[nearest] * cost / nearest, 6)

    def _measure_plan(self, plan: Plan) -> float:
        """Convert and time ``plan``, retrying while the milliseconds exceed the limit."""
        predict = self._device_format.load_model(self._device_format.convert_plan(plan))
        sample = np.random.default_rng(0).random((1, *plan.input_shape), np.float32)
        best = math.inf
        for _ in range(_MAX_ATTEMPTS):
            best = min(best, round(1000 * _SAFETY_FACTOR * measure_latency(predict, sample), 6))
            if best <= self._limit:
                break
        return best

    def _record_latency(self, key: str, milliseconds: float) -> None:
        """Cache a measurement for the fingerprint ``key``, on disk too if it meets the limit."""
        if milliseconds > self._limit:
            self._failed[key] = milliseconds
            return
        self._passed[key] = milliseconds
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(f"{key} {milliseconds:.6f}\n")

    @cached_property
    def _passed(self) -> dict[str, float]:
        """The persisted milliseconds by plan fingerprint."""
        with suppress(OSError):
            lines = _CACHE_LINE.findall(self._path.read_text(errors="replace"))
            return {key: float(milliseconds) for key, milliseconds in lines}
        return {}

    @cached_property
    def _path(self) -> Path:
        """The cache file for this host, format and runtime version."""
        format, int8 = self._device_format.name, self._device_format.int8
        # Changing this text orphans existing cache files, which resumed runs rely on.
        key = f"({platform.node()!r}, Target({format=}, {int8=}), {version(RUNTIMES[format])!r})"
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return cache_directory / "evolution" / f"latency-{digest}.txt"


def _compute_cost(plan: Plan) -> float:
    """Return the FLOPs of ``plan`` plus its runtime overheads as equivalent FLOPs."""
    value_count = sum(math.prod(step.shape) for step in plan.steps)
    return plan.flops + _FLOPS_PER_VALUE * value_count + _FLOPS_PER_STEP * len(plan.steps)
