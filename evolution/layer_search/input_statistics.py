"""Cheap statistics of the training inputs. They order the trials, and decide nothing."""

from typing import NamedTuple

import numpy as np

from evolution.data.inputs import Array
from evolution.data.task import Task

_MAX_SAMPLE_COUNT = 512
_TILE_COUNTS = 4, 3, 2
_SEAM_RATIO = 0.3  # Of the typical correlation between neighbors.
_MIN_SMOOTH_CORRELATION = 0.2


class InputStatistics(NamedTuple):
    """How the values of a sample depend on each other.

    Attributes:
        neighbor_correlations: For each spatial axis, the median correlation of adjacent slices.
        channel_correlation: The mean absolute correlation between two channels at one position.
        tile_counts: For each spatial axis, the number of equal parts with independent borders.
    """

    neighbor_correlations: tuple[float, ...]
    channel_correlation: float
    tile_counts: tuple[int, ...]

    @property
    def is_smooth(self) -> bool:
        """Whether neighbors are alike along every axis, as in a picture or a waveform."""
        return min(self.neighbor_correlations) >= _MIN_SMOOTH_CORRELATION


def compute_input_statistics(task: Task) -> InputStatistics:
    """Return the statistics of a sample of the training set of ``task``."""
    x = task.train.sample_inputs(with_channels=not task.stem.add_channel)
    x = x[:: max(1, len(x) // _MAX_SAMPLE_COUNT)].astype(np.float32)
    x -= x.mean(axis=0)  # What all samples share says nothing about any of them.
    profiles = [_correlate_neighbors(x, axis) for axis in range(1, x.ndim - 1)]
    channels = x.reshape(-1, x.shape[-1])
    channels /= np.linalg.norm(channels, axis=0) + 1e-12
    correlations = np.abs(channels.T @ channels)[np.triu_indices(x.shape[-1], 1)]
    return InputStatistics(
        neighbor_correlations=tuple(float(np.median(profile)) for profile in profiles),
        channel_correlation=float(correlations.mean()) if correlations.size else 1.0,
        tile_counts=tuple(map(_count_tiles, profiles)),
    )


def _correlate_neighbors(x: Array, axis: int) -> Array:
    """Return the correlation of each slice of ``x`` along ``axis`` with the next slice."""
    slices = np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
    if len(slices) == 1:
        return np.ones(1)
    slices = slices / (np.linalg.norm(slices, axis=1, keepdims=True) + 1e-12)
    return np.asarray(np.einsum("ij,ij->i", slices[:-1], slices[1:]))


def _count_tiles(profile: Array) -> int:
    """Return the largest tile count at whose borders the correlations in ``profile`` vanish."""
    length, typical = len(profile) + 1, np.median(profile)
    for count in _TILE_COUNTS:
        if length % count == 0 and typical >= _MIN_SMOOTH_CORRELATION:
            borders = profile[length // count - 1 :: length // count]
            if (borders < _SEAM_RATIO * typical).all():
                return count
    return 1
