from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evolution.core.budget import Budget, StopReason, parse_duration


@pytest.mark.parametrize(
    ("duration", "seconds"),
    [
        ("10m", 600),
        ("1h30m", 5400),
        (" 1.5 Hours ", 5400),
        ("2 min 5 s", 125),
        ("45", 45),
        (2.5, 2.5),
        (timedelta(days=1), 86400),
    ],
)
def test_durations_are_parsed(duration, seconds):
    assert parse_duration(duration) == seconds


@pytest.mark.parametrize("duration", ["", "ten", "5ms", "-3m", "1h30", 0, -1, float("nan"), True])
def test_invalid_duration_error_names_time_budget(duration):
    with pytest.raises((ValueError, TypeError), match="time_budget"):
        parse_duration(duration)


@given(st.lists(st.tuples(st.integers(1, 999), st.sampled_from("dhms")), min_size=1), st.booleans())
def test_duration_components_are_summed(parts, spaced):
    text = (" " * spaced).join(f"{count}{' ' * spaced}{unit}" for count, unit in parts)
    names = {"d": "days", "h": "hours", "m": "minutes", "s": "seconds"}
    total = sum((timedelta(**{names[unit]: count}) for count, unit in parts), timedelta())
    assert parse_duration(text) == total.total_seconds()


@given(st.text("019.dhmsine -+_٣") | st.floats() | st.sampled_from([10**400, "9" * 10**5 + "x"]))
def test_any_duration_is_positive_and_finite_or_raises(duration):
    try:
        outcome = parse_duration(duration)
    except ValueError as error:
        outcome = str(error)
    assert "time_budget" in outcome if isinstance(outcome, str) else 0 < outcome < float("inf")


def test_limits_are_totals_across_resumes():
    budget = Budget("1m", 5)
    assert budget.get_stop_reason(4) is None
    assert budget.get_stop_reason(5) is StopReason.TRIALS
    budget.add_elapsed(60)
    assert budget.get_stop_reason(4) is StopReason.TIME
