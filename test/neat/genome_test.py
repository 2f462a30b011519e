import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evolution import neat
from evolution.core.errors import FormatError, GraphError
from evolution.neat import Genome, Link, serialization

#   0 -> 3 -> 4 -> 2 <- 1
CHAIN = Genome(
    2,
    1,
    neurons=[(3, "linear"), (4, "linear")],
    links=[(0, 3, 2.0), (3, 4, 3.0), (4, 2, 5.0), (1, 2, 7.0)],
)
FINITE = st.floats(allow_nan=False, allow_infinity=False)


def get_weights(genome):
    return {(link.source, link.target): link.weight for link in genome.links}


def test_size_and_depth():
    assert (CHAIN.size, CHAIN.depth, CHAIN.hidden) == (6, 3, (3, 4))


def test_an_edit_returns_a_new_genome():
    before = CHAIN.to_json()
    assert get_weights(CHAIN.add_link(1, 4, -1.0)) == get_weights(CHAIN) | {(1, 4): -1.0}
    assert CHAIN.change_activation(4, "sin").neurons[-1] == (4, "sin", 0.0, "sum")
    assert CHAIN not in (CHAIN.split_link(1, 2), CHAIN.prune_link(0, 3), CHAIN.remove_neuron(3))
    assert CHAIN.to_json() == before


def test_a_split_has_weight_one_in_and_the_old_weight_out():
    split = CHAIN.split_link(1, 2, activation="linear")
    assert get_weights(split) == {(0, 3): 2, (3, 4): 3, (4, 2): 5, (1, 5): 1, (5, 2): 7}
    assert split.network()([0.01, 0.02]) == CHAIN.network()([0.01, 0.02])


@pytest.mark.parametrize("link", [(0, 3), (3, 4), (4, 2)])
def test_pruning_removes_disconnected_neurons(link):
    assert CHAIN.prune_link(*link) == Genome(2, 1, links=[(1, 2, 7.0)])


def test_pruning_keeps_connected_neurons_and_ignores_self_loops():
    assert CHAIN.add_link(1, 4).prune_link(0, 3).hidden == (4,)
    assert CHAIN.add_link(4, 3, delayed=True).prune_link(0, 3).hidden == ()


def test_removing_a_neuron_reroutes_its_links():
    genome = CHAIN.add_link(1, 4, 0.5).remove_neuron(4)
    assert get_weights(genome) == {(0, 3): 2, (3, 2): 3 * 5, (1, 2): 7 + 0.5 * 5}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda: CHAIN.add_link(4, 3), "cycle"),
        (lambda: CHAIN.add_link(3, 3), "cycle"),
        (lambda: CHAIN.add_link(0, 3), "already"),
        (lambda: CHAIN.add_link(3, 0), "ends at 0"),
        (lambda: CHAIN.add_link(9, 2), "starts at 9"),
        (lambda: CHAIN.split_link(0, 2), "no link from 0 to 2"),
        (lambda: CHAIN.prune_link(0, 3, delayed=True), "no delayed link"),
        (lambda: CHAIN.remove_neuron(2), "no hidden neuron 2"),
        (lambda: CHAIN.change_activation(0, "sin"), "neuron 0"),
        (lambda: Genome(1, 1, neurons=[(2,), (2,)]), "once"),
        (lambda: Genome(1, 1, neurons=[(n,) for n in range(2, 20_000)]), "at most 10000"),
    ],
)
def test_edit_that_violates_an_invariant_is_rejected(edit, message):
    with pytest.raises(GraphError, match=message):
        edit()


@pytest.mark.parametrize(
    ("rate", "happened"),
    [
        (
            "mutate_weights_rate",
            lambda g: g != CHAIN and get_weights(g).keys() == get_weights(CHAIN).keys(),
        ),
        ("add_link_rate", lambda g: len(g.links) == 5),
        ("split_link_rate", lambda g: len(g.hidden) == 3),
        ("prune_link_rate", lambda g: len(g.links) in (1, 3)),
        ("remove_neuron_rate", lambda g: (len(g.hidden), len(g.links)) == (1, 3)),
        ("change_activation_rate", lambda g: "sin" in [n.activation for n in g.neurons]),
    ],
)
def test_each_edit_is_also_a_random_mutation(rate, happened):
    settings = neat.Settings(hidden_activations="sin", output_activations="sin")
    children = [
        CHAIN.mutate(settings.with_only_mutations(**{rate: 1.0}), seed=s) for s in range(20)
    ]
    assert sum(map(happened, children)) >= 10
    assert all(happened(child) or child == CHAIN for child in children)
    assert CHAIN.mutate(settings.with_only_mutations(), seed=0) == CHAIN


def test_the_same_split_in_two_genomes_is_the_same_innovation():
    splitting = neat.Settings().with_only_mutations(split_link_rate=1.0)
    parents = [Genome(1, 1, links=[(0, 1, weight)]) for weight in (1.0, 2.0)]
    assert len({parent.mutate(splitting, seed=s).hidden for s, parent in enumerate(parents)}) == 1


def test_crossover_keeps_the_first_structure_and_mixes_the_genes_that_match():
    converted = Genome(3, 1, links=[(0, 3, 1.0), (1, 3, 2.0)])
    peer = Genome(3, 1, links=[(1, 3, -2.0), (2, 3, -3.0)])
    children = {converted.crossover(peer, neat.Settings(blend_rate=0), seed=s) for s in range(20)}
    assert children == {converted, Genome(3, 1, links=[(0, 3, 1.0), (1, 3, -2.0)])}
    halfway = converted.crossover(peer, neat.Settings(blend_rate=1, blend_spread=0), seed=0)
    assert get_weights(halfway) == {(0, 3): 1.0, (1, 3): 0.0}


def test_distance_counts_unmatched_links_and_the_mean_difference_of_the_rest(
    make_mutated_population,
):
    settings, genomes = (
        neat.Settings(structure_distance=2, weight_distance=0.5),
        list(make_mutated_population()),
    )
    for converted, peer in zip(genomes, [genomes[0], *genomes], strict=False):
        a, b = get_weights(converted), get_weights(peer)
        mean = np.mean([abs(a[link] - b[link]) for link in a.keys() & b.keys()] or [0])
        expected = 2 * len(a.keys() ^ b.keys()) + 0.5 * mean
        assert converted.distance(peer, settings) == pytest.approx(expected)
    with pytest.raises(ValueError, match="inputs or outputs"):
        CHAIN.distance(genomes[0])


@given(FINITE, FINITE, st.sampled_from(neat.ACTIVATIONS), st.booleans())
def test_json_preserves_float_precision(weight, bias, activation, delayed):
    genome = Genome(1, 1, neurons=[(7, activation, bias)], links=[(7, 1, weight, delayed)])
    loaded = Genome.from_json(genome.to_json())
    assert loaded == genome
    assert loaded.links == (Link(7, 1, weight, delayed),)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"format": "other"}, "lacks"),
        ({"inputs": 10**12}, "inputs must be between"),
        ({"links": [{"source": 3, "target": 4}, {"source": 4, "target": 3}]}, "cycle"),
        ({"links": [{"source": 0, "target": 2, "weight": float("nan")}]}, "finite"),
        ({"neurons": [{"id": 2, "activation": "sigmod"}]}, "Did you mean 'sigmoid'"),
        ({"neurons": 5}, "cannot be read"),
    ],
)
def test_a_corrupt_genome_is_rejected(change, message):
    with pytest.raises(FormatError, match=message):
        Genome.from_json(json.dumps(json.loads(CHAIN.to_json()) | change))


def test_a_file_that_is_truncated_or_too_long_is_reported(tmp_path, monkeypatch):
    file, text = tmp_path / "genome.json", CHAIN.to_json().strip()
    for length in range(0, len(text), 7):
        file.write_text(text[:length])
        with pytest.raises(FormatError, match=r"genome\.json"):
            Genome.load(file)
    CHAIN.save(file)
    assert Genome.load(file) == CHAIN
    monkeypatch.setattr(serialization, "MAX_BYTES", 100)
    with pytest.raises(FormatError, match="longer than 100"):
        Genome.load(file)


def test_random_link_creates_no_cycle_and_has_no_output_as_source():
    genome = neat.Genome(
        1, 2, neurons=[(3,), (4,), (5,)], links=[(0, 3), (3, 1), (0, 4), (4, 5), (5, 2)]
    )
    settings = neat.Settings().with_only_mutations(add_link_rate=1.0)
    children = (genome.mutate(settings, seed=seed) for seed in range(150))
    made = {link[:2] for child in children for link in child.links}
    assert made == {(a, b) for a in (0, 3, 4, 5) for b in range(1, 6) if a != b} - {(5, 4)}


def test_a_weight_and_a_bias_can_be_changed():
    genome = neat.Genome(1, 1, links=[(0, 1, 1.0), (1, 1, 2.0, True)])
    changed = genome.change_weight(1, 1, -3.0, delayed=True).change_bias(1, 0.5)
    assert ([link.weight for link in changed.links], changed.neurons[0].bias) == ([1, -3], 0.5)
    with pytest.raises(GraphError, match="one with delayed=True"):
        genome.change_weight(1, 1, 0.0)


def test_a_file_of_another_kind_names_its_reader():
    with pytest.raises(FormatError, match=r"Substrate\.load"):
        neat.Genome.from_json(neat.Substrate(neat.line(1), neat.line(1)).to_json())
