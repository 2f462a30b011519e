"""Measure the worker utilization of a layer search, with timestamps taken in the workers.

python -m benchmarks.busy [--workers 2] [--wait] [--time 10m] [--rounds 6] [--cluster ADDRESS]

The search uses random images with CIFAR-10's shape and count, and a run directory. With ``--wait``,
each trial sleeps for its time budget instead of training, and returns weights of the real size.
"""

import argparse
import tempfile
import time
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import evolution as ev
from evolution.data.evaluation import Evaluation
from evolution.evolve.heuristic import estimate_step_cost
from evolution.execution.pool import WorkerPool
from evolution.train.messages import (
    EvaluateRequest,
    LossRecord,
    ModelState,
    TrainingResult,
    TrainRequest,
    WorkerInfo,
    WorkerInfoRequest,
)

_COST_PER_SECOND = 1e11  # The simulated training throughput of one core.
_BATCH_SIZE, _LOSS_RECORD_COUNT = 128, 10


class TimedResult(NamedTuple):
    """A worker's result, with the start and end time of the trial."""

    value: Any
    start_time: float
    end_time: float


@dataclass
class TimedService:
    """Wraps ``service``, and returns each training result as a ``TimedResult``."""

    service: Any

    def __call__(self, request):
        self.service(WorkerInfoRequest())  # A new worker imports Keras here, which counts as idle.
        start_time, value = time.time(), self.service(request)
        if isinstance(value, Generator):
            value = yield from value
        if isinstance(request, TrainRequest):
            return TimedResult(value, start_time, time.time())
        return value


def simulate_request(request):
    """Respond to ``request`` as ``TrainerService`` does, without Keras."""
    match request:
        case WorkerInfoRequest():
            return WorkerInfo(uses_gpu=False, speed=_COST_PER_SECOND)
        case EvaluateRequest():
            return Evaluation(0.5, None, None, 1)
    return simulate_training(request)


def simulate_training(request):
    """Sleep for the budget of ``request``, yielding loss records, and return a synthetic result."""
    rng, plan, budget = np.random.default_rng(request.seed), request.plan, request.budget
    inherited_steps = request.parent.steps if request.parent else 0
    step_seconds = estimate_step_cost(plan, _BATCH_SIZE) / _COST_PER_SECOND
    seconds = budget.seconds * rng.uniform(0.8, 1)
    for index in range(1, _LOSS_RECORD_COUNT + 1):
        time.sleep(seconds / _LOSS_RECORD_COUNT)
        yield LossRecord(inherited_steps + budget.steps * index // _LOSS_RECORD_COUNT, 1.0)
    steps = inherited_steps + budget.steps
    weights = {step.key: np.zeros(step.params, np.float32) for step in plan.steps}
    score = 0.9 - 200 / (500 + steps) + rng.normal(0, 0.01)
    saved_model = bytes(4 * plan.param_count) if score >= request.best_sort_key[0] else None
    trained = ModelState(plan, weights, steps)
    return TrainingResult(score, 1 - score, trained, step_seconds, (), saved_model)


def measure_utilization(options) -> None:
    """Run one search, and print the utilization and the parent's CPU time per trial."""
    intervals, submit_times = [], []

    # No callback receives the workers' own timestamps, so the pool is instrumented.
    class InstrumentedPool(WorkerPool):
        def __init__(self, service, count, **pool_options):
            service = TimedService(simulate_request if options.wait else service)
            super().__init__(service, count, **pool_options)

        def map(self, jobs, timeout):
            start_time, results = time.time(), super().map(jobs, timeout)
            if isinstance(results[0], WorkerInfo):
                print(f"The workers took {time.time() - start_time:.1f} s to start")
            return results

        def submit(self, tag, job, timeout):
            if isinstance(job, TrainRequest):
                submit_times.append((time.time(), time.process_time()))
            super().submit(tag, job, timeout)

        def wait(self, timeout):
            return [self._record_interval(message) for message in super().wait(timeout)]

        def _record_interval(self, message):
            if not isinstance(message.value, TimedResult):
                return message
            intervals.append(message.value[1:])
            return message._replace(value=message.value.value)

    rng = np.random.default_rng(0)
    with (
        mock.patch("evolution.layer_search.search.WorkerPool", InstrumentedPool),
        tempfile.TemporaryDirectory() as directory,
    ):
        ev.search(
            rng.integers(256, size=(50_000, 32, 32, 3), dtype=np.uint8),
            rng.integers(10, size=50_000),
            time_budget=options.time,
            trials=options.rounds * options.workers,
            workers=options.workers,
            cluster=options.cluster,
            recipe=ev.Recipe(finish=False),
            directory=directory,
            seed=0,
            verbose=False,
        )
    (first, last), cpu_times = np.transpose([submit_times[0], submit_times[-1]])
    utilization = np.diff(np.clip(intervals, first, last)).sum() / options.workers / (last - first)
    trial_count, mean_seconds = len(intervals), np.diff(intervals).mean()
    print(f"{trial_count} trials of {mean_seconds:.1f} s on {options.workers} workers")
    print(f"First to last submission   {last - first:.0f} s")
    print(f"Worker utilization         {utilization:.1%}")
    print(f"Parent CPU time per trial  {np.ptp(cpu_times) / trial_count * 1000:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--wait", action="store_true", help="sleep instead of training")
    parser.add_argument("--time", default="10m", help="the budget, which sets a trial's duration")
    parser.add_argument("--rounds", type=int, default=6, help="trials per worker")
    parser.add_argument("--cluster")
    measure_utilization(parser.parse_args())


if __name__ == "__main__":
    main()
