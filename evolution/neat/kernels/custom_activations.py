"""Lets cached kernels call user-defined activations through a table of function pointers."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from evolution.neat.kernels.jit import helper

ADDRESSES = np.zeros(2**15, np.uintp)
"""The address of each custom activation's C function, indexed by its code, or 0."""
# A cached kernel cannot hold an address, but it can hold a name that is looked up as it loads.
_SYMBOL = "evolution_added_activations"
binding.add_symbol(_SYMBOL, ADDRESSES.ctypes.data)


@helper
def apply_custom_activation(activation: int, x: float) -> float:
    """Return the user-defined activation with code ``activation``, applied to ``x``."""
    address = _load_address(activation)
    if address == 0:
        raise ValueError("A neuron has an unknown activation. Call neat.add_activation first.")
    return float(_call_address(address, x))


@intrinsic  # type: ignore[untyped-decorator]
def _load_address(_: Any, activation: Any) -> Any:
    """Generate the code that loads ``ADDRESSES[activation]``."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        table = builder.module.globals.get(_SYMBOL) or ir.GlobalVariable(
            builder.module, context.get_value_type(types.uintp), _SYMBOL
        )
        return builder.load(builder.gep(table, values))

    return types.uintp(activation), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def _call_address(_: Any, address: Any, x: Any) -> Any:
    """Generate the code that calls the C function ``double (double)`` at ``address`` on ``x``."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer_type = ir.FunctionType(ir.DoubleType(), [ir.DoubleType()]).as_pointer()
        return builder.call(builder.inttoptr(values[0], pointer_type), values[1:])

    return x(address, x), generate_code
