import json
import random
import subprocess
import sys

import keras
import numpy as np
import psutil
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import evolution as ev
from evolution import layers as L


@pytest.fixture(scope="module")
def run(rings, fast_search_options, tmp_path_factory):
    strategy = ev.AgingEvolution(size=2, tournament_size=2)
    directory = tmp_path_factory.mktemp("run")
    options = fast_search_options | {
        "trials": 8,
        "workers": 2,
        "strategy": strategy,
        "directory": directory,
    }
    return ev.search(*rings, constraints=[ev.MaxParams(700)], **options)


def load_events(run, name):
    return EventAccumulator(str(run.directory / "tensorboard" / name)).Reload()


def test_search_learns_and_predicts_the_original_labels(run, rings):
    x, y = rings
    assert run.predict(x).shape == y.shape
    assert np.mean(run.predict(x) == y) > 0.9
    assert run.test_score > 0.85 > 0.4 > run.trivial_score
    np.testing.assert_allclose(run.predict_proba(x).sum(axis=1), 1, atol=1e-5)
    assert (len(run.trials), run.stop_reason) == (8, "trials")


def test_trials_satisfy_constraints_that_the_initial_genome_violates(run):
    assert max(trial.param_count for trial in run.trials) <= 700
    assert run.model.count_params() == run.best.param_count


def test_children_inherit_steps_and_final_training_does_not_lower_the_score(run):
    for trial in run.trials:
        assert trial.steps == 40 + (0 if trial.parent is None else run.trials[trial.parent].steps)
    assert run.validation_score > run.best.score == max(trial.score for trial in run.trials)


def test_saved_model_loads_without_evolution(run, rings, tmp_path):
    np.save(tmp_path / "x.npy", rings[0])
    script = (
        "import sys; sys.modules['evolution'] = None; import keras, numpy as np;"
        "np.save('out.npy', keras.saving.load_model(sys.argv[1])(np.load('x.npy')))"
    )
    subprocess.run(
        [sys.executable, "-c", script, run.directory / "best.keras"], cwd=tmp_path, check=True
    )
    classes = json.loads((run.directory / "best.json").read_text())["classes"]
    predicted = np.array(classes)[np.load(tmp_path / "out.npy").argmax(axis=1)]
    np.testing.assert_array_equal(predicted, run.predict(rings[0]))
    assert {layer.compute_dtype for layer in run.model.layers} == {"float32"}


def test_load_restores_the_result(run, rings):
    loaded = ev.load(run.directory)
    assert (loaded.trials, loaded.best, str(loaded)) == (run.trials, run.best, str(run))
    np.testing.assert_array_equal(loaded.predict_proba(rings[0]), run.predict_proba(rings[0]))


def test_unused_weights_are_deleted(run):
    *of_trials, finished = sorted(file.stem for file in (run.directory / "weights").iterdir())
    assert finished.startswith("finished")
    kept = set(map(int, of_trials))
    latest = sorted(run.trials, key=lambda trial: trial.ended)[-2:]
    assert kept == {trial.number for trial in (*run.pareto_front, *latest, run.best)}
    assert run.model_for(run.pareto_front[0]).count_params() == run.pareto_front[0].param_count
    with pytest.raises(ValueError, match="were not kept"):
        run.model_for(next(trial for trial in run.trials if trial.number not in kept))


def test_retained_trial_is_exported_by_its_number(run, rings, tmp_path):
    small, x = run.pareto_front[0], rings[0].astype("float32")
    before = run.predict_proba(x)
    ev.export(run, tmp_path / "small.keras", trial=small.number)
    outputs = keras.saving.load_model(tmp_path / "small.keras")(x)
    np.testing.assert_array_equal(outputs, run.model_for(small)(x))
    assert not np.allclose(outputs, before)
    np.testing.assert_array_equal(run.predict_proba(x), before)
    assert list(run.to_frame(lineage_of=0).index) == [0]
    with pytest.raises(ValueError, match="no trial 99"):
        run.model_for(99)


def test_no_worker_process_remains(run):
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children()]
    assert not [command for command in commands if "popen_loky" in command]


def test_tensorboard_has_scores_a_graph_and_images(run):
    best = load_events(run, "search/best")
    assert len(best.Tensors("search/accuracy by trial")) == 8
    assert len(load_events(run, "search/each trial").Tensors("search/accuracy by trial")) == 8
    assert best.Tensors("winner/network")
    assert len(best.Graph().node) == len(run.best.plan.steps)
    assert any(node.name.startswith("Dense_") and "/" in node.name for node in best.Graph().node)


def test_every_trial_has_a_curve_and_a_full_row_in_the_hparams_table(run):
    columns = set()
    for trial in run.trials:
        written = load_events(run, f"trials/{trial.number:04}")
        (content,) = written.PluginTagToContent("hparams").values()
        row = parse_session_start_info_plugin_data(content).hparams
        assert row["parameters"].number_value == trial.param_count
        assert written.Tensors("training/training loss")[-1].step == trial.steps
        columns.add(frozenset(row))
    assert len(columns) == 1


def test_global_seed_and_dtype_policy_are_unchanged(run, rings):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        state = random.getstate()
        loaded = ev.load(run.directory)
        assert loaded.predict_proba(rings[0]).dtype == np.float32
        assert loaded.model_for(run.best).output.dtype == "float32"
        assert random.getstate() == state
        assert keras.config.dtype_policy().name == "mixed_float16"
    finally:
        keras.config.set_dtype_policy("float32")


def test_regression_works_in_any_units(rings, fast_search_options):
    x = np.column_stack([rings[0] * [1e-12, 1], np.full(600, 7.0)])
    y = np.column_stack([1e6 + 1e16 * x[:, 0], 1e-10 * (x[:, 1] / 1000 - 5)])
    result = ev.search(x, y, trials=2, metric="r2", **fast_search_options)
    error = np.abs(result.model.predict_on_batch(x) - y).mean(axis=0)
    assert (error < 0.15 * y.std(axis=0)).all()
    assert result.test_score > 0.95
    with pytest.raises(ValueError, match="no probabilities"):
        result.predict_proba(x)


def test_custom_layer_trains_and_loads_with_custom_objects(rings, fast_search_options, tmp_path):
    class Square(keras.Layer):
        def build(self, shape):
            self.scale = self.add_weight(shape=(shape[-1],), initializer="ones")  # With no name.

        def call(self, x):
            return x * x * self.scale

    space = ev.FixedEdge.chain(L.Keras(Square()), L.Dense(8, normalize=True))
    result = ev.search(
        *rings, trials=1, directory=tmp_path, **fast_search_options | {"space": space}
    )
    with pytest.raises(ValueError, match="custom_objects"):
        ev.load(tmp_path).predict(rings[0])
    loaded = ev.load(tmp_path, custom_objects={"Square": Square})
    np.testing.assert_array_equal(loaded.predict(rings[0]), result.predict(rings[0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_buget": 5}, "Did you mean 'time_budget'"),
        ({"time_budget": "soon"}, "time_budget must be"),
        ({"constraints": [ev.MaxParams(5)]}, "MaxParams is .* where the limit is 5"),
        ({"constraints": ev.MaxParams(5)}, "must be a list"),
        ({"constraints": [lambda plan: False]}, "Return None for a network that satisfies"),
        ({"constraints": [ev.MaxCount("MaxPool2D", 0)]}, "Did you mean 'MaxPool"),
        ({"space": L.Conv()}, "needs a signal, an image or a volume"),
        ({"recipe": {"batch_size": 8}}, "must be a Recipe"),
        ({"workers": 0}, "workers must be at least 1"),
    ],
)
def test_invalid_option_raises_before_any_file_is_written(rings, tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ev.search(*rings, directory=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_import_loads_no_slow_library():
    script = (
        "import sys, evolution as ev; ev.search, ev.load;"
        "sys.exit(sorted({'keras', 'tensorflow', 'numba'} & set(sys.modules)) or None)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "loss", ["categorical_crossentropy", keras.losses.SparseCategoricalCrossentropy(True)]
)
def test_loss_incompatible_with_logits_and_one_hot_labels_is_rejected(loss):
    with pytest.raises(ValueError, match="from_logits=True"):
        ev.Recipe(loss=loss)


def test_layer_with_unserialized_weights_is_rejected():
    (layer := keras.layers.Dense(2)).build((None, 3))
    with pytest.raises(ValueError, match="has weights"):
        L.Keras(layer)
