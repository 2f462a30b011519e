"""The ``evolution show`` subcommand. It imports neither Keras nor pandas, for fast startup."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from evolution.cli.output import ExitCode, print_result
from evolution.evolve.trial import Trial
from evolution.layer_search.result import Result, load
from evolution.layer_search.storage import MODE
from evolution.monitoring.formatting import format_count, format_duration, format_fields
from evolution.storage.checkpoint import Checkpoint, find_checkpoint_file
from evolution.storage.run_directory import MODEL_FILE_NAME, RunDirectory, is_running

_RUNNING = "It is running."
_NOT_RUNNING = "It is not running: it was killed, or failed. Run it again to resume."


def run_command(options: Namespace) -> ExitCode:
    """Print a summary of the run in ``options.directory``."""
    with RunDirectory.open_for_reading(options.directory) as directory:
        config = directory.get_value("problem")
    if config["mode"] == MODE:
        result = load(options.directory)
        text, values = f"{result}\n\n{_format_pareto_front(result)}", summarize_search(result)
    else:
        text, values = _summarize_generations(directory.path, config)
    running = False if values["stop_reason"] else is_running(directory.path)
    if not values["stop_reason"] and running is not None:
        text = f"{_RUNNING if running else _NOT_RUNNING}\n{text}"
    print_result(text, {**values, "running": running}, as_json=options.json)
    return ExitCode.SUCCESS


def summarize_search(result: Result) -> dict[str, Any]:
    """Return the scores and trials of the layer search ``result`` as JSON values."""
    scores = "validation_score", "test_score", "test_interval", "trivial_score", "fold_scores"
    fields = (
        "metric",
        "direction",
        *scores,
        "qualifiers",
        "classes",
        "seed",
        "seconds",
        "stop_reason",
    )
    return {
        "mode": MODE,
        "task": result.contract.task,
        **{name: getattr(result, name) for name in fields},
        "model": result.directory and str(result.directory / MODEL_FILE_NAME),
        "best": _summarize_trial(result.best),
        "pareto_front": [trial.number for trial in result.pareto_front],
        "trials": [_summarize_trial(trial) for trial in result.trials],
    }


def _summarize_trial(trial: Trial) -> dict[str, Any]:
    """Return the main fields of ``trial`` as JSON values."""
    fields = (
        "number",
        "kind",
        "state",
        "score",
        "param_count",
        "flops",
        "parent",
        "seconds",
        "error",
    )
    return {name: getattr(trial, name) for name in fields}


def _format_pareto_front(result: Result) -> str:
    """Return the Pareto front of ``result`` as a text table."""
    rows = [
        f"{trial.number:>7}{trial.param_count:>14,}{trial.flops:>16,}{trial.score:>12.4g}"
        for trial in result.pareto_front
    ]
    header = f"{'Trial':>7}{'Parameters':>14}{'FLOPs':>16}{'Score':>12}"
    return "\n".join(["The best trial at each size:", header, *rows])


def _summarize_generations(path: Path, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the text and JSON summaries of the NEAT or weight evolution run in ``path``."""
    arrays, values = Checkpoint.from_file(find_checkpoint_file(path))
    totals = values["run"]
    latest = {
        name.removeprefix("history/"): float(column[-1])
        for name, column in arrays.items()
        if name.startswith("history/")
    }
    best, files = latest.pop("best"), [str(file) for file in sorted(path.glob("best.*"))]
    objective = " ".join(config[name] for name in ("direction", "metric") if config.get(name))
    generations = format_count(totals["generations"], "generation")
    rows = {
        "Run": f"evolution.{config['mode']}, {generations} in {format_duration(totals['seconds'])} "
        f"(stop reason: {totals['stop_reason'] or 'none yet'})",
        "Best score": f"{best:.6g} ({objective})" if objective else f"{best:.6g}",
        "Latest": ", ".join(f"{name} {value:.4g}" for name, value in latest.items()),
        "Files": ", ".join(files),
    }
    identity = {name: config.get(name) for name in ("mode", "direction")}
    return format_fields(rows), {
        **identity,
        **totals,
        "best_score": best,
        "latest": latest,
        "files": files,
    }
