"""A folder of derived data, each entry named after everything it was derived from."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from etude.errors import ConfigError, DataError
from etude.files import file_digest, publishing, value_digest, write_text
from etude.markers import CACHE_TAG
from etude.threads import in_parallel

FORMAT = 1  # part of every key: raise it when the same inputs would give another entry
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# Etude rebuilds whatever is deleted here.\n"
_ALWAYS_HASHED_BYTES = 2**20
_ALONE_BYTES = 2**24
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest time stamps among common file systems


class Cache:
    def __init__(self, folder: str | None = None) -> None:
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = Path(folder or os.environ.get("ETUDE_CACHE") or user_cache / "etude").absolute()

    def entry(self, kind: str, inputs: Any, build: Callable[[Path], None]) -> Path:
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
        just_written = any(time.time_ns() - changed < _CLOCK_TICK_NS for *_, changed in stamps)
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


def _stamp(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    return f"{path.absolute()}:{status.st_ino}", status.st_size, status.st_mtime_ns, status.st_ctime_ns
