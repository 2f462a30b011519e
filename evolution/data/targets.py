"""Validation of ``y``, and inference of whether its values are classes or continuous."""

import datetime
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from evolution.core.errors import ParameterError, format_argument
from evolution.data.inputs import Array, convert_sparse, convert_table, read_numbers

MAX_DEFAULT_CLASS_COUNT = 20
_MAX_RATING_COUNT = 10  # So few integers are classes, even if they are ordered.
_MIN_SAMPLES_PER_CLASS = 5
_MIN_INDEX_DENSITY = 0.75  # The fraction of the indices up to the largest that must be in use.
_MAX_RARE_CLASS_FRACTION = 0.5  # More rare values may be the tail of a quantity.
_MAX_FEATURE_SAMPLES = 50_000
_MIN_Z_SCORE = 4
_NOMINAL_AUTOCORRELATION, _ORDINAL_AUTOCORRELATION = 0.4, 0.6

FeatureSampler = Callable[[Array], Array]


def read_targets(name: str, y: Any, sample_count: int) -> Array:
    """Return ``y`` as an array of numbers or strings.

    Args:
        name: The parameter's name, for error messages.
        y: One label, or one row of values, per sample.
        sample_count: The number of samples in the corresponding ``x``.

    Raises:
        ValueError: If ``y`` has the wrong shape or a missing value.
    """
    if hasattr(y, "to_frame"):  # A Series may have an Arrow dtype that NumPy cannot convert.
        y = convert_table(y.to_frame()).iloc[:, 0]
    if np.ma.is_masked(y):
        raise ValueError(f"{name} has masked values. Fill or drop them.")
    try:
        y = np.asarray(convert_sparse(y))
    except ValueError:
        raise ValueError(
            f"The rows of {name} differ in length. For several labels per row, pass a column of "
            "0 and 1 for each label."
        ) from None
    if y.ndim not in (1, 2) or y.size == 0:
        raise ValueError(
            f"{name} must hold a label or values for each row; its shape is {y.shape}."
        )
    if len(y) != sample_count:
        raise ValueError(
            f"{name} has {len(y):,} rows, and its x has {sample_count:,}. They must match."
        )
    if y.dtype.kind == "M":
        y = (y - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    elif y.dtype.kind == "m":
        y = y / np.timedelta64(1, "s")
    elif y.dtype.kind in "OT":
        values = [_convert_scalar(value) for value in y.flat]
        if None in values:
            index = values.index(None)
            raise ValueError(
                f"{name} holds {y.flat[index]!r} in row {index * sample_count // y.size}. "
                "Fill or drop it."
            )
        y = np.array(values).reshape(y.shape)
    return y if y.dtype.kind in "US" else read_numbers(name, y)


def _convert_scalar(value: Any) -> Any:
    """Return ``value`` as a number or a string, or None if it is missing or not a scalar."""
    if isinstance(value, str | bytes | int | float | np.generic):
        return value if value == value else None
    import pandas as pd

    if not pd.api.types.is_scalar(value) or pd.isna(value):
        return None
    match value:
        case Decimal():
            return float(value)
        case datetime.date():
            return pd.Timestamp(value).timestamp() / datetime.timedelta(days=1).total_seconds()
        case datetime.time():
            return pd.Timedelta(str(value)).total_seconds()
        case datetime.timedelta():
            return value.total_seconds()
    return str(value)


def infer_classes(
    y: Array, sample_features: FeatureSampler | None, *, is_classification: bool
) -> tuple[Any, ...] | None:
    """Return the sorted class labels of a single target, or None if it is continuous.

    Args:
        y: One value per sample.
        sample_features: Returns a numeric feature matrix for an array of sample indices.
        is_classification: Whether the user specified classification.

    Raises:
        ParameterError: If the data does not determine the task, or contradicts it.
    """
    labels, indices = factorize_labels(y)
    is_mostly_distinct = len(labels) > max(MAX_DEFAULT_CLASS_COUNT, len(y) // 2)
    if y.dtype.kind in "iuf":
        if not (is_classification or _are_class_labels(labels, indices, sample_features)):
            return None
        if is_mostly_distinct:
            raise ParameterError(
                "task",
                f"y has {len(labels):,} different values in {len(y):,} rows, so they are "
                f"quantities and not classes. Pass {format_argument('task', 'regression')}, or "
                "bin them first.",
            )
    elif not is_classification and len(labels) > MAX_DEFAULT_CLASS_COUNT:
        _check_string_labels(convert_labels(labels), np.bincount(indices))
    return tuple(convert_labels(labels))


def _check_string_labels(labels: list[str], counts: Array) -> None:
    """Raise ``ParameterError`` if the string ``labels`` are mostly numeric or mostly distinct."""
    classification = format_argument("task", "classification")
    words = [label for label in labels if not re.fullmatch(r"[-+.\de]*\d", label)]
    if len(words) < len(labels) / 10 and counts.min() < _MIN_SAMPLES_PER_CLASS:
        example = f", such as {words[0]!r}" if words else ""
        raise ParameterError(
            "task",
            f"y is text{example}, that nearly all spells numbers. Convert it to numbers, or pass "
            f"{classification}.",
        )
    if 2 * len(labels) > counts.sum():
        raise ParameterError(
            "task",
            f"y has {len(labels):,} different strings in {counts.sum():,} rows, such as "
            f"{labels[0]!r:.80}, so it is an identifier or free text and not a class label. "
            f"Choose another target, or pass {classification}.",
        )


def _are_class_labels(
    labels: Array, indices: Array, sample_features: FeatureSampler | None
) -> bool:
    """Return whether the distinct numbers ``labels`` are classes. ``indices`` has one per sample.

    Class indices and counts can have the same histogram. The features distinguish them: adjacent
    counts have similar samples, and adjacent class indices do not. Without ``sample_features``,
    indices are classes unless most of them are rare.
    """
    if (labels % 1).any() or 2 * len(labels) > len(indices):
        return False
    counts = np.bincount(indices)
    is_balanced = np.ptp(counts) <= 1
    has_few_labels = len(labels) <= MAX_DEFAULT_CLASS_COUNT
    if len(labels) <= _MAX_RATING_COUNT or (has_few_labels and is_balanced):
        return True
    are_indices = labels[0] in (0, 1) and len(labels) >= _MIN_INDEX_DENSITY * float(labels[-1])
    if not (has_few_labels or are_indices):
        return False
    autocorrelation = np.nan
    if sample_features:
        rows = np.sort(np.random.default_rng(0).permutation(len(indices))[:_MAX_FEATURE_SAMPLES])
        autocorrelation = _compute_label_autocorrelation(sample_features(rows), indices[rows])
    elif np.mean(counts < _MIN_SAMPLES_PER_CLASS) <= _MAX_RARE_CLASS_FRACTION:
        return True
    if autocorrelation > _ORDINAL_AUTOCORRELATION:
        return False
    if has_few_labels or is_balanced or autocorrelation < _NOMINAL_AUTOCORRELATION:
        return True
    raise ParameterError(
        "task",
        f"y has {len(labels):,} different integers from {labels[0]:g} to {labels[-1]:g}, which may "
        f"be class indices or a quantity. Pass {format_argument('task', 'classification')} or "
        f"{format_argument('task', 'regression')}.",
    )


def _compute_label_autocorrelation(features: Array, indices: Array) -> float:
    """Return the lag-1 autocorrelation of the mean ``features`` per label index in ``indices``.

    It is near 1 for an ordinal target, near 0 for a nominal one, and NaN if the means do not
    differ significantly. Features are rank-transformed, and sampling noise is subtracted.
    """
    _, indices, counts = np.unique(indices, return_inverse=True, return_counts=True)
    ranks = np.stack([np.searchsorted(np.sort(column), column) for column in features.T], axis=1)
    ranks = ranks / ranks.std(axis=0).clip(1e-9)
    means = np.stack([np.bincount(indices, column) / counts for column in ranks.T], axis=1)
    residuals = ranks - means[indices]
    covariance = residuals.T @ residuals / max(1, len(indices) - len(counts))
    weights = np.minimum(counts[:-1], counts[1:])
    means -= np.average(means[:-1] + means[1:], axis=0, weights=weights) / 2
    variances = np.square(means).sum(axis=1) - np.trace(covariance) / counts
    variance = weights @ (variances[:-1] + variances[1:]) / 2
    if variance <= _MIN_Z_SCORE * np.sqrt(2 * len(counts)) * np.linalg.norm(covariance):
        return np.nan
    return float(weights @ (means[:-1] * means[1:]).sum(axis=1) / variance)


def factorize_labels(y: Array) -> tuple[Array, Array]:
    """Return ``np.unique(y, return_inverse=True)``, without sorting all of ``y``."""
    values = y.ravel()
    labels = np.unique(y[:: len(y) // 1000 + 1])
    indices = np.searchsorted(labels, values)
    if len(remaining := values[labels.take(indices, mode="clip") != values]):
        labels = np.union1d(labels, remaining)
        indices = np.searchsorted(labels, values)
    return labels, indices


def convert_labels(labels: Array) -> list[Any]:
    """Return ``labels`` as JSON-serializable Python scalars."""
    return list((labels.astype(str) if labels.dtype.kind == "S" else labels).tolist())
