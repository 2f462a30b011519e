"""Immutable genomes, and the callable networks that they encode."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import index as to_index
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from evolution.core.errors import GraphError
from evolution.core.random import choose_seed
from evolution.core.validation import check_float, check_int
from evolution.neat.activations import NAMES, check_activation
from evolution.neat.genes import (
    GenomeGraph,
    Link,
    Neuron,
    check_counts,
    check_link,
    check_size,
    copy_with_links,
    create_offspring,
    pack_genome,
)
from evolution.neat.kernels import edit, forward, speciation
from evolution.neat.kernels.forward import CACHE_LINE_FLOATS, CompiledNetwork, CompiledPopulation
from evolution.neat.kernels.genes import MAX_ID, NEURONS, Floats, GenomeBuffer, Genomes, Records
from evolution.neat.kernels.random import create_rng
from evolution.neat.serialization import JsonFile
from evolution.neat.settings import Settings, apply_context_defaults, resolve_settings
from evolution.storage.run_directory import PathLike

if TYPE_CHECKING:
    import keras
_BLOCK_FLOATS = 2**16  # A block fits in the CPU cache.
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = (
    64,
    1024,
)  # Smaller blocks are dominated by link reads.


class Genome(GenomeGraph, JsonFile):
    """An immutable graph of neurons and links. Every edit returns a new genome.

    Inputs have the ids from 0, outputs the following ids, and hidden neurons any higher ids.

    Args:
        inputs: The number of inputs.
        outputs: The number of outputs.
        neurons: ``Neuron`` objects or tuples. An omitted output is a sigmoid with bias 0.
        links: ``Link`` objects or tuples.

    Raises:
        GraphError: A link is a duplicate, refers to an unknown id, or closes an undelayed cycle.

    Example:
        >>> genome = Genome(2, 1, links=[(0, 2, 1.5)]).split_link(0, 2, activation="relu")
        >>> genome.hidden, genome.depth
        ((3,), 2)
    """

    _KIND = "genome"

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        neurons: Iterable[Neuron | tuple[Any, ...]] = (),
        links: Iterable[Link | tuple[Any, ...]] = (),
    ) -> None:
        genes = [Neuron(*neuron) for neuron in neurons], [Link(*link) for link in links]
        self.flat = pack_genome(*check_counts(inputs, outputs), *genes)

    @classmethod
    def from_arrays(cls, genomes: Genomes, index: int = 0) -> Self:
        """Copy the member at ``index`` of ``genomes``, without validation."""
        genome, (neurons, links) = cls.__new__(cls), genomes.get_genes(index)
        genome.flat = Genomes.from_genes(
            genomes.inputs, genomes.outputs, neurons.copy(), links.copy()
        )
        return genome

    def network(self) -> Network:
        """Build the callable network.

        Returns:
            A ``Network`` whose recurrent state is zero.
        """
        return Network(self)

    def add_link(
        self, source: int, target: int, weight: float = 1.0, *, delayed: bool = False
    ) -> Genome:
        """Add a link.

        Args:
            source: The id of an input or a neuron.
            target: The id of an output or hidden neuron.
            weight: The link's weight.
            delayed: Whether it carries the previous step's value. Such a link may close a cycle.

        Returns:
            The new genome.

        Raises:
            GraphError: The link exists, refers to an unknown id, or closes an undelayed cycle.
        """
        innovation, weight = check_link(Link(source, target, weight, delayed))
        return Genome.from_arrays(copy_with_links(self.flat, [innovation], weight))

    def split_link(
        self, source: int, target: int, *, delayed: bool = False, activation: str = "sigmoid"
    ) -> Genome:
        """Replace a link with a new neuron, with weight 1 in and the old weight out.

        Args:
            source: The link's source id.
            target: The link's target id.
            delayed: Whether the link is delayed.
            activation: The new neuron's activation.

        Returns:
            The new genome. The new neuron's id is its ``hidden[-1]``.

        Raises:
            GraphError: The link does not exist.
        """
        code = check_activation("activation", activation)
        position = self._find_link(source, target, delayed)
        new_id = check_int("The new neuron's id", self.neurons[-1].id + 1, high=MAX_ID)
        return self._apply_edit(edit.split_link, position, new_id, code, extra_counts=(1, 1))

    def prune_link(self, source: int, target: int, *, delayed: bool = False) -> Genome:
        """Remove a link, and each hidden neuron that it disconnects.

        A neuron is disconnected if it loses its path from the inputs, or has no path to an output.

        Args:
            source: The link's source id.
            target: The link's target id.
            delayed: Whether the link is delayed.

        Returns:
            The new genome.

        Raises:
            GraphError: The link does not exist.
        """
        return self._apply_edit(edit.prune_link, self._find_link(source, target, delayed))

    def remove_neuron(self, neuron: int) -> Genome:
        """Remove a hidden neuron, and replace each path through it with a link.

        Args:
            neuron: The neuron's id.

        Returns:
            The new genome. Each new link's weight is the product of the path's two weights.

        Raises:
            GraphError: ``neuron`` is not a hidden neuron.
        """
        if neuron not in self.hidden:
            raise GraphError(f"The genome has no hidden neuron {neuron!r}.")
        position, links = self.outputs + self.hidden.index(neuron), self.flat.links
        into, out = (np.sum(links[end] == self.inputs + position) for end in ("target", "source"))
        return self._apply_edit(edit.remove_neuron, position, extra_counts=(0, into * out))

    def change_weight(
        self, source: int, target: int, weight: float, *, delayed: bool = False
    ) -> Genome:
        """Set the weight of a link.

        Args:
            source: The link's source id.
            target: The link's target id.
            weight: The new weight.
            delayed: Whether the link is delayed.

        Returns:
            The new genome.

        Raises:
            GraphError: The link does not exist.
        """
        position, changed = self._find_link(source, target, delayed), Genome.from_arrays(self.flat)
        changed.flat.links["weight"][position] = check_float("weight", weight)
        return changed

    def change_bias(self, neuron: int, bias: float) -> Genome:
        """Set the bias of a neuron.

        Args:
            neuron: The id of an output or hidden neuron.
            bias: The new bias.

        Returns:
            The new genome.

        Raises:
            GraphError: The neuron does not exist.
        """
        return self._replace_neuron_field(neuron, "bias", check_float("bias", bias))

    def change_activation(self, neuron: int, activation: str) -> Genome:
        """Set the activation of a neuron.

        Args:
            neuron: The id of an output or hidden neuron.
            activation: The name of the new activation.

        Returns:
            The new genome.

        Raises:
            GraphError: The neuron does not exist.
            ValueError: ``activation`` is unknown.
        """
        return self._replace_neuron_field(
            neuron, "activation", check_activation("activation", activation)
        )

    def mutate(self, settings: Settings | None = None, *, seed: int | None = None) -> Genome:
        """Apply random mutations.

        Args:
            settings: The mutation rates. Unless it names activations, this genome's are used.
            seed: The random seed, or ``None`` for a random one.

        Returns:
            The mutated genome.
        """
        settings = apply_context_defaults(
            resolve_settings(settings, {}), ancestor=self.activation_names
        )
        return _create_child(self.flat, 0, settings, seed)

    def crossover(
        self, other: Genome, settings: Settings | None = None, *, seed: int | None = None
    ) -> Genome:
        """Recombine this genome with another.

        Args:
            other: A genome with the same inputs and outputs.
            settings: The crossover settings. Its mutation rates are ignored.
            seed: The random seed, or ``None`` for a random one.

        Returns:
            A genome with this one's structure, and values from both where innovation numbers match.

        Raises:
            ValueError: ``other`` has different inputs or outputs.
        """
        pair = Genomes.from_singles(get_compatible_arrays([self, other]))
        return _create_child(pair, 1, resolve_settings(settings, {}).with_only_mutations(), seed)

    def distance(self, other: Genome, settings: Settings | None = None) -> float:
        """Compute the compatibility distance, which speciation uses.

        Args:
            other: A genome with the same inputs and outputs.
            settings: Supplies ``structure_distance`` and ``weight_distance``.

        Returns:
            The weighted sum of the unmatched link count and the mean weight difference.

        Raises:
            ValueError: ``other`` has different inputs or outputs.
        """
        arrays, other_arrays = get_compatible_arrays([self, other])
        return speciation.compute_distance(
            arrays.links, other_arrays.links, resolve_settings(settings, {}).packed
        )

    def draw(self, path: PathLike) -> None:
        """Save a plot of the graph.

        Args:
            path: A ``.png`` or ``.svg`` file.

        Raises:
            ValueError: ``path`` has another suffix.
        """
        from evolution.neat.visualization import save_plot

        save_plot(self, path)

    def to_keras(self, dtype: str = "float64") -> "keras.Model":
        """Convert the genome to a trainable Keras model of built-in layers.

        Args:
            dtype: ``"float64"`` or ``"float32"``. The latter suits devices and exporters, but steep
                activations amplify its rounding errors.

        Returns:
            A model that computes the same outputs.

        Raises:
            GraphError: The genome is recurrent, has an aggregation other than ``sum``, or has a
                custom activation without a Keras implementation.
        """
        from evolution.neat.keras_export import build_genome_model

        return build_genome_model(self, dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Genome) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return (
            f"Genome(inputs={self.inputs}, outputs={self.outputs}, "
            f"hidden={len(self.hidden)}, links={len(self.flat.links)})"
        )

    @cached_property
    def _value(self) -> tuple[Any, ...]:
        innovations, weights = self.flat.links["innovation"], self.flat.links["weight"] + 0.0
        return self.inputs, self.outputs, self.neurons, innovations.tobytes(), weights.tobytes()

    def _serialize_fields(self) -> dict[str, Any]:
        return {
            "inputs": self.inputs,
            "outputs": self.outputs,
            "neurons": [neuron._asdict() for neuron in self.neurons],
            "links": [link._asdict() for link in self.links],
        }

    @classmethod
    def _deserialize_fields(cls, fields: Any) -> Self:
        neurons = [Neuron(**neuron) for neuron in fields["neurons"]]
        links = [Link(**link) for link in fields["links"]]
        return cls(fields["inputs"], fields["outputs"], neurons=neurons, links=links)

    def _replace_neuron_field(self, neuron: int, field: str, value: float) -> Genome:
        ids, changed = self.flat.neurons["id"].tolist(), Genome.from_arrays(self.flat)
        if neuron not in ids:
            raise GraphError(f"The genome has no output or hidden neuron {neuron!r}.")
        changed.flat.neurons[field][ids.index(neuron)] = value
        return changed

    def _find_link(self, source: int, target: int, delayed: bool) -> int:
        """Return the index of a link, or raise ``GraphError`` if it does not exist."""
        innovation, _ = check_link(Link(source, target, delayed=delayed))
        innovations = self.flat.links["innovation"]
        if innovation in innovations:
            return int(innovations.searchsorted(innovation))
        kind, has_counterpart = "delayed link" if delayed else "link", innovation ^ 1 in innovations
        hint = f" It has one with delayed={not delayed}." if has_counterpart else ""
        raise GraphError(f"The genome has no {kind} from {source!r} to {target!r}.{hint}")

    def _apply_edit(
        self, kernel: Any, *arguments: int, extra_counts: tuple[int, int] = (0, 0)
    ) -> Genome:
        """Return a copy edited by ``kernel``, which may add ``extra_counts`` neurons and links."""
        inputs, outputs, neurons, links, (_, used) = self.flat
        capacity = (used + extra_counts).tolist()
        check_size(*capacity)
        neurons, links = np.resize(neurons, capacity[0]), np.resize(links, capacity[1])
        kernel(buffer := GenomeBuffer(inputs, outputs, neurons, links, used.copy()), *arguments)
        return Genome.from_arrays(
            Genomes(inputs, outputs, neurons, links, np.vstack([(0, 0), buffer.used]))
        )


class Network:
    """A genome as a callable function. ``genome.network()`` is equivalent.

    Args:
        genome: The genome to run.

    Raises:
        TypeError: ``genome`` is not a ``Genome``.

    Example:
        >>> Network(Genome(1, 1, neurons=[(1, "linear")], links=[(0, 1, 2.0)]))([3.0])
        array([6.])
    """

    __slots__ = ("_links", "_memory", "_neurons", "_outputs", "_row_shape")

    def __init__(self, genome: Genome) -> None:
        inputs, outputs, neurons, links, _ = get_compatible_arrays([genome])[0]
        self._bind_arrays(
            inputs, outputs, neurons, links, np.zeros((2 * (inputs + len(neurons)), 1))
        )

    def _bind_arrays(
        self, inputs: int, outputs: int, neurons: Records, links: Records, memory: Floats
    ) -> Self:
        self._row_shape, self._outputs = (inputs,), outputs
        self._neurons, self._links, self._memory = neurons, links, memory
        return self

    @property
    def inputs(self) -> int:
        """The number of inputs."""
        return self._row_shape[0]

    @property
    def outputs(self) -> int:
        """The number of outputs."""
        return self._outputs

    @property
    def output_activations(self) -> tuple[str, ...]:
        """The name of each output neuron's activation."""
        codes = self._neurons["activation"][: self._outputs].tolist()
        return tuple(NAMES[code] for code in codes)

    def __call__(self, x: ArrayLike) -> Floats:
        """Compute the outputs.

        A recurrent network takes one step per row, and keeps its state until ``reset``.

        Args:
            x: One sample of shape (inputs,), or a batch of shape (rows, inputs).

        Returns:
            An array of shape (outputs,) or (rows, outputs).

        Raises:
            ValueError: ``x`` has another shape.
        """
        x = np.array(x, np.float64)
        if x.shape == self._row_shape:
            out = np.empty(self._outputs)
            forward.step_network(self._neurons, self._links, self._memory, x, out)
            return out
        if x.ndim != 2 or x.shape[1] != self.inputs:
            raise ValueError(
                f"x must have the shape ({self.inputs},) or (rows, {self.inputs}), got {x.shape}."
            )
        genomes = self._flat
        networks = Networks.from_arrays(genomes, genomes.recurrent)
        networks.wirings = CompiledPopulation(genomes, self._memory)
        outputs: Floats = networks(x)[0]
        return outputs

    def reset(self) -> None:
        """Set the recurrent state to zero."""
        self._memory.fill(0.0)

    @property
    def wiring(self) -> CompiledNetwork:
        """The argument of ``neat.activate`` and ``neat.reset`` in numba code."""
        return CompiledNetwork(self.inputs, self.outputs, self._neurons, self._links, self._memory)

    @property
    def genome(self) -> Genome:
        """A copy of the genome that this network runs."""
        return Genome.from_arrays(self._flat)

    @property
    def _flat(self) -> Genomes:
        return Genomes.from_genes(self.inputs, self.outputs, self._neurons, self._links)


class Networks:
    """A sequence of networks that are evaluated together.

    ``networks[i]`` is a ``Network`` that shares its recurrent state with ``step``.

    Args:
        genomes: One or more genomes with equal inputs and outputs.

    Raises:
        ValueError: ``genomes`` is empty, or its members differ in inputs or outputs.
    """

    def __init__(self, genomes: Iterable[Genome]) -> None:
        self.genomes = Genomes.from_singles(get_compatible_arrays(genomes))
        self.recurrent = self.genomes.recurrent

    @classmethod
    def from_arrays(cls, genomes: Genomes, recurrent: bool) -> Self:
        """Wrap the arrays ``genomes`` of a population, without validation or copying."""
        networks = cls.__new__(cls)
        networks.genomes, networks.recurrent = genomes, recurrent
        return networks

    @property
    def inputs(self) -> int:
        """The number of inputs of each network."""
        return self.genomes.inputs

    @property
    def outputs(self) -> int:
        """The number of outputs of each network."""
        return self.genomes.outputs

    @cached_property
    def wirings(self) -> CompiledPopulation:
        """The argument of ``neat.member`` and ``neat.activate_member`` in numba code."""
        slots = len(self) * self.inputs + self.genomes.starts[-1, NEURONS]
        return CompiledPopulation(self.genomes, np.zeros((2 * slots, 1)))

    def __len__(self) -> int:
        return self.genomes.size

    def __getitem__(self, index: int) -> Network:
        if not -len(self) <= to_index(index) < len(self):
            raise IndexError(f"There is no network {index} among {len(self)}.")
        index %= len(self)
        return next(self._iterate_range(index, index + 1))

    def __iter__(self) -> Iterator[Network]:
        return self._iterate_range(0, len(self))

    def __call__(self, x: ArrayLike) -> Floats:
        """Run every network on the same samples. Recurrent networks take one step per row.

        Args:
            x: An array of shape (rows, inputs).

        Returns:
            An array of shape (size, rows, outputs).

        Raises:
            ValueError: ``x`` has another shape.
        """
        x = _to_contiguous(x, np.float64)
        if x.ndim != 2 or x.shape[1] != self.inputs:
            raise ValueError(f"x must have the shape (rows, {self.inputs}), got {x.shape}.")
        out = np.empty((len(self), len(x), self.outputs))
        if self.recurrent:
            forward.run_sequence(self.wirings, x, out)
        elif len(x):
            slots = self.inputs + forward.count_max_neurons(self.genomes.starts)
            forward.run_table(self.genomes, x, _allocate_block(slots, len(x)), out)
        return out

    def step(self, seen: ArrayLike, alive: ArrayLike | None = None) -> Floats:
        """Advance each network by one step on its own observation.

        Args:
            seen: The observations, of shape (size, inputs).
            alive: A boolean mask of shape (size,). Where it is false, the network does not run.

        Returns:
            An array of shape (size, outputs), with zeros for networks that did not run.

        Raises:
            ValueError: ``seen`` or ``alive`` has another shape, or ``alive`` is not boolean.
        """
        size, seen = len(self), _to_contiguous(seen, np.float64)
        if seen.shape != (size, self.inputs):
            raise ValueError(f"seen must have the shape {(size, self.inputs)}, got {seen.shape}.")
        alive = np.ones(size, bool) if alive is None else _to_contiguous(alive, None)
        if alive.shape != (size,) or alive.dtype != bool:
            raise ValueError(
                f"alive must be booleans of the shape {(size,)}, got {alive.dtype} {alive.shape}."
            )
        out = np.zeros((size, self.outputs))
        forward.step_population(self.wirings, seen, alive, out)
        return out

    def reset(self) -> None:
        """Set every network's recurrent state to zero."""
        self.wirings.memory.fill(0.0)

    def _iterate_range(self, first: int, last: int) -> Iterator[Network]:
        inputs, outputs, neurons, links, starts = self.genomes
        memory = self.wirings.memory
        (neuron, link), *ends = starts[first : last + 1].tolist()
        start = 2 * (first * inputs + neuron)
        for neuron_end, link_end in ends:
            end = start + 2 * (inputs + neuron_end - neuron)
            yield Network.__new__(Network)._bind_arrays(
                inputs, outputs, neurons[neuron:neuron_end], links[link:link_end], memory[start:end]
            )
            neuron, link, start = neuron_end, link_end, end


def _allocate_block(slots: int, rows: int) -> Floats:
    """Allocate scratch space for ``slots`` values on a block of rows, cache-line aligned."""
    width = (
        -(
            -min(rows, _MAX_BLOCK_ROWS, max(_MIN_BLOCK_ROWS, _BLOCK_FLOATS // slots))
            // CACHE_LINE_FLOATS
        )
        * CACHE_LINE_FLOATS
    )
    capacity = np.zeros(slots * width + CACHE_LINE_FLOATS)
    start = -(capacity.ctypes.data // capacity.itemsize) % CACHE_LINE_FLOATS
    return capacity[start : start + slots * width].reshape(slots, width)


def _to_contiguous(values: ArrayLike, dtype: type | None) -> Records:
    """Return ``values`` as a writable C-contiguous array. Other layouts would recompile."""
    array: Records = np.asarray(values, dtype)
    return array if array.flags.carray else array.copy()


def get_compatible_arrays(genomes: Iterable[Genome]) -> list[Genomes]:
    """Return the arrays of ``genomes``, after checking that their inputs and outputs match."""
    if not (genomes := list(genomes)):
        raise ValueError("There must be at least one genome.")
    for genome in genomes:
        if not isinstance(genome, Genome):
            raise TypeError(f"A neat.Genome is needed, got {genome!r:.80}.")
        if genome.flat[:2] != genomes[0].flat[:2]:
            raise ValueError(f"{genomes[0]} and {genome} differ in their inputs or outputs.")
    return [genome.flat for genome in genomes]


def _create_child(genomes: Genomes, mate: int, settings: Settings, seed: int | None) -> Genome:
    rng = create_rng(choose_seed(seed))
    return Genome.from_arrays(create_offspring(genomes, np.array([[0, mate]]), settings, rng))
