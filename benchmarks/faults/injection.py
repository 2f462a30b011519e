"""Faults and injection points. Each fault asserts its expected outcome and updates ``counts``."""

import os
import re
import shutil
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from benchmarks.faults.target_process import TargetProcess

PARTIAL_FILE, JOURNAL_FILE = "run.partial", "run.sqlite-journal"
MAX_EXIT_SECONDS = "maximum seconds to exit"

Fault = Callable[[TargetProcess, Counter[str]], None]


class InjectionPoint(NamedTuple):
    """The time ``delay`` seconds after the ``count``-th file operation that matches ``pattern``.

    The delay ends early once the target has created the file named ``until``.
    """

    pattern: str = ""
    count: int = 1
    delay: float = 0.0
    until: str = ""

    def wait_until_reached(self, target: TargetProcess) -> bool:
        """Run ``target`` up to this point, and return whether it is still running."""
        remaining_count = self.count
        while remaining_count and not target.has_exited:
            remaining_count -= bool(re.match(self.pattern, target.wait_for_operation()))
        deadline = time.monotonic() + self.delay
        while not target.has_exited and (remaining_seconds := deadline - time.monotonic()) > 0:
            if self.until and target.has_temporary_file(self.until):
                break
            target.wait_for_operation(0 if self.until else remaining_seconds)
        return not target.has_exited


def kill_process(target: TargetProcess, counts: Counter[str]) -> None:
    """Send SIGKILL to ``target``, and count what it was writing."""
    target.process.kill()
    target.wait_for_exit()
    counts["while writing a file"] += target.has_temporary_file(PARTIAL_FILE)
    counts["within a transaction"] += target.has_temporary_file(JOURNAL_FILE)
    counts["during final training"] += any(
        "tensorboard/finishing" in operation for operation in target.operations
    )


def send_sigint(target: TargetProcess, counts: Counter[str]) -> None:
    """Interrupt ``target`` as Ctrl-C does."""
    _send_stop_signal(target, counts, signal.SIGINT)


def send_sigterm(target: TargetProcess, counts: Counter[str]) -> None:
    """Terminate ``target`` as a job scheduler does."""
    _send_stop_signal(target, counts, signal.SIGTERM)


def fail_writes(target: TargetProcess, counts: Counter[str]) -> None:
    """Simulate a full disk by making every write of ``target`` fail."""
    target.should_fail_writes = True
    _assert_disk_full_error(target, counts)


def fill_disk(target: TargetProcess, counts: Counter[str]) -> None:
    """Fill the file system that contains the run directory of ``target``."""
    filler_path = target.directory.parent / "ballast"
    try:
        with suppress(OSError):
            filler_path.write_bytes(bytes(shutil.disk_usage(filler_path.parent).free))
        _assert_disk_full_error(target, counts)
    finally:
        filler_path.unlink(missing_ok=True)


def suspend_processes(target: TargetProcess, counts: Counter[str]) -> None:
    """Simulate system sleep by suspending all processes for longer than the heartbeat timeout."""
    os.killpg(target.process.pid, signal.SIGSTOP)
    time.sleep(target.mode.heartbeat_timeout + 5)
    os.killpg(target.process.pid, signal.SIGCONT)
    _assert_clean_exit(target)


def kill_worker(target: TargetProcess, counts: Counter[str]) -> None:
    """Send SIGKILL to one worker, as the kernel's out-of-memory killer does."""
    target.list_workers()[0].kill()
    _assert_clean_exit(target)


def hang_worker(target: TargetProcess, counts: Counter[str]) -> None:
    """Suspend one worker, so that its heartbeat times out."""
    target.list_workers()[0].suspend()
    _assert_clean_exit(target)


def _send_stop_signal(target: TargetProcess, counts: Counter[str], signal_number: int) -> None:
    """Send ``signal_number`` to the process group, and assert that the run is saved."""
    start_time, had_model = time.monotonic(), bool(target.saved_history)
    os.killpg(target.process.pid, signal_number)  # As a terminal and a job scheduler do.
    target.wait_for_exit()
    counts[MAX_EXIT_SECONDS] = max(
        counts[MAX_EXIT_SECONDS], round(time.monotonic() - start_time, 2)
    )
    if had_model and len(target.mode.read_history(target.directory)) < target.mode.length:
        _assert_clean_exit(target, 0 if signal_number == signal.SIGINT else 128 + signal_number)
        assert target.mode.read_stop_reason(target.directory) == "interrupted"


def _assert_clean_exit(target: TargetProcess, expected_code: int = 0) -> None:
    """Assert that ``target`` exits with ``expected_code`` and no traceback."""
    exit_code, log = target.wait_for_exit(), target.log_path.read_text()
    assert exit_code == expected_code, log
    assert "Traceback" not in log, log


def _assert_disk_full_error(target: TargetProcess, counts: Counter[str]) -> None:
    """Assert that ``target`` completes, or fails with an error that names its run directory."""
    if target.wait_for_exit():  # Exit code 0 means that the run had nothing left to write.
        log = target.log_path.read_text()
        assert f"A disk is full. Make room in {target.directory} " in log.splitlines()[-1], log
        counts["ended with a disk-full error"] += 1
