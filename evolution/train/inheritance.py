"""Weight inheritance: initializes a child's weights from its parent's.

Channels are matched by provenance, not by index. An inherited output has zero weight on each new
input, so a child that has only grown computes the same function as its parent.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from evolution.data.inputs import Array
from evolution.plan.channels import Channels
from evolution.plan.layer_specs import Axis, WeightSpec
from evolution.plan.merging import GATE, PROJECTION
from evolution.plan.plan import Plan, Step
from evolution.train.messages import ModelState, Weights

_NOISE_SCALE = 0.3  # Added to the identity in a new layer, to break the symmetry of its channels.


class _IndexMatch(NamedTuple):
    """Corresponding indices along one axis of a child's weight and of its parent's."""

    child: Array
    parent: Array


def inherit_weights(plan: Plan, fresh: Weights, parent: ModelState) -> Weights:
    """Return ``fresh``, the initial weights of ``plan``, updated with those of ``parent``."""
    parent_steps = {step.key: step for step in parent.plan.steps}
    weight_keys = defaultdict(list)
    for key in fresh:
        weight_keys[key.rsplit("|", 2)[0]].append(key)
    weights = dict(fresh)
    for step in plan.steps:
        keys, parent_step = weight_keys[step.key], parent_steps.get(step.key)
        specs = _match_weight_specs(plan, step, {key: fresh[key] for key in keys})
        for key in keys:
            spec, parent_value = specs.get(key), parent.weights.get(key)
            if parent_step is None or parent_step.kind != step.kind or parent_value is None:
                if spec:
                    weights[key] = _initialize_new_weight(plan, step, spec, fresh[key], parent.plan)
            elif spec:
                inputs = _match_channels(
                    _get_input_channels(plan, step), _get_input_channels(parent.plan, parent_step)
                )
                outputs = _match_channels(step.channels, parent_step.channels)
                matches = _match_axes(spec, parent_value, step, parent_step, inputs, outputs)
                weights[key] = _copy_matching_elements(fresh[key], parent_value, spec, matches)
            elif parent_value.shape == fresh[key].shape:
                weights[key] = parent_value
    return weights


def _match_weight_specs(plan: Plan, step: Step, weights: Weights) -> dict[str, WeightSpec]:
    """Return the spec of each of the ``weights`` of ``step``, or none if their shapes differ."""
    specs = plan.list_weight_specs(step)
    if [spec.shape for spec in specs] != [value.shape for value in weights.values()]:
        return {}
    return dict(zip(weights, specs, strict=True))


def _match_axes(
    spec: WeightSpec,
    parent_value: Array,
    step: Step,
    parent_step: Step,
    inputs: _IndexMatch,
    outputs: _IndexMatch,
) -> list[_IndexMatch]:
    """Match each axis of the weight ``spec``, given the matching input and output channels."""
    # The rows of a grouped kernel do not correspond to input channels.
    parent_is_grouped = parent_step.arguments.get("groups", 1) > 1
    matches = []
    for axis, size, parent_size in zip(spec.axes, spec.shape, parent_value.shape, strict=True):
        if axis is Axis.WINDOW:
            offset = _get_origin_tap(parent_step, parent_size) - _get_origin_tap(step, size)
            matches.append(_match_by_offset(size, parent_size, offset))
        elif axis in (Axis.INPUT, Axis.DEPTHWISE) and not parent_is_grouped:
            matches.append(inputs)
        elif axis in (Axis.OUTPUT, Axis.STATE):
            gates = np.arange(size // step.shape[-1])[:, None]
            child_indices = gates * step.shape[-1] + outputs.child
            parent_indices = gates * parent_step.shape[-1] + outputs.parent
            matches.append(_IndexMatch(child_indices.ravel(), parent_indices.ravel()))
        else:
            matches.append(_match_by_offset(size, parent_size, 0))
    return matches


def _copy_matching_elements(
    fresh: Array, parent_value: Array, spec: WeightSpec, matches: list[_IndexMatch]
) -> Array:
    """Copy ``parent_value`` into ``fresh``, with zeros from new inputs to inherited outputs."""
    value = fresh.copy()
    inherited_outputs = [
        np.arange(size) if axis.is_summed else match.child
        for axis, size, match in zip(spec.axes, spec.shape, matches, strict=True)
    ]
    value[np.ix_(*inherited_outputs)] = 0
    child_indices, parent_indices = zip(*matches, strict=True)
    value[np.ix_(*child_indices)] = parent_value[np.ix_(*parent_indices)]
    return value


def _initialize_new_weight(
    plan: Plan, step: Step, spec: WeightSpec, fresh: Array, parent_plan: Plan
) -> Array:
    """Initialize a new kernel near the identity, so that the inherited layers after it work."""
    is_depthwise = Axis.DEPTHWISE in spec.axes
    is_linear_map = spec.axes[-2:] == (Axis.INPUT, Axis.OUTPUT) and spec.shape[-1] == step.shape[-1]
    if not (is_depthwise or is_linear_map):
        return fresh
    *window, row_count, column_count = fresh.shape
    if step.role == PROJECTION and (branches := _find_aligned_branches(plan, step, parent_plan)):
        branch, total = branches
        matches = [_match_by_offset(1, 1, 0)] * len(window)
        matches.append(_match_channels(_get_input_channels(plan, step), branch))
        matches.append(_match_channels(step.channels, total))
        identity = np.eye(len(branch.list_labels()), len(total.list_labels()))
        return _copy_matching_elements(fresh, identity[(None,) * len(window)], spec, matches)
    identity = np.zeros(fresh.shape)
    origin = tuple(_get_origin_tap(step, size) for size in window)
    identity[origin] = 1 if column_count == 1 else np.eye(row_count, column_count)
    has_identity = identity.any(axis=tuple(range(fresh.ndim - 1)))
    return np.where(has_identity, identity + _NOISE_SCALE * fresh, fresh)


def _find_aligned_branches(
    plan: Plan, projection: Step, parent_plan: Plan
) -> tuple[Channels, Channels] | None:
    """Return the channels of the branch and of the sum that the parent added unprojected."""
    index = next(index for index, step in enumerate(plan.steps) if step is projection)
    if plan.steps[index + 1].key == f"{projection.placement}:{GATE}":
        index += 1
    total = next(step for step in plan.steps[index:] if index in step.inputs)
    input_index = total.inputs.index(index)
    for step in parent_plan.steps:
        if step.key == total.key and input_index < len(step.inputs):
            return parent_plan.steps[step.inputs[input_index]].channels, step.channels
    return None


def _get_input_channels(plan: Plan, step: Step) -> Channels:
    return plan.steps[step.inputs[0]].channels


def _get_origin_tap(step: Step, window_size: int) -> int:
    """Return the index of the kernel tap that is aligned with the output position."""
    return window_size - 1 if step.arguments.get("padding") == "causal" else (window_size - 1) // 2


def _match_channels(child: Channels, parent: Channels) -> _IndexMatch:
    """Match the channels with equal labels, or by index if there are none."""
    parent_indices = {label: index for index, label in enumerate(parent.list_labels())}
    labels = child.list_labels()
    pairs = [
        (index, parent_indices[label])
        for index, label in enumerate(labels)
        if label in parent_indices
    ]
    if not pairs:
        return _match_by_offset(len(labels), len(parent_indices), 0)
    return _IndexMatch(*np.array(pairs).T)


def _match_by_offset(size: int, parent_size: int, offset: int) -> _IndexMatch:
    """Match each index ``i`` below ``size`` with ``i + offset``, if that is in range."""
    indices = np.arange(max(0, -offset), min(size, parent_size - offset))
    return _IndexMatch(indices, indices + offset)
