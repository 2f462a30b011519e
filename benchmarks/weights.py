"""Weight evolution on MNIST: accuracy in a given time, peak memory, and a comparison with evosax.

python -m benchmarks.weights {linear,hidden,long,memory} MNIST.npz [--seeds 0 1 2]
python -m benchmarks.weights peer MNIST.npz --python PYTHON_WITH_EVOSAX
"""

import argparse
import json
import resource
import subprocess
import time
from pathlib import Path

import numpy as np

from evolution import weights
from examples.evolve_weights import STRATEGIES, build_classifier, load_splits

TRAINING_SAMPLES = 55_000  # The other 5,000 are the validation set.
PEER_SECONDS = 40
# The best on the validation set, in short runs with ten settings for one layer and seven for two.
PEER_SETTINGS = {
    (): "--algorithm Open_ES --population 64 --batch-size 512 --sigma 0.1 --learning-rate 0.005",
    (800,): "--algorithm PGPE --population 16 --batch-size 512 --sigma 0.02 --learning-rate 0.006",
}


def measure_run(data, hidden, strategy, seconds, seed):
    """Print the test metrics of one run. The time covers the whole call of ``evolve``."""
    x, x_test, y, y_test = load_splits(data)
    model = build_classifier(x, hidden, seed)
    start_time = time.perf_counter()
    result = weights.evolve(
        model,
        x[:TRAINING_SAMPLES],
        y[:TRAINING_SAMPLES],
        validation_data=(x[TRAINING_SAMPLES:], y[TRAINING_SAMPLES:]),
        strategy=STRATEGIES[strategy](),
        time_budget=seconds,
        seed=seed,
        verbose=False,
    )
    elapsed = time.perf_counter() - start_time
    report = weights.ClassReport.of(y_test, result.model.predict_on_batch(x_test))
    print(
        f"{format_architecture(hidden)} | {strategy} | seed {seed} | {elapsed:.1f} s | "
        f"{result.generations} generations | {report.accuracy:.2%} correct | "
        f"{np.mean(report.true_probability >= 0.9):.1%} with 90% confidence | "
        f"mean probability {report.true_probability.mean():.3f}",
        flush=True,
    )


def format_architecture(hidden):
    return "-".join(map(str, [784, *hidden, 10]))


def run_linear(options):
    for strategy in STRATEGIES:
        for seed in options.seeds:
            measure_run(options.data, (), strategy, 5, seed)


def run_hidden(options):
    for strategy, seconds in ("pbil", 10), ("es", 60):
        for seed in options.seeds:
            measure_run(options.data, (800,), strategy, seconds, seed)


def run_long(options):
    for seed in options.seeds:
        measure_run(options.data, (800,), "es", 135, seed)


def run_peer(options):
    script = Path(__file__).with_name("weights_evosax.py")
    for widths, settings in PEER_SETTINGS.items():
        for seed in options.seeds:
            command = [options.python, script, options.data, *settings.split(), "--hidden"]
            command += map(str, [*widths, "--seconds", PEER_SECONDS, "--seed", seed])
            metrics = json.loads(subprocess.check_output(command))
            print(
                f"{format_architecture(widths)} | evosax | seed {seed} | "
                f"{metrics['seconds']:.1f} s | "
                f"{metrics['generations']} generations | {metrics['correct']:.2%} correct",
                flush=True,
            )
            measure_run(options.data, widths, "es", PEER_SECONDS / 4, seed)


def run_memory(options):
    """Print the process's peak memory after a small population, and after a large one."""
    x, _, y, _ = load_splits(options.data)
    model = build_classifier(x, (800,), seed=0)
    for size in 100, 10_000:
        weights.evolve(model, x, y, size=size, generations=3, seed=0, verbose=False)
        kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # On Linux.
        print(f"size {size} | {kilobytes / 1024:.0f} MB", flush=True)


def main():
    parts = {
        "linear": run_linear,
        "hidden": run_hidden,
        "long": run_long,
        "peer": run_peer,
        "memory": run_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", help="an .npz file of x_train, y_train, x_test and y_test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--python", default="python", help="an interpreter that has evosax")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
