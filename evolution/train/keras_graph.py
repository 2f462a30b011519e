"""Traversal of a Keras model's call graph, through Keras's public interface."""

from collections.abc import Callable
from typing import Any

from evolution.train.keras_loader import keras


def has_graph(layer: Any) -> bool:
    """Return whether ``layer`` is a sequential or functional model with one input and output."""
    if isinstance(layer, keras.Sequential):
        return True
    is_functional = isinstance(layer, keras.Model) and isinstance(layer, keras.Function)
    return is_functional and len(layer.inputs) == len(layer.outputs) == 1


def retrace_model(model: keras.Model, x: Any, call_operation: Callable[..., Any]) -> Any:
    """Apply ``model`` to the symbolic input ``x``, making each call through ``call_operation``."""
    if isinstance(model, keras.Sequential):
        for layer in model.layers:
            x = call_operation(layer, x)
        return x
    inputs = keras.tree.pack_sequence_as(model.input, [x])
    return keras.models.clone_model(model, inputs, lambda layer: layer, call_operation).outputs[0]
