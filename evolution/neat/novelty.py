"""Novelty search: selects for behavior that differs from earlier ones (Lehman and Stanley 2011)."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from evolution.core.validation import check_float, check_int, check_keywords
from evolution.neat.kernels.genes import Floats
from evolution.neat.kernels.neighbors import scan_neighbors

MAX_LENGTH = 10_000
"""The maximum length of a behavior."""
MAX_ARCHIVE_FLOATS = 2**27
"""The maximum number of floats in an archive."""
_MAX_TREE_DIMENSIONS = 10  # In higher dimensions, a k-d tree visits most points.
_QUERY_BLOCK_SIZE = 256  # A block of query points fits in the CPU cache.
_MAX_MAGNITUDE = 1e150  # Beyond this, a squared distance may overflow.
_MAX_UNINDEXED_COUNT = 512


@dataclass(frozen=True, kw_only=True)
class Novelty:
    """The configuration of novelty search.

    Args:
        weight: Selection uses ``weight`` times the rank by novelty plus ``1 - weight`` times the
            rank by score. 0 selects by score alone.
        neighbours: Novelty is the mean distance to this many nearest behaviors, in the generation
            and the archive.
        additions: The number of each generation's most novel behaviors that join the archive.
        capacity: An archive that exceeds this length, or 1 GiB, drops every second behavior.

    Raises:
        ValueError: A value is out of range.
    """

    weight: float = 1.0
    neighbours: int = 15
    additions: int = 5
    capacity: int = 100_000

    def __new__(cls, **given: Any) -> Self:
        check_keywords("Novelty", given, cls.__dataclass_fields__)
        novelty = super().__new__(cls)
        vars(novelty)["_given"] = tuple(given)
        return novelty

    def __post_init__(self) -> None:
        checked = {
            "weight": check_float("weight", self.weight, 0, 1),
            "neighbours": check_int("neighbours", self.neighbours, 1, 1000),
            "additions": check_int("additions", self.additions, low=0),
            "capacity": check_int("capacity", self.capacity, 1, MAX_ARCHIVE_FLOATS),
        }
        vars(self).update(checked)

    @property
    def given(self) -> dict[str, Any]:
        """The arguments that were passed explicitly, by name."""
        return {name: getattr(self, name) for name in vars(self)["_given"]}

    def blend_ranks(self, fitness: Floats, novelty: Floats) -> Floats:
        """Return the weighted mean of the ranks of ``fitness`` and ``novelty``.

        Higher is better.
        """
        if self.weight == 0:
            return fitness
        mixed = (1 - self.weight) * _compute_ranks(fitness) + self.weight * _compute_ranks(novelty)
        return np.where(np.isnan(fitness) | np.isnan(novelty), np.nan, mixed)


class NeighborIndex:
    """An exact nearest-neighbor index: a k-d tree in low dimensions, else brute force."""

    def __init__(self, points: Floats) -> None:
        self.points = np.ascontiguousarray(points)
        self._tree: Any = None
        if points.shape[1] <= _MAX_TREE_DIMENSIONS:
            from scipy.spatial import KDTree  # Slow to import, and plain NEAT has no use for it.

            self._tree = KDTree(self.points, balanced_tree=False)

    def find_distances(self, points: Floats, count: int) -> Floats:
        """Return the distances from ``points`` to their ``count`` nearest, padded with infinity."""
        if self._tree is not None:
            return np.reshape(self._tree.query(points, count)[0], (len(points), count))
        blocks = (
            points[first : first + _QUERY_BLOCK_SIZE]
            for first in range(0, len(points), _QUERY_BLOCK_SIZE)
        )
        return np.vstack([self._scan_block(block, count) for block in blocks])

    def _scan_block(self, points: Floats, count: int) -> Floats:
        nearest = np.full((count, len(points)), np.inf)
        scan_neighbors(points.T.copy(), self.points, np.empty(len(points)), nearest)
        np.sqrt(nearest, out=nearest)
        return nearest.T


class Archive:
    """The behaviors of earlier generations, against which novelty is measured.

    Args:
        settings: The configuration of novelty search.
        behaviours: Initial contents of shape (count, length), oldest first.

    Raises:
        ValueError: ``behaviours`` has a value that is not finite.
    """

    def __init__(self, settings: Novelty, behaviours: ArrayLike | None = None) -> None:
        self.settings = settings
        # Rebuilding the index takes longer than a generation, so recent behaviors are buffered.
        self._indexed: NeighborIndex | None = None
        self._recent = np.empty((0, 0))
        self.latest = np.empty(0)
        """The novelty of each member of the generation that was admitted last."""
        if behaviours is not None and np.size(behaviours):
            self._recent = check_behaviors(behaviours)
            if not _is_finite_row(self._recent).all():
                raise ValueError("An archive's behaviours must be finite.")

    def __len__(self) -> int:
        return len(self._recent) + (len(self._indexed.points) if self._indexed else 0)

    @property
    def behaviours(self) -> Floats:
        """A copy of the stored behaviors, oldest first, of shape (len(self), length)."""
        return np.vstack([*([self._indexed.points] if self._indexed else []), self._recent])

    def measure(self, behaviours: ArrayLike) -> Floats:
        """Compute the novelty of a generation, without changing the archive.

        Args:
            behaviours: An array of shape (size, length).

        Returns:
            Each row's mean distance to its nearest neighbors among the other rows and the archive.
            It is NaN for a row that is not finite.

        Raises:
            ValueError: ``length`` differs from that of the stored behaviors.
        """
        behaviours = self._check_length(behaviours)
        is_finite, novelty = _is_finite_row(behaviours), np.full(len(behaviours), np.nan)
        points = behaviours[is_finite]
        count = min(self.settings.neighbours, len(points) + len(self) - 1)
        if count < 1 or not len(points):
            return np.where(is_finite, 0.0, novelty)
        indexes = [
            NeighborIndex(self._stack_with_recent(points)),
            *([self._indexed] if self._indexed else []),
        ]
        # A k-d tree cannot split duplicates, so querying each of them would take quadratic time.
        distinct, inverse = np.unique(points, axis=0, return_inverse=True)
        distances = np.sort(
            np.hstack([index.find_distances(distinct, count + 1) for index in indexes])
        )
        novelty[is_finite] = distances[inverse.ravel(), 1 : count + 1].mean(
            axis=1
        )  # The nearest is itself.
        return novelty

    def add_generation(self, behaviours: ArrayLike) -> Floats:
        """Compute the novelty of a generation, and store its most novel behaviors.

        Args:
            behaviours: An array of shape (size, length).

        Returns:
            The result of ``measure``.

        Raises:
            ValueError: ``length`` differs from that of the stored behaviors.
        """
        behaviours = self._check_length(behaviours)
        novelty = self.latest = self.measure(behaviours)
        selected = np.argsort(-novelty, kind="stable")[: self.settings.additions]
        self._recent = self._stack_with_recent(behaviours[selected[novelty[selected] > 0]])
        capacity = min(self.settings.capacity, MAX_ARCHIVE_FLOATS // behaviours.shape[1])
        if len(self) > capacity or len(self._recent) > _MAX_UNINDEXED_COUNT:
            retained = self.behaviours
            while len(retained) > capacity:
                retained = retained[::2]
            self._indexed, self._recent = NeighborIndex(retained), retained[:0].copy()
        return novelty

    def _stack_with_recent(self, behaviours: Floats) -> Floats:
        return np.vstack([self._recent, behaviours]) if len(self._recent) else behaviours

    def _check_length(self, behaviours: ArrayLike) -> Floats:
        behaviours = check_behaviors(behaviours)
        expected_length, length = self._recent.shape[1], behaviours.shape[1]
        if expected_length not in (0, length):
            raise ValueError(
                f"Behaviours must keep one length: it was {expected_length}, and is {length}."
            )
        return behaviours


def create_archive(novelty: Novelty | bool | None) -> Archive | None:
    """Return an empty archive for the argument ``novelty``, or ``None`` if it is disabled."""
    if isinstance(novelty, Novelty):
        return Archive(novelty)
    if novelty not in (None, False, True):
        raise TypeError(f"novelty must be True or a neat.Novelty, got {novelty!r}.")
    return Archive(Novelty()) if novelty else None


def check_behaviors(behaviours: ArrayLike, size: int | None = None) -> Floats:
    """Return ``behaviours`` flattened to a float64 array with one row per member."""
    try:
        array = np.asarray(behaviours)
    except ValueError as error:
        raise ValueError("Every behaviour must have the same length.") from error
    if array.dtype.kind not in "fiub" or not array.ndim or not len(array):
        raise TypeError(f"Behaviours must be rows of numbers, got {array.ravel()[:3].tolist()}.")
    if size not in (None, len(array)):
        raise ValueError(f"There must be {size} behaviours, one per network, got {len(array)}.")
    check_int("A behaviour's length", array.size // len(array), 1, MAX_LENGTH)
    return array.reshape(len(array), -1).astype(np.float64, copy=False)


def _is_finite_row(behaviours: Floats) -> Any:
    return (np.abs(behaviours) < _MAX_MAGNITUDE).all(axis=1)


def _compute_ranks(values: Floats) -> Floats:
    """Return the fraction of ``values`` below each value, counting ties as half."""
    ordered = np.sort(values)
    below, not_above = ordered.searchsorted(values, "left"), ordered.searchsorted(values, "right")
    return (below + not_above) / (2 * len(values))
