"""Family selection, on simulated workers whose losses depend on the family."""

import numpy as np
import pytest

import evolution as ev
from evolution import layers as L
from evolution.core.errors import WorkerLostError

RNG = np.random.default_rng(0)
X, Y = RNG.integers(256, size=(20_000, 8, 8, 1), dtype="uint8"), np.arange(20_000) % 2
FAMILIES = "abcdefgh"


def make_family(label):
    width = ev.IntRange(8, 256, step=8, start=64)
    return ev.FixedEdge.chain(L.Conv(width, name=label), L.Conv(width), L.Dropout(ord(label) / 999))


SPACE = ev.OneOf({label: make_family(label) for label in FAMILIES}, name="family")


@pytest.fixture
def run_search(simulation):
    def run(curves, time_budget="4m", **options):
        """Run a search with each family's loss by round from ``curves``, and 1 by default."""
        rounds = dict.fromkeys(FAMILIES, 0)

        def compute_loss(request, steps):
            family = request.plan.steps[2].path[-1][0]
            losses = curves.get(family, [1.0])
            rounds[family] += 1
            return losses[min(rounds[family], len(losses)) - 1]

        simulation.step_seconds, simulation.compute_loss = None, compute_loss
        options = {"space": SPACE, "seed": 0, "workers": 2, "verbose": False} | options
        return ev.search(X, Y, time_budget=time_budget, **options)

    return run


def list_families(result, kind):
    return "".join(trial.genome.chosen for trial in result.trials if trial.kind == kind)


def test_slow_starting_family_is_selected_by_its_slope(run_search, simulation):
    result = run_search({"c": [0.5, 0.49, 0.48], "f": [0.8, 0.55, 0.5]})
    assert list_families(result, "initial") == FAMILIES
    assert result.best.genome.chosen == "f"
    assert "f: " in str(result)
    assert 0.95 * 240 <= simulation.now <= 1.03 * 240


def test_default_family_is_selected_on_a_tie_and_gets_most_of_the_budget(run_search, simulation):
    result = run_search({"b": [0.995]}, "10m")
    assert result.best.genome.chosen == "a"
    assert simulation.requests[-1].budget.seconds > 0.75 * 600


def test_dominant_family_ends_the_selection_early(run_search):
    result = run_search({"e": [0.5, 0.2]})
    assert sorted(list_families(result, "promotion")) == ["a", "b", "c", "e"]
    assert result.best.genome.chosen == "e"


def test_a_faster_device_gets_a_larger_network(run_search, simulation):
    sizes = []
    for simulation.speed in 3e9, 3e11:
        sizes.append(run_search({}).best.param_count)
    assert sizes[1] > 8 * sizes[0]


def test_evolution_continues_only_from_the_selected_family(run_search):
    result = run_search({"g": [0.5, 0.2]}, "1h")
    children = [trial for trial in result.trials if trial.kind in ("mutation", "control")]
    assert len(children) > 8
    assert {result.trials[trial.parent].genome.chosen for trial in children} == {"g"}


def test_an_interrupted_selection_resumes_with_the_same_trials(run_search, tmp_path):
    expected = run_search({"c": [0.7]}, None, trials=16, workers=1).trials
    for trial_count in 3, 10, 16:
        options = {"trials": trial_count, "workers": 1, "directory": tmp_path}
        resumed = run_search({"c": [0.7]}, None, **options).trials
    assert resumed == expected


def test_infeasible_family_is_excluded(run_search):
    space = ev.OneOf({"a": make_family("a"), "b": L.Conv(999, name="b"), "c": make_family("c")})
    result = run_search({}, space=space, constraints=[ev.MaxParams(5000)])
    assert list_families(result, "initial") == "ac"
    assert max(trial.param_count for trial in result.trials) <= 5000


def test_one_trial_retrains_the_given_genome_unchanged(run_search):
    genome = SPACE.choose("d")
    assert run_search({}, space=genome, trials=1).best.genome == genome


def test_a_perfect_validation_score_ends_the_search(run_search, simulation, monkeypatch):
    monkeypatch.setattr("fake_pool.compute_score", lambda *_: 1.0)
    assert run_search({}, "1h").stop_reason == "converged"
    assert simulation.now < 0.3 * 3600


def make_smooth_images(sample_count, size):
    return RNG.normal(size=(sample_count, size, size, 1)).cumsum(axis=1).cumsum(axis=2)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (np.concatenate([make_smooth_images(200, 12) for _ in range(3)], axis=3), "per_channel"),
        (np.concatenate([make_smooth_images(200, 12) for _ in range(3)], axis=2), "per_tile"),
        (RNG.normal(size=(200, 12, 12, 1)), "rows"),
        (make_smooth_images(200, 12).repeat(3, axis=3), "flattened"),
    ],
)
def test_input_statistics_order_the_default_families(x, expected):
    assert ev.get_default_space(x, Y[:200]).labels[:2] == ("convolutional", expected)


@pytest.mark.parametrize(
    "shape", [(3, 2), (140, 9), (28, 28), (2, 2, 1), (5, 300, 3), (224, 224, 3), (9, 9, 9, 2)]
)
def test_every_default_family_fits_its_input(shape):
    space = ev.get_default_space(RNG.integers(9, size=(20, *shape), dtype="uint8"), Y[:20])
    shape = (*shape, 1) if shape == (28, 28) else shape
    sizes = [ev.lower(space.choose(label), shape).param_count for label in space.labels]
    assert len(sizes) >= 4
    assert max(sizes) < 5e6


@pytest.mark.parametrize("lost_index", [1, 9])
def test_a_family_that_loses_its_worker_is_retried(run_search, simulation, lost_index):
    def inject_fault(request):
        return WorkerLostError("lost") if len(simulation.requests) == lost_index else None

    simulation.inject_fault = inject_fault
    result = run_search({"a": [0.5]})
    (lost,) = (trial for trial in result.trials if trial.error)
    assert lost.genome.chosen == result.best.genome.chosen == "a"


def test_selection_keeps_to_a_budget_that_loading_has_mostly_used(run_search, simulation):
    class DelayStart(ev.Callback):
        def on_run_begin(self, completed_count, best_score):
            simulation.now += 540

    run_search({}, "10m", callbacks=[DelayStart()])
    assert simulation.now <= 1.03 * 600


def test_a_run_of_another_strategy_resumes_with_evolution(run_search, tmp_path):
    run_search({}, None, trials=12, strategy=ev.RandomSearch(), directory=tmp_path)
    trials = run_search({}, None, trials=15, directory=tmp_path).trials
    assert {trial.kind for trial in trials[12:]} <= {"mutation", "control"}


def test_a_resume_may_omit_a_batch_size_that_equals_the_default(run_search, tmp_path):
    run_search({}, None, trials=1, recipe=ev.Recipe(batch_size=128), directory=tmp_path)
    trials = run_search({}, None, trials=2, directory=tmp_path).trials
    assert [trial.hyperparameters["batch_size"] for trial in trials] == [128, 128]
