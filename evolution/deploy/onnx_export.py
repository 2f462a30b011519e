"""Conversion to ONNX, with a dynamic batch size."""

from collections.abc import Callable
from contextlib import ExitStack

import onnxruntime
import tensorflow as tf
import tf2onnx

from evolution.data.inputs import Array
from evolution.train.keras_loader import keras

_OPSET = 17


def convert_model(model: keras.Model) -> bytes:
    """Return ``model`` as a serialized ONNX model with the tensors ``input`` and ``output``."""
    function = tf.function(lambda x: model(x, training=False), autograph=False)
    with ExitStack() as stack:
        # Inlines nested XLA functions, such as grouped convolutions, which tf2onnx cannot convert.
        stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        traced = function.get_concrete_function(tf.TensorSpec((None, *model.input_shape[1:])))
    input_name, output_name = traced.inputs[0].name, traced.outputs[0].name
    # convert.from_function would treat the statistics of a Normalization layer as extra inputs.
    converted, _ = tf2onnx.convert.from_graph_def(
        tf2onnx.tf_loader.from_function(traced, [input_name], [output_name]),
        input_names=[input_name],
        output_names=[output_name],
        opset=_OPSET,
        tensors_to_rename={input_name: "input", output_name: "output"},
    )
    return bytes(converted.SerializeToString())


def load_model(content: bytes) -> Callable[[Array], Array]:
    """Return a function that runs the ONNX model ``content`` on an input batch."""
    session = create_session(content)
    return lambda x: session.run(None, {"input": x})[0]


def create_session(content: bytes) -> onnxruntime.InferenceSession:
    """Return a single-threaded CPU inference session for the ONNX model ``content``."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
