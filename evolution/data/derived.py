"""Columns that a table implies: the levels of its index, and the prefixes of its identifiers.

They are never features, but they may name an entity or a time, as ``p12_scan3.png`` does.
"""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from pandas.api.types import is_integer_dtype

from evolution.data.encoder import ColumnType
from evolution.data.inputs import MAX_MAGNITUDE, Array
from evolution.data.strings import is_typed

_PREFIX_LABEL = "prefix of "
_LAST_FIELD = r"[-_/][^-_/]*$"


def find_derived_roles(frame: Any, roles: Mapping[str, ColumnType]) -> dict[str, ColumnType]:
    """Return the role of each derived column of ``frame``, whose own columns have ``roles``."""
    derived: dict[str, ColumnType] = {}
    for name, level in _get_index_levels(frame).items():
        index = frame.index.get_level_values(level)
        if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex):
            derived[name] = ColumnType.DATE
        elif index.name is not None or not is_typed(index):  # Not the default row numbers.
            is_number = index.dtype.kind in "iuf" and (abs(index.dropna()) <= MAX_MAGNITUDE).all()
            derived[name] = ColumnType.NUMBER if is_number else ColumnType.ID
    for label in frame.columns:
        if roles[str(label)] is ColumnType.ID and not is_typed(frame[label]):
            derived[f"{_PREFIX_LABEL}{label}"] = ColumnType.ID
    return {name: role for name, role in derived.items() if name not in roles}


def read_derived_column(frame: Any, name: str, rows: Array) -> Any:
    """Return the derived column ``name`` at ``rows`` as a Series, or ``None`` if there is none."""
    if (level := _get_index_levels(frame).get(name)) is not None:
        index = frame.index.get_level_values(level)[rows]
        return pd.Series(index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index)
    for label in frame.columns:
        if name == f"{_PREFIX_LABEL}{label}":
            return frame[label].iloc[rows].astype("string").str.replace(_LAST_FIELD, "", regex=True)
    return None


def _get_index_levels(frame: Any) -> dict[str, int]:
    """Return the number of each level of the index of ``frame``, by its name."""
    names = frame.index.names
    if names == [None]:
        return {} if is_integer_dtype(frame.index) else {"the index": 0}
    return {f"index level {n}" if name is None else str(name): n for n, name in enumerate(names)}
