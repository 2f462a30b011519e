"""A graph whose topology evolves."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from evolution.core.errors import GraphError
from evolution.core.validation import check_int
from evolution.encoding.complex_edge import ComplexEdge, Link, Merge
from evolution.encoding.edge import Edge, Vertex, check_edge


@dataclass(frozen=True, init=False)
class MutableEdge(ComplexEdge):
    """A graph whose topology the search mutates.

    Args:
        allowed: The edges that mutations may insert.
        start: The initial ``(start, end, edge)`` links. By default, the shortest chain of
            ``allowed[0]`` that has ``min_vertices`` vertices.
        min_vertices: The minimum vertex count, including the input and the output.
        max_vertices: The maximum vertex count, including the input and the output.
        max_edges: The maximum edge count. Defaults to ``2 * max_vertices``.
        merge: How the edges that end at one vertex are combined: ``"add"`` or ``"concatenate"``.
        name: The label of the graph.

    Raises:
        TypeError: If ``allowed`` is not a non-empty list of edges.
        GraphError: If ``start`` is not a valid graph within the limits.

    Example:
        >>> from evolution import layers
        >>> len(MutableEdge([layers.Conv(), layers.Identity()], min_vertices=3).links)
        2
    """

    allowed: tuple[Edge, ...]
    min_vertices: int
    max_vertices: int
    max_edges: int

    def __init__(
        self,
        allowed: Sequence[Edge],
        *,
        start: Iterable[tuple[Vertex, Vertex, Edge]] | None = None,
        min_vertices: int = 2,
        max_vertices: int = 6,
        max_edges: int | None = None,
        merge: Merge = "add",
        name: str | None = None,
    ) -> None:
        if not isinstance(allowed, Sequence) or not allowed:
            raise TypeError(
                f"MutableEdge takes a list of the edges it may insert, got {allowed!r}."
            )
        min_vertices = check_int("min_vertices", min_vertices, low=2)
        max_vertices = check_int("max_vertices", max_vertices, low=min_vertices)
        max_edges = 2 * max_vertices if max_edges is None else max_edges
        self.__dict__.update(
            allowed=tuple(check_edge("Each allowed edge", edge) for edge in allowed),
            min_vertices=min_vertices,
            max_vertices=max_vertices,
            max_edges=check_int("max_edges", max_edges, low=min_vertices - 1),
        )
        if start is None:
            start = self._create_chain_links([allowed[0]] * (min_vertices - 1))
        super().__init__(start, merge=merge, name=name)

    def map_edges(self, function: Callable[[Edge], Edge]) -> Self:
        return super().map_edges(function).copy_with(allowed=tuple(map(function, self.allowed)))

    def with_links(self, links: Iterable[Link]) -> Self:
        edge = super().with_links(links)
        vertex_count = len(edge.vertices_topo_order)
        if not self.min_vertices <= vertex_count <= self.max_vertices:
            raise GraphError(
                f"{self.label} must have {self.min_vertices} to {self.max_vertices} vertices, "
                f"and would have {vertex_count}."
            )
        if len(edge.links) > self.max_edges:
            raise GraphError(
                f"{self.label} may have {self.max_edges} edges, and would have {len(edge.links)}."
            )
        return edge
