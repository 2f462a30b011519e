"""Estimates, from measured throughput, what network and batch size suit a budget."""

import math
from statistics import median
from typing import NamedTuple

from evolution.encoding.genes import get_value
from evolution.evolve.heuristic import estimate_step_cost
from evolution.evolve.trial import Candidate, TrainingBudget, Trial
from evolution.layer_search.config import ResolvedSearch
from evolution.plan.plan import Plan

FINAL_FRACTION = 0.75  # Of the time budget.
MIN_TRIAL_STEPS = 100
_MIN_FINAL_EPOCHS, _MAX_FINAL_EPOCHS = 3, 100
_MIN_EPOCHS_TO_WIDEN = 8
_COST_PER_SAMPLE_SEEN = 400  # A longer budget is best spent half on size, half on more training.
_PARAMS_PER_SAMPLE = 30
_UNTIMED_COST_PER_SAMPLE = 2e7, 3e8  # From small data sets to large ones.
_MIN_BATCH_SIZE = 32


class Resources(NamedTuple):
    """The workers of a search.

    Attributes:
        worker_count: The number of workers.
        colocated_count: How many of them give their cores to final training.
        uses_gpu: Whether they train on GPUs.
        speed: The step cost per second that a short benchmark predicts for one worker.
    """

    worker_count: int
    colocated_count: int
    uses_gpu: bool
    speed: float


def make_trial_budget(steps: int, seconds: float) -> TrainingBudget:
    """Return a budget that leaves half of ``seconds`` for steps, however long tracing takes."""
    return TrainingBudget(steps, seconds, seconds / 2 if math.isfinite(seconds) else 0.0)


class CostModel:
    """``seconds`` is the time budget, or ``None``. Costs are those of ``estimate_step_cost``."""

    def __init__(self, search: ResolvedSearch, seconds: float | None, resources: Resources) -> None:
        self._search, self._seconds, self._resources = search, seconds, resources
        self.sample_count = search.task.train.size
        self.batch_size = min(int(get_value(search.recipe.batch_size)), self.sample_count)
        self.epoch_steps = self.sample_count // self.batch_size
        self.max_trial_steps = max(MIN_TRIAL_STEPS, (5 if seconds else 1) * self.epoch_steps)
        self.max_final_steps = max(1000, _MAX_FINAL_EPOCHS * self.epoch_steps)

    def estimate_cost(self, plan: Plan) -> float:
        """Return the cost of one step of ``plan`` at the full batch size."""
        return estimate_step_cost(plan, self.batch_size)

    def measure_speed(self, trial: Trial | None = None) -> float:
        """Return one worker's cost per second in ``trial``, or else in the latest trials."""
        speeds = [
            estimate_step_cost(timed.plan, int(timed.hyperparameters["batch_size"]))
            / timed.step_seconds
            for timed in ([trial] if trial else self._search.study.complete[-5:])
            if timed.step_seconds
        ]
        return median(speeds) if speeds else self._resources.speed

    def estimate_step_seconds(self, trial: Trial) -> float:
        """Return the duration of one step of the network of ``trial`` at the full batch size."""
        return self.estimate_cost(trial.plan) / self.measure_speed(trial)

    def compute_target_cost(self, trial: Trial | None = None) -> float:
        """Return the step cost that makes the most of the budget, at the speed of ``trial``."""
        if not self._seconds:
            low, high = _UNTIMED_COST_PER_SAMPLE
            return self.batch_size * min(max(low, 2e4 * self.sample_count), high)
        work = self._compute_final_work(trial)
        steps = math.sqrt(work / _COST_PER_SAMPLE_SEEN) / self.batch_size
        return work / min(max(steps, _MIN_FINAL_EPOCHS * self.epoch_steps), self.max_final_steps)

    def suits_budget(self, plan: Plan, width_factor: float, trial: Trial | None = None) -> bool:
        """Return whether final training can afford ``plan``, at the speed of ``trial``.

        A ``width_factor`` above 1 also needs enough data, and time for several epochs.
        """
        cost = self.estimate_cost(plan)
        if cost > self.compute_target_cost(trial):
            return False
        if width_factor <= 1:
            return True
        if not self._seconds or plan.param_count > _PARAMS_PER_SAMPLE * self.sample_count:
            return False
        return self._compute_final_work(trial) / cost >= _MIN_EPOCHS_TO_WIDEN * self.epoch_steps

    def suits_first_trial(self, plan: Plan, width_factor: float) -> bool:
        """Return whether a search may begin with ``plan``. Only evidence justifies widening."""
        return width_factor <= 1 and self.suits_budget(plan, width_factor)

    def choose_final_batch_size(self, plan: Plan, trial: Trial) -> int:
        """Return the batch size for the final training of ``plan``, at the speed of ``trial``.

        On a CPU, a training that sees few samples learns more from more, smaller steps.
        """
        if not (self._seconds and self._search.has_default_batch_size) or self._resources.uses_gpu:
            return self.batch_size
        seen_count = self.batch_size * self._compute_final_work(trial) / self.estimate_cost(plan)
        return self.round_batch_size(plan, math.sqrt(seen_count) / 3)

    def round_batch_size(self, plan: Plan, batch_size: float) -> int:
        """Return a power of 2 near ``batch_size``, or larger if the optimizer would dominate."""
        fixed_cost = estimate_step_cost(plan, 0)
        batch_size = max(batch_size, fixed_cost / (estimate_step_cost(plan, 1) - fixed_cost))
        return int(min(self.batch_size, max(_MIN_BATCH_SIZE, 2 ** round(math.log2(batch_size)))))

    def set_batch_size(self, candidate: Candidate, batch_size: int) -> Candidate:
        """Return ``candidate`` with ``batch_size``, unless the user's recipe has one."""
        if not self._search.has_default_batch_size:
            return candidate
        hyperparameters = {**candidate.hyperparameters, "batch_size": batch_size}
        return candidate._replace(hyperparameters=hyperparameters)

    def _compute_final_work(self, trial: Trial | None) -> float:
        speedup = float(self._resources.colocated_count**0.85)
        return FINAL_FRACTION * (self._seconds or 0.0) * self.measure_speed(trial) * speedup
