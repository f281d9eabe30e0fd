"""Noticing that a file has changed since it was hashed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from etude.errors import DataError
from etude.files import shown
from etude.observer import Observer


class Stamps(Observer):
    """As an observer, it lets no checkpoint be written from changed data. A missing file is let be."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}

    def check(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) not in (stamp, None):
                raise DataError(
                    f"{shown(path)} changed while it was being read. If its content is as it was, or is "
                    "put back, the same command continues."
                )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around work whose result is kept under the files' hashes. A change may also be why it failed."""
        try:
            yield
        finally:
            self.check()

    def flush(self) -> None:
        self.check()


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_size, status.st_mtime_ns
    return None
