"""Compare rows by their parsed values, and find duplicates that chance does not explain."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from evolution.data.encoder import Column, ColumnType, CsvDialect
from evolution.data.inputs import Array, is_table, iterate_chunks
from evolution.data.normalization import find_columns, normalize_string

_MAX_DUPLICATE_FRACTION = 0.05  # A row that is more frequent is a common case, not a duplicate.
_NEGLIGIBLE_CHANCE = 0.01
_MIN_EXCESS_OVER_CHANCE = 20
_SAMPLE_VALUE_COUNT = 1 << 20
_MAX_ARRAY_COLUMN_COUNT = 256
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class RowReader:
    """Parses rows on demand, before an encoder is fitted.

    Rows are numbered through all ``parts``, so held-out rows can be compared with training rows.

    Args:
        parts: ``x``, followed by the features of given held-out data.
        roles: The role of each column if ``x`` is a table. The columns of a narrow 2-D array are
            numbers, named by their index.
        notation: The CSV dialect of ``x``.
    """

    def __init__(
        self, parts: Sequence[Any], roles: Mapping[str, ColumnType], notation: CsvDialect
    ) -> None:
        self.parts, self.roles, self._notation = parts, dict(roles), notation
        self.offsets = np.cumsum([0, *map(len, parts)])
        self.is_table = is_table(parts[0])
        if self.is_table:
            self._labels = [
                dict(zip(roles, find_columns(roles, part.columns), strict=True)) for part in parts
            ]
        elif parts[0].ndim == 2 and parts[0].shape[1] <= _MAX_ARRAY_COLUMN_COUNT:
            self.roles = dict.fromkeys(map(str, range(parts[0].shape[1])), ColumnType.NUMBER)

    @property
    def feature_names(self) -> list[str]:
        """The names of the columns that the model reads."""
        return [name for name, role in self.roles.items() if role.is_feature]

    def read_column(self, name: str, rows: Array) -> Array:
        """Return the column ``name`` at the sorted ``rows`` as floats, with NaN for empty cells.

        Text becomes a hash of its normalized spelling, which differs between processes.
        """
        values = [self._read_part(part, name, index) for part, index in self._locate_rows(rows)]
        return np.concatenate(values, dtype=float)

    def read_features(self, rows: Array) -> Array:
        """Return the feature values of the sorted ``rows`` as a 2-D array."""
        if self.is_table:
            return np.column_stack([self.read_column(name, rows) for name in self.feature_names])
        values = [self.parts[part][index] for part, index in self._locate_rows(rows)]
        return np.concatenate(values).reshape(len(rows), -1)

    def find_equal_rows(self, names: Sequence[str] | None = None) -> Array:
        """Return for each row the first row that equals it in ``names``, or in all features."""
        first_rows = np.arange(self.offsets[-1])
        if names is None and not self.is_table:
            dtypes = {part.dtype for part in self.parts if len(part)}
            dtype = dtypes.pop() if len(dtypes) == 1 else np.float32
            keys = np.concatenate([hash_rows(part, dtype) for part in self.parts])
            rows, keys = _keep_repeated_rows(first_rows, keys)
        else:
            rows, keys = first_rows, np.zeros(len(first_rows), np.uint64)
            for name in self.feature_names if names is None else names:
                # Only rows that are still equal to another row need their next column parsed.
                rows, keys = _keep_repeated_rows(
                    rows, hash_values(self.read_column(name, rows), keys)
                )
                if not len(rows):
                    break
        first_rows[rows] = rows[find_first_occurrences(keys)]
        return first_rows

    def _locate_rows(self, rows: Array) -> list[tuple[int, Array]]:
        """Return the index of each part that has some of ``rows``, with their indices in it."""
        bounds = pairwise(np.searchsorted(rows, self.offsets))
        return [
            (part, rows[start:stop] - self.offsets[part])
            for part, (start, stop) in enumerate(bounds)
            if stop > start
        ]

    def _read_part(self, part: int, name: str, rows: Array) -> Array:
        """Parse the column ``name`` at ``rows`` of ``parts[part]``."""
        if not self.is_table:
            return np.asarray(self.parts[part][rows, int(name)])
        from evolution.data.derived import read_derived_column
        from evolution.data.parsing import read_column
        from evolution.data.strings import StringColumn

        frame, role = self.parts[part], self.roles[name]
        if (label := self._labels[part][name]) is not None:
            cells = frame[label] if len(rows) == len(frame) else frame[label].iloc[rows]
        elif (cells := read_derived_column(frame, name, rows)) is None:
            return np.full(len(rows), np.nan)
        if role is ColumnType.NUMBER or role.is_date:
            return read_column(cells, Column(name, role), self._notation)
        texts, _, codes = StringColumn.from_series(cells).find_distinct()
        spellings = map(normalize_string, texts.to_pylist())
        return np.array([hash(text) if text else np.nan for text in spellings], float).take(codes)


def find_duplicate_rows(reader: RowReader, first_rows: Array) -> Array | None:
    """Return the first row that each row duplicates, or ``None`` if chance explains the repeats.

    With a few coarse columns, new rows also repeat training rows. A split that kept equal rows
    together would then measure generalization to cases that hardly occur.

    Args:
        reader: The rows.
        first_rows: The result of ``reader.find_equal_rows()``.
    """
    rows = np.arange(len(first_rows))
    counts = np.bincount(first_rows)
    is_common = counts[first_rows] > max(2, _MAX_DUPLICATE_FRACTION * len(rows))
    originals = np.where(is_common, rows, first_rows)
    if (originals == rows).all():
        return None
    distinct_rows = np.flatnonzero(counts)
    row_size = reader.read_features(rows[:1]).size
    sample_size = min(len(distinct_rows), max(64, _SAMPLE_VALUE_COUNT // row_size))
    sample_rows = distinct_rows[np.arange(sample_size) * len(distinct_rows) // sample_size]
    is_excessive = exceeds_chance(reader.read_features(sample_rows), counts[distinct_rows])
    return originals if is_excessive else None


def exceeds_chance(sample: Array, counts: Array) -> bool:
    """Return whether rows repeat far more often than they would with independent columns.

    Args:
        sample: Some or all of the distinct rows, as a 2-D array.
        counts: The number of occurrences of every distinct row.
    """
    columns = np.sort(np.nan_to_num(sample.T, nan=np.inf))
    is_new = np.insert(columns[:, 1:] != columns[:, :-1], 0, True, axis=1)
    starts = np.flatnonzero(is_new)
    frequencies = np.diff(starts, append=is_new.size) / len(sample)
    expected_matches = len(counts) * np.bincount(starts // len(sample), frequencies**2).prod()
    observed_fraction = np.mean(counts > 1)
    limit = max(_NEGLIGIBLE_CHANCE, observed_fraction / _MIN_EXCESS_OVER_CHANCE)
    return bool(expected_matches <= limit)


def find_first_occurrences(values: Array) -> Array:
    """Return for each of ``values`` the index of its first occurrence. NaN equals nothing.

    >>> find_first_occurrences(np.array([7, 3, 7, np.nan, np.nan])).tolist()
    [0, 1, 0, 3, 4]
    """
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True, equal_nan=False)
    return np.asarray(first[inverse])


def merge_groups(groups: Array, left: Array, right: Array) -> Array:
    """Merge the group of each row in ``left`` with that of its row in ``right``.

    Args:
        groups: The group index of each row, below the row count.
        left: Row indices.
        right: As many row indices.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(left)), (groups[left], groups[right])), (len(groups),) * 2)
    return np.asarray(connected_components(links, directed=False)[1][groups])


def hash_rows(x: Array, dtype: Any = None) -> Array:
    """Hash each row of ``x`` after conversion to ``dtype``. Hashes differ between processes."""
    keys = np.empty(len(x), np.int64)
    for rows in iterate_chunks(x):
        part = np.ascontiguousarray(x[rows], dtype).reshape(-1, x[0].size)
        keys[rows] = list(map(hash, part.view(f"V{part[0].nbytes}").ravel().tolist()))
    return keys


def hash_values(values: Array, seeds: Any) -> Array:
    """Hash each of the floats ``values``, together with its entry of the uint64 ``seeds``."""
    bits = np.where(np.isnan(values), np.inf, values + 0.0).view(np.uint64)  # -0.0 becomes 0.0.
    keys = (bits ^ (bits >> np.uint64(32)) ^ seeds) * _HASH_MULTIPLIER
    return np.asarray((keys ^ (keys >> np.uint64(29))) * _HASH_MULTIPLIER)


def _keep_repeated_rows(rows: Array, keys: Array) -> tuple[Array, Array]:
    """Return the ``rows`` whose key occurs more than once, and their ``keys``."""
    sorted_keys = np.sort(keys)
    if not (is_repeat := sorted_keys[1:] == sorted_keys[:-1]).any():
        return rows[:0], keys[:0]
    if is_repeat.mean() > 0.5:  # Filtering would cost more than it saves.
        return rows, keys
    is_repeated = np.empty(len(keys), bool)
    is_repeated[np.argsort(keys)] = np.append(is_repeat, False) | np.append(False, is_repeat)
    return rows[is_repeated], keys[is_repeated]
