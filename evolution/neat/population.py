"""A NEAT population with an ask-and-tell interface, whose steps a subclass can override."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from evolution.core.budget import Direction
from evolution.core.errors import SearchError
from evolution.core.random import choose_seed
from evolution.core.validation import check_int
from evolution.core.versioning import wrap_format_errors
from evolution.neat.champion import Champion
from evolution.neat.checkpoint import PopulationState, read_population_arguments
from evolution.neat.genes import check_counts, create_offspring
from evolution.neat.genome import Genome, Networks
from evolution.neat.hyper import decoding
from evolution.neat.hyper.genome import HyperGenome
from evolution.neat.hyper.substrate import Substrate, check_substrate
from evolution.neat.initialization import Start, check_start, create_first_generation
from evolution.neat.kernels import selection, speciation
from evolution.neat.kernels.genes import Floats, Genomes, Ints, Records
from evolution.neat.kernels.random import create_rng
from evolution.neat.kernels.reproduction import COPY
from evolution.neat.novelty import Archive, Novelty, check_behaviors, create_archive
from evolution.neat.ranking import (
    Ranking,
    ValidatedRanking,
    check_integers,
    check_ranking,
    check_scores,
)
from evolution.neat.settings import Settings, apply_context_defaults, resolve_settings
from evolution.storage.atomic_io import replace_file
from evolution.storage.checkpoint import Checkpoint, find_checkpoint_file
from evolution.storage.run_directory import PathLike

_START, _SELECT, _REPRODUCE = range(3)  # Each step has its own generator.
_THRESHOLD_RANGE = 1e-3, 1e6


DEFAULT_SIZE = 150
MAX_SIZE = 10_000_000


class Population:
    """A NEAT population. Call ``ask`` for its networks, then ``tell`` with their scores.

    ``tell`` calls ``note``, ``rank``, ``speciate``, ``group``, ``share``, ``select`` and
    ``reproduce``. A subclass may override any of them. ``population[i]`` is the genome at index
    ``i``.

    Args:
        inputs: The number of inputs of each network.
        outputs: The number of outputs of each network.
        size: The number of genomes.
        start: ``"full"``, ``"sparse"``, the widths of hidden layers, or a genome to mutate.
        direction: ``"maximize"`` or ``"minimize"``.
        seed: The random seed, or ``None`` for a random one.
        substrate: For HyperNEAT: the genomes are CPPNs that generate its weights.
        novelty: ``True`` or a ``Novelty``, to select by behavior.
        settings: The hyperparameters.
        **changes: Individual settings, which override those in ``settings``.

    Raises:
        TypeError: A keyword is unknown, or an argument has the wrong type.
        ValueError: An argument is out of range.

    Example:
        >>> population = Population(inputs=2, outputs=1, seed=0)
        >>> population.tell(population.ask()([[0, 1]])[:, 0, 0])
        >>> population.best.score > 0.9
        True
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        size: int = DEFAULT_SIZE,
        start: Start = "full",
        direction: str = "maximize",
        seed: int | None = None,
        substrate: Substrate | None = None,
        novelty: Novelty | bool | None = None,
        settings: Settings | None = None,
        **changes: Any,
    ) -> None:
        self._shape = check_counts(inputs, outputs)
        size, checked_start = check_int("size", size, 2, MAX_SIZE), check_start(start)
        parsed_direction, seed = Direction.from_string(direction), choose_seed(seed)
        self.substrate, self.archive = substrate, create_archive(novelty)
        if substrate is not None:
            check_substrate(substrate).check_shape(self.inputs, self.outputs)
        settings = apply_context_defaults(
            resolve_settings(settings, changes),
            ancestor=checked_start.activation_names if isinstance(checked_start, Genome) else None,
            cppns=substrate is not None,
            novelty=self.archive is not None and self.archive.settings.weight > 0,
        )
        shape = self._shape if substrate is None else substrate.cppn_shape
        genomes = create_first_generation(
            *shape, size, checked_start, settings, create_rng(seed, 0, _START)
        )
        self.genomes, self.settings, self.direction, self.seed = (
            genomes,
            settings,
            parsed_direction,
            seed,
        )
        self.generation = 0
        self.threshold = settings.threshold
        self._size = genomes.size
        self._species: Records = np.zeros(0, speciation.SPECIES)
        self._members = np.zeros(0, np.int64)
        self._representatives = genomes.take(self._members)
        self._next_species = 0
        self._validated_ranking: ValidatedRanking | None = None
        self._scores = np.full(genomes.size, np.nan)
        self._expected_scores = np.full(genomes.size, np.nan)
        self._asked_generation: int | None = None
        self.champion: Champion[Genome] | None = None
        self.scores_vary: bool | None = None
        """Whether an exact copy has scored differently from its parent, or ``None`` if untested."""

    @property
    def inputs(self) -> int:
        """The number of inputs of each network."""
        return self._shape[0]

    @property
    def outputs(self) -> int:
        """The number of outputs of each network."""
        return self._shape[1]

    @property
    def size(self) -> int:
        """The number of genomes."""
        return self._size

    @property
    def species(self) -> Records:
        """A read-only record array with each species' ``id``, ``size``, ``age``, ``record`` and
        ``champion``.
        """
        table = self._species.copy()
        table.flags.writeable = False
        return table

    @property
    def species_count(self) -> int:
        """The number of species."""
        return len(self._species)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        if self._asked_generation is not None:
            self._asked_generation = self.generation
        return self.wrap_genome(Genome.from_arrays(self.genomes, range(self.size)[index]))

    def wrap_genome(self, genome: Genome) -> Any:
        """Return ``genome``, wrapped in a ``HyperGenome`` if the population has a substrate."""
        return genome if self.substrate is None else HyperGenome(genome, self.substrate)

    @property
    def best(self) -> Champion[Any]:
        """The ``Champion``: the genome with the best score so far.

        If an unchanged genome has received different scores, generations are not comparable, and it
        is the best of the latest generation. Novelty search always keeps the best score so far.

        Raises:
            SearchError: No score other than NaN has been recorded.
        """
        if self.champion is None:
            raise SearchError("There is no best genome yet: tell has received no score but NaN.")
        return self.champion._replace(genome=self.wrap_genome(self.champion.genome))

    def find_new_champion(
        self, scores: Floats, champion: Champion[Any] | None
    ) -> Champion[Genome] | None:
        """Return the best member by ``scores`` if it outscores ``champion``, else ``None``."""
        index = selection.find_best_member(scores, self.direction.sign, self.genomes.starts)
        if not self.is_improvement(score := scores.item(index), champion):
            return None
        return Champion(score, Genome.from_arrays(self.genomes, index), self.generation + 1)

    def is_improvement(self, score: float, champion: Champion[Any] | None) -> bool:
        """Return whether ``score`` improves on ``champion``, which may be ``None``."""
        if champion is None:
            return not math.isnan(score)
        return bool(self.direction.sign * score > self.direction.sign * champion.score)

    def ask(self) -> Networks:
        """Build this generation's networks.

        Returns:
            The networks, with their recurrent state at zero.

        Raises:
            ValueError: The networks of a substrate exceed 256 MiB. Use ``ask_in_groups``.
        """
        if self.substrate is not None and self.size > decoding.compute_group_size(self.substrate):
            raise ValueError(
                f"{self.size} networks on {self.substrate} need more than "
                f"{decoding.GROUP_BYTES >> 20} MiB at once. Use ask_in_groups, or neat.evolve."
            )
        return next(self.ask_in_groups())

    def ask_in_groups(self) -> Iterator[Networks]:
        """Build this generation's networks in groups that fit in 256 MiB.

        Returns:
            An iterator over the groups, in member order.
        """
        return decoding.decode_networks(self.ask_genomes(), self.settings.recurrent, self.substrate)

    def ask_genomes(self) -> Genomes:
        """Return this generation as flat arrays, which are fast to send to another process."""
        self._asked_generation = self.generation
        return self.genomes

    def tell(self, scores: ArrayLike, behaviours: ArrayLike | None = None) -> None:
        """Record this generation's scores, and breed the next generation.

        Args:
            scores: One score per network. NaN ranks last.
            behaviours: For novelty search, one behavior per network. The score still selects
                ``best``.

        Raises:
            ValueError: The shape of ``scores`` is wrong, or ``ask`` was not called since the last
                ``tell``.
            TypeError: ``behaviours`` is missing with novelty search, or passed without it.
        """
        ranking = self.rank(self.note(scores, behaviours))
        self.group(ranking, self.speciate(ranking))
        self.reproduce(self.select(ranking, self.share(ranking)))

    def note(self, scores: ArrayLike, behaviours: ArrayLike | None = None) -> ArrayLike:
        """Step 0: update ``best`` and the novelty archive.

        Args:
            scores: One score per network.
            behaviours: For novelty search, one behavior per network.

        Returns:
            The scores that selection uses. With novelty search, they are blended ranks.

        Raises:
            ValueError: The shape of ``scores`` is wrong, or ``ask`` was not called since the last
                ``tell``.
            TypeError: ``behaviours`` is missing with novelty search, or passed without it.
        """
        if self._asked_generation not in (None, self.generation):
            raise ValueError(
                "These scores cannot be this generation's, as its networks were not asked for. "
                "Call ask again after each tell."
            )
        checked_scores = check_scores(scores, self.size)
        selection_scores = self._apply_novelty(scores, behaviours)
        self._scores = checked_scores
        copy_count, changed_count = selection.count_changed_scores(
            checked_scores, self._expected_scores
        )
        if copy_count:
            self.scores_vary = bool(self.scores_vary or changed_count)
        # Scores that vary are comparable only within a generation. Novelty search keeps its
        # champion regardless, because its elites are not the members with the best scores.
        is_stale = self.scores_vary and self.archive is None
        holder = None if is_stale else self.champion
        self.champion = self.find_new_champion(checked_scores, holder) or self.champion
        return selection_scores

    def rank(self, scores: ArrayLike) -> Ranking:
        """Step 1: sort the members.

        Args:
            scores: The result of ``note``.

        Returns:
            The fitness, the order and the selection weight of the members.

        Raises:
            ValueError: The shape of ``scores`` is wrong.
        """
        scores, keys = check_scores(scores, self.size), np.empty((2, self.size))
        penalty = self.settings.size_penalty
        selection.compute_fitness(scores, self.direction.sign, self.genomes.starts, penalty, keys)
        order = keys[0].argsort()  # Several times quicker than a stable sort.
        ranking = Ranking(keys[1], order, np.empty(self.size))
        selection.break_ties(ranking.fitness, self.genomes.starts, order)
        selection.compute_merit(ranking.fitness, order, self.settings.packed, ranking.merit)
        self._validated_ranking = ValidatedRanking(ranking)
        return ranking

    def speciate(self, ranking: Ranking) -> Ints:
        """Step 2: assign each member to a species.

        Args:
            ranking: The result of ``rank``.

        Returns:
            One label per member. A label below ``len(self.species)`` is an existing species.
        """
        order, labels = self._check_ranking(ranking).order, np.empty(self.size, np.int64)
        max_count = max(self.settings.max_species, len(self._species))
        scratch = np.empty(max_count, np.int64), np.empty(max_count, np.int64)
        representatives, packed = self._representatives, self.settings.packed
        speciation.assign_species(
            self.genomes, order, representatives, self.threshold, packed, *scratch, labels
        )
        return labels

    def group(self, ranking: Ranking, labels: ArrayLike) -> None:
        """Step 3: update ``species``, and adapt ``threshold`` toward ``target_species``.

        Args:
            ranking: The result of ``rank``.
            labels: The result of ``speciate``.

        Raises:
            ValueError: ``labels`` has the wrong shape, or a label is out of range.
        """
        ranking, limit = self._check_ranking(ranking), self.size + len(self._species)
        labels, max_label = check_integers("labels", labels, (self.size,), 0, limit - 1)
        table, members = np.zeros(max_label + 1, speciation.SPECIES), np.empty(self.size, np.int64)
        count, self._next_species = speciation.update_species(
            labels,
            ranking.order,
            ranking.fitness,
            self._species,
            self._next_species,
            table,
            members,
        )
        self._species, self._members = table[:count], members
        self._representatives = self.genomes.take(self._species["champion"].copy())
        min_count, max_count = self.settings.target_species
        if self.settings.threshold_step and not min_count <= count <= max_count:
            factor = 1 + self.settings.threshold_step
            threshold = self.threshold * factor if count > max_count else self.threshold / factor
            self.threshold = min(max(threshold, _THRESHOLD_RANGE[0]), _THRESHOLD_RANGE[1])

    def members(self, species: int) -> Ints:
        """List the members of one species, as of the last call of ``group``.

        Args:
            species: An index into ``self.species``.

        Returns:
            The member indices, best first.
        """
        start, size = self._species[["start", "size"]][species].tolist()
        return self._members[start : start + size].copy()

    def share(self, ranking: Ranking) -> Ints:
        """Step 4: allocate offspring to the species.

        Args:
            ranking: The result of ``rank``.

        Returns:
            One offspring count per species. The counts sum to ``size``.

        Raises:
            ValueError: ``group`` has not been called.
        """
        weights, offspring = np.empty(len(self._species)), np.empty(len(self._species), np.int64)
        selection.allocate_offspring(
            *self._get_selection_state(ranking), self.settings.packed, weights, offspring
        )
        return offspring

    def select(self, ranking: Ranking, offspring: ArrayLike) -> Ints:
        """Step 5: select the parents of each child.

        Args:
            ranking: The result of ``rank``.
            offspring: The result of ``share``.

        Returns:
            Member indices of shape (size, 2). The first parent supplies the structure. The same
            index twice means mutation only, and a second index of -1 means an exact copy.

        Raises:
            ValueError: ``offspring`` has the wrong shape, or does not sum to ``size``.
        """
        offspring, _ = check_integers("offspring", offspring, self._species.shape, 0, self.size)
        if sum(offspring.tolist()) != self.size:
            raise ValueError(f"offspring must sum to {self.size}, got {offspring.sum()}.")
        parents = np.empty((self.size, 2), np.int64)
        rng, packed = create_rng(self.seed, self.generation, _SELECT), self.settings.packed
        selection.choose_parents(
            *self._get_selection_state(ranking), offspring, packed, rng, parents
        )
        return parents

    def reproduce(self, parents: ArrayLike) -> None:
        """Step 6: replace the generation with its children.

        Args:
            parents: The result of ``select``.

        Raises:
            ValueError: ``parents`` has the wrong shape, or an index is out of range.
        """
        parents, _ = check_integers("parents", parents, (self.size, 2), COPY, self.size - 1)
        check_integers("first parents", parents[:, 0], (self.size,), 0, self.size - 1)
        rng = create_rng(self.seed, self.generation, _REPRODUCE)
        self.genomes = create_offspring(self.genomes, parents, self.settings, rng)
        selection.inherit_scores(self._scores, parents, self._expected_scores)
        self.generation += 1

    def reset_scores(self, score: float) -> None:
        """Set the champion's ``score`` under a new fitness, and clear all other recorded scores."""
        if self.champion is not None:
            self.champion = None if math.isnan(score) else self.champion._replace(score=score)
        self._species["record"], self._species["age"] = -np.inf, 0
        self._expected_scores.fill(np.nan)
        self.scores_vary = None

    def save(self, path: PathLike) -> None:
        """Write the state to one file, from which ``load`` continues identically.

        Args:
            path: The ``.npz`` file to create or replace.
        """
        replace_file(path, self.create_checkpoint().to_bytes())

    @classmethod
    def load(cls, path: PathLike, generation: int | None = None) -> Self:
        """Load a population.

        Args:
            path: A file written by ``save``, or a run directory.
            generation: A generation that the run retained with ``keep_every``. By default the
                latest.

        Returns:
            The population.

        Raises:
            FormatError: The file is corrupt, or has a newer format version.
            DirectoryError: The run directory has no such checkpoint.
        """
        if generation is not None or Path(path).expanduser().is_dir():
            path = find_checkpoint_file(path, generation)
        return cls.from_checkpoint(Checkpoint.from_file(path), path)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, path: PathLike) -> Self:
        """Build a population from ``checkpoint``. Error messages name ``path``."""
        with wrap_format_errors(path, "cannot be read as a NEAT population"):
            population = cls(**read_population_arguments(checkpoint))
            population.restore_checkpoint(checkpoint)
        return population

    @property
    def problem(self) -> dict[str, Any]:
        """The configuration that must match to resume, as JSON values."""
        names = ("inputs", "outputs", "size", "direction", "seed")
        config = {name: getattr(self, name) for name in names}
        config["substrate"] = None if self.substrate is None else self.substrate.to_dict()
        config["novelty"] = None if self.archive is None else asdict(self.archive.settings)
        return {"mode": "neat", **config, "settings": self.settings.to_dict()}

    def create_checkpoint(self) -> Checkpoint:
        """Return the configuration and the state as a checkpoint."""
        return PopulationState(
            genomes=self.genomes,
            representatives=self._representatives,
            species=self._species,
            generation=self.generation,
            threshold=self.threshold,
            next_species=self._next_species,
            champion=self.champion,
            expected_scores=self._expected_scores.copy(),
            scores_vary=self.scores_vary,
            behaviors=None if self.archive is None else self.archive.behaviours,
        ).to_checkpoint(self.problem)

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Load the genomes, species, champion and archive. The seed and settings do not change."""
        state = PopulationState.from_checkpoint(checkpoint, self.genomes, self.settings)
        if self.archive is not None:
            self.archive = Archive(self.archive.settings, state.behaviors)
        self.genomes, self._representatives = state.genomes, state.representatives
        self._species, self._next_species = state.species, state.next_species
        self.generation, self.threshold = state.generation, state.threshold
        self.champion, self._members = state.champion, np.zeros(0, np.int64)
        self._expected_scores, self.scores_vary = state.expected_scores, state.scores_vary
        self._asked_generation = None

    def _get_selection_state(self, ranking: Ranking) -> tuple[Records, Ints, Floats, int]:
        if len(self._members) != self.size:
            raise ValueError("The members have no species yet: call group first.")
        _, order, merit = self._check_ranking(ranking)
        return self._species, self._members, merit, order[0]

    def _check_ranking(self, ranking: Ranking) -> Ranking:
        validated = self._validated_ranking
        return (
            ranking
            if validated and validated.is_unchanged(ranking)
            else check_ranking(ranking, self.size)
        )

    def _apply_novelty(self, scores: ArrayLike, behaviours: ArrayLike | None) -> ArrayLike:
        """Update the archive with ``behaviours``, and return the scores that selection uses."""
        if self.archive is None:
            if behaviours is not None:
                raise TypeError("Behaviours are for novelty search: give novelty=True.")
            return scores
        if behaviours is None:
            raise TypeError("Novelty search needs tell(scores, behaviours).")
        novelty = self.archive.add_generation(check_behaviors(behaviours, self.size))
        sign = self.direction.sign
        return sign * self.archive.settings.blend_ranks(
            sign * check_scores(scores, self.size), novelty
        )
