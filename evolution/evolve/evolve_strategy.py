"""Aging evolution (Real et al. 2018, arXiv:1802.01548), and random search as its baseline."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Self

from evolution.core.budget import Budget, Duration, StopReason
from evolution.core.errors import ConstraintError, ShapeError, SpaceExhaustedError
from evolution.core.validation import check_choice, check_float, check_int
from evolution.encoding.edge import Edge
from evolution.encoding.mutations import MUTATIONS, Mutator
from evolution.evolve.acquisition import MIN_SURROGATE_TRIALS, CandidateSelector
from evolution.evolve.breeder import Breeder, check_mutations
from evolution.evolve.ranking import sort_best_first
from evolution.evolve.study import Strategy, Study
from evolution.evolve.trial import Candidate, Trial, TrialKind
from evolution.plan.constraints import Constraint


@dataclass(frozen=True, kw_only=True)
class AgingEvolution:
    """The default strategy: a tournament among the newest trials selects each parent.

    The oldest trial leaves the population, however good it is. If the study has hyperparameter
    genes, a child mutates its architecture, one hyperparameter or both, with equal probability.

    Args:
        size: The population size. By default 20, and in ``search`` the square root of the
            expected number of trials, from 5 to 50.
        tournament_size: By default a quarter of the population, or all of it when children
            inherit weights.
        train_on: With inheritance, the largest fraction of a parent's children that are controls:
            unchanged, and trained for longer. With 0, trials rank by score.
        candidates: The number of children that the surrogate model or the heuristic compares for
            each trial. 1 turns that off.
        repeats: Whether a trial may duplicate an earlier network.
        mutations: Maps each mutator to its sampling weight.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range.
    """

    size: int | None = None
    tournament_size: int | None = None
    train_on: float = 0.5
    candidates: int = 90
    repeats: bool = False
    mutations: Mapping[Mutator, float] = field(default_factory=lambda: MUTATIONS, repr=False)

    def __post_init__(self) -> None:
        for name in ("size", "tournament_size"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), low=1)
        check_float("train_on", self.train_on, 0, 1)
        check_int("candidates", self.candidates, low=1)
        check_choice("repeats", self.repeats, (True, False))
        check_mutations(self.mutations)

    @classmethod
    def plain(cls, size: int = 100, tournament_size: int = 25) -> Self:
        """Return the paper's algorithm with this ``size`` and ``tournament_size``."""
        return cls(
            size=size, tournament_size=tournament_size, train_on=0, candidates=1, repeats=True
        )

    def parents(self, study: Study) -> Sequence[Trial]:
        """Return the population: the newest complete trials of ``study``."""
        size, eliminated = self._get_population_size(study), study.eliminated
        recent = study.complete[-size - len(eliminated) :]
        return [trial for trial in recent if trial.number not in eliminated][-size:]

    def propose(self, study: Study, rng: Random) -> Candidate:
        """Return a random network, a control, or a mutation of a tournament's winner."""
        breeder = study.breeder.with_duplicates() if self.repeats else study.breeder
        if self._is_seeding(study) and (seed := breeder.sample_candidate(study.start.genome, rng)):
            return _sample_hyperparameters(study, seed, rng)
        # A lineage that began before trial 0 had ended could outgrow it, however poor its root.
        if not (population := self.parents(study)) or (study.inherit and 0 in study.running):
            return breeder.child(study.start.genome, rng, self.mutations)

        ranked = self._rank_trials(study, population)
        tournament_size = min(self._get_tournament_size(study), len(ranked))

        def run_tournament() -> Trial:
            return ranked[min(rng.sample(range(len(ranked)), tournament_size))]

        parent, uses_controls = run_tournament(), study.inherit and self.train_on > 0
        if uses_controls and self._needs_control(study, parent):
            return parent.to_candidate(TrialKind.CONTROL)
        target = "architecture"
        if study.hyperparameter_genes:
            target = rng.choice(["architecture", "hyperparameter", "both"])
        if target == "hyperparameter":
            return _mutate_hyperparameter(study, parent.to_candidate(), rng)
        try:
            child = self._mutate_architecture(study, breeder, parent, run_tournament, rng)
        except SpaceExhaustedError:
            if study.hyperparameter_genes:
                return _mutate_hyperparameter(study, parent.to_candidate(), rng)
            if uses_controls:
                return parent.to_candidate(TrialKind.CONTROL)
            raise
        return _mutate_hyperparameter(study, child, rng) if target == "both" else child

    def select_final_trial(self, study: Study) -> Trial:
        """Return the fittest trial. With inheritance, it need not have the best score yet."""
        best = [] if study.best.number in study.eliminated else [study.best]
        return self._rank_trials(study, [*self.parents(study), *best])[0]

    def _mutate_architecture(
        self,
        study: Study,
        breeder: Breeder,
        parent: Trial,
        select_parent: Callable[[], Trial],
        rng: Random,
    ) -> Candidate:
        child = None
        selector = CandidateSelector(study, breeder, self.mutations, self.candidates, rng)
        if self.candidates > 1 and study.inherit:
            child = selector.select_by_heuristic(parent)
        elif self.candidates > 1:
            child = selector.select_by_surrogate(select_parent)
        return child or breeder.child_of(parent, rng, self.mutations)

    def _get_population_size(self, study: Study) -> int:
        return self.size or study.population_size

    def _get_tournament_size(self, study: Study) -> int:
        # With inheritance, a child of any trial but the fittest loses that trial's training.
        size = self._get_population_size(study)
        return self.tournament_size or (size if study.inherit else max(2, round(size / 4)))

    def _rank_trials(self, study: Study, trials: Sequence[Trial]) -> list[Trial]:
        """Return ``trials``, fittest first, without those whose control has not ended."""
        fitness = study.lineage_fitness if study.inherit and self.train_on else {}
        heuristic = study.heuristic or (lambda plan: 0.0)
        if ranked := [trial for trial in trials if trial.number in fitness]:
            return sorted(ranked, key=lambda trial: -fitness[trial.number] - heuristic(trial.plan))
        return sort_best_first(trials, study.direction)

    def _needs_control(self, study: Study, parent: Trial) -> bool:
        running = [trial for trial in study.running.values() if trial.parent == parent.number]
        if any(trial.kind is TrialKind.CONTROL for trial in running):
            return False
        kinds = [trial.kind for trial in (*running, *study.children[parent.number])]
        return kinds.count(TrialKind.CONTROL) < self.train_on * len(kinds)

    def _is_seeding(self, study: Study) -> bool:
        """Return whether to sample at random. With inheritance, that would discard training."""
        size = self._get_population_size(study)
        seed_count = min(MIN_SURROGATE_TRIALS, size) if self.candidates > 1 else size
        return not study.inherit and len(study.trials) + len(study.running) < seed_count


@dataclass(frozen=True)
class RandomSearch:
    """The baseline strategy: each trial is sampled from the whole space, and has no parent."""

    def parents(self, study: Study) -> Sequence[Trial]:
        """Return no trials, since none has children."""
        return []

    def propose(self, study: Study, rng: Random) -> Candidate:
        """Return an untried random network of ``study``, with random hyperparameters."""
        breeder, genome = study.breeder, study.start.genome
        if not (candidate := breeder.sample_candidate(genome, rng)):
            try:  # Few networks are left, or few meet the constraints.
                genome = breeder.repair_genome(breeder.sample_genome(genome, rng), rng).genome
            except ConstraintError, ShapeError:
                genome = study.start.genome
            candidate = breeder.child(genome, rng)._replace(mutations=())
        return _sample_hyperparameters(study, candidate, rng)


def _sample_hyperparameters(study: Study, candidate: Candidate, rng: Random) -> Candidate:
    values = {name: gene.sample_value(rng) for name, gene in study.hyperparameter_genes.items()}
    return candidate._replace(hyperparameters=values)


def _mutate_hyperparameter(study: Study, candidate: Candidate, rng: Random) -> Candidate:
    name, gene = rng.choice(list(study.hyperparameter_genes.items()))
    old_value = study.get_hyperparameters(candidate)[name]
    new_value = gene.with_value(old_value).sample_neighbor(rng)
    description = f"change_hyperparameter: {name} {old_value:.4g} to {new_value:.4g}"
    return candidate._replace(
        hyperparameters={name: new_value}, mutations=(*candidate.mutations, description)
    )


def aging_evolution(
    space: Edge,
    evaluate: Callable[[Edge], float],
    *,
    input_shape: Sequence[int],
    trials: int | None = None,
    time_budget: Duration | None = None,
    constraints: Iterable[Constraint] = (),
    strategy: Strategy | None = None,
    direction: str = "maximize",
    seed: int | None = None,
) -> Study:
    """Search for the genome that a function scores best, in this process and without Keras.

    Args:
        space: The search space, which is also the first genome.
        evaluate: Returns a genome's score. NaN marks a failed trial, and so does an exception
            once any trial has succeeded.
        input_shape: The shape of one sample, with channels last.
        trials: The maximum number of trials.
        time_budget: Seconds, a ``timedelta``, or text such as ``"1h30m"``.
        constraints: Rules that every network must meet.
        strategy: By default ``AgingEvolution()``.
        direction: ``"maximize"`` or ``"minimize"``.
        seed: The random seed. By default a new one.

    Returns:
        The study, with ``best``, ``trials`` and ``stop_reason``. The search also ends when no
        untried network is left.

    Raises:
        ValueError: If neither ``trials`` nor ``time_budget`` is given.
        ConstraintError: If no network of ``space`` is found that meets ``constraints``.

    Example:
        >>> import evolution as ev
        >>> space = ev.layers.Dense(ev.IntRange(1, 9))
        >>> study = ev.aging_evolution(
        ...     space, lambda genome: genome.values["units"], input_shape=(3,), trials=9, seed=0
        ... )
        >>> study.best.score
        9.0
    """
    if trials is None and time_budget is None:
        raise ValueError("Give a budget: trials=, time_budget=, or both.")
    budget = Budget(time_budget, trials)
    study = Study(
        space,
        strategy or AgingEvolution(),
        input_shape=input_shape,
        constraints=constraints,
        direction=direction,
        seed=seed,
    )
    while study.stop_reason is None:
        try:
            trial, start_time = study.ask(), time.monotonic()
            try:
                score = evaluate(trial.genome)
            except Exception as error:
                if not study.complete:
                    raise  # It would most likely fail every trial.
                study.fail(trial, cause := f"{type(error).__name__}: {error}", ended=budget.elapsed)
                warnings.warn(f"A trial failed. {cause}", RuntimeWarning, stacklevel=2)
            else:
                study.tell(
                    trial, score, seconds=time.monotonic() - start_time, ended=budget.elapsed
                )
            study.stop_reason = budget.get_stop_reason(len(study.trials))
        except SpaceExhaustedError:
            study.stop_reason = StopReason.EXHAUSTED
        except KeyboardInterrupt:
            study.stop_reason = StopReason.INTERRUPTED
    return study
