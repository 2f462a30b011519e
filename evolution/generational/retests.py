"""Scores the best solution of a noisy fitness on episodes that did not select it.

The maximum of many noisy scores is optimistically biased, so it is never compared with the target
or reported.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from evolution.core.budget import Direction
from evolution.core.random import derive_seed

_CONFIRMATION_MULTIPLE = 5  # Episodes that confirm a target, as a multiple of `retest_count`.
_STANDARD_ERROR_MARGIN = 2.0


class Retester(Protocol):
    """An evolver that can evaluate its best solution on given episodes."""

    @property
    def seed(self) -> int:
        """The run's seed."""

    @property
    def retest_count(self) -> int:
        """The number of episodes that measure a score."""

    def retest_best(self, seeds: Sequence[int]) -> NDArray[np.float64] | None:
        """Return the best solution's score for each of ``seeds``, or ``None`` if it is exact."""

    def set_best_score(self, score: float) -> None:
        """Replace the score that other solutions must exceed to become the best."""


class Confirmation(NamedTuple):
    """Whether the best solution reached the target on new episodes, and its mean score there."""

    passed: bool
    score: float


def confirm_target(
    retester: Retester, generation: int, target: float, direction: Direction
) -> Confirmation | None:
    """Test whether the best solution's expected score reaches ``target``.

    The mean of new episodes must reach it by two standard errors. Further episodes then measure the
    reported score, which must reach it too. Returns ``None`` if the score is exact.
    """
    sign, count = direction.sign, retester.retest_count
    seeds = _derive_seeds(retester, generation, "confirm", _CONFIRMATION_MULTIPLE * count)
    if (scores := retester.retest_best(seeds[:count])) is None:
        return None
    if not sign * scores.mean() >= sign * target:  # Most failures need no further episodes.
        return Confirmation(False, float(scores.mean()))
    scores = np.append(scores, np.asarray(retester.retest_best(seeds[count:])))
    # Subtracting first makes the test exact when every score equals the target.
    surplus = sign * (scores - target)
    deviation = surplus.std(ddof=1) if np.isfinite(surplus).all() else 0.0
    if surplus.mean() >= _STANDARD_ERROR_MARGIN * deviation / math.sqrt(len(scores)):
        # With as many episodes as the test above, this rarely fails, so it adds little bias.
        report_seeds = _derive_seeds(retester, generation, "report", len(seeds))
        score = float(np.asarray(retester.retest_best(report_seeds)).mean())
        if sign * score >= sign * target:
            return Confirmation(True, score)
    return Confirmation(False, float(scores.mean()))


def measure_final_score(retester: Retester, generation: int) -> float | None:
    """Return the best solution's mean score on new episodes, or ``None`` if its score is exact."""
    seeds = _derive_seeds(retester, generation, "report", retester.retest_count)
    scores = retester.retest_best(seeds)
    return None if scores is None else float(scores.mean())


def _derive_seeds(retester: Retester, generation: int, purpose: str, count: int) -> list[int]:
    return [derive_seed(retester.seed, generation, purpose, index) for index in range(count)]
