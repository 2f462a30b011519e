"""Functions that aggregate a neuron's weighted inputs. Mutation creates only ``sum`` neurons."""

import math
from typing import Any

from evolution.neat.kernels.genes import Floats, Records, is_delayed
from evolution.neat.kernels.jit import helper, inline

# Checkpoints store these indices, so only append new names.
AGGREGATIONS = ("sum", "product", "max", "min", "maxabs", "median")
SUM, PRODUCT, MAX, MIN, MAXABS, MEDIAN = range(len(AGGREGATIONS))


@inline
def get_link_term(link: Any, values: Floats, slots: int) -> tuple[float, Floats]:
    """Return the weight of ``link`` and its source's row of ``values``."""
    return link["weight"], values[link["source"] + slots * is_delayed(link)]


@helper
def aggregate_inputs(
    aggregation: int, links: Records, values: Floats, slots: int, row: int
) -> float:
    """Return the ``aggregation`` (not ``SUM``) of one or more ``links`` for sample ``row``."""
    if aggregation == MEDIAN:
        return _compute_median(links, values, slots, row)
    result = _get_weighted_input(links[0], values, slots, row)
    for link in links[1:]:
        value = _get_weighted_input(link, values, slots, row)
        if aggregation == PRODUCT:
            result *= value
        elif aggregation == MAX:
            result = max(result, value)
        elif aggregation == MIN:
            result = min(result, value)
        elif abs(value) > abs(result):
            result = value
    return result


@helper
def _compute_median(links: Records, values: Floats, slots: int, row: int) -> float:
    """Return the median weighted input. It counts ranks, since kernels cannot allocate."""
    lower = upper = math.nan
    for link in links:
        value, lower_count, not_higher_count = _get_weighted_input(link, values, slots, row), 0, 0
        for other in links:
            other_value = _get_weighted_input(other, values, slots, row)
            lower_count, not_higher_count = (
                lower_count + (other_value < value),
                not_higher_count + (other_value <= value),
            )
        if lower_count <= (len(links) - 1) // 2 < not_higher_count:
            lower = value
        if lower_count <= len(links) // 2 < not_higher_count:
            upper = value
    return (lower + upper) / 2


@helper
def _get_weighted_input(link: Any, values: Floats, slots: int, row: int) -> float:
    weight, source = get_link_term(link, values, slots)
    return float(weight * source[row])
