"""A short benchmark that predicts the training speed of a worker before its first trial."""

import time

import keras
from keras import ops

from evolution.train.engines import get_engine_class

_SECONDS = 0.2
_CHANNELS, _KERNEL_SIZE, _IMAGE_SIZE = 32, 3, 16
_TRAINING_EFFICIENCY = 0.8  # A training step's cost per second, over this convolution's FLOP/s.


def measure_device_speed() -> float:
    """Return the step cost per second that this process is expected to reach."""
    device = get_engine_class().get_device()
    dtype, batch_size = "bfloat16" if device.bfloat16 else "float32", 1024 if device.gpu else 32
    images = keras.random.normal((batch_size, _IMAGE_SIZE, _IMAGE_SIZE, _CHANNELS), dtype=dtype)
    kernel = ops.zeros((_KERNEL_SIZE, _KERNEL_SIZE, _CHANNELS, _CHANNELS), dtype)

    def run_convolution() -> None:
        outputs = ops.conv(images, kernel, padding="same", data_format="channels_last")
        float(ops.cast(ops.ravel(outputs)[0], "float32"))  # It waits for the device.

    run_convolution()
    start_time, call_count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start_time) < _SECONDS or not call_count:
        run_convolution()
        call_count += 1
    flops = 2 * batch_size * (_IMAGE_SIZE * _KERNEL_SIZE * _CHANNELS) ** 2
    return _TRAINING_EFFICIENCY * flops * call_count / seconds
