"""Reads the text that MultiNEAT's ``Genome.Save`` writes."""

import graphlib
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

from evolution.core.validation import check_choice, check_float, check_int
from evolution.neat.foreign.conversion import Node, Stage, assemble_genome
from evolution.neat.genome import Genome
from evolution.neat.serialization import MAX_BYTES, read_text
from evolution.neat.settings import MAX_INPUTS, MAX_LINKS, MAX_NEURONS
from evolution.storage.run_directory import PathLike

_INPUT, _BIAS, _HIDDEN, _OUTPUT = 1, 2, 3, 4
_MAX_GENES = MAX_INPUTS + MAX_NEURONS + MAX_LINKS


class _Neuron(NamedTuple):
    id: int
    type: int
    split_y: float
    activation: int
    a: float
    b: float
    time_constant: float
    bias: float


class _Link(NamedTuple):
    source: int
    target: int
    innovation: int
    recurrent: int
    weight: float


_GENES = {"Neuron": _Neuron, "Link": _Link}


def load_multineat_genome(
    path: PathLike, *, stepwise: bool = False, internal_bias: bool = False
) -> Genome:
    """Load a genome saved by MultiNEAT. Links from its bias input become neuron biases.

    Args:
        path: A file written by ``Genome.Save``.
        stepwise: Make each call equal one ``Activate``. It is implied by a recurrent link or a
            cycle. Otherwise a call returns the outputs to which ``Activate`` converges.
        internal_bias: Add each neuron's bias field, as ``ActivateUseInternalBias`` does.

    Returns:
        The equivalent genome, without the constant input.

    Raises:
        FormatError: The file is invalid, or does not hold exactly one genome.
    """
    parse = partial(_parse_genome, stepwise=stepwise, internal_bias=internal_bias)
    return read_text(path, "MultiNEAT genome", MAX_BYTES, parse)


def _parse_genome(text: str, *, stepwise: bool, internal_bias: bool) -> Genome:
    genes = _parse_genes(text)
    neurons = [gene for gene in genes if isinstance(gene, _Neuron)]
    links = [gene for gene in genes if isinstance(gene, _Link)]
    if len({neuron.id for neuron in neurons}) < len(neurons):
        raise ValueError("two of its neurons have the same id.")
    inputs, bias_ids, outputs = (
        [neuron.id for neuron in neurons if neuron.type == kind]
        for kind in (_INPUT, _BIAS, _OUTPUT)
    )
    weights: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for link in links:
        weights[link.target][link.source] += link.weight
    stepwise = stepwise or any(link.recurrent for link in links) or _has_cycle(weights)
    nodes = {}
    for neuron in neurons:
        check_choice(f"neuron {neuron.id}'s type", neuron.type, (_INPUT, _BIAS, _HIDDEN, _OUTPUT))
        if neuron.type in (_HIDDEN, _OUTPUT):
            incoming = weights.pop(neuron.id, {})
            bias = sum(incoming.pop(source) for source in incoming.keys() & bias_ids)
            if internal_bias:
                bias += neuron.bias
            nodes[neuron.id] = Node(_convert_activation(neuron), incoming, bias)
    if weights:
        raise ValueError(f"a link ends at {min(weights)}, which is no output or hidden neuron.")
    return assemble_genome(inputs, outputs, nodes, synchronous=stepwise)


def _parse_genes(text: str) -> list[_Neuron | _Link]:
    if (genomes := text.count("GenomeStart")) != 1:
        raise ValueError(f"it holds {genomes} genomes. Genome.Save writes one, from GenomeStart.")
    if "GenomeEnd" not in text:
        raise ValueError("it is cut short: it has no GenomeEnd.")
    if text.count("Neuron") + text.count("Link") > _MAX_GENES:
        raise ValueError(f"it has more than {_MAX_GENES} neurons and links.")
    genes = []
    for number, line in enumerate(text.splitlines(), 1):
        words = line.split()
        if words and words[0] not in ("GenomeStart", "GenomeEnd"):
            try:
                genes.append(_parse_gene(*words))
            except ValueError as error:
                raise ValueError(f"in line {number}, {error}") from error
    return genes


def _parse_gene(word: str, *values: str) -> _Neuron | _Link:
    check_choice("the first word", word, _GENES)
    kinds: dict[str, Any] = _GENES[word].__annotations__
    if len(values) != len(kinds):
        raise ValueError(f"a {word} needs {len(kinds)} numbers, got {len(values)}.")
    numbers = [kind(value) for kind, value in zip(kinds.values(), values, strict=True)]
    for name, number in zip(kinds, numbers, strict=True):
        check_float(name, number)
    gene: _Neuron | _Link = _GENES[word](*numbers)
    return gene


def _has_cycle(sources: dict[int, dict[int, float]]) -> bool:
    try:
        graphlib.TopologicalSorter(sources).prepare()
    except graphlib.CycleError:
        return True
    return False


def _convert_activation(neuron: _Neuron) -> list[Stage]:
    """Return the stages that compute the MultiNEAT activation of ``neuron``."""
    a, b = neuron.a, neuron.b
    signed, unsigned = Stage("linear", 2.0, -1.0), Stage("linear", 0.5, 0.5)
    gauss = [Stage("square"), Stage("exp", -a, b)]
    by_number = [
        [Stage("tanh", a / 2, b / 2)],  # The signed sigmoid.
        [Stage("sigmoid", a, b)],
        [Stage("tanh", a)],
        [Stage("cube"), Stage("tanh", a)],
        [Stage("step", shift=-b), signed],
        [Stage("step", shift=-b - 0.5)],
        [*gauss, signed],
        gauss,
        [Stage("abs", shift=b)],
        [Stage("sin", a, b)],
        [Stage("sin", a, b), unsigned],
        [Stage("linear", shift=b)],
        [Stage("relu")],
        [Stage("softplus")],
    ]
    name = f"neuron {neuron.id}'s activation"
    return by_number[check_int(name, neuron.activation, 0, len(by_number) - 1)]
