"""A pool of long-lived workers. One that crashes, times out or leaks memory is replaced alone."""

import contextlib
import itertools
import math
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import cloudpickle

from evolution.core.errors import WorkerLostError
from evolution.core.validation import check_int
from evolution.execution.hardware import ResourceRequest
from evolution.execution.local_backend import LocalBackend
from evolution.execution.payload import WorkFunction
from evolution.execution.worker import MessageType, WorkerMessage

if TYPE_CHECKING:
    from evolution.execution.ray_connection import Cluster

HEARTBEAT_TIMEOUT = 600.0
"""The seconds without a message after which a worker is considered hung."""

_TIMEOUT_FACTOR = 20  # The automatic timeout, as a multiple of the slowest completed job.
_POLL_INTERVAL = 0.1
_MAX_POLL_GAP = 1.0  # A longer gap between polls means that the process was suspended.
_STARTUP_TIMEOUT = 5.0
_MAX_ATTEMPTS = 3


class Worker(Protocol):
    """A handle to one worker process or Ray actor."""

    @property
    def ready(self) -> bool:
        """Whether the worker is scheduled on a node, so that a job would start."""

    @property
    def usable(self) -> bool:
        """Whether the worker can run jobs. The pool replaces it otherwise."""

    def run_job(self, job: bytes) -> Iterator[WorkerMessage]:
        """Yield the pickled ``job``'s messages. Raise ``WorkerLostError`` if the worker exits."""

    def create_lost_error(self, reason: str) -> WorkerLostError:
        """Return an error that names this worker and the ``reason`` for its loss."""

    def stop(self) -> None:
        """Kill the worker."""


class ExecutorBackend(Protocol):
    """Starts workers, on this machine or on a cluster."""

    @property
    def colocated_worker_count(self) -> int:
        """The maximum number of workers whose cores a single worker could take over."""

    @property
    def on_gpus(self) -> bool:
        """Whether the workers are assigned GPUs."""

    def allocate_workers(self, count: int | None, needs: ResourceRequest) -> None:
        """Allocate resources for ``count`` workers or, if ``None``, as many as ``needs`` allow."""

    def get_target_worker_count(self) -> int:
        """Return the number of workers that should be running now."""

    def start_worker(self, slot_index: int) -> Worker:
        """Start the worker for ``slot_index``, which determines its GPU."""

    def close(self) -> None:
        """Release the payload."""


class _PendingJob(NamedTuple):
    tag: Any
    job: bytes
    timeout: float | None


class WorkerPool:
    """Runs ``work(job)`` in spawned processes, or on a cluster. It is a context manager.

    Args:
        work: The function to run, which may be a closure or come from a notebook. It is sent once,
            and the workers of a machine share its arrays. The values that a generator function
            yields arrive as progress messages.
        count: The number of workers. With ``None``, it follows from ``needs`` and the hardware.
        env: Additional environment variables for the workers.
        max_growth: The memory growth in bytes, since its first job, at which a worker is replaced.
        needs: The resources that each worker requires.
        cluster: The Ray cluster to run on.
    """

    def __init__(
        self,
        work: WorkFunction,
        count: int | None,
        *,
        env: Mapping[str, str] | None = None,
        max_growth: float = 1e9,
        needs: ResourceRequest = ResourceRequest(),  # noqa: B008
        cluster: "Cluster | None" = None,
    ) -> None:
        count = None if count is None else check_int("workers", count, low=1)
        self._max_growth, self._needs = max_growth, needs
        self._max_job_seconds: float | None = None
        self._slots: dict[int, _Slot] = {}
        self._queued_jobs: deque[_PendingJob] = deque()
        self._messages: queue.SimpleQueue[tuple[_Slot, WorkerMessage]] = queue.SimpleQueue()
        self._last_poll_time = time.monotonic()
        create_backend = cluster.create_backend if cluster else LocalBackend
        self._backend: ExecutorBackend = create_backend(work, env or {})
        try:
            self.restart_workers(count)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """Return the number of ready or busy workers, at least 1. On a cluster, it varies."""
        slots = self._slots.values()
        return max(1, sum(bool(slot.current_job) or slot.worker.ready for slot in slots))

    @property
    def active_job_count(self) -> int:
        """The number of jobs that are queued or running."""
        return len(self._queued_jobs) + sum(bool(slot.current_job) for slot in self._slots.values())

    @property
    def colocated_worker_count(self) -> int:
        """The number of workers whose cores ``restart(1)`` would assign to a single worker."""
        return min(len(self), self._backend.colocated_worker_count)

    @property
    def target_worker_count(self) -> int:
        """The number of workers once all are scheduled."""
        return self._backend.get_target_worker_count()

    @property
    def on_gpus(self) -> bool:
        """Whether the workers are assigned GPUs."""
        return self._backend.on_gpus

    def submit(self, tag: Any, job: Any, timeout: float | None = math.inf) -> None:
        """Queue ``job`` for an idle worker.

        Args:
            tag: The value that identifies the job in its messages.
            job: The argument of ``work``.
            timeout: The seconds without a message after which the worker is killed. ``None``
                derives it from completed jobs, and means no limit until one has completed.
        """
        self._queued_jobs.append(_PendingJob(tag, cloudpickle.dumps(job), timeout))
        self._supervise_workers()

    def wait(self, timeout: float = 1.0) -> list[WorkerMessage]:
        """Return the pending messages, waiting up to ``timeout`` seconds for the first.

        The list ends at a job's last message, so that the caller can keep that worker busy.
        """
        deadline = time.monotonic() + timeout
        while True:
            remaining_seconds = max(0, deadline - time.monotonic())
            messages = self._collect_messages(min(_POLL_INTERVAL, remaining_seconds))
            self._supervise_workers()
            if messages or time.monotonic() >= deadline:
                return messages

    def map(self, jobs: Iterable[Any], timeout: float | None = None) -> list[Any]:
        """Return the results of ``jobs`` in order. Retry lost jobs, and raise any other error."""
        try:
            return self._run_jobs(list(jobs), timeout)
        finally:
            if self.active_job_count:  # The next call would otherwise receive these jobs' results.
                self._stop_workers()

    def restart_workers(self, count: int | None) -> None:
        """Discard all workers and jobs, and divide the hardware among ``count`` new workers."""
        self._stop_workers()
        self._count = count
        self._backend.allocate_workers(count, self._needs)
        self._supervise_workers()
        deadline = time.monotonic() + _STARTUP_TIMEOUT  # Slower workers join later.
        workers = [slot.worker for slot in self._slots.values()]
        while time.monotonic() < deadline and not all(worker.ready for worker in workers):
            time.sleep(_POLL_INTERVAL)

    def disable_gpus(self) -> None:
        """Restart the workers with resources allocated as on a machine without GPUs."""
        self._needs = self._needs._replace(per_gpu=0)
        self.restart_workers(self._count)

    def close(self) -> None:
        """Stop all workers, and release the payload."""
        self._stop_workers()
        self._backend.close()

    def _run_jobs(self, jobs: list[Any], timeout: float | None) -> list[Any]:
        pending = deque(range(len(jobs)))
        results = [None] * len(jobs)
        failure_counts = Counter[int]()
        while pending or self.active_job_count:
            while pending and self.active_job_count < len(self):
                self.submit(pending[0], jobs[pending.popleft()], timeout)
            for message in self.wait(_POLL_INTERVAL):
                if message.message_type is not MessageType.FAILED:
                    results[message.tag] = message.value
                    continue
                failure_counts[message.tag] += 1
                is_retryable = isinstance(message.value, WorkerLostError)
                if not is_retryable or failure_counts[message.tag] == _MAX_ATTEMPTS:
                    raise message.value
                pending.append(message.tag)
        return results

    def _collect_messages(self, timeout: float) -> list[WorkerMessage]:
        messages: list[WorkerMessage] = []
        with contextlib.suppress(queue.Empty):
            while not messages or messages[-1].message_type is MessageType.PROGRESS:
                slot, message = self._messages.get(block=not messages, timeout=timeout)
                if slot.current_job:  # Otherwise the job was cancelled.
                    messages.append(message._replace(tag=slot.current_job.tag))
                    if message.message_type is not MessageType.PROGRESS:
                        slot.current_job = None
                    if message.message_type is MessageType.DONE:
                        self._max_job_seconds = max(self._max_job_seconds or 0, slot.idle_seconds)
        return messages

    def _supervise_workers(self) -> None:
        """Stop workers that timed out, replace unusable ones, and dispatch queued jobs."""
        now = time.monotonic()
        elapsed = min(now - self._last_poll_time, _MAX_POLL_GAP)
        self._last_poll_time = now
        default_timeout = math.inf
        if self._max_job_seconds is not None:
            default_timeout = max(HEARTBEAT_TIMEOUT, _TIMEOUT_FACTOR * self._max_job_seconds)
        for index, slot in list(self._slots.items()):
            if slot.current_job:
                slot.check_timeout(elapsed, slot.current_job.timeout or default_timeout)
            elif slot.has_failed or slot.memory_growth > self._max_growth or not slot.worker.usable:
                self._slots.pop(index).worker.stop()
        missing_count = max(0, self._backend.get_target_worker_count() - len(self._slots))
        free_indices = (index for index in itertools.count() if index not in self._slots)
        for index in itertools.islice(free_indices, missing_count):
            self._slots[index] = _Slot(self._backend.start_worker(index), self._messages)
        for slot in self._slots.values():
            if self._queued_jobs and not slot.current_job and slot.worker.ready:
                slot.start_job(self._queued_jobs.popleft())

    def _stop_workers(self) -> None:
        self._queued_jobs.clear()
        slots, self._slots = self._slots.values(), {}
        for slot in slots:
            slot.current_job = None
            slot.worker.stop()
        # Ray must not be disconnected while a thread uses it.
        deadline = time.monotonic() + _MAX_POLL_GAP
        for thread in filter(None, (slot.thread for slot in slots)):
            thread.join(max(0, deadline - time.monotonic()))


class _Slot:
    """A worker and its job. A thread relays messages, so that no worker can block the parent."""

    def __init__(
        self, worker: Worker, messages: queue.SimpleQueue[tuple[_Slot, WorkerMessage]]
    ) -> None:
        self.worker, self._messages = worker, messages
        self.current_job: _PendingJob | None = None
        self.thread: threading.Thread | None = None
        self.has_failed = False
        self.memory_growth = self._initial_memory_bytes = 0
        self.idle_seconds = 0.0
        self._running = False

    def start_job(self, current_job: _PendingJob) -> None:
        self.current_job, self.idle_seconds, self._running = current_job, 0.0, True
        thread = threading.Thread(target=self._relay_messages, args=(current_job.job,), daemon=True)
        thread.start()
        self.thread = thread

    def check_timeout(self, elapsed: float, timeout: float) -> None:
        """Add ``elapsed`` seconds of idle time, and kill the worker if it exceeds ``timeout``."""
        self.idle_seconds += elapsed
        if self._running and self.idle_seconds > timeout:
            self._report_failure(
                self.worker.create_lost_error(f"was silent for {timeout:.0f} s and timed out")
            )
            self.worker.stop()

    def _relay_messages(self, job: bytes) -> None:
        try:
            for message in self.worker.run_job(job):
                if message.message_type is not MessageType.PROGRESS:
                    break
                self.idle_seconds = 0.0
                self._messages.put((self, message))
        except Exception as error:
            self._report_failure(error)
        else:
            self._initial_memory_bytes = self._initial_memory_bytes or message.memory_bytes
            self.memory_growth = message.memory_bytes - self._initial_memory_bytes
            self._running = False
            self._messages.put((self, message))

    def _report_failure(self, error: Exception) -> None:
        self.has_failed, self._running = True, False
        self._messages.put((self, WorkerMessage(None, MessageType.FAILED, error)))
