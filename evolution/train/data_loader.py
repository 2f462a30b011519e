"""Training batches, assembled on the host or gathered from data that stays on a GPU."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from evolution.data.inputs import Array
from evolution.data.task import Task
from evolution.train.augmentation import AugmentationParams, Sampler, sample_augmentations
from evolution.train.recipe import Recipe

_MAX_DEVICE_VALUES = 1 << 28  # At most 1 GiB, which holds CIFAR-10 and fits a small GPU.


class DeviceBatch(NamedTuple):
    """The ``indices`` of a batch in ``data``, which the training step gathers and augments."""

    data: Any
    indices: Array
    augmentation: AugmentationParams


class Batch(NamedTuple):
    """The inputs, targets and sample weights of one training step."""

    x: Array | DeviceBatch
    y: Array
    weights: Array | None

    def to_tensors(self) -> tuple[Any, ...]:
        """Return the batch as Keras's ``train_step`` takes it."""
        x = self.x
        if isinstance(x, DeviceBatch):
            gathered = ops.cast(ops.take(x.data, x.indices, axis=0), "float32")
            x = x.augmentation.transform_batch(gathered, ops)
        arrays = x, self.y, self.weights
        return tuple(None if array is None else ops.convert_to_tensor(array) for array in arrays)


class DataLoader:
    """Shuffles and augments the training set. Custom augmentations run on the host."""

    def __init__(self, task: Task, recipe: Recipe, *, uses_gpu: bool) -> None:
        self._train = train = task.train
        self._input_shape = task.contract.input_shape
        self._custom_augmentations = () if recipe.augment == "auto" else recipe.augment
        self._weights = None
        if train.weights is not None:
            self._weights = (train.weights / train.weights.mean()).astype(np.float32)
        self._device_data = None
        fits_device = train.size * math.prod(self._input_shape) <= _MAX_DEVICE_VALUES
        if uses_gpu and fits_device and not self._custom_augmentations:
            x = train.get_compact_inputs()
            # TensorFlow has no GPU kernel that gathers uint8, and float16 holds it exactly.
            # It also leaves an array on the host until an operation copies it.
            self._device_data = ops.copy(x.astype(np.float16) if x.dtype == np.uint8 else x)

    def iterate_batches(
        self,
        batch_size: int,
        encode_targets: Callable[[Array], Array],
        samplers: Sequence[Sampler],
        rng: np.random.Generator,
    ) -> Iterator[Batch]:
        """Yield batches of ``batch_size`` samples without end, augmented by ``samplers``."""
        train, shape = self._train, (batch_size, *self._input_shape)
        while True:
            order = rng.permutation(train.size).astype(np.int32)
            for indices in order[: train.size - train.size % batch_size].reshape(-1, batch_size):
                yield Batch(
                    self._load_inputs(indices, sample_augmentations(samplers, shape, rng), rng),
                    encode_targets(train.targets[indices]),
                    None if self._weights is None else self._weights[indices],
                )

    def _load_inputs(
        self, indices: Array, augmentation: AugmentationParams, rng: np.random.Generator
    ) -> Array | DeviceBatch:
        if self._device_data is not None:
            return DeviceBatch(self._device_data, indices, augmentation)
        x: Array = augmentation.transform_batch(self._train.get_inputs(indices))
        for augment in self._custom_augmentations:
            x = augment(x, rng)
        return x
