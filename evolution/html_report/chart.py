"""Charts as SVG paths in a square view box. The page scales the paths, but not the text."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator
from numpy.typing import ArrayLike, NDArray

from evolution.monitoring.formatting import format_duration

Floats = NDArray[np.float64]
Scale = Literal["linear", "count", "log", "clock"]
Style = Literal["dots", "line", "steps", "links"]

VIEW_BOX_SIZE = 1000
_MARGIN = 0.04
_MAX_TICKS = 5
_MAX_LARGE_DOTS = 300
_OUTLIER_DISTANCE = 4  # In multiples of the range of the best 90% of the scores.
_CLOCK_STEPS = 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600


class Series(NamedTuple):
    """A labeled set of (x, y) points. The style ``"links"`` connects them in consecutive pairs."""

    label: str
    style: Style
    color: Literal["faint", "main", "accent"]
    points: ArrayLike


class Mark(NamedTuple):
    """An SVG path with its legend label and CSS classes."""

    label: str
    classes: str
    path: str


class Chart(NamedTuple):
    """A rendered chart. Each tick is a position from 0 to 1 and a label."""

    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[Mark]
    outlier_count: int


class _Axis(NamedTuple):
    low: float
    high: float
    scale: Scale

    @classmethod
    def from_values(cls, values: Floats, scale: Scale) -> _Axis:
        """Return an axis that spans ``values`` with a margin."""
        values = np.log10(values) if scale == "log" else values
        low, high = (values.min(), values.max()) if len(values) else (0, 1)
        default_margin = {"linear": abs(high) / 20 or 1, "log": 0.3}.get(scale, 1)
        margin = _MARGIN * (high - low) if high - low > 1e-9 * abs(high) else default_margin
        return cls(low - margin, high + margin, scale)

    def normalize_values(self, values: Floats) -> Floats:
        """Map ``values`` to positions on the axis, from 0 to 1."""
        values = np.log10(values) if self.scale == "log" else values
        return (values - self.low) / (self.high - self.low)

    def compute_ticks(self) -> list[tuple[float, str]]:
        """Return the position and the label of each visible tick."""
        values = np.asarray(self._locate_ticks(), float)
        format_tick: Callable[[Any], str] = "{:,.7g}".format
        if self.scale == "clock":
            format_tick = format_duration
        elif self.scale == "log" or 1e5 <= np.abs(values).max() < 1e12:
            format_tick = EngFormatter(sep="").format_data
        pairs = zip(self.normalize_values(values).tolist(), (values + 0.0).tolist(), strict=True)
        return [(position, format_tick(value)) for position, value in pairs if 0 <= position <= 1]

    def _locate_ticks(self) -> ArrayLike:
        """Return round tick values for the scale of this axis."""
        low, high, scale = self
        if scale == "log":
            if high - low > 0.9:
                subs = (1, 2, 5) if high - low < 2 else (1, 3) if high - low < 3 else (1,)
                locator = LogLocator(subs=subs, numticks=9)
                return locator.tick_values(10**low, 10**high)
            values = MaxNLocator(_MAX_TICKS, integer=True).tick_values(10**low, 10**high)
            return [value for value in values if value > 0]
        if scale == "clock":
            min_step = (high - low) / _MAX_TICKS
            step = next((s for s in _CLOCK_STEPS if s >= min_step), 3600 * np.ceil(min_step / 3600))
            return np.arange(max(0, step * np.ceil(low / step)), high, step)
        linear_locator = MaxNLocator(_MAX_TICKS, steps=[1, 2, 2.5, 5, 10], integer=scale == "count")
        return linear_locator.tick_values(low, high)


def build_chart(
    x_label: str, y_label: str, series: Sequence[Series], *, x_scale: Scale = "count", sign: int = 0
) -> Chart:
    """Render ``series`` on shared axes.

    For scores, ``sign`` is 1 if higher is better and -1 if lower is. Outliers in the worse
    direction are then omitted, because they would compress the y axis.
    """
    points = [np.array(item.points, float).reshape(-1, 2).T for item in series]
    points = [pair[:, np.isfinite(pair).all(axis=0)] for pair in points]
    xs, ys = np.concatenate(points, axis=1)
    threshold = _compute_outlier_threshold(sign * ys) if sign and len(ys) else -np.inf
    x_axis, y_axis = (
        _Axis.from_values(xs, x_scale),
        _Axis.from_values(ys[sign * ys >= threshold], "linear"),
    )
    marks = [
        Mark(
            item.label,
            f"{item.style} {item.color}{' many' if len(pair[0]) > _MAX_LARGE_DOTS else ''}",
            _format_path(
                item.style, x_axis.normalize_values(pair[0]), 1 - y_axis.normalize_values(pair[1])
            ),
        )
        for item, pair in zip(series, points, strict=True)
        if pair.size
    ]
    outlier_count = max(int(np.sum(sign * pair[1] < threshold)) for pair in points)
    return Chart(
        x_label, y_label, x_axis.compute_ticks(), y_axis.compute_ticks(), marks, outlier_count
    )


def _compute_outlier_threshold(signed_scores: Floats) -> float:
    """Return the lowest of ``signed_scores`` to plot, where higher is better."""
    low_decile, best = np.quantile(signed_scores, [0.1, 1], method="higher")
    return (
        float(low_decile - _OUTLIER_DISTANCE * (best - low_decile))
        if best > low_decile
        else -np.inf
    )


def _format_path(style: Style, x: Floats, y: Floats) -> str:
    """Return SVG path data in ``style`` for the normalized coordinates ``x`` and ``y``."""
    grid = np.rint(VIEW_BOX_SIZE * np.clip([x, y], -1, 2)).astype(int).T.tolist()
    if style == "dots":
        return "".join(dict.fromkeys(f"M{a} {b}h.01" for a, b in grid))
    if style == "links":
        return "".join(f"{'ML'[i % 2]}{a} {b}" for i, (a, b) in enumerate(grid))
    columns = dict(grid) if len(grid) > VIEW_BOX_SIZE else None  # Keep one point per x coordinate.
    first, *rest = columns.items() if columns else grid
    segments = (f"H{a}V{b}" if style == "steps" else f"L{a} {b}" for a, b in rest)
    return f"M{first[0]} {first[1]}h.01{''.join(segments)}"
