"""Selection of the Keras backend, without importing Keras."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evolution.core.errors import EvolutionError

BACKENDS = "tensorflow", "jax", "torch"


class BackendError(EvolutionError):
    """The Keras backend is not installed, or does not support the requested operation."""


class MissingBackendError(BackendError, ImportError):
    """The backend is not installed. As an ``ImportError``, it excludes a node from a cluster."""


def get_backend_environment() -> dict[str, str]:
    """Return the environment variables that select this process's backend on any machine."""
    if keras := sys.modules.get("keras"):  # Once imported, Keras ignores the variable.
        name = keras.backend.backend()
    else:
        name = os.environ.get("KERAS_BACKEND") or _read_configured_backend()
    return {"KERAS_BACKEND": name} if name else {}


def _read_configured_backend() -> str | None:
    """Return the backend in the user's ``keras.json``. Keras also ignores an invalid file."""
    path = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    with suppress(OSError, KeyError, ValueError):
        return str(json.loads(path.read_text())["backend"])
    return None


@contextmanager
def wrap_missing_backend_error() -> Iterator[None]:
    """Convert a backend's ``ModuleNotFoundError`` to an error that explains ``KERAS_BACKEND``."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (missing := (error.name or "").partition(".")[0]) not in BACKENDS:
            raise
        others = " or ".join(f"KERAS_BACKEND={name}" for name in BACKENDS if name != missing)
        raise MissingBackendError(
            f"Keras is set to use {missing}, which is not installed. Install it, or set {others}."
        ) from error
