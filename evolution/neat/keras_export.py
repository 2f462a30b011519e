"""Converts a feed-forward genome to a Keras model of built-in layers."""

from collections import defaultdict
from typing import Any

import keras
import numpy as np

from evolution.core.errors import GraphError
from evolution.core.validation import check_choice
from evolution.neat.activations import CUSTOM_ACTIVATIONS
from evolution.neat.genes import GenomeGraph
from evolution.neat.kernels.activations import EXP_LIMIT, LEAK, LOG_FLOOR, STEEPNESS


def build_genome_model(genome: GenomeGraph, dtype: str) -> keras.Model:
    """Build a model with one ``Dense`` layer per depth and activation of ``genome``.

    A missing link between two connected layers is a trainable weight of 0.
    """
    if genome.recurrent:
        raise GraphError("Only a feed-forward genome can become a Keras model.")
    if unsupported := sorted({neuron.aggregation for neuron in genome.neurons} - {"sum"}):
        raise GraphError(
            "Only neurons that sum their inputs can become a Keras model, and this genome "
            f"aggregates by {', '.join(unsupported)}."
        )
    depths, groups, incoming = genome.depths, defaultdict(list), defaultdict(list)
    for neuron in genome.neurons:
        groups[depths[neuron.id], neuron.activation].append(neuron)
    for link in genome.links:
        incoming[link.target].append(link)
    inputs = create_input(genome.inputs, dtype)
    blocks = [(list(range(genome.inputs)), inputs)]

    def gather_inputs(requested_ids: set[int]) -> tuple[list[int], Any]:
        """Return the ids and the concatenated tensor of the blocks with ``requested_ids``."""
        matches = [block for block in blocks if not requested_ids.isdisjoint(block[0])] or blocks[
            :1
        ]
        ids, tensors = [n for block in matches for n in block[0]], [block[1] for block in matches]
        return ids, keras.layers.Concatenate(dtype=dtype)(tensors) if matches[1:] else tensors[0]

    for (depth, activation), neurons in sorted(groups.items()):
        ids, tensor = gather_inputs(
            {link.source for neuron in neurons for link in incoming[neuron.id]}
        )
        rows, kernel = {n: row for row, n in enumerate(ids)}, np.zeros((len(ids), len(neurons)))
        for column, neuron in enumerate(neurons):
            for link in incoming[neuron.id]:
                kernel[rows[link.source], column] = link.weight
        dense = keras.layers.Dense(len(neurons), name=f"depth_{depth}_{activation}", dtype=dtype)
        total = dense(tensor)
        dense.set_weights([kernel, np.array([neuron.bias for neuron in neurons])])
        blocks.append(([neuron.id for neuron in neurons], apply_activation(activation, total)))

    outputs = range(genome.inputs, genome.inputs + genome.outputs)
    ids, tensor = gather_inputs(set(outputs))
    if ids != list(outputs):
        tensor = keras.ops.take(tensor, [ids.index(output) for output in outputs], axis=1)
    return keras.Model(inputs, tensor, name="neat")


def create_input(width: int, dtype: str) -> Any:
    """Return a Keras input of ``width`` values. ``dtype`` must be float64 or float32."""
    check_choice("dtype", dtype, ("float64", "float32"))
    return keras.Input((width,), dtype=dtype)


def apply_activation(name: str, x: Any) -> Any:
    """Apply the activation ``name`` to the Keras tensor ``x``."""
    if custom := CUSTOM_ACTIVATIONS.get(name):
        if custom.keras is None:
            raise GraphError(f"For a Keras model, give keras= to add_activation({name!r}, ...).")
        return custom.keras(x)
    ops = keras.ops
    functions = {
        "sigmoid": ops.sigmoid,
        "steep_sigmoid": lambda x: ops.sigmoid(STEEPNESS * x),
        "tanh": ops.tanh,
        "linear": lambda x: x,
        "relu": ops.relu,
        # Unlike a comparison, this has a gradient (of 0), so the layers before it still train.
        "step": lambda x: ops.relu(ops.sign(x)),
        "sin": ops.sin,
        "cos": ops.cos,
        "gauss": lambda x: ops.exp(ops.negative(ops.square(x))),
        "abs": ops.absolute,
        "leaky_relu": lambda x: ops.maximum(x, LEAK * x),
        "elu": ops.elu,
        "selu": ops.selu,
        "softplus": ops.softplus,
        "clamped": lambda x: ops.clip(x, -1.0, 1.0),
        "hat": lambda x: ops.relu(1 - ops.absolute(x)),
        "square": ops.square,
        "cube": lambda x: x * ops.square(x),
        "exp": lambda x: ops.exp(ops.clip(x, -EXP_LIMIT, EXP_LIMIT)),
        "log": lambda x: ops.log(ops.maximum(x, LOG_FLOOR)),
        "inv": lambda x: ops.divide_no_nan(ops.ones_like(x), x),
    }
    return functions[name](x)
