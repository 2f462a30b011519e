"""Converts a call graph to a genome: primitives where possible, otherwise opaque Keras layers."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from evolution import layers as L
from evolution.data.inputs import Array
from evolution.encoding.edge import Edge
from evolution.encoding.fixed_edge import FixedEdge
from evolution.encoding.genes import Choice, FloatRange
from evolution.encoding.leaf import WIDTHS, Leaf
from evolution.encoding.mutable_edge import MutableEdge
from evolution.encoding.one_of import OneOf
from evolution.layers.basic import MATCH, Block
from evolution.model_import.graph import Node, Port, extract_layer
from evolution.model_import.primitives import convert_layers
from evolution.plan.plan import Shape
from evolution.train.keras_loader import keras

_BLOCK_SUFFIXES = L.Activation, L.BatchNormalization, L.Dropout, L.Keras


class GenomeConverter:
    """Converts call graphs. ``weights`` holds the weights of each created edge, by edge name."""

    def __init__(self) -> None:
        self.weights: dict[str, list[Array]] = {}

    def convert_graph(self, start: Node, end: Node) -> Edge:
        """Convert the graph from ``start`` to ``end``, with a mutable cell after each block."""
        edges: list[Edge] = []
        cells, needs_cell = itertools.count(1), False
        for edge, shape in self._convert_chain(start, end):
            if needs_cell and not isinstance(edge, _BLOCK_SUFFIXES):
                edges.append(_create_cell(next(cells), shape))
            needs_cell = _has_blocks(edge) or (needs_cell and isinstance(edge, _BLOCK_SUFFIXES))
            edges.append(_make_optional(edge))
        return FixedEdge.chain(*edges, _create_cell(next(cells), end.shape))

    def _convert_chain(self, start: Node, end: Node) -> Iterator[tuple[Edge, Shape]]:
        """Yield the chain of edges from ``start`` to ``end``, each with its input shape."""
        dominators = [end]
        while dominators[0] is not start:
            assert dominators[0].dominator
            dominators.insert(0, dominators[0].dominator)
        operations: list[Any] = [
            node.operation if node.args == (Port(before),) and not node.kwargs else None
            for before, node in itertools.pairwise(dominators)
        ]
        while operations:
            before, node, layer_count = dominators[0], dominators[1], 1
            if converted := convert_layers(operations, len(before.shape)):
                edge, layer_count = (
                    self._register_edge(
                        converted.edge, operations[0].name, list(converted.weights)
                    ),
                    converted.layer_count,
                )
            else:
                edge = self._convert_branches(before, node) or self._wrap_subgraph(before, node)
            yield edge, before.shape
            dominators, operations = dominators[layer_count:], operations[layer_count:]

    def _convert_branches(self, start: Node, end: Node) -> Edge | None:
        """Convert independent branches that merge at ``end``, if any contains a mutable block."""
        layer, branch_ends = end.operation, end.inputs
        is_sum = (
            _is_addition(layer)
            and len(branch_ends) > 1
            and all(port.shape == end.shape for port in end.ports)
        )
        is_concatenation = type(layer) is keras.layers.Concatenate and layer.axis in (
            -1,
            len(end.shape),
        )
        if not (is_sum or is_concatenation) or any(
            len(branch_end.shapes) > 1 for branch_end in branch_ends
        ):
            return None
        groups = _group_dependent_branches(start, branch_ends)
        if len(groups) == 1 or (is_concatenation and len(groups) < len(branch_ends)):
            return None
        branch_ends = [
            Node(layer, ([*map(Port, group)],), {}, end.shapes) if group[1:] else group[0]
            for group in groups
        ]
        chains = [
            [edge for edge, _ in self._convert_chain(start, branch_end)]
            for branch_end in branch_ends
        ]
        branches: list[Edge] = [
            FixedEdge.chain(*edges) if edges else L.Identity() for edges in chains
        ]
        if not any(map(_has_blocks, branches)):
            return None
        if is_concatenation:
            return FixedEdge.parallel(*branches, merge="concatenate")
        # The first branch sets the width of a sum. A skip connection goes first.
        first, *rest = sorted(
            branches, key=lambda edge: bool(_match_output_width(edge, end.shape[-1]))
        )
        return FixedEdge.parallel(
            first, *(_match_output_width(edge, end.shape[-1]) or edge for edge in rest)
        )

    def _wrap_subgraph(self, start: Node, end: Node) -> Edge:
        """Wrap the subgraph from ``start`` to ``end`` in one ``Keras`` edge."""
        layer = extract_layer(start, end)
        return self._register_edge(L.Keras.from_layer(layer), layer.name, layer.get_weights())

    def _register_edge(self, edge: Edge, base_name: str, weights: list[Array]) -> Edge:
        """Give ``edge`` a unique name based on ``base_name``, and record its ``weights``."""
        names = (
            f"{base_name}_{number}" if number > 1 else base_name for number in itertools.count(1)
        )
        name = next(name for name in names if name not in self.weights)
        self.weights[name] = weights
        return edge.copy_with(name=name)


def _is_addition(operation: Any) -> bool:
    """Return whether ``operation`` is Keras's ``Add`` layer or the operation of ``a + b``."""
    return type(operation).__name__ == "Add" and type(operation).__module__.startswith("keras.")


def _group_dependent_branches(start: Node, branch_ends: list[Node]) -> list[list[Node]]:
    """Group ``branch_ends`` so that no two groups share an ancestor after ``start``."""
    groups: list[tuple[list[Node], set[Node]]] = []
    for branch_end in branch_ends:
        members, ancestors = [branch_end], set(branch_end.list_nodes_after(start))
        for group in [group for group in groups if group[1] & ancestors]:
            groups.remove(group)
            members, ancestors = group[0] + members, group[1] | ancestors
        groups.append((members, ancestors))
    return [members for members, _ in groups]


def _has_blocks(edge: Edge) -> bool:
    return any(isinstance(part, Block) for _, part in edge.walk_edges())


def _match_output_width(edge: Edge, width: int) -> Edge | None:
    """Return ``edge`` with its output ``width`` set to ``"match"``, or ``None`` if it sets none."""
    if isinstance(edge, Block):
        names = [name for name in WIDTHS if edge.values.get(name) == width]
        changes: dict[str, Any] = dict.fromkeys(names, MATCH)
        return replace(edge, **changes) if names else None
    if not isinstance(edge, FixedEdge) or edge.merge != "add":
        return None
    is_chain = len(edge.vertices_topo_order) > 2
    for link in reversed(edge.links) if is_chain else edge.links[:1]:
        if changed := _match_output_width(link.edge, width):
            return edge.with_part(link.id, changed)
    return None


def _make_optional(edge: Edge) -> Edge:
    """If ``edge`` is a residual block, make it optional: its skip connection may replace it."""
    is_sum = isinstance(edge, FixedEdge) and edge.merge == "add"
    if is_sum and isinstance(next(iter(edge.parts.values())), L.Identity):
        return OneOf({"kept": edge, "skipped": L.Identity()}, name="block")
    return edge


def _create_cell(number: int, shape: Shape) -> Edge:
    """Create an empty mutable cell for inputs of ``shape``. Its edges keep the channel count."""
    allowed: list[Leaf] = [L.Dense(), L.Dropout(FloatRange(0, 0.5))]
    if len(shape) > 1:
        allowed = [L.Conv(kernel_size=Choice(3, 1))]
    return MutableEdge([L.Identity(), *allowed], max_vertices=4, name=f"cell{number}")
