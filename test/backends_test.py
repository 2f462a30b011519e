"""Tests of the JAX and PyTorch backends. Run them with ``KERAS_BACKEND`` and no TensorFlow."""

import os
import subprocess
import sys
from importlib.util import find_spec

import keras
import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import evolution as ev
from evolution import layers as L
from evolution import neat, weights
from evolution.data.dataset import Dataset
from evolution.model_import.adoption import import_model

pytestmark = pytest.mark.skipif(bool(find_spec("tensorflow")), reason="TensorFlow is installed.")

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"size": RNG.normal(size=400), "town": RNG.choice(["Ely", "Rye"], 400)})
SOLD = np.where((TABLE["size"] > 0) == (TABLE.town == "Ely"), "yes", "no")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    space, recipe = L.Dense(16, normalize=True), ev.Recipe(trial_steps=30)
    options = {"space": space, "recipe": recipe, "directory": tmp_path_factory.mktemp("run")}
    ev.search(TABLE, SOLD, trials=2, seed=0, verbose=False, **options)
    return ev.load(options["directory"])


def test_search_inherits_weights_and_predicts(run):
    assert [trial.steps for trial in run.trials] == [30, 60]
    assert run.validation_score >= run.best.score
    assert np.mean(run.predict(TABLE) == SOLD) > 0.9


def test_saved_model_accepts_category_indices(run):
    towns, lowercase_towns = run.contract.table.columns[1].categories, TABLE.town.str.lower()
    columns = {
        "size": TABLE["size"].to_numpy(),
        "town": np.array([*map(towns.index, lowercase_towns)]),
    }
    model = keras.saving.load_model(run.directory / "best.keras")
    for inputs in (columns, run.model_inputs(TABLE)):
        outputs = model.predict_on_batch(inputs)
        np.testing.assert_allclose(outputs, run.predict_proba(TABLE), atol=1e-5)


def test_tensorboard_events_contain_scores(run):
    events = EventAccumulator(str(run.directory / "tensorboard/search/best")).Reload()
    assert len(events.Tensors(f"search/{run.metric} by trial")) == 2


def test_keras_and_python_exports_do_not_require_tensorflow(run, tmp_path):
    for name in ("model.keras", "model.py"):
        assert ev.export(run, tmp_path / name, data=TABLE).difference < 1e-5
    with pytest.raises(ev.EvolutionError, match="needs tensorflow"):
        ev.export(run, tmp_path / "model.onnx")


def test_model_supports_import_and_weight_evolution(run):
    x, y = run.encode(TABLE), (SOLD == "no").astype(int)
    assert import_model(run.core_model, Dataset(x, 1 - y).create_task(0)).start.own_head
    result = weights.evolve(run.core_model, x, y, generations=3, seed=0, verbose=False)
    assert result.model.get_weights()[-1].tolist() != run.core_model.get_weights()[-1].tolist()


def test_neat_genome_converts_to_keras():
    genome = neat.Population(2, 1, seed=0).ask()[0].genome
    x = RNG.normal(size=(5, 2))
    outputs = genome.to_keras("float32").predict_on_batch(x)
    np.testing.assert_allclose(outputs, genome.network()(x), atol=1e-5)


def test_missing_backend_error_names_the_backend(run):
    script = "import evolution as ev, sys; ev.load(sys.argv[1]).model"
    env = os.environ | {"KERAS_BACKEND": "tensorflow"}
    process = subprocess.run(
        [sys.executable, "-c", script, run.directory], env=env, capture_output=True, text=True
    )
    assert (
        "tensorflow, which is not installed. Install it, or set KERAS_BACKEND=jax" in process.stderr
    )
