"""The parts of training that differ between Keras's backends."""

from functools import cache
from importlib import import_module

import keras

from evolution.train.backend import BackendError
from evolution.train.engines.engine import Engine

_ENGINES = {"tensorflow": "TensorFlowEngine", "jax": "JaxEngine", "torch": "TorchEngine"}


@cache
def get_engine_class() -> type[Engine]:
    if (backend := keras.backend.backend()) not in _ENGINES:
        raise BackendError(
            f"Keras cannot train with {backend}. Set KERAS_BACKEND to tensorflow, jax or torch."
        )
    engine: type[Engine] = getattr(import_module(f"{__name__}.{backend}_engine"), _ENGINES[backend])
    return engine
