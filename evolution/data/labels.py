"""Parsing of a table's target columns as labels or continuous values."""

from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow.compute as pc

from evolution.core.errors import ParameterError, format_argument
from evolution.data.encoder import Column, ColumnType, CsvDialect
from evolution.data.inputs import Array
from evolution.data.normalization import PROGRAM_NA_VALUES, is_case_significant, normalize_string
from evolution.data.numbers import (
    MAX_EXACT_INTEGER,
    MIN_VALID_FRACTION,
    is_code,
    parse_candidates,
    parse_quantities,
)
from evolution.data.parsing import read_column
from evolution.data.strings import (
    StringColumn,
    find_na_values,
    is_typed,
    match_regex,
    sample_strings,
)
from evolution.data.targets import MAX_DEFAULT_CLASS_COUNT, read_targets
from evolution.data.units import parse_durations

Merges = list[tuple[str, ...]]

_BOOLEAN = "(?i)^(true|false)$"
_PLAIN_NUMERAL = r"(?i)^([-+\x{2212}]?[\d.,]+(e[-+]?\d+)?|true|false)$"


def read_target_table(
    frame: Any, names: Any, notation: CsvDialect, task: str | None, *, as_written: bool
) -> tuple[Array, Merges]:
    """Return the targets in ``frame`` as an array, and the groups of merged label spellings.

    Args:
        frame: The target columns.
        names: Their names in ``notation``.
        notation: The CSV dialect of the training table.
        task: The specified task, or None.
        as_written: Whether every distinct string is a label, with no parsing or merging.

    Raises:
        ValueError: If a target is missing, invalid or ambiguous.
    """
    columns = [
        _read_target(str(name), cells, notation, task, as_written=as_written)
        for name, (_, cells) in zip(names, frame.items(), strict=True)
    ]
    if len(columns) == 1:
        return columns[0]
    for name, (values, _) in zip(names, columns, strict=True):
        if values.dtype.kind == "U":
            raise ValueError(
                f"Several targets must be numbers, or 0 and 1 for labels, and {name!r} holds "
                f"{str(values[0])!r}. Encode it so, or search for one target at a time."
            )
    return np.stack([values for values, _ in columns], axis=1), []


def _read_target(
    name: str, cells: Any, notation: CsvDialect, task: str | None, *, as_written: bool
) -> tuple[Array, Merges]:
    """Return the values of the target column ``name``, and the groups of merged spellings."""
    _check_complete(cells, cells.isna().to_numpy())
    if is_typed(cells) or not isinstance(cells.iloc[0], str):
        return read_targets(f"The target {name!r}", cells, len(cells)), []
    if not as_written and _is_numeric_target(cells, task):
        numbers = read_column(cells, Column(name, ColumnType.NUMBER), notation)
        _check_complete(cells, np.isnan(numbers))
        if match_regex(sample_strings(cells)[0], _BOOLEAN).all():
            return numbers.astype(bool), []
        # 12 and 12.0 are the same integer, since a spreadsheet does not distinguish them.
        are_integers = (np.abs(numbers) < MAX_EXACT_INTEGER).all() and (
            numbers == np.rint(numbers)
        ).all()
        return numbers.astype(np.int64) if are_integers else numbers, []
    values, counts, codes = StringColumn.from_series(cells).find_distinct()
    labels = pc.utf8_trim_whitespace(values).to_pylist()
    _check_complete(cells, np.array([not label for label in labels])[codes])
    if as_written:
        return np.array(labels)[codes], []
    _check_unambiguous(name, labels)
    spellings, keys = defaultdict(list), [" ".join(label.lower().split()) for label in labels]
    for index in np.argsort(-counts, kind="stable"):
        spellings[keys[index]].append(labels[index])
    merges = [tuple(dict.fromkeys(group)) for group in spellings.values() if len(set(group)) > 1]
    return np.array([spellings[key][0] for key in keys])[codes], merges


def _is_numeric_target(cells: Any, task: str | None) -> bool:
    """Return whether the strings in ``cells`` are to be parsed as numbers for ``task``."""
    if task in ("regression", "multilabel"):
        return True
    values, counts = sample_strings(cells)
    if not match_regex(values, rf"\d|{_BOOLEAN}").any() or is_code(values):
        return False
    numbers = parse_quantities(values).either
    if task is None and len(values) > min(MAX_DEFAULT_CLASS_COUNT, counts.sum() // 2):
        is_numeric = ~np.isnan(numbers) | ~np.isnan(parse_durations(values))
        if counts[is_numeric].sum() >= MIN_VALID_FRACTION * counts.sum():
            return True  # Parsing then reports any non-numeric cell.
    if "separator" not in cells.attrs:  # Unlike a file, a DataFrame could have had a numeric dtype.
        return False
    fractions = values.filter(numbers % 1 != 0).to_pylist() if task else []
    if len(set(map(normalize_string, fractions))) < len(fractions):  # 3.1 and 3.10 are two classes.
        return False
    # Labels such as (1), 10% and $5 would not survive conversion to numbers.
    labels = pc.utf8_trim_whitespace(StringColumn.from_series(cells).find_distinct()[0])
    labels = labels.filter(~find_na_values(labels))
    return bool(
        (match_regex(labels, _PLAIN_NUMERAL) & ~np.isnan(parse_candidates(labels).either)).all()
    )


def _check_unambiguous(name: str, labels: list[str]) -> None:
    """Raise ``ParameterError`` if ``labels`` may be missing values or case-sensitive symbols."""
    if markers := [label for label in labels if label.lower() in PROGRAM_NA_VALUES]:
        cause = f"{markers[0]!r}, which may be an empty cell"
    elif is_case_significant(labels):
        cause = "both letter cases"
    else:
        return
    raise ParameterError(
        "columns",
        f"The labels in {name!r} have {cause}. Correct those rows, or pass "
        f"{format_argument('columns', {name: 'category'})} to take each label as it is written.",
    )


def _check_complete(cells: Any, is_missing: Array) -> None:
    """Raise ``ValueError`` if the mask ``is_missing`` selects any row of the target ``cells``."""
    if is_missing.any():
        raise ValueError(
            f"The target {cells.name!r} is empty in {is_missing.sum():,} of its rows, first in row "
            f"{cells.index[is_missing.argmax()]}. Fill or drop them."
        )
