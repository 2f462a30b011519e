"""Formats numbers, durations and fields for the summary, the command line and the report."""

from collections.abc import Mapping


def format_number(value: float) -> str:
    """Format ``value`` with four significant digits, or as an integer from 1e3 to 1e12."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def format_duration(seconds: float) -> str:
    """Format ``seconds`` as a duration: 75 as ``1:15``, and 3675 as ``1:01:15``."""
    minutes, remainder = divmod(round(seconds), 60)
    return (
        f"{minutes}:{remainder:02}"
        if minutes < 60
        else f"{minutes // 60}:{minutes % 60:02}:{remainder:02}"
    )


def format_count(number: int, noun: str) -> str:
    """Return ``number`` and ``noun``, which is plural unless ``number`` is 1."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_fields(fields: Mapping[str, str]) -> str:
    """Format ``fields`` as aligned columns of names and values."""
    width = max(map(len, fields)) + 2
    return "\n".join(f"{name:<{width}}{value}" for name, value in fields.items())
