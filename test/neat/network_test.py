import pickle

import numba
import numpy as np
import pytest

from evolution import neat
from evolution.neat.kernels import forward
from evolution.neat.kernels.aggregations import AGGREGATIONS
from evolution.neat.kernels.genes import LINK, NEURON

INPUTS = np.random.default_rng(0).normal(size=(5, 3))
COUNTER = neat.Genome(1, 1, neurons=[(1, "linear")], links=[(0, 1), (1, 1, 1.0, True)])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("activation", neat.ACTIVATIONS)
def test_an_activation_is_its_formula(activation, run_reference):
    genome = neat.Genome(1, 1, neurons=[(1, activation)], links=[(0, 1)])
    rows = np.r_[np.linspace(-40, 40, 321), -1e9, 1e9, 1e-9][:, None]
    network, expected = genome.network(), run_reference(genome, rows)
    np.testing.assert_allclose(network(rows), expected, rtol=1e-14, atol=1e-14)
    np.testing.assert_allclose([network(row) for row in rows], expected, rtol=1e-14, atol=1e-14)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
@pytest.mark.parametrize("sources", range(7))
def test_an_aggregation_is_its_formula(aggregation, sources, run_reference):
    links = [(n % 3, 3, 0.7 * n - 2, n >= 3) for n in range(sources)]
    genome = neat.Genome(3, 1, neurons=[(3, "linear", 0.5, aggregation)], links=links)
    rows = np.r_[INPUTS, np.zeros((2, 3))]
    assert_close(genome.network()(rows), run_reference(genome, rows))
    assert neat.Genome.from_json(genome.to_json()) == genome


def test_a_neuron_keeps_its_aggregation_and_new_neurons_sum():
    start = neat.Genome(2, 1, neurons=[(2, "tanh", 0.0, "max")], links=[(0, 2), (1, 2)])
    population = neat.Population(2, 1, size=30, start=start, seed=0)
    for scores in np.random.default_rng(0).random((10, 30)):
        population.tell(scores)
    assert {genome.neurons[0].aggregation for genome in population} == {"max"}
    assert {n.aggregation for genome in population for n in genome.neurons[1:]} == {"sum"}


@pytest.mark.parametrize("recurrent", [False, True])
def test_every_call_signature_matches_the_reference(
    recurrent, make_mutated_population, run_reference
):
    population = make_mutated_population(recurrent=recurrent)
    assert max(genome.depth for genome in population) > 2
    assert any(genome.recurrent for genome in population) == recurrent
    expected = np.array([run_reference(genome, INPUTS) for genome in population])
    assert_close(population.ask()(INPUTS), expected)
    assert_close([network(INPUTS) for network in population.ask()], expected)
    assert_close([[network(row) for row in INPUTS] for network in population.ask()], expected)
    assert_close(population.ask()[-1](INPUTS), expected[-1])
    assert_close(population[7].network()(INPUTS.tolist()), expected[7])


def test_each_active_network_steps_on_its_observation(make_mutated_population, run_reference):
    population, rng = make_mutated_population(recurrent=True), np.random.default_rng(1)
    networks, seen, alive = population.ask(), rng.normal(size=(6, 30, 3)), rng.random((6, 30)) < 0.7
    for _ in range(2):
        actions = np.array([networks.step(*step) for step in zip(seen, alive, strict=True)])
        assert not actions[~alive].any()
        for index, genome in enumerate(population):
            awake = alive[:, index]
            assert_close(actions[awake, index], run_reference(genome, seen[awake, index]))
        networks.reset()


def test_a_neuron_with_no_inputs_feeds_an_output():
    genome = neat.Genome(1, 1, neurons=[(1, "linear"), (2, "linear", 3.0)], links=[(2, 1, 2)])
    assert genome.network()([9.0]) == [6.0]


def test_recurrent_state_persists_until_reset():
    network = COUNTER.network()
    assert [network([1])[0], network([2])[0], network([[3], [4]])[1, 0]] == [1, 3, 10]
    network.reset()
    assert network([1]) == [1]


def test_a_numba_simulation_calls_networks(make_mutated_population):
    @numba.njit
    def compute_last_actions(wirings, rows, actions):
        for index in range(len(actions)):
            wiring = neat.member(wirings, index)
            neat.reset(wiring)
            for row in rows:
                neat.activate(wiring, row, actions[index])

    networks, actions = make_mutated_population(recurrent=True).ask(), np.empty((30, 2))
    expected = networks(INPUTS)[:, -1]
    compute_last_actions(networks.wirings, INPUTS, actions)
    assert_close(actions, expected)
    with pytest.raises(IndexError, match="index"):
        compute_last_actions(networks.wirings, INPUTS, np.empty((31, 2)))
    with pytest.raises(ValueError, match="one action per output"):
        compute_last_actions(networks.wirings, INPUTS, np.empty((30, 1)))


@pytest.mark.parametrize("recurrent", [False, True])
def test_any_genomes_can_run_together(make_mutated_population, run_reference, recurrent):
    genomes, rows = list(make_mutated_population(size=4, recurrent=recurrent))[::-1], np.eye(3)
    assert_close(neat.Networks(genomes)(rows), [run_reference(genome, rows) for genome in genomes])


def test_unpickled_genomes_keep_the_dtypes_registered_with_numba(make_mutated_population):
    sent = make_mutated_population(size=4).genomes
    arrived = pickle.loads(pickle.dumps(sent))
    np.testing.assert_equal(arrived, sent)
    assert arrived.links.dtype is LINK
    assert arrived.neurons.dtype is NEURON


def test_row_count_and_memory_layout_trigger_no_recompilation(
    make_mutated_population, run_reference
):
    population = make_mutated_population(size=4)
    networks, rows = population.ask(), np.random.default_rng(2).normal(size=(65_536, 3))
    frozen = rows[:3].copy()
    frozen.flags.writeable = False
    for x in (
        rows,
        rows[:1025],
        rows[::1000],
        rows[:9].astype("f4"),
        np.asfortranarray(rows),
        frozen,
    ):
        assert_close(networks(x)[3, -3:], run_reference(population[3], x[-3:]))
    assert networks(rows[:0]).shape == (4, 0, 2)
    assert len(forward.run_table.signatures) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda nets: nets([[1, 2]]), ValueError, r"\(rows, 3\), got \(1, 2\)"),
        (lambda nets: nets([1, 2, 3]), ValueError, r"\(rows, 3\)"),
        (lambda nets: nets[0]([1, 2]), ValueError, r"\(3,\) or \(rows, 3\)"),
        (lambda nets: nets.step(np.ones((3, 3))), ValueError, r"seen .* \(4, 3\)"),
        (lambda nets: nets.step(np.ones((4, 3)), [True]), ValueError, "alive"),
        (lambda nets: nets.step(np.ones((4, 3)), [0, 1, 2, 3]), ValueError, "booleans"),
        (lambda nets: neat.Network(nets), TypeError, "Genome is needed"),
        (lambda nets: neat.Networks([]), ValueError, "at least one"),
        (lambda nets: neat.Networks([nets[0].genome, COUNTER]), ValueError, "inputs or outputs"),
        (lambda nets: nets[4], IndexError, "no network 4"),
    ],
)
def test_a_wrong_shape_is_reported(call, error, message):
    with pytest.raises(error, match=message):
        call(neat.Population(3, 1, size=4, seed=0).ask())
