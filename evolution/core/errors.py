"""Exception classes, and the syntax in which their messages name parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class EvolutionError(Exception):
    """The base class of Evolution's exceptions, other than those for invalid arguments."""


class GraphError(EvolutionError, ValueError):
    """An edit would violate an invariant of a genome."""


class ShapeError(EvolutionError, ValueError):
    """A genome is incompatible with the shape of its input."""


class ConstraintError(EvolutionError, ValueError):
    """No network in the search space satisfies the constraints."""


class FormatError(EvolutionError, ValueError):
    """A stored file is corrupt, exceeds a size limit, or has a newer format version."""


class DirectoryError(EvolutionError, ValueError):
    """A run directory is locked, has another configuration, or contains no run."""


class WorkerError(EvolutionError):
    """A job failed in a worker, with an exception that cannot be raised in the parent process."""


class WorkerLostError(WorkerError):
    """A worker exited or was killed during a job. The job can be retried."""


class ClusterError(EvolutionError):
    """The connection to a Ray cluster failed, or no node can run the jobs."""


class SpaceExhaustedError(EvolutionError):
    """No untried network that satisfies the constraints was found."""


class SearchError(EvolutionError):
    """A run cannot produce a result, for example because every trial failed."""


class _ParameterMixin(Exception):
    """Stores the name of the parameter that is invalid, or that would resolve the error."""

    def __init__(self, parameter: str, message: str) -> None:
        super().__init__(parameter, message)  # Pickle restores an exception from its args.
        self.parameter = parameter

    def __str__(self) -> str:
        return str(self.args[1])


class ParameterError(_ParameterMixin, ValueError):
    """An argument has an invalid value, or the input is ambiguous without it.

    Args:
        parameter: The parameter's Python name, also available as ``error.parameter``.
        message: The complete error message.
    """


class ParameterTypeError(_ParameterMixin, TypeError):
    """An argument has an invalid type.

    Args:
        parameter: The parameter's Python name, also available as ``error.parameter``.
        message: The complete error message.
    """


class ParameterSyntax:
    """Formats parameters as Python keyword arguments. The command line has a subclass."""

    def format_parameter(self, name: str) -> str:
        """Return the text that refers to the parameter ``name``."""
        return name

    def format_argument(self, name: str, value: object) -> str:
        """Return the text that passes ``value`` to ``name``. ``...`` stands for any value."""
        return f"{name}={_format_literal(value)}"

    def format_file_argument(self, name: str, value: object) -> str:
        """Return the text that passes ``value`` to the option ``name`` of a data file."""
        return f"ev.DataFile(path, {name}={_format_literal(value) or '...'})"


_PYTHON_SYNTAX = ParameterSyntax()
_syntax = ContextVar("parameter_syntax", default=_PYTHON_SYNTAX)


def format_parameter(name: str) -> str:
    """Return a parameter's name for a message: ``test_data``, or ``--test`` on the command line."""
    return _syntax.get().format_parameter(name)


def format_argument(name: str, value: object = ...) -> str:
    """Return the code that passes ``value`` to the parameter ``name``, for a message.

    On the command line, the results below are ``--task regression`` and ``--test``.

    >>> format_argument("task", "regression"), format_argument("test_data")
    ('task="regression"', 'test_data=')
    """
    return _syntax.get().format_argument(name, value)


def format_file_argument(name: str, value: object = ...) -> str:
    """Return the code that passes ``value`` to the ``DataFile`` option ``name``, for a message.

    >>> format_file_argument("encoding", "cp1252")
    'ev.DataFile(path, encoding="cp1252")'
    """
    return _syntax.get().format_file_argument(name, value)


@contextmanager
def use_syntax(syntax: ParameterSyntax) -> Iterator[None]:
    """Format the parameters of all messages created in this context with ``syntax``."""
    with _syntax.set(syntax):
        yield


def _format_literal(value: object) -> str:
    """Return ``repr(value)`` with double-quoted strings, or an empty string for ``...``."""
    if isinstance(value, dict):
        items = (f"{_format_literal(key)}: {_format_literal(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, str) and '"' not in value:
        return f'"{repr(str(value))[1:-1]}"'
    return "" if value is ... else repr(value)
