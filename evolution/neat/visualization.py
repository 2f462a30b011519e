"""Plots genomes and novelty archives."""

import io
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Arc, Circle, FancyArrowPatch

from evolution.core.validation import check_choice
from evolution.neat.genes import GenomeGraph
from evolution.neat.kernels.genes import Floats
from evolution.storage.atomic_io import replace_file
from evolution.storage.run_directory import PathLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ROLES = {"input": "#b7e1c0", "hidden": "#e4e4e4", "output": "#ffd98a"}
POSITIVE, NEGATIVE = "#2166ac", "#d6452f"

Point = tuple[float, float]

_RADIUS, _COLUMN = 0.3, 1.9  # In units of the distance between two rows.
_INCHES_PER_UNIT, _MAX_INCHES = 0.8, 24.0
_MAX_POINTS = 5000
_CURVATURES = np.array([0, 1, -1, 2, -2, 3, -3, 4, -4, 5, -5]) * 0.07


def save_plot(genome: GenomeGraph, path: PathLike, names: Sequence[str] = ()) -> None:
    """Write a plot of ``genome`` to ``path``, as PNG or SVG according to its suffix."""
    image_format = Path(path).suffix.lower()
    check_choice("The suffix of path", image_format, (".png", ".svg"))
    replace_file(path, render_genome(genome, image_format[1:], names))


def render_genome(genome: GenomeGraph, image_format: str, names: Sequence[str] = ()) -> bytes:
    """Return a ``"png"`` or ``"svg"`` plot of ``genome``. ``names`` labels inputs and outputs."""
    positions = _compute_layout(genome)
    right, top = (max(position[axis] for position in positions.values()) for axis in (0, 1))
    width, height = max(right + 2, 6), 2 * top + 2.6
    inches = min(_INCHES_PER_UNIT, _MAX_INCHES / max(width, height))
    zoom = inches / _INCHES_PER_UNIT
    figure = Figure(figsize=(width * inches, height * inches))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=((right - width) / 2, (right + width) / 2), ylim=(-top - 1.6, top + 1))
    axes.set_axis_off()
    _draw_links(axes, genome, positions, zoom)
    _draw_neurons(axes, genome, positions, zoom, names)
    _draw_legend(axes, genome.recurrent, zoom)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=110)
    return buffer.getvalue()


def render_archive(behaviors: Floats) -> bytes:
    """Return a PNG scatter plot of the first two dimensions of ``behaviors``.

    One-dimensional behaviors are plotted against their index in the archive.
    """
    arrivals = np.arange(0, len(behaviors), 1 + len(behaviors) // _MAX_POINTS)
    columns = {f"behaviour[{n}]": column[arrivals] for n, column in enumerate(behaviors.T[:2])}
    (x_label, x), (y_label, y), *_ = (columns | {"arrival": arrivals}).items()
    figure, buffer = Figure(figsize=(5, 4), layout="constrained"), io.BytesIO()
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    figure.colorbar(axes.scatter(x, y, c=arrivals, s=8), label="order of arrival")
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _compute_layout(genome: GenomeGraph) -> dict[int, Point]:
    """Return each neuron's position: one column per depth, with the outputs last."""
    depths, sources = genome.depths, defaultdict(list)
    for link in genome.links:
        sources[link.target].append(link.source)
    columns = defaultdict(list)
    for neuron in [*range(genome.inputs), *genome.hidden]:
        columns[depths[neuron]].append(neuron)
    outputs = list(range(genome.inputs, genome.inputs + genome.outputs))
    layers = [*(columns[depth] for depth in sorted(columns)), outputs]
    max_layer_size = max(map(len, layers))
    spacing = max(_COLUMN, 0.6 * max_layer_size / len(layers))
    positions: dict[int, Point] = {}
    for column, layer in enumerate(layers):
        shift = 0.0
        if 0 < column < len(layers) - 1:
            layer.sort(
                key=lambda n: -fmean([positions[s][1] for s in sources[n] if s in positions] or [0])
            )
            shift = 0.55 * (-1) ** column  # Staggered, so that long links do not cross neurons.
        for row, neuron in enumerate(layer):
            positions[neuron] = column * spacing, (len(layer) - 1) / 2 - row + shift
    middle = (max(y for _, y in positions.values()) + min(y for _, y in positions.values())) / 2
    return {neuron: (x, y - middle) for neuron, (x, y) in positions.items()}


def _draw_links(
    axes: "Axes", genome: GenomeGraph, positions: dict[int, Point], zoom: float
) -> None:
    max_weight = max((abs(link.weight) for link in genome.links), default=0.0) or 1.0
    gap = _RADIUS * _INCHES_PER_UNIT * 72 * zoom
    centers = np.array([complex(*position) for position in positions.values()])
    used_curvatures: dict[tuple[int, int], float] = {}
    for link in genome.links:
        start, end = positions[link.source], positions[link.target]
        style: dict[str, Any] = {
            "color": NEGATIVE if link.weight < 0 else POSITIVE,
            "linewidth": zoom * (0.5 + 3.5 * abs(link.weight) / max_weight),
            "linestyle": "--" if link.delayed else "-",
            "alpha": 0.8,
        }
        if link.source == link.target:
            axes.add_artist(Arc((start[0], start[1] + 1.2 * _RADIUS), 0.4, 0.45, **style))
            continue
        # A delayed link must not overlap its undelayed duplicate or a reverse link.
        available = _CURVATURES[3:] if link.delayed else _CURVATURES
        available = available[abs(available - used_curvatures.get(link[:2], np.inf)) > 0.1]
        curvature = used_curvatures[link[:2]] = _find_clear_curvature(
            complex(*start), complex(*end), centers, available
        )
        arrow = FancyArrowPatch(
            start,
            end,
            arrowstyle="-|>",
            connectionstyle=f"arc3,rad={curvature}",
            mutation_scale=10 * zoom,
            shrinkA=gap,
            shrinkB=gap,
            **style,
        )
        axes.add_artist(arrow)


def _find_clear_curvature(start: complex, end: complex, centers: Any, curvatures: Any) -> float:
    """Return the first of ``curvatures`` whose arc avoids ``centers``, or else the best one."""
    others, t = centers[(centers != start) & (centers != end)], np.linspace(0, 1, 40)
    clearances = []
    for curvature in curvatures:
        control = (start + end) / 2 - 1j * curvature * (end - start)
        curve = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
        clearances.append(np.abs(curve[:, None] - others).min(initial=np.inf))
        if clearances[-1] > 1.25 * _RADIUS:
            break
    return float(curvatures[np.argmax(clearances)])


def _draw_neurons(
    axes: "Axes",
    genome: GenomeGraph,
    positions: dict[int, Point],
    zoom: float,
    names: Sequence[str],
) -> None:
    names = names or [
        *(f"in {number}" for number in range(genome.inputs)),
        *(f"out {number}" for number in range(genome.outputs)),
    ]
    labels = {number: ("input", names[number]) for number in range(genome.inputs)}
    for position, neuron in enumerate(genome.neurons):
        name = neuron.activation.replace("_", "\n")
        if neuron.aggregation != "sum":
            name += f"\n({neuron.aggregation})"
        if position < genome.outputs:
            labels[neuron.id] = "output", f"{names[neuron.id]}\n{name}"
        else:
            labels[neuron.id] = "hidden", name
        x, y = positions[neuron.id]
        background = {"fc": "white", "ec": "none", "pad": 0.5}
        text = f"id {neuron.id}"
        axes.text(
            x, y - 1.15 * _RADIUS, text, ha="center", va="top", size=6 * zoom, bbox=background
        )
    for number, (role, label) in labels.items():
        axes.add_artist(Circle(positions[number], _RADIUS, fc=ROLES[role], ec="#444", zorder=2))
        axes.text(*positions[number], label, ha="center", va="center", fontsize=7 * zoom, zorder=3)


def _draw_legend(axes: "Axes", recurrent: bool, zoom: float) -> None:
    handles = [
        Line2D([], [], ls="", marker="o", ms=9 * zoom, mfc=color, mec="#444", label=role)
        for role, color in ROLES.items()
    ]
    handles.append(Line2D([], [], color=POSITIVE, label="positive"))
    handles.append(Line2D([], [], color=NEGATIVE, label="negative"))
    if recurrent:
        handles.append(Line2D([], [], color="#444", ls="--", label="delayed"))
    spacing: dict[str, Any] = {"columnspacing": 1, "handletextpad": 0.4, "handlelength": 1.6}
    axes.legend(
        handles=handles, loc="lower center", ncols=6, frameon=False, fontsize=7 * zoom, **spacing
    )
