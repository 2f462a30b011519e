"""The ``evolution export`` subcommand."""

from argparse import Namespace

from evolution.cli.data_files import create_data_file, read_labels
from evolution.cli.output import ExitCode, print_result
from evolution.deploy import export


def run_command(options: Namespace) -> ExitCode:
    """Export the model in ``options.directory`` to ``options.file``, and print the report."""
    data = options.data and create_data_file(options.data, options)
    if options.labels:
        if not data:
            raise ValueError("--labels requires --data.")
        data = data, read_labels(options)["y"]
    report = export(
        options.directory, options.file, int8=options.int8, data=data, trial=options.trial
    )
    print_result(str(report), report.to_dict(), as_json=options.json)
    return ExitCode.SUCCESS
