"""The run directory: an SQLite file of JSON records, and atomically written files."""

import errno
import json
import os
import reprlib
import sqlite3
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from numpy.typing import NDArray

from evolution.core.errors import DirectoryError, FormatError
from evolution.core.versioning import check_version, wrap_format_errors
from evolution.storage.atomic_io import pack_arrays, read_arrays, replace_file, wrap_disk_full_error

FORMAT_VERSION = 2
DATABASE_FILE_NAME = "run.sqlite"
_LOCK_NAME = "run.lock"
MODEL_FILE_NAME = "best.keras"
_TEMPORARY_NAME = "run.partial"
_LOCK_TIMEOUT = 0.2  # Much longer than is_running holds the lock.
_VALUE_REPR = reprlib.Repr(maxlevel=2, maxstring=60)

PathLike = str | os.PathLike[str]
Arrays = dict[str, NDArray[Any]]

# SQLite checks the structure of its file, but not the values in it.
_SCHEMA = f"""
CREATE TABLE state (key TEXT PRIMARY KEY, json TEXT NOT NULL, crc INTEGER NOT NULL);
CREATE TABLE records (key INTEGER PRIMARY KEY, json TEXT NOT NULL, crc INTEGER NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
"""
_ACCESS_ERROR_CODES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,
)


class RunDirectory:
    """Stores named JSON values, numbered JSON records, and files.

    Create one with ``open_for_writing`` or ``open_for_reading``. It is a context manager.
    """

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.path = path
        self._resources = resources
        with self._wrap_database_errors():
            self._database = sqlite3.connect(path / DATABASE_FILE_NAME, timeout=30)
            resources.callback(self._database.close)
            self._database.execute("PRAGMA fullfsync = ON")  # Only macOS needs and reads it.
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if not version:
                raise ValueError("it is empty, or no run wrote it.")
            check_version(path / DATABASE_FILE_NAME, version, FORMAT_VERSION)
        self._version = version
        self._check_integrity("state")

    @classmethod
    def open_for_reading(cls, path: PathLike) -> Self:
        """Open the existing run at ``path`` without locking it. It may be in progress."""
        path = Path(path).expanduser().absolute()
        if not (path / DATABASE_FILE_NAME).is_file():
            hint = ""
            if (path.parent / DATABASE_FILE_NAME).is_file():
                hint = f" Name the run's directory, {path.parent}."
            raise DirectoryError(f"{path} holds no run: it has no {DATABASE_FILE_NAME}.{hint}")
        with ExitStack() as resources:
            run = cls(path, resources)
            run._resources = resources.pop_all()
        return run

    @classmethod
    def open_for_writing(
        cls, path: PathLike, problem: Mapping[str, Any], owns: Iterable[str] = ()
    ) -> Self:
        """Lock the directory, and create a run in it or resume the existing one.

        Args:
            path: The run directory.
            problem: The configuration that must match to resume, as JSON values, ``"mode"`` first.
            owns: The files and subdirectories that the run modifies. They must not exist in the
                directory of a new run.

        Raises:
            DirectoryError: The directory is locked, has another configuration or one of ``owns``.
            FormatError: The database is corrupt, or has a newer format version.
        """
        path = Path(path).expanduser().absolute()
        if path.exists() and not path.is_dir():
            raise DirectoryError(f"{path} is a file, not a directory.")
        if not (path / DATABASE_FILE_NAME).exists():
            for name in owns:
                if (path / name).exists():
                    raise DirectoryError(
                        f"{path} holds no run, and a new one would overwrite its {name!r}. "
                        "Move that, or choose another directory."
                    )
        with ExitStack() as resources:
            resources.enter_context(wrap_disk_full_error(path))
            path.mkdir(parents=True, exist_ok=True)
            resources.enter_context(_acquire_lock(path))
            if not (path / DATABASE_FILE_NAME).exists():
                _write_file_atomically(path, DATABASE_FILE_NAME, _create_database(problem))
            run = cls(path, resources)
            run._check_integrity()
            run.check_config(problem)
            run._resources = resources.pop_all()
        return run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._resources.__exit__(*error)

    def get_value(self, key: str, default: Any = None) -> Any:
        """Return the value of ``key``, or ``default``. ``"problem"`` is the run's configuration."""
        return next(iter(self._select_values("FROM state WHERE key = ?", key)), default)

    def read_records(self) -> list[Any]:
        """Return all records, sorted by key."""
        self._check_integrity("records")
        return self._select_values("FROM records ORDER BY key")

    def clear_records(self) -> None:
        """Delete all records."""
        self._upgrade_version()
        with self._wrap_database_errors(), self._database:
            self._database.execute("DELETE FROM records")

    def commit(self, records: Mapping[int, Any] | None = None, /, **values: Any) -> None:
        """Store ``records`` and the named ``values`` in one transaction."""
        tables = {"records": _encode_rows(records or {}), "state": _encode_rows(values)}
        self._upgrade_version()
        with self._wrap_database_errors(), self._database:
            for table, rows in tables.items():
                self._database.executemany(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)", rows)

    def write_file(self, name: str, content: bytes) -> None:
        """Atomically replace the file at the relative path ``name`` with ``content``."""
        self._upgrade_version()
        _write_file_atomically(self.path, name, content)

    def save_arrays(self, name: str, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Atomically write ``arrays`` to the ``.npz`` file ``name``."""
        self.write_file(name, pack_arrays(arrays))

    def load_arrays(self, name: str) -> Arrays:
        """Read the ``.npz`` file ``name``. Raise ``FormatError`` if it is missing or corrupt."""
        try:
            return read_arrays(self.path / name)
        except FileNotFoundError as error:
            raise FormatError(f"{self.path / name} is missing.") from error

    def check_config(self, problem: Mapping[str, Any], exact: Container[str] = ("branch",)) -> None:
        """Compare ``problem`` with the stored configuration, key by key and recursively.

        A key that only one side has is skipped, so adding an option invalidates no stored run.

        Args:
            problem: The configuration of this call, as JSON values.
            exact: Dotted paths of keys whose values are compared in full, with ``None`` for a
                key that is not stored. Use it for optional keys and for dicts keyed by user data.

        Raises:
            DirectoryError: A value differs. The message has the key and both values.
        """
        stored, current = self.get_value("problem", {}), json.loads(json.dumps(problem))
        for key, stored_value, current_value in _find_differences(stored, current, exact):
            stored_text, current_text = (
                _VALUE_REPR.repr(stored_value),
                _VALUE_REPR.repr(current_value),
            )
            raise DirectoryError(
                f"{self.path} holds a run with another {key} "
                f"({stored_text} there, {current_text} here). "
                "Use the same one to resume, or choose another directory."
            )

    def _upgrade_version(self) -> None:
        """Mark an older run before the first write, so that older releases reject it."""
        if self._version < FORMAT_VERSION:
            with self._wrap_database_errors():
                self._database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            self._version = FORMAT_VERSION

    def _check_integrity(self, table: str | None = None) -> None:
        """Run SQLite's integrity check on ``table``, or on all. Checksums miss a lost row."""
        with self._wrap_database_errors():
            (status,) = self._database.execute(f"PRAGMA integrity_check({table or 1})").fetchone()
            if status != "ok":
                raise ValueError(status)

    def _select_values(self, source: str, *parameters: str) -> list[Any]:
        with self._wrap_database_errors():
            rows = self._database.execute(f"SELECT key, json, crc {source}", parameters).fetchall()
            for key, text, crc in rows:
                if crc != _compute_checksum(key, text):
                    raise ValueError(f"its row {key!r} fails its checksum.")
            return [json.loads(text) for _, text, _ in rows]

    @contextmanager
    def _wrap_database_errors(self) -> Iterator[None]:
        file = self.path / DATABASE_FILE_NAME
        try:
            with wrap_format_errors(file):
                yield
        except FormatError as error:
            raise FormatError(f"{error}{format_recovery_hint(self.path)}") from error
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, str(error), str(file)) from error
            if code in _ACCESS_ERROR_CODES:
                raise DirectoryError(f"{file} cannot be used: {error}.") from error
            cause = str(error).partition(" with text")[0]  # Omit the row's content.
            raise FormatError(
                f"{file} is damaged: {cause:.300}.{format_recovery_hint(self.path)}"
            ) from error


def is_running(directory: Path) -> bool | None:
    """Return whether a process has locked ``directory``, or ``None`` if that cannot be tested."""
    try:
        with FileLock(directory / _LOCK_NAME, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:
        return None


def format_recovery_hint(directory: Path) -> str:
    """Return a sentence that lists the usable model files of a corrupt run, or ``""``."""
    names = " and ".join(sorted(file.name for file in directory.glob("best.*")))
    return f" You can still use {names}, and start anew in another directory." if names else ""


def read_stored_seed(directory: PathLike | None) -> int | None:
    """Return the seed of the run in ``directory``, or ``None`` if there is no run."""
    if directory is None or not Path(directory, DATABASE_FILE_NAME).expanduser().is_file():
        return None
    with RunDirectory.open_for_reading(directory) as run:
        seed: int | None = run.get_value("problem", {}).get("seed")
        return seed


def _acquire_lock(directory: Path) -> AbstractContextManager[object]:
    """Lock ``directory``, and return a context manager that releases the lock."""
    try:
        return FileLock(directory / _LOCK_NAME).acquire(timeout=_LOCK_TIMEOUT)
    except Timeout:
        raise DirectoryError(f"{directory} is in use by another run.") from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        # A lock file is no substitute, since SQLite needs the same system calls.
        raise DirectoryError(
            f"The file system of {directory} does not support file locks ({error.strerror}). "
            "Choose a directory on a local disk, or enable locking on the network mount."
        ) from error


def _find_differences(
    stored: dict[str, Any], current: dict[str, Any], exact: Container[str], prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted path, stored value and current value of each key that differs."""
    for key, current_value in current.items():
        path, stored_value = prefix + key, stored.get(key)
        if path not in exact:
            if key not in stored:
                continue
            if isinstance(stored_value, dict) and isinstance(current_value, dict):
                yield from _find_differences(stored_value, current_value, exact, f"{path}.")
                continue
        if stored_value != current_value:
            yield path, stored_value, current_value


def _encode_rows(values: Mapping[Any, Any]) -> list[tuple[int | str, str, int]]:
    return [
        (key, text := json.dumps(value), _compute_checksum(key, text))
        for key, value in values.items()
    ]


def _compute_checksum(key: int | str, text: str) -> int:
    return zlib.crc32(f"{key} {text}".encode())


def _create_database(problem: Mapping[str, Any]) -> bytes:
    database = sqlite3.connect(":memory:")
    database.executescript(_SCHEMA)
    with database:
        database.executemany(
            "INSERT INTO state VALUES (?, ?, ?)", _encode_rows({"problem": problem})
        )
    content = database.serialize()
    database.close()
    return content


def _write_file_atomically(directory: Path, name: str, content: bytes) -> None:
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    # The lock allows one writer, so a fixed name is safe and crashes accumulate no files.
    replace_file(directory / name, content, temporary_path=directory / _TEMPORARY_NAME)
