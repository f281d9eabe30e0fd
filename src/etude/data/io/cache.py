"""The cache: a folder of derived data, in which each entry is named after everything it was derived from.

It also stores the hashes of files, and `ChangeDetector` notices when a hashed file changes.
"""

import json
import os
import platform
import secrets
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from etude.errors import ConfigError, DataError
from etude.utils.files import (
    CACHE_TAG,
    atomic_folder,
    display_path,
    expand_user,
    file_digest,
    is_sealed,
    remove,
    seal,
    unseal,
    value_digest,
    write_files,
    write_text,
)

Item = TypeVar("Item")
Result = TypeVar("Result")
_Stamp = tuple[str, int, int, int]  # a file's path and inode, its size, and when it was written and changed

_MAX_THREADS = 16

FORMAT = 1  # part of every key: raise it when the same inputs would give another entry
_TAG_TEXT = "Signature: 8a477f597d28d172789f06886806bc55\n# Etude rebuilds whatever is deleted here.\n"
_ALWAYS_HASHED_BYTES = 2**20  # less than this is quicker to hash again
_ALONE_BYTES = 2**24  # a file this large has its digest cached on its own
COPY_FOLDER, COPY_FILE = "from-python", "rows.jsonl"  # the end of the path of a copy of rows from Python
_VALUE_FILE = "value"  # JSON, and a checksum
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest time stamps among common file systems


class Cache:
    """The cache in `folder`, or else in `$ETUDE_CACHE`, or else in the user's cache folder."""

    def __init__(self, folder: str | None = None) -> None:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "etude")
        place = folder or os.environ.get("ETUDE_CACHE") or default
        self.folder = expand_user(place).absolute()

    def entry(self, kind: str, inputs: Any, build: Callable[[Path], object]) -> Path:
        """Return the folder for `inputs`, calling `build` to fill it if it is new. Other processes wait."""
        folder = self._entry_folder(kind, inputs)
        if not folder.is_dir():
            self._create(folder.parent)
            with FileLock(folder.with_name(f".{folder.name}.lock")):
                if not (folder.parent / CACHE_TAG).exists():
                    (folder.parent / CACHE_TAG).write_text(_TAG_TEXT, encoding="utf-8")
                if not folder.is_dir():
                    with atomic_folder(folder) as scratch:
                        build(scratch)
        return folder

    def keep(self, kind: str, inputs: Any, value: Any) -> None:
        """Store a JSON value that only saves time. If the cache cannot be written, nothing happens."""
        with suppress(ConfigError, OSError, NotImplementedError):  # the last from a disk without locks
            self.entry(kind, inputs, lambda to: write_files(to, {_VALUE_FILE: seal(json.dumps(value))}))

    def recall(self, kind: str, inputs: Any) -> Any:
        """Return the value that `keep` stored, or None. A damaged one is deleted, to be stored again."""
        folder = self._entry_folder(kind, inputs)
        with suppress(OSError):
            if folder.is_dir():
                if is_sealed(folder / _VALUE_FILE):
                    return json.loads(unseal((folder / _VALUE_FILE).read_text(encoding="utf-8")))
                remove(folder)
        return None

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Give a private folder, from which files can be moved into an entry, and clear abandoned ones.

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
        """Return a file's SHA-256."""
        return self.digests([path])[0]

    def digests(self, paths: Sequence[Path]) -> list[str]:
        """Return each file's SHA-256. For large or many files, it is cached until one is touched."""
        try:
            stamps = {path: _stamp(path) for path in paths}
            small = [path for path, stamp in stamps.items() if stamp[1] < _ALONE_BYTES]
            groups = [small, *([path] for path, stamp in stamps.items() if stamp[1] >= _ALONE_BYTES)]
            found = parallel_map(partial(self._cached_digests, all_stamps=stamps), groups)
            digests = dict(zip(chain(*groups), chain(*found), strict=True))
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or paths[0]}: {error.strerror}.") from None
        return [digests[path] for path in paths]

    def _cached_digests(self, paths: Sequence[Path], all_stamps: dict[Path, _Stamp]) -> list[str]:
        stamps = [all_stamps[path] for path in paths]
        now = time.time_ns()  # on Windows `changed` is the time of the file's creation
        ages = (min(abs(now - written), now - changed) for *_, written, changed in stamps)
        just_written = any(age < _CLOCK_TICK_NS for age in ages)
        if sum(size for _, size, *_ in stamps) < _ALWAYS_HASHED_BYTES or just_written:
            return list(map(file_digest, paths))
        entry = self.entry(
            "digests", stamps, lambda to: write_text(to / "sha256", " ".join(map(file_digest, paths)))
        )
        return (entry / "sha256").read_text(encoding="utf-8").split()

    def _entry_folder(self, kind: str, inputs: Any) -> Path:
        return self.folder / kind / value_digest([FORMAT, inputs])[:32]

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


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return f"{path.absolute()}:{status.st_ino}", status.st_size, status.st_mtime_ns, status.st_ctime_ns


class ChangeDetector:
    """Notices by their sizes and times that files have changed. It ignores one that is missing."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _size_and_time(path) for path in paths}

    def check(self) -> None:
        """Raise a `DataError` if a file has changed."""
        for path, stamp in self._stamps.items():
            if _size_and_time(path) not in (stamp, None):
                raise DataError(
                    f"{display_path(path)} changed while it was being read. If its content is as it was, or "
                    "is put back, the same command resumes."
                )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check after a block whose result is cached under the files' hashes, even if the block fails."""
        try:
            yield
        finally:
            self.check()


def _size_and_time(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return _stamp(path)[1:3]
    return None


def is_python_copy(path: Path) -> bool:
    """Return whether a file is the cache's copy of rows that were given from Python."""
    return path.parts[-2:] == (COPY_FOLDER, COPY_FILE)


def parallel_map(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map in threads and in order. Unlike an executor's `map`, it runs only a little ahead, to bound memory.

    It uses every core if `work` releases the GIL.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads, pending = min(cores, _MAX_THREADS), deque[Future[Result]]()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
