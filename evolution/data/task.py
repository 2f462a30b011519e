"""A data set that is split and encoded for training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from evolution.data.contract import Contract
from evolution.data.encoder import TabularEncoder
from evolution.data.inputs import Array, Modality, compute_fingerprint
from evolution.data.metrics import Scorer, predict_baseline, score_without_warnings
from evolution.data.record import RECORD_VERSION
from evolution.data.scaling import StandardizationStats, TargetTransform
from evolution.layers.stem_head import Head, Stem

_SAMPLE_VALUE_COUNT = 1 << 22
_MIN_SAMPLE_ROW_COUNT = 64


class Split(NamedTuple):
    """A training, validation or test set.

    Attributes:
        x: The features of the whole data set. They are shared between splits, not copied.
        rows: The indices of this split's rows in ``x``.
        targets: The encoded target of each of ``rows``.
        groups: The group index of each of ``rows``, for the confidence interval.
        weights: The sample weight of each of ``rows``.
        table: The tabular encoder. With it, ``x`` has one value for each cell, and is encoded
            one batch at a time.
    """

    x: Array
    rows: Array
    targets: Array
    groups: Array | None = None
    weights: Array | None = None
    table: TabularEncoder | None = None

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.rows)

    def get_inputs(self, index: Array | slice) -> Array:
        """Return the float32 network inputs of ``rows[index]``."""
        return np.asarray(self._encode_rows(self.rows[index]), np.float32)

    def get_compact_inputs(self) -> Array:
        """Return the network inputs of all rows, as uint8 if ``x`` is and otherwise as float32."""
        x = self._encode_rows(self.rows)
        return x if x.dtype == np.uint8 else np.asarray(x, np.float32)

    def sample_inputs(self, *, with_channels: bool) -> Array:
        """Return random inputs for statistics, adding a channel axis unless ``with_channels``."""
        row_size = math.prod(self.get_inputs(slice(1)).shape)
        count = max(_MIN_SAMPLE_ROW_COUNT, _SAMPLE_VALUE_COUNT // row_size)
        inputs = self._encode_rows(np.sort(np.random.default_rng(0).permutation(self.rows)[:count]))
        return inputs if with_channels else inputs[..., None]

    def _encode_rows(self, rows: Array) -> Array:
        """Return ``x[rows]``, encoded by ``table`` if there is one."""
        return np.asarray(self.table.encode_values(self.x[rows]) if self.table else self.x[rows])


@dataclass(frozen=True)
class Task:
    """The data and the metadata that training requires.

    Attributes:
        contract: The input and output schema.
        kind: The input modality.
        scorer: The metric.
        train: The rows that fit the weights.
        validation: The rows that select among models.
        test: The rows that evaluate the selected model.
        scales: The standardization statistics of the inputs.
        link: The target transform of a regression.
        class_weights: The loss weight of each output.
        provenance: The keys of the stored record that describe how the splits were made.
    """

    contract: Contract
    kind: Modality
    scorer: Scorer
    train: Split
    validation: Split
    test: Split
    scales: StandardizationStats
    link: TargetTransform | None
    class_weights: Array
    provenance: Mapping[str, Any] = field(default_factory=dict)

    @property
    def stem(self) -> Stem:
        """The input layers that every network of this task starts with."""
        add_channel = len(self.contract.input_shape) == self.kind.axes
        return Stem(add_channel, self.scales.magnification, self.contract.clip_limit)

    @property
    def head(self) -> Head:
        """The output layers that every network of this task ends with."""
        head = Head(self.contract.outputs, self.link is None, self.contract.multilabel)
        if self.link and self.link.skewed.any():
            return Head(head.outputs, False, False, tuple(self.link.skewed.tolist()), self.link.cap)
        return head

    @property
    def extent(self) -> tuple[int, ...]:
        """The sizes of the spatial axes of one input."""
        return self.contract.input_shape[: self.kind.axes]

    def compute_score(self, split: Split, outputs: Array) -> float:
        """Compute the metric for a model's ``outputs`` on ``split``."""
        return score_without_warnings(self.scorer, split.targets, outputs, split.weights)

    def compute_baseline_score(self, split: Split) -> float:
        """Compute the metric on ``split`` for a constant predictor fitted to the training set."""
        train = self.train
        outputs = predict_baseline(self.contract, train.targets, train.weights, split.size)
        return self.compute_score(split, outputs)

    def to_record(self) -> dict[str, Any]:
        """Return the record that ``Dataset(stored=...)`` resumes from, as JSON values."""
        splits, table = (self.train, self.validation, self.test), self.contract.table
        weights = [split.weights for split in splits if split.weights is not None]
        return {
            "data version": RECORD_VERSION,
            "task": self.contract.task,
            "kind": self.kind,
            "column role": {column.name: column.role for column in table.columns} if table else {},
            "contract": self.contract.to_dict(),
            "row count": len(self.train.x),
            "data": [
                compute_fingerprint(x) for x in {id(split.x): split.x for split in splits}.values()
            ],
            "column checksums": _compute_column_checksums(self.train.x),
            "split": compute_fingerprint(*(split.rows for split in splits)),
            "held out": [
                split.rows.tolist() if split.x is self.train.x else [] for split in splits[1:]
            ],
            "test groups": [] if self.test.groups is None else self.test.groups.tolist(),
            "data (y)": compute_fingerprint(*(split.targets for split in splits)),
            "metric": self.scorer.name,
            "metric function": self.scorer.signature,
            "direction": self.scorer.direction,
            "weighting": compute_fingerprint(self.class_weights.astype(np.float32), *weights),
            **self.provenance,
        }


def _compute_column_checksums(x: Array) -> list[int] | None:
    """Return a checksum of each column of a 2-D ``x`` that does not depend on the row order."""
    if x.ndim != 2 or x.itemsize > 8:
        return None
    return list(x.view(f"u{x.itemsize}").sum(axis=0, dtype=np.uint64).tolist())
