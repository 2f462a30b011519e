"""A substrate: layers of neurons with positions, whose weights a CPPN generates."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import Any, Self

from numpy.typing import ArrayLike

from evolution.core.validation import check_choice, check_float, check_int
from evolution.neat.activations import check_activation
from evolution.neat.genes import check_counts
from evolution.neat.hyper.positions import check_coordinates, check_positions
from evolution.neat.kernels.genes import Floats
from evolution.neat.serialization import JsonFile

FEATURES = ("source", "target", "offset", "distance")
MAX_LAYERS = 100
MAX_LINKS = 2**25


@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """A layer of a substrate, fully connected to the previous layer.

    Args:
        positions: An array of shape (neurons, dimensions), as from ``line`` or ``grid``.
        activation: The name of the neurons' activation.
        bias: Whether the neurons have biases.
        gain: A factor on the incoming weights. Lower it if many inputs saturate a neuron.

    Raises:
        ValueError: ``positions`` has another shape, or ``activation`` is unknown.
    """

    positions: Floats
    activation: str = "sigmoid"
    _: KW_ONLY
    bias: bool = True
    gain: float = 1.0

    def __post_init__(self) -> None:
        check_activation("activation", self.activation)
        check_choice("bias", self.bias, (True, False))
        positions, gain = check_positions(self.positions), check_float("gain", self.gain)
        vars(self).update(positions=positions, bias=bool(self.bias), gain=gain)

    def __len__(self) -> int:
        return len(self.positions)

    def __repr__(self) -> str:
        return f"Layer({len(self)} x {self.activation}, bias={self.bias}, gain={self.gain:g})"


class Substrate(JsonFile):
    """The fixed feed-forward architecture of HyperNEAT.

    Its CPPN has one output for each layer's weights, followed by one for its biases if it has any.

    Args:
        inputs: The positions of the inputs, of shape (neurons, dimensions).
        *layers: Each following layer, as a ``Layer`` or as positions.
        features: The CPPN's inputs, in order: the ``"source"`` and ``"target"`` positions, their
            ``"offset"`` (target minus source) and their ``"distance"``.
        threshold: A CPPN output within this distance of 0 means no link. Any other output is moved
            toward 0 by this amount.

    Raises:
        ValueError: The layers differ in dimensions, or exceed a size limit.

    Example:
        >>> from evolution.neat import line
        >>> Substrate(line(2), Layer(line(3), "tanh"), line(1))
        Substrate(2 -> 3 -> 1)
    """

    _KIND = "substrate"

    def __init__(
        self,
        inputs: ArrayLike,
        *layers: Layer | ArrayLike,
        features: Sequence[str] = FEATURES,
        threshold: float = 0.2,
    ) -> None:
        if isinstance(inputs, Layer):
            raise TypeError("Inputs have no activation or bias: give their positions alone.")
        if not layers:
            raise TypeError(
                "The number of layers after the inputs is 0. Give each as an argument of its own."
            )
        check_int("The number of layers after the inputs", len(layers), 1, MAX_LAYERS)
        self.layers = tuple(
            layer if isinstance(layer, Layer) else Layer(check_positions(layer)) for layer in layers
        )
        self.positions = (check_positions(inputs), *(layer.positions for layer in self.layers))
        self.features = _check_features(features)
        self.threshold = check_float("threshold", threshold, low=0)
        self.inputs, self.outputs = len(self.positions[0]), len(self.positions[-1])
        self.dimensions: int = self.positions[0].shape[1]
        self.links = sum(len(before) * len(after) for before, after in pairwise(self.positions))
        self._check_limits()

    @property
    def cppn_shape(self) -> tuple[int, int]:
        """The numbers of inputs and outputs of a CPPN for this substrate."""
        inputs = sum(1 if feature == "distance" else self.dimensions for feature in self.features)
        return inputs, sum(1 + layer.bias for layer in self.layers)

    @property
    def cppn_names(self) -> list[str]:
        """The labels of the CPPN's inputs, then of its outputs."""
        names = []
        for feature in self.features:
            axes = [f"{feature} {axis}" for axis in range(self.dimensions)]
            names += [feature] if feature == "distance" else axes
        for number, layer in enumerate(self.layers, 1):
            names.append(f"weights {number}")
            if layer.bias:
                names.append(f"biases {number}")
        return names

    def check_shape(self, inputs: int, outputs: int) -> None:
        """Raise ``ValueError`` unless ``inputs`` and ``outputs`` match the substrate."""
        if (inputs, outputs) != (self.inputs, self.outputs):
            raise ValueError(f"{self} does not have inputs={inputs} and outputs={outputs}.")

    def resampled(self, *positions: ArrayLike) -> Substrate:
        """Copy the substrate with other neuron positions, such as finer grids.

        Each gain is divided by the growth of the previous layer, which preserves a neuron's
        weighted sum for an upsampled input.

        Args:
            *positions: The new positions of every layer, inputs first.

        Returns:
            The new substrate.

        Raises:
            ValueError: The number of layers differs.
        """
        if len(positions) != len(self.positions):
            raise ValueError(
                f"{self} needs positions for {len(self.positions)} layers, the inputs' first, "
                f"got {len(positions)}."
            )
        new = [check_positions(layer) for layer in positions]
        layers = [
            replace(layer, positions=targets, gain=layer.gain * len(old) / len(sources))
            for layer, old, (sources, targets) in zip(
                self.layers, self.positions[:-1], pairwise(new), strict=True
            )
        ]
        return Substrate(new[0], *layers, features=self.features, threshold=self.threshold)

    def _serialize_fields(self) -> dict[str, Any]:
        layers = [
            {
                "positions": layer.positions.tolist(),
                "activation": layer.activation,
                "bias": layer.bias,
                "gain": layer.gain,
            }
            for layer in self.layers
        ]
        options = {"features": list(self.features), "threshold": self.threshold}
        return options | {"inputs": self.positions[0].tolist(), "layers": layers}

    @classmethod
    def _deserialize_fields(cls, fields: Any) -> Self:
        layers = (Layer(**layer) for layer in fields["layers"][: MAX_LAYERS + 1])
        options = {name: fields[name] for name in ("features", "threshold")}
        return cls(fields["inputs"], *layers, **options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Substrate) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.links, self.features, self.threshold))

    def __repr__(self) -> str:
        return f"Substrate({' -> '.join(str(len(layer)) for layer in self.positions)})"

    def _check_limits(self) -> None:
        dimensions = [layer.shape[1] for layer in self.positions]
        if len(set(dimensions)) > 1:
            raise ValueError(
                f"Every layer must have the same number of dimensions, got {dimensions}. "
                "The at= of line and grid adds more."
            )
        check_coordinates(sum(layer.size for layer in self.positions))
        check_counts(*self.cppn_shape)
        if self.links > MAX_LINKS:
            raise ValueError(
                f"A substrate holds at most {MAX_LINKS} links, and {self} needs {self.links}."
            )


def _check_features(features: Sequence[str]) -> tuple[str, ...]:
    names = [features] if isinstance(features, str) else features
    if not isinstance(names, tuple | list) or not names:
        raise TypeError(f"features must be one or more of {FEATURES}, got {features!r}.")
    for name in names:
        check_choice("A feature", name, FEATURES)
    return tuple(dict.fromkeys(names))


def check_substrate(substrate: object) -> Substrate:
    if not isinstance(substrate, Substrate):
        raise TypeError(f"substrate must be a neat.Substrate, got {substrate!r}.")
    return substrate
