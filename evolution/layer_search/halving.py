"""Successive halving (Jamieson and Talwalkar 2016) over the families of a search space.

The families are the options of the ``OneOf`` at the root of the space. Each trains briefly in round
0, and the better half of each round continues from its weights.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from evolution.core.errors import WorkerLostError
from evolution.encoding.one_of import OneOf
from evolution.evolve.lineage_fitness import compute_log_loss
from evolution.evolve.study import Study
from evolution.evolve.trial import Trial, TrialKind, TrialState

_MAX_LOSS_RATIO = 1.6
_PROJECTED_DOUBLINGS = 2.0  # Of the training steps, over which the last slope is expected to hold.
_PROTECTED_COUNT = 2


class Round(NamedTuple):
    """The ``trials`` of round ``number`` that have begun, and the ``entrants`` that reached it."""

    number: int
    trials: list[Trial]
    entrants: list[Trial]

    @property
    def is_running(self) -> bool:
        return any(trial.state is TrialState.RUNNING for trial in self.trials)

    @property
    def attempts(self) -> list[Trial]:
        """The ``trials``, except for each family's first if it lost its worker and is retried."""
        counts = Counter(map(get_family, self.trials))
        return [
            trial
            for trial in self.trials
            if counts[get_family(trial)] > 1
            or not (trial.error or "").startswith(WorkerLostError.__name__)
        ]

    @property
    def waiting(self) -> list[Trial]:
        """The entrants whose continuation has not begun."""
        continued = {trial.parent for trial in self.attempts}
        return [trial for trial in self.entrants if trial.number not in continued]


def get_family(trial: Trial) -> str:
    """Return the label of the option that ``trial`` has chosen at the root of its genome."""
    assert isinstance(trial.genome, OneOf)
    return trial.genome.chosen


class SuccessiveHalving:
    """Derives the state of the rounds from the trials of ``study``.

    Log losses that differ by less than ``noise_margin`` count as equal, and the earlier of
    ``families`` then wins.
    """

    def __init__(self, study: Study, families: Sequence[str], noise_margin: float) -> None:
        self._study, self._families, self._noise_margin = study, families, noise_margin

    def get_last_round(self) -> Round:
        """Return the latest round in which a trial has begun."""
        trials = *self._study.trials, *self._study.running.values()
        current = Round(0, [trial for trial in trials if trial.kind is TrialKind.INITIAL], [])
        promotions = [trial for trial in trials if trial.kind is TrialKind.PROMOTION]
        while True:
            numbers = {trial.number for trial in current.trials}
            if not (children := [trial for trial in promotions if trial.parent in numbers]):
                return current
            current = Round(current.number + 1, children, self.select_survivors(current))

    def select_survivors(self, last_round: Round) -> list[Trial]:
        """Return the better half of the trials of ``last_round``, best first.

        The best families often start slowly, so the first two in the order survive beside the
        leader unless they fall far behind after round 0. The first then wins at once if it leads.
        """
        ranked = self.rank_trials(last_round.trials)
        if not ranked or (last_round.number and get_family(ranked[0]) == self._families[0]):
            return ranked[:1]
        if len(ranked) <= 2 or (last_round.number > 1 and len(ranked) <= _PROTECTED_COUNT + 1):
            return ranked[:1]
        protected = self._families[:_PROTECTED_COUNT]
        leader, *others = ranked
        kept = [trial for trial in others if get_family(trial) in protected]
        unprotected = [trial for trial in others if get_family(trial) not in protected]
        count = max(len(ranked) // 2, 1 + len(kept))
        if 2 < count < len(ranked) - 1:
            count += count % 2  # Two workers would take as long for an odd count.
        kept += unprotected[: count - 1 - len(kept)]
        if last_round.number:
            limit = self._project_log_loss(leader) + math.log(_MAX_LOSS_RATIO)
            kept = [trial for trial in kept if self._project_log_loss(trial) <= limit]
        return self.rank_trials([leader, *kept])

    def rank_trials(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return the complete ones of ``trials``, ordered by their projected loss."""
        complete = [trial for trial in trials if trial.state is TrialState.COMPLETE]
        return sorted(complete, key=self._project_log_loss)

    def _project_log_loss(self, trial: Trial) -> float:
        """Return the log loss of ``trial``, extrapolated by its slope, plus its order's penalty."""
        log_loss = compute_log_loss(trial)
        if trial.parent is not None:
            parent = self._study.get_trial(trial.parent)
            doublings = max(1.0, math.log2(max(1, trial.steps) / max(1, parent.steps)))
            slope = max(0.0, compute_log_loss(parent) - log_loss) / doublings
            log_loss -= _PROJECTED_DOUBLINGS * slope
        position = self._families.index(get_family(trial))
        return log_loss + self._noise_margin * position / (position + 1) * 2
