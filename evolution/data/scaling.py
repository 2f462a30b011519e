"""Standardization statistics of the inputs, and the transform of a regression target."""

import math
from typing import NamedTuple, Self

import numpy as np

from evolution.data.inputs import Array, iterate_chunks

KERAS_EPSILON = 1e-7  # The smallest standard deviation that Keras's Normalization uses.
_RESOLUTION = 1e-6  # The relative resolution of float32, with a margin for a few distinct values.
_ROUNDING_TOLERANCE = 1e-12
_MIN_SKEWNESS = 2.0  # The skewness of an exponential distribution.
_CAP_FACTOR = 10
_OUTLIER_DISTANCE = 10  # In widths of the central range.
_MIN_DISTINCT_VALUES = 10
_MIN_CLIP_LIMIT = 6


class StandardizationStats(NamedTuple):
    """The ``mean`` and the standard ``deviation`` of each channel."""

    mean: Array
    deviation: Array

    @classmethod
    def from_values(cls, name: str, values: Array, *, robust: bool = False) -> Self:
        """Compute the statistics of ``values``, whose last axis is the channel.

        Args:
            name: The parameter's name, for error messages.
            values: A sample of the training set.
            robust: Whether to exclude extreme outliers.

        Raises:
            ValueError: If float32 cannot resolve the variation of a channel.
        """
        columns = values.reshape(-1, values.shape[-1])
        if robust:
            low, high = _compute_channel_ranges(columns)
            columns = np.ma.masked_array(columns, (columns < low) | (columns > high))
        mean = np.asarray(columns.mean(axis=0, dtype=float))
        deviation = np.asarray(columns.std(axis=0, dtype=float))
        varies = np.asarray(np.ptp(columns.astype(float), axis=0)) > _ROUNDING_TOLERANCE * abs(mean)
        for index in np.flatnonzero(varies & (deviation < _RESOLUTION * abs(mean))):
            check_resolution(f"Column {index} of {name}", columns[:, index])
        # A constant channel is scaled by its magnitude, or a new value would dominate the input.
        return cls(mean, np.where(varies, deviation, np.maximum(1, abs(mean))))

    @property
    def magnification(self) -> tuple[float, ...] | None:
        """A prescaling factor per channel, or None if no deviation is too small for Keras."""
        is_tiny = self.deviation < 10 * KERAS_EPSILON
        factors = np.where(is_tiny, 10 ** np.minimum(30, -np.log10(self.deviation).round()), 1)
        return tuple(factors.tolist()) if is_tiny.any() else None


class TargetTransform(NamedTuple):
    """The target transform ``origin + unit * output``, with ``exp(output)`` where ``skewed``.

    The exponential is clipped at ``cap``, which bounds the prediction for an outlier.
    """

    origin: Array
    unit: Array
    skewed: Array
    cap: float

    @classmethod
    def from_targets(cls, targets: Array) -> Self:
        """Fit the transform to the training ``targets``, of shape (sample_count, output_count)."""
        mean, deviation = StandardizationStats.from_values("y", targets)
        low, skewness = targets.min(axis=0), (((targets - mean) / deviation) ** 3).mean(axis=0)
        skewed = (skewness > _MIN_SKEWNESS) & (mean - low > 10 * KERAS_EPSILON)
        origin, unit = np.where(skewed, low, mean), np.where(skewed, mean - low, deviation)
        cap = np.ceil(_CAP_FACTOR * ((targets.max(axis=0) - origin) / unit).max())
        return cls(origin, unit, skewed, float(cap))


def compute_inlier_range(values: Array) -> tuple[float, float]:
    """Return the bounds outside which the 1-D ``values`` are extreme outliers.

    The bounds come from the quantiles of the distinct values. A placeholder such as 99999999
    therefore counts once however frequent it is, and so does the zero of a sparse feature.
    """
    distinct = np.unique(values).astype(float)
    if len(distinct) < _MIN_DISTINCT_VALUES:
        return -math.inf, math.inf
    trim_count = 2 + len(distinct) // 100
    low, high = distinct[trim_count], distinct[-1 - trim_count]
    margin = _OUTLIER_DISTANCE * (high - low)
    return low - margin, high + margin


def compute_clip_limit(x: Array, rows: Array, sample: Array) -> float | None:
    """Return the limit for standardized inputs, or None if ``x[rows]`` has no extreme outlier.

    The limit exceeds every inlier of ``sample``, a subset of ``x[rows]`` with a channel axis.
    """
    if x.dtype.itemsize == 1:
        return None
    columns = sample.reshape(-1, sample.shape[-1])
    low, high = _compute_channel_ranges(columns)
    is_selected = np.zeros(len(x), bool)
    is_selected[rows] = True

    def has_outliers(chunk: slice) -> bool:
        values = x[chunk].reshape(len(x[chunk]), -1, len(low))
        return bool(((values < low) | (values > high)).any(axis=(1, 2))[is_selected[chunk]].any())

    if not any(map(has_outliers, iterate_chunks(x))):
        return None
    mean, deviation = StandardizationStats.from_values("x", sample, robust=True)
    z_scores = np.abs(columns - mean) / deviation
    max_z_score = z_scores.max(where=(columns >= low) & (columns <= high), initial=0)
    return float(max(_MIN_CLIP_LIMIT, math.ceil(max_z_score)))


def _compute_channel_ranges(columns: Array) -> Array:
    """Return the lower and the upper inlier bound of each column, with shape (2, channel_count)."""
    return np.array([compute_inlier_range(column) for column in columns.T]).T


def exceeds_resolution(values: Array) -> bool:
    """Return whether ``values`` vary by too little, relative to their mean, for float32."""
    magnitude = abs(values.mean(dtype=float))
    is_small = values.std(dtype=float) < _RESOLUTION * magnitude
    return bool(is_small and np.ptp(values) > _ROUNDING_TOLERANCE * magnitude)


def check_resolution(name: str, values: Array) -> None:
    """Raise ``ValueError`` about ``name`` if float32 cannot resolve the variation of ``values``."""
    if exceeds_resolution(values):
        raise ValueError(
            f"{name} varies by {values.std(dtype=float):.3g} around "
            f"{values.mean(dtype=float):.10g}, which is lost in a network's 32-bit floats. "
            "Subtract an offset from it."
        )
