"""NEAT's time per generation beside its peers, and its memory.

python -m benchmarks.neat_speed {generation,long,rows,memory} [--without LIBRARY]
"""

import argparse
import resource
from functools import partial

import neat as neat_python
import psutil

from benchmarks.neat_libraries import RUNNERS, Scorer, make_neat_python_config, run_interleaved
from evolution import neat
from examples.xor import INPUTS, TARGETS


def load_standardized_data():
    from sklearn.datasets import load_breast_cancer

    rows, targets = load_breast_cancer(return_X_y=True)
    return (rows - rows.mean(axis=0)) / rows.std(axis=0), targets.astype(float)


def compare_runners(runners, name, rows, targets, size, generations, seeds):
    """Print each runner's mean time per generation, including population initialization."""
    scorer = Scorer(targets, until_solved=False)
    for run in runners.values():
        run(rows, scorer, 20, 2, 0)
    runs = {name: partial(run, rows, scorer, size, generations) for name, run in runners.items()}
    # neat-python is slow enough to need few seeds, and would empty the caches between turns.
    slow = {"neat-python": runs.pop("neat-python")} if "neat-python" in runs else {}
    tables = run_interleaved(runs, seeds) | run_interleaved(slow, 1 + seeds // 20)
    for library, table in tables.items():
        seconds, done, links = table.T
        milliseconds = 1000 * seconds / done
        print(
            f"{name}, {size}, {generations} generations | {library} | "
            f"{milliseconds.mean():.3f} ms ({milliseconds.min():.3f} to {milliseconds.max():.3f}, "
            f"{len(milliseconds)} seeds) | {links.mean():.0f} links",
            flush=True,
        )


def measure_short_runs(runners):
    for size, seeds in (150, 100), (1000, 19), (10_000, 5):
        compare_runners(runners, "XOR", INPUTS, TARGETS, size, 20, seeds)
    compare_runners(runners, "Breast cancer", *load_standardized_data(), 150, 20, 15)


def measure_long_runs(runners):
    compare_runners(runners, "XOR", INPUTS, TARGETS, 150, 500, 10)
    quick = {name: run for name, run in runners.items() if name != "neat-python"}
    compare_runners(quick, "Breast cancer", *load_standardized_data(), 150, 500, 2)


def measure_row_by_row(_):
    """Time a plain Python fitness that evaluates one network on one row per call."""
    cases = list(zip(map(tuple, INPUTS.tolist()), TARGETS.tolist(), strict=True))

    def compute_fitness(activate):
        return (4 - sum(abs(activate(row)[0] - answer) for row, answer in cases)) ** 2

    def score_generation(genomes, config):
        for _, genome in genomes:
            genome.fitness = compute_fitness(
                neat_python.nn.FeedForwardNetwork.create(genome, config).activate
            )

    def run_own(seed):
        neat.evolve(compute_fitness, inputs=2, outputs=1, generations=20, seed=seed, verbose=False)
        return ()

    def run_peer(seed):
        neat_python.Population(config, seed=seed).run(score_generation, 20)
        return ()

    config = make_neat_python_config(2, 150)
    run_own(0)
    runs = {"Evolution": run_own, "neat-python": run_peer}
    for library, seconds in run_interleaved(runs, 20).items():
        print(f"XOR row by row, 150 | {library} | {1000 * seconds.mean() / 20:.3f} ms")


def measure_memory(_):
    population = neat.Population(2, 1, size=10_000, seed=0)
    scorer = Scorer(TARGETS, until_solved=False)
    for generation in range(1, 1001):
        population.tell(scorer(population.ask()(INPUTS)[:, :, 0]))
        if generation % 100 == 0:
            resident, links = psutil.Process().memory_info().rss, len(population.genomes.links)
            print(f"generation {generation}: {resident / 1e6:.0f} MB, {links / 10_000:.1f} links")
    print(f"peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB")


def main():
    parts = {
        "generation": measure_short_runs,
        "long": measure_long_runs,
        "rows": measure_row_by_row,
        "memory": measure_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--without", choices=RUNNERS, action="append", default=[])
    options = parser.parse_args()
    parts[options.part]({name: run for name, run in RUNNERS.items() if name not in options.without})


if __name__ == "__main__":
    main()
