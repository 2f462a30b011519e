"""Measure a candidate's setup and step time on a Keras backend, in CPU seconds of one core.

KERAS_BACKEND=jax python -m benchmarks.backends
"""

import os
import time

import numpy as np

import evolution as ev
from evolution.data.dataset import Dataset
from evolution.evolve.trial import TrainingBudget
from evolution.layer_search.spaces import build_default_space
from evolution.train.messages import TrainRequest, WorkerInfoRequest
from evolution.train.recipe import HYPERPARAMETERS, choose_weight_decay
from evolution.train.service import TrainerService, get_worker_environment

CASES = {"table": ((20,), 500), "signal": ((128, 6), 100), "image": ((32, 32, 3), 20)}
THREAD_VARIABLES = "OMP_NUM_THREADS", "PJRT_NPROC", "TF_NUM_INTRAOP_THREADS"


def measure_candidate(shape: tuple[int, ...], steps: int) -> str:
    """Train the default network for inputs of ``shape`` for ``steps``, and format its timings."""
    x = np.random.default_rng(0).normal(size=(3000, *shape)).astype("float32")
    task = Dataset(x, np.arange(3000) % 10).create_task(0)
    plan = ev.lower(build_default_space(task), shape, stem=task.stem, head=task.head)
    recipe = ev.Recipe(batch_size=128, weight_decay=choose_weight_decay(task))
    request = TrainRequest(
        plan=plan,
        budget=TrainingBudget(steps),
        hyperparameters={name: getattr(recipe, name) for name in HYPERPARAMETERS},
        augmentations=(),
    )
    next(TrainerService(task, recipe)(request))  # Exclude the backend's one-time initialization.
    service = TrainerService(task, recipe)  # A new service has no cached compiled network.
    service(WorkerInfoRequest())
    start_time = time.process_time()
    records = [(record.steps, time.process_time()) for record in service(request)]
    (first_step, first_time), *_, (last_step, last_time) = records
    step_seconds = (last_time - first_time) / (last_step - first_step)
    setup_seconds = max(0, first_time - start_time - first_step * step_seconds)
    return (
        f"{plan.param_count:,} parameters, {setup_seconds:.1f} s to set up, "
        f"{1000 * step_seconds:.1f} ms per step"
    )


if __name__ == "__main__":
    os.environ.update(get_worker_environment() | dict.fromkeys(THREAD_VARIABLES, "1"))
    for name, case in CASES.items():
        print(f"{name}: {measure_candidate(*case)}", flush=True)
