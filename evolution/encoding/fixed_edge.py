"""A graph whose topology is not mutated."""

from dataclasses import dataclass
from typing import Self

from evolution.encoding.complex_edge import ComplexEdge, Merge
from evolution.encoding.edge import Edge


@dataclass(frozen=True, init=False)
class FixedEdge(ComplexEdge):
    """A graph with a fixed topology. The edges in it may still mutate.

    It takes the arguments of ``ComplexEdge``.

    Example:
        >>> from evolution import layers
        >>> residual = FixedEdge.parallel(layers.Identity(), layers.Conv())
        >>> len(FixedEdge.chain(layers.Conv(16), residual).links)
        2
    """

    @classmethod
    def chain(cls, *edges: Edge, name: str | None = None) -> Self:
        """Connect edges in series.

        Args:
            *edges: The edges, from the input to the output.
            name: The label of the graph.

        Returns:
            The graph.

        Raises:
            GraphError: If ``edges`` is empty.
        """
        return cls(cls._create_chain_links(edges), name=name)

    @classmethod
    def parallel(cls, *edges: Edge, merge: Merge = "add", name: str | None = None) -> Self:
        """Connect edges in parallel. ``parallel(body, Identity())`` is a residual block.

        Args:
            *edges: The branches. The first sets the channel count of a sum.
            merge: ``"add"`` or ``"concatenate"``.
            name: The label of the graph.

        Returns:
            The graph.

        Raises:
            GraphError: If ``edges`` is empty.
        """
        return cls([("input", "output", edge) for edge in edges], merge=merge, name=name)
