"""A command's messages call data what the user calls it, not its copy in the cache, and hide credentials."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etude.addresses import redacted
from etude.data.downloads import as_addresses, downloading
from etude.data.row_copies import as_called
from etude.errors import EtudeError
from etude.observer import Observer, Observers


class Rewording(Observers):
    def __init__(self, display: Observer) -> None:
        super().__init__([display])
        self.copies: dict[Path, str] = {}  # of data in memory, each with its argument's name

    def note(self, message: str) -> None:
        super().note(self.reworded(message))

    def warn(self, message: str) -> None:
        super().warn(self.reworded(message))

    def reworded(self, message: str) -> str:
        for path, called in self.copies.items():
            message = as_called(message.replace(f"is now {path}", "is now other rows"), path, called)
        return redacted(as_addresses(message))


@contextmanager
def addressing(display: Observer) -> Iterator[Rewording]:
    observer = Rewording(display)
    try:
        with downloading(observer):
            yield observer
    except EtudeError as error:
        error.args = (observer.reworded(str(error)),)
        raise
