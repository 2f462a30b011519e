"""Compare Evolution with baselines on images, at an equal wall-clock budget.

python -m benchmarks.compare DATA.npz [--time 10m] [--seeds 0 1 2] [--methods ...] [--plot FILE]
    [--max-params N] [--peer-python PYTHON_WITH_AUTOKERAS]

The baselines are a fixed network ("expert"), random search, AutoKeras and KerasTuner. Each run is
a new process, whose timer starts before its imports. The curves are validation accuracy. Only the
final model of a run is scored on the test set.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.baselines import METHODS, PEERS
from evolution.core.budget import parse_duration


def run_method(method: str, seed: int, options: argparse.Namespace) -> dict:
    python = options.peer_python if method in PEERS else sys.executable
    with tempfile.TemporaryDirectory() as directory:
        arguments = [
            method,
            str(options.data.absolute()),
            options.time,
            seed,
            options.max_params,
            directory,
        ]
        command = [python, "-m", "benchmarks.baselines", json.dumps(arguments)]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{method} failed:\n{process.stderr[-3000:]}")
        return json.loads(Path(directory, "record.json").read_text()) | {"method": method}


def plot_curves(records: list[dict], file: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(7, 4), layout="constrained")).subplots()
    for color_index, method in enumerate(dict.fromkeys(record["method"] for record in records)):
        for index, record in enumerate(r for r in records if r["method"] == method):
            seconds, scores = zip(*record["curve"], strict=True)
            best = [100 * max(scores[: count + 1]) for count in range(len(scores))]
            label = None if index else method
            axes.step(seconds, best, where="post", color=f"C{color_index}", label=label)
            axes.plot(record["seconds"], 100 * record["test"], "o", color=f"C{color_index}")
    axes.set(xlabel="Seconds", ylabel="Best validation accuracy, %. Dots: test accuracy")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--time", type=parse_duration, default="10m")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--max-params", type=int, help="ignored by AutoKeras and KerasTuner")
    parser.add_argument("--peer-python", help="an interpreter with autokeras and keras-tuner")
    parser.add_argument("--plot", type=Path)
    parser.add_argument(
        "--log", type=Path, help="append the runs to this file, and plot all its runs"
    )
    options = parser.parse_args()
    methods = options.methods or ["evolution", "expert", "random", *PEERS]
    if not options.peer_python and set(methods) & set(PEERS):
        parser.error("AutoKeras and KerasTuner need --peer-python.")

    records = json.loads(options.log.read_text()) if options.log and options.log.exists() else []
    print("| Method | Seed | Test | Validation | Trials | Parameters | Seconds | Proposals |")
    print("|---" * 8 + "|")
    for seed in options.seeds:
        for method in methods:
            records.append(record := run_method(method, seed, options))
            print(
                f"| {method} | {seed} | {record['test']:.2%} | {record['curve'][-1][1]:.2%} "
                f"| {record['trials']} | {record['params']:,} | {record['seconds']:.0f} "
                f"| {record['proposal_seconds'] / record['seconds']:.1%} |",
                flush=True,
            )
            if options.log:
                options.log.write_text(json.dumps(records))
    if options.plot:
        plot_curves(records, options.plot)


if __name__ == "__main__":
    main()
