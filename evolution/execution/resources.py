"""Division of a cluster's nodes into equal resource allocations, one per worker."""

from collections.abc import Sequence
from typing import NamedTuple

from evolution.execution.hardware import NodeResources, ResourceRequest

_MAX_WORKERS_PER_GPU = 8  # Only an explicit ``count`` exceeds ``ResourceRequest.per_gpu``.


class ResourceAllocation(NamedTuple):
    """One worker's cores and bytes of memory. ``per_gpu`` workers share a GPU; 0 means no GPU."""

    cores: int
    memory: float
    per_gpu: int

    def __str__(self) -> str:
        gpu = f", {1 / self.per_gpu:.2g} GPU" if self.per_gpu else ""
        return f"{self.cores} CPU{gpu} and {self.memory / 1e9:.0f} GB"

    def count_workers(self, machines: Sequence[NodeResources]) -> int:
        """Return the number of workers with this allocation that fit on ``machines``."""
        return sum(map(self._count_workers_on_machine, machines))

    def _count_workers_on_machine(self, machine: NodeResources) -> int:
        count = int(min(machine.cores / self.cores, machine.memory / max(1, self.memory)))
        return min(count, machine.gpus * self.per_gpu) if self.per_gpu else count


def allocate_resources(
    machines: Sequence[NodeResources],
    needs: ResourceRequest,
    count: int | None,
    *,
    whole_node: bool = False,
) -> ResourceAllocation:
    """Return the largest allocation with which ``count`` workers, or the default number, fit.

    If ``needs`` uses GPUs and any machine has one, only those machines are used, since CPU trials
    would be far slower. With ``whole_node``, a CPU worker may take all cores of a node.
    """
    machines = [machine for machine in machines if machine.cores and machine.memory >= needs.memory]
    gpu_machines = [machine for machine in machines if machine.gpus and needs.per_gpu]
    count = count or int(
        min(needs.max_workers, sum(map(needs.count_workers, gpu_machines or machines)))
    )
    max_cores = needs.cores
    if whole_node and needs.cores > 1 and not gpu_machines:
        max_cores = max([max_cores, *(machine.cores for machine in machines)])
    allocations = [
        ResourceAllocation(cores, needs.memory, per_gpu)
        for per_gpu in (range(1, _MAX_WORKERS_PER_GPU + 1) if gpu_machines else [0])
        for cores in range(max_cores, 0, -1)
    ]
    return max(allocations, key=lambda allocation: min(count, allocation.count_workers(machines)))
