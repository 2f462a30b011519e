"""Reads Parquet files, whose columns are already typed."""

from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from evolution.core.errors import FormatError

SUFFIXES = (".parquet", ".pq")
MAX_CELLS = 500_000_000


def read_parquet(path: Path) -> pd.DataFrame:
    """Read a Parquet file, or a directory of parts under the union of their schemas."""
    open_dataset = partial(pyarrow.dataset.dataset, path, format="parquet", partitioning="hive")
    dataset = open_dataset(schema=_unify_schemas(open_dataset()))
    if (cell_count := dataset.count_rows() * len(dataset.schema)) > MAX_CELLS:
        raise FormatError(
            f"The table has {cell_count:,} cells; the limit is {MAX_CELLS:,}. "
            "Save its numbers as .npy or .npz, which can be larger than memory."
        )
    if cell_count == 0:
        raise FormatError("The table has no data rows.")
    table = dataset.to_table()
    for index, field in enumerate(table.schema):
        if pa.types.is_decimal(field.type):
            table = table.set_column(index, field.name, table[index].cast(pa.float64()))
    frame = table.to_pandas()
    # A named pandas index is an ordinary column, often the ids.
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    return (frame.reset_index(levels) if levels else frame).reset_index(drop=True)


def _unify_schemas(dataset: pyarrow.dataset.Dataset) -> pa.Schema:
    """Return a schema with the columns of all parts. Arrow itself inspects only the first."""
    schema = dataset.schema
    for part in dataset.get_fragments():
        try:
            schema = pa.unify_schemas([schema, part.physical_schema], promote_options="permissive")
        except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
            raise FormatError(f"The schema of {part.path} is incompatible: {error}") from None
    return schema
