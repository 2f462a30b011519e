"""Parsing of numbers with any decimal separator, digit grouping, sign notation or unit."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evolution.core.errors import ParameterError, format_argument, format_file_argument
from evolution.data.inputs import Array
from evolution.data.strings import (
    SAMPLE_SIZE,
    StringColumn,
    Strings,
    convert_to_mask,
    is_typed,
    match_regex,
    sample_strings,
    try_cast,
)
from evolution.data.units import DURATION, is_currency, parse_durations, split_units

MAX_EXACT_INTEGER = 2.0**53  # Float64 represents every integer below this value.
MIN_VALID_FRACTION = 0.9
_MAX_SMALL_NUMERAL = 10_000
_CURRENCY_SYMBOL = r"[$€£¥₹]"
_TRUE, _FALSE = "true|wahr|vrai|verdadero|vero", "false|falsch|faux|falso"  # Excel's locales.
_REPLACEMENTS = [  # Each (pattern, replacement) yields a plain signed number.
    (rf"^([-+(]?){_CURRENCY_SYMBOL} ?| ?{_CURRENCY_SYMBOL}$", r"\1"),
    (r"^\((.+)\)$", r"-\1"),
    (r"^([\d.,]+)-$", r"-\1"),
    ("^[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    (f"(?i)^({_TRUE})$", "1"),
    (f"(?i)^({_FALSE})$", "0"),
]
_GROUP_SEPARATORS = " '\N{RIGHT SINGLE QUOTATION MARK}"
_OPPOSITE_MARK = {".": ",", ",": "."}
_MARK_BY_DELIMITER = {",": ".", ";": ","}
_APPROXIMATE_NUMBER = re.compile(
    rf"[-+(\u2212]?{_CURRENCY_SYMBOL}?[.,]?\d[\d.,' ]*([eE][-+]?\d+)?[%)]?"
)


class NumberCandidates(NamedTuple):
    """Strings parsed with a decimal ``point`` and with a decimal ``comma``. NaN marks a failure."""

    point: Array
    comma: Array

    @property
    def either(self) -> Array:
        """The ``point`` value where it parsed, and the ``comma`` value elsewhere."""
        return np.where(np.isnan(self.point), self.comma, self.point)

    @property
    def ambiguous(self) -> Array:
        """The mask of strings, such as 1,234, that parse to two different numbers."""
        return (self.point < self.comma) | (self.point > self.comma)

    @property
    def required_marks(self) -> set[str]:
        """The decimal separators without which some string does not parse."""
        is_point, is_comma = ~np.isnan(self.point), ~np.isnan(self.comma)
        masks = {".": is_point & ~is_comma, ",": is_comma & ~is_point}
        return {mark for mark, mask in masks.items() if mask.any()}


class DecimalSeparator(NamedTuple):
    """The decimal separator for a column's ambiguous cells.

    Attributes:
        symbol: ``"."``, ``","``, or ``""`` if it is unknown.
        is_explicit: Whether the user specified it.
        is_uncertain: Whether the file's delimiter suggests the opposite separator.
    """

    symbol: str = "."
    is_explicit: bool = False
    is_uncertain: bool = False


def is_number(cell: str) -> bool:
    """Return whether ``cell`` resembles a number, which distinguishes values from column names."""
    return _APPROXIMATE_NUMBER.fullmatch(cell) is not None


def is_code(values: Strings) -> bool:
    """Return whether ``values`` are digit strings with leading zeros or too many for float64."""
    return bool(
        match_regex(values, r"^(0+[1-9]\d*|\d{17,})$").any() and match_regex(values, r"^\d+$").all()
    )


def has_only_small_numerals(cells: Any) -> bool:
    """Return whether the string Series ``cells`` is short, with only plain numbers below 10,000.

    Such a column has no code, date or unit. This one check spares a wide table all the others.
    """
    return len(cells) <= SAMPLE_SIZE and parse_small_numerals(cells) is not None


def parse_small_numerals(cells: Any) -> Array | None:
    """Parse the string Series ``cells``, or return None unless all are numbers below 10,000."""
    texts = StringColumn.from_series(
        cells
    ).drop_unused_values()  # No regex here: Arrow compiles one on every call.
    numbers = try_cast(texts.values, pa.float64())
    if numbers is None or not (np.abs(numbers) < _MAX_SMALL_NUMERAL).all():
        return None
    has_leading_zero = (numbers[convert_to_mask(pc.starts_with(texts.values, "0"))] >= 1).any()
    return None if has_leading_zero else texts.expand_to_rows(numbers)


def _may_have_decimal_comma(cells: Any) -> bool:
    """Return whether ``cells`` is too long to scan, or has a comma or a number like 1.234.567."""
    if len(cells) > SAMPLE_SIZE:
        return True
    values = StringColumn.from_series(cells).drop_unused_values().values
    return try_cast(values, pa.float64()) is None and bool(match_regex(values, r",|\.\d+\.").any())


def infer_decimal_separators(frame: Any) -> dict[str, str]:
    """Return the decimal separator of each column of ``frame`` for which it is not ``"."``.

    In order of precedence: the ``decimal`` option, the column's cells, the other columns, and the
    file's delimiter. An unknown separator is ``""``.
    """
    delimiter = frame.attrs.get("separator", ",")
    if explicit_mark := frame.attrs.get("decimal"):
        return {str(name): explicit_mark for name in frame if explicit_mark != "."}
    column_marks: dict[str, set[str]] = {str(name): set() for name in frame}
    ambiguous_examples = {}
    string_columns = {str(name): cells for name, cells in frame.items() if not is_typed(cells)}
    if delimiter != ";" and not any(map(_may_have_decimal_comma, string_columns.values())):
        return {}
    for name, cells in string_columns.items():
        values, counts = sample_strings(cells)
        candidates = parse_quantities(values)
        if counts[~np.isnan(candidates.either)].sum() >= MIN_VALID_FRACTION * counts.sum():
            column_marks[name] = candidates.required_marks
            ambiguous_examples[name] = "".join(values.filter(candidates.ambiguous)[:1].to_pylist())
    table_marks = set[str]().union(*column_marks.values())

    def choose_mark(name: str) -> str:
        for marks in column_marks[name], table_marks:
            if len(marks) == 1:
                return min(marks)
        has_comma = "," in ambiguous_examples.get(name, "")
        return "." if delimiter == "," or (delimiter != ";" and not has_comma) else ""

    return {name: mark for name in column_marks if (mark := choose_mark(name)) != "."}


def get_decimal_separator(
    name: str, cells: Any, marks: Mapping[str, str], training_delimiter: str | None
) -> DecimalSeparator:
    """Return the decimal separator for ``cells``, given the ``marks`` of the training table."""
    if explicit_mark := cells.attrs.get("decimal"):
        return DecimalSeparator(explicit_mark, is_explicit=True)
    mark, delimiter = marks.get(name, "."), cells.attrs.get("separator", training_delimiter)
    conflicts = delimiter != training_delimiter and _MARK_BY_DELIMITER.get(delimiter, mark) != mark
    return DecimalSeparator(mark, is_uncertain=conflicts)


def parse_plain(values: Strings, decimal: DecimalSeparator) -> Array | None:
    """Parse ``values`` with one Arrow cast, or return None unless all are plain numerals."""
    if decimal.is_uncertain or not decimal.symbol:
        return None
    if decimal.symbol == ",":
        if convert_to_mask(pc.match_substring(values, ".")).any():
            return None
        values = pc.replace_substring(values, ",", ".")
    numbers: Array | None = try_cast(values, pa.float64())
    return numbers


def parse_numbers(name: str, values: Strings, decimal: DecimalSeparator, unit: str) -> Array:
    """Parse the trimmed ``values`` of the column ``name``. A non-numeric string becomes NaN.

    Raises:
        ValueError: If a value has a unit other than ``unit``, or ``decimal`` does not resolve it.
    """
    if (plain := parse_plain(values, decimal)) is not None:
        return plain
    if unit == DURATION:
        _check_clock_format(name, values)
        return np.where(match_regex(values, "^0$"), 0, parse_durations(values))
    candidates = parse_candidates(_remove_unit(name, values, unit))
    if decimal.is_explicit and _OPPOSITE_MARK[decimal.symbol] in candidates.required_marks:
        parsed = candidates.point if decimal.symbol == "." else candidates.comma
        is_invalid = np.isnan(parsed) & ~np.isnan(candidates.either)
        raise ParameterError(
            "decimal",
            f"The decimal mark was given as {decimal.symbol!r}, and the column {name!r} has "
            f"{values.filter(is_invalid)[0]}.",
        )
    marks = candidates.required_marks
    is_consistent = marks == {decimal.symbol} or not (marks or decimal.is_uncertain)
    is_resolved = decimal.is_explicit or (decimal.symbol and is_consistent)
    if candidates.ambiguous.any() and not is_resolved:
        raise ParameterError(
            "decimal",
            f"In the column {name!r}, {values.filter(candidates.ambiguous)[0]} could have decimals "
            f"or thousands. Name the decimal mark, with {format_file_argument('decimal')}.",
        )
    use_comma = candidates.ambiguous & (decimal.symbol == ",")
    return np.where(use_comma, candidates.comma, candidates.either)


def _remove_unit(name: str, values: Strings, unit: str) -> Strings:
    """Return ``values`` without ``unit``, or raise if the column ``name`` has a second unit."""
    # A match without capture groups is several times faster than split_units.
    literal = rf"(?:\Q{unit}\E)?"
    if match_regex(
        values, rf"^(?:{literal} ?[-+]?|[-+(]{literal})[\d.,]+(?: ?{literal}|[%)])$"
    ).all():
        return pc.utf8_trim_whitespace(pc.replace_substring(values, unit, "")) if unit else values
    numerals, cell_units = split_units(values)
    units = {unit, *pc.unique(cell_units).to_pylist()} - {""}
    if len(units) > 1:
        raise ParameterError(
            "columns",
            f"The column {name!r} has amounts in {' and '.join(sorted(units)):.80}, counting its "
            "training values. Convert them to one unit, or search with "
            f"{format_argument('columns', {name: 'category'})}.",
        )
    # A unit that the training set lacked may have any scale, so it stays and fails to parse.
    return numerals if unit or all(map(is_currency, units)) else values


def _check_clock_format(name: str, values: Strings) -> None:
    """Raise ``ValueError`` if ``values`` mix ``h:mm:ss`` with what is probably ``mm:ss``."""
    is_short = match_regex(values, r"^(2[5-9]|[3-5]\d):\d\d$")
    if is_short.any() and match_regex(values, r":\d\d:").any():
        raise ValueError(
            f"In the column {name!r}, {values.filter(is_short)[0]} may be h:mm or mm:ss. Write "
            "all of its durations as h:mm:ss."
        )


def parse_quantities(values: Strings) -> NumberCandidates:
    """Parse the trimmed ``values`` with both decimal separators, ignoring any unit."""
    may_have_units = try_cast(values, pa.float64()) is None and match_regex(values, r"\d").any()
    return parse_candidates(split_units(values).numbers if may_have_units else values)


def parse_candidates(values: Strings) -> NumberCandidates:
    """Parse the trimmed ``values`` with both decimal separators.

    Digit grouping, currency symbols, percent signs and accounting negatives are accepted.
    """
    if (point := try_cast(values, pa.float64())) is not None:
        comma = np.where(convert_to_mask(pc.match_substring(values, ".")), np.nan, point)
        is_grouped = match_regex(values, r"^[-+]?[1-9]\d{0,2}\.\d{3}$")
        comma[is_grouped] = np.rint(point[is_grouped] * 1000)
        return NumberCandidates(point, comma)
    values = pc.utf8_normalize(values, "NFKC")
    for pattern, replacement in _REPLACEMENTS:
        if match_regex(values, pattern).any():
            values = pc.replace_substring_regex(values, pattern, replacement)
    divisor = np.where(convert_to_mask(pc.ends_with(values, "%")), 100, 1)
    values = pc.utf8_rtrim(values, "% ")
    return NumberCandidates(
        _parse_grouped_digits(values, ".") / divisor, _parse_grouped_digits(values, ",") / divisor
    )


def _parse_grouped_digits(values: Strings, mark: str) -> Array:
    """Parse ``values`` with the decimal separator ``mark`` and Western or Indian digit groups."""
    group = f"[{_OPPOSITE_MARK[mark]}{_GROUP_SEPARATORS}]"
    integer = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}})"
    number = rf"(?i)^[-+]?(({integer}([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?|inf|infinity)$"
    is_valid, numbers = match_regex(values, number), np.full(len(values), np.nan)
    ungrouped = pc.replace_substring_regex(values.filter(is_valid), group, "")
    numbers[is_valid] = try_cast(pc.replace_substring(ungrouped, ",", "."), pa.float64())
    return numbers
