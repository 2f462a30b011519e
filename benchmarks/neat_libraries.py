"""Runs each NEAT library through one interface, using its fastest known API.

Each runner evolves until ``scorer.solved``, and returns the generation count and the last
generation's mean link count. ``scorer(outputs)`` maps shape (size, rows) to scores.
"""

import configparser
import tempfile
import time
from pathlib import Path

import genoxide
import neat as neat_python
import numpy as np

from evolution import neat


class Scorer:
    """Scores outputs as (rows - summed error) squared, and sets ``solved`` if all are correct."""

    def __init__(self, targets, *, until_solved):
        self.targets, self.until_solved, self.solved = targets, until_solved, False

    def __call__(self, outputs):
        errors = np.abs(np.subtract(outputs, self.targets, out=outputs), out=outputs)
        if self.until_solved:
            self.solved = bool((errors.max(axis=1) < 0.5).any())
        return (len(self.targets) - np.einsum("ij->i", errors)) ** 2


def run_interleaved(runs, seeds):
    """Return one row per seed for each of ``runs``: its CPU seconds, then its return values.

    The runs alternate, so that changes in machine speed affect all of them equally.
    """
    table = {name: [] for name in runs}
    for seed in range(seeds):
        for name, run in runs.items():
            start_time = time.process_time()
            metrics = run(seed)
            table[name].append([time.process_time() - start_time, *metrics])
    return {name: np.array(rows) for name, rows in table.items()}


def run_evolution(rows, scorer, size, generations, seed, settings=None):
    population = neat.Population(rows.shape[1], 1, size=size, seed=seed, settings=settings)
    while population.generation < generations and not scorer.solved:
        population.tell(scorer(population.ask()(rows)[:, :, 0]))
    return population.generation, len(population.genomes.links) / size


def run_evolution_paper(*arguments):
    return run_evolution(*arguments, settings=neat.Settings.paper())


def run_genoxide(rows, scorer, size, generations, seed):
    calls, last = 0, []

    def score_generation(networks):
        nonlocal calls, last
        calls, last = calls + 1, networks
        scores = scorer(np.array([net.feed_forward().activate(rows) for net in networks])[:, :, 0])
        return scores + 1e9 if scorer.solved else scores

    search = genoxide.Neat(rows.shape[1], 1, population_size=size, sharing="raw", seed=seed)
    search.run(score_generation, batch=True, generations=generations - 1, target=1e9)
    return calls, np.mean([net.enabled() for net in last[:: max(1, size // 50)]])


def run_neat_python(rows, scorer, size, generations, seed):
    listed, calls, links = rows.tolist(), 0, 0.0

    def score_generation(genomes, config):
        nonlocal calls, links
        networks = [neat_python.nn.FeedForwardNetwork.create(g, config) for _, g in genomes]
        scores = scorer(np.array([[net.activate(row)[0] for row in listed] for net in networks]))
        for (_, genome), value in zip(genomes, scores.tolist(), strict=True):
            genome.fitness = 1e9 if scorer.solved else value
        calls += 1
        if calls == generations:
            links = np.mean([genome.size()[1] for _, genome in genomes])

    neat_python.Population(make_neat_python_config(rows.shape[1], size), seed=seed).run(
        score_generation, generations
    )
    return calls, links


def make_neat_python_config(inputs, size):
    """Return the config of neat-python's XOR example, with ``inputs`` and population ``size``."""

    def make_numeric_options(name, mean, stdev, rate, power, replace):
        values = {"init_mean": mean, "init_stdev": stdev, "init_type": "gaussian"}
        values |= {"mutate_rate": rate, "mutate_power": power, "replace_rate": replace}
        values |= {"min_value": -30, "max_value": 30}
        return {f"{name}_{key}": value for key, value in values.items()}

    def make_fixed_options(name, value):
        return {f"{name}_default": value, f"{name}_options": value, f"{name}_mutate_rate": 0}

    sections = {
        "NEAT": {
            "fitness_criterion": "max",
            "fitness_threshold": 1e9,
            "pop_size": size,
            "reset_on_extinction": False,
            "no_fitness_termination": False,
        },
        "DefaultGenome": {
            "num_inputs": inputs,
            "num_hidden": 0,
            "num_outputs": 1,
            "feed_forward": True,
            "initial_connection": "full_direct",
            "compatibility_disjoint_coefficient": 1.0,
            "compatibility_weight_coefficient": 0.5,
            "conn_add_prob": 0.5,
            "conn_delete_prob": 0.5,
            "node_add_prob": 0.2,
            "node_delete_prob": 0.2,
            "enabled_default": True,
            "enabled_mutate_rate": 0.01,
            "enabled_rate_to_true_add": 0,
            "enabled_rate_to_false_add": 0,
            "single_structural_mutation": False,
            "structural_mutation_surer": "default",
            **make_fixed_options("activation", "sigmoid"),
            **make_fixed_options("aggregation", "sum"),
            **make_numeric_options("weight", 0, 1, 0.8, 0.5, 0.1),
            **make_numeric_options("bias", 0, 1, 0.7, 0.5, 0.1),
            **make_numeric_options("response", 1, 0, 0, 0, 0),
        },
        "DefaultSpeciesSet": {"compatibility_threshold": 3.0},
        "DefaultStagnation": {
            "species_fitness_func": "max",
            "max_stagnation": 20,
            "species_elitism": 2,
        },
        "DefaultReproduction": {"elitism": 2, "survival_threshold": 0.2, "min_species_size": 2},
    }
    parser = configparser.ConfigParser()
    parser.read_dict(sections)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "config"
        with path.open("w") as file:
            parser.write(file)
        return neat_python.Config(
            neat_python.DefaultGenome,
            neat_python.DefaultReproduction,
            neat_python.DefaultSpeciesSet,
            neat_python.DefaultStagnation,
            str(path),
        )


RUNNERS = {"Evolution": run_evolution, "genoxide": run_genoxide, "neat-python": run_neat_python}
