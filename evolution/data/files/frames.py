"""Builds a DataFrame from parsed cells, without totals, repeated headers and empty columns."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evolution.core.errors import FormatError
from evolution.data.files.header_detection import Header, Row
from evolution.data.files.totals import find_total_rows
from evolution.data.inputs import Array
from evolution.data.strings import StringColumn, Strings, map_columns


class RawTable(NamedTuple):
    """The header of a table, the string columns below it, and its footer rows."""

    header: Header
    columns: list[Strings]
    footer_rows: Sequence[Row]


def transpose_rows(rows: Sequence[Row]) -> list[Strings]:
    """Convert ``rows`` to Arrow columns, padding short rows with empty strings."""
    columns = itertools.zip_longest(*rows, fillvalue="")
    return [pa.chunked_array([cells], pa.string()) for cells in columns]


def build_frame(table: RawTable, *, keep_empty_rows: bool) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return ``table`` as a DataFrame of normalized strings, and the text of its skipped rows."""
    names = table.header.names
    row_count = max(map(len, table.columns), default=0)
    columns: list[StringColumn] = map_columns(_normalize_strings, table.columns, row_count)
    is_empty = _match_rows([""] * len(columns), columns) if columns else np.ones(0, bool)
    if is_empty.all():
        raise FormatError("The table has no data rows.")
    keep = ~is_empty | keep_empty_rows
    if len(names) > 1:  # Concatenated files repeat the header.
        keep &= ~_match_rows(names, columns)
    named_columns = _name_columns(names, columns)
    columns = list(named_columns.values())
    total_indices = find_total_rows(columns, is_empty)
    keep[total_indices] = False
    total_rows = [[column.get_cell(index) for column in columns] for index in total_indices]
    if not keep.all():
        named_columns = {name: column.filter_rows(keep) for name, column in named_columns.items()}
    frame = pd.DataFrame(
        {name: column.to_pandas() for name, column in named_columns.items()},
        index=pd.RangeIndex(1, keep.sum() + 1),  # Error messages number a file's rows from 1.
        copy=False,
    )
    skipped_rows = [*table.header.skipped_rows, *total_rows, *table.footer_rows]
    texts = (", ".join(filter(None, map(str.strip, row))) for row in skipped_rows)
    return frame, tuple(filter(None, texts))


def _name_columns(names: list[str], columns: list[StringColumn]) -> dict[str, StringColumn]:
    """Map unique names to ``columns``, omitting those that have neither a name nor a value."""
    pairs = [
        (name, column)
        for name, column in zip(names + [""] * len(columns), columns, strict=False)
        if name or not column.find_equal_rows("").all()
    ]
    pairs = [
        (name or (f"Unnamed: {index}" if names else f"column {index + 1}"), column)  # As in pandas.
        for index, (name, column) in enumerate(pairs)
    ]
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise FormatError(f"{count} columns are named {name!r}. Column names must be unique.")
    return dict(pairs)


def _normalize_strings(cells: Strings) -> StringColumn:
    """Trim ``cells``, normalize them to NFC, and unwrap the ``="007"`` notation."""
    values, codes = StringColumn.from_arrow(cells)
    if pc.all(pc.string_is_ascii(values), min_count=0).as_py():
        values = pc.ascii_trim_whitespace(values)
    else:
        values = pc.utf8_trim_whitespace(values)
        composed = [unicodedata.normalize("NFC", text) for text in values.to_pylist()]
        values = pc.replace_substring(pa.array(composed), "\N{NO-BREAK SPACE}", " ")
    if pc.any(pc.starts_with(values, '="')).as_py():  # Exports use it to keep leading zeros.
        values = pc.replace_substring_regex(values, '^="(.*)"$', r"\1")
    return StringColumn(values, codes)


def _match_rows(row: Row, columns: list[StringColumn]) -> Array:
    """Return a mask of the rows in ``columns`` that equal ``row``."""
    mask = columns[0].find_equal_rows(row[0])
    for cell, column in zip(row[1:], columns[1:], strict=False):
        if mask.any():
            mask &= column.find_equal_rows(cell)
    return mask
