"""The activation functions. A built-in activation's code is its index in ``ACTIVATIONS``."""

import math

import numpy as np

from evolution.neat.kernels.custom_activations import apply_custom_activation
from evolution.neat.kernels.genes import Floats
from evolution.neat.kernels.jit import fused, helper

# Checkpoints store these indices, so only append new names.
ACTIVATIONS = (
    "sigmoid",
    "steep_sigmoid",
    "tanh",
    "linear",
    "relu",
    "step",
    "sin",
    "cos",
    "gauss",
    "abs",
    "leaky_relu",
    "elu",
    "selu",
    "softplus",
    "clamped",
    "hat",
    "square",
    "cube",
    "exp",
    "log",
    "inv",
)
COMMON_COUNT = 10
"""The number of general-purpose activations. The others exist for imported networks."""
SIGMOID, STEEP_SIGMOID, TANH, LINEAR, RELU, STEP, SIN, COS, GAUSS, ABS = range(COMMON_COUNT)
LEAKY_RELU, ELU, SELU, SOFTPLUS, CLAMPED, HAT, SQUARE, CUBE, EXP, LOG, INV = range(
    COMMON_COUNT, len(ACTIVATIONS)
)
MAX_ACTIVATIONS = 63
"""The limit on built-in plus custom activations. A packed setting has one bit for each."""
STEEPNESS = 4.9
LEAK = 0.005
EXP_LIMIT = 60.0
LOG_FLOOR = 1e-7

_SATURATION_LIMIT = 36.0  # Up to here, a sigmoid does not round to 1.
_ROUNDING_CONSTANT = 1.5 * 2**52  # Adding this leaves the nearest integer in a float's low bits.
_LN2 = math.log(2)
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@fused
def apply_activation(activation: int, values: Floats, count: int) -> None:
    """Apply the function with code ``activation`` to ``values[:count]``, in place."""
    if activation <= STEEP_SIGMOID:
        gain = STEEPNESS if activation == STEEP_SIGMOID else 1.0
        for row in range(count):
            values[row] = _compute_sigmoid(gain * values[row])
    elif activation == TANH:
        for row in range(count):
            values[row] = 2 * _compute_sigmoid(2 * values[row]) - 1
    elif activation >= COMMON_COUNT:
        for row in range(count):
            values[row] = _apply_uncommon(activation, values[row])
    elif activation != LINEAR:
        for row in range(count):
            values[row] = _apply_common(activation, values[row])


@helper
def _apply_common(activation: int, x: float) -> float:
    """Return ``activation(x)`` for a code from ``RELU`` to ``ABS``."""
    if activation == RELU:
        return 0.0 if x < 0 else x
    if activation == STEP:
        return 1.0 if x > 0 else 0.0
    if activation == SIN:
        return math.sin(x)
    if activation == COS:
        return math.cos(x)
    if activation == GAUSS:
        return math.exp(-x * x)
    return abs(x)


@helper
def _apply_uncommon(activation: int, x: float) -> float:
    """Return ``activation(x)`` for a code from ``COMMON_COUNT`` on, custom ones included."""
    if activation == LEAKY_RELU:
        return x if x > 0 else LEAK * x
    if activation == ELU:
        return x if x > 0 else math.expm1(x)
    if activation == SELU:
        return _SELU_SCALE * (x if x > 0 else _SELU_ALPHA * math.expm1(x))
    if activation == SOFTPLUS:
        return max(x, 0.0) + math.log1p(math.exp(-abs(x)))
    if activation == CLAMPED:
        return min(max(x, -1.0), 1.0)
    if activation == HAT:
        return max(1 - abs(x), 0.0)
    if activation == SQUARE:
        return x * x
    if activation == CUBE:
        return x * x * x
    if activation == EXP:
        return math.exp(min(max(x, -EXP_LIMIT), EXP_LIMIT))
    if activation == LOG:
        return math.log(max(x, LOG_FLOOR))
    if activation == INV:
        return 0.0 if x == 0 else 1 / x
    return apply_custom_activation(activation, x)


@helper
def _compute_sigmoid(x: float) -> float:
    """Return ``1 / (1 + exp(-x))`` to within 1e-15, using only vectorizable arithmetic.

    ``exp(-x)`` is ``2**n * exp(r)``, and ``exp(r)`` is its Padé approximant of degree six.
    """
    x = _SATURATION_LIMIT if x > _SATURATION_LIMIT else x
    x = -_SATURATION_LIMIT if x < -_SATURATION_LIMIT else x
    rounded = _ROUNDING_CONSTANT - x * (1 / _LN2)
    r = -x - (rounded - _ROUNDING_CONSTANT) * _LN2
    power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    square = r * r
    even = 1 + square * (5 / 44) + square * square * (1 / 792 + square * (1 / 665280))
    odd = r * (1 / 2 + square * (1 / 66) + square * square * (1 / 15840))
    return float((even - odd) / (even - odd + power * (even + odd)))
