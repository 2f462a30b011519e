"""Brute-force nearest-neighbor search, which outperforms a k-d tree in high dimensions."""

from evolution.neat.kernels.genes import Floats
from evolution.neat.kernels.jit import helper, kernel


@kernel
def scan_neighbors(
    points: Floats, others: Floats, squared_distances: Floats, nearest: Floats
) -> None:
    """Store each point's smallest squared distances to ``others`` in ``nearest``, ascending.

    ``points`` is (length, size) and ``others`` is (count, length). ``nearest`` (neighbors, size)
    must be initialized to infinity. ``squared_distances`` (size,) is scratch space.
    """
    for row in range(len(others) - 1, -1, -1):  # Newest first: they are usually the nearest.
        _compute_squared_distances(points, others[row], squared_distances)
        for point in range(len(squared_distances)):
            if squared_distances[point] < nearest[-1, point]:
                index = len(nearest) - 1
                while index > 0 and nearest[index - 1, point] > squared_distances[point]:
                    nearest[index, point] = nearest[index - 1, point]
                    index -= 1
                nearest[index, point] = squared_distances[point]


@helper
def _compute_squared_distances(points: Floats, other: Floats, squared_distances: Floats) -> None:
    unrolled_length = len(other) // 4 * 4
    for point in range(len(squared_distances)):
        squared_distances[point] = 0.0
    for axis in range(0, unrolled_length, 4):  # Unrolled, since memory access dominates the cost.
        a, b, c, d = other[axis], other[axis + 1], other[axis + 2], other[axis + 3]
        w, x, y, z = points[axis], points[axis + 1], points[axis + 2], points[axis + 3]
        for n in range(len(squared_distances)):
            squared_distances[n] += (
                (w[n] - a) ** 2 + (x[n] - b) ** 2 + (y[n] - c) ** 2 + (z[n] - d) ** 2
            )
    for axis in range(unrolled_length, len(other)):
        a, w = other[axis], points[axis]
        for n in range(len(squared_distances)):
            squared_distances[n] += (w[n] - a) ** 2
