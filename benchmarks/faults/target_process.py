"""A run in a child process that pauses before each file operation in its run directory."""

import errno
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.faults.modes import Mode
from evolution.generational import loop
from evolution.layer_search import runner

_TIMEOUT_SECONDS = 300.0

# Imports take longer than a whole run, so targets are forked from a server that has done them.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(  # These do not initialize TensorFlow, which is not fork-safe.
    [
        "keras",
        "evolution.neat",
        "evolution.layer_search.search",
        "evolution.monitoring.tensorboard_writer",
    ]
)


class TargetProcess:
    """The process that faults are injected into.

    ``operations`` lists its file operations, such as ``"write run.partial"`` and
    ``"move best.keras"``. ``saved_history`` is the history in ``directory`` after the latest move.
    While ``should_fail_writes`` is true, opening a file for writing raises ``ENOSPC``.
    """

    def __init__(
        self, mode: Mode, directory: Path, temporary_directory: Path, log_path: Path
    ) -> None:
        self.mode, self.directory, self.log_path = mode, directory, log_path
        self.operations: list[str] = []
        self.saved_history = mode.read_history(directory)
        self.has_exited = False
        self.should_fail_writes = False
        self._is_paused = False
        self._start_time = time.time()
        self._pipe, child_pipe = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(
            target=_run_target, args=(mode, directory, temporary_directory, log_path, child_pipe)
        )
        self.process.start()
        child_pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self._pipe.close()
        for process in self.list_session_processes():
            process.kill()

    def wait_for_operation(self, timeout: float = _TIMEOUT_SECONDS) -> str:
        """Resume until the next file operation and return it, or ``""`` on exit or ``timeout``."""
        try:
            if self._is_paused:
                self._is_paused = False
                self._pipe.send(self.should_fail_writes)
            if not self._pipe.poll(timeout):
                if timeout == _TIMEOUT_SECONDS:
                    raise TimeoutError(f"The run in {self.directory} timed out.")
                return ""
            self.operations.append(self._pipe.recv())
        except EOFError, ConnectionError:
            self.has_exited = True
            return ""
        self._is_paused = True
        if len(self.operations) > 1 and self.operations[-2].startswith("move"):
            self.saved_history = self.mode.read_history(self.directory)
        return self.operations[-1]

    def wait_for_exit(self) -> int:
        """Resume the process until it exits, and return its exit code."""
        while not self.has_exited:
            self.wait_for_operation()
        self.process.join()
        return self.process.exitcode

    def has_temporary_file(self, name: str) -> bool:
        """Return whether the file ``name`` exists and was written by this process."""
        try:
            return (self.directory / name).stat().st_mtime > self._start_time
        except FileNotFoundError:
            return False

    def list_session_processes(self) -> list[psutil.Process]:
        """Return the live processes of the target's session, including the target."""
        processes = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.process.pid:
                    process = psutil.Process(pid)
                    if process.status() != psutil.STATUS_ZOMBIE:
                        processes.append(process)
        return processes

    def list_workers(self) -> list[psutil.Process]:
        """Return the target's live worker processes."""
        return [
            process
            for process in self.list_session_processes()
            if "popen_loky" in str(process.cmdline())
        ]


def _run_target(
    mode: Mode, directory: Path, temporary_directory: Path, log_path: Path, pipe: Connection
) -> None:
    """Run ``mode`` in a new session, and report each file operation through ``pipe``."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log_path.open("wb") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary_directory)
    runner.HEARTBEAT_TIMEOUT, loop.SAVE_SECONDS = mode.heartbeat_timeout, 0

    def report_file_operation(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            operation, path = "write", arguments[0]
        elif event in ("os.rename", "os.remove"):
            operation, path = (
                ("move", arguments[1]) if event == "os.rename" else ("delete", arguments[0])
            )
        else:
            return
        if (name := str(path).removeprefix(f"{directory}/")) != str(path):
            pipe.send(f"{operation} {name}")
            if pipe.recv() and operation == "write":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sys.addaudithook(report_file_operation)
    mode.run_evolution(directory)
