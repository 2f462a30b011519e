"""The stored schema of a layer search's trials and state, with its migrations.

A trial's genome and Plan are compressed, and decoded on first use. The metrics that rank it are
stored beside them, so that a long run opens without rebuilding any network.
"""

import base64
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from evolution.core.budget import Budget, StopReason
from evolution.core.versioning import check_version, wrap_format_errors
from evolution.data.evaluation import Evaluation
from evolution.encoding import serialization
from evolution.encoding.genes import to_json_value
from evolution.evolve.trial import Trial, decode_trial_fields
from evolution.plan.plan import Plan, Step

_STATE_VERSION = 2
_PLAN_METRICS = "param_count", "flops", "depth", "fingerprint"

Record = Mapping[str, Any]


class BestModel(NamedTuple):
    """The model in ``best.keras``: the network of ``trial``, with the weights ``weights_name``."""

    trial: int
    weights_name: str
    score: float
    loss: float
    steps: int
    step_seconds: float
    test: Evaluation | None = None


class FinalCheckpoint(NamedTuple):
    """The latest weights of a final training that has not ended, whatever their score."""

    trial: int
    steps: int

    @property
    def weights_name(self) -> str:
        return f"unfinished-{self.trial}-{self.steps}"


class Completion(NamedTuple):
    """The limits under which a run last completed, and how much of them it had used."""

    max_seconds: float | None
    max_trials: int | None
    elapsed_seconds: float
    trial_count: int

    def is_extended_by(self, budget: Budget) -> bool:
        """Return whether ``budget`` raises a limit, and leaves work to do."""
        limits = (self.max_seconds, budget.seconds), (self.max_trials, budget.count)
        is_larger = any(old is not None and (new is None or new > old) for old, new in limits)
        return is_larger and budget.get_stop_reason(self.trial_count) is None


@dataclass
class SearchState:
    """All that a run stores except for its trials and its configuration.

    ``best_model`` is the best model so far. ``is_complete`` is true if no work remained.
    """

    seconds: float = 0.0
    augmentations: tuple[str, ...] | None = None
    best_model: BestModel | None = None
    final_checkpoint: FinalCheckpoint | None = None
    final_model_count: int = 0
    cost: str = "params"
    baseline_score: float | None = None
    stop_reason: StopReason | None = None
    completion: Completion | None = None
    is_complete: bool = False


# The stored keys of each record, in the order of its fields.
_BEST_MODEL_KEYS = "trial", "weights", "score", "loss", "steps", "step_seconds", "test"
_EVALUATION_KEYS = "score", "interval", "confusion", "sample_count"
_CHECKPOINT_KEYS = "trial", "steps"
_COMPLETION_KEYS = "max_seconds", "max_trials", "elapsed_seconds", "trial_count"


def encode_state(state: SearchState) -> dict[str, Any]:
    """Return ``state`` as JSON values of the current version."""
    best_model = _name_values(_BEST_MODEL_KEYS, state.best_model)
    if best_model:
        best_model["test"] = _name_values(_EVALUATION_KEYS, best_model["test"])
    return {
        "version": _STATE_VERSION,
        "seconds": state.seconds,
        "augmentations": state.augmentations,
        "best_model": best_model,
        "final_checkpoint": _name_values(_CHECKPOINT_KEYS, state.final_checkpoint),
        "final_model_count": state.final_model_count,
        "cost": state.cost,
        "baseline_score": state.baseline_score,
        "stop_reason": state.stop_reason,
        "completion": _name_values(_COMPLETION_KEYS, state.completion),
        "is_complete": state.is_complete,
    }


def decode_state(record: Record) -> SearchState:
    """Return the state that ``record``, of any version, holds."""
    if "version" not in record:
        record = _migrate_version_1_state(record)
    check_version("The search's state", record["version"], _STATE_VERSION)
    best_model = _build_record(BestModel, _BEST_MODEL_KEYS, record["best_model"])
    if best_model and (test := _build_record(Evaluation, _EVALUATION_KEYS, best_model.test)):
        best_model = best_model._replace(test=test._replace(interval=to_json_value(test.interval)))
    augmentations = record["augmentations"]
    return SearchState(
        seconds=record["seconds"],
        augmentations=None if augmentations is None else tuple(augmentations),
        best_model=best_model,
        final_checkpoint=_build_record(
            FinalCheckpoint, _CHECKPOINT_KEYS, record["final_checkpoint"]
        ),
        final_model_count=record["final_model_count"],
        cost=record["cost"],
        baseline_score=record["baseline_score"],
        stop_reason=record["stop_reason"] and StopReason(record["stop_reason"]),
        completion=_build_record(Completion, _COMPLETION_KEYS, record["completion"]),
        is_complete=record["is_complete"],
    )


def encode_trial(trial: Trial) -> dict[str, Any]:
    """Return ``trial`` as JSON values, with its genome and Plan compressed."""
    record = trial.to_dict()
    metrics = {name: getattr(trial.plan, name) for name in _PLAN_METRICS}
    return record | metrics | {key: _compress_json(record[key]) for key in ("genome", "plan")}


def decode_trial(record: Record, file: Path, custom_objects: Mapping[str, type] | None) -> Trial:
    """Return the trial in ``record``. Errors on the first use of its network name ``file``."""
    decode = partial(_decode_compressed_json, file, record["number"])
    metrics = {name: record[name] for name in _PLAN_METRICS}
    plan = Plan.create_lazy(metrics, steps=partial(decode, record["plan"], _decode_steps))
    fields = decode_trial_fields(record) | {"plan": plan}
    decode_genome = partial(serialization.from_dict, custom_objects=custom_objects)
    return Trial.create_lazy(fields, genome=partial(decode, record["genome"], decode_genome))


def _migrate_version_1_state(record: Record) -> Record:
    """Name the values of version 1's positional records. Its ``allowance`` is recomputed."""
    best_model = _name_values(_BEST_MODEL_KEYS, record["delivery"])
    if best_model:
        best_model["test"] = _name_values(_EVALUATION_KEYS, best_model["test"])
    return {
        **record,
        "version": 2,
        "best_model": best_model,
        "final_checkpoint": _name_values(_CHECKPOINT_KEYS, record["unfinished"]),
        "final_model_count": record["improvements"],
        "baseline_score": record["trivial_score"],
        "completion": _name_values(_COMPLETION_KEYS, record["ending"]),
        "is_complete": record["settled"],
    }


def _name_values(keys: tuple[str, ...], values: Any) -> dict[str, Any] | None:
    return None if values is None else dict(zip(keys, values, strict=True))


def _build_record[T](
    record_class: Callable[..., T], keys: tuple[str, ...], stored: Any
) -> T | None:
    return None if stored is None else record_class(*(stored[key] for key in keys))


def _compress_json(value: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value).encode())).decode()


def _decode_compressed_json(
    file: Path, number: int, packed: str, decode: Callable[[Any], Any]
) -> Any:
    with wrap_format_errors(f"Trial {number} in {file}", "cannot be read"):
        text = zlib.decompressobj().decompress(
            base64.b64decode(packed), serialization.MAX_BYTES + 1
        )
        return decode(serialization.parse_json(text))


def _decode_steps(records: Any) -> tuple[Step, ...]:
    return Plan.from_list(records).steps
