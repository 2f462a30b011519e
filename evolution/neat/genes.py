"""Neurons, links and the graph that they form, with the validation that kernels rely on."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evolution.core.errors import GraphError
from evolution.core.validation import check_choice, check_float, check_int
from evolution.neat.activations import CODES, NAMES, check_activation
from evolution.neat.kernels.aggregations import AGGREGATIONS, SUM
from evolution.neat.kernels.genes import (
    LINK,
    MAX_ID,
    NEURON,
    GenomeBuffer,
    Genomes,
    Ints,
    Records,
    decode_innovation,
    encode_innovation,
    rebuild_topology,
)
from evolution.neat.kernels.mutation import REROUTED_LINKS
from evolution.neat.kernels.random import RngState
from evolution.neat.kernels.reproduction import breed_children
from evolution.neat.settings import MAX_INPUTS, MAX_LINKS, MAX_NEURONS, ActivationNames, Settings


class Neuron(NamedTuple):
    """An output or hidden neuron: ``activation(bias + aggregation(weight * source))``.

    Args:
        id: The neuron's id. Inputs have the ids from 0, followed by the outputs.
        activation: A name in ``neat.ACTIVATIONS``, or one registered with ``add_activation``.
        bias: The constant added before the activation.
        aggregation: ``"sum"``, ``"product"``, ``"max"``, ``"min"``, ``"maxabs"`` or ``"median"``.
    """

    id: int
    activation: str = "sigmoid"
    bias: float = 0.0
    aggregation: str = "sum"


class Link(NamedTuple):
    """A weighted connection between two neurons.

    Args:
        source: The id of an input or a neuron.
        target: The id of an output or hidden neuron.
        weight: The factor applied to the source's value.
        delayed: Whether it carries the source's value from the previous step.
    """

    source: int
    target: int
    weight: float = 1.0
    delayed: bool = False

    @property
    def innovation(self) -> int:
        """The innovation number, which encodes ``source``, ``target`` and ``delayed``."""
        return encode_innovation(self.source, self.target, self.delayed)


class GenomeGraph:
    """The read-only properties of a genome whose arrays are in ``flat``."""

    flat: Genomes

    @property
    def inputs(self) -> int:
        """The number of inputs."""
        return self.flat.inputs

    @property
    def outputs(self) -> int:
        """The number of outputs."""
        return self.flat.outputs

    @cached_property
    def neurons(self) -> tuple[Neuron, ...]:
        """The output neurons, then the hidden neurons, sorted by id."""
        rows = self.flat.neurons[list(Neuron._fields)].tolist()
        return tuple(
            Neuron(neuron_id, NAMES[activation], bias, AGGREGATIONS[aggregation])
            for neuron_id, activation, bias, aggregation in rows
        )

    @cached_property
    def links(self) -> tuple[Link, ...]:
        """The links, sorted by innovation number."""
        links = []
        for innovation, weight in self.flat.links[["innovation", "weight"]].tolist():
            source, target, delayed = decode_innovation(innovation)
            links.append(Link(source, target, weight, delayed))
        return tuple(links)

    @property
    def hidden(self) -> tuple[int, ...]:
        """The ids of the hidden neurons."""
        return tuple(self.flat.neurons["id"][self.outputs :].tolist())

    @property
    def activation_names(self) -> ActivationNames:
        """The activations of the output neurons and of the hidden neurons."""
        names = [neuron.activation for neuron in self.neurons]
        return ActivationNames(output=names[: self.outputs], hidden=names[self.outputs :])

    @property
    def recurrent(self) -> bool:
        """Whether any link is delayed."""
        return self.flat.recurrent

    @property
    def size(self) -> int:
        """The number of hidden neurons and links."""
        return len(self.flat.neurons) - self.outputs + len(self.flat.links)

    @property
    def depths(self) -> dict[int, int]:
        """The depth of each id, in topological order.

        An input has depth 0, and a neuron has 1 more than its deepest undelayed source.
        """
        depths = dict.fromkeys(range(self.inputs), 0)
        ordered_neurons = self.flat.neurons[self.flat.neurons["order"]]
        for neuron_id, first, last in ordered_neurons[["id", "first", "last"]].tolist():
            sources = (link.source for link in self.links[first:last] if not link.delayed)
            depths[neuron_id] = 1 + max((depths[source] for source in sources), default=0)
        return depths

    @property
    def depth(self) -> int:
        """The maximum depth of an output neuron."""
        depths = self.depths
        return max(depths[self.inputs + output] for output in range(self.outputs))


def check_counts(inputs: object, outputs: object) -> tuple[int, int]:
    return check_int("inputs", inputs, 1, MAX_INPUTS), check_int("outputs", outputs, 1, MAX_NEURONS)


def check_size(neurons: int, links: int) -> None:
    """Raise ``GraphError`` if the counts exceed ``MAX_NEURONS`` or ``MAX_LINKS``."""
    if neurons > MAX_NEURONS or links > MAX_LINKS:
        raise GraphError(
            f"A genome holds at most {MAX_NEURONS} neurons and {MAX_LINKS} links, "
            f"and this one needs {neurons} and {links}."
        )


def pack_genome(
    inputs: int, outputs: int, neurons: Sequence[Neuron], links: Sequence[Link]
) -> Genomes:
    """Validate ``neurons`` and ``links``, add any missing outputs, and return the arrays."""
    check_size(len(neurons), len(links))
    rows = [_check_neuron(neuron, inputs) for neuron in neurons]
    missing = set(range(inputs, inputs + outputs)) - {row[0] for row in rows}
    rows += [(neuron_id, CODES["sigmoid"], 0.0, SUM) for neuron_id in missing]
    records = np.zeros(len(rows), NEURON)
    records[["id", "activation", "bias", "aggregation"]] = sorted(rows)
    unlinked = Genomes.from_genes(inputs, outputs, records, np.zeros(0, LINK))
    checked = [check_link(link) for link in links]
    return copy_with_links(unlinked, [link[0] for link in checked], [link[1] for link in checked])


def copy_with_links(genome: Genomes, innovations: Any, weights: ArrayLike) -> Genomes:
    """Return a validated copy of ``genome`` with the additional links ``innovations``."""
    added = np.zeros(len(innovations), LINK)
    added["innovation"], added["weight"] = innovations, weights
    links = np.concatenate([genome.links, added], dtype=LINK)
    links, neurons = links[links["innovation"].argsort(kind="stable")], genome.neurons.copy()
    check_genes(genome.inputs, genome.outputs, neurons, links)
    return Genomes.from_genes(genome.inputs, genome.outputs, neurons, links)


def create_offspring(genomes: Genomes, parents: Ints, settings: Settings, rng: RngState) -> Genomes:
    """Return one child per row of ``parents`` (size, 2), whose indices must be in range."""
    # A split adds a neuron, two links and the neuron's own; one more link may be added at random.
    extra_link_count = max(REROUTED_LINKS, 3 + settings.feature_inputs)
    children = genomes.allocate_children(parents[:, 0].copy(), 1, extra_link_count)
    breed_children(genomes, parents, settings.packed, rng, children)
    neurons, links = children.starts[-1].tolist()
    return Genomes(
        *genomes[:2], children.neurons[:neurons], children.links[:links], children.starts
    )


def check_genes(inputs: int, outputs: int, neurons: Records, links: Records) -> None:
    """Raise ``GraphError`` unless the arrays are a valid genome; recompute derived fields."""
    check_size(len(neurons), len(links))
    ids = neurons["id"].tolist()
    if ids != sorted(set(ids)) or ids[:outputs] != list(range(inputs, inputs + outputs)):
        raise GraphError("Each output and hidden neuron must appear once.")
    if not NAMES.keys() >= set(neurons["activation"].tolist()):
        raise GraphError("A neuron has an unknown activation. Call neat.add_activation first.")
    if not all(0 <= code < len(AGGREGATIONS) for code in neurons["aggregation"].tolist()):
        raise GraphError("A neuron has an unknown aggregation.")
    _check_link_ends(inputs, neurons["id"].copy(), links["innovation"].copy())
    if not rebuild_topology(
        GenomeBuffer(inputs, outputs, neurons, links, np.array([len(neurons), len(links)]))
    ):
        raise GraphError(
            "The links form a cycle. In a recurrent network, make one of them delayed."
        )


def _check_link_ends(inputs: int, ids: Records, innovations: Any) -> None:
    """Raise ``GraphError`` if a link is a duplicate or refers to an id not in ``ids``."""

    def is_unknown(numbers: Any) -> Any:
        return ids.take(ids.searchsorted(numbers), mode="clip") != numbers

    sources, targets, _ = decode_innovation(innovations)
    errors = {
        "A link ends at {1}, which is no output or hidden neuron.": is_unknown(targets),
        "A link starts at {0}, which is no neuron.": is_unknown(sources) & (sources >= inputs),
        "There is a link from {0} to {1} already.": innovations[:-1] >= innovations[1:],
    }
    for message, is_invalid in errors.items():
        if is_invalid.any():
            raise GraphError(message.format(*decode_innovation(innovations[is_invalid.argmax()])))


def check_genomes(genomes: Genomes) -> Genomes:
    """Return ``genomes``, read from a file, or raise ``GraphError`` if they are invalid."""
    _, _, neurons, links, starts = genomes
    if (neurons.dtype, links.dtype, starts.dtype) != (NEURON, LINK, np.dtype(np.int64)) or not (
        (neurons.ndim, links.ndim, starts.shape[1:]) == (1, 1, (2,))
        and starts.flags.c_contiguous
        and starts[[0, -1]].tolist() == [[0, 0], [len(neurons), len(links)]]
        and (starts[:-1] <= starts[1:]).all()
    ):
        raise GraphError("The arrays neurons, links and starts are inconsistent.")
    for index in range(genomes.size):
        check_genes(genomes.inputs, genomes.outputs, *genomes.get_genes(index))
    return genomes


def _check_neuron(neuron: Neuron, inputs: int) -> tuple[int, int, float, int]:
    check_choice("aggregation", neuron.aggregation, AGGREGATIONS)
    return (
        check_int("A neuron's id", neuron.id, inputs, MAX_ID),
        check_activation("activation", neuron.activation),
        check_float("bias", neuron.bias),
        AGGREGATIONS.index(neuron.aggregation),
    )


def check_link(link: Link) -> tuple[int, float]:
    """Validate ``link``, and return its innovation number and weight."""
    check_choice("delayed", link.delayed, (False, True))
    source = check_int("A link's source", link.source, 0, MAX_ID)
    target = check_int("A link's target", link.target, 0, MAX_ID)
    return encode_innovation(source, target, link.delayed), check_float("weight", link.weight)
