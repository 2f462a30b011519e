"""The stored record of a run's data: its schema, its migration, and comparison with a new call."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import numpy as np

from evolution.core.errors import DirectoryError, FormatError, ParameterError, format_parameter
from evolution.data.encoder import ColumnType
from evolution.data.inputs import Array

RECORD_VERSION = 2
PROVENANCE_KEYS = (
    "input role",
    "split options",
    "split policy",
    "dropped rows",
    "unused rows",
    "qualifiers",
)

Record = Mapping[str, Any]

_OPTIONS = ("metric", "direction", "class_weight", "encoding", "sheet")
_REMEDY = "to resume, or choose another directory."


@dataclass(frozen=True, kw_only=True)
class SplitPolicy:
    """What was inferred about the rows. It determines the splits of folds that start later.

    Attributes:
        roles: The role in which each column of ``group_keys`` and ``time_columns`` is read.
        group_keys: Lists of column names. Rows that are equal in one list form a group.
        time_columns: The name of the column that orders the rows, or those of calendar fields.
        group_duplicates: Whether duplicate rows form a group.
        group_clusters: Whether near duplicates form a group.
        separate_windows: Whether the rows are overlapping windows.
    """

    roles: Mapping[str, ColumnType] = field(default_factory=dict)
    group_keys: tuple[tuple[str, ...], ...] = ()
    time_columns: tuple[str, ...] = ()
    group_duplicates: bool = False
    group_clusters: bool = False
    separate_windows: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Serialize the policy to JSON values."""
        return {
            "column role": dict(self.roles),
            "group keys": [list(key) for key in self.group_keys],
            "time columns": list(self.time_columns),
            "group duplicates": self.group_duplicates,
            "group clusters": self.group_clusters,
            "separate windows": self.separate_windows,
        }

    @classmethod
    def from_dict(cls, stored: Record) -> Self:
        """Deserialize the result of ``to_dict``."""
        return cls(
            roles={name: ColumnType(role) for name, role in stored["column role"].items()},
            group_keys=tuple(map(tuple, stored["group keys"])),
            time_columns=tuple(stored["time columns"]),
            group_duplicates=stored["group duplicates"],
            group_clusters=stored["group clusters"],
            separate_windows=stored["separate windows"],
        )


def migrate_record(stored: Record) -> Record:
    """Return ``stored`` with every key of ``RECORD_VERSION``. ``None`` marks an unknown value.

    Raises:
        FormatError: The record's version is newer than ``RECORD_VERSION``.
    """
    version = stored.get("data version", 1)
    if version > RECORD_VERSION:
        raise FormatError(
            f"The run's data record has version {version}, and this release of Evolution reads "
            f"versions up to {RECORD_VERSION}. Upgrade Evolution."
        )
    if version == RECORD_VERSION:
        return stored
    contract = stored["contract"]
    roles = dict.fromkeys(contract["columns"] or (), ColumnType.NUMBER) | stored["column role"]
    return {
        **stored,
        "data version": RECORD_VERSION,
        "input role": roles | dict.fromkeys(contract["id_columns"], ColumnType.ID),
        "row count": None,
        "column checksums": None,
        "split options": None,
        "split policy": SplitPolicy(group_duplicates=True).to_dict(),
        "dropped rows": [[], []],
        "unused rows": None,
        "test groups": None,
        "qualifiers": [],
    }


def compare_records(stored: Record, current: Record) -> None:
    """Check that the data and options behind ``current`` are those behind ``stored``.

    Raises:
        DirectoryError: They differ. The message names the column, target or option.
    """
    if stored["data"][0] != current["data"][0]:
        reject_data(_describe_feature_change(stored, current))
    if stored["data"] != current["data"]:
        names = map(format_parameter, ("validation_data", "test_data"))
        reject_data(f"the features of {' or '.join(names)} have other values")
    for name, stored_value in (stored["split options"] or {}).items():
        if stored_value != current["split options"][name]:
            reject_option(name)
    if stored["split"] != current["split"]:
        reject_option("sample_weight", "groups", "order")
    if stored["data (y)"] != current["data (y)"]:
        reject_data("the target has other values")
    for key, option in ("metric", "metric"), ("metric function", "metric"), ("direction",) * 2:
        check_option(option, stored[key], current[key])
    if stored["weighting"] != current["weighting"]:
        reject_option("sample_weight", "class_weight")


def check_option(name: str, stored: object, value: object) -> None:
    """Raise ``DirectoryError`` if the option ``name`` is ``value`` and differs from ``stored``."""
    if value is not None and value != stored:
        reject_option(name, detail=f" ({str(stored)!r} there, {str(value)!r} here)")


def reject_option(*names: str, detail: str = "") -> NoReturn:
    """Raise ``DirectoryError`` because one of the options ``names`` differs."""
    options = " or ".join(map(format_parameter, names))
    raise DirectoryError(
        f"The directory holds a run with another {options}{detail}. Use the same one {_REMEDY}"
    )


def reject_data(change: str) -> NoReturn:
    """Raise ``DirectoryError`` because the data differs, as ``change`` describes."""
    raise DirectoryError(
        f"The data has changed since the run began: {change.rstrip('.')}. "
        f"Use the original data {_REMEDY}"
    ) from None


@contextmanager
def report_data_change(record: Record | None) -> Iterator[None]:
    """Report a failure to read the data as a change, since the run of ``record`` could read it."""
    try:
        yield
    except DirectoryError, FormatError:
        raise
    except ValueError as error:
        if record is None or (isinstance(error, ParameterError) and error.parameter in _OPTIONS):
            raise
        reject_data(str(error))


def encode_ranges(rows: Array) -> list[list[int]]:
    """Compress the sorted indices ``rows`` to ``[start, stop]`` pairs.

    >>> encode_ranges(np.array([1, 2, 3, 7]))
    [[1, 4], [7, 8]]
    """
    starts = rows[np.diff(rows, prepend=-2) > 1]
    stops = rows[np.diff(rows, append=np.inf) > 1] + 1
    return list(np.column_stack([starts, stops]).tolist())


def decode_ranges(ranges: list[list[int]]) -> Array:
    """Expand the result of ``encode_ranges`` to row indices."""
    return np.array([row for start, stop in ranges for row in range(start, stop)], int)


def _describe_feature_change(stored: Record, current: Record) -> str:
    """Name the columns whose checksums differ between ``stored`` and ``current``."""
    if stored["column checksums"] is None:
        is_same_size = stored["split"] == current["split"]
        return "x has other values" if is_same_size else "x has another row count or other values"
    names = current["contract"]["columns"] or range(len(current["column checksums"]))
    checksums = zip(names, stored["column checksums"], current["column checksums"], strict=True)
    if changed := [repr(name) for name, before, after in checksums if before != after]:
        return f"the column {', '.join(changed):.200} has other values"
    return "the rows are in another order"
