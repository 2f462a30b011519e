"""The ``evolution search`` subcommand."""

import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from evolution.cli.data_files import create_data_file, read_labels
from evolution.cli.output import ExitCode, print_result
from evolution.cli.show import summarize_search
from evolution.core.budget import StopReason
from evolution.layer_search.search import search
from evolution.plan.constraints import Constraint, MaxFlops, MaxParams

_FORWARDED_OPTIONS = "trials", "seed", "workers", "cluster", "task", "kind", "metric", "folds"


def run_command(options: Namespace) -> ExitCode:
    """Run or resume the search that ``options`` describe, and print its summary."""
    with redirect_stdout(sys.stderr):  # Ray prints log messages to standard output.
        result = search(
            constraints=_build_constraints(options),
            class_weight=_parse_class_weight(options.class_weight),
            columns=dict(options.column),
            time_budget=options.time,
            directory=options.output,
            start=options.start,
            verbose=not options.quiet,
            **{name: getattr(options, name) for name in _FORWARDED_OPTIONS},
            **_build_data_arguments(options),
        )
    # Progress on standard error ends with the summary. Do not repeat it on the same stream.
    if options.json or options.quiet or not os.path.sameopenfile(1, 2):
        print_result(str(result), summarize_search(result), as_json=options.json)
    return (
        ExitCode.INTERRUPTED if result.stop_reason is StopReason.INTERRUPTED else ExitCode.SUCCESS
    )


def _build_data_arguments(options: Namespace) -> dict[str, Any]:
    """Return the data arguments of ``search`` as paths, so that reading counts in its budget."""
    arguments = {name: getattr(options, name) for name in ("groups", "order", "sample_weight")}
    y = options.target[0] if len(options.target or ()) == 1 else options.target
    arguments |= read_labels(options) if options.labels else {"y": y}
    held_out = {"validation_data": options.validation, "test_data": options.test}
    files = {
        name: path and create_data_file(path, options, is_main=False)
        for name, path in held_out.items()
    }
    return {"x": create_data_file(options.data, options), **arguments, **files}


def _build_constraints(options: Namespace) -> list[Constraint]:
    """Return the constraints that the ``--max-*`` flags in ``options`` specify."""
    constraints: list[Constraint] = []
    if options.max_params is not None:
        constraints.append(MaxParams(options.max_params))
    if options.max_flops is not None:
        constraints.append(MaxFlops(options.max_flops))
    if options.max_file_size is None and options.max_latency is None:
        if options.int8 or options.format:
            raise ValueError(
                "--int8 and --format require --max-file-size or --max-latency. "
                "To write such a file, use `evolution export` after the search."
            )
        return constraints
    from evolution.deploy import MaxFileSize, MaxLatency

    for constraint_type, limit in (
        (MaxFileSize, options.max_file_size),
        (MaxLatency, options.max_latency),
    ):
        if limit is not None:
            constraints.append(
                constraint_type(limit, options.format or "tflite", int8=options.int8)
            )
    return constraints


def _parse_class_weight(values: list[str] | None) -> dict[str, float] | str | None:
    """Parse the ``--class-weight`` ``values``: "balanced", or LABEL=WEIGHT pairs."""
    if values is None or values == ["balanced"]:
        return values[0] if values else None
    try:
        pairs = (value.rsplit("=", 1) for value in values)
        return {label: float(weight) for label, weight in pairs}
    except ValueError:
        raise ValueError(
            f"--class-weight takes 'balanced', or LABEL=WEIGHT such as fraud=10; got {values}."
        ) from None
