"""Serializes models to and from the bytes of a ``.keras`` file. Loading runs no stored code."""

import io
import json
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from evolution.layers.keras_layer import iterate_serialized_objects
from evolution.train.backend import BackendError
from evolution.train.keras_loader import keras, use_default_keras_config
from evolution.train.model import BACKBONE_NAME, preserve_random_state
from evolution.train.preprocessing import supports_strings, suppress_input_name_warning


def to_bytes(model: keras.Model) -> bytes:
    """Serialize ``model`` in the ``.keras`` format."""
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.keras"))
        return path.read_bytes()


def from_bytes(content: bytes, custom_objects: Mapping[str, type]) -> keras.Model:
    """Load the ``.keras`` file ``content`` in safe mode."""
    if not supports_strings() and has_string_inputs(content):
        raise BackendError(
            "The model takes string columns, which needs KERAS_BACKEND=tensorflow. "
            "A result's predict, core_model and encode work on any backend."
        )
    with _prepare_loading(content) as path:
        return keras.saving.load_model(path, dict(custom_objects), compile=False, safe_mode=True)


def load_core_model(content: bytes, custom_objects: Mapping[str, type]) -> keras.Model:
    """Load the network from ``content``, a saved model for a table, without its preprocessing."""
    (config,) = (
        layer for layer in _read_layer_configs(content) if layer["config"]["name"] == BACKBONE_NAME
    )
    with _prepare_loading(content) as path:
        core = keras.saving.deserialize_keras_object(config, dict(custom_objects), safe_mode=True)
        # Weights are stored by layer index, so an empty model replaces the preprocessing.
        x = keras.Input(core.input_shape[1:])
        keras.Sequential([x, keras.Model(x, keras.layers.Identity()(x)), core]).load_weights(path)
    return core


def has_string_inputs(content: bytes) -> bool:
    """Return whether ``content`` is a saved model for a table with string inputs."""
    configs = [layer["config"] for layer in _read_layer_configs(content)]
    has_core = any(config.get("name") == BACKBONE_NAME for config in configs)
    return has_core and any(config.get("dtype") == "string" for config in configs)


def _read_model_config(content: bytes) -> Any:
    return json.loads(zipfile.ZipFile(io.BytesIO(content)).read("config.json"))


def _read_layer_configs(content: bytes) -> list[dict[str, Any]]:
    return list(_read_model_config(content)["config"].get("layers", ()))


@contextmanager
def _prepare_loading(content: bytes) -> Iterator[Path]:
    """Yield a temporary file with ``content``, under the Keras settings that it was built with."""
    is_search_result = any(
        item["class_name"] == "Functional" and item["config"]["name"] == BACKBONE_NAME
        for item in iterate_serialized_objects(_read_model_config(content))
    )
    with (
        tempfile.TemporaryDirectory() as directory,
        preserve_random_state(),
        suppress_input_name_warning(),
        use_default_keras_config() if is_search_result else nullcontext(),
    ):
        (path := Path(directory, "model.keras")).write_bytes(content)
        yield path
