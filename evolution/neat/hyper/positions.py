"""Neuron positions: arrays with one row of coordinates per neuron."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from evolution.core.validation import check_float, check_int
from evolution.neat.kernels.genes import Floats

MAX_COORDINATES = 1_000_000
"""The maximum number of coordinates in a substrate."""


def grid(*counts: int, at: float | Sequence[float] = ()) -> Floats:
    """Compute the centers of a regular grid of cells that spans -1 to 1 on each axis.

    Args:
        *counts: The number of cells along each axis.
        at: Additional coordinates that all cells share.

    Returns:
        An array of shape (cells, dimensions), in the order of ``array.ravel()``.

    Raises:
        ValueError: A count is below 1, or the grid exceeds 1,000,000 coordinates.

    Example:
        >>> grid(2, 1, at=1).tolist()
        [[-0.5, 0.0, 1.0], [0.5, 0.0, 1.0]]
    """
    if not counts:
        raise TypeError("grid needs the number of cells along each axis, as in grid(11, 11).")
    counts = tuple(check_int("Each of counts", count, low=1) for count in counts)
    shared = [check_float("at", value) for value in np.ravel(at).tolist()]
    check_coordinates(math.prod(counts) * (len(counts) + len(shared)))
    axes = [(2 * np.arange(count) + 1 - count) / count for count in counts]
    return np.column_stack([axis.ravel() for axis in np.meshgrid(*axes, *shared, indexing="ij")])


def line(count: int, at: float | Sequence[float] = ()) -> Floats:
    """Compute the centers of a one-dimensional grid from -1 to 1.

    Args:
        count: The number of cells.
        at: Additional coordinates that all cells share.

    Returns:
        An array of shape (count, dimensions).
    """
    return grid(count, at=at)


def check_positions(positions: ArrayLike) -> Floats:
    """Validate ``positions``, and return a read-only float64 copy."""
    expected = "Positions must be numbers of the shape (neurons, dimensions), as line and grid give"
    try:
        array = np.asarray(positions)
    except ValueError as error:
        raise ValueError(f"{expected}, got rows of several lengths.") from error
    if array.dtype.kind not in "fiu" or array.ndim != 2 or not array.size:
        raise ValueError(f"{expected}, got {array.dtype} {array.shape}.")
    check_coordinates(array.size)
    if not np.isfinite(array).all():
        raise ValueError("Positions must be finite.")
    array = array.astype(np.float64)
    array.flags.writeable = False
    return array


def check_coordinates(count: int) -> None:
    if count > MAX_COORDINATES:
        raise ValueError(
            f"A substrate holds at most {MAX_COORDINATES} coordinates, and this one needs {count}."
        )
