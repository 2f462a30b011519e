"""Built-in and custom metrics, and inference of their optimization direction."""

import inspect
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from evolution.core.budget import Direction
from evolution.core.errors import ParameterError, ParameterTypeError, format_argument
from evolution.core.validation import check_choice
from evolution.data.contract import IMBALANCE_RATIO, Contract, compute_argmax
from evolution.data.inputs import Array

Weights = Array | None

_MAX_PROBE_VALUES = 1 << 24


@dataclass(frozen=True)
class Metric:
    """A custom metric with options, for the ``metric`` argument of ``search``.

    Args:
        function: Called as ``function(y_true, y_predicted)`` with labels or values in the format
            of ``y``, and returns one number. With sample weights, it must take ``sample_weight``.
        probabilities: Whether ``y_predicted`` has one probability per class instead of labels.
        balanced: Whether training gives every class the same total weight.

    >>> from sklearn.metrics import log_loss
    >>> Metric(log_loss, probabilities=True).balanced
    False
    """

    function: Callable[..., float]
    _: KW_ONLY
    probabilities: bool = False
    balanced: bool = False


class Scorer(NamedTuple):
    """A metric bound to a task.

    Attributes:
        name: The metric's name.
        score: Computes the score from encoded targets, model outputs and sample weights.
        direction: Whether higher or lower scores are better.
        balanced: Whether training gives every class the same total weight.
        signature: Distinguishes custom functions that have the same name.
    """

    name: str
    score: Callable[[Array, Array, Weights], float]
    direction: Direction
    balanced: bool = False
    signature: str = ""


def compute_accuracy(labels: Array, probabilities: Array, weights: Weights) -> float:
    """Return the weighted fraction of samples whose ``labels`` are all predicted correctly."""
    is_correct = _predict_labels(labels, probabilities) == labels
    return float(np.average(is_correct.reshape(len(labels), -1).all(axis=1), weights=weights))


def compute_balanced_accuracy(labels: Array, probabilities: Array, weights: Weights) -> float:
    """Return the mean recall per class, averaged over the columns of ``labels``."""
    expected = labels.reshape(len(labels), -1).astype(int)
    is_correct = expected == _predict_labels(labels, probabilities).reshape(expected.shape)
    weights = np.ones(len(expected)) if weights is None else weights
    recalls = []
    for column, hits in zip(expected.T, is_correct.T, strict=True):
        sizes = np.bincount(column, weights)
        recalls.append(np.mean(np.bincount(column, weights * hits)[sizes > 0] / sizes[sizes > 0]))
    return float(np.mean(recalls))


def compute_f1(labels: Array, probabilities: Array, weights: Weights, positive: int = 1) -> float:
    """Return the F1 score of the class index ``positive`` if binary, and macro F1 otherwise."""
    average = "binary" if labels.ndim == 1 and probabilities.shape[1] == 2 else "macro"
    predicted = _predict_labels(labels, probabilities)
    options = {"average": average, "pos_label": positive, "sample_weight": weights}
    return float(_import_sklearn_metrics().f1_score(labels, predicted, **options))


def compute_roc_auc(labels: Array, probabilities: Array, weights: Weights) -> float:
    """Return the mean one-vs-rest ROC AUC of the classes with positive and negative samples."""
    is_binary = labels.ndim == 1 and probabilities.shape[1] == 2
    roc_auc_score, areas = _import_sklearn_metrics().roc_auc_score, []
    for index in [1] if is_binary else range(probabilities.shape[1]):
        is_positive = labels[:, index] if labels.ndim > 1 else labels == index
        if is_positive.any() and not is_positive.all():
            areas.append(roc_auc_score(is_positive, probabilities[:, index], sample_weight=weights))
    return float(np.mean(areas)) if areas else math.nan


def compute_log_loss(labels: Array, probabilities: Array, weights: Weights) -> float:
    """Return the mean cross-entropy of ``probabilities``, which are clipped at 1e-12."""
    if labels.ndim == 1:
        likelihoods = probabilities[np.arange(len(labels)), labels, None]
    else:
        likelihoods = np.where(labels, probabilities, 1 - probabilities)
    return _average_errors(-np.log(np.maximum(likelihoods, 1e-12)), weights)


def compute_mse(values: Array, predicted: Array, weights: Weights) -> float:
    return _average_errors(np.square(values - predicted), weights)


def compute_rmse(values: Array, predicted: Array, weights: Weights) -> float:
    return math.sqrt(compute_mse(values, predicted, weights))


def compute_mae(values: Array, predicted: Array, weights: Weights) -> float:
    return _average_errors(np.abs(values - predicted), weights)


def compute_r2(values: Array, predicted: Array, weights: Weights) -> float:
    return float(_import_sklearn_metrics().r2_score(values, predicted, sample_weight=weights))


BUILT_IN: dict[str, dict[str, Callable[[Array, Array, Weights], float]]] = {
    "classification": {
        "accuracy": compute_accuracy,
        "balanced_accuracy": compute_balanced_accuracy,
        "f1": compute_f1,
        "roc_auc": compute_roc_auc,
        "log_loss": compute_log_loss,
    },
    "regression": {"rmse": compute_rmse, "mse": compute_mse, "mae": compute_mae, "r2": compute_r2},
}
_MINIMIZED_METRICS = "log_loss", "rmse", "mse", "mae"

MetricLike = str | Metric | Callable[..., float] | None


def get_metric_task(metric: MetricLike) -> str | None:
    """Return the task that a built-in ``metric`` implies, or None for a custom one."""
    if metric is None or isinstance(metric, Metric) or callable(metric):
        return None
    check_choice("metric", metric, [name for names in BUILT_IN.values() for name in names])
    return next(task for task, names in BUILT_IN.items() if metric in names)


def get_metric_direction(name: str, direction: str | None) -> Direction:
    """Return the direction of the built-in metric ``name``, which ``direction`` must match."""
    expected = Direction.MINIMIZE if name in _MINIMIZED_METRICS else Direction.MAXIMIZE
    if direction is not None and Direction.from_string(direction) is not expected:
        raise ParameterError(
            "direction", f"The metric {name!r} has direction={expected.value!r}, got {direction!r}."
        )
    return expected


def get_function_name(function: Callable[..., Any]) -> str:
    """Return the name of ``function``, or ``"score"`` if it is anonymous."""
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "score"


def convert_to_score(source: str, value: Any) -> float:
    """Return ``value`` as a float, or raise ``TypeError`` for ``source`` if not a scalar."""
    array = np.asarray(value)
    if array.size != 1 or not hasattr(array.item(), "__float__"):
        raise TypeError(f"{source} must return one number, got {value!r:.80}.")
    return float(array.item())


def choose_scorer(
    metric: MetricLike,
    direction: str | None,
    contract: Contract,
    targets: Array,
    weights: Weights = None,
) -> Scorer:
    """Bind ``metric`` to ``contract``. The training ``targets`` determine its defaults."""
    requested = None if direction is None else Direction.from_string(direction)
    metric = metric or _choose_default_metric(contract, targets)
    if not isinstance(metric, str):
        metric = metric if isinstance(metric, Metric) else Metric(metric)
        return _build_custom_scorer(metric, requested, contract, targets, weights)
    functions = BUILT_IN["classification" if contract.classes else "regression"]
    check_choice(f"The metric for {contract.task}", metric, functions)
    score = partial(compute_f1, positive=contract.positive) if metric == "f1" else functions[metric]
    return Scorer(
        metric, score, get_metric_direction(metric, direction), metric == "balanced_accuracy"
    )


def predict_baseline(contract: Contract, targets: Array, weights: Weights, rows: int) -> Array:
    """Return the constant baseline for ``targets`` as a read-only view of ``rows`` samples."""
    return np.broadcast_to(contract.compute_target_mean(targets, weights), (rows, contract.outputs))


def score_without_warnings(
    scorer: Scorer, targets: Array, outputs: Array, weights: Weights = None
) -> float:
    """Score ``outputs``, suppressing warnings such as those about a never-predicted class."""
    with warnings.catch_warnings(action="ignore"):
        return scorer.score(targets, outputs, weights)


def _choose_default_metric(contract: Contract, targets: Array) -> str:
    if contract.classes is None:
        # The RMSE of several targets would be dominated by the one with the largest scale.
        return "rmse" if contract.outputs == 1 else "r2"
    if contract.multilabel:
        return "f1"
    sizes = np.bincount(targets)
    counts = sizes[sizes > 0]
    return "accuracy" if counts.max() <= IMBALANCE_RATIO * counts.min() else "balanced_accuracy"


def call_metric(
    function: Callable[..., Any], y_true: Any, y_predicted: Any, **keywords: Any
) -> float:
    """Return ``function(y_true, y_predicted, **keywords)``. A Keras metric is reset first."""
    if hasattr(function, "reset_state"):
        function.reset_state()
    return convert_to_score(
        f"The metric {get_function_name(function)}", function(y_true, y_predicted, **keywords)
    )


def infer_direction(name: str, perfect_score: float, baseline_score: float) -> Direction:
    """Return the direction from ``baseline_score`` to ``perfect_score`` of the metric ``name``.

    Raises:
        ParameterError: If the scores are equal or NaN.
    """
    if perfect_score < baseline_score:
        return Direction.MINIMIZE
    if perfect_score > baseline_score:
        return Direction.MAXIMIZE
    raise ParameterError(
        "direction",
        f"The metric {name} is {perfect_score:.5g} for perfect predictions and "
        f"{baseline_score:.5g} for constant ones, so its direction is unknown. Give "
        f"{format_argument('direction', 'maximize')} or "
        f"{format_argument('direction', 'minimize')}.",
    )


def _build_custom_scorer(
    metric: Metric,
    direction: Direction | None,
    contract: Contract,
    targets: Array,
    weights: Weights,
) -> Scorer:
    """Bind a user's ``metric`` to ``contract``. A ``direction`` of None is inferred."""
    balanced = metric.balanced and contract.classes is not None
    name = get_function_name(metric.function)
    if weights is not None:
        try:
            inspect.signature(metric.function).bind(None, None, sample_weight=None)
        except TypeError:
            message = f"With weights, the metric {name} must take sample_weight=."
            raise ParameterTypeError("metric", message) from None

    def compute_score(targets: Array, outputs: Array, weights: Weights) -> float:
        keywords = {} if weights is None else {"sample_weight": weights}
        arguments = _build_metric_arguments(metric, contract, targets, outputs)
        return call_metric(metric.function, *arguments, **keywords)

    scorer = Scorer(name, compute_score, Direction.MAXIMIZE, balanced)
    baseline = predict_baseline(contract, targets, weights, len(targets))
    step = math.ceil(baseline.size / _MAX_PROBE_VALUES)  # Bounds the memory of one-hot outputs.
    targets, baseline = targets[::step], baseline[::step]
    weights = None if weights is None else weights[::step]
    perfect = contract.to_one_hot(targets)
    perfect_score = score_without_warnings(scorer, targets, perfect, weights)
    baseline_score = score_without_warnings(scorer, targets, baseline, weights)
    signature = f"from {baseline_score:.5g} to {perfect_score:.5g}"
    if direction is None and not abs(perfect_score - baseline_score) > 0:
        # A correlation is undefined for constant predictions, but not for shuffled ones.
        shuffled = np.random.default_rng(0).permutation(perfect)
        baseline_score = score_without_warnings(scorer, targets, shuffled, weights)
    return scorer._replace(
        direction=direction or infer_direction(name, perfect_score, baseline_score),
        signature=f"{signature}, balanced" if balanced else signature,
    )


def _build_metric_arguments(
    metric: Metric, contract: Contract, targets: Array, outputs: Array
) -> tuple[Array, Array]:
    """Return ``y_true`` and ``y_predicted`` for ``metric``, from ``targets`` and ``outputs``."""
    if not hasattr(metric.function, "reset_state"):
        predicted = outputs if metric.probabilities else contract.decode_outputs(outputs)
        return contract.decode_targets(targets), predicted
    # A Keras metric takes encoded targets and outputs, in the format that its class name states.
    class_name = type(metric.function).__name__
    if class_name in ("Accuracy", "IoU", "MeanIoU"):
        return targets, _predict_labels(targets, outputs) if contract.classes else outputs
    if contract.task != "classification" or class_name.startswith("Sparse"):
        return targets, outputs
    if contract.outputs == 2 and not re.search("Categorical|OneHot", class_name):
        return targets[:, None], outputs[:, 1:]
    return contract.to_one_hot(targets), outputs


def _predict_labels(labels: Array, probabilities: Array) -> Array:
    return np.asarray(compute_argmax(probabilities) if labels.ndim == 1 else probabilities > 0.5)


def _average_errors(errors: Array, weights: Weights) -> float:
    return float(np.average(errors.mean(axis=1), weights=weights))


def _import_sklearn_metrics() -> Any:
    from sklearn import metrics  # The import takes about a second; most metrics avoid it.

    return metrics
