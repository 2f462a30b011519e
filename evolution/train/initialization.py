"""Data-dependent initialization: the weights that are computed from the training set."""

import math
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from evolution.data.inputs import Array
from evolution.data.task import Task
from evolution.layers.convolution import WHITENING
from evolution.layers.stem_head import OUTPUT, STANDARDIZE
from evolution.plan.plan import Plan
from evolution.train.messages import Weights

_MAX_PATCH_VALUES = 1 << 22
_RIDGE = 1e-3


class DataDependentInitializer:
    """Computes the weights of standardization and whitening layers from the data of ``task``."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._get_whitening_matrix = cache(self._compute_whitening_matrix)

    def compute_weights(self, plan: Plan) -> Weights:
        """Return the data-dependent weights of ``plan``, by weight key."""
        weights: Weights = {}
        for step in plan.steps:
            if step.role == STANDARDIZE:
                scales, factors = self._task.scales, np.array(self._task.stem.magnification or 1)
                mean, std = factors * scales.mean, factors * scales.deviation
                weights |= _make_normalization_weights(step.key, mean, std)
            elif step.role == OUTPUT and (link := self._task.link):
                weights |= _make_normalization_weights(step.key, link.origin, link.unit)
            elif step.role == WHITENING:
                window, filters = step.arguments["kernel_size"], step.shape[-1]
                components = self._get_whitening_matrix(window)[:, : filters // 2]
                both_signs = np.stack([components, -components], axis=-1)
                weights[f"{step.key}|0|kernel"] = both_signs.reshape(*window, -1, filters)
        return weights

    def _compute_whitening_matrix(self, window: tuple[int, ...]) -> Array:
        """Return the PCA whitening matrix of patches of size ``window``, by decreasing variance."""
        stem, scales = self._task.stem, self._task.scales
        samples = self._task.train.sample_inputs(with_channels=not stem.add_channel)
        stride = min(len(samples) // 8, samples.size * math.prod(window) // _MAX_PATCH_VALUES)
        samples = (samples[:: max(1, stride)] - scales.mean) / scales.deviation
        if stem.clip_limit:
            samples = samples.clip(-stem.clip_limit, stem.clip_limit)
        extent = samples.shape[1:-1]
        padding = [(0, max(0, size - length)) for size, length in zip(window, extent, strict=True)]
        samples = np.pad(samples, [(0, 0), *padding, (0, 0)])
        patch_shape = (1, *window, samples.shape[-1])
        patches = sliding_window_view(samples, patch_shape).reshape(-1, math.prod(patch_shape))
        variances, components = np.linalg.eigh(patches.T @ patches / len(patches))
        return np.asarray(components / np.sqrt(variances + _RIDGE))[:, ::-1]


def _make_normalization_weights(key: str, mean: Array, std: Array) -> Weights:
    return {f"{key}|0|mean": mean, f"{key}|1|variance": std**2, f"{key}|2|count": np.array(0)}
