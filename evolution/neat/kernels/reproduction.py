"""Creates offspring by crossover and mutation."""

from evolution.neat.kernels.genes import (
    LINKS,
    NEURONS,
    GenomeBuffer,
    Genomes,
    Ints,
    Records,
    close_buffer,
    copy_to_buffer,
    get_genes,
    open_buffer,
)
from evolution.neat.kernels.jit import helper, kernel
from evolution.neat.kernels.mutation import (
    PackedSettings,
    clip_weight,
    get_weight_unit,
    mutate_structure,
    mutate_weights,
    sample_activation,
    sample_weight,
)
from evolution.neat.kernels.random import RngState, sample_normal, sample_uniform

COPY = -1
"""As the second parent's index: the child is an exact copy of the first parent."""


@kernel
def breed_children(
    genomes: Genomes, parents: Ints, packed: Records, rng: RngState, out: Genomes
) -> None:
    """Fill ``out`` with one child per row of ``parents`` (size, 2), the fitter parent first."""
    settings = packed[0]
    for index in range(len(parents)):
        first, second = parents[index, 0], parents[index, 1]
        child = open_buffer(out, index)
        copy_to_buffer(genomes, first, child)
        if second != COPY:
            rate = settings["mutate_weights_rate"]
            if second != first:
                mate_neurons, mate_links = get_genes(genomes, second)
                _cross_genes(child, mate_neurons, mate_links, settings, rng)
                rate *= settings["crossed_weights_share"]
            if sample_uniform(rng) < rate:
                mutate_weights(child, settings, rng)
            mutate_structure(child, settings, rng)
        close_buffer(out.starts, index)


@helper
def _cross_genes(
    child: GenomeBuffer, neurons: Records, links: Records, settings: PackedSettings, rng: RngState
) -> None:
    """Combine the matching genes of ``child`` and the mate's ``neurons`` and ``links``.

    The structure of ``child`` does not change.
    """
    blend = sample_uniform(rng) < settings["blend_rate"]
    blend_fraction = 0.5 + settings["blend_spread"] * sample_normal(rng)
    other = 0
    for link in child.links[: child.used[LINKS]]:
        while other < len(links) and links[other]["innovation"] < link["innovation"]:
            other += 1
        if other < len(links) and links[other]["innovation"] == link["innovation"]:
            fraction = blend_fraction if blend else 1.0 * (sample_uniform(rng) < 0.5)
            link["weight"] = _blend_values(
                link["weight"], links[other]["weight"], fraction, settings
            )
    other = 0
    for neuron in child.neurons[: child.used[NEURONS]]:
        while other < len(neurons) and neurons[other]["id"] < neuron["id"]:
            other += 1
        if other < len(neurons) and neurons[other]["id"] == neuron["id"]:
            fraction = blend_fraction if blend else 1.0 * (sample_uniform(rng) < 0.5)
            neuron["bias"] = _blend_values(
                neuron["bias"], neurons[other]["bias"], fraction, settings
            )
            if fraction > 0.5:
                neuron["activation"] = neurons[other]["activation"]


@helper
def _blend_values(value: float, other: float, fraction: float, settings: PackedSettings) -> float:
    return clip_weight((1 - fraction) * value + fraction * other, settings)


@kernel
def randomize_genes(genomes: Genomes, packed: Records, rng: RngState) -> None:
    """Resample every activation, bias and weight of ``genomes``."""
    settings = packed[0]
    for index in range(len(genomes.starts) - 1):
        neurons, links = get_genes(genomes, index)
        for position in range(len(neurons)):
            neuron = neurons[position]
            neuron["activation"] = sample_activation(position < genomes.outputs, settings, rng)
            scale = settings["first_weight_size"] * get_weight_unit(neuron["activation"])
            neuron["bias"] = sample_weight(scale * settings["bias_scale"], settings, rng)
            for link in links[neuron["first"] : neuron["last"]]:
                link["weight"] = sample_weight(scale, settings, rng)
