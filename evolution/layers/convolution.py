"""Convolutions over sequences, images and volumes. The rank of the input selects the layer."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from evolution.core.validation import check_int
from evolution.encoding.genes import Gene, get_value
from evolution.encoding.leaf import OMIT_DEFAULT
from evolution.layers.basic import Block, Width, check_width, resolve_width
from evolution.layers.windows import (
    Size,
    WindowSize,
    check_size,
    check_window,
    compute_output_extent,
    expand_size,
)
from evolution.plan.builder import STEM, Builder, Primitive, Tensor

WHITENING = "whitening"


@dataclass(frozen=True)
class _Convolution(Block):
    strides: Size | Gene[Size] = field(default=1, kw_only=True)
    padding: str | Gene[str] = field(default="same", kw_only=True)
    dilation_rate: Size | Gene[Size] = field(default=1, kw_only=True, metadata=OMIT_DEFAULT)
    family: ClassVar[str]
    paddings: ClassVar[tuple[str, ...]] = "same", "valid"

    def validate_settings(self) -> None:
        super().validate_settings()
        check_window(self, "kernel_size", self.paddings)
        self.check_setting("dilation_rate", check_size)

    def _add_convolution(
        self, net: Builder, x: Tensor, filters: Width, kernel_size: WindowSize, groups: int = 1
    ) -> Tensor:
        kind, padding = net.get_spatial_kind(self.family, x), get_value(self.padding)
        window = expand_size(net, x, kernel_size, padding)
        strides = expand_size(net, x, get_value(self.strides))
        dilation = expand_size(net, x, get_value(self.dilation_rate))
        width, channels = resolve_width(net, x, filters)
        if self.family != "Conv" and (len(window) == 3 or len(set(strides)) > 1):
            net.reject(f"Keras has no {kind} with strides {strides}")
        if padding == "causal" and len(window) > 1:
            net.reject(f'padding="causal" needs a sequence, and got shape {x.shape}')
        if max(strides) > 1 and max(dilation) > 1:
            net.reject(f"strides {strides} cannot be combined with dilation_rate {dilation}")
        if x.width % groups or width % groups:
            net.reject(f"groups={groups} must divide {x.width} input and {width} output channels")
        arguments: dict[str, Any] = {} if self.family == "DepthwiseConv" else {"filters": width}
        arguments.update(
            kernel_size=window, strides=strides, padding=padding, use_bias=self.use_bias
        )
        if max(dilation) > 1:
            arguments["dilation_rate"] = dilation
        if groups > 1:
            arguments["groups"] = groups
        span = tuple((size - 1) * rate + 1 for size, rate in zip(window, dilation, strict=True))
        shape = (*compute_output_extent(x, span, strides, padding), width)
        x = net.add("kernel", kind, x, shape=shape, channels=channels, arguments=arguments)
        return self.add_norm_and_activation(net, x)


@dataclass(frozen=True)
class Conv(_Convolution):
    """A convolution, then batch normalization and an activation. Any argument may be a gene.

    Args:
        filters: The output channel count. ``None`` keeps that of the input, and ``"match"`` takes
            that of the sum which the layer's branch joins.
        kernel_size: The window size, or a tuple with one size per spatial axis. ``"full"`` is the
            length of the axis, rounded up to an odd number for ``padding="same"``.
        strides: The stride, or a tuple with one per spatial axis.
        padding: ``"same"``, ``"valid"``, or ``"causal"`` for a sequence.
        dilation_rate: The spacing of the kernel taps. Above 1, it requires ``strides=1``.
        groups: The number of channel groups that are convolved separately. It must divide the
            input and output channel counts.
        activation: The Keras name of the activation function, or ``None``.
        normalize: Whether batch normalization precedes the activation.
        name: The label of the edge.

    Example:
        >>> from evolution import lower
        >>> lower(Conv(8, (1, "full"), padding="valid"), (9, 9, 3)).output_shape
        (9, 1, 8)
    """

    filters: Width = None
    kernel_size: WindowSize | Gene[WindowSize] = 3
    groups: int | Gene[int] = field(default=1, kw_only=True, metadata=OMIT_DEFAULT)
    family = "Conv"
    paddings: ClassVar[tuple[str, ...]] = "same", "valid", "causal"

    def validate_settings(self) -> None:
        super().validate_settings()
        self.check_setting("filters", check_width)
        self.check_setting("groups", check_int, 1, math.inf if self.family == "Conv" else 1)

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        kernel_size, groups = get_value(self.kernel_size), get_value(self.groups)
        return self._add_convolution(net, x, self.filters, kernel_size, groups)


@dataclass(frozen=True)
class PointwiseConv(Conv):
    """``Conv`` with ``kernel_size=1``, which only mixes channels. It takes the same arguments."""

    kernel_size: WindowSize | Gene[WindowSize] = field(default=1, kw_only=True)


@dataclass(frozen=True)
class SeparableConv(Conv):
    """A depthwise and then a pointwise convolution, for sequences and images.

    It takes the arguments of ``Conv``, except ``groups`` and ``padding="causal"``.
    """

    family = "SeparableConv"
    paddings = "same", "valid"


@dataclass(frozen=True)
class DepthwiseConv(_Convolution):
    """A convolution of each channel separately, for sequences and images.

    It takes the arguments of ``Conv``, except ``filters``, ``groups`` and ``padding="causal"``.
    """

    kernel_size: WindowSize | Gene[WindowSize] = 3
    family = "DepthwiseConv"

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        return self._add_convolution(net, x, None, get_value(self.kernel_size))


@dataclass(frozen=True)
class Whiten(Primitive):
    """A frozen first convolution that decorrelates patches of the training set, then ReLU.

    Its filters are the leading principal components of the patches, each with both signs.

    Args:
        filters: The maximum output channel count. It is at most twice the size of a patch.
        kernel_size: The patch size, or a tuple with one size per spatial axis.
        strides: The stride, or a tuple with one per spatial axis.
        padding: ``"same"`` or ``"valid"``.
        name: The label of the edge.
    """

    filters: int | Gene[int] = 32
    kernel_size: WindowSize | Gene[WindowSize] = 3
    strides: Size | Gene[Size] = field(default=1, kw_only=True)
    padding: str | Gene[str] = field(default="same", kw_only=True)

    def validate_settings(self) -> None:
        check_window(self, "kernel_size")
        self.check_setting("filters", check_int, 2)

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        kind, padding = net.get_spatial_kind("Conv", x), get_value(self.padding)
        if net.steps[x.step].placement not in ("input", STEM) or net.prefix:
            net.reject("Whiten must be the first layer, and not part of another primitive")
        window = expand_size(net, x, get_value(self.kernel_size), padding)
        strides = expand_size(net, x, get_value(self.strides))
        filters = 2 * min(get_value(self.filters) // 2, math.prod(window) * x.width)
        arguments = self.values | {"filters": filters, "kernel_size": window, "strides": strides}
        return net.add(
            WHITENING,
            kind,
            x,
            shape=(*compute_output_extent(x, window, strides, padding), filters),
            channels=net.create_source(WHITENING, filters, evolves=bool(self.genes)),
            arguments=arguments | {"use_bias": False, "activation": "relu", "trainable": False},
        )
