"""The record of one network that was trained and scored."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from evolution.core.validation import check_int
from evolution.core.versioning import LazyFields
from evolution.encoding import serialization
from evolution.encoding.edge import Edge
from evolution.plan.plan import Plan

if TYPE_CHECKING:
    import pandas as pd

Hyperparameters = Mapping[str, float]

_RECORD_VERSION = 2
_FRAME_COLUMNS = (
    *("parent", "kind", "state", "score", "loss", "param_count", "flops"),
    *("steps", "seconds", "ended", "error"),
)


class TrialKind(StrEnum):
    """How a trial derives from its parent.

    Attributes:
        INITIAL: It has no parent.
        MUTATION: Its architecture or hyperparameters differ from its parent's.
        CONTROL: It is its parent trained for longer, to compare with the parent's mutations.
        PROMOTION: It is its parent trained for longer, in the next round of successive halving.
        RESIZE: It is the network selected by successive halving, scaled to the remaining budget.
        FINAL: It is the final training of a network on the Pareto front.
    """

    INITIAL = "initial"
    MUTATION = "mutation"
    CONTROL = "control"
    PROMOTION = "promotion"
    RESIZE = "resize"
    FINAL = "final"


SELECTION_KINDS = TrialKind.INITIAL, TrialKind.PROMOTION, TrialKind.RESIZE
"""The kinds of trial that family selection schedules. Each may be the root of a lineage."""

CONTINUATION_LABELS = {
    TrialKind.CONTROL: "train_on: unchanged",
    TrialKind.PROMOTION: "promote: unchanged",
    TrialKind.FINAL: "finish: unchanged",
}
"""What ``Trial.mutations`` shows for a trial that only trains its parent for longer."""


class TrialState(StrEnum):
    """Whether a trial is ``"running"``, ``"complete"`` with a score, or ``"failed"``."""

    RUNNING = "running"
    COMPLETE = "complete"
    FAILED = "failed"


class TrainingBudget(NamedTuple):
    """Training ends after ``steps`` or ``seconds``, whichever comes first.

    However long compilation takes, ``min_seconds`` remain for the steps.
    """

    steps: int
    seconds: float = math.inf
    min_seconds: float = 0.0


class Candidate(NamedTuple):
    """A proposed trial. Its fields are those of ``Trial``.

    ``hyperparameters`` holds only the values that differ from the parent's. Without a ``kind``,
    the candidate is a mutation if it has a parent.
    """

    genome: Edge
    plan: Plan
    parent: int | None = None
    mutations: tuple[str, ...] = ()
    kind: TrialKind | None = None
    hyperparameters: Hyperparameters = MappingProxyType({})
    budget: TrainingBudget | None = None


@dataclass(frozen=True)
class Trial(LazyFields):
    """One network that a search has trained and scored, or is training.

    Attributes:
        number: Its index in the order in which trials began, from 0.
        genome: Its architecture.
        plan: The genome as a flat list of Keras layers.
        parent: The number of the trial that it derives from, or ``None``.
        mutations: Descriptions of how it differs from its parent.
        kind: A ``TrialKind``.
        hyperparameters: Its batch size, learning rates, weight decay and label smoothing, under
            the names of ``Recipe``. Empty outside ``search``.
        budget: The ``steps`` and ``seconds`` that it was allowed. ``None`` outside ``search``.
        state: A ``TrialState``.
        score: The validation score, in its natural sign. ``None`` unless the trial is complete.
        loss: The validation loss, which breaks ties between scores.
        error: Why it failed.
        steps: Its training steps, inherited ones included.
        step_seconds: The mean duration of a training step.
        seconds: The duration of the trial.
        ended: The run's elapsed seconds when the trial ended.
    """

    number: int
    genome: Edge = field(repr=False)
    plan: Plan = field(repr=False, compare=False)
    parent: int | None = None
    mutations: tuple[str, ...] = ()
    kind: TrialKind = TrialKind.INITIAL
    hyperparameters: Hyperparameters = field(default_factory=dict, repr=False, hash=False)
    budget: TrainingBudget | None = field(default=None, repr=False, compare=False)
    state: TrialState = TrialState.RUNNING
    score: float | None = None
    loss: float | None = None
    error: str | None = None
    steps: int = 0
    step_seconds: float = field(default=0.0, repr=False, compare=False)
    seconds: float = field(default=0.0, compare=False)
    ended: float = field(default=0.0, compare=False)

    @property
    def param_count(self) -> int:
        """The number of weights, as ``model.count_params()`` counts them."""
        return self.plan.param_count

    @property
    def flops(self) -> int:
        """The floating-point operations of predicting one sample."""
        return self.plan.flops

    def to_candidate(self, kind: TrialKind | None = None) -> Candidate:
        """Return an unmutated child: a continuation of this ``kind``, or else one to mutate."""
        labels = (CONTINUATION_LABELS[kind],) if kind else ()
        return Candidate(self.genome, self.plan, self.number, labels, kind)

    def to_dict(self) -> dict[str, Any]:
        """Return the trial as JSON values, which ``from_dict`` reads."""
        return {
            "version": _RECORD_VERSION,
            "number": self.number,
            "genome": serialization.to_dict(self.genome),
            "plan": self.plan.to_list(),
            "parent": self.parent,
            "mutations": list(self.mutations),
            "kind": self.kind.value,
            "hyperparameters": dict(self.hyperparameters),
            "budget": self.budget and _encode_budget(self.budget),
            "state": self.state.value,
            "score": self.score,
            "loss": self.loss,
            "error": self.error,
            "steps": self.steps,
            "step_seconds": self.step_seconds,
            "seconds": self.seconds,
            "ended": self.ended,
        }

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Return the trial that ``to_dict`` of this or an earlier version wrote to ``record``."""
        genome, plan = serialization.from_dict(record["genome"]), Plan.from_list(record["plan"])
        return cls(genome=genome, plan=plan, **decode_trial_fields(record))


def decode_trial_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of ``Trial`` in ``record``, except for ``genome`` and ``plan``."""
    if "version" not in record:
        record = _migrate_version_1(record)
    return {
        "number": record["number"],
        "parent": record["parent"],
        "mutations": tuple(record["mutations"]),
        "kind": TrialKind(record["kind"]),
        "hyperparameters": dict(record["hyperparameters"]),
        "budget": record["budget"] and _decode_budget(record["budget"]),
        "state": TrialState(record["state"]),
        "score": record["score"],
        "loss": record["loss"],
        "error": record["error"],
        "steps": record["steps"],
        "step_seconds": record["step_seconds"],
        "seconds": record["seconds"],
        "ended": record["ended"],
    }


def find_trial(trials: Iterable[Trial], trial: Trial | int) -> Trial:
    """Return ``trial`` if it is a ``Trial``, or else the one of ``trials`` with that number."""
    if isinstance(trial, Trial):
        return trial
    number = check_int("trial", trial, low=0)
    if match := next((other for other in trials if other.number == number), None):
        return match
    raise ValueError(f"There is no trial {number}.")


def trials_to_dataframe(
    trials: Iterable[Trial], lineage_of: Trial | int | None = None
) -> "pd.DataFrame":
    """Return a row for each of ``trials``, or for ``lineage_of`` and its ancestors.

    The index is the trial number. Each ``OneOf`` has a column ``choice:PATH``.
    """
    import pandas as pd

    by_number = {trial.number: trial for trial in trials}
    selected = list(by_number.values())
    if lineage_of is not None:
        selected = [find_trial(selected, lineage_of)]
        while selected[-1].parent in by_number:
            selected.append(by_number[selected[-1].parent])
    rows = {
        trial.number: {name: getattr(trial, name) for name in _FRAME_COLUMNS}
        | {"depth": trial.plan.depth, "mutations": "; ".join(trial.mutations)}
        | dict(trial.hyperparameters)
        | {f"choice:{path}": label for path, label in trial.genome.choices.items()}
        for trial in selected
    }
    frame = pd.DataFrame(columns=_FRAME_COLUMNS)
    if rows:
        frame = pd.DataFrame.from_dict(rows, orient="index")
    types = {"parent": "Int64", "kind": str, "state": str, "score": float, "loss": float}
    return frame.astype(types).rename_axis("number").sort_index()


def _encode_budget(budget: TrainingBudget) -> dict[str, Any]:
    seconds = budget.seconds if math.isfinite(budget.seconds) else None
    return {"steps": budget.steps, "seconds": seconds, "min_seconds": budget.min_seconds}


def _decode_budget(record: Mapping[str, Any]) -> TrainingBudget:
    seconds = math.inf if record["seconds"] is None else record["seconds"]
    return TrainingBudget(record["steps"], seconds, record["min_seconds"])


def _migrate_version_1(record: Mapping[str, Any]) -> dict[str, Any]:
    """Derive the kind from the mutations. Version 1 stored no hyperparameters or budget."""
    kinds = {("train_on: unchanged",): "control", ("finish: unchanged",): "final"}
    default_kind = "initial" if record["parent"] is None else "mutation"
    kind = kinds.get(tuple(record["mutations"]), default_kind)
    return {**record, "kind": kind, "hyperparameters": {}, "budget": None, "step_seconds": 0.0}
