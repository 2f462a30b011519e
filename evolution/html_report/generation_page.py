"""The report page of a NEAT run or a weight evolution."""

import json
import math
from typing import Any

import numpy as np

from evolution.core.budget import Direction
from evolution.core.errors import FormatError
from evolution.generational.result import RunSummary
from evolution.html_report.chart import Chart, Series, build_chart
from evolution.html_report.components import (
    Page,
    Section,
    SummaryMetric,
    SvgImage,
    Table,
    format_status,
)
from evolution.monitoring.formatting import format_count, format_duration, format_number
from evolution.storage.checkpoint import LATEST_CHECKPOINT, Checkpoint
from evolution.storage.run_directory import Arrays, RunDirectory

_MODES = {"neat": "NEAT", "weights": "Weight evolution"}
_LAYER_SETTINGS = "units", "filters", "kernel_size", "pool_size", "activation"

# Each entry has a section's title and note, and the history columns to plot with their labels.
_CURVES = [
    ("Size", "Means over the population.", {"links": "Links", "hidden": "Hidden neurons"}),
    ("Species", "", {"species": "Species"}),
    ("Novelty", "", {"novelty": "Mean novelty", "archive": "Behaviors in the archive"}),
    ("Accuracy", "On the validation set.", {"accuracy": "Accuracy"}),
    ("Step size", "The standard deviation of the search distribution.", {"sigma": "Sigma"}),
]


def build_generation_page(run: RunDirectory) -> Page:
    """Return the page for the latest checkpoint of ``run``."""
    config = run.get_value("problem")
    mode = _MODES.get(config["mode"], config["mode"])
    if not (run.path / LATEST_CHECKPOINT).exists():
        return Page(mode, "No generation has ended yet.", [], [])
    checkpoint = Checkpoint.from_file(run.path / LATEST_CHECKPOINT)
    totals, values = RunSummary.from_checkpoint(checkpoint), checkpoint.values
    history = {
        name: np.column_stack([np.arange(len(column)) + 1, column])
        for name, column in totals.history.items()
    }
    metric = config.get("metric", "score")
    note = "used for model selection, so optimistic" if "data" in config else ""
    metrics = [
        SummaryMetric(f"Best {metric}", format_number(totals.history["best"][-1]), note),
        SummaryMetric(
            "Generations", f"{totals.generations:,}", f"in {format_duration(totals.seconds)}"
        ),
    ]
    sections = [
        _build_score_section(history, metric, Direction(config["direction"])),
        _build_champion_section(run)
        if config["mode"] == "neat"
        else _build_model_section(config.pop("model")),
        *(
            Section(
                title, note, [_build_curve(label, history[name]) for name, label in labels.items()]
            )
            for title, note, labels in _CURVES
            if labels.keys() <= history.keys()
        ),
        Section(
            "Settings", "", [Table.from_mapping(_flatten_settings(values.get("problem", config)))]
        ),
    ]
    return Page(
        mode, format_status(values["run"]["stop_reason"]), metrics, [*filter(None, sections)]
    )


def _build_score_section(history: Arrays, metric: str, direction: Direction) -> Section:
    """Plot the best and the mean ``metric`` in ``history`` by generation."""
    series = [
        Series("the generation's mean", "line", "faint", history["mean"]),
        Series("best so far", "steps", "main", history["best"]),
    ]
    note = f"{'Higher' if direction.sign > 0 else 'Lower'} is better."
    return Section("Score over time", note, [build_chart("generation", metric, series)])


def _build_curve(label: str, points: Any) -> Chart:
    """Plot ``points`` by generation, with ``label`` on the y axis."""
    return build_chart("generation", label, [Series("", "line", "main", points)])


def _build_champion_section(run: RunDirectory) -> Section | None:
    """Draw the best genome of the NEAT ``run``, or return None if it has none yet."""
    from evolution import neat  # Loads numba.
    from evolution.neat.evolver import BEST_FILE, MAX_PLOTTED_LINKS
    from evolution.neat.visualization import render_genome

    if not (file := run.path / BEST_FILE).exists():
        return None
    try:
        hyper = neat.HyperGenome.load(file) if run.get_value("problem").get("substrate") else None
        genome = hyper.cppn if hyper else neat.Genome.load(file)
    except FormatError as error:  # For example, a custom activation is not registered.
        return Section("Best network", str(error))
    note = (
        f"{'Its CPPN' if hyper else 'It'} has {format_count(len(genome.hidden), 'hidden neuron')} "
        f"and {format_count(len(genome.links), 'link')}."
    )
    if len(genome.links) > MAX_PLOTTED_LINKS:
        return Section("Best network", f"{note} That is too many to draw.")
    svg = render_genome(genome, "svg", hyper.substrate.cppn_names if hyper else ())
    return Section("Best network", note, [SvgImage("The best network", svg)])


def _build_model_section(model: dict[str, Any]) -> Section:
    """List the layers in ``model``, the stored description of a Keras model."""
    rows = [
        [name, ", ".join(f"{key} {config[key]}" for key in _LAYER_SETTINGS if key in config)]
        for name, config in model["layers"].items()
    ]
    weight_count = sum(map(math.prod, model["shapes"]))
    note = f"Evolution set its {format_count(weight_count, 'trainable weight')}."
    return Section("The network", note, [Table(["Layer", "Settings"], rows, (0, 1))])


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Format ``settings`` as strings, expanding one level of nested dicts to dotted names."""
    flattened: dict[str, str] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and not prefix:
            flattened |= _flatten_settings(value, f"{name}.")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            flattened[prefix + name] = text if len(text) <= 300 else f"{text:.300}…"
    return flattened
