"""Imports Keras with TensorFlow's start-up logs suppressed, and isolates its global settings."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evolution.core.gpu import MEMORY_ON_DEMAND
from evolution.train.backend import wrap_missing_backend_error

# Otherwise the parent process would reserve most of the GPU memory, which the workers need.
for _name, _value in MEMORY_ON_DEMAND.items():
    os.environ.setdefault(_name, _value)

_stderr = os.dup(2)
try:
    with Path(os.devnull).open("wb") as _devnull:
        os.dup2(_devnull.fileno(), 2)
    with wrap_missing_backend_error():
        import keras

    keras.ops.zeros(())  # The first tensor triggers GPU discovery, which also logs.
finally:
    os.dup2(_stderr, 2)
    os.close(_stderr)

__all__ = ["keras", "set_keras_config", "suppress_retracing_warnings", "use_default_keras_config"]


def set_keras_config(
    data_format: str = "channels_last",
    floatx: str = "float32",
    dtype_policy: str | keras.DTypePolicy = "float32",
) -> None:
    """Set Keras's global configuration. The defaults are the values that every Plan assumes."""
    keras.config.set_image_data_format(data_format)
    keras.config.set_floatx(floatx)
    keras.config.set_dtype_policy(dtype_policy)


@contextmanager
def use_default_keras_config() -> Iterator[None]:
    """Temporarily replace the user's global Keras configuration with the defaults."""
    config = keras.config
    previous = config.image_data_format(), config.floatx(), config.dtype_policy()
    set_keras_config()
    try:
        yield
    finally:
        set_keras_config(*previous)


@contextmanager
def suppress_retracing_warnings() -> Iterator[None]:
    """Suppress TensorFlow's retracing warning, which the first calls of five models trigger."""

    def should_log(record: logging.LogRecord) -> bool:
        return "triggered tf.function retracing" not in str(record.msg)

    (logger := logging.getLogger("tensorflow")).addFilter(should_log)
    try:
        yield
    finally:
        logger.removeFilter(should_log)
