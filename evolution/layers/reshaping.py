"""Primitives that rearrange the axes of a tensor: ``Map``, ``AsSequence`` and ``Transpose``."""

import math
from dataclasses import dataclass, field

from evolution.core.validation import check_choice, check_int
from evolution.encoding.genes import Gene, get_value
from evolution.encoding.leaf import WrapperEdge
from evolution.layers.windows import Size, check_size, expand_size
from evolution.plan.builder import Builder, Primitive, Tensor
from evolution.plan.channels import Channels, FlattenedChannels
from evolution.plan.lowering import lower_part
from evolution.plan.plan import Shape


@dataclass(frozen=True)
class Map(WrapperEdge, Primitive):
    """Applies one edge, with shared weights, to each part of the input, and reduces the results.

    The parts are folded into the batch axis, so they run as one large batch.

    Args:
        edge: The edge to apply. It mutates like any other part of the genome.
        over: The parts. ``"channels"``: each channel, as a tensor with one channel. ``"tiles"``:
            each cell of a regular grid. ``"steps"``: each slice along the first axis.
        tiles: The tile count per spatial axis, or a tuple of counts. An axis that it does not
            divide is padded with zeros at the end.
        reduce: ``"sum"``, ``"mean"`` or ``"max"`` over the parts, ``"concatenate"`` along the
            channel axis, or ``"stack"`` along a new first axis.
        name: The label of the edge.

    Example:
        >>> from evolution import layers, lower
        >>> lower(Map(layers.Conv(8), over="tiles"), (16, 16, 3)).output_shape
        (8, 8, 8)
    """

    over: str | Gene[str] = "channels"
    tiles: Size | Gene[Size] = field(default=2, kw_only=True)
    reduce: str | Gene[str] = field(default="sum", kw_only=True)

    def validate_settings(self) -> None:
        self.check_setting("over", check_choice, ("channels", "tiles", "steps"))
        self.check_setting("tiles", check_size)
        self.check_setting("reduce", check_choice, ("sum", "mean", "max", "concatenate", "stack"))

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        parts = self._split_input(net, x)
        batch_factor = net.steps[parts.step].batch_factor
        outputs = lower_part(net._replace(batch_factor=batch_factor), 0, self.edge, parts)
        return self._reduce_parts(net, outputs, batch_factor // net.batch_factor)

    def _split_input(self, net: Builder, x: Tensor) -> Tensor:
        """Fold the parts of ``x`` into the batch axis."""
        over = get_value(self.over)
        if over == "channels":
            return _fold_axis(net, "split", x, len(x.extent), x.width, net.create_source("part", 1))
        if not x.extent:
            net.reject(f"Map over {over} needs a spatial axis, and got shape {x.shape}")
        if over == "steps":
            folded = net._replace(batch_factor=net.batch_factor * x.shape[0])
            return folded.add_reshape("split", x, x.shape[1:], x.channels)
        counts = expand_size(net, x, get_value(self.tiles))
        x = _pad_to_multiple(net, x, counts)
        for axis, count in enumerate(counts):
            x = _fold_axis(net, f"split_{axis}", x, axis, count, x.channels)
            net = net._replace(batch_factor=net.batch_factor * count)
        return x

    def _reduce_parts(self, net: Builder, x: Tensor, part_count: int) -> Tensor:
        """Unfold the ``part_count`` rows per sample from the batch axis of ``x``, and reduce."""
        reduce = get_value(self.reduce)
        if reduce == "concatenate":
            blocks = part_count, math.prod(x.extent), x.width
            channels = FlattenedChannels(x.channels, part_count)
            swapped = _swap_blocks(net, "gather", x, blocks)
            return net.add_reshape("gather", swapped, (*x.extent, part_count * x.width), channels)
        stacked = net.add_reshape("gather", x, (part_count, *x.shape), x.channels)
        if reduce == "stack":
            return stacked
        return net.add_operation("reduce", reduce, stacked, x.shape, x.channels, axis=1)


@dataclass(frozen=True)
class AsSequence(Primitive):
    """Views the input as a sequence along one axis. All other axes become the channels.

    Args:
        axis: The axis of a sample that becomes the time axis. It may be the channel axis, so
            ``axis=1`` transposes a time series. Negative values count from the end.
        name: The label of the edge.

    Example:
        >>> from evolution import lower
        >>> lower(AsSequence(axis=1), (4, 6, 3)).output_shape
        (6, 12)
    """

    axis: int | Gene[int] = 0

    def validate_settings(self) -> None:
        self.check_setting("axis", check_int)

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        axis, rank = get_value(self.axis), len(x.shape)
        if not -rank <= axis < rank:
            net.reject(f"axis={axis} is out of range for shape {x.shape}")
        axis %= rank
        length = x.shape[axis]
        width = math.prod(x.shape) // length
        channels: Channels
        if axis == rank - 1:
            channels = net.create_source("positions", width)
        elif width == x.width:
            channels = x.channels
        else:
            channels = FlattenedChannels(x.channels, width // x.width)
        blocks = math.prod(x.shape[:axis]), length, math.prod(x.shape[axis + 1 :])
        swapped = _swap_blocks(net, "sequence", x, blocks)
        sequence = net.add_reshape("sequence", swapped, (length, width), channels)
        return sequence._replace(channels=channels)


@dataclass(frozen=True)
class Transpose(Primitive):
    """Permutes the axes of each sample. The last axis of the result holds the channels.

    Args:
        axes: The input axis of each output axis, counted from 0 without the batch axis.
            ``(1, 2, 0)`` converts an image from channels first to channels last.
        name: The label of the edge.

    Example:
        >>> from evolution import lower
        >>> lower(Transpose((1, 2, 0)), (3, 28, 32)).output_shape
        (28, 32, 3)
    """

    axes: tuple[int, ...] | Gene[tuple[int, ...]]

    def validate_settings(self) -> None:
        self.check_setting("axes", _check_permutation)

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        axes, identity = get_value(self.axes), tuple(range(len(x.shape)))
        if len(axes) != len(identity):
            net.reject(f"axes={axes} does not match shape {x.shape}")
        if axes == identity:
            return x
        shape = tuple(x.shape[axis] for axis in axes)
        channels = x.channels
        if axes[-1] != identity[-1]:
            channels = net.create_source(f"axis_{axes[-1]}", shape[-1])
        batch_axes = (0, *(axis + 1 for axis in axes))
        return net.add_operation("transpose", "transpose", x, shape, channels, axes=batch_axes)


def _check_permutation(name: str, axes: object) -> None:
    if not isinstance(axes, tuple) or set(axes) != set(range(len(axes))):
        raise ValueError(f"{name} must be a permutation such as (1, 2, 0), got {axes!r}.")


def _swap_blocks(net: Builder, role: str, x: Tensor, blocks: Shape) -> Tensor:
    """View ``x`` with the three axes ``blocks``, and transpose the first two.

    The caller reshapes the result. No tensor exceeds rank 4, which every export format supports.
    """
    outer, inner, rest = blocks
    if outer == 1 or inner == 1:
        return x  # The order of the elements would not change.
    channels = net.create_source(f"{role}_blocks", rest)
    x = net.add_reshape(f"{role}_blocks", x, blocks, channels)
    shape = inner, outer, rest
    return net.add_operation(f"{role}_swap", "transpose", x, shape, channels, axes=(0, 2, 1, 3))


def _fold_axis(
    net: Builder, role: str, x: Tensor, axis: int, count: int, channels: Channels
) -> Tensor:
    """Split ``axis`` of ``x`` into ``count`` equal parts, and fold them into the batch axis."""
    shape = (*x.shape[:axis], x.shape[axis] // count, *x.shape[axis + 1 :])
    x = _swap_blocks(net, role, x, (math.prod(shape[:axis]), count, math.prod(shape[axis:])))
    return net._replace(batch_factor=net.batch_factor * count).add_reshape(role, x, shape, channels)


def _pad_to_multiple(net: Builder, x: Tensor, counts: Shape) -> Tensor:
    """Append zeros to each spatial axis of ``x`` until its entry in ``counts`` divides it."""
    if any(count > length for length, count in zip(x.extent, counts, strict=True)):
        net.reject(f"tiles={counts} exceeds the spatial axes of shape {x.shape}")
    padding = tuple((0, -length % count) for length, count in zip(x.extent, counts, strict=True))
    extent = tuple(length + after for length, (_, after) in zip(x.extent, padding, strict=True))
    if extent == x.extent:
        return x
    kind = net.get_spatial_kind("ZeroPadding", x)
    arguments = {"padding": padding[0] if len(padding) == 1 else padding}
    return net.add("pad", kind, x, shape=(*extent, x.width), arguments=arguments)
