"""Lowering: the pass from a genome and an input shape to a Plan."""

from collections import defaultdict
from collections.abc import Sequence

from evolution.core.validation import check_int
from evolution.encoding.complex_edge import ComplexEdge, Link
from evolution.encoding.edge import Edge, Vertex, check_edge
from evolution.encoding.leaf import Leaf
from evolution.plan.builder import STEM, Absent, Builder, Primitive, ScaledTokenIdsError, Tensor
from evolution.plan.merging import Branch, merge_branches
from evolution.plan.plan import Plan

_CUSTOM_ROLE_PREFIX = "own."


def lower(
    genome: Edge,
    input_shape: Sequence[int],
    *,
    stem: Primitive | None = None,
    head: Primitive | None = None,
) -> Plan:
    """Lower a genome to a flat list of Keras layers, with their shapes and costs.

    Args:
        genome: Any edge.
        input_shape: The shape of one sample, with channels last.
        stem: A primitive that scales the input. Omitted if ``genome`` reads token ids.
        head: A primitive to append after ``genome``.

    Returns:
        The Plan.

    Raises:
        ShapeError: If a layer does not accept the shape of its input.

    Example:
        >>> from evolution import layers
        >>> lower(layers.Dense(4), (3,)).param_count
        16
    """
    shape = tuple(check_int("Each axis of input_shape", size, low=1) for size in input_shape)
    body_name = check_edge("genome", genome).name or "body"
    input_builder = Builder([], "input", ("input",))
    x, steps = input_builder.add("input", "InputLayer", shape=shape), input_builder.steps
    if stem:
        x = _lower_edge(Builder(steps, STEM, (STEM,)), stem, x)
    try:
        x = _lower_edge(Builder(steps, "", (body_name,)), genome, x)
    except ScaledTokenIdsError:
        return lower(genome, shape, head=head)
    if head:
        _lower_edge(Builder(steps, "head", ("head",)), head, x)
    return Plan(tuple(steps))


def lower_part(net: Builder, placement: int, edge: Edge, x: Tensor) -> Tensor:
    """Lower ``edge``, the part with the id ``placement`` of the edge that ``net`` builds."""
    return _lower_edge(_create_part_builder(net, placement, edge), edge, x)


def _create_part_builder(net: Builder, placement: int, edge: Edge) -> Builder:
    return net._replace(
        placement=f"{net.placement}/{net.prefix}{placement}",
        path=(*net.path, f"{_get_display_name(edge)}_{placement}"),
        primitive="",
        prefix="",
    )


def _lower_edge(net: Builder, edge: Edge, x: Tensor) -> Tensor:
    if isinstance(edge, Primitive):
        net = net._replace(primitive=edge.kind)
        is_built_in = edge.lower.__module__.startswith("evolution.")
        return edge.lower(net, x) if is_built_in else _lower_custom_primitive(net, edge, x)
    if isinstance(edge, ComplexEdge):
        return _lower_graph(net, edge, x)
    if isinstance(edge, Leaf):
        raise TypeError(f"This program does not define the primitive {edge.kind!r}.")
    ((placement, part),) = edge.parts.items()  # OneOf and Shared lower to the edge that they hold.
    return _lower_edge(net._replace(placement=f"{net.placement}/{placement}"), part, x)


def _lower_custom_primitive(net: Builder, primitive: Primitive, x: Tensor) -> Tensor:
    first_index = len(net.steps)
    # The prefix separates its roles from those that the trainer interprets.
    output: object = primitive.lower(net._replace(prefix=_CUSTOM_ROLE_PREFIX), x)
    if not isinstance(output, Tensor):
        raise TypeError(
            f"{primitive.kind}.lower must return its last layer's output, got {output!r}."
        )
    roles = [step.role for step in net.steps[first_index:] if step.placement == net.placement]
    if duplicates := [role for role in roles if roles.count(role) > 1]:
        name = duplicates[0].removeprefix(_CUSTOM_ROLE_PREFIX)
        raise ValueError(
            f"{primitive.kind} has two layers called {name!r}, whose weight keys would collide. "
            "Give each a unique name in net.use or net.add."
        )
    return output


def _lower_graph(net: Builder, graph: ComplexEdge, x: Tensor) -> Tensor:
    incoming: defaultdict[Vertex, list[Link]] = defaultdict(list)
    for link in _find_live_links(graph):
        incoming[link.end].append(link)
    if not incoming:
        return Absent().lower(net, x)
    tensors = {graph.input_vertex: x}
    for vertex in filter(incoming.__contains__, graph.vertices_topo_order):
        branches: list[Branch] = []
        for link in incoming[vertex]:
            builder = _create_part_builder(net, link.id, link.edge)
            if branches and graph.merge == "add":
                builder = builder._replace(first_branch=branches[0].x)
            output = _lower_edge(builder, link.edge, tensors[link.start])
            branches.append(Branch(builder, output, link.gated))
        tensors[vertex] = merge_branches(net, f"merge_{vertex!r}", branches, graph.merge)
    return tensors[graph.output_vertex]


def _find_live_links(graph: ComplexEdge) -> Sequence[Link]:
    """Return the links of ``graph`` on an input-to-output path that has no absent edge."""
    links = [link for link in graph.links if not _is_absent(link.edge)]
    if len(links) == len(graph.links):
        return links
    reachable, required = {graph.input_vertex}, {graph.output_vertex}
    ordered = sorted(links, key=lambda link: graph.vertices_topo_order.index(link.start))
    for link in ordered:
        if link.start in reachable:
            reachable.add(link.end)
    for link in reversed(ordered):
        if link.end in required:
            required.add(link.start)
    return [link for link in links if link.start in reachable and link.end in required]


def _is_absent(edge: Edge) -> bool:
    if isinstance(edge, ComplexEdge):
        return not _find_live_links(edge)
    return isinstance(edge, Absent) or any(map(_is_absent, edge.parts.values()))


def _get_display_name(edge: Edge) -> str:
    if edge.name or isinstance(edge, Leaf | ComplexEdge):
        return edge.label
    return _get_display_name(*edge.parts.values())
