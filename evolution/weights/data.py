"""Input validation, and operations on nested structures of arrays (several inputs or outputs)."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evolution.data.inputs import compute_fingerprint, convert_table, read_numbers
from evolution.data.loading import check_index_order
from evolution.train.keras_loader import keras

Floats = NDArray[np.float32]
Scores = NDArray[np.float64]


class ArrayDataset(NamedTuple):
    """The arrays ``x`` and ``y`` as passed, and ``targets``: ``y`` encoded for a metric."""

    x: Any
    y: Any
    targets: Any = None

    @classmethod
    def from_arrays(cls, model: keras.Model, x: Any, y: Any, prefix: str = "") -> Self:
        """Validate ``x`` and ``y`` against ``model``. Errors put ``prefix`` before their names."""
        check_index_order(f"{prefix}y", y, x)
        inputs, outputs = getattr(model, "inputs", ()), getattr(model, "outputs", ())
        x = _convert_arrays(f"{prefix}x", x, expects_list=len(inputs) > 1)
        y = _convert_arrays(f"{prefix}y", y, expects_list=len(outputs) > 1)
        lengths = [len(array) for array in keras.tree.flatten([x, y])]
        if len(set(lengths)) > 1:
            raise ValueError(
                f"{prefix}x and y must have the same number of samples, got {lengths}."
            )
        accepts_text = not inputs or any(tensor.dtype == "string" for tensor in inputs)
        if not accepts_text and any(array.dtype == object for array in keras.tree.flatten(x)):
            raise ValueError(f"{prefix}x contains strings, but the model's inputs are numeric.")
        input_shape = getattr(model, "input_shape", None)
        if isinstance(x, np.ndarray) and isinstance(input_shape, tuple):
            x = match_input_shape(f"{prefix}x", x, input_shape)
        return cls(x, y)

    @property
    def sample_count(self) -> int:
        return count_samples(self.x)

    def select_samples(self, index: Any) -> ArrayDataset:
        """Return the samples at ``index``, a slice or an array of indices."""
        return ArrayDataset(*(None if part is None else index_arrays(part, index) for part in self))

    def sample_batch(self, batch_size: int, seed: int) -> ArrayDataset:
        """Return up to ``batch_size`` random samples, drawn without replacement."""
        count, rng = self.sample_count, np.random.default_rng(seed)
        return self.select_samples(rng.choice(count, min(batch_size, count), replace=False))

    def sample_window(self, length: int, stride: int, seed: int) -> ArrayDataset:
        """Return ``length`` consecutive samples that start at a random multiple of ``stride``."""
        start_count = 1 + (self.sample_count - length) // stride
        start = stride * int(np.random.default_rng(seed).integers(start_count))
        return self.select_samples(slice(start, start + length))

    def compute_fingerprint(self) -> str:
        """Return a hash of ``x`` and ``y``."""
        return compute_fingerprint(*keras.tree.flatten([self.x, self.y]))


def match_columns(name: str, table: Any, reference: Any) -> Any:
    """Put the columns of ``table`` in the order of ``reference``, if both have named columns."""
    if not (hasattr(table, "columns") and hasattr(reference, "columns")):
        return table
    expected, actual = list(reference.columns), list(table.columns)
    if actual == expected:
        return table
    if missing := [column for column in expected if column not in actual]:
        raise ValueError(f"{name} lacks the training set's columns {missing!r:.200}.")
    return convert_table(table)[convert_table(reference).columns]


def index_arrays(arrays: Any, index: Any) -> Any:
    """Apply ``index`` to an array, or to each array of a list or dict."""
    if isinstance(arrays, np.ndarray):
        return arrays[index]
    return keras.tree.map_structure(lambda array: array[index], arrays)


def concatenate_arrays(structures: list[Any], axis: int = 0) -> Any:
    """Concatenate the corresponding arrays of ``structures`` along ``axis``."""
    return keras.tree.map_structure(lambda *arrays: np.concatenate(arrays, axis), *structures)


def split_batches(arrays: Any, batch_size: int) -> list[Any]:
    """Split ``arrays`` along the first axis into batches of up to ``batch_size`` samples."""
    starts = range(0, count_samples(arrays), batch_size)
    return [index_arrays(arrays, slice(start, start + batch_size)) for start in starts]


def count_samples(arrays: Any) -> int:
    """Return the length of the first axis of ``arrays``."""
    return len(arrays if isinstance(arrays, np.ndarray) else keras.tree.flatten(arrays)[0])


def compute_rms(array: NDArray[Any]) -> float:
    """Return the root mean square of ``array``."""
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64))))


def match_input_shape(name: str, x: Any, input_shape: tuple[int | None, ...]) -> Any:
    """Check ``x`` against ``input_shape``. Like Keras, add a missing last axis of length 1."""
    expected = input_shape[1:]
    if x.shape[1:] == expected:
        return x
    if x.ndim == len(expected) and expected[-1] == 1:
        x = x[..., None]
    actual = x.shape[1:]
    if len(actual) != len(expected) or any(
        length not in (None, actual_length)
        for length, actual_length in zip(expected, actual, strict=True)
    ):
        raise ValueError(f"{name} must have samples of shape {expected}, got {actual}.")
    return x


def _convert_arrays(name: str, value: Any, *, expects_list: bool) -> Any:
    """Convert ``value`` to an array, or to a list or dict of arrays."""
    if isinstance(value, Mapping):
        return {
            key: _convert_arrays(f"{name}[{key!r}]", item, expects_list=False)
            for key, item in value.items()
        }
    # A subclassed model does not declare its inputs, so a tuple of arrays means several.
    is_array_tuple = isinstance(value, tuple) and all(isinstance(v, np.ndarray) for v in value)
    if is_array_tuple or (expects_list and isinstance(value, list | tuple)):
        return [
            _convert_arrays(f"{name}[{index}]", item, expects_list=False)
            for index, item in enumerate(value)
        ]
    head = np.asarray(value[:1] if isinstance(value, list) else value)
    if head.ndim and head.size and isinstance(head.flat[0], str):
        return np.asarray(value, object)  # For a model that starts with a string lookup.
    return read_numbers(name, value)
