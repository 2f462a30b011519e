"""Currencies, units of measurement and durations in numeric columns."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evolution.data.inputs import Array
from evolution.data.strings import Strings, convert_to_mask, match_regex

DURATION = "duration"
_CURRENCY_CODES = (
    "USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|NZD|HKD|SGD|INR|KRW|BRL|MXN|ZAR|SEK|NOK|DKK|PLN|CZK|HUF|"
    "RON|RUB|UAH|TRY|ILS|AED|SAR|THB|IDR|MYR|PHP|VND|TWD|ARS|CLP|COP|EGP|NGN|KES|PKR|Rs\\.?|kr\\.?"
)
CURRENCY = rf"(?:[A-Z]{{0,2}}\p{{Sc}}|{_CURRENCY_CODES})"
# A digit may follow only m, as in m2. Elsewhere it indicates a code, such as 12A4.
# Explicit letter ranges compile many times faster than \pL.
_UNIT_FACTOR = r"(?:[kcm]?m[23]|[A-Za-z°\x{c0}-\x{4ff}\x{4e00}-\x{9fff}]+\.?)"
_QUANTITY = (
    rf"^(?P<sign>[-+(\x{{2212}}\x{{2013}}]?)(?P<prefix>{CURRENCY})? ?"
    r"(?P<number>[-+(\x{2212}\x{2013}]?[.,]?\d(?:[\d.,' \x{2019}]*\d)?(?:[eE][-+]?\d+)?[-)]?)"
    rf" ?(?P<suffix>{CURRENCY}|{_UNIT_FACTOR}(?:/{_UNIT_FACTOR})?)?(?P<end>\)?)$"
)
_DECIMAL = r"\d+(?:\.\d+)?"
_DURATION = (
    r"(?i)^(?P<sign>-)?P?"
    rf"(?:(?P<days>{_DECIMAL}) ?d(?:ays?)?,? ?)?T?"
    rf"(?:(?:(?P<hours>{_DECIMAL}) ?h(?:ours?|rs?)?,? ?)?"
    rf"(?:(?P<minutes>{_DECIMAL}) ?m(?:inutes?|ins?)?,? ?)?"
    rf"(?:(?P<seconds>{_DECIMAL}) ?s(?:econds?|ecs?)?)?"
    r"|(?P<clock_hours>\d+):(?P<clock_minutes>[0-5]\d)(?::(?P<clock_seconds>[0-5]\d(?:\.\d+)?))?"
    r" ?(?P<meridiem>[ap]m)?)$"
)


class Quantities(NamedTuple):
    """Strings split into ``numbers``, still unparsed, and ``units``, which is ``""`` for none."""

    numbers: Strings
    units: Strings


def split_units(values: Strings) -> Quantities:
    """Split the unit or currency off each of the trimmed ``values`` that has exactly one."""
    values = pc.utf8_normalize(values.cast(pa.string()), "NFKC")
    sign, prefix, number, suffix, end = pc.extract_regex(values, _QUANTITY).flatten()
    has_unit = pc.xor(pc.equal(prefix, ""), pc.equal(suffix, "")).fill_null(False)
    units = pc.binary_join_element_wise(prefix, suffix, "")
    singular_units = pc.replace_substring_regex(units, r"^([A-Z]?[a-z]{2,})s$", r"\1")
    return Quantities(
        pc.if_else(has_unit, pc.binary_join_element_wise(sign, number, end, ""), values),
        pc.if_else(has_unit, singular_units, ""),
    )


def infer_unit(values: Strings, counts: Array) -> str:
    """Return the unit of a column whose trimmed ``values`` occur ``counts`` times.

    The result is ``DURATION`` for clock times and mixed time units, the most frequent unit if it
    is a currency or most values have a unit, and ``""`` otherwise.
    """
    units = split_units(values).units
    has_unit, is_duration = (
        convert_to_mask(pc.not_equal(units, "")),
        ~np.isnan(parse_durations(values)),
    )
    if 2 * counts[is_duration].sum() > counts.sum():
        duration_units = pc.unique(units.filter(is_duration)).to_pylist()
        if len(duration_units) > 1 or duration_units == [""]:
            return DURATION
    if not has_unit.any():
        return ""
    encoded = pc.dictionary_encode(units.filter(has_unit))
    unit = encoded.dictionary[int(np.bincount(encoded.indices, counts[has_unit]).argmax())].as_py()
    return str(unit) if is_currency(unit) or 2 * counts[has_unit].sum() > counts.sum() else ""


def is_currency(unit: str) -> bool:
    """Return whether ``unit`` is a currency symbol or code."""
    return bool(match_regex(pa.array([unit]), f"^{CURRENCY}$")[0])


def parse_durations(values: Strings) -> Array:
    """Return ``values`` such as ``13:45`` or ``2h 50m`` in seconds, and NaN for other strings."""
    parts = pc.extract_regex(values.cast(pa.string()), _DURATION)

    def get_field(name: str) -> Any:
        return pc.struct_field(parts, name).fill_null("")

    def parse_field(name: str) -> Array:
        digits = pc.binary_join_element_wise("0", get_field(name), "")
        return np.asarray(digits.cast(pa.float64()).to_numpy(zero_copy_only=False))

    meridiem, clock_hours = pc.ascii_lower(get_field("meridiem")), parse_field("clock_hours")
    clock_hours = np.where(convert_to_mask(pc.equal(meridiem, "")), clock_hours, clock_hours % 12)
    clock_hours += 12 * convert_to_mask(pc.equal(meridiem, "pm"))
    hours = 24 * parse_field("days") + parse_field("hours") + clock_hours
    minutes = 60 * hours + parse_field("minutes") + parse_field("clock_minutes")
    seconds = 60 * minutes + parse_field("seconds") + parse_field("clock_seconds")
    seconds = np.where(convert_to_mask(pc.equal(get_field("sign"), "-")), -seconds, seconds)
    # Without the T, a leading P is a product code such as P12M, or ISO 8601 months.
    is_valid = convert_to_mask(parts.is_valid()) & match_regex(
        values, r"^-?(\d|P(\d+D$|(\d+D)?T\d))"
    )
    return np.where(is_valid, seconds, np.nan)
