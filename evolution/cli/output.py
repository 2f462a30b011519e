"""The output of a command: its exit code, and its result as text or strict JSON."""

import json
import math
from enum import IntEnum
from typing import Any


class ExitCode(IntEnum):
    """The exit codes of the ``evolution`` command."""

    SUCCESS = 0
    FAILURE = 1
    USAGE_ERROR = 2
    INTERRUPTED = 130
    BROKEN_PIPE = 141


def print_result(text: str, values: Any, *, as_json: bool) -> None:
    """Print ``values`` as JSON if ``as_json``, and otherwise ``text``, to standard output."""
    print(json.dumps(_replace_non_finite(values), indent=2) if as_json else text)


def _replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity in ``value`` with None, recursively, because JSON has neither."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
