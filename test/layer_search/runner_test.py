"""Time budgets, on a simulated clock and simulated workers."""

import contextlib
import dataclasses
import errno
import gc
import signal

import numpy as np
import pytest
from fake_pool import FakePool

import evolution as ev
from evolution.core.errors import WorkerLostError
from evolution.execution.worker import MessageType, WorkerMessage
from evolution.storage.run_directory import RunDirectory
from evolution.train.messages import ModelState, TrainingResult

X, Y = np.random.default_rng(0).normal(size=(50_000, 2)), np.arange(50_000) % 2


def run_search(time_budget="10m", **options):
    return ev.search(X, Y, time_budget=time_budget, seed=0, workers=2, verbose=False, **options)


@pytest.mark.parametrize(
    ("seconds", "step_seconds"), [(60, 0.1), (600, 0.1), (600, 2), (600, 0.004)]
)
def test_search_completes_final_training_and_testing_within_time_budget(
    simulation, seconds, step_seconds
):
    simulation.step_seconds = step_seconds
    result = run_search(seconds)
    assert 0.95 * seconds <= simulation.now <= 1.02 * seconds
    assert (result.stop_reason, result.test_score) == ("time", 0.5)
    assert result.validation_score > result.best.score


@pytest.mark.parametrize(("step_seconds", "fraction"), [(0.1, 0.25), (0.004, 0.87)])
def test_trials_get_the_time_that_final_training_cannot_use(simulation, step_seconds, fraction):
    simulation.step_seconds = step_seconds
    assert max(trial.ended for trial in run_search().trials) / 600 == pytest.approx(
        fraction, abs=0.03
    )


def test_a_cheaper_child_gets_no_more_steps(simulation):
    trials = run_search().trials
    steps = {
        t.param_count: request.budget.steps
        for t, request in zip(trials[2:], simulation.requests[2:], strict=False)
    }
    assert min(steps) < trials[0].param_count
    assert steps[min(steps)] <= 1.2 * (trials[0].seconds - 2) / simulation.step_seconds


def test_hung_trial_is_recorded_and_leaves_time_for_final_training(simulation):
    simulation.inject_fault = lambda request: "hang" if len(simulation.requests) == 5 else None
    result = run_search()
    assert "still running" in result.trials[4].error
    assert simulation.requests[-1].budget.seconds > 330
    assert simulation.now <= 612


def test_system_suspend_causes_no_timeout_and_uses_no_budget(simulation, monkeypatch):
    wait = FakePool.wait

    def wait_or_sleep(workers, timeout):
        if 60 <= simulation.now < 61:
            simulation.now += 30_000
            workers.due = [(end + 30_000, event) for end, event in workers.due]
        return wait(workers, timeout)

    monkeypatch.setattr(FakePool, "wait", wait_or_sleep)
    assert {trial.state for trial in run_search().trials} == {"complete"}
    assert 30_570 <= simulation.now <= 30_613


def test_resume_repeats_a_trial_after_a_disk_full_error_but_not_a_failure(simulation, tmp_path):
    faults = {3: ev.WorkerError("died"), 6: OSError(errno.ENOSPC, "No space")}
    simulation.inject_fault = lambda request: faults.get(len(simulation.requests))
    with pytest.raises(OSError, match="A disk is full"):
        run_search(None, trials=8, directory=tmp_path)
    trials = run_search(None, trials=8, directory=tmp_path).trials
    assert [trial.number for trial in trials if trial.error] == [2]
    assert (
        len(trials),
        sum(request.seed == simulation.requests[2].seed for request in simulation.requests),
    ) == (8, 1)


def test_budgets_are_cumulative_and_scale_the_trial_duration(simulation, tmp_path):
    first = run_search("1m", directory=tmp_path)
    ended = simulation.now
    assert run_search("1m", directory=tmp_path).trials == first.trials
    assert simulation.now == ended
    second = run_search("10m", directory=tmp_path)
    assert 570 <= simulation.now <= 612
    assert second.trials[-1].seconds - 2 >= 2 * (first.trials[-1].seconds - 2)


def test_failed_final_training_keeps_the_model_and_is_retried(simulation, tmp_path):
    simulation.inject_fault = lambda request: MemoryError("too large") if request.is_final else None
    with pytest.warns(RuntimeWarning, match="Final training failed.*too large"):
        first = run_search(None, trials=4, directory=tmp_path)
    simulation.inject_fault = lambda request: None
    assert run_search(None, trials=4, directory=tmp_path).validation_score > first.validation_score


def test_interrupted_final_training_resumes_from_its_last_checkpoint(
    simulation, tmp_path, monkeypatch
):
    submit, wait = FakePool.submit, FakePool.wait

    def submit_with_a_poor_checkpoint(workers, tag, request, timeout):
        submit(workers, tag, request, timeout)
        if request.is_final:
            poor = TrainingResult(
                -1, 0, ModelState(request.plan, {"kernel": np.ones(1)}, 999), 0.1, (), None
            )
            workers.due.append(
                (simulation.now + 60, WorkerMessage(tag, MessageType.PROGRESS, poor))
            )

    def wait_until_interrupted(workers, timeout):
        if simulation.now > 400:
            raise KeyboardInterrupt
        return wait(workers, timeout)

    with monkeypatch.context() as patch:
        patch.setattr(FakePool, "submit", submit_with_a_poor_checkpoint)
        patch.setattr(FakePool, "wait", wait_until_interrupted)
        first = run_search(directory=tmp_path)
    assert (first.stop_reason, first.validation_score) == ("interrupted", first.best.score)
    run_search(directory=tmp_path)
    assert (simulation.requests[-1].parent.steps, [*simulation.requests[-1].parent.weights]) == (
        999,
        ["kernel"],
    )
    assert not [*tmp_path.glob("weights/unfinished*")]


def test_consecutive_failures_raise_only_without_a_model(simulation):
    simulation.inject_fault = lambda request: ev.WorkerError("died")
    with pytest.raises(ev.SearchError, match=r"Every trial failed.*died"):
        run_search()
    simulation.inject_fault = lambda request: (
        ev.WorkerError("died") if request.parent and not request.is_final else None
    )
    assert run_search("1h").stop_reason == "failures"


def test_fold_searches_divide_the_time_budget_and_are_not_repeated(simulation, tmp_path):
    result = run_search(600, folds=3, directory=tmp_path)
    assert 0.95 * 600 <= simulation.now <= 1.02 * 600
    assert sum(request.is_final for request in simulation.requests) == 4
    assert result.fold_scores == ev.load(tmp_path).fold_scores == [0.5] * 3
    assert "Cross-validated" in str(result)
    simulation.requests.clear()
    run_search(600, folds=3, directory=tmp_path)
    assert not simulation.requests


def test_pareto_evolution_runs_final_training_across_the_front(simulation):
    simulation.score_per_param = 1
    result = run_search(strategy=ev.ParetoEvolution())
    finished = [trial for trial in result.trials if trial.kind == "final"]
    assert len(finished) >= 3
    assert min(t.steps - result.trials[t.parent].steps for t in finished) > 1000
    assert result.pareto_front[0] in finished
    assert 570 <= simulation.now <= 612


def test_failed_trials_of_a_lost_node_do_not_stop_the_search(simulation):
    simulation.inject_fault = lambda request: (
        WorkerLostError("lost") if len(simulation.requests) <= 8 else None
    )
    result = ev.search(X, Y, trials=10, time_budget="10m", seed=0, workers=8, verbose=False)
    assert (result.stop_reason, len(result.trials)) == ("trials", 10)


def test_final_training_resumes_after_the_loss_of_its_worker(simulation):
    losses = [WorkerLostError("lost")]
    simulation.inject_fault = lambda request: losses.pop() if request.is_final and losses else None
    result = run_search(None, trials=4)
    assert not losses
    assert result.validation_score > result.best.score


def test_run_resumes_after_two_disk_full_errors_before_the_first_model(
    simulation, tmp_path, monkeypatch
):
    full, commit = OSError(errno.ENOSPC, "No space"), RunDirectory.commit

    def commit_no_trial(run, records=None, /, **values):
        if records:
            raise full
        commit(run, **values)

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "commit", commit_no_trial)
        for _ in range(2):
            with pytest.raises(OSError, match="A disk is full"):
                run_search(None, trials=1, directory=tmp_path)
    assert len(run_search(None, trials=1, directory=tmp_path).trials) == 1


def test_trial_that_completes_during_sigint_is_stored(simulation, monkeypatch):
    wait = FakePool.wait

    def wait_and_interrupt(workers, timeout):
        if events := wait(workers, timeout):
            signal.raise_signal(signal.SIGINT)
        return events

    monkeypatch.setattr(FakePool, "wait", wait_and_interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        simulation.result = run_search()
    assert simulation.result.stop_reason == "interrupted"
    assert "cut short" in str(simulation.result)
    assert "larger budget" not in str(simulation.result)


def test_gpu_that_the_backend_cannot_use_is_disabled(simulation, monkeypatch, capsys):
    def disable_gpus(workers):
        workers.on_gpus = False
        workers.restart_workers(3)

    monkeypatch.setattr(FakePool, "on_gpus", True)
    monkeypatch.setattr(FakePool, "disable_gpus", disable_gpus, raising=False)
    with pytest.warns(RuntimeWarning, match="pip install.*and-cuda"):
        ev.search(X, Y, trials=1, workers=1)
    assert "on the CPU, in 3 workers" in capsys.readouterr().err


class Recorder(ev.Callback):
    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def on_trial_end(self, trial):
        self.events.append(trial.number)
        return trial.number == self.stop_at

    def on_new_best(self, score):
        self.best_score = score

    def on_run_end(self, stop_reason):
        self.events.append(stop_reason)


def test_callback_receives_every_trial_and_the_best_score(simulation):
    result = run_search(None, trials=4, callbacks=[recorder := Recorder()])
    assert recorder.events == [0, 1, 2, 3, "trials"]
    assert recorder.best_score == result.validation_score


def test_a_callback_stops_the_search_with_a_tested_model_and_the_run_resumes(simulation, tmp_path):
    first = run_search(None, trials=9, directory=tmp_path, callbacks=[Recorder(stop_at=2)])
    assert (first.stop_reason, len(first.trials), first.test_score) == ("callback", 4, 0.5)
    assert len(run_search(None, trials=9, directory=tmp_path).trials) == 9


def test_a_control_keeps_the_hyperparameters_that_its_siblings_mutate(simulation):
    recipe = ev.Recipe(adam_rate=ev.FloatRange(1e-3, 3e-2, log=True))
    trials = run_search(None, trials=40, recipe=recipe).trials
    changed = {kind: set() for kind in ev.TrialKind}
    for trial, request in zip(trials, simulation.requests, strict=False):
        assert request.hyperparameters == trial.hyperparameters
        if trial.parent is not None:
            inherited = trials[trial.parent].hyperparameters.items()
            changed[trial.kind] |= dict(trial.hyperparameters.items() - inherited).keys()
    assert sum(trial.kind == "control" for trial in trials) > 10
    assert (changed["control"], changed["mutation"]) == (set(), {"adam_rate", "weight_decay"})


def test_sigterm_keeps_the_model_of_a_temporary_run(simulation, monkeypatch, tmp_path, capsys):
    class Terminate(ev.Callback):
        def on_trial_end(self, trial):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(SystemExit):
        run_search(callbacks=[Terminate()])
    gc.collect()
    (model_file,) = tmp_path.glob("*/best.keras")
    assert str(model_file) in capsys.readouterr().err


def test_a_run_resumes_with_the_defaults_that_it_began_with(simulation, tmp_path, monkeypatch):
    first = run_search(None, trials=2, directory=tmp_path)
    monkeypatch.setattr("evolution.layer_search.config.build_default_space", None)
    monkeypatch.setattr("evolution.layer_search.stored_config.choose_batch_size", lambda task: 7)
    new_recipe = dataclasses.make_dataclass(
        "NewRecipe",
        [("muon_rate", float, 0.5), ("new_field", int, 1)],
        bases=(ev.Recipe,),
        frozen=True,
        kw_only=True,
    )
    second = run_search(None, trials=4, directory=tmp_path, recipe=new_recipe())
    assert second.trials[:2] == first.trials
    last = second.trials[-1].hyperparameters
    assert (last["batch_size"], last["muon_rate"]) == (256, 0.08)


@pytest.mark.parametrize(
    ("name", "original", "equivalent", "different"),
    [
        ("schedule", lambda p: 1 - p, lambda done: -done + 1, lambda p: 1 + p),
        ("schedule", lambda p: p * 2, lambda p: p + p, lambda p: p**2),
        ("augment", [lambda x, rng: x + 2], [lambda x, rng: 2 + x], [lambda x, rng: x * 2]),
        ("muon_rate", 0.05, 0.05, 0.08),
        ("adam_rate", ev.Choice(0.1, 0.2), ev.Choice(0.1, 0.2), ev.Choice(0.1, 0.3)),
    ],
)
def test_a_resume_compares_a_recipe_by_its_values(
    simulation, tmp_path, name, original, equivalent, different
):
    def resume_with(value, trials):
        return run_search(
            None, trials=trials, directory=tmp_path, recipe=ev.Recipe(**{name: value})
        )

    resume_with(original, 1)
    assert len(resume_with(equivalent, 2).trials) == 2
    with pytest.raises(ev.DirectoryError, match=f"another recipe.{name}"):
        resume_with(different, 3)
