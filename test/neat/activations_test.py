import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import evolution as ev
from evolution import neat
from evolution.core.errors import FormatError, GraphError

INPUTS = np.linspace(-2, 2, 20)[:, None]
TASK = {"inputs": 1, "outputs": 1, "size": 20, "seed": 0, "verbose": False}
OWN = {"hidden_activations": ["bent", "tanh"], "output_activations": "bent"}


def apply_bent(x):
    return x / (1 + abs(x))


@pytest.fixture(scope="module")
def genome():
    neat.add_activation("bent", apply_bent, keras=lambda x: x / (1 + abs(x)))
    return neat.Genome(1, 1, neurons=[(1, "bent")], links=[(0, 1)])


def test_custom_activation_runs_on_rows_batches_substrates_and_keras(genome):
    network = neat.Genome.from_json(genome.to_json()).network()
    for outputs in network(INPUTS), [network(row) for row in INPUTS], genome.to_keras()(INPUTS):
        np.testing.assert_allclose(outputs, apply_bent(INPUTS))
    substrate = neat.Substrate(neat.line(1), neat.Layer(neat.line(1), "bent", bias=False))
    painted = neat.Population(1, 1, substrate=substrate, seed=0)[0]
    np.testing.assert_allclose(
        painted.network()(INPUTS), apply_bent(INPUTS * painted.weights()[0].links)
    )


def test_workers_inherit_a_custom_activation_and_a_new_process_does_not(genome, tmp_path):
    def compute_fitness(network):
        return network([1.0])[0]

    uninterrupted = neat.evolve(compute_fitness, generations=4, **TASK, **OWN)
    assert {n.activation for g in uninterrupted.population for n in g.neurons} == {"bent", "tanh"}
    neat.evolve(compute_fitness, generations=2, workers=2, directory=tmp_path, **TASK, **OWN)
    script = f"""
from evolution import FormatError, neat
try:
    neat.load({str(tmp_path)!r})
except FormatError as error:
    print(error)
neat.add_activation("another", lambda x: 0.0)
neat.add_activation("bent", lambda x: x / (1 + abs(x)))
options = {TASK | OWN} | dict(generations=4, branch=neat.Branch({str(tmp_path)!r}))
print(neat.evolve(lambda network: network([1.0])[0], **options).history["mean"].tolist())
"""
    root = Path(__file__).parents[2]
    refusal, means = subprocess.check_output([sys.executable, "-c", script], cwd=root).splitlines()
    assert b"'bent'" in refusal
    assert b"add_activation" in refusal
    assert json.loads(means) == uninterrupted.history["mean"].tolist()


def test_a_second_call_replaces_an_activation_and_to_keras_needs_its_keras_function():
    neat.add_activation("changing", lambda x: 1.0)
    genome = neat.Genome(1, 1, neurons=[(1, "changing")])
    neat.add_activation("changing", lambda x: 1 / x)
    assert genome.network()([0.0]) == [math.inf]
    with pytest.raises(GraphError, match="give keras="):
        genome.to_keras()
    with pytest.raises(FormatError, match="add_activation"):
        neat.Genome.from_json(genome.to_json().replace("changing", "absent"))


def test_report_does_not_require_the_custom_activation(genome, tmp_path):
    neat.evolve(lambda network: 0, generations=1, directory=tmp_path, **TASK, **OWN)
    best = tmp_path / "best.json"
    best.write_text(best.read_text().replace("bent", "absent"))
    assert "add_activation" in ev.write_report(tmp_path, tmp_path / "report.html").read_text()


def test_a_kernel_rejects_a_code_that_has_no_function():
    genome = neat.Genome(1, 1)
    genome.flat.neurons["activation"] = 40  # As in a pickle from another process.
    for x in [0.0], INPUTS:
        with pytest.raises(ValueError, match="add_activation"):
            genome.network()(x)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("relu", apply_bent, "built in"),
        ("my own", apply_bent, "letters"),
        ("text", lambda x: json.dumps(x), "numba can compile"),
        ("pair", lambda x, y: x, "one number"),
        ("nothing", None, "Python function"),
    ],
)
def test_an_invalid_activation_is_reported_and_not_added(name, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        neat.add_activation(name, function)
    assert name not in neat.activations.CUSTOM_ACTIVATIONS
