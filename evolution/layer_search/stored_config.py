"""What a run stores of its space and recipe, and how a resume compares and restores them.

A run stores the arguments that the user passed apart from what the defaults resolved to. A resume
compares only the former and reuses the latter, so that a default can change between versions.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

import numpy as np

from evolution.data.inputs import Modality
from evolution.data.task import Task
from evolution.encoding import serialization
from evolution.encoding.edge import Edge
from evolution.encoding.genes import Gene
from evolution.train.recipe import Recipe, choose_batch_size, choose_weight_decay

Record = Mapping[str, Any]

CONFIG_VERSION = 2
_SCHEDULE_POINTS = np.linspace(0, 1, 101)
_PROBE_SAMPLE_COUNT = 16
_FUNCTION_FIELDS = "optimizer", "schedule", "loss", "augment"
_VERSION_1_DEFAULTS = {
    "batch_size": None,
    "muon_rate": 0.08,
    "adam_rate": 0.01,
    "weight_decay": None,
    "optimizer": None,
    "schedule": "warm_up_and_decay",
    "loss": None,
    "label_smoothing": 0.1,
    "augment": "auto",
    "mixed_precision": None,
    "trial_steps": None,
    "finish": True,
}


def describe_recipe(recipe: Recipe, task: Task) -> dict[str, Any]:
    """Return the JSON record of ``recipe``: its ``"arguments"`` and resolved ``"defaults"``."""
    arguments: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    for field in fields(recipe):
        value = getattr(recipe, field.name)
        is_default = isinstance(value, type(field.default)) and value == field.default
        (defaults if is_default else arguments)[field.name] = _describe_field(
            field.name, value, task
        )
    resolved = {"batch_size": choose_batch_size(task), "weight_decay": choose_weight_decay(task)}
    defaults |= {name: value for name, value in resolved.items() if name in defaults}
    record: dict[str, Any] = json.loads(json.dumps({"arguments": arguments, "defaults": defaults}))
    return record


def find_recipe_difference(stored: Record, current: Record) -> str | None:
    """Return the first argument in which two results of ``describe_recipe`` differ."""
    old_values = {**current["defaults"], **stored["defaults"], **stored["arguments"]}
    new_values = {**current["defaults"], **current["arguments"]}
    for name in {**stored["arguments"], **current["arguments"]}:
        old_value, new_value = old_values.get(name), new_values.get(name)
        if not _are_close(old_value, new_value):
            if name in _FUNCTION_FIELDS:
                return f"recipe.{name}"
            return f"recipe.{name} ({old_value!r} there, {new_value!r} here)"
    return None


def apply_stored_defaults(recipe: Recipe, record: Record) -> Recipe:
    """Return ``recipe`` with the defaults in ``record``, a result of ``describe_recipe``."""
    names = {field.name for field in fields(recipe)}
    defaults = {name: value for name, value in record["defaults"].items() if name in names}
    for name in "batch_size", "weight_decay":  # An argument may have equaled the default.
        if getattr(recipe, name) is None and name in record["arguments"]:
            defaults[name] = record["arguments"][name]
    points = defaults.pop("schedule", None)
    if points and not _are_close(points, _sample_schedule(recipe.schedule)):
        defaults["schedule"] = partial(np.interp, xp=_SCHEDULE_POINTS, fp=points)
    return replace(recipe, **defaults)


def hash_space(space: Edge) -> str:
    """Return the digest of ``space`` that version 1 stored in place of the genome."""
    return hashlib.sha256(serialization.to_json(space).encode()).hexdigest()[:16]


def migrate_version_1_recipe(stored: Record, current: Record, task: Task) -> dict[str, Any]:
    """Return version 1's flat record ``stored`` in the form of ``describe_recipe``.

    Version 1 described a function by its bytecode, which cannot be compared with values. If
    ``current`` passes a function for the same field, it is accepted, and checked from then on.
    """
    arguments = {
        name: value for name, value in stored.items() if value != _VERSION_1_DEFAULTS[name]
    }
    for name in arguments.keys() & current["arguments"].keys() & set(_FUNCTION_FIELDS):
        arguments[name] = current["arguments"][name]
    sample_count, sample_size = task.train.size, math.prod(task.contract.input_shape)
    batch_size = min(max(32, 2 ** round(math.log2(1.2 * math.sqrt(sample_count)))), 512)
    defaults = _VERSION_1_DEFAULTS | {
        "batch_size": min(batch_size, max(8, 2**22 // sample_size), sample_count),
        "weight_decay": 30 / math.sqrt(sample_count) if task.kind is Modality.VECTOR else 0.0,
        "schedule": _sample_schedule(lambda progress: min(progress / 0.05, (1 - progress) / 0.95)),
    }
    return {
        "arguments": arguments,
        "defaults": {name: value for name, value in defaults.items() if name not in arguments},
    }


def _describe_field(name: str, value: Any, task: Task) -> Any:
    """Return JSON values for a field. A function is described by what it computes."""
    if isinstance(value, Gene):
        return asdict(value)  # type: ignore[call-overload]
    if value is None or isinstance(value, str):
        return value
    match name:
        case "schedule":
            return _sample_schedule(value)
        case "optimizer":
            return _describe_keras_object(value())
        case "loss" if hasattr(value, "get_config"):
            return _describe_keras_object(value)
        case "loss":
            return _probe_loss(value, task)
        case "augment":
            return [_probe_augmentation(augment, task) for augment in value]
    return value.item() if isinstance(value, np.generic) else value


def _sample_schedule(schedule: Callable[[float], float]) -> list[float]:
    # Training never evaluates the ends, where a schedule may be undefined.
    return [float(schedule(progress)) for progress in _SCHEDULE_POINTS.clip(1e-9, 1 - 1e-9)]


def _describe_keras_object(value: Any) -> dict[str, Any]:
    config = {key: item for key, item in value.get_config().items() if key != "name"}
    config = json.loads(json.dumps(config, default=lambda item: type(item).__name__))
    return {"class": type(value).__name__, "config": config}


def _probe_loss(loss: Callable[[Any, Any], Any], task: Task) -> list[float]:
    """Return the values of ``loss`` on fixed targets and outputs."""
    from evolution.train.keras_loader import keras

    rng, output_count = np.random.default_rng(0), task.contract.outputs
    outputs = rng.normal(size=(_PROBE_SAMPLE_COUNT, output_count))
    targets = rng.dirichlet(np.ones(output_count + 1), _PROBE_SAMPLE_COUNT)[:, 1:]
    tensors = (keras.ops.convert_to_tensor(array, "float32") for array in (targets, outputs))
    return _project_values(keras.ops.convert_to_numpy(loss(*tensors)))


def _probe_augmentation(augment: Callable[..., Any], task: Task) -> Any:
    """Return what ``augment`` does to a fixed batch, or its name if it ignores its ``rng``."""

    def run_probe() -> list[float]:
        batch = task.train.get_inputs(slice(_PROBE_SAMPLE_COUNT)).copy()
        return _project_values(augment(batch, np.random.default_rng(0)))

    values = run_probe()
    return values if _are_close(values, run_probe()) else getattr(augment, "__name__", "unnamed")


def _project_values(array: Any) -> list[float]:
    """Return four random projections of ``array``, which differ if any of its values does."""
    values = np.nan_to_num(np.asarray(array, float).ravel())
    return [float(np.random.default_rng(seed).random(values.size) @ values) for seed in range(4)]


def _are_close(stored: Any, current: Any) -> bool:
    """Compare JSON values. Rounding may differ between machines, and a library may add keys."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(_are_close(stored[key], current[key]) for key in stored.keys() & current.keys())
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(_are_close, stored, current, strict=True))
    if isinstance(stored, float) and isinstance(current, float):
        return math.isclose(stored, current, rel_tol=1e-5, abs_tol=1e-12)
    return bool(stored == current)
