"""The built-in data augmentations.

Each is sampled as a few small arrays, so that a GPU can apply it to data that stays on the device.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from evolution.data.inputs import Array, Modality
from evolution.plan.plan import Shape

Augmentation = Callable[[Array, np.random.Generator], Array]
"""Takes a float32 batch of ``x``, which it may overwrite, and returns the augmented batch."""


class AugmentationParams(NamedTuple):
    """``indices`` has an array for each spatial axis: each sample's source of each position."""

    indices: tuple[Array, ...] = ()
    noise: Array | None = None
    is_transposed: Array | None = None

    def transform_batch(self, x: Any, xp: Any = np) -> Any:
        """Return the augmented batch ``x``, computed by ``xp``: NumPy or ``keras.ops``."""
        if self.indices:
            batch_size, *sizes = shape = tuple(x.shape)
            flat_indices = xp.arange(batch_size, dtype="int32")
            for axis, indices in enumerate(self.indices):
                offsets = xp.reshape(indices, (batch_size, *[1] * axis, sizes[axis]))
                flat_indices = xp.expand_dims(flat_indices * sizes[axis], -1) + offsets
            points = xp.reshape(x, (-1, math.prod(sizes[len(self.indices) :])))
            x = xp.reshape(xp.take(points, flat_indices, axis=0), shape)
        if self.is_transposed is not None:
            mask = xp.reshape(self.is_transposed, (-1, *[1] * (len(x.shape) - 1)))
            x = xp.where(mask, xp.swapaxes(x, 1, 2), x)
        if self.noise is not None:
            x = x + xp.multiply(xp.std(x, axis=1, keepdims=True) / 5, self.noise)
        return x


Sampler = Callable[[AugmentationParams, Shape, np.random.Generator], AugmentationParams]


def sample_augmentations(
    samplers: Iterable[Sampler], shape: Shape, rng: np.random.Generator
) -> AugmentationParams:
    """Return the combined parameters of ``samplers`` for one batch of ``shape``."""
    params = AugmentationParams()
    for sampler in samplers:
        params = sampler(params, shape, rng)
    return params


def sample_flip(
    params: AugmentationParams, shape: Shape, rng: np.random.Generator
) -> AugmentationParams:
    """Add a horizontal flip of half of the images to ``params``."""
    rows, columns = params.indices or _make_identity_indices(shape, 2)
    is_flipped = rng.random((shape[0], 1)) < 0.5
    return params._replace(indices=(rows, np.where(is_flipped, columns[:, ::-1], columns)))


def sample_vertical_flip(
    params: AugmentationParams, shape: Shape, rng: np.random.Generator
) -> AugmentationParams:
    """Add a vertical flip of half of the images to ``params``."""
    rows, columns = params.indices or _make_identity_indices(shape, 2)
    is_flipped = rng.random((shape[0], 1)) < 0.5
    return params._replace(indices=(np.where(is_flipped, rows[:, ::-1], rows), columns))


def sample_transposition(
    params: AugmentationParams, shape: Shape, rng: np.random.Generator
) -> AugmentationParams:
    """Add a transposition of half of the images to ``params``, if they are square."""
    if shape[1] != shape[2]:
        return params
    return params._replace(is_transposed=rng.random(shape[0]) < 0.5)


def sample_shift(
    params: AugmentationParams, shape: Shape, rng: np.random.Generator
) -> AugmentationParams:
    """Add a translation by up to 1/16 of the image size, with reflect padding, to ``params``."""
    shifted = (
        _shift_indices(indices, round(indices.shape[1] / 16), "reflect", rng)
        for indices in params.indices or _make_identity_indices(shape, 2)
    )
    return params._replace(indices=tuple(shifted))


def sample_delay(
    params: AugmentationParams, shape: Shape, rng: np.random.Generator
) -> AugmentationParams:
    """Add a time shift by up to 1/32 of the series length, with edge padding, to ``params``."""
    (steps,) = params.indices or _make_identity_indices(shape, 1)
    return params._replace(indices=(_shift_indices(steps, shape[1] // 32, "edge", rng),))


def sample_noise(
    params: AugmentationParams, shape: Shape, rng: np.random.Generator
) -> AugmentationParams:
    """Add Gaussian noise with 1/5 of each channel's standard deviation over time to ``params``."""
    return params._replace(noise=rng.standard_normal(shape, np.float32))


def _make_identity_indices(shape: Shape, axis_count: int) -> tuple[Array, ...]:
    batch_size, *sizes = shape[: 1 + axis_count]
    return tuple(np.tile(np.arange(size, dtype=np.int32), (batch_size, 1)) for size in sizes)


def _shift_indices(indices: Array, max_shift: int, mode: Any, rng: np.random.Generator) -> Array:
    batch_size, size = indices.shape
    max_shift = max(1, max_shift)
    padded = np.pad(indices, [(0, 0), (max_shift, max_shift)], mode)
    starts = rng.integers(2 * max_shift + 1, size=(batch_size, 1))
    return np.take_along_axis(padded, starts + np.arange(size), axis=1)


SAMPLERS: dict[Modality, dict[str, Sampler]] = {
    Modality.IMAGE: {
        "flip": sample_flip,
        "shift": sample_shift,
        "vertical flip": sample_vertical_flip,
        "transposition": sample_transposition,
    },
    Modality.SIGNAL: {"delay": sample_delay, "noise": sample_noise},
}
"""The augmentations that ``augment="auto"`` considers for each modality, by stored name."""

PREREQUISITES = {"vertical flip": "flip", "transposition": "vertical flip"}
"""Validation tests each of these only if it has accepted a more common symmetry."""
