"""The report page of a layer search."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from evolution.core.budget import Direction
from evolution.core.errors import format_parameter
from evolution.html_report.components import (
    BarCell,
    ConfusionMatrix,
    NetworkDiagram,
    Page,
    Section,
    SummaryMetric,
    Table,
    format_status,
)
from evolution.html_report.trial_sections import TrialSections
from evolution.layer_search.result import Result
from evolution.layer_search.storage import SearchStorage
from evolution.layer_search.summary import get_warnings
from evolution.monitoring.formatting import format_duration, format_number
from evolution.storage.run_directory import RunDirectory

_MODE = "Layer search"
_MAX_MATRIX_CLASSES = 20


def build_search_page(run: RunDirectory) -> Page:
    """Return the page for the layer search in ``run``, which can be in progress."""
    store = SearchStorage(run)
    result = Result(store) if store.state.best_model else None
    if not (ended_trials := result.trials if result else store.load_trials()):
        return Page(_MODE, "No trial has ended yet.", [], [])
    trials = TrialSections(
        ended_trials, store.problem["metric"], Direction(store.problem["direction"])
    )
    failed = f", {len(trials.failed):,} failed" if trials.failed else ""
    trial_metric = SummaryMetric(
        "Trials", f"{len(ended_trials):,}", f"in {format_duration(store.state.seconds)}{failed}"
    )
    if result is None:
        return Page(
            _MODE,
            "No trial has succeeded.",
            [trial_metric],
            [trials.build_failure_section(), _build_config_section(store)],
        )
    best, confusion = result.best, result.confusion
    final_point = result.seconds, result.validation_score
    sections = [
        trials.build_score_section(final_point if result.validation_score != best.score else None),
        trials.build_pareto_section(best.number),
        trials.build_lineage_section(best.number),
        trials.build_mutation_section(),
        Section(
            "Best network",
            f"The network of trial {best.number}.",
            [NetworkDiagram.from_plan(best.plan)],
        ),
        None
        if confusion is None
        else _build_class_section(result.classes or [], confusion.tolist()),
        trials.build_failure_section(),
        _build_config_section(store),
    ]
    return Page(
        _MODE,
        format_status(result.stop_reason),
        [*_build_summary_metrics(result), trial_metric],
        [*filter(None, sections)],
        [*get_warnings(result)],
    )


def _build_test_metric(result: Result) -> SummaryMetric:
    """Return the test score of ``result`` with its qualifiers, or the reason that it has none."""
    label = f"Test {result.metric}"
    if result.test_score is None:
        if result.from_model and result.stop_reason not in (None, "interrupted"):
            reason = f"needs {format_parameter('test_data')} that your model was not trained on"
            return SummaryMetric(label, "not measured", reason)
        return SummaryMetric(label, "not yet", "measured once the run is complete")
    notes = [f"on {result.test_rows:,} test samples", *result.qualifiers]
    if result.test_interval:
        notes.append(f"95%: {' to '.join(map(format_number, result.test_interval))}")
    if result.trivial_score is not None and math.isfinite(result.trivial_score):
        notes.append(f"constant baseline: {format_number(result.trivial_score)}")
    return SummaryMetric(label, format_number(result.test_score), "\n".join(notes))


def _build_summary_metrics(result: Result) -> Iterator[SummaryMetric]:
    """Yield the test, cross-validation and validation scores and the size of the final model."""
    yield _build_test_metric(result)
    if folds := result.fold_scores:
        fold_range = (
            f"{len(folds)} folds, from {format_number(min(folds))} to {format_number(max(folds))}"
        )
        yield SummaryMetric("Cross-validated", format_number(statistics.fmean(folds)), fold_range)
    yield SummaryMetric(
        f"Validation {result.metric}",
        format_number(result.validation_score),
        "used for model selection",
    )
    best = result.best
    yield SummaryMetric("Parameters", f"{best.param_count:,}", f"{best.flops:,} FLOPs per sample")


def _build_config_section(store: SearchStorage) -> Section:
    """Tabulate the task, input, metric and seed of the run in ``store``."""
    config, contract = store.problem, store.contract
    kind, shape = config["kind"], " x ".join(map(str, contract.input_shape))
    fields = {
        "Task": config["task"],
        "Input": f"a table, encoded as {shape} numbers"
        if contract.table
        else f"{kind} of shape {shape}",
        "Columns": ", ".join(contract.columns or ()),
        "Target": ", ".join(contract.target_names),
        "Metric": f"{config['metric']}, to {config['direction']}",
        "Seed": str(config["seed"]),
    }
    return Section("Configuration", "", [Table.from_mapping(fields)])


def _build_class_section(classes: Sequence[Any], confusion: Sequence[Sequence[int]]) -> Section:
    """Tabulate recall and precision. ``confusion`` is indexed by true, then by predicted class."""
    labels, counts = list(map(str, classes)), np.array(confusion)
    correct, support, predicted = counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)
    errors = counts - np.diag(correct)
    recalls = np.where(support, correct / np.maximum(support, 1), np.inf)
    rows: list[list[str | BarCell]] = [
        [
            labels[i],
            f"{support[i]:,}",
            _build_ratio_cell(correct[i], support[i]),
            _build_ratio_cell(correct[i], predicted[i]),
            f"{labels[errors[i].argmax()]} ({errors[i].max():,})" if errors[i].any() else "",
        ]
        for i in np.argsort(recalls, kind="stable")
    ]
    table = Table(["Class", "Samples", "Recall", "Precision", "Most confused with"], rows, (0, 4))
    has_matrix = len(labels) <= _MAX_MATRIX_CLASSES
    return Section(
        "Classes",
        f"The final model on the {counts.sum():,} test samples, with the lowest recall first.",
        [table, ConfusionMatrix(labels, confusion)] if has_matrix else [table],
    )


def _build_ratio_cell(count: int, total: int) -> BarCell | str:
    """Return ``count / total`` as a percentage bar, or an empty cell if ``total`` is 0."""
    return BarCell(count / total, f"{count / total:.1%}") if total else ""
