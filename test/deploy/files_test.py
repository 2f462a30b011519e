import runpy

import keras
import numpy as np
import pytest

import evolution as ev
from evolution import layers as L
from evolution.deploy import python_export
from evolution.deploy.formats import DeviceFormat
from evolution.layers.stem_head import Head, Stem


class Double(keras.layers.Layer):
    def call(self, x):
        return 2 * x


def test_int8_preserves_precision_of_columns_and_targets_in_different_units():
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal([0, 5e4], [1e-2, 1e3], (200, 2)).astype(np.float32)
    model = ev.build(
        ev.lower(L.Dense(16), (2,), stem=Stem(clip_limit=6.0), head=Head(2, classify=False))
    )
    model.layers[1].adapt(x)
    model.layers[-1].adapt(x)
    device_format, expected = DeviceFormat("tflite", int8=True), model.predict_on_batch(x)
    error = device_format.load_model(device_format.convert_model(model, x))(x) - expected
    assert (error.std(axis=0) < 0.05 * expected.std(axis=0)).all()


def test_int8_does_not_quantize_token_ids():
    keras.utils.set_random_seed(0)
    ids = np.arange(1000, dtype=np.float32).reshape(-1, 2)
    model = ev.build(ev.lower(L.Embedding(1000, 8), (2,), head=Head(2, classify=False)))
    device_format, expected = DeviceFormat("tflite", int8=True), model.predict_on_batch(ids)
    outputs = device_format.load_model(device_format.convert_model(model, ids))(ids)
    assert (outputs - expected).std() < 0.05 * expected.std()


def test_onnx_supports_grouped_convolutions():
    x = np.random.default_rng(0).random((2, 4, 4, 4), np.float32)
    model, device_format = (
        ev.build(ev.lower(L.Conv(4, groups=2), x.shape[1:])),
        DeviceFormat("onnx"),
    )
    outputs = device_format.load_model(device_format.convert_model(model))(x)
    assert outputs == pytest.approx(model.predict_on_batch(x), abs=1e-5)


def test_python_export_supports_nested_and_custom_layers(tmp_path, custom_keras_config):
    bidirectional = L.Keras(
        keras.layers.Bidirectional(keras.layers.SimpleRNN(2, return_sequences=True))
    )
    attention = ev.FixedEdge.chain(L.Map(L.Conv(2), "channels"), L.MultiHeadAttention(2, 3))
    genome = ev.FixedEdge.parallel(bidirectional, L.Keras(Double), attention, merge="concatenate")
    plan = ev.lower(genome, (4, 2), stem=Stem(magnification=(1.0, 10.0), clip_limit=6.0))
    x = np.ones((1, 4, 2), np.float32)
    model, file = ev.build(plan), tmp_path / "model.py"
    file.write_text(python_export.generate_source(plan, None, {"Double": Double}))
    model.save_weights(tmp_path / "model.weights.h5")
    loaded = runpy.run_path(str(file))["load_model"](Double)
    assert np.array(loaded(x)) == pytest.approx(np.array(model(x)))
