"""Detection and parsing of dates. A parsed date is a number of days since 1970-01-01 UTC."""

import datetime
import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from evolution.core.errors import ParameterError
from evolution.data.encoder import YEAR, Column, ColumnType
from evolution.data.inputs import Array
from evolution.data.scaling import exceeds_resolution
from evolution.data.strings import Strings, match_regex, try_cast

_MONTH = (
    r"(?<![a-z])(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"(?:r?uary|ch|il|e|y|ust|t|(?:t?em|o)ber)?(?![a-z])"
)
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?(?!\d)|(?:19|20)\d\d-(?:0\d|1[0-2])$"
_YEAR_LAST = r"(\d\d?)([-/.])(\d\d?)\2(?:\d{4}|\d\d)(?![\d./-])"
_QUARTER_OR_WEEK = r"(?:19|20)\d\d[- ]?(?:q[1-4]|w[0-5]\d)$|q[1-4][- /]?(?:19|20)\d\d$"
_DATE = re.compile(
    rf"{_QUARTER_OR_WEEK}|{_YEAR_FIRST}|{_YEAR_LAST}"
    rf"|(?=.*\d\d)(?:\w+,? )?[\d\w]{{0,4}}[-/. ]*{_MONTH}"
)
_DAY_AND_MONTH = r"^\s*\d\d?[-/.]\d\d?[-/.]"
_DOTTED = r"^\s*\d\d?\."
_TWO_DIGIT_YEAR = (
    r"(?i)^(?P<head>(?:[a-z]+,? )?(?:\d\d?[-/.]\d\d?[-/.]"
    r"|\d\d?(?:[a-z]{2})?[-/. ]*[a-z]{3,}[-/., ]+"
    r"|[a-z]{3,}\.? \d\d?(?:[a-z]{2})?,? |[a-z]{3,}[-/]\d\d?[-/]))(?P<year>\d\d)(?P<tail>$|[ ,T].*)"
)
_MONTH_AND_YEAR = r"(?i)^([a-z]{3,})(?:[-/]| ?')(\d\d)$"
_MAX_FORMAT_GUESSES = 4
_MAX_FUTURE_YEARS = 10
_MIN_DAYS = (1000 - 1970) * YEAR  # pandas assigns the year 1 to a date without a year.
_SECONDS_PER_DAY = 86_400
# Spreadsheet serial dates count days from the end of 1899. Smaller numbers would be years.
_SERIAL = r"^([3-9]|[1-9]\d)\d{3}([.,]\d+)?$"
_SERIAL_OF_1970 = 25_569
_SERIAL_RANGE = 10_000, 55_000  # 1927 to 2050.
_UNIX_TIME = r"^\d{9,19}([.,]\d+)?$"
_UNIX_SECONDS_RANGE = 3e8, 4e9  # 1979 to 2096.
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
_COMPACT_MONTH = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])$"
_DATE_WORD = re.compile(r"\w*datum|(birth)?date(time)?|fecha|dob")
_TIME_WORD = re.compile(r"(unix)?time(stamp)?|ts|unix|epoch|utc|at")
_PREPOSITIONS = {"to", "at", "on", "by", "per", "since", "until"}


def looks_like_date(text: str) -> bool:
    """Return whether ``text`` starts with a date in a supported format."""
    return bool(_DATE.match(text.lower()))


def is_serial_date(numbers: Array) -> Array:
    """Return the mask of ``numbers`` in the usual range of spreadsheet serial dates."""
    return (numbers >= _SERIAL_RANGE[0]) & (numbers <= _SERIAL_RANGE[1])


def are_numeric_dates(name: Any, numbers: Array) -> bool:
    """Return whether the column ``name`` holds serial dates, YYYYMMDD, YYYYMM or Unix times."""
    if not (np.isfinite(numbers).all() and numbers.min() >= _SERIAL_RANGE[0]):
        return False
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())
    # In "sales to date", the preposition makes the date a qualifier of another noun.
    has_date_name = any(
        _DATE_WORD.fullmatch(word) and not (index > 1 and words[index - 1] in _PREPOSITIONS)
        for index, word in enumerate(words)
    )
    seconds = _convert_to_unix_seconds(numbers)
    if ((seconds >= _UNIX_SECONDS_RANGE[0]) & (seconds <= _UNIX_SECONDS_RANGE[1])).all():
        return has_date_name or any(map(_TIME_WORD.fullmatch, words)) or exceeds_resolution(seconds)
    if not has_date_name:
        return False
    digits = pa.array(numbers).cast(pa.string())
    is_compact = match_regex(digits, f"{_COMPACT_DATE}|{_COMPACT_MONTH}")
    return bool((is_compact | is_serial_date(numbers)).all())


def infer_date_order(name: str, values: Strings) -> ColumnType:
    """Return the day-month order of ``values``, or ``ColumnType.DATE`` if it is irrelevant.

    Raises:
        ValueError: If the column ``name`` has both orders, or no value determines the order.
    """
    texts = _convert_to_series(values.filter(match_regex(values, _DAY_AND_MONTH))).str.strip()
    if texts.empty:
        return ColumnType.DATE
    first, second = (
        texts.str.replace(r"^(\d+).(\d+).*", group, regex=True).astype("int8").to_numpy()
        for group in (r"\1", r"\2")
    )
    if first.max() > 12 and second.max() > 12:
        raise ValueError(
            f"The column {name!r} has both {texts.iloc[first.argmax()]!r}, with the day first, and "
            f"{texts.iloc[second.argmax()]!r}, with the month first. Write its dates in one order."
        )
    if second.max() > 12:
        return ColumnType.MONTH_FIRST
    if first.max() > 12 or texts.str.match(_DOTTED).all():  # Locales with dots have the day first.
        return ColumnType.DAY_FIRST
    if (first == second).all():
        return ColumnType.DATE
    raise ParameterError(
        "columns",
        f"In the column {name!r}, {texts.iloc[(first != second).argmax()]!r} may have the day or "
        f"the month first. Write dates as 2024-12-31, or give the column the role "
        f"'{ColumnType.DAY_FIRST}' or '{ColumnType.MONTH_FIRST}' for the search.",
    )


def has_dotted_dates(values: Strings) -> bool:
    """Return whether most of the ``values`` that start with a day and a month use dots."""
    is_dotted = match_regex(values.filter(match_regex(values, _DAY_AND_MONTH)), _DOTTED)
    return bool(2 * is_dotted.sum() > len(is_dotted))


def parse_dates(values: Strings, column: Column) -> Array:
    """Parse the trimmed ``values`` of ``column``. An invalid date, or order, becomes NaN."""
    if (timestamps := try_cast(values, pa.timestamp("us"))) is not None:  # The ISO 8601 fast path.
        return _convert_utc_to_days(timestamps)
    is_serial, is_unix = match_regex(values, _SERIAL), match_regex(values, _UNIX_TIME)
    is_unix &= ~match_regex(values, r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d[0-2]\d[0-5]\d([0-5]\d)?$")
    is_numeric, days = is_serial | is_unix, np.empty(len(values))
    numbers = try_cast(pc.replace_substring(values.filter(is_numeric), ",", "."), pa.float64())
    days[is_serial] = numbers[is_serial[is_numeric]] - _SERIAL_OF_1970
    days[is_unix] = _convert_to_unix_seconds(numbers[is_unix[is_numeric]]) / _SECONDS_PER_DAY
    days[~is_numeric] = _parse_calendar_dates(values.filter(~is_numeric), column)
    return days


def _parse_calendar_dates(values: Strings, column: Column) -> Array:
    """Parse ``values`` that have a year, a month and optionally a day and a time."""
    role = infer_date_order(column.name, values) if column.role is ColumnType.DATE else column.role
    if column.parser_version == 1:
        return _parse_in_order(_convert_to_series(values), role)
    _check_date_locale(values, column._replace(role=role))
    values = pc.replace_substring_regex(values.cast(pa.string()), _COMPACT_MONTH, r"\1-\2")
    if match_regex(values, f"(?i)^(?:{_QUARTER_OR_WEEK})").any():
        values = pa.array(map(_format_period_start, values.to_pylist()), pa.string())
    values = pc.replace_substring_regex(values, _MONTH_AND_YEAR, r"01-\1-\2")
    days = _parse_in_order(_convert_to_series(_expand_years(values, column.min_year)), role)
    return np.where(days < _MIN_DAYS, np.nan, days)


def _format_period_start(text: str) -> str:
    """Return the first day of the quarter or ISO week ``text``, and any other text unchanged."""
    if not re.match(_QUARTER_OR_WEEK, text.lower()):
        return text
    if text[0] in "Qq":
        return f"{text[-4:]}-{3 * int(text[1]) - 2:02}-01"
    if text[-2] in "Qq":
        return f"{text[:4]}-{3 * int(text[-1]) - 2:02}-01"
    with suppress(ValueError):  # An invalid week is reported as an invalid date.
        return datetime.date.fromisocalendar(int(text[:4]), int(text[-2:]), 1).isoformat()
    return text


def _check_date_locale(values: Strings, column: Column) -> None:
    """Raise unless dates with another separator than in training show the order of ``column``."""
    is_dotted = has_dotted_dates(values) if column.dotted_dates is None else column.dotted_dates
    foreign = values.filter(
        match_regex(values, _DAY_AND_MONTH) & (match_regex(values, _DOTTED) != is_dotted)
    )
    if infer_date_order(column.name, foreign) not in (column.role, ColumnType.DATE):
        raise ValueError(
            f"The column {column.name!r} has the role '{column.role}', and {foreign[0]} is in a "
            "format with the opposite order of day and month. Write dates as 2024-12-31."
        )


def _expand_years(values: Strings, min_year: int | None) -> Strings:
    """Replace the two-digit years in ``values`` by those in the century from ``min_year``."""
    head, year, tail = pc.extract_regex(values, _TWO_DIGIT_YEAR).flatten()
    if year.null_count == len(year):
        return values
    if min_year is None:
        min_year = _infer_min_year(year.drop_null().cast(pa.int64()).to_numpy())
    years = min_year + (year.fill_null("0").cast(pa.int64()).to_numpy() - min_year) % 100
    expanded = pc.binary_join_element_wise(head, pa.array(years).cast(pa.string()), tail, "")
    return pc.coalesce(expanded, values)


def _infer_min_year(short_years: Array) -> int:
    """Return the first year of the narrowest window for ``short_years`` that is not far ahead."""
    current_year = datetime.datetime.now(datetime.UTC).year
    # In this order, equal gaps resolve to the window that ends in the current year.
    years = np.unique(current_year - (current_year - short_years) % 100)
    start = int(years[np.diff(years, prepend=years[-1] - 100).argmax()])
    median_year = np.median(start + (short_years - start) % 100)
    return start - 100 if median_year > current_year + _MAX_FUTURE_YEARS else start


def compute_min_year(days: Array) -> int:
    """Return the first year of the 100-year window centered on the training dates ``days``."""
    first, last = (np.datetime64(0, "D") + np.floor([days.min(), days.max()]).astype(int)).astype(
        "datetime64[Y]"
    )
    return 1970 + int(first.astype(int) + last.astype(int) + 1) // 2 - 50


def _parse_in_order(texts: Any, role: ColumnType) -> Array:
    """Parse the Series ``texts`` in the order of ``role``. The opposite order becomes NaN."""
    is_day_first = role is ColumnType.DAY_FIRST
    is_year_first = texts.str.match(r"\d{4}").to_numpy(bool)
    days = np.empty(len(texts))
    days[is_year_first] = _parse_formats(texts[is_year_first], is_day_first=False)
    remaining = texts[~is_year_first]
    invalid_month = r"(?:1[3-9]|[23]\d)[-/.]\d"
    is_swapped = remaining.str.match(
        rf"\d\d?[-/.]{invalid_month}" if is_day_first else invalid_month
    )
    parsed = _parse_formats(remaining, is_day_first=is_day_first)
    days[~is_year_first] = np.where(is_swapped, np.nan, parsed)
    return days


def _parse_formats(texts: Any, *, is_day_first: bool) -> Array:
    """Parse the Series ``texts`` format by format, which is far faster than string by string."""
    days = np.full(len(texts), np.nan)
    for attempt in range(_MAX_FORMAT_GUESSES + 1):
        if (remaining := texts[np.isnan(days)]).empty:
            break
        with warnings.catch_warnings(action="ignore"):
            guess = guess_datetime_format(remaining.iloc[0], is_day_first)
            date_format = guess if guess and attempt < _MAX_FORMAT_GUESSES else "mixed"
            timestamps = pd.to_datetime(
                remaining, format=date_format, dayfirst=is_day_first, errors="coerce", utc=True
            )
        days[np.isnan(days)] = convert_to_days(timestamps)
        if date_format == "mixed":
            break
    return days


def convert_to_days(timestamps: Any) -> Array:
    """Return ``timestamps`` as days since 1970. Time zones are converted to UTC."""
    return _convert_utc_to_days(pd.DatetimeIndex(timestamps).to_numpy("datetime64[us]"))


def _convert_utc_to_days(timestamps: Array) -> Array:
    return np.asarray((timestamps - np.datetime64(0, "us")) / np.timedelta64(1, "D"))


def _convert_to_unix_seconds(numbers: Array) -> Array:
    """Convert Unix times ``numbers`` from s, ms, µs or ns to seconds, by their magnitude."""
    exponents = np.searchsorted([1e11, 1e14, 1e17], numbers)
    return np.asarray(numbers / 1000.0**exponents)


def _convert_to_series(values: Strings) -> Any:
    return pd.Series(values.to_pandas(), dtype="string")
