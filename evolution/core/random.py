"""Seed derivation. All randomness derives from the run's seed, never from global state."""

import hashlib
import secrets

from evolution.core.validation import check_int


def choose_seed(seed: int | None) -> int:
    """Validate and return ``seed``, or return a random seed if it is ``None``."""
    return secrets.randbits(31) if seed is None else check_int("seed", seed, low=0)


def derive_seed(seed: int, *purpose: int | str) -> int:
    """Derive an independent 31-bit seed from ``seed`` and the keys in ``purpose``."""
    digest = hashlib.blake2b("/".join(map(str, (seed, *purpose))).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1
