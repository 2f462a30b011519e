"""Inference of column types."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from evolution.core.validation import check_choice
from evolution.data.dates import (
    are_numeric_dates,
    infer_date_order,
    is_serial_date,
    looks_like_date,
)
from evolution.data.encoder import ColumnType, CsvDialect
from evolution.data.inputs import Array
from evolution.data.normalization import find_columns, require_column
from evolution.data.numbers import (
    MAX_EXACT_INTEGER,
    MIN_VALID_FRACTION,
    has_only_small_numerals,
    is_code,
    parse_candidates,
    parse_quantities,
    parse_small_numerals,
)
from evolution.data.scaling import exceeds_resolution
from evolution.data.strings import (
    SAMPLE_SIZE,
    StringColumn,
    Strings,
    is_typed,
    match_regex,
    sample_strings,
)
from evolution.data.units import DURATION, infer_unit, parse_durations, split_units

_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)($|[\W_])|^(index|row|unnamed: 0|)$)|[a-z]I[Dd]$"
)
_MAX_ORDINAL_VALUES = 10


def choose_roles(frame: Any, columns: Mapping[Any, str]) -> dict[str, ColumnType]:
    """Return the type of each column of ``frame``: its entry in ``columns``, or else inferred."""
    roles = {}
    matched = find_columns(columns, frame.columns)
    for (name, role), column in zip(columns.items(), matched, strict=True):
        check_choice(f"The role of {name!r}", role, [member.value for member in ColumnType])
        roles[require_column("columns", name, frame.columns) if column is None else column] = (
            ColumnType(role)
        )
    return {
        str(name): _resolve_date_order(cells, roles.get(name) or infer_role(cells))
        for name, cells in frame.items()
    }


def convert_plain_numbers(frame: Any, columns: Mapping[Any, str], notation: CsvDialect) -> Any:
    """Return ``frame`` with floats for the text columns that can only be read as plain numbers.

    Every later step would parse them again, which dominates the time for a wide table.

    Args:
        frame: The features. It is not modified.
        columns: The explicit roles. Those columns are not converted.
        notation: The CSV dialect of ``frame``.
    """
    if len(frame) > SAMPLE_SIZE or not frame.columns.is_unique:
        return frame
    explicit_names, converted = set(find_columns(columns, frame.columns)), {}
    for name, cells in frame.items():
        is_text = not (is_typed(cells) or isinstance(cells.dtype, pd.CategoricalDtype))
        has_other_rules = name in explicit_names or str(name) in notation.marks or has_id_name(name)
        if is_text and not has_other_rules and (numbers := parse_small_numerals(cells)) is not None:
            converted[name] = numbers
    if not converted:
        return frame
    parts = [frame.drop(columns=list(converted)), pd.DataFrame(converted, frame.index)]
    result = pd.concat(parts, axis=1)[frame.columns]
    result.attrs = frame.attrs
    return result


def has_id_name(name: Any) -> bool:
    """Return whether the column name ``name`` denotes an identifier, as ``user_id`` does."""
    return bool(_ID_NAME.search(str(name)))


def infer_role(cells: Any) -> ColumnType:
    """Infer the type of the Series ``cells`` from its name and a sample of its values."""
    is_id = has_id_name(cells.name)
    if not is_typed(cells):
        return _infer_string_role(cells, is_id=is_id)
    if (is_missing := pd.isna(cells.array)).all():
        return ColumnType.IGNORE
    if cells.dtype.kind in "Mbm":
        return ColumnType.DATE if cells.dtype.kind == "M" else ColumnType.NUMBER
    values = np.asarray(cells.values[~is_missing])
    numbers, counts = np.unique(values[:: max(1, len(values) // SAMPLE_SIZE)], return_counts=True)
    is_too_long = cells.dtype.kind in "iu" and numbers.max() >= MAX_EXACT_INTEGER
    return _infer_numeric_role(cells.name, numbers, counts, is_id=is_id or is_too_long)


def _infer_string_role(cells: Any, *, is_id: bool) -> ColumnType:
    """Infer the type of a Series of strings. ``is_id`` is whether it has an identifier's name."""
    is_categorical = isinstance(cells.dtype, pd.CategoricalDtype)
    if not (is_id or is_categorical) and has_only_small_numerals(cells):
        return ColumnType.NUMBER
    values, counts = sample_strings(cells)
    if not len(counts):  # Different missing-value markers can still be informative.
        return (
            ColumnType.CATEGORY
            if len(StringColumn.from_series(cells).find_distinct()[0]) > 1
            else ColumnType.IGNORE
        )
    is_unique = len(counts) > max(
        MIN_VALID_FRACTION * counts.sum(), 0 if is_id else _MAX_ORDINAL_VALUES
    )
    may_be_numeric = not (is_categorical or is_code(values))
    numbers = parse_candidates(values).either if may_be_numeric else np.full(len(counts), np.nan)
    if not np.isnan(numbers).any():
        return _infer_numeric_role(cells.name, numbers, counts, is_id=is_id)
    is_date = np.array(list(map(looks_like_date, values.to_pylist())))
    has_dates = is_date.any() and _covers_nearly_all(is_date | is_serial_date(numbers), counts)
    if has_dates and not (is_id and is_unique):
        return ColumnType.DATE
    if may_be_numeric and not is_id and _are_quantities(values, counts):
        return ColumnType.NUMBER
    return ColumnType.ID if is_unique else ColumnType.CATEGORY


def _are_quantities(values: Strings, counts: Array) -> bool:
    """Return whether the distinct ``values`` are numbers with units, or numbers mixed with text.

    Mixed columns count as numeric, so that parsing reports the text and no feature is lost.
    """
    if not match_regex(values, r"\d").any():
        return False
    is_numeric = ~np.isnan(parse_quantities(values).either) | ~np.isnan(parse_durations(values))
    if is_numeric.all() and infer_unit(values, counts) == DURATION:
        return True
    if is_numeric.sum() <= _MAX_ORDINAL_VALUES:  # Values such as 1, 2 and "3+" are categories.
        return bool(is_numeric.all()) and len(pc.unique(split_units(values).units)) == 1
    # Alphanumeric codes, such as ticket numbers, can include all-digit values.
    is_alphanumeric = ~is_numeric & match_regex(values, "[A-Za-z]") & match_regex(values, r"\d")
    is_mostly_numeric = 2 * is_numeric.sum() > len(values)
    return bool(is_mostly_numeric) and _covers_nearly_all(~is_alphanumeric, counts)


def _infer_numeric_role(name: Any, numbers: Array, counts: Array, *, is_id: bool) -> ColumnType:
    """Infer the type of the column ``name``, whose distinct ``numbers`` occur ``counts`` times."""
    if not has_id_name(name) and are_numeric_dates(name, numbers):
        return ColumnType.DATE
    if (numbers != np.rint(numbers)).any():
        return ColumnType.NUMBER
    is_unique = len(counts) > MIN_VALID_FRACTION * counts.sum()
    if is_id:
        return ColumnType.ID if is_unique else ColumnType.CATEGORY
    # Serial numbers such as 5550000001 vary too little to be a float32 feature.
    return ColumnType.ID if is_unique and exceeds_resolution(numbers) else ColumnType.NUMBER


def _resolve_date_order(cells: Any, role: ColumnType) -> ColumnType:
    """Return ``role``, with ``ColumnType.DATE`` refined to the day-month order of ``cells``."""
    if role is not ColumnType.DATE or is_typed(cells):
        return role
    return infer_date_order(
        str(cells.name), StringColumn.from_series(cells).merge_duplicates().values
    )


def _covers_nearly_all(mask: Array, counts: Array) -> bool:
    return bool(counts[mask].sum() >= MIN_VALID_FRACTION * counts.sum())
