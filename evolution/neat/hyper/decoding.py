"""Queries CPPNs for a substrate's weights, and decodes these into ordinary flat genomes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evolution.neat.activations import CODES
from evolution.neat.genome import Networks
from evolution.neat.hyper.substrate import Substrate
from evolution.neat.kernels.genes import (
    LINK,
    LINKS,
    NEURON,
    NEURONS,
    Floats,
    Genomes,
    Ints,
    Records,
    encode_innovation,
)
from evolution.neat.kernels.jit import kernel

_BLOCK_FLOAT_COUNT = 2**20  # The maximum number of CPPN inputs and outputs in memory.
GROUP_BYTES = 2**28
"""The memory limit of a group of decoded networks. A single network may exceed it."""


class Weights(NamedTuple):
    """The weight matrix and the biases of one layer, for one network or several."""

    links: Floats  # (..., targets, sources), with 0 for no link
    biases: Floats  # (..., targets)


def query_weights(cppns: Genomes, substrate: Substrate) -> Iterator[Weights]:
    """Yield the weights of each layer. A bias is queried as a link from the origin."""
    networks, origin = (
        Networks.from_arrays(cppns, recurrent=False),
        np.zeros((1, substrate.dimensions)),
    )
    output = 0
    for sources, layer in zip(substrate.positions[:-1], substrate.layers, strict=True):
        links = _query_output(networks, output, substrate, sources, layer.positions, layer.gain)
        if layer.bias:
            biases = _query_output(networks, output + 1, substrate, origin, layer.positions, 1.0)[
                :, :, 0
            ]
        else:
            biases = np.zeros((cppns.size, len(layer)))
        yield Weights(links, biases)
        output += 1 + layer.bias


def _query_output(
    cppns: Networks,
    output: int,
    substrate: Substrate,
    sources: Floats,
    targets: Floats,
    gain: float,
) -> Floats:
    """Return CPPN output ``output`` for every pair, with shape (size, targets, sources)."""
    pairs, threshold = len(targets) * len(sources), substrate.threshold
    weights = np.empty((len(cppns), pairs))
    block = max(1, _BLOCK_FLOAT_COUNT // (cppns.inputs + len(cppns) * cppns.outputs))
    for start in range(0, pairs, block):
        target, source = np.divmod(np.arange(start, min(start + block, pairs)), len(sources))
        outputs = cppns(_build_features(sources[source], targets[target], substrate))[:, :, output]
        outputs -= outputs.clip(-threshold, threshold)
        np.multiply(outputs, gain, out=weights[:, start : start + block])
    return weights.reshape(len(cppns), len(targets), len(sources))


def _build_features(sources: Floats, targets: Floats, substrate: Substrate) -> Floats:
    """Return the CPPN inputs for each pair of rows in ``sources`` and ``targets``."""
    offsets = targets - sources
    distances = np.sqrt(np.einsum("ij,ij->i", offsets, offsets))[:, None]
    features = {"source": sources, "target": targets, "offset": offsets, "distance": distances}
    return np.hstack([features[name] for name in substrate.features])


def decode_networks(
    genomes: Genomes, recurrent: bool, substrate: Substrate | None
) -> Iterator[Networks]:
    """Yield the networks of ``genomes`` in order: all at once, or in groups for a substrate."""
    if substrate is None:
        yield Networks.from_arrays(genomes, recurrent)
        return
    members, group_size = np.arange(genomes.size), compute_group_size(substrate)
    for start in range(0, genomes.size, group_size):
        cppns = genomes.take(members[start : start + group_size])
        yield Networks.from_arrays(decode_genomes(cppns, substrate), recurrent)


def decode_genomes(cppns: Genomes, substrate: Substrate) -> Genomes:
    """Return the flat genomes that ``cppns`` generate on ``substrate``."""
    layers, template = list(query_weights(cppns, substrate)), _build_neuron_template(substrate)
    starts = np.zeros((cppns.size + 1, 2), np.int64)
    starts[:, NEURONS] = len(template) * np.arange(cppns.size + 1)
    counts = [np.count_nonzero(layer.links, axis=(1, 2)) for layer in layers]
    starts[1:, LINKS] = np.sum(counts, axis=0).cumsum()
    neurons, links = np.tile(template, cppns.size), np.empty(starts[-1, LINKS], LINK)
    genomes = Genomes(substrate.inputs, substrate.outputs, neurons, links, starts)
    slots, used = _compute_first_slots(substrate), np.zeros(cppns.size, np.int64)
    for index in np.argsort(slots[1:]):  # Links are sorted by their targets.
        weights, biases = layers[index]
        _write_links(
            weights, np.ascontiguousarray(biases), slots[index], slots[index + 1], used, genomes
        )
    return genomes


def compute_group_size(substrate: Substrate) -> int:
    """Return the number of networks on ``substrate`` that fit in ``GROUP_BYTES``, at least 1."""
    neurons, float_bytes = sum(map(len, substrate.positions)), np.float64().itemsize
    network_bytes = substrate.links * (LINK.itemsize + float_bytes) + neurons * (
        NEURON.itemsize + 3 * float_bytes
    )
    return max(1, GROUP_BYTES // network_bytes)


def _compute_first_slots(substrate: Substrate) -> list[int]:
    """Return each layer's first slot, inputs first. Output slots precede hidden slots."""
    widths = [substrate.inputs + substrate.outputs, *map(len, substrate.layers[:-1])]
    return [0, *np.cumsum(widths)[:-1].tolist(), substrate.inputs]


def _build_neuron_template(substrate: Substrate) -> Records:
    """Return the neuron records that all networks on ``substrate`` share."""
    *hidden, outputs = substrate.layers
    layers = [outputs, *hidden]
    codes = [CODES[layer.activation] for layer in layers]
    neurons = np.zeros(sum(map(len, layers)), NEURON)
    neurons["id"] = substrate.inputs + np.arange(len(neurons))
    neurons["activation"] = np.repeat(codes, list(map(len, layers)))
    neurons["order"] = np.roll(np.arange(len(neurons)), -len(outputs))
    return neurons


@kernel
def _write_links(
    weights: Floats, biases: Floats, first_source: int, first_target: int, used: Ints, out: Genomes
) -> None:
    """Append a layer's ``weights`` (size, targets, sources) to the genomes in ``out``.

    ``used`` (size,) holds each genome's link count, and is updated.
    """
    size, targets, sources = weights.shape
    for index in range(size):
        links, count = out.links[out.starts[index, LINKS] :], used[index]
        for row in range(targets):
            target = first_target + row
            neuron = out.neurons[out.starts[index, NEURONS] + target - out.inputs]
            neuron["bias"], neuron["first"] = biases[index, row], count
            for column in range(sources):
                source, weight = first_source + column, weights[index, row, column]
                if weight != 0:
                    link = links[count]
                    link["weight"] = weight
                    link["source"], link["target"] = source, target
                    link["innovation"] = encode_innovation(source, target, False)
                    count += 1
            neuron["last"] = count
        used[index] = count
