"""Evolution strategies: how a generation's scores update the search distribution."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from evolution.core.errors import ParameterError
from evolution.core.validation import check_float, check_int
from evolution.weights.data import Scores

TARGET_SUCCESS_RATE = 1 / 5  # The fraction of members that should outscore the mean.
ADAPTATION_RATE = 0.3


@dataclass(frozen=True, kw_only=True)
class Strategy(ABC):
    """The base class of strategies, which update the mean by a weighted sum of perturbations.

    A subclass implements ``shares``.

    Args:
        sigma: The initial and maximum scale of the noise. Lower it to fine-tune trained weights.
        learning_rate: The multiplier of the mean's update.
        anneal: The number of generations after which the maximum of ``sigma`` has halved. It
            decays with the inverse square root of the generation. ``None`` keeps it constant.

    Raises:
        ValueError: ``sigma``, ``learning_rate`` or ``anneal`` is not positive.
    """

    sigma: float = 1.0
    learning_rate: float = 1.0
    anneal: int | None = 2000

    def __post_init__(self) -> None:
        for name, value in ("sigma", self.sigma), ("learning_rate", self.learning_rate):
            if check_float(name, value) <= 0:
                raise ParameterError(name, f"{name} must be greater than 0, got {value!r}.")
        if self.anneal is not None:
            check_int("anneal", self.anneal, low=1)

    @abstractmethod
    def shares(self, scores: Scores) -> Scores:
        """Compute the members' utilities (recombination weights).

        Args:
            scores: One score per member; higher is better. A failed member has ``-inf``, and at
                least one score is finite.

        Returns:
            The coefficient of each member's perturbation in the mean's update.
        """

    def adapt_sigma(
        self, sigma: float, score_of_mean: float, scores: Scores, generation: int
    ) -> float:
        """Apply Rechenberg's one-fifth success rule.

        A tie counts as half a success, so neither a plateau nor noise shrinks ``sigma``. The
        maximum does not depend on the budget, so that a run can be extended.

        Args:
            sigma: The current scale of the noise.
            score_of_mean: The score of the unperturbed weights; higher is better.
            scores: The members' scores.
            generation: The index of the generation, from 0.

        Returns:
            The scale of the next generation's noise.
        """
        success_rate = np.mean(scores > score_of_mean) + np.mean(scores == score_of_mean) / 2
        adapted = sigma * np.exp(ADAPTATION_RATE * (success_rate - TARGET_SUCCESS_RATE))
        decay = 1 + 3 * generation / self.anneal if self.anneal else 1
        return float(min(adapted, self.sigma / decay**0.5))


@dataclass(frozen=True, kw_only=True)
class PBIL(Strategy):
    """Population-based incremental learning: moves the mean toward the best members' average.

    ``PBIL(elite=1, learning_rate=1)`` keeps the best member of each generation. See Baluja (1994),
    and Sebag and Ducoulombier (1998).

    Args:
        elite: The number of members that are averaged. The default is a quarter of the population.
        sigma: See ``Strategy``.
        learning_rate: The fraction of the distance to move, at most 1.
        anneal: See ``Strategy``.

    Raises:
        ValueError: An argument is not positive, or ``learning_rate`` exceeds 1.

    Example:
        >>> PBIL(elite=2).shares(np.array([3.0, 1.0, 4.0, 2.0])).tolist()
        [0.5, 0.0, 0.5, 0.0]
    """

    elite: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float("learning_rate", self.learning_rate, low=0, high=1)
        if self.elite is not None:
            check_int("elite", self.elite, low=1)

    def shares(self, scores: Scores) -> Scores:
        """Return equal utilities for the ``elite`` highest finite ``scores``, and 0 for others."""
        elite_count = self.elite or max(1, len(scores) // 4)
        check_int("elite", elite_count, low=1, high=len(scores) - 1)
        selected = np.argsort(-scores, kind="stable")[:elite_count]
        selected = selected[scores[selected] > -np.inf]
        utilities = np.zeros(len(scores))
        utilities[selected] = 1 / len(selected)
        return utilities


@dataclass(frozen=True, kw_only=True)
class ES(Strategy):
    """A natural evolution strategy with centered ranks as utilities (Salimans et al. 2017).

    Ranks make it invariant to the scale of the score, and robust to outliers.

    Args:
        sigma: See ``Strategy``.
        learning_rate: The multiplier of the mean's update.
        anneal: See ``Strategy``.

    Raises:
        ValueError: An argument is not positive.

    Example:
        >>> ES().shares(np.array([10.0, 1000.0])).tolist()
        [-0.5, 0.5]
    """

    learning_rate: float = 2.0

    def shares(self, scores: Scores) -> Scores:
        """Return the centered ranks of ``scores``. Ties rank equally, so a plateau gives 0."""
        sorted_scores = np.sort(scores)
        worse_counts = np.searchsorted(sorted_scores, scores, side="left")
        better_counts = len(scores) - np.searchsorted(sorted_scores, scores, side="right")
        return 2.0 * (worse_counts - better_counts) / len(scores) ** 2
