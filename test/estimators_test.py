"""``ALL_CHECKS=1 pytest test/estimators_test.py`` runs every one of scikit-learn's checks."""

import gc
import os
import pickle
from collections.abc import Generator

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator

import evolution as ev
from evolution.execution.pool import WorkerPool
from evolution.execution.worker import MessageType, WorkerMessage

FAST_CHECKS = {
    "check_complex_data",
    "check_do_not_raise_errors_in_init_or_set_params",
    "check_estimator_cloneable",
    "check_estimator_sparse_matrix",
    "check_estimators_empty_data_messages",
    "check_estimators_unfitted",
    "check_fit1d",
    "check_fit2d_1sample",
    "check_get_params_invariance",
    "check_no_attributes_set_in_init",
    "check_parameters_default_constructible",
    "check_requires_y_none",
    "check_set_params",
    "check_supervised_y_no_nan",
}
FAST_OPTIONS = {"trials": 1, "random_state": 0, "recipe": ev.Recipe(finish=False)}
CHECKS = [
    pytest.param(estimator, check, id=f"{estimator_class.__name__}-{check.func.__name__}")
    for estimator_class in (ev.EvolutionClassifier, ev.EvolutionRegressor)
    for estimator, check in estimator_checks_generator(estimator_class(**FAST_OPTIONS))
    if os.environ.get("ALL_CHECKS") or check.func.__name__ in FAST_CHECKS
]


class InProcessWorkers(WorkerPool):
    """Runs jobs in the test's process, so that a fit does not load TensorFlow in a new worker."""

    colocated_worker_count, target_worker_count, on_gpus = 1, 1, False

    def __init__(self, work, count, **_):
        self._work, self._events = cloudpickle.loads(cloudpickle.dumps(work)), []

    def __len__(self):
        return 1

    @property
    def active_job_count(self):
        return len(self._events)

    def submit(self, tag, job, timeout=None):
        result = self._work(job)
        while isinstance(result, Generator):
            try:
                next(result)
            except StopIteration as stop:
                result = stop.value
        self._events.append(WorkerMessage(tag, MessageType.DONE, result))

    def wait(self, timeout=None):
        events, self._events = self._events, []
        return events

    def restart_workers(self, count):
        pass

    def close(self):
        pass


@pytest.fixture
def in_process_workers(monkeypatch):
    monkeypatch.setattr("evolution.layer_search.search.WorkerPool", InProcessWorkers)


@pytest.mark.parametrize(("estimator", "check"), CHECKS)
def test_scikit_learn_estimator_check(estimator, check, in_process_workers):
    check(estimator)


def test_classifier_fits_table_and_survives_pickling():
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {"city": rng.choice(["Oslo", "Rome", "Riga"], 100), "age": rng.normal(size=100)}
    )
    x.loc[::9, "age"] = np.nan
    y = x["city"].map({"Oslo": "cold", "Rome": "warm", "Riga": "cold"})
    fitted = ev.EvolutionClassifier(**FAST_OPTIONS).fit(x, y)
    expected, pickled = fitted.predict_proba(x), pickle.dumps(fitted)
    del fitted
    restored = pickle.loads(pickled)
    np.testing.assert_array_equal(restored.predict_proba(x), expected)
    assert list(restored.classes_) == ["cold", "warm"]
    assert restored.score(x, y) == 1


def test_unpickled_estimator_keeps_its_run_directory(in_process_workers, tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 3))
    fitted = ev.EvolutionRegressor(**FAST_OPTIONS).fit(x, x[:, 0])
    expected, pickled = fitted.predict(x), pickle.dumps(fitted)
    original_directory = fitted.result_.run_path
    del fitted  # As a joblib worker does once it has returned the estimator.
    gc.collect()
    assert not original_directory.exists()
    result = pickle.loads(pickled).result_
    np.testing.assert_allclose(result.model_for(0).predict_on_batch(x).ravel(), expected, atol=1e-5)
    report = ev.export(result, tmp_path / "model.keras", data=(x, x[:, 0]))
    assert report.scores.original == pytest.approx(result.test_score, rel=1e-3)


def test_regressor_cross_validates_in_pipeline(in_process_workers):
    x = np.random.default_rng(0).normal(size=(200, 3))
    pipeline = make_pipeline(StandardScaler(), ev.EvolutionRegressor(**FAST_OPTIONS))
    assert cross_val_score(pipeline, x, 1000 + x @ [3, -2, 1], cv=2).min() > 0.8
