"""Requests to pause. Signal handlers only set a flag, and the trainer acts on it between steps."""

import os
import signal
import threading
import time
from enum import Enum
from types import FrameType
from typing import Any

from etude.errors import PausedEarly

_PAUSING_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK")  # those of them that the system has


class Pause(Enum):
    """Why a run paused, the most urgent first."""

    INTERRUPT = "interrupt"
    SIGNAL = "signal"
    TIME_LIMIT = "max_minutes"
    STOP_AT = "stop_at"


class Signals:
    """A context manager that catches signals, and keeps the most urgent reason to pause in `received`."""

    def __init__(self) -> None:
        self.received: Pause | None = None
        self._started = time.monotonic()
        self._previous: dict[int, Any] = {}

    @property
    def minutes(self) -> float:
        """The minutes since the command began, for `train.max_minutes`."""
        return (time.monotonic() - self._started) / 60

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            for name in _PAUSING_SIGNALS:
                if number := getattr(signal, name, None):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def raise_if_received(self) -> None:
        """Stop the preparation of a run, which has nothing to save, if a signal has come."""
        if self.received:
            raise PausedEarly(self.received.value)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # torchrun passes on a Ctrl-C that its workers may already have had from the terminal.
        if number == signal.SIGINT and self.received is Pause.INTERRUPT and "RANK" not in os.environ:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self.received = Pause.INTERRUPT if number == signal.SIGINT else self.received or Pause.SIGNAL
