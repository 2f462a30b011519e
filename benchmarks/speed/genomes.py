"""Times of the genome operations that a search runs before training."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from random import Random

import evolution as ev
from benchmarks.speed import Measurement, measure_seconds
from evolution import layers as L
from evolution.monitoring.plan_plot import plot_plan
from examples.cifar10 import CONSTRAINTS, SPACE

SHAPE = 32, 32, 3
_SAMPLE_COUNT = 20


def run_benchmarks(output_directory: Path) -> Iterator[Measurement]:
    study = ev.Study(SPACE, ev.AgingEvolution(), input_shape=SHAPE, constraints=CONSTRAINTS)
    child = measure_mean_seconds(partial(study.breeder.child, SPACE))
    yield Measurement("A new child within the constraints", "the CIFAR-10 example", child)
    for layer_count in 50, 500, 5000:
        genome, size = build_residual_graph(layer_count), f"{layer_count:,} layers"
        copy_baseline = "`copy.deepcopy`", measure_seconds(partial(copy.deepcopy, genome))
        yield Measurement(
            "Mutate", size, measure_mean_seconds(partial(ev.mutate, genome)), *copy_baseline
        )
        plan = ev.lower(genome, SHAPE)
        build_baseline = (
            ("Building it in Keras", measure_seconds(partial(ev.build, plan)))
            if layer_count <= 500
            else ()
        )
        yield Measurement(
            "Lower and fingerprint",
            size,
            measure_seconds(partial(compute_fingerprint, genome)),
            *build_baseline,
        )
    yield Measurement("Draw for TensorBoard", size, measure_seconds(partial(plot_plan, plan, "")))


def build_residual_graph(layer_count: int) -> ev.Edge:
    """Return a flat graph of ``layer_count`` layers, the worst case for a mutation's copying."""
    conv, block_count = L.Conv(kernel_size=ev.Choice(3, 1)), layer_count // 4
    links = [
        (vertex, vertex + 1, edge) for vertex in range(block_count) for edge in (conv, L.Identity())
    ]
    return ev.MutableEdge([conv, L.Identity()], start=links, max_vertices=2 * block_count)


def compute_fingerprint(genome: ev.Edge) -> str:
    return ev.lower(genome, SHAPE).fingerprint


def measure_mean_seconds(function) -> float:
    """Return the mean duration of ``function(rng)`` over distinct draws, which avoid caches."""
    rng = Random(0)
    return (
        measure_seconds(lambda: [function(rng) for _ in range(_SAMPLE_COUNT)], max_repeats=1)
        / _SAMPLE_COUNT
    )
