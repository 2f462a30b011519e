"""A real Ray cluster on this machine that uses only loopback addresses."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Prevents a route lookup for a public address.
    "TPU_VISIBLE_CHIPS": "",  # Prevents a cloud metadata query on a TPU host.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # Prevents other tests from starving the workers.
    "RAY_ADDRESS": "",
    "RAY_AUTH_MODE": "disabled",  # Prevents writing a token to the home directory.
}


class LoopbackCluster:
    def __init__(self, cluster):
        self._cluster = cluster

    @property
    def address(self):
        return self._cluster.address

    def add_node(self, cpus=1, gpus=0, env=None, **options):
        """Start a node. Only its workers get the environment variables ``env``."""
        # Ray would replace this process's SIGTERM handler.
        with mock.patch.dict(os.environ, env or {}), mock.patch("signal.signal"):
            return self._cluster.add_node(
                node_ip_address="127.0.0.1", num_cpus=cpus, num_gpus=gpus, **options
            )

    def kill_node(self, node):
        self._cluster.remove_node(node, allow_graceful=False)


@contextmanager
def start_loopback_cluster(**head_options):
    """Start a head node without CPUs, so that all jobs run on added nodes."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        mock.patch.dict(os.environ, ENVIRONMENT | {"RAY_TMPDIR": directory}),
    ):
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported too soon."
        cluster = Cluster(enable_token_auth=False)
        try:
            # Even with the dashboard and usage statistics off, this server queries cloud metadata.
            with mock.patch("ray._private.node.Node.start_api_server"):
                disabled_services = {"include_dashboard": False, "include_log_monitor": False}
                LoopbackCluster(cluster).add_node(
                    cpus=0, no_monitor=True, **disabled_services, **head_options
                )
            yield LoopbackCluster(cluster)
        finally:
            cluster.shutdown()
