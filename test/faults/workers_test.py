import os
import resource
import signal

import psutil
import pytest

from evolution.core.errors import WorkerLostError
from evolution.execution.pool import WorkerPool


def test_worker_output_is_suppressed_and_out_of_memory_fails_one_job(capfd):
    def allocate_megabytes(job):
        os.write(2, b"A warning about retracing.")
        if job == "be killed":  # Simulates the out-of-memory killer.
            os.kill(os.getpid(), signal.SIGKILL)
        limit = psutil.Process().memory_info().vms + 20_000_000
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        return len([b"x" * 1_000_000 for _ in range(job)])

    with WorkerPool(allocate_megabytes, 1) as workers:
        with pytest.raises(MemoryError):
            workers.map([500])
        workers.submit(0, "be killed")
        (event,) = workers.wait(60)
        assert isinstance(event.value, WorkerLostError)
        assert "memory runs out" in str(event.value)
        assert workers.map([3]) == [3]
    assert capfd.readouterr() == ("", "")
