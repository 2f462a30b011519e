"""The ``evolution`` command. A subcommand's module is imported only when it runs."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from evolution.cli.output import ExitCode
from evolution.cli.parser import make_parser
from evolution.cli.syntax import FlagSyntax
from evolution.core.errors import EvolutionError, use_syntax

__all__ = ["main"]

_USER_ERRORS = (ValueError, TypeError, OSError, ImportError)
_STARTUP_MESSAGES = {
    "search": "Reading {data}",
    "predict": "Loading the model",
    "export": "Converting the model",
    "report": "Reading the run",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the ``evolution`` command.

    Args:
        arguments: The command line without the program name. The default is ``sys.argv[1:]``.

    Returns:
        The exit code.

    Raises:
        SystemExit: After ``--help``, or if ``arguments`` cannot be parsed.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # Escape characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = make_parser().parse_args(arguments)
    status = _STARTUP_MESSAGES.get(options.command)
    if status and sys.stderr.isatty() and not getattr(options, "quiet", False):
        print(f"{status.format_map(vars(options))} ...", file=sys.stderr)  # Before slow imports.
    try:
        with use_syntax(FlagSyntax(options)):
            code: ExitCode = import_module(f"evolution.cli.{options.command}").run_command(options)
        sys.stdout.flush()
    except BrokenPipeError:  # As with `| head`. The flush at interpreter exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.BROKEN_PIPE
    except KeyboardInterrupt:
        print("evolution: interrupted", file=sys.stderr)
        return ExitCode.INTERRUPTED
    except (*_USER_ERRORS, EvolutionError, MemoryError) as error:
        if options.traceback:
            raise
        message = str(error) or type(error).__name__
        print(f"evolution {options.command}: error: {message}", file=sys.stderr)
        return ExitCode.USAGE_ERROR if isinstance(error, _USER_ERRORS) else ExitCode.FAILURE
    return code
