"""Finds total and subtotal rows: those with such a label whose values are sums of rows above."""

import re

import numpy as np

from evolution.data.inputs import Array
from evolution.data.numbers import parse_candidates
from evolution.data.strings import StringColumn, match_regex

_TOTAL = r"(grand )?total[se]?|totaal|sum|summe|gesamt(ergebnis)?"
_ANY_TOTAL = rf"{_TOTAL}|(sub|sous)[- ]?total[se]?|zwischensumme|ergebnis"
_LABEL_PATTERNS = rf"(?i)\b({_ANY_TOTAL})\b", rf"(?i)^({_ANY_TOTAL}):?$"  # "East Total", "Total".
_MAX_LABEL_COLUMNS = 10
_SAMPLE_SIZE = 1000
_MAX_TRAILING_ROWS = 2  # Rows below the grand total, such as an average.
_MIN_MATCH_FRACTION = 0.9
_RELATIVE_TOLERANCE = 0.01


def find_total_rows(columns: list[StringColumn], is_empty: Array) -> list[int]:
    """Return the indices of the total and subtotal rows, and of the rows below a grand total.

    Args:
        columns: The table's columns.
        is_empty: A mask of the rows that have no values.
    """
    label_columns = [column for column in columns[:_MAX_LABEL_COLUMNS] if _has_label(column)]
    if not label_columns:
        return []
    for pattern in _LABEL_PATTERNS:
        masks = [
            column.expand_to_rows(match_regex(column.values, pattern)) for column in label_columns
        ]
        # A text column can contain the word by chance, so each column is also tried alone.
        for is_labeled in [np.any(masks, axis=0), *masks]:
            if indices := _select_sum_rows(columns, is_labeled):
                return indices + _find_trailing_rows(label_columns, indices[-1], is_empty)
    return []


def _has_label(column: StringColumn) -> bool:
    """Return whether the first or last values of ``column`` include a total's label."""
    samples = column.values[:_SAMPLE_SIZE], column.values[-_SAMPLE_SIZE:]
    return any(match_regex(sample, _LABEL_PATTERNS[0]).any() for sample in samples)


def _select_sum_rows(columns: list[StringColumn], is_labeled: Array) -> list[int]:
    """Return the indices of the ``is_labeled`` rows, if nearly all are sums in one column."""
    indices = np.flatnonzero(is_labeled)
    if not 0 < 2 * len(indices) < len(is_labeled) or indices[-1] < 2:
        return []
    for column in columns:
        # Parsing a whole column is slow, so the labeled rows must be numeric first.
        if np.isnan(
            parse_candidates(column.filter_rows(is_labeled).drop_unused_values().values).either
        ).all():
            continue
        for values in map(column.expand_to_rows, parse_candidates(column.values)):
            is_sum = _match_sums(np.nan_to_num(values, posinf=0, neginf=0), is_labeled)
            # A value that repeats the row above is a sum of one row, which is no evidence.
            has_evidence = (is_sum & (values[indices] != values[indices - 1])).any()
            if has_evidence and is_sum.mean() >= _MIN_MATCH_FRACTION:
                return [int(index) for index in indices[is_sum]]
    return []


def _match_sums(values: Array, is_labeled: Array) -> Array:
    """Return whether each labeled value sums the unlabeled ones since row 0 or another label."""
    totals = values[is_labeled]
    ends = np.cumsum(np.where(is_labeled, 0, values))[is_labeled]
    starts = np.sort(np.append(ends, 0))
    tolerance = _RELATIVE_TOLERANCE * np.abs(totals)
    lower = np.searchsorted(starts, ends - totals - tolerance)
    upper = np.searchsorted(starts, ends - totals + tolerance)
    return np.asarray(upper > lower)


def _find_trailing_rows(
    label_columns: list[StringColumn], last_index: int, is_empty: Array
) -> list[int]:
    """Return the indices below ``last_index``, if that row is a grand total near the end."""
    labels = [(column, column.get_cell(last_index)) for column in label_columns]
    is_grand_total = any(
        re.fullmatch(rf"(?i)({_TOTAL}):?", label) and column.find_equal_rows(label).sum() == 1
        for column, label in labels
    )
    if is_grand_total and np.count_nonzero(~is_empty[last_index + 1 :]) <= _MAX_TRAILING_ROWS:
        return list(range(last_index + 1, len(is_empty)))
    return []
