"""Injects faults repeatedly into a seeded run, and compares it with a fault-free reference run."""

import shutil
import time
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.faults import injection
from benchmarks.faults.injection import JOURNAL_FILE, PARTIAL_FILE, Fault, InjectionPoint
from benchmarks.faults.modes import Mode
from benchmarks.faults.target_process import TargetProcess

_EXIT_TIMEOUT_SECONDS = 20.0


class FaultTestRunner:
    """Runs ``mode`` in ``output_directory``, and verifies its recovery after each fault."""

    def __init__(self, mode: Mode, output_directory: Path, log_path: Path) -> None:
        self.mode, self.directory, self.counts = mode, output_directory / "run", Counter[str]()
        self._temporary_directory, self._log_path = output_directory / "temporary", log_path
        self._temporary_directory.mkdir()
        with self._start_target() as target:
            assert target.wait_for_exit() == 0, log_path.read_text()
        self._expected_history = mode.read_history(self.directory)
        self._expected_outputs = mode.compute_outputs(self.directory)
        self._expected_stop_reason = mode.read_stop_reason(self.directory)
        shutil.rmtree(self.directory)

    def inject_fault(self, fault: Fault, point: InjectionPoint) -> bool:
        """Resume the run, inject ``fault`` at ``point``, and return whether ``point`` was reached.

        If the run completes first, it is verified and deleted, so the next call starts a new one.
        """
        with self._start_target() as target:
            if was_injected := point.wait_until_reached(target):
                fault(target, self.counts)
                self.counts["faults"] += 1
            self._check_saved_state(target)
        if not was_injected:
            self._check_completed_run(target)
        return was_injected

    def complete_run(self) -> None:
        """Resume the run to completion, and verify it against the reference run."""
        self.inject_fault(injection.kill_process, InjectionPoint("never"))

    def collect_trial_errors(self, fault: Fault, point: InjectionPoint) -> list[str]:
        """Run a whole layer search with ``fault`` at ``point``, and return its trials' errors."""
        with self._start_target() as target:
            assert point.wait_until_reached(target)
            fault(target, self.counts)
            self._check_processes(target)
        trials = self.mode.read_history(self.directory)
        assert len(trials) == self.mode.length
        shutil.rmtree(self.directory)
        return [trial.error for trial in trials if trial.error]

    def _start_target(self) -> TargetProcess:
        return TargetProcess(self.mode, self.directory, self._temporary_directory, self._log_path)

    def _check_saved_state(self, target: TargetProcess) -> None:
        """Assert that the run directory loads, and has all the work that ``target`` completed."""
        self._check_processes(target)
        history = self.mode.read_history(self.directory)
        assert history == self._expected_history[: len(history)], (
            "The history differs from the reference."
        )
        # With one worker, a trial's curve begins only after those before it have ended.
        started_trials = [
            operation.split("/")[2]
            for operation in target.operations
            if "tensorboard/trials/" in operation
        ]
        assert len(history) >= max([len(target.saved_history), *map(int, started_trials)]), (
            "Completed trials or generations were lost."
        )
        if history:
            assert np.isfinite(self.mode.compute_outputs(self.directory)).all()

    def _check_processes(self, target: TargetProcess) -> None:
        """Assert that every process of ``target`` exits, and delete their temporary files."""
        target.wait_for_exit()
        deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
        while processes := target.list_session_processes():
            assert time.monotonic() < deadline, f"Processes are still running: {processes}"
            time.sleep(0.05)
        for path in self._temporary_directory.iterdir():
            self.counts["temporary files left"] += 1
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _check_completed_run(self, target: TargetProcess) -> None:
        """Assert that the completed run equals the reference run, and delete it."""
        mode, directory = self.mode, self.directory
        assert target.wait_for_exit() == 0, self._log_path.read_text()
        assert mode.read_history(directory) == self._expected_history
        assert mode.read_stop_reason(directory) == self._expected_stop_reason
        np.testing.assert_array_equal(mode.compute_outputs(directory), self._expected_outputs)
        self.counts["runs completed"] += 1
        shutil.rmtree(directory)


def sample_injection_point(rng: Random) -> InjectionPoint:
    """Return a random point. Half are at a file operation, or during a write or a transaction."""
    move_count = rng.randint(1, 5)
    write_points = [
        InjectionPoint(count=rng.randint(1, 20)),
        InjectionPoint("move", move_count),
        InjectionPoint(f"write {PARTIAL_FILE}", move_count, 0.05, until=PARTIAL_FILE),
        InjectionPoint("move", move_count, 0.05, until=JOURNAL_FILE),
    ]
    return (
        rng.choice(write_points)
        if rng.random() < 0.5
        else InjectionPoint("move", move_count, rng.uniform(0, 0.6))
    )
