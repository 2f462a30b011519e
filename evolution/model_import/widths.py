"""Determines which widths of an imported model may change, and ranks channels for pruning."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from evolution.data.inputs import Array
from evolution.encoding.edge import Edge
from evolution.encoding.leaf import WIDTHS, Leaf
from evolution.encoding.shared import replace_at
from evolution.plan.channels import Channels
from evolution.plan.layer_specs import Axis
from evolution.plan.merging import PROJECTION
from evolution.plan.plan import Plan
from evolution.train.keras_loader import keras
from evolution.train.messages import Weights
from evolution.train.model import PlanModel

_WIDTH_AGNOSTIC_LAYERS = re.compile(
    r"(Leaky)?ReLU|ELU|Gaussian(Noise|Dropout)|AlphaDropout"
    r"|(SpatialDropout|ZeroPadding|Cropping|UpSampling)[123]D"
)
_BATCH_SIZE = 16


def freeze_widths(genome: Edge, lower: Callable[[Edge], Plan]) -> Edge:
    """Return ``genome`` with constants for the widths that opaque layers or projections need."""
    plan = lower(genome)
    keys = {
        source.key
        for channels in _iterate_fixed_channels(plan)
        for source in channels.list_sources()
    }
    for path, edge in list(genome.walk_edges()):
        if (
            isinstance(edge, Leaf)
            and "".join(f"/{placement}" for placement in path) + ":kernel" in keys
        ):
            widths = {name: value for name, value in edge.values.items() if name in WIDTHS}
            genome = replace_at(genome, path, edge.copy_with(**widths))
    return genome


def sort_channels_by_importance(network: PlanModel, samples: Array) -> Weights:
    """Return equivalent weights with each layer's channels sorted by importance on ``samples``.

    A layer that is narrowed keeps its first channels.
    """
    plan, weights = network.plan, network.get_weights()
    orders = {
        key: np.argsort(-scores, kind="stable")
        for key, scores in _compute_channel_importance(network, samples).items()
    }

    def get_permutation(channels: Channels) -> Array:
        parts, offset = [], 0
        for source in channels.list_sources():
            parts.append(offset + orders.get(source.key, np.arange(source.size)))
            offset += source.size
        return np.concatenate(parts)

    for step in plan.steps:
        for index, spec in enumerate(plan.list_weight_specs(step)):
            key, inputs = f"{step.key}|{index}|{spec.name}", plan.steps[step.inputs[0]].channels
            channels = {Axis.INPUT: inputs, Axis.DEPTHWISE: inputs, Axis.OUTPUT: step.channels}
            for axis_index, axis in enumerate(spec.axes):
                if axis in channels:
                    weights[key] = weights[key].take(get_permutation(channels[axis]), axis_index)
    return weights


def _iterate_fixed_channels(plan: Plan) -> Iterator[Channels]:
    """Yield the channels of ``plan`` whose count must not change."""
    for step in plan.steps[1:]:
        is_channels_first = step.arguments.get("data_format") == "channels_first"
        if step.spec.is_opaque and (
            is_channels_first or not _WIDTH_AGNOSTIC_LAYERS.fullmatch(step.kind)
        ):
            yield plan.steps[step.inputs[0]].channels
        if step.role == PROJECTION:
            yield from (plan.steps[step.inputs[0]].channels, step.channels)


def _compute_channel_importance(network: PlanModel, samples: Array) -> dict[str, Array]:
    """Return, by source key, each prunable channel's fraction of its readers' input variance."""
    plan = network.plan
    readers = [
        step
        for step in plan.steps
        if any(Axis.INPUT in spec.axes for spec in plan.list_weight_specs(step))
    ]
    probe = keras.Model(network.model.input, [network.layers[step.key].input for step in readers])
    variances = [np.zeros(plan.steps[step.inputs[0]].shape[-1]) for step in readers]
    for offset in range(0, len(samples), _BATCH_SIZE):
        tensors = keras.tree.flatten(probe(samples[offset : offset + _BATCH_SIZE], training=False))
        for variance, values in zip(
            variances, map(keras.ops.convert_to_numpy, tensors), strict=True
        ):
            variance += values.reshape(-1, len(variance)).var(axis=0, dtype=float)
    importance: defaultdict[str, Array] = defaultdict(lambda: np.zeros(()))
    for step, variance in zip(readers, variances, strict=True):
        for kernel in network.layers[step.key].get_weights():
            if kernel.ndim > 1 and kernel.any():  # A new head's kernel is all zeros.
                variance *= np.square(kernel).swapaxes(-2, 0).reshape(len(variance), -1).sum(axis=1)
        fractions = variance / (variance.sum() or 1)
        for source in plan.steps[step.inputs[0]].channels.list_sources():
            source_fractions, fractions = fractions[: source.size], fractions[source.size :]
            if source.evolves:
                importance[source.key] = importance[source.key] + source_fractions
    return importance
