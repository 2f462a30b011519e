"""The object that each worker holds. Creating it does not import Keras."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from evolution.data.task import Task
from evolution.train import backend
from evolution.train.messages import EvaluateRequest, Request, TrainRequest, WorkerInfoRequest
from evolution.train.recipe import Recipe

if TYPE_CHECKING:
    from evolution.train.trainer import Trainer

_DEFAULT_ENVIRONMENT = {
    "TF_ENABLE_ONEDNN_OPTS": "1",  # Off by default on some processors where it doubles the speed.
    "TF_CUDNN_USE_AUTOTUNE": "0",  # Timing every kernel for each new shape can outlast a trial.
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "OMP_WAIT_POLICY": "PASSIVE",  # On a busy machine, PyTorch's threads would spin.
}


def get_worker_environment() -> dict[str, str]:
    """Return the environment variables of a worker. Those that the user has set are kept."""
    variables = {name: os.environ.get(name, value) for name, value in _DEFAULT_ENVIRONMENT.items()}
    return variables | backend.get_backend_environment()


@dataclass
class TrainerService:
    """Handles a worker's requests.

    Attributes:
        task: The data.
        recipe: The training configuration.
        learning_rate_multipliers: Factors on the learning rate, by the key of a Plan's step.
    """

    task: Task
    recipe: Recipe
    learning_rate_multipliers: Mapping[str, float] = field(default_factory=dict)

    def __call__(self, request: Request) -> Any:
        match request:
            case WorkerInfoRequest():
                return self._trainer.get_worker_info()
            case TrainRequest():
                return self._trainer.train_network(request)
            case EvaluateRequest():
                return self._trainer.evaluate_on_test_set(request)

    @cached_property
    def _trainer(self) -> "Trainer":
        with backend.wrap_missing_backend_error():
            from evolution.train.trainer import Trainer

        return Trainer(self.task, self.recipe, self.learning_rate_multipliers)
