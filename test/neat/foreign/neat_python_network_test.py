import json
import pickle
import random

import neat as neat_python
import numpy as np
import pytest
from neat.export import export_network_json
from neat.nn import FeedForwardNetwork, RecurrentNetwork

from evolution import FormatError, neat
from evolution.neat import foreign, serialization

ACTIVATIONS = neat_python.activations.ActivationFunctionSet().functions
AGGREGATIONS = neat_python.aggregations.AggregationFunctionSet().functions
IDENTITY, SUM = ACTIVATIONS["identity"], AGGREGATIONS["sum"]
INPUTS = np.random.default_rng(0).normal(size=(8, 4))
SMALL = FeedForwardNetwork([-1], [0], [(0, IDENTITY, SUM, 0.5, 1.0, [(-1, 2.0)])])


@pytest.fixture
def load_network(tmp_path):
    def export_and_load(network, edit=lambda export: None):
        export = json.loads(export_network_json(network))
        edit(export)
        (tmp_path / "network.json").write_text(json.dumps(export))
        return foreign.load_neat_python_network(tmp_path / "network.json")

    return export_and_load


def assert_agree(genome, peer, rows):
    expected = [peer.activate(row) for row in rows.tolist()]
    np.testing.assert_allclose(genome.network()(rows), expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("kind", [FeedForwardNetwork, RecurrentNetwork])
def test_every_built_in_function_agrees_with_activate(kind, aggregation, load_network):
    links = [(-3, 0.9), (-1, -0.7), (-4, 0.4), (-2, 1.1)]
    nodes = [
        (activation, AGGREGATIONS[aggregation], 0.2, response, links[:count])
        for activation in ACTIVATIONS.values()
        for response, count in [(1.3, 0), (1.3, 1), (-0.6, 2), (1.3, 3), (-0.6, 4)]
    ]
    peer = kind([-1, -2, -3, -4], [*range(len(nodes))], [(k, *n) for k, n in enumerate(nodes)])
    past_every_clamp = 100 * INPUTS
    assert_agree(load_network(peer), peer, np.r_[INPUTS, past_every_clamp, np.zeros((1, 4))])


@pytest.mark.parametrize("kind", [FeedForwardNetwork, RecurrentNetwork])
def test_the_genomes_of_a_run_agree_with_activate(kind, load_network, make_neat_python_config):
    config = make_neat_python_config(
        num_inputs=4,
        num_outputs=2,
        num_hidden=3,
        pop_size=30,
        feed_forward=kind is FeedForwardNetwork,
        activation_options=" ".join(ACTIVATIONS),
        aggregation_options=" ".join(AGGREGATIONS),
        activation_default="random",
        aggregation_default="random",
        response_init_stdev=1,
        node_add_prob=0.6,
        enabled_mutate_rate=0.1,
    )
    random.seed(0)
    for genome in neat_python.Population(config).population.values():
        for _ in range(8):
            genome.mutate(config.genome_config)
        peer = kind.create(genome, config)
        loaded = load_network(peer)
        assert neat.Genome.from_json(loaded.to_json()) == loaded
        assert_agree(loaded, peer, INPUTS[:5] / 2)


@pytest.mark.parametrize("links", [[(-1, 3.0), (-2, -3.0)], [(-2, -3.0), (-1, 3.0)]])
def test_maxabs_tie_selects_the_same_link(links, load_network):
    node = 0, IDENTITY, AGGREGATIONS["maxabs"], 0.0, 1.0, links
    peer = FeedForwardNetwork([-1, -2], [0], [node])
    assert_agree(load_network(peer), peer, np.ones((1, 2)))


def test_omitted_node_of_a_recurrent_network_outputs_zero(load_network):
    node = 0, IDENTITY, AGGREGATIONS["max"], 0.5, 1.0, [(-1, 1.0), (7, 2.0), (0, 0.5)]
    peer = RecurrentNetwork([-1], [0, 1], [node])
    assert_agree(load_network(peer), peer, np.array([[-3.0], [-1.0], [2.0], [-5.0]]))


def test_disabled_connection_has_no_effect(load_network):
    genome = load_network(SMALL, lambda export: export["connections"][0].update(enabled=False))
    assert genome.network()([1.0]) == 0.5


def test_a_loaded_network_can_start_a_run(load_network):
    task = {"inputs": 1, "outputs": 1, "generations": 10, "seed": 0, "verbose": False}
    result = neat.evolve(lambda net: net([1.0])[0], start=load_network(SMALL), **task)
    assert result.best.score > 2.5


def test_spiking_and_continuous_time_networks_are_rejected(load_network):
    leaky = neat_python.ctrnn.CTRNNNodeEval(0.1, IDENTITY, SUM, 0.0, 1.0, [(-1, 1.0)])
    with pytest.raises(FormatError, match="is a continuous-time network"):
        load_network(neat_python.ctrnn.CTRNN([-1], [0], {0: leaky}))
    spiking = neat_python.iznn.IZNeuron(0.0, 0.02, 0.2, -65.0, 8.0, [(-1, 1.0)])
    with pytest.raises(FormatError, match="is a spiking network"):
        load_network(neat_python.iznn.IZNN({0: spiking}, [-1], [0]))


def test_a_custom_function_is_rejected_even_under_a_built_in_name(load_network):
    def relu(z):
        return min(z, 6)

    with pytest.raises(FormatError, match="node 0 has the custom activation 'relu'"):
        load_network(FeedForwardNetwork([-1], [0], [(0, relu, SUM, 0.0, 1.0, [])]))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda e: e.update(format_version="2.0"), "format_version '2.0'"),
        (lambda e: e.clear(), "export_network_json"),
        (lambda e: e.pop("topology"), "lacks 'topology'"),
        (lambda e: e["topology"].update(output_keys=[-1]), "same id"),
        (lambda e: e["nodes"].append(e["nodes"][0]), "same id"),
        (lambda e: e["nodes"][0].update(bias="1"), "bias must be a number"),
        (lambda e: e["nodes"][0]["activation"].update(name="tahn"), "Did you mean 'tanh'"),
        (lambda e: e["connections"].append(e["connections"][0]), "two connections from -1 to 0"),
        (lambda e: e["connections"][0].update(weight=float("nan")), "weight must be finite"),
        (lambda e: e["connections"][0].update(to=9), "ends at 9"),
        (lambda e: e["connections"][0].update({"from": 9}), "starts at 9"),
        (lambda e: e["connections"][0].update({"from": 0}), "cycle"),
        (lambda e: e.update(nodes=e["nodes"][:1] * 10_001), "at most 10000 neurons"),
    ],
)
def test_a_corrupt_export_is_rejected(edit, message, load_network):
    with pytest.raises(FormatError, match=rf"network\.json cannot be read .*{message}"):
        load_network(SMALL, edit)


def test_a_pickle_and_a_file_past_the_limit_are_rejected(tmp_path):
    file = tmp_path / "winner"
    file.write_bytes(pickle.dumps(SMALL))
    with pytest.raises(FormatError, match="a pickle is never loaded"):
        foreign.load_neat_python_network(file)
    with file.open("wb") as handle:
        handle.truncate(serialization.MAX_BYTES + 1)
    with pytest.raises(FormatError, match="longer than"):
        foreign.load_neat_python_network(file)
