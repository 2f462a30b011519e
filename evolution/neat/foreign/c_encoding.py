"""Encodes a genome as an array of cl-neat's ``EncodedNeuron`` structs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from evolution.core.errors import GraphError
from evolution.neat.genome import Genome
from evolution.neat.kernels.activations import ACTIVATIONS
from evolution.neat.kernels.aggregations import SUM
from evolution.neat.kernels.genes import Records

_HIDDEN, _OUTPUT = 1, 2  # An input is 0.
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Encoding:
    """The parameters of a C library that are not stored in its structs."""

    inputs: int
    outputs: int
    max_neurons: int
    activation: str
    bias: str

    @property
    def max_hidden(self) -> int:
        """The hidden neuron limit. One element holds the bias, and cl-neat requires one unused."""
        return self.max_neurons - self.inputs - self.outputs - 2

    @cached_property
    def struct(self) -> np.dtype[np.void]:
        return np.dtype(
            [
                ("id", np.intc),
                ("type", np.intc),
                ("out_nodes", np.intc, (self.max_neurons,)),
                ("out_weights", np.float32, (self.max_neurons,)),
                ("out_count", np.intc),
            ]
        )

    def can_encode(self, genome: Genome) -> bool:
        return len(genome.hidden) <= self.max_hidden

    def encode_genome(self, genome: Genome) -> Records:
        """Return the structs of ``genome`` in topological order. Each ``id`` is an array index."""
        _, _, neurons, links, _ = genome.flat
        if error := self._find_encoding_error(genome, neurons, links):
            raise GraphError(f"{genome} cannot be sent to c_evalme: {error}.")
        inputs, first = self.inputs, self.bias == "first"
        count, neuron_indices = inputs + 1 + len(neurons), inputs + 1 + neurons["order"].argsort()
        array_indices = np.concatenate([np.arange(inputs) + first, neuron_indices])  # By slot.
        sources = np.append(array_indices[links["source"]], [0 if first else inputs] * len(neurons))
        targets = np.append(array_indices[links["target"]], neuron_indices)
        linked = np.zeros((count, count), bool)
        linked[sources, targets] = True
        link_counts = linked.cumsum(axis=1)
        entries = sources, link_counts[sources, targets] - 1

        structs = np.zeros(count, self.struct)
        structs["id"], structs["out_count"] = np.arange(count), link_counts[:, -1]
        structs["type"][neuron_indices] = _HIDDEN
        structs["type"][neuron_indices[: self.outputs]] = _OUTPUT
        structs["out_nodes"][entries] = targets
        structs["out_weights"][entries] = np.append(links["weight"], neurons["bias"])
        return structs

    def _find_encoding_error(self, genome: Genome, neurons: Records, links: Records) -> str | None:
        """Return the reason why the structs cannot represent ``genome``, or ``None``."""
        if (genome.inputs, genome.outputs) != (self.inputs, self.outputs):
            return f"the library has {self.inputs} inputs and {self.outputs} outputs"
        if not self.can_encode(genome):
            return f"it is too large for max_neurons={self.max_neurons}"
        functions = set(neurons[["activation", "aggregation"]].tolist())
        if functions != {(ACTIVATIONS.index(self.activation), SUM)}:
            return f"every neuron must be a {self.activation} of a sum. See fitness.arguments"
        if (links["innovation"] & 1).any():
            return "a link cannot be marked as delayed"
        if abs(np.append(links["weight"], neurons["bias"])).max() > _LARGEST_FLOAT:
            return "a weight is too large for a float"
        outputs = [position for position in neurons["order"].tolist() if position < self.outputs]
        if outputs != sorted(outputs):
            return "an output feeds one that comes before it"
        return None
