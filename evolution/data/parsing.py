"""Parsing of a table's columns to numbers, by the rules of each ``Column``."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evolution.core.errors import ParameterError, format_argument, format_parameter
from evolution.data.dates import convert_to_days, parse_dates
from evolution.data.encoder import Column, ColumnType, CsvDialect
from evolution.data.inputs import MAX_MAGNITUDE, Array, convert_sparse
from evolution.data.normalization import find_columns, normalize_string
from evolution.data.numbers import (
    DecimalSeparator,
    get_decimal_separator,
    has_only_small_numerals,
    parse_numbers,
    parse_plain,
)
from evolution.data.strings import (
    StringColumn,
    convert_to_mask,
    find_na_values,
    is_typed,
    map_columns,
    sample_strings,
    try_cast,
)
from evolution.data.units import infer_unit

_PERCENT_MARGIN = 2  # The factor by which a plain fraction may exceed the training percentages.
_MAX_SAMPLED_CATEGORIES = 8
_FORMAT_EXAMPLES = {
    ColumnType.NUMBER: "a number",
    ColumnType.DATE: "2024-12-31",
    ColumnType.DAY_FIRST: "31/12/2024",
    ColumnType.MONTH_FIRST: "12/31/2024",
}


def select_columns(name: str, x: Any, names: Sequence[str]) -> list[Any]:
    """Return the columns ``names`` of ``x`` as Series. An array must have exactly those columns.

    Raises:
        ValueError: If a column is missing or duplicated. The message calls the table ``name``.
    """
    if not isinstance(x, pd.DataFrame):
        if np.shape(x)[1:] != (len(names),):
            raise ParameterError(
                name,
                f"{format_parameter(name)} must be a table with the columns "
                f"{list(names)!s:.300}; its shape is {np.shape(x)}.",
            )
        x = pd.DataFrame(convert_sparse(x), columns=names)
    available = x.columns.tolist()
    matched = find_columns(names, available)
    if missing := [key for key, column in zip(names, matched, strict=True) if column is None]:
        raise ParameterError(
            name,
            f"{format_parameter(name)} lacks the columns {missing}. It has {available!s:.300}.",
        )
    check_table(name, len(x), [*filter(set(matched).__contains__, available)])
    return [x[column] for column in matched]


def check_table(name: str, row_count: int, columns: Sequence[Any]) -> None:
    """Raise ``ParameterError`` if the table ``name`` is empty or has duplicate ``columns``."""
    if not (row_count and len(columns)):
        raise ParameterError(
            name, f"{format_parameter(name)} has {row_count} rows and {len(columns)} columns."
        )
    if duplicates := [key for key, count in Counter(map(str, columns)).items() if count > 1]:
        raise ParameterError(
            name, f"{format_parameter(name)} has more than one column named {duplicates[0]!r}."
        )


def read_values(series: Sequence[Any], columns: Sequence[Column], notation: CsvDialect) -> Array:
    """Parse each of ``series`` by its entry in ``columns``, into a float32 matrix."""
    row_count = len(series[0])
    values = np.empty((len(columns), row_count), np.float32)

    def parse_column(index: int) -> None:
        values[index] = read_column(series[index], columns[index], notation)

    # Date parsing suppresses warnings, which is not thread-safe.
    date_indices = [index for index, column in enumerate(columns) if column.role.is_date]
    map_columns(parse_column, sorted(set(range(len(columns))) - set(date_indices)), row_count)
    for index in date_indices:
        parse_column(index)
    return np.ascontiguousarray(values.T)


def read_feature_matrix(
    series: Sequence[Any], roles: Sequence[ColumnType], notation: CsvDialect
) -> Array:
    """Return ``series`` as a matrix without a fitted encoder. Frequent categories are one-hot."""
    features = []
    for cells, role in zip(series, roles, strict=True):
        if role is ColumnType.CATEGORY:
            _, counts, codes = StringColumn.from_series(cells).find_distinct()
            features += [codes == code for code in np.argsort(-counts)[:_MAX_SAMPLED_CATEGORIES]]
        else:
            features.append(read_column(cells, Column(str(cells.name), role), notation))
    return np.stack(features, axis=1)


def read_column(cells: Any, column: Column, notation: CsvDialect) -> Array:
    """Parse the Series ``cells`` to numbers, days since 1970 or category indices.

    Missing numbers and dates become NaN.

    Raises:
        ValueError: If a cell is invalid or ambiguous under the rules of ``column``.
    """
    name, role = column.name, column.role
    if role is ColumnType.CATEGORY:
        texts = StringColumn.from_series(cells).merge_duplicates()
        return texts.expand_to_rows(
            np.array(column.get_category_indices(texts.values.to_pylist()), np.float32)
        )
    if role.is_date and cells.dtype.kind == "M":
        return convert_to_days(cells)
    if role is ColumnType.NUMBER and cells.dtype.kind == "m":
        cells = cells.dt.total_seconds()
    if role is ColumnType.NUMBER and cells.dtype.kind in "biuf":
        values = cells.to_numpy(float, na_value=np.nan)
    else:
        if cells.dtype.kind == "f":  # Missing values turn dates such as 20241231 into floats.
            cells = cells.map(normalize_string)
        decimal = get_decimal_separator(name, cells, notation.marks, notation.separator)
        values = _parse_strings(cells, column, decimal)
    for row in np.flatnonzero(np.abs(values) > MAX_MAGNITUDE):
        raise ParameterError(
            "columns",
            f"The column {name!r} has the role '{role}', and {str(cells.iloc[row])!r} in row "
            f"{cells.index[row]} does not fit that. Write it as {_FORMAT_EXAMPLES[role]}, empty "
            f"it, or search with {format_argument('columns', {name: 'category'})}.",
        )
    if role is ColumnType.NUMBER:
        _check_percent(cells, column, values)
    return np.asarray(values)


def infer_column_unit(cells: Any) -> str:
    """Return the unit of the Series ``cells``, or ``""`` if it has none."""
    if is_typed(cells) or has_only_small_numerals(cells):
        return ""
    values, counts = sample_strings(cells)
    return infer_unit(values, counts) if try_cast(values, pa.float64()) is None else ""


def find_percent_signs(cells: Any) -> Array:
    """Return the mask of the rows of the Series ``cells`` that contain ``%``."""
    if is_typed(cells):
        return np.zeros(len(cells), bool)
    texts = StringColumn.from_series(cells)
    return texts.expand_to_rows(convert_to_mask(pc.match_substring(texts.values, "%")))


def _check_percent(cells: Any, column: Column, values: Array) -> None:
    """Raise ``ValueError`` for ``values`` that a missing or added ``%`` likely scales by 100."""
    if column.percent and (is_large := np.abs(values) > _PERCENT_MARGIN * column.percent).any():
        is_invalid, usage, advice = is_large & ~find_percent_signs(cells), "with", "Add the sign"
    elif not column.percent and abs(column.fill) > 1:
        is_invalid, usage, advice = find_percent_signs(cells), "without", "Remove the sign"
    else:
        return
    for row in np.flatnonzero(is_invalid):
        raise ValueError(
            f"The column {column.name!r} was trained {usage} percent signs, and "
            f"{str(cells.iloc[row])!r} in row {cells.index[row]} would count as "
            f"{values[row]:{'.0%' if column.percent else 'g'}}. {advice}."
        )


def _parse_strings(cells: Any, column: Column, decimal: DecimalSeparator) -> Array:
    """Parse ``cells`` as the numbers or dates of ``column``. An invalid cell becomes infinity."""
    texts = StringColumn.from_series(cells).drop_unused_values()
    if (
        column.role is ColumnType.NUMBER
        and (plain := parse_plain(texts.values, decimal)) is not None
    ):
        return texts.expand_to_rows(plain)
    texts = texts.merge_duplicates() if texts.codes is None else texts
    values = pc.utf8_trim_whitespace(texts.values)
    is_present = ~find_na_values(values)
    values = values if is_present.all() else values.filter(pa.array(is_present))
    if column.role.is_date:
        parsed = parse_dates(values, column)
    else:
        unit = infer_column_unit(cells) if column.unit is None else column.unit
        parsed = parse_numbers(column.name, values, decimal, unit)
    result = np.full(len(is_present), np.nan)
    result[is_present] = np.where(np.isnan(parsed), np.inf, parsed)
    return texts.expand_to_rows(result)
