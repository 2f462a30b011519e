"""The schema of a NEAT checkpoint, and its migration from earlier versions.

Version 2 has these JSON values:

- ``version``.
- ``problem``: ``mode``, ``inputs``, ``outputs``, ``size``, ``direction``, ``seed``, ``substrate``,
  ``novelty`` and ``settings``. The last two hold the resolved value of every keyword.
- ``state``: ``generation``, ``threshold``, ``next_species``, ``champion`` and ``scores_vary``.

Its arrays are ``species``, ``expected_scores``, ``archive`` (with novelty), and ``neurons``,
``links`` and ``starts`` under each of ``genomes/`` and ``representatives/``.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from evolution.core.validation import check_choice, check_float, check_int
from evolution.core.versioning import check_version
from evolution.neat.champion import Champion
from evolution.neat.genes import check_genomes
from evolution.neat.genome import Genome
from evolution.neat.hyper.substrate import Substrate
from evolution.neat.kernels.genes import LINK, NEURON, Floats, Genomes, Records
from evolution.neat.kernels.speciation import SPECIES
from evolution.neat.novelty import Novelty
from evolution.neat.settings import Settings
from evolution.storage.checkpoint import Checkpoint

SCHEMA_VERSION = 2


class PopulationState(NamedTuple):
    """The state of a population between two generations."""

    genomes: Genomes
    representatives: Genomes  # One per species.
    species: Records
    generation: int
    threshold: float
    next_species: int
    champion: Champion[Genome] | None
    expected_scores: Floats  # The parent's score for each exact copy, and NaN for other members.
    scores_vary: bool | None
    behaviors: Floats | None  # The archive of a novelty search.

    def to_checkpoint(self, problem: dict[str, Any]) -> Checkpoint:
        """Serialize this state together with the run configuration ``problem``."""
        arrays = {
            "species": self.species,
            "expected_scores": self.expected_scores,
            **_serialize_genomes("genomes", self.genomes),
            **_serialize_genomes("representatives", self.representatives),
        }
        if self.behaviors is not None:
            arrays["archive"] = self.behaviors
        state = {
            "generation": self.generation,
            "threshold": self.threshold,
            "next_species": self.next_species,
            "champion": None if self.champion is None else self.champion.to_dict(),
            "scores_vary": self.scores_vary,
        }
        return Checkpoint(arrays, {"version": SCHEMA_VERSION, "problem": problem, "state": state})

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, template: Genomes, settings: Settings) -> Self:
        """Read ``checkpoint``, which must match ``template`` in size, inputs and outputs."""
        checkpoint = _migrate_checkpoint(checkpoint)
        arrays = {key: _restore_alignment(array) for key, array in checkpoint.arrays.items()}
        problem, state = checkpoint.values["problem"], checkpoint.values["state"]
        genomes = _deserialize_genomes("genomes", arrays, template)
        representatives = _deserialize_genomes("representatives", arrays, template)
        species, expected_scores = arrays["species"], arrays["expected_scores"].astype(np.float64)
        if (species.shape, species.dtype) != ((representatives.size,), SPECIES):
            raise ValueError("its species do not match their representatives.")
        if genomes.size != template.size or expected_scores.shape != (template.size,):
            raise ValueError(f"it does not have {template.size} genomes.")
        if problem["settings"]["recurrent"] and not settings.recurrent:
            raise ValueError("its networks need recurrent=True.")
        threshold = state["threshold"]
        if settings.threshold != problem["settings"]["threshold"]:  # A branch overrides it.
            threshold = settings.threshold
        check_choice("scores_vary", state["scores_vary"], (None, False, True))
        return cls(
            genomes=genomes,
            representatives=representatives,
            species=species,
            generation=check_int("generation", state["generation"], low=0),
            threshold=check_float("threshold", threshold, low=0),
            next_species=check_int("next_species", state["next_species"], 0, 2**62),
            champion=None if state["champion"] is None else Champion.from_dict(state["champion"]),
            expected_scores=expected_scores,
            scores_vary=state["scores_vary"],
            behaviors=arrays["archive"] if problem.get("novelty") else None,
        )


def read_population_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the keyword arguments of a ``Population`` that can restore ``checkpoint``."""
    problem = checkpoint.values["problem"]
    if problem["mode"] != "neat":
        raise ValueError(f"its mode is {problem['mode']!r}, not 'neat'.")
    substrate, novelty = problem.get("substrate"), problem.get("novelty")
    return {
        **Settings.from_dict(problem["settings"]).given,
        **{key: problem[key] for key in ("inputs", "outputs", "size", "direction", "seed")},
        "start": "sparse",  # The cheapest, since `restore` replaces the first generation.
        "substrate": Substrate.from_dict(substrate) if substrate else None,
        "novelty": Novelty(**novelty) if novelty else None,
    }


def _migrate_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Convert ``checkpoint`` to ``SCHEMA_VERSION``. Raises ``FormatError`` if it is newer."""
    arrays, values = checkpoint
    version = values.get("version", 1)
    check_version("The NEAT checkpoint", version, SCHEMA_VERSION)
    if version == 1:  # `state` was a list, and the scores of copies were not recorded.
        keys = "generation", "threshold", "next_species", "champion"
        state = dict(zip(keys, values["state"], strict=True)) | {"scores_vary": None}
        values = values | {"state": state}
        arrays = arrays | {"expected_scores": np.full(len(arrays["genomes/starts"]) - 1, np.nan)}
    return Checkpoint(arrays, values)


def _serialize_genomes(prefix: str, genomes: Genomes) -> dict[str, Records]:
    return {
        f"{prefix}/neurons": genomes.neurons,
        f"{prefix}/links": genomes.links,
        f"{prefix}/starts": genomes.starts,
    }


def _deserialize_genomes(prefix: str, arrays: dict[str, Records], template: Genomes) -> Genomes:
    neurons, links, starts = (arrays[f"{prefix}/{key}"] for key in ("neurons", "links", "starts"))
    return check_genomes(Genomes(template.inputs, template.outputs, neurons, links, starts))


def _restore_alignment(array: Records) -> Records:
    """Restore the dtype's ``align`` flag, which ``.npz`` files drop and numba's typing needs."""
    for dtype in NEURON, LINK, SPECIES:
        if array.dtype == dtype:
            return array.view(dtype)
    return array
