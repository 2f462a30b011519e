"""Inject faults into runs of every mode, and print the outcomes. Any failure raises.

python -m benchmarks.faults [PART ...] [--mode MODE] [--count N] [--seed N] [--small-disk DIR]
"""

import argparse
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from random import Random

from benchmarks.faults import fuzzing, injection, soak
from benchmarks.faults.injection import InjectionPoint
from benchmarks.faults.modes import LayerSearchMode, Mode, NeatMode, WeightEvolutionMode
from benchmarks.faults.runner import FaultTestRunner, sample_injection_point

MODES = (
    LayerSearchMode(6),
    NeatMode(20, workers=2, delay_seconds=0.1),
    WeightEvolutionMode(100, delay_seconds=0.02),
)
DEFAULT_COUNTS = {
    "kills": 100,
    "signals": 10,
    "disk": 10,
    "damage": 2000,
    "soak": 500,
    "history": 10_000,
}
FAULTS = {
    "kills": [injection.kill_process],
    "signals": [injection.send_sigint, injection.send_sigterm],
    "disk": [injection.fail_writes],
}
PARTS = [*DEFAULT_COUNTS, "workers"]
_MAX_SMALL_DISK_BYTES = 2**28


def format_counts(name: str, counts: Counter[str]) -> str:
    """Return one line with ``name`` and the count of each outcome."""
    return f"{name}: " + "; ".join(
        f"{outcome} {count}" for outcome, count in sorted(counts.items())
    )


def inject_random_faults(
    runner: FaultTestRunner, faults: list[injection.Fault], count: int, seed: int
) -> None:
    """Inject ``count`` faults at random points, cycling through ``faults``."""
    rng = Random(seed)
    while (fault_count := runner.counts["faults"]) < count:
        runner.inject_fault(faults[fault_count % len(faults)], sample_injection_point(rng))
    runner.complete_run()


def inject_worker_faults(runner: FaultTestRunner) -> None:
    """Kill a worker, hang a worker and simulate system sleep, as far as the mode has workers."""
    during_training = InjectionPoint("move", 4, 0.3)
    if isinstance(runner.mode, LayerSearchMode):
        for fault in injection.kill_worker, injection.hang_worker:
            lost_count = len(runner.collect_trial_errors(fault, during_training))
            runner.counts[f"trials lost to {fault.__name__}"] = lost_count
            assert lost_count <= 1
    elif runner.mode.workers > 1:
        assert runner.inject_fault(injection.kill_worker, during_training)
        runner.complete_run()
    assert runner.inject_fault(injection.suspend_processes, during_training)
    runner.complete_run()


def run_mode(part: str, mode: Mode, count: int, options: argparse.Namespace, log_path: Path) -> str:
    """Run the fault injection ``part`` on ``mode``, and return a line with the outcomes."""
    small_disk = options.small_disk if part == "disk" else None
    mode = replace(mode, heartbeat_timeout=30) if part == "workers" else mode
    with tempfile.TemporaryDirectory(dir=small_disk) as directory:
        runner = FaultTestRunner(mode, Path(directory).absolute(), log_path)
        if part == "workers":
            inject_worker_faults(runner)
        else:
            inject_random_faults(
                runner, [injection.fill_disk] if small_disk else FAULTS[part], count, options.seed
            )
    return format_counts(f"{part}, {mode.name}", runner.counts)


def run_part(part: str, options: argparse.Namespace, directory: Path) -> Iterator[str]:
    """Run ``part`` of the suite in ``directory``, and yield its output lines."""
    count = options.count or DEFAULT_COUNTS.get(part, 0)
    if part == "soak":
        yield from soak.run_soak_test(count, directory)
    elif part == "history":
        yield from soak.measure_history_overhead(count, directory)
    elif part == "damage":
        for target in fuzzing.TARGETS:
            yield format_counts(
                target.name,
                fuzzing.fuzz_reader(target, count, directory / target.name, options.seed),
            )
    else:
        for mode in MODES:
            if options.mode in (None, mode.name):
                yield run_mode(part, mode, count, options, directory / "log")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", metavar="PART", nargs="*", help=f"default: {' '.join(PARTS)}")
    parser.add_argument("--mode", choices=[mode.name for mode in MODES])
    parser.add_argument("--count", type=int, help=f"default: {DEFAULT_COUNTS}")
    parser.add_argument("--seed", type=int, default=0, help="the random seed")
    parser.add_argument("--small-disk", type=Path, metavar="DIR", help="a file system to fill")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}")
    if options.small_disk and shutil.disk_usage(options.small_disk).total > _MAX_SMALL_DISK_BYTES:
        parser.error(
            f"--small-disk will be filled, and may have {_MAX_SMALL_DISK_BYTES >> 20} MB at most"
        )
    for part in options.parts or PARTS:
        with tempfile.TemporaryDirectory() as directory:
            for line in run_part(part, options, Path(directory)):
                print(line, flush=True)


if __name__ == "__main__":
    main()
