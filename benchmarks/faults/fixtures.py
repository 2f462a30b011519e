"""Writes a small run of each mode and a genome of each format, for later versions to load.

python -m benchmarks.faults.fixtures OUTPUT_DIRECTORY
"""

import json
import shutil
import sys
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import evolution as ev
from benchmarks.faults.modes import LayerSearchMode, NeatMode, WeightEvolutionMode, X
from evolution import layers as L
from evolution import neat

ROOT = Path(__file__).parents[2]
FOREIGN_DIRECTORY = ROOT / "test/fixtures/foreign"
VERSION_1_DIRECTORY = ROOT / "test/fixtures/version-1"
MODES = LayerSearchMode(2, finish=False), NeatMode(3), WeightEvolutionMode(5)
INPUT_SHAPE = 8, 8, 3


def write_fixtures(root: Path) -> None:
    """Write the runs, the genomes and their expected outputs to the new directory ``root``."""
    root.mkdir()  # Fails if it exists: released fixtures are never regenerated.
    (genomes := root / "genomes").mkdir()
    for mode in MODES:
        mode.run_evolution(directory := root / mode.name)
        shutil.rmtree(directory / "tensorboard")
        (directory / "run.lock").unlink(missing_ok=True)
    genome, rng = _build_layer_space(), Random(0)
    (genomes / "layers.json").write_text(ev.to_json(genome))
    (genomes / "plan.json").write_text(json.dumps(ev.lower(genome, INPUT_SHAPE).to_list()))
    substrate = neat.Substrate(neat.line(2), neat.line(3), neat.line(1))
    substrate.save(genomes / "substrate.json")
    for name, options in {"neat": {}, "hyper": {"substrate": substrate}}.items():
        population = neat.Population(inputs=2, outputs=1, size=20, seed=0, **options)
        for _ in range(30):
            population.tell([rng.random() for _ in population.ask()])
        max(population, key=lambda member: len(member.to_json())).save(genomes / f"{name}.json")
    np.savez_compressed(root / "answers.npz", **compute_stored_outputs(root))


def compute_stored_outputs(root: Path) -> dict[str, Any]:
    """Return the outputs of every run and genome stored in ``root``, by name."""
    genomes = root / "genomes"
    stored_plan = ev.Plan.from_list(json.loads((genomes / "plan.json").read_text()))
    lowered_plan = ev.lower(ev.from_json((genomes / "layers.json").read_text()), INPUT_SHAPE)
    hyper = neat.HyperGenome.load(genomes / "hyper.json")
    assert neat.Substrate.load(genomes / "substrate.json") == hyper.substrate
    return {mode.name: mode.compute_outputs(root / mode.name) for mode in MODES} | {
        "sizes": [
            [plan.param_count, plan.flops, plan.depth] for plan in (stored_plan, lowered_plan)
        ],
        "genome": neat.Genome.load(genomes / "neat.json").network()(X),
        "hyper": hyper.network()(X),
    }


def _build_layer_space() -> ev.Edge:
    """Return a search space that contains every type of edge and of gene."""
    conv = L.Conv(ev.IntRange(4, 8, step=2), ev.Choice(3, 1))
    cell = ev.Shared(ev.MutableEdge([conv, L.Identity()], min_vertices=3, name="cell"))
    downsampling = ev.OneOf({"max": L.MaxPool(), "average": L.AveragePool()}, name="down")
    fork = [("a", "b", L.Dropout(ev.FloatRange(0, 0.5))), ("a", "b", L.Conv(4))]
    return ev.FixedEdge.chain(cell, downsampling, cell, ev.ComplexEdge(fork, merge="concatenate"))


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
