"""The memory layout of genomes. Reproduction and the forward pass use the same arrays.

A neuron has a permanent *id* and, within one genome, a *slot* (an index). Inputs come first, then
outputs; for both, slot and id are equal. Hidden neurons follow in order of id. Inputs have no
record, so the record of slot ``s`` is ``neurons[s - inputs]``.

A link's innovation number encodes the ids that it joins, so equal links have equal numbers without
a global registry. Links are sorted by it, which makes a neuron's incoming links contiguous. A
*delayed* link carries its source's value from the previous step. The other links form a directed
acyclic graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evolution.neat.kernels.jit import helper, inline, kernel, make_jitable

Records = NDArray[Any]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

NEURON = np.dtype(
    [
        ("bias", "<f8"),
        ("id", "<i4"),
        ("activation", "<i2"),
        ("aggregation", "<i2"),
        # The rest is derived by `rebuild_topology`.
        ("first", "<i4"),  # The links into this neuron are links[first:last].
        ("last", "<i4"),
        ("order", "<i4"),  # The k-th in topological order is neurons[neurons[k]["order"]].
        ("mark", "<i4"),  # Scratch space for graph traversals.
    ],
    align=True,
)
LINK = np.dtype(
    [
        ("weight", "<f8"),
        ("innovation", "<i8"),
        ("source", "<i4"),  # Slots, derived by `rebuild_topology`.
        ("target", "<i4"),
    ],
    align=True,
)
MAX_ID = 2**31 - 1
NEURONS, LINKS = 0, 1
_UNVISITED, _DONE = -1, -2  # Any other mark is the index of the link being visited.


class Genomes(NamedTuple):
    """Concatenated genomes. Genome ``i`` spans ``starts[i]`` to ``starts[i + 1]``."""

    inputs: int
    outputs: int
    neurons: Records
    links: Records
    starts: Ints  # (size + 1, 2), by NEURONS and LINKS

    @classmethod
    def from_genes(cls, inputs: int, outputs: int, neurons: Records, links: Records) -> Self:
        """Wrap the ``neurons`` and ``links`` of a single genome, without copying."""
        return cls(inputs, outputs, neurons, links, np.array([[0, 0], [len(neurons), len(links)]]))

    @classmethod
    def from_singles(cls, singles: Sequence[Genomes]) -> Self:
        """Concatenate ``singles``, which each hold one genome with equal inputs and outputs."""
        return cls(
            *singles[0][:2],
            np.concatenate([single.neurons for single in singles], dtype=NEURON),
            np.concatenate([single.links for single in singles], dtype=LINK),
            np.cumsum([(0, 0), *(single.starts[1] for single in singles)], axis=0),
        )

    @property
    def recurrent(self) -> bool:
        """Whether any link is delayed."""
        return bool((self.links["innovation"] & 1).any())

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    def get_genes(self, index: int) -> tuple[Records, Records]:
        """Return views of the neurons and links of the genome at ``index``."""
        (neuron, link), (neuron_end, link_end) = self.starts[index : index + 2].tolist()
        return self.neurons[neuron:neuron_end], self.links[link:link_end]

    def allocate_children(
        self, members: Ints, extra_neurons: int = 0, extra_links: int = 0
    ) -> Genomes:
        """Allocate uninitialized arrays for ``members``, each with capacity for extra genes."""
        neurons, links = _count_genes(self.starts, members)
        return Genomes(
            self.inputs,
            self.outputs,
            np.empty(neurons + extra_neurons * len(members), NEURON),
            np.empty(links + extra_links * len(members), LINK),
            np.zeros((len(members) + 1, 2), np.int64),
        )

    def take(self, members: Ints) -> Genomes:
        """Return a copy of the genomes at the indices ``members``."""
        taken = self.allocate_children(members)
        _copy_members(self, members, taken)
        return taken

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_genomes, tuple(self)


def _unpickle_genomes(
    inputs: int, outputs: int, neurons: Records, links: Records, starts: Ints
) -> Genomes:
    """Restore the canonical dtype objects. Numba would compare copies at every call."""
    return Genomes(inputs, outputs, neurons.view(NEURON), links.view(LINK), starts)


class GenomeBuffer(NamedTuple):
    """A genome being edited: the first ``used`` neurons and links of preallocated arrays."""

    inputs: int
    outputs: int
    neurons: Records
    links: Records
    used: Ints  # (2,), by NEURONS and LINKS


@make_jitable
def encode_innovation(source: int, target: int, delayed: bool) -> int:
    """Return the innovation number of the link from id ``source`` to id ``target``."""
    return target << 32 | source << 1 | (1 if delayed else 0)


@make_jitable
def decode_innovation(innovation: int) -> tuple[int, int, bool]:
    """Return the source id, the target id and the delayed flag of ``innovation``."""
    return (innovation & 0xFFFFFFFF) >> 1, innovation >> 32, innovation & 1 == 1


@inline
def get_genes(genomes: Genomes, index: int) -> tuple[Records, Records]:
    starts = genomes.starts
    return (
        genomes.neurons[starts[index, NEURONS] : starts[index + 1, NEURONS]],
        genomes.links[starts[index, LINKS] : starts[index + 1, LINKS]],
    )


@helper
def count_member_genes(starts: Ints, index: int) -> int:
    """Return the number of neurons and links of the genome at ``index``."""
    ends = starts[index + 1, NEURONS] + starts[index + 1, LINKS]
    return int(ends - starts[index, NEURONS] - starts[index, LINKS])


@helper
def find_slot(buffer: GenomeBuffer, neuron_id: int) -> int:
    """Return the slot of the neuron with id ``neuron_id``, or -1."""
    if neuron_id < buffer.inputs + buffer.outputs:
        return neuron_id
    low, high = buffer.outputs, buffer.used[NEURONS]
    while low < high:
        middle = (low + high) >> 1
        if buffer.neurons[middle]["id"] == neuron_id:
            return int(buffer.inputs + middle)
        if buffer.neurons[middle]["id"] < neuron_id:
            low = middle + 1
        else:
            high = middle
    return -1


@kernel
def rebuild_topology(buffer: GenomeBuffer) -> bool:
    """Recompute the derived fields. Returns ``False`` if undelayed links form a cycle."""
    link = 0
    for position in range(buffer.used[NEURONS]):
        neuron = buffer.neurons[position]
        neuron["first"], neuron["mark"] = link, _UNVISITED
        while link < buffer.used[LINKS]:
            source, target, _ = decode_innovation(buffer.links[link]["innovation"])
            if target != neuron["id"]:
                break
            buffer.links[link]["source"] = find_slot(buffer, source)
            buffer.links[link]["target"] = buffer.inputs + position
            link += 1
        neuron["last"] = link
    return _order_neurons(buffer)


@helper
def _order_neurons(buffer: GenomeBuffer) -> bool:
    """Sort the neurons topologically by depth-first search, or return ``False`` on a cycle.

    The search's stack grows downward from the end of the ``order`` field.
    """
    neurons, links, count = buffer.neurons, buffer.links, buffer.used[NEURONS]
    done, top, root = 0, count, 0
    while done < count:
        if top == count:
            while neurons[root]["mark"] == _DONE:
                root += 1
            top -= 1
            neurons[top]["order"] = root
        position = neurons[top]["order"]
        neuron, source = neurons[position], -1
        link = max(neuron["first"], neuron["mark"])
        while link < neuron["last"]:
            source = links[link]["source"] - buffer.inputs
            if source >= 0 and neurons[source]["mark"] != _DONE and not is_delayed(links[link]):
                break
            link += 1
        neuron["mark"] = link
        if link == neuron["last"]:
            neuron["mark"], neurons[done]["order"] = _DONE, position
            done, top = done + 1, top + 1
        elif neurons[source]["mark"] != _UNVISITED:
            return False
        else:
            top -= 1
            neurons[top]["order"] = source
    return True


@helper
def is_delayed(link: Any) -> bool:
    return decode_innovation(link["innovation"])[2]


@helper
def copy_to_buffer(genomes: Genomes, index: int, buffer: GenomeBuffer) -> None:
    """Copy the genome at ``index`` into ``buffer``."""
    neurons, links = get_genes(genomes, index)
    for position in range(len(neurons)):
        buffer.neurons[position] = neurons[position]
    for position in range(len(links)):
        buffer.links[position] = links[position]
    buffer.used[NEURONS], buffer.used[LINKS] = len(neurons), len(links)


@inline
def open_buffer(genomes: Genomes, index: int) -> GenomeBuffer:
    """Return the unused tail of ``genomes`` as the buffer of genome ``index``.

    ``close_buffer`` must follow.
    """
    starts = genomes.starts
    neurons = genomes.neurons[starts[index, NEURONS] :]
    links = genomes.links[starts[index, LINKS] :]
    return GenomeBuffer(genomes.inputs, genomes.outputs, neurons, links, starts[index + 1])


@helper
def close_buffer(starts: Ints, index: int) -> None:
    """Convert the gene counts of the buffer at ``index`` to offsets in ``starts``."""
    starts[index + 1, NEURONS] += starts[index, NEURONS]
    starts[index + 1, LINKS] += starts[index, LINKS]


@kernel
def _copy_members(genomes: Genomes, members: Ints, taken: Genomes) -> None:
    for index in range(len(members)):
        copy_to_buffer(genomes, members[index], open_buffer(taken, index))
        close_buffer(taken.starts, index)


@kernel
def _count_genes(starts: Ints, members: Ints) -> tuple[int, int]:
    neurons = links = 0
    for member in members:
        neurons += starts[member + 1, NEURONS] - starts[member, NEURONS]
        links += starts[member + 1, LINKS] - starts[member, LINKS]
    return neurons, links
