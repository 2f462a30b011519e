"""Interpretation of a model's outputs, and conversion of ``y`` to class indices."""

from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evolution.weights.data import Floats
from evolution.weights.kernels import softmax


class OutputType(Enum):
    """Whether a model outputs regression values, logits or probabilities."""

    VALUES = auto()
    LOGITS = auto()
    PROBABILITIES = auto()

    @classmethod
    def from_classifier_outputs(cls, outputs: Floats) -> OutputType:
        """Return ``PROBABILITIES`` if all finite ``outputs`` are in [0, 1], else ``LOGITS``."""
        outputs = outputs[np.isfinite(outputs).all(axis=-1)]
        is_bounded = len(outputs) and outputs.min() >= 0 and outputs.max() <= 1
        return cls.PROBABILITIES if is_bounded else cls.LOGITS

    def to_logits(self, outputs: Floats) -> Floats:
        """Convert ``outputs`` to logits with one column per class."""
        columns = self._expand_binary_output(outputs)
        if self is OutputType.LOGITS:
            return columns
        return np.log(np.maximum(columns, np.finfo(np.float32).tiny))

    def to_probabilities(self, outputs: Floats) -> Floats:
        """Convert ``outputs`` to probabilities with one column per class."""
        columns = self._expand_binary_output(outputs)
        return softmax(columns) if self is OutputType.LOGITS else columns

    def _expand_binary_output(self, outputs: Floats) -> Floats:
        """Add the negative class's column if ``outputs`` has a single unit."""
        if outputs.shape[-1] > 1:
            return outputs
        negative = np.zeros_like(outputs) if self is OutputType.LOGITS else 1 - outputs
        return np.concatenate([negative, outputs], axis=-1)


def are_numeric_arrays(y: Any, outputs: Any) -> bool:
    """Return whether ``y`` and ``outputs`` are single arrays, and ``y`` has a numeric dtype."""
    return isinstance(y, np.ndarray) and isinstance(outputs, np.ndarray) and y.dtype.kind in "biuf"


def parse_labels(y: Any, outputs: Any) -> NDArray[np.intp] | None:
    """Return class indices if ``y`` is indices or one-hot vectors that fit ``outputs``."""
    if not are_numeric_arrays(y, outputs) or outputs.ndim < 2:
        return None
    *positions, units = outputs.shape[1:]
    if units > 1 and y.shape[1:] == outputs.shape[1:]:
        is_one_hot = np.isin(y, (0, 1)).all() and (y.sum(axis=-1) == 1).all()
        return y.argmax(axis=-1) if is_one_hot else None
    if y.shape[1:] in [(*positions,), (*positions, 1)] and np.isin(y, range(max(2, units))).all():
        return y.reshape(len(y), *positions).astype(np.intp)  # type: ignore[no-any-return]
    return None


def check_labels(name: str, y: Any, outputs: Any) -> NDArray[np.intp]:
    """Return ``parse_labels(y, outputs)``, or raise a ``ValueError`` that calls ``y`` ``name``."""
    labels = parse_labels(y, outputs)
    if labels is None:
        raise ValueError(format_target_error(name, y, outputs, is_classification=True))
    return labels


def format_target_error(name: str, y: Any, outputs: Any, *, is_classification: bool) -> str:
    """Return the message for a ``y`` whose shape or values do not fit ``outputs``."""
    expected = f"class indices from 0 to {max(2, outputs.shape[-1]) - 1} or one-hot vectors"
    if not is_classification:
        expected += ", or numbers in the shape of the outputs"
    values = np.unique(y).tolist()
    return (
        f"The model's output shape per sample is {outputs.shape[1:]}, so {name} must contain "
        f"{expected}. Got shape {y.shape} and values from {values[0]!r} to {values[-1]!r}."
    )
