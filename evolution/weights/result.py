"""The result of weight evolution, and loading it from a run directory."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import keras

from evolution.core.budget import Direction
from evolution.core.errors import DirectoryError, SearchError
from evolution.core.versioning import wrap_format_errors
from evolution.generational.result import GenerationsResult, RunSummary
from evolution.storage.atomic_io import check_archive
from evolution.storage.checkpoint import Checkpoint, find_checkpoint_file
from evolution.storage.run_directory import MODEL_FILE_NAME, PathLike, RunDirectory
from evolution.train.serialization import from_bytes
from evolution.weights.data import Floats
from evolution.weights.keras_model import assign_weights
from evolution.weights.storage import MODE, BestSolution, decode_state


@dataclass(frozen=True)
class Result(GenerationsResult):
    """The result of ``evolve`` or ``load``.

    It also has ``direction``, ``stop_reason``, ``generations``, ``evaluations``, ``seconds``,
    ``seed``, ``directory`` and ``history``, whose metrics are ``best``, ``mean``, ``sigma`` and,
    for a classifier, ``accuracy``.

    Attributes:
        best: The best ``weights``, their ``score`` and, for a classifier, ``classes``. On data,
            these come from the validation set that selected the weights, so they are
            optimistically biased. A noisy fitness is measured on new episodes.
        metric: The name of the metric or the fitness function.
        test_score: The score on ``test_data``. ``None`` without it, or after an interrupt.
        make_model: Builds ``model`` on first access.
    """

    best: BestSolution
    metric: str
    test_score: float | None
    make_model: Callable[[], keras.Model] = field(repr=False)

    @cached_property
    def model(self) -> keras.Model:
        """A copy of the user's model with the best weights."""
        return self.make_model()


def load(directory: PathLike, *, custom_objects: Mapping[str, type] | None = None) -> Result:
    """Load the result of a run, which may be in progress or have been killed.

    Args:
        directory: The ``directory`` that was passed to ``evolve``.
        custom_objects: The model's custom classes by name, as in ``keras.saving.load_model``.

    Returns:
        The result as of the run's last checkpoint.

    Raises:
        DirectoryError: ``directory`` has no completed generation of weight evolution.
        FormatError: A file is corrupt, or has a newer format version.
        SearchError: No weights have a finite score.
    """
    with RunDirectory.open_for_reading(directory) as run:
        config = run.get_value("problem")
    if config["mode"] != MODE:
        raise DirectoryError(f"{run.path} holds another kind of run. evolution.load opens any.")
    checkpoint_path, model_path = find_checkpoint_file(directory), run.path / MODEL_FILE_NAME
    checkpoint = Checkpoint.from_file(checkpoint_path)
    with wrap_format_errors(checkpoint_path, "cannot be read as weight evolution"):
        state, totals = decode_state(checkpoint), RunSummary.from_checkpoint(checkpoint)
    # Read the model now, since a run in progress replaces the file.
    content = model_path.read_bytes() if model_path.exists() else b""
    metric_name = config.get("metric") or config["fitness"]
    return Result.from_totals(
        totals,
        config["size"],
        run.path,
        best=get_reported_best(state.best, totals, metric_name),
        metric=metric_name,
        direction=Direction(config["direction"]),
        test_score=state.test_score,
        seed=config["seed"],
        make_model=partial(
            _deserialize_model, content, model_path, custom_objects or {}, state.best.weights
        ),
    )


def get_reported_best(best: BestSolution, totals: RunSummary, metric_name: str) -> BestSolution:
    """Return ``best`` with the score in ``totals``. Raise if it never had a finite score."""
    if not math.isfinite(best.score):
        raise SearchError(f"{metric_name} was NaN or infinite at every validation.")
    return best._replace(score=totals.best_score)


def _deserialize_model(
    content: bytes, path: Path, custom_objects: Mapping[str, type], weights: Floats
) -> keras.Model:
    with wrap_format_errors(
        path, "is damaged or missing, or has a class that needs custom_objects="
    ):
        check_archive(content, Path(MODEL_FILE_NAME))
        # The file is written before the checkpoint, so its own weights may be newer.
        return assign_weights(from_bytes(content, custom_objects), weights)
