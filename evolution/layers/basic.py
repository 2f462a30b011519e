"""Primitives that accept tensors of any rank."""

import math
from dataclasses import dataclass, field
from typing import Literal

from evolution.core.validation import check_choice, check_float, check_int
from evolution.encoding.genes import Gene, get_value
from evolution.plan.builder import Builder, Primitive, Tensor
from evolution.plan.channels import Channels, FlattenedChannels
from evolution.plan.merging import NORM_MOMENTUM

ACTIVATIONS = (
    *("linear", "relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "swish", "mish"),
    *("hard_silu", "hard_swish", "tanh", "sigmoid", "hard_sigmoid", "softplus", "softsign"),
)
MATCH = "match"
"""As a width: the channel count of the sum that the layer's branch joins."""

Width = int | Literal["match"] | Gene[int] | None


@dataclass(frozen=True)
class Identity(Primitive):
    """A skip connection: returns its input.

    Args:
        name: The label of the edge.
    """

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class Activation(Primitive):
    """An elementwise activation function.

    Args:
        activation: The Keras name of the function, or ``None`` for the identity.
        name: The label of the edge.
    """

    activation: str | Gene[str] | None = "relu"

    def validate_settings(self) -> None:
        self.check_setting("activation", check_choice, ACTIVATIONS)

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        return _add_activation(net, x, get_value(self.activation))


@dataclass(frozen=True)
class BatchNormalization(Primitive):
    """Batch normalization over the channel axis, with a momentum of 0.8.

    Args:
        name: The label of the edge.
    """

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        return _add_batch_normalization(net, x)


@dataclass(frozen=True)
class LayerNormalization(Primitive):
    """Layer normalization over the channel axis.

    Args:
        name: The label of the edge.
    """

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        return net.add("norm", "LayerNormalization", x)


@dataclass(frozen=True)
class Dropout(Primitive):
    """Sets random elements to zero during training.

    Args:
        rate: The fraction of elements to drop, from 0 to 0.99.
        name: The label of the edge.
    """

    rate: float | Gene[float] = 0.1

    def validate_settings(self) -> None:
        self.check_setting("rate", check_float, 0, 0.99)

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        rate = get_value(self.rate)
        return net.add("dropout", "Dropout", x, arguments={"rate": rate}) if rate else x


@dataclass(frozen=True)
class Flatten(Primitive):
    """Flattens each sample to a vector.

    Args:
        name: The label of the edge.
    """

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        if not x.extent:
            return x
        channels = FlattenedChannels(x.channels, math.prod(x.extent))
        return net.add("flatten", "Flatten", x, shape=(math.prod(x.shape),), channels=channels)


@dataclass(frozen=True)
class Block(Primitive):
    """The base class of linear layers followed by batch normalization and an activation."""

    activation: str | Gene[str] | None = field(default="relu", kw_only=True)
    normalize: bool | Gene[bool] = field(default=True, kw_only=True)

    def validate_settings(self) -> None:
        self.check_setting("activation", check_choice, ACTIVATIONS)
        self.check_setting("normalize", check_choice, (True, False))

    @property
    def use_bias(self) -> bool:
        """Whether the linear layer has a bias, which batch normalization would cancel."""
        return not get_value(self.normalize)

    def add_norm_and_activation(self, net: Builder, x: Tensor) -> Tensor:
        """Append the layers that follow the linear layer's output ``x``."""
        if get_value(self.normalize):
            x = _add_batch_normalization(net, x)
        return _add_activation(net, x, get_value(self.activation))


@dataclass(frozen=True)
class Dense(Block):
    """A dense layer on the channel axis, then optional batch normalization and an activation.

    Args:
        units: The output channel count. ``None`` keeps that of the input, and ``"match"`` takes
            that of the sum which the layer's branch joins.
        activation: The Keras name of the activation function, or ``None``.
        normalize: Whether batch normalization precedes the activation.
        name: The label of the edge.
    """

    units: Width = None
    normalize: bool | Gene[bool] = field(default=False, kw_only=True)

    def validate_settings(self) -> None:
        super().validate_settings()
        self.check_setting("units", check_width)

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        units, channels = resolve_width(net, x, self.units)
        arguments = {"units": units, "use_bias": self.use_bias}
        shape = (*x.extent, units)
        x = net.add("kernel", "Dense", x, shape=shape, channels=channels, arguments=arguments)
        return self.add_norm_and_activation(net, x)


def check_width(name: str, width: object) -> None:
    """Raise unless ``width`` is a positive integer or ``"match"``."""
    if width != MATCH:
        check_int(name, width, low=1)


def resolve_width(net: Builder, x: Tensor, width: Width) -> tuple[int, Channels]:
    """Return the count and provenance of the output channels of a layer with the input ``x``."""
    size = get_value(width)
    if size is None or size == MATCH:
        reference = net.first_branch if size == MATCH and net.first_branch else x
        return reference.width, reference.channels
    return size, net.create_source("kernel", size, evolves=isinstance(width, Gene))


def _add_batch_normalization(net: Builder, x: Tensor) -> Tensor:
    return net.add("norm", "BatchNormalization", x, arguments={"momentum": NORM_MOMENTUM})


def _add_activation(net: Builder, x: Tensor, activation: str | None) -> Tensor:
    if activation in (None, "linear"):
        return x
    return net.add("activation", "Activation", x, arguments={"activation": activation})
