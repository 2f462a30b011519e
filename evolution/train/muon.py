"""Muon (Jordan et al. 2024) for normalized kernels, and Adam for all other weights.

Keras's own ``Muon`` leaves out convolutions, which gain the most from it.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import keras
from keras import ops

from evolution.train.engines import get_engine_class

_MOMENTUM = 0.8
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ITERATIONS = 3
_BETAS = 0.9, 0.99
_FULL_RATE_INPUTS = 128


class Muon(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Keras's ``learning_rate`` is a factor on both learning rates.

    ``normalized_kernels`` feed a normalization layer. Their norm has no effect on the outputs, so
    it is held fixed in place of weight decay. ``multipliers`` scale learning rates, by the ``id``
    of the variable.
    """

    def __init__(
        self,
        normalized_kernels: Iterable[Any],
        *,
        muon_learning_rate: float,
        adam_learning_rate: float,
        adam_weight_decay: float,
        multipliers: Mapping[int, float],
    ) -> None:
        super().__init__(learning_rate=1.0, name="muon")
        self._kernel_ids, self._multipliers = frozenset(map(id, normalized_kernels)), multipliers
        self._muon_rate, self._adam_rate = muon_learning_rate, adam_learning_rate
        self._decay = adam_weight_decay

    def build(self, variables: list[Any]) -> None:
        super().build(variables)
        self._orthogonal = [id(variable) in self._kernel_ids for variable in variables]
        self._rates = [self._multipliers.get(id(variable), 1.0) for variable in variables]
        self._means = [self.add_variable_from_reference(v, "mean") for v in variables]
        self._squares: list[Any] = [
            None if orthogonal else self.add_variable_from_reference(variable, "square")
            for variable, orthogonal in zip(variables, self._orthogonal, strict=True)
        ]

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        index = self._get_variable_index(variable)
        step = self._apply_muon if self._orthogonal[index] else self._apply_adam
        gradient = get_engine_class().to_dense(gradient)
        step(gradient, variable, index, learning_rate * self._rates[index])

    def _apply_muon(self, gradient: Any, variable: Any, index: int, factor: Any) -> None:
        mean = _MOMENTUM * self._means[index] + gradient
        self.assign(self._means[index], mean)
        outputs = variable.shape[-1]
        direction = _orthogonalize_matrix(ops.reshape(gradient + _MOMENTUM * mean, (-1, outputs)))
        rescaled = variable * (math.sqrt(outputs) * _compute_inverse_norm(variable))
        update = ops.reshape(direction, variable.shape) * (factor * self._muon_rate)
        self.assign(variable, rescaled - update)

    def _apply_adam(self, gradient: Any, variable: Any, index: int, factor: Any) -> None:
        first, second = _BETAS
        mean = first * self._means[index] + (1 - first) * gradient
        square = second * self._squares[index] + (1 - second) * gradient * gradient
        self.assign(self._means[index], mean)
        self.assign(self._squares[index], square)
        steps = ops.cast(self.iterations + 1, "float32")
        bias_correction = ops.sqrt(1 - second**steps) / (1 - first**steps)
        # The more inputs a unit sums, the more the same change to each weight moves it.
        rate = self._adam_rate * min(
            1, math.sqrt(_FULL_RATE_INPUTS / math.prod(variable.shape[:-1]))
        )
        update = mean * (factor * rate * bias_correction) / (ops.sqrt(square) + 1e-8)
        if self._decay and len(variable.shape) > 1:
            update += variable * (factor * rate * self._decay)
        self.assign_sub(variable, update)


def _orthogonalize_matrix(matrix: Any) -> Any:
    """Return ``matrix`` with all singular values near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] < matrix.shape[1]:
        return ops.transpose(_orthogonalize_matrix(ops.transpose(matrix)))
    a, b, c = _NEWTON_SCHULZ
    x = matrix * _compute_inverse_norm(matrix)
    identity = ops.eye(matrix.shape[1])
    for _ in range(_ITERATIONS):
        gram = ops.transpose(x) @ x
        x = x @ (a * identity + b * gram + c * (gram @ gram))
    return x


def _compute_inverse_norm(tensor: Any) -> Any:
    return ops.rsqrt(ops.sum(tensor * tensor) + 1e-20)
