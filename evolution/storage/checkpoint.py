"""Checkpoints between generations: their format, their files, and branches that start from one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from evolution.core.errors import DirectoryError, FormatError
from evolution.core.random import choose_seed
from evolution.core.validation import check_int
from evolution.core.versioning import check_version, wrap_format_errors
from evolution.storage.atomic_io import pack_arrays, read_arrays
from evolution.storage.run_directory import (
    DATABASE_FILE_NAME,
    Arrays,
    PathLike,
    RunDirectory,
    format_recovery_hint,
    read_stored_seed,
)

FORMAT_VERSION = 2
LATEST_CHECKPOINT = "checkpoint.npz"
HISTORY_DIRECTORY = "generations"
_HEADER_KEY = "header.json"
_OVERRIDABLE_KEYS = ("seed", "settings", "start", "strategy", "episodes")


class Checkpoint(NamedTuple):
    """Named arrays and named JSON values, stored as one ``.npz`` file without pickles."""

    arrays: Arrays
    values: dict[str, Any]

    def to_bytes(self) -> bytes:
        """Return the content of the ``.npz`` file."""
        header = json.dumps({"version": FORMAT_VERSION, "values": self.values}).encode()
        return pack_arrays({_HEADER_KEY: np.frombuffer(header, np.uint8), **self.arrays})

    @classmethod
    def from_file(cls, path: PathLike) -> Self:
        """Load the file at ``path``. Raises ``FormatError`` if it is corrupt or too new."""
        path = Path(path).expanduser()
        try:
            arrays = read_arrays(path)
        except FormatError as error:
            hint = format_branch_hint(path.parent)
            if not hint and path.name == LATEST_CHECKPOINT:
                hint = format_recovery_hint(path.parent)
            raise FormatError(f"{error}{hint}") from error
        with wrap_format_errors(path, "is damaged, or is not a checkpoint"):
            header = json.loads(arrays.pop(_HEADER_KEY).tobytes())
            check_version(path, header["version"], FORMAT_VERSION)
            return cls(arrays, dict(header["values"]))


def get_checkpoint_name(generation: int | None = None) -> str:
    """Return the relative path of the checkpoint of ``generation``, by default the latest."""
    if generation is None:
        return LATEST_CHECKPOINT
    return f"{HISTORY_DIRECTORY}/{check_int('generation', generation, low=1):06}.npz"


def find_checkpoint_file(directory: PathLike, generation: int | None = None) -> Path:
    """Return the checkpoint file of ``generation`` in ``directory``, by default the latest.

    Raises ``DirectoryError`` if the file does not exist.
    """
    directory = Path(directory).expanduser()
    file = directory / get_checkpoint_name(generation)
    if file.is_file():
        return file
    if generation is None:
        raise DirectoryError(
            f"{directory} holds no finished generation: it has no {LATEST_CHECKPOINT}."
        )
    retained = _list_retained_generations(directory)
    hint = f"It kept: {', '.join(retained)}." if retained else "It kept none; see keep_every."
    raise DirectoryError(f"{directory} did not keep generation {generation}. {hint}")


def read_run_config(directory: PathLike | None) -> dict[str, Any]:
    """Return the stored configuration of a resumable run in ``directory``, or an empty dict."""
    if directory is None:
        return {}
    if not all(
        Path(directory, name).expanduser().is_file()
        for name in (DATABASE_FILE_NAME, LATEST_CHECKPOINT)
    ):
        return {}
    with RunDirectory.open_for_reading(directory) as run:
        return dict(run.get_value("problem", {}))


def format_branch_hint(directory: Path) -> str:
    """Return a sentence on branching from a retained checkpoint, or ``""`` if there is none."""
    if not (retained := _list_retained_generations(directory)):
        return ""
    return (
        f" To resume from a kept generation ({', '.join(retained[-5:])}), pass another directory "
        f"and branch=Branch({str(directory)!r}, {retained[-1]})."
    )


def _list_retained_generations(directory: Path) -> list[str]:
    return [path.stem.lstrip("0") for path in sorted((directory / HISTORY_DIRECTORY).glob("*.npz"))]


class Branch(NamedTuple):
    """A checkpoint of another run, from which a new run starts.

    Args:
        directory: The source run's directory. It is not modified.
        generation: A generation that the source retained with ``keep_every``, or ``None`` for its
            latest checkpoint.
    """

    directory: PathLike
    generation: int | None = None


def resolve_seed(seed: int | None, directory: PathLike | None, branch: Branch | None = None) -> int:
    """Return ``seed``, else the seed stored in ``directory`` or ``branch``, else a random one."""
    if seed is None:
        seed = read_stored_seed(directory)
    if seed is None and branch is not None:
        seed = read_stored_seed(resolve_source_directory(branch))
    return choose_seed(seed)


def serialize_branch(branch: Branch) -> dict[str, Any]:
    """Return the JSON values that identify ``branch`` in a run's configuration."""
    directory = resolve_source_directory(branch)
    generation = None if branch.generation is None else int(branch.generation)
    return {"directory": str(directory), "generation": generation}


def find_branch_checkpoint(
    branch: Branch, directory: PathLike | None, problem: Mapping[str, Any]
) -> Path | None:
    """Return the checkpoint file of ``branch``, or ``None`` if ``directory`` has its own."""
    source = resolve_source_directory(branch)
    if directory is not None:
        directory = Path(directory).expanduser().resolve()
        if directory == source:
            raise DirectoryError(f"A branch of {directory} needs another directory.")
        if (directory / LATEST_CHECKPOINT).exists():
            return None
    with RunDirectory.open_for_reading(source) as run:
        run.check_config({key: problem[key] for key in problem if key not in _OVERRIDABLE_KEYS})
    return find_checkpoint_file(*branch)


def resolve_source_directory(branch: Branch) -> Path:
    """Return ``branch.directory`` as an absolute path. Raises ``TypeError`` for other types."""
    if not isinstance(branch, Branch):
        raise TypeError(f"branch must be a Branch(directory, generation), got {branch!r}.")
    return Path(branch.directory).expanduser().resolve()
