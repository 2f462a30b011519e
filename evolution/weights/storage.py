"""The stored records of weight evolution: the run configuration and the checkpoint.

Version 1 has no ``version`` key. Version 2 adds the checkpoint values ``selection_score`` and
``is_noisy``. Stored keys never change with the Python names.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

import keras

from evolution.core.errors import DirectoryError
from evolution.core.versioning import check_version
from evolution.storage.checkpoint import Checkpoint
from evolution.weights.classification_report import ClassReport
from evolution.weights.data import Floats
from evolution.weights.fingerprint import compute_model_fingerprint, list_layers
from evolution.weights.objectives import Objective
from evolution.weights.strategies import ES, PBIL, Strategy

MODE = "weights"
SCHEMA_VERSION = 2
_STRATEGY_CLASSES: dict[str, type[Strategy]] = {"ES": ES, "PBIL": PBIL}


class BestSolution(NamedTuple):
    """The best weights of a run.

    Attributes:
        score: Their validation score or fitness.
        classes: For a classifier, their ``ClassReport`` on the validation set.
        weights: The model's trainable weights as one flat vector.
    """

    score: float
    classes: ClassReport | None
    weights: Floats

    def __repr__(self) -> str:
        return f"BestSolution(score={self.score})"


class EvolverState(NamedTuple):
    """The state between two generations. It is immutable, so an interrupt cannot corrupt it.

    Attributes:
        mean: The mean of the search distribution.
        sigma: The multiplier of ``scales``.
        scales: The noise's standard deviation for each layer or variable.
        average: A moving average of ``mean``, which has less variance.
        best: The best weights of all validations.
        selection_score: The last validation score of ``best``. A retest changes only ``best``.
        is_validated: Whether ``mean`` and ``average`` have been compared with ``best``.
        is_noisy: Whether the same weights have had different validation scores.
        test_score: The score of ``best`` on the test set, once the run has ended.
    """

    mean: Floats
    sigma: float
    scales: Floats
    average: Floats
    best: BestSolution
    selection_score: float
    is_validated: bool = True
    is_noisy: bool = False
    test_score: float | None = None


def encode_state(state: EvolverState) -> Checkpoint:
    """Convert ``state`` to a checkpoint of the current schema version."""
    arrays: dict[str, Any] = {
        "centre": state.mean,
        "average": state.average,
        "best": state.best.weights,
        "scales": state.scales,
    }
    if report := state.best.classes:
        arrays["true_probability"] = report.true_probability
        arrays["correct"], arrays["total"] = report.correct, report.total
    values = {
        "version": SCHEMA_VERSION,
        "sigma": state.sigma,
        "score": state.best.score,
        "selection_score": state.selection_score,
        "checked": state.is_validated,
        "is_noisy": state.is_noisy,
        "test_score": state.test_score,
    }
    return Checkpoint(arrays, values)


def decode_state(checkpoint: Checkpoint) -> EvolverState:
    """Convert a checkpoint of any supported schema version to a state."""
    arrays, values = checkpoint
    version = values.get("version", 1)
    check_version("The weight evolution state", version, SCHEMA_VERSION)
    if version == 1:
        values = values | {"selection_score": values["score"], "is_noisy": False}
    report = None
    if "true_probability" in arrays:
        report = ClassReport(arrays["true_probability"], arrays["correct"], arrays["total"])
    return EvolverState(
        mean=arrays["centre"],
        sigma=float(values["sigma"]),
        scales=arrays["scales"],
        average=arrays["average"],
        best=BestSolution(float(values["score"]), report, arrays["best"]),
        selection_score=float(values["selection_score"]),
        is_validated=bool(values["checked"]),
        is_noisy=bool(values["is_noisy"]),
        test_score=values["test_score"],
    )


def encode_config(
    model: keras.Model, objective: Objective, strategy: Strategy, size: int, seed: int
) -> dict[str, Any]:
    """Return the JSON values that must match to resume, with all defaults resolved."""
    return {
        "mode": MODE,
        "model": compute_model_fingerprint(model),
        **objective.get_config(),
        "direction": objective.direction,
        "strategy": {"name": type(strategy).__name__, **asdict(strategy)},
        "size": size,
        "seed": seed,
    }


def decode_strategy(config: Mapping[str, Any]) -> Strategy:
    """Return the built-in strategy that is stored in ``config``, and otherwise ``ES()``."""
    options = dict(config.get("strategy", {}))
    strategy_class = _STRATEGY_CLASSES.get(options.pop("name", None))
    return strategy_class(**options) if strategy_class else ES()


def check_same_structure(stored: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Raise for the changes that add or remove keys, which ``RunDirectory.check_config`` skips."""

    def describe_structure(config: Mapping[str, Any]) -> dict[str, str]:
        return {
            "objective": "fitness" if "fitness" in config else "x and y",
            "model": ", ".join(list_layers(config["model"]["layers"])),
        }

    stored_structure = describe_structure(stored)
    for name, value in describe_structure(config).items():
        if value != stored_structure[name]:
            raise DirectoryError(
                f"directory holds a run with another {name} ({stored_structure[name]:.200} there, "
                f"{value:.200} here). Use the same one to resume, or choose another directory."
            )
