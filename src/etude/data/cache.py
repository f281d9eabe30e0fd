"""A folder of derived data, each entry named after everything it was derived from."""

import os
import platform
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from etude.digests import file_digest, value_digest
from etude.errors import ConfigError, DataError
from etude.files import expanded, publishing, write_text
from etude.markers import CACHE_TAG
from etude.threads import in_parallel

FORMAT = 1  # part of every key: raise it when the same inputs would give another entry
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# Etude rebuilds whatever is deleted here.\n"
_ALWAYS_HASHED_BYTES = 2**20
_ALONE_BYTES = 2**24
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest time stamps among common file systems


class Cache:
    def __init__(self, folder: str | None = None) -> None:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "etude")
        place = folder or os.environ.get("ETUDE_CACHE") or usual
        self.folder = expanded(place).absolute()

    def entry(self, kind: str, inputs: Any, build: Callable[[Path], object]) -> Path:
        """The folder for `inputs`. Of all the processes that ask, one builds it while the rest wait."""
        folder = self.folder / kind / value_digest([FORMAT, inputs])[:32]
        if not folder.is_dir():
            self._create(folder.parent)
            with FileLock(folder.with_name(f".{folder.name}.lock")):
                if not (folder.parent / CACHE_TAG).exists():
                    (folder.parent / CACHE_TAG).write_text(_TAG_TEXT, encoding="utf-8")
                if not folder.is_dir():
                    with publishing(folder) as scratch:
                        build(scratch)
        return folder

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder, from which files can be moved into an entry. What killed processes left goes now.

        Each host has its own, since on some file systems a lock is not seen from the others.
        """
        parent = self.entry("scratch", platform.node(), lambda _: None)
        for left in filter(Path.is_dir, parent.iterdir()):
            with suppress(OSError):  # the Timeout of one that is in use
                with FileLock(left.with_suffix(".lock"), timeout=0):
                    pass
                _discard(left)
        folder = parent / secrets.token_hex(8)
        try:
            with FileLock(folder.with_suffix(".lock")):
                folder.mkdir(mode=0o700)
                yield folder
        finally:
            _discard(folder)

    def digest(self, path: Path) -> str:
        """A file's SHA-256."""
        return self.digests([path])[0]

    def digests(self, paths: Sequence[Path]) -> list[str]:
        """Those of a large file, or of many small ones, are remembered until one is touched."""
        try:
            stamps = {path: _stamp(path) for path in paths}
            small = [path for path, stamp in stamps.items() if stamp[1] < _ALONE_BYTES]
            groups = [small, *([path] for path, stamp in stamps.items() if stamp[1] >= _ALONE_BYTES)]
            found = in_parallel(lambda group: self._remembered(group, [stamps[p] for p in group]), groups)
            digests = {
                p: d
                for group, own in zip(groups, found, strict=True)
                for p, d in zip(group, own, strict=True)
            }
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or paths[0]}: {error.strerror}.") from None
        return [digests[path] for path in paths]

    def _remembered(self, paths: Sequence[Path], stamps: Sequence[tuple[str, int, int, int]]) -> list[str]:
        now = time.time_ns()  # on Windows the second stamp is of the file's creation
        just_written = any(
            min(abs(now - written), now - changed) < _CLOCK_TICK_NS for *_, written, changed in stamps
        )
        if sum(stamp[1] for stamp in stamps) < _ALWAYS_HASHED_BYTES or just_written:
            return list(map(file_digest, paths))
        entry = self.entry(
            "digests", stamps, lambda to: write_text(to / "sha256", " ".join(map(file_digest, paths)))
        )
        return (entry / "sha256").read_text(encoding="utf-8").split()

    def _create(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"Cannot write the cache in {self.folder}: {error.strerror}. "
                "Set data.cache to another folder."
            ) from None


def _discard(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)
    with suppress(OSError):
        scratch.with_suffix(".lock").unlink()


def _stamp(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    return f"{path.absolute()}:{status.st_ino}", status.st_size, status.st_mtime_ns, status.st_ctime_ns
