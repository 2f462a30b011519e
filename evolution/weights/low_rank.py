"""Rank-one perturbations of dense layers, with which all members share their matrix products.

A member adds ``outer(a, b)`` to each kernel, so it adds ``(x @ a) * b`` to the shared product.
The component of ``a`` outside the span of the batch cannot change the score and would only add
variance to the update. So ``a`` is sampled inside that span, such that each sample gets an
independent offset. This reduces the search from hundreds of dimensions to a few dozen.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from evolution.weights.data import Floats, Scores, compute_rms
from evolution.weights.dense_stack import DenseStack, apply_functions, relu
from evolution.weights.kernels import add_outer_products
from evolution.weights.sampling import PopulationSample, compute_pair_utilities

DAMPING = 0.3  # Ridge term, as a fraction of the mean squared singular value.


class LowRankBasis(NamedTuple):
    """Linear maps from a standard normal vector ``c`` to one layer's perturbation.

    Attributes:
        kernel: ``c @ kernel`` is the kernel's ``a``.
        bias: ``c @ bias`` is the bias's ``a``.
        samples: ``c @ samples`` is each sample's offset under the mean weights, with mean square 1.
    """

    kernel: Floats
    bias: Floats
    samples: Floats


def compute_basis(x: Floats, *, use_bias: bool) -> LowRankBasis:
    """Compute the damped pseudo-inverse of a layer's inputs ``x``, of shape (samples, inputs)."""
    # The bias is an additional input of the same magnitude, so the result is scale-invariant.
    scale = compute_rms(x) or 1.0
    inputs = np.column_stack([x / scale, np.full(len(x), use_bias, np.float32)])
    basis: Any = np.linalg.qr(inputs, mode="r") if len(inputs) > inputs.shape[1] else inputs
    gram = basis @ basis.T
    gram.flat[:: len(gram) + 1] += DAMPING * gram.trace() / len(gram) or 1.0
    inverse = np.linalg.inv(gram) @ basis
    offsets = inverse @ inputs.T
    norm = float(np.sqrt(np.square(offsets).sum() / len(x))) or 1.0
    return LowRankBasis(inverse[:, :-1] / (scale * norm), inverse[:, -1] / norm, offsets / norm)


def compute_layer_scales(stack: DenseStack, x: Any, initial_error: float | None) -> Floats:
    """Return the noise's standard deviation per unit of each layer at ``sigma=1``.

    Args:
        stack: The model.
        x: Training samples. The noise grows with each layer's initial outputs on them, so
            unscaled inputs also train.
        initial_error: For regression, the initial RMSE, which scales a linear last layer's noise.
    """
    tensors = stack.model.split_weights(stack.model.initial_weights)
    activations, scales = stack.preprocess_inputs(x), []
    for layer in stack.layers:
        z = layer.apply_linear(tensors, activations)
        magnitude = max(1.0, compute_rms(z))
        if initial_error and layer is stack.layers[-1] and not layer.activations:
            magnitude = initial_error
        scales.append(magnitude / z.shape[1] ** 0.5)
        activations = apply_functions(layer.activations, z)
    return np.array(scales, np.float32)


class LowRankPerturbations:
    """Antithetic rank-one noise for the batch ``x``. It is regenerated from the seed."""

    def __init__(self, stack: DenseStack, x: Any, sample: PopulationSample) -> None:
        self._stack = stack
        self._sample = sample
        self._tensors = stack.model.split_weights(sample.mean)
        self._bases: list[LowRankBasis] = []
        self._products: list[Floats] = []
        activations = stack.preprocess_inputs(x)
        for layer in stack.layers:
            self._bases.append(compute_basis(activations, use_bias=layer.bias_index is not None))
            self._products.append(layer.apply_linear(self._tensors, activations))
            activations = apply_functions(layer.activations, self._products[-1])
        self._mean_outputs = activations

    def iterate_outputs(self) -> Iterator[Floats]:
        """Yield the outputs of the mean and then the members, as (members, samples, units)."""
        yield self._mean_outputs[None]
        for _, noise in self._iterate_noise():
            x = None
            for layer, basis, (c, b) in zip(self._stack.layers, self._bases, noise, strict=True):
                if x is None:  # Only the first layer's inputs are the same for all members.
                    z, amounts = self._products[0][None], _mirror_rows(c @ basis.samples)
                else:
                    z, a = layer.apply_linear(self._tensors, x), _mirror_rows(c @ basis.kernel)
                    amounts = (x @ a[..., None])[..., 0] + _mirror_rows(c @ basis.bias)[:, None]
                if layer.activations[:1] == [relu]:
                    floor, activations = 0.0, layer.activations[1:]
                else:
                    floor, activations = -np.inf, layer.activations
                z = add_outer_products(z, amounts, b, np.float32(floor))
                x = apply_functions(activations, z)
            assert x is not None
            yield x

    def compute_update(self, utilities: Scores) -> Floats:
        """Return the sum of the members' offsets, weighted by ``utilities``."""
        pair_utilities = compute_pair_utilities(utilities)[:, None]
        totals = [
            np.zeros((len(basis.bias), z.shape[1]), np.float32)
            for basis, z in zip(self._bases, self._products, strict=True)
        ]
        for pairs, noise in self._iterate_noise():
            for total, (c, b) in zip(totals, noise, strict=True):
                total += (pair_utilities[pairs] * c).T @ b
        update = np.empty_like(self._sample.mean)
        tensors = self._stack.model.split_weights(update)
        for layer, basis, total in zip(self._stack.layers, self._bases, totals, strict=True):
            np.matmul(basis.kernel.T, total, out=tensors[layer.kernel_index])
            if layer.bias_index is not None:
                np.matmul(basis.bias, total, out=tensors[layer.bias_index])
        return update

    def _iterate_noise(self) -> Iterator[tuple[slice, list[tuple[Floats, Floats]]]]:
        """Yield each chunk of pairs with each layer's normal ``c`` and Rademacher ``b``."""
        rng, scales = np.random.default_rng(self._sample.seed), self._sample.scales
        for pairs in self._sample.iterate_chunks(max(z.size for z in self._products)):
            pair_count, noise = pairs.stop - pairs.start, []
            for basis, z, scale in zip(self._bases, self._products, scales, strict=True):
                c = rng.standard_normal((pair_count, len(basis.bias)), np.float32)
                bits = rng.integers(2, size=(pair_count, z.shape[1]), dtype=bool)
                noise.append((2 * scale * c, bits - np.float32(0.5)))
            yield pairs, noise


def _mirror_rows(offsets: Floats) -> Floats:
    """Return each row of ``offsets`` followed by its negation."""
    mirrored = np.repeat(offsets, 2, axis=0)
    mirrored[1::2] *= -1
    return mirrored
