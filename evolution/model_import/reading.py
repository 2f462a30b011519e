"""Loads a private copy of the user's model, and adapts the task to the inputs that it takes."""

import os
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from evolution.data.encoder import ColumnType
from evolution.data.task import Task
from evolution.layers.keras_layer import find_custom_classes, iterate_sublayers
from evolution.train.keras_loader import keras
from evolution.train.model import BACKBONE_NAME
from evolution.train.serialization import from_bytes, to_bytes


def read_model(start: Any) -> keras.Model:
    """Load a copy of ``start``, a model or the path of a ``.keras`` file, in safe mode."""
    if isinstance(start, str | os.PathLike):
        path = Path(start).expanduser()
        if not (path.is_file() and zipfile.is_zipfile(path)):
            raise ValueError(f"start must be a .keras file, got {path}.")
        hint = "If it has custom layers, load it in Python and pass the model."
        with wrap_import_errors(f"{path} does not load in safe mode. {hint}"):
            model = from_bytes(path.read_bytes(), _get_registered_classes())
        _check_no_lambda(model)
        return model
    if not isinstance(start, keras.Model):
        raise TypeError(f"start must be a Keras model or a .keras file's path, got {start!r:.80}.")
    if not start.built:
        raise ValueError("The model in start is not built, so it has no weights to start from.")
    _check_no_lambda(start)
    with wrap_import_errors("It cannot be saved and loaded in safe mode."):
        return from_bytes(to_bytes(start), find_custom_classes(start))


def find_core_model(model: keras.Model) -> keras.Model | None:
    """Return the network inside ``model`` if it is the result of a search on a table."""
    cores = [layer for layer in model.layers if layer.name == BACKBONE_NAME]
    return cores[0] if cores and isinstance(getattr(model, "input", None), dict) else None


def remove_table_encoding(task: Task) -> Task:
    """Return ``task`` with a table's columns unencoded, as a user's model expects them."""
    if not (table := task.contract.table):
        return task
    splits = {name: getattr(task, name) for name in ("train", "validation", "test")}
    for index, column in enumerate(table.columns):
        has_missing = any(np.isnan(split.x[:, index]).any() for split in splits.values())
        if has_missing or column.role is not ColumnType.NUMBER:
            raise ValueError(
                f"The model in start takes numbers, and the column {column.name!r} holds "
                f"{'missing values' if has_missing else 'text or dates'}. "
                "Encode it as you do for the model."
            )
    contract = replace(task.contract, table=None, input_shape=(len(table.columns),))
    unencoded = {name: split._replace(table=None) for name, split in splits.items()}
    return replace(task, contract=contract, **unencoded)


@contextmanager
def wrap_import_errors(reason: str) -> Iterator[None]:
    """Convert any exception to a ``ValueError`` that names ``start`` and gives ``reason``."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause = " ".join(str(error).rpartition("Exception encountered")[2].split()).lstrip(": ")
        raise ValueError(
            f"The model in start cannot be adopted. {reason} ({cause:.400})"
        ) from error


def _get_registered_classes() -> dict[str, type]:
    """Return the classes registered with Keras, by class name where that is unambiguous.

    A worker in which a class is not registered saves it under its class name.
    """
    classes = {cls for cls in keras.saving.get_custom_objects().values() if isinstance(cls, type)}
    name_counts = Counter(cls.__name__ for cls in classes)
    return {cls.__name__: cls for cls in classes if name_counts[cls.__name__] == 1}


def _check_no_lambda(model: keras.Model) -> None:
    for layer in iterate_sublayers(model):
        if isinstance(layer, keras.layers.Lambda):
            raise ValueError(
                f"The model in start has the Lambda layer {layer.name!r}, which cannot be saved "
                "safely. Use keras.ops on the tensor instead, or subclass keras.Layer."
            )
