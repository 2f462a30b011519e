"""A small seeded run of each mode, and readers for its run directory."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np

import evolution as ev
from evolution import layers as L
from evolution import neat, weights
from evolution.generational.result import RunSummary
from evolution.storage.checkpoint import Checkpoint, find_checkpoint_file

# Exactly representable, so that the data fingerprint of a stored run matches on every machine.
X = (np.indices((20, 20)).reshape(2, -1).T - 9.5) / 4
Y = np.digitize(np.square(X).sum(axis=1), [2.5, 5])


@dataclass(frozen=True)
class Mode:
    """A run of ``length`` trials or generations.

    Each generation sleeps for ``delay_seconds``. In a ``TargetProcess``, a worker times out after
    ``heartbeat_timeout`` seconds without a message.
    """

    length: int
    workers: int = 1
    delay_seconds: float = 0.0
    heartbeat_timeout: float = 600.0

    name: ClassVar[str]

    def run_evolution(self, directory: Path) -> Any:
        """Start or resume the run in ``directory``, and return its result."""
        raise NotImplementedError

    def compute_outputs(self, directory: Path) -> np.ndarray:
        """Return the outputs for ``X`` of the best model in ``directory``."""
        raise NotImplementedError

    def read_history(self, directory: Path) -> list[Any]:
        """Return a comparable value for each trial or generation stored in ``directory``."""
        if summary := self._read_summary(directory):
            return summary.history["mean"].tolist()
        return []

    def read_stop_reason(self, directory: Path) -> str:
        """Return the stop reason stored in ``directory``."""
        return self._read_summary(directory).stop_reason

    def extend_length(self, count: int) -> Mode:
        """Return this mode with ``count`` more trials or generations."""
        return replace(self, length=self.length + count)

    def _read_summary(self, directory: Path) -> RunSummary | None:
        """Return the summary of the checkpoint in ``directory``, or ``None`` if there is none."""
        try:
            return RunSummary.from_checkpoint(Checkpoint.from_file(find_checkpoint_file(directory)))
        except ev.DirectoryError:
            return None

    def _get_run_options(self, directory: Path) -> dict[str, Any]:
        return {"directory": directory, "seed": 0, "verbose": False}


@dataclass(frozen=True)
class LayerSearchMode(Mode):
    finish: bool = True

    name = "layers"

    def run_evolution(self, directory: Path) -> ev.Result:
        dense = L.Dense(ev.IntRange(8, 32, step=4, start=12))
        space = ev.MutableEdge([dense, L.Identity()], max_vertices=4)
        recipe = ev.Recipe(trial_steps=20, mixed_precision=False, finish=self.finish)
        limits = {"trials": self.length, "workers": self.workers}
        return ev.search(
            X, Y, space=space, recipe=recipe, **limits, **self._get_run_options(directory)
        )

    def compute_outputs(self, directory: Path) -> np.ndarray:
        return ev.load(directory).predict_proba(X)

    def read_history(self, directory: Path) -> list[ev.Trial]:
        try:
            return ev.load(directory).trials
        except ev.DirectoryError:
            return []

    def read_stop_reason(self, directory: Path) -> str:
        return ev.load(directory).stop_reason


class NeatMode(Mode):
    name = "neat"

    def run_evolution(self, directory: Path) -> neat.Result:
        x, y, delay_seconds = (
            X,
            Y == 0,
            self.delay_seconds,
        )  # Workers must not import this module, and Keras.

        def evaluate_fitness(networks: neat.Networks) -> np.ndarray:
            time.sleep(delay_seconds * len(networks) / 30)
            return -np.square(networks(x)[..., 0] - y).mean(axis=1)

        sizes = {"inputs": 2, "outputs": 1, "size": 30, "keep_every": 1, "workers": self.workers}
        options = self._get_run_options(directory)
        return neat.evolve(
            evaluate_fitness, batch=True, generations=self.length, **sizes, **options
        )

    def compute_outputs(self, directory: Path) -> np.ndarray:
        genomes = neat.load(directory).best.genome, neat.Genome.load(directory / "best.json")
        return np.array([genome.network()(X) for genome in genomes])


class WeightEvolutionMode(Mode):
    name = "weights"

    def run_evolution(self, directory: Path) -> weights.Result:
        # Stored runs record the name of this function.
        def fitness(network: weights.Network) -> float:
            time.sleep(self.delay_seconds / 8)
            return -float(np.square(network(X)[:, 0] - Y).mean())

        initializer = keras.initializers.GlorotUniform(seed=0)
        layers = [keras.layers.Dense(n, "softplus", kernel_initializer=initializer) for n in (4, 1)]
        model = keras.Sequential([keras.Input((2,)), *layers])
        options = {"size": 8, **self._get_run_options(directory)}
        return weights.evolve(model, fitness=fitness, generations=self.length, **options)

    def compute_outputs(self, directory: Path) -> np.ndarray:
        models = weights.load(directory).model, keras.saving.load_model(directory / "best.keras")
        return np.array([model(X) for model in models])
