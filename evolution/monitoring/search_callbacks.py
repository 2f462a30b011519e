"""The built-in callbacks of a layer search: the progress line, and TensorBoard."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from evolution.core.budget import Budget
from evolution.encoding.mutations import get_mutation_kind
from evolution.evolve.trial import Trial, TrialState
from evolution.monitoring.callbacks import Callback
from evolution.monitoring.plan_plot import plot_plan
from evolution.monitoring.progress import Progress
from evolution.monitoring.tensorboard_writer import TensorBoardWriter
from evolution.plan.plan import Plan

_BEST_RUN, _EACH_TRIAL_RUN, _FINAL_RUN = "search/best", "search/each trial", "finishing"


class SearchProgressCallback(Callback):
    """Shows the trial count and the best value of ``metric`` in ``progress``."""

    def __init__(self, progress: Progress, metric: str) -> None:
        self._progress, self._metric = progress, metric
        self._trial_count, self._phase, self._status = 0, "", "training the first"

    def on_run_begin(self, completed_count: int, best_score: float | None) -> None:
        self._trial_count = completed_count
        if completed_count:
            self._progress.log_message(f"Resuming after {completed_count} trials.")
        if best_score is not None:
            self.on_new_best(best_score)
        self._progress.update_status(completed_count, "starting the workers")

    def on_wait(self) -> None:
        self._progress.update_status(self._trial_count, self._phase + self._status)

    def on_trial_end(self, trial: Trial) -> None:
        self._trial_count += 1
        if trial.error:
            self._progress.log_message(
                f"Trial {trial.number} failed. {trial.error.splitlines()[0]:.300}"
            )

    def on_final_training_begin(self, trial: Trial) -> None:
        self._phase = f"final training of trial {trial.number} | "

    def on_new_best(self, score: float) -> None:
        self._status = f"best {self._metric} {score:.4g}"


class SearchTensorBoardCallback(Callback):
    """Writes TensorBoard events under ``directory``. Use it as a context manager.

    The run ``search/best`` has the best score so far, ``search/each trial`` every score,
    ``trials/N`` one trial's curve and HParams row, and ``finishing`` the final training.
    """

    def __init__(
        self, directory: Path, budget: Budget, metric: str, choice_names: Sequence[str]
    ) -> None:
        self._directory, self._budget, self._metric = directory, budget, metric
        self._choice_names = choice_names
        self._writers: dict[str, TensorBoardWriter] = {}
        self._trial_count = 0
        self._best_score: float | None = None
        self._last_trial: Trial | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for writer in self._writers.values():
            writer.close()

    def on_run_begin(self, completed_count: int, best_score: float | None) -> None:
        self._trial_count, self._best_score = completed_count, best_score

    def on_training_progress(self, trial: Trial, steps: int, loss: float) -> None:
        run = _get_run_name(trial) if trial.state is TrialState.RUNNING else _FINAL_RUN
        self._write_scalars(run, {"training/training loss": loss}, steps)

    def on_trial_end(self, trial: Trial) -> None:
        self._trial_count += 1
        self._last_trial, run = trial, _get_run_name(trial)
        if trial.score is not None:
            self._write_scalars(run, {f"training/{self._metric}": trial.score}, trial.steps)
            values = {self._score_tag: trial.score, "search/parameters": trial.param_count}
            self._write_scalars(_EACH_TRIAL_RUN, values, self._trial_count)
        self._get_writer(run).write_event(summary=hparams_pb(self._make_hparams_row(trial), run))
        self._writers.pop(run).close()

    def on_final_validation(self, steps: int, score: float) -> None:
        self._last_trial = None
        self._write_scalars(_FINAL_RUN, {f"training/{self._metric}": score}, steps)

    def on_new_best(self, score: float) -> None:
        self._best_score = score
        if trial := self._last_trial:
            writer, title = self._get_writer(_BEST_RUN), f"Trial {trial.number}: {self._metric}"
            writer.write_event(graph_def=_build_graph_def(trial.plan).SerializeToString())
            image = plot_plan(trial.plan, f"{title} {score:.4g}")
            writer.write_image("winner/network", image, self._trial_count)
        values = {f"search/{self._metric} by second": score}
        self._write_scalars(_BEST_RUN, values, round(self._budget.elapsed))

    def on_wait(self) -> None:
        # Only now is it known whether the last trial was a new best.
        if self._last_trial and self._best_score is not None:
            self._write_scalars(_BEST_RUN, {self._score_tag: self._best_score}, self._trial_count)
        self._last_trial = None

    def on_run_end(self, stop_reason: object) -> None:
        self.on_wait()

    @property
    def _score_tag(self) -> str:
        return f"search/{self._metric} by trial"

    def _make_hparams_row(self, trial: Trial) -> dict[str, object]:
        # The table hides a trial that lacks one of its columns, so all have the same ones.
        choices = trial.genome.choices
        return {
            **{name: choices.get(name, "unused") for name in self._choice_names},
            **trial.hyperparameters,
            "parent": -1 if trial.parent is None else trial.parent,
            "kind": trial.kind.value,
            "mutation": get_mutation_kind(trial.mutations[0]) if trial.mutations else "none",
            "state": trial.state.value,
            "parameters": trial.param_count,
            "flops": trial.flops,
            "depth": trial.plan.depth,
        }

    def _write_scalars(self, run: str, values: dict[str, float], step: int) -> None:
        self._get_writer(run).write_scalars(values, step)
        self._get_writer(run).flush()

    def _get_writer(self, run: str) -> TensorBoardWriter:
        if run not in self._writers:
            self._writers[run] = TensorBoardWriter(self._directory, run)
        return self._writers[run]


def _get_run_name(trial: Trial) -> str:
    return f"trials/{trial.number:04}"


def _build_graph_def(plan: Plan) -> GraphDef:
    """Return ``plan`` for TensorBoard's Graphs tab, where slashes in a name nest scopes."""
    graph = GraphDef()
    names: list[str] = []
    for index, step in enumerate(plan.steps):
        # The outermost scope would contain every node, and is collapsed by default.
        scopes = (
            step.path[1:] if step.placement.startswith("/") or not step.placement else step.path
        )
        parts = (*scopes, f"{step.kind}_{index}") if index else ("input",)
        names.append("/".join(re.sub(r"[^\w.-]", "_", part) for part in parts))
        node = graph.node.add(name=names[-1], op=step.kind, input=[names[i] for i in step.inputs])
        shape = node.attr["_output_shapes"].list.shape.add()
        for size in (-1, *step.shape):
            shape.dim.add(size=size)
        for key, value in {**step.arguments, "parameters": step.params}.items():
            node.attr[key].s = str(value).encode()
    return graph
