"""Feature vectors of a Plan, in which similar networks lie close together."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from itertools import groupby
from typing import NamedTuple

from evolution.encoding.leaf import WIDTHS
from evolution.plan.plan import Plan, Step

FeatureVector = dict[Hashable, float]
NgramCounts = Counter[tuple[Hashable, ...]]

_MAX_NGRAM_LENGTH = 3


class Features(NamedTuple):
    """Three views of a network. Which of them tells most depends on the space."""

    ngrams: FeatureVector  # Which blocks follow which, and the size of the whole.
    positions: FeatureVector  # Which block stands at each position in the genome.
    values: FeatureVector  # The widths and rates at each position.


def extract_features(plan: Plan) -> Features:
    positions: FeatureVector = {}
    for placement, block in _group_blocks(plan):
        labels = tuple(map(_get_label, block))
        positions[placement, labels[0]] = positions[placement, labels] = 1.0
    values: FeatureVector = {
        (step.key, name): math.log(value) if name in WIDTHS else value
        for step in plan.steps
        for name, value in step.arguments.items()
        if step.primitive and _is_continuous(name, value)
    }
    ngrams: FeatureVector = {
        ngram: math.log1p(count) / (2 if len(ngram) == _MAX_NGRAM_LENGTH else 1)
        for ngram, count in _count_ngrams(plan).items()
    }
    ngrams["params"] = math.log1p(plan.param_count) / 4
    ngrams["flops"] = math.log1p(plan.flops) / 4
    ngrams["depth"] = math.log1p(plan.depth)
    return Features(ngrams, positions, values)


def _group_blocks(plan: Plan) -> Iterator[tuple[str, Iterator[Step]]]:
    """Return the steps of ``plan``, grouped by the primitive that made them."""
    return groupby((step for step in plan.steps if step.primitive), lambda step: step.placement)


def _count_ngrams(plan: Plan) -> NgramCounts:
    """Count the short paths of blocks in ``plan``. A block is labeled by its first layer."""
    first_keys = {next(block).key for _, block in _group_blocks(plan)}
    counts: NgramCounts = Counter()
    endings: list[set[tuple[Hashable, ...]]] = []  # Of the paths that lead to each step's output.

    def extend_paths(
        paths: set[tuple[Hashable, ...]], label: Hashable
    ) -> set[tuple[Hashable, ...]]:
        counts.update({(*path[start:], label) for path in paths for start in range(len(path) + 1)})
        return {(*path, label)[1 - _MAX_NGRAM_LENGTH :] for path in paths}

    for step in plan.steps:
        paths = {path for index in step.inputs for path in endings[index]} or {("input",)}
        endings.append(extend_paths(paths, _get_label(step)) if step.key in first_keys else paths)
    extend_paths(endings[-1], "output")
    return counts


def _get_label(step: Step) -> str:
    arguments = sorted(step.arguments.items())
    return repr([step.kind, *(pair for pair in arguments if not _is_continuous(*pair))])


def _is_continuous(name: str, value: object) -> bool:
    return isinstance(value, int) if name in WIDTHS else isinstance(value, float)
