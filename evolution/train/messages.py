"""The messages between a layer search and its workers."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from evolution.data.inputs import Array
from evolution.evolve.trial import Hyperparameters, TrainingBudget
from evolution.plan.plan import Plan

Weights = dict[str, Array]


class ModelState(NamedTuple):
    """A network with its weights, and the number of training steps that produced them."""

    plan: Plan
    weights: Weights
    steps: int


class WorkerInfoRequest(NamedTuple):
    """Asks a worker for its ``WorkerInfo``, which it returns once it has imported Keras."""


class WorkerInfo(NamedTuple):
    """Whether a worker trains on a GPU, and the step cost per second that it should reach."""

    uses_gpu: bool
    speed: float


@dataclass(frozen=True, kw_only=True)
class TrainRequest:
    """Asks a worker to train a network and score it on the validation set.

    Attributes:
        plan: The network.
        parent: The weights to inherit, or ``None`` to initialize them at random.
        seed: Seeds the initialization, the batches and dropout.
        budget: When training ends.
        hyperparameters: A value for each name in ``recipe.HYPERPARAMETERS``.
        augmentations: The names of those to apply, or ``None`` until validation has selected them.
        best_sort_key: A result with a higher sort key includes its serialized model.
        is_final: Whether to validate at intervals too, and yield those results.
        stops_early: Whether final training ends once validation has stopped improving.
        evaluate_only: Whether to score ``parent`` without training it.
    """

    plan: Plan
    parent: ModelState | None = None
    seed: int = 0
    budget: TrainingBudget
    hyperparameters: Hyperparameters
    augmentations: tuple[str, ...] | None = None
    best_sort_key: tuple[float, float] = (-math.inf, 0.0)
    is_final: bool = False
    stops_early: bool = False
    evaluate_only: bool = False


class LossRecord(NamedTuple):
    """The mean training loss up to step number ``steps``, since the previous record."""

    steps: int
    loss: float


class TrainingResult(NamedTuple):
    """The validation ``score`` and ``loss`` of ``trained``, and the duration of one step."""

    score: float
    loss: float
    trained: ModelState
    step_seconds: float = 0.0
    augmentations: tuple[str, ...] | None = None
    saved_model: bytes | None = None


class EvaluateRequest(NamedTuple):
    """Asks a worker for the ``Evaluation`` of ``trained`` on the test set."""

    trained: ModelState


Request = WorkerInfoRequest | TrainRequest | EvaluateRequest
