"""Accuracy, confidence and per-class counts of a classifier."""

from itertools import batched
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evolution.weights.data import Floats
from evolution.weights.outputs import OutputType, check_labels

_BARS = " ▁▂▃▄▅▆▇█"
_MAX_DISPLAYED_CLASSES = 12
_CLASSES_PER_LINE = 4


class ClassReport(NamedTuple):
    """A classifier's results on a data set. ``str()`` gives a histogram and per-class counts.

    Attributes:
        true_probability: The predicted probability of each sample's true class.
        correct: The number of correctly classified samples of each class.
        total: The number of samples of each class.

    Example:
        >>> ClassReport.of([0, 1], [[0.9, 0.1], [0.6, 0.4]]).accuracy
        0.5
    """

    true_probability: Floats
    correct: NDArray[np.intp]
    total: NDArray[np.intp]

    @classmethod
    def of(cls, labels: ArrayLike, outputs: ArrayLike) -> Self:
        """Create a report from labels and a model's outputs.

        Args:
            labels: Class indices or one-hot vectors.
            outputs: Shape (samples, classes), or (samples, 1) for two classes. They are read as
                probabilities if all are in [0, 1], and otherwise as logits.

        Returns:
            The report.

        Raises:
            ValueError: The shape or the values of ``labels`` do not fit ``outputs``.
        """
        labels, outputs = np.asarray(labels), np.asarray(outputs, np.float32)
        if outputs.ndim < 2 or labels.shape[:1] != outputs.shape[:1] or not outputs.size:
            raise ValueError(
                "outputs must have shape (samples, classes), and labels the same number of "
                f"samples. Got labels of shape {labels.shape} and outputs of {outputs.shape}."
            )
        probabilities = OutputType.from_classifier_outputs(outputs).to_probabilities(outputs)
        return cls.from_probabilities(check_labels("labels", labels, outputs), probabilities)

    @classmethod
    def from_probabilities(cls, labels: NDArray[Any], probabilities: Floats) -> Self:
        """Create a report without validating the arguments.

        Args:
            labels: Class indices.
            probabilities: The shape of ``labels`` plus an axis with one entry per class.

        Returns:
            The report.
        """
        class_count = probabilities.shape[-1]
        labels, probabilities = labels.ravel(), probabilities.reshape(-1, class_count)
        is_correct = probabilities.argmax(axis=1) == labels
        return cls(
            true_probability=probabilities[np.arange(len(labels)), labels],
            correct=np.bincount(labels[is_correct], minlength=class_count),
            total=np.bincount(labels, minlength=class_count),
        )

    @property
    def accuracy(self) -> float:
        """The fraction of correctly classified samples."""
        return float(self.correct.sum() / self.total.sum())

    def __str__(self) -> str:
        counts, _ = np.histogram(self.true_probability, bins=20, range=(0, 1))
        # On a linear scale, the last bin of an accurate classifier would hide all others.
        heights = np.ceil(np.sqrt(counts / counts.max(initial=1)) * (len(_BARS) - 1))
        bars = "".join(_BARS[int(height)] for height in heights)
        lines = [
            f"{self.accuracy:.1%} correct",
            f"  p(true class)  0 {bars} 1  mean {self.true_probability.mean():.3f}",
        ]
        present = np.flatnonzero(self.total)
        by_recall = present[np.argsort(self.correct[present] / self.total[present], kind="stable")]
        cells = [
            f"{label}: {self.correct[label]}/{self.total[label]}"
            for label in sorted(by_recall[:_MAX_DISPLAYED_CLASSES])
        ]
        width = max(map(len, cells))
        title = "by class" if len(cells) == len(present) else "weakest"
        for line_cells in batched(cells, _CLASSES_PER_LINE, strict=False):
            line = "  ".join(cell.ljust(width) for cell in line_cells)
            lines.append(f"  {title:8}  {line}".rstrip())
            title = ""
        return "\n".join(lines)
