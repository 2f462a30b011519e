"""The surrogate model of untried networks: a Gaussian process on the ranks of the scores so far."""

import itertools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evolution.evolve.features import Features, FeatureVector, extract_features
from evolution.plan.plan import Plan

Array = NDArray[np.float64]

_UCB_BETA = 2.5  # Standard deviations.
_VIEW_WEIGHTS = (
    (1, 0.05, 0.05),
    (1, 1, 1),
    (0.1, 1, 0.1),
    (0.1, 0.1, 1),
)  # Of the views in Features.
_LENGTH_SCALES = 0.5, 2, 8
_NOISE_VARIANCES = 0.003, 0.03, 0.2


class _Fit(NamedTuple):
    log_likelihood: float
    rates: Array  # How fast covariance falls with the squared distance in features view.
    inverse: Array
    weights: Array
    variance: float


class GaussianProcessSurrogate:
    """Learns from ``plans`` and their ``scores``, which are higher for the better.

    The scores themselves choose which features count and how much is noise, so nothing here is
    set for one space.
    """

    def __init__(self, plans: Sequence[Plan], scores: Sequence[float]) -> None:
        self._known = [extract_features(plan) for plan in plans]
        self._targets = _to_normal_ranks(np.array(scores))
        distances = _compute_distances(self._known, self._known)
        typical = distances.mean(axis=(0, 1))
        view_weights = (
            np.divide(mix, sum(mix) * np.where(typical, typical, 1)) for mix in _VIEW_WEIGHTS
        )
        settings = itertools.product(view_weights, _LENGTH_SCALES)
        self._fit = max(
            (
                self._fit_kernel(distances, weights / length_scale)
                for weights, length_scale in settings
            ),
            key=lambda fit: fit.log_likelihood,
        )

    def compute_ucb(self, plans: Sequence[Plan]) -> list[float]:
        """Return an upper confidence bound on the normalized rank of features of ``plans``."""
        fit = self._fit
        covariance = np.exp(
            -_compute_distances([extract_features(plan) for plan in plans], self._known) @ fit.rates
        )
        posterior_variance = np.maximum(0, 1 - (covariance @ fit.inverse * covariance).sum(axis=1))
        return list(
            covariance @ fit.weights + _UCB_BETA * np.sqrt(fit.variance * posterior_variance)
        )

    def _fit_kernel(self, distances: Array, rates: Array) -> _Fit:
        spectrum, basis = np.linalg.eigh(np.exp(-distances @ rates))
        spectra = spectrum + np.array(_NOISE_VARIANCES)[:, None]
        variances = (np.square(self._targets @ basis) / spectra).mean(axis=1) + 1e-9
        log_likelihood = -np.log(variances) - np.log(spectra).mean(axis=1)
        best = log_likelihood.argmax()
        inverse = basis / spectra[best] @ basis.T
        return _Fit(log_likelihood[best], rates, inverse, inverse @ self._targets, variances[best])


def _to_normal_ranks(scores: Array) -> Array:
    """Return the normal quantiles of the ranks of ``scores``, which outliers cannot distort."""
    ranks = (1 + np.sign(scores[:, None] - scores).mean(axis=1)) / 2
    return np.array([NormalDist().inv_cdf(rank) for rank in ranks])


def _compute_distances(queries: list[Features], known: list[Features]) -> Array:
    """Return squared distances, with shape ``(len(queries), len(known), view_count)``."""
    views = []
    for name in Features._fields:
        table = _to_matrix([getattr(features, name) for features in (*known, *queries)])
        table = (
            _standardize_columns(table, len(known)) if name == "values" else np.nan_to_num(table)
        )
        b, a = np.split(table, [len(known)])
        views.append((a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - 2 * a @ b.T)
    return np.stack(views, axis=-1).round(9)


def _to_matrix(rows: list[FeatureVector]) -> Array:
    """Return ``rows`` as a matrix with a column for features name, and NaN for missing values."""
    columns = {name: index for index, name in enumerate(dict.fromkeys(itertools.chain(*rows)))}
    table = np.full((len(rows), len(columns)), math.nan)
    for cells, row in zip(table, rows, strict=True):
        cells[[columns[name] for name in row]] = list(row.values())
    return table


def _standardize_columns(table: Array, known: int) -> Array:
    """Standardize ``table`` by its first ``known`` rows. A missing value becomes the mean."""
    table = table[:, ~np.isnan(table[:known]).all(axis=0)]
    spread = np.nanstd(table[:known], axis=0)
    centered = table - np.nanmean(table[:known], axis=0)
    return np.asarray(np.nan_to_num(centered / np.where(spread > 1e-9, spread, 1)))
