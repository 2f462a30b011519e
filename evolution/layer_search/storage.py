"""Reads and writes the run directory of a layer search."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from evolution.core.budget import Budget
from evolution.core.errors import DirectoryError
from evolution.core.versioning import wrap_format_errors
from evolution.data.contract import Contract
from evolution.evolve.trial import Trial
from evolution.layer_search.serialization import (
    BestModel,
    FinalCheckpoint,
    SearchState,
    decode_state,
    decode_trial,
    encode_state,
    encode_trial,
)
from evolution.storage.atomic_io import move_file
from evolution.storage.run_directory import DATABASE_FILE_NAME, MODEL_FILE_NAME, RunDirectory
from evolution.train.messages import ModelState, TrainingResult, Weights

MODE = "layers"
SCHEMA_FILE = "best.json"
WEIGHTS_DIRECTORY = "weights"
FOLDS = "folds"

_OWN_FILE_PATTERN = re.compile(r"(\d{5,}|finished-\d+|unfinished-\d+-\d+)\.(npz|keras)")


class SearchStorage:
    """Writes files before the record that names them, so that a crash leaves no dangling name.

    ``problem`` is the run's configuration. Each method that saves data also saves ``state``.
    """

    def __init__(self, run: RunDirectory, budget: Budget | None = None) -> None:
        self.path = run.path
        self.problem = run.get_value("problem")
        with wrap_format_errors(self.path / DATABASE_FILE_NAME):
            record = run.get_value("state")
            self.state = SearchState() if record is None else decode_state(record)
        self.fold_scores: list[float] | None = run.get_value(FOLDS)
        self._run, self._budget = run, budget

    @property
    def contract(self) -> Contract:
        with wrap_format_errors(self.path / DATABASE_FILE_NAME):
            return Contract.from_dict(self.problem["contract"])

    @property
    def model_file(self) -> Path:
        """``best.keras``, unless the run was killed just before it moved a better model there."""
        if best_model := self.state.best_model:
            staged_file = self.path / _get_file_name(best_model.weights_name, "keras")
            if staged_file.exists():
                return staged_file
        return self.path / MODEL_FILE_NAME

    def read_model(self) -> bytes:
        """Return the best model's file, or ``b""`` if it is missing. A live run may move it."""
        for file in self.model_file, self.path / MODEL_FILE_NAME:
            with suppress(FileNotFoundError):
                return file.read_bytes()
        return b""

    def begin_run(self, problem: dict[str, Any], expected_trial_count: int) -> None:
        """Store the configuration ``problem``. A run without a model is reset."""
        if self.state.best_model and len(self._run.read_records()) != expected_trial_count:
            raise DirectoryError(f"Another run changed {self.path} while this one was starting.")
        if not self.state.best_model:
            if (self.path / MODEL_FILE_NAME).exists():
                raise DirectoryError(
                    f"A new run would overwrite {self.path / MODEL_FILE_NAME}. Move it first."
                )
            self.state = SearchState()
            self._run.clear_records()
        if problem != self.problem or not self.state.best_model:
            self.problem = problem
            self._run.commit(problem=problem, state=encode_state(self.state))
        schema = {"task": problem["task"], **self.contract.to_dict()}
        file, content = self.path / SCHEMA_FILE, json.dumps(schema, indent=2).encode()
        if not file.exists() or file.read_bytes() != content:  # A copy for other programs.
            self._run.write_file(SCHEMA_FILE, content)

    def load_trials(self, custom_objects: Mapping[str, type] | None = None) -> list[Trial]:
        """Return the stored trials as they ended, with the classes in ``custom_objects``."""
        with wrap_format_errors(file := self.path / DATABASE_FILE_NAME):
            return [
                decode_trial(record, file, custom_objects) for record in self._run.read_records()
            ]

    def load_weights(self, name: int | str) -> Weights:
        """Return the weights of a trial, by its number, or those with a ``weights_name``."""
        return self._run.load_arrays(_get_file_name(name, "npz"))

    def has_weights(self, name: int | str) -> bool:
        return (self.path / _get_file_name(name, "npz")).exists()

    def list_weight_files(self) -> list[Path]:
        files = (self.path / WEIGHTS_DIRECTORY).glob("*.npz")
        return [file for file in files if _OWN_FILE_PATTERN.fullmatch(file.name)]

    def save_trial(
        self, index: int, trial: Trial, result: TrainingResult | None, *, is_best: bool
    ) -> None:
        """Store the trial that ended ``index``-th, with its ``result`` if it is complete."""
        if result and is_best:
            self._write_best_model(trial.number, str(trial.number), result)
        elif result:
            self.write_weights(trial.number, result.trained.weights)
        self.save_state({index: encode_trial(trial)})

    def save_final_model(self, trial_number: int, result: TrainingResult) -> None:
        """Store ``result``, from the final training of a trial, as the best model."""
        self.state.final_model_count += 1
        self._write_best_model(trial_number, f"finished-{self.state.final_model_count}", result)
        self.save_state()

    def save_final_checkpoint(self, trial_number: int, trained: ModelState | None) -> None:
        """Store ``trained`` as the checkpoint of trial ``trial_number``. ``None`` clears it."""
        self.state.final_checkpoint = None
        if trained:
            self.state.final_checkpoint = FinalCheckpoint(trial_number, trained.steps)
            self.write_weights(self.state.final_checkpoint.weights_name, trained.weights)
        self.save_state()

    def save_state(self, records: dict[int, Any] | None = None) -> None:
        """Commit ``state`` and any trial ``records`` in one transaction."""
        if self._budget:
            self.state.seconds = self._budget.elapsed
        self._run.commit(records, state=encode_state(self.state))
        if (file := self.model_file).name != MODEL_FILE_NAME:
            move_file(file, self.path / MODEL_FILE_NAME)

    def save_fold_scores(self, scores: list[float]) -> None:
        self.fold_scores = scores
        self._run.commit(**{FOLDS: scores})

    def write_model(self, saved_model: bytes) -> None:
        self._run.write_file(str(self.model_file.relative_to(self.path)), saved_model)

    def write_weights(self, name: int | str, weights: Weights) -> None:
        self._run.save_arrays(_get_file_name(name, "npz"), weights)

    def delete_other_weights(self, trial_numbers: Iterable[int]) -> None:
        """Keep only the weights of ``trial_numbers``, the best model and the final checkpoint."""
        names: list[int | str] = list(trial_numbers)
        if best_model := self.state.best_model:
            names += [best_model.trial, best_model.weights_name]
        if self.state.final_checkpoint:
            names.append(self.state.final_checkpoint.weights_name)
        kept_files = {self.path / _get_file_name(name, "npz") for name in names}
        for file in (self.path / WEIGHTS_DIRECTORY).glob("*"):
            if file not in kept_files and _OWN_FILE_PATTERN.fullmatch(file.name):
                with suppress(PermissionError):  # Open elsewhere, on Windows. Retried next time.
                    file.unlink()

    def _write_best_model(self, trial_number: int, name: str, result: TrainingResult) -> None:
        assert result.saved_model
        self.write_weights(name, result.trained.weights)
        self._run.write_file(_get_file_name(name, "keras"), result.saved_model)
        self.state.best_model = BestModel(
            trial=trial_number,
            weights_name=name,
            score=result.score,
            loss=result.loss,
            steps=result.trained.steps,
            step_seconds=result.step_seconds,
        )


def _get_file_name(name: int | str, suffix: str) -> str:
    # Only the last component of a stored name counts, so that none leads out of the directory.
    return f"{WEIGHTS_DIRECTORY}/{Path(f'{name:0>5}').name}.{suffix}"
