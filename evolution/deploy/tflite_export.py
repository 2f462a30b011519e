"""Conversion to TFLite, with a batch size of 1 and float32 input and output."""

import re
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from evolution.data.inputs import Array
from evolution.deploy.conversion import ExportError
from evolution.deploy.flatbuffer import join_models
from evolution.train.keras_loader import keras

_SCALING_LAYERS = keras.layers.Reshape, keras.layers.Rescaling, keras.layers.Normalization


def convert_model(model: keras.Model, calibration_inputs: Array | None = None) -> bytes:
    """Return ``model`` as a TFLite flatbuffer, quantized to int8 if given ``calibration_inputs``.

    Preprocessing and postprocessing stay float32: one int8 scale cannot represent columns or
    targets in different units, and would round probabilities to multiples of 1/256.
    """
    if calibration_inputs is None:
        return join_models([_run_converter(model)])
    preprocessing, body, postprocessing = _split_model(model)
    if preprocessing:
        calibration_inputs = preprocessing.predict_on_batch(calibration_inputs)
    parts = (preprocessing, None), (body, calibration_inputs), (postprocessing, None)
    return join_models([_run_converter(part, inputs) for part, inputs in parts if part])


def load_model(content: bytes) -> Callable[[Array], Array]:
    """Return a function that runs the TFLite model ``content`` on an input batch, on one thread."""
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    output_index = interpreter.get_output_details()[0]["index"]

    def predict_sample(sample: Array) -> Array:
        interpreter.set_tensor(input_index, sample)
        interpreter.invoke()
        return interpreter.get_tensor(output_index)  # type: ignore[no-any-return]

    return lambda x: np.concatenate([predict_sample(sample) for sample in x[:, None]])


def _run_converter(model: keras.Model, calibration_inputs: Array | None = None) -> bytes:
    """Convert all of ``model``, to int8 if given ``calibration_inputs`` and else to float32."""
    function = tf.function(lambda x: model(x, training=False), autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec((1, *model.input_shape[1:])))
    # If passed the model too, the converter keeps weights as variables, which it cannot quantize.
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    if calibration_inputs is not None:
        if any(op.type.endswith("While") for op in traced.graph.get_operations()):
            # Calibrating a loop crashes the process.
            raise ExportError("TFLite cannot quantize a recurrent layer. Export without int8.")
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([x] for x in calibration_inputs[:, None])
    try:
        return bytes(converter.convert())
    except Exception as error:
        if unsupported := sorted(set(re.findall(r"'tf\.(\w+)' op is neither", str(error)))):
            raise ExportError(
                f"TFLite has no {' or '.join(unsupported)} operator. Export to ONNX instead."
            ) from error
        raise


def _split_model(model: keras.Model) -> list[keras.Model | None]:
    """Split ``model`` into input scaling, trained layers and postprocessing; ``None`` if empty."""
    layers = model.layers
    is_scaling = [False] + [
        isinstance(layer, _SCALING_LAYERS)
        # Outliers are clipped by a shift and a capped ReLU.
        or (isinstance(layer, keras.layers.ReLU) and isinstance(previous, keras.layers.Rescaling))
        for previous, layer in pairwise(layers)
    ]
    last_scaling = next((i for i in range(len(layers) - 1) if not is_scaling[i + 1]), 0)
    trained = (i for i, layer in enumerate(layers) if layer.weights and not is_scaling[i])
    last_trained = max(trained, default=-1)
    inner_boundaries = layers[last_scaling].output, layers[last_trained].output
    return [
        None if start is end else keras.Model(start, end, name="part")
        for start, end in pairwise([model.inputs[0], *inner_boundaries, model.outputs[0]])
    ]
