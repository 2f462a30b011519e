"""Reads NumPy files as memory maps. Pickled objects are never loaded."""

import shutil
import zipfile
from pathlib import Path

import numpy as np

from evolution.core.errors import FormatError
from evolution.data.files.loaded import Loaded
from evolution.data.files.memmap import create_temporary_memmap
from evolution.data.inputs import Array


def read_npy(path: Path) -> Loaded:
    """Memory-map the ``.npy`` file at ``path`` as ``x``."""
    return Loaded(_open_memmap(path, "The file"))


def read_npz(path: Path) -> Loaded:
    """Extract the inputs, labels and test set of the ``.npz`` file at ``path``, by array name."""
    with zipfile.ZipFile(path) as archive:
        members = {item.filename.lower().removesuffix(".npy"): item for item in archive.infolist()}

        def load_array(name: str) -> Array:
            def extract_member(file: Path) -> Array:
                with archive.open(members[name]) as source, file.open("wb") as destination:
                    shutil.copyfileobj(source, destination)
                return _open_memmap(file, f"The array {name}")

            return create_temporary_memmap(members[name].file_size, extract_member)

        match sorted(members.keys() & {"x", "y", "x_train", "y_train", "x_test", "y_test"}):
            case ["x", "y"]:
                return Loaded(load_array("x"), load_array("y"))
            case ["x_train", "y_train"] | ["x_test", "x_train", "y_train"]:
                return Loaded(load_array("x_train"), load_array("y_train"))
            case ["x_test", "x_train", "y_test", "y_train"]:
                test_data = load_array("x_test"), load_array("y_test")
                return Loaded(load_array("x_train"), load_array("y_train"), test_data=test_data)
            case ["x_test", "y_test"]:
                return Loaded(load_array("x_test"), load_array("y_test"))
            case ["x"]:
                return Loaded(load_array("x"))
            case _ if len(members) == 1:
                return Loaded(load_array(*members))
    raise FormatError(
        f"The file contains the arrays {list(members)[:10]}. Name them x and y, or x_train, "
        "y_train, x_test and y_test: np.savez(file, x=..., y=...)."
    )


def _open_memmap(file: Path, description: str) -> Array:
    """Memory-map ``file`` read-only. Error messages start with ``description``."""
    try:
        return np.lib.format.open_memmap(file, mode="r")
    except ValueError as error:
        if "Python objects" in str(error):
            raise FormatError(
                f"{description} contains Python objects, and unpickling them could execute code. "
                "Save numbers, or strings as array.astype(str)."
            ) from None
        raise FormatError(f"{description} is corrupt, or is not a NumPy array: {error}") from error
