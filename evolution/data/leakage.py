"""Infer from a sample of rows what would leak the target into the test score.

There are three kinds of leak: a column that encodes the target, rows of one entity on both sides
of a split, and test rows whose neighbors in time are training rows.
"""

import re
from collections.abc import Collection, Iterator
from functools import reduce
from itertools import compress, islice, takewhile
from typing import NamedTuple

import numpy as np

from evolution.core.errors import ParameterError, format_argument
from evolution.data.duplicates import (
    RowReader,
    exceeds_chance,
    find_first_occurrences,
    hash_values,
)
from evolution.data.encoder import ColumnType
from evolution.data.inputs import Array

MAX_GROUP_FRACTION = 0.25
MIN_GROUPS_PER_CLASS = 3

_SAMPLE_ROW_COUNT = 10_000
_SAMPLE_VALUE_COUNT = 1 << 21
_MIN_ROW_COUNT = 20
_MAX_CATEGORY_COUNT = 20  # A column with no more values is an ordinary category, unless named.
_MIN_REPEAT_FRACTION = 0.02
_MIN_COMPOSITE_REPEAT_FRACTION = 0.05
_DOMINANT_REPEAT_FRACTION = 0.4
_MIN_EVIDENCE = 8  # Target differences that chance would give, before their absence counts.
_LABEL_TOLERANCE = 0.2  # About 5% of wrong labels.
_QUANTITY_TOLERANCE = 0.1  # Noise of a tenth of the spread between groups.
_SUBJECT_TOLERANCE = 0.6  # About 20% of other labels, or noise as large as half the spread.
_MIN_ROUGHNESS = 0.1
_EXACT_FIT = 1e-8  # The unexplained variance that rounding leaves.
_MAX_SUMMAND_CANDIDATE_COUNT = 100  # The fit is quadratic in the number of columns.
_MIN_TIMESTAMP_COUNT = 5
_MIN_SORTED_FRACTION = 0.9
_MIN_AUTOCORRELATION = 0.15
_MIN_ROW_ORDER_AUTOCORRELATION = 0.5
_ENTITY_NAME = re.compile(
    r"(?i)(patient|subject|participant|person|user|customer|client|account|member|student|"
    r"employee|speaker|session|device|household|order|record|case|sample|serial)"
    r"[\W_]?(id|no|nr|num|number|code|key|name)?\.?"
    r"|.*[\W_](id|uuid|no|nr|key)\.?|(?-i:.*[a-z]I[Dd])|id"
)
_SUBJECT_NAME = re.compile(r"(?i)(patient|subject|participant|speaker)([\W_]?(id|no|nr|name))?")
_CALENDAR_FIELDS = ("year", "month", "day", "hour", "minute")
_TIME_NAME = re.compile(r"(?i)(.*[\W_])?(t|time|timestamp|year|month|week|day|hour|period|step)")


class Sample(NamedTuple):
    """Random rows of a data set, in their original order.

    Attributes:
        rows: The row indices.
        columns: The parsed values of each column.
        roles: The role of each column.
        targets: Class indices, or a 2-D array of quantities or of binary labels.
        fraction: The fraction of the data set's rows that the sample has.
    """

    rows: Array
    columns: dict[str, Array]
    roles: dict[str, ColumnType]
    targets: Array
    fraction: float

    def select_first_rows(self, groups: Array) -> Sample:
        """Return the first row of each group. ``groups`` has an entry for each sampled row."""
        index = np.sort(np.unique(groups, return_index=True)[1])
        columns = {name: values[index] for name, values in self.columns.items()}
        return self._replace(rows=self.rows[index], columns=columns, targets=self.targets[index])

    def add_columns(self, reader: RowReader) -> Sample:
        """Return the sample with all columns of ``reader``, which has the same rows."""
        columns = {name: reader.read_column(name, self.rows) for name in reader.roles}
        return self._replace(columns=self.columns | columns, roles=self.roles | reader.roles)

    def drop_columns(self, names: Collection[str]) -> Sample:
        """Return the sample without the columns ``names``."""
        columns = {name: values for name, values in self.columns.items() if name not in names}
        return self._replace(columns=columns)


def draw_sample(reader: RowReader, targets: Array) -> Sample:
    """Parse a random subset of the rows of ``reader``, which have the encoded ``targets``."""
    roles: dict[str, ColumnType] = {
        name: role for name, role in reader.roles.items() if role is not ColumnType.IGNORE
    }
    size = min(len(targets), _SAMPLE_ROW_COUNT, max(500, _SAMPLE_VALUE_COUNT // max(1, len(roles))))
    sample_rows = np.sort(np.random.default_rng(0).choice(len(targets), size, replace=False))
    columns = {name: reader.read_column(name, sample_rows) for name in roles}
    return Sample(sample_rows, columns, roles, targets[sample_rows], size / len(targets))


def find_target_copies(sample: Sample, target_names: Collection[str]) -> list[str]:
    """Return the feature columns that are the target in another encoding.

    That is a one-to-one recoding of labels, their one-hot columns, a column that is empty for
    exactly one of two classes, a change of unit or a logarithm of a quantity, or a column that has
    one of ``target_names`` and determines the target.
    """
    if len(sample.targets) < _MIN_ROW_COUNT:
        return []
    targets = sample.targets.reshape(len(sample.targets), -1).T.astype(float)
    target_codes = [find_first_occurrences(target) for target in targets]
    one_hot_names = _find_one_hot_columns(sample)
    return [
        name
        for name in sample.columns
        if sample.roles[name].is_feature
        if name in one_hot_names
        or any(
            _is_target_copy(sample, name, target, codes, has_target_name=name in target_names)
            for target, codes in zip(targets, target_codes, strict=True)
        )
    ]


def find_determining_categories(sample: Sample) -> list[str]:
    """Return the category columns of which each value occurs with only one class.

    The data cannot show whether such a column is a predictor or is recorded after the target.
    """
    names = []
    for name, values in sample.columns.items():
        if sample.roles[name] is ColumnType.CATEGORY and sample.targets.ndim == 1:
            codes = find_first_occurrences(np.nan_to_num(values, nan=np.inf))
            repeat_count = np.count_nonzero(codes != np.arange(len(codes)))
            is_coarse = repeat_count >= max(_MIN_ROW_COUNT, len(codes) / 2)
            if is_coarse and (sample.targets[codes] == sample.targets).all():
                names.append(name)
    return names


def find_target_summands(sample: Sample) -> list[str]:
    """Return the number columns of which the target is the exact sum or difference, if any."""
    names = [
        name
        for name, values in sample.columns.items()
        if sample.roles[name] is ColumnType.NUMBER and not np.isnan(values).any()
    ]
    max_count = min(_MAX_SUMMAND_CANDIDATE_COUNT, len(sample.targets) - _MIN_ROW_COUNT)
    if sample.targets.shape[1:] != (1,) or not 2 <= len(names) <= max_count:
        return []
    values, target = np.column_stack([sample.columns[name] for name in names]), sample.targets[:, 0]
    signs = np.linalg.lstsq(values, target)[0].round().clip(-1, 1)
    is_exact = np.mean(np.square(values @ signs - target)) < _EXACT_FIT * target.var()
    return list(compress(names, signs)) if is_exact else []


def find_sorted_identifiers(sample: Sample, explicit_names: Collection[str]) -> list[str]:
    """Return the columns of distinct integers that number the rows of a sorted table.

    Args:
        sample: The rows of a table.
        explicit_names: The columns whose use is already settled. They are not examined.

    Raises:
        ParameterError: Such a column orders the target, and its name does not show whether it
            is an identifier or a measurement.
    """
    identifiers = []
    for name, values in sample.columns.items():
        is_time = _TIME_NAME.fullmatch(name)
        if name in explicit_names or is_time or sample.roles[name] is not ColumnType.NUMBER:
            continue
        if len(values) < _MIN_ROW_COUNT or (values % 1).any() or not np.diff(np.sort(values)).all():
            continue
        is_sorted = _is_monotonic(values)
        rows = np.argsort(values)
        orders_target = _follows_order(values[rows], sample.targets[rows])
        if is_sorted and sample.targets.ndim == 1:  # The classes may come in several batches.
            distances = TargetDistances(sample.targets)
            change_rate = distances.measure_pairs(rows[:-1], rows[1:]).mean()
            orders_target |= bool(change_rate < _MIN_ROUGHNESS * distances.overall)
        if _ENTITY_NAME.fullmatch(name) and (is_sorted or orders_target):
            identifiers.append(name)
        elif orders_target and (is_sorted or name.lower().endswith("id")):
            raise ParameterError(
                "columns",
                f"The target is sorted by the column {name!r}, which has distinct integers. An "
                "identifier like that would reveal the target, and a measurement would not. Pass "
                f"{format_argument('columns', {name: 'id'})} or "
                f"{format_argument('columns', {name: 'number'})}.",
            )
    return identifiers


def find_entity_columns(sample: Sample) -> list[str]:
    """Return the columns whose repeating values fix the target, the most likely entity first."""
    distances, found = TargetDistances(sample.targets), []
    for name, values in sample.columns.items():
        runs = _find_runs(values)
        is_named = bool(_ENTITY_NAME.fullmatch(name))
        if not _has_usable_groups(sample, runs, 0 if is_named else _MAX_CATEGORY_COUNT):
            continue
        between = distances.overall
        if not is_named:
            # A measurement that predicts the target gives similar values similar targets.
            between = min(between, distances.measure_pairs(runs.heads[:-1], runs.heads[1:]).mean())
            roughness = between / distances.overall
            if roughness < _MIN_ROUGHNESS or roughness * len(runs.heads) < 1.5 * _MIN_EVIDENCE:
                continue
        # A model of patients is applied to new patients, so a weaker dependence suffices.
        tolerance = _SUBJECT_TOLERANCE if _SUBJECT_NAME.fullmatch(name) else None
        if distances.is_fixed(runs.left, runs.right, between, tolerance):
            found.append((not is_named, len(runs.heads), name))
    return [name for *_, name in sorted(found)]


def is_entity_label(name: str, role: ColumnType) -> bool:
    """Return whether the entity column ``name`` only names entities, and measures nothing."""
    return role is ColumnType.CATEGORY or bool(_ENTITY_NAME.fullmatch(name))


def find_composite_key(sample: Sample) -> tuple[str, ...]:
    """Return feature columns that together repeat beyond chance and fix the target, if any.

    This finds duplicates that differ in a load date, and entities without an identifier.
    """
    distances = TargetDistances(sample.targets)
    names = [name for name in sample.columns if sample.roles[name].is_feature]
    for key_names, hashes in _enumerate_keys(sample, names):
        repeat_fraction = np.mean(np.diff(np.sort(hashes)) == 0) / sample.fraction
        if repeat_fraction < _MIN_COMPOSITE_REPEAT_FRACTION:
            continue
        runs = _find_runs(hashes)
        if not _has_usable_groups(sample, runs, _MAX_CATEGORY_COUNT):
            continue
        if not distances.is_fixed(runs.left, runs.right, distances.overall):
            continue
        key = tuple(key_names)
        _, first_rows, counts = np.unique(hashes, return_index=True, return_counts=True)
        values = np.column_stack([sample.columns[name][first_rows] for name in key])
        # Among coarse measurements, some rows agree in the key merely because they are similar.
        if exceeds_chance(values, counts) and (
            repeat_fraction > _DOMINANT_REPEAT_FRACTION
            or any(_is_unrelated(sample, name, runs) for name in set(names) - set(key))
        ):
            return key
    return ()


def find_time_columns(sample: Sample, *, trust_sorting: bool) -> tuple[str, ...]:
    """Return the column to split by time on, or the calendar fields from the year down, if any.

    Args:
        sample: The rows of a table.
        trust_sorting: Whether it suffices that the table is sorted by a date column. Otherwise
            the target must be autocorrelated in time.
    """
    autocorrelated = []
    for names in _enumerate_time_columns(sample):
        times = combine_time_fields([sample.columns[name] for name in names])
        is_date = sample.roles[names[0]].is_date or len(names) > 1
        if (is_known := ~np.isnan(times)).mean() < _MIN_SORTED_FRACTION:
            continue
        times, targets = times[is_known], sample.targets[is_known]
        if len(np.unique(times)) < _MIN_TIMESTAMP_COUNT or len(times) < _MIN_ROW_COUNT:
            continue
        directions = np.sign(np.diff(times))
        step_counts = np.count_nonzero(directions > 0), np.count_nonzero(directions < 0)
        is_sorted = max(step_counts) >= _MIN_SORTED_FRACTION * sum(step_counts)
        if is_date and is_sorted and trust_sorting:
            return names
        if is_date or _is_monotonic(times):
            is_series = _is_autocorrelated(times, targets)
        else:  # A month may be cyclic, but years that start over are one series for each entity.
            is_panel = bool(is_sorted) and trust_sorting and names[0].lower() == "year"
            is_series = is_panel and _is_autocorrelated(np.arange(len(times)), targets)
        if is_series:
            autocorrelated.append(names)
    return next(iter(autocorrelated), ())


def combine_time_fields(fields: list[Array]) -> Array:
    """Return numbers that sort as ``fields`` do. Every field after the first is under 100."""
    return reduce(lambda times, field: 100 * times + field, fields)


def has_serial_correlation(sample: Sample) -> bool:
    """Return whether adjacent rows have similar targets, and no sorting of the rows explains it."""
    targets = sample.targets
    if len(targets) < _MIN_ROW_COUNT or _is_monotonic(targets.reshape(len(targets), -1)[:, 0]):
        return False
    return _is_autocorrelated(sample.rows, targets, _MIN_ROW_ORDER_AUTOCORRELATION) and not any(
        sample.roles[name].is_feature and np.ptp(values) and _is_monotonic(values)
        for name, values in sample.columns.items()
    )


def count_classes(targets: Array) -> int:
    """Count the classes among the class indices ``targets``. A 2-D array counts as two."""
    return int(np.count_nonzero(np.bincount(targets))) if targets.ndim == 1 else 2


class TargetDistances:
    """Measures how much the targets of two rows differ, from 0 to 1.

    Args:
        targets: Class indices, or a 2-D array whose columns are compared by rank.
    """

    def __init__(self, targets: Array) -> None:
        self._values = targets if targets.ndim == 1 else _compute_ranks(targets)
        is_discrete = targets.ndim == 1 or np.isin(targets, (0, 1)).all()
        self._tolerance = _LABEL_TOLERANCE if is_discrete else _QUANTITY_TOLERANCE
        rows = np.random.default_rng(0).permutation(len(targets))
        self.overall = max(1e-9, float(self.measure_pairs(rows, np.roll(rows, 1)).mean()))

    def measure_pairs(self, left: Array, right: Array) -> Array:
        """Return the distance between each row of ``left`` and its row of ``right``."""
        differences = np.abs(self._values[left] - self._values[right])
        return np.asarray(differences > 0 if differences.ndim == 1 else differences.mean(axis=1))

    def is_fixed(
        self, left: Array, right: Array, chance_distance: float, tolerance: float | None = None
    ) -> bool:
        """Return whether the pairs' distances are within ``tolerance`` times ``chance_distance``.

        The default ``tolerance`` allows for a few wrong labels, or for slight noise.
        """
        limit = (tolerance or self._tolerance) * (len(left) * chance_distance - _MIN_EVIDENCE)
        return bool(self.measure_pairs(left, right).sum() <= limit)


class _Runs(NamedTuple):
    """Rows with equal values: random pairs of them, and the head and size of each value's run."""

    left: Array
    right: Array
    heads: Array
    sizes: Array


def _is_target_copy(
    sample: Sample, name: str, target: Array, target_codes: Array, *, has_target_name: bool
) -> bool:
    """Return whether the column ``name`` encodes ``target``, whose first occurrences are given."""
    values, is_number = sample.columns[name], sample.roles[name] is ColumnType.NUMBER
    is_missing = np.isnan(values)
    is_informative = _MIN_EVIDENCE <= is_missing.sum() <= len(values) - _MIN_EVIDENCE
    if is_informative and (find_first_occurrences(is_missing) == target_codes).all():
        return True
    codes = find_first_occurrences(np.where(is_missing, np.inf, values))
    value_count = np.count_nonzero(np.bincount(codes))
    if 2 * value_count <= len(codes) and (target_codes[codes] == target_codes).all():
        # Many categories with a quantity each are entities, and a number may be a measurement.
        max_value_count = 2 if is_number else _MAX_CATEGORY_COUNT
        is_label = sample.targets.ndim == 1 or value_count <= max_value_count
        if has_target_name or (is_label and (codes == target_codes).all()):
            return True
    if not is_number:
        return False
    if has_target_name and _is_monotonic_in(values, target):
        return True
    return sample.targets.ndim == 2 and _is_rescaled(values, target)


def _find_one_hot_columns(sample: Sample) -> Collection[str]:
    """Return the columns that each indicate one class, if all classes but one have a column.

    Fewer indicators are features: having feathers identifies the birds among many animals.
    """
    class_count = count_classes(sample.targets)
    if sample.targets.ndim > 1 or class_count < 3:
        return ()
    class_by_name = {}
    for name, values in sample.columns.items():
        is_first_value = values == values[0]
        for mask in is_first_value, ~is_first_value:
            label = sample.targets[mask.argmax()]
            if (mask == (sample.targets == label)).all() and len(np.unique(values)) == 2:
                class_by_name[name] = label
    return class_by_name if len(set(class_by_name.values())) >= class_count - 1 else ()


def _find_runs(values: Array) -> _Runs:
    """Sort the rows by ``values``, and return the runs of two or more equal values."""
    shuffled = np.random.default_rng(0).permutation(len(values))
    rows = shuffled[np.argsort(values[shuffled], kind="stable")]
    is_repeat = values[rows[1:]] == values[rows[:-1]]
    starts = np.flatnonzero(np.append(True, ~is_repeat))
    sizes = np.diff(starts, append=len(rows))
    heads = rows[starts[sizes > 1]]
    return _Runs(rows[:-1][is_repeat], rows[1:][is_repeat], heads, sizes[sizes > 1])


def _has_usable_groups(sample: Sample, runs: _Runs, max_category_count: int) -> bool:
    """Return whether ``runs`` cover enough rows to matter, in enough groups to be split."""
    row_count = len(sample.targets)
    if len(runs.heads) <= max_category_count or runs.sizes.max() > MAX_GROUP_FRACTION * row_count:
        return False
    return len(runs.left) >= _MIN_REPEAT_FRACTION * sample.fraction * row_count and row_count - len(
        runs.left
    ) >= MIN_GROUPS_PER_CLASS * count_classes(sample.targets)


def _is_unrelated(sample: Sample, name: str, runs: _Runs) -> bool:
    """Return whether the column ``name`` is a date, or varies within ``runs`` as it does at all."""
    distances = TargetDistances(sample.columns[name][:, None])
    within = distances.measure_pairs(runs.left, runs.right).mean()
    return sample.roles[name].is_date or bool(within > 0.75 * distances.overall)


def _enumerate_keys(sample: Sample, names: list[str]) -> Iterator[tuple[Iterator[str], Array]]:
    """Yield subsets of ``names``, each with the hash of every row in those columns.

    The subsets leave out all dates, the columns with the most distinct values, or one column.
    """
    if len(names) < 3:
        return
    names = sorted(names, key=lambda name: len(np.unique(sample.columns[name])))
    seeds = np.random.default_rng(0).integers(2**63, size=len(names), dtype=np.uint64)
    hashes = [hash_values(sample.columns[n], seed) for n, seed in zip(names, seeds, strict=True)]
    totals = np.cumsum(hashes, axis=0, dtype=np.uint64)
    is_kept = np.array([not sample.roles[name].is_date for name in names])
    if 2 <= is_kept.sum() < len(names):
        yield compress(names, is_kept), np.sum(hashes, axis=0, where=is_kept[:, None])
    for count in range(2, len(names)):
        yield islice(names, count), totals[count - 1]
    for index, column_hashes in enumerate(hashes[:-1]):
        yield compress(names, np.arange(len(names)) != index), totals[-1] - column_hashes


def _enumerate_time_columns(sample: Sample) -> Iterator[tuple[str, ...]]:
    """Yield the names of the calendar fields together, and then each possible time column."""
    numbers = {
        name.lower(): name for name in sample.columns if sample.roles[name] is ColumnType.NUMBER
    }
    fields = tuple(numbers[field] for field in takewhile(numbers.__contains__, _CALENDAR_FIELDS))
    if len(fields) > 1:
        yield fields
    for name in sample.columns:
        role = sample.roles[name]
        if role.is_date or (role is ColumnType.NUMBER and _TIME_NAME.fullmatch(name)):
            yield (name,)


def _is_autocorrelated(times: Array, targets: Array, minimum: float = _MIN_AUTOCORRELATION) -> bool:
    """Return whether neighbors in time have closer targets than a smooth trend explains."""
    shuffled = np.random.default_rng(0).permutation(len(times))
    rows = shuffled[np.argsort(times[shuffled], kind="stable")]
    series = targets[rows]
    if targets.ndim == 1:
        if _follows_order(times[rows], series):  # A threshold, such as on a date of birth.
            return False
        series = series[:, None] == np.argsort(-np.bincount(series))[:_MAX_CATEGORY_COUNT]
    series = series.clip(*np.quantile(series.astype(float), [0.01, 0.99], axis=0))
    basis = np.vander((times[rows] - times.mean()) / np.ptp(times), 4)
    residuals = series - basis @ np.linalg.lstsq(basis, series)[0]
    variances = residuals.var(axis=0) + 1e-3 * series.var(axis=0) + np.finfo(float).tiny
    correlations = np.mean(residuals[1:] * residuals[:-1], axis=0) / variances
    return bool(correlations.max() > max(minimum, 4 / np.sqrt(len(times))))


def _follows_order(sorted_values: Array, targets: Array) -> bool:
    """Return whether ``targets`` are sorted too, in a way that no smooth function explains."""
    if targets.ndim == 1:
        class_count = len(np.unique(targets))
        return bool(1 < class_count == np.count_nonzero(np.diff(targets)) + 1 <= len(targets) / 2)
    if not _is_monotonic(targets[:, 0]):
        return False
    slopes = np.abs(np.diff(targets[:, 0]) / np.diff(sorted_values))
    return bool(np.median(np.abs(np.diff(slopes))) >= 0.5 * np.median(slopes))


def _is_monotonic(values: Array) -> bool:
    """Return whether ``values`` never decrease or never increase."""
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_monotonic_in(values: Array, target: Array) -> bool:
    """Return whether ``target`` is a monotonic function of ``values``."""
    return _is_monotonic(target[np.argsort(values)])


def _is_rescaled(values: Array, target: Array) -> bool:
    """Return whether ``target`` is linear in ``values``, with or without a logarithm of either."""
    is_known = ~np.isnan(values)
    values, target = values[is_known], target[is_known]
    if len(values) < _MIN_ROW_COUNT:
        return False
    if _is_rounded_multiple(values, target) or _is_rounded_multiple(target, values):
        return True
    if not _is_monotonic_in(values, target):
        return False
    with np.errstate(all="ignore"):
        pairs = [(values, target)]
        for log in np.log, np.log1p:
            pairs += [(log(values), target), (values, log(target))]
        return any(1 - np.corrcoef(pair)[0, 1] ** 2 < _EXACT_FIT for pair in np.array(pairs))


def _is_rounded_multiple(rounded: Array, exact: Array) -> bool:
    """Return whether ``rounded`` is a multiple of ``exact``, rounded to its own resolution."""
    if not exact.any():
        return False
    errors = rounded - exact * (exact @ rounded) / (exact @ exact)
    if np.abs(errors).max() * _MAX_CATEGORY_COUNT >= np.ptp(rounded):
        return False
    step = np.diff(np.unique(rounded)).min()
    # Rounding errors are uniform within half a step, with a standard deviation of 0.29 steps.
    return bool(np.abs(errors).max() < 0.6 * step and errors.std() > 0.2 * step)


def _compute_ranks(targets: Array) -> Array:
    """Return the rank of each value within its column of ``targets``, scaled from 0 to 1."""
    ranks = np.column_stack([np.searchsorted(np.sort(column), column) for column in targets.T])
    return np.asarray(ranks / np.maximum(1, ranks.max(axis=0)))
