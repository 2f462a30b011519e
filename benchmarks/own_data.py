"""Compare the defaults of ``ev.search`` with AutoKeras on a table, time series and images.

python -m benchmarks.own_data DATA [--tasks adult ...] [--seeds 3] [--time 2m] [--peer-python PATH]

DATA holds adult_train.csv.gz, adult_test.csv.gz, ecg5000.npz and mnist.npz. Each tool runs in a
new process and receives only the training set. Its predictions for the test set are scored
here.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import metrics


class Problem(NamedTuple):
    """A data ``file``, the ``reported`` metric, and the ``metric`` to optimize (or the default)."""

    file: str
    reported: str
    metric: str | None = None


PROBLEMS = {
    "adult": Problem("adult_train.csv.gz", "roc_auc"),
    "ecg5000-accuracy": Problem("ecg5000.npz", "accuracy", "accuracy"),
    "ecg5000": Problem("ecg5000.npz", "balanced_accuracy"),
    "mnist": Problem("mnist.npz", "accuracy"),
}
TARGET = "income"


def load_data(file: Path) -> tuple[Any, Any, Any, Any]:
    """Return ``x_train, y_train, x_test, y_test`` from ``file``."""
    if file.suffix == ".npz":
        with np.load(file) as data:
            return data["x_train"], data["y_train"], data["x_test"], data["y_test"]
    train, test = map(pd.read_csv, (file, file.with_name(file.name.replace("train", "test"))))
    y, y_test = train.pop(TARGET), test.pop(TARGET)
    return train, y.to_numpy(str), test, y_test.to_numpy(str)


def run_evolution(file: Path, metric: str | None, seconds: float, seed: int) -> tuple[Any, int]:
    """Return the test set's probabilities by sorted label and the trial count, as all tools do."""
    import evolution as ev

    _, _, x_test, _ = load_data(file)
    # An .npz file includes its test set, which the search scores but does not select on.
    target = None if file.suffix == ".npz" else TARGET
    result = ev.search(file, target, metric=metric, time_budget=seconds, seed=seed)
    return result.predict_proba(x_test), len(result.trials)


def run_boosting(file: Path, metric: str | None, seconds: float, seed: int) -> tuple[Any, int]:
    from sklearn.ensemble import HistGradientBoostingClassifier

    x, y, x_test, _ = load_data(file)
    dtypes = dict.fromkeys(x.select_dtypes(exclude="number"), "category")
    model = HistGradientBoostingClassifier(random_state=seed).fit(x.astype(dtypes), y)
    return model.predict_proba(x_test.astype(dtypes)), 1


def run_autokeras(file: Path, metric: str | None, seconds: float, seed: int) -> tuple[Any, int]:
    """Run AutoKeras with its defaults, and its validation fraction drawn at random.

    The timer starts after the imports. With ``validation_data``, it returns its best epoch
    without retraining, so the search has all of ``seconds``.
    """
    import autokeras as ak
    import keras

    deadline = time.monotonic() + seconds
    x, y, x_test, _ = load_data(file)
    y = np.unique(y, return_inverse=True)[1]
    options = {"seed": seed, "overwrite": True, "max_trials": 1000}
    options["objective"] = f"val_{metric or 'loss'}"
    if isinstance(x, pd.DataFrame):
        numeric_columns = x.select_dtypes("number").columns
        column_types = {
            name: "numerical" if name in numeric_columns else "categorical" for name in x
        }
        options["objective"] = "val_accuracy"  # The default of this class alone.
        model = ak.StructuredDataClassifier(list(x), column_types, **options)
        x, x_test = (table.fillna("missing").to_numpy(str) for table in (x, x_test))
    elif x.shape[-1] == 1:  # AutoKeras has no time-series task, so its blocks are used.
        inputs = ak.Input()
        outputs = ak.ClassificationHead()(ak.ConvBlock()(ak.Normalization()(inputs)))
        model = ak.AutoModel(inputs, outputs, **options)
    else:
        model = ak.ImageClassifier(**options)

    class Deadline(keras.callbacks.Callback):
        def __deepcopy__(self, memo: Any) -> Deadline:
            return Deadline()

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            if time.monotonic() > deadline:
                self.model.stop_training = True
                model.tuner.oracle.max_trials = len(model.tuner.oracle.trials)

    validation, training = np.split(np.random.default_rng(seed).permutation(len(y)), [len(y) // 5])
    model.fit(
        x[training],
        y[training],
        validation_data=(x[validation], y[validation]),
        callbacks=[Deadline()],
        verbose=0,
    )
    pipeline = model.tuner.get_best_pipeline()
    outputs = model.export_model().predict(pipeline.transform_x(x_test), verbose=0)
    outputs = np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs
    return outputs, len(model.tuner.oracle.trials)


TOOLS = {"evolution": run_evolution, "autokeras": run_autokeras, "boosting": run_boosting}


def measure_tool(
    python: str, tool: str, file: Path, problem: Problem, seconds: float, seed: int
) -> str:
    script = (
        "import numpy, pathlib; from benchmarks.own_data import TOOLS;"
        f"outputs, trials = TOOLS[{tool!r}]"
        f"(pathlib.Path({str(file)!r}), {problem.metric!r}, {seconds}, {seed});"
        "numpy.savez('out.npz', outputs=outputs, trials=trials)"
    )
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parent.parent)!r}); {script}"
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.monotonic()
        process = subprocess.run(
            [python, "-c", script], cwd=directory, capture_output=True, text=True
        )
        duration = time.monotonic() - start_time
        if process.returncode:
            print(process.stderr[-3000:], file=sys.stderr)
            return f"failed | | {duration:.0f}"
        with np.load(Path(directory, "out.npz")) as saved:
            outputs, trials = saved["outputs"], saved["trials"]
    _, y, _, y_test = load_data(file)
    predictions = (
        outputs[:, 1] if problem.reported == "roc_auc" else np.unique(y)[outputs.argmax(axis=1)]
    )
    score = getattr(metrics, f"{problem.reported}_score")(y_test, predictions)
    return f"{score:.4f} | {trials} | {duration:.0f}"


def main() -> None:
    from evolution.core.budget import parse_duration

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds, starting at 0")
    parser.add_argument("--time", type=parse_duration, default="2m")
    parser.add_argument(
        "--peer-python",
        type=Path,
        help="with autokeras, tensorflow, tensorboard, pandas, scikit-learn",
    )
    options = parser.parse_args()

    print("| Task | Metric | Tool | Seed | Test score | Trials | Process, s |\n" + "|---" * 7 + "|")
    for name in options.tasks:
        problem = PROBLEMS[name]
        file = options.data.absolute() / problem.file
        for tool in options.tools:
            python = options.peer_python if tool == "autokeras" else Path(sys.executable)
            if not python or (tool == "boosting" and file.suffix == ".npz"):
                continue
            for seed in range(options.seeds):
                row = measure_tool(str(python.absolute()), tool, file, problem, options.time, seed)
                print(f"| {name} | {problem.reported} | {tool} | {seed} | {row} |", flush=True)


if __name__ == "__main__":
    main()
