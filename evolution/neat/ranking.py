"""The ranking of a generation, and validation of the values that overridden steps return."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evolution.neat.kernels import selection
from evolution.neat.kernels.genes import Floats, Ints


class Ranking(NamedTuple):
    """A scored generation. Higher is better, whatever the direction of the scores.

    Attributes:
        fitness: The signed score minus the size penalty, of shape (size,). It is -inf for NaN.
        order: The member indices, best first. Ties go to the smaller genome.
        merit: The selection weight of each member, from 0 to 1.
    """

    fitness: Floats  # (size,) with the size penalty, and -inf for NaN
    order: Ints  # (size,) members, best first; of equals, the smaller first
    merit: Floats  # (size,) from 0 to 1: the claim of each to offspring


class ValidatedRanking:
    """Remembers a ranking from ``Population.rank``, to skip validation while it is unmodified."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking, self._snapshot = ranking, (ranking.order.tobytes(), ranking.merit.tobytes())

    def is_unchanged(self, ranking: Ranking) -> bool:
        if ranking is not self._ranking:
            return False
        return self._snapshot == (ranking.order.tobytes(), ranking.merit.tobytes())


def check_ranking(ranking: Ranking, size: int) -> Ranking:
    """Return a validated copy of a user-supplied ``ranking`` of ``size`` members."""
    order, _ = check_integers("order", ranking.order, (size,), 0, size - 1)
    if len(np.unique(order)) != size:
        raise ValueError("A ranking's order must name each member once.")
    merit = np.array(ranking.merit, np.float64)
    if merit.shape != (size,) or not ((merit >= 0) & (merit <= 1)).all():
        raise ValueError(f"A ranking's merit must be {size} numbers from 0 to 1.")
    return Ranking(check_scores(ranking.fitness, size), order, merit)


def check_scores(scores: ArrayLike, size: int) -> Floats:
    """Return ``scores`` as a new float64 array of shape (size,), or raise an error."""
    array = np.asarray(scores)
    if array.dtype.kind not in "fiub":
        raise TypeError(f"Scores must be numbers, got {array.ravel()[:3].tolist()}.")
    if array.shape == (size, 1):  # As from a network with one output.
        array = array[:, 0]
    if array.shape != (size,):
        raise ValueError(f"There must be {size} scores, one per network, got shape {array.shape}.")
    return array.astype(np.float64)


def check_integers(
    name: str, values: ArrayLike, shape: tuple[int, ...], low: int, high: int
) -> tuple[Ints, int]:
    """Return ``values`` as int64 and their maximum, after checking ``shape`` and the range."""
    array = np.asarray(values)
    if array.shape != shape or array.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must be integers of the shape {shape}, got {array.dtype} {array.shape}."
        )
    array = array.astype(np.int64, order="C")
    lowest, highest = selection.find_min_max(array.ravel())
    if lowest < low or highest > high:
        raise ValueError(f"{name} must be between {low} and {high}, got {lowest} to {highest}.")
    return array, highest
