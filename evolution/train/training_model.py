"""The training-time variant of a Plan's model: mixed precision and faster layer implementations.

Its weights have the same keys and shapes as those of the stock model.
"""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from evolution.layers.stem_head import LAST_DENSE
from evolution.plan.plan import Plan, Step
from evolution.train.engines import get_engine_class
from evolution.train.model import PlanModel, make_layer

_MIN_MIXED_PRECISION_FLOPS = 2e6


def build_training_network(
    plan: Plan, custom_objects: Mapping[str, type], mixed_precision: bool | None
) -> PlanModel:
    """Build ``plan`` up to its last dense layer, which outputs logits or standardized targets.

    With ``mixed_precision=None``, bfloat16 is used if the device and the network gain from it.
    """
    if mixed_precision is None:
        has_images = any(step.kind == "Conv2D" for step in plan.steps)
        is_large = plan.flops >= _MIN_MIXED_PRECISION_FLOPS
        mixed_precision = has_images and is_large and get_engine_class().get_device().bfloat16
    classes = plan.custom_classes | {**custom_objects}
    keys = [step.key for step in plan.steps]
    # bfloat16 cannot represent token ids above 256.
    token_indices = [index for index, step in enumerate(plan.steps) if step.reads_token_ids]
    float32_keys = set(keys[: max(token_indices, default=0)])

    def create_layer(step: Step, name: str) -> keras.Layer:
        is_body = step.placement not in ("stem", "head") and step.key not in float32_keys
        use_bfloat16 = mixed_precision and is_body and step.spec.supports_bfloat16
        options = {"name": name, "dtype": "mixed_bfloat16" if use_bfloat16 else "float32"}
        if not step.spec.is_opaque:
            if step.kind == "BatchNormalization" and len(step.shape) in (2, 3):
                return FusedNormalization(**step.arguments, **options)
            if step.arguments.get("groups", 1) > 1 and step.kind in _GROUPED_CONVOLUTIONS:
                return _GROUPED_CONVOLUTIONS[step.kind](**step.arguments, **options)
            if _has_slow_padding(step, plan):
                return _PRE_PADDED_CONVOLUTIONS[step.kind](**step.arguments, **options)
        return make_layer(step.kind, step.arguments, classes, **options)

    return PlanModel(Plan(plan.steps[: keys.index(LAST_DENSE) + 1]), create_layer)


class FusedNormalization(keras.layers.BatchNormalization):  # type: ignore[misc]
    """Batch normalization of images or sequences with the backend's fused kernel."""

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        super().build((None, None, None, input_shape[-1]))  # A sequence becomes a one-row image.
        self.input_spec = None

    def call(self, inputs: Any, training: bool = False) -> Any:
        if len(inputs.shape) == 4:
            return get_engine_class().normalize_batch(self, inputs, bool(training))
        images = keras.ops.expand_dims(inputs, 1)
        return keras.ops.squeeze(
            get_engine_class().normalize_batch(self, images, bool(training)), 1
        )


def _has_slow_padding(step: Step, plan: Plan) -> bool:
    """Return whether oneDNN would use a gradient kernel that is 30 times slower for ``step``.

    On AVX2 it does for any padded volume, and for a padded image shorter than the kernel.
    """
    if step.kind not in _PRE_PADDED_CONVOLUTIONS or step.arguments.get("padding") != "same":
        return False
    height = plan.steps[step.inputs[0]].shape[0]
    return step.kind == "Conv3D" or bool(np.ravel(step.arguments["kernel_size"])[0] > height)


class _PrePaddedConvolution(keras.Layer):  # type: ignore[misc]
    """A mixin that pads the input of a convolution with "same" padding before the convolution."""

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        paddings = []
        axes = inputs.shape[1:-1], self.kernel_size, self.strides, self.dilation_rate
        for size, kernel_size, stride, dilation in zip(*axes, strict=True):
            span = (size - 1) // stride * stride + (kernel_size - 1) * dilation + 1
            total = max(0, span - size)
            paddings.append((total // 2, total - total // 2))
        padded = keras.ops.pad(inputs, [(0, 0), *paddings, (0, 0)])
        return keras.ops.conv(
            padded, kernel, self.strides, "valid", self.data_format, self.dilation_rate
        )


class _BlockDiagonalConvolution(keras.Layer):  # type: ignore[misc]
    """Computes a grouped convolution as a dense one with a block-diagonal kernel.

    Keras would compile each grouped convolution with XLA, which is far slower on a CPU.
    """

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        block = np.ones((kernel.shape[-2], self.filters // self.groups), np.float32)
        mask = keras.ops.cast(np.kron(np.eye(self.groups, dtype=np.float32), block), inputs.dtype)
        repeated = keras.ops.concatenate([kernel] * self.groups, axis=-2)
        return super().convolution_op(inputs, repeated * mask)


_GROUPED_CONVOLUTIONS = {
    kind: type(kind, (_BlockDiagonalConvolution, getattr(keras.layers, kind)), {})
    for kind in ("Conv1D", "Conv2D", "Conv3D")
}
_PRE_PADDED_CONVOLUTIONS = {
    kind: type(kind, (_PrePaddedConvolution, getattr(keras.layers, kind)), {})
    for kind in ("Conv2D", "Conv3D")
}
