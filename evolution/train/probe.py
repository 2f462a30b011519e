"""Infers the output shape and cost of an arbitrary Keras layer by building it.

Keras is imported inside the functions: most search spaces have no such layer and never need it.
"""

import json
import math
from functools import lru_cache
from typing import Any

from evolution.core.validation import format_suggestion
from evolution.layers.keras_layer import Measurement, iterate_sublayers
from evolution.plan.plan import Shape


@lru_cache(maxsize=4096)
def measure_layer(
    kind: str, custom_classes: tuple[type, ...], arguments: str, input_shape: Shape
) -> Measurement | str:
    """Measure the layer ``kind`` with the JSON ``arguments``, or return an error message."""
    from evolution.train.keras_loader import keras, use_default_keras_config
    from evolution.train.model import NESTED_MODEL_CLASSES, make_layer, preserve_random_state

    classes = {cls.__name__: cls for cls in custom_classes}
    if kind not in (*classes, *NESTED_MODEL_CLASSES) and not hasattr(keras.layers, kind):
        hint = format_suggestion(kind, dir(keras.layers))
        raise ValueError(
            f"Keras has no layer {kind!r}.{hint} For a custom layer, pass its class to "
            "layers.Keras, or in custom_objects when loading."
        )
    with preserve_random_state(), use_default_keras_config():
        layer = make_layer(kind, json.loads(arguments), classes, name="probe")
        try:
            output = layer(x := keras.Input(input_shape, dtype="float32", name="input"))
        except (ValueError, TypeError, IndexError) as error:
            return " ".join(str(error).split())[:300]
        if not isinstance(output, keras.KerasTensor) or None in output.shape[1:] or output.ndim < 2:
            return "its output is not one tensor with a static shape"
        return Measurement(
            shape=tuple(output.shape[1:]),
            params=layer.count_params(),
            flops=_estimate_flops(layer, x),
            reads_token_ids=_is_token_reader(layer, input_shape),
        )


def _is_token_reader(layer: Any, input_shape: Shape) -> bool:
    """Return whether ``layer`` holds an ``Embedding`` and ignores its input's fractional part."""
    from evolution.train.keras_loader import keras

    if not any(isinstance(part, keras.layers.Embedding) for part in iterate_sublayers(layer)):
        return False
    outputs = [layer(keras.ops.full((1, *input_shape), value, "float32")) for value in (0.0, 0.5)]
    return bool(keras.ops.all(outputs[0] == outputs[1]))


def _estimate_flops(layer: Any, x: Any) -> int:
    """Estimate the FLOPs of ``layer`` on ``x``, with each kernel applied once per position."""
    from evolution.train.keras_graph import has_graph, retrace_model
    from evolution.train.keras_loader import keras

    flops = 0

    def call_operation(operation: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal flops
        result = operation(*args, **kwargs)
        first_input = keras.tree.flatten([args, kwargs])[0]
        first_output = keras.tree.flatten(result)[0]
        if has_graph(operation):
            retrace_model(operation, keras.Input(first_input.shape[1:]), call_operation)
        elif kernels := [weight for weight in getattr(operation, "weights", ()) if weight.ndim > 1]:
            sequence = first_output if first_output.ndim > 2 else first_input
            kernel_size = sum(math.prod(kernel.shape) for kernel in kernels)
            flops += 2 * math.prod(sequence.shape[1:-1]) * kernel_size
        return result

    call_operation(layer, x)
    return flops
