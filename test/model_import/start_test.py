import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers as K

import evolution as ev
from evolution.data.dataset import Dataset
from evolution.model_import.adoption import import_model
from evolution.model_import.reading import read_model

RNG = np.random.default_rng(0)
X = RNG.normal(100, 20, (900, 4)).astype("float32")
Y = (X[:, 0] - 100) * (X[:, 1] - 100) > 0
HELD_OUT = {"validation_data": (X[600:750], Y[600:750]), "test_data": (X[750:], Y[750:])}
OPTIONS = {"seed": 0, "verbose": False, **HELD_OUT}


@pytest.fixture(scope="module")
def model():
    """A frozen backbone that scales its inputs, followed by two trainable layers."""

    @keras.saving.register_keras_serializable("start_test")
    class Doubled(keras.Layer):
        def call(self, x):
            return 2 * x

    keras.utils.set_random_seed(0)
    (scaling := K.Normalization()).adapt(X)
    parts = [scaling, K.Dense(24, activation="relu"), K.BatchNormalization(momentum=0.5), Doubled()]
    backbone = keras.Sequential([keras.Input((4,)), *parts])
    top = [K.Dense(64, activation="relu"), K.Dense(1, activation="sigmoid")]
    trained = keras.Sequential([keras.Input((4,)), backbone, *top])
    trained.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    for _ in range(60):
        trained.train_on_batch(X[:600], Y[:600])
    backbone.trainable = False
    return trained


def test_the_start_model_is_returned_if_training_only_degrades_it(model, tmp_path):
    before = model.get_weights(), model.to_json()
    options = OPTIONS | {
        "recipe": ev.Recipe(adam_rate=30, weight_decay=0, trial_steps=5),
        "directory": tmp_path,
    }
    options |= {"metric": "log_loss"}
    result = ev.search(X[:600], Y[:600], start=model, trials=1, **options)
    assert (result.best.number, result.best.steps) == (0, 0)
    np.testing.assert_allclose(result.predict_proba(X)[:, 1:], model(X), atol=1e-4)
    assert all(map(np.array_equal, before[0], model.get_weights(), strict=True))
    assert before[1] == model.to_json()

    other = keras.models.clone_model(model)
    with pytest.raises(ev.DirectoryError, match="another start"):
        ev.search(X[:600], Y[:600], start=other, trials=1, **options)


def test_model_file_with_frozen_backbone_shrinks_resumes_and_exports(model, tmp_path):
    model.save(file := tmp_path / "mine.keras")
    options = OPTIONS | {"constraints": [ev.MaxParams(700)], "directory": tmp_path / "run"}
    options |= {"recipe": ev.Recipe(trial_steps=40, finish=False)}
    first = ev.search(X[:600], Y[:600], start=file, trials=1, **options)
    result = ev.search(X[:600], Y[:600], start=model, trials=3, **options)
    assert [trial.parent is None for trial in result.trials] == [True, False, False]
    assert result.trials[0] == first.trials[0]
    assert result.model.count_params() <= 700 < model.count_params() / 2
    assert result.test_score > 0.9

    custom_objects = {"Doubled": type(model.layers[0].layers[-1])}
    delivered = keras.saving.load_model(tmp_path / "run/best.keras", custom_objects)
    backbone = delivered.layers[1]
    assert not backbone.trainable_weights
    assert all(
        map(np.array_equal, backbone.get_weights(), model.layers[0].get_weights(), strict=True)
    )
    for name in ("model.py", "model.onnx", "model.tflite"):
        assert ev.export(result, tmp_path / name, data=X[:50]).difference < 1e-3
    with pytest.raises(ev.DirectoryError, match="Pass the run's directory"):
        ev.load(tmp_path / "run/best.keras")

    again = import_model(
        read_model(tmp_path / "run/best.keras"), Dataset(X, Y).create_task(0)
    ).start
    assert again.own_head


def test_numeric_table_is_passed_to_the_model_unchanged(model):
    frame = pd.DataFrame(X, columns=[*"abcd"])
    task = import_model(read_model(model), Dataset(frame, Y).create_task(0)).task
    np.testing.assert_array_equal(task.train.get_inputs(slice(None)), X[task.train.rows])
    with pytest.raises(ValueError, match="'d' holds text"):
        import_model(
            read_model(model),
            Dataset(frame.assign(d=np.where(X[:, 3] > 100, "y", "n")), Y).create_task(0),
        )


@pytest.mark.parametrize("other", [{"space": ev.layers.Dense()}, {"inherit": False}])
def test_options_that_conflict_with_start_raise_value_error(model, other):
    with pytest.raises(ValueError, match="leave out"):
        ev.search(X, Y, start=model, **other)


def test_weight_decay_is_disabled_by_default(tmp_path):
    """Inputs that are always zero get no gradient, so only decay could change their weights."""
    x = np.hstack([X / 100, np.zeros((900, 1), "float32")])
    start = keras.Sequential([keras.Input((5,)), K.Dense(8, activation="tanh"), K.Dense(2)])
    recipe = ev.Recipe(trial_steps=20, finish=False)
    options = {"trials": 2, "seed": 0, "verbose": False, "directory": tmp_path}
    unchanged = {lambda edge, rng: None: 1.0}
    strategy = ev.AgingEvolution(mutations=unchanged)
    result = ev.search(x, Y, start=start, recipe=recipe, strategy=strategy, **options)
    assert result.trials[1].steps == 20
    first = next(layer for layer in result.model_for(result.trials[1]).layers if layer.weights)
    assert sorted(first.get_weights()[0][-1]) == sorted(start.get_weights()[0][-1])
