"""Search spaces and random genomes that several test modules share."""

from random import Random

import evolution as ev
from evolution import layers as L

WIDTH = ev.IntRange(2, 8, step=2)
KERNEL = ev.Choice(3, 1, 2)

FUNCTION_PRESERVING = [
    L.Conv(WIDTH, KERNEL),
    L.Conv(kernel_size=KERNEL, normalize=False, activation=ev.Choice("tanh", "sigmoid")),
    L.Conv(4, strides=ev.Choice(1, 2), padding=ev.Choice("same", "valid")),
    L.PointwiseConv(WIDTH),
    L.SeparableConv(WIDTH),
    L.DepthwiseConv(KERNEL),
    L.Dense(WIDTH),
    L.MaxPool(),
    L.AveragePool(3, strides=1, padding="same"),
    L.BatchNormalization(),
    L.Activation("silu"),
    L.Dropout(ev.FloatRange(0, 0.5)),
    L.Identity(),
]
"""Primitives for which widening and adding branches are function-preserving."""


def create_hierarchy(primitives=FUNCTION_PRESERVING):
    """Return a three-level space of ``primitives``, with both merge modes, sharing and choices."""
    motif = ev.MutableEdge(primitives, max_vertices=4, name="motif")
    concatenated = ev.MutableEdge(primitives, max_vertices=3, merge="concatenate", name="joined")
    cell = ev.Shared(
        ev.MutableEdge([motif, concatenated, L.Identity()], max_vertices=3, name="cell")
    )
    down = ev.OneOf({"max": L.MaxPool(), "average": L.AveragePool()}, name="down")
    summary = ev.OneOf([L.Flatten(), L.GlobalMaxPool()], name="ending")
    residual = ev.FixedEdge.parallel(L.Conv(4), concatenated)
    tail = ev.MutableEdge(
        [L.Dense(WIDTH), L.Dense(4, normalize=True), L.Identity()], max_vertices=3
    )
    return ev.FixedEdge.chain(L.Conv(WIDTH), cell, down, residual, cell, summary, tail)


def apply_mutations(genome, seed, count, shape=None):
    """Apply ``count`` mutations to ``genome``, skipping those that do not lower for ``shape``."""
    rng = Random(seed)
    for _ in range(count):
        child, _ = ev.mutate(genome, rng)
        if shape is None or is_lowerable(child, shape):
            genome = child
    return genome


def is_lowerable(genome, shape):
    try:
        ev.lower(genome, shape)
    except ev.ShapeError:
        return False
    return True
