import pytest

import evolution as ev
from evolution import layers as L

PLAN = ev.lower(
    ev.FixedEdge.chain(
        L.Conv(4), ev.FixedEdge.parallel(L.Conv(4), L.Identity()), L.MaxPool(), L.Dense(2)
    ),
    (8, 8, 3),
)


@pytest.mark.parametrize(
    ("satisfied", "violated", "value"),
    [
        (ev.MaxParams(294), ev.MaxParams(293), 294),
        (ev.MaxFlops(32_512), ev.MaxFlops(32_511), 32_512),
        (ev.MaxDepth(3), ev.MaxDepth(2), 3),
        (ev.MaxCount(L.Conv, 2), ev.MaxCount(L.Conv, 1), 2),
        (ev.MaxCount("Conv2D", 2), ev.MaxCount("Conv2D", 1), 2),
        (ev.MinCount(L.MaxPool, 1), ev.MinCount(L.MaxPool, 2), 1),
        (ev.NeverFollows(L.Dense, L.Conv), ev.NeverFollows(L.MaxPool, L.Conv), 2),
        (ev.NeverFollows("Dense", "Conv2D"), ev.NeverFollows("Conv2D", "Conv2D"), 1),
    ],
)
def test_a_constraint_holds_up_to_its_limit_and_reports_the_value_beyond(
    satisfied, violated, value
):
    assert satisfied(PLAN) is None
    assert violated(PLAN).value == value
