import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import evolution as ev
from evolution import neat
from evolution.core.errors import DirectoryError, SearchError
from evolution.neat.settings import LEGACY_VALUES


def run_neat(fitness, **options):
    defaults = {"inputs": 2, "outputs": 1, "size": 30, "seed": 0, "verbose": False}
    return neat.evolve(fitness, **defaults | {"direction": "minimize"} | options)


def assert_same_result(result, other):
    assert result.best == other.best
    assert list(result.population) == list(other.population)
    assert result.population.species.tolist() == other.population.species.tolist()
    np.testing.assert_equal(result.history, other.history)


def run_script(code):
    """Run ``code`` in a new process without a file or a ``__main__`` guard, as a notebook does."""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_run_depends_on_the_seed_but_not_on_batching(compute_xor_error):
    result = run_neat(compute_xor_error, generations=8)
    assert_same_result(result, run_neat(compute_xor_error, generations=8, batch=True))
    assert result.best != run_neat(compute_xor_error, generations=8, seed=1).best
    assert result.best.score == compute_xor_error(result.best.genome.network())
    assert (result.stop_reason, result.generations, result.evaluations) == ("generations", 8, 240)


def test_one_direction_governs_selection_stagnation_and_stopping(compute_xor_error):
    options = {"batch": True, "stagnation": 2, "size": 150}
    low = run_neat(compute_xor_error, target=0.01, **options)
    high = run_neat(
        lambda nets: -compute_xor_error(nets), target=-0.01, direction="maximize", **options
    )
    assert low.stop_reason == high.stop_reason == "target"
    assert low.best.score == -high.best.score <= 0.01
    assert list(low.population) == list(high.population)


def test_a_run_continues_when_every_species_stagnates():
    result = run_neat(lambda network: 1.0, generations=30, stagnation=1)
    assert (result.stop_reason, result.best.score, len(result.population)) == ("generations", 1, 30)


def test_all_nan_scores_are_reported():
    with pytest.raises(SearchError, match="Every score in 3 generations was NaN"):
        run_neat(lambda network: np.nan, generations=3)


@pytest.mark.parametrize("episodes", [None, 2])
def test_a_resumed_run_equals_an_uninterrupted_one(compute_xor_error, tmp_path, episodes):
    def compute_fitness(network, seed=0):
        return compute_xor_error(network) + seed % 7 / 100

    expected = run_neat(compute_fitness, generations=9, episodes=episodes)
    for generations in 4, 9, 9:
        result = run_neat(
            compute_fitness, generations=generations, episodes=episodes, directory=tmp_path
        )
    assert_same_result(result, expected)
    assert neat.Genome.load(tmp_path / "best.json") == expected.best.genome


def test_a_run_with_no_seed_resumes_with_the_one_that_it_sampled(compute_xor_error, tmp_path):
    seed = run_neat(compute_xor_error, generations=2, seed=None, directory=tmp_path).seed
    run_neat(compute_xor_error, generations=3, seed=seed, directory=tmp_path)
    resumed = run_neat(compute_xor_error, generations=5, seed=None, directory=tmp_path)
    assert_same_result(resumed, run_neat(compute_xor_error, generations=5, seed=seed))


def test_a_resume_may_raise_the_target_but_not_change_the_problem(compute_xor_error, tmp_path):
    options = {"size": 150, "batch": True, "directory": tmp_path}
    first = run_neat(compute_xor_error, target=1.9, **options)
    assert run_neat(compute_xor_error, target=0.5, **options).generations > first.generations
    other = type("Other", (neat.Population,), {})
    for change in {"inputs": 3}, {"outputs": 2}, {"elites": 7}, {"strategy": other}:
        with pytest.raises(DirectoryError, match=next(iter(change))):
            run_neat(compute_xor_error, **options | change)


def test_branch_continues_from_a_retained_generation_without_modifying_it(
    compute_xor_error, tmp_path
):
    old, branch = tmp_path / "old", neat.Branch(tmp_path / "old", 4)
    result = run_neat(compute_xor_error, generations=7, directory=old, keep_every=2)
    before = {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}
    assert neat.Population.load(old, 6).generation == 6
    assert_same_result(run_neat(compute_xor_error, generations=7, branch=branch), result)
    other = run_neat(
        compute_xor_error, generations=7, branch=branch, directory=tmp_path / "new", elites=3
    )
    assert list(other.population) != list(result.population)
    assert list(other.history["mean"][:4]) == list(result.history["mean"][:4])
    assert {path: path.read_bytes() for path in old.rglob("*") if path.is_file()} == before


def test_a_new_process_resumes_branches_and_loads_exactly(tmp_path):
    """Numba caches dtypes per process, so only a new process tests the loaded ones."""

    def compute_fitness(network):
        return network([1, -1])[0]

    run_neat(compute_fitness, generations=4, directory=tmp_path, keep_every=2)
    run_script(f"""
from evolution import neat
old, fitness = {str(tmp_path)!r}, lambda network: network([1, -1])[0]
options = dict(inputs=2, outputs=1, size=30, direction="minimize", generations=5)
loaded = neat.Population.load(old)
loaded.tell([fitness(network) for network in loaded.ask()])
loaded.save(old + "/loaded.npz")
neat.evolve(fitness, branch=neat.Branch(old, 2), **options).population.save(old + "/branch.npz")
neat.evolve(fitness, directory=old, **options)
""")
    uninterrupted = list(run_neat(compute_fitness, generations=5).population)
    for name in "loaded.npz", "branch.npz", "checkpoint.npz":
        assert list(neat.Population.load(tmp_path / name)) == uninterrupted


@pytest.mark.parametrize("episodes", [None, 2])
def test_a_branch_scores_its_champion_by_its_own_fitness(compute_xor_error, tmp_path, episodes):
    run_neat(
        lambda net, _=0: compute_xor_error(net),
        generations=3,
        episodes=episodes,
        directory=tmp_path,
    )
    options = {"episodes": episodes, "branch": neat.Branch(tmp_path), "target": 3}
    result = run_neat(lambda net, _=0: 10 - compute_xor_error(net), generations=6, **options)
    assert (result.stop_reason, result.generations) == ("generations", 6)
    assert result.best.score == pytest.approx(10 - compute_xor_error(result.best.genome.network()))
    assert result.best.generation > 3
    assert result.population.species["record"].max() < -6


@pytest.mark.parametrize("episodes", [None, 2])
@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("generations", [4, 6])
def test_a_resume_with_another_fitness_evaluates_the_champion_again(
    compute_xor_error, tmp_path, episodes, batch, generations
):
    options = {"episodes": episodes, "batch": batch, "directory": tmp_path}
    run_neat(lambda net, _=0: compute_xor_error(net), generations=4, **options)
    options |= {"generations": generations, "target": 3}
    result = run_neat(lambda net, _=0: 10 - compute_xor_error(net), **options)
    assert result.stop_reason == "generations"
    assert result.best.score == pytest.approx(10 - compute_xor_error(result.best.genome.network()))
    assert neat.load(tmp_path).best == result.best
    assert result.population.species["record"].max() < -6


def test_a_resume_uses_the_values_that_its_defaults_resolved_to(compute_xor_error, tmp_path):
    def compute_fitness(network, seed):
        return compute_xor_error(network), network([0, 1])

    options = {"episodes": 1, "generations": 4}
    # As if an earlier version had these defaults.
    stored = {"size": 20, "elites": 3, "retests": 4, "novelty": neat.Novelty(additions=2)}
    run_neat(compute_fitness, directory=tmp_path, **stored | options | {"generations": 2})
    resumed = run_neat(compute_fitness, directory=tmp_path, size=None, novelty=True, **options)
    assert_same_result(resumed, run_neat(compute_fitness, **stored | options))
    with pytest.raises(DirectoryError, match=r"settings\.elites \(3 there, 1 here"):
        run_neat(compute_fitness, directory=tmp_path, size=None, novelty=True, elites=1, **options)


def test_a_run_that_predates_a_setting_resumes_with_its_legacy_value(
    compute_xor_error, tmp_path, monkeypatch
):
    to_dict = neat.Settings.to_dict
    with monkeypatch.context() as patch:
        patch.setattr(
            neat.Settings,
            "to_dict",
            lambda self: {key: value for key, value in to_dict(self).items() if key != "elites"},
        )
        run_neat(compute_xor_error, generations=2, elites=2, directory=tmp_path)
    monkeypatch.setitem(LEGACY_VALUES, "elites", 2)
    assert neat.load(tmp_path).population.settings.elites == 2
    resumed = run_neat(compute_xor_error, generations=5, directory=tmp_path)
    assert_same_result(resumed, run_neat(compute_xor_error, generations=5, elites=2))


def test_a_checkpoint_with_a_newer_schema_is_rejected(tmp_path):
    checkpoint = neat.Population(2, 1, size=4).create_checkpoint()
    checkpoint.values["version"] += 1
    (tmp_path / "saved.npz").write_bytes(checkpoint.to_bytes())
    with pytest.raises(ev.FormatError, match="Upgrade"):
        neat.Population.load(tmp_path / "saved.npz")


SINE_X = np.linspace(-2, 2, 20)[:, None]


def compute_sine_error(networks):
    return np.square(networks(SINE_X)[..., 0] - 0.5 - 0.4 * np.sin(2 * SINE_X[:, 0])).mean(axis=-1)


def count_wins(networks, seed=0):
    errors = compute_sine_error(networks)
    return (errors[:, None] < errors).sum(axis=1)


@pytest.mark.parametrize("options", [{}, {"elites": 0}, {"episodes": 1, "retests": 2}])
def test_relative_scores_give_a_strong_member_of_the_final_population(options):
    result = neat.evolve(
        count_wins,
        inputs=1,
        outputs=1,
        batch=True,
        generations=60,
        seed=0,
        verbose=False,
        **options,
    )
    error = compute_sine_error(result.best.genome.network())
    assert result.best.generation >= 60
    assert error <= np.quantile(compute_sine_error(result.population.ask()), 0.1)


def test_ask_and_tell_follows_relative_scores_across_a_save(tmp_path):
    population = neat.Population(1, 1, seed=0)
    for _ in range(10):
        population.tell(count_wins(population.ask()))
        population.save(tmp_path / "saved.npz")
        population = neat.Population.load(tmp_path / "saved.npz")
    assert population.best.generation == 10


def test_a_batch_fitness_may_skip_members_after_one_reaches_the_target(compute_xor_error):
    calls = []

    def compute_fitness(networks):
        errors = compute_xor_error(networks)
        calls.append(len(errors))
        if errors.min() <= 0.5:
            errors[errors.argmin() + 1 :] = 4
        return errors

    for seed in range(5):
        calls.clear()
        result = run_neat(compute_fitness, batch=True, size=150, target=0.5, seed=seed)
        assert (result.stop_reason, sum(calls)) == ("target", result.evaluations)


def test_a_deterministic_fitness_is_called_once_per_member(compute_xor_error):
    calls = []
    result = run_neat(lambda net: calls.append(net) or compute_xor_error(net), size=150, target=1.0)
    assert (result.stop_reason, len(calls)) == ("target", result.evaluations)


def test_branch_keeps_the_adapted_threshold_unless_overridden(compute_xor_error, tmp_path):
    options = {"generations": 3, "threshold_step": 0.0, "branch": neat.Branch(tmp_path)}
    adapted = run_neat(compute_xor_error, generations=2, directory=tmp_path).population.threshold
    assert run_neat(compute_xor_error, **options).population.threshold == adapted != 3
    assert run_neat(compute_xor_error, threshold=50, **options).population.threshold == 50


def test_load_restores_the_result(tmp_path):
    result = run_neat(lambda net, seed: seed % 5, generations=3, episodes=1, directory=tmp_path)
    assert_same_result(loaded := ev.load(tmp_path), result)
    assert (loaded.stop_reason, loaded.seed, loaded.directory) == ("generations", 0, tmp_path)


def test_a_fitness_may_return_an_array_of_one_and_have_any_attribute():
    def compute_fitness(network):
        return network([0, 1])

    compute_fitness.episodes = 3
    result = run_neat(compute_fitness, generations=2)
    assert [result.best.score] == compute_fitness(result.best.genome.network())


def test_a_champion_starts_a_run_and_a_substrate_supplies_inputs_and_outputs(compute_xor_error):
    substrate = neat.Substrate(neat.line(2), neat.line(1))
    options = {"substrate": substrate, "inputs": None, "outputs": None, "generations": 1}
    best = run_neat(compute_xor_error, **options).best
    for start in best, best.genome:
        assert neat.Population(2, 1, substrate=substrate, start=start)[0] == best.genome


def test_tensorboard_shows_scores_species_and_the_champion(compute_xor_error, tmp_path):
    result = run_neat(compute_xor_error, generations=4, directory=tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard/neat")).Reload()
    for name in "best", "mean", "species":
        assert [e.value for e in events.Scalars(name)] == pytest.approx(result.history[name])
    assert events.Images("champion")
    assert events.Histograms("species_sizes")


def test_a_generation_uses_the_same_episodes_and_a_champion_fresh_ones():
    seeds = []
    run_neat(lambda net, seed: seeds.append(seed) or 1.0, generations=2, episodes=2, retests=5)
    counts = [seeds.count(seed) for seed in dict.fromkeys(seeds)]
    assert counts == [30, 30, *[1] * 5, 30, 30, *[1] * 5]


def test_an_overestimated_score_neither_ends_the_run_nor_is_reported():
    luck = np.random.default_rng(0)
    result = run_neat(lambda net, _: luck.random(), target=0.1, generations=10, episodes=1)
    assert result.stop_reason == "generations"
    assert result.population.best.score < 0.1 < 0.3 < result.best.score


@pytest.mark.parametrize("episodes", [None, 1])
def test_the_reported_score_of_pure_noise_is_unbiased(episodes):
    rng = np.random.default_rng(0)
    options = {"episodes": episodes, "generations": 15, "size": 10, "target": -0.2}
    results = [run_neat(lambda net, _=0: rng.normal(), seed=seed, **options) for seed in range(20)]
    assert {result.stop_reason for result in results} == {"generations"}
    assert abs(np.mean([result.best.score for result in results])) < 0.12


@pytest.mark.parametrize("seed", range(5))
def test_noisy_target_is_confirmed_on_new_episodes(compute_xor_error, seed):
    def compute_fitness(networks, episode):
        return compute_xor_error(networks) + np.random.default_rng(episode).normal(0, 1)

    result = run_neat(compute_fitness, batch=True, episodes=2, target=1.0, size=150, seed=seed)
    assert result.stop_reason == "target"
    assert max(result.best.score, compute_xor_error(result.best.genome.network())) <= 1.0


def test_a_callback_stops_the_run_and_the_same_call_resumes(compute_xor_error, tmp_path):
    class StopAtThird(ev.Callback):
        def on_generation_end(self, generation, metrics):
            return generation == 3

    options = {"generations": 5, "directory": tmp_path, "callbacks": [StopAtThird()]}
    stopped = run_neat(compute_xor_error, **options)
    assert (stopped.stop_reason, stopped.generations) == ("callback", 3)
    assert_same_result(
        run_neat(compute_xor_error, **options), run_neat(compute_xor_error, generations=5)
    )


def test_a_subclass_replaces_a_step(compute_xor_error):
    class Unspeciated(neat.Population):
        def speciate(self, ranking):
            return np.zeros(self.size, int)

    result = run_neat(compute_xor_error, generations=5, strategy=Unspeciated, threshold=0.01)
    assert set(result.history["species"]) == {1}


@pytest.mark.parametrize(
    ("fitness", "options", "message"),
    [
        (lambda network: None, {}, "must return one number, got None"),
        (lambda network: network([[0, 1]] * 2), {}, "must return one number, got array"),
        (lambda network: (1.0, [2.0]), {}, "give novelty=True"),
        (lambda network: 1.0, {"episodes": 2}, r"fitness\(network, seed\)"),
        (pytest.fail, {"population_size": 3}, "Did you mean 'size'"),
        (pytest.fail, {"inputs": None}, "Give inputs="),
        (lambda networks: [1.0], {"batch": True}, "30 scores"),
        (3, {}, "fitness must be a function"),
        (pytest.fail, {"generation": 3}, "Did you mean 'generations'"),
        (pytest.fail, {"strategy": "mine"}, "subclass of neat.Population"),
        (lambda network, seed: 1.0, {}, "give episodes"),
        (pytest.fail, {"retests": 3}, "give episodes"),
        (pytest.fail, {"keep_every": 3}, "needs a directory"),
        (pytest.fail, {"workers": 0}, "workers"),
    ],
)
def test_an_invalid_call_is_reported(fitness, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_neat(fitness, **options)


def test_workers_give_the_same_run_from_a_notebook_and_leave_no_process(tmp_path):
    same, *pids = run_script(f"""
import os, pathlib
from evolution import neat
folder = pathlib.Path({str(tmp_path)!r})
def fitness(network, seed):
    (folder / str(os.getpid())).touch()
    return network([seed % 3, 1])[0]
one, two = (
    neat.evolve(fitness, inputs=2, outputs=1, generations=3, seed=0, episodes=2, workers=count)
    for count in (1, 2)
)
print(one.best == two.best and list(one.population) == list(two.population))
print(*(path.name for path in folder.iterdir()))
""")
    assert (same, len(pids)) == ("True", 3)
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_a_saved_genome_scores_the_same_in_a_new_process_with_no_tensorflow(
    make_mutated_population, tmp_path
):
    genome = make_mutated_population(recurrent=True)[0]
    genome.save(tmp_path / "genome.json")
    score, *heavy = run_script(f"""
import sys
from evolution import neat
network = neat.Genome.load({str(tmp_path / "genome.json")!r}).network()
neat.evolve(lambda net: 0, inputs=1, outputs=1, generations=1, directory={str(tmp_path)!r})
print(network([[1, 2, 3]] * 4).sum(), *{{"tensorflow", "keras"}} & set(sys.modules))
""")
    assert float(score) == genome.network()([[1, 2, 3]] * 4).sum()
    assert not heavy
