import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from evolution.core.errors import WorkerError
from evolution.execution.payload import WorkerPayload
from evolution.execution.pool import MessageType, WorkerPool


def wait_for_messages(workers, count):
    messages = []
    while len(messages) < count:
        messages += workers.wait(0.05)
    return messages


def wait_for_message(workers):
    return wait_for_messages(workers, 1)[0]


def test_closure_and_arrays_reach_workers_and_processes_exit():
    data = np.arange(100_000)
    with WorkerPool(lambda index: (int(data[index]), os.getpid()), 2) as workers:
        values, pids = zip(*workers.map([5, 99_999, 7]), strict=True)
    assert values == (5, 99_999, 7)
    assert len(set(pids)) == 2
    assert not any(map(psutil.pid_exists, pids))


def test_exception_keeps_its_type_and_traceback():
    with WorkerPool(lambda job: 1 / job, 1) as workers, pytest.raises(ZeroDivisionError) as caught:
        workers.map([0])
    assert "<lambda>" in caught.value.__notes__[0]


@pytest.mark.parametrize(("job", "cause"), [("die", "exit code 7"), ("hang", "silent")])
def test_crash_or_timeout_fails_only_one_job(job, cause):
    def run_job(job):
        if job == "die":
            os._exit(7)
        time.sleep(99 * (job == "hang"))
        return job

    with WorkerPool(run_job, 1) as workers:
        workers.submit("tag", job, timeout=0.5 if job == "hang" else 60)
        message = wait_for_message(workers)
        assert (message.tag, message.message_type) == ("tag", MessageType.FAILED)
        assert cause in str(message.value)
        assert workers.map(["fine"]) == ["fine"]


def test_worker_is_replaced_after_memory_growth():
    allocated = []

    def run_job(size):
        allocated.append(b"x" * size)
        return os.getpid()

    with WorkerPool(run_job, 1, max_growth=2e7) as workers:
        pids = workers.map([0, 0, 40_000_000, 0])
    assert pids[0] == pids[2] != pids[3]


def test_yielded_values_arrive_as_progress_messages():
    def run_job(job):
        yield "half"
        return "whole"

    with WorkerPool(run_job, 1) as workers:
        workers.submit(0, None)
        messages = wait_for_messages(workers, 2)
    assert [(message.message_type, message.value) for message in messages] == [
        (MessageType.PROGRESS, "half"),
        (MessageType.DONE, "whole"),
    ]


def test_busy_worker_exits_when_its_parent_is_killed():
    script = """
import os, time
from evolution.execution.pool import WorkerPool
workers = WorkerPool(lambda job: time.sleep(job) or os.getpid(), 1)
print(workers.map([0])[0], flush=True)
workers.map([99])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    alive = psutil.wait_procs([worker], timeout=10)[1]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_memory_mapped_views_are_sent_as_file_references(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", np.arange(3_000_000.0).reshape(-1, 30))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    views = [x, np.asarray(x)[10:], x[::-3, 5:], x.T]
    temporary_directory = tmp_path / "scratch"
    temporary_directory.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))

    def run_job(index):
        return (views[index][:40].sum(), os.getpid()) if index >= 0 else x[0, 0]

    with WorkerPool(run_job, 1, max_growth=1e7) as workers:
        assert sum(file.stat().st_size for file in temporary_directory.rglob("*")) < 100_000
        workers.map([-1])
        sums, pids = zip(*workers.map([3, 2, 1, 0]), strict=True)
    assert list(sums) == [view[:40].sum() for view in reversed(views)]
    assert len(set(pids)) == 1  # Reading 24 MB of the file did not count as growth.


def test_memory_mapped_array_that_differs_from_its_file_is_copied(tmp_path):
    arrays = []
    for name, mode in ("edited", "c"), ("deleted", "r"), ("replaced", "r"):
        np.save(tmp_path / f"{name}.npy", np.ones(100_000))
        arrays.append(np.load(tmp_path / f"{name}.npy", mmap_mode=mode))
    arrays[0][1] = 2
    (tmp_path / "deleted.npy").unlink()
    (tmp_path / "replaced.npy").unlink()
    np.save(tmp_path / "replaced.npy", np.zeros(100_000))
    with WorkerPool(lambda index: arrays[index].sum(), 1) as workers:
        assert workers.map(range(3)) == [100_001, 100_000, 100_000]


def test_map_retries_a_lost_job_a_limited_number_of_times(tmp_path):
    def run_job(crash_count):
        with (tmp_path / str(crash_count)).open("ab") as attempts:
            if attempts.tell() >= crash_count:
                return "done"
            attempts.write(b"x")
        os._exit(7)

    with WorkerPool(run_job, 1) as workers:
        assert workers.map([1]) == ["done"]
        with pytest.raises(WorkerError, match="exit code 7"):
            workers.map([3])


def test_system_suspend_does_not_trigger_a_timeout(monkeypatch, tmp_path):
    def run_job(job):
        while not (tmp_path / "awake").exists():
            time.sleep(0.01)
        return "done"

    with WorkerPool(run_job, 1) as workers:
        workers.submit(0, None, timeout=600)
        later = SimpleNamespace(monotonic=lambda: time.monotonic() + 8 * 3600)
        monkeypatch.setattr("evolution.execution.pool.time", later)
        assert workers.wait(0) == []
        (tmp_path / "awake").touch()
        assert wait_for_message(workers).value == "done"


def test_suspended_worker_cannot_block_the_parent():
    with WorkerPool(lambda job: os.getpid(), 1) as workers:
        psutil.Process(workers.map([0])[0]).suspend()
        workers.submit(0, bytes(20_000_000), timeout=0.3)  # Far more than a pipe holds.
        assert "silent" in str(wait_for_message(workers).value)


def test_only_the_large_worker_is_killed_when_memory_is_full(monkeypatch, tmp_path):
    def run_job(size):
        allocated = b"x" * size
        while not (tmp_path / "released").exists():
            time.sleep(0.01)
        return len(allocated)

    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=6e8, available=0))
    with WorkerPool(run_job, 2) as workers:
        workers.submit("small", 1)
        workers.submit("large", 200_000_000)
        message = wait_for_message(workers)
        assert (message.tag, "memory ran out" in str(message.value)) == ("large", True)
        (tmp_path / "released").touch()
        assert wait_for_message(workers).value == 1


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has such a score.")
def test_workers_have_the_maximum_oom_score():
    with WorkerPool(Path.read_text, 1) as workers:
        assert workers.map([Path("/proc/self/oom_score_adj")]) == ["1000\n"]


def test_remote_payload_sends_large_arrays_out_of_band(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(300_000.0).reshape(-1, 30))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    views = [x, x[::-3, 5:], x.T, np.array(x)[:, :7]]
    payload = WorkerPayload.from_work(views.__getitem__, same_machine=False)
    (tmp_path / "x.npy").unlink()
    assert len(payload.pickled) < 2000
    assert all(np.array_equal(payload.load_work()(index), view) for index, view in enumerate(views))


def test_automatic_timeout_follows_completed_jobs(monkeypatch, tmp_path):
    def run_job(hangs):
        if hangs and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            time.sleep(99)
        return os.getpid()

    monkeypatch.setattr("evolution.execution.pool.HEARTBEAT_TIMEOUT", 0.5)
    monkeypatch.setattr("evolution.execution.pool._TIMEOUT_FACTOR", 0)
    with WorkerPool(run_job, 1) as workers:
        (first,) = workers.map([False])  # No limit yet, however slow its start.
        workers.submit(0, True, timeout=None)
        assert "silent" in str(wait_for_message(workers).value)
        assert workers.map([True], timeout=60) != [first]


def test_failed_map_leaves_no_stale_results():
    with WorkerPool(lambda job: time.sleep(job) or job, 2) as workers:
        with pytest.raises(ValueError, match="negative"):
            workers.map([30, -1])
        assert not workers.active_job_count
        assert workers.map([0, 0.1]) == [0, 0.1]


def test_child_processes_can_be_terminated_and_exit_with_the_pool():
    def run_job(job):
        if job == "leave":
            return subprocess.Popen(["sleep", "99"]).pid
        fork = multiprocessing.get_context("fork")
        started = fork.Event()
        (forked := fork.Process(target=lambda: started.set() or time.sleep(99))).start()
        started.wait()
        if job == "die":
            yield forked.pid
            os._exit(7)
        (program := subprocess.Popen(["sleep", "99"])).terminate()
        forked.terminate()
        forked.join(20)
        return program.wait(20), forked.exitcode

    with WorkerPool(run_job, 1) as workers:
        workers.submit(0, "die", timeout=20)
        orphan, death = wait_for_messages(workers, 2)
        os.kill(orphan.value, signal.SIGKILL)
        assert "exit code 7" in str(death.value)
        codes, background_process = workers.map(["terminate", "leave"])
        assert codes == (-signal.SIGTERM, -signal.SIGTERM)
        background_process = psutil.Process(background_process)
    deadline = time.monotonic() + 20
    with contextlib.suppress(psutil.NoSuchProcess):
        while background_process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline


def test_sigint_does_not_kill_a_starting_worker():
    with WorkerPool(lambda job: os.getpid(), 1) as workers:
        pid = workers._slots[0].worker._process.pid
        os.kill(pid, signal.SIGINT)
        assert workers.map([0]) == [pid]
