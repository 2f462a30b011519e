"""The forward pass of one network or a population, on one sample or a batch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evolution.neat.kernels.activations import apply_activation
from evolution.neat.kernels.aggregations import SUM, aggregate_inputs, get_link_term
from evolution.neat.kernels.genes import NEURONS, Floats, Genomes, Ints, Records, get_genes
from evolution.neat.kernels.jit import fused, inline, kernel

CACHE_LINE_FLOATS = 8
"""The number of floats in a cache line."""


class CompiledNetwork(NamedTuple):
    """The arrays of one network, in a form that numba functions accept."""

    inputs: int
    outputs: int
    neurons: Records
    links: Records
    memory: Floats  # (2 * slots, 1): the current values, then those of the previous step


class CompiledPopulation(NamedTuple):
    """The arrays of a population's networks, in a form that numba functions accept."""

    genomes: Genomes
    memory: Floats  # The concatenated states of all networks.


@inline
def member(wirings: CompiledPopulation, index: int) -> CompiledNetwork:
    """Select one network of a population. Callable from numba code.

    Args:
        wirings: The value of ``networks.wirings``.
        index: The network's index.

    Returns:
        The argument ``wiring`` of ``activate`` and ``reset``. It shares its state with ``wirings``.

    Raises:
        IndexError: ``index`` is out of range.
    """
    genomes = wirings.genomes
    if index < 0 or index >= len(genomes.starts) - 1:
        raise IndexError("index is out of range.")
    neurons, links = get_genes(genomes, index)
    start = 2 * (index * genomes.inputs + genomes.starts[index, NEURONS])
    memory = wirings.memory[start : start + 2 * (genomes.inputs + len(neurons))]
    return CompiledNetwork(genomes.inputs, genomes.outputs, neurons, links, memory)


@kernel
def activate(wiring: CompiledNetwork, observation: Floats, action: Floats) -> None:
    """Advance a network by one step. Callable from numba code.

    Args:
        wiring: ``network.wiring``, or the result of ``member``.
        observation: The input, a float64 array of shape (inputs,).
        action: A float64 array of shape (outputs,) that receives the output.

    Raises:
        ValueError: ``observation`` or ``action`` has the wrong length.
    """
    if len(observation) != wiring.inputs or len(action) != wiring.outputs:
        raise ValueError("activate needs one observation per input and one action per output.")
    step_network(wiring.neurons, wiring.links, wiring.memory, observation, action)


@kernel
def activate_member(
    wirings: CompiledPopulation, index: int, observation: Floats, action: Floats
) -> None:
    """Advance one network of a population by one step. Callable from numba code.

    It is faster than ``member`` followed by ``activate`` when networks alternate at each step.

    Args:
        wirings: The value of ``networks.wirings``.
        index: The network's index.
        observation: The input, a float64 array of shape (inputs,).
        action: A float64 array of shape (outputs,) that receives the output.

    Raises:
        IndexError: ``index`` is out of range.
        ValueError: ``observation`` or ``action`` has the wrong length.
    """
    activate(member(wirings, index), observation, action)


@kernel
def reset(wiring: CompiledNetwork) -> None:
    """Set a network's recurrent state to zero. Callable from numba code.

    Args:
        wiring: ``network.wiring``, or the result of ``member``.
    """
    for slot in range(len(wiring.memory)):
        wiring.memory[slot, 0] = 0.0


@kernel
def step_network(
    neurons: Records, links: Records, memory: Floats, row: Floats, out: Floats
) -> None:
    """Advance one network by one step: ``row`` (inputs,) -> ``out`` (outputs,)."""
    inputs, slots = len(row), len(row) + len(neurons)
    for slot in range(slots):
        memory[slots + slot, 0] = memory[slot, 0]
    for slot in range(inputs):
        memory[slot, 0] = row[slot]
    for order_index in range(len(neurons)):  # The sum stays in a register.
        position = neurons[order_index]["order"]
        neuron = neurons[position]
        total, incoming = neuron["bias"], links[neuron["first"] : neuron["last"]]
        if neuron["aggregation"] != SUM and len(incoming):
            total += aggregate_inputs(neuron["aggregation"], incoming, memory, slots, 0)
        else:
            for link in incoming:
                weight, source = get_link_term(link, memory, slots)
                total += weight * source[0]
        memory[inputs + position, 0] = total
        apply_activation(neuron["activation"], memory[inputs + position], 1)
    for output in range(len(out)):
        out[output] = memory[inputs + output, 0]


@kernel
def step_population(
    wirings: CompiledPopulation, observations: Floats, alive: NDArray[np.bool_], out: Floats
) -> None:
    """Advance each network for which ``alive`` is true by one step.

    ``observations`` has shape (size, inputs), and ``out`` has shape (size, outputs).
    """
    for index in range(len(observations)):
        if alive[index]:
            wiring = member(wirings, index)
            step_network(
                wiring.neurons, wiring.links, wiring.memory, observations[index], out[index]
            )


@kernel
def run_sequence(wirings: CompiledPopulation, rows: Floats, out: Floats) -> None:
    """Run every network one step per row: ``rows`` (rows, inputs) -> (size, rows, outputs)."""
    for index in range(len(out)):
        wiring = member(wirings, index)
        for row in range(len(rows)):
            step_network(wiring.neurons, wiring.links, wiring.memory, rows[row], out[index, row])


@kernel
def run_table(genomes: Genomes, rows: Floats, values: Floats, out: Floats) -> None:
    """Run feed-forward networks: ``rows`` (rows, inputs) -> ``out`` (size, rows, outputs).

    ``values`` (max slots, block) is scratch space for a block of rows that stays in the CPU cache.
    Its width is a multiple of ``CACHE_LINE_FLOATS``.
    """
    inputs, block = genomes.inputs, values.shape[1]
    for start in range(0, len(rows), block):
        width = min(block, len(rows) - start)
        padded = -(-width // CACHE_LINE_FLOATS) * CACHE_LINE_FLOATS  # Full SIMD vectors are faster.
        for row in range(width):
            for slot in range(inputs):
                values[slot, row] = rows[start + row, slot]
        for index in range(len(out)):
            neurons, links = get_genes(genomes, index)
            _forward_block(inputs, neurons, links, values, padded)
            results = out[index, start:]
            for output in range(genomes.outputs):
                for row in range(width):
                    results[row, output] = values[inputs + output, row]


@fused
def _forward_block(
    inputs: int, neurons: Records, links: Records, values: Floats, width: int
) -> None:
    """Compute each neuron's row of ``values`` (slots, width) from the input rows."""
    slots = inputs + len(neurons)
    for order_index in range(len(neurons)):
        position = neurons[order_index]["order"]
        neuron, total = neurons[position], values[inputs + position]
        bias, link, last = neuron["bias"], neuron["first"], neuron["last"]
        for row in range(width):
            total[row] = bias
        if neuron["aggregation"] != SUM and link < last:
            for row in range(width):
                total[row] += aggregate_inputs(
                    neuron["aggregation"], links[link:last], values, slots, row
                )
            link = last
        while link + 4 <= last:  # Unrolled, since memory access dominates the cost.
            a, w = get_link_term(links[link], values, slots)
            b, x = get_link_term(links[link + 1], values, slots)
            c, y = get_link_term(links[link + 2], values, slots)
            d, z = get_link_term(links[link + 3], values, slots)
            for row in range(width):
                total[row] = total[row] + a * w[row] + b * x[row] + c * y[row] + d * z[row]
            link += 4
        while link < last:
            a, w = get_link_term(links[link], values, slots)
            for row in range(width):
                total[row] += a * w[row]
            link += 1
        apply_activation(neuron["activation"], total, width)


@kernel
def count_max_neurons(starts: Ints) -> int:
    """Return the highest neuron count of any genome delimited by ``starts``."""
    max_count = 0
    for index in range(len(starts) - 1):
        max_count = max(max_count, starts[index + 1, NEURONS] - starts[index, NEURONS])
    return max_count
