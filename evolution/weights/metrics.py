"""Applies the metrics of ``evolution.data.metrics`` to the outputs of a whole population."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from evolution.core.budget import Direction
from evolution.core.errors import ParameterError
from evolution.data.metrics import (
    BUILT_IN,
    Metric,
    MetricLike,
    call_metric,
    get_function_name,
    get_metric_direction,
    get_metric_task,
    infer_direction,
)
from evolution.weights.data import ArrayDataset, Floats, Scores, count_samples, index_arrays
from evolution.weights.kernels import log_softmax
from evolution.weights.outputs import (
    OutputType,
    are_numeric_arrays,
    check_labels,
    format_target_error,
    parse_labels,
)

_MAX_DIRECTION_SAMPLES = 5000
_PERFECT_CONFIDENCE = 0.99  # At 1, a perfect classifier's logits would be infinite.


class PopulationMetric(NamedTuple):
    """A metric bound to a model's output type.

    Attributes:
        name: The metric's name.
        definition: The name of a built-in metric or a ``Metric``, which both get predictions, or a
            function that gets the model's raw outputs.
        output_type: How the model's outputs are interpreted.
        direction: Whether higher or lower scores are better.
    """

    name: str
    definition: str | Metric | Callable[..., float]
    output_type: OutputType
    direction: Direction = Direction.MAXIMIZE

    @property
    def takes_raw_outputs(self) -> bool:
        return not isinstance(self.definition, str | Metric)

    def encode_targets(self, name: str, y: Any, outputs: Any) -> Any:
        """Convert ``y``, called ``name`` in errors, to class indices or the outputs' shape."""
        if self.output_type is not OutputType.VALUES:
            return check_labels(name, y, outputs)
        if self.takes_raw_outputs:
            return y
        if not are_numeric_arrays(y, outputs) or y[0].size != outputs[0].size:
            raise ValueError(format_target_error(name, y, outputs, is_classification=False))
        return y.reshape(len(y), *outputs.shape[1:])

    def compute_scores(self, data: ArrayDataset, outputs: Any) -> Scores:
        """Return a score on ``data`` for each member, along the first axis of ``outputs``."""
        definition = self.definition
        if not isinstance(definition, str | Metric):
            members = (index_arrays(outputs, index) for index in range(count_samples(outputs)))
            return np.array([call_metric(definition, data.y, member) for member in members])
        # The two defaults are vectorized, since a call per member would cost more than the model.
        if definition == "log_loss":
            log_probabilities = log_softmax(self.output_type.to_logits(outputs))
            losses = -np.take_along_axis(log_probabilities, data.targets[None, ..., None], axis=-1)
        elif definition == "mse":
            losses = np.square(outputs - data.targets)
        else:
            return self._score_predictions(definition, data, outputs)
        return np.asarray(losses.reshape(len(losses), -1).mean(axis=1, dtype=np.float64))

    def _score_predictions(
        self, definition: str | Metric, data: ArrayDataset, outputs: Floats
    ) -> Scores:
        """Call ``definition`` for each member, with the arguments that a layer search passes."""
        if self.output_type is OutputType.VALUES:
            targets = data.targets.reshape(len(data.targets), -1)
        else:
            targets, outputs = data.targets.ravel(), self.output_type.to_probabilities(outputs)

        def score_member(predictions: Floats) -> float:
            if not np.isfinite(predictions).all():
                return np.nan
            if isinstance(definition, str):
                return BUILT_IN[str(get_metric_task(definition))][definition](
                    targets, predictions, None
                )
            call = partial(call_metric, definition.function)
            if self.output_type is OutputType.VALUES:
                return call(data.y, predictions.reshape(data.y.shape))
            return call(targets, predictions if definition.probabilities else predictions.argmax(1))

        with warnings.catch_warnings(action="ignore"):  # For example, a class is never predicted.
            return np.array([*map(score_member, outputs.reshape(len(outputs), len(targets), -1))])


def resolve_metric(
    metric: MetricLike, direction: str | None, y: Any, probe_outputs: Any
) -> PopulationMetric:
    """Resolve the defaults of ``metric`` and ``direction``, and infer the model's output type.

    Args:
        metric: The ``metric`` argument of ``evolve``.
        direction: The ``direction`` argument of ``evolve``.
        y: The training targets.
        probe_outputs: Outputs under extreme weights, which only a softmax or a sigmoid bounds.
    """
    task = get_metric_task(metric)
    has_single_output = isinstance(probe_outputs, np.ndarray) and isinstance(y, np.ndarray)
    if not (has_single_output or callable(metric)):
        message = "A model with several outputs needs a function metric(y, outputs)."
        raise ParameterError("metric", message)
    if isinstance(metric, Metric) and metric.balanced:
        raise ParameterError(
            "metric",
            "Metric(balanced=True) weights a training loss, but weight evolution optimizes the "
            "metric itself. Weight the classes in its function, and omit balanced.",
        )
    output_type = OutputType.VALUES
    if task == "classification" or (task is None and parse_labels(y, probe_outputs) is not None):
        output_type = OutputType.from_classifier_outputs(probe_outputs)
    elif metric is None:
        _reject_out_of_range_labels(y, probe_outputs)

    if metric is None or isinstance(metric, str):
        name = metric or ("mse" if output_type is OutputType.VALUES else "log_loss")
        return PopulationMetric(name, name, output_type, get_metric_direction(name, direction))
    name = get_function_name(metric.function if isinstance(metric, Metric) else metric)
    custom = PopulationMetric(name, metric, output_type)
    if direction is not None:
        return custom._replace(direction=Direction.from_string(direction))
    scores = _compute_reference_scores(custom, y, probe_outputs)
    return custom._replace(direction=infer_direction(name, *scores))


def _reject_out_of_range_labels(y: Any, probe_outputs: Any) -> None:
    """Raise if ``y`` is integers outside a sigmoid's range, which suggests misnumbered labels."""
    output_type = OutputType.from_classifier_outputs(probe_outputs)
    is_bounded = output_type is OutputType.PROBABILITIES and probe_outputs.any()
    is_integral = are_numeric_arrays(y, probe_outputs) and (y % 1 == 0).all()
    if is_bounded and is_integral and not np.isin(y, (0, 1)).all():
        message = format_target_error("y", y, probe_outputs, is_classification=True)
        raise ParameterError("y", f'{message} For regression, pass metric="mse".')


def _compute_reference_scores(
    metric: PopulationMetric, y: Any, probe_outputs: Any
) -> tuple[float, float]:
    """Return the scores of perfect and constant outputs, or NaN if ``y`` does not define them."""
    y = index_arrays(y, slice(None, None, 1 + count_samples(y) // _MAX_DIRECTION_SAMPLES))
    data = ArrayDataset(None, y, metric.encode_targets("y", y, probe_outputs))
    perfect = _build_perfect_outputs(data.targets, probe_outputs, metric.output_type)
    if perfect is None:
        return np.nan, np.nan
    outputs = keras.tree.map_structure(
        lambda array: np.stack([array, np.full_like(array, array.mean(axis=0))]), perfect
    )
    with warnings.catch_warnings(action="ignore"):  # For example, a class is never predicted.
        perfect_score, baseline_score = metric.compute_scores(data, outputs)
    return perfect_score, baseline_score


def _build_perfect_outputs(targets: Any, probe_outputs: Any, output_type: OutputType) -> Any:
    """Return the outputs that predict ``targets`` exactly, or ``None`` if the shapes differ."""
    if output_type is not OutputType.VALUES:
        units = probe_outputs.shape[-1]
        is_true_class = targets[..., None] == (np.arange(units) if units > 1 else 1)
        other_probability = (1 - _PERFECT_CONFIDENCE) / max(1, units - 1)
        outputs = np.where(is_true_class, _PERFECT_CONFIDENCE, other_probability).astype(np.float32)
        return np.log(outputs / (1 - outputs)) if output_type is OutputType.LOGITS else outputs
    flat_targets, flat_outputs = keras.tree.flatten(targets), keras.tree.flatten(probe_outputs)
    if len(flat_targets) != len(flat_outputs):
        return None
    perfect = []
    for target, output in zip(flat_targets, flat_outputs, strict=True):
        if not are_numeric_arrays(target, output) or target[0].size != output[0].size:
            return None
        perfect.append(target.reshape(len(target), *output.shape[1:]).astype(np.float32))
    return keras.tree.pack_sequence_as(probe_outputs, perfect)
