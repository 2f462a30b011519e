"""The NumPy and low-rank paths agree with running each member in Keras."""

import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers

from evolution import weights
from evolution.weights.dense_stack import build_dense_stack
from evolution.weights.keras_model import KerasModel
from evolution.weights.low_rank import LowRankPerturbations
from evolution.weights.sampling import (
    FullRankPerturbations,
    PopulationSample,
    compute_variable_scales,
)

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
PAIRS = 40  # More than a chunk.


def build_model(*model_layers, shape=(4,)):
    return keras.Sequential([keras.Input(shape), *model_layers])


def test_dense_stack_matches_keras():
    names = "relu leaky_relu elu gelu silu softplus tanh sigmoid softmax".split()  # noqa: SIM905
    normalization = layers.Normalization()
    normalization.adapt(5 * X + 3)
    stem = [layers.Rescaling(2, 1), layers.Flatten(), normalization]
    tail = [layers.Dropout(0.5), layers.ReLU(), layers.Dense(3, use_bias=False), layers.Softmax()]
    models = [build_model(layers.Dense(3, activation=name)) for name in names]
    models.append(
        build_model(*stem, layers.Dense(5), layers.Activation("tanh"), *tail, shape=(2, 2))
    )
    inputs = keras.Input((4,))
    models.append(keras.Model(inputs, layers.Dense(2)(layers.Dense(3)(inputs))))
    for model in models:
        copy, x = KerasModel(model), X.reshape(-1, *model.input_shape[1:])
        assert build_dense_stack(copy).create_predictor(copy.initial_weights)(x) == pytest.approx(
            model(x), abs=1e-5
        )


def test_unsupported_models_have_no_dense_stack():
    inputs, shared = keras.Input((4,)), layers.Dense(4)
    models = [
        keras.Model(inputs, layers.Dense(4)(inputs) + inputs),
        keras.Model(inputs, shared(shared(inputs))),
        build_model(layers.Dense(4), layers.ReLU(max_value=1)),
        build_model(layers.Dense(4, trainable=False), layers.Dense(2)),
        build_model(layers.Dense(4, activation="mish")),
        build_model(layers.Dense(4), shape=(2, 2)),
    ]
    assert [build_dense_stack(KerasModel(model)) for model in models] == [None] * len(models)


@pytest.mark.parametrize("sample_count", [3, 6], ids=["fewer samples than inputs", "more"])
def test_low_rank_outputs_match_the_materialized_weights(sample_count):
    hidden = layers.Dense(5, activation="relu"), layers.Dense(4, activation="tanh", use_bias=False)
    copy = KerasModel(build_model(*hidden, layers.Dense(2)))
    sample = PopulationSample(copy.initial_weights, np.full(3, 0.5, np.float32), PAIRS, seed=1)
    members = LowRankPerturbations(build_dense_stack(copy), X[:sample_count], sample)
    expected = [
        copy.initial_weights,
        *(copy.initial_weights + members.compute_update(one_hot) for one_hot in np.eye(2 * PAIRS)),
    ]
    outputs = np.concatenate(list(members.iterate_outputs()))
    assert outputs == pytest.approx(
        copy.predict_population(np.array(expected), X[:sample_count]), abs=1e-4
    )
    assert len(np.unique(outputs, axis=0)) == 1 + 2 * PAIRS


def test_full_rank_noise_is_regenerated_from_the_seed(model):
    copy = KerasModel(model)
    members = FullRankPerturbations(
        copy, PopulationSample(copy.initial_weights, compute_variable_scales(copy), PAIRS, seed=1)
    )
    expected = [
        copy.initial_weights,
        *(copy.initial_weights + members.compute_update(one_hot) for one_hot in np.eye(2 * PAIRS)),
    ]
    assert np.concatenate(list(members.iterate_weights())) == pytest.approx(
        np.array(expected), abs=1e-6
    )


@pytest.mark.parametrize("on_data", [True, False])
def test_memory_does_not_grow_with_population_size(on_data, blobs):
    model = build_model(layers.Dense(500, activation="relu"), layers.Dense(3))
    task = {"x": blobs[0], "y": blobs[1]} if on_data else {"fitness": lambda net: net(X[0])[0]}

    def measure_peak_memory(members):
        tracemalloc.start()
        weights.evolve(model, **task, size=members, generations=1, seed=0, verbose=False)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    measure_peak_memory(2)  # Loads the kernels.
    assert measure_peak_memory(4000) < 1.1 * measure_peak_memory(200)
