"""Evolution of arbitrary Keras models, which leaves the original model unmodified."""

import json
from functools import partial

import keras
import numpy as np
import pytest
from keras import layers

from evolution import weights
from evolution.weights.fingerprint import compute_model_fingerprint
from evolution.weights.keras_model import KerasModel

evolve = partial(weights.evolve, size=16, generations=40, seed=0, verbose=False)
GAIN = 2.0


class Residual(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.norm, self.inner, self.head = layers.Normalization(), layers.Dense(4), layers.Dense(3)
        self.norm.build((None, 4))

    def call(self, x):
        x = self.norm(x)
        return self.head(x + self.inner(x))


def build_convolutional_model(x):
    model_layers = [
        layers.Conv1D(4, 2),
        layers.BatchNormalization(),
        layers.Flatten(),
        layers.Dense(3),
    ]
    return keras.Sequential([keras.Input((4, 1)), *model_layers]), x[..., None]


def build_recurrent_model(x):
    return keras.Sequential([keras.Input((2, 2)), layers.SimpleRNN(3)]), x.reshape(-1, 2, 2)


def build_subclassed_model(x):
    model = Residual()
    model(x)
    model.norm.adapt(x)
    return model, x


def build_nested_model(x):
    norm = layers.Normalization()
    norm.adapt(x)
    body = keras.Sequential([keras.Input((4,)), norm, layers.Lambda(lambda x: GAIN * x)])
    return keras.Sequential([keras.Input((4,)), body, layers.Dense(3)]), x


def build_with_named_inputs(x):
    words = np.array(["a", "b", "c"], object)[x[:, :3].argmax(axis=1), None]
    lookup = layers.StringLookup(output_mode="one_hot")
    lookup.adapt(words)
    inputs = {
        "word": keras.Input((1,), dtype="string", name="word"),
        "noise": keras.Input((1,), name="noise"),
    }
    joined = layers.Concatenate()([lookup(inputs["word"]), inputs["noise"]])
    return keras.Model(inputs, layers.Dense(3)(joined)), {"word": words, "noise": x[:, 3:]}


for_every_model = pytest.mark.parametrize(
    "build",
    [
        build_convolutional_model,
        build_recurrent_model,
        build_subclassed_model,
        build_nested_model,
        build_with_named_inputs,
    ],
)


@for_every_model
def test_any_model_evolves_as_a_copy(build, blobs):
    model, x = build(blobs[0])
    before = model.predict_on_batch(x)
    copy = KerasModel(model)
    assert copy.create_predictor(copy.initial_weights)(x) == pytest.approx(before, abs=1e-5)

    result = evolve(model, x, blobs[1])
    after = result.model.predict_on_batch(x)
    assert result.best.classes.accuracy == np.mean(after.argmax(axis=1) == blobs[1]) > 0.8
    assert np.array_equal(model.predict_on_batch(x), before)


@for_every_model
def test_rebuilt_model_has_the_same_fingerprint(build, blobs):
    first, second = (
        compute_model_fingerprint(KerasModel(build(blobs[0])[0]).model) for _ in range(2)
    )
    assert json.dumps(first) == json.dumps(second)


def test_frozen_weights_are_unchanged(model, blobs):
    model.layers[0].trainable = False
    pairs = zip(model.get_weights(), evolve(model, *blobs).model.get_weights(), strict=True)
    assert [np.array_equal(*pair) for pair in pairs] == [True, True, False, False]


def test_multiple_outputs_require_a_metric_function(blobs):
    x, inputs = blobs[0], keras.Input((4,))
    model = keras.Model(inputs, [layers.Dense(1)(inputs), layers.Dense(1)(inputs)])
    y = [x[:, :1], -x[:, 1:2]]

    def compute_error(y, outputs):
        return np.abs(np.array(y) - outputs).mean()

    with pytest.raises(ValueError, match="several outputs"):
        evolve(model, x, y)
    result = evolve(model, x, y, metric=compute_error)
    assert result.best.score < compute_error(y, model.predict_on_batch(x)) / 4


def test_regularizer_triggers_a_warning(blobs):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, kernel_regularizer="l2")])
    with pytest.warns(UserWarning, match="regularizers"):
        evolve(model, *blobs, generations=1)


class Accumulator(layers.Layer):
    def build(self, shape):
        self.total = self.add_weight((), "zeros", trainable=False)

    def call(self, x):
        self.total.assign_add(keras.ops.sum(x))
        return x + self.total


def build_stateful_model(layer_name="GRU", batch_size=1):
    layer = (
        Accumulator() if layer_name == "custom" else getattr(layers, layer_name)(3, stateful=True)
    )
    inputs = keras.Input(batch_shape=(batch_size, 1, 1))
    return keras.Sequential([inputs, layer, layers.Flatten(), layers.Dense(1)])


@pytest.mark.parametrize("layer_name", ["LSTM", "custom"])
def test_state_persists_within_an_episode_as_in_keras(layer_name):
    def compute_drift(network, seed):
        first, _, third = (float(network(np.ones((1, 1, 1), "float32"))[0, 0]) for _ in range(3))
        return third - first

    options = {"episodes": 2, "retests": 2, "size": 4, "generations": 2}
    result = evolve(build_stateful_model(layer_name), fitness=compute_drift, **options)
    assert result.best.score == pytest.approx(compute_drift(result.model, 0), abs=1e-4)
    assert abs(result.best.score) > 0.01


def test_network_reset_restores_the_initial_state():
    copy = KerasModel(build_stateful_model())
    network = weights.Network(lambda: copy.create_predictor(copy.initial_weights), (1, 1, 1))
    first, second = network([[1.0]]), network([[1.0]])
    network.reset()
    assert network([[1.0]]) == first != second


def test_stateful_model_gets_samples_in_order_as_in_keras():
    x = np.random.default_rng(0).normal(size=(12, 1, 1)).astype(np.float32)
    y = np.roll(x[:, 0], 2, axis=0)
    model = build_stateful_model(batch_size=2)
    with pytest.raises(ValueError, match="test x must be a multiple"):
        evolve(model, x, y, test_data=(x[:3], y[:3]))
    result = evolve(model, x, y, generations=20)
    outputs = np.concatenate([result.model(batch) for batch in np.split(x, 6)])
    loss = np.mean(np.square(outputs - y))
    assert result.best.score == pytest.approx(loss, abs=1e-5)
    assert loss < 0.7 * y.var()  # The previous batch determines y, so this requires the state.
