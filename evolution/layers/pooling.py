"""Pooling and upsampling of sequences, images and volumes."""

from dataclasses import dataclass, field
from typing import ClassVar

from evolution.core.validation import check_choice
from evolution.encoding.genes import Gene, get_value
from evolution.layers.windows import (
    Size,
    WindowSize,
    check_size,
    check_window,
    compute_output_extent,
    expand_size,
)
from evolution.plan.builder import Builder, Primitive, Tensor
from evolution.plan.merging import add_upsampling


@dataclass(frozen=True)
class _Pool(Primitive):
    pool_size: WindowSize | Gene[WindowSize] = 2
    strides: Size | Gene[Size] | None = field(default=None, kw_only=True)
    padding: str | Gene[str] = field(default="valid", kw_only=True)
    family: ClassVar[str]

    def validate_settings(self) -> None:
        check_window(self, "pool_size")

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        kind, padding = net.get_spatial_kind(self.family, x), get_value(self.padding)
        window = expand_size(net, x, get_value(self.pool_size), padding)
        strides = expand_size(net, x, get_value(self.strides) or window)
        shape = (*compute_output_extent(x, window, strides, padding), x.width)
        arguments = {"pool_size": window, "strides": strides, "padding": padding}
        return net.add("pool", kind, x, shape=shape, arguments=arguments)


class MaxPool(_Pool):
    """The maximum of each window.

    Args:
        pool_size: The window size, or a tuple with one size per spatial axis. ``"full"`` is the
            length of the axis.
        strides: The stride, or a tuple of them. Defaults to ``pool_size``.
        padding: ``"valid"`` or ``"same"``.
        name: The label of the edge.
    """

    family = "MaxPooling"


class AveragePool(_Pool):
    """The mean of each window. It takes the arguments of ``MaxPool``."""

    family = "AveragePooling"


@dataclass(frozen=True)
class _GlobalPool(Primitive):
    family: ClassVar[str]

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        if not x.extent:
            return x
        return net.add("pool", net.get_spatial_kind(self.family, x), x, shape=(x.width,))


class GlobalMaxPool(_GlobalPool):
    """The maximum of each channel over all positions. A vector passes through unchanged.

    Args:
        name: The label of the edge.
    """

    family = "GlobalMaxPooling"


class GlobalAveragePool(_GlobalPool):
    """The mean of each channel over all positions. A vector passes through unchanged.

    Args:
        name: The label of the edge.
    """

    family = "GlobalAveragePooling"


@dataclass(frozen=True)
class UpSampling(Primitive):
    """Enlarges the spatial axes by integer factors.

    Args:
        size: The factor, or a tuple with one per spatial axis.
        interpolation: ``"nearest"``, or ``"bilinear"`` for an image.
        name: The label of the edge.
    """

    size: Size | Gene[Size] = 2
    interpolation: str | Gene[str] = field(default="nearest", kw_only=True)

    def validate_settings(self) -> None:
        self.check_setting("size", check_size)
        self.check_setting("interpolation", check_choice, ("nearest", "bilinear"))

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        factors = expand_size(net, x, get_value(self.size))
        if (interpolation := get_value(self.interpolation)) == "nearest":
            return add_upsampling(net, "upsample", x, factors)
        if len(factors) != 2:
            net.reject(f"interpolation={interpolation!r} needs an image, and got shape {x.shape}")
        return add_upsampling(net, "upsample", x, factors, interpolation=interpolation)
