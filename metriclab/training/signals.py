"""Holds stop signals back until the step ends, so that the run can save first."""

import signal
import threading
import time
from collections.abc import Iterable
from typing import Any, Self

# SIGUSR2 is how submitit announces a pre-emption or a time limit.
STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]
_ECHO_SECONDS = 1.0  # wrappers pass a Ctrl-C on, so one key press can arrive twice


class HeldSignals:
    """Inside the `with` block, signals wait for `take`. Those never taken are delivered at its end."""

    def __enter__(self) -> Self:
        self._waiting: list[int] = []
        self._interrupted: float | None = None
        self._original = self.install()
        return self

    def install(self) -> dict[int, Any]:
        """Take the signals over, from whoever has them now. Returns those handlers."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        return {stop: signal.signal(stop, self._note) for stop in STOPS if in_main_thread}

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for stop, handler in self._original.items():
            signal.signal(stop, handler or signal.SIG_DFL)
        if error_type is None:
            self.deliver(self.take())

    def take(self) -> list[int]:
        return [self._waiting.pop(0) for _ in range(len(self._waiting))]

    def deliver(self, numbers: Iterable[int]) -> None:
        """Exit as each signal asks or, if a launcher had a handler for it, leave the decision to that."""
        for number in numbers:
            handler = self._original.get(number)
            if not callable(handler) or handler is signal.default_int_handler:
                raise SystemExit(128 + number)
            handler(number, None)

    def _note(self, number: int, frame: object) -> None:
        self._waiting.append(number)
        if number == signal.SIGINT:
            self._interrupted = self._interrupted or time.monotonic()
            if time.monotonic() - self._interrupted > _ECHO_SECONDS:  # a second Ctrl-C will not wait
                raise SystemExit(128 + number)
