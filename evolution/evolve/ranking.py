"""Sort keys and the Pareto front of trials."""

import math
from collections.abc import Iterable

from evolution.core.budget import Direction
from evolution.evolve.trial import Trial
from evolution.plan.constraints import MaxFlops, MaxParams

COSTS: dict[str, type[MaxParams | MaxFlops]] = {"params": MaxParams, "flops": MaxFlops}


def get_sort_key(
    score: float | None, loss: float | None, direction: Direction
) -> tuple[float, float]:
    """Return a key that is higher for a better ``score``. ``loss`` breaks the frequent ties."""
    return -math.inf if score is None else direction.sign * score, -(loss or 0.0)


def sort_best_first(trials: Iterable[Trial], direction: Direction) -> list[Trial]:
    return sorted(trials, key=lambda t: get_sort_key(t.score, t.loss, direction), reverse=True)


def compute_pareto_front(
    trials: Iterable[Trial], direction: Direction, cost: str = "params"
) -> list[Trial]:
    """Return the complete trials that are non-dominated in score and cost, by ascending cost."""
    complete = [
        (get_sort_key(t.score, t.loss, direction), t) for t in trials if t.score is not None
    ]
    complete.sort(key=lambda pair: pair[0], reverse=True)
    complete.sort(key=lambda pair: COSTS[cost].get_value(pair[1].plan))
    front, best_score = [], -math.inf
    for (score, _), trial in complete:
        if score > best_score:
            front.append(trial)
            best_score = score
    return front
