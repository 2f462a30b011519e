"""Training losses, and the conversion of a network's raw outputs to a validation score."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit, log_softmax, logit, softmax

from evolution.data.inputs import Array
from evolution.data.scaling import KERAS_EPSILON, TargetTransform
from evolution.data.task import Task
from evolution.train.recipe import Recipe

_MAX_GAIN_FRACTION = 0.1
_MAX_LOSS_FRACTION = 0.5

Loss = Callable[[Any, Any], Any]


class ValidationResult(NamedTuple):
    """The ``score`` and ``loss`` that result when the head is multiplied by ``logit_scale``."""

    score: float
    loss: float
    logit_scale: Array


class Classification:
    """Cross-entropy of logits. Probabilities are calibrated on the validation set.

    Class weights shift the logits in the loss (Menon et al. 2021). That has the optimum of a
    weighted loss, without the noise of a few heavily weighted samples.
    """

    def __init__(self, task: Task, recipe: Recipe) -> None:
        self._task, self._recipe = task, recipe
        self._class_weights = task.class_weights.astype(np.float32)
        self._shift = -np.log(self._class_weights)
        self._labels = task.contract.to_one_hot(task.validation.targets)
        weights = task.validation.weights
        self._weights = self._apply_class_weights(self._labels, np) * (
            1 if weights is None else weights[:, None]
        )

    def make_keras_loss(self) -> Loss:
        loss = _get_per_sample_loss(
            keras.losses.get(self._recipe.loss or self._make_cross_entropy())
        )
        if self._recipe.loss:  # A shift stands for a weight only in cross-entropy.
            return lambda labels, logits: (
                loss(labels, logits) * ops.mean(self._apply_class_weights(labels, ops), axis=1)
            )
        return lambda labels, logits: loss(labels, ops.add(logits, self._shift))

    def encode_targets(self, labels: Array, smoothing: float) -> Array:
        """Return one-hot ``labels``, smoothed toward no class whatever the class weights."""
        smoothing = 0 if self._recipe.loss else smoothing
        ideal, neutral = (
            self._task.contract.to_one_hot(labels),
            self._to_probabilities(self._shift[None]),
        )
        return np.asarray((1 - smoothing) * ideal + smoothing * neutral, np.float32)

    def score_outputs(self, logits: Array, *, calibrate: bool = True) -> ValidationResult:
        """Score the validation set's ``logits``, after temperature scaling if ``calibrate``."""
        # Label smoothing leaves a network underconfident, and one temperature corrects that.
        # As in Platt scaling, smoothed targets keep the scale finite when there are no errors.
        logits, smoothing = logits.astype(float), 1 / (len(logits) + 2)
        optimum = minimize_scalar(
            lambda scale: self._compute_loss(scale * logits, smoothing),
            bounds=(0.25, 4),
            method="bounded",
        )
        scale = optimum.x if calibrate else 1.0
        score = self._task.compute_score(
            self._task.validation, self._to_probabilities(scale * logits)
        )
        return ValidationResult(
            score, self._compute_loss(optimum.x * logits), np.array(scale, np.float32)
        )

    def compute_tolerance(self, validation: ValidationResult) -> float:
        """Return the loss that a label-preserving augmentation may add to ``validation``."""
        train = self._task.train
        frequencies = self._task.contract.compute_target_mean(train.targets, train.weights).clip(
            1e-9, 1 - 1e-9
        )
        baseline_loss = self._compute_loss(
            np.tile(self._to_logits(frequencies) - self._shift, (len(self._labels), 1))
        )
        return _MAX_GAIN_FRACTION * (baseline_loss - validation.loss)

    def _compute_loss(self, logits: Array, smoothing: float = 0.0) -> float:
        return -float(
            np.average(self._compute_log_likelihoods(logits, smoothing), weights=self._weights)
        )

    def _make_cross_entropy(self) -> Any:
        return keras.losses.CategoricalCrossentropy(from_logits=True)

    def _to_probabilities(self, logits: Array) -> Array:
        return np.asarray(softmax(logits, axis=1))

    def _to_logits(self, probabilities: Array) -> Array:
        return np.asarray(np.log(probabilities))

    def _apply_class_weights(self, labels: Any, xp: Any) -> Any:
        return xp.sum(xp.multiply(labels, self._class_weights), axis=1, keepdims=True)

    def _compute_log_likelihoods(self, logits: Array, smoothing: float) -> Array:
        labels = (1 - smoothing) * self._labels + smoothing / logits.shape[1]
        return np.asarray((labels * log_softmax(logits, axis=1)).sum(axis=1, keepdims=True))


class MultiLabel(Classification):
    """A binary classification for each label."""

    def _make_cross_entropy(self) -> Any:
        return keras.losses.BinaryCrossentropy(from_logits=True)

    def _to_probabilities(self, logits: Array) -> Array:
        return np.asarray(expit(logits))

    def _to_logits(self, probabilities: Array) -> Array:
        return np.asarray(logit(probabilities))

    def _apply_class_weights(self, labels: Any, xp: Any) -> Any:
        return xp.multiply(labels, self._class_weights) + (1 - labels)

    def _compute_log_likelihoods(self, logits: Array, smoothing: float) -> Array:
        labels = (1 - smoothing) * self._labels + smoothing / 2
        return np.asarray(labels * log_expit(logits) + (1 - labels) * log_expit(-logits))


class Regression:
    """The squared error of standardized values, and Tweedie deviance (power 1.5) of skewed ones.

    The mean minimizes both. The squared error of a logarithm would bias predictions downward.
    """

    def __init__(self, task: Task, recipe: Recipe, link: TargetTransform) -> None:
        self._task, self._recipe, self._link = task, recipe, link

    def make_keras_loss(self) -> Loss:
        if not self._recipe.loss:
            return lambda values, outputs: self._compute_deviance(values, outputs, ops)
        loss = _get_per_sample_loss(keras.losses.get(self._recipe.loss))
        return lambda values, outputs: loss(values, self._apply_link(outputs, ops))

    def encode_targets(self, values: Array, smoothing: float = 0.0) -> Array:
        return np.asarray((values - self._link.origin) / self._link.unit, np.float32)

    def score_outputs(self, outputs: Array, *, calibrate: bool = True) -> ValidationResult:
        origin, unit, skewed, cap = self._link
        outputs = np.where(skewed, outputs.clip(-50, math.log(cap)), outputs)
        score = self._task.compute_score(
            self._task.validation, origin + unit * self._apply_link(outputs, np)
        )
        scale = np.minimum(1, unit / KERAS_EPSILON).astype(np.float32)
        return ValidationResult(score, self._compute_loss(outputs), scale)

    def compute_tolerance(self, validation: ValidationResult) -> float:
        # A small shift moves a measured position only a little, and that would still be an error.
        gain = self._compute_loss(np.zeros_like(self._task.validation.targets)) - validation.loss
        return min(_MAX_GAIN_FRACTION * gain, _MAX_LOSS_FRACTION * validation.loss)

    def _compute_loss(self, outputs: Array) -> float:
        validation = self._task.validation
        losses = self._compute_deviance(self.encode_targets(validation.targets), outputs, np)
        return float(np.average(losses, weights=validation.weights))

    def _apply_link(self, outputs: Any, xp: Any) -> Any:
        return xp.where(
            self._link.skewed, xp.exp(self._mask_unskewed_targets(outputs, xp)), outputs
        )

    def _mask_unskewed_targets(self, outputs: Any, xp: Any) -> Any:
        """Return ``outputs`` with 0 for unskewed targets, whose exponential could overflow."""
        return xp.multiply(outputs, self._link.skewed.astype(np.float32))

    def _compute_deviance(self, values: Any, outputs: Any, xp: Any) -> Any:
        losses = xp.square(values - outputs)
        if self._link.skewed.any():
            root = xp.exp(self._mask_unskewed_targets(outputs, xp) / 2)
            tweedie = xp.square(xp.sqrt(xp.maximum(values, 0)) - root) / root
            losses = xp.where(self._link.skewed, 4 * tweedie, losses)
        return xp.mean(losses, axis=1)


def create_objective(task: Task, recipe: Recipe) -> Classification | Regression:
    if task.link:
        return Regression(task, recipe, task.link)
    return (MultiLabel if task.contract.multilabel else Classification)(task, recipe)


def _get_per_sample_loss(loss: Any) -> Any:
    """Return ``loss`` without its reduction over the batch, since samples may have weights."""
    return getattr(loss, "call", loss)


FAILED_VALIDATION = ValidationResult(math.nan, math.nan, np.array(1, np.float32))
