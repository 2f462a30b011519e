from xml.etree import ElementTree

import keras
import numpy as np
import pytest
from PIL import Image

from evolution import neat
from evolution.core.errors import GraphError
from evolution.neat import visualization

INPUTS = np.random.default_rng(0).normal(size=(20, 3))


def test_any_member_as_a_keras_model_gives_the_same_outputs(make_mutated_population):
    members = [
        *make_mutated_population(size=10),
        *make_mutated_population(size=4, generations=2, start="sparse"),
    ]
    every = [(5 + n, name, 0.1) for n, name in enumerate(neat.ACTIVATIONS)]
    links = [(a, b, 0.5) for n, _, _ in every for a, b in [(0, n), (n, 4)]]
    for genome in *members, neat.Genome(3, 2, neurons=every, links=links):
        np.testing.assert_allclose(genome.to_keras()(INPUTS), genome.network()(INPUTS), atol=1e-9)


def test_evolved_steep_sigmoid_networks_match_their_keras_models(compute_xor_error):
    result = neat.evolve(
        compute_xor_error, inputs=2, outputs=1, direction="minimize", batch=True, seed=0
    )
    genome, rows = result.best.genome, np.random.default_rng(0).random((2000, 2))
    np.testing.assert_allclose(genome.to_keras()(rows), genome.network()(rows), atol=1e-9)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_model_saves_loads_and_trains(make_mutated_population, tmp_path, dtype):
    genome = make_mutated_population(size=2, generations=5, output_activations="tanh")[0]
    genome.to_keras(dtype).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.outputs[0].dtype == dtype
    np.testing.assert_allclose(model(INPUTS), genome.network()(INPUTS), atol=1e-5)
    model.compile(keras.optimizers.SGD(0.05), "mse")
    losses = [model.train_on_batch(INPUTS, np.zeros((20, 2))) for _ in range(10)]
    assert losses[-1] < losses[0]


def test_every_activation_round_trips_through_a_saved_model(tmp_path):
    neurons = [(1 + n, name) for n, name in enumerate(neat.ACTIVATIONS)]
    genome = neat.Genome(1, len(neurons), neurons=neurons, links=[(0, n) for n, _ in neurons])
    genome.to_keras().save(tmp_path / "model.keras")
    model, rows = keras.saving.load_model(tmp_path / "model.keras"), np.c_[-70:70:281j]
    np.testing.assert_allclose(model(rows), genome.network()(rows), rtol=1e-9, atol=1e-9)


def test_a_recurrent_genome_cannot_convert_to_keras():
    with pytest.raises(GraphError, match="feed-forward"):
        neat.Genome(1, 1, links=[(1, 1, 1.0, True)]).to_keras()


def test_an_aggregation_is_drawn_and_cannot_convert_to_keras(tmp_path):
    genome = neat.Genome(1, 1, neurons=[(1, "tanh", 0.0, "median")], links=[(0, 1)])
    genome.draw(tmp_path / "genome.svg")
    assert "(median)" in (tmp_path / "genome.svg").read_text()
    with pytest.raises(GraphError, match="aggregates by median"):
        genome.to_keras()


def test_a_plot_shows_roles_signs_and_weights(tmp_path):
    genome = neat.Genome(2, 1, neurons=[(3,)], links=[(0, 3, 4), (3, 2, 4), (1, 2, -2)])
    genome.draw(tmp_path / "genome.svg")
    styles = [part.get("style", "") for part in ElementTree.parse(tmp_path / "genome.svg").iter()]
    for color in visualization.ROLES.values():
        assert any(f"fill: {color}" in style for style in styles)
    for color, width in (visualization.POSITIVE, 4), (visualization.NEGATIVE, 2.25):
        assert any(f"stroke: {color}; stroke-width: {width}" in style for style in styles)
    with pytest.raises(ValueError, match="suffix"):
        genome.draw(tmp_path / "genome.bmp")


def test_unconnected_and_recurrent_genomes_can_be_plotted(make_mutated_population, tmp_path):
    for genome in neat.Genome(1, 1), make_mutated_population(recurrent=True, generations=8)[0]:
        genome.draw(tmp_path / "genome.png")
        with Image.open(tmp_path / "genome.png") as image:
            assert len(image.getcolors(2**24)) > 10
