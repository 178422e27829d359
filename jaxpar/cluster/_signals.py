"""SIGTERM and Ctrl-C, held back until the step loop can act on them."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn


class _Interrupted(SystemExit, KeyboardInterrupt):
    """Ends a script without a traceback, and is still caught by `except KeyboardInterrupt`."""


class Preempted(BaseException):
    """Ends work that can be done again, such as a validation, once the job has been told to stop."""


class StopSignals:
    """Notes the first signal in `received`. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received, self._preempts = 0, False
        self._before: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self.received:
            raise KeyboardInterrupt
        self.received = self.received or number
        if self._preempts:
            self._preempts = False
            raise Preempted

    @contextlib.contextmanager
    def preempting(self) -> Iterator[None]:
        """Inside, a signal raises `Preempted` wherever this process is. Only a lone process can afford that."""
        self._preempts = True
        try:
            yield
        finally:
            self._preempts = False


def leave_after(number: int) -> NoReturn:
    raise (_Interrupted if number == signal.SIGINT else SystemExit)(128 + number)
