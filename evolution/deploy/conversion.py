"""Support for the model converters: dependency checks, output suppression and error wrapping."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from evolution.core.errors import EvolutionError

_REQUIRED_PACKAGES = {
    "onnx": ("tensorflow", "tf2onnx", "onnx", "onnxruntime"),
    "tflite": ("tensorflow", "ai_edge_litert"),
}


class ExportError(EvolutionError):
    """A model cannot be converted, or the exported file's outputs differ from the model's."""


class MissingPackageError(ExportError, ImportError):
    """An export format requires an optional package that is not installed."""


def require_packages(format: str) -> None:
    """Raise ``MissingPackageError`` if a package that ``format`` requires is not installed."""
    required = _REQUIRED_PACKAGES.get(format, ())
    missing = [name.replace("_", "-") for name in required if not find_spec(name)]
    if missing:
        message = f"A .{format} file needs {' and '.join(missing)}: pip install {' '.join(missing)}"
        if "tensorflow" in missing:
            message += ", and set KERAS_BACKEND=tensorflow"
        raise MissingPackageError(message)


@contextmanager
def suppress_output() -> Iterator[None]:
    """Suppress printing, logging, warnings, and native code's writes to standard error."""
    with ExitStack() as stack:
        sys.stderr.flush()
        stderr_descriptor = os.dup(2)
        stack.callback(os.close, stderr_descriptor)
        stack.callback(os.dup2, stderr_descriptor, 2)
        os.dup2(stack.enter_context(Path(os.devnull).open("wb")).fileno(), 2)
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        # Without a root handler absl installs one, which makes the user's basicConfig a no-op.
        logging.root.addHandler(handler := logging.NullHandler())
        stack.callback(logging.root.removeHandler, handler)
        yield


@contextmanager
def wrap_conversion(format: str) -> Iterator[None]:
    """Suppress the output of the converter and runtime of ``format``, and wrap their errors.

    The enclosed code runs with the default Keras configuration, and preserves the random state.

    Raises:
        ExportError: ``format`` requires another Keras backend, or the enclosed code failed.
    """
    from evolution.train.keras_loader import keras, use_default_keras_config
    from evolution.train.model import preserve_random_state

    if format in _REQUIRED_PACKAGES and (backend := keras.backend.backend()) != "tensorflow":
        raise ExportError(
            f"Conversion to .{format} requires TensorFlow, but the Keras backend is {backend}. "
            "Set KERAS_BACKEND=tensorflow."
        )
    try:
        with suppress_output(), preserve_random_state(), use_default_keras_config():
            yield
    except EvolutionError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ExportError(f"The model cannot be exported to .{format}: {cause:.500}") from error
