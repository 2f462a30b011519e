"""Fits a ``TabularEncoder`` to the training set.

A numeric column becomes one standardized feature, and piecewise-linear bins (Gorishniy et al. 2022)
between the values at which the target changes. A network is slow to learn such steps itself.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from evolution.data.dates import compute_min_year, has_dotted_dates
from evolution.data.encoder import (
    UNKNOWN,
    WEEK,
    YEAR,
    Column,
    ColumnType,
    CsvDialect,
    OneHotFeature,
    PiecewiseLinearBin,
    TabularEncoder,
)
from evolution.data.inputs import Array
from evolution.data.normalization import NA_VALUES, normalize_string
from evolution.data.parsing import find_percent_signs, infer_column_unit, read_column
from evolution.data.scaling import check_resolution, compute_inlier_range
from evolution.data.strings import StringColumn, is_typed

_MAX_CATEGORIES = 256
_MAX_SPLITS_PER_FEATURE = 32
_MAX_RAMPS = 1024  # Shared by all columns.
_QUANTILE_COUNT = 256
_CLIP_LIMIT = 6.0  # In standard deviations.


def fit_table(
    series: Sequence[Any],
    roles: Mapping[str, ColumnType],
    notation: CsvDialect,
    target_ranks: Array,
) -> TabularEncoder:
    """Fit an encoder to the training rows.

    Args:
        series: The feature columns, in the order of ``roles``.
        roles: The type of each feature column, by name.
        notation: The table's CSV dialect.
        target_ranks: The targets as a matrix whose columns have mean 0 and variance 1.

    Raises:
        ValueError: If a cell is invalid, or all columns are constant.
    """
    pairs = zip(series, roles.items(), strict=True)
    fitted = [_fit_column(cells, name, role, notation) for cells, (name, role) in pairs]
    table = TabularEncoder(tuple(column for column, _ in fitted))
    signals = table.compute_signals(np.stack([values for _, values in fitted], axis=1)).T
    column_count = len(fitted)
    numeric_indices = list(range(column_count, 2 * column_count))  # The missing-value indicators.
    levels: list[OneHotFeature] = []
    for index, column in enumerate(table.columns):
        levels += [OneHotFeature(index, value) for value in range(len(column.categories))]
        if column.role is not ColumnType.CATEGORY:
            numeric_indices.append(index)
    for index, (date_index, period) in enumerate(table.cycles, start=2 * column_count):
        if np.ptp(signals[date_index]) < period:
            continue
        if period == WEEK:
            levels += [
                OneHotFeature(index, int(day)) for day in np.unique(np.floor(signals[index]))
            ]
        elif period == YEAR or np.ptp(signals[index]):
            numeric_indices.append(index)
    varies = np.ptp(signals, axis=1) > 0
    numeric_indices = [index for index in sorted(numeric_indices) if varies[index]]
    max_splits = min(_MAX_SPLITS_PER_FEATURE, _MAX_RAMPS // (2 * len(numeric_indices) or 1))
    ramps = [
        ramp
        for index in numeric_indices
        for ramp in _fit_ramps(index, signals[index], target_ranks, max_splits)
    ]
    if not (ramps or levels):
        raise ValueError("No column varies in the training rows; there is nothing to learn from.")
    return TabularEncoder(table.columns, tuple(ramps), tuple(levels))


def _fit_column(
    cells: Any, name: str, role: ColumnType, notation: CsvDialect
) -> tuple[Column, Array]:
    """Return the parsing rules of ``cells`` and their values, which are zeros for categories."""
    if role is ColumnType.CATEGORY:
        return _fit_categories(cells, name), np.zeros(len(cells), np.float32)
    column = Column(
        name, role, unit=infer_column_unit(cells) if role is ColumnType.NUMBER else None
    )
    values = read_column(cells, column, notation)
    present = values[~np.isnan(values)]
    if not len(present):
        return column, values.astype(np.float32)
    if role is ColumnType.NUMBER:
        check_resolution(f"The column {name!r}", present)
        if 2 * (is_percent := find_percent_signs(cells)).sum() > len(present):
            column = column._replace(percent=float(np.abs(values[is_percent]).max()))
    else:
        is_dotted = not is_typed(cells) and has_dotted_dates(
            StringColumn.from_series(cells).merge_duplicates().values
        )
        column = column._replace(min_year=compute_min_year(present), dotted_dates=is_dotted)
    return column._replace(fill=float(np.float32(np.median(present)))), values.astype(np.float32)


def _fit_categories(cells: Any, name: str) -> Column:
    """Return the vocabulary of ``cells``. Case is ignored only if that merges no two values."""
    values, spelling_counts, _ = StringColumn.from_series(cells).find_distinct()
    spellings = values.to_pylist()
    written = {normalize_string(text, cased=True, exact_digits=True) for text in spellings}
    cased = len({text.casefold() for text in written}) < len(written)
    column = Column(name, ColumnType.CATEGORY, cased=cased)
    keys = {text: column.normalize_category(text) for text in spellings}
    counts: Counter[str] = Counter()
    for spelling, count in zip(spellings, spelling_counts, strict=True):
        counts[keys[spelling]] += count
    # Rare categories stay unknown, which trains the network for unseen ones.
    frequent = {key for key, count in counts.most_common(_MAX_CATEGORIES) if count > 1}
    categories = tuple(sorted(frequent))
    indices = {category.lower(): index for index, category in enumerate(categories)}
    # A marker that is a word, such as NA or none, may be a real category.
    markers = [marker for marker in NA_VALUES if marker in indices and not marker.isalpha()]
    return column._replace(
        categories=categories,
        spellings=tuple(sorted({text for text in spellings if keys[text] in frequent} - frequent)),
        missing_index=indices[markers[0]] if markers else UNKNOWN,
    )


def _fit_ramps(
    index: int, values: Array, target_ranks: Array, max_splits: int
) -> Iterator[PiecewiseLinearBin]:
    """Yield the standardized feature and the bins of the signal ``index``, fitted to ``values``."""
    order = np.argsort(values)
    values = values[order].astype(float)
    low, high = float(values[0]), float(values[-1])
    if not ((values > low) & (values < high)).any():
        yield PiecewiseLinearBin(index, low, high - low)
        return
    min_inlier, max_inlier = compute_inlier_range(values)
    inliers = values[(values >= min_inlier) & (values <= max_inlier)]
    winsorized = inliers.clip(*inliers[[len(inliers) // 100, -1 - len(inliers) // 100]])
    winsorized = winsorized if np.ptp(winsorized) else inliers
    # Rounding to float32 matches the model, and removes differences in summation order.
    mean, deviation = np.array([winsorized.mean(), winsorized.std()], np.float32).tolist()
    yield PiecewiseLinearBin(index, mean, deviation, -_CLIP_LIMIT, _CLIP_LIMIT)
    if not max_splits:
        return
    starts = _compute_bin_starts(values)
    # The bins are fitted to the residuals of a linear fit on the standardized feature.
    feature = ((values - mean) / deviation).clip(-_CLIP_LIMIT, _CLIP_LIMIT)
    feature -= feature.mean()
    targets = target_ranks[order]
    residuals = targets - np.outer(feature, feature @ targets / (feature @ feature))
    sums = np.add.reduceat(residuals, starts)
    splits = np.array(_find_splits(np.diff(starts, append=len(values)), sums, max_splits), int)
    if len(splits):
        medians = values[(starts + np.append(starts[1:], len(values))) // 2]
        knots = np.unique([low, *medians[splits - 1], *medians[splits], high]).tolist()
        yield from (
            PiecewiseLinearBin(index, start, end - start)
            for start, end in itertools.pairwise(knots)
        )


def _compute_bin_starts(sorted_values: Array) -> Array:
    """Return the indices of the quantiles of ``sorted_values`` and of their distinct values."""
    first_indices = np.flatnonzero(np.diff(sorted_values, prepend=-np.inf))
    fractions = np.arange(_QUANTILE_COUNT) / _QUANTILE_COUNT
    quantiles = sorted_values[(fractions * len(sorted_values)).astype(int)]
    distinct_starts = first_indices[(fractions * len(first_indices)).astype(int)]
    return np.union1d(np.searchsorted(sorted_values, quantiles), distinct_starts)


def _find_splits(sizes: Array, sums: Array, max_splits: int) -> list[int]:
    """Return the significant splits of a regression tree on bins with ``sizes`` and ``sums``."""
    cumulative_sizes = np.append(0, sizes.cumsum())
    cumulative_sums = np.vstack([np.zeros(sums.shape[1]), sums.cumsum(axis=0)])
    # The targets have variance 1, so the gain of a random split is chi-squared distributed.
    min_gain = sums.shape[1] + math.log(cumulative_sizes[-1]) * math.sqrt(sums.shape[1])

    def find_best_split(start: int, stop: int) -> tuple[float, int, int, int]:
        left_sizes = cumulative_sizes[start + 1 : stop] - cumulative_sizes[start]
        left_sums = cumulative_sums[start + 1 : stop] - cumulative_sums[start]
        size = cumulative_sizes[stop] - cumulative_sizes[start]
        expected = np.outer(left_sizes / size, cumulative_sums[stop] - cumulative_sums[start])
        excess = np.square(left_sums - expected).sum(axis=1)
        gains = np.append(excess * size / (left_sizes * (size - left_sizes)), 0)
        return gains.max(), start + 1 + int(gains.argmax()), start, stop

    leaves, splits = [find_best_split(0, len(sizes))], list[int]()
    while len(splits) < max_splits and (leaf := max(leaves))[0] > min_gain:
        _, split, start, stop = leaf
        leaves.remove(leaf)
        leaves += [find_best_split(start, split), find_best_split(split, stop)]
        splits.append(split)
    return splits
