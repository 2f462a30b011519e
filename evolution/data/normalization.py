"""String normalization for categories, labels and column names, and missing-value markers."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from evolution.core.errors import ParameterError, format_parameter
from evolution.core.validation import format_suggestion

# Missing-value markers that programs write.
PROGRAM_NA_VALUES: tuple[str, ...] = (
    *("", "na", "n/a", "nan", "null", "<na>", "\\n"),
    *("#n/a", "#nv", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
)
# All missing-value markers, including those that people type and that can also be labels.
NA_VALUES = (
    *PROGRAM_NA_VALUES,
    *("?", "nat", "n.a.", "none", "nil", "missing", "unknown"),
    *(".", "..", "-", "--", "\N{EN DASH}", "\N{EM DASH}"),
)
_MAX_SYMBOL_LENGTH = 2
_NUMBER = re.compile(r"(?:\+|(-))?0*(\d+)(?:\.0*|(\.\d*[1-9])0*)?")


def normalize_string(value: Any, *, cased: bool = False, exact_digits: bool = False) -> str:
    """Return ``value`` as a string with collapsed whitespace. NaN becomes ``""``.

    Args:
        value: A category, label or column name of any type.
        cased: Whether to preserve letter case.
        exact_digits: Whether to preserve the leading and trailing zeros of a number.

    >>> [normalize_string(value) for value in (" New  York", "07", 7.0, float("nan"))]
    ['new york', '7', '7', '']
    """
    text = " ".join((str(value) if cased else str(value).casefold()).split())
    if not exact_digits and (number := _NUMBER.fullmatch(text)):
        return "".join(number.groups(""))
    return "" if text == "nan" else text


def list_case_variants(text: str) -> list[str]:
    """Return ``text`` in lower, upper, title and sentence case."""
    return [text.lower(), text.upper(), text.title(), text.capitalize()]


def is_case_significant(labels: Iterable[str]) -> bool:
    """Return whether ``labels`` that differ only in case may be symbols, such as mW and MW."""
    groups = defaultdict(set)
    for label in labels:
        groups[label.lower()].add(label)
    collisions = [label for group in groups.values() if len(group) > 1 for label in group]
    words = " ".join(collisions).split()
    has_irregular_case = any(word not in list_case_variants(word) for word in words)
    return has_irregular_case or 0 < max(map(len, collisions), default=0) <= _MAX_SYMBOL_LENGTH


def find_columns(names: Collection[Any], columns: Iterable[Any]) -> list[Any]:
    """Return for each of ``names`` its exact or unique normalized match in ``columns``, or None."""
    exact = {str(column): column for column in columns}
    if all(str(name) in exact for name in names):
        return [exact[str(name)] for name in names]
    groups = defaultdict(list)
    for column in exact.values():
        groups[normalize_string(column)].append(column)
    unique = {key: group[0] for key, group in groups.items() if len(group) == 1}
    return [exact.get(str(name), unique.get(normalize_string(name))) for name in names]


def require_column(option: str, name: Any, columns: Iterable[Any]) -> Any:
    """Return the match for ``name`` in ``columns``, or raise ``ParameterError`` for ``option``."""
    if (column := find_columns([name], columns)[0]) is None:
        names = list(map(str, columns))
        hint = format_suggestion(str(name), names) or f" It has {', '.join(names):.300}."
        raise ParameterError(
            option,
            f"{format_parameter(option)} names the column {name!r}, which the table lacks.{hint}",
        )
    return column
