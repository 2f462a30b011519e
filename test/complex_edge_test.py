import copy
import pickle

import networkx as nx
import pytest
from genomes import apply_mutations, create_hierarchy
from hypothesis import given, settings
from hypothesis import strategies as st

import evolution as ev
from evolution import layers as L


def create_diamond_graph():
    return ev.ComplexEdge(
        [
            ("a", "b", L.Conv()),
            ("a", "c", L.MaxPool()),
            ("b", "d", L.Dense()),
            ("c", "d", L.Identity()),
        ]
    )


def assert_invariants(edge):
    graph, order = edge.graph, edge.vertices_topo_order
    assert nx.is_directed_acyclic_graph(graph)
    assert None not in (edge.input_vertex, edge.output_vertex)
    assert nx.descendants(graph, edge.input_vertex) == set(graph) - {edge.input_vertex}
    assert nx.ancestors(graph, edge.output_vertex) == set(graph) - {edge.output_vertex}
    assert sorted(order, key=repr) == sorted(graph, key=repr)
    for start, end, placed in graph.edges(data="edge"):
        assert order.index(start) < order.index(end)
        assert placed.end_vertex == end


@settings(max_examples=10)
@given(st.integers(0, 10_000))
def test_repeated_mutations_preserve_invariants_at_every_level(seed):
    genome = create_hierarchy()
    for step in range(40):
        genome = apply_mutations(genome, seed + step, 5)
        for _, edge in genome.walk_edges():
            if isinstance(edge, ev.ComplexEdge):
                assert_invariants(edge)


@settings(max_examples=10)
@given(st.integers(0, 10_000))
@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g)), lambda g: ev.from_json(ev.to_json(g))],
    ids=["deepcopy", "pickle", "json"],
)
def test_a_copied_genome_is_equal_and_mutates_identically(clone, seed):
    genome = apply_mutations(create_hierarchy(), seed, 150)
    duplicate = clone(genome)
    assert duplicate == genome
    assert ev.to_json(apply_mutations(duplicate, 1, 30)) == ev.to_json(
        apply_mutations(genome, 1, 30)
    )


def test_input_and_output_vertices_are_inferred_from_the_links():
    edge = create_diamond_graph()
    assert (edge.input_vertex, edge.output_vertex) == ("a", "d")
    assert_invariants(edge)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda edge: edge.add_edge("d", "b", L.Conv()), "cycle"),
        (lambda edge: edge.add_edge("b", "b", L.Conv()), "cycle"),
        (lambda edge: edge.add_edge("b", "new", L.Conv()), "'new' does not reach the output"),
        (lambda edge: edge.remove_edge(0), "'b' is not reachable"),
        (lambda edge: edge.remove_edge(2), "'b' does not reach"),
        (lambda edge: edge.remove_edge(9), "no edge with the id 9"),
        (lambda edge: edge.remove_vertex("a"), "not an inner vertex"),
    ],
)
def test_an_edit_that_would_break_an_invariant_raises_and_changes_nothing(edit, message):
    edge = create_diamond_graph()
    with pytest.raises(ev.GraphError, match=message):
        edit(edge)
    assert edge == create_diamond_graph()


def test_inserting_an_edge_copies_it():
    conv = L.Conv()
    chain = ev.FixedEdge.chain(conv, conv)
    assert [link.edge.end_vertex for link in chain.links] == [1, "output"]
    assert conv.end_vertex is None


def test_removing_a_vertex_undoes_a_split():
    split = create_diamond_graph().split_edge(0, L.Dropout())
    (vertex,) = set(split.graph) - set(create_diamond_graph().graph)
    assert split.graph.number_of_edges() == 5
    assert nx.is_isomorphic(split.remove_vertex(vertex).graph, create_diamond_graph().graph)


def test_an_id_is_never_reused():
    grown = create_diamond_graph().add_edge("a", "d", L.Conv())
    first = grown.links[-1].id
    assert grown.remove_edge(first).add_edge("a", "d", L.Conv()).links[-1].id != first


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ev.FixedEdge.chain(L.Conv), r"Call it: Conv\(\)"),
        (lambda: ev.FixedEdge.chain([L.Conv(), L.Conv()]), "FixedEdge.chain"),
        (lambda: ev.ComplexEdge([L.Conv()]), r"\(start, end, edge\)"),
        (lambda: ev.FixedEdge.chain(), "at least one edge"),
        (lambda: L.Conv(filters=ev.IntRange(0, 8)), "Conv's filters must be at least 1"),
        (lambda: L.Activation("rleu"), "Did you mean 'relu'"),
        (lambda: L.Dropout(rate=ev.Choice(0.1, 7)), "Dropout's rate must be between"),
        (lambda: L.Conv(filter=3), "filter"),
    ],
)
def test_an_invalid_space_raises_a_specific_error(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
