"""Helpers that build small Keras networks from genomes and compare their outputs."""

import keras
import numpy as np

import evolution as ev
from evolution.layers.stem_head import Head, Stem
from evolution.train.inheritance import inherit_weights
from evolution.train.messages import ModelState
from evolution.train.model import build_stock_network


def lower_with_head(genome, shape):
    return ev.lower(genome, shape, stem=Stem(), head=Head(3, classify=False))


def generate_inputs(shape):
    return np.random.default_rng(0).normal(size=(4, *shape)).astype("float32")


def build_random_network(plan):
    """Build ``plan`` with random values in the weights that Keras initializes to 0 or 1."""
    network, rng = build_stock_network(plan, {}), np.random.default_rng(0)
    weights = {
        name: value
        if value.ndim == 0 or (value.ndim > 1 and value.any())
        else rng.uniform(0.3, 1, value.shape)
        for name, value in network.get_weights().items()
    }
    network.set_weights(weights)
    return network


def build_child_network(plan, parent):
    network = build_stock_network(plan, {})
    network.set_weights(
        inherit_weights(
            plan, network.get_weights(), ModelState(parent.plan, parent.get_weights(), 0)
        )
    )
    return network


def compute_outputs(network):
    return keras.ops.convert_to_numpy(network.model(generate_inputs(network.plan.input_shape)))


def assert_same_outputs(child, parent):
    expected = compute_outputs(parent)
    np.testing.assert_allclose(compute_outputs(child), expected, atol=1e-4 * np.abs(expected).max())
