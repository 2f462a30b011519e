"""The ask-and-tell bookkeeping that every strategy shares."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat

from evolution.core.budget import Direction, StopReason
from evolution.core.errors import SearchError
from evolution.core.random import choose_seed, derive_seed
from evolution.encoding import serialization
from evolution.encoding.edge import Edge, check_edge
from evolution.encoding.genes import Gene, get_value
from evolution.evolve import ranking
from evolution.evolve.breeder import Breeder
from evolution.evolve.lineage_fitness import LineageFitness
from evolution.evolve.trial import (
    Candidate,
    Hyperparameters,
    Trial,
    TrialKind,
    TrialState,
    trials_to_dataframe,
)
from evolution.plan.builder import Primitive
from evolution.plan.constraints import Constraint, check_kinds
from evolution.plan.lowering import lower
from evolution.plan.plan import Plan

if TYPE_CHECKING:
    import pandas as pd


class Strategy(Protocol):
    """Chooses what to try next. It keeps no state, so that a resumed run can rebuild it.

    It may also define ``cost``, the second axis of the Pareto front; ``select_final_trial(study)``,
    the trial for final training; or ``select_final_trials(study)``, several of them.
    """

    def parents(self, study: Study) -> Sequence[Trial]:
        """Return the trials of ``study`` that may still have children. Their weights are kept."""

    def propose(self, study: Study, rng: Random) -> Candidate:
        """Return the next candidate, made by ``study.breeder`` with randomness from ``rng``."""


class Study:
    """A search whose loop the caller runs, with ``ask`` and ``tell``.

    Several trials may be running at once.

    Args:
        space: The search space, which is also the first genome.
        strategy: Proposes the trials, such as ``AgingEvolution()``.
        input_shape: The shape of one sample, with channels last.
        constraints: Rules that every network must meet.
        direction: ``"maximize"`` or ``"minimize"``.
        seed: The random seed. By default a new one.
        inherit: Whether the caller starts each child from its parent's weights.
        stem: A primitive that precedes every genome.
        head: A primitive that follows every genome.
        hyperparameters: Training hyperparameters by name, as numbers or genes. Each trial has its
            values in ``trial.hyperparameters``.

    Attributes:
        trials: The trials that have ended, in that order.
        complete: Those of ``trials`` that have a score.
        running: The trials that ``ask`` has returned and that have not ended, by number.
        start: The first candidate: ``space``, changed as needed to meet the constraints.
        breeder: Generates candidates that meet the constraints and are not duplicates.
        stop_reason: Why ``aging_evolution`` ended.

    Raises:
        TypeError: If ``space`` is no edge, or ``strategy`` lacks a method.
        ConstraintError: If no network of ``space`` is found that meets ``constraints``.

    Example:
        >>> import evolution as ev
        >>> space = ev.layers.Dense(ev.IntRange(1, 9))
        >>> study = ev.Study(space, ev.RandomSearch(), input_shape=(3,), seed=0)
        >>> trial = study.ask()
        >>> study.tell(trial, -trial.param_count).score
        -20.0
    """

    def __init__(
        self,
        space: Edge,
        strategy: Strategy,
        *,
        input_shape: Sequence[int],
        constraints: Iterable[Constraint] = (),
        direction: str = "maximize",
        seed: int | None = None,
        inherit: bool = False,
        stem: Primitive | None = None,
        head: Primitive | None = None,
        hyperparameters: Mapping[str, float | Gene[Any]] | None = None,
    ) -> None:
        serialization.to_dict(check_edge("space", space))  # Raises if it is too large to store.
        if isinstance(strategy, type) or not {"propose", "parents"} <= set(dir(strategy)):
            raise TypeError(f"strategy must be one such as AgingEvolution(), got {strategy!r}.")
        self.space, self.strategy = space, strategy
        self.direction = Direction.from_string(direction)
        self.seed = choose_seed(seed)
        self.inherit = inherit
        self.hyperparameter_space = dict(hyperparameters or {})
        self.population_size = 20  # For a strategy with no size of its own.
        self.heuristic: Callable[[Plan], float] | None = None
        self.eliminated: set[int] = set()  # The trials that lost a selection among families.
        self.trials: list[Trial] = []
        self.complete: list[Trial] = []
        self.running: dict[int, Trial] = {}
        self.children: defaultdict[int | None, list[Trial]] = defaultdict(list)
        self.lineage_fitness = LineageFitness(self.children)
        self.stop_reason: StopReason | None = None
        self._by_number: dict[int, Trial] = {}
        self._best: Trial | None = None
        self._fronts: dict[str, tuple[list[Trial], int]] = {}
        self._next_number = 0
        self._fingerprints: set[str] = set()
        lower_genome = partial(lower, input_shape=input_shape, stem=stem, head=head)
        self.breeder = Breeder(lower_genome, constraints, self._fingerprints)
        check_kinds(self.breeder.constraints, space)
        self.start = self.breeder.repair_genome(space, Random(derive_seed(self.seed, "fit")))

    @property
    def best(self) -> Trial:
        """The trial with the best score. Raises ``SearchError`` if none is complete."""
        if not self._best:
            last_error = self.trials[-1].error if self.trials else ""
            raise SearchError(f"No trial is complete. {last_error}".strip())
        return self._best

    @property
    def cost(self) -> str:
        """The second axis of the Pareto front: the strategy's ``cost``, or else ``"params"``."""
        return getattr(self.strategy, "cost", "params")

    @property
    def pareto_front(self) -> list[Trial]:
        """The trials that are non-dominated in score and ``cost``, by ascending cost."""
        return self.get_pareto_front(self.cost)

    @property
    def hyperparameter_genes(self) -> dict[str, Gene[Any]]:
        """The hyperparameters that evolve, by name."""
        space = self.hyperparameter_space
        return {name: gene for name, gene in space.items() if isinstance(gene, Gene)}

    def get_pareto_front(self, cost: str) -> list[Trial]:
        """Return the Pareto front of score against ``cost``: ``"params"`` or ``"flops"``."""
        front, ranked_count = self._fronts.get(cost, ([], 0))  # A dominated trial stays dominated.
        front = ranking.compute_pareto_front(
            [*front, *self.complete[ranked_count:]], self.direction, cost
        )
        self._fronts[cost] = front, len(self.complete)
        return list(front)

    def get_trial(self, number: int) -> Trial:
        """Return the trial with this ``number``, which must have ended."""
        return self._by_number[number]

    def get_hyperparameters(self, candidate: Candidate) -> Hyperparameters:
        """Return the hyperparameters of ``candidate``: its own, its parent's or the first."""
        initial = {name: get_value(setting) for name, setting in self.hyperparameter_space.items()}
        parent = None if candidate.parent is None else self._by_number.get(candidate.parent)
        return {
            **initial,
            **(parent.hyperparameters if parent else {}),
            **candidate.hyperparameters,
        }

    def to_frame(self, lineage_of: Trial | None = None) -> "pd.DataFrame":
        """Return a DataFrame with a row for each trial, or for ``lineage_of`` and its ancestors."""
        return trials_to_dataframe(self.trials, lineage_of)

    def propose_candidate(self) -> Candidate:
        """Return ``start`` for the first trial, and otherwise the strategy's next candidate."""
        if self._next_number == 0:
            return self.start
        return self.strategy.propose(self, Random(derive_seed(self.seed, self._next_number, "ask")))

    def ask(self, candidate: Candidate | None = None) -> Trial:
        """Begin a trial.

        Args:
            candidate: What to try. By default ``start``, and later the strategy's proposal.

        Returns:
            The running trial, to pass to ``tell`` or ``fail``.

        Raises:
            SpaceExhaustedError: If no untried network is left.
        """
        candidate = candidate or self.propose_candidate()
        default_kind = TrialKind.INITIAL if candidate.parent is None else TrialKind.MUTATION
        trial = Trial(
            number=self._next_number,
            genome=candidate.genome,
            plan=candidate.plan,
            parent=candidate.parent,
            mutations=candidate.mutations,
            kind=candidate.kind or default_kind,
            hyperparameters=self.get_hyperparameters(candidate),
            budget=candidate.budget,
        )
        self.running[trial.number] = trial
        self._register_trial(trial)
        return trial

    def tell(self, trial: Trial, score: SupportsFloat, **details: Any) -> Trial:
        """Record the score of a running trial.

        Args:
            trial: A trial from ``ask``.
            score: Its score. NaN or an infinity marks a failure.
            **details: Other fields of ``Trial``, such as ``loss``.

        Returns:
            The trial that has ended.

        Raises:
            TypeError: If ``score`` is no number.
            ValueError: If ``trial`` is not running.
        """
        if not isinstance(score, SupportsFloat):
            raise TypeError(f"A score must be a number, got {score!r} for trial {trial.number}.")
        if not math.isfinite(score := float(score)):
            return self.fail(trial, f"The score is {score}.", **details)
        return self._end_trial(trial, state=TrialState.COMPLETE, score=score, **details)

    def fail(self, trial: Trial, error: str, **details: Any) -> Trial:
        """Record that a running trial failed. It is never ranked.

        Args:
            trial: A trial from ``ask``.
            error: The cause.
            **details: Other fields of ``Trial``.

        Returns:
            The trial that has ended.

        Raises:
            ValueError: If ``trial`` is not running.
        """
        return self._end_trial(trial, state=TrialState.FAILED, error=error, **details)

    def add_trial(self, trial: Trial) -> None:
        """Add a ``trial`` that has ended, such as a stored one."""
        self._register_trial(trial)
        self.trials.append(trial)
        self._by_number[trial.number] = trial
        self.children[trial.parent].append(trial)
        self.lineage_fitness.add_trial(trial)
        if trial.state is TrialState.COMPLETE:
            self.complete.append(trial)
            self._best = ranking.sort_best_first([self._best or trial, trial], self.direction)[0]

    def _end_trial(self, trial: Trial, **changes: Any) -> Trial:
        if trial.number not in self.running:
            raise ValueError(f"Trial {trial.number} is not running: tell each trial once.")
        ended = replace(trial, **changes)
        del self.running[trial.number]
        self.add_trial(ended)
        return ended

    def _register_trial(self, trial: Trial) -> None:
        self._fingerprints.add(trial.plan.fingerprint)
        self._next_number = max(self._next_number, trial.number + 1)
