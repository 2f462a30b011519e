"""NEAT, HyperNEAT, novelty search and weight evolution, at a large size and at ten times that."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.speed import Measurement, measure_seconds
from evolution import neat

POPULATION_SIZE = 150
GENERATIONS = 5
rng = np.random.default_rng(0)


def run_benchmarks(output_directory: Path) -> Iterator[Measurement]:
    for benchmark in (
        benchmark_generations,
        benchmark_workers,
        benchmark_hyperneat,
        benchmark_novelty,
        benchmark_genomes,
        benchmark_convolution,
        benchmark_startup,
    ):
        yield from benchmark(output_directory)


def compute_mse(outputs, targets):
    return np.square(outputs - targets).mean(axis=(-1, -2))


def time_generation(fitness, generations=GENERATIONS, **options) -> float:
    """Return the mean seconds per NEAT generation, including population initialization."""
    run = partial(neat.evolve, fitness, direction="minimize", seed=0, verbose=False, **options)
    run(size=2, generations=1)  # Loads the kernels.
    return measure_seconds(partial(run, generations=generations)) / generations


def benchmark_generations(_: Path) -> Iterator[Measurement]:
    for operation, inputs, outputs, count, options in [
        ("NEAT generation, many inputs", 1000, 1, 500, {}),
        ("NEAT generation, many inputs", 10_000, 1, 500, {}),
        ("NEAT generation, many links", 100, 50, 100, {}),
        ("NEAT generation, many links", 1000, 50, 100, {}),
        ("NEAT generation, recurrent", 12, 4, 1000, {"recurrent": True}),
        ("NEAT generation, recurrent", 12, 4, 10_000, {"recurrent": True}),
    ]:
        x, y = rng.normal(size=(count, inputs)), rng.random((count, outputs))
        size = f"{inputs:,} to {outputs}, {count:,} rows"
        yield Measurement(
            operation,
            size,
            time_regression_generation(x, y, **options),
            "genoxide",
            time_genoxide_generation(x, y, **options),
        )
    x, y = rng.normal(size=(100, 4)), rng.random((100, 1))
    for width in 1000, 9000:
        first, second = (
            rng.normal(size=(POPULATION_SIZE, 4, width)),
            rng.normal(size=(POPULATION_SIZE, width, 1)),
        )
        baseline_seconds = measure_seconds(
            lambda a=first, b=second: [np.tanh(x @ a[n]) @ b[n] for n in range(POPULATION_SIZE)]
        )
        seconds = time_regression_generation(x, y, start=[width], max_hidden=10_000)
        size = f"4 to {width:,} to 1, 100 rows"
        yield Measurement(
            "NEAT generation, many neurons", size, seconds, "NumPy, no breeding", baseline_seconds
        )


def time_regression_generation(x, y, **options) -> float:
    """Return the seconds per NEAT generation when fitting ``y`` from ``x``."""
    shape = {"inputs": x.shape[1], "outputs": y.shape[1]}
    return time_generation(
        lambda networks: compute_mse(networks(x), y), batch=True, **shape, **options
    )


def time_genoxide_generation(x, y, recurrent=False) -> float:
    """Return the seconds per genoxide generation when fitting ``y`` from ``x``."""
    import genoxide

    def evaluate_fitness(networks):
        compiled = (net.recurrent() if recurrent else net.feed_forward() for net in networks)
        return 1 - compute_mse(np.array([net.activate(x) for net in compiled]), y)

    options = {
        "population_size": POPULATION_SIZE,
        "feed_forward": not recurrent,
        "sharing": "raw",
        "seed": 0,
    }
    search = genoxide.Neat(x.shape[1], y.shape[1], **options)
    return measure_seconds(lambda: search.run(evaluate_fitness, batch=True, generations=1)) / 2


def benchmark_workers(_: Path) -> Iterator[Measurement]:
    """Compare two workers with one on a pure Python fitness, including worker startup."""
    for inputs, outputs, steps in (8, 2, 500), (100, 50, 100):
        observations = rng.normal(size=(steps, inputs))
        run = partial(time_generation, inputs=inputs, outputs=outputs, generations=20)
        two, one = (run(partial(run_episode, observations), workers=count) for count in (2, 1))
        size = f"{inputs} to {outputs}, {steps:,} steps"
        yield Measurement("NEAT generation, `workers=2`", size, two, "`workers=1`", one)


def run_episode(observations, network):
    return sum(network(row).max() for row in observations)


def benchmark_hyperneat(_: Path) -> Iterator[Measurement]:
    from benchmarks.hyperneat import convert_to_neat_python

    for side, hidden in (16, 8), (28, 14):
        layers = neat.grid(side, side), neat.grid(hidden, hidden), neat.line(10, at=0)
        substrate = neat.Substrate(*layers)
        x, y = rng.random((100, side**2)), rng.random((100, 10))
        cppn = convert_to_neat_python(
            neat.Population(side**2, 10, substrate=substrate, seed=0)[0].cppn
        )
        queries = rng.random((substrate.links, len(cppn.input_nodes))).tolist()
        peer_seconds = POPULATION_SIZE * measure_seconds(
            lambda cppn=cppn, queries=queries: [*map(cppn.activate, queries)]
        )
        seconds, size = (
            time_regression_generation(x, y, substrate=substrate),
            f"{substrate.links:,} links, 100 rows",
        )
        yield Measurement(
            "HyperNEAT generation", size, seconds, "neat-python, one CPPN x 150", peer_seconds
        )


def benchmark_novelty(_: Path) -> Iterator[Measurement]:
    from sklearn.neighbors import NearestNeighbors

    for count, length in (100_000, 2), (100_000, 32), (1_000_000, 32):
        stored, behaviours = rng.random((count, length)), rng.random((POPULATION_SIZE, length))
        archive = neat.Archive(neat.Novelty(capacity=2 * count), stored)
        archive.add_generation(behaviours)
        seconds = measure_seconds(partial(archive.add_generation, behaviours))
        peer_seconds = measure_seconds(
            partial(NearestNeighbors().fit(stored).kneighbors, behaviours, 15)
        )
        yield Measurement(
            "Novelty of a generation",
            f"{count:,} x {length}",
            seconds,
            "scikit-learn",
            peer_seconds,
        )


def benchmark_genomes(output_directory: Path) -> Iterator[Measurement]:
    for inputs in 100, 1000:
        population, size = neat.Population(inputs, 50, seed=0), f"{50 * inputs:,} links"
        genome, file = population[0], output_directory / "genome.json"
        yield Measurement(
            "Add a link to a genome",
            size,
            measure_seconds(partial(genome.add_link, inputs, inputs + 1)),
        )
        genome.save(file)
        yield Measurement("Load a genome", size, measure_seconds(partial(neat.Genome.load, file)))
        population.save(file := output_directory / "population.npz")
        seconds = measure_seconds(partial(neat.Population.load, file))
        yield Measurement(
            "Load a population",
            size,
            seconds,
            "`np.load`",
            measure_seconds(lambda f=file: {**np.load(f)}),
        )


def benchmark_convolution(_: Path) -> Iterator[Measurement]:
    """Time the median weight evolution generation: 64 members and their mean, on 32 samples."""
    import keras
    from keras import layers

    from evolution import weights

    class TimedES(weights.ES):
        def shares(self, scores):
            end_times.append(time.perf_counter())
            return super().shares(scores)

    end_times = []
    x, y = rng.random((256, 28, 28, 1), np.float32), rng.integers(10, size=256)
    for filters, units in (8, 32), (24, 128):
        body = [layers.Conv2D(n * filters, 3, 2, activation="relu") for n in (1, 2)]
        head = layers.Flatten(), layers.Dense(units, activation="relu"), layers.Dense(10)
        model = keras.Sequential([keras.Input(x.shape[1:]), *body, *head])
        end_times.clear()
        weights.evolve(model, x, y, strategy=TimedES(), generations=20, seed=0, verbose=False)
        model.predict_on_batch(x[:32])
        baseline_seconds = 65 * measure_seconds(partial(model.predict_on_batch, x[:32]))
        size, seconds = f"{model.count_params():,} weights", float(np.median(np.diff(end_times)))
        yield Measurement(
            "Weights generation, convolutions",
            size,
            seconds,
            "65 x `predict_on_batch`",
            baseline_seconds,
        )


def benchmark_startup(output_directory: Path) -> Iterator[Measurement]:
    def time_script(script):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(output_directory / "numba")}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        options = {"env": environment, "stderr": subprocess.DEVNULL, "check": True}
        return measure_seconds(lambda: subprocess.run([sys.executable, "-c", script], **options))

    script = (
        "from evolution import neat;"
        "neat.evolve(lambda net: net([[0, 1]]).sum(), inputs=2, outputs=1, generations=1)"
    )
    peer_seconds = time_script(
        "import genoxide; genoxide.Neat(2, 1).run("
        "lambda net: net.feed_forward().activate([0, 1])[0], generations=1)"
    )
    for size in "cold cache", "warm cache":
        yield Measurement(
            "A process with one NEAT generation",
            size,
            time_script(script),
            "genoxide",
            peer_seconds,
        )
