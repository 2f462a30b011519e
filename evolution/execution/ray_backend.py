"""Workers as Ray actors. Ray stops them with their parent, and copies the data once per node."""

import contextlib
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ray

from evolution.core.errors import ClusterError, WorkerLostError
from evolution.execution.hardware import (
    NO_GPU,
    VISIBLE_GPUS,
    NodeResources,
    ResourceRequest,
    build_worker_environment,
)
from evolution.execution.payload import WorkerPayload, WorkFunction
from evolution.execution.resources import allocate_resources
from evolution.execution.worker import MessageType, WorkerMessage

NODE_ID = "ray.io/node-id"  # A label that every node has.

_NODE_REFRESH_SECONDS = 1
# Limits on consecutive node refreshes without a scheduled worker.
_WARNING_POLL_COUNT = 30
_MAX_POLL_COUNT = 600


class RayBackend:
    """An ``ExecutorBackend``. ``get_nodes`` returns the live nodes by id."""

    def __init__(
        self,
        get_nodes: Callable[[], dict[str, NodeResources]],
        work: WorkFunction,
        env: Mapping[str, str],
    ) -> None:
        self.actors: set[_RayWorker] = set()
        self.failure_count = 0
        self.excluded_nodes: dict[str, str] = {}  # The reason, by node id.
        self._get_nodes, self._env = get_nodes, dict(env)
        self._payload: Any = ray.put(tuple(WorkerPayload.from_work(work, same_machine=False)))
        self._actor_class = _create_actor_class()
        self._warned_nodes: set[str] = set()

    @property
    def colocated_worker_count(self) -> int:
        max_count = max(
            (self.allocation.count_workers([machine]) for machine in self._machines), default=1
        )
        return 1 if self.allocation.per_gpu else max(1, max_count)

    @property
    def on_gpus(self) -> bool:
        return bool(self.allocation.per_gpu)

    def allocate_workers(self, count: int | None, needs: ResourceRequest) -> None:
        self._count, self._needs, self._empty_poll_count = count, needs, 0
        self._whole_node = (count or needs.max_workers) == 1
        self._refresh_nodes()

    def get_target_worker_count(self) -> int:
        if time.monotonic() - self._last_refresh_time > _NODE_REFRESH_SECONDS:
            self._refresh_nodes()
            self._check_scheduling_timeout()
        return self._count or max(
            1, int(min(self._needs.max_workers, self.allocation.count_workers(self._machines)))
        )

    def start_worker(self, slot_index: int) -> _RayWorker:
        allocation = self.allocation
        env = build_worker_environment(allocation.cores)
        if not allocation.per_gpu:
            env[VISIBLE_GPUS] = NO_GPU
        excluded_ids = ",".join(self.excluded_nodes)
        handle = self._actor_class.options(
            num_cpus=allocation.cores,
            num_gpus=1 / allocation.per_gpu if allocation.per_gpu else 0,
            memory=allocation.memory or None,
            runtime_env={"env_vars": env | self._env},
            label_selector={NODE_ID: f"!in({excluded_ids})"} if excluded_ids else {},
        ).remote([self._payload])  # In a list, it is not fetched until the first job.
        return _RayWorker(self, handle)

    def close(self) -> None:
        self._payload = None

    def _refresh_nodes(self) -> None:
        """Update the node list and the allocation, and warn about newly excluded nodes."""
        nodes, excluded_nodes = self._get_nodes(), dict(self.excluded_nodes)
        self._machines = [machine for node, machine in nodes.items() if node not in excluded_nodes]
        self.allocation = allocate_resources(
            self._machines, self._needs, self._count, whole_node=self._whole_node
        )
        self._last_refresh_time = time.monotonic()
        for node in excluded_nodes.keys() - self._warned_nodes:
            if not self._machines:
                raise ClusterError(excluded_nodes[node])
            self._warned_nodes.add(node)
            warnings.warn(f"{excluded_nodes[node]} It is excluded.", RuntimeWarning, stacklevel=1)

    def _check_scheduling_timeout(self) -> None:
        """Warn, and finally raise ``ClusterError``, while no actor can be scheduled."""
        # A busy actor does not answer a health check, but it has a node.
        is_scheduled = any(actor.node or actor.ready for actor in self.actors)
        self._empty_poll_count = 0 if is_scheduled else self._empty_poll_count + 1
        if self._empty_poll_count == _WARNING_POLL_COUNT:
            self._whole_node = False  # Other jobs may use a part of each node.
            message = f"Waiting for the cluster to have {self.allocation} free."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        if self._empty_poll_count >= _MAX_POLL_COUNT:
            raise ClusterError(
                f"For ten minutes, no node of the cluster had {self.allocation} free."
            )


class _RayWorker:
    """A ``Worker`` that wraps a Ray actor handle."""

    def __init__(self, backend: RayBackend, handle: Any) -> None:
        self._backend, self._handle = backend, handle
        self._allocation = backend.allocation
        self.node = self._address = ""
        self._has_completed_job = self._is_dead = False
        self._health_check: Any = None
        self._start_health_check()
        backend.actors.add(self)

    @property
    def ready(self) -> bool:
        if self._seen_failure_count != self._backend.failure_count:  # Its node may have failed.
            self._start_health_check()
        if self._health_check and ray.wait([self._health_check], timeout=0)[0]:
            try:
                self.node, self._address = ray.get(self._health_check)
            except ray.exceptions.RayError:
                self._is_dead = True
            self._health_check = None
        return not self._health_check and self.usable

    @property
    def usable(self) -> bool:
        if self._is_dead or self.node in self._backend.excluded_nodes:
            return False
        return self._allocation == self._backend.allocation

    def run_job(self, job: bytes) -> Iterator[WorkerMessage]:
        try:
            for reference in self._handle.run_job.remote(job):
                message: WorkerMessage = pickle.loads(ray.get(reference))
                if isinstance(message.value, ImportError) and not self._has_completed_job:
                    raise message.value
                self._has_completed_job |= message.message_type is MessageType.DONE
                yield message
        except ImportError as error:
            # Ray's wrapper would add a traceback.
            cause = str(getattr(error, "cause", error)).rstrip(".")
            reason = f"The node {self._address} lacks a module that the job imports: {cause}."
            self._backend.excluded_nodes[self.node] = reason
            raise WorkerLostError(reason) from error
        except ray.exceptions.RayError as error:
            self._backend.failure_count += 1
            lost_error = WorkerLostError(
                f"The worker on {self._address} died, or its node was lost."
            )
            lost_error.add_note(str(error))
            raise lost_error from None

    def create_lost_error(self, reason: str) -> WorkerLostError:
        return WorkerLostError(f"The worker on {self._address} {reason}.")

    def stop(self) -> None:
        self._backend.actors.discard(self)
        with contextlib.suppress(ray.exceptions.RayError):
            ray.kill(self._handle)

    def _start_health_check(self) -> None:
        self._seen_failure_count = self._backend.failure_count
        self._health_check = self._handle.get_node_info.remote()


def _create_actor_class() -> Any:
    # A local class is pickled by value, so a node without Evolution can still report its id.
    class EvolutionWorker:
        def __init__(self, references: list[Any]) -> None:
            self._references = references
            self._work: Any = None

        def get_node_info(self) -> tuple[str, str]:
            return ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()

        def run_job(self, job: bytes) -> Iterator[bytes]:
            from evolution.execution.worker import execute_job

            yield from execute_job(self._load_work, job)

        def _load_work(self) -> Any:
            from evolution.execution.payload import WorkerPayload

            self._work = self._work or WorkerPayload(*ray.get(self._references[0])).load_work()
            return self._work

    return ray.remote(EvolutionWorker)
