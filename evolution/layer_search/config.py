"""Resolves the options of a search against its data and any run that it resumes."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from evolution.core.errors import DirectoryError
from evolution.core.versioning import check_version
from evolution.data.task import Task
from evolution.encoding import serialization
from evolution.encoding.edge import Edge
from evolution.encoding.genes import FloatRange
from evolution.evolve.evolve_strategy import AgingEvolution
from evolution.evolve.study import Strategy, Study
from evolution.evolve.trial import Trial
from evolution.execution.ray_connection import Cluster
from evolution.layer_search import stored_config
from evolution.layer_search.spaces import build_default_space
from evolution.layer_search.storage import MODE, SearchStorage
from evolution.layer_search.stored_config import CONFIG_VERSION, Record
from evolution.monitoring.callbacks import Callback
from evolution.plan.constraints import Constraint, find_violations
from evolution.storage.run_directory import DATABASE_FILE_NAME, RunDirectory
from evolution.train.recipe import HYPERPARAMETERS, Recipe
from evolution.train.warm_start import WarmStart

if TYPE_CHECKING:
    import keras

_WEIGHT_DECAY_FACTORS = 1 / 81, 3  # Noisy targets need far more decay than exact ones.


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """The arguments of ``search`` that it shares with the searches of its folds."""

    seed: int
    space: Edge | None
    model: "keras.Model | None"
    constraints: Iterable[Constraint]
    recipe: Recipe
    strategy: Strategy | None
    inherit: bool
    workers: int | None
    cluster: Cluster | None
    callbacks: Sequence[Callback]
    verbose: bool


class ResolvedSearch(NamedTuple):
    """A search with every default resolved.

    Attributes:
        task: The data.
        recipe: The training configuration, with a batch size and a weight decay.
        study: The trials so far, the space and the strategy.
        start: The user's trained model, if the search begins with one.
        record: The configuration to store, as JSON values.
    """

    task: Task
    recipe: Recipe
    study: Study
    start: WarmStart | None
    record: dict[str, Any]

    @property
    def custom_objects(self) -> dict[str, type]:
        """The user's classes in the space, and the layers that their primitives create."""
        study = self.study
        genomes = [study.start.genome, *(trial.genome for trial in study.pareto_front)]
        classes = serialization.collect_custom_classes(study.start.genome)
        for genome in genomes if classes else ():
            classes |= study.breeder.lower(genome).custom_classes
        return classes

    @property
    def has_default_batch_size(self) -> bool:
        return "batch_size" in self.record["recipe"]["defaults"]

    @property
    def has_unseen_test_set(self) -> bool:
        """False if the test set is part of ``x``, on which the user's model may have trained."""
        return self.start is None or self.task.test.x is not self.task.train.x


def load_stored_config(directory: Path | None) -> Record | None:
    """Return the configuration in ``directory``, or ``None`` if there is nothing to resume."""
    if directory is None or not (directory / DATABASE_FILE_NAME).is_file():
        return None
    with RunDirectory.open_for_reading(directory) as run:
        run.check_config({"mode": MODE})
        store = SearchStorage(run)
        return store.problem if store.state.best_model else None


def resolve_search(
    config: SearchConfig, task: Task, directory: Path, stored: Record | None
) -> ResolvedSearch:
    """Resolve the defaults of ``config``, or take those of the ``stored`` run in ``directory``.

    Raises:
        DirectoryError: If an argument differs from that of the stored run.
    """
    space, recipe, start = config.space, config.recipe, None
    if config.model is not None:
        from evolution.model_import.adoption import import_model

        task, start = import_model(config.model, task)
        space = start.genome
        # Scores in bfloat16 could rank a child above the model that it is worse than.
        recipe = replace(recipe, mixed_precision=bool(recipe.mixed_precision))
        # The default decay suits the default space, and would erase pretrained weights.
        recipe = replace(recipe, weight_decay=recipe.weight_decay or 0.0)
    record = {
        **task.to_record(),
        "mode": MODE,
        "config_version": CONFIG_VERSION,
        "seed": config.seed,
        "inherit": config.inherit,
        "start": start.identity if start else None,
        "is_default_space": space is None,
        "recipe": stored_config.describe_recipe(recipe, task),
    }
    trials, custom_objects = [], serialization.collect_custom_classes(space) if space else {}
    if stored:
        with RunDirectory.open_for_reading(directory) as run:
            trials = SearchStorage(run).load_trials(custom_objects)
        stored_record = _migrate_record(stored, trials, record, space, task)
        if difference := _find_difference(stored_record, record, space):
            raise DirectoryError(
                f"{directory} holds a run with another {difference}. "
                "Use the same one to resume, or choose another directory."
            )
        record = dict(stored_record)
        space = space or serialization.from_dict(record["space"])
    else:
        space = space or build_default_space(task)
    recipe = stored_config.apply_stored_defaults(recipe, record["recipe"])
    study = Study(
        space,
        config.strategy or AgingEvolution(),
        input_shape=task.contract.input_shape,
        constraints=config.constraints,
        direction=task.scorer.direction,
        seed=config.seed,
        inherit=config.inherit,
        stem=None if start else task.stem,
        head=task.head,
        hyperparameters=_get_hyperparameter_space(recipe, record),
    )
    record.setdefault("space", None if start else serialization.to_dict(space))
    _restore_trials(study, trials, directory)
    return ResolvedSearch(task, recipe, study, start, json.loads(json.dumps(record)))


def _get_hyperparameter_space(recipe: Recipe, record: Record) -> dict[str, Any]:
    space = {name: getattr(recipe, name) for name in HYPERPARAMETERS}
    decay = record["recipe"]["defaults"].get("weight_decay")
    if decay and record["inherit"] and not recipe.optimizer:
        low, high = (decay * factor for factor in _WEIGHT_DECAY_FACTORS)
        space["weight_decay"] = FloatRange(low, high, log=True, start=decay)
    return space


def _find_difference(stored: Record, current: Record, space: Edge | None) -> str | None:
    """Return the first argument that differs. ``Dataset`` compares the data arguments."""
    for key in "seed", "inherit", "start":
        if stored[key] != current[key]:
            return f"{key} ({stored[key]!r} there, {current[key]!r} here)"
    if stored["is_default_space"] not in (None, current["is_default_space"]):
        return "space"
    # Decoding fills in the fields that a primitive has gained since the run began.
    if space and stored["space"]:
        stored_space = serialization.from_dict(
            stored["space"], serialization.collect_custom_classes(space)
        )
        if serialization.to_json(stored_space) != serialization.to_json(space):
            return "space"
    return stored_config.find_recipe_difference(stored["recipe"], current["recipe"])


def _migrate_record(
    record: Record, trials: list[Trial], current: Record, space: Edge | None, task: Task
) -> Record:
    """Return the stored ``record`` in the current version.

    Version 1 stored only a digest of the space. Its first trial's genome is the space, after any
    repair that the constraints needed.
    """
    if "config_version" in record:
        check_version("The search's configuration", record["config_version"], CONFIG_VERSION)
        return record
    stored_space = min(trials, key=lambda trial: trial.number).genome
    if space and stored_config.hash_space(space) == record["space"]:
        stored_space = space
    return {
        **record,
        "config_version": 2,
        "space": None if record["start"] else serialization.to_dict(stored_space),
        "is_default_space": None,  # Unknown.
        "recipe": stored_config.migrate_version_1_recipe(record["recipe"], current["recipe"], task),
    }


def _restore_trials(study: Study, trials: list[Trial], directory: Path) -> None:
    for trial in trials:
        if violated := find_violations(trial.plan, study.breeder.constraints):
            raise DirectoryError(
                f"{directory} holds a run with looser constraints: in trial {trial.number}, "
                f"{violated[0]}. To tighten them, choose another directory."
            )
        study.add_trial(trial)
