"""Paths as data arguments. The readers import pandas and Arrow, so they are loaded lazily."""

import os
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from evolution.data.contract import Contract

if TYPE_CHECKING:
    from evolution.data.files import Loaded


@dataclass(frozen=True)
class DataFile:
    """A path with options for reading it. It is accepted wherever a data path is.

    A run stores the decimal separators and ``encoding``, and applies them to later files.

    Args:
        path: The data file or image directory.
        sheet: The worksheet to read. The default is the visible sheet that has at least four
            times as many cells as any other.
        decimal: The decimal separator, ``"."`` or ``","``, for ambiguous values such as 1,234.
        encoding: The encoding of a text file that has no BOM, such as ``"cp1252"``. The default
            is the encoding stored in the run, or else UTF-8.
        image_size: The longer side of images in pixels. The default is their median, at most 64.

    Example:
        >>> os.fspath(DataFile("prices.csv", decimal=",", encoding="cp1252"))
        'prices.csv'
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    sheet: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    image_size: int | None = None

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def is_path(x: Any) -> bool:
    """Return whether the data argument ``x`` is a path or a ``DataFile``."""
    return isinstance(x, str | os.PathLike)


def read_path(path: Any, **options: Any) -> "Loaded":
    """Read a path or a ``DataFile``, passing ``options`` to ``files.read``."""
    from evolution.data.files import read

    return read(**asdict(_to_data_file(path)), **options)


def read_for_model(contract: Contract, path: Any, *, labelled: bool = False) -> "Loaded":
    """Read ``path`` with the input shape, column names and encoding of ``contract``.

    Unless ``labelled``, every row and image is kept, so that each gets a prediction.
    """
    file = _to_data_file(path)
    return read_path(
        replace(file, encoding=file.encoding or contract.notation.encoding),
        like=contract.input_shape,
        names=contract.columns or (),
        labelled=labelled,
    )


def _to_data_file(path: Any) -> DataFile:
    """Wrap ``path`` in a ``DataFile``, unless it is one."""
    return path if isinstance(path, DataFile) else DataFile(path)
