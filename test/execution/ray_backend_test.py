import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
import pytest
from loopback import start_loopback_cluster

import evolution as ev
from evolution import neat
from evolution.execution.hardware import ResourceRequest
from evolution.execution.pool import WorkerPool
from evolution.execution.ray_connection import connect_cluster
from evolution.train.backend import get_backend_environment, wrap_missing_backend_error

TIMEOUT_SECONDS = 180
PARENT_SCRIPT = """
import os, sys, time
from evolution.execution.ray_connection import connect_cluster
from evolution.execution.pool import WorkerPool
with connect_cluster(sys.argv[1]) as cluster:
    workers = WorkerPool(lambda job: time.sleep(job) or os.getpid(), 1, cluster=cluster)
    print("pid", workers.map([0])[0], flush=True)
    workers.map([999])
"""


def wait_until(condition, step=lambda: time.sleep(0.1)):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        step()


def create_distribution(version, directory):
    """Return an import path with metadata for ``version`` of Evolution."""
    (info := directory / version / f"evolution-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: evolution\nVersion: {version}\n")
    return str(info.parent)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("address", ["local", "", "ray://127.0.0.1:10001", "127.0.0.1", True])
def test_invalid_cluster_address_raises(address, monkeypatch):
    with pytest.raises(ValueError, match=r"cluster must be .*HOST:PORT"):
        ev.search("data that is not read", cluster=address)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ValueError, match="RAY_ADDRESS must be"):
        neat.evolve(sum, inputs=1, outputs=1, cluster="auto")


def test_loopback_cluster_scenarios(tmp_path, monkeypatch):
    """Run all scenarios in one test, since a cluster is slow to start."""
    system_config = {"health_check_period_ms": 500}
    with start_loopback_cluster(_system_config=system_config) as nodes:
        version = next(
            (distribution.version for distribution in metadata.distributions(name="evolution")), "1"
        )
        nodes.add_node(cpus=2, gpus=2, env={"PYTHONPATH": create_distribution(version, tmp_path)})
        check_neat_survives_node_loss(nodes, tmp_path)
        check_workers_exit_with_the_parent(nodes)
        with connect_cluster(nodes.address) as cluster:
            assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
            check_gpu_assignment_and_shared_data(cluster, tmp_path)
            check_missing_backend_raises(cluster)
            check_version_mismatch_raises(cluster, tmp_path, monkeypatch)
            check_node_without_evolution_is_excluded(nodes, cluster, tmp_path)
        with pytest.raises(ev.ClusterError, match=r"127\.0\.0\.1 cannot import Evolution"):
            ev.search("data that is not read", cluster=nodes.address)


def check_neat_survives_node_loss(nodes, directory):
    parent_pid = os.getpid()

    def compute_fitness(network):
        if os.getpid() != parent_pid:
            (directory / os.environ.get("NODE", "first")).touch()
            while "NODE" in os.environ or not (directory / "temporary").exists():
                time.sleep(0.1)
        return network([0.5])[0]

    options = {"inputs": 1, "outputs": 1, "generations": 5, "seed": 0, "verbose": False}
    local = neat.evolve(compute_fitness, **options).best
    running = ThreadPoolExecutor().submit(
        neat.evolve, compute_fitness, cluster=nodes.address, **options
    )
    wait_until(lambda: (directory / "first").exists() or running.done())
    temporary_node = nodes.add_node(env={"NODE": "temporary"})
    wait_until(lambda: (directory / "temporary").exists() or running.done())
    nodes.kill_node(temporary_node)
    remote = running.result(timeout=TIMEOUT_SECONDS).best
    assert (remote.score, remote.genome.to_json()) == (local.score, local.genome.to_json())


def check_workers_exit_with_the_parent(nodes):
    command = [sys.executable, "-c", PARENT_SCRIPT, nodes.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        worker = int(next(line for line in parent.stdout if line.startswith(b"pid "))[4:])
        parent.kill()
    wait_until(lambda: has_ended(worker))


def check_gpu_assignment_and_shared_data(cluster, directory):
    np.save(directory / "x.npy", np.arange(1_000_000))
    x = np.load(directory / "x.npy", mmap_mode="r")

    def run_job(_):
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, _, _, _, inode, *name = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            if start <= x.ctypes.data < end:
                location = name[0], inode, x.ctypes.data - start
        return location, int(x.sum()), os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()

    with WorkerPool(run_job, None, needs=ResourceRequest(per_gpu=1), cluster=cluster) as workers:
        (directory / "x.npy").unlink()
        wait_until(lambda: len(workers) == 2)
        locations, sums, gpus, pids = zip(*workers.map([0, 1]), strict=True)
    assert sorted(gpus) == ["0", "1"]
    assert sums == (x.sum(), x.sum())
    assert locations[0] == locations[1]
    assert "plasma" in locations[0][0]
    wait_until(lambda: all(map(has_ended, pids)))


def check_missing_backend_raises(cluster):
    def run_job(_):
        with wrap_missing_backend_error():
            raise ModuleNotFoundError(name="tensorflow")

    expect_error = pytest.raises(
        ev.ClusterError, match=r"lacks .* tensorflow, which is not installed"
    )
    with WorkerPool(run_job, 1, cluster=cluster) as workers, expect_error:
        workers.map([0])


def check_version_mismatch_raises(cluster, directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.syspath_prepend(create_distribution("99", directory))
        with pytest.raises(ev.ClusterError, match="this process has 99"):
            cluster.check_versions()


def check_node_without_evolution_is_excluded(nodes, cluster, directory):
    (directory / "sitecustomize.py").write_text("import sys; sys.modules['evolution'] = None")
    with WorkerPool(abs, None, cluster=cluster) as workers:
        nodes.add_node(env={"PYTHONPATH": str(directory)})
        wait_until(lambda: len(workers) == 3, lambda: workers.wait(0.1))
        with pytest.warns(RuntimeWarning, match="evolution.*excluded"):
            results = workers.map([-1, -2, -3]), workers.wait(1.5)
        assert (results[0], len(workers)) == ([1, 2, 3], 2)


UV_RUN_SCRIPT = """
from types import SimpleNamespace
from unittest import mock
import ray
from ray._private import worker
from evolution.execution import ray_connection

def print_runtime_env(*_, **__):
    print(sorted(worker._maybe_modify_runtime_env({}, False)))

uv_command = "ray._private.runtime_env.uv_runtime_env_hook._get_uv_run_cmdline"
with (
    mock.patch(uv_command, return_value=["uv", "run", "script.py"]),
    mock.patch("psutil.process_iter", return_value=[SimpleNamespace(info={"name": "raylet"})]),
    mock.patch("ray.init", print_runtime_env),
):
    ray_connection._initialize_ray("auto")
    ray.init()
"""


def test_connecting_under_uv_run_uploads_nothing_and_restores_rays_default():
    output = subprocess.check_output([sys.executable, "-c", UV_RUN_SCRIPT], text=True)
    assert output.splitlines() == ["[]", "['py_executable', 'working_dir']"]


def test_workers_get_the_configured_backend_before_keras_is_imported(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "keras", raising=False)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setenv("KERAS_BACKEND", "")
    assert get_backend_environment() == {}
    (tmp_path / "keras.json").write_text('{"backend": "torch"}')
    assert get_backend_environment() == {"KERAS_BACKEND": "torch"}
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    assert get_backend_environment() == {"KERAS_BACKEND": "jax"}
