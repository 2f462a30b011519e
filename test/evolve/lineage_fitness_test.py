"""Tests of searches with weight inheritance, on a synthetic learning curve."""

import math
from random import Random

import pytest

import evolution as ev
from evolution import layers as L
from evolution.evolve.heuristic import ArchitectureHeuristic, estimate_step_cost
from evolution.evolve.lineage_fitness import LineageFitness

SHAPE = 32, 32, 3
DROPOUTS = ev.FixedEdge.chain(*[L.Dropout(ev.FloatRange(0.01, 0.9, start=0.1))] * 3)


def run_study(space, loss, trials=40, heuristic=None, **options):
    """Run ``trials`` trials scored by ``loss(plan, age)``, where ``age`` is the lineage length."""
    strategy = ev.AgingEvolution(size=6, tournament_size=6, candidates=45)
    study = ev.Study(space, strategy, input_shape=SHAPE, seed=0, inherit=True, **options)
    study.heuristic = heuristic
    for _ in range(trials):
        trial = study.ask()
        age = 1 + (0 if trial.parent is None else study.trials[trial.parent].steps)
        study.tell(trial, -(value := loss(trial.plan, age)), loss=value, steps=age)
    return study


def get_final_trial(study):
    return study.strategy.select_final_trial(study)


def test_training_gains_and_noise_do_not_replace_initial_genome():
    rng = Random(0)
    study = run_study(DROPOUTS, lambda plan, age: rng.uniform(1, 1.015) / age)
    assert get_final_trial(study).genome == DROPOUTS
    assert get_final_trial(study).steps >= 20


def test_child_that_outperforms_its_control_is_selected():
    def sum_rates(plan):
        return sum(step.arguments["rate"] for step in plan.steps[1:])

    study = run_study(DROPOUTS, lambda plan, age: math.exp(-sum_rates(plan)) / age)
    assert sum_rates(get_final_trial(study).plan) > 0.8


def test_overfitting_lineage_is_selected_at_its_best_step_count():
    study = run_study(DROPOUTS, lambda plan, age: 1 + abs(age - 3), trials=12)
    assert get_final_trial(study).steps == 3


@pytest.mark.parametrize("cost", [1e10, 1e11])
def test_single_convolution_grows_to_the_target_step_cost(cost):
    conv = L.Conv(ev.IntRange(16, 256, step=16, start=32))
    space = ev.MutableEdge([conv, L.MaxPool()], max_vertices=14)
    plan = get_final_trial(
        run_study(space, lambda plan, age: 1 / age, 20, ArchitectureHeuristic(cost, 256, 50_000))
    ).plan
    assert plan.depth >= 5
    assert 0.6 < estimate_step_cost(plan, 256) / cost < 1.6


def test_trial_that_ends_before_the_first_is_not_a_parent():
    study = ev.Study(DROPOUTS, ev.AgingEvolution(), input_shape=SHAPE, seed=0, inherit=True)
    start, second = study.ask(), study.ask()
    study.tell(second, 0.2, loss=2.0)
    assert study.ask().parent is None
    study.tell(start, 0.4, loss=1.5)
    assert study.ask().parent == start.number


def test_heuristic_penalizes_a_channel_bottleneck_in_a_sum():
    deep, heuristic = (
        ev.FixedEdge.chain(*[L.Conv(64)] * 4),
        ArchitectureHeuristic(1e11, 256, 50_000),
    )
    wide, bottlenecked = (
        ev.lower(ev.FixedEdge.parallel(*branches), SHAPE)
        for branches in ((deep, L.Identity()), (L.Identity(), deep))
    )
    assert (wide.output_shape[-1], bottlenecked.output_shape[-1]) == (64, 3)
    assert heuristic(bottlenecked) < heuristic(wide) - 0.4


def test_slow_constraint_is_evaluated_on_few_candidates():
    def count_calls(plan):
        count_calls.calls += 1

    count_calls.calls, count_calls.slow = 0, True
    run_study(DROPOUTS, lambda plan, age: 1 / age, 20, lambda plan: 0, constraints=[count_calls])
    assert 10 <= count_calls.calls <= 30


def test_lineage_fitness_is_independent_of_completion_order():
    rng = Random(0)
    study = run_study(DROPOUTS, lambda plan, age: rng.uniform(1, 1.2) / age)
    shuffled = LineageFitness(study.children)
    for trial in rng.sample(study.trials, len(study.trials)):
        shuffled.add_trial(trial)
    assert len(shuffled) > 30
    assert shuffled == pytest.approx(study.lineage_fitness)
