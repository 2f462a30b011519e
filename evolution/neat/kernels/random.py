"""The SplitMix64 pseudorandom generator. Its state is one integer that the caller owns."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from evolution.neat.kernels.jit import helper

RngState = NDArray[np.uint64]

_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def create_rng(seed: int, generation: int = 0, purpose: int = 0) -> RngState:
    """Return a generator state derived by hashing ``seed``, ``generation`` and ``purpose``."""
    digest = hashlib.blake2b(b"%d/%d/%d" % (seed, generation, purpose), digest_size=8).digest()
    return np.array([int.from_bytes(digest)], np.uint64)


@helper
def mix_bits(number: np.uint64) -> np.uint64:
    """Return the SplitMix64 hash of ``number``."""
    number = (number ^ (number >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    number = (number ^ (number >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return number ^ (number >> np.uint64(31))


@helper
def _next_bits(rng: RngState) -> int:
    rng[0] += _GAMMA
    return np.int64(mix_bits(rng[0]))  # type: ignore[return-value]


@helper
def sample_uniform(rng: RngState) -> float:
    """Return a uniform sample from [0, 1)."""
    return (_next_bits(rng) & (2**53 - 1)) * 2.0**-53


@helper
def sample_index(rng: RngState, limit: int) -> int:
    """Return a uniform integer from [0, ``limit``)."""
    return int(sample_uniform(rng) * limit)


@helper
def sample_normal(rng: RngState) -> float:
    """Return a fast approximate standard normal sample: a scaled sum of four uniforms."""
    bits = _next_bits(rng)
    total = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48 & 0xFFFF)
    return float((total - 2 * 0xFFFF) * (3**0.5 / 2**16))
