from collections import Counter
from random import Random

import pytest
from genomes import apply_mutations, create_hierarchy
from hypothesis import given, settings
from hypothesis import strategies as st

import evolution as ev
from evolution import layers as L
from evolution.encoding.leaf import Leaf


def get_local_state(edge):
    """Return the state of ``edge``, excluding that of its children."""
    if isinstance(edge, ev.ComplexEdge):
        return [(link.id, link.start, link.end, link.gated) for link in edge.links]
    return edge if isinstance(edge, Leaf) else (type(edge), getattr(edge, "index", None))


@settings(max_examples=10)
@given(st.integers(0, 10_000))
def test_a_child_differs_from_its_parent_by_exactly_the_recorded_mutation(seed):
    parent, rng = create_hierarchy(), Random(seed)
    for _ in range(100):
        stored = ev.to_json(parent)
        child, mutation = ev.mutate(parent, rng)
        assert ev.to_json(parent) == stored
        assert get_local_state(child.get_descendant(mutation.path)) == get_local_state(
            mutation.after
        )
        before = dict(parent.walk_edges())
        changed = {
            p
            for p, edge in child.walk_edges()
            if p in before and get_local_state(edge) != get_local_state(before[p])
        }
        # The shared cell has the placement ids 1 and 4 of the chain.
        first, *rest = mutation.path
        assert changed == {(use, *rest) for use in ((1, 4) if first in (1, 4) else [first])}
        parent = child


@settings(max_examples=10)
@given(st.integers(0, 10_000))
def test_mutation_stays_within_the_allowed_layers_ranges_and_vertex_limits(seed):
    allowed = [L.Conv(ev.IntRange(8, 32, step=8)), L.Dropout(ev.FloatRange(0.1, 0.3))]
    genome = ev.MutableEdge(allowed, min_vertices=3, max_vertices=5, max_edges=6)
    for step in range(200):
        genome = apply_mutations(genome, seed + step, 1)
        assert 3 <= len(genome.graph) <= 5
        assert len(genome.links) <= 6
        for edge in genome.parts.values():
            if isinstance(edge, L.Conv):
                assert edge.values["filters"] in (8, 16, 24, 32)
            else:
                assert 0.1 <= edge.values["rate"] <= 0.3


def test_every_mutation_type_and_level_is_sampled():
    genome, rng, kinds, depths = create_hierarchy(), Random(0), Counter(), set()
    for _ in range(300):
        genome, mutation = ev.mutate(genome, rng)
        kinds[mutation.kind] += 1
        depths.add(len(mutation.path))
    assert set(kinds) == {mutator.__name__ for mutator in ev.MUTATIONS}
    assert depths >= {1, 2, 3, 4}


def test_a_fixed_edge_keeps_its_topology_while_its_children_mutate():
    genome = apply_mutations(create_hierarchy(), 0, 200)
    assert get_local_state(genome) == get_local_state(create_hierarchy())
    assert genome != create_hierarchy()


def test_only_placements_of_one_shared_edge_mutate_together():
    motif = ev.MutableEdge([L.Conv(), L.Identity(), L.MaxPool()])
    shared = ev.Shared(motif)
    genome = apply_mutations(
        ev.FixedEdge.chain(motif, motif, shared, shared, ev.Shared(motif)), 0, 60
    )
    a, b, c, d, e = genome.parts.values()
    assert a != b
    assert c.motif is d.motif
    assert motif != c.motif != e.motif
    assert ev.to_json(genome).count('"type": "mutable"') == 4


def test_a_genome_with_nothing_to_change_has_no_mutation():
    assert ev.mutate(ev.FixedEdge.chain(L.Conv(8), L.MaxPool()), Random(0)) is None


def test_a_custom_mutator_is_applied_and_recorded_by_name():
    def drop_conv(edge, rng):
        return ev.Change(L.Identity(), "gone") if isinstance(edge, L.Conv) else None

    child, mutation = ev.mutate(ev.FixedEdge.chain(L.Conv(8)), Random(0), {drop_conv: 1})
    assert child == ev.FixedEdge.chain(L.Identity())
    assert str(mutation) == "drop_conv: gone"


def test_choices_are_keyed_by_the_path_of_named_edges():
    down = ev.OneOf({"max": L.MaxPool(), "average": L.AveragePool()}, name="down")
    genome = ev.FixedEdge.chain(down, ev.FixedEdge.chain(down.choose("average"), name="late"), down)
    assert genome.choices == {"down": "max", "late/down": "average", "down_2": "max"}


def test_an_edit_past_a_vertex_limit_raises():
    with pytest.raises(ev.GraphError, match="2 to 2 vertices"):
        ev.MutableEdge([L.Conv()], max_vertices=2).split_edge(0, L.Conv())
