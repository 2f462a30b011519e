"""The generation loop of NEAT and weight evolution: budget, resume, checkpoints and callbacks."""

import logging
import math
import time
from array import array
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from evolution.core.budget import Budget, Direction, StopReason
from evolution.core.errors import DirectoryError
from evolution.core.validation import check_float, check_int
from evolution.core.versioning import wrap_format_errors
from evolution.execution.signals import Interrupts
from evolution.generational.callbacks import ProgressCallback, TensorBoardCallback
from evolution.generational.result import RunSummary
from evolution.generational.retests import Retester, confirm_target, measure_final_score
from evolution.monitoring.callbacks import Callback, CallbackList, check_callbacks
from evolution.monitoring.progress import Progress
from evolution.storage.checkpoint import (
    HISTORY_DIRECTORY,
    LATEST_CHECKPOINT,
    Branch,
    Checkpoint,
    find_branch_checkpoint,
    format_branch_hint,
    get_checkpoint_name,
    serialize_branch,
)
from evolution.storage.run_directory import PathLike, RunDirectory

if TYPE_CHECKING:
    from evolution.monitoring.tensorboard_writer import TensorBoardWriter

SAVE_SECONDS = 5.0
_FIRST_SAVE_KEY = "first save under way"


class Evolver[Evaluation](Protocol):
    """The algorithm that ``run_generations`` drives."""

    def evaluate_generation(self, generation: int) -> Evaluation:
        """Evaluate the population of ``generation``, counted from 0.

        A signal may interrupt it anywhere, so it must not modify checkpointed state.
        """

    def apply_evaluation(self, evaluation: Evaluation) -> Mapping[str, float]:
        """Apply ``evaluation``, move to the next generation and return its metrics.

        The metric ``"best"`` is the best score so far, or NaN. It is compared with the target.
        """

    def finalize_best(self) -> Mapping[str, float]:
        """Run deferred evaluations, and return the last generation's metrics that changed.

        A signal may interrupt it, so it modifies checkpointed state only in its last step.
        """

    def format_status(self) -> str:
        """Return the text of the progress line. Called at most ten times per second."""

    def create_checkpoint(self) -> Checkpoint:
        """Return the state to resume from. The keys ``history/*`` and ``run`` are reserved."""

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Load the state in ``checkpoint``."""

    def reevaluate_best(self, *, branched: bool) -> float:
        """Evaluate the restored best solution with the current fitness, and return its score."""

    def write_artifacts(
        self, run: RunDirectory, board: "TensorBoardWriter", generation: int
    ) -> None:
        """Write the best solution to ``run`` and plots to ``board``. Called at each checkpoint."""


def run_generations(
    evolver: Evolver[Any],
    budget: Budget,
    *,
    problem: Mapping[str, Any],
    direction: Direction = Direction.MAXIMIZE,
    target: float | None = None,
    retester: Retester | None = None,
    directory: PathLike | None = None,
    owns: Iterable[str] = (),
    keep_every: int | None = None,
    branch: Branch | None = None,
    callbacks: Iterable[Callback] = (),
    verbose: bool = True,
) -> RunSummary:
    """Run ``evolver`` until ``budget`` is exhausted, ``target`` is reached or a callback stops it.

    After the first generation, SIGINT, SIGTERM and SIGHUP save a checkpoint and end the run.

    Args:
        evolver: The algorithm.
        budget: Limits on time and generations, as totals across resumes.
        problem: The configuration that must match to resume, as JSON values, with ``"mode"``.
        direction: Whether higher or lower scores are better.
        target: The score at which the run stops.
        retester: For a noisy fitness, confirms ``target`` and measures the reported score.
        directory: The run directory to create or resume.
        owns: The names of the files that ``evolver.publish`` writes.
        keep_every: The interval, in generations, of the checkpoints that are retained.
        branch: A checkpoint of another run to start from.
        callbacks: The user's callbacks. They run after the built-in ones.
        verbose: Whether to print progress to standard error.

    Returns:
        The stop reason, the totals and the history of metrics.

    Raises:
        DirectoryError: ``directory`` or ``branch`` holds an incompatible run.
    """
    callbacks = check_callbacks(callbacks)
    target = math.nan if target is None else check_float("target", target)
    if keep_every is not None:
        check_int("keep_every", keep_every, low=1)
        if directory is None:
            raise ValueError("keep_every needs a directory to store the checkpoints in.")
    with ExitStack() as resources:
        loop = _GenerationLoop(evolver, retester, budget, direction, target, keep_every)
        if branch is not None:
            if file := find_branch_checkpoint(branch, directory, problem):
                loop.restore_checkpoint(file, branched=True)
            problem = {**problem, "branch": serialize_branch(branch)}
        if directory is not None:
            owned_names = [LATEST_CHECKPOINT, HISTORY_DIRECTORY, *owns]
            board = loop.open_directory(directory, problem, owned_names, resources)
            callbacks.insert(0, TensorBoardCallback(board))
        if verbose or logging.getLogger("evolution").isEnabledFor(logging.INFO):
            progress = resources.enter_context(Progress(budget, verbose=verbose))
            callbacks.insert(0, ProgressCallback(progress, budget, loop.format_status))
        interrupts = resources.enter_context(Interrupts())
        return loop.run_until_stopped(CallbackList(callbacks), interrupts)


class _GenerationLoop:
    """Holds the generation count and the history, and writes them to the run directory."""

    def __init__(
        self,
        evolver: Evolver[Any],
        retester: Retester | None,
        budget: Budget,
        direction: Direction,
        target: float,
        keep_every: int | None,
    ) -> None:
        self._evolver, self._retester, self._budget = evolver, retester, budget
        self._direction, self._target, self._keep_every = direction, target, keep_every
        self._generation_count = 0
        self._history: dict[str, array[float]] = {}
        self._storage: tuple[RunDirectory, TensorBoardWriter] | None = None
        self._next_save_time = math.inf
        self._retested = False

    @property
    def _best_score(self) -> float:
        return self._history["best"][-1] if self._history else math.nan

    def format_status(self) -> str:
        """Return the evolver's status, followed by the reported score if that was retested."""
        status = self._evolver.format_status()
        return f"{status}; {self._best_score:.6g} on new episodes" if self._retested else status

    def open_directory(
        self,
        directory: PathLike,
        problem: Mapping[str, Any],
        owned_names: list[str],
        resources: ExitStack,
    ) -> "TensorBoardWriter":
        """Lock ``directory``, restore its checkpoint if any, and return its TensorBoard writer."""
        from evolution.monitoring.tensorboard_writer import (
            TensorBoardWriter,  # Slow to import, and unused with no directory.
        )

        mode = problem["mode"]
        run = resources.enter_context(
            RunDirectory.open_for_writing(directory, {"mode": mode}, owned_names)
        )
        existing_names = [name for name in owned_names if (run.path / name).exists()]
        if LATEST_CHECKPOINT in existing_names:
            run.check_config(problem)
            self.restore_checkpoint(run.path / LATEST_CHECKPOINT, branched=False)
        elif existing_names and not run.get_value(_FIRST_SAVE_KEY):
            hint = format_branch_hint(run.path) or " Choose another directory."
            raise DirectoryError(
                f"{run.path} has no {LATEST_CHECKPOINT} to resume from, and a new run would "
                f"overwrite its {' and '.join(existing_names)}.{hint}"
            )
        else:  # No generation was saved, so the stored configuration can be replaced.
            run.commit(problem=problem)
        board = resources.enter_context(TensorBoardWriter(run.path, mode))
        self._storage, self._next_save_time = (run, board), 0.0
        return board

    def restore_checkpoint(self, file: Path, *, branched: bool) -> None:
        """Load ``file``, and score its best solution again, since the fitness may have changed."""
        checkpoint = Checkpoint.from_file(file)
        with wrap_format_errors(file, "cannot be resumed"):
            totals = RunSummary.from_checkpoint(checkpoint)
            self._generation_count = totals.generations
            self._history = {name: array("d", column) for name, column in totals.history.items()}
            self._budget.add_elapsed(totals.seconds)
            self._evolver.restore_checkpoint(checkpoint)
        self._history["best"][-1] = self._evolver.reevaluate_best(branched=branched)

    def run_until_stopped(self, callbacks: CallbackList, interrupts: Interrupts) -> RunSummary:
        """Run generations, finalize the result, and save it, also if an exception is raised."""
        stop_reason = None
        try:
            best_score = None if math.isnan(self._best_score) else self._best_score
            callbacks.call_hook("on_run_begin", self._generation_count, best_score)
            loop_reason = self._run_generations(callbacks, interrupts)
            stop_reason = self._finalize_result(loop_reason, callbacks, interrupts)
        except KeyboardInterrupt:
            if not self._generation_count:
                raise
            stop_reason = StopReason.INTERRUPTED
        finally:
            self._save_checkpoint(stop_reason)
        callbacks.call_hook("on_run_end", stop_reason)
        return self._get_totals(stop_reason)

    def _run_generations(self, callbacks: CallbackList, interrupts: Interrupts) -> StopReason:
        """Run until a stop condition holds and the run has at least one generation."""
        target_reached = self._check_target(interrupts)
        while not target_reached:
            if self._generation_count:
                if callbacks.stop_requested:
                    return StopReason.CALLBACK
                if stop_reason := self._budget.get_stop_reason(self._generation_count):
                    return stop_reason
            previous_score = self._best_score
            evaluation = interrupts.run_interruptible(
                self._evolver.evaluate_generation, self._generation_count
            )
            metrics = self._evolver.apply_evaluation(evaluation)
            self._append_metrics(metrics)
            interval = self._keep_every
            retain = interval is not None and self._generation_count % interval == 0
            if retain or time.monotonic() >= self._next_save_time:
                self._save_checkpoint(retain=retain)
            target_reached = self._check_target(interrupts)
            score = self._best_score
            callbacks.call_hook(
                "on_generation_end", self._generation_count, {**metrics, "best": score}
            )
            if _has_changed(previous_score, score):
                callbacks.call_hook("on_new_best", score)
        return StopReason.TARGET

    def _finalize_result(
        self, stop_reason: StopReason, callbacks: CallbackList, interrupts: Interrupts
    ) -> StopReason:
        """Run deferred evaluations, record the reported score, and return the stop reason."""
        previous_score = self._best_score
        metrics = dict(interrupts.run_interruptible(self._evolver.finalize_best))
        self._update_metrics(metrics)
        target_reached = stop_reason is StopReason.TARGET
        if _has_changed(previous_score, self._best_score):
            target_reached = self._check_target(interrupts)
            callbacks.call_hook("on_new_best", self._best_score)
        if self._retester is not None and not target_reached:
            score = interrupts.run_interruptible(
                measure_final_score, self._retester, self._generation_count
            )
            if score is not None:
                self._update_metrics({"best": score})
                self._retested = True
        if self._storage and (metrics or _has_changed(previous_score, self._best_score)):
            _, board = self._storage
            board.write_scalars(metrics | {"best": self._best_score}, self._generation_count)
        return StopReason.TARGET if target_reached else stop_reason

    def _check_target(self, interrupts: Interrupts) -> bool:
        """Return whether the best solution reaches the target, on new episodes if it is noisy."""
        sign = self._direction.sign
        if not sign * self._best_score >= sign * self._target:
            return False
        if self._retester is None:
            return True
        confirmation = interrupts.run_interruptible(
            confirm_target, self._retester, self._generation_count, self._target, self._direction
        )
        if confirmation is None:
            return True
        self._update_metrics({"best": confirmation.score})
        self._retested = confirmation.passed
        if not confirmation.passed:  # An overestimated score would block better solutions.
            self._retester.set_best_score(confirmation.score)
        return confirmation.passed

    def _append_metrics(self, metrics: Mapping[str, float]) -> None:
        """Add a generation to the history, with NaN for each metric that it lacks."""
        for name in metrics:
            if name not in self._history:
                self._history[name] = array("d", [math.nan]) * self._generation_count
        for name, column in self._history.items():
            column.append(metrics.get(name, math.nan))
        self._generation_count += 1

    def _update_metrics(self, metrics: Mapping[str, float]) -> None:
        """Overwrite ``metrics`` in the last generation of the history."""
        for name, value in metrics.items():
            self._history[name][-1] = value

    def _get_totals(self, stop_reason: StopReason | None) -> RunSummary:
        history = {name: np.array(column) for name, column in self._history.items()}
        return RunSummary(stop_reason, self._generation_count, self._budget.elapsed, history)

    def _save_checkpoint(
        self, stop_reason: StopReason | None = None, *, retain: bool = False
    ) -> None:
        """Write the latest checkpoint and, if ``retain``, a copy named after the generation."""
        if not (self._storage and self._generation_count):
            return
        run, board = self._storage
        start_time = time.monotonic()
        content = self._get_totals(stop_reason).add_to(self._evolver.create_checkpoint()).to_bytes()
        if not (
            run.path / LATEST_CHECKPOINT
        ).exists():  # After a crash, partial output may be overwritten.
            run.commit(**{_FIRST_SAVE_KEY: True})
        # The latest checkpoint is written last, so that it never refers to a missing file.
        if retain:
            run.write_file(get_checkpoint_name(self._generation_count), content)
        try:
            self._evolver.write_artifacts(run, board, self._generation_count)
        finally:
            run.write_file(LATEST_CHECKPOINT, content)
        if run.get_value(_FIRST_SAVE_KEY):
            run.commit(**{_FIRST_SAVE_KEY: False})
        board.flush()
        end_time = time.monotonic()
        # Saving takes at most 5% of the run time, however large the state is.
        self._next_save_time = end_time + max(SAVE_SECONDS, 20 * (end_time - start_time))


def _has_changed(previous_score: float, score: float) -> bool:
    """Return whether ``score`` is a number that differs from ``previous_score``."""
    return score != previous_score and not math.isnan(score)
