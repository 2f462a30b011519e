"""Ranks a generation, allocates offspring to species, and selects parents."""

from typing import Any

import numpy as np

from evolution.neat.kernels.genes import Floats, Ints, Records, count_member_genes
from evolution.neat.kernels.jit import helper, kernel, make_jitable
from evolution.neat.kernels.mutation import PackedSettings
from evolution.neat.kernels.random import RngState, sample_index, sample_uniform
from evolution.neat.kernels.reproduction import COPY

SELECTIONS = ("truncation", "tournament", "proportional")
SHARINGS = ("rank", "score")
_TRUNCATION, _TOURNAMENT, _PROPORTIONAL = range(3)
_BY_RANK = 0


@kernel
def find_best_member(scores: Floats, sign: int, starts: Ints) -> int:
    """Return the index of the best score. Ties go to the smaller genome; NaN ranks last."""
    best = 0
    for index in range(len(scores)):
        if scores[index] == scores[best]:
            if count_member_genes(starts, index) < count_member_genes(starts, best):
                best = index
        elif sign * scores[index] > sign * scores[best] or np.isnan(scores[best]):
            best = index
    return best


@make_jitable
def is_same_score(score: float, other: float) -> bool:
    """Return whether two scores are equal, up to the rounding error of a reordered sum."""
    difference = abs(score - other)
    return score == other or difference < 1e-12 + 1e-9 * min(abs(score), abs(other))


@kernel
def inherit_scores(scores: Floats, parents: Ints, expected_scores: Floats) -> None:
    """Fill ``expected_scores`` (size,) with the parent's score for exact copies, else NaN."""
    for child in range(len(parents)):
        expected_scores[child] = scores[parents[child, 0]] if parents[child, 1] == COPY else np.nan


@kernel
def count_changed_scores(scores: Floats, expected_scores: Floats) -> tuple[int, int]:
    """Return how many ``expected_scores`` are not NaN, and how many of those ``scores`` miss."""
    copy_count = changed_count = 0
    for index in range(len(scores)):
        if not np.isnan(expected_scores[index]):
            copy_count += 1
            changed_count += not is_same_score(scores[index], expected_scores[index])
    return copy_count, changed_count


@kernel
def compute_fitness(scores: Floats, sign: int, starts: Ints, penalty: float, keys: Floats) -> None:
    """Fill ``keys`` (2, size) with each member's sort key and size-penalized fitness."""
    for index in range(len(scores)):
        genes = count_member_genes(starts, index)
        fitness = -np.inf if np.isnan(scores[index]) else sign * scores[index] - penalty * genes
        keys[0, index], keys[1, index] = -fitness, fitness


@kernel
def break_ties(fitness: Floats, starts: Ints, order: Ints) -> None:
    """Sort runs of equal ``fitness`` in ``order`` by gene count, then by index."""
    first = 0
    for end in range(1, len(order) + 1):
        if end == len(order) or fitness[order[end]] != fitness[order[first]]:
            if end - first > 1:
                _sort_by_size(order[first:end], starts)
            first = end


@helper
def _sort_by_size(members: Ints, starts: Ints) -> None:
    """Shell-sort ``members`` in place by a key that packs the gene count and the index."""
    for index in range(len(members)):
        members[index] |= count_member_genes(starts, members[index]) << 32
    gap = len(members)
    while gap > 1:
        gap = gap // 3 | 1
        for last in range(gap, len(members)):
            key, index = members[last], last
            while index >= gap and members[index - gap] > key:
                members[index] = members[index - gap]
                index -= gap
            members[index] = key
    for index in range(len(members)):
        members[index] &= 2**32 - 1


@kernel
def compute_merit(fitness: Floats, ranking: Ints, packed: Records, merit: Floats) -> None:
    """Fill ``merit`` (size,) with selection weights: 1 for the best, 0 for NaN scores."""
    settings, size = packed[0], len(ranking)
    low, high = np.inf, -np.inf
    for value in fitness:
        if abs(value) < np.inf:
            low, high = min(low, value / 2), max(high, value / 2)  # Halves cannot overflow.
    better_count = 0
    for rank in range(size):
        value = fitness[ranking[rank]]
        if value < fitness[ranking[better_count]]:
            better_count = rank
        if value == -np.inf:
            fraction = 0.0
        elif settings["sharing"] == _BY_RANK:
            fraction = 1 - better_count / size
        else:
            fraction = 1.0 if value / 2 >= high else (value / 2 - low) / (high - low)
        merit[ranking[rank]] = fraction ** settings["pressure"]


@kernel
def allocate_offspring(
    table: Records,
    members: Ints,
    merit: Floats,
    best: int,
    packed: Records,
    weights: Floats,
    out: Ints,
) -> None:
    """Fill ``out`` (species,) with offspring counts that sum to the population size."""
    settings, max_age, best_species, total = packed[0], 1, 0, 0.0
    for species in table:
        max_age = max(max_age, species["age"])
    for index in range(len(table)):
        species, weight = table[index], 0.0
        if species["champion"] == best:
            best_species = index
        if species["age"] < settings["stagnation"] or species["champion"] == best:
            for member in members[species["start"] : species["start"] + species["size"]]:
                weight += merit[member] / species["size"]
        weights[index] = weight * (1 + settings["young_boost"] * (1 - species["age"] / max_age))
        total += weights[index]
    # Rounding the cumulative sum preserves the total. One slot is reserved for the best genome.
    slot_count, cumulative_weight, assigned_count = len(members) - 1, 0.0, 0
    for index in range(len(table)):
        cumulative_weight += weights[index]
        cumulative_count = int(slot_count * cumulative_weight / total + 0.5) if total > 0 else 0
        out[index], assigned_count = cumulative_count - assigned_count, cumulative_count
    out[best_species] += len(members) - assigned_count


@kernel
def choose_parents(
    table: Records,
    members: Ints,
    merit: Floats,
    best: int,
    offspring: Ints,
    packed: Records,
    rng: RngState,
    parents: Ints,
) -> None:
    """Fill ``parents`` (size, 2) with the parent indices that ``breed_children`` takes."""
    settings, child = packed[0], 0
    for index in range(len(table)):
        species = table[index]
        protected = species["size"] >= settings["elite_species_size"] or species["champion"] == best
        elites = min(settings["elites"], species["size"]) if protected else 0
        for child_index in range(offspring[index]):
            if child_index < elites:
                first, second = members[species["start"] + child_index], COPY
            else:
                first = second = _select_parent(species, members, merit, settings, rng)
                if sample_uniform(rng) < settings["crossover_rate"]:
                    is_interspecies = sample_uniform(rng) < settings["interspecies_rate"]
                    mate_species = (
                        table[sample_index(rng, len(table))] if is_interspecies else species
                    )
                    second = _select_parent(mate_species, members, merit, settings, rng)
                    if merit[second] > merit[first]:
                        first, second = second, first
            parents[child, 0], parents[child, 1] = first, second
            child += 1


@helper
def _select_parent(
    species: Any, members: Ints, merit: Floats, settings: PackedSettings, rng: RngState
) -> int:
    """Return the index of a member of ``species``, sampled by the ``selection`` setting."""
    start, size = species["start"], species["size"]
    if settings["selection"] == _TRUNCATION:
        rank = sample_index(rng, max(1, int(size * settings["survival_share"] + 0.5)))
    elif settings["selection"] == _TOURNAMENT:
        rank = size
        for _ in range(settings["tournament_size"]):
            rank = min(rank, sample_index(rng, size))
    else:  # Rejection sampling needs no cumulative table.
        rank = sample_index(rng, size)
        while sample_uniform(rng) * merit[members[start]] > merit[members[start + rank]]:
            rank = sample_index(rng, size)
    return int(members[start + rank])


@kernel
def find_min_max(values: Ints) -> tuple[int, int]:
    """Return the minimum and maximum of ``values``. On short arrays NumPy is ten times slower."""
    lowest, highest = 2**62, -(2**62)
    for value in values:
        lowest, highest = min(lowest, value), max(highest, value)
    return lowest, highest
