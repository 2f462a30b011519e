"""Random mutation of one genome."""

from typing import Any

import numpy as np

from evolution.neat.kernels import edit
from evolution.neat.kernels.activations import ACTIVATIONS, COMMON_COUNT, SIGMOID, STEEP_SIGMOID
from evolution.neat.kernels.genes import (
    LINKS,
    NEURONS,
    Floats,
    GenomeBuffer,
    Records,
    decode_innovation,
    encode_innovation,
    find_slot,
    is_delayed,
    rebuild_topology,
)
from evolution.neat.kernels.jit import helper
from evolution.neat.kernels.random import (
    RngState,
    mix_bits,
    sample_index,
    sample_normal,
    sample_uniform,
)

PackedSettings = Any  # The record in `Settings.packed`.

REROUTED_LINKS = 4
"""The maximum number of bypass links that a random neuron removal adds."""

_MAX_ATTEMPTS = 8
_FIRST_EVOLVED_ID = 2**29


@helper
def mutate_structure(child: GenomeBuffer, settings: PackedSettings, rng: RngState) -> None:
    """Apply each structural mutation to ``child`` with its probability in ``settings``."""
    if sample_uniform(rng) < settings["prune_link_rate"] and child.used[LINKS] > 0:
        edit.prune_link(child, sample_index(rng, child.used[LINKS]))
    if sample_uniform(rng) < settings["remove_neuron_rate"]:
        _remove_neuron(child, settings, rng)
    decay = 1 + settings["growth_brake"] * (child.used[NEURONS] - child.outputs)
    if sample_uniform(rng) * decay < settings["split_link_rate"]:
        _split_link(child, settings, rng)
    if sample_uniform(rng) < settings["add_link_rate"]:
        _add_link(child, settings, rng)
    if sample_uniform(rng) < settings["change_activation_rate"]:
        position = sample_index(rng, child.used[NEURONS])
        child.neurons[position]["activation"] = sample_activation(
            position < child.outputs, settings, rng
        )


@helper
def mutate_weights(child: GenomeBuffer, settings: PackedSettings, rng: RngState) -> None:
    """Perturb or replace a random subset of the weights and biases of ``child``."""
    # Each child samples its step size, to cover both exploration and fine-tuning.
    step, links = _interpolate_log(settings["weight_step"], sample_uniform(rng)), child.links
    for neuron in child.neurons[: child.used[NEURONS]]:
        scale = _compute_weight_scale(neuron, links, settings)
        bias = _perturb_value(neuron["bias"], scale * settings["bias_scale"], step, settings, rng)
        for position in range(neuron["first"], neuron["last"]):
            link = links[position]
            old = link["weight"]
            if settings["balance_changes"] and _has_undelayed_twin(links, position):
                # Opposite changes affect only the response to the source's time derivative.
                undelayed_link = links[position - 1]
                link["weight"] = _perturb_value(
                    old, scale * settings["speed_scale"], step, settings, rng
                )
                undelayed_link["weight"] = clip_weight(
                    undelayed_link["weight"] + old - link["weight"], settings
                )
            else:
                link["weight"] = _perturb_value(old, scale, step, settings, rng)
                if settings["balance_changes"]:
                    bias -= (link["weight"] - old) * _get_resting_value(child, link["source"])
        neuron["bias"] = clip_weight(bias, settings)


@helper
def sample_activation(is_output: bool, settings: PackedSettings, rng: RngState) -> int:
    """Return the code of a random allowed activation for an output or hidden neuron."""
    choices = settings["output_activations"] if is_output else settings["hidden_activations"]
    candidate_count = (
        len(ACTIVATIONS) if choices >> COMMON_COUNT else COMMON_COUNT
    )  # Reduces rejections.
    if choices >> len(ACTIVATIONS):
        candidate_count = len(settings["activation_codes"])
    while True:
        index = sample_index(rng, candidate_count)
        if choices >> index & 1:
            return int(settings["activation_codes"][index])


@helper
def get_weight_unit(activation: int) -> float:
    """Return the weight scale of ``activation``: 4 for the flat plain sigmoid, else 1."""
    return 4.0 if activation == SIGMOID else 1.0


@helper
def sample_weight(scale: float, settings: PackedSettings, rng: RngState) -> float:
    """Return a clipped normal sample with standard deviation ``scale``."""
    return clip_weight(scale * sample_normal(rng), settings)


@helper
def clip_weight(value: float, settings: PackedSettings) -> float:
    return float(min(max(value, -settings["max_weight"]), settings["max_weight"]))


@helper
def _interpolate_log(bounds: Floats, fraction: float) -> float:
    """Return the value at ``fraction`` of the range ``bounds``, on a logarithmic scale."""
    return float(bounds[0] * (bounds[1] / bounds[0]) ** fraction)


@helper
def _compute_weight_scale(neuron: Any, links: Records, settings: PackedSettings) -> float:
    """Return the scale of mutations of the weights of ``neuron``.

    It grows with the incoming weights, so that a saturated neuron can still change.
    """
    total = 0.0
    for link in links[neuron["first"] : neuron["last"]]:
        total += abs(link["weight"])
    mean, fraction = total / max(1, neuron["last"] - neuron["first"]), settings["relative_share"]
    return float(fraction * mean + (1 - fraction) * get_weight_unit(neuron["activation"]))


@helper
def _get_resting_value(child: GenomeBuffer, slot: int) -> float:
    """Return the output of ``slot`` at input 0: 0.5 for a sigmoid, and 0 otherwise."""
    position = slot - child.inputs
    return 0.5 if position >= 0 and child.neurons[position]["activation"] <= STEEP_SIGMOID else 0.0


@helper
def _has_undelayed_twin(links: Records, position: int) -> bool:
    """Return whether the link at ``position`` is delayed and has an undelayed duplicate."""
    link = links[position]
    return bool(
        position > 0
        and is_delayed(link)
        and links[position - 1]["innovation"] == link["innovation"] - 1
    )


@helper
def _perturb_value(
    value: float, scale: float, step: float, settings: PackedSettings, rng: RngState
) -> float:
    """Return ``value`` unchanged, perturbed or resampled, with the rates in ``settings``."""
    draw, noise = sample_uniform(rng), scale * sample_normal(rng)
    if draw < settings["weight_share"] * settings["replace_weight_rate"]:
        return clip_weight(noise * settings["new_weight_size"], settings)
    return clip_weight(value + noise * step * (draw < settings["weight_share"]), settings)


@helper
def _sample_delay_flag(settings: PackedSettings, rng: RngState) -> bool:
    return bool(settings["recurrent"] and sample_uniform(rng) < settings["delayed_link_share"])


@helper
def _can_add_link(child: GenomeBuffer, innovation: int, settings: PackedSettings) -> bool:
    return bool(child.used[LINKS] < settings["max_links"] and edit.find_link(child, innovation) < 0)


@helper
def _is_new_link(child: GenomeBuffer, target: Any, innovation: int) -> bool:
    found = False
    for link in child.links[target["first"] : target["last"]]:
        found |= link["innovation"] == innovation
    return not found


@helper
def _add_link(child: GenomeBuffer, settings: PackedSettings, rng: RngState) -> None:
    """Add a random link that creates no cycle. Links from output neurons are always delayed."""
    if child.used[LINKS] >= settings["max_links"]:
        return
    neurons, inputs, count = child.neurons, child.inputs, child.used[NEURONS]
    for _ in range(_MAX_ATTEMPTS):
        target, delayed = neurons[sample_index(rng, count)], _sample_delay_flag(settings, rng)
        skipped = 0 if delayed else child.outputs
        source = sample_index(rng, inputs + count - skipped)
        if source >= inputs:
            source = int(neurons[source - inputs + skipped]["id"])
        innovation = encode_innovation(source, int(target["id"]), delayed)
        if (delayed or source != target["id"]) and _is_new_link(child, target, innovation):
            scale = settings["new_weight_size"] * _compute_weight_scale(
                target, child.links, settings
            )
            edit.insert_link(child, innovation, sample_weight(scale, settings, rng))
            if rebuild_topology(child):
                return
            edit.delete_link(child, edit.find_link(child, innovation))
            rebuild_topology(child)


@helper
def _split_link(child: GenomeBuffer, settings: PackedSettings, rng: RngState) -> None:
    """Add a hidden neuron on a random link, unless ``max_hidden`` or ``max_links`` is reached."""
    is_full = child.used[NEURONS] - child.outputs >= settings["max_hidden"]
    if is_full or not 0 < child.used[LINKS] < settings["max_links"] - 1:
        return
    position = sample_index(rng, child.used[LINKS])
    # Splitting the same link gives the same id in every genome, so crossover can match the two.
    hashed = mix_bits(np.uint64(child.links[position]["innovation"]))
    neuron_id = _FIRST_EVOLVED_ID | int(hashed >> np.uint64(35))
    while find_slot(child, neuron_id) >= 0:
        neuron_id += 1
    activation = sample_activation(False, settings, rng)
    if sample_uniform(rng) < settings["keep_split_link_rate"]:
        _add_feature(child, position, neuron_id, activation, settings, rng)
    else:
        edit.split_link(child, position, neuron_id, activation)


@helper
def _add_feature(
    child: GenomeBuffer,
    position: int,
    neuron_id: int,
    activation: int,
    settings: PackedSettings,
    rng: RngState,
) -> None:
    """Add a neuron with random weights in parallel to the link at ``position``."""
    link, scale_fraction = child.links[position], sample_uniform(rng)
    source, target, delayed = decode_innovation(link["innovation"])
    input_scale = _interpolate_log(
        settings["feature_input_size"], scale_fraction
    ) * get_weight_unit(activation)
    output_scale = _interpolate_log(
        settings["feature_output_size"], scale_fraction
    ) * _compute_weight_scale(child.neurons[link["target"] - child.inputs], child.links, settings)
    edit.insert_neuron(child, neuron_id, activation, sample_weight(input_scale / 2, settings, rng))
    incoming_innovation = encode_innovation(source, neuron_id, delayed)
    edit.insert_link(child, incoming_innovation, sample_weight(input_scale, settings, rng))
    outgoing_innovation = encode_innovation(neuron_id, target, False)
    edit.insert_link(child, outgoing_innovation, sample_weight(output_scale, settings, rng))
    for _ in range(settings["feature_inputs"]):
        source, delayed = sample_index(rng, child.inputs), _sample_delay_flag(settings, rng)
        incoming_innovation = encode_innovation(source, neuron_id, delayed)
        if _can_add_link(child, incoming_innovation, settings):
            edit.insert_link(child, incoming_innovation, sample_weight(input_scale, settings, rng))
    rebuild_topology(child)


@helper
def _remove_neuron(child: GenomeBuffer, settings: PackedSettings, rng: RngState) -> None:
    """Remove a random hidden neuron, unless bypassing it would increase the link count."""
    if child.used[NEURONS] == child.outputs:
        return
    position = child.outputs + sample_index(rng, child.used[NEURONS] - child.outputs)
    incoming, outgoing = child.neurons[position]["last"] - child.neurons[position]["first"], 0
    for link in child.links[: child.used[LINKS]]:
        outgoing += link["source"] == child.inputs + position
    if incoming * outgoing <= min(incoming + outgoing, REROUTED_LINKS):
        edit.remove_neuron(child, position)
        for link in child.links[: child.used[LINKS]]:
            link["weight"] = clip_weight(link["weight"], settings)
