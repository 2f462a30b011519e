"""Dictionary-encoded string columns, so that each distinct value is processed only once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evolution.data.inputs import Array
from evolution.data.normalization import NA_VALUES

Strings = Any  # An Arrow array or chunked array of strings.

SAMPLE_SIZE = 10_000
_MIN_SAMPLE_SIZE = 10
_CAST_PROBE_SIZE = 10


class StringColumn(NamedTuple):
    """A string column. Row ``i`` is ``values[codes[i]]``, or ``values[i]`` if ``codes`` is None.

    A missing value is ``""``. ``values`` may contain duplicates and unreferenced entries.
    """

    values: Strings
    codes: Array | None = None

    @classmethod
    def from_arrow(cls, cells: Strings) -> Self:
        """Create a column from Arrow strings ``cells``, plain, dictionary-encoded or chunked."""
        if not pa.types.is_dictionary(cells.type):
            return cls(cells.fill_null("") if cells.null_count else cells)
        if isinstance(cells, pa.ChunkedArray):
            cells = cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
        values = pa.concat_arrays([cells.dictionary.cast(pa.string()), pa.array([""])])
        return cls(values, cells.indices.fill_null(len(values) - 1).to_numpy())

    @classmethod
    def from_series(cls, cells: Any) -> Self:
        """Create a column from the Series ``cells``, converting any scalar dtype to strings."""
        if isinstance(cells.dtype, pd.ArrowDtype) and not is_typed(cells):
            return cls.from_arrow(pa.array(cells.array))
        if isinstance(cells.dtype, pd.StringDtype):
            return cls.from_arrow(pc.dictionary_encode(pa.array(cells.array)))
        message = f"The column {cells.name!r} must hold one real number or string per cell"
        if cells.dtype.kind == "c":
            raise ValueError(f"{message}, and has the dtype {cells.dtype}.")
        try:
            codes, distinct = pd.factorize(cells)
        except TypeError as error:
            raise ValueError(f"{message}: {error}") from None
        values = pd.concat([pd.Series(distinct).astype("string"), pd.Series([""], dtype="string")])
        return cls(pa.array(values), np.where(codes < 0, len(distinct), codes))

    def to_pandas(self) -> Any:
        """Return a pandas extension array that shares this column's Arrow buffers."""
        cells = self.values
        if self.codes is not None:
            cells = pa.DictionaryArray.from_arrays(self.codes, cells)
        return pd.arrays.ArrowExtensionArray(cells)

    def find_distinct(self) -> tuple[Strings, Array, Array]:
        """Return the distinct referenced values, their row counts, and each row's value index."""
        values = self.values
        encoded = pc.dictionary_encode(
            values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        )
        codes = self.expand_to_rows(encoded.indices.to_numpy())
        counts = np.bincount(codes, minlength=len(encoded.dictionary))
        if not (used := counts > 0).all():
            codes = (np.cumsum(used) - 1)[codes]
        return encoded.dictionary.filter(used), counts[used], codes

    def drop_unused_values(self) -> StringColumn:
        """Return the column without unreferenced ``values``."""
        if self.codes is None:
            return self
        used = np.zeros(len(self.values), bool)
        used[self.codes] = True
        indices = np.cumsum(used, dtype=np.int32) - 1
        return self if used.all() else StringColumn(self.values.filter(used), indices[self.codes])

    def merge_duplicates(self) -> StringColumn:
        """Return the column with each of its values stored once."""
        if self.codes is not None:
            return self.drop_unused_values()
        values, _, codes = self.find_distinct()
        return StringColumn(values, codes)

    def expand_to_rows(self, results: Array) -> Array:
        """Expand ``results``, which has one element per entry of ``values``, to one per row."""
        return results if self.codes is None else results.take(self.codes)

    def find_equal_rows(self, text: str) -> Array:
        """Return the mask of the rows that equal ``text``."""
        return self.expand_to_rows(convert_to_mask(pc.equal(self.values, text)))

    def get_cell(self, row: int) -> str:
        """Return the string at the index ``row``."""
        return str(self.values[row if self.codes is None else int(self.codes[row])].as_py())

    def filter_rows(self, rows: Array) -> StringColumn:
        """Return the rows selected by the boolean mask ``rows``."""
        if self.codes is None:
            return StringColumn(self.values.filter(rows))
        return StringColumn(self.values, self.codes[rows])


def is_typed(cells: Any) -> bool:
    """Return whether the Series ``cells`` has a numeric, boolean, datetime or timedelta dtype."""
    return cells.dtype.kind in "biufmM"


def sample_strings(cells: Any) -> tuple[Strings, Array]:
    """Return the distinct non-missing values in a sample of ``cells``, and their counts."""
    step = len(cells) // SAMPLE_SIZE
    for rows in [cells.iloc[::step], cells] if step > 1 else [cells]:
        values, counts, _ = StringColumn.from_series(rows).drop_unused_values().find_distinct()
        values = pc.utf8_trim_whitespace(values)
        present = np.flatnonzero(~find_na_values(values))[: 2 * SAMPLE_SIZE]
        if counts[present].sum() >= _MIN_SAMPLE_SIZE:  # A sparse column needs all rows.
            break
    return values.take(present), counts[present]


def find_na_values(values: Strings) -> Array:
    """Return the mask of the trimmed ``values`` that are missing-value markers."""
    return convert_to_mask(pc.is_in(pc.ascii_lower(values), pa.array(NA_VALUES, values.type)))


def match_regex(values: Strings, pattern: str) -> Array:
    """Return the mask of ``values`` that contain a match of the RE2 ``pattern``."""
    return convert_to_mask(pc.match_substring_regex(values, pattern))


def convert_to_mask(booleans: Any) -> Array:
    """Convert the Arrow array ``booleans`` to a NumPy mask."""
    return np.asarray(booleans.to_numpy(zero_copy_only=False), bool)


def try_cast(values: Strings, dtype: pa.DataType) -> Any:
    """Cast ``values`` to the Arrow type ``dtype`` as a NumPy array, or return None on failure."""
    try:
        if len(values) > SAMPLE_SIZE:  # A cast that fails on every value is slow.
            pc.cast(values[:_CAST_PROBE_SIZE], dtype)
        return pc.cast(values, dtype).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def map_columns(
    function: Callable[[Any], Any], columns: Iterable[Any], row_count: int
) -> list[Any]:
    """Apply ``function`` to each of ``columns``, in a thread pool if ``row_count`` is large."""
    if row_count < SAMPLE_SIZE:
        return list(map(function, columns))
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, columns))
