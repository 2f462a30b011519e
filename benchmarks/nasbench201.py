"""Compare sample efficiency with Optuna's TPE on NAS-Bench-201 (Dong and Yang, 2020).

python -m benchmarks.nasbench201 nasbench201.csv.gz [--seeds 100] [--noisy] [--methods ...]
"""

import argparse
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import evolution as ev
from evolution import layers as L

DATASETS = "cifar10", "cifar100", "imagenet16"
EDGES = "01", "02", "12", "03", "13", "23"
OPERATIONS = [  # In the table's order.
    L.Absent(),
    L.Identity(),
    L.Conv(kernel_size=1),
    L.Conv(kernel_size=3),
    L.AveragePool(3, strides=1, padding="same"),
]
CHECKPOINTS = 25, 50, 100

Cell = tuple[int, ...]
Objective = Callable[[Cell], float]


def run_evolution(strategy: object, objective: Objective, trials: int, seed: int) -> None:
    # A random start, since a fixed one would bias the result. Edge 03 keeps it connected.
    rng = random.Random(seed)
    starts = {edge: str(rng.randrange(edge == "03", len(OPERATIONS))) for edge in EDGES}
    space = ev.FixedEdge(
        [(e[0], e[1], ev.OneOf(OPERATIONS, start=starts[e], name=e)) for e in EDGES]
    )
    ev.aging_evolution(
        space,
        lambda genome: objective(tuple(int(genome.choices[edge]) for edge in EDGES)),
        input_shape=(32, 32, 16),
        trials=trials,
        strategy=strategy,
        seed=seed,
    )


def run_tpe(objective: Objective, trials: int, seed: int) -> None:
    import optuna

    def evaluate_trial(trial: optuna.Trial) -> float:
        return objective(tuple(trial.suggest_categorical(e, range(len(OPERATIONS))) for e in EDGES))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(seed=seed)
    optuna.create_study(direction="maximize", sampler=sampler).optimize(
        evaluate_trial, n_trials=trials
    )


METHODS = {
    "default": partial(run_evolution, None),
    "unguided": partial(run_evolution, ev.AgingEvolution(size=10, tournament_size=3, candidates=1)),
    "random": partial(run_evolution, ev.RandomSearch()),
    "tpe": run_tpe,
}


def compute_regrets(
    table: pd.DataFrame, name: str, method: str, trials: int, seed: int, *, noisy: bool
):
    """Return the regret at each checkpoint: the optimal mean accuracy minus the best cell's."""
    means = table[f"{name}_valid_acc"].to_numpy()
    runs = table.filter(like=f"{name}_valid_acc_run").to_numpy()
    rng, rows, observed_scores = np.random.default_rng(seed), [], []

    def evaluate_cell(cell: Cell) -> float:
        rows.append(row := table.index.get_loc(cell))
        observed_scores.append(rng.choice(runs[row][~np.isnan(runs[row])]) if noisy else means[row])
        return observed_scores[-1]

    METHODS[method](evaluate_cell, trials, seed)
    return [
        means.max() - means[rows[np.argmax(observed_scores[:n])]]
        for n in CHECKPOINTS
        if n <= trials
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--noisy", action="store_true", help="score each trial by a single run")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    table = pd.read_csv(options.table, index_col=[f"op_{edge}" for edge in EDGES]).sort_index()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print(f"Mean regret in points (standard error), after {CHECKPOINTS} trials")
    for method in options.methods:
        for name in DATASETS:
            run = partial(compute_regrets, table, name, method, options.trials, noisy=options.noisy)
            regrets = pd.DataFrame(map(run, seeds))
            cells = (
                f"{m:.2f} ({e:.2f})" for m, e in zip(regrets.mean(), regrets.sem(), strict=True)
            )
            print(f"{method:<10}{name:<12}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
