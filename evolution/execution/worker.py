"""The main loop of a worker, and the messages that it sends to the pool."""

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from enum import Enum, auto
from functools import cache
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, cast

import cloudpickle
import psutil

from evolution.core.errors import WorkerError
from evolution.execution.memory import get_private_memory
from evolution.execution.payload import WorkerPayload, WorkFunction
from evolution.execution.signals import STOP_SIGNALS


class MessageType(Enum):
    """Whether a message has a progress value, the job's result, or its exception."""

    PROGRESS = auto()
    DONE = auto()
    FAILED = auto()


class WorkerMessage(NamedTuple):
    """A message about one job.

    Attributes:
        tag: The tag that the job was submitted with. The pool sets it; workers send ``None``.
        message_type: The type of ``value``.
        value: A yielded value, the return value, or the exception.
        memory_bytes: In a job's last message, the worker's private memory.
    """

    tag: Any
    message_type: MessageType
    value: Any
    memory_bytes: int = 0


def execute_job(load: Callable[[], WorkFunction], job: bytes) -> Iterator[bytes]:
    """Run the pickled ``job`` with the function that ``load`` returns. Yield pickled messages."""
    try:
        result = load()(pickle.loads(job))
        while isinstance(result, Generator):
            try:
                yield cloudpickle.dumps(WorkerMessage(None, MessageType.PROGRESS, next(result)))
            except StopIteration as stop:
                result = stop.value
        yield _pickle_final_message(MessageType.DONE, result)
    except Exception as error:
        yield _pickle_final_message(MessageType.FAILED, _make_picklable(error))


def _pickle_final_message(message_type: MessageType, value: Any) -> bytes:
    message = WorkerMessage(None, message_type, value, get_private_memory(psutil.Process()))
    return cast(bytes, cloudpickle.dumps(message))


@contextlib.contextmanager
def block_stop_signals() -> Iterator[None]:
    """Block stop signals, so that a worker started here gets none before its handlers are set."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # Starting it later would unblock the signals.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def kill_children(process: psutil.Process) -> None:
    """Kill the descendants of ``process``, which would otherwise outlive the run."""
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()


def serve_jobs(connection: Connection, directory: Path, log_path: Path) -> None:
    """Run the jobs that arrive on ``connection`` until the parent closes it or exits."""
    _ignore_stop_signals()
    with contextlib.suppress(OSError):  # The OOM killer selects a worker before the parent.
        Path("/proc/self/oom_score_adj").write_text("1000")
    with log_path.open("wb") as file:
        os.dup2(file.fileno(), 2)  # Captures native libraries' logs and crash messages.
    jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive_jobs, args=(connection, jobs), daemon=True).start()
    load = cache(lambda: WorkerPayload.read_files(directory).load_work())
    while True:
        for message in execute_job(load, jobs.get()):
            connection.send_bytes(message)


def _ignore_stop_signals() -> None:
    """Ignore stop signals with a no-op handler. Child programs would inherit ``SIG_IGN``."""
    signal_numbers = [
        number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN
    ]  # As under nohup.

    def set_handlers(handler: Any) -> None:
        for number in signal_numbers:
            signal.signal(number, handler)

    set_handlers(lambda *_: None)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: set_handlers(signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _receive_jobs(connection: Connection, jobs: queue.SimpleQueue[bytes]) -> None:
    try:
        while True:
            jobs.put(connection.recv_bytes())
    except EOFError, OSError:
        try:
            kill_children(psutil.Process())
        finally:
            os._exit(0)


def _make_picklable(error: Exception) -> Exception:
    """Return a picklable version of ``error``, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    # The parent would import a whole backend just to unpickle one of its exceptions.
    is_backend_error = type(error).__module__.startswith(("tensorflow", "jax", "torch"))
    fallback = WorkerError(f"{type(error).__name__}: {error}")
    try:
        picklable = fallback if is_backend_error else pickle.loads(cloudpickle.dumps(error))
    except Exception:
        picklable = fallback
    picklable.add_note(f"In a worker process:\n{trace}")
    return picklable
