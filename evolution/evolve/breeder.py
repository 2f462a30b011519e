"""Generates genomes that fit the input, meet the constraints and are not duplicates."""

from collections.abc import Callable, Container, Iterable, Mapping
from itertools import filterfalse
from random import Random

from evolution.core.errors import ConstraintError, ShapeError, SpaceExhaustedError
from evolution.core.validation import check_float
from evolution.encoding.edge import Edge
from evolution.encoding.genes import Choice, IntRange
from evolution.encoding.leaf import WIDTHS, Leaf
from evolution.encoding.mutations import MUTATIONS, Mutator, mutate, randomize_edge
from evolution.encoding.shared import transform_genome
from evolution.evolve.trial import Candidate, Trial
from evolution.plan.constraints import Constraint, Violation, find_violations
from evolution.plan.plan import Plan

_MAX_ATTEMPTS = 600
_ATTEMPTS_PER_DISTANCE = 30
_MAX_NARROWING_STEPS = 150  # Of 3% each, down to a hundredth.
_REPAIR_STEPS = 1500


class Breeder:
    """Makes candidates for a strategy, as ``study.breeder``.

    ``lower`` returns a genome's Plan, and ``seen`` holds the fingerprints not to repeat.
    """

    def __init__(
        self, lower: Callable[[Edge], Plan], constraints: Iterable[Constraint], seen: Container[str]
    ) -> None:
        rules = [*constraints] if isinstance(constraints, Iterable) else None
        if rules is None or any(isinstance(rule, type) or not callable(rule) for rule in rules):
            raise TypeError(
                f"constraints must be a list such as [MaxParams(100_000)], got {constraints!r}."
            )
        self.lower = lower
        self.constraints = rules
        self._seen = seen

    def child(
        self, genome: Edge, rng: Random, mutations: Mapping[Mutator, float] = MUTATIONS
    ) -> Candidate:
        """Mutate a genome into an untried candidate that meets the constraints.

        Args:
            genome: The genome to mutate: once, or more often if single mutations run out.
            rng: The source of randomness.
            mutations: Maps each mutator to its sampling weight.

        Returns:
            A candidate with no parent.

        Raises:
            SpaceExhaustedError: If no such candidate is found.
        """
        for attempt in range(_MAX_ATTEMPTS):
            if candidate := self.sample_child(
                genome, rng, mutations, 1 + attempt // _ATTEMPTS_PER_DISTANCE
            ):
                return candidate
            if not attempt and not mutate(genome, rng, mutations):
                break
        raise SpaceExhaustedError("No untried network that meets the constraints was found.")

    def child_of(
        self, parent: Trial, rng: Random, mutations: Mapping[Mutator, float] = MUTATIONS
    ) -> Candidate:
        """Return a ``child`` of the genome of ``parent`` that inherits its weights."""
        return self.child(parent.genome, rng, mutations)._replace(parent=parent.number)

    def sample_child(
        self, base: Edge, rng: Random, mutations: Mapping[Mutator, float], distance: int
    ) -> Candidate | None:
        """Return ``base`` after ``distance`` mutations, or ``None`` if that may not be tried."""
        genome, records = base, []
        for _ in range(distance):
            if mutated := mutate(genome, rng, mutations):
                genome = mutated[0]
                records.append(str(mutated[1]))
        plan = None if genome is base else self._lower_if_allowed(genome)
        return Candidate(genome, plan, None, tuple(records)) if plan else None

    def rescale_trial(self, parent: Trial, factor: float) -> Candidate | None:
        """Return ``parent`` with all widths times ``factor``, if that is feasible and new."""
        plan = self._lower_if_allowed(genome := rescale_widths(parent.genome, factor))
        record = f"rescale: all widths by {factor}"
        return Candidate(genome, plan, parent.number, (record,)) if plan else None

    def with_duplicates(self) -> Breeder:
        """Return a breeder that also generates duplicates of earlier trials."""
        return Breeder(self.lower, self.constraints, ())

    def with_constraint(self, constraint: Constraint) -> Breeder:
        """Return a breeder that also meets ``constraint``."""
        return Breeder(self.lower, [*self.constraints, constraint], self._seen)

    def without_slow_constraints(self) -> Breeder:
        """Return a breeder that skips the constraints whose ``slow`` attribute is true."""
        return Breeder(self.lower, filterfalse(_is_slow, self.constraints), self._seen)

    def meets_slow_constraints(self, plan: Plan) -> bool:
        """Return whether ``plan`` meets the constraints whose ``slow`` attribute is true."""
        return not find_violations(plan, [*filter(_is_slow, self.constraints)])

    def is_new(self, plan: Plan) -> bool:
        return plan.fingerprint not in self._seen

    @staticmethod
    def sample_genome(space: Edge, rng: Random) -> Edge:
        """Return a random genome of ``space``, which may be infeasible or a duplicate."""
        return transform_genome(space, lambda edge: randomize_edge(edge, rng))

    def sample_candidate(self, space: Edge, rng: Random) -> Candidate | None:
        """Return an untried random genome of ``space``, or ``None`` if those are too rare."""
        for _ in range(_ATTEMPTS_PER_DISTANCE):
            if plan := self._lower_if_allowed(genome := self.sample_genome(space, rng)):
                return Candidate(genome, plan)
        return None

    def repair_genome(self, genome: Edge, rng: Random, *, may_mutate: bool = True) -> Candidate:
        """Return ``genome``, narrowed and, if ``may_mutate``, mutated to meet the constraints."""
        violated = self._find_violations(genome)
        # Narrowing every layer alike keeps the design; mutations then do what that cannot.
        start = genome
        for step in range(1, _MAX_NARROWING_STEPS):
            if not violated:
                break
            narrower = rescale_widths(start, 0.97**step)
            if _sum_excess(remaining := self._find_violations(narrower)) < _sum_excess(violated):
                genome, violated = narrower, remaining
        walker = genome
        for _ in range(_REPAIR_STEPS if may_mutate else 0):
            if not violated or not (mutated := mutate(walker, rng)):
                break
            try:
                remaining = self._find_violations(mutated[0])
            except ShapeError:
                continue
            if _sum_excess(remaining) < _sum_excess(violated):
                walker = genome = mutated[0]
                violated = remaining
            elif _sum_excess(remaining) == _sum_excess(violated) or rng.random() < 0.1:
                # Some repairs take two mutations, so walk at random, close to the best.
                walker = mutated[0] if rng.random() < 0.7 else genome
        if violated:
            raise ConstraintError(
                "No network in the space was found to meet the constraints. In the closest, "
                f"{' and '.join(map(str, violated))}."
            )
        return Candidate(genome, self.lower(genome))

    def _lower_if_allowed(self, genome: Edge) -> Plan | None:
        try:
            plan = self.lower(genome)
        except ShapeError:
            return None
        return plan if self.is_new(plan) and not find_violations(plan, self.constraints) else None

    def _find_violations(self, genome: Edge) -> list[Violation]:
        return find_violations(self.lower(genome), self.constraints)


def check_mutations(mutations: Mapping[Mutator, float]) -> None:
    if not isinstance(mutations, Mapping) or not all(map(callable, mutations)):
        raise TypeError(f"mutations must map functions to weights, got {mutations!r}.")
    for weight in mutations.values():
        check_float("A mutation's weight", weight, low=0)


def _is_slow(constraint: Constraint) -> bool:
    return getattr(constraint, "slow", False)


def _sum_excess(violated: list[Violation]) -> float:
    return sum(1e-9 + violation.excess for violation in violated)


def rescale_widths(genome: Edge, factor: float) -> Edge:
    def rescale_leaf(edge: Edge) -> Edge:
        if not isinstance(edge, Leaf):
            return edge
        widths = {
            name: min(filter(None, gene.options), key=lambda w: abs(w - factor * gene.value))
            for name, gene in edge.genes.items()
            if name in WIDTHS and isinstance(gene, IntRange | Choice) and gene.value
        }
        return edge.with_values(**widths) if widths else edge

    return transform_genome(genome, rescale_leaf)
