"""Structural edits of a genome, shared by ``Genome`` methods and random mutation.

The caller reserves capacity in the buffer for new genes, and calls ``rebuild_topology`` after an
insertion.
"""

from evolution.neat.kernels.aggregations import SUM
from evolution.neat.kernels.genes import (
    LINKS,
    NEURONS,
    GenomeBuffer,
    decode_innovation,
    encode_innovation,
    find_slot,
    is_delayed,
    rebuild_topology,
)
from evolution.neat.kernels.jit import helper, kernel

_FROM_INPUT, _TO_OUTPUT, _WAS_FROM_INPUT = 1, 2, 4


@helper
def find_link(buffer: GenomeBuffer, innovation: int) -> int:
    """Return the index of the link with number ``innovation``, or -1."""
    for position in range(buffer.used[LINKS]):
        if buffer.links[position]["innovation"] == innovation:
            return position
    return -1


@helper
def insert_link(buffer: GenomeBuffer, innovation: int, weight: float) -> None:
    """Insert a link into ``buffer``, keeping the links sorted by innovation number."""
    links, position = buffer.links, buffer.used[LINKS]
    while position > 0 and links[position - 1]["innovation"] > innovation:
        links[position] = links[position - 1]
        position -= 1
    links[position]["innovation"], links[position]["weight"] = innovation, weight
    buffer.used[LINKS] += 1


@helper
def insert_neuron(buffer: GenomeBuffer, neuron_id: int, activation: int, bias: float) -> None:
    """Insert a ``sum`` neuron into ``buffer``, keeping the neurons sorted by id."""
    neurons, position = buffer.neurons, buffer.used[NEURONS]
    while neurons[position - 1]["id"] > neuron_id:
        neurons[position] = neurons[position - 1]
        position -= 1
    neuron = neurons[position]
    neuron["id"], neuron["activation"], neuron["bias"] = neuron_id, activation, bias
    neuron["aggregation"] = SUM
    buffer.used[NEURONS] += 1


@helper
def delete_link(buffer: GenomeBuffer, position: int) -> None:
    """Delete the link at index ``position``."""
    buffer.used[LINKS] -= 1
    for later in range(position, buffer.used[LINKS]):
        buffer.links[later] = buffer.links[later + 1]


@kernel
def split_link(buffer: GenomeBuffer, position: int, neuron_id: int, activation: int) -> None:
    """Replace the link at ``position`` with a neuron: weight 1 in, the old weight out."""
    source, target, delayed = decode_innovation(buffer.links[position]["innovation"])
    weight = buffer.links[position]["weight"]
    delete_link(buffer, position)
    insert_neuron(buffer, neuron_id, activation, 0.0)
    insert_link(buffer, encode_innovation(source, neuron_id, delayed), 1.0)
    insert_link(buffer, encode_innovation(neuron_id, target, False), weight)
    rebuild_topology(buffer)


@kernel
def prune_link(buffer: GenomeBuffer, position: int) -> None:
    """Delete the link at ``position``, and hidden neurons cut off from inputs or outputs."""
    neurons = buffer.neurons[: buffer.used[NEURONS]]
    for neuron in neurons:
        neuron["mark"] = 0
    _mark_paths(buffer)
    for neuron in neurons:
        neuron["mark"] = _WAS_FROM_INPUT if neuron["mark"] & _FROM_INPUT else 0
    delete_link(buffer, position)
    _mark_paths(buffer)
    for neuron in neurons[buffer.outputs :]:
        disconnected = neuron["mark"] & (_FROM_INPUT | _WAS_FROM_INPUT) == _WAS_FROM_INPUT
        neuron["mark"] = disconnected or not neuron["mark"] & _TO_OUTPUT
    _delete_marked_neurons(buffer)


@kernel
def remove_neuron(buffer: GenomeBuffer, position: int) -> None:
    """Delete the hidden neuron at ``position``.

    Each path through it becomes a link whose weight is the product of the path's weights.
    """
    neuron_id, links = buffer.neurons[position]["id"], buffer.links
    # New links shift the old ones, so look the neuron's links up by number, not by position.
    incoming = _find_next_link(buffer, -1, neuron_id, True)
    while incoming >= 0:
        outgoing = _find_next_link(buffer, -1, neuron_id, False)
        while outgoing >= 0:
            first, second = links[find_link(buffer, incoming)], links[find_link(buffer, outgoing)]
            delayed = is_delayed(first) or is_delayed(second)
            bypass = encode_innovation(
                decode_innovation(incoming)[0], decode_innovation(outgoing)[1], delayed
            )
            weight = first["weight"] * second["weight"]
            existing = find_link(buffer, bypass)
            if existing < 0:
                insert_link(buffer, bypass, weight)
            else:
                links[existing]["weight"] += weight
            outgoing = _find_next_link(buffer, outgoing, neuron_id, False)
        incoming = _find_next_link(buffer, incoming, neuron_id, True)
    for other in range(buffer.used[NEURONS]):
        buffer.neurons[other]["mark"] = other == position
    _delete_marked_neurons(buffer)


@helper
def _find_next_link(buffer: GenomeBuffer, after: int, neuron_id: int, is_incoming: bool) -> int:
    """Return the lowest innovation number above ``after`` into or out of ``neuron_id``.

    Self-loops are skipped. Returns -1 if there is no such link.
    """
    for link in buffer.links[: buffer.used[LINKS]]:
        source, target, _ = decode_innovation(link["innovation"])
        end = target if is_incoming else source
        if link["innovation"] > after and end == neuron_id and source != target:
            return int(link["innovation"])
    return -1


@helper
def _mark_paths(buffer: GenomeBuffer) -> None:
    """Set ``_FROM_INPUT`` on neurons that an input reaches, and ``_TO_OUTPUT`` on neurons that
    reach an output.
    """
    neurons = buffer.neurons
    for output in neurons[: buffer.outputs]:
        output["mark"] |= _TO_OUTPUT
    changed = True
    while changed:
        changed = False
        for link in buffer.links[: buffer.used[LINKS]]:
            source, target = link["source"] - buffer.inputs, neurons[link["target"] - buffer.inputs]
            if (source < 0 or neurons[source]["mark"] & _FROM_INPUT) and not target[
                "mark"
            ] & _FROM_INPUT:
                target["mark"] |= _FROM_INPUT
                changed = True
            if (
                source >= 0
                and target["mark"] & _TO_OUTPUT
                and not neurons[source]["mark"] & _TO_OUTPUT
            ):
                neurons[source]["mark"] |= _TO_OUTPUT
                changed = True


@helper
def _delete_marked_neurons(buffer: GenomeBuffer) -> None:
    """Delete the hidden neurons whose ``mark`` is nonzero, and their links."""
    neurons, links, kept_count = buffer.neurons, buffer.links, 0
    for position in range(buffer.used[LINKS]):
        source, target, _ = decode_innovation(links[position]["innovation"])
        if not (_is_marked(buffer, source) or _is_marked(buffer, target)):
            links[kept_count] = links[position]
            kept_count += 1
    buffer.used[LINKS], kept_count = kept_count, buffer.outputs
    for position in range(buffer.outputs, buffer.used[NEURONS]):
        if not neurons[position]["mark"]:
            neurons[kept_count] = neurons[position]
            kept_count += 1
    buffer.used[NEURONS] = kept_count
    rebuild_topology(buffer)


@helper
def _is_marked(buffer: GenomeBuffer, neuron_id: int) -> bool:
    position = find_slot(buffer, neuron_id) - buffer.inputs
    return bool(position >= buffer.outputs and buffer.neurons[position]["mark"] != 0)
