"""The fitness of trials that inherit weights, whose scores mostly reflect their training time.

A mutation is compared with its control: the unmutated parent, trained for as many more steps.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from evolution.evolve.trial import (
    SELECTION_KINDS,
    Trial,
    TrialKind,
    TrialState,
)

NOISE_MARGIN = 0.02  # Losses that differ by a smaller fraction may differ by chance.
_MAX_TRAINING_GAIN = 0.01  # What one more trial's training is worth at the end of a run.


def compute_log_loss(trial: Trial) -> float:
    """Return the log of the validation loss of ``trial``, which is finite for a loss of 0 too."""
    return math.log(max(trial.loss or 0.0, 1e-12))


class LineageFitness(dict[int, float]):
    """Maps a trial's number to the summed gain of its lineage over the controls.

    A gain is a decrease of the log of the validation loss. A mutation has no entry until its
    control has ended. ``children`` maps a trial's number to its children that have ended, and
    must hold each trial before ``add_trial`` receives it.
    """

    def __init__(self, children: Mapping[int | None, Sequence[Trial]]) -> None:
        self._children = children
        self._quality: dict[int, float] = {}  # The negative log of the loss.
        self._control_quality: dict[int | None, float] = {}

    def add_trial(self, trial: Trial) -> None:
        """Update the fitness of ``trial`` and of every trial that depends on it."""
        if trial.loss is None or trial.state is not TrialState.COMPLETE:
            return
        self._quality[trial.number] = -compute_log_loss(trial)
        outdated = [trial]
        if trial.kind is TrialKind.CONTROL:
            outdated = self._get_scored_children(trial.parent)
            self._control_quality[trial.parent] = fmean(
                self._quality[child.number] for child in outdated if child.kind is TrialKind.CONTROL
            )
        while outdated:
            self._update_fitness(trial := outdated.pop())
            outdated += self._get_scored_children(trial.number)

    def _get_scored_children(self, parent: int | None) -> list[Trial]:
        return [child for child in self._children.get(parent, ()) if child.number in self._quality]

    def _update_fitness(self, trial: Trial) -> None:
        quality = self._quality[trial.number]
        if trial.mutations and trial.kind not in (
            TrialKind.CONTROL,
            TrialKind.PROMOTION,
            TrialKind.RESIZE,
        ):
            quality -= NOISE_MARGIN
        if trial.parent is None or trial.parent not in self or trial.kind in SELECTION_KINDS:
            self[trial.number] = quality
        elif (control := self._control_quality.get(trial.parent)) is None:
            self.pop(trial.number, None)
        else:
            # If further training overfits, the lineage falls behind its own ancestors.
            gain = min(_MAX_TRAINING_GAIN, control - self._quality[trial.parent] + NOISE_MARGIN)
            self[trial.number] = self[trial.parent] + gain + quality - control
