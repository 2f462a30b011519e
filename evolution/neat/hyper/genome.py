"""A CPPN together with the substrate whose weights it generates."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import ArrayLike

from evolution.neat.genome import Genome, Network, Networks
from evolution.neat.hyper.decoding import Weights, decode_genomes, query_weights
from evolution.neat.hyper.substrate import Substrate, check_substrate
from evolution.neat.serialization import JsonFile
from evolution.storage.run_directory import PathLike

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class HyperGenome(JsonFile):
    """The genome of HyperNEAT. It runs, saves, plots and exports like a ``Genome``.

    Args:
        cppn: A feed-forward genome with the inputs and outputs in ``substrate.cppn_shape``.
        substrate: The layers whose weights ``cppn`` generates.

    Raises:
        ValueError: ``cppn`` is recurrent, or does not match ``substrate``.
    """

    _KIND = "hyper_genome"

    cppn: Genome
    substrate: Substrate

    def __post_init__(self) -> None:
        inputs, outputs = check_substrate(self.substrate).cppn_shape
        if not isinstance(self.cppn, Genome):
            raise TypeError(f"cppn must be a neat.Genome, got {self.cppn!r}.")
        if (self.cppn.inputs, self.cppn.outputs) != (inputs, outputs) or self.cppn.recurrent:
            raise ValueError(
                f"{self.substrate}, with dimensions={self.substrate.dimensions}, needs a "
                f"feed-forward CPPN with inputs={inputs} and outputs={outputs}, got {self.cppn}."
            )

    def network(self) -> Network:
        """Build the callable network.

        Returns:
            The substrate with the weights that the CPPN generates.
        """
        return Networks.from_arrays(
            decode_genomes(self.cppn.flat, self.substrate), recurrent=False
        )[0]

    def weights(self) -> list[Weights]:
        """Query the CPPN for the substrate's weights.

        Returns:
            For each layer, ``links`` of shape (targets, sources) and ``biases`` of shape
            (targets,).
        """
        layers = query_weights(self.cppn.flat, self.substrate)
        return [Weights(links[0], biases[0]) for links, biases in layers]

    def resampled(self, *positions: ArrayLike) -> HyperGenome:
        """Apply the same CPPN to other neuron positions, such as a finer grid.

        Gains are rescaled as in ``Substrate.resampled``. ``HyperGenome(cppn, substrate)`` rescales
        nothing.

        Args:
            *positions: The new positions of every layer, inputs first.

        Returns:
            The new genome.

        Raises:
            ValueError: The number of layers differs.
        """
        return HyperGenome(self.cppn, self.substrate.resampled(*positions))

    def to_keras(self, dtype: str = "float64") -> "keras.Model":
        """Convert the network to a trainable Keras model.

        Args:
            dtype: ``"float64"`` or ``"float32"``.

        Returns:
            A model with one ``Dense`` layer per substrate layer.
        """
        from evolution.neat.hyper.keras_export import build_substrate_model

        return build_substrate_model(self.substrate, self.weights(), dtype)

    def draw(self, path: PathLike) -> None:
        """Save a plot of the CPPN, with its inputs and outputs labeled.

        Args:
            path: A ``.png`` or ``.svg`` file.

        Raises:
            ValueError: ``path`` has another suffix.
        """
        from evolution.neat.visualization import save_plot

        save_plot(self.cppn, path, self.substrate.cppn_names)

    def _serialize_fields(self) -> dict[str, Any]:
        return {"cppn": self.cppn.to_dict(), "substrate": self.substrate.to_dict()}

    @classmethod
    def _deserialize_fields(cls, fields: Any) -> Self:
        return cls(Genome.from_dict(fields["cppn"]), Substrate.from_dict(fields["substrate"]))
