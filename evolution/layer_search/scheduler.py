"""Decides what trains next and for how long: family selection, evolution, then final training."""

import math
from functools import cached_property

from evolution.core.budget import Budget, StopReason
from evolution.core.errors import SpaceExhaustedError
from evolution.evolve.heuristic import ArchitectureHeuristic
from evolution.evolve.lineage_fitness import NOISE_MARGIN
from evolution.evolve.sizing import resize_genome
from evolution.evolve.trial import SELECTION_KINDS, Candidate, TrainingBudget, Trial, TrialKind
from evolution.layer_search.config import ResolvedSearch
from evolution.layer_search.cost_model import (
    FINAL_FRACTION,
    MIN_TRIAL_STEPS,
    CostModel,
    Resources,
    make_trial_budget,
)
from evolution.layer_search.halving import get_family
from evolution.layer_search.selection import FamilySelection, Wait, has_family_selection
from evolution.layer_search.serialization import SearchState
from evolution.plan.plan import Plan

_MIN_FINAL_FRACTION = 0.6  # Of the time budget, while the network is still growing.
_MAX_COST_RATIO, _MAX_GROWTH_RATIO = 1.4, 2.0  # Of a child, to the target and to its parent.
_FINAL_STEP_SLACK = 2
_SETUP_SECONDS = 2.0
_SLOW_STEP_COST = 2e10  # A core takes about a tenth of a second.
_SMALL_BATCH_SIZE, _SMALL_BATCH_STEPS = 64, 800
_MIN_EVOLUTION_TRIALS = 8  # Fewer cannot tell a gain from noise.
_TIMEOUT_FACTOR = 3  # For a trial that delays final training, as a multiple of the longest one.


class Scheduler:
    """Gives each candidate a training budget.

    It stores nothing, and derives all decisions from the study and the clock, so that a resumed
    run continues as an uninterrupted one would.
    """

    def __init__(
        self, search: ResolvedSearch, budget: Budget, state: SearchState, resources: Resources
    ) -> None:
        self._search, self._study, self._recipe = search, search.study, search.recipe
        self._budget, self._state, self._resources = budget, state, resources
        self._costs = costs = CostModel(search, budget.seconds, resources)
        # A longer budget goes half into longer trials, and half into more of them.
        self._trial_seconds = 0.45 * math.sqrt(budget.seconds or math.inf)
        self._study.population_size = self._choose_population_size()
        self._selection, self._has_default_family = None, True
        if has_family_selection(search, budget, resources):
            self._selection = FamilySelection(search, budget, resources, costs)
        elif search.record["is_default_space"]:
            self._study.start = resize_genome(
                self._study.space, self._study.breeder, costs.suits_first_trial, may_mutate=True
            )
        self.is_selecting = self._selection is not None

    @property
    def training_seconds_left(self) -> float:
        """The remaining time, less that of the last validation and the test."""
        if not (best_model := self._state.best_model):
            return self._budget.seconds_left
        task, trial = self._search.task, self._study.get_trial(best_model.trial)
        batch_size = trial.hyperparameters.get("batch_size", self._costs.batch_size)
        batch_count = (task.validation.size + task.test.size) / batch_size
        # Scoring a batch takes about a third as long as training on it.
        return self._budget.seconds_left - 1 - batch_count * best_model.step_seconds / 3

    @property
    def has_converged(self) -> bool:
        """Whether the validation score is perfect, so that no further gain could be measured."""
        best_model = self._state.best_model
        return best_model is not None and best_model.score == self._perfect_score

    @property
    def records_final_trials(self) -> bool:
        """Whether final trainings are trials, which they are if they may join a Pareto front.

        Otherwise the trials of a run do not depend on where it was stopped and extended.
        """
        return hasattr(self._study.strategy, "select_final_trials")

    def schedule_trial(self) -> Candidate | StopReason | Wait:
        """Return the next trial with its budget, or the reason to begin none."""
        study = self._study
        if len(study.trials) + len(study.running) >= (self._budget.count or math.inf):
            return StopReason.TRIALS
        if study.complete and self.training_seconds_left <= 0:
            return StopReason.TIME
        if self._selection and self.is_selecting:
            if decision := self._selection.schedule_trial(self.training_seconds_left):
                return decision
            self.is_selecting = False
            self._eliminate_losers()
        self._update_heuristic()
        if reason := self._check_stop():
            return reason
        try:
            return self._allocate_trial(study.propose_candidate())
        except SpaceExhaustedError:
            return StopReason.EXHAUSTED

    def is_overdue(self, running_seconds: float) -> bool:
        """Return whether trials that began ``running_seconds`` ago delay final training."""
        study = self._study
        if not study.complete or self._compute_search_seconds_left() > 0:
            return False
        budgets = (trial.budget.seconds for trial in study.running.values() if trial.budget)
        longest_seconds = max(trial.seconds for trial in study.complete)
        if self.is_selecting:  # Each round is longer than the last.
            longest_seconds = max([longest_seconds, *budgets])
        return running_seconds > _TIMEOUT_FACTOR * longest_seconds

    def select_final_trials(self) -> list[Trial]:
        """Return the trials whose networks get final training, in order."""
        study, strategy = self._study, self._study.strategy
        if self.is_selecting:  # A limit has cut it short. A larger one resumes it.
            self._eliminate_losers()
        if not self._recipe.finish:
            return []
        if hasattr(strategy, "select_final_trials"):
            return list(strategy.select_final_trials(study))
        # Only a time limit can make the network that scores best now a poor one to train on.
        if self._budget.seconds and hasattr(strategy, "select_final_trial"):
            self._update_heuristic()
            return [strategy.select_final_trial(study)]
        return [study.best]

    def schedule_final_training(self, trial: Trial, round_count: int) -> Candidate | None:
        """Return the continuation of ``trial``, with its share of time for ``round_count`` rounds.

        The result is ``None`` if too little time is left.
        """
        if (seconds := self.training_seconds_left) < _SETUP_SECONDS:
            return None
        costs = self._costs
        batch_size = costs.choose_final_batch_size(trial.plan, trial)
        steps = costs.max_final_steps * (costs.batch_size // batch_size)
        if self._budget.seconds:  # It takes any time that was too short for more trials.
            steps = round(_FINAL_STEP_SLACK * steps)
        if not self._budget.seconds or self.has_converged:  # About as long as the search.
            trial_count = 0 if self.records_final_trials else len(self._study.trials)
            steps = min(steps, self._count_trial_steps(trial.plan, None) * max(5, trial_count))
        budget = TrainingBudget(steps, seconds / round_count)
        candidate = trial.to_candidate(TrialKind.FINAL)._replace(budget=budget)
        return self._costs.set_batch_size(candidate, batch_size)

    @cached_property
    def _perfect_score(self) -> float:
        task = self._search.task
        if task.contract.classes is None:
            return math.nan
        return task.compute_score(
            task.validation, task.contract.to_one_hot(task.validation.targets)
        )

    def _eliminate_losers(self) -> None:
        """Leave the winner of the selection as the only member of the population."""
        assert self._selection
        if winner := self._selection.get_leader():
            self._has_default_family = get_family(winner) == self._selection.default_family
            numbers = {
                trial.number for trial in self._study.trials if trial.kind in SELECTION_KINDS
            }
            self._study.eliminated = numbers - {winner.number}

    def _check_stop(self) -> StopReason | None:
        """Return why evolution ends. However short the time, a search returns a model."""
        study = self._study
        if not (study.complete and self._budget.seconds):
            return None
        seeks_one_model = self._recipe.finish and not self.records_final_trials
        if seeks_one_model and self.has_converged and len(study.complete) >= _MIN_EVOLUTION_TRIALS:
            return StopReason.CONVERGED
        min_seconds = study.complete[-1].seconds / 2
        if study.eliminated and len(study.trials) + len(study.running) <= len(study.eliminated) + 1:
            min_seconds = self._estimate_min_evolution_seconds()
        return StopReason.TIME if self._compute_search_seconds_left() <= min_seconds else None

    def _estimate_min_evolution_seconds(self) -> float:
        """Return the least time in which evolving the selection's winner could show a gain."""
        winner = self._study.strategy.parents(self._study)[-1]
        step_seconds = self._costs.estimate_step_seconds(winner)
        wave_count = math.ceil(_MIN_EVOLUTION_TRIALS / self._resources.worker_count)
        return wave_count * (_SETUP_SECONDS + MIN_TRIAL_STEPS * step_seconds)

    def _allocate_trial(self, candidate: Candidate) -> Candidate:
        """Return ``candidate`` with a budget. Siblings get the same steps, to compare fairly."""
        seconds = self.training_seconds_left
        if self._recipe.trial_steps:
            return candidate._replace(budget=TrainingBudget(self._recipe.trial_steps, seconds))
        parent = None
        if self._study.inherit and candidate.parent is not None:
            parent = self._study.get_trial(candidate.parent)
        batch_size = self._choose_trial_batch_size(candidate.plan, parent)
        steps = self._count_trial_steps(candidate.plan, parent)
        steps *= self._costs.batch_size // batch_size
        budget = make_trial_budget(steps, min(seconds, self._trial_seconds))
        return self._costs.set_batch_size(candidate._replace(budget=budget), batch_size)

    def _choose_trial_batch_size(self, plan: Plan, parent: Trial | None) -> int:
        """Return a small batch size for a new, slow network, which learns far more from one."""
        search, batch_size = self._search, self._costs.batch_size
        is_adaptive = search.has_default_batch_size and self._study.inherit and not search.start
        if not (is_adaptive and self._budget.seconds) or self._resources.uses_gpu:
            return batch_size
        is_slow = self._costs.estimate_cost(parent.plan if parent else plan) >= _SLOW_STEP_COST
        is_new = parent is None or parent.steps < _SMALL_BATCH_STEPS
        return min(batch_size, _SMALL_BATCH_SIZE) if is_slow and is_new else batch_size

    def _count_trial_steps(self, plan: Plan, parent: Trial | None) -> int:
        """Return the steps of a trial at the full batch size. Only a very slow child gets fewer."""
        costs = self._costs
        max_cost = _MAX_COST_RATIO * self._compute_target_cost()
        work = costs.max_trial_steps * max_cost
        if self._budget.seconds:
            seconds = max(self._trial_seconds - _SETUP_SECONDS, self._trial_seconds / 2)
            work = seconds * costs.measure_speed(parent)
        parent_cost = costs.estimate_cost(parent.plan if parent else plan)
        cost = max(min(max_cost, _MAX_GROWTH_RATIO * parent_cost), costs.estimate_cost(plan))
        return min(costs.max_trial_steps, math.ceil(work / cost))

    def _compute_search_seconds_left(self) -> float:
        """Return the time that is left for trials once final training has its share."""
        best_model, completion = self._state.best_model, self._state.completion
        if not (best_model and self._recipe.finish and self._budget.seconds):
            return self.training_seconds_left
        trial = self._study.get_trial(best_model.trial)
        if trial.number in self._study.eliminated:  # It is smaller than what trains on.
            trial = self._study.complete[-1]
        step_seconds = self._costs.estimate_step_seconds(trial)
        needed_seconds = self._costs.max_final_steps * step_seconds + _SETUP_SECONDS
        fraction = _MIN_FINAL_FRACTION if self._is_network_growing() else FINAL_FRACTION
        new_seconds = self._budget.seconds - (completion.elapsed_seconds if completion else 0)
        return self.training_seconds_left - min(needed_seconds, fraction * new_seconds)

    def _is_network_growing(self) -> bool:
        """Return whether the lineage is still approaching a network that suits the budget."""
        study = self._study
        if not (study.inherit and study.heuristic):
            return True
        recent = study.complete[-2 * study.population_size :]
        plans = [trial.plan for trial in recent if trial.kind is TrialKind.CONTROL]
        if not plans:
            return not study.eliminated  # A selection has sized its winner already.
        return study.heuristic(plans[-1]) > study.heuristic(plans[0]) + 2 * NOISE_MARGIN

    def _choose_population_size(self) -> int:
        trial_count = float(self._budget.count or math.inf)
        if seconds := self._budget.seconds:
            worker_seconds = (1 - _MIN_FINAL_FRACTION) * seconds * self._resources.worker_count
            trial_count = min(trial_count, worker_seconds / self._trial_seconds)
        return min(max(5, round(math.sqrt(trial_count))), 50)

    def _compute_target_cost(self) -> float:
        """Return the step cost to aim for. With no time limit, it covers the first network."""
        target_cost = self._costs.compute_target_cost()
        if self._budget.seconds:
            return target_cost
        first = self._study.complete[0] if self._study.complete else self._study.start
        return max(target_cost, 1.5 * self._costs.estimate_cost(first.plan))

    def _update_heuristic(self) -> None:
        """Give the study a heuristic for the budget. Its advice on structure suits one family."""
        costs = self._costs
        self._study.heuristic = ArchitectureHeuristic(
            target_cost=self._compute_target_cost(),
            batch_size=costs.batch_size,
            sample_count=costs.batch_size * costs.epoch_steps,
            cost_only=not self._has_default_family,
        )
