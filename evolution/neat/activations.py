"""The registry of built-in and user-defined activations."""

import zlib
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numba
from numba.core.errors import NumbaError

from evolution.core.validation import check_choice
from evolution.neat.kernels.activations import ACTIVATIONS, MAX_ACTIVATIONS
from evolution.neat.kernels.custom_activations import ADDRESSES

CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
"""The integer code that a neuron record stores, by activation name."""
NAMES = dict(enumerate(ACTIVATIONS))


class CustomActivation(NamedTuple):
    """A user-defined activation: its Python, Keras and compiled implementations."""

    function: Callable[[float], float]
    keras: Callable[[Any], Any] | None
    compiled: Any  # Keeps the machine code that kernels call alive.


CUSTOM_ACTIVATIONS: dict[str, CustomActivation] = {}


def add_activation(
    name: str, function: Callable[[float], float], *, keras: Callable[[Any], Any] | None = None
) -> None:
    """Register an activation in this process and its workers.

    Files store only the name, so register it before loading one. A second call replaces it.

    Args:
        name: An ASCII identifier that is not a built-in activation.
        function: A function from one float to one float that numba can compile.
        keras: The same function on a tensor. Only ``to_keras`` needs it.

    Raises:
        ValueError: ``name`` is invalid, or the limit of 42 custom activations is reached.
        TypeError: numba cannot compile ``function``, or ``keras`` is not callable.
    """
    code = _compute_code(name)
    if keras is not None and not callable(keras):
        raise TypeError(f"keras must be a function of a tensor, got {keras!r}.")
    python_function: Any = getattr(
        function, "py_func", function
    )  # It may be under numba.njit already.
    try:
        compiled = numba.cfunc("float64(float64)", error_model="numpy")(python_function)
    except (NumbaError, AttributeError, TypeError) as error:
        raise TypeError(
            f"The activation {name} must be a Python function of one number that numba can "
            f"compile, such as one that uses only arithmetic and math. numba said: {error}"
        ) from error
    ADDRESSES[code], CODES[name], NAMES[code] = compiled.address, code, name
    # A copy is pickled by value, so a worker need not import the function's module.
    copy = FunctionType(
        python_function.__code__, python_function.__globals__, closure=python_function.__closure__
    )
    CUSTOM_ACTIVATIONS[name] = CustomActivation(copy, keras, compiled)


def check_activation(argument: str, name: str) -> int:
    """Return the code of activation ``name``, or raise a ``ValueError`` that names ``argument``."""
    try:
        check_choice(argument, name, CODES)
    except ValueError as error:
        hint = "If it is your own, call neat.add_activation first."
        raise ValueError(f"{error} {hint}") from None
    return CODES[name]


class ActivationRegistryState:
    """When unpickled in a worker, registers the sending process's custom activations."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_activations, (
            {name: custom.function for name, custom in CUSTOM_ACTIVATIONS.items()},
        )


def _restore_activations(functions: dict[str, Callable[[float], float]]) -> ActivationRegistryState:
    for name, function in functions.items():
        add_activation(name, function)
    return ActivationRegistryState()


def _compute_code(name: str) -> int:
    """Validate ``name`` and return its code, a checksum that is equal in every process."""
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"An activation's name must be letters, digits and _, got {name!r}.")
    if name in ACTIVATIONS:
        raise ValueError(f"The activation {name!r} is built in. Choose another name.")
    if name not in CODES and len(CODES) == MAX_ACTIVATIONS:
        raise ValueError(f"At most {len(CUSTOM_ACTIVATIONS)} activations can be added.")
    code = MAX_ACTIVATIONS + zlib.crc32(name.encode()) % (len(ADDRESSES) - MAX_ACTIVATIONS)
    if NAMES.get(code, name) != name:
        raise ValueError(f"{name!r} has the same checksum as {NAMES[code]!r}. Choose another name.")
    return code
