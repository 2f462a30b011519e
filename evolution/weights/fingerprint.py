"""A description of a model that is equal whenever a script builds that model again."""

import re
from typing import Any

import keras
import numpy as np

from evolution.data.inputs import compute_fingerprint

_IGNORED_KEY_SUFFIXES = ("name", "seed", "initializer", "shared_object_id")
_LAYER_KEY = re.compile(r"\w+\[\d+\]")


def compute_model_fingerprint(model: keras.Model) -> dict[str, Any]:
    """Describe ``model`` as JSON values, without its trainable weights and its layers' names."""
    frozen_weights = [variable.numpy().ravel() for variable in model.non_trainable_weights]
    return {
        "layers": _describe_layer(model),
        "shapes": [list(variable.shape) for variable in model.trainable_weights],
        "frozen_weights": compute_fingerprint(*frozen_weights),
    }


def list_layers(description: dict[str, Any]) -> list[str]:
    """List the keys, such as ``"Dense[0]"``, of all nested layers in a fingerprint's ``layers``."""
    return [
        nested_key
        for key in filter(_LAYER_KEY.fullmatch, description)
        for nested_key in (key, *list_layers(description[key]))
    ]


def _describe_layer(layer: keras.Layer) -> Any:
    if isinstance(layer, keras.Model):
        return {
            f"{type(sublayer).__name__}[{index}]": _describe_layer(sublayer)
            for index, sublayer in enumerate(layer.layers)
        }
    if isinstance(layer, keras.layers.Lambda):  # Its config includes a source line number.
        return {}
    try:
        return _to_json_value(layer.get_config())
    except NotImplementedError:  # A custom layer of a subclassed model need not have a config.
        return {}


def _to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            str(key): _to_json_value(item)
            for key, item in value.items()
            if not str(key).endswith(_IGNORED_KEY_SUFFIXES) or key == "class_name"
        }
    if isinstance(value, np.ndarray | np.generic):
        return _to_json_value(value.tolist())
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__name__", type(value).__name__)
