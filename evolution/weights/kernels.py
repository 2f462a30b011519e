"""Fused and numerically stable array operations for the NumPy forward pass."""

import numba
import numpy as np

from evolution.core.jit import compile_with_cache
from evolution.weights.data import Floats


@compile_with_cache(numba.njit)
def add_outer_products(z: Floats, amounts: Floats, directions: Floats, floor: np.float32) -> Floats:
    """Compute each member's ``max(z + outer(amounts, directions), floor)`` in one memory pass.

    Args:
        z: Pre-activations of shape (members or 1, samples, units).
        amounts: Shape (members, samples).
        directions: Shape (pairs, units). Both members of a pair use the same row.
        floor: 0 to fuse a ReLU, or ``-inf``.
    """
    member_count, sample_count = amounts.shape
    result = np.empty((member_count, sample_count, z.shape[2]), np.float32)
    for member in range(member_count):
        direction = directions[member // 2]
        for sample in range(sample_count):
            source, target = z[member % len(z), sample], result[member, sample]
            amount = amounts[member, sample]
            for unit in range(len(target)):
                value = source[unit] + amount * direction[unit]
                target[unit] = floor if value < floor else value
    return result


def log_softmax(x: Floats) -> Floats:
    """Compute log-softmax over the last axis, transposed since NumPy reduces short rows slowly."""
    columns = x.T.copy()
    columns -= columns.max(axis=0)
    columns -= np.log(np.exp(columns).sum(axis=0))
    return columns.T


def softmax(x: Floats) -> Floats:
    """Compute softmax over the last axis of ``x``."""
    return np.exp(log_softmax(x))


def sigmoid(x: Floats) -> Floats:
    """Compute the logistic function of ``x`` without overflow."""
    exponential = np.exp(-np.abs(x))
    return np.where(x < 0, exponential, 1) / (1 + exponential)  # type: ignore[no-any-return]
