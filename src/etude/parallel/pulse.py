"""How far a process has come: what its work tells the monitor, and what it hears back."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from etude.errors import EtudeError, ProcessError


class Recoverable(EtudeError):
    """Its cause has been removed, so all the processes may start again from the last checkpoint."""


class _RecoverableProcessError(ProcessError, Recoverable):
    """The same, as another process hears of it."""


@dataclass
class Pulse:
    timeout: float = 600.0  # seconds
    remedy: str = ""  # ends the report of a failure
    ticks: int = 0  # all processes pass the same points, so the one with the fewest holds up the others
    watched: bool = False  # whether the next tick is due within the timeout
    parted: bool = False
    failure: str | None = None
    recoverable: bool = False  # whether that failure is

    def tick(self) -> None:
        if self.failure:
            raise self.error()
        self.ticks += 1

    def error(self) -> ProcessError:
        return (_RecoverableProcessError if self.recoverable else ProcessError)(self.failure)

    @contextmanager
    def watching(self, watched: bool = True) -> Iterator[None]:
        """With False, around work that may take any time."""
        before, self.watched = self.watched, watched
        try:
            yield
        finally:
            self.watched = before
