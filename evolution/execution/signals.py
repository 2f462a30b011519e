"""Signal handling that interrupts long computations, but never a state update."""

import signal
import threading
from collections.abc import Callable
from typing import Any, Self

STOP_SIGNALS = [
    number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")
]


class Interrupts:
    """A context manager that defers SIGINT, SIGTERM and SIGHUP, except in an interruptible call.

    A signal sets ``requested``. After SIGTERM or SIGHUP, leaving the context raises ``SystemExit``.
    """

    def __init__(self) -> None:
        self.requested = False
        self._is_interruptible = False
        self._exit_code = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                # A custom handler, or SIG_IGN, stays in effect.
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if self._exit_code and exception_type in (None, KeyboardInterrupt):
            raise SystemExit(self._exit_code)

    def run_interruptible[T](self, work: Callable[..., T], *arguments: Any) -> T:
        """Call ``work(*arguments)``. A signal before or during it raises ``KeyboardInterrupt``."""
        try:
            self._is_interruptible = True
            if self.requested:
                raise KeyboardInterrupt
            return work(*arguments)
        except Exception as error:
            if self.requested:  # Native code may wrap the interrupt in another exception.
                raise KeyboardInterrupt from error
            raise
        finally:
            self._is_interruptible = False

    def _handle_signal(self, number: int, _: object) -> None:
        self.requested = True
        if number != signal.SIGINT:
            self._exit_code = 128 + number
        if self._is_interruptible:
            raise KeyboardInterrupt
