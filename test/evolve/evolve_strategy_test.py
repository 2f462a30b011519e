import math
import statistics

import pytest
from genomes import create_hierarchy

import evolution as ev
from evolution import layers as L
from evolution.evolve.ranking import compute_pareto_front

SHAPE = 16, 16, 3
BITS = ev.FixedEdge.chain(
    *(ev.OneOf({"off": L.Dense(2), "on": L.Dense(3)}, name=f"bit{i}") for i in range(20))
)
UNGUIDED = ev.AgingEvolution(candidates=1)


def count_ones(genome):
    return list(genome.choices.values()).count("on")


def run_evolution(space=BITS, evaluate=count_ones, **options):
    defaults = {"input_shape": SHAPE, "seed": 0, "strategy": UNGUIDED}
    return ev.aging_evolution(space, evaluate, **defaults | options)


def test_aging_evolution_outperforms_random_search():
    def compute_mean_best(strategy):
        return statistics.mean(
            run_evolution(trials=150, strategy=strategy, seed=s).best.score for s in range(3)
        )

    assert compute_mean_best(UNGUIDED) >= compute_mean_best(ev.RandomSearch()) + 2


def test_surrogate_reduces_trial_count_for_choices_and_widths():
    optimal_widths = 4, 60, 12, 40, 6, 30
    widths = ev.FixedEdge.chain(*[L.Dense(ev.IntRange(2, 64, step=2))] * len(optimal_widths))

    def compute_closeness(genome):
        actual_widths = [part.values["units"] for part in genome.parts.values()]
        return -sum(
            math.log(a / b) ** 2 for a, b in zip(actual_widths, optimal_widths, strict=True)
        )

    for space, evaluate in (BITS, count_ones), (widths, compute_closeness):
        guided = run_evolution(space, evaluate, trials=35, strategy=ev.AgingEvolution())
        assert guided.best.score > run_evolution(space, evaluate, trials=70).best.score


def test_guided_child_records_parent_and_mutations():
    trials = run_evolution(trials=12, strategy=ev.AgingEvolution()).trials
    for trial in trials[6:]:
        before, after = trials[trial.parent].genome.choices, trial.genome.choices
        changed = [name for name in before if before[name] != after[name]]
        assert changed
        assert all(any(f" {name} " in record for record in trial.mutations) for name in changed)


def test_plain_algorithm_allows_duplicates_and_mutates_once():
    small = ev.FixedEdge.chain(*list(BITS.parts.values())[:3])
    trials = run_evolution(small, trials=30, strategy=ev.AgingEvolution.plain(5, 2)).trials
    assert [len(trial.mutations) for trial in trials] == [0] * 5 + [1] * 25


def test_random_search_satisfies_a_tight_constraint():
    limit = ev.MaxParams(ev.lower(create_hierarchy(), SHAPE).param_count // 3)
    trials = run_evolution(
        create_hierarchy(),
        lambda genome: 0,
        trials=6,
        strategy=ev.RandomSearch(),
        constraints=[limit],
    ).trials
    assert [(trial.parent, limit(trial.plan)) for trial in trials] == [(None, None)] * 6


@pytest.mark.parametrize("cost", ["params", "flops"])
def test_pareto_evolution_covers_more_sizes_than_aging_evolution(cost):
    space = ev.FixedEdge.chain(*[L.Conv(ev.IntRange(2, 128, step=2))] * 3)

    def compute_front(strategy):
        study = ev.Study(space, strategy, input_shape=SHAPE, seed=0, inherit=True)
        for _ in range(40):
            trial = study.ask()
            study.tell(trial, sum(math.log(step.shape[-1]) for step in trial.plan.steps))
        return study.pareto_front

    wide, narrow = compute_front(ev.ParetoEvolution(cost)), compute_front(ev.AgingEvolution())
    assert wide[0].flops < narrow[0].flops / 8
    assert len(wide) >= 15


def test_to_frame_returns_trials_and_lineage():
    result = run_evolution(trials=40)
    frame, lineage = result.to_frame(), result.to_frame(lineage_of=result.trials[-1])
    assert list(frame["score"]) == list((frame.filter(like="choice:") == "on").sum(axis=1))
    assert lineage.index[-1] == 39
    assert list(lineage["parent"][1:]) == list(lineage.index[:-1]) != []


def test_three_level_space_mutates_all_cells_together():
    def count_layers(genome):
        return len(ev.lower(genome, SHAPE).steps)

    plain = ev.AgingEvolution.plain(3, 2)
    best = run_evolution(ev.three_level_space(), count_layers, trials=8, strategy=plain).best.genome
    cells = [best.parts[index].motif for index in (1, 3, 5)]
    assert cells[0] == cells[1] == cells[2] != ev.three_level_space().parts[1].motif
    assert ev.from_json(ev.to_json(best)) == best


def test_minimization_preserves_score_sign():
    result = run_evolution(
        evaluate=lambda genome: 100 - count_ones(genome), trials=100, direction="minimize"
    )
    assert result.best.score == min(trial.score for trial in result.trials) <= 84


def test_oldest_trials_are_removed_regardless_of_score():
    strategy = ev.AgingEvolution(size=5, tournament_size=5, candidates=1)
    result = run_evolution(
        evaluate=lambda genome: -count_ones(genome), trials=40, strategy=strategy
    )
    assert result.best.number == 0
    assert all(trial.number - trial.parent <= 5 for trial in result.trials[5:])


def test_seed_determines_trials():
    assert (
        run_evolution(trials=40).trials
        == run_evolution(trials=40).trials
        != run_evolution(trials=40, seed=1).trials
    )


def test_restored_study_proposes_the_same_trials():
    expected = run_evolution(trials=12, strategy=ev.AgingEvolution()).trials
    study = ev.Study(BITS, ev.AgingEvolution(), input_shape=SHAPE, seed=0)
    for trial in expected[:9]:
        study.add_trial(ev.Trial.from_dict(trial.to_dict()))
    for _ in range(3):
        trial = study.ask()
        study.tell(trial, count_ones(trial.genome))
    assert study.trials == expected


def test_trials_are_unique_until_the_space_is_exhausted():
    result = run_evolution(
        ev.FixedEdge.chain(*list(BITS.parts.values())[:3]), trials=50, strategy=None
    )
    assert len({trial.plan.fingerprint for trial in result.trials}) == len(result.trials) == 8
    assert result.stop_reason == "exhausted"


def test_nan_score_fails_trial_and_excludes_it_from_selection():
    result = run_evolution(
        evaluate=lambda genome: math.nan if count_ones(genome) % 2 else count_ones(genome),
        trials=25,
        strategy=None,
    )
    failed = {trial.number for trial in result.trials if trial.state == "failed"}
    assert failed
    assert not failed & {result.best.number, *(trial.parent for trial in result.trials)}


def test_error_propagates_from_first_trial_and_fails_later_trials():
    with pytest.raises(ZeroDivisionError):
        run_evolution(evaluate=lambda genome: 1 / count_ones(genome), trials=9)
    calls = iter(range(-3, 9))
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        result = run_evolution(evaluate=lambda genome: 1 / next(calls), trials=9)
    assert (len(result.complete), result.trials[3].state) == (8, "failed")


def test_trials_satisfy_constraints_and_oversized_start_is_reduced():
    limit = ev.lower(create_hierarchy(), SHAPE).param_count // 2

    def check_depth(plan):
        return ev.Violation("layers", len(plan.steps), 40) if len(plan.steps) > 40 else None

    rules = [ev.MaxParams(limit), ev.MinCount(L.DepthwiseConv, 1), check_depth]
    result = run_evolution(
        create_hierarchy(), lambda genome: len(ev.to_json(genome)), trials=60, constraints=rules
    )
    assert len(result.trials) == 60
    assert not any(rule(ev.lower(t.genome, SHAPE)) for t in result.trials for rule in rules)


def test_infeasible_constraint_error_names_constraint_and_closest_value():
    space = L.Dense(ev.IntRange(2, 64))
    with pytest.raises(ev.ConstraintError, match="MaxParams is 8 where the limit is 5"):
        run_evolution(space, trials=5, constraints=[ev.MaxParams(5)])


def test_pareto_front_contains_best_trial_at_each_size():
    result = run_evolution(trials=60)
    front = result.pareto_front
    assert front[-1].score == result.best.score
    for trial in result.trials:
        assert any(f.param_count <= trial.param_count and f.score >= trial.score for f in front)
    assert [f.score for f in front] == sorted({f.score for f in front})


def test_concurrent_trials_accept_one_result_each():
    study = ev.Study(BITS, ev.AgingEvolution(), input_shape=SHAPE, seed=0, inherit=True)
    first, second = study.ask(), study.ask()
    assert first.genome != second.genome
    study.tell(second, 1)
    with pytest.raises(ValueError, match="not running"):
        study.tell(second, 1)


def test_guided_search_produces_duplicates_only_with_repeats():
    small = ev.FixedEdge.chain(*list(BITS.parts.values())[:5])

    def count_distinct(**options):
        trials = run_evolution(small, trials=25, strategy=ev.AgingEvolution(**options)).trials
        return len({trial.plan.fingerprint for trial in trials})

    assert count_distinct(repeats=True) < 20 < count_distinct() == 25


def test_incremental_pareto_front_equals_recomputed_front():
    study = ev.Study(BITS, ev.ParetoEvolution(), input_shape=SHAPE, seed=0)
    for _ in range(15):
        study.tell(trial := study.ask(), count_ones(trial.genome))
        assert study.pareto_front == compute_pareto_front(study.trials, study.direction)
    with pytest.raises(TypeError, match="mutations must map"):
        ev.ParetoEvolution(mutations=[count_ones])


def test_pending_final_trials_remain_selected_when_dominated():
    study = ev.Study(BITS, strategy := ev.ParetoEvolution(), input_shape=SHAPE, seed=0)
    for _ in range(6):
        study.tell(trial := study.ask(), trial.param_count)
    first, *pending = strategy.select_final_trials(study)
    study.tell(study.ask(first.to_candidate(ev.TrialKind.FINAL)), 1e9)
    assert pending
    assert strategy.select_final_trials(study) == pending
    assert all(trial in strategy.parents(study) for trial in pending)
