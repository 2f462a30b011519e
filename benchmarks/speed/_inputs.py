"""Synthetic data, runs trained on it, and timing of subprocesses."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import evolution as ev
from benchmarks.speed import measure_seconds

TARGET = "late"


def generate_orders(row_count: int) -> pd.DataFrame:
    """Return ``row_count`` rows with an id, six floats, three categories, a time and a label."""
    rng = np.random.default_rng(row_count)
    table = pd.DataFrame(rng.normal(size=(row_count, 6)).round(4), columns=list("abcdef"))
    for name, count in ("carrier", 4), ("country", 30), ("depot", 100):
        table[name] = (
            pd.Series([f"{name} {n}" for n in range(count)])
            .take(rng.integers(count, size=row_count))
            .array
        )
    table["placed"] = np.datetime64("2020-01-01") + rng.integers(10**8, size=row_count).astype(
        "m8[s]"
    )
    table[TARGET] = np.where(table.a * table.b + table.c > 0, "yes", "no")
    return table.reset_index(names="id")


def generate_images(row_count: int, side: int = 32) -> tuple[np.ndarray, np.ndarray]:
    """Return ``row_count`` random RGB images of ``side`` x ``side`` pixels, and their labels."""
    rng = np.random.default_rng(row_count)
    return rng.integers(256, size=(row_count, side, side, 3), dtype=np.uint8), np.arange(
        row_count
    ) % 10


def generate_vectors(row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return ``row_count`` random vectors of 20 features, and their binary labels."""
    x = np.random.default_rng(row_count).standard_normal((row_count, 20), np.float32)
    return x, (x[:, 0] * x[:, 1] > 0).astype(int)


@cache
def write_orders_csv(output_directory: Path, row_count: int) -> Path:
    """Write ``row_count`` generated orders to a CSV file, and return its path."""
    import pyarrow as pa
    import pyarrow.csv

    options = pyarrow.csv.WriteOptions(quoting_style="none")
    path = output_directory / f"orders-{row_count}.csv"
    pyarrow.csv.write_csv(pa.Table.from_pandas(generate_orders(row_count)), path, options)
    return path


@cache
def train_run(output_directory: Path, kind: str) -> Path:
    """Run one short trial on data of ``kind``, and return the run directory."""
    data = {
        "table": (generate_orders(5000), TARGET),
        "images": generate_images(5000),
        "vectors": generate_vectors(5000),
    }
    recipe = ev.Recipe(trial_steps=5, finish=False)
    ev.search(
        *data[kind],
        trials=1,
        seed=0,
        recipe=recipe,
        directory=output_directory / kind,
        verbose=False,
    )
    return output_directory / kind


def time_python_process(*arguments: object, max_repeats: int = 3) -> float:
    """Return the seconds that a new Python process with ``arguments`` takes to exit."""
    command = [sys.executable, *map(str, arguments)]
    redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    # An installed package has its bytecode.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    return measure_seconds(
        lambda: subprocess.run(command, check=True, env=environment, **redirections),
        max_repeats=max_repeats,
    )
