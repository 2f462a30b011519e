"""Creates the first generation."""

import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from evolution.core.errors import GraphError
from evolution.core.validation import check_choice, check_int
from evolution.neat.champion import Champion
from evolution.neat.genes import (
    Neuron,
    check_genomes,
    check_size,
    copy_with_links,
    create_offspring,
    pack_genome,
)
from evolution.neat.genome import Genome
from evolution.neat.hyper.genome import HyperGenome
from evolution.neat.kernels.genes import Genomes, encode_innovation
from evolution.neat.kernels.random import RngState
from evolution.neat.kernels.reproduction import COPY, randomize_genes
from evolution.neat.settings import Settings

Start = Literal["full", "sparse"] | Sequence[int] | Genome | HyperGenome | Champion[Any]

MAX_GENES = 2**27


def check_start(start: Start) -> str | list[int] | Genome:
    """Normalize ``start`` to ``"full"``, ``"sparse"``, a list of layer widths or a ``Genome``."""
    value: object = start.genome if isinstance(start, Champion) else start
    if isinstance(value, HyperGenome):
        return value.cppn
    if isinstance(value, Genome):
        return value
    if isinstance(value, str | os.PathLike) and str(value).endswith(".json"):
        raise TypeError(f"To start from a file, give start=neat.Genome.load({str(value)!r}).")
    if isinstance(value, str):
        check_choice("start", value, ("full", "sparse"))
        return value
    if isinstance(value, Sequence):
        return [check_int("A layer width in start", width, low=1) for width in value]
    raise TypeError(f'start must be "full", "sparse", layer widths or a Genome, got {start!r}.')


def create_first_generation(
    inputs: int,
    outputs: int,
    size: int,
    start: str | list[int] | Genome,
    settings: Settings,
    rng: RngState,
) -> Genomes:
    """Return ``size`` random genomes with the topology ``start``, or mutants of that genome."""
    if isinstance(start, Genome):
        _check_start_genome(start, inputs, outputs, settings)
        _check_gene_count(start.flat, size)
        parents = np.zeros((size, 2), np.int64)
        parents[0, 1] = COPY
        return create_offspring(start.flat, parents, settings, rng)
    if start == "sparse":
        genomes = _create_sparse_genomes(inputs, outputs, size, rng)
    else:
        widths = [] if isinstance(start, str) else start
        genomes = _repeat_genome(
            _create_layered_genome(inputs, outputs, widths, settings.recurrent), size
        )
    randomize_genes(genomes, settings.packed, rng)
    return genomes


def _create_sparse_genomes(inputs: int, outputs: int, size: int, rng: RngState) -> Genomes:
    """Return genomes with one random input-output link (FS-NEAT, Whiteson et al. 2005)."""
    genomes = _repeat_genome(Genome(inputs, outputs, links=[(0, inputs)]).flat, size)
    endpoints: Any = np.random.default_rng(rng).integers([inputs, outputs], size=(size, 2))
    genomes.links["innovation"] = encode_innovation(
        endpoints[:, 0], inputs + endpoints[:, 1], False
    )
    return check_genomes(genomes)


def _repeat_genome(genome: Genomes, size: int) -> Genomes:
    _check_gene_count(genome, size)
    return genome.take(np.zeros(size, np.int64))


def _create_layered_genome(
    inputs: int, outputs: int, widths: list[int], recurrent: bool
) -> Genomes:
    """Return a fully connected genome with hidden layers of ``widths``.

    If ``recurrent``, each link from an input also has a delayed duplicate.
    """
    sizes = [inputs, *widths, outputs]
    check_size(sum(sizes[1:]), sum(a * b for a, b in pairwise(sizes)))
    endpoints = np.cumsum([inputs + outputs, *widths]).tolist()
    hidden = [range(*pair) for pair in pairwise(endpoints)]
    layers = [range(inputs), *hidden, range(inputs, inputs + outputs)]
    pairs: Any = [np.meshgrid(before, after, sparse=True) for before, after in pairwise(layers)]
    links = [encode_innovation(sources, targets, False) for sources, targets in pairs]
    if recurrent:
        links.append(encode_innovation(pairs[0][0], pairs[0][1], True))
    unlinked = pack_genome(
        inputs, outputs, [Neuron(neuron_id) for layer in hidden for neuron_id in layer], []
    )
    return copy_with_links(unlinked, np.concatenate(links, axis=None), 1.0)


def _check_gene_count(genome: Genomes, size: int) -> None:
    genes = size * (len(genome.neurons) + len(genome.links))
    if genes > MAX_GENES:
        raise ValueError(
            f"A population starts with at most {MAX_GENES} genes, and this one needs {genes}. "
            "Choose a smaller size or start."
        )


def _check_start_genome(genome: Genome, inputs: int, outputs: int, settings: Settings) -> None:
    if (genome.inputs, genome.outputs) != (inputs, outputs):
        raise ValueError(f"start must have {inputs} inputs and {outputs} outputs, got {genome}.")
    if genome.recurrent and not settings.recurrent:
        raise GraphError("start has delayed links, which need recurrent=True.")
