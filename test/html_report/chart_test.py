import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evolution.html_report.chart import VIEW_BOX_SIZE, Series, build_chart


def plot_dots(points, **options):
    chart = build_chart("x", "y", [Series("", "dots", "main", points)], **options)
    paths = "".join(mark.path for mark in chart.marks)
    return chart, np.array(re.findall(r"M(-?\d+) (-?\d+)", paths), float).reshape(
        -1, 2
    ) / VIEW_BOX_SIZE


def test_point_aligns_with_the_ticks_of_its_values():
    chart, positions = plot_dots([(100, 0), (1000, 0.5), (100_000, 1)], x_scale="log")
    x_ticks, y_ticks = (
        {text: position for position, text in t} for t in (chart.x_ticks, chart.y_ticks)
    )
    assert positions[1] == pytest.approx([x_ticks["1k"], 1 - y_ticks["0.5"]], abs=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_only_outliers_in_the_worse_direction_are_omitted(sign):
    points = [(n, 1 + n / 100) for n in range(30)]
    assert plot_dots([*points, (30, -sign * 1e6)], sign=sign)[0].outlier_count == 1
    assert plot_dots([*points, (30, sign * 1e6)], sign=sign)[0].outlier_count == 0


@given(
    st.lists(st.tuples(st.integers(1, 10**9), st.floats(width=32)), max_size=5),
    st.sampled_from(["count", "log", "clock"]),
)
def test_any_values_fall_inside_the_chart(points, scale):
    chart, positions = plot_dots(points, x_scale=scale)
    assert ((positions >= 0) & (positions <= 1)).all()
    assert bool(len(positions)) == any(np.isfinite(y) for _, y in points)
    assert chart.y_ticks


def test_clock_ticks_of_one_late_point_start_near_it():
    chart, _ = plot_dots([(10**12, 0.5)], x_scale="clock")
    assert 1 <= len(chart.x_ticks) <= 3
