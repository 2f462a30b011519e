import math
import re
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from evolution import GraphError, WorkerError, neat
from evolution.execution.pool import WorkerPool
from evolution.neat import foreign
from evolution.neat.foreign import c_fitness
from examples import bouncing_ball

SHAPE = {"inputs": 3, "outputs": 2, "max_neurons": 10, "activation": "tanh"}
CRASH, HANG = 11, 12


def build_genome(bias=0.0, hidden=0, links=(), activation="tanh", aggregation="sum"):
    neurons = [(3, activation, bias, aggregation), *((4 + n, "tanh") for n in range(1 + hidden))]
    return neat.Genome(3, 2, neurons=neurons, links=links)


def compute_expected_score(network, row=(0.25, -0.5, 1)):
    return network(row) @ [10, 1]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    file, source = tmp_path_factory.mktemp("c") / "library.so", Path(__file__).parent / "library.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", file, "-lm"], check=True)
    return file


@pytest.fixture(scope="module")
def fitness(library):
    with foreign.CFitness(library, **SHAPE) as fitness:
        yield fitness


@pytest.fixture(scope="module")
def networks(make_mutated_population):
    only_tanh = {"hidden_activations": "tanh", "output_activations": "tanh"}
    return make_mutated_population(size=60, max_hidden=3, **only_tanh).ask()


def test_c_library_outputs_match_the_python_network(fitness, networks):
    assert max(len(network.genome.hidden) for network in networks) == 3
    np.testing.assert_allclose(
        fitness(networks), [compute_expected_score(n) for n in networks], atol=1e-5
    )
    assert fitness(networks[5]) == pytest.approx(compute_expected_score(networks[5]), abs=1e-5)


def test_bias_input_and_multiple_workers_are_supported(library, networks):
    with foreign.CFitness(library, bias="last", workers=2, **SHAPE) as fitness:
        scores = fitness(networks)
    np.testing.assert_allclose(
        scores, [compute_expected_score(n, (1, 0.25, -0.5)) for n in networks], atol=1e-5
    )


def test_suggested_arguments_keep_genomes_within_the_array_sizes(fitness):
    growth = {"split_link_rate": 1.0, "growth_brake": 0.0, "size": 20, "generations": 15}
    before = fitness.failures
    result = neat.evolve(fitness, seed=0, verbose=False, **growth, **fitness.arguments)
    assert max(len(genome.hidden) for genome in result.population) == 3
    assert (result.best.score > 10, fitness.failures) == (True, before)


def test_a_network_that_is_too_large_is_not_sent(fitness):
    with pytest.warns(UserWarning, match="too large for max_neurons=10") as caught:
        assert math.isnan(fitness(build_genome(hidden=4).network()))
    assert len(caught) == 1  # The library's assertion would have added a crash.
    with pytest.raises(GraphError, match="too large"):
        fitness.encode(build_genome(hidden=4))


@pytest.mark.parametrize(
    ("genome", "message"),
    [
        (build_genome(activation="relu"), "must be a tanh of a sum"),
        (build_genome(aggregation="max"), "must be a tanh of a sum"),
        (build_genome(links=[(0, 3, 1.0, True)]), "delayed"),
        (build_genome(links=[(4, 3)]), "an output feeds"),
        (build_genome(bias=1e39), "too large for a float"),
        (neat.Genome(2, 2), "3 inputs"),
    ],
)
def test_a_genome_that_the_struct_cannot_express_is_rejected(genome, message, fitness):
    with pytest.raises(GraphError, match=message):
        fitness(genome.network())


def test_crash_fails_one_evaluation_and_the_run_continues(library):
    mutants = {"start": build_genome(CRASH), "weight_share": 1.0, "crossover_rate": 0.0}
    with foreign.CFitness(library, **SHAPE) as fitness:
        with pytest.warns(UserWarning, match="crashed .* exit code -9"):
            result = neat.evolve(
                fitness, size=20, generations=3, seed=0, **mutants, **fitness.arguments
            )
        assert (result.generations, fitness.failures) == (3, 1)
        assert result.best.score == pytest.approx(
            compute_expected_score(result.best.genome.network())
        )


def test_hung_call_times_out_without_affecting_other_scores(library):
    networks = neat.Population(3, 2, size=3, output_activations="tanh", seed=0).ask()
    networks.genomes.neurons["bias"][2] = HANG
    with (
        foreign.CFitness(library, timeout=1, **SHAPE) as fitness,
        pytest.warns(UserWarning, match="Timeout"),
    ):
        scores = fitness(networks)
    np.testing.assert_allclose(
        scores,
        [compute_expected_score(networks[0]), math.nan, compute_expected_score(networks[2])],
        atol=1e-5,
    )


@pytest.mark.filterwarnings("ignore:c_evalme")
def test_library_that_always_fails_stops_the_run_and_its_processes(library, monkeypatch):
    monkeypatch.setattr(c_fitness, "_MAX_INITIAL_CRASHES", 2)
    clones = {"start": build_genome(CRASH), "settings": neat.Settings().with_only_mutations()}
    before = set(psutil.Process().children())
    with foreign.CFitness(library, **SHAPE) as fitness:
        with pytest.raises(WorkerError, match="each of the first 2 networks"):
            neat.evolve(fitness, **clones, **fitness.arguments)
        assert fitness(build_genome().network()) == 0
        new = set(psutil.Process().children()) - before
        (worker,) = (child for child in new if "popen_loky" in " ".join(child.cmdline()))
    assert not worker.is_running()


def test_an_interrupted_call_leaves_no_scores_for_the_next(fitness, networks, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(WorkerPool, "wait", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            fitness(networks)
    assert fitness(networks[-1]) == pytest.approx(compute_expected_score(networks[-1]), abs=1e-5)


def test_invalid_arguments_raise(library, fitness, tmp_path):
    with pytest.raises(FileNotFoundError):
        foreign.CFitness(tmp_path / "missing.so", **SHAPE)
    with pytest.raises(ValueError, match="max_neurons must be between 7"):
        foreign.CFitness(library, **SHAPE | {"max_neurons": 6})
    with pytest.raises(RuntimeError, match="with CFitness"):
        foreign.CFitness(library, **SHAPE)(build_genome().network())
    with pytest.raises(TypeError, match="give workers= to it"):
        neat.evolve(fitness, workers=2, verbose=False, **fitness.arguments)
    (tmp_path / "other.c").write_text("int other;")
    subprocess.run(["cc", "-shared", "other.c", "-o", "other.so"], cwd=tmp_path, check=True)
    with pytest.raises(AttributeError, match="c_evalme"):
        foreign.CFitness(tmp_path / "other.so", **SHAPE).__enter__()


def test_bouncing_ball_example_outperforms_a_constant_action(tmp_path, capsys):
    bouncing_ball.main(["--generations", "5", "--animation", str(tmp_path / "ball.gif")])
    straight, champion = map(float, re.findall(r"reaches (\S+) m", capsys.readouterr().out))
    assert champion > 1.5 * straight > 0
    with Image.open(tmp_path / "ball.gif") as animation:
        assert animation.n_frames == 60
