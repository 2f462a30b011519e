"""Embeddings, position features, attention and recurrent layers."""

import math
from dataclasses import dataclass, field
from typing import Any

from evolution.core.validation import check_choice, check_float, check_int
from evolution.encoding.genes import Gene, get_value
from evolution.layers.basic import Width, check_width, resolve_width
from evolution.plan.builder import Builder, Primitive, Tensor
from evolution.plan.channels import ConcatenatedChannels


@dataclass(frozen=True)
class Embedding(Primitive):
    """Maps each integer token id to a learned vector.

    No layer with weights may precede it. The inputs of a network that has one are not scaled.

    Args:
        input_dim: The vocabulary size. Token ids range from 0 to ``input_dim - 1``.
        output_dim: The length of each vector, which becomes the channel count.
        name: The label of the edge.

    Example:
        >>> from evolution import lower
        >>> lower(Embedding(100, 8), (20,)).output_shape
        (20, 8)
    """

    input_dim: int | Gene[int]
    output_dim: int | Gene[int] = 32

    def validate_settings(self) -> None:
        self.check_setting("input_dim", check_int, 1)
        self.check_setting("output_dim", check_int, 1)

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        if x.extent and x.width == 1:  # The vectors replace a channel axis of size 1.
            x = net.add_reshape("squeeze", x, x.extent, net.create_source("ids", x.extent[-1]))
        width, channels = resolve_width(net, x, self.output_dim)
        shape = (*x.shape, width)
        return net.add(
            "kernel", "Embedding", x, shape=shape, channels=channels, arguments=self.values
        )


@dataclass(frozen=True)
class PositionFeatures(Primitive):
    """Gives each position of a sequence, image or volume information about where it is.

    Args:
        mode: ``"learned"`` adds a trainable vector to each position, initially zero.
            ``"coordinates"`` appends one channel per spatial axis, running from -1 to 1.
        name: The label of the edge.
    """

    mode: str | Gene[str] = "learned"

    def validate_settings(self) -> None:
        self.check_setting("mode", check_choice, ("learned", "coordinates"))

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        if not x.extent:
            net.reject(f"PositionFeatures needs a spatial axis, and got shape {x.shape}")
        if get_value(self.mode) == "coordinates":
            return _append_coordinates(net, x)
        # Keras has no layer that returns a weight, but PReLU maps -1 to minus its weight.
        constant = net.add("constant", "Rescaling", x, arguments={"scale": 0.0, "offset": -1.0})
        return net.add("add", "Add", x, net.add("embedding", "PReLU", constant))


@dataclass(frozen=True)
class MultiHeadAttention(Primitive):
    """Self-attention over all steps or grid cells. The output has the shape of the input.

    It has no residual connection and no position information: combine it with
    ``FixedEdge.parallel(Identity(), ...)`` and ``PositionFeatures``.

    Args:
        num_heads: The number of attention heads.
        key_dim: The size of each head.
        dropout: The dropout rate of the attention scores.
        name: The label of the edge.
    """

    num_heads: int | Gene[int] = 4
    key_dim: int | Gene[int] = 16
    dropout: float | Gene[float] = field(default=0.0, kw_only=True)

    def validate_settings(self) -> None:
        self.check_setting("num_heads", check_int, 1)
        self.check_setting("key_dim", check_int, 1)
        self.check_setting("dropout", check_float, 0, 0.99)

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        if not x.extent:
            net.reject(f"MultiHeadAttention needs a spatial axis, and got shape {x.shape}")
        sequence = net.add_reshape("sequence", x, (math.prod(x.extent), x.width), x.channels)
        output = net.add("attention", "MultiHeadAttention", sequence, arguments=self.values)
        return net.add_reshape("grid", output, x.shape, x.channels)


@dataclass(frozen=True)
class _Recurrent(Primitive):
    units: Width = None
    return_sequences: bool | Gene[bool] = field(default=False, kw_only=True)

    def validate_settings(self) -> None:
        self.check_setting("units", check_width)
        self.check_setting("return_sequences", check_choice, (True, False))

    def _add_recurrence(self, net: Builder, x: Tensor, kind: str) -> Tensor:
        if len(x.extent) != 1:
            net.reject(f"{kind} needs a sequence, and got shape {x.shape}; see layers.AsSequence")
        units, channels = resolve_width(net, x, self.units)
        return_sequences = get_value(self.return_sequences)
        shape = (*x.extent, units) if return_sequences else (units,)
        arguments = {"units": units, "return_sequences": return_sequences}
        return net.add("kernel", kind, x, shape=shape, channels=channels, arguments=arguments)


class GRU(_Recurrent):
    """A gated recurrent unit over a sequence.

    Args:
        units: The size of the state. ``None`` keeps the input's channel count, and ``"match"``
            takes that of the sum which the layer's branch joins.
        return_sequences: Whether to return the state of every step, instead of only the last.
        name: The label of the edge.
    """

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        return self._add_recurrence(net, x, "GRU")


class LSTM(_Recurrent):
    """A long short-term memory layer over a sequence. It takes the arguments of ``GRU``."""

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        return self._add_recurrence(net, x, "LSTM")


def _append_coordinates(net: Builder, x: Tensor) -> Tensor:
    shape, source = (*x.extent, 1), net.create_source("plane", 1)
    plane = net.add_operation("plane", "mean", x, shape, source, axis=-1, keepdims=True)
    coordinates = {}
    for axis, length in enumerate(x.extent):
        offsets: list[Any] = [
            round((2 * index + 1 - length) / max(1, length - 1), 6) for index in range(length)
        ]
        for _ in shape[axis + 1 :]:  # Trailing axes of size 1, for broadcasting.
            offsets = [(offset,) for offset in offsets]
        role, arguments = f"coordinate_{axis}", {"scale": 0.0, "offset": tuple(offsets)}
        coordinates[role] = net.add(role, "Rescaling", plane, arguments=arguments)
    return net.add(
        "append",
        "Concatenate",
        x,
        *coordinates.values(),
        shape=(*x.extent, x.width + len(coordinates)),
        channels=ConcatenatedChannels(x.channels, tuple((role, source) for role in coordinates)),
    )
