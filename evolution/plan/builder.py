"""The base class of primitives, and the builder through which they append steps to a Plan."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from evolution.core.errors import ShapeError
from evolution.encoding.leaf import Leaf
from evolution.plan.channels import Channels, ChannelSource
from evolution.plan.layer_specs import OPERATION_PREFIX, LayerSpec, get_layer_spec
from evolution.plan.plan import Shape, Step

MAX_STEPS = 10_000
STEM = "stem"
"""The placement of the steps that scale the input."""


class ScaledTokenIdsError(Exception):
    """Signals ``lower`` that the genome reads token ids, so that the stem must be omitted."""


class Tensor(NamedTuple):
    """The output of the step at index ``step``. ``shape`` has channels last and no batch axis."""

    step: int
    shape: Shape
    channels: Channels

    @property
    def width(self) -> int:
        """The channel count."""
        return self.shape[-1]

    @property
    def extent(self) -> Shape:
        """The spatial shape: empty for a vector, one axis for a sequence, two for an image."""
        return self.shape[:-1]


@dataclass(frozen=True)
class Primitive(Leaf):
    """The base class of edges that lower to one layer or a small fixed block.

    A subclass is a frozen dataclass whose fields are its hyperparameters, and defines ``lower``.

    Args:
        name: The label of the edge in ``choices``, TensorBoard and plots.
    """

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        """Append this edge's layers to a Plan.

        Args:
            net: The builder, with the methods ``add``, ``use`` and ``reject``.
            x: The input tensor, with ``shape``, ``width`` and ``extent``.

        Returns:
            The output tensor.

        Raises:
            ShapeError: Through ``net.reject``, if the edge does not accept the shape of ``x``.
        """
        raise NotImplementedError(f"{self.kind} must define lower(self, net, x).")


@dataclass(frozen=True)
class Absent(Primitive):
    """No connection. As an option of a ``OneOf``, it removes that edge and all that depend on it.

    Args:
        name: The label of the edge.
    """

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        net.reject("nothing connects the input to the output")


class Builder(NamedTuple):
    """Appends steps to a Plan on behalf of one edge of the genome.

    Attributes:
        steps: The steps so far, shared by all builders of the Plan.
        placement: The edge's path of placement ids.
        path: The edge's path of labels.
        primitive: The edge's class name.
        prefix: Prepended to the role of each step.
        first_branch: The first branch of the sum that the edge is a later branch of.
        batch_factor: Rows per sample in the batch axis of the edge's tensors.
    """

    steps: list[Step]
    placement: str = ""
    path: tuple[str, ...] = ()
    primitive: str = ""
    prefix: str = ""
    first_branch: Tensor | None = None
    batch_factor: int = 1

    def add(
        self,
        role: str,
        kind: str,
        *inputs: Tensor,
        shape: Shape | None = None,
        channels: Channels | None = None,
        params: int | None = None,
        flops: int | None = None,
        arguments: dict[str, Any] | None = None,
        reads_token_ids: bool = False,
        custom_classes: tuple[type, ...] = (),
    ) -> Tensor:
        """Append one Keras layer.

        Args:
            role: A name that is unique among the layers of this primitive.
            kind: The Keras class name.
            *inputs: The input tensors.
            shape: The output shape, without the batch axis. Defaults to that of the first input.
            channels: The provenance of the output channels. Defaults to that of the first input
                if the channel count is unchanged.
            params: The parameter count. Computed for the layer types of the built-in primitives,
                and otherwise 0 by default.
            flops: The FLOPs per row, with the same default.
            arguments: The keyword arguments of the constructor.
            reads_token_ids: Whether the input must stay unscaled. Implied for ``"Embedding"``.
            custom_classes: The custom layer classes that ``kind`` and ``arguments`` name.

        Returns:
            The output tensor.

        Raises:
            ShapeError: If the output is empty, or the Plan has too many steps.
        """
        shape = inputs[0].shape if shape is None else shape
        arguments = arguments or {}
        if min(shape) < 1:
            self.reject(f"{kind} leaves nothing of a tensor of shape {inputs[0].shape}")
        if len(self.steps) >= MAX_STEPS:
            self.reject(f"a network may have at most {MAX_STEPS:,} layers")
        if reads_token_ids := reads_token_ids or kind == "Embedding":
            self._check_token_input(kind, inputs[0])
        if channels is None:
            keeps_width = bool(inputs) and inputs[0].width == shape[-1]
            channels = inputs[0].channels if keeps_width else self.create_source(role, shape[-1])
        spec, costs = get_layer_spec(kind, self.primitive), (0, 0)
        if spec.list_weights:
            # A user's primitive, which has a prefix, may pass arguments that are not hashable.
            compute_costs = _compute_costs if self.prefix else _get_cached_costs
            costs = compute_costs(spec, tuple(arguments.items()), inputs[0].shape, shape)
        step = Step(
            kind=kind,
            arguments=arguments,
            inputs=tuple(tensor.step for tensor in inputs),
            shape=shape,
            params=costs[0] if params is None else params,
            flops=(costs[1] if flops is None else flops) * self.batch_factor,
            placement=self.placement,
            role=self.prefix + role,
            path=self.path,
            primitive=self.primitive,
            channels=channels,
            batch_factor=self.batch_factor,
            reads_token_ids=reads_token_ids,
            custom_classes=custom_classes,
        )
        self.steps.append(step)
        return Tensor(len(self.steps) - 1, shape, channels)

    def use(self, role: str, primitive: Primitive, x: Tensor) -> Tensor:
        """Append the layers of another primitive as a part of this one.

        Args:
            role: A name that is unique among the parts of this primitive.
            primitive: The primitive to lower.
            x: Its input tensor.

        Returns:
            Its output tensor.
        """
        return primitive.lower(self._replace(prefix=f"{self.prefix}{role}."), x)

    def reject(self, reason: str) -> NoReturn:
        """Reject the genome as incompatible with its input shape.

        Args:
            reason: The cause, as a clause without a final period.

        Raises:
            ShapeError: Always.
        """
        raise ShapeError(f"The network does not fit its input at {'/'.join(self.path)}: {reason}.")

    def add_operation(
        self, role: str, name: str, x: Tensor, shape: Shape, channels: Channels, **arguments: Any
    ) -> Tensor:
        """Append the call ``keras.ops.<name>(x, **arguments)``, whose output has ``shape``."""
        kind = OPERATION_PREFIX + name
        return self.add(role, kind, x, shape=shape, channels=channels, arguments=arguments)

    def add_reshape(self, role: str, x: Tensor, shape: Shape, channels: Channels) -> Tensor:
        """Reshape ``x`` to ``shape``, with this builder's ``batch_factor`` rows per sample."""
        if x.shape == shape and self.steps[x.step].batch_factor == self.batch_factor:
            return x
        return self.add_operation(role, "reshape", x, shape, channels, newshape=(-1, *shape))

    def create_source(self, role: str, size: int, *, evolves: bool = False) -> ChannelSource:
        """Return the provenance of ``size`` new channels that the step ``role`` creates."""
        return ChannelSource(f"{self.placement}:{self.prefix}{role}", size, evolves)

    def get_spatial_kind(self, family: str, x: Tensor) -> str:
        """Return the Keras class of ``family`` for the rank of ``x``, such as ``"Conv2D"``."""
        if not 1 <= len(x.extent) <= 3:
            self.reject(f"{family} needs a signal, an image or a volume, and got shape {x.shape}")
        return f"{family}{len(x.extent)}D"

    def _check_token_input(self, kind: str, x: Tensor) -> None:
        """Raise unless ``x`` holds the network's input values, unscaled."""
        ancestors = {x.step}
        for index in range(x.step, 0, -1):
            if index not in ancestors:
                continue
            step = self.steps[index]
            if step.placement == STEM:
                raise ScaledTokenIdsError
            if step.params:
                self.reject(f"{kind} reads token ids, so it cannot follow {step.kind}")
            ancestors.update(step.inputs)


def _compute_costs(
    spec: LayerSpec, items: tuple[tuple[str, Any], ...], input_shape: Shape, shape: Shape
) -> tuple[int, int]:
    """Return the parameter count and the FLOPs of a layer whose arguments are ``items``."""
    assert spec.list_weights
    weights = spec.list_weights(dict(items), input_shape, shape)
    flops = spec.count_flops(weights, input_shape, shape) if weights else 0
    return sum(math.prod(weight.shape) for weight in weights), flops


_get_cached_costs = lru_cache(maxsize=4096)(_compute_costs)
