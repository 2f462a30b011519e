"""Weight evolution's defaults on other tasks, each scored on a test set or on new episodes.

python -m benchmarks.weights_tasks {regression,convolution,cartpole,pendulum} [--seeds 0 1 2]
"""

import argparse

import gymnasium
import keras
import numpy as np
from keras import layers
from sklearn.datasets import make_friedman1
from sklearn.metrics import r2_score

from evolution import weights
from examples.evolve_weights import STRATEGIES, load_splits

TEST_SEEDS = range(1000, 1020)


def run_regression(**options):
    x, y = make_friedman1(6000, random_state=0)
    hidden = [layers.Dense(32, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((10,)), *hidden, layers.Dense(1)])
    result = weights.evolve(model, x[:5000], y[:5000], generations=10_000, **options)
    return result, f"R2 {r2_score(y[5000:], result.model.predict_on_batch(x[5000:])):.3f}"


def run_convolution(**options):
    x, x_test, y, y_test = load_splits(None)
    stem = keras.Input((64,)), layers.Rescaling(1 / 16), layers.Reshape((8, 8, 1))
    body = layers.Conv2D(8, 3, activation="relu"), layers.Conv2D(16, 3, 2, activation="relu")
    model = keras.Sequential([*stem, *body, layers.Flatten(), layers.Dense(10)])
    result = weights.evolve(model, x, y, generations=1000, **options)
    correct = np.mean(result.model.predict_on_batch(x_test).argmax(axis=1) == y_test)
    return result, f"{correct:.1%} correct"


def run_environment(name, head, select_action, **options):
    environment = gymnasium.make(name)

    def run_episode(policy, seed):
        (observation, _), total, done = environment.reset(seed=seed), 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = environment.step(
                select_action(policy(observation))
            )
            total, done = total + reward, terminated or truncated
        return total

    inputs = keras.Input(environment.observation_space.shape)
    model = keras.Sequential([inputs, layers.Dense(16, activation="tanh"), head])
    result = weights.evolve(model, fitness=run_episode, episodes=1, **options)
    predict = result.model.predict_on_batch
    rewards = [
        run_episode(lambda observation: predict(observation[None])[0], seed) for seed in TEST_SEEDS
    ]
    return result, f"reward {np.mean(rewards):.0f}"


def run_cartpole(**options):
    return run_environment(
        "CartPole-v1", layers.Dense(2), np.argmax, target=500, generations=100, **options
    )


def run_pendulum(**options):
    head = layers.Dense(1, activation="tanh")
    return run_environment(
        "Pendulum-v1", head, lambda output: 2 * output, generations=300, **options
    )


def main():
    tasks = {
        "regression": run_regression,
        "convolution": run_convolution,
        "cartpole": run_cartpole,
        "pendulum": run_pendulum,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", choices=tasks, nargs="+")
    parser.add_argument("--strategies", choices=STRATEGIES, nargs="+", default=["es", "pbil"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--size", type=int, default=64)
    options = parser.parse_args()
    for task in options.tasks:
        for name in options.strategies:
            evolve_options = {"strategy": STRATEGIES[name](), "size": options.size}
            for seed in options.seeds:
                keras.utils.set_random_seed(seed)
                result, summary = tasks[task](**evolve_options, seed=seed, verbose=False)
                line = task, name, f"seed {seed}", f"{result.generations} generations", summary
                print(*line, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
