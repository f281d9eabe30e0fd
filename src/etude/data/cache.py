"""A folder of derived data, each entry named after everything it was derived from."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from etude.errors import ConfigError, DataError
from etude.files import file_digest, publishing, value_digest, write_text
from etude.markers import CACHE_TAG

FORMAT = 1  # part of every key: raise it when the same inputs would give another entry
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# Etude rebuilds whatever is deleted here.\n"
_ALWAYS_HASHED_BYTES = 2**20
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
        """A file's SHA-256. That of a large file is remembered until the file is touched."""
        try:
            status = path.stat()
            just_written = time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS
            if status.st_size < _ALWAYS_HASHED_BYTES or just_written:
                return file_digest(path)
            stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            entry = self.entry("digests", stamp, lambda to: write_text(to / "sha256", file_digest(path)))
            return (entry / "sha256").read_text(encoding="utf-8")
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or path}: {error.strerror}.") from None

    def _create(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"Cannot write the cache in {self.folder}: {error.strerror}. "
                "Set data.cache to another folder."
            ) from None
