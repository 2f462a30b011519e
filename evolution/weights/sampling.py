"""Antithetic sampling of a population, and full-rank perturbations that suit any model."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from evolution.weights.data import Floats, Scores
from evolution.weights.keras_model import KerasModel

MAX_CHUNK_VALUES = 2**20
MAX_CHUNK_PAIRS = 32
KERNEL_NOISE = 0.5  # Divided by the square root of the fan-in, as in weight initializers.
VECTOR_NOISE = 0.05
_NOISE_TABLE_PADDING = 2**20  # Makes repeated noise vectors unlikely for small models too.


class PopulationSample(NamedTuple):
    """The parameters from which a generation's antithetic pairs are generated, chunk by chunk.

    Attributes:
        mean: The flat weight vector that the members are distributed around.
        scales: The noise's standard deviation for each variable or layer.
        pair_count: Half the population size.
        seed: The seed of the noise.
    """

    mean: Floats
    scales: Floats
    pair_count: int
    seed: int

    def iterate_chunks(self, values_per_member: int) -> Iterator[slice]:
        """Yield slices of pair indices that bound memory use, given ``values_per_member``."""
        step = min(MAX_CHUNK_PAIRS, 1 + MAX_CHUNK_VALUES // (2 * values_per_member))
        for start in range(0, self.pair_count, step):
            yield slice(start, min(start + step, self.pair_count))


class Perturbations(Protocol):
    """The members' offsets from the mean."""

    def compute_update(self, utilities: Scores) -> Floats:
        """Return the sum of the members' offsets, weighted by ``utilities``."""


class FullRankPerturbations:
    """Independent noise for each weight. A pair's noise vector is a window of a shared table."""

    def __init__(self, model: KerasModel, sample: PopulationSample) -> None:
        self._sample = sample
        self._scales = np.repeat(sample.scales, model.sizes)
        self._windows = _get_noise_windows(len(sample.mean))
        rng = np.random.default_rng(sample.seed)
        self._window_indices = rng.integers(len(self._windows), size=sample.pair_count)

    def iterate_weights(self) -> Iterator[Floats]:
        """Yield the mean and then the members, in chunks of shape (members, weights)."""
        mean = self._sample.mean
        yield mean[None]
        for pairs in self._sample.iterate_chunks(len(mean)):
            offsets = self._windows[self._window_indices[pairs]]
            offsets *= self._scales
            members = np.empty((2 * len(offsets), len(mean)), np.float32)
            np.add(mean, offsets, out=members[::2])
            np.subtract(mean, offsets, out=members[1::2])
            yield members

    def compute_update(self, utilities: Scores) -> Floats:
        """Return the sum of the members' offsets, weighted by ``utilities``."""
        pair_utilities = compute_pair_utilities(utilities)
        update = np.zeros_like(self._sample.mean)
        for pairs in self._sample.iterate_chunks(len(update)):
            update += pair_utilities[pairs] @ self._windows[self._window_indices[pairs]]
        return update * self._scales


def compute_pair_utilities(utilities: Scores) -> Floats:
    """Return the coefficient of each antithetic pair's offset, from the members' ``utilities``."""
    return (utilities[::2] - utilities[1::2]).astype(np.float32)


def compute_variable_scales(model: KerasModel) -> Floats:
    """Return the noise's standard deviation for each trainable variable at ``sigma=1``."""
    scales = [
        KERNEL_NOISE / math.prod(shape[:-1]) ** 0.5 if len(shape) > 1 else VECTOR_NOISE
        for shape in model.shapes
    ]
    return np.array(scales, np.float32)


@lru_cache(maxsize=1)
def _get_noise_windows(length: int) -> Floats:
    """Return all windows of ``length`` over a table of normal noise (Salimans et al. 2017).

    Sampling new noise for each member would take longer than running a large model.
    """
    table = np.random.default_rng(0).standard_normal(2 * length + _NOISE_TABLE_PADDING, np.float32)
    return sliding_window_view(table, length)
