"""Converts a trained model and a task to the warm start of a search."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from evolution.data.inputs import Array, compute_fingerprint
from evolution.data.scaling import StandardizationStats, TargetTransform
from evolution.data.task import Task
from evolution.encoding.edge import Edge
from evolution.layers.keras_layer import find_custom_classes, iterate_sublayers
from evolution.layers.stem_head import LAST_DENSE
from evolution.model_import.genome import GenomeConverter
from evolution.model_import.graph import Node, trace_layer
from evolution.model_import.head import HeadSpec, convert_head, is_head_compatible, remove_head
from evolution.model_import.reading import (
    find_core_model,
    remove_table_encoding,
    wrap_import_errors,
)
from evolution.model_import.widths import freeze_widths, sort_channels_by_importance
from evolution.plan.lowering import lower
from evolution.plan.merging import PROJECTION
from evolution.plan.plan import Plan, Shape
from evolution.train.initialization import DataDependentInitializer
from evolution.train.keras_loader import keras
from evolution.train.messages import ModelState
from evolution.train.model import PlanModel, build_stock_network, preserve_random_state
from evolution.train.preprocessing import build_model_inputs
from evolution.train.warm_start import WarmStart

_MAX_SAMPLES, _MAX_VALUES = 256, 1 << 21
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.1  # Relative to the largest output.
_ENCODING_MISMATCH = (
    "The model in start came from a search that encoded its table in another way. "
    "Use that search's data and seed."
)


class ImportedModel(NamedTuple):
    """The warm ``start``, and its ``task``, which has unscaled inputs and a matching head."""

    task: Task
    start: WarmStart


def import_model(model: keras.Model, task: Task) -> ImportedModel:
    """Import ``model`` for ``task``. Raises ``ValueError`` unless its outputs are reproduced."""
    with preserve_random_state(), keras.saving.custom_object_scope(find_custom_classes(model)):
        if (table := task.contract.table) and (core := find_core_model(model)):
            cells = task.train.x[task.train.rows[:_MAX_SAMPLES]]
            with wrap_import_errors(_ENCODING_MISMATCH):
                expected = _predict_outputs(model, build_model_inputs(model, table, cells))
                if _exceeds_tolerance(
                    _predict_outputs(core, task.train.get_inputs(slice(_MAX_SAMPLES))),
                    expected,
                    _TOLERANCE,
                ):
                    raise ValueError("its outputs differ")
            return _import_network(core, task)
        return _import_network(model, remove_table_encoding(task))


def _import_network(model: keras.Model, task: Task) -> ImportedModel:
    shape = task.contract.input_shape
    sample_count = min(_MAX_SAMPLES, max(16, _MAX_VALUES // int(np.prod(shape))))
    samples = task.train.get_inputs(
        np.random.default_rng(0).permutation(task.train.size)[:sample_count]
    )
    model_shape = _get_model_input_shape(model, shape)
    with wrap_import_errors(f"It does not give one output for samples of shape {model_shape}."):
        first = Node.create_input(shape)
        end = trace_layer(
            model,
            first
            if model_shape == shape
            else trace_layer(keras.layers.Reshape(model_shape), first),
        )
        outputs = _predict_outputs(model, samples.reshape(-1, *model_shape))
    if not np.isfinite(outputs).all():
        raise ValueError("The model in start gives NaN or infinity for some samples of x.")
    head = None
    with wrap_import_errors("One of its layers cannot be rebuilt from its config."):
        if is_head_compatible(end, task):
            task = _remove_log_transform(task)
            head = convert_head(end, outputs, task)
        converter, lower_genome = (
            GenomeConverter(),
            partial(lower, input_shape=shape, head=task.head),
        )
        genome = converter.convert_graph(first, head.body if head else remove_head(end))
        genome = freeze_widths(genome, lower_genome)
        network = _build_network(genome, lower_genome(genome), converter.weights, head)
    statistics = DataDependentInitializer(task).compute_weights(network.plan)
    network.set_weights(weights := sort_channels_by_importance(network, samples) | statistics)
    is_half_precision = any(
        layer.compute_dtype in ("float16", "bfloat16") for layer in iterate_sublayers(model)
    )
    tolerance = _HALF_TOLERANCE if is_half_precision else _TOLERANCE
    rounding = 1e-6 * (np.abs(task.link.origin).max() if task.link else 1)
    if head and _exceeds_tolerance(
        _predict_outputs(network.model, samples), head.expected, tolerance, rounding
    ):
        raise ValueError(
            "The model in start cannot be adopted: rebuilt from its layers, it gives other "
            "outputs. Does a custom layer keep state that is in no weight or config?"
        )
    identity = (
        compute_fingerprint(*map(np.ravel, model.get_weights())) + network.plan.fingerprint[:8]
    )
    return ImportedModel(
        task, WarmStart(genome, ModelState(network.plan, weights, 0), bool(head), identity)
    )


def _build_network(
    genome: Edge, plan: Plan, weights: dict[str, list[Array]], head: HeadSpec | None
) -> PlanModel:
    """Build ``plan`` with ``weights``, which are keyed by edge name, and those of ``head``."""
    network = build_stock_network(plan, {})
    weight_iterators = {
        "".join(f"/{placement}" for placement in path): iter(weights.get(edge.name or "", ()))
        for path, edge in genome.walk_edges()
    }
    for step in plan.steps:
        if (layer := network.layers.get(step.key)) is None:
            continue
        if step.key == LAST_DENSE:
            zeros = [*map(np.zeros_like, layer.get_weights())]
            layer.set_weights([head.kernel, head.bias] if head else zeros)
        elif step.role == PROJECTION:
            layer.set_weights([np.eye(step.shape[-1]).reshape(layer.kernel.shape)])
        elif step.placement in weight_iterators:
            layer.set_weights([next(weight_iterators[step.placement]) for _ in layer.weights])
    network.finalize_state()
    return network


def _get_model_input_shape(model: keras.Model, shape: Shape) -> Shape:
    """Return the shape in which ``model`` takes samples of ``shape``, up to a last axis of 1."""
    if not (inputs := getattr(model, "inputs", None)):
        return shape
    if len(inputs) > 1:
        raise ValueError(f"The model in start has {len(inputs)} inputs, and a search takes one.")
    declared_shape = tuple(inputs[0].shape[1:])
    for model_shape in (shape, (*shape, 1), shape[:-1] if shape[-1] == 1 else shape):
        matches = (
            size in (None, actual) for size, actual in zip(declared_shape, model_shape, strict=True)
        )
        if len(model_shape) == len(declared_shape) and all(matches):
            return model_shape
    raise ValueError(
        f"The model in start takes samples of shape {declared_shape}, and those of x have {shape}. "
        "Pass x as you feed it to the model."
    )


def _remove_log_transform(task: Task) -> Task:
    """Return ``task`` without a logarithmic target transform, which the imported head lacks."""
    if not task.link:
        return task
    scales = StandardizationStats.from_values("y", task.train.targets)
    return replace(
        task, link=TargetTransform(*scales, np.zeros_like(task.link.skewed), task.link.cap)
    )


def _predict_outputs(model: keras.Model, samples: Array | dict[str, Array]) -> Array:
    (outputs,) = keras.tree.flatten(model.predict_on_batch(samples))
    return np.asarray(outputs, float)


def _exceeds_tolerance(
    outputs: Array, expected: Array, tolerance: float, rounding: float = 0
) -> bool:
    """Return whether ``outputs`` deviate from ``expected`` by more than the tolerances."""
    return not np.abs(outputs - expected).max() <= tolerance * np.abs(expected).max() + rounding
