"""Atomic, durable file writes, and validated reads of zip archives."""

import errno
import io
import os
import secrets
import shutil
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

import numpy as np
from numpy.typing import NDArray

from evolution.core.errors import FormatError

_EMPTY_ARCHIVE_BYTES = 22
_RETRY_DELAY_SECONDS = 0.01, 0.1, 0.5, 1.0, 3.0


def replace_file(
    path: str | os.PathLike[str], content: bytes, *, temporary_path: Path | None = None
) -> None:
    """Atomically write ``content`` to ``path``, via ``temporary_path`` or a sibling file."""
    path = Path(path).expanduser()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no directory {path.parent}.")
    temporary_path = temporary_path or path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            _sync_to_disk(file.fileno())
        move_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def move_file(source: Path, target: Path) -> None:
    """Rename ``source`` to ``target``, and sync the directory so that it survives a power loss."""
    for delay in _RETRY_DELAY_SECONDS:
        with suppress(PermissionError):  # Windows refuses while a reader has either file open.
            source.replace(target)
            break
        time.sleep(delay)
    else:
        source.replace(target)
    with suppress(OSError):  # Windows, and some network file systems, cannot sync a directory.
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            _sync_to_disk(descriptor)
        finally:
            os.close(descriptor)


def pack_arrays(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """Return the content of an uncompressed ``.npz`` file of ``arrays``, without pickles."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Load the ``.npz`` file at ``path``. Raise ``FormatError`` if it is corrupt."""
    with path.open("rb") as file, _wrap_archive_errors(path):
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(content))
            for name, content in _read_entries(file)
        }


def check_archive(content: bytes, path: Path) -> None:
    """Raise a ``FormatError`` that names ``path`` if the zip archive ``content`` is corrupt."""
    with _wrap_archive_errors(path):
        for _ in _read_entries(io.BytesIO(content)):
            pass


def is_valid_archive(archive: bytes) -> bool:
    """Return whether ``archive`` is a zip archive with valid checksums."""
    try:
        check_archive(archive, Path())
    except FormatError:
        return False
    return True


def is_disk_full_error(error: object) -> TypeGuard[OSError]:
    """Return whether ``error`` reports a full disk or an exceeded quota."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def wrap_disk_full_error(directory: Path) -> Iterator[None]:
    """Add the free space of ``directory`` and of the temporary directory to a disk-full error."""
    temporary = Path(tempfile.gettempdir())
    try:
        yield
    except OSError as error:
        if not is_disk_full_error(error):
            raise
        raise OSError(
            error.errno,
            f"A disk is full. Make room in {directory} ({_format_free_space(directory)}) or in "
            f"the temporary directory, {temporary} ({_format_free_space(temporary)}). "
            "No file is corrupt, and the same call resumes the run.",
        ) from error


def _sync_to_disk(descriptor: int) -> None:
    """Flush a file to permanent storage. On macOS, ``fsync`` stops at the drive's cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # Network file systems do not support it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _format_free_space(directory: Path) -> str:
    existing = next(path for path in (directory, *directory.parents) if path.exists())
    return f"{shutil.disk_usage(existing).free / 1e6:,.0f} MB free"


def _read_entries(file: BinaryIO) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each entry of the zip ``file``, verifying its checksum."""
    size, archive = file.seek(0, os.SEEK_END), zipfile.ZipFile(file)
    entries = archive.infolist()
    if sum(entry.file_size for entry in entries) > size:  # Our archives are uncompressed.
        raise ValueError("it unpacks to more than its own size")
    # A corrupt length field turns entries into a comment, or hides all of them.
    if any(entry.comment for entry in entries) or (not entries and size > _EMPTY_ARCHIVE_BYTES):
        raise ValueError("its list of contents is corrupt")
    return ((entry.filename, archive.read(entry)) for entry in entries)


@contextmanager
def _wrap_archive_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A corrupt archive can raise any exception type.
        raise FormatError(f"{path} is damaged: {error}.") from error
