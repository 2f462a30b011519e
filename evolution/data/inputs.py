"""Conversion and validation of ``x``, inference of its modality, and array fingerprints."""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evolution.core.errors import ParameterError, format_argument, format_parameter
from evolution.core.validation import check_choice

Array = NDArray[Any]

MAX_MAGNITUDE = 1e18  # The maximum magnitude of a value. Its square, in a variance, fits float32.
_CHUNK_VALUES = 1 << 22


class Modality(StrEnum):
    """The modality of a sample."""

    VECTOR = "vector"
    SIGNAL = "signal"
    IMAGE = "image"
    VOLUME = "volume"

    @property
    def axes(self) -> int:
        """The number of spatial axes."""
        return list(Modality).index(self)


def is_table(x: Any) -> bool:
    """Return whether ``x`` is a pandas DataFrame, without importing pandas."""
    return "pandas" in sys.modules and isinstance(x, sys.modules["pandas"].DataFrame)


def is_record(x: Any) -> bool:
    """Return whether ``x`` is one row of a table, as a dict of scalars."""
    return isinstance(x, Mapping) and all(np.ndim(value) == 0 for value in x.values())


def convert_table(x: Any) -> Any:
    """Convert a table with named columns to a pandas DataFrame with supported dtypes.

    Args:
        x: A DataFrame of any library, a structured array, a dict of columns, one record as a
            dict of scalars, or a list of records. Any other value is returned unchanged, and
            pandas is not imported.
    """
    if isinstance(x, np.ndarray) and not x.dtype.names:
        return x
    is_record_list = isinstance(x, list) and x and all(map(is_record, x))
    if not (is_table(x) or is_record_list or isinstance(x, Mapping | np.ndarray)):
        import narwhals

        frame = narwhals.from_native(x, pass_through=True)
        if isinstance(frame, narwhals.LazyFrame):
            frame = frame.collect()
        if not isinstance(frame, narwhals.DataFrame):
            return x
        x = frame.to_pandas()
    from evolution.data.frames import build_frame  # Imports pandas.

    return build_frame([dict(x)] if is_record(x) else x)


def convert_sparse(x: Any) -> Any:
    """Return ``x`` as a dense array if it is a SciPy sparse matrix, and unchanged otherwise."""
    return x.toarray() if hasattr(type(x), "toarray") else x


def read_numbers(name: str, values: Any) -> Array:
    """Return ``values`` as a numeric array. A numeric array is not copied.

    Raises:
        ValueError: If the parameter ``name`` is empty, ragged, non-numeric or not finite.
    """
    if np.ma.is_masked(values):  # Conversion would expose the values under the mask.
        raise ValueError(f"{name} has masked values. Fill them, or pass a DataFrame.")
    try:
        array = np.asarray(convert_sparse(values))
        if array.dtype.kind not in "biuf":
            array = array.astype(object).astype(np.float64, casting="unsafe")
    except (TypeError, ValueError) as error:
        hint = ". For text or dates, pass a DataFrame." if name == "x" else ""
        raise ValueError(f"{name} must be numbers, in rows of one shape: {error}{hint}") from None
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must be an array with at least one value, got {values!r:.80}.")
    if array.dtype.kind == "f":
        for rows in iterate_chunks(array):
            is_valid = (np.abs(array[rows]) <= np.float64(MAX_MAGNITUDE)).reshape(-1, array[0].size)
            if not is_valid.all():
                row, column = np.argwhere(~is_valid)[0]
                value = array[rows.start + row].flat[column]
                raise ValueError(
                    f"{name} holds {'NaN' if np.isnan(value) else value} in row "
                    f"{rows.start + row}. Values must be finite and within ±{MAX_MAGNITUDE:g}: "
                    "fill or drop the others."
                )
    return array


def choose_modality(shape: tuple[int, ...], kind: str | None) -> Modality:
    """Return the modality ``kind``, validated against the sample ``shape``, or else infer it."""
    if not 1 <= len(shape) <= 4:
        hint = " For a single feature, use x.reshape(-1, 1)." if not shape else ""
        message = f"must have 2 to 5 axes, rows first; it has {len(shape) + 1}.{hint}"
        raise ParameterError("x", f"{format_parameter('x')} {message}")
    if kind is not None:
        check_choice("kind", kind, [member.value for member in Modality])
        if len(shape) - Modality(kind).axes not in (0, 1):  # The channel axis may be left out.
            raise ParameterError("kind", f"Rows of shape {shape} cannot be of the kind {kind!r}.")
        return Modality(kind)
    if len(shape) == 2 and min(shape) >= 8 and max(shape) <= 2 * min(shape):
        return Modality.IMAGE  # Grayscale images are roughly square; time series are long.
    if len(shape) == 3 and shape[0] <= 4 < min(shape[1:]):
        raise ParameterError(
            "kind",
            f"Rows of shape {shape} seem to have their channels first. Put them last, with "
            f"np.moveaxis(x, 1, -1), or pass {format_argument('kind', 'image')} if they are last "
            "already.",
        )
    return list(Modality)[len(shape) - 1]


def iterate_chunks(array: Array) -> Iterator[slice]:
    """Yield row slices of ``array`` with about ``_CHUNK_VALUES`` elements each."""
    row_count = max(1, _CHUNK_VALUES // max(1, array[:1].size))
    return (slice(start, start + row_count) for start in range(0, len(array), row_count))


def compute_fingerprint(*arrays: Array) -> str:
    """Return a 16-digit SHA-256 prefix of the shapes, dtypes and values of ``arrays``."""
    digest = hashlib.sha256()
    for array in arrays:
        array = array.astype(str) if array.dtype == object else array
        digest.update(f"{array.shape}{array.dtype}".encode())
        for rows in iterate_chunks(array):
            digest.update(np.ascontiguousarray(array[rows]).data)
    return digest.hexdigest()[:16]
