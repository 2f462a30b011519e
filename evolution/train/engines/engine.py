"""The interface that each Keras backend implements for training."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from numpy._core._multiarray_umath import __cpu_features__

from evolution.data.inputs import Array
from evolution.train.data_loader import Batch

_FIRST_WITH_BFLOAT16 = 8  # Ampere's compute capability.


class Device(NamedTuple):
    """A device without native ``bfloat16`` emulates it, far more slowly than float32."""

    gpu: bool
    bfloat16: bool

    @classmethod
    def from_cpu(cls) -> Device:
        return cls(False, __cpu_features__.get("AVX512BF16", False))

    @classmethod
    def from_gpu(cls, capability: int) -> Device:
        """Describe a GPU by its major CUDA compute ``capability``, which is 0 without CUDA."""
        return cls(True, capability >= _FIRST_WITH_BFLOAT16)


class Engine(ABC):
    """Trains a compiled model. Unlike ``train_on_batch``, it does not wait for a step to end.

    ``autotune`` searches for the fastest kernels, which only a long training repays.
    """

    def __init__(self, model: keras.Model, *, autotune: bool) -> None:
        self.model = model
        # Built within the first step, it would make TensorFlow trace that twice.
        model.optimizer.build(model.trainable_variables)

    @staticmethod
    @abstractmethod
    def get_device() -> Device:
        """Return the device that this process trains on."""

    @staticmethod
    @abstractmethod
    def make_predictor(model: keras.Model) -> Callable[[Array], Any]:
        """Return a function like ``model.predict_on_batch`` that does not autotune GPU kernels."""

    @staticmethod
    def normalize_batch(layer: keras.layers.BatchNormalization, images: Any, training: bool) -> Any:
        """Apply ``layer`` to ``images``, with the backend's fused kernel if it has one."""
        return keras.layers.BatchNormalization.call(layer, images, training=training)

    @staticmethod
    def to_dense(gradient: Any) -> Any:
        """Return ``gradient`` as a dense tensor."""
        return gradient

    def run_step(self, rate: float, batch: Batch) -> Any:
        """Train on ``batch``, and return the mean loss since ``sync_state`` as a lazy tensor."""
        self.model.optimizer.learning_rate = rate
        return self.model.train_step(batch.to_tensors())["loss"]

    def sync_state(self) -> None:
        """Make ``model`` hold the current weights, and reset the mean loss."""
        self.model.reset_metrics()
