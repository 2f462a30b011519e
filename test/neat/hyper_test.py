import json
import math
import tracemalloc

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from evolution import neat
from evolution.core.errors import DirectoryError, FormatError
from evolution.neat import Layer, Substrate, grid, line
from evolution.neat.hyper import decoding
from examples import boxes, hyper_xor

DEEP = Substrate(
    grid(3, 1, 1),
    Layer(grid(2, 2, at=0.3), "tanh", gain=0.5),
    Layer(line(2, at=(1, -1)), "sin", bias=False),
    Layer(grid(1, 1, 2), "linear"),
    threshold=0.3,
)
INPUTS = np.random.default_rng(0).normal(size=(5, 3))


@pytest.fixture(scope="module")
def population():
    population = neat.Population(3, 2, size=12, substrate=DEEP, seed=0, max_weight=1)
    for scores in np.random.default_rng(0).random((15, 12)):
        population.tell(scores)
    return population


def run_neat(fitness, **options):
    task = {"inputs": 2, "outputs": 1, "substrate": hyper_xor.SUBSTRATE, "direction": "minimize"}
    return neat.evolve(fitness, **task | {"size": 20, "seed": 0, "verbose": False} | options)


def test_grids_tile_the_same_square_at_any_resolution():
    assert line(2, at=1).tolist() == [[-0.5, 1], [0.5, 1]]
    assert grid(2, 2).tolist() == [[-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]]
    np.testing.assert_allclose(grid(9, 6).reshape(9, 6, 2)[1::3, 1::3].reshape(-1, 2), grid(3, 2))


def test_link_weight_equals_the_cppn_output_for_its_endpoints(
    population, run_reference, monkeypatch
):
    monkeypatch.setattr(decoding, "_BLOCK_FLOAT_COUNT", 400)

    def query_cppn(cppn, source, target, output):
        question = [*source, *target, *(target - source), math.dist(source, target)]
        answer = run_reference(cppn, [question])[0, output]
        return math.copysign(max(abs(answer) - 0.3, 0), answer)

    def run_case(cppn):
        def compute_sums(values, layer, output):
            sources, targets = DEEP.positions[layer : layer + 2]
            return values @ [[query_cppn(cppn, s, t, output) for t in targets] for s in sources]

        def compute_biases(layer, output):
            return [query_cppn(cppn, np.zeros(3), t, output) for t in DEEP.positions[layer + 1]]

        first = np.tanh(0.5 * compute_sums(INPUTS, 0, 0) + compute_biases(0, 1))
        return compute_sums(np.sin(compute_sums(first, 1, 2)), 2, 3) + compute_biases(2, 4)

    expected = [run_case(genome.cppn) for genome in population]
    np.testing.assert_allclose(population.ask()(INPUTS), expected, atol=1e-9)


def test_decoded_network_has_the_standard_interface(population):
    networks = population.ask()
    assert 0 < len(networks.genomes.links) < len(networks) * DEEP.links
    stepped = networks.step(np.tile(INPUTS[0], (len(networks), 1)))
    for network, genome, step in zip(networks, population, stepped, strict=True):
        rebuilt = neat.Genome.from_json(network.genome.to_json()).network()
        np.testing.assert_allclose(rebuilt(INPUTS), genome.network()(INPUTS))
        np.testing.assert_allclose(rebuilt(INPUTS[0]), step)


def test_a_cppn_that_generates_no_link_leaves_the_biases():
    cppn = neat.Genome(4, 2, neurons=[(4, "linear", 0.1), (5, "linear", -1.2)])
    genome = neat.HyperGenome(cppn, Substrate(line(2), Layer(line(1), "linear")))
    assert genome.network()([5, 7]) == pytest.approx([-1])


def test_a_finer_substrate_gives_the_same_output_for_an_upsampled_input():
    links = [(0, 2, 1.0), (1, 2, -2.0)]
    cppn = neat.Genome(2, 2, neurons=[(2, "linear", 0.3), (3, "linear", 0.5)], links=links)
    coarse = neat.HyperGenome(
        cppn, Substrate(line(4), line(2), features=["source", "target"], threshold=0)
    )
    fine, picture = coarse.resampled(line(12), line(6)), np.array([1, 0, 2, -1])
    np.testing.assert_allclose(fine.network()(picture.repeat(3))[1::3], coarse.network()(picture))
    with pytest.raises(ValueError, match="positions for 2 layers"):
        coarse.resampled(line(12))
    with pytest.raises(ValueError, match="dimensions=2, needs a feed-forward CPPN with inputs=4"):
        coarse.resampled(grid(2, 2), grid(2, 2))


def test_the_keras_model_agrees_and_reloads(population, tmp_path):
    import keras

    population[0].to_keras().save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(model(INPUTS), population[0].network()(INPUTS), atol=1e-9)


def test_substrates_genomes_and_populations_round_trip_through_files(population, tmp_path):
    for thing in DEEP, population[0]:
        thing.save(tmp_path / "file")
        assert type(thing).load(tmp_path / "file") == thing
    assert DEEP.resampled(*(2 * positions for positions in DEEP.positions)) != DEEP
    population.save(tmp_path / "file")
    loaded = neat.Population.load(tmp_path / "file")
    assert (list(loaded), loaded.best) == (list(population), population.best)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"format": "other"}, "It has 'other'"),
        ({"layers": []}, "number of layers"),
        ({"layers": [{"positions": [[0, 0, 0]], "activation": "exec"}]}, "activation"),
        ({"inputs": [[0, 0, None]]}, "Positions must be numbers"),
    ],
)
def test_a_corrupt_file_is_rejected(change, message):
    with pytest.raises(FormatError, match=message):
        Substrate.from_json(json.dumps(DEEP.to_dict() | change))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Substrate(line(2), grid(2, 2)), r"dimensions, got \[1, 2\]"),
        (lambda: Substrate([0, 1], line(1)), "neurons, dimensions"),
        (lambda: Substrate([[math.nan]], line(1)), "finite"),
        (lambda: Substrate(Layer(line(2)), line(1)), "positions alone"),
        (lambda: Substrate(line(2), line(1), features=["distanse"]), "mean 'distance'"),
        (lambda: Substrate(grid(100, 100), grid(100, 100)), "at most 33554432 links"),
        (lambda: grid(10**6, 10**6), "at most 1000000 coordinates"),
        (lambda: run_neat(pytest.fail, inputs=3), "does not have inputs=3"),
        (lambda: run_neat(pytest.fail, recurrent=True), "feed-forward"),
        (lambda: run_neat(pytest.fail, substrate=line(2)), "must be a neat.Substrate"),
    ],
)
def test_an_invalid_argument_is_reported_before_any_work(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_cppn_activations_are_the_default_unless_overridden():
    def resolve_settings(**options):
        return neat.Population(3, 2, size=2, substrate=DEEP, **options).settings

    assert "gauss" in resolve_settings(settings=neat.Settings(elites=2)).hidden_activations
    assert resolve_settings(hidden_activations="sigmoid").hidden_activations == ("sigmoid",)
    assert resolve_settings(
        settings=neat.Settings(output_activations="sin")
    ).output_activations == ("sin",)


def test_results_are_independent_of_groups_and_workers(compute_xor_error, monkeypatch):
    expected = list(run_neat(compute_xor_error, generations=4).population)
    assert list(run_neat(compute_xor_error, generations=4, workers=2).population) == expected
    monkeypatch.setattr(decoding, "GROUP_BYTES", 2000)
    result = run_neat(compute_xor_error, generations=4, batch=True)
    assert list(result.population) == expected
    assert sum(map(len, result.population.ask_in_groups())) == 20
    with pytest.raises(ValueError, match="ask_in_groups"):
        result.population.ask()


def test_memory_does_not_grow_with_the_population(population, monkeypatch):
    monkeypatch.setattr(decoding, "GROUP_BYTES", 2**22)

    def measure_peak(size):
        tracemalloc.start()
        options = {"inputs": 121, "outputs": 121, "substrate": boxes.SUBSTRATE, "batch": True}
        run_neat(boxes.TRAINING_SCENES.compute_error, size=size, generations=1, **options)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    measure_peak(2)  # Compiling takes memory too.
    assert measure_peak(100) < 1.2 * measure_peak(10)


@pytest.mark.parametrize("episodes", [None, 2])
def test_a_run_resumes_and_reports(compute_xor_error, tmp_path, episodes):
    def run_case(generations, **options):
        fitness = lambda network, seed=0: compute_xor_error(network)  # noqa: E731
        return run_neat(fitness, generations=generations, episodes=episodes, **options)

    run_case(2, directory=tmp_path)
    resumed, uninterrupted = run_case(5, directory=tmp_path), run_case(5)
    assert (resumed.best, list(resumed.population)) == (
        uninterrupted.best,
        list(uninterrupted.population),
    )
    saved = neat.HyperGenome.load(tmp_path / "best.json")
    assert compute_xor_error(saved.network()) == pytest.approx(resumed.best.score)
    events = EventAccumulator(str(tmp_path / "tensorboard/neat")).Reload()
    assert [e.value for e in events.Scalars("best")] == pytest.approx(uninterrupted.history["best"])
    assert events.Images("champion")
    for other in None, Substrate(line(2), line(4), line(1)):
        with pytest.raises(DirectoryError, match="another substrate"):
            run_case(6, directory=tmp_path, substrate=other)


def test_the_xor_example(capsys):
    hyper_xor.main([])
    lines = capsys.readouterr().out.splitlines()
    assert [round(float(line.split()[-1])) for line in lines] == [0, 1, 1, 0]


def test_the_boxes_example_generalizes_to_unseen_scenes_and_a_finer_grid(capsys, tmp_path):
    boxes.main(["--generations", "15", "--picture", str(tmp_path / "boxes.png")])
    coarse, fine = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert max(coarse, fine) < 1
    assert (tmp_path / "boxes.png").exists()
    assert (boxes.TRAINING_SCENES.images.sum(axis=(1, 2)) == [10] * 75).all()
