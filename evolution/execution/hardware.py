"""CPU and GPU discovery, and the number of workers that fit. It imports no Keras backend."""

import itertools
import math
import os
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import pynvml
from loky import cpu_count

from evolution.core.gpu import MEMORY_ON_DEMAND
from evolution.execution.memory import get_usable_memory

VISIBLE_GPUS, NO_GPU = "CUDA_VISIBLE_DEVICES", "-1"

_WORKERS_BEFORE_THREADS = 4
_GPU_BYTES_PER_WORKER = 4e9
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "PJRT_NPROC",
)


class NodeResources(NamedTuple):
    """A machine's cores, free bytes of memory, GPU count, and minimum free bytes of a GPU."""

    cores: int
    memory: float
    gpus: int = 0
    gpu_memory: float = math.inf


class ResourceRequest(NamedTuple):
    """The resources that one worker requires.

    Attributes:
        memory: The worker's memory in bytes.
        cores: The maximum number of cores that it uses efficiently.
        per_gpu: The maximum number of workers per GPU, or 0 if it uses no GPU.
        max_workers: The maximum number of workers that there are jobs for.
    """

    memory: float = 0
    cores: int = 1
    per_gpu: int = 0
    max_workers: float = math.inf

    def count_workers(self, machine: NodeResources) -> int:
        """Return the default number of workers for ``machine``."""
        if machine.gpus and self.per_gpu:
            max_per_gpu = machine.gpu_memory / _GPU_BYTES_PER_WORKER
            count = machine.gpus * max(
                1, int(min(self.per_gpu, machine.cores / machine.gpus, max_per_gpu))
            )
        else:
            count = max(min(machine.cores, _WORKERS_BEFORE_THREADS), machine.cores // self.cores)
        return max(1, int(min(count, self.max_workers, machine.memory / max(1, self.memory))))


class Gpu(NamedTuple):
    """A GPU's identifier in ``CUDA_VISIBLE_DEVICES``, and its free bytes (0 if unknown)."""

    name: str
    memory: float


def get_local_resources() -> NodeResources:
    """Return the resources that are available to this process."""
    gpus = list_visible_gpus()
    min_gpu_memory = min((gpu.memory for gpu in gpus), default=0)
    return NodeResources(
        count_usable_cores(), get_usable_memory().available, len(gpus), min_gpu_memory
    )


def count_usable_cores() -> int:
    """Return the number of physical cores within the affinity mask and the container limit."""
    return int(cpu_count(only_physical_cores=True))


def list_visible_gpus() -> list[Gpu]:
    """Return the NVIDIA GPUs that this process may use. Each MIG instance counts as one GPU."""
    installed = _query_installed_gpus()
    if VISIBLE_GPUS not in os.environ or not installed:
        return [gpu for parent, instances in installed.items() for gpu in instances or [parent]]
    visible = []
    for name in map(str.strip, os.environ[VISIBLE_GPUS].split(",")):
        memory = _find_free_memory(name, installed)
        if memory is None:  # CUDA also stops at the first invalid name.
            break
        # CUDA may number the GPUs in another order, so a worker gets the user's name.
        visible.append(Gpu(name, memory))
    return visible


def build_worker_environment(threads: int) -> dict[str, str]:
    """Return environment variables that limit a worker to ``threads`` and on-demand GPU memory."""
    on_demand = {name: os.environ.get(name, value) for name, value in MEMORY_ON_DEMAND.items()}
    return dict.fromkeys(_THREAD_VARIABLES, str(threads)) | on_demand


def _find_free_memory(name: str, installed: dict[Gpu, list[Gpu]]) -> float | None:
    """Return the free bytes of the GPU with the index or UUID ``name``, or ``None`` if invalid."""
    if name.startswith("MIG-"):
        instances = itertools.chain.from_iterable(installed.values())
        return next((gpu.memory for gpu in instances if gpu.name == name), 0)
    matches = [
        (instances or [parent])[0]  # For a partitioned GPU, CUDA selects the first instance.
        for index, (parent, instances) in enumerate(installed.items())
        if name == str(index) or (name.startswith("GPU-") and parent.name.startswith(name))
    ]
    return matches[0].memory if len(matches) == 1 else None


def _query_installed_gpus() -> dict[Gpu, list[Gpu]]:
    """Map each accessible GPU to its MIG instances. A failed query affects only its device."""
    installed = {}
    with suppress(pynvml.NVMLError), ExitStack() as stack:  # There may be no driver.
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # CUDA also omits a lost or inaccessible GPU.
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                installed[_query_gpu(handle)] = _query_mig_instances(handle)
    return installed


def _query_mig_instances(handle: Any) -> list[Gpu]:
    instances = []
    with suppress(pynvml.NVMLError):  # Most GPUs do not support MIG.
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(pynvml.NVMLError):  # The index is unused, or MIG is disabled.
                instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
                instances.append(_query_gpu(instance))
    return instances


def _query_gpu(handle: Any) -> Gpu:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).free
    except pynvml.NVMLError:  # NoPermission for a MIG parent, NotSupported with unified memory.
        memory = 0
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), memory)
