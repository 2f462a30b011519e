"""The fitted tabular encoder: a table's column types, and the features derived from them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from evolution.data.inputs import Array
from evolution.data.normalization import NA_VALUES, list_case_variants, normalize_string

DAY, WEEK, YEAR = 1.0, 7.0, 365.2425
UNKNOWN = -1
_MAX_PADDED_LENGTH = 10
_UNKNOWN_CATEGORY = "[an unknown category]"


class ColumnType(StrEnum):
    """The type of a column, which determines how it is parsed and encoded."""

    NUMBER = "number"
    CATEGORY = "category"
    DATE = "date"
    DAY_FIRST = "date_dmy"
    MONTH_FIRST = "date_mdy"
    ID = "id"
    IGNORE = "ignore"

    @property
    def is_date(self) -> bool:
        return self.startswith("date")

    @property
    def is_feature(self) -> bool:
        return self not in (ColumnType.ID, ColumnType.IGNORE)


class CsvDialect(NamedTuple):
    """The CSV dialect of the training table.

    Attributes:
        marks: The decimal separator by column name, where it is not ``"."``.
        separator: The field delimiter, or None for a DataFrame.
        encoding: The text encoding that the user specified.
    """

    marks: Mapping[str, str] = {}
    separator: str | None = None
    encoding: str | None = None


class Column(NamedTuple):
    """The parsing rules of one column. A rule that is None is inferred from the parsed cells.

    Attributes:
        name: The column's name.
        role: The column's type.
        fill: The value imputed for missing values.
        categories: The normalized categories, in index order.
        spellings: Other spellings of ``categories`` in the training set.
        cased: Whether letter case distinguishes categories, as in mW and MW.
        percent: The largest absolute value of a column written with percent signs, or 0.
        missing_index: The category index of missing-value markers not in ``categories``.
        unit: The unit or currency of a numeric column, or ``""`` if it has none.
        min_year: The first year of the 100-year window for two-digit years.
        dotted_dates: Whether dates are written with dots, as in 31.12.2024.
        parser_version: The schema version whose parsing rules the model was trained with.
    """

    name: str
    role: ColumnType
    fill: float = 0.0
    categories: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()
    cased: bool = False
    percent: float = 0.0
    missing_index: int = UNKNOWN
    unit: str | None = None
    min_year: int | None = None
    dotted_dates: bool | None = None
    parser_version: int = 2

    def normalize_category(self, text: str) -> str:
        """Return ``text`` in the normalized form of ``categories``."""
        return normalize_string(text, cased=self.cased, exact_digits=self.parser_version > 1)

    def get_category_indices(self, texts: Iterable[str]) -> list[int]:
        """Return the category index of each of ``texts``, or ``UNKNOWN``."""
        indices = {category: index for index, category in enumerate(self.categories)}
        keys = map(self.normalize_category, texts)
        if self.parser_version == 1:
            markers = dict.fromkeys(NA_VALUES, self.missing_index)
            return [indices.get(key, markers.get(key.lower(), UNKNOWN)) for key in keys]
        indices = self._build_aliases() | indices
        return [indices.get(key, UNKNOWN) for key in keys]

    def build_lookup_table(self) -> dict[str, int]:
        """Return the category index by spelling, for the lookup table of a saved model."""
        known = [*self.categories, *NA_VALUES]
        texts = [*known, *self.spellings, *self._build_aliases()]
        texts += [variant for text in known for variant in (text.upper(), text.title())]
        pairs = zip(texts, self.get_category_indices(texts), strict=True)
        return {text: index for text, index in pairs if index != UNKNOWN or text in ("", "nan")}

    def _build_aliases(self) -> dict[str, int]:
        """Return the index of each missing-value marker and unambiguous variant of a category.

        The aliases are a finite set, so that an exported model can hold them in a lookup table.
        """
        matches = defaultdict(set)
        for index, category in enumerate(self.categories):
            for variant in _list_variants(category, cased=self.cased):
                matches[variant].add(index)
        markers = [
            variant for marker in NA_VALUES for variant in _list_variants(marker, cased=self.cased)
        ]
        aliases = dict.fromkeys([*markers, "NaN"], self.missing_index)
        return aliases | {text: min(found) for text, found in matches.items() if len(found) == 1}


def _list_variants(text: str, *, cased: bool) -> list[str]:
    """Return the spellings that ``text`` takes when a program changes its case or number format."""
    variants = [text, number := normalize_string(text, cased=True)]
    if number.removeprefix("-").isdecimal():
        variants += [f"{number}.0", *map(number.zfill, range(_MAX_PADDED_LENGTH + 1))]
    return [*variants, *list_case_variants(text)] if cased else variants


class PiecewiseLinearBin(NamedTuple):
    """A piecewise-linear feature: ``clip((signals[signal] - start) / run, low, high)``."""

    signal: int
    start: float
    run: float
    low: float = 0.0
    high: float = 1.0


class OneHotFeature(NamedTuple):
    """A one-hot feature: ``floor(signals[signal]) == value``."""

    signal: int
    value: int


@dataclass(frozen=True)
class TabularEncoder:
    """Encodes parsed cell values as network inputs.

    ``values`` has one float32 per cell: a number, days since 1970, or a category index. ``xp`` is
    NumPy or ``keras.ops``, so training and the saved model run the same code.
    """

    columns: tuple[Column, ...]
    ramps: tuple[PiecewiseLinearBin, ...] = ()
    levels: tuple[OneHotFeature, ...] = ()

    @property
    def width(self) -> int:
        """The number of encoded features."""
        return len(self.ramps) + len(self.levels)

    @cached_property
    def cycles(self) -> list[tuple[int, float]]:
        """The (column index, period in days) of each periodic date feature."""
        dates = [index for index, column in enumerate(self.columns) if column.role.is_date]
        return [(index, period) for index in dates for period in (DAY, WEEK, YEAR)]

    def compute_signals(self, values: Any, xp: Any = np) -> Any:
        """Return the imputed ``values``, missing-value indicators and date phases, concatenated."""
        is_missing, defaults = xp.isnan(values), self._imputed_values
        imputed = xp.where(is_missing, defaults, values)
        parts = [imputed, xp.where(is_missing, np.ones_like(defaults), np.zeros_like(defaults))]
        if self.cycles:
            indices, periods = _transpose_records(self.cycles)
            parts.append(xp.mod(xp.take(imputed, indices, axis=1), periods))
        return xp.concatenate(parts, axis=1)

    def encode_values(self, values: Any, xp: Any = np) -> Any:
        """Encode ``values`` as an array of shape ``(sample_count, width)``."""
        signals, parts = self.compute_signals(values, xp), []
        if self.ramps:
            indices, start, run, low, high = self._ramp_arrays
            scaled = (xp.take(signals, indices, axis=1) - start) / run
            parts.append(xp.minimum(xp.maximum(scaled, low), high))
        if self.levels:
            indices, value = self._level_arrays
            is_equal = xp.equal(xp.take(xp.floor(signals), indices, axis=1), value)
            parts.append(xp.where(is_equal, np.ones_like(value), np.zeros_like(value)))
        return xp.concatenate(parts, axis=1)

    def split_by_name(self, values: Array) -> dict[str, Array]:
        """Return ``values`` as the saved model's dict of columns, with categories as strings."""
        return {
            column.name: np.array([*column.categories, _UNKNOWN_CATEGORY], object)[
                cells.astype(int)
            ]
            if column.role is ColumnType.CATEGORY
            else cells
            for column, cells in zip(self.columns, values.T, strict=True)
        }

    @cached_property
    def _imputed_values(self) -> Array:
        return np.array([column.fill for column in self.columns], np.float32)

    @cached_property
    def _ramp_arrays(self) -> list[Array]:
        return _transpose_records(self.ramps)

    @cached_property
    def _level_arrays(self) -> list[Array]:
        return _transpose_records(self.levels)


def _transpose_records(records: Any) -> list[Array]:
    """Return one array per field of ``records``: int32 for the first field, float32 otherwise."""
    indices, *fields = np.array(records, np.float32).T
    return [indices.astype(np.int32), *map(np.ascontiguousarray, fields)]
