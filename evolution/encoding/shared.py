"""Motifs that are shared between placements, and edits that keep them shared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from evolution.encoding.edge import Edge, Path, check_edge


@dataclass(frozen=True)
class Shared(Edge):
    """An edge whose placements all mutate together. Each placement has its own weights.

    Args:
        motif: The edge to share.
        name: The label of the edge.

    Example:
        >>> from evolution import FixedEdge, layers
        >>> cell = Shared(layers.Conv())
        >>> first, second = FixedEdge.chain(cell, cell).parts.values()
        >>> first.motif is second.motif
        True
    """

    motif: Edge

    def __post_init__(self) -> None:
        # Placements are linked by object identity, so each Shared() needs a distinct copy.
        self.__dict__["motif"] = check_edge("Shared's motif", self.motif).copy_with()

    @property
    def parts(self) -> dict[int, Edge]:
        return {0: self.motif}

    def with_part(self, placement: int, edge: Edge) -> Self:
        return self.copy_with(motif=edge)

    def map_edges(self, function: Callable[[Edge], Edge]) -> Self:
        return self.copy_with(motif=function(self.motif))

    def _collect_choices(
        self, names: tuple[str, ...], choices: dict[str, str], visited_motifs: set[int]
    ) -> None:
        if id(self.motif) not in visited_motifs:
            visited_motifs.add(id(self.motif))
            super()._collect_choices(names, choices, visited_motifs)


def transform_genome(genome: Edge, function: Callable[[Edge], Edge]) -> Edge:
    """Apply ``function`` to every edge of ``genome`` in postorder, once per shared motif."""
    return _rebuild_genome(genome, function, {})


def replace_at(genome: Edge, path: Path, new: Edge) -> Edge:
    """Return ``genome`` with ``new`` at ``path``, in every placement of an enclosing motif."""
    for depth in reversed(range(len(path))):
        container = genome.get_descendant(path[:depth])
        if isinstance(container, Shared):
            return _rebuild_genome(
                genome, lambda edge: edge, {id(container.motif): new.copy_with()}
            )
        new = container.with_part(path[depth], new)
    return new


def _rebuild_genome(
    genome: Edge, function: Callable[[Edge], Edge], motifs: dict[int, Edge]
) -> Edge:
    """Implement ``transform``. ``motifs`` maps the ``id`` of a motif to its replacement."""

    def visit_edge(edge: Edge) -> Edge:
        if not isinstance(edge, Shared):
            return function(edge.map_edges(visit_edge))
        if id(edge.motif) not in motifs:
            motifs[id(edge.motif)] = visit_edge(edge.motif).copy_with()
        return edge.with_part(0, motifs[id(edge.motif)])

    return visit_edge(genome)
