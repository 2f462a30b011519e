"""PyTorch runs a step as it is written, and compiles nothing."""

from collections.abc import Callable
from typing import Any

import keras
import torch

from evolution.data.inputs import Array
from evolution.train.engines.engine import Device, Engine


class TorchEngine(Engine):
    @staticmethod
    def get_device() -> Device:
        if (kind := keras.ops.zeros(()).device.type) == "cpu":
            return Device.from_cpu()
        return Device.from_gpu(torch.cuda.get_device_capability()[0] if kind == "cuda" else 0)

    @staticmethod
    def make_predictor(model: keras.Model) -> Callable[[Array], Any]:
        predict: Callable[[Array], Any] = torch.no_grad()(model.predict_on_batch)
        return predict

    @staticmethod
    def normalize_batch(layer: keras.layers.BatchNormalization, images: Any, training: bool) -> Any:
        return torch.nn.functional.batch_norm(
            images.movedim(-1, 1),
            layer.moving_mean.value,
            layer.moving_variance.value,
            layer.gamma.value,
            layer.beta.value if layer.center else None,
            training,
            1 - layer.momentum,
            layer.epsilon,
        ).movedim(1, -1)
