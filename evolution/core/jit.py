"""A disk cache for Numba functions whose failures only cost a recompilation."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from numba.core.caching import FunctionCache


class _BestEffortCache(FunctionCache):  # type: ignore[misc]
    """Treats a corrupt or unwritable entry as a cache miss. Numba raises at the first call."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Unpickling a corrupt file can raise any exception type.
            self._clear_index()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:  # Numba writes the index first, so it may now name an outdated file.
            self._clear_index()

    def _clear_index(self) -> None:
        with suppress(OSError):
            self.flush()


def compile_with_cache[F: Callable[..., Any]](
    compiler: Callable[..., Any], **options: Any
) -> Callable[[F], F]:
    """Return the decorator ``compiler(**options)`` with a best-effort disk cache."""

    def compile_function(function: F) -> F:
        dispatcher = compiler(**options)(function)
        with suppress(RuntimeError):  # No cache directory is writable.
            dispatcher._cache = _BestEffortCache(function)
        return cast(F, dispatcher)

    return compile_function
