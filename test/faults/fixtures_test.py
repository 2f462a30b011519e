"""Runs and genomes that an earlier version stored must load, give the same outputs and resume."""

import logging
import math
import random
import shutil

import keras
import numpy as np
import pytest

from benchmarks.faults.fixtures import MODES, VERSION_1_DIRECTORY, compute_stored_outputs

every_version = pytest.mark.parametrize(
    "root", sorted(VERSION_1_DIRECTORY.parent.glob("version-*")), ids=lambda root: root.name
)


@pytest.fixture
def user_keras_session():
    """Train a model and set a dtype policy, and afterwards assert that global state is intact."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    model.train_on_batch(np.ones((1, 1)), np.ones((1, 1)))
    keras.config.set_dtype_policy("mixed_float16")
    state = random.getstate(), np.random.get_state()[1:3]
    yield
    policy = keras.config.dtype_policy().name
    keras.config.set_dtype_policy("float32")
    assert policy == "mixed_float16"
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), state)


@every_version
def test_stored_runs_and_genomes_give_stored_outputs(root):
    actual = compute_stored_outputs(root)
    for name, expected in np.load(root / "answers.npz").items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-3, atol=1e-5, err_msg=name)


def test_multiple_results_predict_without_retracing_warning(monkeypatch):
    tracing = pytest.importorskip(
        "tensorflow.python.eager.polymorphic_function.polymorphic_function"
    )
    monkeypatch.setattr(tracing, "FREQUENT_TRACING_WARNING_MAX_WARNING_PER_DETECTOR", math.inf)
    monkeypatch.setattr(tracing, "FREQUENT_TRACING_WARNING_THRESHOLD", 2)
    log_records = []
    monkeypatch.setattr(logging.getLogger("tensorflow"), "callHandlers", log_records.append)
    for _ in range(2):
        MODES[0].compute_outputs(VERSION_1_DIRECTORY / "layers")
    assert not log_records


@every_version
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
def test_stored_run_resumes(root, mode, tmp_path, request):
    if mode.name == "layers":
        request.getfixturevalue("user_keras_session")
    directory = shutil.copytree(root / mode.name, tmp_path / "run")
    expected_entries = mode.read_history(directory)
    mode.extend_length(1).run_evolution(directory)
    *stored_entries, new_entry = mode.read_history(directory)
    assert stored_entries == expected_entries
    assert getattr(new_entry, "error", None) is None
