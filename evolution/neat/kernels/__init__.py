"""Numba kernels over flat arrays. They do not validate arguments, so callers must."""
