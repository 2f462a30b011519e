"""TensorFlow traces a step to a graph, which runs without XLA unless a GPU has a long training."""

import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from evolution.data.inputs import Array
from evolution.train.data_loader import Batch
from evolution.train.engines.engine import Device, Engine

_CHANNEL_MULTIPLE = 16  # oneDNN normalizes other widths ten times more slowly.


class TensorFlowEngine(Engine):
    def __init__(self, model: keras.Model, *, autotune: bool) -> None:
        super().__init__(model, autotune=autotune)
        # Keras's own choice is XLA on a GPU, if every layer allows it. On a CPU, XLA is slower.
        self._step = tf.function(
            super().run_step, autograph=False, jit_compile=autotune and model.jit_compile
        )

    @staticmethod
    def get_device() -> Device:
        if not (gpus := tf.config.get_visible_devices("GPU")):
            if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0":  # Only oneDNN has fast bfloat16.
                return Device(gpu=False, bfloat16=False)
            return Device.from_cpu()
        details = tf.config.experimental.get_device_details(gpus[0])
        return Device.from_gpu(details.get("compute_capability", (0, 0))[0])

    @staticmethod
    def make_predictor(model: keras.Model) -> Callable[[Array], Any]:
        traced: Callable[[Array], Any] = tf.function(model.predict_step, autograph=False)
        return traced

    @staticmethod
    def normalize_batch(layer: keras.layers.BatchNormalization, images: Any, training: bool) -> Any:
        gamma, mean, variance = map(
            tf.convert_to_tensor, (layer.gamma, layer.moving_mean, layer.moving_variance)
        )
        beta = tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros_like(gamma)
        width = images.shape[-1]
        if padding := 0 if TensorFlowEngine.get_device().gpu else -width % _CHANNEL_MULTIPLE:
            images, gamma, beta, mean, variance = (
                tf.pad(tensor, [(0, 0)] * (len(tensor.shape) - 1) + [(0, padding)])
                for tensor in (images, gamma, beta, mean, variance)
            )
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
            images,
            gamma,
            beta,
            mean,
            variance,
            layer.epsilon,
            is_training=training,
            exponential_avg_factor=1 - layer.momentum,
        )
        if padding:
            # The gradient of Python's slicing would take longer than the normalization.
            outputs = tf.slice(outputs, [0] * 4, [-1, -1, -1, width])
            mean, variance = mean[:width], variance[:width]
        if training:
            layer.moving_mean.assign(mean)
            layer.moving_variance.assign(variance)
        return outputs

    @staticmethod
    def to_dense(gradient: Any) -> Any:
        return tf.convert_to_tensor(gradient)  # That of an embedding is an IndexedSlices.

    def run_step(self, rate: float, batch: Batch) -> Any:
        return self._step(np.array(rate, np.float32), batch)  # Each new float would be traced.
