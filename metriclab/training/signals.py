"""Holds stop signals back until the step ends, so that the run can save first."""

import signal
import threading
from collections.abc import Callable
from typing import Any

# SIGUSR2 is how submitit announces a pre-emption or a time limit.
_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


class HeldSignals:
    def __init__(self) -> None:
        in_main_thread = threading.current_thread() is threading.main_thread()
        self.original: dict[int, Any] = {stop: signal.getsignal(stop) for stop in _STOPS if in_main_thread}
        self.received = 0

    def hold(self) -> None:
        """Call this after Lightning has set its handlers: they save nothing, and exit with 0."""
        for stop in self.original:
            signal.signal(stop, self._note)

    def release(self) -> None:
        for stop, handler in self.original.items():
            signal.signal(stop, handler or signal.SIG_DFL)

    def deliver(self, number: int, before_exit: Callable[[], None]) -> None:
        """Exit as the signal asks or, if a launcher had a handler for it, leave the decision to that."""
        self.received = 0
        handler = self.original.get(number)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, None)
            return
        before_exit()
        raise SystemExit(128 + number)

    def _note(self, number: int, frame: object) -> None:
        self.received = number
