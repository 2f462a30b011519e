"""Scales a genome to a target cost, within the ranges of its genes."""

from collections.abc import Callable
from random import Random

from evolution.encoding.edge import Edge
from evolution.encoding.genes import Choice
from evolution.encoding.leaf import Leaf
from evolution.encoding.shared import transform_genome
from evolution.evolve.breeder import Breeder, rescale_widths
from evolution.evolve.trial import Candidate
from evolution.plan.plan import Plan

_WIDTH_FACTORS = 4, 3, 2, 1.5, 1, 0.75, 0.5, 0.25
_MIN_FINE_FACTOR = 0.5  # Below it, a lower resolution costs less accuracy than narrower layers.


def resize_genome(
    genome: Edge,
    breeder: Breeder,
    is_affordable: Callable[[Plan, float], bool],
    *,
    may_mutate: bool,
) -> Candidate:
    """Return the largest affordable version of ``genome``, or else the smallest.

    Args:
        genome: The genome at its reference size.
        breeder: Lowers genomes, and holds the constraints that the result meets.
        is_affordable: Takes a Plan and the factor on its widths.
        may_mutate: Whether to try mutations if narrowing does not meet the constraints.

    Raises:
        ConstraintError: If no version meets the constraints.
        ShapeError: If ``genome`` does not fit the input.
    """
    coarse = transform_genome(genome, _maximize_strides)
    versions = [(genome, factor) for factor in _WIDTH_FACTORS if factor >= _MIN_FINE_FACTOR]
    versions += [(coarse, factor) for factor in _WIDTH_FACTORS if factor <= 1]
    for base, factor in versions:
        resized = rescale_widths(base, factor)
        if is_affordable(breeder.lower(resized), factor):
            break
    return breeder.repair_genome(resized, Random(0), may_mutate=may_mutate)


def _maximize_strides(edge: Edge) -> Edge:
    if isinstance(edge, Leaf) and isinstance(gene := edge.genes.get("strides"), Choice):
        return edge.with_values(strides=max(gene.options, key=_count_skipped_positions))
    return edge


def _count_skipped_positions(strides: int | tuple[int, ...] | None) -> float:
    return sum(strides) / len(strides) if isinstance(strides, tuple) else strides or 0
