"""The primitive that wraps an arbitrary Keras layer."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from evolution.encoding.genes import to_json_value
from evolution.plan.builder import Builder, Primitive, Tensor
from evolution.plan.plan import Shape


class Measurement(NamedTuple):
    """The output shape, cost and input type of a Keras layer that has been built."""

    shape: Shape
    params: int
    flops: int
    reads_token_ids: bool


@dataclass(frozen=True, init=False)
class Keras(Primitive):
    """Any Keras layer with one input and one output. Its FLOP count is an estimate.

    Args:
        layer: An unbuilt layer or model, a layer class, or the name of a class in
            ``keras.layers``. The edge keeps a reference to each custom class in it.
        name: The label of the edge.
        **arguments: The constructor's arguments, each of which may be a gene.

    Raises:
        TypeError: If ``layer`` is none of the above.
        ValueError: If ``layer`` already has weights, or is a ``Lambda``.

    Example:
        >>> Keras("GaussianNoise", stddev=0.1).label
        'GaussianNoise'
    """

    layer: str
    arguments: Mapping[str, Any]
    layer_classes: tuple[type, ...] = field(compare=False, repr=False)

    measure: ClassVar[Callable[[str, tuple[type, ...], str, Shape], Measurement | str]]
    """Builds a layer to measure it, or returns an error message. ``evolution.train`` has it."""

    def __init__(self, layer: Any, /, *, name: str | None = None, **arguments: Any) -> None:
        classes = {}
        if not isinstance(layer, str):
            if not hasattr(layer, "get_config"):
                raise TypeError(f"Keras takes a Keras layer, its class or its name, got {layer!r}.")
            classes = find_custom_classes(layer)
            if not isinstance(layer, type):
                if layer.weights:
                    raise ValueError(
                        f"The layer {layer.name} has weights, which a space cannot hold. Pass a "
                        "layer that is not built yet, or start from a model: search(start=model)."
                    )
                layer, arguments = type(layer), _get_layer_config(layer) | arguments
            layer = layer.__name__
        if layer == "Lambda":
            raise ValueError("A Lambda layer cannot be saved safely. Subclass keras.Layer instead.")
        self.__dict__.update(name=name, layer=layer, arguments=to_json_value(arguments))
        self.__dict__["layer_classes"] = _select_classes(layer, self.arguments, classes)

    def __hash__(self) -> int:
        return hash((self.layer, *self.arguments))

    @classmethod
    def from_layer(cls, layer: Any) -> Self:
        """Create an edge with the configuration of ``layer``, ignoring any weights that it has."""
        return cls(type(layer), **_get_layer_config(layer)).bind_classes(find_custom_classes(layer))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], name: str | None) -> Self:
        arguments = dict(settings)
        return cls(arguments.pop("class_name"), name=name, **arguments)

    @property
    def label(self) -> str:
        return self.name or self.layer

    @property
    def settings(self) -> dict[str, Any]:
        return {"class_name": self.layer, **self.arguments}

    def list_custom_classes(self) -> tuple[type, ...]:
        return self.layer_classes

    def bind_classes(self, classes: Mapping[str, type]) -> Self:
        return self.copy_with(layer_classes=_select_classes(self.layer, self.arguments, classes))

    def lower(self, net: Builder, x: Tensor) -> Tensor:
        arguments = self.values
        kind = arguments.pop("class_name")
        measurement = Keras.measure(kind, self.layer_classes, json.dumps(arguments), x.shape)
        if isinstance(measurement, str):
            net.reject(f"{kind} cannot take a tensor of shape {x.shape} ({measurement})")
        channels = None  # A layer that keeps the channel count is assumed to keep the channels.
        if (width := measurement.shape[-1]) != x.width:
            input_evolves = any(source.evolves for source in x.channels.list_sources())
            channels = net.create_source("layer", width, evolves=input_evolves or bool(self.genes))
        return net.add(
            "layer",
            kind,
            x,
            channels=channels,
            arguments=arguments,
            custom_classes=self.layer_classes,
            **measurement._asdict(),
        )

    def _replace_settings(self, changed: Mapping[str, Any]) -> Self:
        return self.copy_with(arguments={**self.arguments, **changed})


def iterate_serialized_objects(value: Any) -> Iterator[Mapping[str, Any]]:
    """Yield every serialized Keras object in ``value``, a layer's arguments or a part of them."""
    if isinstance(value, dict):
        if isinstance(value.get("class_name"), str):
            yield value
        value = [*value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from iterate_serialized_objects(item)


def _select_classes(
    kind: str, arguments: Mapping[str, Any], classes: Mapping[str, type]
) -> tuple[type, ...]:
    """Return those of ``classes`` that the layer ``kind`` or its ``arguments`` refer to."""
    # A custom class may have the name of a stock one; a serialized object's module tells which.
    nested = [
        item
        for item in iterate_serialized_objects(arguments)
        if item.get("module") != "keras.layers"
    ]
    names = dict.fromkeys([kind, *(item["class_name"] for item in nested)])
    return tuple(classes[name] for name in names if name in classes)


def iterate_sublayers(layer: Any) -> Iterator[Any]:
    """Yield the Keras layer ``layer`` and every layer that it contains, at any depth."""
    visited, pending = set(), [layer]
    while pending:
        if id(layer := pending.pop()) not in visited:
            visited.add(id(layer))
            yield layer
            for value in vars(layer).values():
                items = value if isinstance(value, list | tuple) else [value]
                pending += [item for item in items if hasattr(type(item), "count_params")]


def find_custom_classes(layer: Any) -> dict[str, type]:
    """Return the non-Keras layer classes in ``layer``, an instance or a class, by name."""
    classes = [layer] if isinstance(layer, type) else map(type, iterate_sublayers(layer))
    return {cls.__name__: cls for cls in classes if not cls.__module__.startswith("keras.")}


def _get_layer_config(layer: Any) -> dict[str, Any]:
    return {key: value for key, value in layer.get_config().items() if key not in ("name", "dtype")}
