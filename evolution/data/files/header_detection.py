"""Locates the header and the footer among the rows of a CSV file or a worksheet."""

import itertools
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from evolution.core.errors import FormatError
from evolution.data.inputs import Array
from evolution.data.normalization import NA_VALUES, normalize_string
from evolution.data.numbers import is_number

Row = Sequence[str]

SCAN_ROWS = 100
MAX_COLUMNS = 20_000


class ReadOptions(NamedTuple):
    """``expected_names`` identify the header. ``keep_empty_rows`` is set for prediction input."""

    expected_names: Collection[str]
    keep_empty_rows: bool


class Header(NamedTuple):
    """The column names, if any, the index of the first data row, and the other rows above it."""

    names: list[str]
    body_start: int
    skipped_rows: Sequence[Row]


def is_comment(row: Row) -> bool:
    """Return whether ``row`` starts with ``"# "``."""
    return bool(row) and row[0].startswith("# ")


def find_header(head: Sequence[Row], options: ReadOptions) -> Header:
    """Find the header among the first rows of a table, ``head``.

    A row with all of ``options.expected_names`` is the header. Otherwise it is the fullest row
    of text above the first row with numbers. Rows that are at most half full are titles.
    """
    rows = [[cell.strip() for cell in row] for row in head]
    counts = [0 if is_comment(row) else sum(map(bool, row)) for row in rows]
    width = max(counts, default=0)
    if width == 0:
        raise FormatError("The file is empty.")
    if width > MAX_COLUMNS:
        raise FormatError(
            f"The table has {width:,} columns; the limit is {MAX_COLUMNS:,}. Use .npz."
        )
    counts = [width if _has_index(row, width) else n for row, n in zip(rows, counts, strict=True)]
    wide = [index for index, count in enumerate(counts) if 2 * count > width]
    first = wide[0]

    def has_numbers(index: int) -> bool:
        return any(map(is_number, rows[index]))

    below_titles = list(itertools.dropwhile(lambda i: has_numbers(i) and counts[i] < width, wide))
    text_rows = list(itertools.takewhile(lambda index: not has_numbers(index), below_titles))
    expected = set(map(normalize_string, options.expected_names))
    matches = (
        i for i, row in enumerate(rows) if expected and expected <= set(map(normalize_string, row))
    )
    if (match := next(matches, None)) is not None:
        index = match
    elif text_rows and len(text_rows) < len(below_titles):
        index = max(text_rows, key=counts.__getitem__)
    elif text_rows or _is_numeric_header(rows[first], [rows[index] for index in wide[1:]]):
        index = first
    elif first and is_comment(rows[first - 1]) and sum(map(bool, rows[first - 1])) == width > 1:
        index = first - 1  # np.savetxt writes the header as a comment.
        rows[index][0] = rows[index][0].removeprefix("# ")
    else:
        while options.keep_empty_rows and first and _is_sparse_row(rows[first - 1], rows[first]):
            first -= 1
        return Header([], first, head[:first])
    names = [" ".join(unicodedata.normalize("NFC", name).split()) for name in rows[index]]
    below = [rows[other] for other in wide if other > index + 1]
    has_units = index + 1 < len(rows) and _is_unit_row(rows[index + 1], names, below, expected)
    body_start = index + 2 if has_units else index + 1
    return Header(names, body_start, [*head[:index], *head[index + 1 : body_start]])


def count_footer_rows(tail: Sequence[Row], *, keep_empty_rows: bool) -> int:
    """Count the last rows of ``tail`` that are empty, or single texts below an empty row.

    With ``keep_empty_rows``, they are data unless one is short or has several words.
    """
    values = [[cell.strip() for cell in row if cell.strip()] for row in tail]
    is_multicolumn = any(len(cells) > 1 for cells in values)
    count = 0
    for offset, cells in enumerate(reversed(values), start=1):
        if not cells:
            count = offset
        elif len(cells) > 1 or is_number(cells[0]) or not is_multicolumn:
            break
    if not (keep_empty_rows and count):
        return count
    footer = list(zip(tail, values, strict=True))[-count:]
    width = max(map(len, tail))
    if any(cells and (len(row) < width or " " in cells[0]) for row, cells in footer):
        return count
    return len(list(itertools.takewhile(lambda row: not row, reversed(tail))))  # Blank lines.


def _has_index(row: Row, width: int) -> bool:
    """Return whether ``row`` names all ``width`` columns except a first column of row labels."""
    return len(row) == width > 1 and not row[0] and all(row[1:])


def _is_sparse_row(row: Row, data_row: Row) -> bool:
    """Return whether ``row`` has as many cells as ``data_row``, and so is not a title line."""
    return len(row) == len(data_row) and not is_comment(row)


def _is_unit_row(row: Row, names: Row, below: Sequence[Row], expected: set[str]) -> bool:
    """Return whether all values of ``row`` are text above numbers, one in an expected column."""
    columns = zip(names, row, *below, strict=False)
    values = [
        (name, cell, cells) for name, cell, *cells in columns if cell.lower() not in NA_VALUES
    ]
    return (
        len(names) > 1
        and any(not expected or normalize_string(name) in expected for name, _, _ in values)
        and all(_is_text_above_numbers(cell, cells) for _, cell, cells in values)
    )


def _is_text_above_numbers(cell: str, below: Sequence[str]) -> bool:
    """Return whether ``cell`` is not a number, and most cells ``below`` it are."""
    return not is_number(cell) and 2 * sum(map(is_number, below)) > len(below)


def _is_numeric_header(row: Row, below: list[Row]) -> bool:
    """Return whether ``row`` is a header despite its numbers: years, wavelengths or indices."""
    for cell, *cells in zip(row, *below, strict=False):
        if cell.lower() not in NA_VALUES and _is_text_above_numbers(cell, cells):
            return True
    predicates = _is_increasing, _is_evenly_spaced, _has_only_years
    return any(matches(row) and not any(map(matches, below[:1])) for matches in predicates)


def _compute_differences(row: Row) -> Array:
    """Return the differences between consecutive unsigned numbers in ``row``."""
    return np.diff([float(cell) for cell in row if cell.replace(".", "", 1).isdecimal()])


def _is_increasing(row: Row) -> bool:
    """Return whether ``row`` has at least five numbers, in strictly increasing order."""
    differences = _compute_differences(row)
    return len(differences) > 3 and bool((differences > 0).all())


def _is_evenly_spaced(row: Row) -> bool:
    """Return whether the numbers in ``row`` increase by a constant step, which is 1 for a pair."""
    differences = _compute_differences(row)
    step = differences[0] if len(differences) > 1 else 1
    return bool(len(differences) and step > 0 and np.allclose(differences, step))


def _has_only_years(row: Row) -> bool:
    """Return whether ``row`` has several numbers, all of them integers from 1800 to 2100."""
    numbers = [cell for cell in row if is_number(cell)]
    return len(numbers) > 1 and all(
        len(cell) == 4 and cell.isdecimal() and "1800" <= cell <= "2100" for cell in numbers
    )
