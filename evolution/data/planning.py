"""Combine the user's options with the leaks that were detected into the constraints on a split."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from textwrap import shorten

import numpy as np

from evolution.core.errors import ParameterError, format_argument, format_parameter
from evolution.data import clusters, leakage
from evolution.data.duplicates import (
    RowReader,
    find_duplicate_rows,
    find_first_occurrences,
    hash_rows,
    merge_groups,
)
from evolution.data.encoder import ColumnType
from evolution.data.inputs import Array
from evolution.data.leakage import Sample, TargetDistances
from evolution.data.loading import RawDataset
from evolution.data.record import SplitPolicy
from evolution.data.splits import Splitter
from evolution.data.windows import Windows, detect_stride, locate_windows

_MAX_GROUP_KEY_COUNT = 3
_MIN_RECORDING_COUNT = 10
_WINDOW_ROW_COUNT = 2000
_MAX_COLUMN_COUNT = 1000  # Of a table, for windows and near duplicates.
_MIN_EXCESS_OVER_NATURAL = 3
_MAX_DUPLICATE_DISTANCE = 0.75  # Relative to random pairs. Unrelated targets leak nothing.


@dataclass
class SplitPlan:
    """The constraints on a split, with their description.

    Attributes:
        splitter: Applies the constraints.
        notes: A sentence for each inferred constraint, with the option that removes it.
        qualifiers: A short phrase for each constraint.
    """

    splitter: Splitter
    notes: list[str] = field(default_factory=list)
    qualifiers: list[str] = field(default_factory=list)

    def add_groups(self, first_rows: Array) -> None:
        """Put each row in the same group as its entry of ``first_rows``."""
        groups, row_count = self.splitter.groups, len(first_rows)
        if groups is None:
            self.splitter = replace(self.splitter, groups=first_rows)
            return
        merged = merge_groups(groups, np.arange(row_count), first_rows)
        # Keys that cross each other would chain most rows into one group, which cannot be split.
        if np.bincount(merged).max() <= leakage.MAX_GROUP_FRACTION * row_count:
            self.splitter = replace(self.splitter, groups=merged)

    def report_constraint(self, note: str, qualifier: str, option: str = "groups") -> None:
        """Describe an inferred constraint, and say that ``option=False`` removes it."""
        self.notes.append(f"{note} {format_argument(option, value=False)} turns this off.")
        self.qualifiers.append(qualifier)


class SplitPlanner:
    """Infers a split policy from the data, and builds the splitter that applies a policy.

    Args:
        source: The data, with the user's groups and order.
        reader: The rows of ``source.x``, of the validation data and of the test data. The last
            two parts are empty unless they are given.
        targets: The encoded target of each row of ``source.x``.
    """

    def __init__(self, source: RawDataset, reader: RowReader, targets: Array) -> None:
        self._source, self._reader, self._targets = source, reader, targets
        self._rows = np.arange(len(targets))

    def infer_policy(self, sample: Sample, *, groups: bool, order: bool) -> SplitPolicy:
        """Infer the groups if ``groups`` is true, and the time column if ``order`` is."""
        policy, derived_roles = SplitPolicy(), {}
        if self._reader.is_table and (groups or order):
            from evolution.data.derived import find_derived_roles  # Imports pandas.

            derived_roles = find_derived_roles(self._source.x, self._reader.roles)
            sample = sample.add_columns(
                RowReader([self._source.x], derived_roles, self._source.notation)
            )
        if groups:
            policy, sample = self._infer_groups(sample, derived_roles)
        time_columns: tuple[str, ...] = ()
        if order and self._reader.is_table:
            time_columns = leakage.find_time_columns(sample, trust_sorting=not policy.group_keys)
        keys = tuple(key for key in policy.group_keys if key != time_columns)
        names = set(time_columns).union(*keys)
        roles = {name: role for name, role in sample.roles.items() if name in names}
        return replace(policy, roles=roles, group_keys=keys, time_columns=time_columns)

    def build_plan(self, policy: SplitPolicy) -> SplitPlan:
        """Combine the user's groups and order with ``policy``."""
        source, targets = self._source, self._targets
        strata = targets if targets.ndim == 1 else np.zeros(len(targets), int)
        plan = SplitPlan(Splitter(strata=strata, groups=source.groups, times=source.order))
        reader = self._create_policy_reader(policy)
        if source.order is not None:
            plan.qualifiers.append("split by time")
        if source.groups is not None:
            plan.qualifiers.append(f"split by {next(iter(source.named['groups']), 'groups')}")
        if policy.time_columns:
            fields = [reader.read_column(name, self._rows) for name in policy.time_columns]
            times, name = leakage.combine_time_fields(fields), ", ".join(policy.time_columns)
            plan.splitter = replace(plan.splitter, times=np.nan_to_num(times, nan=np.nanmin(times)))
            note = f"The rows are a time series in {name!r}, so the latest are held out."
            plan.report_constraint(note, f"split by time in {name}", "order")
        if policy.separate_windows and self._windows:
            _separate_windows(plan, self._windows)
        for key in policy.group_keys:
            plan.add_groups(_find_groups(reader, key)[self._rows])
        if policy.group_keys:
            names = self._format_key(policy.group_keys[0])
            note = f"Rows with the same {names} share their target, so they stay in one set."
            plan.report_constraint(note, f"split by {names}")
        if policy.group_clusters:
            plan.add_groups(find_first_occurrences(clusters.group_near_duplicates(self._points)))
            note = "Many rows have near duplicates with the same target, which stay in their set."
            plan.report_constraint(note, "near duplicates kept in one set")
        if policy.group_duplicates and self._duplicates is not None:
            originals = self._duplicates[self._rows]
            if count := np.count_nonzero(originals != self._rows):
                plan.add_groups(originals)
                note = f"Duplicates of an earlier row: {count:,}. Each stays in that row's set."
                plan.report_constraint(note, "duplicates kept in one set")
        return plan

    def describe_shared_groups(self, policy: SplitPolicy) -> list[str]:
        """Return a qualifier if given test rows are in a training group of ``policy``."""
        for key in policy.group_keys:
            groups = _find_groups(self._create_policy_reader(policy), key)
            if count := np.count_nonzero(groups[self._reader.offsets[2] :] < len(self._rows)):
                return [f"{count:,} test rows share their {self._format_key(key)} with training"]
        return []

    def find_reused_rows(self) -> list[Array]:
        """Return the rows of ``x``, and those of the validation data, that a later set has too."""
        reused_rows = []
        for start, stop in pairwise(self._reader.offsets[:3]):
            is_reused = np.zeros(stop - start, bool)
            if start < stop < self._reader.offsets[-1]:
                earlier, later = self._equal_rows[start:stop], self._equal_rows[stop:]
                # New rows match earlier rows about as often as the earlier rows match each other.
                natural_fraction = np.mean(np.bincount(earlier)[earlier] > 1)
                if np.isin(later, earlier).mean() > _MIN_EXCESS_OVER_NATURAL * natural_fraction:
                    is_reused = np.isin(earlier, later)
                elif self._duplicates is not None:
                    is_reused = np.isin(self._duplicates[start:stop], self._duplicates[stop:])
            reused_rows.append(np.flatnonzero(is_reused))
        return reused_rows

    def check_held_out_differs(self) -> None:
        """Raise ``ParameterError`` if the given validation and test data have the same rows."""
        _, validation, test = np.split(self._equal_rows, self._reader.offsets[1:3])
        if np.array_equal(np.sort(validation), np.sort(test)):
            raise ParameterError(
                "test_data",
                f"{format_parameter('validation_data')} and {format_parameter('test_data')} have "
                "the same rows. The rows that select a model overestimate its score, so pass "
                "only one of them.",
            )

    @cached_property
    def _equal_rows(self) -> Array:
        """The first row with the same features, for each row of the reader."""
        return self._reader.find_equal_rows()

    @cached_property
    def _duplicates(self) -> Array | None:
        """The same as ``_equal_rows``, without the repeats that chance explains."""
        return find_duplicate_rows(self._reader, self._equal_rows)

    @cached_property
    def _windows(self) -> Windows | None:
        """The position of each row of ``x`` in its recording, if the rows overlap."""
        # A table's columns may be the lagged values of one series. Its first rows show that.
        if self._reader.is_table and not detect_stride(self._read_numbers(_WINDOW_ROW_COUNT)):
            return None
        x = self._read_numbers()
        stride = detect_stride(x)
        return locate_windows(x, stride) if stride else None

    @cached_property
    def _points(self) -> Array:
        """The numeric features of each row of ``x``, embedded for a neighbor search."""
        return clusters.embed_rows(self._read_numbers())

    def _read_numbers(self, row_count: int | None = None) -> Array:
        """Return the first ``row_count`` rows of an array ``x``, or of a table's number columns."""
        if not self._reader.is_table:
            return np.asarray(self._source.x[:row_count])
        rows, roles = self._rows[:row_count], self._reader.roles
        names = [name for name, role in roles.items() if role is ColumnType.NUMBER]
        columns = [self._reader.read_column(name, rows) for name in names[:_MAX_COLUMN_COUNT]]
        return np.column_stack(columns or [np.zeros(len(rows))])

    def _infer_groups(
        self, sample: Sample, derived_names: Collection[str]
    ) -> tuple[SplitPolicy, Sample]:
        """Return a policy with the groups in ``sample``, and one sampled row of each group."""
        originals = None if self._duplicates is None else self._duplicates[self._rows]
        group_duplicates = False
        if originals is not None and len(copies := np.flatnonzero(originals != self._rows)):
            distances = TargetDistances(self._targets)
            distance = distances.measure_pairs(copies, originals[copies]).mean()
            group_duplicates = bool(distance <= _MAX_DUPLICATE_DISTANCE * distances.overall)
            if group_duplicates:
                sample = sample.select_first_rows(originals[sample.rows])
        if self._windows:  # Shifted values repeat, but they are no entities.
            return SplitPolicy(group_duplicates=group_duplicates, separate_windows=True), sample
        entities = leakage.find_entity_columns(sample)[:_MAX_GROUP_KEY_COUNT]
        keys: list[tuple[str, ...]] = [(name,) for name in entities]
        features = sample.drop_columns(derived_names)
        if not keys and (composite_key := leakage.find_composite_key(features)):
            keys = [composite_key]
        policy = SplitPolicy(group_keys=tuple(keys), group_duplicates=group_duplicates)
        if keys:
            values = np.column_stack([sample.columns[name] for name in keys[0]])
            return policy, sample.select_first_rows(hash_rows(values))
        if len(self._rows) <= clusters.MAX_ROW_COUNT:
            group_clusters = clusters.has_near_duplicates(self._points, self._targets)
            policy = replace(policy, group_clusters=group_clusters)
        return policy, sample

    def _create_policy_reader(self, policy: SplitPolicy) -> RowReader:
        """Create a reader of the columns that ``policy`` names."""
        return RowReader(self._reader.parts, policy.roles, self._source.notation)

    def _format_key(self, key: tuple[str, ...]) -> str:
        """Return the names of the columns ``key`` for a message."""
        names = shorten(", ".join(key), 80, placeholder=" ...")
        return names if self._reader.is_table else f"column {names}"


def _find_groups(reader: RowReader, key: tuple[str, ...]) -> Array:
    """Return for each row of ``reader`` the first row that equals it in the columns ``key``."""
    if len(key) > 1:
        return reader.find_equal_rows(key)
    return find_first_occurrences(reader.read_column(key[0], np.arange(reader.offsets[-1])))


def _separate_windows(plan: SplitPlan, windows: Windows) -> None:
    """Add to ``plan`` the constraints that keep overlapping ``windows`` in one set."""
    recordings, strata, times = windows.recordings, plan.splitter.strata, plan.splitter.times
    sizes = np.bincount(recordings)
    recording_strata = np.unique(np.column_stack([strata, recordings]), axis=0)[:, 0]
    has_many_recordings = (
        np.count_nonzero(sizes) >= _MIN_RECORDING_COUNT
        and sizes.max() <= leakage.MAX_GROUP_FRACTION * len(strata)
        and np.median(np.bincount(recording_strata)) >= leakage.MIN_GROUPS_PER_CLASS
    )
    if has_many_recordings and times is None:
        plan.add_groups(recordings)
        plan.report_constraint(
            f"The rows are overlapping windows of {np.count_nonzero(sizes):,} recordings, "
            "so each recording stays in one set.",
            "split by recording",
        )
        return
    if times is None:
        times = _compute_relative_positions(recordings, windows.starts)
        early_strata, late_strata = strata[times < 0.7], strata[times > 0.85]
        if set(early_strata.tolist()) != set(late_strata.tolist()):  # Recorded class by class.
            segments = recordings * (strata.max() + 1) + strata
            times = _compute_relative_positions(segments, windows.starts)
        plan.qualifiers.append("split by time")
    plan.splitter = replace(
        plan.splitter, times=times, window_starts=windows.starts, window_length=windows.length
    )
    plan.report_constraint(
        "The rows are overlapping windows, so the latest are held out, and windows that overlap "
        "a later set are left out.",
        "overlapping windows removed",
    )


def _compute_relative_positions(segments: Array, starts: Array) -> Array:
    """Return each row's rank by ``starts`` within its entry of ``segments``, from 0 to 1."""
    _, indices, sizes = np.unique(segments, return_inverse=True, return_counts=True)
    ranks = np.argsort(np.lexsort([starts, indices])) - (sizes.cumsum() - sizes)[indices]
    return np.asarray((ranks + 0.5) / sizes[indices])
