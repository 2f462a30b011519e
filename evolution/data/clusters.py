"""Detect near duplicates: tight clusters of rows that share their target."""

from typing import NamedTuple

import numpy as np

from evolution.data.duplicates import merge_groups
from evolution.data.inputs import Array, iterate_chunks
from evolution.data.leakage import MIN_GROUPS_PER_CLASS, TargetDistances, count_classes

MAX_ROW_COUNT = 20_000  # The neighbor search is quadratic.

_DIMENSION_COUNT = 64
_MAX_CLUSTER_SIZE = 64
_QUERY_COUNT = 256
_MIN_GAP = 2  # The distance to the nearest row outside a cluster, over that to the last inside.
_MIN_CLUSTERED_FRACTION = 0.2
_MIN_CLUSTER_COUNT = 20
_MIN_ROUGHNESS = 0.25
_ROUNDING_ERROR = 1e-9


class _Clusters(NamedTuple):
    """The ``rows`` that are in a cluster, their nearest ``neighbors``, and how many are in it."""

    rows: Array
    neighbors: Array
    member_counts: Array


def embed_rows(x: Array) -> Array:
    """Map the rows of ``x`` to at most 64 dimensions, roughly preserving their distances.

    The columns of a 2-D ``x`` are standardized first, and NaN becomes the mean.
    """
    sample = np.ma.masked_invalid(x[:: max(1, len(x) // _QUERY_COUNT)].astype(float))
    mean = sample.mean(axis=0).filled(0)
    deviation = sample.std(axis=0).filled(0) if x.ndim == 2 else np.ones(1)
    scale = 1 / np.where(deviation > 0, deviation, np.inf)
    if mean.size <= _DIMENSION_COUNT:
        projection = np.eye(mean.size)
    else:
        projection = np.random.default_rng(0).standard_normal((mean.size, _DIMENSION_COUNT))
    projection *= scale.reshape(-1, 1)
    points = np.empty((len(x), projection.shape[1]))
    for rows in iterate_chunks(x):
        centered = (x[rows] - mean).reshape(-1, mean.size)
        centered[np.isnan(centered)] = 0
        points[rows] = centered @ projection
    return points


def has_near_duplicates(points: Array, targets: Array) -> bool:
    """Return whether many ``points`` share their target with their cluster, but not beyond it."""
    if len(points) < 2 * _MIN_CLUSTER_COUNT:
        return False
    queries = np.random.default_rng(0).permutation(len(points))[:_QUERY_COUNT]
    rows, neighbors, member_counts = _find_clusters(points, queries)
    if len(rows) < _MIN_CLUSTERED_FRACTION * len(queries):
        return False
    cluster_count = np.sum(1 / (member_counts + 1)) * len(points) / len(queries)
    if cluster_count <= max(_MIN_CLUSTER_COUNT, MIN_GROUPS_PER_CLASS * count_classes(targets)):
        return False
    distances, index = TargetDistances(targets), np.arange(len(rows))
    beyond = distances.measure_pairs(rows, neighbors[index, member_counts]).mean()
    return bool(beyond >= _MIN_ROUGHNESS * distances.overall) and distances.is_fixed(
        rows, neighbors[index, member_counts - 1], beyond
    )


def group_near_duplicates(points: Array) -> Array:
    """Return a group index for each of ``points``, which the members of a cluster share."""
    links = []
    for queries in np.array_split(np.arange(len(points)), len(points) // _QUERY_COUNT + 1):
        rows, neighbors, member_counts = _find_clusters(points, queries)
        is_member = np.arange(neighbors.shape[1]) < member_counts[:, None]
        links.append([np.repeat(rows, member_counts), neighbors[is_member]])
    left, right = np.concatenate(links, axis=1)
    return merge_groups(np.arange(len(points)), left, right)


def _find_clusters(points: Array, queries: Array) -> _Clusters:
    """Return the ``queries`` whose nearest neighbors are followed by a gap in distance."""
    norms = np.square(points).sum(axis=1)
    squared = norms[queries, None] + norms - 2 * points[queries] @ points.T
    squared[np.arange(len(queries)), queries] = np.inf
    count = min(_MAX_CLUSTER_SIZE, len(points) // 4)
    nearest = np.argpartition(squared, count, axis=1)[:, :count]
    order = np.argsort(np.take_along_axis(squared, nearest, axis=1), axis=1)
    neighbors = np.take_along_axis(nearest, order, axis=1)
    squared = np.take_along_axis(squared, neighbors, axis=1)
    # Exact duplicates are judged elsewhere, so the gap after them does not count.
    inner = np.where(squared > _ROUNDING_ERROR * np.median(norms), squared, np.inf)[:, :-1]
    gaps = squared[:, 1:] / inner
    has_gap = gaps.max(axis=1) >= _MIN_GAP**2
    return _Clusters(queries[has_gap], neighbors[has_gap], gaps[has_gap].argmax(axis=1) + 1)
