import os
from types import SimpleNamespace

import pynvml
import pytest

from evolution.execution import hardware
from evolution.execution.hardware import NodeResources, ResourceRequest, list_visible_gpus
from evolution.execution.pool import WorkerPool
from evolution.execution.resources import ResourceAllocation, allocate_resources

GPU_UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33"]
NEAT, LARGE, SMALL = (
    ResourceRequest(),
    ResourceRequest(2e9, 4, per_gpu=1),
    ResourceRequest(2e9, 4, per_gpu=4),
)


@pytest.fixture
def mock_gpus(monkeypatch):
    """Mock an NVML driver with three GPUs."""
    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(GPU_UUIDS),
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetUUID": GPU_UUIDS.__getitem__,
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(free=[80e9, 40e9, 9e9][index]),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("variable", "names"),
    [
        ("2, 0", ["2", "0"]),
        ("GPU-bb,GPU-aa11", ["GPU-bb", "GPU-aa11"]),
        ("MIG-1,MIG-2", ["MIG-1", "MIG-2"]),
        ("1,3,0", ["1"]),
        ("GPU-aa", []),
        ("-1", []),
        ("", []),
    ],
)
def test_cuda_visible_devices_selects_gpus(mock_gpus, monkeypatch, variable, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert [gpu.name for gpu in list_visible_gpus()] == names


def make_failing_query(error_code, results):
    """Return a mock NVML function that raises for arguments that are not keys of ``results``."""

    def query_driver(*arguments):
        if arguments not in results:
            raise pynvml.NVMLError(error_code)
        return results[arguments]

    return query_driver


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, [("MIG-a", 9e9), ("MIG-b", 5e9)]),
        ("MIG-b,MIG-a", [("MIG-b", 5e9), ("MIG-a", 9e9)]),
        ("0", [("0", 9e9)]),
    ],
)
def test_mig_instances_are_found_when_the_parent_denies_queries(
    mock_gpus, monkeypatch, variable, expected
):
    memory = {("a",): SimpleNamespace(free=9e9), ("b",): SimpleNamespace(free=5e9)}
    driver = {
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetUUID": {0: "GPU-aa11", "a": "MIG-a", "b": "MIG-b"}.get,
        "nvmlDeviceGetMemoryInfo": make_failing_query(pynvml.NVML_ERROR_NO_PERMISSION, memory),
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": make_failing_query(
            pynvml.NVML_ERROR_NOT_FOUND, {(0, 0): "a", (0, 2): "b"}
        ),
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    if variable:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert list_visible_gpus() == expected


def test_failed_query_affects_only_its_gpu(mock_gpus, monkeypatch):
    handles = make_failing_query(pynvml.NVML_ERROR_GPU_IS_LOST, {(0,): 0, (2,): 2})
    memory = make_failing_query(pynvml.NVML_ERROR_NOT_SUPPORTED, {(2,): SimpleNamespace(free=9e9)})
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handles)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)
    assert list_visible_gpus() == [("GPU-aa11", 0), ("GPU-bb33", 9e9)]
    assert SMALL.count_workers(hardware.get_local_resources()._replace(cores=64, memory=256e9)) == 2


def test_gpu_memory_is_the_minimum_over_visible_gpus(mock_gpus, monkeypatch):
    assert hardware.get_local_resources()[2:] == (3, 9e9)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,GPU-aa2")
    assert hardware.get_local_resources()[2:] == (2, 40e9)


@pytest.mark.parametrize(
    ("needs", "machine", "count"),
    [
        (SMALL, NodeResources(2, 16e9), 2),
        (SMALL, NodeResources(12, 64e9), 4),
        (SMALL, NodeResources(64, 256e9), 16),
        (SMALL, NodeResources(64, 7e9), 3),
        (SMALL, NodeResources(8, 1e9), 1),
        (SMALL._replace(max_workers=3), NodeResources(64, 256e9), 3),
        (LARGE, NodeResources(64, 256e9, 2, 80e9), 2),
        (SMALL, NodeResources(64, 256e9, 2, 80e9), 8),
        (SMALL, NodeResources(64, 256e9, 2, 9e9), 4),
        (SMALL, NodeResources(64, 256e9, 2, 1e9), 2),
        (SMALL, NodeResources(6, 256e9, 2, 80e9), 6),
        (NEAT, NodeResources(64, 256e9, 2, 80e9), 64),
    ],
)
def test_default_worker_count_fits_the_machine(needs, machine, count):
    assert needs.count_workers(machine) == count


def test_each_worker_and_its_replacement_see_one_gpu(mock_gpus):
    def run_job(job):
        if job == "die":
            os._exit(1)
        return dict(os.environ)

    with WorkerPool(run_job, 4, needs=SMALL) as workers:
        workers.submit(0, "die")
        while workers.active_job_count:
            workers.wait()
        environments = workers.map(range(4))
        assert (workers.colocated_worker_count, workers.on_gpus) == (1, True)
    assert sorted(env["CUDA_VISIBLE_DEVICES"] for env in environments) == sorted(
        [*GPU_UUIDS, GPU_UUIDS[0]]
    )
    assert environments[0]["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert environments[0]["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_disabling_gpus_recomputes_the_worker_count(mock_gpus, monkeypatch):
    monkeypatch.setattr(hardware, "get_local_resources", lambda: NodeResources(2, 64e9, 1))
    with WorkerPool(abs, None, needs=LARGE) as workers:
        assert workers.target_worker_count == 1
        workers.disable_gpus()
        assert (workers.target_worker_count, workers.on_gpus) == (2, False)


@pytest.mark.parametrize("variable", [None, "1"])
def test_cpu_workers_see_only_explicitly_selected_gpus(mock_gpus, monkeypatch, variable):
    if variable:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    with WorkerPool(os.getenv, 1) as workers:
        assert workers.map(["CUDA_VISIBLE_DEVICES"]) == [variable or "-1"]


CPUS = [NodeResources(0, 8e9), NodeResources(16, 64e9), NodeResources(32, 64e9)]
MIXED = [*CPUS, NodeResources(16, 64e9, 2)]


@pytest.mark.parametrize(
    ("machines", "needs", "requested", "cores", "per_gpu", "expected_count"),
    [
        (CPUS, SMALL, None, 4, 0, 12),
        (CPUS, SMALL, 20, 2, 0, 24),
        (CPUS, SMALL, 100, 1, 0, 48),
        (CPUS, SMALL, 1, 32, 0, 1),
        (MIXED, LARGE, None, 4, 1, 2),
        (MIXED, SMALL, None, 2, 4, 8),
        (MIXED, SMALL, 3, 4, 2, 4),
        (MIXED, SMALL, 1, 4, 1, 2),
        (MIXED, NEAT, None, 1, 0, 64),
        (MIXED, NEAT, 1, 1, 0, 64),
    ],
)
def test_cluster_allocation_is_the_largest_that_fits(
    machines, needs, requested, cores, per_gpu, expected_count
):
    allocation = allocate_resources(machines, needs, requested, whole_node=requested == 1)
    assert (allocation, allocation.count_workers(machines)) == (
        ResourceAllocation(cores, needs.memory, per_gpu),
        expected_count,
    )
