"""Adapts a NEAT population to the generation loop."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from evolution.core.random import derive_seed
from evolution.generational.result import DEFAULT_RETESTS, EpisodeConfig
from evolution.neat.champion import Champion
from evolution.neat.evaluation import EvaluationJob
from evolution.neat.genome import Genome
from evolution.neat.kernels.genes import Floats, Genomes
from evolution.neat.kernels.selection import is_same_score
from evolution.neat.population import Population
from evolution.storage.checkpoint import Checkpoint
from evolution.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from evolution.monitoring.tensorboard_writer import TensorBoardWriter

BEST_FILE = "best.json"
MAX_PLOTTED_LINKS = 300
_BATCH_RETESTS = 5  # Without episodes, each retest of a batch fitness costs a whole generation.


class Evaluation(NamedTuple):
    """A generation's scores and behaviors and, with episodes, its retested best member."""

    scores: Floats
    behaviors: Floats | None
    challenger: Champion[Genome] | None = None


class NeatEvolver:
    """Evaluates ``population`` and tracks the champion. It is an ``Evolver`` and a ``Retester``."""

    def __init__(
        self,
        population: Population,
        evaluator: Callable[[EvaluationJob], Floats],
        noise: EpisodeConfig | None,
        *,
        batch: bool,
    ) -> None:
        self.population, self.seed = population, population.seed
        self._evaluator, self._noise, self._batch = evaluator, noise, batch
        default_count = _BATCH_RETESTS if batch else DEFAULT_RETESTS
        self.retest_count = noise.retests if noise else default_count
        # A batch fitness may compare networks, so the champion is scored among the population.
        self._score_in_population = batch and noise is None
        self._retested_best: Champion[Genome] | None = None
        self._retest_score = math.nan  # Unlike `best.score`, no confirmation overwrites it.
        self._published_genome: Genome | None = None
        self._scores_varied_earlier: bool | None = True

    @property
    def best(self) -> Champion[Genome] | None:
        """The champion. With episodes, only a retested genome qualifies."""
        return self._retested_best if self._noise else self.population.champion

    @property
    def _best_score(self) -> float:
        return self.best.score if self.best else math.nan

    def evaluate_generation(self, generation: int) -> Evaluation:
        """Score the population and, with episodes, retest a potential new champion."""
        genomes = self.population.ask_genomes()
        if self._noise is None:
            return self._evaluate_genomes(genomes)
        seeds = self._derive_seeds(generation, "episode", self._noise.episodes)
        evaluation = self._evaluate_genomes(genomes, seeds)
        if challenger := self.population.find_new_champion(evaluation.scores, self.best):
            retested = challenger._replace(score=self._compute_retest_score(challenger))
            return evaluation._replace(challenger=retested)
        return evaluation

    def apply_evaluation(self, evaluation: Evaluation) -> dict[str, float]:
        """Breed the next generation from ``evaluation``, and return the history's metrics."""
        population, (scores, behaviors, challenger) = self.population, evaluation
        neuron_count, link_count = population.genomes.starts[-1].tolist()
        self._scores_varied_earlier = population.scores_vary
        if behaviors is None:  # A subclass may override `tell` without this parameter.
            population.tell(scores)
        else:
            population.tell(scores, behaviors)
        if challenger and population.is_improvement(challenger.score, self.best):
            self._retested_best, self._retest_score = challenger, challenger.score
        metrics = {
            "best": self._best_score,
            "mean": _compute_finite_mean(scores),
            "species": population.species_count,
            "threshold": population.threshold,
            "hidden": neuron_count / population.size - population.genomes.outputs,
            "links": link_count / population.size,
        }
        if (archive := population.archive) is not None:
            metrics |= {"novelty": _compute_finite_mean(archive.latest), "archive": len(archive)}
        return metrics

    def finalize_best(self) -> dict[str, float]:
        """Select the champion again from the final population if its score is not comparable."""
        if not self._is_best_score_stale():
            return {}
        self._score_in_population = self._batch
        generation = self.population.generation
        seeds = self._derive_seeds(generation, "final", self.retest_count) if self._noise else None
        scores = self._evaluate_genomes(self.population.genomes, seeds).scores
        holder = None
        if self.best and not math.isnan(score := self._score_genome(self.best.genome, seeds)):
            holder = self.best._replace(score=score)
        if champion := self.population.find_new_champion(scores, holder) or holder:
            if self._noise:
                self._retest_score = self._compute_retest_score(champion)
            self._set_best(champion)
        return {"best": self._best_score}

    def retest_best(self, seeds: Sequence[int]) -> Floats | None:
        """Return the champion's score for each of ``seeds``, or ``None`` if its score is exact."""
        if (best := self.best) is None:
            return None
        if self._noise is None:
            if self._is_score_repeatable(best):
                return None
            return np.array([self._score_genome(best.genome) for _ in seeds])
        if self._score_in_population:
            return np.array([self._score_genome(best.genome, [seed]) for seed in seeds])
        job = EvaluationJob(best.genome.flat, self.population.settings.recurrent, seeds, mean=False)
        return self._evaluator(job).reshape(len(seeds), -1)[:, 0]

    def set_best_score(self, score: float) -> None:
        if self.best is not None:
            self._set_best(self.best._replace(score=score))

    def format_status(self) -> str:
        if self.best is None:
            return "every score so far is NaN"
        score, genome, _ = self.best
        return (
            f"best {score:.6g} ({len(genome.hidden)} hidden, {len(genome.flat.links)} links), "
            f"{self.population.species_count} species"
        )

    def create_checkpoint(self) -> Checkpoint:
        arrays, values = self.population.create_checkpoint()
        best = None if self.best is None else self.best.to_dict()
        return Checkpoint(arrays, values | {"best": best, "retest_score": self._retest_score})

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.population.restore_checkpoint(checkpoint)
        if self._noise:
            self._retested_best = read_champion(checkpoint)
            # In version 1, the champion's score was always that of its retest.
            self._retest_score = float(checkpoint.values.get("retest_score", self._best_score))

    def reevaluate_best(self, *, branched: bool) -> float:
        """Repeat the champion's evaluation, and discard all recorded scores if it has changed."""
        if (best := self.best) is None:
            return math.nan
        if self._noise:
            old_score, score = self._retest_score, self._compute_retest_score(best)
            self._retest_score = score
        else:
            old_score, score = best.score, self._score_genome(best.genome)
        if not is_same_score(score, old_score):
            if branched or self._noise or not self.population.scores_vary:
                self.population.reset_scores(score)
            self.set_best_score(score)
        return self._best_score

    def write_artifacts(
        self, run: RunDirectory, board: "TensorBoardWriter", generation: int
    ) -> None:
        """Write the champion to ``run``, and its plot and the species sizes to ``board``."""
        from evolution.neat.visualization import render_archive, render_genome

        population, best = self.population, self.best
        board.write_histogram("species_sizes", population.species["size"], generation)
        if population.archive:
            board.write_image(
                "behaviours", render_archive(population.archive.behaviours), generation
            )
        if best is not None and best.genome is not self._published_genome:
            run.write_file(BEST_FILE, population.wrap_genome(best.genome).to_json().encode())
            if len(best.genome.flat.links) <= MAX_PLOTTED_LINKS:
                names = population.substrate.cppn_names if population.substrate else ()
                board.write_image("champion", render_genome(best.genome, "png", names), generation)
            self._published_genome = best.genome

    def _set_best(self, champion: Champion[Genome]) -> None:
        best = None if math.isnan(champion.score) else champion
        if self._noise:
            self._retested_best = best
        else:
            self.population.champion = best

    def _is_score_repeatable(self, champion: Champion[Genome]) -> bool:
        """Return whether a fitness without episodes gives ``champion`` the same score each time."""
        # A batch fitness may skip the remaining members once one reaches the target, so a
        # difference that first appears in the latest generation is no evidence of noise.
        scores_vary = self.population.scores_vary and self._scores_varied_earlier
        if scores_vary is None:  # No elite has been evaluated twice.
            return is_same_score(self._score_genome(champion.genome), champion.score)
        return not scores_vary

    def _is_best_score_stale(self) -> bool:
        """Return whether the champion was selected by scores that depend on their generation."""
        best, population = self.best, self.population
        if self._noise is None:
            if best is None or best.generation >= population.generation:
                return False
            return not self._is_score_repeatable(best)
        if not self._batch:
            return False
        # Retests score one network alone, which is valid only if the batch does not affect it.
        seeds = self._derive_seeds(population.generation, "episode", 1)
        first_genome = Genome.from_arrays(population.genomes, 0)
        score_in_batch = self._evaluate_genomes(population.genomes, seeds).scores.item(0)
        return not is_same_score(score_in_batch, self._score_genome(first_genome, seeds))

    def _compute_retest_score(self, champion: Champion[Genome]) -> float:
        """Return the mean score on the retest episodes of the generation of ``champion``."""
        seeds = self._derive_seeds(champion.generation - 1, "retest", self.retest_count)
        return self._evaluate_genomes(champion.genome.flat, seeds).scores.item()

    def _score_genome(self, genome: Genome, seeds: Sequence[int] | None = None) -> float:
        """Return the score of ``genome``, alone or in place of the population's first member."""
        members = range(1, self.population.size) if self._score_in_population else ()
        others = [Genome.from_arrays(self.population.genomes, index).flat for index in members]
        return self._evaluate_genomes(
            Genomes.from_singles([genome.flat, *others]), seeds
        ).scores.item(0)

    def _evaluate_genomes(self, genomes: Genomes, seeds: Sequence[int] | None = None) -> Evaluation:
        table = self._evaluator(EvaluationJob(genomes, self.population.settings.recurrent, seeds))
        if self.population.archive is None:
            return Evaluation(table, None)
        return Evaluation(table[:, 0], table[:, 1:])

    def _derive_seeds(self, generation: int, purpose: str, count: int) -> list[int]:
        return [derive_seed(self.seed, generation, purpose, index) for index in range(count)]


def read_champion(checkpoint: Checkpoint) -> Champion[Genome] | None:
    """Return the champion that ``NeatEvolver`` stored in ``checkpoint``, if there is one."""
    record = checkpoint.values["best"]
    return Champion.from_dict(record) if record else None


def _compute_finite_mean(values: Floats) -> float:
    finite = values[np.isfinite(values)]
    return float(finite.sum() / len(finite)) if len(finite) else math.nan
