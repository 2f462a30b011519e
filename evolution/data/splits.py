"""Divide rows into training, validation and test sets, or into folds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evolution.data.inputs import Array

_MAX_HELD_OUT_FRACTION = 0.15
_MIN_HELD_OUT_FRACTION = 0.02
_SUFFICIENT_ROW_COUNT = 2500  # An accuracy on this many rows is within about one percentage point.
_MAX_TRAIN_ONLY_CLASS_SIZE = 2
_MIN_TIME_BLOCK_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class Splitter:
    """The constraints on a split. Each array has one entry for each row of the data set.

    Attributes:
        strata: Class indices. A random split keeps their proportions.
        groups: Group indices. No group is in two sets.
        times: Timestamps. Each set is later than the previous one.
        window_starts: The position of each window on a common axis. A window that overlaps one
            of a later set is in no set.
        window_length: The length of a window on that axis.
    """

    strata: Array
    groups: Array | None = None
    times: Array | None = None
    window_starts: Array | None = None
    window_length: int = 0

    def split_rows(self, rows: Array, held_out_count: int, seed: int) -> list[Array]:
        """Divide ``rows`` into a training set and ``held_out_count`` sets, which may be empty."""
        if self.times is None:
            indices = split_at_random(
                self.strata[rows], self._get_groups(rows), held_out_count, seed
            )
            return [rows[index] for index in indices]
        size = max(1, round(_compute_held_out_fraction(len(rows)) * len(rows)))
        boundaries = len(rows) - size * np.arange(held_out_count, 0, -1)
        return self._remove_overlap(self._split_by_time(rows, boundaries, seed))

    def split_folds(
        self, rows: Array, stored_tests: Sequence[Array | None], seed: int
    ) -> list[tuple[Array, Array]]:
        """Return the remaining rows and the test rows of each fold.

        With ``times``, the folds divide the later half of ``rows``, and only earlier rows remain.

        Args:
            rows: The rows to divide.
            stored_tests: For each fold, its test rows if it has started, and otherwise ``None``.
            seed: The seed of the assignment.
        """
        fold_count = len(stored_tests)
        if self.times is None:
            folds = self._assign_folds(rows, stored_tests, seed)
            return [(rows[folds != fold], rows[folds == fold]) for fold in range(fold_count)]
        boundaries = np.linspace(len(rows) / 2, len(rows), fold_count, endpoint=False).astype(int)
        blocks, pairs = self._split_by_time(rows, boundaries, seed), []
        for fold in range(1, fold_count + 1):
            earlier, test = self._remove_overlap([np.concatenate(blocks[:fold]), blocks[fold]])
            pairs.append((earlier, test))
        return pairs

    def get_resampling_groups(self, rows: Array) -> Array | None:
        """Return the groups of ``rows`` with correlated errors, or ``None`` if there are none."""
        if self.times is None:
            return None if self.groups is None else self.groups[rows]
        return make_time_blocks(
            self.times[rows] if self.groups is None else self._rank_groups(rows, 0)
        )

    def _get_groups(self, rows: Array) -> Array:
        """Return the group index of each of ``rows``. Without groups, each row is its own."""
        return rows if self.groups is None else self.groups[rows]

    def _assign_folds(self, rows: Array, stored_tests: Sequence[Array | None], seed: int) -> Array:
        """Return the fold index of each of ``rows``, assigning each stratum's groups in turn."""
        by_stratum, group_indices = _shuffle_groups(self.strata[rows], self._get_groups(rows), seed)
        folds = (np.argsort(np.concatenate(by_stratum)) % len(stored_tests))[group_indices]
        # An earlier release may have assigned other rows to the folds that have started.
        new_folds = np.flatnonzero([test is None for test in stored_tests])
        if len(new_folds):
            is_displaced = ~np.isin(folds, new_folds)
            folds[is_displaced] = new_folds[group_indices[is_displaced] % len(new_folds)]
        for fold, test in enumerate(stored_tests):
            if test is not None:
                folds[np.isin(rows, test)] = fold
        return np.asarray(folds)

    def _split_by_time(self, rows: Array, boundaries: Array, seed: int) -> list[Array]:
        """Cut ``rows`` in time order at the row counts ``boundaries``.

        Groups are cut at the same counts, by their mean time. A row is left out if its time and
        its group fall into different sets.
        """
        assert self.times is not None
        set_indices = _assign_sets(self.times[rows], boundaries)
        if self.groups is not None:
            set_indices[set_indices != _assign_sets(self._rank_groups(rows, seed), boundaries)] = -1
        return [rows[set_indices == index] for index in range(len(boundaries) + 1)]

    def _rank_groups(self, rows: Array, seed: int) -> Array:
        """Return for each of ``rows`` its group's rank by mean time. ``seed`` breaks ties."""
        assert self.groups is not None
        assert self.times is not None
        _, groups, sizes = np.unique(self.groups[rows], return_inverse=True, return_counts=True)
        mean_times = np.bincount(groups, self.times[rows]) / sizes
        tie_breakers = np.random.default_rng(seed).random(len(sizes))
        return np.asarray(np.argsort(np.lexsort([tie_breakers, mean_times]))[groups])

    def _remove_overlap(self, sets: list[Array]) -> list[Array]:
        """Remove from each of ``sets`` the windows that overlap a window of a later set."""
        if self.window_starts is None:
            return sets
        separated = []
        for index, rows in enumerate(sets[:-1]):
            later_starts = np.sort(self.window_starts[np.concatenate(sets[index + 1 :])])
            starts = self.window_starts[rows]
            first = np.searchsorted(later_starts, starts - self.window_length, side="right")
            end = np.searchsorted(later_starts, starts + self.window_length)
            separated.append(rows[first == end])
        return [*separated, sets[-1]]


def split_at_random(strata: Array, groups: Array, held_out_count: int, seed: int) -> list[Array]:
    """Return the indices of the training set, followed by those of ``held_out_count`` sets.

    Each set gets its fraction of every stratum, and no group is divided. A stratum that is too
    small for all sets goes to the training set first.
    """
    by_stratum, group_indices = _shuffle_groups(strata, groups, seed)
    # One held-out row of a tiny class only adds noise, provided that two larger classes remain.
    evaluable = [members for members in by_stratum if len(members) > _MAX_TRAIN_ONLY_CLASS_SIZE]
    set_by_group = np.zeros(group_indices.max() + 1, int)
    for members in evaluable if len(evaluable) > 1 else by_stratum:
        size = max(1, round(_compute_held_out_fraction(len(strata)) * len(members)))
        for index in range(min(held_out_count, len(members) - 1)):
            set_by_group[members[index * size : (index + 1) * size]] = index + 1
    set_indices = set_by_group[group_indices]
    return [np.flatnonzero(set_indices == index) for index in range(held_out_count + 1)]


def make_time_blocks(times: Array) -> Array:
    """Return a block index for each of ``times``.

    The blocks are few and long, because errors must be independent from one block to the next.
    """
    block_count = max(_MIN_TIME_BLOCK_COUNT, int(np.cbrt(len(times))))
    return np.asarray(np.searchsorted(np.sort(times), times) * block_count // len(times))


def _compute_held_out_fraction(row_count: int) -> float:
    """Return the fraction of ``row_count`` rows that one held-out set gets."""
    sufficient_fraction = _SUFFICIENT_ROW_COUNT / row_count
    return min(_MAX_HELD_OUT_FRACTION, max(sufficient_fraction, _MIN_HELD_OUT_FRACTION))


def _assign_sets(times: Array, boundaries: Array) -> Array:
    """Return each row's set index, for cuts at ``boundaries``. Equal ``times`` share a set."""
    sorted_times = np.sort(times)
    timestamps = np.unique(sorted_times)
    # A frequent timestamp may cover several boundaries, and each set needs one of its own.
    offsets = np.arange(len(boundaries))
    cuts = np.searchsorted(timestamps, sorted_times[boundaries.clip(0)]) - offsets
    cuts = np.minimum.accumulate(cuts[::-1])[::-1] + offsets
    return np.searchsorted(timestamps[cuts.clip(0)], times, side="right")


def _shuffle_groups(strata: Array, groups: Array, seed: int) -> tuple[list[Array], Array]:
    """Return the shuffled group indices of each stratum, and the group index of each row."""
    if (np.diff(groups) > 0).all():  # Each row is its own group, so the sort can be skipped.
        first_rows = group_indices = np.arange(len(groups))
    else:
        _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    # A group belongs to the stratum of its rarest class, so that rare classes reach every set.
    size_ranks = np.argsort(np.argsort(np.bincount(strata)))[strata]
    stratum_by_group = size_ranks[first_rows]
    np.minimum.at(stratum_by_group, group_indices, size_ranks)
    sizes = np.bincount(stratum_by_group)
    compact_strata = stratum_by_group.astype(np.min_scalar_type(len(sizes)))  # For a radix sort.
    by_stratum = np.split(np.argsort(compact_strata, kind="stable"), sizes[sizes > 0].cumsum()[:-1])
    return list(map(np.random.default_rng(seed).permutation, by_stratum)), group_indices
