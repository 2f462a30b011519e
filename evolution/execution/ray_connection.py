"""The connection to a running Ray cluster. Ray is imported only when one is requested."""

import os
import re
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING
from unittest import mock

import psutil

from evolution.core.errors import ClusterError, ParameterError, format_argument, format_parameter
from evolution.execution.hardware import NodeResources
from evolution.execution.payload import WorkFunction

if TYPE_CHECKING:
    from evolution.execution.ray_backend import RayBackend

_VERSION_CHECK_TIMEOUT = 30
# By default, Ray retries an unreachable address for many minutes.
_CONNECT_TIMEOUTS = {"RAY_gcs_server_port_wait_time_s": "1", "RAY_py_gcs_connect_timeout_s": "5"}


class Cluster:
    """The cluster that this process is connected to."""

    def get_nodes(self) -> dict[str, NodeResources]:
        """Return the live nodes that have a CPU, by node id."""
        import ray

        return {
            node["NodeID"]: NodeResources(
                int(resources["CPU"]), resources.get("memory", 0), int(resources.get("GPU", 0))
            )
            for node in ray.nodes()
            if node["Alive"] and (resources := node["Resources"]).get("CPU", 0) >= 1
        }

    def create_backend(self, work: WorkFunction, env: Mapping[str, str]) -> "RayBackend":
        """Return a backend that runs ``work`` on Ray actors with the variables ``env``."""
        from evolution.execution.ray_backend import RayBackend

        return RayBackend(self.get_nodes, work, env)

    def check_versions(self) -> None:
        """Raise unless every responding node has this process's version of Evolution."""
        import ray

        from evolution.execution.ray_backend import NODE_ID

        def get_version() -> str | None:  # Local functions are pickled by value.
            distributions = metadata.distributions(name="evolution")
            return next((distribution.version for distribution in distributions), None)

        local_version = get_version()

        def find_installation_error() -> str:
            node = f"The node {ray.util.get_node_ip_address()}"
            try:
                import_module("evolution")
            except ImportError as error:
                return f"{node} cannot import Evolution: {error}."
            if local_version and (version := get_version()) and version != local_version:
                return f"{node} has Evolution {version}, and this process has {local_version}."
            return ""

        task = ray.remote(num_cpus=0, max_retries=0)(find_installation_error)
        references = [
            task.options(label_selector={NODE_ID: node}).remote() for node in self.get_nodes()
        ]
        ready, _ = ray.wait(references, num_returns=len(references), timeout=_VERSION_CHECK_TIMEOUT)
        for reference in ready:
            with suppress(ray.exceptions.RayError):
                if message := ray.get(reference):
                    raise ClusterError(f"{message} Install it on every node.")


@contextmanager
def connect_cluster(address: str | None) -> Iterator[Cluster | None]:
    """Connect to the cluster at ``address``, or yield ``None`` if ``address`` is ``None``.

    A connection that the user made with ``ray.init`` is reused, and stays open.
    """
    if address is None:
        yield None
        return
    _check_address(address)
    if not find_spec("ray"):
        raise ImportError("cluster needs the package ray: pip install ray")
    with _shorten_connect_timeouts():
        import ray

        if owns_connection := not ray.is_initialized():
            _initialize_ray(address)
    try:
        if not owns_connection and address not in (
            "auto",
            current_address := ray.get_runtime_context().gcs_address,
        ):
            argument = format_argument("cluster", "auto")
            raise ParameterError(
                "cluster", f"This process has joined Ray at {current_address}. Pass {argument}."
            )
        cluster = Cluster()
        cluster.check_versions()
        yield cluster
    finally:
        if owns_connection:
            with _preserve_sigterm_handler():
                ray.shutdown()


def _check_address(address: object) -> None:
    # For "local" or "", Ray would start a cluster of its own.
    source = format_parameter("cluster")
    if address == "auto" and os.environ.get("RAY_ADDRESS"):
        source, address = "RAY_ADDRESS", os.environ["RAY_ADDRESS"]
    if not (isinstance(address, str) and re.fullmatch(r"auto|[^/\s]+:\d{1,5}", address)):
        raise ParameterError(
            "cluster",
            f'{source} must be "auto" or the HOST:PORT of a running Ray head, got {address!r}. '
            "From outside a cluster, use `ray job submit`.",
        )


def _initialize_ray(address: str) -> None:
    import ray

    if not any(
        "raylet" in (process.info["name"] or "") for process in psutil.process_iter(["name"])
    ):
        head = "HOST:PORT" if address == "auto" else address
        raise ClusterError(
            "This machine is not a Ray node, and a run must start on one. Join with "
            f"`ray start --address {head}`, or create a cluster with `ray start --head`."
        )
    try:
        with _preserve_sigterm_handler(), _disable_uv_upload():
            ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise ClusterError(f"No Ray cluster could be joined at {address!r}: {error}") from error


@contextmanager
def _shorten_connect_timeouts() -> Iterator[None]:
    """Set Ray's connection timeouts, unless the user has set them."""
    added = _CONNECT_TIMEOUTS.keys() - os.environ.keys()
    os.environ.update({name: _CONNECT_TIMEOUTS[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextmanager
def _disable_uv_upload() -> Iterator[None]:
    """Stop ``ray.init`` from uploading the working directory under ``uv run``, unless requested.

    Ray reads the variable at import, which may already have happened, so this sets its constant.
    """
    from ray._private import ray_constants

    name = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    with mock.patch.object(ray_constants, name, ray_constants.env_bool(name, False), create=True):
        yield


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Restore the SIGTERM handler. Ray's handler would exit without saving the run."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        with suppress(ValueError, TypeError):  # Not the main thread, or not Python's handler.
            signal.signal(signal.SIGTERM, handler)
