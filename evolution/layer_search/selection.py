"""The first phase of a search: it sizes the initial networks, and selects a family among them."""

import math
from collections.abc import Callable
from enum import Enum
from functools import cache, partial

from evolution.core.budget import Budget
from evolution.core.errors import ConstraintError, ShapeError
from evolution.encoding.one_of import OneOf
from evolution.evolve.evolve_strategy import AgingEvolution
from evolution.evolve.heuristic import estimate_step_cost
from evolution.evolve.sizing import resize_genome
from evolution.evolve.trial import Candidate, TrainingBudget, Trial, TrialKind
from evolution.layer_search.config import ResolvedSearch
from evolution.layer_search.cost_model import (
    MIN_TRIAL_STEPS,
    CostModel,
    Resources,
    make_trial_budget,
)
from evolution.layer_search.halving import Round, SuccessiveHalving, get_family
from evolution.plan.plan import Plan

_MAX_TIME_FRACTION, _SECONDS_PER_ROOT_SECOND = 0.35, 5.5
_FIRST_ROUND_FRACTION = 0.45
_MIN_TRIAL_SECONDS = 5.0
_MIN_PROBE_COUNT = 4
_PROBE_BATCH_SIZE = 64


class Wait(Enum):
    """No trial can begin until a running one ends."""

    FOR_ROUND = "for round"


class FamilySelection:
    """Schedules successive halving over the families of the space, and resizes the winner."""

    def __init__(
        self, search: ResolvedSearch, budget: Budget, resources: Resources, costs: CostModel
    ) -> None:
        self._study, self._budget, self._resources = search.study, budget, resources
        self._costs = costs
        space, start = search.study.space, search.study.start.genome
        assert isinstance(space, OneOf)
        assert isinstance(start, OneOf)
        self._space = space
        self._families = list(dict.fromkeys([start.chosen, *space.labels]))
        # The relative standard error of a mean loss is about 1 / sqrt(sample_count).
        noise_margin = 1 / math.sqrt(search.task.validation.size)
        self._halving = SuccessiveHalving(search.study, self._families, noise_margin)
        self._seconds = compute_selection_seconds(budget)
        if not search.study.trials:  # Loading the data may have taken much of the budget.
            self._seconds = min(self._seconds, 2 * _MAX_TIME_FRACTION * budget.seconds_left)
        self._deadline = self._seconds + min(
            (trial.ended - trial.seconds for trial in search.study.trials), default=budget.elapsed
        )
        self._get_probe = cache(self._make_probe)

    @property
    def default_family(self) -> str:
        return self._families[0]

    def schedule_trial(self, max_seconds: float) -> Candidate | Wait | None:
        """Return the next trial, of at most ``max_seconds``, or ``None`` at the end."""
        decision = self._select_next_trial()
        if isinstance(decision, Candidate) and decision.budget:
            steps, seconds, min_seconds = decision.budget
            budget = TrainingBudget(steps, min(seconds, max_seconds), min(min_seconds, max_seconds))
            return decision._replace(budget=budget)
        return decision

    def _select_next_trial(self) -> Candidate | Wait | None:
        kinds = {trial.kind for trial in (*self._study.trials, *self._study.running.values())}
        if any(trial.kind is TrialKind.RESIZE for trial in self._study.running.values()):
            return Wait.FOR_ROUND
        if kinds - {TrialKind.INITIAL, TrialKind.PROMOTION}:
            return None
        last_round = self._halving.get_last_round()
        families = [get_family(trial) for trial in last_round.trials if trial.score is not None]
        if len(set(families)) < len(families):  # The run began without a selection.
            return None
        if candidate := self._continue_round(last_round):
            return candidate
        return Wait.FOR_ROUND if last_round.is_running else self._begin_round(last_round)

    def get_leader(self) -> Trial | None:
        """Return the resized winner, or else the best trial of the last round that has one."""
        resized = [trial for trial in self._study.complete if trial.kind is TrialKind.RESIZE]
        last_round = self._halving.get_last_round()
        ranked = resized or self._halving.rank_trials(last_round.trials) or last_round.entrants
        return ranked[0] if ranked else None

    def _continue_round(self, last_round: Round) -> Candidate | None:
        """Return the next trial of ``last_round``, unless all have begun."""
        if last_round.number == 0:
            begun = {get_family(trial) for trial in last_round.attempts}
            is_late = bool(self._study.complete) and self._budget.elapsed > self._deadline
            if len(begun) >= self._probe_count or is_late:
                return None
            families = (family for family in self._families if family not in begun)
            return next(filter(None, map(self._get_probe, families)), None)
        if not last_round.waiting:
            return None
        # All trials of a round get the budget of its first, to compare fairly.
        candidate = last_round.waiting[0].to_candidate(TrialKind.PROMOTION)
        return candidate._replace(budget=last_round.trials[0].budget)

    def _begin_round(self, last_round: Round) -> Candidate | None:
        """Return the first trial of the next round or, with one survivor, its resizing."""
        if not (survivors := self._halving.select_survivors(last_round)):
            return None
        wave_count = math.ceil(len(survivors) / self._resources.worker_count)
        seconds = (self._deadline - self._budget.elapsed) / wave_count
        round_count = max(1, int(math.log2(len(survivors))))
        if seconds / round_count >= 2 * _MIN_TRIAL_SECONDS:  # Or else this round is the last.
            seconds /= round_count
        if len(survivors) == 1 or seconds < _MIN_TRIAL_SECONDS:
            return self._resize_winner(survivors[0])
        budget = self._make_budget(last_round.number + 1, seconds)
        return survivors[0].to_candidate(TrialKind.PROMOTION)._replace(budget=budget)

    def _resize_winner(self, winner: Trial) -> Candidate | None:
        """Return ``winner`` at the size that suits final training, if that is another one."""
        if not self._budget.seconds:
            return None
        is_affordable = partial(self._costs.suits_budget, trial=winner)
        resized = self._resize_family(get_family(winner), is_affordable)
        if not resized or resized.plan.fingerprint == winner.plan.fingerprint:
            return None
        description = f"resize: {winner.param_count:,} to {resized.plan.param_count:,} parameters"
        # At the batch size of final training, which then reuses the traced step.
        batch_size = self._costs.choose_final_batch_size(resized.plan, winner)
        return self._costs.set_batch_size(resized, batch_size)._replace(
            parent=winner.number,
            kind=TrialKind.RESIZE,
            mutations=(description,),
            budget=self._make_budget(0, self._probe_seconds),
        )

    def _make_probe(self, family: str) -> Candidate | None:
        """Return the first trial of ``family``, or ``None`` if it cannot meet the constraints."""
        seconds, batch_size = self._probe_seconds, self._costs.batch_size
        has_small_batches = bool(self._budget.seconds) and not self._resources.uses_gpu
        if has_small_batches:
            batch_size = min(batch_size, _PROBE_BATCH_SIZE)
        # About half of a first trial goes to tracing and validation.
        max_cost = self._resources.speed * seconds / 2 / MIN_TRIAL_STEPS

        def is_affordable(plan: Plan, width_factor: float) -> bool:
            if not self._costs.suits_first_trial(plan, width_factor):
                return False
            return estimate_step_cost(plan, batch_size) <= max_cost

        probe = self._resize_family(family, is_affordable)
        if family == self.default_family:
            probe = probe or self._study.start
        if probe is None:
            return None
        if has_small_batches:
            batch_size = self._costs.round_batch_size(probe.plan, batch_size)
        probe = self._costs.set_batch_size(probe, batch_size)
        return probe._replace(budget=self._make_budget(0, seconds))

    def _resize_family(
        self, family: str, is_affordable: Callable[[Plan, float], bool]
    ) -> Candidate | None:
        """Return the largest affordable network of ``family`` that meets the constraints."""
        genome, is_default = self._space.choose(family), family == self.default_family
        try:
            resized = resize_genome(
                genome, self._study.breeder, is_affordable, may_mutate=is_default
            )
        except ConstraintError, ShapeError:
            return None
        assert isinstance(resized.genome, OneOf)
        return resized if resized.genome.chosen == family else None

    def _make_budget(self, round_number: int, seconds: float) -> TrainingBudget:
        """Return a budget of ``seconds``, with a limit on steps that small data sets reach."""
        return make_trial_budget(self._costs.max_trial_steps * 2**round_number, seconds)

    @property
    def _probe_count(self) -> int:
        """The size of round 0. With a time limit, its last wave leaves no worker idle."""
        count, worker_count = len(self._families), self._resources.worker_count
        if self._budget.seconds and count > 2 * worker_count:
            count -= count % worker_count
        return min(count, count_affordable_probes(self._budget, self._resources))

    @property
    def _probe_seconds(self) -> float:
        wave_count = math.ceil(self._probe_count / self._resources.worker_count)
        return _FIRST_ROUND_FRACTION * self._seconds / wave_count


def compute_selection_seconds(budget: Budget) -> float:
    """Return the time for selection. It is a smaller fraction of a longer ``budget``."""
    seconds = budget.seconds or math.inf
    return min(_MAX_TIME_FRACTION * seconds, _SECONDS_PER_ROOT_SECOND * math.sqrt(seconds))


def count_affordable_probes(budget: Budget, resources: Resources) -> int:
    """Return how many families the first round of ``budget`` has time for."""
    seconds = _FIRST_ROUND_FRACTION * compute_selection_seconds(budget)
    wave_count = min(seconds / _MIN_TRIAL_SECONDS, 1000)
    return round(wave_count) * resources.worker_count


def has_family_selection(search: ResolvedSearch, budget: Budget, resources: Resources) -> bool:
    """Return whether ``search`` begins with a selection among families.

    Other strategies than aging evolution with controls, such as baselines, propose every trial.
    """
    study, strategy = search.study, search.study.strategy
    if not (isinstance(study.space, OneOf) and len(study.space.labels) > 1):
        return False
    if not (isinstance(strategy, AgingEvolution) and strategy.train_on and study.inherit):
        return False
    if search.recipe.trial_steps:  # Successive halving needs trials of different lengths.
        return False
    return budget.count != 1 and count_affordable_probes(budget, resources) >= _MIN_PROBE_COUNT
