"""Fault injection at fixed points. ``python -m benchmarks.faults`` uses random points."""

import pytest

import evolution as ev
from benchmarks.faults import injection
from benchmarks.faults.injection import InjectionPoint
from benchmarks.faults.modes import LayerSearchMode, NeatMode, WeightEvolutionMode
from benchmarks.faults.runner import FaultTestRunner


def assert_locked_and_kill(target, counts):
    with pytest.raises(ev.DirectoryError, match="in use by another run"):
        target.mode.run_evolution(target.directory)
    injection.kill_process(target, counts)


FAULT_SEQUENCES = {
    LayerSearchMode(2): [
        (assert_locked_and_kill, InjectionPoint("move best.keras")),
        (injection.send_sigterm, InjectionPoint("write tensorboard/trials/0001")),
        (injection.kill_process, InjectionPoint("move weights/finished")),
    ],
    NeatMode(6): [
        (assert_locked_and_kill, InjectionPoint("move best.json")),
        (injection.fail_writes, InjectionPoint("move checkpoint.npz", 2)),
        (injection.send_sigint, InjectionPoint("move checkpoint.npz")),
    ],
    WeightEvolutionMode(6): [
        (assert_locked_and_kill, InjectionPoint("move checkpoint.npz")),
        (injection.fail_writes, InjectionPoint("move checkpoint.npz")),
    ],
}


@pytest.mark.parametrize("mode", FAULT_SEQUENCES, ids=lambda mode: mode.name)
def test_run_with_repeated_faults_matches_fault_free_run(mode, tmp_path):
    runner = FaultTestRunner(mode, tmp_path, tmp_path / "log")
    for fault, point in FAULT_SEQUENCES[mode]:
        assert runner.inject_fault(fault, point)
    runner.complete_run()
    assert runner.counts["runs completed"] == 1
    assert (
        runner.counts["ended with a disk-full error"] + runner.counts["during final training"] == 1
    )
