"""One description of each Keras layer type: call signature, weights, optimizer group and cost."""

import math
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import cache, partial
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Arguments = Mapping[str, Any]

OPERATION_PREFIX = "ops."
"""A step whose kind is ``"ops.reshape"`` calls ``keras.ops.reshape`` instead of a layer."""


class Axis(Enum):
    """What one axis of a weight indexes."""

    WINDOW = auto()  # Kernel taps along a spatial axis.
    INPUT = auto()  # Input channels, which the layer sums over.
    STATE = auto()  # Output channels of the previous time step, which the layer sums over.
    SUMMED = auto()  # Any other index that the layer sums over.
    OUTPUT = auto()  # Output channels, repeated once per gate in a recurrent layer.
    DEPTHWISE = auto()  # Input channels, each processed separately.
    INDEX = auto()  # Any other index, such as a token id or an attention head.

    @property
    def is_summed(self) -> bool:
        """Whether a zero weight at a new index of this axis leaves the outputs unchanged."""
        return self in (Axis.WINDOW, Axis.INPUT, Axis.STATE, Axis.SUMMED)


class OptimizerGroup(Enum):
    """Which update rule suits a weight."""

    MATRIX = auto()  # A linear map that Muon can orthogonalize, with outputs on the last axis.
    ADAM = auto()
    FROZEN = auto()  # Statistics, which get no gradients.


class WeightSpec(NamedTuple):
    """The Keras name, shape, axis roles and optimizer group of one weight."""

    name: str
    shape: Shape
    axes: tuple[Axis, ...]
    group: OptimizerGroup = OptimizerGroup.ADAM


class Call(Enum):
    """How a step is applied to its input tensors."""

    LAYER = auto()  # layer(x), or layer([x, y, ...]) for several inputs.
    SELF_ATTENTION = auto()  # layer(x, x).
    OPERATION = auto()  # keras.ops.<name>(x, **arguments), with no layer and no weights.


class LayerSpec(NamedTuple):
    """The properties of a layer type that inheritance, training and cost estimates use.

    Attributes:
        list_weights: Maps a step's arguments, input shape and output shape to its weights, in the
            order of ``layer.weights``. ``None`` if the weights are not described.
        count_flops: Maps the weights, input shape and output shape to FLOPs per sample.
        call: The call signature.
        adds_depth: Whether the layer counts toward ``Plan.depth``, given that it has weights.
        supports_bfloat16: Whether mixed-precision training may apply to the layer.
        is_opaque: Whether the user configured the layer, so that nothing is assumed about it.
    """

    list_weights: Callable[[Arguments, Shape, Shape], list[WeightSpec]] | None = None
    count_flops: Callable[[list[WeightSpec], Shape, Shape], int] = lambda *_: 0
    call: Call = Call.LAYER
    adds_depth: bool = True
    supports_bfloat16: bool = True
    is_opaque: bool = False


@cache
def get_layer_spec(kind: str, primitive: str = "") -> LayerSpec:
    """Return the spec of the Keras class name ``kind``, as lowered by the named ``primitive``."""
    adds_depth = "Normalization" not in kind
    if primitive == "Keras":
        return LayerSpec(adds_depth=adds_depth, supports_bfloat16=False, is_opaque=True)
    if kind.startswith(OPERATION_PREFIX):
        return LayerSpec(call=Call.OPERATION)
    return _LAYER_SPECS.get(kind, LayerSpec(adds_depth=adds_depth))


def _list_bias(arguments: Arguments, *shape: int) -> list[WeightSpec]:
    axes = (*[Axis.INDEX] * (len(shape) - 1), Axis.OUTPUT)
    return [WeightSpec("bias", shape, axes)] if arguments.get("use_bias", True) else []


def _get_window(arguments: Arguments, input_shape: Shape) -> Shape:
    size = arguments["kernel_size"]
    return (size,) * (len(input_shape) - 1) if isinstance(size, int) else tuple(size)


def _describe_kernel(name: str, window: Shape, inputs: int, outputs: int) -> WeightSpec:
    axes = (*[Axis.WINDOW] * len(window), Axis.INPUT, Axis.OUTPUT)
    return WeightSpec(name, (*window, inputs, outputs), axes, OptimizerGroup.MATRIX)


def _describe_depthwise_kernel(name: str, arguments: Arguments, input_shape: Shape) -> WeightSpec:
    window = _get_window(arguments, input_shape)
    shape = (*window, input_shape[-1], arguments.get("depth_multiplier", 1))
    return WeightSpec(name, shape, (*[Axis.WINDOW] * len(window), Axis.DEPTHWISE, Axis.INDEX))


def _list_dense_weights(arguments: Arguments, inputs: Shape, outputs: Shape) -> list[WeightSpec]:
    kernel = _describe_kernel("kernel", (), inputs[-1], outputs[-1])
    return [kernel, *_list_bias(arguments, outputs[-1])]


def _list_conv_weights(arguments: Arguments, inputs: Shape, outputs: Shape) -> list[WeightSpec]:
    window, groups = _get_window(arguments, inputs), arguments.get("groups", 1)
    kernel = _describe_kernel("kernel", window, inputs[-1] // groups, outputs[-1])
    if groups > 1:  # A row of the kernel then stands for another channel in each group.
        kernel = kernel._replace(axes=(*kernel.axes[:-2], Axis.SUMMED, Axis.OUTPUT))
    return [kernel, *_list_bias(arguments, outputs[-1])]


def _list_depthwise_weights(
    arguments: Arguments, inputs: Shape, outputs: Shape
) -> list[WeightSpec]:
    kernel = _describe_depthwise_kernel("kernel", arguments, inputs)
    return [kernel, *_list_bias(arguments, outputs[-1])]


def _list_separable_weights(
    arguments: Arguments, inputs: Shape, outputs: Shape
) -> list[WeightSpec]:
    depthwise = _describe_depthwise_kernel("depthwise_kernel", arguments, inputs)
    window, channel_count = (1,) * (len(inputs) - 1), math.prod(depthwise.shape[-2:])
    pointwise = _describe_kernel("pointwise_kernel", window, channel_count, outputs[-1])
    return [depthwise, pointwise, *_list_bias(arguments, outputs[-1])]


def _list_normalization_weights(
    statistics: tuple[str, ...], arguments: Arguments, inputs: Shape, outputs: Shape
) -> list[WeightSpec]:
    describe = partial(WeightSpec, shape=outputs[-1:], axes=(Axis.OUTPUT,))
    flags = {"gamma": "scale", "beta": "center"}
    trainable = [describe(name) for name, flag in flags.items() if arguments.get(flag, True)]
    return trainable + [describe(name, group=OptimizerGroup.FROZEN) for name in statistics]


def _list_recurrent_weights(
    gate_count: int, bias_rows: Shape, arguments: Arguments, inputs: Shape, outputs: Shape
) -> list[WeightSpec]:
    units = outputs[-1]
    columns = gate_count * units
    return [
        _describe_kernel("kernel", (), inputs[-1], columns),
        WeightSpec(
            "recurrent_kernel", (units, columns), (Axis.STATE, Axis.OUTPUT), OptimizerGroup.MATRIX
        ),
        *_list_bias(arguments, *bias_rows, columns),
    ]


def _list_attention_weights(
    arguments: Arguments, inputs: Shape, outputs: Shape
) -> list[WeightSpec]:
    heads = arguments["num_heads"], arguments["key_dim"]
    projection = [
        WeightSpec("kernel", (inputs[-1], *heads), (Axis.INPUT, Axis.INDEX, Axis.INDEX)),
        WeightSpec("bias", heads, (Axis.INDEX, Axis.INDEX)),
    ]
    output_axes = Axis.SUMMED, Axis.SUMMED, Axis.OUTPUT
    return [
        *projection * 3,  # Query, key and value.
        WeightSpec("kernel", (*heads, outputs[-1]), output_axes, OptimizerGroup.MATRIX),
        WeightSpec("bias", outputs[-1:], (Axis.OUTPUT,)),
    ]


def _list_embedding_weights(
    arguments: Arguments, inputs: Shape, outputs: Shape
) -> list[WeightSpec]:
    shape = arguments["input_dim"], outputs[-1]
    return [WeightSpec("embeddings", shape, (Axis.INDEX, Axis.OUTPUT))]


def _list_prelu_weights(arguments: Arguments, inputs: Shape, outputs: Shape) -> list[WeightSpec]:
    return [WeightSpec("alpha", outputs, (*[Axis.INDEX] * (len(outputs) - 1), Axis.OUTPUT))]


def _count_kernel_flops(weights: list[WeightSpec], inputs: Shape, outputs: Shape) -> int:
    """Count two FLOPs per kernel element at each position of ``outputs``."""
    kernel_size = sum(math.prod(weight.shape) for weight in weights if "kernel" in weight.name)
    return 2 * kernel_size * math.prod(outputs[:-1])


def _count_recurrent_flops(weights: list[WeightSpec], inputs: Shape, outputs: Shape) -> int:
    return _count_kernel_flops(weights, inputs, inputs)


def _count_attention_flops(weights: list[WeightSpec], inputs: Shape, outputs: Shape) -> int:
    """Count the four projections, the attention scores and the weighted sum of values."""
    pair_count = math.prod(inputs[:-1]) ** 2
    head_width = math.prod(weights[0].shape[1:])
    return _count_kernel_flops(weights, inputs, outputs) + 4 * pair_count * head_width


_CONVOLUTIONS = {
    "Conv": _list_conv_weights,
    "DepthwiseConv": _list_depthwise_weights,
    "SeparableConv": _list_separable_weights,
}
_LAYER_SPECS = {
    **{
        f"{family}{rank}D": LayerSpec(list_weights, _count_kernel_flops)
        for family, list_weights in _CONVOLUTIONS.items()
        for rank in (1, 2, 3)
    },
    "Dense": LayerSpec(_list_dense_weights, _count_kernel_flops),
    "BatchNormalization": LayerSpec(
        partial(_list_normalization_weights, ("moving_mean", "moving_variance")), adds_depth=False
    ),
    "LayerNormalization": LayerSpec(partial(_list_normalization_weights, ()), adds_depth=False),
    # Rounding errors in bfloat16 would accumulate in the recurrent state.
    "GRU": LayerSpec(
        partial(_list_recurrent_weights, 3, (2,)), _count_recurrent_flops, supports_bfloat16=False
    ),
    "LSTM": LayerSpec(
        partial(_list_recurrent_weights, 4, ()), _count_recurrent_flops, supports_bfloat16=False
    ),
    "MultiHeadAttention": LayerSpec(
        _list_attention_weights, _count_attention_flops, Call.SELF_ATTENTION
    ),
    "Embedding": LayerSpec(_list_embedding_weights, adds_depth=False),
    "PReLU": LayerSpec(_list_prelu_weights, adds_depth=False),
}
