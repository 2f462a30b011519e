"""Separates the head of an imported model from its body, and converts it to the task's head."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from evolution.data.inputs import Array
from evolution.data.scaling import TargetTransform
from evolution.data.task import Task
from evolution.model_import.graph import Node, trace_layer
from evolution.model_import.primitives import get_activation_name, get_kernels_and_bias
from evolution.train.keras_graph import has_graph
from evolution.train.keras_loader import keras

_OUTPUT_ACTIVATIONS = "softmax", "sigmoid"
_EPSILON = 1e-7
_LARGE_INPUT = 2.0**20  # Large enough to measure a slope in float32 despite an offset.


class HeadSpec(NamedTuple):
    """A dense head with ``kernel`` and ``bias`` on ``body``, and the ``expected`` final outputs."""

    body: Node
    kernel: Array
    bias: Array
    expected: Array


def is_head_compatible(end: Node, task: Task) -> bool:
    """Return whether ``end`` has the output count of ``task``, or one output for two classes."""
    binary = task.contract.task == "classification" and task.contract.outputs == 2
    output_count = int(np.prod(end.shape))
    return output_count == task.contract.outputs or (binary and output_count == 1)


def remove_head(end: Node) -> Node:
    """Return the node that feeds the head ending at ``end``, or ``end`` if there is no head."""
    end = _inline_head_model(end)
    if _get_output_activation(end):
        end = _remove_output_activation(end)
    return end.inputs[0] if _is_linear(end) and len(end.shape) == 1 else end


def convert_head(end: Node, outputs: Array, task: Task) -> HeadSpec:
    """Convert the head at ``end``. Sample ``outputs`` distinguish probabilities from logits."""
    outputs = outputs.reshape(len(outputs), -1)
    end = _inline_head_model(end)
    if len(end.shape) > 1:
        end = trace_layer(keras.layers.Flatten(), end)
    if task.link:
        return _convert_regression_head(end, outputs, task.link)
    is_sigmoid = task.contract.multilabel or outputs.shape[1] == 1
    if _get_output_activation(end) == ("sigmoid" if is_sigmoid else "softmax"):
        end = _remove_output_activation(end)
    elif not _is_linear(end) and outputs.min() >= 0 and outputs.max() <= 1 + 1e-5:
        end = _append_function(end, _compute_logit if is_sigmoid else _compute_log)
        outputs = outputs if is_sigmoid else outputs / outputs.sum(axis=1, keepdims=True)
    else:
        outputs = expit(outputs) if is_sigmoid else softmax(outputs, axis=1)
    body, kernel, bias = _split_last_dense(end)
    if outputs.shape[1] < task.contract.outputs:
        halves = np.array([-0.5, 0.5])
        return HeadSpec(body, kernel * halves, bias * halves, np.hstack([1 - outputs, outputs]))
    return HeadSpec(body, kernel, bias, outputs)


def _convert_regression_head(end: Node, outputs: Array, link: TargetTransform) -> HeadSpec:
    """Fold any final rescaling layers, and the inverse of ``link``, into the dense head."""
    slope, offset = 1 / link.unit, -link.origin / link.unit
    while isinstance(end.operation, keras.layers.Rescaling | keras.layers.Normalization):
        probe = np.outer([0, _LARGE_INPUT], np.ones(end.shape)).astype(np.float32)
        at_zero, at_large = keras.ops.convert_to_numpy(end.operation(probe)).astype(float)
        slope, offset = slope * (at_large - at_zero) / _LARGE_INPUT, offset + slope * at_zero
        end = end.inputs[0]
    body, kernel, bias = _split_last_dense(end)
    return HeadSpec(body, kernel * slope, bias * slope + offset, outputs)


def _split_last_dense(end: Node) -> tuple[Node, Array, Array]:
    """Return the input, kernel and bias of the dense layer ``end``, or an identity on ``end``."""
    if _is_linear(end) and end.operation.trainable:
        kernel, bias = get_kernels_and_bias(end.operation)
        return end.inputs[0], kernel, bias
    return end, np.eye(end.shape[0]), np.zeros(end.shape[0])


def _inline_head_model(end: Node) -> Node:
    """Inline the frozen model at ``end`` if it contains the head."""
    while has_graph(end.operation) and len(end.shape) == 1 and len(end.inputs) == 1:
        inner = trace_layer(end.operation, end.inputs[0])
        if not (_get_output_activation(inner) or _is_linear(inner) or has_graph(inner.operation)):
            break
        end = inner
    return end


def _is_linear(node: Node) -> bool:
    return (
        type(node.operation) is keras.layers.Dense
        and get_activation_name(node.operation) == "linear"
    )


def _get_output_activation(node: Node) -> str | None:
    """Return ``"softmax"`` or ``"sigmoid"`` if ``node`` ends in that activation."""
    layer = node.operation
    if type(layer) is keras.layers.Softmax and layer.axis in (-1, len(node.shape)):
        return "softmax"
    name = type(layer) in (keras.layers.Dense, keras.layers.Activation) and get_activation_name(
        layer
    )
    return name if name in _OUTPUT_ACTIVATIONS else None


def _remove_output_activation(node: Node) -> Node:
    """Return the node of the logits that the output activation of ``node`` reads."""
    if type(node.operation) is not keras.layers.Dense:
        return node.inputs[0]
    linear = keras.layers.Dense.from_config(node.operation.get_config() | {"activation": None})
    before = trace_layer(linear, node.inputs[0])
    linear.set_weights(node.operation.get_weights())
    return before


def _append_function(end: Node, function: Callable[[Any], Any]) -> Node:
    x = keras.Input(end.shape)
    return trace_layer(keras.Model(x, function(x)), end)


def _compute_log(probabilities: Any) -> Any:
    return keras.ops.log(probabilities + _EPSILON)


def _compute_logit(probabilities: Any) -> Any:
    return _compute_log(probabilities) - _compute_log(1 - probabilities)
