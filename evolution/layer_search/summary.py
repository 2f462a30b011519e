"""The summary of a search result, as text and as HTML for a notebook."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Protocol

from evolution.core.budget import Direction, StopReason
from evolution.core.errors import format_parameter
from evolution.evolve.trial import Trial, TrialKind
from evolution.layer_search.halving import get_family
from evolution.monitoring.formatting import (
    format_count,
    format_duration,
    format_fields,
    format_number,
)
from evolution.storage.run_directory import MODEL_FILE_NAME

_MIN_NETWORK_COUNT = 8
_SMALL_TEST_SIZE = 100


class Result(Protocol):
    """The attributes of ``evolution.Result`` that its summary shows."""

    trials: list[Trial]
    best: Trial
    metric: str
    direction: Direction
    validation_score: float
    test_score: float | None
    test_interval: tuple[float, float] | None
    test_rows: int | None
    qualifiers: tuple[str, ...]
    trivial_score: float | None
    fold_scores: list[float] | None
    stop_reason: StopReason | None
    seconds: float
    directory: Path | None
    from_model: bool


_ALIGN_LEFT = ' style="text-align: left"'


def format_summary(result: Result) -> str:
    """Return the summary of ``result`` as aligned lines."""
    return "\n".join([format_fields(get_summary_fields(result)), *get_warnings(result)])


def get_summary_fields(result: Result) -> dict[str, str]:
    """Return the lines of the summary of ``result``, by label."""
    best = result.best
    fields = {
        "Search": _describe_search(result),
        **_describe_families(result),
        "Best": f"trial {best.number}, {best.param_count:,} parameters, {best.flops:,} FLOPs",
        f"Validation {result.metric}": format_number(result.validation_score),
        f"Test {result.metric}": _describe_test_score(result),
    }
    baseline = result.trivial_score
    if baseline is not None and math.isfinite(baseline) and result.test_score is not None:
        fields["Trivial baseline"] = f"{format_number(baseline)} (a constant prediction)"
    if scores := result.fold_scores:
        fields["Cross-validated"] = (
            f"{format_number(statistics.fmean(scores))} (the mean of {len(scores)} more searches, "
            f"from {format_number(min(scores))} to {format_number(max(scores))})"
        )
    if result.directory:
        fields["Model"] = str(result.directory / MODEL_FILE_NAME)
    return fields


def get_warnings(result: Result) -> Iterator[str]:
    """Yield a sentence for each limitation of ``result`` that its scores do not show."""
    network_count = _count_networks(trial for trial in result.trials if trial.score is not None)
    only_retrained = result.stop_reason == "trials" and len(result.trials) == 1
    has_few_networks = network_count < _MIN_NETWORK_COUNT and not only_retrained
    if result.stop_reason in ("interrupted", "callback"):
        yield "The search was cut short." + (" Run it again to resume." if result.directory else "")
    elif result.stop_reason in ("time", "trials", "failures") and has_few_networks:
        yield (
            "Too few trials to call this a search: it trained only "
            f"{format_count(network_count, 'network')}. A larger budget would try more."
        )
    if result.from_model:
        yield "A score on samples that your model was trained on is optimistically biased."
    baseline, interval = result.trivial_score, result.test_interval
    if interval and baseline is not None and math.isfinite(baseline):
        sign = result.direction.sign
        if min(sign * bound for bound in interval) <= sign * baseline:
            yield "The test set does not show that the model beats the trivial baseline."
    if result.test_rows and result.test_rows < _SMALL_TEST_SIZE and not result.fold_scores:
        yield "So small a test set says little. Cross-validation (folds) tests on every sample."


def _count_networks(trials: Iterable[Trial]) -> int:
    return len({trial.plan.fingerprint for trial in trials})


def _describe_search(result: Result) -> str:
    text = format_count(len(result.trials), "trial")
    if (network_count := _count_networks(result.trials)) < len(result.trials):
        text += f" ({format_count(network_count, 'distinct network')})"
    if failed_count := sum(trial.score is None for trial in result.trials):
        text += f", {failed_count} failed"
    duration = format_duration(result.seconds)
    return f"{text}, in {duration} (stop reason: {result.stop_reason or 'none yet'})"


def _describe_families(result: Result) -> dict[str, str]:
    """Return the families that a selection compared, and the best one's lead over the first."""
    kinds = TrialKind.INITIAL, TrialKind.PROMOTION
    if not any(trial.kind in (TrialKind.PROMOTION, TrialKind.RESIZE) for trial in result.trials):
        return {}
    scores = defaultdict(list)  # Of each family, by round.
    for trial in result.trials:
        if trial.kind in kinds and trial.score is not None:
            scores[get_family(trial)].append(trial.score)
    winner, first = get_family(result.best), next(iter(scores))
    text = winner
    if winner != first and winner in scores:
        *_, (winner_score, first_score) = zip(scores[winner], scores[first], strict=False)
        text += (
            f": {format_number(winner_score)} against {format_number(first_score)} for {first}, "
            "in the last round with both"
        )
    return {"Families tried": ", ".join(scores), "Selected family": text}


def _describe_test_score(result: Result) -> str:
    if result.test_score is None:
        if result.from_model and result.stop_reason not in (None, "interrupted"):
            option = format_parameter("test_data")
            return f"not measured: it needs {option} that your model was not trained on"
        return "not measured yet"
    interval = "too few rows or groups for an interval"
    if result.test_interval:
        interval = "95% interval " + " to ".join(map(format_number, result.test_interval))
    details = interval, format_count(result.test_rows or 0, "row"), *result.qualifiers
    return f"{format_number(result.test_score)} ({'; '.join(details)})"


def format_result_html(
    fields: Mapping[str, str], warnings: Iterable[str], best: Trial, front: Sequence[Trial]
) -> str:
    """Return ``fields`` and ``warnings`` as HTML, with ``best`` and ``front`` collapsed."""
    summary = "".join(
        f"<tr><th{_ALIGN_LEFT}>{_escape_value(name)}</th><td{_ALIGN_LEFT}>{_escape_value(value)}</td></tr>"
        for name, value in fields.items()
    )
    trials = _format_row("th", ["Trial", "Parameters", "FLOPs", "Validation score"]) + "".join(
        _format_row("td", [str(t.number), f"{t.param_count:,}", f"{t.flops:,}", f"{t.score:.4g}"])
        for t in front
    )
    notes = "".join(f"<p>{_escape_value(warning)}</p>" for warning in warnings)
    # The classes keep Jupyter from reading dollar signs as mathematics.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><table>{summary}</table>{notes}'
        f"<details><summary>The network</summary><pre>{_escape_value(best.plan)}</pre></details>"
        f"<details><summary>The best at each size</summary><table>{trials}</table></details></div>"
    )


def _format_row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_escape_value(cell)}</{tag}>' for cell in cells)}</tr>"


def _escape_value(value: object) -> str:
    return escape(str(value))
