"""Validation and shape arithmetic of sliding windows, for convolutions and pooling."""

from typing import Literal

from evolution.core.validation import check_choice, check_int
from evolution.plan.builder import Builder, Primitive, Tensor
from evolution.plan.plan import Shape

FULL = "full"
"""As a window size: the length of the axis."""

Size = int | tuple[int, ...]
WindowSize = int | Literal["full"] | tuple[int | Literal["full"], ...]


def check_size(name: str, size: object) -> None:
    """Raise unless ``size`` is a positive integer or a tuple of them."""
    for length in size if isinstance(size, tuple) else [size]:
        check_int(name, length, low=1)


def check_window(
    primitive: Primitive, size_name: str, paddings: tuple[str, ...] = ("same", "valid")
) -> None:
    """Validate the hyperparameters ``size_name``, ``strides`` and ``padding`` of ``primitive``."""
    primitive.check_setting(size_name, _check_window_size)
    primitive.check_setting("strides", check_size)
    primitive.check_setting("padding", check_choice, paddings)


def expand_size(net: Builder, x: Tensor, size: WindowSize, padding: str = "valid") -> Shape:
    """Return ``size`` as one integer per spatial axis of ``x``.

    With "same" ``padding``, ``"full"`` is rounded up to an odd length, so that it has a center.
    """
    if isinstance(size, int):
        return (size,) * len(x.extent)
    sizes = size if isinstance(size, tuple) else (size,) * len(x.extent)
    if len(sizes) != len(x.extent):
        net.reject(f"a size of {size} does not match the spatial axes of shape {x.shape}")
    full_lengths = [length | 1 if padding == "same" else length for length in x.extent]
    return tuple(
        full_length if isinstance(entry, str) else entry
        for entry, full_length in zip(sizes, full_lengths, strict=True)
    )


def compute_output_extent(x: Tensor, window: Shape, strides: Shape, padding: str) -> Shape:
    """Return the spatial shape that results from sliding ``window`` over ``x``."""
    return tuple(
        (length - (size if padding == "valid" else 1)) // stride + 1
        for length, size, stride in zip(x.extent, window, strides, strict=True)
    )


def _check_window_size(name: str, size: object) -> None:
    for length in size if isinstance(size, tuple) else [size]:
        if length != FULL:
            check_int(name, length, low=1)
