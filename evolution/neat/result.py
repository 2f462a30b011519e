"""The result of a NEAT run."""

from dataclasses import dataclass, field
from typing import Any, Self

from evolution.core.errors import SearchError
from evolution.core.versioning import wrap_format_errors
from evolution.generational.result import GenerationsResult, RunSummary
from evolution.neat.champion import Champion
from evolution.neat.evolver import read_champion
from evolution.neat.genome import Genome
from evolution.neat.population import Population
from evolution.storage.checkpoint import Checkpoint, find_checkpoint_file
from evolution.storage.run_directory import PathLike


@dataclass(frozen=True)
class Result(GenerationsResult):
    """The result of ``neat.evolve`` or ``neat.load``.

    It also has ``stop_reason``, ``generations``, ``evaluations``, ``seconds``, ``seed``,
    ``direction``, ``directory`` and ``history``. The history's metrics are ``best``, ``mean``,
    ``species``, ``threshold``, ``hidden`` and ``links``, and with novelty search ``novelty`` and
    ``archive``.

    Attributes:
        best: The champion, with ``score``, ``genome`` and ``generation``.
        population: The final population.
    """

    best: Champion[Any]
    population: Population = field(repr=False)

    @classmethod
    def from_population(
        cls,
        population: Population,
        best: Champion[Genome] | None,
        totals: RunSummary,
        directory: PathLike | None,
    ) -> Self:
        """Build the result of a run. Raises ``SearchError`` if ``best`` is ``None``."""
        if best is None:
            raise SearchError(f"Every score in {totals.generations} generations was NaN.")
        return cls.from_totals(
            totals,
            population.size,
            directory,
            best=Champion(totals.best_score, population.wrap_genome(best.genome), best.generation),
            direction=population.direction,
            seed=population.seed,
            population=population,
        )


def load(directory: PathLike) -> Result:
    """Load the result of a run, which may be in progress or have been killed.

    Args:
        directory: The run directory.

    Returns:
        The result as of the latest checkpoint.

    Raises:
        DirectoryError: ``directory`` has no checkpoint.
        FormatError: The checkpoint is corrupt, or has a newer format version.
        SearchError: Every score was NaN.
    """
    file = find_checkpoint_file(directory)
    checkpoint = Checkpoint.from_file(file)
    population = Population.from_checkpoint(checkpoint, file)
    with wrap_format_errors(file):
        return Result.from_population(
            population, read_champion(checkpoint), RunSummary.from_checkpoint(checkpoint), directory
        )
