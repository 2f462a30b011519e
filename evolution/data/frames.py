"""Construction of a pandas DataFrame whose dtypes the column parsers support."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa


def build_frame(x: Any) -> Any:
    """Return a DataFrame from ``x``: a DataFrame, a structured array, columns or records.

    ``x`` is not modified, and a DataFrame that needs no dtype conversion is returned itself.
    """
    if isinstance(x, Mapping):
        x = pd.DataFrame(dict(x))
    elif isinstance(x, np.ndarray | list):
        x = pd.DataFrame(x)
    dtypes = {index: _get_supported_dtype(dtype) for index, dtype in enumerate(x.dtypes)}
    dtypes = {index: dtype for index, dtype in dtypes.items() if dtype is not None}
    frame = x.copy(deep=False) if dtypes else x
    for index, dtype in dtypes.items():
        frame.isetitem(index, _convert_values(x.iloc[:, index].array, dtype))
    return frame


def _get_supported_dtype(dtype: Any) -> Any:
    """Return the NumPy or Arrow type to convert ``dtype`` to, or None if it is supported."""
    if isinstance(dtype, pd.SparseDtype):
        return dtype.subtype
    if not isinstance(dtype, pd.ArrowDtype):
        return np.dtype(np.float32) if dtype == np.float16 else None
    arrow_type = dtype.pyarrow_dtype
    if pa.types.is_string_view(arrow_type):
        return pa.large_string()
    if pa.types.is_decimal(arrow_type) or pa.types.is_float16(arrow_type):
        return pa.float64()
    is_string_dictionary = (
        pa.types.is_dictionary(arrow_type) and arrow_type.value_type == pa.string()
    )
    is_native = dtype.kind in "biufmMU" or is_string_dictionary
    return None if is_native else np.dtype(object)


def _convert_values(values: Any, dtype: Any) -> Any:
    """Convert the pandas array ``values`` to the NumPy or Arrow type ``dtype``."""
    if isinstance(dtype, pa.DataType):
        return pd.arrays.ArrowExtensionArray(pa.array(values).cast(dtype))
    if isinstance(values, pd.arrays.ArrowExtensionArray):
        return pd.Series(pa.array(values).to_pylist()).array
    return np.asarray(values, dtype)
