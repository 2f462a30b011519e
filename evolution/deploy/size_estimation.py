"""An upper bound on the size of a Plan's exported file, computed without converting it.

The overheads were measured on the converters' output. A property test compares them to real files.
"""

import json
import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple, Self

from evolution.deploy.formats import DeviceFormat
from evolution.plan.builder import Builder
from evolution.plan.layer_specs import Axis, Call, OptimizerGroup, WeightSpec
from evolution.plan.plan import Plan, Shape, Step


class _Overheads(NamedTuple):
    """Bytes per file, per operator with its output, and per constant apart from its values."""

    file: int
    operator: int
    constant: int


_TFLITE_OVERHEADS = _Overheads(file=500, operator=130, constant=75)
_INT8_OVERHEADS = _Overheads(file=700, operator=170, constant=115)
_ONNX_OVERHEADS = _Overheads(file=600, operator=210, constant=50)
_BYTES_PER_INT8_CHANNEL = 24  # A scale and a zero point, for both the kernel and the bias.
_MAX_WINDOW_RANK = 2  # The converters may emulate other convolutions with several operators.


class _Footprint(NamedTuple):
    """What a step adds to a file.

    ``weights`` take one byte each in an int8 file, while ``words`` always take four. ``channels``
    counts the channels that have their own quantization parameters.
    """

    operators: int = 0
    constants: int = 0
    weights: int = 0
    words: int = 0
    channels: int = 0


_RESHAPE = _Footprint(operators=1, constants=1, words=4)
_POOLINGS = [f"{mode}Pooling{rank}D" for mode in ("Max", "Average") for rank in (1, 2)]
_FIXED_FOOTPRINTS = {
    **dict.fromkeys([*_POOLINGS, "Softmax"], _Footprint(operators=1)),
    **dict.fromkeys(["Flatten", "Reshape", *(f"Global{kind}" for kind in _POOLINGS)], _RESHAPE),
    "Dropout": _Footprint(),
}
_ACTIVATION_OPERATOR_COUNTS = {"relu": 1, "tanh": 1, "sigmoid": 1, "exponential": 1, "silu": 2}


def compute_size_bound(plan: Plan, device_format: DeviceFormat) -> int:
    """Return an upper bound on the bytes of ``plan`` exported in ``device_format``.

    Raises:
        ExportError: A layer cannot be converted.
    """
    consumer_counts = Counter(index for step in plan.steps for index in step.inputs)
    expanded_keys: set[str] = set()  # The 1D steps that run as 2D steps of height 1.
    footprints, measured_bytes = [_Footprint()], 0
    for step in plan.steps[1:]:
        sources = [plan.steps[index] for index in step.inputs]
        footprint = _estimate_footprint(plan, step, device_format)
        if footprint is None:
            measured_bytes += _measure_layer(device_format, _LayerKey.from_step(plan, step))
        elif consumer_counts[step.inputs[0]] == 1 and _is_fused(plan, step, device_format):
            if sources[0].key in expanded_keys:
                expanded_keys.add(step.key)
        else:
            if is_expanded := _get_window_rank(plan, step) == 1:
                expanded_keys.add(step.key)
            reshape_count = sum(is_expanded != (source.key in expanded_keys) for source in sources)
            footprints += [footprint, *[_RESHAPE] * reshape_count]
    total = _Footprint(*map(sum, zip(*footprints, strict=True)))
    return measured_bytes + _count_bytes(total, device_format)


def _count_bytes(footprint: _Footprint, device_format: DeviceFormat) -> int:
    """Return the size of a file in ``device_format`` with the total ``footprint``."""
    overheads = _ONNX_OVERHEADS if device_format.name == "onnx" else _TFLITE_OVERHEADS
    weight_bytes = 4 * footprint.weights
    if device_format.int8:
        overheads = _INT8_OVERHEADS
        weight_bytes = footprint.weights + _BYTES_PER_INT8_CHANNEL * footprint.channels
    graph_bytes = (
        overheads.operator * footprint.operators + overheads.constant * footprint.constants
    )
    return overheads.file + graph_bytes + weight_bytes + 4 * footprint.words


def _estimate_footprint(plan: Plan, step: Step, device_format: DeviceFormat) -> _Footprint | None:
    """Return the footprint of ``step``, or ``None`` if only a conversion can tell."""
    if step.spec.is_opaque:
        return None
    if step.spec.call is Call.OPERATION:
        return _Footprint(operators=1, constants=1, words=6)
    if kernels := _list_kernels(plan, step):
        channel_count = sum(
            math.prod(kernel.shape[-2:]) if Axis.DEPTHWISE in kernel.axes else kernel.shape[-1]
            for kernel in kernels
        )
        return _Footprint(
            operators=len(kernels),
            constants=2 * len(kernels),
            weights=sum(math.prod(kernel.shape) for kernel in kernels),
            words=channel_count,
            channels=channel_count,
        )
    if _has_moving_statistics(plan, step):
        if device_format.name == "onnx":
            return _Footprint(operators=2, constants=2, words=4 * step.shape[-1])
        return _Footprint(operators=2, constants=2, weights=2 * step.shape[-1])
    match step.kind:
        case "Normalization" | "Rescaling" | "ReLU":
            return _Footprint(operators=2, constants=2, words=2 * step.shape[-1])
        case "Activation" if count := _ACTIVATION_OPERATOR_COUNTS.get(step.arguments["activation"]):
            return _Footprint(operators=count)
        case "Add":
            return _Footprint(operators=max(1, len(step.inputs) - 1))
        case "Concatenate":  # In int8, each input is first requantized to the output's scale.
            return _Footprint(operators=1 + len(step.inputs) if device_format.int8 else 1)
    return _FIXED_FOOTPRINTS.get(step.kind)


def _is_fused(plan: Plan, step: Step, device_format: DeviceFormat) -> bool:
    """Return whether the TFLite converter fuses ``step`` into the operator of its input."""
    source = plan.steps[step.inputs[0]]
    if device_format.name != "tflite" or "activation" in source.arguments:
        return False
    if _has_moving_statistics(plan, step):
        return bool(_list_kernels(plan, source))
    if step.kind != "Activation" or step.arguments["activation"] != "relu":
        return False
    is_sum = source.kind == "Add" and not source.spec.is_opaque
    return is_sum or bool(_list_kernels(plan, source)) or _has_moving_statistics(plan, source)


def _list_kernels(plan: Plan, step: Step) -> list[WeightSpec]:
    """Return the kernels of ``step`` if each converts to a single dense or convolution operator."""
    weights = plan.list_weight_specs(step)
    is_recurrent = any(Axis.STATE in weight.axes for weight in weights)
    is_emulated = (
        _get_window_rank(plan, step) > _MAX_WINDOW_RANK
        or step.arguments.get("padding") == "causal"
        or not step.arguments.keys().isdisjoint({"groups", "dilation_rate"})
    )
    if is_recurrent or is_emulated or step.spec.call is not Call.LAYER:
        return []
    return [weight for weight in weights if any(axis.is_summed for axis in weight.axes)]


def _has_moving_statistics(plan: Plan, step: Step) -> bool:
    """Return whether ``step`` is a batch normalization, which is affine at inference time."""
    return any(weight.group is OptimizerGroup.FROZEN for weight in plan.list_weight_specs(step))


def _get_window_rank(plan: Plan, step: Step) -> int:
    """Return the number of axes of the convolution or pooling window of ``step``, or 0."""
    if step.kind in _POOLINGS:
        return len(step.shape) - 1
    return max(
        (weight.axes.count(Axis.WINDOW) for weight in plan.list_weight_specs(step)), default=0
    )


class _LayerKey(NamedTuple):
    """A hashable description of a step that is independent of its Plan."""

    kind: str
    arguments_json: str
    input_shapes: tuple[Shape, ...]
    output_shape: Shape
    param_count: int
    custom_classes: tuple[type, ...]

    @classmethod
    def from_step(cls, plan: Plan, step: Step) -> Self:
        """Describe ``step`` of ``plan``."""
        input_shapes = tuple(plan.steps[index].shape for index in step.inputs)
        return cls(
            kind=step.kind,
            arguments_json=json.dumps(step.arguments),
            input_shapes=input_shapes,
            output_shape=step.shape,
            param_count=step.params,
            custom_classes=step.custom_classes,
        )


@lru_cache(maxsize=4096)
def _measure_layer(device_format: DeviceFormat, layer: _LayerKey) -> int:
    """Return the size in bytes of a file in ``device_format`` that contains only ``layer``."""
    builder = Builder([])
    input_tensor = builder.add("input", "InputLayer", shape=layer.input_shapes[0])
    builder.add(
        "layer",
        layer.kind,
        *[input_tensor] * len(layer.input_shapes),
        shape=layer.output_shape,
        params=layer.param_count,
        arguments=json.loads(layer.arguments_json),
        custom_classes=layer.custom_classes,
    )
    return len(device_format.convert_plan(Plan(tuple(builder.steps))))
