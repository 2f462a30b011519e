import numpy as np
import pytest
from scipy.spatial.distance import cdist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from evolution import neat
from evolution.core.errors import DirectoryError
from evolution.neat import Archive, Novelty, novelty
from examples import maze

INPUTS, TARGETS = [[0, 0], [0, 1], [1, 0], [1, 1]], np.array([0, 1, 1, 0])


def compute_error_and_outputs(networks, seed=None):
    outputs = networks(INPUTS)[..., 0]
    return np.abs(outputs - TARGETS).sum(axis=-1), outputs


def run_neat(fitness=compute_error_and_outputs, **options):
    task = {"inputs": 2, "outputs": 1, "novelty": True, "direction": "minimize", "generations": 6}
    return neat.evolve(fitness, **task | {"size": 20, "seed": 0, "verbose": False} | options)


def assert_same_result(result, other):
    assert (result.best, list(result.population)) == (other.best, list(other.population))
    np.testing.assert_equal(result.history, other.history)


@pytest.mark.parametrize("length", [3, 14])
@pytest.mark.parametrize("neighbours", [1, 4, 50])
def test_novelty_is_the_mean_distance_to_the_nearest_others(neighbours, length, monkeypatch):
    monkeypatch.setattr("evolution.neat.novelty._QUERY_BLOCK_SIZE", 4)
    monkeypatch.setattr(novelty, "_MAX_UNINDEXED_COUNT", 7)
    archive = Archive(Novelty(neighbours=neighbours, additions=3))
    for behaviours in np.random.default_rng(0).integers(5, size=(12, 10, length)) + 1e9:
        known = np.vstack([behaviours, archive.behaviours.reshape(-1, length)])
        expected = np.sort(cdist(behaviours, known))[:, 1 : neighbours + 1].mean(axis=1)
        np.testing.assert_allclose(archive.add_generation(behaviours), expected)


def test_the_archive_takes_the_most_novel_and_no_repeats():
    archive = Archive(Novelty(neighbours=1, additions=2))
    archive.add_generation([0, 1, 10, 30])
    archive.add_generation([10, 30, 30, 10])
    assert archive.behaviours.tolist() == [[30], [10]]


def test_a_full_archive_is_downsampled_and_keeps_its_range():
    archive = Archive(Novelty(additions=1, capacity=8))
    for step in range(1, 100):
        archive.add_generation([1, 1, 1 + step])
        assert len(archive) <= 8
    assert archive.behaviours[0] == 2
    assert archive.behaviours.max() > 90


def test_a_behavior_that_is_not_finite_ranks_last_and_is_not_kept():
    archive = Archive(Novelty())
    actual = archive.add_generation([0, np.nan, 2, np.inf, 1e300])
    np.testing.assert_equal(actual, [2, np.nan, 2, np.nan, np.nan])
    assert archive.behaviours.tolist() == [[0], [2]]
    assert np.isnan(Novelty(weight=0.1).blend_ranks(np.arange(5.0), actual)).sum() == 3
    assert np.isnan(archive.add_generation([np.nan, np.nan])).all()


def test_blend_uses_ranks_and_is_scale_invariant():
    fitness, actual = np.array([np.inf, 5e9, -1, -2]), np.array([1, 3, 2, 4]) / 1e6
    winners = [
        Novelty(weight=weight).blend_ranks(fitness, actual).argmax() for weight in (0.1, 0.5, 1)
    ]
    assert winners == [0, 1, 3]


def test_a_weight_of_zero_is_plain_neat(compute_xor_error):
    plain, zero = run_neat(compute_xor_error, novelty=None), run_neat(novelty=Novelty(weight=0))
    assert zero.population.settings == plain.population.settings
    assert list(zero.population) == list(plain.population) != list(run_neat().population)


def test_stagnation_is_disabled_by_default():
    assert run_neat(generations=1).population.settings.stagnation > 10**6
    assert run_neat(generations=1, stagnation=15).population.settings.stagnation == 15


def test_pure_novelty_ignores_the_score_but_returns_the_best_by_it():
    seen = []

    def compute_fitness(network):
        seen.append(compute_error_and_outputs(network))
        return seen[-1]

    low, high = run_neat(compute_fitness), run_neat(direction="maximize")
    assert list(low.population) == list(high.population)
    assert (low.best.score, high.best.score) == (min(s for s, _ in seen), max(s for s, _ in seen))
    assert compute_error_and_outputs(low.best.genome.network())[0] == low.best.score


def test_batches_workers_and_ask_and_tell_are_the_same_run():
    def evaluate_in_worker(networks):  # A worker cannot import this module.
        outputs = networks(INPUTS)[..., 0]
        return outputs.sum(axis=-1), outputs

    result = run_neat()
    assert_same_result(run_neat(batch=True), result)
    assert_same_result(
        run_neat(batch=True, workers=2, fitness=evaluate_in_worker), run_neat(evaluate_in_worker)
    )
    population = neat.Population(2, 1, size=20, novelty=True, direction="minimize", seed=0)
    for _ in range(6):
        population.tell(*compute_error_and_outputs(population.ask()))
    assert list(population) == list(result.population)


@pytest.mark.parametrize(
    "options",
    [
        {"novelty": Novelty(weight=0.7, capacity=12)},
        {"episodes": 2, "substrate": neat.Substrate(neat.line(2), neat.line(2), neat.line(1))},
    ],
)
def test_a_run_resumes_with_its_archive_and_reports_it(tmp_path, options):
    run_neat(generations=4, directory=tmp_path, **options)
    result = run_neat(**options)
    assert_same_result(run_neat(directory=tmp_path, **options), result)
    archive = neat.Population.load(tmp_path).archive
    np.testing.assert_equal(archive.behaviours, result.population.archive.behaviours)
    events = EventAccumulator(str(tmp_path / "tensorboard/neat")).Reload()
    for name in "novelty", "archive":
        assert [e.value for e in events.Scalars(name)] == pytest.approx(result.history[name])
    assert events.Images("behaviours")
    with pytest.raises(DirectoryError, match=r"novelty\.weight"):
        run_neat(directory=tmp_path, **options | {"novelty": Novelty(weight=0.2)})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Novelty(weight=2), "weight must be between 0 and 1"),
        (lambda: run_neat(novelty=0.5), "True or a neat.Novelty"),
        (lambda: run_neat(lambda net: 1.0), r"must return \(score, behaviour\)"),
        (lambda: run_neat(lambda net: ([1, 2], 1.0)), "one number"),
        (lambda: run_neat(lambda net: (1.0, "left")), "rows of numbers"),
        (lambda: run_neat(lambda net: (1.0, [0] * (1 + len(net.genome.hidden)))), "same length"),
        (lambda: run_neat(lambda net: (1.0, np.zeros(10_001))), "between 1 and 10000"),
        (
            lambda: run_neat(lambda nets: (np.ones(20), np.ones((2, 20))), batch=True),
            "20 behaviours",
        ),
        (lambda: neat.Population(1, 1, size=2).tell([0, 1], [0, 1]), "give novelty=True"),
        (lambda: neat.Population(1, 1, size=2, novelty=True).tell([0, 1]), "scores, behaviours"),
        (lambda: Archive(Novelty(), [[0, 1]]).measure([[0, 1, 2]]), "it was 2, and is 3"),
    ],
)
def test_an_invalid_argument_is_reported(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


def test_range_finders_and_walls_match_the_map():
    robots, seen = maze.Robots.create_at_start(1), np.empty((maze.INPUTS, 1))
    maze.read_sensors(robots, seen)
    np.testing.assert_allclose(seen[[0, 4, 5], 0], [1, 0.16, 0.31])
    assert seen[6:, 0].tolist() == [0, 0, 0, 1]
    for _ in range(50):
        maze.move_robots(robots, np.array([[0.5, 0.0]]))  # Straight back, toward the wall at x = 5.
    assert 0 <= robots.x[0] - 5 - maze.RADIUS < maze.TOP_SPEED


def test_novelty_escapes_the_local_optimum_of_fitness(capsys, tmp_path):
    # Most seeds solve it this soon, and which ones do changes with any change to NEAT.
    assert any(
        "solved" in maze.format_result(maze.run_search(1, seed, 150, None)[0])
        for seed in range(1, 6)
    )
    maze.main(["--generations", "50", "--picture", str(tmp_path / "maze.png")])
    _, by_fitness = capsys.readouterr().out.splitlines()
    assert "short" in by_fitness
    assert (tmp_path / "maze.png").exists()
