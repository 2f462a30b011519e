"""Workers as spawned processes on this machine."""

import contextlib
import pickle
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Pipe
from os import environ
from pathlib import Path

import psutil
from loky.backend import resource_tracker
from loky.backend.process import LokyProcess

from evolution.core.errors import WorkerLostError
from evolution.execution import hardware
from evolution.execution.hardware import NO_GPU, VISIBLE_GPUS, ResourceRequest
from evolution.execution.memory import get_private_memory, get_usable_memory
from evolution.execution.payload import WorkerPayload, WorkFunction
from evolution.execution.worker import (
    WorkerMessage,
    block_stop_signals,
    kill_children,
    serve_jobs,
)

_MEMORY_CHECK_SECONDS = 0.25
_LARGE_WORKER_MEMORY_FRACTION = 0.25
_MAX_MEMORY_FRACTION = 0.97


class LocalBackend:
    """An ``ExecutorBackend`` whose workers memory-map the payload from a private directory."""

    def __init__(self, work: WorkFunction, env: Mapping[str, str]) -> None:
        self._env, self._cores = dict(env), hardware.count_usable_cores()
        self._directory = Path(tempfile.mkdtemp(prefix="evolution-"))
        resource_tracker.register(str(self._directory), "folder")  # Cleans up after SIGKILL.
        try:
            WorkerPayload.from_work(work, same_machine=True).write_files(self._directory)
        except BaseException:
            self.close()
            raise

    @property
    def colocated_worker_count(self) -> int:
        return 1 if self._gpus else self._cores

    @property
    def on_gpus(self) -> bool:
        return bool(self._gpus)

    def allocate_workers(self, count: int | None, needs: ResourceRequest) -> None:
        self._needs, self._gpus = needs, hardware.list_visible_gpus() if needs.per_gpu else []
        self._count = count or needs.count_workers(hardware.get_local_resources())

    def get_target_worker_count(self) -> int:
        return self._count

    def start_worker(self, slot_index: int) -> _LocalWorker:
        env = hardware.build_worker_environment(threads=max(1, self._cores // self._count))
        env["TMPDIR"] = str(self._directory)  # Also removes a killed worker's files.
        if self._gpus:
            env[VISIBLE_GPUS] = self._gpus[slot_index % len(self._gpus)].name
        elif not self._needs.per_gpu:
            env[VISIBLE_GPUS] = environ.get(VISIBLE_GPUS, NO_GPU)
        return _LocalWorker(self._directory, self._directory / f"{slot_index}.log", env | self._env)

    def close(self) -> None:
        shutil.rmtree(self._directory)
        resource_tracker.unregister(str(self._directory), "folder")


class _LocalWorker:
    """A ``Worker``. Its pipe buffers a job until the process has started, so it is always ready."""

    ready = True

    def __init__(self, directory: Path, log_path: Path, env: dict[str, str]) -> None:
        self._connection, worker_connection = Pipe()
        self._log_path = log_path
        self._process = LokyProcess(
            target=serve_jobs, args=(worker_connection, directory, log_path), env=env
        )
        with block_stop_signals():
            self._process.start()
        worker_connection.close()
        self._handle = psutil.Process(self._process.pid)

    @property
    def usable(self) -> bool:
        return bool(self._process.is_alive())

    def run_job(self, job: bytes) -> Iterator[WorkerMessage]:
        try:
            self._connection.send_bytes(job)
            while True:
                while not self._connection.poll(_MEMORY_CHECK_SECONDS):
                    # A child that it forked may hold the pipe open.
                    if not (self.usable or self._connection.poll()):
                        raise EOFError
                    self._check_memory()
                yield pickle.loads(self._connection.recv_bytes())
        except EOFError, OSError, psutil.NoSuchProcess:
            self._process.join(1)
            code = self._process.exitcode
            hint = ", as happens when memory runs out" if code == -9 else ""
            raise self.create_lost_error(f"died with exit code {code}{hint}") from None

    def create_lost_error(self, reason: str) -> WorkerLostError:
        error = WorkerLostError(f"The worker process {reason}.")
        with contextlib.suppress(OSError):
            error.add_note(self._log_path.read_text(errors="replace")[-2000:])
        return error

    def stop(self) -> None:
        self._kill_process_tree()
        self._process.join()

    def _kill_process_tree(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._handle.suspend()  # Otherwise it would report its children's exit as an error.
            kill_children(self._handle)
            self._handle.kill()

    def _check_memory(self) -> None:
        """Kill a large worker when memory is nearly full. With swap, the machine would stall."""
        size, memory = get_private_memory(self._handle), get_usable_memory()
        if (
            size > _LARGE_WORKER_MEMORY_FRACTION * memory.total
            and memory.available < (1 - _MAX_MEMORY_FRACTION) * memory.total
        ):
            self._kill_process_tree()
            raise self.create_lost_error(
                f"used {size / 1e9:.1f} GB as memory ran out, and was killed"
            )
