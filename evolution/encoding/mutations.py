"""Mutation operators, which apply at any level of a genome's hierarchy."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from random import Random
from types import MappingProxyType
from typing import NamedTuple

from evolution.core.errors import GraphError
from evolution.encoding.edge import Edge, Path, Vertex
from evolution.encoding.leaf import WIDTHS, Leaf
from evolution.encoding.mutable_edge import MutableEdge
from evolution.encoding.one_of import OneOf
from evolution.encoding.shared import Shared, replace_at


class Change(NamedTuple):
    """The return value of a mutation operator.

    Attributes:
        edge: The edge that replaces the operator's argument.
        detail: A short description, which is recorded in the trial.
    """

    edge: Edge
    detail: str


Mutator = Callable[[Edge, Random], Change | None]
"""A mutation operator: changes the given edge, or returns ``None`` if it does not apply to it."""


@dataclass(frozen=True)
class Mutation:
    """The record of one mutation: the operator ``kind`` put ``after`` at ``path``."""

    kind: str
    path: Path
    detail: str
    after: Edge

    def create_child(self, parent: Edge) -> Edge:
        """Return the child that this mutation makes of ``parent``."""
        return replace_at(parent, self.path, self.after)

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


def get_mutation_kind(record: str) -> str:
    """Return the operator name in ``record``, the string form of a ``Mutation``."""
    return record.partition(":")[0]


def add_edge(edge: Edge, rng: Random) -> Change | None:
    """Connect two vertices of ``edge`` with a new gated edge. This is function-preserving."""
    if not isinstance(edge, MutableEdge):
        return None
    new = _sample_allowed_edge(edge, rng)
    grown = edge.add_edge(*_sample_vertex_pair(edge, rng), new, gated=True)
    return Change(grown, f"{new.label} in {edge.label}")


def add_branch(edge: Edge, rng: Random) -> Change | None:
    """Connect two vertices of ``edge`` with a gated two-edge path. This is function-preserving."""
    if not isinstance(edge, MutableEdge):
        return None
    first, second = _sample_allowed_edge(edge, rng), _sample_allowed_edge(edge, rng)
    grown = edge.add_branch(*_sample_vertex_pair(edge, rng), first, second, gated=True)
    return Change(grown, f"{first.label} and {second.label} in {edge.label}")


def remove_edge(edge: Edge, rng: Random) -> Change | None:
    """Remove a random link of ``edge``."""
    if not isinstance(edge, MutableEdge):
        return None
    link = rng.choice(edge.links)
    return Change(edge.remove_edge(link.id), f"{link.edge.label} from {edge.label}")


def replace_edge(edge: Edge, rng: Random) -> Change | None:
    """Replace a random link of ``edge`` with one of its allowed edges."""
    if not isinstance(edge, MutableEdge):
        return None
    link, new = rng.choice(edge.links), _sample_allowed_edge(edge, rng)
    if new == link.edge:
        return None
    detail = f"{link.edge.label} to {new.label} in {edge.label}"
    return Change(edge.replace_edge(link.id, new), detail)


def split_edge(edge: Edge, rng: Random) -> Change | None:
    """Insert one of the allowed edges of ``edge`` after a random link."""
    if not isinstance(edge, MutableEdge):
        return None
    link, new = rng.choice(edge.links), _sample_allowed_edge(edge, rng)
    detail = f"{new.label} after {link.edge.label} in {edge.label}"
    return Change(edge.split_edge(link.id, new), detail)


def remove_vertex(edge: Edge, rng: Random) -> Change | None:
    """Remove a random vertex of ``edge``."""
    if not isinstance(edge, MutableEdge):
        return None
    vertex = rng.choice(edge.vertices_topo_order)
    return Change(edge.remove_vertex(vertex), f"vertex {vertex} of {edge.label}")


def change_setting(edge: Edge, rng: Random) -> Change | None:
    """Set a random gene of ``edge`` to a neighboring value."""
    if not isinstance(edge, Leaf) or not (genes := edge.genes):
        return None
    name = rng.choice(list(genes))
    value = genes[name].sample_neighbor(rng)
    return None if value == genes[name].value else _set_gene(edge, name, value)


def widen(edge: Edge, rng: Random) -> Change | None:
    """Increase the channel count of ``edge``. This is function-preserving."""
    if not isinstance(edge, Leaf):
        return None
    for name, gene in edge.genes.items():
        if name in WIDTHS:
            value = gene.sample_neighbor(rng)
            if value and gene.value and value > gene.value:
                return _set_gene(edge, name, value)
    return None


def change_option(edge: Edge, rng: Random) -> Change | None:
    """Select another option of the ``OneOf`` ``edge``."""
    if not isinstance(edge, OneOf) or len(edge.labels) == 1:
        return None
    label = rng.choice([label for label in edge.labels if label != edge.chosen])
    return Change(edge.choose(label), f"{edge.label} {edge.chosen} to {label}")


WIRING = add_edge, add_branch, remove_edge, replace_edge, split_edge, remove_vertex
MUTATIONS: Mapping[Mutator, float] = MappingProxyType(
    dict.fromkeys(WIRING, 1.0) | {change_setting: 2.0, widen: 2.0, change_option: 1.0}
)
"""The built-in mutation operators, each with its sampling weight."""

_MAX_ATTEMPTS = 8


def mutate(
    genome: Edge, rng: Random, mutations: Mapping[Mutator, float] = MUTATIONS
) -> tuple[Edge, Mutation] | None:
    """Apply one random mutation to a genome.

    Args:
        genome: The parent.
        rng: The source of randomness.
        mutations: The mutation operators, each with its sampling weight.

    Returns:
        The child and the record of the mutation, or ``None`` if no operator applies.

    Raises:
        TypeError: If an operator returns neither a ``Change`` nor ``None``.

    Example:
        >>> from evolution import Choice, layers
        >>> print(mutate(layers.Conv(kernel_size=Choice(3, 5)), Random(0))[1])
        change_setting: Conv kernel_size 3 to 5
    """
    sites = list(_iterate_sites(genome, (), set()))
    weights = {mutator: weight for mutator, weight in mutations.items() if weight > 0}
    # An operator may fail by chance, so all are retried before the genome counts as immutable.
    for _ in range(_MAX_ATTEMPTS):
        rng.shuffle(sites)
        for mutator in sorted(weights, key=lambda mutator: rng.expovariate(weights[mutator])):
            for path, edge in sites:
                if change := _try_mutator(mutator, edge, rng):
                    mutation = Mutation(
                        _get_mutator_name(mutator), path, change.detail, change.edge
                    )
                    return mutation.create_child(genome), mutation
    return None


def randomize_edge(edge: Edge, rng: Random) -> Edge:
    """Resample the genes, option or topology of ``edge``, but not those of its descendants."""
    if isinstance(edge, Leaf) and (genes := edge.genes):
        return edge.with_values(**{name: gene.sample_value(rng) for name, gene in genes.items()})
    if isinstance(edge, OneOf):
        return edge.choose(rng.choice(edge.labels))
    if isinstance(edge, MutableEdge):
        for _ in range(rng.randint(0, 2 * edge.max_edges)):
            if change := _try_mutator(rng.choice(WIRING), edge, rng):
                edge = change.edge
    return edge


def _try_mutator(mutator: Mutator, edge: Edge, rng: Random) -> Change | None:
    """Call ``mutator`` on ``edge``. Return ``None`` if it would violate a graph invariant."""
    try:
        change = mutator(edge, rng)
    except GraphError:
        return None
    except Exception as error:
        error.add_note(
            f"In the mutation {_get_mutator_name(mutator)}, on {edge.label}. Its rng is a "
            "random.Random, and a layer's current values are in edge.values."
        )
        raise
    if change is not None and not (isinstance(change, Change) and isinstance(change.edge, Edge)):
        raise TypeError(
            f"The mutation {_get_mutator_name(mutator)} must return "
            f"Change(new_edge, 'description') or None, got {change!r:.80}."
        )
    return change


def _get_mutator_name(mutator: Mutator) -> str:
    return getattr(mutator, "__name__", type(mutator).__name__)


def _iterate_sites(edge: Edge, path: Path, visited_motifs: set[int]) -> Iterator[tuple[Path, Edge]]:
    """Yield the path and edge of each mutation site, visiting a shared motif only once."""
    if isinstance(edge, Shared):
        if id(edge.motif) in visited_motifs:
            return
        visited_motifs.add(id(edge.motif))
    yield path, edge
    for placement, part in edge.parts.items():
        yield from _iterate_sites(part, (*path, placement), visited_motifs)


def _sample_allowed_edge(graph: MutableEdge, rng: Random) -> Edge:
    edge = rng.choice(graph.allowed)
    return edge if isinstance(edge, MutableEdge) else randomize_edge(edge, rng)


def _sample_vertex_pair(edge: MutableEdge, rng: Random) -> tuple[Vertex, Vertex]:
    order = edge.vertices_topo_order
    first, second = sorted(rng.sample(range(len(order)), 2))
    return order[first], order[second]


def _set_gene(edge: Leaf, name: str, value: object) -> Change:
    detail = f"{edge.label} {name} {edge.values[name]} to {value}"
    return Change(edge.with_values(**{name: value}), detail)
