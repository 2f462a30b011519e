"""The best genome of a run."""

from typing import Any, NamedTuple

from evolution.neat.genome import Genome
from evolution.neat.hyper.genome import HyperGenome


class Champion[G: Genome | HyperGenome](NamedTuple):
    """The best genome of a run.

    Attributes:
        score: Its score. For a noisy fitness, ``neat.evolve`` measures it on new episodes.
        genome: A ``Genome``, or a ``HyperGenome`` if the run has a substrate.
        generation: The generation that it belonged to, counted from 1.
    """

    score: float
    genome: G
    generation: int

    def to_dict(self) -> dict[str, Any]:
        """Return this champion as the JSON record of a checkpoint."""
        return {"score": self.score, "genome": self.genome.to_dict(), "generation": self.generation}

    @staticmethod
    def from_dict(record: dict[str, Any] | list[Any]) -> Champion[Genome]:
        """Read the JSON ``record`` of a checkpoint. In version 1 it is a list."""
        if isinstance(record, list):
            record = dict(zip(("score", "genome", "generation"), record, strict=True))
        genome = Genome.from_dict(record["genome"])
        return Champion(float(record["score"]), genome, int(record["generation"]))
