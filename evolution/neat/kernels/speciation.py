"""Groups genomes into species."""

from typing import Any

import numpy as np
from numba.extending import intrinsic

from evolution.neat.kernels.genes import Floats, Genomes, Ints, Records, get_genes
from evolution.neat.kernels.jit import helper, kernel

SPECIES = np.dtype(
    [
        ("id", "<i8"),
        ("record", "<f8"),  # The best fitness that a member ever had.
        ("age", "<i8"),  # Generations since `record` improved.
        ("champion", "<i8"),  # The index of its best member, the next representative.
        ("start", "<i8"),  # Its members are members[start : start + size], best first.
        ("size", "<i8"),
    ],
    align=True,
)

_HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # An odd multiplier, which mixes a number into its high bits.


@kernel
def compute_distance(links: Records, other_links: Records, packed: Records) -> float:
    """Return the compatibility distance between ``links`` and ``other_links``.

    It is a weighted sum of the unmatched link count and the matched links' mean weight difference.
    """
    i, difference = 0, 0.0
    while (
        i < min(len(links), len(other_links))
        and links[i]["innovation"] == other_links[i]["innovation"]
    ):
        difference += abs(links[i]["weight"] - other_links[i]["weight"])  # Matching prefix.
        i += 1
    j = matched = i
    while i < len(links) and j < len(other_links):  # Branchless, to avoid mispredictions.
        link, other_link = (
            links[np.uint64(i)],
            other_links[np.uint64(j)],
        )  # Unsigned skips wraparound.
        a, b = link["innovation"], other_link["innovation"]
        difference += abs(link["weight"] - other_link["weight"]) * (a == b)
        matched += a == b
        i += a <= b
        j += b <= a
    unmatched = len(links) + len(other_links) - 2 * matched
    return float(
        packed[0]["structure_distance"] * unmatched
        + packed[0]["weight_distance"] * difference / max(matched, 1)
    )


@kernel
def assign_species(
    genomes: Genomes,
    ranking: Ints,
    representatives: Genomes,
    threshold: float,
    packed: Records,
    founders: Ints,
    sketches: Ints,
    labels: Ints,
) -> None:
    """Fill ``labels`` with each genome's first species within distance ``threshold``.

    A genome with no such species starts a new one or, if ``founders`` (max species,) is full, joins
    the nearest. ``sketches`` (max species,) is scratch space.
    """
    count = old = len(representatives.starts) - 1
    for species in range(old):
        sketches[species] = _compute_sketch(get_genes(representatives, species)[1])
    for member in ranking:
        links = get_genes(genomes, member)[1]
        sketch, can_found = _compute_sketch(links), count < len(founders)
        nearest, min_distance = 0, threshold if can_found else np.inf
        for species in range(count):
            if (
                packed[0]["structure_distance"] * _count_bits(sketch ^ sketches[species])
                >= min_distance
            ):
                continue
            if species < old:
                distance = compute_distance(links, get_genes(representatives, species)[1], packed)
            else:
                distance = compute_distance(links, get_genes(genomes, founders[species])[1], packed)
            if distance < min_distance:
                nearest, min_distance = species, distance
            if distance < threshold:
                break
        if min_distance >= threshold and can_found:
            nearest, founders[count], sketches[count] = count, member, sketch
            count += 1
        labels[member] = nearest


@helper
def _compute_sketch(links: Records) -> int:
    """Hash ``links`` to 64 bits.

    Two sketches' Hamming distance is a lower bound on the number of unmatched links.
    """
    sketch = 0
    for link in links:
        sketch ^= 1 << (link["innovation"] * _HASH_MULTIPLIER >> 58 & 63)
    return sketch


@intrinsic  # type: ignore[untyped-decorator]
def _count_bits(_: Any, number: Any) -> Any:
    """Generate the code that counts the set bits of ``number``."""
    return number(number), lambda context, builder, types, values: builder.ctpop(values[0])


@kernel
def update_species(
    labels: Ints,
    ranking: Ints,
    fitness: Floats,
    old: Records,
    next_id: int,
    table: Records,
    members: Ints,
) -> tuple[int, int]:
    """Fill a zeroed ``table`` with the species that have members, and ``members`` (size,).

    Labels below ``len(old)`` continue those species. Returns the count and the next free id.
    """
    for label in labels:
        table[label]["size"] += 1
    start = 0
    for species in table:
        species["start"], species["size"], start = start, 0, start + species["size"]
    for member in ranking:
        species = table[labels[member]]
        members[species["start"] + species["size"]] = member
        species["size"] += 1
    count = 0
    for label in range(len(table)):
        species = table[label]
        if species["size"] == 0:
            continue
        species["champion"] = members[species["start"]]
        species["record"] = fitness[species["champion"]]
        if label >= len(old):
            species["id"], next_id = next_id, next_id + 1
        else:
            species["id"] = old[label]["id"]
            if species["record"] <= old[label]["record"]:
                species["record"], species["age"] = old[label]["record"], old[label]["age"] + 1
        table[count] = species
        count += 1
    return count, next_id
