"""Runs that a release stored must open, predict the stored outputs, and resume."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from faults.stored_runs import (
    GENERATION_COUNT,
    TRIAL_COUNTS,
    compute_outputs,
    load_data,
    run_hyperneat,
    run_search,
)

import evolution as ev

ROOTS = sorted((Path(__file__).parents[1] / "fixtures").glob("version-*/runs"))


@pytest.fixture(params=ROOTS, ids=lambda root: root.parent.name)
def root(request, tmp_path):
    """A writable copy of one format version's runs."""
    return shutil.copytree(request.param, tmp_path / "runs")


def assert_stored_outputs(root, name):
    expected = np.load(root / "answers.npz")[name]
    np.testing.assert_allclose(compute_outputs(root, name), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", [*TRIAL_COUNTS, "hyperneat"])
def test_stored_run_predicts_stored_outputs(root, name):
    assert_stored_outputs(root, name)


@pytest.mark.parametrize("name", TRIAL_COUNTS)
def test_stored_search_loads_all_trials(root, name):
    scores = [trial.score for trial in ev.load(root / name).trials]
    assert scores == np.load(root / "answers.npz")[f"{name}_scores"].tolist()


@pytest.mark.parametrize("name", ["table", "image", "pareto", "folds", "start"])
def test_stored_search_resumes_with_more_trials(root, name):
    stored = ev.load(root / name)
    trial_count = len(stored.trials)
    resumed = run_search(root, name, trial_count + 1)
    assert resumed.trials[:trial_count] == stored.trials
    assert {trial.state for trial in resumed.trials[trial_count:]} == {ev.TrialState.COMPLETE}
    assert resumed.stop_reason == "trials"
    assert resumed.trivial_score == pytest.approx(stored.trivial_score)  # Same test set.
    assert len(resumed.fold_scores or ()) == len(stored.fold_scores or ())
    # Without test_data, the starting model may have been trained on the held-out samples.
    assert (resumed.test_score is None) == (name == "start")


def test_completed_search_resumes_without_training(root):
    stored = ev.load(root / "table")
    resumed = run_search(root, "table", TRIAL_COUNTS["table"])
    assert (resumed.trials, resumed.test_score) == (stored.trials, stored.test_score)
    assert_stored_outputs(root, "table")


def test_interrupted_final_training_resumes(root):
    stored = ev.load(root / "signal")
    assert (stored.stop_reason, stored.test_score) == ("interrupted", None)
    resumed = run_search(root, "signal", TRIAL_COUNTS["signal"])
    assert resumed.trials == stored.trials
    assert resumed.stop_reason == "trials"
    assert resumed.validation_score <= stored.validation_score
    assert np.isfinite(resumed.test_score)


def test_stored_table_model_accepts_model_inputs(root):
    result, (path, _) = ev.load(root / "table"), load_data(root, "table")
    outputs = result.model.predict_on_batch(result.model_inputs(path))
    np.testing.assert_allclose(outputs, np.load(root / "answers.npz")["table"], atol=1e-4)


def test_stored_pareto_front_keeps_its_models(root):
    result = ev.load(root / "pareto")
    sizes = [result.model_for(trial).count_params() for trial in result.pareto_front]
    assert sizes == [trial.param_count for trial in result.pareto_front]


def test_stored_novelty_search_resumes(root):
    stored = ev.load(root / "hyperneat")
    resumed = run_hyperneat(root, GENERATION_COUNT + 1)
    assert resumed.history["mean"].tolist()[:-1] == stored.history["mean"].tolist()
    archive = stored.population.archive.behaviours
    np.testing.assert_array_equal(resumed.population.archive.behaviours[: len(archive)], archive)
