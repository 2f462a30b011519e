"""Argument validation. Each error names the parameter, the expected values and the actual one."""

import difflib
import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real

from evolution.core.errors import ParameterError, ParameterTypeError, format_parameter


def check_int(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    """Return the parameter ``name``'s ``value`` as an ``int``, if it is one in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ParameterTypeError(
            name, f"{format_parameter(name)} must be a whole number, got {value!r}."
        )
    check_float(name, value, low, high)
    return int(value)


def check_float(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """Return the parameter ``name``'s ``value`` as a ``float``, if it is finite in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ParameterTypeError(name, f"{format_parameter(name)} must be a number, got {value!r}.")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise ParameterError(name, f"{format_parameter(name)} must be finite, got {value!r}.")
    if not low <= number <= high:
        expected = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ParameterError(name, f"{format_parameter(name)} must be {expected}, got {value!r}.")
    return number


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raise ``ParameterError`` unless the parameter ``name``'s ``value`` is in ``choices``."""
    choices = list(choices)
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        names = list(map(str, choices))
        as_text = isinstance(value, str) and value in names
        hint = " Give it without quotes." if as_text else format_suggestion(str(value), names)
        raise ParameterError(
            name, f"{format_parameter(name)} must be one of {listed}, got {value!r}.{hint}"
        )


def check_keywords(
    owner: str,
    keywords: Iterable[str],
    known: Iterable[str],
    aliases: Mapping[str, str] | None = None,
) -> None:
    """Raise ``ParameterTypeError`` if one of ``keywords`` is not in ``known``.

    Args:
        owner: The name of the function or class, for the message.
        keywords: The names that the caller passed.
        known: The valid names.
        aliases: Suggestions for the names that other libraries use, which are not misspellings.
    """
    known = list(known)
    for name in keywords:
        if name not in known:
            alias = aliases.get(name) if aliases else None
            hint = f" Did you mean {alias!r}?" if alias else format_suggestion(name, known)
            raise ParameterTypeError(name, f"{owner} has no option {name!r}.{hint}")


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the entry of ``known`` closest to ``word``, or ``""``."""
    known = list(known)
    nearest = [other for other in known if other.lower() == word.lower()]
    nearest = nearest or difflib.get_close_matches(word, known, n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
