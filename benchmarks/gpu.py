"""Time training steps, or score a search or a hand-designed network, on this machine's device.

python -m benchmarks.gpu steps [--networks NAME ...]
python -m benchmarks.gpu search --data FILE.npz [--time 1m] [--seed N]
python -m benchmarks.gpu baseline --data FILE.npz [--time 1m] [--seed N]
"""

import argparse
import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import evolution as ev
from evolution import layers as L
from evolution.data.dataset import Dataset
from evolution.data.task import Task

_WARM_UP_STEPS, _TIMED_SECONDS, _STEPS_PER_SYNCHRONIZATION = 2, 0.5, 10

chain = ev.FixedEdge.chain


def add_residual(*edges: ev.Edge) -> ev.Edge:
    return ev.FixedEdge.parallel(L.Identity(), chain(*edges))


def build_residual_network(widths: tuple[int, ...] = (128, 384, 512)) -> ev.Edge:
    """Return a network like that of Jordan's airbench96 (2024), which was designed for CIFAR-10."""
    conv = partial(L.Conv, activation="gelu")
    stages = (chain(conv(width), L.MaxPool(), add_residual(conv(), conv())) for width in widths)
    return chain(L.Whiten(24, 2), *stages, L.GlobalMaxPool())


def build_networks() -> dict[str, tuple[ev.Edge, tuple[int, ...], int]]:
    """Return the genome, input shape and batch size of each timed network, by name."""
    convolutions = chain(L.Conv(32), L.MaxPool(), L.Conv(64), L.MaxPool(), L.Conv(128))
    attention = add_residual(L.LayerNormalization(), L.MultiHeadAttention(dropout=0.1))
    transformer = chain(L.AsSequence(), L.Conv(64, 1), L.PositionFeatures(), attention, attention)
    return {
        "dense": (chain(L.Dense(128), add_residual(L.Dense()), L.Dropout(0.1)), (20,), 128),
        "series": (convolutions, (128, 9), 128),
        "recurrent": (L.GRU(64), (128, 9), 128),
        "attention": (transformer, (32, 32, 3), 256),
        "map": (L.Map(chain(convolutions, L.GlobalMaxPool())), (32, 32, 3), 256),
        "small": (build_residual_network((32, 64, 128)), (32, 32, 3), 256),
        "large": (build_residual_network(), (32, 32, 3), 512),
    }


def create_engine(genome: ev.Edge, task: Task, *, autotune: bool = False) -> Any:
    """Return the engine that a search would train ``genome`` with."""
    from evolution.train.engines import get_engine_class
    from evolution.train.losses import create_objective
    from evolution.train.muon import Muon
    from evolution.train.training_model import build_training_network

    plan = ev.lower(genome, task.contract.input_shape, stem=task.stem, head=task.head)
    network = build_training_network(plan, {}, None)
    optimizer = Muon(
        network.list_matrix_variables(normalized=True),
        muon_learning_rate=0.08,
        adam_learning_rate=0.01,
        adam_weight_decay=0.0,
        multipliers={},
    )
    loss = create_objective(task, ev.Recipe()).make_keras_loss()
    network.model.compile(optimizer, loss, auto_scale_loss=False)
    return get_engine_class()(network.model, autotune=autotune)


def iterate_batches(task: Task, batch_size: int) -> Iterator[Any]:
    """Return the batches of ``task``, with all the augmentations of its modality."""
    from evolution.train.augmentation import SAMPLERS
    from evolution.train.data_loader import DataLoader
    from evolution.train.engines import get_engine_class
    from evolution.train.losses import create_objective

    loader = DataLoader(task, ev.Recipe(), uses_gpu=get_engine_class().get_device().gpu)
    encode = partial(create_objective(task, ev.Recipe()).encode_targets, smoothing=0.1)
    samplers = list(SAMPLERS.get(task.kind, {}).values())
    return loader.iterate_batches(batch_size, encode, samplers, np.random.default_rng(0))


def create_random_task(shape: tuple[int, ...]) -> Task:
    rng = np.random.default_rng(0)
    return Dataset(
        rng.integers(256, size=(2000, *shape), dtype="uint8"), np.arange(2000) % 10
    ).create_task(0)


def run_steps(engine: Any, batches: Iterator[Any], step_count: int) -> float:
    """Return the seconds that ``step_count`` steps take, until the device has finished them."""
    start_time = time.perf_counter()
    losses = [engine.run_step(0.1, batch) for batch in itertools.islice(batches, step_count)]
    if not np.isfinite(float(losses[-1])):
        raise FloatingPointError(f"The loss is {float(losses[-1])}.")
    return time.perf_counter() - start_time


def print_step_times(names: list[str]) -> None:
    for name in names:
        genome, shape, batch_size = build_networks()[name]
        task = create_random_task(shape)
        engine, batches = create_engine(genome, task), iterate_batches(task, batch_size)
        setup_seconds, durations = run_steps(engine, batches, _WARM_UP_STEPS), []
        while sum(durations) < _TIMED_SECONDS:
            durations.append(run_steps(engine, batches, _STEPS_PER_SYNCHRONIZATION))
        step_milliseconds = 1000 * np.median(durations) / _STEPS_PER_SYNCHRONIZATION
        print(f"{name:10} first two steps {setup_seconds:5.2f} s, then {step_milliseconds:6.2f} ms")


def print_search_result(options: argparse.Namespace, **arguments: Any) -> None:
    with np.load(options.data) as data:
        x, y, test_data = data["x_train"], data["y_train"], (data["x_test"], data["y_test"])
    start_time = time.perf_counter()
    result = ev.search(
        x, y, test_data=test_data, time_budget=options.time, seed=options.seed, **arguments
    )
    print(
        f"test {result.test_score:.4f}, validation {result.validation_score:.4f}, "
        f"{len(result.trials)} trials, {result.best.plan.param_count:,} parameters, "
        f"{time.perf_counter() - start_time:.1f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["steps", "search", "baseline"])
    parser.add_argument("--networks", nargs="+", choices=[*build_networks()])
    parser.add_argument("--data", help="an .npz file of x_train, y_train, x_test and y_test")
    parser.add_argument("--time", default="1m")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.command == "steps":
        print_step_times(options.networks or [*build_networks()])
    elif not options.data:
        parser.error(f"{options.command} requires --data.")
    elif options.command == "search":
        print_search_result(options)
    else:
        print_search_result(options, space=build_residual_network(), trials=1)


if __name__ == "__main__":
    main()
