"""Converts Keras layers to equivalent primitives, and their weights to the primitives' layout."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from evolution import layers as L
from evolution.data.inputs import Array
from evolution.encoding.genes import FloatRange, IntRange
from evolution.layers.basic import ACTIVATIONS
from evolution.plan.builder import Primitive
from evolution.train.keras_loader import keras

_EPSILON = 1e-3  # The epsilon of a primitive's batch normalization.
_WIDTH_STEPS, _MAX_GROWTH_FACTOR = 32, 4
_CONVOLUTIONS = {"Conv": L.Conv, "SeparableConv": L.SeparableConv, "DepthwiseConv": L.DepthwiseConv}
_POOLS = {"MaxPooling": L.MaxPool, "AveragePooling": L.AveragePool}
_PARAMETERLESS_PRIMITIVES = {
    "GlobalMaxPooling": L.GlobalMaxPool,
    "GlobalAveragePooling": L.GlobalAveragePool,
    "Flatten": L.Flatten,
    "Identity": L.Identity,
}
_SUPPORTED_OPTIONS = {
    "data_format": "channels_last",
    "groups": 1,
    "depth_multiplier": 1,
    "keepdims": False,
    "noise_shape": None,
    "lora_rank": None,
    "renorm": False,
    "quantization_config": None,
}


class ConvertedLayer(NamedTuple):
    """The primitive ``edge`` that replaces ``layer_count`` layers, and its ``weights``."""

    edge: Primitive
    weights: Sequence[Array] = ()
    layer_count: int = 1


def convert_layers(layers: Sequence[Any], rank: int) -> ConvertedLayer | None:
    """Convert the leading ``layers``, whose input has ``rank`` axes, to one primitive."""
    layer = layers[0]
    if not (family := _get_layer_family(layer, rank)):
        return None
    if family == "Dense" or family in _CONVOLUTIONS:
        return _convert_block(layers, family, rank)
    if family == "BatchNormalization":
        return ConvertedLayer(L.BatchNormalization(), _convert_normalization_weights(layer))
    if family in _POOLS:
        window = {"strides": layer.strides, "padding": layer.padding}
        return ConvertedLayer(_POOLS[family](layer.pool_size, **window))
    if family == "Dropout" and layer.rate <= 0.9:
        return ConvertedLayer(L.Dropout(FloatRange(0, max(0.6, layer.rate), start=layer.rate)))
    if activation := _get_standalone_activation(layer):
        return ConvertedLayer(L.Activation(activation))
    return (
        ConvertedLayer(_PARAMETERLESS_PRIMITIVES[family]())
        if family in _PARAMETERLESS_PRIMITIVES
        else None
    )


def get_activation_name(layer: Any) -> Any:
    """Return the serialized activation of ``layer``, or ``None`` if it has none."""
    return layer.get_config().get("activation")


def get_kernels_and_bias(layer: Any) -> list[Array]:
    """Return the kernels of ``layer``, then its bias, which is zeros if it has none."""
    weights: list[Array] = layer.get_weights()
    if layer.use_bias:
        return weights
    channel_axis = -2 if "Depthwise" in type(layer).__name__ else -1
    return [*weights, np.zeros(weights[-1].shape[channel_axis])]


def _convert_block(layers: Sequence[Any], family: str, rank: int) -> ConvertedLayer | None:
    """Convert a linear layer, with any batch normalization and activation after it, to a block."""
    layer, *rest = layers
    activation = get_activation_name(layer)
    if activation not in ACTIVATIONS:
        return None
    *kernels, bias = weights = get_kernels_and_bias(layer)
    linear = activation == "linear"
    normalize = linear and bool(rest) and _get_layer_family(rest[0], rank) == "BatchNormalization"
    if normalize:
        # Muon rescales a normalized kernel to this norm, which must not change the outputs.
        scale = math.sqrt(len(bias)) / (float(np.linalg.norm(kernels[-1])) or 1)
        scale = 1 if family == "DepthwiseConv" else scale
        weights = [
            *kernels[:-1],
            scale * kernels[-1],
            *_convert_normalization_weights(rest.pop(0), bias, scale),
        ]
    if linear and rest and (following := _get_standalone_activation(rest[0])):
        activation, rest = following, rest[1:]
    settings: dict[str, Any] = {"activation": activation, "normalize": normalize}
    if family == "Dense":
        return ConvertedLayer(
            L.Dense(_create_width_gene(len(bias)), **settings), weights, len(layers) - len(rest)
        )
    settings |= {name: getattr(layer, name) for name in ("kernel_size", "strides", "padding")}
    if family != "DepthwiseConv":
        settings["filters"] = _create_width_gene(len(bias))
    return ConvertedLayer(_CONVOLUTIONS[family](**settings), weights, len(layers) - len(rest))


def _convert_normalization_weights(
    norm: Any, bias: Array | float = 0, scale: float = 1
) -> list[Array]:
    """Return weights that reproduce ``norm`` on inputs without ``bias``, times ``scale``."""
    *learned, mean, variance = (weight.astype(float) for weight in norm.get_weights())
    gamma = learned[0] if norm.scale else np.ones_like(mean)
    beta = learned[-1] if norm.center else np.zeros_like(mean)
    gamma = gamma * np.sqrt((variance + _EPSILON / scale**2) / (variance + norm.epsilon))
    return [gamma, beta, scale * (mean - bias), scale**2 * variance]


def _get_layer_family(layer: Any, rank: int) -> str | None:
    """Return the rank-free class name of a trainable stock ``layer`` with default options."""
    if not (isinstance(layer, keras.Layer) and type(layer).__module__.startswith("keras.")):
        return None
    if isinstance(layer, keras.Model) or (layer.weights and not layer.trainable):
        return None
    config = layer.get_config()
    is_supported = (
        all(config.get(name, value) == value for name, value in _SUPPORTED_OPTIONS.items())
        and set(np.ravel(config.get("dilation_rate", 1))) == {1}
        and config.get("padding") != "causal"
        and config.get("axis", -1) in (-1, rank)
    )
    return re.sub(r"[123]D$", "", type(layer).__name__) if is_supported else None


def _get_standalone_activation(layer: Any) -> str | None:
    name = None
    if type(layer) is keras.layers.Activation:
        name = get_activation_name(layer)
    elif type(layer) is keras.layers.ReLU and not (layer.negative_slope or layer.threshold):
        name = {None: "relu", 6: "relu6"}.get(layer.max_value)
    return name if name in ACTIVATIONS else None


def _create_width_gene(size: int) -> IntRange:
    """Return a width gene that starts at ``size``."""
    step = max(1, size // _WIDTH_STEPS)
    return IntRange(size % step or step, _MAX_GROWTH_FACTOR * size, step=step, start=size)
