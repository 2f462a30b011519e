import math

import numpy as np
import pytest

from evolution import neat

FUNCTIONS = {
    "sigmoid": lambda x: 0.5 + 0.5 * math.tanh(x / 2),
    "steep_sigmoid": lambda x: 0.5 + 0.5 * math.tanh(4.9 * x / 2),
    "tanh": math.tanh,
    "linear": lambda x: x,
    "relu": lambda x: max(x, 0.0),
    "step": lambda x: float(x > 0),
    "sin": math.sin,
    "cos": math.cos,
    "gauss": lambda x: math.exp(-x * x),
    "abs": abs,
    "leaky_relu": lambda x: max(x, 0.005 * x),
    "elu": lambda x: max(x, 0.0) + math.exp(min(x, 0.0)) - 1,
    "selu": lambda x: 1.05070098735548 * x if x > 0 else 1.758099340847377 * (math.exp(x) - 1),
    "softplus": lambda x: np.logaddexp(0, x),
    "clamped": lambda x: np.clip(x, -1, 1),
    "hat": lambda x: np.interp(x, [-1, 0, 1], [0, 1, 0]),
    "square": lambda x: x**2,
    "cube": lambda x: x**3,
    "exp": lambda x: math.exp(np.clip(x, -60, 60)),
    "log": lambda x: math.log(max(x, 1e-7)),
    "inv": lambda x: x and 1 / x,
}
AGGREGATIONS = {
    "sum": sum,
    "product": math.prod,
    "max": max,
    "min": min,
    "maxabs": lambda values: max(values, key=abs),
    "median": np.median,
}
# In a chain of neurons, the others would magnify rounding errors without bound.
STABLE_ACTIVATIONS = [
    name for name in FUNCTIONS if name not in ("square", "cube", "exp", "log", "inv")
]


def interpret_genome(genome, rows):
    """Run ``genome`` on ``rows``, one step per row, in plain Python.

    A cycle overflows the stack.
    """
    neurons = {neuron.id: neuron for neuron in genome.neurons}

    def compute_value(neuron_id, current, previous):
        if neuron_id not in current:
            neuron, values = neurons[neuron_id], []
            for source, target, weight, delayed in genome.links:
                if target == neuron_id:
                    source_value = (
                        previous.get(source, 0.0)
                        if delayed
                        else compute_value(source, current, previous)
                    )
                    values.append(weight * source_value)
            total = neuron.bias + AGGREGATIONS[neuron.aggregation](values or [0.0])
            current[neuron_id] = FUNCTIONS[neuron.activation](total)
        return current[neuron_id]

    previous, outputs = {}, []
    for row in rows:
        current = dict(enumerate(map(float, row)))
        outputs.append(
            [compute_value(neuron_id, current, previous) for neuron_id in neurons][: genome.outputs]
        )
        previous = current
    return np.array(outputs)


@pytest.fixture(scope="session")
def run_reference():
    return interpret_genome


@pytest.fixture(scope="session")
def make_mutated_population():
    """Return a factory of populations that all mutations have changed, without selection."""

    def make_population(*, size=30, generations=30, seed=0, **changes):
        settings = {
            "hidden_activations": STABLE_ACTIVATIONS,
            "output_activations": STABLE_ACTIVATIONS,
            "add_link_rate": 0.9,
            "split_link_rate": 0.9,
            "prune_link_rate": 0.2,
            "remove_neuron_rate": 0.2,
            "change_activation_rate": 0.3,
            "survival_share": 1.0,
            "max_weight": 1.0,  # Larger weights would magnify rounding errors.
        }
        population = neat.Population(3, 2, size=size, seed=seed, **settings | changes)
        for scores in np.random.default_rng(seed).random((generations, size)):
            population.tell(scores)
        return population

    return make_population


@pytest.fixture(scope="session")
def compute_xor_error():
    """Return a function that computes the summed XOR error of one network or a population."""
    rows, answers = [[0, 0], [0, 1], [1, 0], [1, 1]], np.array([0, 1, 1, 0])
    return lambda networks: np.abs(networks(rows)[..., 0] - answers).sum(axis=-1)
