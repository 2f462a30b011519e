"""The calls that produced the runs in ``test/fixtures/version-N/runs``.

They use the public API only, so the same call creates a run with one release and resumes it
with a later one. To create the fixtures of a new format version, run this file with the release
that writes it: ``python test/faults/stored_runs.py OUTPUT_DIRECTORY``.
"""

import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pandas as pd

import evolution as ev
from evolution import neat

SAMPLE_COUNT = 120
XOR_INPUTS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
XOR_TARGETS = np.array([0, 1, 1, 0])
GENERATION_COUNT = 4
TRIAL_COUNTS = {"table": 4, "signal": 2, "image": 2, "pareto": 3, "folds": 1, "start": 2}


def decay_linearly(progress):
    return 1 - progress


def load_data(root, name):
    """Return the ``x`` and ``y`` arguments of the search ``name``."""
    if name == "table":
        # The stored run was created from the bare path, and recorded no encoding.
        return ev.DataFile(root / "visits.csv", encoding="cp1252"), "outcome"
    with np.load(root / "data.npz") as arrays:
        return arrays[f"{name}_x"], arrays[f"{name}_y"]


def run_search(root, name, trial_count):
    """Start or resume the search in ``root / name``."""
    short_recipe = {"trial_steps": 10, "mixed_precision": False}
    options = {
        "table": {},
        "signal": {"time_budget": "1h", "recipe": ev.Recipe(**short_recipe)},
        "image": {"recipe": ev.Recipe(**short_recipe, finish=False)},
        "pareto": {"strategy": ev.ParetoEvolution(), "recipe": ev.Recipe(**short_recipe)},
        "folds": {
            "folds": 2,
            "recipe": ev.Recipe(**short_recipe, finish=False, schedule=decay_linearly),
        },
        "start": {"start": root / "start.keras", "recipe": ev.Recipe(**short_recipe)},
    }
    return ev.search(
        *load_data(root, name),
        trials=trial_count,
        constraints=[ev.MaxParams(3000 if name == "image" else 1000)],
        directory=root / name,
        workers=1,
        seed=0,
        verbose=False,
        **options[name],
    )


def run_hyperneat(root, generation_count):
    """Start or resume the HyperNEAT novelty search in ``root / "hyperneat"``."""

    def evaluate_xor(network):
        outputs = network(XOR_INPUTS)[:, 0]
        return np.abs(outputs - XOR_TARGETS).sum(), outputs

    return neat.evolve(
        evaluate_xor,
        substrate=neat.Substrate(neat.line(2), neat.Layer(neat.line(3), "tanh"), neat.line(1)),
        novelty=True,
        direction="minimize",
        size=20,
        generations=generation_count,
        directory=root / "hyperneat",
        seed=0,
        verbose=False,
    )


def compute_outputs(root, name):
    """Return the probabilities or values that the run ``name`` predicts for its own data."""
    result = ev.load(root / name)
    if name == "hyperneat":
        return result.best.genome.network()(XOR_INPUTS)
    x, _ = load_data(root, name)
    return result.predict_proba(x) if result.classes else result.predict(x)


def write_table(path, rng):
    """Write a cp1252 table sorted by date, with a repeating entity and variant spellings."""
    patients = rng.integers(20, size=SAMPLE_COUNT)
    towns = ["Zürich", "zürich", "ZÜRICH ", "Genève", "Genève ", "Basel", "basel", ""]
    table = {
        "date": pd.date_range("2024-01-01", periods=SAMPLE_COUNT).strftime("%Y-%m-%d"),
        "patient": [f"P{patient:02}" for patient in patients],
        "town": rng.choice(towns, SAMPLE_COUNT),
        "unit": rng.choice(["mW", "MW", "kW"], SAMPLE_COUNT),
        "dose": [f"{dose} mg" for dose in rng.choice([5, 10, 20], SAMPLE_COUNT)],
        "temperature": rng.permutation(SAMPLE_COUNT) + 100,
        "weight": np.where(rng.random(SAMPLE_COUNT) < 0.1, np.nan, 60 + patients).round(1),
        "outcome": np.where(patients % 2, "guéri", "malade"),
    }
    pd.DataFrame(table).to_csv(path, index=False, encoding="cp1252")


def write_inputs(root):
    """Write the data and the starting model of every search."""
    rng = np.random.default_rng(0)
    write_table(root / "visits.csv", rng)
    recording = rng.normal(size=(4 * SAMPLE_COUNT + 12, 2)).astype("float32")
    windows = np.stack([recording[4 * index : 4 * index + 16] for index in range(SAMPLE_COUNT)])
    images = rng.integers(4, size=(SAMPLE_COUNT, 8, 8, 3), dtype="uint8") * 64
    vectors = rng.normal(size=(SAMPLE_COUNT, 3)).astype("float32")
    with_outlier = vectors.copy()
    with_outlier[::40, 2] = 99_999_999
    np.savez_compressed(
        root / "data.npz",
        signal_x=windows,
        signal_y=windows[..., 0].mean(axis=1),
        image_x=images,
        image_y=(images[..., 0].mean(axis=(1, 2)) > 96).astype(int),
        pareto_x=with_outlier,
        pareto_y=np.digitize(vectors[:, 0], [-0.5, 0.5]),
        folds_x=vectors,
        folds_y=vectors[:, 0] + vectors[:, 1],
        start_x=vectors,
        start_y=(vectors[:, 0] > 0).astype(int),
    )
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "relu"), keras.layers.Dense(2, "softmax")]
    keras.Sequential([keras.Input((3,)), *layers]).save(root / "start.keras")


def interrupt_final_training(directory):
    """Send SIGINT to this process once final training has saved a checkpoint in ``directory``."""
    while not any(directory.glob("weights/unfinished-*")):
        time.sleep(0.001)
    signal.raise_signal(signal.SIGINT)


def write_fixtures(root):
    """Create every run, and its expected outputs and scores, in the new directory ``root``."""
    root.mkdir()
    write_inputs(root)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_final_training, args=[root / "signal"], daemon=True).start()
    expected = {}
    for name, trial_count in TRIAL_COUNTS.items():
        result = run_search(root, name, trial_count)
        expected[f"{name}_scores"] = [trial.score for trial in result.trials]
    run_hyperneat(root, GENERATION_COUNT)
    for name in [*TRIAL_COUNTS, "hyperneat"]:
        expected[name] = compute_outputs(root, name)
    np.savez_compressed(root / "answers.npz", **expected)
    for directory in list(root.rglob("tensorboard")):
        shutil.rmtree(directory)
    for lock_file in list(root.rglob("run.lock")):
        lock_file.unlink()


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
