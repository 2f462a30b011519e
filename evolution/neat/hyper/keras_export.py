"""Converts a decoded substrate to a Keras model of built-in layers."""

from collections.abc import Sequence

import keras

from evolution.neat.hyper.substrate import Substrate
from evolution.neat.keras_export import apply_activation, create_input
from evolution.neat.kernels.genes import Floats


def build_substrate_model(
    substrate: Substrate, weights: Sequence[tuple[Floats, Floats]], dtype: str
) -> keras.Model:
    """Build a model with one ``Dense`` layer per layer of ``substrate``, set to ``weights``."""
    tensor = inputs = create_input(substrate.inputs, dtype)
    for layer, (links, biases) in zip(substrate.layers, weights, strict=True):
        dense = keras.layers.Dense(len(layer), use_bias=layer.bias, dtype=dtype)
        tensor = apply_activation(layer.activation, dense(tensor))
        dense.set_weights([links.T, biases] if layer.bias else [links.T])
    return keras.Model(inputs, tensor, name="hyperneat")
