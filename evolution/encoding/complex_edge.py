"""An edge that holds a graph of other edges (Liu et al. 2017, arXiv:1711.00436)."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from evolution.core.errors import GraphError
from evolution.core.validation import check_choice
from evolution.encoding.edge import Edge, Vertex, check_edge

if TYPE_CHECKING:
    import networkx as nx

Merge = Literal["add", "concatenate"]


class Link(NamedTuple):
    """An edge in a graph. A ``gated`` link was added as a branch, and initially has no effect."""

    id: int
    start: Vertex
    end: Vertex
    edge: Edge
    gated: bool = False


@dataclass(frozen=True, init=False)
class ComplexEdge(Edge):
    """A directed acyclic multigraph of edges, with one input vertex and one output vertex.

    Args:
        links: ``(start, end, edge)`` tuples, in which vertices are strings or integers.
        merge: How the edges that end at one vertex are combined: ``"add"`` or ``"concatenate"``.
        name: The label of the graph.

    Raises:
        GraphError: If ``links`` is empty, has a cycle, or has a vertex that is on no path from the
            input to the output.

    Example:
        >>> from evolution import layers
        >>> graph = ComplexEdge([("a", "b", layers.Conv()), ("b", "c", layers.MaxPool())])
        >>> graph.vertices_topo_order
        ('a', 'b', 'c')
    """

    links: tuple[Link, ...]
    merge: Merge
    input_vertex: Vertex
    output_vertex: Vertex
    next_id: int = field(repr=False)
    vertices_topo_order: tuple[Vertex, ...] = field(compare=False, repr=False)

    def __init__(
        self,
        links: Iterable[tuple[Vertex, Vertex, Edge]],
        *,
        merge: Merge = "add",
        name: str | None = None,
    ) -> None:
        check_choice("merge", merge, ("add", "concatenate"))
        placed = [Link(index, *_check_link(link)) for index, link in enumerate(links)]
        if not placed:
            raise GraphError(f"{type(self).__name__} needs at least one edge.")
        starts, ends = [link.start for link in placed], [link.end for link in placed]
        inner = set(starts) & set(ends)
        self.__dict__.update(
            name=name,
            merge=merge,
            input_vertex=next((v for v in starts if v not in inner), starts[0]),
            output_vertex=next((v for v in ends if v not in inner), ends[-1]),
            next_id=0,
        )
        self.__dict__.update(self.with_links(placed).__dict__)

    def __str__(self) -> str:
        order = self.vertices_topo_order.index
        links = sorted(self.links, key=lambda link: order(link.end))
        lines = (f"{link.start} -> {link.end}: {link.edge}" for link in links)
        return f"{self.label}\n" + textwrap.indent("\n".join(lines), "  ")

    @property
    def graph(self) -> "nx.MultiDiGraph[Vertex]":
        """A networkx copy of this level, with placement ids as keys and an ``"edge"`` attribute."""
        import networkx as nx

        graph: nx.MultiDiGraph[Vertex] = nx.MultiDiGraph()
        for link in self.links:
            graph.add_edge(link.start, link.end, key=link.id, edge=link.edge)
        return graph

    @property
    def parts(self) -> dict[int, Edge]:
        return {link.id: link.edge for link in self.links}

    def with_part(self, placement: int, edge: Edge) -> Self:
        return self._replace_link(placement, self.get_link(placement)._replace(edge=edge))

    def map_edges(self, function: Callable[[Edge], Edge]) -> Self:
        return self.with_links(link._replace(edge=function(link.edge)) for link in self.links)

    def get_link(self, placement: int) -> Link:
        """Return the link with the id ``placement``, or raise ``GraphError``."""
        for link in self.links:
            if link.id == placement:
                return link
        raise GraphError(f"{self.label} has no edge with the id {placement!r}.")

    def add_edge(self, start: Vertex, end: Vertex, edge: Edge, *, gated: bool = False) -> Self:
        """Connect two existing vertices.

        Args:
            start: The vertex that ``edge`` reads.
            end: The vertex that ``edge`` writes.
            edge: The edge to add.
            gated: Whether its output is multiplied by a trainable factor that is initially 0.

        Returns:
            The changed copy.

        Raises:
            GraphError: If the result would have a cycle or exceed a size limit.
        """
        return self.with_links([*self.links, Link(self.next_id, start, end, edge, gated)])

    def add_branch(
        self, start: Vertex, end: Vertex, first: Edge, second: Edge, *, gated: bool = False
    ) -> Self:
        """Connect two existing vertices through a new one.

        Args:
            start: The vertex that the branch reads.
            end: The vertex that the branch writes.
            first: The edge from ``start`` to the new vertex.
            second: The edge from the new vertex to ``end``.
            gated: Whether its output is multiplied by a trainable factor that is initially 0.

        Returns:
            The changed copy.

        Raises:
            GraphError: If the result would have a cycle or exceed a size limit.
        """
        new = self.next_id
        branch = Link(new, start, new, first), Link(new + 1, new, end, second, gated)
        return self.with_links([*self.links, *branch])

    def remove_edge(self, placement: int) -> Self:
        """Remove an edge.

        Args:
            placement: The id of the edge.

        Returns:
            The changed copy.

        Raises:
            GraphError: If the id is unknown, or a vertex would be disconnected.
        """
        return self._replace_link(self.get_link(placement).id)

    def replace_edge(self, placement: int, edge: Edge) -> Self:
        """Replace an edge with one that has a new id, and therefore new weights.

        Args:
            placement: The id of the edge to remove.
            edge: The replacement.

        Returns:
            The changed copy.

        Raises:
            GraphError: If the id is unknown.
        """
        return self._replace_link(
            placement, self.get_link(placement)._replace(id=self.next_id, edge=edge)
        )

    def split_edge(self, placement: int, edge: Edge) -> Self:
        """Insert a new vertex and edge after an existing edge.

        Args:
            placement: The id of the existing edge.
            edge: The edge to insert.

        Returns:
            The changed copy.

        Raises:
            GraphError: If the id is unknown, or the result would exceed a size limit.
        """
        old, new = self.get_link(placement), self.next_id
        first = old._replace(end=new, gated=False)
        return self._replace_link(placement, first, Link(new, new, old.end, edge, old.gated))

    def remove_vertex(self, vertex: Vertex) -> Self:
        """Merge a vertex into its last predecessor, and remove the edges between the two.

        Args:
            vertex: Any vertex except the input and the output.

        Returns:
            The changed copy.

        Raises:
            GraphError: If ``vertex`` is not an inner vertex, or too few vertices would remain.
        """
        if vertex not in self.vertices_topo_order[1:-1]:
            raise GraphError(f"{vertex!r} is not an inner vertex of {self.label}.")
        predecessors = [link.start for link in self.links if link.end == vertex]
        target = max(predecessors, key=self.vertices_topo_order.index)
        moved = {vertex: target}
        return self.with_links(
            link._replace(
                start=moved.get(link.start, link.start), end=moved.get(link.end, link.end)
            )
            for link in self.links
            if (link.start, link.end) != (target, vertex)
        )

    def with_links(self, links: Iterable[Link]) -> Self:
        """Return a copy with ``links``. Every edit calls this method, which checks invariants."""
        placed = tuple(
            link
            if check_edge("A graph's part", link.edge).end_vertex == link.end
            else link._replace(edge=link.edge.copy_with(end_vertex=link.end))
            for link in links
        )
        if len({link.id for link in placed}) < len(placed):
            raise GraphError(f"Two edges of {self.label} have the same id.")
        arcs = tuple((link.start, link.end) for link in placed)
        order = _sort_vertices(arcs, self.input_vertex, self.output_vertex)
        used_ids = [link.id for link in placed] + [v for v in order if isinstance(v, int)]
        next_id = max(self.next_id, max(used_ids) + 1)
        return self.copy_with(links=placed, vertices_topo_order=order, next_id=next_id)

    @staticmethod
    def _create_chain_links(edges: Sequence[Edge]) -> list[tuple[Vertex, Vertex, Edge]]:
        vertices: list[Vertex] = ["input", *range(1, len(edges)), "output"]
        return [(vertices[i], vertices[i + 1], edge) for i, edge in enumerate(edges)]

    def _replace_link(self, placement: int, *new: Link) -> Self:
        # Order matters: the first edge that ends at a vertex sets its channel count.
        index = [link.id for link in self.links].index(placement)
        return self.with_links([*self.links[:index], *new, *self.links[index + 1 :]])


def _check_link(link: tuple[Vertex, Vertex, Edge]) -> tuple[Vertex, Vertex, Edge]:
    match link:
        case (int() | str(), int() | str(), _):
            return link
    raise TypeError(
        f"Each link must be (start, end, edge) with strings or integers as vertices, got {link!r}. "
        "For edges in series, use FixedEdge.chain(a, b, ...)."
    )


@lru_cache(maxsize=4096)
def _sort_vertices(
    arcs: tuple[tuple[Vertex, Vertex], ...], source: Vertex, sink: Vertex
) -> tuple[Vertex, ...]:
    """Sort the vertices of ``arcs``; raise unless all are on paths from ``source`` to ``sink``."""
    import networkx as nx  # A module-level import would double Evolution's import time.

    graph: nx.MultiDiGraph[Vertex] = nx.MultiDiGraph()
    graph.add_nodes_from([source, sink])
    graph.add_edges_from(arcs)
    try:
        order = tuple(nx.topological_sort(graph))
    except nx.NetworkXUnfeasible:
        cycle = " -> ".join(repr(arc[0]) for arc in nx.find_cycle(graph))
        raise GraphError(f"The edges form a cycle: {cycle} and back.") from None
    # With no cycle, one source and one sink put every vertex on a path between them.
    for vertex in order:
        if vertex != source and not graph.pred[vertex]:
            raise GraphError(f"Vertex {vertex!r} is not reachable from the input, {source!r}.")
        if vertex != sink and not graph.succ[vertex]:
            raise GraphError(f"Vertex {vertex!r} does not reach the output, {sink!r}.")
    return order
