"""evosax on MNIST. It does not import Evolution, so it runs in a separate environment.

python benchmarks/weights_evosax.py MNIST.npz --hidden 800 --seconds 40 [--algorithm PGPE ...]

Prints the metrics of the weights that did best on the validation set, as JSON. The time
excludes compilation and validation.
"""

import argparse
import json
import time
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
from evosax import algorithms

TRAINING_SAMPLES = 55_000
VALIDATION_COUNT = 20


def initialize_layers(key, widths):
    """Return (kernel, bias) pairs for ``widths``, initialized as Keras does."""
    glorot = jax.nn.initializers.glorot_uniform()
    keys = jax.random.split(key, len(widths) - 1)
    return [
        (glorot(key, shape), jnp.zeros(shape[1]))
        for key, shape in zip(keys, pairwise(widths), strict=True)
    ]


def compute_logits(layers, x):
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def compute_loss(layers, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(compute_logits(layers, x), y).mean()


def make_strategy(options, layers):
    optimizer = optax.adam(options.learning_rate)
    if options.algorithm == "PGPE":
        strategy = algorithms.PGPE(options.population, layers, optimizer=optimizer)
        return strategy, strategy.default_params.replace(std_init=options.sigma)
    sigma = optax.constant_schedule(options.sigma)
    strategy = algorithms.Open_ES(
        options.population, layers, optimizer=optimizer, std_schedule=sigma
    )
    return strategy, strategy.default_params


def run_benchmark(options):
    with np.load(options.data) as data:
        x, x_test = (data[n].reshape(-1, 784) / np.float32(255) for n in ("x_train", "x_test"))
        y, y_test = (data[n].astype(np.int32) for n in ("y_train", "y_test"))
    validation = x[TRAINING_SAMPLES:], y[TRAINING_SAMPLES:]
    key, layers_key, state_key = jax.random.split(jax.random.key(options.seed), 3)
    layers = initialize_layers(layers_key, [784, *options.hidden, 10])
    strategy, params = make_strategy(options, layers)

    @jax.jit
    def update_state(key, state, x, y):
        key, ask_key, tell_key = jax.random.split(key, 3)
        members, state = strategy.ask(ask_key, state, params)
        losses = jax.vmap(compute_loss, (0, None, None))(members, x, y)
        return key, strategy.tell(tell_key, members, losses, state, params)[0]

    def run_generation(key, state):
        indices = rng.integers(TRAINING_SAMPLES, size=options.batch_size)
        return jax.block_until_ready(update_state(key, state, x[indices], y[indices]))

    rng = np.random.default_rng(options.seed)
    state = strategy.init(state_key, layers, params)
    for _ in range(2):  # The second call compiles again if the first changed a weak type.
        key, state = run_generation(key, state)
    generations, seconds, best_loss = 2, 0.0, np.inf
    for validation_index in range(1, VALIDATION_COUNT + 1):
        while seconds < options.seconds * validation_index / VALIDATION_COUNT:
            start_time = time.perf_counter()
            key, state = run_generation(key, state)
            generations, seconds = generations + 1, seconds + time.perf_counter() - start_time
        mean = strategy.get_mean(state)
        if (validation_loss := float(compute_loss(mean, *validation))) < best_loss:
            layers, best_loss = mean, validation_loss

    def compute_accuracy(x, y):
        return float((compute_logits(layers, x).argmax(axis=1) == y).mean())

    metrics = {
        "seconds": seconds,
        "generations": generations,
        "validation": compute_accuracy(*validation),
    }
    return metrics if options.tuning else metrics | {"correct": compute_accuracy(x_test, y_test)}


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--hidden", type=int, nargs="*", default=[])
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--algorithm", choices=["Open_ES", "PGPE"], default="Open_ES")
    parser.add_argument("--population", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--sigma", type=float, default=0.02)
    parser.add_argument("--learning-rate", type=float, default=0.005)
    parser.add_argument("--tuning", action="store_true", help="leave the test set unscored")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    print(json.dumps(run_benchmark(parse_arguments())))
