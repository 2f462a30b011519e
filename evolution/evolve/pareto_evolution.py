"""Evolves the Pareto front of score and cost, instead of a single best network."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from random import Random

from evolution.core.errors import ConstraintError, SpaceExhaustedError
from evolution.core.validation import check_choice
from evolution.encoding.mutations import MUTATIONS, Mutator
from evolution.evolve.acquisition import CandidateSelector
from evolution.evolve.breeder import check_mutations
from evolution.evolve.ranking import COSTS, compute_pareto_front
from evolution.evolve.study import Study
from evolution.evolve.trial import Candidate, Trial, TrialKind

_MAX_COST_RATIO = (
    64  # The front reaches down to this fraction of its largest network, and no further.
)
_NARROWING_PROBABILITY = 0.4
_CANDIDATE_COUNT = 60
_FINAL_TRIAL_COUNT = 5


@dataclass(frozen=True)
class ParetoEvolution:
    """A strategy whose population is the Pareto front of score against cost.

    Each trial samples a limit on the cost, and tries to improve on the best network within it.

    Args:
        cost: ``"params"`` or ``"flops"``.
        mutations: Maps each mutator to its sampling weight.

    Raises:
        ValueError: If ``cost`` is unknown.
    """

    cost: str = "params"
    mutations: Mapping[Mutator, float] = field(default_factory=lambda: MUTATIONS, repr=False)

    def __post_init__(self) -> None:
        check_choice("cost", self.cost, COSTS)
        check_mutations(self.mutations)

    def parents(self, study: Study) -> Sequence[Trial]:
        """Return the Pareto front, and the trials of ``study`` that await final training."""
        front = study.get_pareto_front(self.cost)
        waiting = self.select_final_trials(study) if front else []
        return [*{trial.number: trial for trial in (*front, *waiting)}.values()]

    def select_final_trials(self, study: Study) -> list[Trial]:
        """Return up to five trials, spread along the front, that await final training."""
        done = [*takewhile(lambda trial: trial.kind is TrialKind.FINAL, reversed(study.complete))]
        front = study.get_pareto_front(self.cost)
        if done:  # The front as it was before these joined it.
            front = compute_pareto_front(study.complete[: -len(done)], study.direction, self.cost)
        sizes = [math.log1p(COSTS[self.cost].get_value(trial.plan)) for trial in front]
        stride = (sizes[-1] - sizes[0]) / (_FINAL_TRIAL_COUNT - 1)
        nearest = {
            min(range(len(front)), key=lambda index: abs(sizes[index] - sizes[0] - n * stride))
            for n in range(_FINAL_TRIAL_COUNT)
        }
        finished = {trial.parent for trial in done}
        return [front[index] for index in sorted(nearest) if front[index].number not in finished]

    def propose(self, study: Study, rng: Random) -> Candidate:
        """Return a mutation of a trial on the front, or a narrowed copy of one."""
        if not (front := study.get_pareto_front(self.cost)):
            return study.breeder.child(study.start.genome, rng, self.mutations)
        costs = [max(1, COSTS[self.cost].get_value(trial.plan)) for trial in front]
        lowest, highest = max(costs[0] / 4, costs[-1] / _MAX_COST_RATIO), 2 * costs[-1]
        limit = math.exp(rng.uniform(math.log(lowest), math.log(highest)))
        within = sum(cost <= limit for cost in costs)
        breeder = study.breeder.with_constraint(COSTS[self.cost](limit))
        with suppress(ConstraintError, SpaceExhaustedError):
            if not within or (within < len(front) and rng.random() < _NARROWING_PROBABILITY):
                larger = front[within]
                narrowed = breeder.repair_genome(larger.genome, rng)
                if breeder.is_new(narrowed.plan):
                    record = f"shrink: to {limit:,.0f} {self.cost}"
                    return narrowed._replace(parent=larger.number, mutations=(record,))
            if within:
                parent = front[within - 1]
                selector = CandidateSelector(study, breeder, self.mutations, _CANDIDATE_COUNT, rng)
                selected = selector.select_by_surrogate(lambda: parent)
                return selected or breeder.child_of(parent, rng, self.mutations)
        return study.breeder.child_of(rng.choice(front), rng, self.mutations)
