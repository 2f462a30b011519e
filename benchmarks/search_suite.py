"""The default search beside its own first network, which gets the whole budget.

python -m benchmarks.search_suite FILE.npz... [--time 4m] [--seeds 0 1] [--methods search first]

Each file holds x_train, y_train, x_test and y_test of a classification task. Each run is a new
process, and the test set selects nothing.
"""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import evolution as ev

METHODS = {"search": {}, "first": {"trials": 1}}


def run_method(file: Path, method: str, time_budget: str, seed: int) -> tuple[float, str]:
    """Return the test error of one run, and its row of the table."""
    with np.load(file) as data:
        result = ev.search(
            data["x_train"],
            data["y_train"],
            test_data=(data["x_test"], data["y_test"]),
            task="classification",
            metric="accuracy",
            time_budget=time_budget,
            seed=seed,
            verbose=False,
            **METHODS[method],
        )
    cells = (
        *(file.stem, method, seed, f"{result.test_score:.2%}"),
        result.best.genome.choices.get("family", ""),
        f"{result.best.param_count:,}",
        len({trial.plan.fingerprint for trial in result.trials}),
        f"{result.seconds:.0f} ({result.stop_reason})",
    )
    return 1 - result.test_score, f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--time", default="4m")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()

    print("| Task | Method | Seed | Accuracy | Family | Parameters | Networks | Seconds |")
    print("|---|---|--:|--:|---|--:|--:|--:|")
    ratios = []
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        for file in options.files:
            errors = {method: [] for method in options.methods}
            for seed in options.seeds:
                for method in options.methods:
                    run = executor.submit(run_method, file, method, options.time, seed)
                    error, row = run.result()
                    errors[method].append(error)
                    print(row, flush=True)
            if len(errors) == len(METHODS) and min(map(sum, errors.values())) > 0:
                ratios.append(sum(errors["search"]) / sum(errors["first"]))
    if ratios:
        print(f"\nGeometric mean of the error ratios: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
