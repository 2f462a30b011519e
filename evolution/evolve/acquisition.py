"""Samples many children, and selects the one with the best acquisition value before training."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random

from evolution.encoding.mutations import Mutator
from evolution.evolve.breeder import Breeder
from evolution.evolve.lineage_fitness import NOISE_MARGIN
from evolution.evolve.study import Study
from evolution.evolve.trial import Candidate, Trial, TrialState

MIN_SURROGATE_TRIALS = 6
_MAX_SURROGATE_TRIALS = 200  # Fitting takes time with their cube.
_ROUNDS = 3
_BEAM_WIDTH = 4
_MAX_DISTANCE = 3
_WIDTH_FACTORS = 0.35, 0.5, 0.7, 0.85, 1.25, 1.5, 2
_BEAM_SEARCH_FRACTION = 0.75  # Of the children, while the heuristic has room to improve.

Acquisition = Callable[[Sequence[Candidate]], Sequence[float]]


@dataclass(frozen=True)
class CandidateSelector:
    """Samples about ``candidate_count`` children for each one that it returns."""

    study: Study
    breeder: Breeder
    mutations: Mapping[Mutator, float]
    candidate_count: int
    rng: Random

    def select_by_surrogate(self, select_parent: Callable[[], Trial]) -> Candidate | None:
        """Return the child with the best upper confidence bound, if there are enough scores."""
        study = self.study
        if study.inherit or len(study.complete) < MIN_SURROGATE_TRIALS:
            return None
        if study.trials[-1].state is TrialState.FAILED:
            return None  # The surrogate ignores failures, and would propose a similar one.
        from evolution.evolve.surrogate import GaussianProcessSurrogate  # NumPy is slow to import.

        known = study.complete[-_MAX_SURROGATE_TRIALS:]
        scores = [study.direction.sign * (trial.score or 0.0) for trial in known]
        surrogate = GaussianProcessSurrogate([trial.plan for trial in known], scores)
        return self._run_beam_search(
            select_parent, lambda children: surrogate.compute_ucb([c.plan for c in children]), []
        )

    def select_by_heuristic(self, parent: Trial) -> Candidate | None:
        """Return a child of ``parent`` that suits the budget much better, or else no worse."""
        if not (heuristic := self.study.heuristic):
            return None
        parent_value = heuristic(parent.plan)

        def score_child(child: Candidate) -> float:  # Each mutation disturbs the weights.
            return heuristic(child.plan) - NOISE_MARGIN / 2 * len(child.mutations)

        if (
            self.rng.random() < _BEAM_SEARCH_FRACTION and parent_value + NOISE_MARGIN < 0
        ):  # No heuristic is above 0.
            rescaled = [
                *filter(None, (self._fast_breeder.rescale_trial(parent, f) for f in _WIDTH_FACTORS))
            ]
            child = self._run_beam_search(
                lambda: parent, lambda children: [*map(score_child, children)], rescaled
            )
            if child and score_child(child) > parent_value + NOISE_MARGIN:
                return child
        steps = (self._sample_child(parent.to_candidate(), 1) for _ in range(self.candidate_count))
        return self._find_first_allowed(
            s for s in steps if s and heuristic(s.plan) >= parent_value - NOISE_MARGIN
        )

    def _run_beam_search(
        self, select_parent: Callable[[], Trial], acquisition: Acquisition, sampled: list[Candidate]
    ) -> Candidate | None:
        """Return the best child found. Each round after the first mutates the best so far."""
        rng, seen = self.rng, set()
        beam: list[tuple[float, Candidate]] = []
        for _ in range(_ROUNDS):
            for _ in range(-(-self.candidate_count // _ROUNDS)):
                base = rng.choice(beam)[1] if beam else select_parent().to_candidate()
                distance = 1 if beam else rng.randint(1, _MAX_DISTANCE)
                child = self._sample_child(base, distance)
                if child and child.plan.fingerprint not in seen:
                    seen.add(child.plan.fingerprint)
                    sampled.append(child)
            beam += zip(acquisition(sampled), sampled, strict=True)
            beam, sampled = sorted(beam, key=lambda pair: -pair[0])[:_BEAM_WIDTH], []
        return self._find_first_allowed(child for _, child in beam)

    @cached_property
    def _fast_breeder(self) -> Breeder:
        return self.breeder.without_slow_constraints()

    def _sample_child(self, base: Candidate, distance: int) -> Candidate | None:
        child = self._fast_breeder.sample_child(base.genome, self.rng, self.mutations, distance)
        return child and child._replace(
            parent=base.parent, mutations=base.mutations + child.mutations
        )

    def _find_first_allowed(self, children: Iterable[Candidate]) -> Candidate | None:
        return next((c for c in children if self.breeder.meets_slow_constraints(c.plan)), None)
