"""The base class of all genomes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

Vertex = int | str
Path = tuple[int, ...]


@dataclass(frozen=True)
class Edge:
    """A function from one tensor to one tensor. Edges are immutable: an edit returns a new one.

    Args:
        name: The label of the edge in ``choices``, TensorBoard and plots.

    Attributes:
        end_vertex: The vertex at which the edge ends in its graph, or ``None`` if it is in none.
    """

    name: str | None = field(default=None, kw_only=True)
    end_vertex: Vertex | None = field(default=None, init=False, compare=False, repr=False)

    @property
    def label(self) -> str:
        """``name``, or the class name if there is none."""
        return self.name or type(self).__name__

    @property
    def parts(self) -> dict[int, Edge]:
        """The active child edges, by placement id."""
        return {}

    @property
    def choices(self) -> dict[str, str]:
        """The selected option of each ``OneOf``, keyed by the path of named edges.

        A repeated path gets a numeric suffix: ``"down"``, ``"down_2"``.
        """
        choices: dict[str, str] = {}
        self._collect_choices((), choices, set())
        return choices

    def with_part(self, placement: int, edge: Edge) -> Self:
        """Replace a child edge while keeping its id, so that it still inherits weights.

        Args:
            placement: A key of ``parts``.
            edge: The new child.

        Returns:
            The changed copy.

        Raises:
            KeyError: If this edge has no children.
        """
        raise KeyError(placement)

    def map_edges(self, function: Callable[[Edge], Edge]) -> Self:
        """Return a copy with ``function`` applied to every child edge, active or not."""
        return self

    def walk_edges(self, path: Path = ()) -> Iterator[tuple[Path, Edge]]:
        """Traverse this edge and its active descendants in preorder.

        Args:
            path: A prefix for the yielded paths.

        Yields:
            Each edge's path of placement ids, and the edge.
        """
        yield path, self
        for placement, part in self.parts.items():
            yield from part.walk_edges((*path, placement))

    def get_descendant(self, path: Path) -> Edge:
        """Return the edge at ``path``, a sequence of placement ids."""
        return self.parts[path[0]].get_descendant(path[1:]) if path else self

    def copy_with(self, **changes: Any) -> Self:
        """Return a shallow copy with the fields in ``changes`` replaced, without validation."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **changes)
        return copy

    def __str__(self) -> str:
        """Return an outline with one line per active edge."""
        return "\n".join(map(str, self.parts.values())) or self.label

    def _collect_choices(
        self, names: tuple[str, ...], choices: dict[str, str], visited_motifs: set[int]
    ) -> None:
        names = (*names, self.name) if self.name else names
        for part in self.parts.values():
            part._collect_choices(names, choices, visited_motifs)


def check_edge(name: str, value: object) -> Edge:
    """Return ``value`` if it is an edge, or raise a ``TypeError`` about the argument ``name``."""
    if isinstance(value, Edge):
        return value
    hint = ""
    if isinstance(value, type) and issubclass(value, Edge):
        hint = f" Call it: {value.__name__}()."
    elif hasattr(value, "get_config"):
        hint = " Wrap a Keras layer: layers.Keras(layer)."
    elif isinstance(value, list | tuple):
        hint = " Join edges with FixedEdge.chain(a, b, ...)."
    raise TypeError(f"{name} must be an edge, such as layers.Conv(), got {value!r}.{hint}")
