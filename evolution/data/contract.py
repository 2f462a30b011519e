"""The input and output schema of a model: all that prediction needs from the training data."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np

from evolution.core.validation import check_choice
from evolution.data.encoder import Column, ColumnType, CsvDialect, TabularEncoder
from evolution.data.inputs import Array, convert_table, is_table, iterate_chunks, read_numbers
from evolution.data.normalization import normalize_string
from evolution.data.schema import deserialize_contract, serialize_contract
from evolution.data.targets import convert_labels, factorize_labels, infer_classes
from evolution.data.targets import read_targets as read_targets

IMBALANCE_RATIO = (
    2  # The size ratio of the largest to the smallest class above which data is imbalanced.
)
_BATCH_VALUES = 1 << 19
_MAX_SAMPLED_FEATURES = 64


@dataclass(frozen=True)
class Contract:
    """The input and output schema of a model, with its label encoder.

    Attributes:
        input_shape: The shape of one sample at the network's input.
        target_shape: The shape of one sample of ``y``.
        classes: The labels in output order, or None for regression.
        label_dtype: The NumPy dtype of ``y``.
        multilabel: Whether a sample can have several labels.
        target_names: The column names of ``y``.
        id_columns: The names of the identifier columns.
        columns: The names of the feature columns, or None if ``x`` is an array.
        table: The fitted encoder of the feature columns.
        notation: The CSV dialect of the training table.
        positive: The index of the positive class for binary F1.
        clip_limit: The absolute value at which standardized array inputs are clipped, or None.
    """

    input_shape: tuple[int, ...]
    target_shape: tuple[int, ...]
    classes: tuple[Any, ...] | None
    label_dtype: str
    multilabel: bool = False
    target_names: tuple[str, ...] = ()
    id_columns: tuple[str, ...] = ()
    columns: tuple[str, ...] | None = None
    table: TabularEncoder | None = None
    notation: CsvDialect = field(default_factory=CsvDialect)
    positive: int = 1
    clip_limit: float | None = None

    @classmethod
    def from_data(
        cls,
        shape: tuple[int, ...],
        y: Array,
        task: str | None,
        metric_task: str | None,
        names: tuple[str, ...],
        *,
        x: Any = None,
        roles: Mapping[str, ColumnType] = {},
        notation: CsvDialect | None = None,
    ) -> Self:
        """Infer the task and the classes from ``y``.

        Args:
            shape: The shape of one sample of ``x``.
            y: The validated targets.
            task: The task that the user specified, or None.
            metric_task: The task that the user's metric implies, or None.
            names: The column names of ``y``.
            x: The features, which distinguish many integer classes from a count, or None.
            roles: The types of the feature columns, if ``x`` is a table.
            notation: The CSV dialect, if ``x`` is a table.

        Raises:
            ValueError: If ``y`` is constant, does not suit ``task``, or does not determine it.
        """
        check_choice("task", task, (None, "classification", "multilabel", "regression"))
        task = task or metric_task
        is_multioutput = y[0].size > 1
        is_binary = is_multioutput and y.dtype.kind in "biuf" and bool(np.isin(y, (0, 1)).all())
        classes: tuple[Any, ...] | None = None
        multilabel = False
        if task == "regression":
            pass
        elif task == "multilabel" or (task and is_multioutput and not is_binary):
            if not is_binary:
                raise ValueError("A multi-label y must have one column per label, of 0 and 1 only.")
            multilabel = True
        elif is_binary:
            multilabel = bool((y.sum(axis=1) != 1).any())
            used = np.flatnonzero(y.any(axis=0)).tolist()
            classes = tuple(range(y.shape[1]) if len(used) > 1 else used)
        elif not is_multioutput:
            sampler = None if x is None else partial(_sample_features, x, roles, notation)
            classes = infer_classes(y, sampler, is_classification=task is not None)
        if multilabel:
            classes = names or tuple(range(y.shape[1]))
        if classes is not None and len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]!r}; there is nothing to learn.")
        if (classes is None or multilabel) and (read_numbers("y", y) == y[0]).all():
            raise ValueError(f"Every value of y is {y[0]}; there is nothing to learn.")
        return cls(
            input_shape=shape,
            target_shape=y.shape[1:],
            classes=classes,
            label_dtype=y.dtype.str,
            multilabel=multilabel,
            target_names=names,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable record in the current schema version."""
        return serialize_contract(self)

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """Create a contract from a ``record`` of any supported schema version."""
        return cls(**deserialize_contract(record))

    @property
    def task(self) -> str:
        if self.classes is None:
            return "regression"
        return "multilabel" if self.multilabel else "classification"

    @property
    def outputs(self) -> int:
        """The number of the model's output units."""
        return int(np.prod(self.target_shape)) if self.classes is None else len(self.classes)

    def read_inputs(self, x: Any, name: str = "x") -> Array:
        """Validate ``x`` and return it as an array. A table is parsed to one float per cell.

        Raises:
            ValueError: If ``x`` does not match the schema. The message calls it ``name``.
        """
        x = convert_table(x)
        if self.columns and (self.table or is_table(x)):
            from evolution.data.parsing import read_values, select_columns  # Imports pandas.

            series = select_columns(name, x, self.columns)
            if self.table:
                return read_values(series, self.table.columns, self.notation)
            columns = [Column(column_name, ColumnType.NUMBER) for column_name in self.columns]
            x = read_values(series, columns, self.notation)
        array = read_numbers(name, x)
        if array.shape[1:] != self.input_shape:
            hint = f" For one row, use {name}[None]." if array.shape == self.input_shape else ""
            raise ValueError(
                f"The rows of {name} must have shape {self.input_shape}, "
                f"and have {array.shape[1:]}.{hint}"
            )
        return array

    def encode_inputs(self, values: Array) -> Array:
        """Encode ``values``, the result of ``read_inputs``, as the network's inputs."""
        return np.asarray(self.table.encode_values(values) if self.table else values)

    def iterate_batches(self, sample_count: int) -> Iterator[slice]:
        """Yield the slices of the prediction batches for ``sample_count`` samples."""
        batch_size = max(16, _BATCH_VALUES // math.prod(self.input_shape))
        return (slice(start, start + batch_size) for start in range(0, sample_count, batch_size))

    def encode_targets(self, y: Array, name: str = "y") -> Array:
        """Encode ``y`` as class indices, or as a 2-D float array for the other tasks."""
        if y[0].size != np.prod(self.target_shape):
            raise ValueError(
                f"The rows of {name} must have shape {self.target_shape}, and have {y.shape[1:]}."
            )
        if self.multilabel and not np.isin(y, (0, 1)).all():
            raise ValueError(f"{name} must hold only 0 and 1, as y does.")
        if self.task != "classification":
            return read_numbers(name, y).reshape(len(y), -1).astype(np.float64)
        if self._is_one_hot:
            return np.asarray(y.argmax(axis=1))
        labels, indices = factorize_labels(y)
        return np.asarray(self.encode_labels(convert_labels(labels), name)[indices])

    def encode_labels(self, labels: Iterable[Any], name: str) -> Array:
        """Return the class index of each of ``labels``, by exact or else normalized match."""
        exact = {label: index for index, label in enumerate(self.classes or ())}
        normalized = {normalize_string(label): index for label, index in exact.items()}
        pairs = [
            (label, exact.get(label, normalized.get(normalize_string(label)))) for label in labels
        ]
        if unknown := [label for label, index in pairs if index is None]:
            raise ValueError(f"{name} has labels that y does not have: {unknown[:10]}.")
        return np.array([index for _, index in pairs])

    def decode_targets(self, targets: Array) -> Array:
        """Invert ``encode_targets``. Single labels have shape ``(sample_count,)``."""
        if self.classes is None:
            return targets.reshape(len(targets), *self.target_shape)
        if self.multilabel or self._is_one_hot:
            return self.to_one_hot(targets).astype(self.label_dtype)
        return np.asarray(np.array(self.classes, self.label_dtype)[targets])

    def decode_outputs(self, outputs: Array) -> Array:
        """Convert a model's ``outputs`` to labels or target values."""
        if self.classes is None:
            return self.decode_targets(outputs)
        return self.decode_targets(outputs > 0.5 if self.multilabel else compute_argmax(outputs))

    def to_one_hot(self, targets: Array) -> Array:
        """Return encoded ``targets`` in the format of the outputs: one-hot for classification."""
        if self.task == "classification":
            targets = targets[:, None] == np.arange(self.outputs)
        return np.asarray(targets, float)

    def compute_target_mean(self, targets: Array, weights: Array | None) -> Array:
        """Return the weighted class frequencies, or the weighted mean, of encoded ``targets``."""
        if self.task != "classification":
            return np.asarray(np.average(targets, axis=0, weights=weights))
        counts = np.bincount(targets, weights, self.outputs)
        return np.asarray(counts / counts.sum())

    @property
    def _is_one_hot(self) -> bool:
        return self.task == "classification" and self.target_shape not in [(), (1,)]


def compute_argmax(outputs: Array) -> Array:
    """Return ``outputs.argmax(axis=1)`` in chunks, since NumPy copies a broadcast view whole."""
    return np.concatenate([outputs[chunk].argmax(axis=1) for chunk in iterate_chunks(outputs)])


def _sample_features(
    x: Any, roles: Mapping[str, ColumnType], notation: CsvDialect | None, rows: Array
) -> Array:
    """Return a numeric matrix of a random subset of the features of ``x``, for ``rows``."""
    feature_count = len(roles) or math.prod(x.shape[1:])
    indices = np.random.default_rng(0).permutation(feature_count)[:_MAX_SAMPLED_FEATURES]
    if not roles:
        return np.asarray(x[rows[:, None], *np.unravel_index(indices, x.shape[1:])])
    from evolution.data.parsing import read_feature_matrix, select_columns  # Imports pandas.

    names = np.array(list(roles), object)[indices].tolist()
    series = [cells.iloc[rows] for cells in select_columns("x", x, names)]
    return read_feature_matrix(series, [roles[name] for name in names], notation or CsvDialect())
