"""Arrays that are memory-mapped from temporary files, and so can be larger than memory."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from loky.backend import resource_tracker

from evolution.core.errors import FormatError
from evolution.data.inputs import Array


def create_temporary_memmap(byte_count: int, write_array: Callable[[Path], Array]) -> Array:
    """Return a memory map whose file is deleted when the array and its views are collected.

    Args:
        byte_count: The size that the file will have.
        write_array: Writes the file at the given path, and returns an ``np.memmap`` of it.

    Raises:
        FormatError: If the temporary directory has fewer than ``byte_count`` bytes free.
    """
    directory = tempfile.gettempdir()
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise FormatError(
            f"The decompressed data needs {byte_count / 1e9:,.1f} GB, and {directory} has "
            f"{free_bytes / 1e9:,.1f} GB free. Set TMPDIR to a directory with more free space."
        )
    descriptor, filename = tempfile.mkstemp(prefix="evolution-", suffix=".npy")
    os.close(descriptor)
    resource_tracker.register(filename, "file")  # The tracker deletes it if this process cannot.
    try:
        array = write_array(Path(filename))
    except BaseException:
        _delete_file(filename)
        raise
    weakref.finalize(array, _unmap_and_delete, weakref.ref(array), array.base, filename)
    return array


def _unmap_and_delete(array_ref: weakref.ref[Array], mapping: Any, filename: str) -> None:
    """Close ``mapping`` before deleting its file, because Windows cannot delete a mapped file."""
    if array_ref() is None:  # At interpreter exit, the array can still be in use.
        mapping.close()
    _delete_file(filename)


def _delete_file(filename: str) -> None:
    """Delete ``filename``. If it is still mapped on Windows, the resource tracker does at exit."""
    with suppress(PermissionError):
        Path(filename).unlink(missing_ok=True)
        resource_tracker.unregister(filename, "file")
