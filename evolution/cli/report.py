"""The ``evolution report`` subcommand."""

from argparse import Namespace

from evolution.cli.output import ExitCode, print_result
from evolution.html_report import write_report


def run_command(options: Namespace) -> ExitCode:
    """Write the HTML report of ``options.directory``, and print its path."""
    file = options.file or options.directory / "report.html"
    write_report(options.directory, file)
    print_result(str(file), {"file": str(file)}, as_json=options.json)
    return ExitCode.SUCCESS
