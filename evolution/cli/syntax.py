"""Formats the library's parameters as command-line flags in error and progress messages."""

import shlex
from argparse import Namespace

from evolution.core.errors import ParameterSyntax

_FLAGS_BY_PARAMETER = {
    "x": "DATA",
    "y": "--target",
    "columns": "--column",
    "directory": "--output",
    "test_data": "--test",
    "time_budget": "--time",
    "validation_data": "--validation",
}


class FlagSyntax(ParameterSyntax):
    """Formats a parameter as its flag. One that has no flag keeps its Python syntax.

    Args:
        options: The parsed command line, whose attributes are the command's flags.
    """

    def __init__(self, options: Namespace) -> None:
        flags = {name: f"--{name.replace('_', '-')}" for name in vars(options)}
        self._flags = flags | _FLAGS_BY_PARAMETER
        data_path = getattr(options, "data", None)
        is_array = data_path is not None and data_path.suffix.lower() in (".npy", ".npz")
        if is_array and not getattr(options, "target", None):
            self._flags["y"] = "--labels"

    def format_parameter(self, name: str) -> str:
        """Return the flag of the parameter ``name``."""
        return self._flags.get(name, name)

    def format_argument(self, name: str, value: object) -> str:
        """Return the flag of ``name``, followed by ``value`` quoted for a shell."""
        if name not in self._flags:
            return super().format_argument(name, value)
        flag = self._flags[name]
        if value is ... or value is True:
            return flag
        if value is False:
            return f"--no-{flag.removeprefix('--')}"
        if isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        values = value if isinstance(value, list) else [value]
        return " ".join(f"{flag} {shlex.quote(str(item))}" for item in values)

    def format_file_argument(self, name: str, value: object) -> str:
        """Return the flag of the file option ``name``, followed by ``value``."""
        return self.format_argument(name, value)
