"""A command's messages call fetched data by its address, and never show credentials."""

from collections.abc import Iterator
from contextlib import contextmanager

from etude.addresses import redacted
from etude.data.downloads import as_addresses, downloading
from etude.errors import EtudeError
from etude.observer import Observer, Observers


@contextmanager
def addressing(display: Observer) -> Iterator[Observer]:
    observer = _Rewording([display])
    try:
        with downloading(observer):
            yield observer
    except EtudeError as error:
        error.args = (_reworded(str(error)),)
        raise


class _Rewording(Observers):
    def note(self, message: str) -> None:
        super().note(_reworded(message))

    def warn(self, message: str) -> None:
        super().warn(_reworded(message))


def _reworded(message: str) -> str:
    return redacted(as_addresses(message))
