"""What a search found, at its end or from its directory at any later time."""

import tempfile
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from evolution.core.budget import Direction
from evolution.core.errors import DirectoryError
from evolution.core.versioning import wrap_format_errors
from evolution.data.inputs import Array
from evolution.data.paths import is_path, read_for_model
from evolution.evolve.ranking import compute_pareto_front
from evolution.evolve.trial import Trial, find_trial, trials_to_dataframe
from evolution.layer_search.storage import MODE, SearchStorage
from evolution.layer_search.summary import (
    format_result_html,
    format_summary,
    get_summary_fields,
    get_warnings,
)
from evolution.layers.keras_layer import iterate_serialized_objects
from evolution.plan.layer_specs import Call
from evolution.storage.atomic_io import check_archive, is_valid_archive
from evolution.storage.run_directory import MODEL_FILE_NAME, PathLike, RunDirectory
from evolution.train.backend import BackendError
from evolution.train.messages import ModelState

if TYPE_CHECKING:
    import keras
    import pandas as pd


class Result:
    """What ``search`` found, or what ``load`` read from a run directory.

    Attributes:
        best: The trial whose network ``model`` has. Its ``score`` predates final training.
        trials: All trials, by number.
        metric: The name of the metric.
        direction: Whether the metric is maximized or minimized.
        validation_score: The score that selected the model, which is optimistically biased.
        test_score: The model's score on samples that neither trained nor selected it: the one to
            quote. ``None`` if the run was interrupted, or had ``start`` and no ``test_data``.
        test_interval: The 95% confidence interval of ``test_score``, or ``None``.
        test_rows: The size of the test set.
        qualifiers: Phrases that say how the test set was split off, such as by time.
        confusion: The test set's counts by true and then predicted class. ``None`` for other
            tasks than classification, and above 1,000 classes.
        trivial_score: The test score of a constant prediction.
        fold_scores: The test score of each fold's search, or ``None`` without ``folds``.
        stop_reason: ``"time"``, ``"trials"``, ``"converged"``, ``"exhausted"``, ``"failures"``,
            ``"callback"`` or ``"interrupted"``. ``None`` if the run is in progress or was killed.
        seconds: The run's duration, summed over resumes.
        seed: The run's random seed.
        directory: The run directory, or ``None`` if it is temporary.
        from_model: Whether the search started from the user's model.
    """

    def __init__(
        self,
        store: SearchStorage,
        custom_objects: Mapping[str, type] | None = None,
        temporary_directory: object = None,
    ) -> None:
        state, best_model, problem = store.state, store.state.best_model, store.problem
        if best_model is None:
            raise DirectoryError(f"{store.path} holds a run with no complete trial.")
        self.directory = None if temporary_directory else store.path
        self.trials = sorted(store.load_trials(custom_objects), key=lambda trial: trial.number)
        self.best = next(trial for trial in self.trials if trial.number == best_model.trial)
        self.metric: str = problem["metric"]
        self.direction = Direction(problem["direction"])
        self.seed: int = problem["seed"]
        self.from_model = bool(problem.get("start"))
        self.qualifiers: tuple[str, ...] = tuple(problem.get("qualifiers", ()))
        self.validation_score = best_model.score
        test = best_model.test
        self.test_rows = test.rows if test else None
        self.fold_scores = store.fold_scores
        self.test_score = test.score if test else None
        self.test_interval = test.interval if test else None
        self.confusion = np.array(test.confusion) if test and test.confusion else None
        self.trivial_score = state.baseline_score
        self.seconds = state.seconds
        self.stop_reason = state.stop_reason
        self.contract = store.contract
        self._cost = state.cost
        self.run_path, self._temporary_directory = store.path, temporary_directory
        self._custom_objects = dict(custom_objects or {})
        # Read now, since a run that goes on replaces the file.
        self._saved_model = store.read_model()

    @cached_property
    def model(self) -> "keras.Model":
        """The Keras model of ``best.keras``. It takes unscaled ``x``, or a dict of columns."""
        from evolution.train.serialization import from_bytes

        return self._load_model(from_bytes)

    def _load_model(
        self, read: Callable[[bytes, Mapping[str, type]], "keras.Model"]
    ) -> "keras.Model":
        self._check_custom_layers(self.best)
        advice = "is damaged or missing. Run the same search to make it again. Cause"
        with wrap_format_errors(self.run_path / MODEL_FILE_NAME, advice):
            if not self._saved_model:
                raise ValueError("it is not there, or is empty.")
            check_archive(self._saved_model, Path(MODEL_FILE_NAME))
            return read(self._saved_model, self._custom_objects)

    @cached_property
    def core_model(self) -> "keras.Model":
        """The part of ``model`` that takes one array of 32-bit floats, as ``encode`` gives it."""
        from evolution.train.model import BACKBONE_NAME
        from evolution.train.serialization import load_core_model

        try:
            return self.model.get_layer(BACKBONE_NAME) if self.contract.table else self.model
        except BackendError:
            return self._load_model(load_core_model)

    def encode(self, x: Any) -> Array:
        """Convert inputs to the array that ``core_model`` takes. An array is only checked.

        Args:
            x: Samples in any form that ``search`` takes, a path included.

        Returns:
            An array with one sample per row.

        Raises:
            ValueError: If ``x`` lacks a column or has another shape.
        """
        return self.contract.encode_inputs(self._read_inputs(x))

    def model_inputs(self, x: Any) -> Array | dict[str, Array]:
        """Convert inputs to what ``model`` and the models of ``model_for`` take, on any backend.

        Args:
            x: Samples in any form that ``search`` takes, a path included.

        Returns:
            An array or, for a table, a dict of columns.

        Raises:
            ValueError: If ``x`` lacks a column or has another shape.
        """
        from evolution.train.preprocessing import split_columns

        rows, table = self._read_inputs(x), self.contract.table
        return split_columns(table, rows, text=self._takes_text) if table else rows

    @cached_property
    def _takes_text(self) -> bool:
        """Whether ``best.keras`` has string inputs, and this backend supports them."""
        from evolution.train.preprocessing import supports_strings
        from evolution.train.serialization import has_string_inputs

        return supports_strings() and (
            not is_valid_archive(self._saved_model) or has_string_inputs(self._saved_model)
        )

    @property
    def classes(self) -> list[Any] | None:
        """The labels, in the order of ``predict_proba``'s columns; ``None`` for regression."""
        return None if self.contract.classes is None else list(self.contract.classes)

    @property
    def pareto_front(self) -> list[Trial]:
        """The non-dominated trials in score and size (or the strategy's cost), smallest first."""
        return compute_pareto_front(self.trials, self.direction, self._cost)

    def predict(self, x: Any) -> Array:
        """Predict the targets of samples.

        Args:
            x: Samples in any form that ``search`` takes, a path included.

        Returns:
            Labels as they were given, or values in the units of ``y``.

        Raises:
            ValueError: If ``x`` lacks a column or has another shape.
        """
        return self.contract.decode_outputs(self._predict_outputs(x))

    def predict_proba(self, x: Any) -> Array:
        """Predict the class probabilities of samples.

        Args:
            x: Samples in any form that ``search`` takes, a path included.

        Returns:
            An array of shape ``(sample_count, class_count)``, in the order of ``classes``.

        Raises:
            ValueError: If the task is a regression, or ``x`` lacks a column or has another shape.
        """
        if self.contract.classes is None:
            raise ValueError("A regression has no probabilities. Use predict.")
        return self._predict_outputs(x)

    def to_frame(self, lineage_of: Trial | int | None = None) -> "pd.DataFrame":
        """Return the trials as a DataFrame, indexed by number.

        Args:
            lineage_of: A trial or its number, to list only it and its ancestors.

        Returns:
            Columns for the attributes of ``Trial``, each hyperparameter and each ``OneOf``.

        Raises:
            ValueError: If there is no such trial.
        """
        return trials_to_dataframe(self.trials, lineage_of)

    def model_for(self, trial: Trial | int) -> "keras.Model":
        """Return a trial's Keras model as it was when it was scored.

        Args:
            trial: A trial or its number.

        Returns:
            A model with the same inputs and outputs as ``model``.

        Raises:
            ValueError: If its weights were not kept. A run keeps those of ``best``,
                ``pareto_front`` and the last population.
        """
        trial = find_trial(self.trials, trial)
        from evolution.train.model import build_inference_model

        with RunDirectory.open_for_reading(self.run_path) as run:
            store = SearchStorage(run)
            if not store.has_weights(trial.number):
                raise ValueError(
                    f"The weights of trial {trial.number} were not kept, or were deleted. A run "
                    "keeps those of best, pareto_front and the last population."
                )
            weights = store.load_weights(trial.number)
        self._check_custom_layers(trial)
        trained = ModelState(trial.plan, weights, trial.steps)
        return build_inference_model(
            trained, self._custom_objects, self.contract.table, text=self._takes_text
        )

    def __getstate__(self) -> dict[str, Any]:
        """Include the files of a temporary run directory, which does not outlive this object."""
        if not self._temporary_directory:
            return vars(self)
        paths = (path for path in self.run_path.rglob("*") if path.is_file())
        files = {path.relative_to(self.run_path).as_posix(): path.read_bytes() for path in paths}
        return vars(self) | {"_temporary_directory": None, "_run_files": files}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the files from ``__getstate__`` into a new temporary run directory."""
        vars(self).update(state)
        if files := vars(self).pop("_run_files", None):
            self._temporary_directory = directory = tempfile.TemporaryDirectory(prefix="evolution-")
            self.run_path = Path(directory.name)
            for name, content in files.items():
                (self.run_path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.run_path / name).write_bytes(content)

    def __str__(self) -> str:
        return format_summary(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return format_result_html(
            get_summary_fields(self), get_warnings(self), self.best, self.pareto_front
        )

    def _read_inputs(self, x: Any) -> Array:
        return self.contract.read_inputs(read_for_model(self.contract, x).x if is_path(x) else x)

    def _predict_outputs(self, x: Any) -> Array:
        from evolution.train.keras_loader import suppress_retracing_warnings

        rows = self._read_inputs(x)
        batches = (
            np.asarray(self.contract.encode_inputs(rows[batch]), np.float32)
            for batch in self.contract.iterate_batches(len(rows))
        )
        with suppress_retracing_warnings():
            return np.concatenate([self.core_model.predict_on_batch(batch) for batch in batches])

    def _check_custom_layers(self, trial: Trial) -> None:
        from evolution.train.keras_loader import keras
        from evolution.train.model import NESTED_MODEL_CLASSES

        known = {*self._custom_objects, *NESTED_MODEL_CLASSES, *dir(keras.layers)}
        for step in trial.plan.steps:
            if step.spec.call is Call.OPERATION:
                continue
            inner = [
                config
                for config in iterate_serialized_objects(step.arguments)
                if _is_custom_layer(config)
            ]
            for kind in {step.kind, *(config["class_name"] for config in inner)} - known:
                raise ValueError(
                    f"The model has your own layer {kind}. Pass its class: "
                    f'load(directory, custom_objects={{"{kind}": {kind}}}).'
                )


def _is_custom_layer(stored: Mapping[str, Any]) -> bool:
    stock = str(stored.get("module")).split(".")[0] == "keras"
    return not stock and "trainable" in stored.get("config", ())


def load(directory: PathLike, *, custom_objects: Mapping[str, type] | None = None) -> Result:
    """Return the result of the search in ``directory``, which may be in progress or killed."""
    if (path := Path(directory).expanduser()).is_file():
        raise DirectoryError(
            f"{path} is a file. Pass the run's directory, such as {path.absolute().parent}; "
            "keras.saving.load_model reads a .keras file."
        )
    with RunDirectory.open_for_reading(directory) as run:
        if (mode := run.get_value("problem")["mode"]) != MODE:
            raise DirectoryError(f"{run.path} holds a run of evolution.{mode}, not a layer search.")
        return Result(SearchStorage(run), custom_objects)
