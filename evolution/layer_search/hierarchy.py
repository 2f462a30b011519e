"""The three-level space of Liu et al. (2017, arXiv:1711.00436)."""

from collections.abc import Mapping
from itertools import combinations

from evolution.core.validation import check_int
from evolution.encoding.edge import Edge
from evolution.encoding.fixed_edge import FixedEdge
from evolution.encoding.one_of import OneOf
from evolution.encoding.shared import Shared
from evolution.layers import (
    Absent,
    AveragePool,
    Conv,
    DepthwiseConv,
    Identity,
    MaxPool,
    PointwiseConv,
    SeparableConv,
)

_MOTIFS = 6


def three_level_space(filters: int = 16, stages: int = 3) -> Edge:
    """Return a space in which six motifs of four vertices make one cell of five vertices.

    Any pair of vertices may be joined. The cell is used once in each stage, and a separable
    convolution between stages halves the extent and doubles the width. Branches are added, where
    the paper concatenates them and then convolves back to the same width.

    Args:
        filters: The channel count of the first stage.
        stages: The number of stages, each with one use of the cell.

    Returns:
        The search space.

    Raises:
        ValueError: If ``filters`` or ``stages`` is less than 1.
    """
    check_int("filters", filters, low=1)
    check_int("stages", stages, low=1)
    layers: dict[str, Edge] = {
        "identity": Identity(),
        "pointwise": PointwiseConv(),
        "depthwise": DepthwiseConv(),
        "separable": SeparableConv(),
        "max": MaxPool(3, strides=1, padding="same"),
        "average": AveragePool(3, strides=1, padding="same"),
    }
    names = [f"motif{number}" for number in range(1, _MOTIFS + 1)]
    motifs = {name: Shared(_build_graph(4, layers, name)) for name in names}
    cell = Shared(_build_graph(5, motifs, "cell"))
    edges: list[Edge] = [Conv(filters)]
    for stage in range(1, stages + 1):
        last = stage == stages
        edges += [cell, SeparableConv(filters * 2 ** (stage - last), strides=1 if last else 2)]
    return FixedEdge.chain(*edges)


def _build_graph(vertices: int, options: Mapping[str, Edge], name: str) -> Edge:
    """Return a complete DAG that begins as a chain of the first of ``options``."""
    options, first = {**options, "none": Absent()}, next(iter(options))
    links = [
        (a, b, OneOf(options, start=first if b == a + 1 else "none", name=f"{a}-{b}"))
        for a, b in combinations(range(vertices), 2)
    ]
    return FixedEdge(links, name=name)
