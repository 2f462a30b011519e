"""The result type of all readers, and the error for a file that needs an option."""

from typing import Any, NamedTuple

from evolution.core.errors import FormatError, ParameterError
from evolution.data.inputs import Array

_MAX_NOTES = 10


class FileOptionError(ParameterError, FormatError):
    """A file cannot be read unless the ``DataFile`` option ``parameter`` is set or corrected."""


class Loaded(NamedTuple):
    """The content of a data file or an image directory.

    Attributes:
        x: A DataFrame, or an array that may be memory-mapped.
        y: The labels, if the file identifies any.
        names: The path of each image, relative to the directory that was read.
        test_data: The test set ``(x, y)``, if the file has one.
        passed_over: The skipped content: title, unit, total and footer rows of a table, or
            directories of unlabeled images.
    """

    x: Any
    y: Array | None = None
    names: list[str] | None = None
    test_data: tuple[Array, Array] | None = None
    passed_over: tuple[str, ...] = ()

    @property
    def notes(self) -> list[str]:
        """Messages that list ``passed_over``, truncated to ten entries."""
        notes = [f"Skipped: {entry:.80}" for entry in self.passed_over[:_MAX_NOTES]]
        if (remaining_count := len(self.passed_over) - _MAX_NOTES) > 0:
            notes.append(f"Skipped: {remaining_count:,} more")
        return notes
