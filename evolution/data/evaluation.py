"""Compute a model's test score, with a confidence interval and a confusion matrix."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from evolution.core.budget import Direction
from evolution.data.inputs import Array
from evolution.data.metrics import score_without_warnings
from evolution.data.task import Task

_RESAMPLE_COUNT = 200
_MAX_DRAWN_GROUP_COUNT = 2000  # With more groups, this many are drawn and the spread is rescaled.
_MIN_GROUP_COUNT = 5
_MAX_CONFUSION_CLASS_COUNT = 1000  # The matrix is quadratic in the number of classes.


class Evaluation(NamedTuple):
    """A model's result on the test set.

    Attributes:
        score: The value of the metric.
        interval: Its 95% confidence interval, or ``None`` for fewer than five groups.
        confusion: Row counts by true class and then by predicted class. It is ``None`` unless the
            task is a classification with at most 1,000 classes.
        rows: The number of test rows.
    """

    score: float
    interval: tuple[float, float] | None
    confusion: list[list[int]] | None
    rows: int


def evaluate_outputs(task: Task, outputs: Array) -> Evaluation:
    """Evaluate a model's ``outputs`` for the test rows of ``task``."""
    test, confusion = task.test, None
    targets, rows = test.targets, np.arange(test.size)
    output_rows = rows
    groups = rows if test.groups is None else test.groups
    if task.contract.task == "classification":
        class_count = task.contract.outputs
        if class_count <= _MAX_CONFUSION_CLASS_COUNT:
            counts = np.zeros((class_count, class_count), int)
            np.add.at(counts, (targets, outputs.argmax(axis=1)), 1)
            confusion = counts.tolist()
        # A few correct rows do not prove a perfect model, so the resamples include one error:
        # a row of the rarest class, with the outputs for a row of the most frequent class.
        by_class_size = np.argsort(np.bincount(targets)[targets] + targets / class_count)
        rows, output_rows = np.append(rows, by_class_size[0]), np.append(rows, by_class_size[-1])
        groups = np.append(groups, groups.max() + 1)

    def score_rows(index: Array) -> float:
        """Compute the metric on ``rows[index]``."""
        weights = None if test.weights is None else test.weights[rows[index]]
        return score_without_warnings(
            task.scorer, targets[rows[index]], outputs[output_rows[index]], weights
        )

    score = task.compute_score(test, outputs)
    group_count = len(np.unique(groups[: test.size]))
    # A regression's errors are skewed toward large values, which few groups tend to miss.
    worse_sign = 1 if task.scorer.direction is Direction.MINIMIZE else -1
    skew_sign = 0 if task.contract.classes else worse_sign
    interval = None
    if group_count >= _MIN_GROUP_COUNT:
        interval = _bootstrap_interval(score_rows, groups, score, skew_sign)
    if interval and test.groups is not None and not task.contract.classes:
        # A few blocks of time can all have small errors by chance. The spread among single rows,
        # scaled to the effective sample size, varies less, so it gives a minimum for the margin.
        inflation = _estimate_variance_inflation(outputs.reshape(targets.shape) - targets)
        if inflation > 1 and (limits := _bootstrap_interval(score_rows, rows, score, skew_sign)):
            margin = math.sqrt(inflation) * np.abs(np.subtract(limits, score)).max()
            margin *= _compute_critical_value(group_count) / _compute_critical_value(test.size)
            limit = float(score + worse_sign * margin)
            interval = min(interval[0], limit), max(interval[1], limit)
    return Evaluation(score, interval, confusion, test.size)


def _estimate_variance_inflation(residuals: Array) -> float:
    """Return the factor by which autocorrelation multiplies the variance of a mean squared error.

    The squares of normal ``residuals`` have the squared autocorrelation. It is summed up to the
    first lag at which it is not positive, and at most over a third of the rows.
    """
    row_count = len(residuals)
    spectrum = np.fft.rfft(residuals - residuals.mean(axis=0), 2 * row_count, axis=0)
    covariances = np.fft.irfft(np.abs(spectrum) ** 2, axis=0)[: row_count // 3]
    correlations = (covariances[1:] / covariances[0].clip(np.finfo(float).tiny)).mean(axis=1)
    is_summed = np.logical_and.accumulate(correlations > 0)
    return float(1 + 2 * np.square(correlations[is_summed]).sum())


def _bootstrap_interval(
    score_rows: Callable[[Array], float], groups: Array, score: float, skew_sign: int
) -> tuple[float, float] | None:
    """Compute the expanded percentile interval (Hesterberg 2015) by resampling whole groups.

    Args:
        score_rows: Computes the metric on an array of row indices.
        groups: The group index of each row.
        score: The metric on the test rows.
        skew_sign: The side, 1 or -1, on which the interval extends at least to the Student's t
            limit, or 0 for neither. Percentiles never reach beyond the most extreme group.

    Returns:
        The limits, or ``None`` if the metric is undefined on most resamples.
    """
    from scipy.special import ndtr

    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    group_count, rng = len(sizes), np.random.default_rng(0)
    drawn_count = min(group_count, _MAX_DRAWN_GROUP_COUNT)
    scores = []
    for drawn in rng.integers(group_count, size=(_RESAMPLE_COUNT, drawn_count)):
        shifts = np.repeat(starts[drawn] - sizes[drawn].cumsum() + sizes[drawn], sizes[drawn])
        # A resample may lack a class, which leaves some metrics undefined.
        with suppress(ValueError, ZeroDivisionError):
            scores.append(score_rows(order[shifts + np.arange(len(shifts))]))
    scores = list(filter(math.isfinite, scores))
    if len(scores) < _RESAMPLE_COUNT / 2 or not math.isfinite(score):
        return None
    critical_value = _compute_critical_value(group_count)
    percentiles = np.quantile(scores, ndtr([-critical_value, critical_value]))
    deviations = np.array([*(percentiles - score), 0, skew_sign * critical_value * np.std(scores)])
    limits = score + deviations * math.sqrt(drawn_count / group_count)
    return float(limits.min()), float(limits.max())


def _compute_critical_value(group_count: int) -> float:
    """Return the 95% margin in bootstrap standard deviations, for ``group_count`` groups."""
    from scipy.special import stdtrit

    return float(math.sqrt(group_count / (group_count - 1)) * stdtrit(group_count - 1, 0.975))
