"""The Plan: a network as immutable, backend-independent data."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from evolution.core.validation import check_int
from evolution.core.versioning import LazyFields, check_version, wrap_format_errors
from evolution.encoding.genes import to_json_value
from evolution.plan.channels import Channels, ChannelSource
from evolution.plan.layer_specs import LayerSpec, WeightSpec, get_layer_spec
from evolution.plan.layer_specs import Shape as Shape

STEP_FORMAT_VERSION = 2

# Version 1 stored a step as a list of these values, in this order.
_VERSION_1_KEYS = (
    *("kind", "arguments", "inputs", "shape", "params", "flops"),
    *("placement", "role", "path", "primitive"),
)
_VERSION_1_DEFAULTS = {"version": 1, "batch_factor": 1, "token_input": False}


class Step(NamedTuple):
    """One Keras layer or ``keras.ops`` call in a Plan.

    Attributes:
        kind: The Keras class name, such as ``"Conv2D"``, or an operation, as ``"ops.reshape"``.
        arguments: The keyword arguments of the constructor or operation.
        inputs: Indices of the earlier steps whose outputs it reads.
        shape: The output shape, without the batch axis.
        params: The parameter count.
        flops: The FLOPs per sample of the network's input.
        placement: The path of placement ids of the edge that produced it.
        role: Its name among the steps of that edge.
        path: The path of edge labels, for display.
        primitive: The class name of that edge; empty for steps that merge branches.
        channels: The provenance of its output channels. Not stored.
        batch_factor: Output rows per sample: more than 1 inside ``layers.Map``.
        reads_token_ids: Whether it interprets its input as integer token ids.
        custom_classes: The custom Keras layer classes that it instantiates. Not stored.
    """

    kind: str
    arguments: Mapping[str, Any]
    inputs: tuple[int, ...]
    shape: Shape
    params: int
    flops: int
    placement: str
    role: str
    path: tuple[str, ...]
    primitive: str
    channels: Channels
    batch_factor: int = 1
    reads_token_ids: bool = False
    custom_classes: tuple[type, ...] = ()

    @property
    def key(self) -> str:
        """The identifier that matches this step with the same step in a parent or child."""
        return f"{self.placement}:{self.role}"

    @property
    def spec(self) -> LayerSpec:
        """The description of this step's layer type."""
        return get_layer_spec(self.kind, self.primitive)

    @property
    def adds_depth(self) -> bool:
        """Whether it counts toward depth: it has weights and is no normalization or projection."""
        return self.params > 0 and bool(self.primitive) and self.spec.adds_depth


@dataclass(frozen=True)
class Plan(LazyFields):
    """A genome lowered for one input shape. ``evolution.lower`` creates it.

    Attributes:
        steps: The layers in execution order. The first is the input and the last is the output.
    """

    steps: tuple[Step, ...]

    @property
    def input_shape(self) -> Shape:
        """The shape of one input sample."""
        return self.steps[0].shape

    @property
    def output_shape(self) -> Shape:
        """The shape of the output for one sample."""
        return self.steps[-1].shape

    @property
    def reads_token_ids(self) -> bool:
        """Whether the inputs are token ids, which must not be scaled or perturbed."""
        return any(step.reads_token_ids for step in self.steps)

    @property
    def custom_classes(self) -> dict[str, type]:
        """The custom Keras layer classes of the steps, by name. Empty for a stored Plan."""
        return {cls.__name__: cls for step in self.steps for cls in step.custom_classes}

    @cached_property
    def param_count(self) -> int:
        """The number of weights, trainable or not, as ``model.count_params()`` counts them."""
        return sum(step.params for step in self.steps)

    @cached_property
    def flops(self) -> int:
        """The FLOPs per sample, at two per multiply-add of matrix products and convolutions."""
        return sum(step.flops for step in self.steps)

    @cached_property
    def depth(self) -> int:
        """The largest number of weighted layers on any path from the input to the output."""
        depths: list[int] = []
        for step in self.steps:
            input_depth = max((depths[index] for index in step.inputs), default=0)
            depths.append(input_depth + int(step.adds_depth))
        return depths[-1]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the layers and their connections, independent of ids, names and nesting."""
        hashes: list[bytes] = []
        for step in self.steps:
            inputs = [hashes[index] for index in step.inputs]
            layer = repr((step.kind, sorted(step.arguments.items()), step.shape)).encode()
            hashes.append(_hash_bytes(layer, *(sorted(inputs) if step.kind == "Add" else inputs)))
        # The last hash alone cannot distinguish one layer used twice from two equal layers.
        return _hash_bytes(*sorted(hashes)).hex()

    def list_weight_specs(self, step: Step) -> list[WeightSpec]:
        """Describe the weights of a step.

        Args:
            step: One of ``steps``.

        Returns:
            A spec for each of the layer's weights, in Keras's order. Empty if the step has no
            weights or its layer type does not describe them.
        """
        if not step.spec.list_weights:
            return []
        return step.spec.list_weights(step.arguments, self.steps[step.inputs[0]].shape, step.shape)

    def to_list(self) -> list[dict[str, Any]]:
        """Serialize the steps.

        Returns:
            One versioned, JSON-compatible record per step, without channel provenance.
        """
        return [_serialize_step(step) for step in self.steps]

    @classmethod
    def from_list(cls, rows: list[Any]) -> Self:
        """Deserialize a Plan.

        Args:
            rows: The result of ``to_list``, in any format version.

        Returns:
            The Plan.

        Raises:
            FormatError: If a record is invalid or has a newer format version.
        """
        with wrap_format_errors("The Plan"):
            check_int("its number of steps", len(rows), low=1)
            return cls(tuple(_deserialize_step(index, row) for index, row in enumerate(rows)))

    def __str__(self) -> str:
        rows = [
            f"{index:>3}  {step.kind:<23} {', '.join(map(str, step.inputs)):<9} "
            f"{' x '.join(map(str, step.shape)):<16}{step.params:>10,}  {'/'.join(step.path)}"
            for index, step in enumerate(self.steps)
        ]
        header = f"{'':>3}  {'layer':<24}{'inputs':<10}{'output':<16}{'parameters':>10}  path"
        return "\n".join([header, *rows, f"{self.param_count:,} parameters, {self.flops:,} FLOPs"])


def _serialize_step(step: Step) -> dict[str, Any]:
    return {
        "version": STEP_FORMAT_VERSION,
        "kind": step.kind,
        "arguments": step.arguments,
        "inputs": step.inputs,
        "shape": step.shape,
        "params": step.params,
        "flops": step.flops,
        "placement": step.placement,
        "role": step.role,
        "path": step.path,
        "primitive": step.primitive,
        "batch_factor": step.batch_factor,
        "token_input": step.reads_token_ids,
    }


def _deserialize_step(index: int, record: Any) -> Step:
    record = to_json_value(record)
    if isinstance(record, tuple):
        record = dict(zip(_VERSION_1_KEYS, record, strict=True)) | _VERSION_1_DEFAULTS
    check_version("The Plan", record["version"], STEP_FORMAT_VERSION)
    step = Step(
        kind=record["kind"],
        arguments=record["arguments"],
        inputs=record["inputs"],
        shape=record["shape"],
        params=record["params"],
        flops=record["flops"],
        placement=record["placement"],
        role=record["role"],
        path=record["path"],
        primitive=record["primitive"],
        channels=ChannelSource("", record["shape"][-1]),
        batch_factor=record["batch_factor"],
        reads_token_ids=record["token_input"],
    )
    strings = step.kind, step.placement, step.role, step.primitive, *step.path
    counts = step.params, step.flops, step.batch_factor, *step.shape, *step.inputs
    if not (
        isinstance(step.arguments, dict)
        and all(isinstance(field, tuple) for field in (step.inputs, step.shape, step.path))
        and all(isinstance(string, str) for string in strings)
        and all(isinstance(count, int) and count >= 0 for count in counts)
        and max(step.inputs, default=-1) < index
    ):
        raise ValueError(f"step {index} is {record!r:.300}.")
    return step


def _hash_bytes(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(parts), digest_size=12).digest()
