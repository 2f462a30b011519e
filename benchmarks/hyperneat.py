"""HyperNEAT on the boxes task: speed beside neat-python and NumPy, accuracy, and memory.

python -m benchmarks.hyperneat {speed,accuracy,memory} [--seeds N]
"""

import argparse
import math
import resource
import time

import numpy as np
from neat.nn import FeedForwardNetwork

from evolution import neat
from examples import boxes

FUNCTIONS = {
    "linear": lambda x: x,
    "tanh": math.tanh,
    "gauss": lambda x: math.exp(-x * x),
    "sin": math.sin,
    "abs": abs,
}


def convert_to_neat_python(cppn):
    """Return ``cppn`` as a neat-python ``FeedForwardNetwork``."""
    neurons = {neuron.id: neuron for neuron in cppn.neurons}
    steps = []
    for number in list(cppn.depths)[cppn.inputs :]:
        neuron = neurons[number]
        links = [(link.source, link.weight) for link in cppn.links if link.target == number]
        steps.append((number, FUNCTIONS[neuron.activation], sum, neuron.bias, 1.0, links))
    return FeedForwardNetwork(list(range(cppn.inputs)), [cppn.inputs], steps)


def compute_peer_errors(cppns, queries):
    threshold, errors = boxes.SUBSTRATE.threshold, []
    for cppn in cppns:
        outputs = np.array([cppn.activate(row)[0] for row in queries])
        weights = (outputs - outputs.clip(-threshold, threshold)).reshape(boxes.SIDE**2, -1)
        errors.append(
            boxes.TRAINING_SCENES.compute_error(lambda rows, weights=weights: rows @ weights.T)
        )
    return np.array(errors)


def measure_speed(seeds):
    """Time both libraries on the same CPPNs.

    Only Evolution's time includes reproduction and building the queries.
    """
    queries = [
        (*source, *target, *np.subtract(target, source).tolist(), math.dist(source, target))
        for target in boxes.GRID.tolist()
        for source in boxes.GRID.tolist()
    ]
    boxes.evolve_cppn(0, 2, verbose=False)
    for seed in range(seeds):
        population = neat.Population(
            121, 121, substrate=boxes.SUBSTRATE, direction="minimize", seed=seed
        )
        for generation in range(1, 31):
            compared = generation in (1, 30)
            cppns = (
                [convert_to_neat_python(genome.cppn) for genome in population] if compared else []
            )
            start_time = time.process_time()
            errors = boxes.TRAINING_SCENES.compute_error(population.ask())
            population.tell(errors)
            own_seconds = time.process_time() - start_time
            if compared:
                same = np.isclose(compute_peer_errors(cppns, queries), errors).sum()
                peer_seconds = time.process_time() - start_time - own_seconds
                hidden = np.mean([len(cppn.node_evals) - 1 for cppn in cppns])
                print(
                    f"seed {seed}, generation {generation}, {hidden:.1f} hidden | "
                    f"Evolution {1000 * own_seconds:.0f} ms | "
                    f"neat-python {1000 * peer_seconds:.0f} ms | "
                    f"{peer_seconds / own_seconds:.0f}x | {same} of {len(errors)} scores agree",
                    flush=True,
                )


def measure_accuracy(seeds):
    """Print the errors in coarse grid cells, with and without offset and distance features."""
    for features in boxes.SUBSTRATE.features, ("source", "target"):
        substrate = neat.Substrate(boxes.GRID, *boxes.SUBSTRATE.layers, features=features)
        table = []
        for seed in range(seeds):
            result = boxes.evolve_cppn(seed, substrate=substrate, verbose=False)
            unseen = [
                boxes.TEST_SCENES.compute_error(
                    boxes.build_resampled_network(result.best.genome, side), side
                )
                for side in (boxes.SIDE, boxes.FINE_SIDE)
            ]
            table.append([result.generations, result.best.score, *unseen])
        print(", ".join(features))
        names = "generations", "training", "unseen", "unseen at 55 x 55"
        for name, column in zip(names, np.transpose(table), strict=True):
            print(f"  {name}: {np.median(column):.2f} ({column.min():.2f} to {column.max():.2f})")


def measure_memory(_):
    side = 3 * boxes.SIDE
    substrate = boxes.SUBSTRATE.resampled(*[neat.grid(side, side)] * 2)
    for size in 15, 150:
        neat.evolve(
            lambda networks: boxes.TRAINING_SCENES.compute_error(networks, side),
            inputs=side**2,
            outputs=side**2,
            substrate=substrate,
            size=size,
            batch=True,
            generations=1,
            seed=0,
            verbose=False,
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        print(f"{size} networks of {substrate.links:,} links: a peak of {peak:.0f} MB")


def main():
    parts = {"speed": measure_speed, "accuracy": measure_accuracy, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    parts[options.part](options.seeds)


if __name__ == "__main__":
    main()
