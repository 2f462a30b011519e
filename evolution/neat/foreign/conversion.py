"""Converts another library's nodes to a genome, each to one neuron or a short chain."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from evolution.neat.genes import Link, Neuron
from evolution.neat.genome import Genome

_TIE_BREAK = 2**-50  # A few units in the last place.


class Stage(NamedTuple):
    """One neuron of a chain, which computes ``activation(gain * x + shift)``."""

    activation: str
    gain: float = 1.0
    shift: float = 0.0


class Node(NamedTuple):
    """A node to convert: ``bias + response * aggregation(weight * source)``, then ``stages``."""

    stages: Sequence[Stage]
    weights: Mapping[int, float]  # By the source's key.
    bias: float = 0.0
    response: float = 1.0
    aggregation: str = "sum"


def assemble_genome(
    inputs: Sequence[int], outputs: Sequence[int], nodes: Mapping[int, Node], *, synchronous: bool
) -> Genome:
    """Build a genome from ``nodes``. If ``synchronous``, links between nodes are delayed."""
    hidden = sorted(nodes.keys() - outputs)
    keys = [*inputs, *outputs, *hidden]
    ids, unused_ids = {key: number for number, key in enumerate(keys)}, count(len(keys))
    if len(ids) < len(keys) or not nodes.keys().isdisjoint(inputs):
        raise ValueError("two of its inputs and neurons have the same id.")
    neurons, links = [], []
    for key, node in nodes.items():
        first, *later = node.stages
        chain = [*(next(unused_ids) for _ in later), ids[key]]
        aggregation, weights = _absorb_gain(first.gain * node.response, node)
        bias = first.gain * node.bias + first.shift
        neurons.append(Neuron(chain[0], first.activation, bias, aggregation))
        for source, weight in zip(node.weights, weights, strict=True):
            if source not in ids:
                raise ValueError(f"a link into {key} starts at {source}, which is no neuron.")
            links.append(Link(ids[source], chain[0], weight, synchronous and source in nodes))
        for stage, before, number in zip(later, chain, chain[1:], strict=False):
            neurons.append(Neuron(number, stage.activation, stage.shift))
            links.append(Link(before, number, stage.gain))
    return Genome(len(inputs), len(outputs), neurons=neurons, links=links)


def _absorb_gain(gain: float, node: Node) -> tuple[str, list[float]]:
    """Return an aggregation and weights that compute ``gain`` times the aggregate of ``node``."""
    aggregation, weights = node.aggregation, list(node.weights.values())
    if aggregation == "product":
        return aggregation, [gain * weight for weight in weights[:1]] + weights[1:]
    if aggregation == "mean":
        return "sum", [gain * weight / len(weights) for weight in weights]
    if (
        aggregation == "maxabs"
    ):  # Ties go to the first link, but a genome does not store link order.
        weights = [weight * (1 - index * _TIE_BREAK) for index, weight in enumerate(weights)]
    if gain < 0:
        aggregation = {"max": "min", "min": "max"}.get(aggregation, aggregation)
    return aggregation, [gain * weight for weight in weights]
