"""Read the weight, group and timestamp of each row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from evolution.core.errors import ParameterError, format_parameter
from evolution.data.encoder import Column, ColumnType, CsvDialect
from evolution.data.inputs import Array, convert_table, is_table, read_numbers
from evolution.data.normalization import normalize_string


def read_weights(values: Any, row_count: int, notation: CsvDialect) -> Array | None:
    """Parse the ``sample_weight`` argument to ``row_count`` non-negative floats."""
    if values is None:
        return None
    values = _check_vector("sample_weight", values, row_count)
    if hasattr(values, "iloc"):
        from evolution.data.parsing import read_column

        values = read_column(values, Column(str(values.name), ColumnType.NUMBER), notation)
    weights = read_numbers("sample_weight", values)
    if weights.min() < 0 or not weights.any():
        raise _make_error("sample_weight", "must have no negative weight, and not be all zero.")
    return weights.astype(float)


def read_groups(values: Any, row_count: int) -> Array | None:
    """Parse the ``groups`` argument to ``row_count`` group indices."""
    if values is None or values is False:
        return None
    import pandas as pd

    from evolution.data.strings import StringColumn

    texts, _, codes = StringColumn.from_series(
        pd.Series(_check_vector("groups", values, row_count))
    ).find_distinct()
    names, indices = np.unique(list(map(normalize_string, texts.to_pylist())), return_inverse=True)
    if not names[0]:
        raise _make_error("groups", f"is empty in row {indices[codes].argmin()}. Fill or drop it.")
    return np.asarray(indices[codes])


def read_order(
    values: Any, row_count: int, roles: Mapping[Any, str], notation: CsvDialect
) -> Array | None:
    """Parse the ``order`` argument to ``row_count`` numbers. ``roles`` may give its date format."""
    if values is None or values is False:
        return None
    if values is True:
        return np.arange(row_count)
    import pandas as pd

    from evolution.data.numbers import parse_candidates
    from evolution.data.parsing import read_column
    from evolution.data.strings import sample_strings
    from evolution.data.type_inference import infer_role

    cells = _check_vector("order", values, row_count)
    cells = cells if isinstance(cells, pd.Series) else pd.Series(cells)
    if cells.dtype.kind in "iu" and not cells.hasnans:
        return np.asarray(cells, np.int64)
    name = "order" if cells.name is None else str(cells.name)
    role = next((role for role in ColumnType if role.is_date and role == roles.get(name)), None)
    if role is None:
        inferred = infer_role(cells)
        role = ColumnType.DATE if inferred.is_date else ColumnType.NUMBER
        if (
            inferred is ColumnType.CATEGORY
            and np.isnan(parse_candidates(sample_strings(cells)[0]).either).any()
        ):
            raise _make_error(
                "order", f"needs dates or numbers, and {name!r} holds {cells.iloc[0]!r}."
            )
    times = read_column(cells, Column(name, role), notation)
    if np.isnan(times).any():
        raise _make_error("order", f"is empty in row {np.isnan(times).argmax()}. Fill or drop it.")
    return times


def _check_vector(name: str, values: Any, row_count: int) -> Any:
    """Return the argument ``name`` as a Series, list or array with ``row_count`` entries."""
    values = convert_table(values)
    if np.shape(values) not in [(row_count,), (row_count, 1)]:
        raise _make_error(
            name, f"must have one entry for each of {row_count:,} rows: {np.shape(values)}."
        )
    if is_table(values):
        return values.iloc[:, 0]
    if np.ndim(values) == 1 and (hasattr(values, "iloc") or isinstance(values, list | tuple)):
        return values
    return np.ravel(np.asarray(values))


def _make_error(name: str, predicate: str) -> ParameterError:
    """Create the error whose message is the parameter ``name`` followed by ``predicate``."""
    return ParameterError(name, f"{format_parameter(name)} {predicate}")
