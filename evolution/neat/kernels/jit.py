"""The decorators that compile and cache the kernels."""

import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import event
from numba.extending import register_jitable

from evolution.core.jit import compile_with_cache

# Numba notices an edit to a kernel's own file, but not to a file that the kernel calls into.
# So each cache entry is named after all the sources.
_SOURCE_CHECKSUM = zlib.crc32(
    b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py")))
)


def _make_decorator[F: Callable[..., Any]](**options: bool | str) -> Callable[[F], F]:
    def compile_function(function: F) -> F:
        function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
        return cast(F, numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function))

    return compile_function


# Callers allocate every array, so kernels can do without reference counts (`_nrt`), which would
# cost more than the work on a small genome.
kernel = compile_with_cache(_make_decorator, _nrt=False)
"""Decorates a function that Python calls."""

helper = _make_decorator(_nrt=False, no_cpython_wrapper=True)
"""Decorates a function that only kernels call. Calling it from Python would crash."""

fused = _make_decorator(_nrt=False, no_cpython_wrapper=True, forceinline=True)
"""Decorates a helper that LLVM must inline, so that loop bounds become known."""

inline = _make_decorator(inline="always")
"""Decorates a function that returns views, which need the caller's reference counting."""


def make_jitable[F: Callable[..., Any]](function: F) -> F:
    """Make ``function`` callable from kernels, while Python calls it uncompiled."""
    return cast(F, register_jitable(no_cfunc_wrapper=True)(function))


class _CompilationListener(event.Listener):  # type: ignore[misc]
    """Prints a notice the first time that a kernel misses the cache and is compiled."""

    announced = False

    def on_start(self, compile_event: Any) -> None:
        dispatcher = compile_event.data["dispatcher"]
        is_neat_kernel = str(dispatcher.py_func.__module__).startswith(__package__)
        if is_neat_kernel and dispatcher.stats.cache_path and not self.announced:
            self.announced = True
            print("Compiling NEAT's kernels. This takes some seconds, once.", file=sys.stderr)

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())
