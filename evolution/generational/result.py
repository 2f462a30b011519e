"""The arguments, the summary and the result that NEAT and weight evolution share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from evolution.core.budget import Budget, Direction, Duration, StopReason
from evolution.core.validation import check_float, check_int
from evolution.storage.checkpoint import Checkpoint
from evolution.storage.run_directory import Arrays, PathLike

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_GENERATIONS = 300
DEFAULT_RETESTS = 20
PARAMETER_ALIASES = {
    **dict.fromkeys(("population", "population_size", "pop_size"), "size"),
    **dict.fromkeys(("epochs", "trials"), "generations"),
    "algorithm": "strategy",
    "score": "fitness",
}
"""The parameter to suggest for each name that other libraries use."""
_HISTORY_PREFIX = "history/"


class EpisodeConfig(NamedTuple):
    """The episode counts of a noisy fitness: per member, and per retest of the best solution."""

    episodes: int
    retests: int


def create_generation_budget(time_budget: Duration | None, generations: int | None) -> Budget:
    """Return the budget of a run, with ``DEFAULT_GENERATIONS`` if neither limit is set."""
    if generations is None and time_budget is None:
        generations = DEFAULT_GENERATIONS
    return Budget(time_budget, generations, StopReason.GENERATIONS)


def check_fitness(
    fitness: Callable[..., Any], episodes: int | None, retests: int | None
) -> EpisodeConfig | None:
    """Check the signature of ``fitness``, and return the episode counts if it takes a seed."""
    if not callable(fitness):
        raise TypeError(f"fitness must be a function of a network, got {fitness!r}.")
    if episodes is None:
        if retests is not None:
            raise ValueError("retests is for a noisy fitness: give episodes too.")
        if not _accepts_arguments(fitness, "network") and _accepts_arguments(
            fitness, "network", "seed"
        ):
            raise TypeError("For a noisy fitness(network, seed), give episodes.")
        return None
    if not _accepts_arguments(fitness, "network", "seed"):
        raise TypeError("With episodes, the call is fitness(network, seed): add the seed to yours.")
    retests = DEFAULT_RETESTS if retests is None else retests
    return EpisodeConfig(
        check_int("episodes", episodes, low=1), check_int("retests", retests, low=1)
    )


def _accepts_arguments(fitness: Callable[..., Any], *arguments: str) -> bool:
    try:
        inspect.signature(fitness, follow_wrapped=False).bind(*arguments)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # A native function may have no signature.
    return True


class RunSummary(NamedTuple):
    """Totals across resumes. ``history`` has each metric by generation, NaN where it was absent.

    Checkpoint format versions 1 and 2 store the array ``history/<metric>`` for each metric, and the
    record ``run`` with the keys ``generations``, ``seconds`` and ``stop_reason``.
    """

    stop_reason: StopReason | None
    generations: int
    seconds: float
    history: Arrays

    @property
    def best_score(self) -> float:
        """The reported score of the best solution. If it is noisy, new episodes measured it."""
        return float(self.history["best"][-1])

    def add_to(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return a copy of ``checkpoint`` that also stores these totals."""
        history = {_HISTORY_PREFIX + name: column for name, column in self.history.items()}
        record = {
            "generations": self.generations,
            "seconds": self.seconds,
            "stop_reason": self.stop_reason,
        }
        return Checkpoint(checkpoint.arrays | history, checkpoint.values | {"run": record})

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Read the totals in ``checkpoint``. ``stop_reason`` is ``None`` for an unfinished run."""
        record = checkpoint.values["run"]
        history = {
            key.removeprefix(_HISTORY_PREFIX): column
            for key, column in checkpoint.arrays.items()
            if key.startswith(_HISTORY_PREFIX)
        }
        generations = check_int("generations", record["generations"], low=1)
        if {column.shape for column in (history["best"], *history.values())} != {(generations,)}:
            raise ValueError(f"its history does not have {generations} generations.")
        return cls(
            stop_reason=StopReason(record["stop_reason"]) if record["stop_reason"] else None,
            generations=generations,
            seconds=check_float("seconds", record["seconds"], low=0),
            history=history,
        )


@dataclass(frozen=True, kw_only=True)
class GenerationsResult:
    """The fields that the results of NEAT and weight evolution share.

    Attributes:
        direction: Whether higher or lower scores are better.
        stop_reason: Why the run ended, or ``None`` if it is running or was killed.
        generations: The number of generations, across resumes.
        evaluations: The number of members evaluated, across resumes and without retests.
        seconds: The elapsed time, across resumes.
        seed: The run's seed.
        directory: The run directory, if there is one.
        history: An array for each metric, with one value per generation.
    """

    direction: Direction
    stop_reason: StopReason | None
    generations: int
    evaluations: int
    seconds: float
    seed: int
    directory: Path | None
    history: Arrays = field(repr=False)

    @classmethod
    def from_totals(
        cls, totals: RunSummary, size: int, directory: PathLike | None, **fields: Any
    ) -> Self:
        """Build a result from ``totals``, the population ``size`` and the remaining ``fields``."""
        path = None if directory is None else Path(directory).expanduser().absolute()
        evaluations = totals.generations * size
        return cls(evaluations=evaluations, directory=path, **totals._asdict(), **fields)

    def to_frame(self) -> "pd.DataFrame":
        """Convert ``history`` to a DataFrame.

        Returns:
            One column per metric, and one row per generation, indexed from 1.
        """
        import pandas as pd

        return pd.DataFrame(self.history, pd.RangeIndex(1, self.generations + 1, name="generation"))
