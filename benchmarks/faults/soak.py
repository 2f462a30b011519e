"""Long layer searches: one that trains its trials, and one with synthetic trials."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

import numpy as np
import psutil

import evolution as ev
from benchmarks.faults.modes import LayerSearchMode
from benchmarks.faults.target_process import TargetProcess
from evolution.layer_search.runner import SearchRunner, _Job
from evolution.monitoring.callbacks import CallbackList
from evolution.storage.atomic_io import pack_arrays
from evolution.train.messages import ModelState, TrainingResult

_TIMED_TRIAL_COUNT = 50
_MODEL = pack_arrays({})  # Resuming checks that the model is a valid archive.


def run_soak_test(trial_count: int, output_directory: Path) -> Iterator[str]:
    """Train ``trial_count`` trials, and yield a table of peak memory and disk use by quintile."""
    directory, peaks = output_directory / "run", defaultdict(lambda: np.zeros(5))
    with TargetProcess(
        _ModeWithoutHistory(trial_count), directory, output_directory, output_directory / "log"
    ) as target:
        while operation := target.wait_for_operation():
            if operation.startswith("write tensorboard/trials/"):
                processes, workers = target.list_session_processes(), target.list_workers()
                parent = psutil.Process(target.process.pid)
                sizes = [
                    _measure_memory([parent]),
                    _measure_memory(workers),
                    _measure_memory(processes),
                ]
                sizes += [
                    _measure_disk_usage(directory / "weights"),
                    _measure_disk_usage(directory),
                ]
                quintile = int(operation.split("/")[2]) * 5 // trial_count
                peaks[quintile] = np.maximum(peaks[quintile], sizes)
        assert target.wait_for_exit() == 0, target.log_path.read_text()
    assert sum(trial.score is not None for trial in ev.load(directory).trials) == trial_count
    yield "| Trials | Parent, MB | Worker | All processes | Weights | Directory |"
    yield "|---|--:|--:|--:|--:|--:|"
    for quintile, sizes in peaks.items():
        cells = [f"{size / 1e6:,.{0 if size > 1e8 else 1}f}" for size in sizes]
        yield f"| To {(quintile + 1) * trial_count // 5} | {' | '.join(cells)} |"


def measure_history_overhead(trial_count: int, output_directory: Path) -> Iterator[str]:
    """Yield a table of a search's CPU overhead at ``trial_count`` trials and at 1% of that."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(200, 32, 32, 3), dtype=np.uint8), np.arange(200) % 10
    options = {
        "directory": output_directory,
        "seed": 0,
        "trials": trial_count + 1,
        "verbose": False,
    }
    columns = []
    for count in trial_count // 100, trial_count:
        metrics: dict[str, float] = {}
        with mock.patch.object(
            SearchRunner,
            "run_search",
            partialmethod(_add_synthetic_trials, count=count, metrics=metrics),
        ):
            ev.search(x, y, **options)
        with mock.patch.object(SearchRunner, "run_search", lambda runner: runner._study.ask()):
            metrics["Resuming and choosing, ms"] = _measure_cpu_milliseconds(
                lambda: ev.search(x, y, **options)
            )
        metrics["`print(ev.load(...))`, ms"] = _measure_cpu_milliseconds(
            lambda: str(ev.load(output_directory))
        )
        metrics["`run.sqlite`, MB"] = (output_directory / "run.sqlite").stat().st_size / 1e6
        columns.append(metrics)
    yield f"| | {trial_count // 100:,} trials | {trial_count:,} trials |\n|---|--:|--:|"
    for name in columns[0]:
        yield f"| {name} | {' | '.join(f'{column[name]:,.1f}' for column in columns)} |"


class _ModeWithoutHistory(LayerSearchMode):
    """A layer search whose history is not read after every file operation, which would be slow."""

    def read_history(self, directory: Path) -> list[Any]:
        return []


def _add_synthetic_trials(runner: SearchRunner, count: int, metrics: dict[str, float]) -> None:
    """Add trials up to ``count``, and record timings of the last ones in ``metrics``."""
    runner._callbacks = CallbackList([])
    runner._scheduler = mock.Mock(is_selecting=False)
    study, rng, times = runner._study, Random(count), defaultdict(list)
    memory = psutil.Process().memory_info().rss
    while (remaining_count := count - len(study.trials)) > 0:
        start_time, child = time.process_time(), None
        if study.trials and remaining_count > _TIMED_TRIAL_COUNT:
            # Parents from the first 300 trials keep the networks at a typical size.
            child = study.breeder.child_of(rng.choice(study.trials[:300]), rng)
        trial = study.ask(child)
        times["Choosing a child, ms"].append(1e3 * (time.process_time() - start_time))
        score, start_time = rng.random(), time.process_time()
        result = TrainingResult(score, 1 - score / 9, ModelState(trial.plan, {}, 0), 0, (), _MODEL)
        runner._jobs[trial.number] = _Job(trial, True, 0.0)
        runner._end_trial(trial.number, result)
        times["Storing a trial, ms"].append(1e3 * (time.process_time() - start_time))
    metrics |= {
        name: statistics.fmean(durations[-_TIMED_TRIAL_COUNT:]) for name, durations in times.items()
    }
    with mock.patch.object(study, "inherit", False):
        choose = partial(study.strategy.propose, study, rng)
        metrics["Choosing with `inherit=False`, ms"] = min(
            _measure_cpu_milliseconds(choose) for _ in range(3)
        )
    metrics["Growth of memory, MB"] = (psutil.Process().memory_info().rss - memory) / 1e6


def _measure_cpu_milliseconds(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return 1e3 * (time.process_time() - start_time)


def _measure_memory(processes: list[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)


def _measure_disk_usage(output_directory: Path) -> int:
    return sum(512 * path.stat().st_blocks for path in output_directory.rglob("*"))
