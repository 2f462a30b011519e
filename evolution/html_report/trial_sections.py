"""The report sections on the trials of a layer search: scores, lineage, mutations, failures."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence

from evolution.core.budget import Direction
from evolution.encoding.mutations import get_mutation_kind
from evolution.evolve.ranking import compute_pareto_front
from evolution.evolve.trial import Trial, TrialKind
from evolution.html_report.chart import Series, build_chart
from evolution.html_report.components import BarCell, ExpandableCell, Section, Table
from evolution.monitoring.formatting import format_count, format_number

_MAX_LINKS = 300
_MAX_CAUSES = 100
_MAX_LISTED_TRIALS = 5
_MAX_ERROR_LENGTH = 4000


class TrialSections:
    """Builds report sections from the finished ``trials``, scored by ``metric``."""

    def __init__(self, trials: Sequence[Trial], metric: str, direction: Direction) -> None:
        trials = sorted(trials, key=lambda trial: trial.ended)
        self.failed = [trial for trial in trials if trial.score is None]
        self.complete = {trial.number: trial for trial in trials if trial.score is not None}
        self._trials, self._direction, self._sign = trials, direction, direction.sign
        self._metric = f"Validation {metric}"
        self._best_so_far: list[Trial] = []
        for trial in self.complete.values():
            if not self._best_so_far or self._compute_gain(trial, self._best_so_far[-1]) > 0:
                self._best_so_far.append(trial)

    def build_score_section(self, final_point: tuple[float, float] | None) -> Section:
        """Plot scores over time. ``final_point`` is the time and score after final training."""
        best = [(trial.ended, _get_score(trial)) for trial in self._best_so_far]
        best.append((max(trial.ended for trial in self._trials), best[-1][1]))
        series = [
            Series(
                "a trial",
                "dots",
                "faint",
                [(trial.ended, _get_score(trial)) for trial in self.complete.values()],
            ),
            Series("best so far", "steps", "main", best),
            Series("after final training", "dots", "accent", [final_point] if final_point else []),
        ]
        return Section(
            "Score over time",
            f"{'Higher' if self._sign > 0 else 'Lower'} is better. These scores were used for "
            "model selection, so the best are optimistically biased.",
            [build_chart("time", self._metric, series, x_scale="clock", sign=self._sign)],
        )

    def build_pareto_section(self, best_number: int) -> Section:
        """Plot scores by parameter count, highlighting the Pareto front and ``best_number``."""
        trials = list(self.complete.values())
        front = compute_pareto_front(trials, self._direction)

        def get_points(subset: Sequence[Trial]) -> list[tuple[float, float]]:
            return [(trial.param_count, _get_score(trial)) for trial in subset]

        series = [
            Series("a trial", "dots", "faint", get_points(trials)),
            Series("Pareto front", "steps", "main", get_points(front)),
            Series("", "dots", "main", get_points(front)),
            Series("best trial", "dots", "accent", get_points([self.complete[best_number]])),
        ]
        table = Table(
            ["Trial", "Parameters", "FLOPs", self._metric],
            [
                [
                    str(trial.number),
                    f"{trial.param_count:,}",
                    f"{trial.flops:,}",
                    format_number(_get_score(trial)),
                ]
                for trial in reversed(front)
            ],
            text_columns=(),
        )
        return Section(
            "Size and score",
            "A trial is on the Pareto front if none with as few parameters scores better.",
            [
                build_chart("parameters", self._metric, series, x_scale="log", sign=self._sign),
                table,
            ],
        )

    def build_lineage_section(self, best_number: int) -> Section:
        """Plot parent-child links, and list the ancestors of the trial ``best_number``."""
        lineage = [self.complete[best_number]]
        while (parent := self._get_parent(lineage[-1])) and parent.number < lineage[-1].number:
            lineage.append(parent)
        trials = self.complete.values()
        pairs = [(parent, trial) for trial in trials if (parent := self._get_parent(trial))]
        links = [(trial.number, _get_score(trial)) for pair in pairs for trial in pair]
        points = [(trial.number, _get_score(trial)) for trial in reversed(lineage)]
        series = [
            Series("parent to child", "links", "faint", links if len(pairs) <= _MAX_LINKS else []),
            Series(
                "a trial", "dots", "faint", [(trial.number, _get_score(trial)) for trial in trials]
            ),
            Series("ancestors of the best trial", "line", "main", points),
            Series("", "dots", "main", points if len(points) <= _MAX_LINKS / 10 else []),
            Series("best trial", "dots", "accent", points[-1:]),
        ]
        table = Table(
            ["Trial", "Change from its parent", "Parameters", "Score"],
            [
                [
                    str(trial.number),
                    _describe_change(trial),
                    f"{trial.param_count:,}",
                    format_number(_get_score(trial)),
                ]
                for trial in lineage
            ],
            text_columns=(1,),
        )
        ancestors = format_count(len(lineage) - 1, "ancestor")
        return Section(
            "Lineage",
            f"The best trial, number {best_number}, has {ancestors}.",
            [build_chart("trial", self._metric, series, sign=self._sign), table],
        )

    def build_mutation_section(self) -> Section | None:
        """Tabulate the gains of each mutation type, or return None if no trial has a parent."""
        children: defaultdict[str, list[tuple[Trial, Trial]]] = defaultdict(list)
        for trial in self._trials:
            if parent := self._get_parent(trial):
                for mutation_type in _get_mutation_types(trial):
                    children[mutation_type].append((trial, parent))
        improving_numbers, rows = {trial.number for trial in self._best_so_far}, []
        for mutation_type, pairs in children.items():
            gains = [
                self._compute_gain(trial, parent)
                for trial, parent in pairs
                if trial.score is not None
            ]
            success_rate = sum(gain > 0 for gain in gains) / len(pairs)
            cells: list[str | BarCell] = [
                mutation_type,
                f"{len(pairs):,}",
                BarCell(success_rate, f"{success_rate:.0%}"),
                f"{statistics.median(gains) + 0:+.2g}" if gains else "",
                f"{sum(trial.number in improving_numbers for trial, _ in pairs):,}",
                f"{len(pairs) - len(gains):,}",
            ]
            rows.append(((-success_rate, -len(pairs), mutation_type), cells))
        columns = ["Mutation", "Tried", "Beat its parent", "Median gain", "New bests", "Failed"]
        note = "A gain is a change of score from the parent's, in the better direction."
        if any(trial.kind is TrialKind.CONTROL for trial in self._trials):
            note += " Every child also trains longer; control trials measure that effect alone."
        table = Table(columns, [cells for _, cells in sorted(rows)])
        return Section("Mutations", note, [table]) if rows else None

    def build_failure_section(self) -> Section:
        """Tabulate the failed trials, grouped by error message."""
        causes: defaultdict[str, list[Trial]] = defaultdict(list)
        for trial in self.failed:  # Errors that differ only in their numbers have one cause.
            causes[re.sub(r"\d+", "", _get_error_summary(trial))].append(trial)
        groups = sorted(causes.values(), key=len, reverse=True)[:_MAX_CAUSES]
        rows: list[list[str | ExpandableCell]] = [
            [
                f"{len(group):,}",
                ExpandableCell(
                    _get_error_summary(group[0]), f"{group[0].error!s:.{_MAX_ERROR_LENGTH}}"
                ),
                _format_trial_numbers(group),
            ]
            for group in groups
        ]
        if not rows:
            return Section("Failed trials", "None.")
        note = f"{len(self.failed):,} of {len(self._trials):,} failed, and were not ranked."
        if len(causes) > len(rows):
            note += f" These are the most common of {len(causes):,} causes."
        return Section("Failed trials", note, [Table(["Count", "Cause", "Trials"], rows, (1, 2))])

    def _get_parent(self, trial: Trial) -> Trial | None:
        """Return the parent of ``trial``, if it has one that is complete."""
        return None if trial.parent is None else self.complete.get(trial.parent)

    def _compute_gain(self, trial: Trial, other: Trial) -> float:
        """Return the score difference of ``trial`` from ``other``, positive if it is better."""
        return self._sign * (_get_score(trial) - _get_score(other))


def _get_mutation_types(trial: Trial) -> set[str]:
    """Return the types of the mutations of ``trial``, or its kind if that is not a mutation."""
    if trial.kind is TrialKind.MUTATION:
        return set(map(get_mutation_kind, trial.mutations))
    return {trial.kind.value}


def _describe_change(trial: Trial) -> str:
    """Return how ``trial`` differs from its parent, or that it has none."""
    if trial.kind is TrialKind.INITIAL:
        return "initial network"
    return "; ".join(trial.mutations) or trial.kind.value


def _get_score(trial: Trial) -> float:
    """Return the score of ``trial``, which must be complete."""
    assert trial.score is not None
    return trial.score


def _format_trial_numbers(trials: Sequence[Trial]) -> str:
    """List the numbers of the first ``trials``, with an ellipsis if there are more."""
    text = ", ".join(str(trial.number) for trial in trials[:_MAX_LISTED_TRIALS])
    return f"{text}, …" if len(trials) > _MAX_LISTED_TRIALS else text


def _get_error_summary(trial: Trial) -> str:
    """Return the first line of the error of ``trial``, truncated to 200 characters."""
    return str(trial.error).strip().partition("\n")[0][:200]
